//! Limits, headroom and drivers that cannot be trusted to refuse.

use std::thread;

use streampool_pool::{Backing, Error};
use streampool_sim::{Pace, Sim};

use crate::{GIB, MIB, Rig, log_uniform, stalled};

#[test]
fn a_limit_is_never_exceeded_even_briefly() {
    for (seed, backing) in [(1, Backing::Pages), (2, Backing::Pages), (3, Backing::Slabs)] {
        let limit = 301 * MIB;
        let rig =
            Rig::new(Sim::builder().pace(Pace::Lag(50)), |pool| pool.limit(limit).backing(backing));
        let (queues, mut rng) = (rig.queues::<3>(), fastrand::Rng::with_seed(seed));
        let (mut blocks, mut refusals) = (Vec::new(), 0);
        for _ in 0..2000 {
            let queue = &queues[rng.usize(..3)];
            match rig.try_alloc(queue, log_uniform(&mut rng, 4096, 100 * MIB)) {
                Ok(block) => blocks.push((queue, block)),
                Err(Error::OutOfMemory(_)) => {
                    refusals += 1;
                    rng.shuffle(&mut blocks);
                    blocks
                        .drain(blocks.len() / 2..)
                        .for_each(|(queue, block)| rig.free(queue, block));
                }
                Err(error) => panic!("{error}"),
            }
        }
        assert!(refusals > 10 && rig.sim.usage().peak_held <= limit, "{:?}", rig.sim.usage());
    }
}

#[test]
fn headroom_is_left_for_other_libraries() {
    let rig = Rig::new(Sim::builder().memory(GIB), |pool| pool.headroom(200 * MIB));
    let [queue] = rig.queues();
    let granted = std::iter::from_fn(|| rig.try_alloc(&queue, 8 * MIB).ok()).count();
    assert_eq!(granted, (1024 - 200) / 8);
    assert!(rig.sim.usage().peak_held <= GIB - 200 * MIB);
}

#[test]
fn running_out_says_where_the_memory_is() {
    let rig = Rig::new(stalled().memory(2 * GIB), |pool| pool.limit(GIB));
    let queues = rig.queues::<4>();
    rig.checkerboard(&queues, 16, 64 * MIB);
    let figures = rig.refusal(&queues[0], 600 * MIB);
    assert_eq!((figures.size, figures.used, figures.limit), (600 * MIB, 512 * MIB, Some(GIB)));
    assert_eq!(figures.used + figures.pending + figures.cached, figures.reserved);
    assert_eq!(figures.device_free, Some(2 * GIB - rig.sim.usage().held));
}

#[test]
fn a_refused_growth_keeps_nothing() {
    for backing in [Backing::Pages, Backing::Slabs] {
        let rig = Rig::new(Sim::builder().memory(24 * GIB), |pool| pool.backing(backing));
        let [queue] = rig.queues();
        rig.alloc(&queue, 16 * GIB);
        let held = rig.sim.usage().held;
        rig.refusal(&queue, 9 * GIB);
        assert!(rig.sim.usage().held <= held);
        rig.alloc(&queue, 7 * GIB);
    }
}

#[test]
fn a_driver_that_overcommits_is_not_asked_to() {
    for backing in [Backing::Pages, Backing::Slabs] {
        let rig = Rig::new(Sim::builder().memory(30 * GIB).overcommits(true), |pool| {
            pool.backing(backing)
        });
        let [queue] = rig.queues();
        rig.alloc(&queue, 16 * GIB);
        rig.refusal(&queue, 16 * GIB);
    }
}

#[test]
fn a_request_past_the_largest_allocation_is_built_from_pages_or_told_apart() {
    let capped = || Sim::builder().max_alloc(4 * MIB);
    let rig = Rig::new(capped(), |pool| pool);
    rig.alloc(&rig.queues::<1>()[0], GIB);

    let rig = Rig::new(capped(), |pool| pool.backing(Backing::Slabs));
    let [queue] = rig.queues();
    assert!(matches!(rig.try_alloc(&queue, GIB), Err(Error::Unsupported(_))));
    rig.alloc(&queue, 4 * MIB);
}

#[test]
fn a_pending_slab_survives_pressure_from_another_queue() {
    let sim = stalled().pages(false).late_fences(false).free_waits(false).memory(GIB);
    let rig = Rig::new(sim, |pool| pool);
    let [a, b] = rig.queues();
    let pending = rig.cycle(&a, 600 * MIB);
    assert_eq!(rig.pool.trim(0).unwrap(), 0);
    assert!(rig.sim.physical(pending.ptr).is_some());
    // Only a new slab can serve this, so the host must first see the old one finish.
    rig.alloc(&b, 900 * MIB);
    assert!(rig.pool.stats().host_waits > 0);
}

#[test]
fn a_busy_queue_cannot_starve_a_request_that_waits_for_its_frees() {
    let rig = Rig::new(Sim::builder(), |pool| pool.limit(64 * MIB));
    let [busy] = rig.queues();
    let mut hold = rig.sim.hold(&busy);
    rig.cycle(&busy, 64 * MIB);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| rig.pool.alloc_sync(64 * MIB));
        // During each of its waits, the queue gets more work, and the memory again if it can.
        for waits in 0..20 {
            while rig.sim.host_waits() <= waits && !waiter.is_finished() {
                thread::yield_now();
            }
            let next = rig.sim.hold(&busy);
            if let Ok(block) = rig.try_alloc(&busy, 64 * MIB) {
                rig.free(&busy, block);
            }
            hold = next;
        }
        drop(hold);
        let buffer = waiter.join().unwrap().unwrap();
        rig.sim.allocated_sync(buffer.ptr(), buffer.size());
    });
}

#[test]
fn a_higher_limit_is_advised_only_if_the_device_has_the_room() {
    let rig = Rig::new(Sim::builder().memory(GIB), |pool| pool.limit(64 * MIB));
    let [queue] = rig.queues();
    let advises = |size| rig.refusal(&queue, size).to_string().contains("raise the pool's limit");
    assert!(advises(128 * MIB) && !advises(2 * GIB));
}
