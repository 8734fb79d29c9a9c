//! Figures that random programs can only add up, not predict.

use streampool_pool::{Backing, Stats};

use crate::{MIB, Rig, stalled};

#[test]
fn each_allocation_is_counted_under_its_source() {
    let rig = Rig::new(stalled(), |pool| pool.slack(0.0));
    let [a, b] = rig.queues();
    let sources = || {
        let Stats { bucket_hits, own_range_hits, completed_hits, moves, growths, .. } =
            rig.pool.stats();
        [bucket_hits, own_range_hits, completed_hits, moves, growths]
    };
    let [first, _, third] = [(); 3].map(|()| rig.alloc(&a, 8 * MIB));
    assert_eq!(sources(), [0, 0, 0, 0, 3]);
    rig.free(&a, first);
    rig.cycle(&a, 8 * MIB);
    assert_eq!(sources(), [1, 0, 0, 0, 3]);
    rig.cycle(&a, 6 * MIB);
    assert_eq!(sources(), [1, 1, 0, 0, 3]);
    a.synchronize().unwrap();
    rig.cycle(&b, 8 * MIB);
    assert_eq!(sources(), [1, 1, 1, 0, 3]);
    b.synchronize().unwrap();
    rig.free(&a, third);
    rig.alloc(&a, 16 * MIB);
    assert_eq!(sources(), [1, 1, 1, 1, 3]);
}

#[test]
fn buckets_serve_with_no_driver_call_again_after_running_out() {
    let rig = Rig::new(stalled(), |pool| pool.limit(64 * MIB));
    let [queue] = rig.queues();
    let round = || {
        let blocks = [256, 256, 1000, 4096, 4096].map(|len| rig.alloc(&queue, len));
        blocks.into_iter().for_each(|block| rig.free(&queue, block));
    };
    round();
    rig.refusal(&queue, 64 * MIB + 1);
    round();
    let (hits, calls) = (rig.pool.stats().bucket_hits, rig.sim.total_calls());
    (0..10).for_each(|_| round());
    assert_eq!((rig.pool.stats().bucket_hits - hits, rig.sim.total_calls()), (50, calls));
}

#[test]
fn driver_calls_are_those_that_the_driver_saw() {
    for backing in [Backing::Pages, Backing::Slabs] {
        let rig = Rig::new(stalled(), |pool| pool.backing(backing));
        let ([a, b], bare) = (rig.queues(), rig.sim.create_stream(0));
        let before = (rig.pool.stats().driver_calls, rig.sim.total_calls());
        for len in [4096, 4096, 20 * MIB, 30 * MIB, 20 * MIB, 20 * MIB] {
            rig.cycle(&a, len);
            rig.cycle(&b, len);
            rig.cycle(bare, len);
        }
        rig.sim.run_all();
        rig.pool.trim(0).unwrap();
        let counted = rig.pool.stats().driver_calls - before.0;
        assert_eq!(counted, rig.sim.total_calls() - before.1);
    }
}

#[test]
fn the_peak_of_used_bytes_spans_queues() {
    let rig = Rig::new(stalled(), |pool| pool.initial_size(64 * MIB));
    let queues = rig.queues::<3>();
    let blocks = queues.each_ref().map(|queue| (queue, rig.alloc(queue, 8 * MIB)));
    blocks.into_iter().for_each(|(queue, block)| rig.free(queue, block));
    assert_eq!(rig.pool.stats().peak_used, 24 * MIB);
}

#[test]
fn figures_and_the_threshold_catch_up_with_work_that_others_waited_for() {
    let rig = Rig::new(stalled(), |pool| pool.release_threshold(8 * MIB));
    let [queue] = rig.queues();
    let blocks = [4096, 32 * MIB].map(|len| rig.alloc(&queue, len));
    blocks.into_iter().for_each(|block| rig.free(&queue, block));
    rig.pool.catch_up().unwrap();
    assert!(rig.pool.stats().pending > 32 * MIB && rig.pool.stats().reserved > 32 * MIB);
    rig.sim.run_all();
    rig.pool.catch_up().unwrap();
    let stats = rig.pool.stats();
    assert!(stats.pending == 0 && stats.reserved <= 8 * MIB, "{stats:?}");
    assert_eq!(rig.sim.host_waits(), 0);
}
