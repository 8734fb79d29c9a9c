//! Tags, sleeps, and the question of who holds the memory.

use std::ffi::CStr;
use std::ptr::null;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use streampool_capi::status::*;
use streampool_capi::{holders::*, sleep::*};

use crate::arguments::*;
use crate::blocks::record;
use crate::world::World;

const TAGS: [&CStr; 4] = [c"", c"weights", c"cache", c"a,\n\"b\""];

#[derive(Arbitrary, Debug)]
pub struct Sleep {
    tags: [Option<u8>; 2],
    no_backup: bool,
    keep_backup: bool,
    versions: [Version; 2],
}

fn name(tag: u8) -> &'static CStr {
    TAGS[usize::from(tag) % TAGS.len()]
}

impl World {
    pub fn push_tag(&mut self, tag: Option<u8>) {
        // SAFETY: it is null or a C string.
        let status = unsafe { streampool_tag_push(tag.map_or(null(), |tag| name(tag).as_ptr())) };
        self.tags += usize::from(judge(status, &[invalid_unless(tag.is_some())], &[]));
    }

    pub fn pop_tag(&mut self) {
        self.tags -=
            usize::from(judge(streampool_tag_pop(), &[invalid_unless(self.tags > 0)], &[]));
    }

    /// The bytes that are asleep. Each pool's tags must add up to its own figures.
    fn asleep(&self) -> usize {
        let in_pools = self.pools.iter().map(|pool| {
            let tags = TAGS.map(|tag| {
                let mut stats = Struct::output(Version::Ours);
                // SAFETY: it is a C string, and such a struct.
                ok(unsafe {
                    streampool_pool_tag_stats(pool.handle.get(), tag.as_ptr(), stats.ptr())
                });
                stats.get()
            });
            let (used, asleep) = (tags.iter().map(|it| it.used), tags.iter().map(|it| it.asleep));
            let stats = pool.stats();
            assert_eq!((used.sum(), asleep.sum()), (stats.used, stats.asleep));
            stats.asleep
        });
        in_pools.sum()
    }

    /// Sleeps and wakes, after which each block has its bytes unless it was not saved.
    pub fn sleep(&mut self, Sleep { tags, no_backup, keep_backup, versions }: Sleep) {
        let tags: Vec<_> = tags.into_iter().flatten().map(|tag| name(tag).as_ptr()).collect();
        let (tag_count, tags) = (tags.len(), tags.as_ptr());
        let options =
            streampool_sleep_options_t { struct_size: 0, tags, tag_count, no_backup, keep_backup };
        let (mut options, mut slept) =
            (Struct::input(versions[0], options), Struct::output(versions[1]));
        let (no_backup, mistakes) = (options.get().no_backup, [options.bad_input, slept.bad_size]);
        // Blocks on slabs cannot sleep.
        let mut allowed = vec![STREAMPOOL_UNSUPPORTED];
        allowed.extend(self.capture.as_ref().map(|_| STREAMPOOL_CAPTURING));
        // SAFETY: they are such structs, and no work is launched before the wake.
        if !judge(unsafe { streampool_sleep(options.ptr(), slept.ptr()) }, &mistakes, &allowed) {
            return assert_eq!(self.asleep(), 0);
        }
        let asleep = self.asleep();
        let streampool_slept_t { saved, .. } = slept.get();
        assert!(!slept.is_whole() || if no_backup { saved == 0 } else { saved >= asleep });
        // SAFETY: it is such a struct.
        succeeds(unsafe { streampool_wake(options.ptr()) }, &allowed[1..]);
        assert_eq!(self.asleep(), 0);

        let lane = self.lane(0);
        for block in &mut self.blocks {
            if no_backup {
                block.write(&lane);
                block.ready = record(&lane);
            }
            block.expect(&lane);
        }
    }

    /// An answer has the pool's live bytes, and nothing has grown since itself.
    pub fn ask_for_holders(&self, pool: u8, version: Version) {
        let pool = self.pool(pool);
        let ask = |call: &dyn Fn(Option<&mut *mut _>) -> Status| {
            Handle::new(streampool_holders_destroy, call)
        };
        let own = ask(&|holders| streampool_pool_holders(pool.handle.get(), holders));
        let all = ask(&|holders| streampool_process_holders(holders));
        let growth = ask(&|holders| streampool_holders_since(all.get(), all.get(), holders));
        assert_eq!((used_in(&own), used_in(&growth)), (pool.stats().used, 0));

        let (mut holder, mut text) = (Struct::output(version), null());
        // SAFETY: it is such a struct.
        judge(
            unsafe { streampool_holders_get(all.get(), 0, holder.ptr()) },
            &[holder.bad_size],
            &[],
        );
        ok(streampool_holders_text(all.get(), Some(&mut text)));
        // SAFETY: the text lasts as long as the answer.
        assert!(unsafe { CStr::from_ptr(text) }.to_str().is_ok_and(|text| !text.is_empty()));
    }
}

/// Reads every figure of an answer, and one more, and returns that of the live bytes.
fn used_in(holders: &Handle<streampool_holders_t>) -> usize {
    let mut count = 0;
    ok(streampool_holders_count(holders.get(), Some(&mut count)));
    let figures = (0..=count).filter_map(|index| {
        let mut holder = Struct::<streampool_holder_t>::output(Version::Ours);
        // SAFETY: it is such a struct.
        let status = unsafe { streampool_holders_get(holders.get(), index, holder.ptr()) };
        judge(status, &[invalid_unless(index < count)], &[]).then(|| holder.get())
    });
    // SAFETY: the strings last as long as the answer.
    figures.filter(|it| unsafe { CStr::from_ptr(it.group) } == c"used").map(|it| it.size).sum()
}
