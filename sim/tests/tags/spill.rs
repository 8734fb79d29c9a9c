//! Host pages for the requests that the device has no room for.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use streampool_pool::internal::PrivatePools;
use streampool_pool::{Backing, Error, Pool, Queue, tag};
use streampool_sim::{Call, Fault};

use crate::{Block, GIB, MIB, Rig, stalled};

fn capped() -> (Rig, Queue) {
    let rig = Rig::new(stalled(), |pool| pool.limit(GIB).spill(GIB / 2));
    let [queue] = rig.queues();
    (rig, queue)
}

/// Allocates `count` blocks of 16 MiB and frees them.
fn step(rig: &Rig, queue: &Queue, count: usize) {
    let blocks: Vec<Block> =
        (0..count).map(|it| rig.alloc_filled(queue, 16 * MIB, it as u8)).collect();
    for (index, block) in blocks.into_iter().enumerate().rev() {
        if index % 16 == 0 {
            rig.assert_filled(queue, block, index as u8);
        }
        rig.free(queue, block);
    }
}

#[test]
fn a_long_batch_spills_and_the_later_ones_do_not() {
    let (rig, queue) = capped();
    step(&rig, &queue, 64);
    assert_eq!(rig.on_host(), 0);
    step(&rig, &queue, 80);
    assert_eq!(
        (rig.pool.stats().spilled, rig.on_host(), rig.on_device()),
        (256 * MIB, 256 * MIB, GIB)
    );

    // Nothing tells the pool to look: no trim, and no synchronisation of the queue or the device.
    (0..3).for_each(|_| step(&rig, &queue, 60));
    assert_eq!((rig.pool.stats().spilled, rig.on_host()), (0, 0));
    let calls = rig.pool.stats().driver_calls;
    step(&rig, &queue, 60);
    assert_eq!(rig.pool.stats().driver_calls, calls);
}

#[test]
fn free_host_pages_serve_no_request_that_the_device_could() {
    let (rig, queue) = capped();
    let full = rig.alloc(&queue, GIB);
    let spilled = [300, 8 * MIB].map(|len| rig.cycle(&queue, len));
    rig.free(&queue, full);
    assert!(rig.on_host() > 0);
    for block in spilled {
        assert!(!rig.alloc(&queue, block.len).overlaps(block));
    }
    queue.synchronize().unwrap();
    assert_eq!(rig.on_host(), 0);
}

#[test]
fn a_batch_reuses_the_pages_that_it_has_spilled_to() {
    let (rig, queue) = capped();
    rig.alloc(&queue, GIB);
    rig.cycle(&queue, 32 * MIB);
    let creates = rig.sim.calls(Call::Create);
    (0..200).for_each(|it| _ = rig.cycle(&queue, (1 + it % 32) * MIB + 1));
    assert!(rig.sim.calls(Call::Create) <= creates + 1);
}

#[test]
fn past_the_allowance_the_error_is_the_usual_one() {
    let (rig, queue) = capped();
    let [other] = rig.queues();
    rig.alloc(&queue, GIB);
    let spilled = rig.alloc(&queue, 400 * MIB);
    let refusal = rig.refusal(&queue, 200 * MIB);
    assert_eq!((refusal.size, refusal.spilled), (200 * MIB, 400 * MIB));
    assert!(refusal.to_string().contains("raise `spill`"), "{refusal}");

    // All of it is there for another queue and another tag, though the free is pending.
    rig.free(&queue, spilled);
    let _tag = tag("other");
    rig.alloc(&other, GIB / 2);
}

#[test]
fn a_full_device_spills_as_a_limit_does() {
    let rig = Rig::new(stalled().memory(64 * MIB), |pool| pool.spill(32 * MIB));
    let [queue] = rig.queues();
    let other = Pool::builder(&rig.device).build().unwrap();
    drop(other.alloc(&queue, 60 * MIB));
    rig.alloc(&queue, 60 * MIB);
    assert_eq!(rig.on_host(), 0, "the other pool's free memory comes first");
    rig.alloc(&queue, 20 * MIB);
    assert_eq!(rig.on_host(), 20 * MIB);
}

#[test]
fn a_growable_buffer_spills_its_end() {
    let (rig, queue) = capped();
    let mut buffer = rig.pool.alloc_growable(&queue, 2 * GIB).unwrap();
    buffer.resize(GIB).and_then(|()| buffer.resize(GIB + 10 * MIB)).unwrap();
    buffer.fill(1).unwrap();
    assert_eq!(rig.on_host(), 10 * MIB);
    buffer.resize(MIB).unwrap();
    rig.alloc(&queue, GIB - 32 * MIB);
    queue.synchronize().unwrap();
    assert_eq!(rig.on_host(), 0);
}

#[test]
fn what_would_stay_slow_or_cannot_be_mapped_is_refused() {
    let rig = Rig::new(stalled(), |pool| pool.limit(8 * MIB).spill(GIB).shareable(true));
    let [queue] = rig.queues();
    let mut spilled = rig.pool.alloc(&queue, 16 * MIB).unwrap();
    assert!(matches!(spilled.export(), Err(Error::Unsupported(why)) if why.contains("spilled")));
    // SAFETY: it is refused.
    let for_guest =
        unsafe { streampool_pool::internal::export_for_guest(&rig.pool, spilled.ptr()) };
    assert!(matches!(for_guest, Err(Error::Unsupported(why)) if why.contains("spilled")));
    let pools = PrivatePools::new(&rig.pool, || false);
    pools.retain((0, 1), None).unwrap();
    assert!(matches!(pools.alloc((0, 1), queue.raw(), 16 * MIB), Err(Error::OutOfMemory(_))));

    let on_slabs = Pool::builder(&rig.device).backing(Backing::Slabs).spill(GIB).build();
    assert!(matches!(on_slabs, Err(Error::Setting { name, .. }) if name == "spill"));
}

#[test]
fn the_error_says_when_it_is_the_host_that_is_full() {
    let rig = Rig::new(stalled().memory(64 * MIB), |pool| pool.spill(GIB));
    let [queue] = rig.queues();
    let error = rig.refusal(&queue, 100 * MIB);
    assert!(error.host_is_full && error.to_string().contains("free host memory"), "{error}");
    assert!(!rig.refusal(&queue, 2 * GIB).host_is_full);
}

#[test]
fn a_failure_while_a_queues_wait_releases_host_pages_is_heard_at_once() {
    for nth in 0..16 {
        let (rig, queue) = capped();
        let [other] = rig.queues();
        rig.alloc(&queue, GIB);
        rig.cycle(&other, 8 * MIB);
        let heard = Arc::new(AtomicBool::new(false));
        let flag = heard.clone();
        rig.device.platform().on_error(move |_| flag.store(true, Relaxed));
        rig.sim.inject(Fault::nth(nth));
        let failed = queue.synchronize().is_err();
        assert_eq!(failed || heard.load(Relaxed), rig.sim.failed_calls() > 0);
        rig.sim.clear_faults();
    }
}
