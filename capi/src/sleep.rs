//! Tags, and putting their memory to sleep.

use std::borrow::Cow;
use std::ffi::c_char;

use streampool::internal::{pop_tag, push_tag};
use streampool::{SleepOptions, WakeOptions};

use crate::args::{need, read_options, size_at, text, write_struct};
use crate::pool::streampool_pool_t;
use crate::status::{Failure, Outcome, boundary, streampool_status_t};

/// Gives a tag to the device memory that this thread allocates, from any pool, until
/// `streampool_tag_pop`. Such blocks share no page with others, and can sleep together. Tags nest,
/// and the innermost counts. The empty name stands for no tag.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_tag_push(tag: *const c_char) -> streampool_status_t {
    // SAFETY: the caller passes a C string.
    boundary(|| unsafe { text(tag, "tag") }.map(|tag| push_tag(&tag)))
}

/// Ends this thread's innermost tag.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_tag_pop() -> streampool_status_t {
    boundary(|| pop_tag().then_some(()).ok_or_else(|| Failure::invalid("this thread has no tag")))
}

/// What to put to sleep or to wake, and how. Null stands for all blocks, with a backup.
#[repr(C)]
pub struct streampool_sleep_options_t {
    /// The size of this struct.
    pub struct_size: usize,
    /// The names of `tag_count` tags.
    pub tags: *const *const c_char,
    /// With 0, it applies to all blocks.
    pub tag_count: usize,
    /// For a sleep: do not save the bytes, so that the blocks wake with any contents.
    pub no_backup: bool,
    /// For a wake: keep the backup's host memory for the tag's next sleep, which is then faster. A
    /// later wake without this returns it, even if the tag is awake.
    pub keep_backup: bool,
}

impl streampool_sleep_options_t {
    /// Runs `call` with the names of its tags.
    unsafe fn with_tags<T>(&self, call: impl FnOnce(&[&str]) -> Outcome<T>) -> Outcome<T> {
        if self.tags.is_null() && self.tag_count > 0 {
            return Err(Failure::null("options->tags"));
        }
        // SAFETY: the caller passes that many C strings.
        let name = |index| unsafe { text(*self.tags.add(index), "a tag") };
        let names = (0..self.tag_count).map(name).collect::<Outcome<Vec<Cow<str>>>>()?;
        call(&names.iter().map(|name| &**name).collect::<Vec<_>>())
    }
}

/// What a sleep came to. Its figures are bytes.
#[repr(C)]
pub struct streampool_slept_t {
    /// The size of this struct, which the caller sets.
    pub struct_size: usize,
    /// Given back to the driver, with the pools' free memory.
    pub released: usize,
    /// Copied to the host.
    pub saved: usize,
    /// In the live blocks that stay awake: those that are pinned, exported, isolated or on slabs,
    /// and those that lie wholly on their pages.
    pub awake: usize,
}

/// Gives the driver the device memory of the blocks that have these tags, in every pool of the
/// process. Their addresses stay theirs. No thread may launch work on them until they wake.
///
/// It waits for the device, and saves the bytes unless told not to. A sleeping block can be freed,
/// and other calls on it give `STREAMPOOL_ASLEEP`. Blocks that are allocated later are awake,
/// whatever their tag. After a failure, nothing has gone to sleep.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_sleep(
    options: *const streampool_sleep_options_t,
    slept: *mut streampool_slept_t,
) -> streampool_status_t {
    // SAFETY: the caller passes such structs, and launches no work on those blocks.
    boundary(|| unsafe {
        size_at(slept, "slept")?;
        let options = read_options(options)?;
        let how = SleepOptions::new().backup(!options.no_backup);
        let streampool::Slept { released, saved, awake, .. } =
            options.with_tags(|tags| Ok(streampool::sleep(tags, how)?))?;
        write_struct(slept, "slept", streampool_slept_t { struct_size: 0, released, saved, awake })
    })
}

/// Gives memory again to the sleeping blocks that have these tags, and restores what was saved. Any
/// queue can then use them. After a failure they are all still asleep, with their backups.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_wake(
    options: *const streampool_sleep_options_t,
) -> streampool_status_t {
    // SAFETY: the caller passes such a struct.
    boundary(|| unsafe {
        let options = read_options(options)?;
        let how = WakeOptions::new().keep_backup(options.keep_backup);
        options.with_tags(|tags| Ok(streampool::wake(tags, how)?))
    })
}

/// One tag's part in a pool. Its figures are bytes.
#[repr(C)]
pub struct streampool_tag_stats_t {
    /// The size of this struct, which the caller sets.
    pub struct_size: usize,
    /// In its live blocks, as rounded, whether they are awake or asleep.
    pub used: usize,
    /// In the pages or slabs that are at its addresses now, spilled ones too.
    pub reserved: usize,
    /// In its blocks that are asleep, and in its graphs' ranges that are.
    pub asleep: usize,
    /// In host memory for its backups.
    pub backup: usize,
}

/// Gets a tag's figures, which are all 0 if it holds nothing in this pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_pool_tag_stats(
    pool: Option<&streampool_pool_t>,
    tag: *const c_char,
    stats: *mut streampool_tag_stats_t,
) -> streampool_status_t {
    boundary(|| {
        need!(pool);
        // SAFETY: the caller passes a C string.
        let tag = unsafe { text(tag, "tag") }?;
        let streampool::TagStats { used, reserved, asleep, backup, .. } =
            pool.pool.tag_stats().into_iter().find(|it| it.tag == tag).unwrap_or_default();
        let ours = streampool_tag_stats_t { struct_size: 0, used, reserved, asleep, backup };
        // SAFETY: the caller passes such a struct.
        unsafe { write_struct(stats, "stats", ours) }
    })
}
