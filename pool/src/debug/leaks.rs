//! What the checking mode says at the end: the overruns, and the blocks that are still live.

use std::cmp::Reverse;
use std::fmt::Write;
use std::sync::Weak;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use hashbrown::HashMap;

use super::checked::Checked;
use crate::base::{Error, PerProcess, tell};
use crate::pool::Core;
use crate::sync::{Arc, Mutex, Ordering, wait_until};

/// The places with the most live bytes are shown, up to this many.
const SHOWN_ORIGINS: usize = 20;
/// How long an exit waits for guards, whose queues may be stuck for good.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct AtExit {
    registered: bool,
    pools: Vec<Weak<Core>>,
}

static AT_EXIT: PerProcess<Mutex<AtExit>> = PerProcess::new();

/// Has a checked pool listed when the process exits, if it lasts that long.
pub(crate) fn list_at_exit(core: &Arc<Core>) {
    if core.checker().is_none() {
        return;
    }
    let mut at_exit = AT_EXIT.get().lock();
    at_exit.pools.retain(|pool| pool.strong_count() > 0);
    at_exit.pools.push(Arc::downgrade(core));
    if !std::mem::replace(&mut at_exit.registered, true) {
        // SAFETY: the handler does not unwind. It runs before those of a driver that has started.
        assert_eq!(unsafe { libc::atexit(exiting) }, 0, "no host memory left for an exit handler");
    }
}

extern "C" fn exiting() {
    let pools = std::mem::take(&mut AT_EXIT.get().lock().pools);
    let deadline = Instant::now() + PATIENCE;
    for core in pools.iter().filter_map(Weak::upgrade) {
        let Some(checker) = core.checker() else { continue };
        // The user's handler may be in an interpreter that has ended.
        let report = |error: Error| {
            if !error.is_after_the_end() {
                tell(error);
            }
        };
        let arrived = || checker.verify(&core, usize::MAX, report) || Instant::now() > deadline;
        checker.fetch_live(&core).unwrap_or_else(report);
        wait_until(arrived);
        list(&core);
    }
}

/// Tells what a checked pool has found and still holds, once.
pub(super) fn list(core: &Core) {
    let Some(checker) = core.checker() else { return };
    let mut live = std::mem::take(&mut *checker.live.lock());
    // A free that failed in a drop has been given up on, with no word to the checker.
    live.retain(|&ptr, _| core.locate_start(ptr, None).is_ok());
    let overruns = checker.overruns.swap(0, Ordering::Relaxed);
    let unchecked = checker.unchecked.swap(0, Ordering::Relaxed) + checker.abandon_pending();
    if live.is_empty() && overruns == 0 && unchecked == 0 {
        return;
    }
    let mut places = HashMap::<_, Vec<&Checked>>::new();
    for block in live.values() {
        places.entry(Arc::as_ptr(&block.origin)).or_default().push(block);
    }
    let mut places: Vec<_> = places.into_values().collect();
    let bytes = |blocks: &[&Checked]| blocks.iter().map(|block| block.size as u64).sum::<u64>();
    places.sort_by_cached_key(|blocks| Reverse(bytes(blocks)));
    let amount = |blocks: &[&Checked]| {
        let plural = if blocks.len() == 1 { "" } else { "s" };
        format!("{} in {} block{plural}", ByteSize(bytes(blocks)), blocks.len())
    };

    let (name, total) = (core.name(), amount(&places.concat()));
    let mut text =
        format!("pool {name} ends with {total} live; overruns: {overruns}; unchecked: {unchecked}");
    let rest = places.split_off(SHOWN_ORIGINS.min(places.len()));
    for blocks in &places {
        _ = write!(text, "\n  {}, allocated at{}", amount(blocks), blocks[0].origin);
    }
    if !rest.is_empty() {
        _ = write!(text, "\n  {}, from {} other places", amount(&rest.concat()), rest.len());
    }
    tell(text);
}
