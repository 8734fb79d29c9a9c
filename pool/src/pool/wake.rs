//! Waking tags, in several pools at once: all of them, or none.

use super::core::Core;
use super::pressure::Attempt;
use super::sleep::{Selection, Turn, with_turn};
use crate::base::{Misuse, Result};
use crate::order::Site;
use crate::placement::Remapped;
use crate::sync::Arc;

/// Wakes the selected tags of `pools`.
pub(crate) fn wake(pools: &[Arc<Core>], tags: Selection, keep_backup: bool) -> Result<()> {
    // Making room may call the user's handlers, so it comes between tries, with no lock held.
    let mut short = try_wake(pools, tags, keep_backup)?;
    for _ in 0..pools.len() {
        let Some((core, bytes)) = short.take() else { break };
        let attempt = |attempt| match attempt {
            Attempt::WithWait => Ok(None),
            Attempt::WithoutWait => {
                let next = try_wake(pools, tags, keep_backup)?;
                Ok(next.is_none_or(|(other, _)| other.id != core.id).then_some(next))
            }
        };
        let site = Site::no_queue(&core.timelines, &core.link);
        short = core.enter(|| core.under_pressure(&site, bytes, bytes, attempt))?;
    }
    short.map_or(Ok(()), |(core, bytes)| Err(core.refusal(bytes)))
}

/// Changes nothing if a pool lacks room, and returns that pool and the bytes that it needs.
fn try_wake<'a>(
    pools: &'a [Arc<Core>],
    tags: Selection,
    keep_backup: bool,
) -> Result<Option<(&'a Core, usize)>> {
    with_turn(pools, || {
        let begin = |core: &'a Arc<Core>| {
            let mut heap = core.heap();
            heap.spaces.review_sleepers();
            let own: Vec<_> = heap.spaces.sleepers.tags().filter(|&tag| tags.has(tag)).collect();
            drop(heap);
            (!own.is_empty()).then(|| Turn::new(core, own))
        };
        let turns: Vec<_> = pools.iter().filter_map(begin).collect();
        let mut mapped = Vec::new();
        for turn in &turns {
            match turn.core.counting(|| remap(turn)) {
                Ok(Some(pages)) => mapped.push(pages),
                failed => {
                    for (turn, pages) in turns.iter().zip(mapped) {
                        turn.core.counting(|| turn.core.heap().undo_remap(pages));
                    }
                    return failed
                        .map(|_| Some((turn.core, turn.core.heap().bytes_to_wake(&turn.tags))));
                }
            }
        }
        turns.iter().filter(|_| keep_backup).for_each(|it| it.core.counting(|| it.pin_backups()));
        // After a failure here the pages stay, as a copy may be running, and a later wake uses them.
        turns.iter().try_for_each(|turn| turn.core.counting(|| turn.copy(false)).map(drop))?;
        pools.iter().for_each(|core| core.backups.keep(|tag| tags.has(tag), keep_backup));
        for turn in &turns {
            let heap = &mut *turn.core.heap();
            turn.tags.iter().for_each(|&tag| heap.spaces.end_group(tag));
            heap.note_used(turn.core.used());
        }
        Ok(None)
    })
}

/// Gives the tags new pages, in exchange for as many free ones as the pool has.
fn remap(turn: &Turn) -> Result<Option<Remapped>> {
    let (core, timelines) = (turn.core, &turn.core.timelines);
    if core.link.is_capturing() {
        return Err(Misuse::Capturing("wake memory").into());
    }
    if core.backups.has_stray_copy(timelines) {
        timelines.synchronize(&core.link)?;
    }
    core.flush();
    let heap = &mut *core.heap();
    heap.poll_all();
    let keep = heap.reserved().saturating_sub(heap.bytes_to_wake(&turn.tags));
    heap.spaces.trim(keep)?;
    heap.spaces.store.budget.look_again();
    heap.remap(&turn.tags)
}
