//! Ordinary programs that once made the pool hold far too much, or call the driver far too often.

use streampool_pool::{Backing, Pool};
use streampool_sim::{Call, Sim};

use crate::{GIB, MIB, Rig, log_uniform, stalled};

#[track_caller]
fn assert_lean(pool: &Pool) {
    let stats = pool.stats();
    assert!(stats.peak_reserved <= stats.peak_used / 4 * 5 + 64 * MIB, "{stats:?}");
}

#[test]
fn small_results_do_not_hold_the_pages_of_their_temporaries() {
    let cases = [(40 * MIB, 3 * MIB / 2), (6 * MIB, 5 * MIB / 2), (900 << 10, 20 << 10)];
    for (temporary, kept) in cases {
        let rig = Rig::new(Sim::builder(), |pool| pool);
        let [queue] = rig.queues();
        let pair = |_| (rig.alloc(&queue, temporary), rig.alloc(&queue, kept)).0;
        let temporaries: Vec<_> = (0..500).map(pair).collect();
        temporaries.into_iter().for_each(|block| rig.free(&queue, block));
        (0..18).for_each(|_| _ = rig.alloc(&queue, 26 * temporary));
        assert_lean(&rig.pool);
    }
}

#[test]
fn nor_with_a_scratch_block_after_each() {
    let rig = Rig::new(Sim::builder(), |pool| pool);
    let [queue] = rig.queues();
    rig.alloc(&queue, GIB);
    rig.cycle(&queue, 8 * GIB);
    let step = |_| {
        let (temporary, _) = (rig.alloc(&queue, 40 * MIB), rig.alloc(&queue, 3 * MIB / 2));
        rig.cycle(&queue, 100 * MIB);
        temporary
    };
    let temporaries: Vec<_> = (0..700).map(step).collect();
    temporaries.into_iter().for_each(|block| rig.free(&queue, block));
    (0..26).for_each(|_| _ = rig.alloc(&queue, GIB));
    assert_lean(&rig.pool);
}

#[test]
fn queues_that_take_turns_keep_their_buckets() {
    let rig = Rig::new(Sim::builder(), |pool| pool);
    let queues = rig.queues::<200>();
    let hits_after_a_round = || {
        queues.iter().for_each(|queue| _ = rig.cycle(queue, 4096));
        rig.pool.stats().bucket_hits
    };
    let [.., before, after] = [(); 4].map(|()| hits_after_a_round());
    assert_eq!(after - before, 200);
}

#[test]
fn statistics_at_each_step_leave_the_buckets_full() {
    let rig = Rig::new(Sim::builder(), |pool| pool);
    let [queue] = rig.queues();
    for step in 0..3 {
        let blocks: Vec<_> = (0..1000).map(|_| rig.alloc(&queue, 512)).collect();
        blocks.into_iter().for_each(|block| rig.free(&queue, block));
        assert_eq!(rig.pool.stats().bucket_hits, step * 1000);
    }
}

#[test]
fn a_block_kept_from_each_step_holds_no_page_of_its_own() {
    [4, 20 << 10, 100 << 10].into_iter().for_each(keep_one_from_each_step);
}

fn keep_one_from_each_step(size: usize) {
    let rig = Rig::new(Sim::builder(), |pool| pool);
    let ([queue], mut rng) = (rig.queues(), fastrand::Rng::with_seed(1));
    for _ in 0..150 {
        let count = rng.usize(100..400);
        let blocks: Vec<_> =
            (0..count).map(|_| rig.alloc(&queue, rng.usize(64 << 10..MIB))).collect();
        rig.alloc(&queue, size);
        blocks.into_iter().rev().for_each(|block| rig.free(&queue, block));
        rig.cycle(&queue, rng.usize(200..250) * MIB);
    }
    assert_lean(&rig.pool);
}

#[test]
fn streams_in_turn_share_their_memory() {
    let rig = Rig::new(Sim::builder(), |pool| pool);
    let (queues, mut rng) = (rig.queues::<256>(), fastrand::Rng::with_seed(1));
    for queue in queues.iter().cycle().take(600) {
        let blocks = [(); 8].map(|()| rig.alloc(queue, log_uniform(&mut rng, 4096, 16 * MIB)));
        blocks.into_iter().for_each(|block| rig.free(queue, block));
    }
    assert_lean(&rig.pool);
    let stats = rig.pool.stats();
    assert_eq!((stats.allocs, stats.frees, stats.used), (4800, 4800, 0), "parked lanes count too");
}

#[test]
fn idle_slabs_that_are_too_small_go_before_the_pool_grows() {
    for free_waits in [true, false] {
        let rig =
            Rig::new(Sim::builder().free_waits(free_waits), |pool| pool.backing(Backing::Slabs));
        let [queue] = rig.queues();
        (1..=100).for_each(|step| _ = rig.cycle(&queue, step * 4 * MIB));
        assert_lean(&rig.pool);
        let made = rig.sim.calls(Call::Alloc);
        (1..=100).for_each(|step| _ = rig.cycle(&queue, step * 4 * MIB));
        assert_eq!(rig.sim.calls(Call::Alloc), made, "it has settled");
    }
}

#[test]
fn but_not_if_that_would_wait_for_the_device() {
    let rig = Rig::new(Sim::builder(), |pool| pool.backing(Backing::Slabs));
    let [queue, busy] = rig.queues();
    let (block, _hold) = (rig.alloc(&busy, MIB), rig.sim.hold(&busy));
    rig.sim.kernel(&busy, block.ptr, block.len);
    (1..=50).for_each(|step| _ = rig.cycle(&queue, step * 4 * MIB));
    assert_eq!(rig.sim.host_waits(), 0);
}

#[test]
fn a_pool_that_is_trimmed_after_each_request_regrows_in_large_pages() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [queue] = rig.queues();
    let request = || {
        let before = rig.sim.calls(Call::Create);
        let layer = |_| [rig.alloc(&queue, 15 * MIB / 2), rig.cycle(&queue, 59 * MIB)][0];
        let cache: Vec<_> = (0..32).map(layer).collect();
        cache.into_iter().for_each(|block| rig.free(&queue, block));
        rig.drain_and_trim();
        assert_eq!(rig.sim.usage().held, 0);
        rig.sim.calls(Call::Create) - before
    };
    let pages = [(); 4].map(|()| request());
    // That is how many of PyTorch's 20 MiB pages the request's 299 MiB take.
    assert!(pages[2].max(pages[3]) <= 15, "{pages:?}");
    assert_lean(&rig.pool);
}

#[test]
fn the_cost_of_a_spike_near_a_small_limit_ends_with_it() {
    let rig = Rig::new(Sim::builder(), |pool| pool.limit(GIB));
    let ([queue], mut rng) = (rig.queues(), fastrand::Rng::with_seed(1));
    let spike: Vec<_> = (0..101).map(|_| rig.alloc(&queue, 10 * MIB)).collect();
    spike.into_iter().for_each(|block| rig.free(&queue, block));
    let before = rig.pool.stats();
    for _ in 0..200 {
        let blocks = [(); 8].map(|()| rig.alloc(&queue, log_uniform(&mut rng, 2 * MIB, 16 * MIB)));
        blocks.into_iter().for_each(|block| rig.free(&queue, block));
    }
    let after = rig.pool.stats();
    assert_eq!(after.page_calls, before.page_calls);
    assert_eq!(after.own_range_hits - before.own_range_hits, 1600);
}

#[test]
fn reservations_grow_with_need() {
    let rig = Rig::new(Sim::builder(), |pool| pool);
    let [queue] = rig.queues();
    rig.alloc(&queue, 8 * MIB);
    assert!(rig.sim.usage().addresses <= GIB);
    (0..60).for_each(|_| _ = rig.alloc(&queue, GIB));
    assert!(rig.sim.calls(Call::Reserve) <= 4);
}

#[test]
fn rising_requests_on_the_slabs_of_a_busy_device_leave_few_behind() {
    let rig = Rig::new(stalled(), |pool| pool.backing(streampool_pool::Backing::Slabs));
    let [queue, busy] = rig.queues();
    let (_hold, other) = (rig.sim.hold(&busy), rig.alloc(&busy, 256));
    for size in (1..=100).map(|step| step * 4 * MIB) {
        rig.cycle(&queue, size);
        queue.synchronize().unwrap();
    }
    assert!(rig.pool.stats().peak_reserved <= 4 * 400 * MIB, "{:?}", rig.pool.stats());
    rig.free(&busy, other);
}

#[test]
fn blocks_a_little_larger_than_a_page_strand_little() {
    for (layers, token) in [(60, 87_849), (67, 183_533), (28, 113_800)] {
        let rig = Rig::new(Sim::builder(), |pool| pool);
        let [queue] = rig.queues();
        for _ in 0..2 {
            let mut cache: Vec<_> = (0..layers).map(|_| rig.alloc(&queue, token)).collect();
            for length in 2..300 {
                for layer in &mut cache {
                    rig.free(&queue, std::mem::replace(layer, rig.alloc(&queue, length * token)));
                }
            }
            cache.into_iter().for_each(|layer| rig.free(&queue, layer));
        }
        assert_lean(&rig.pool);
    }
}
