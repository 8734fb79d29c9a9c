//! Tags, and putting their memory to sleep.

use std::marker::PhantomData;

use super::platform::Platform;
use super::pool::Pool;
use crate::backend::Provider;
use crate::base::{DevicePtr, Error, Result, pop_tag, push_tag};
use crate::pool::{self, Core, Registry, Selection, Slept, TagStats};
use crate::store::Saving;
use crate::sync::Arc;

/// Keeps its thread under a [tag] until it is dropped.
#[derive(Debug)]
#[must_use = "the tag ends when this is dropped"]
pub struct TagGuard(PhantomData<*const ()>);

/// Gives a tag to the device memory that this thread allocates, from any pool, while the result
/// lives. Such blocks share no page with others, and can [sleep] together.
///
/// Tags nest, and the innermost counts. The empty name stands for no tag.
pub fn tag(name: &str) -> TagGuard {
    push_tag(name);
    TagGuard(PhantomData)
}

impl Drop for TagGuard {
    fn drop(&mut self) {
        pop_tag();
    }
}

/// How to [sleep].
#[derive(Clone, Copy, Debug, Default)]
pub struct SleepOptions {
    discard: bool,
}

impl SleepOptions {
    /// With a backup.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the bytes are saved on the host. If not, blocks wake with any contents.
    #[must_use]
    pub fn backup(self, backup: bool) -> Self {
        Self { discard: !backup }
    }

    fn saving(self) -> Saving<'static> {
        if self.discard { Saving::Nowhere } else { Saving::OnHost }
    }
}

/// How to [wake].
#[derive(Clone, Copy, Debug, Default)]
pub struct WakeOptions {
    keep_backup: bool,
}

impl WakeOptions {
    /// The backup's host memory is returned.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the backup's host memory is kept for the tag's next sleep, which is then faster. A
    /// later wake without this returns it, even if the tag is awake.
    #[must_use]
    pub fn keep_backup(self, keep_backup: bool) -> Self {
        Self { keep_backup }
    }
}

fn all_pools() -> Vec<Arc<Core>> {
    let mut pools = Registry::everywhere();
    pools.retain(|core| core.has_tags && core.broken.get().is_none());
    pools
}

/// Gives the driver the device memory of the blocks that have these [tags](tag), or with no tags of
/// all blocks, in every pool of the process. Their addresses stay theirs until they [wake].
///
/// It waits for the device, and saves the bytes unless told not to. A sleeping block can be freed,
/// and other calls on it fail. Blocks that are allocated later are awake, whatever their tag. After
/// an error, nothing has gone to sleep.
///
/// # Safety
///
/// From this call until the wake, no work is launched on those blocks, by any thread.
pub unsafe fn sleep(tags: &[&str], options: SleepOptions) -> Result<Slept> {
    pool::sleep(&all_pools(), Selection(tags), options.saving())
}

/// As [`sleep`], with the backups in the unpinned slabs of `provider`.
///
/// # Safety
///
/// As for that function.
pub unsafe fn sleep_into(tags: &[&str], provider: &Arc<dyn Provider>) -> Result<Slept> {
    pool::sleep(&all_pools(), Selection(tags), Saving::In(provider))
}

/// Gives memory again to the sleeping blocks that have these tags, or with no tags to all, and
/// restores what was saved. Any queue can then use them.
///
/// After an error they are all still asleep, with their backups, and the call can be repeated.
pub fn wake(tags: &[&str], options: WakeOptions) -> Result<()> {
    pool::wake(&all_pools(), Selection(tags), options.keep_backup)
}

impl Pool {
    /// As [`sleep`](crate::sleep), for this pool alone.
    ///
    /// # Safety
    ///
    /// As for that function.
    pub unsafe fn sleep(&self, tags: &[&str], options: SleepOptions) -> Result<Slept> {
        self.core.enter(|| pool::sleep(self.if_it_can_sleep()?, Selection(tags), options.saving()))
    }

    /// As [`wake`](crate::wake), for this pool alone.
    pub fn wake(&self, tags: &[&str], options: WakeOptions) -> Result<()> {
        self.core
            .enter(|| pool::wake(self.if_it_can_sleep()?, Selection(tags), options.keep_backup))
    }

    fn if_it_can_sleep(&self) -> Result<&[Arc<Core>]> {
        let why = "only device memory that a pool has taken from the driver can sleep";
        let alone = self.core.has_tags.then(|| std::slice::from_ref(&self.core));
        alone.ok_or_else(|| Error::Unsupported(why.to_owned()))
    }

    /// The figures of each tag that holds anything here, by name. Makes no driver call.
    pub fn tag_stats(&self) -> Vec<TagStats> {
        self.core.enter(|| Ok(self.core.tag_stats())).unwrap_or_default()
    }
}

impl Platform {
    /// Fails if `ptr` is in a block that is asleep.
    pub(crate) fn check_awake(&self, ptr: DevicePtr) -> Result<()> {
        self.0.devices.iter().try_for_each(|device| device.registry.check_awake(ptr))
    }
}
