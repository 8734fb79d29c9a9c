//! Moving, pinning, sharing and returning pages.

use streampool_pool::Backing;
use streampool_sim::{Call, Pace, Sim};

use crate::{GIB, MIB, Rig, log_uniform, stalled};

#[test]
fn half_a_limit_freed_in_holes_serves_45_percent() {
    const LIMIT: usize = 4 * GIB;
    let rig = Rig::new(stalled(), |pool| pool.limit(LIMIT));
    let queues = rig.queues::<1>();
    let kept = rig.checkerboard(&queues, 64, 64 * MIB);
    let large = rig.alloc_filled(&queues[0], LIMIT / 100 * 45, 0xEE);
    let stats = rig.pool.stats();
    assert!(stats.moves > 0 && stats.inserted_waits == 0 && rig.sim.host_waits() == 0, "{stats:?}");
    assert!(rig.sim.usage().peak_held <= LIMIT);
    rig.assert_intact(&queues[0], &kept);
    rig.assert_filled(&queues[0], large, 0xEE);
}

#[test]
fn holes_pending_on_four_streams_serve_a_quarter_of_the_limit() {
    let rig = Rig::new(stalled(), |pool| pool.limit(4 * GIB));
    let queues = rig.queues::<4>();
    let kept = rig.checkerboard(&queues, 64, 64 * MIB);
    rig.alloc_filled(&queues[0], GIB, 0xEE);
    assert_eq!(rig.sim.host_waits(), 0);
    rig.assert_intact(&queues[0], &kept);
}

#[test]
fn small_blocks_do_not_strand_a_large_free_range() {
    let rig = Rig::new(stalled(), |pool| pool.limit(16 * GIB));
    let [queue] = rig.queues();
    rig.cycle(&queue, 11 * GIB);
    let kept: Vec<_> =
        (0..30).map(|index| (index, rig.alloc_filled(&queue, 16 * MIB, index as u8))).collect();
    rig.alloc_filled(&queue, 11 * GIB, 0xEE);
    rig.assert_intact(&queue, &kept);
}

#[test]
fn pages_of_small_blocks_serve_a_large_one() {
    let rig = Rig::new(stalled(), |pool| pool.limit(64 * MIB));
    let [a, b] = rig.queues();
    let small: Vec<_> = (0..1024).map(|_| rig.alloc(&a, 64 << 10)).collect();
    small.into_iter().for_each(|block| rig.free(&a, block));
    rig.alloc(&b, 64 * MIB);
}

#[test]
fn addresses_and_mappings_stay_bounded_in_a_long_irregular_run() {
    let rig = Rig::new(Sim::builder().pace(Pace::Lag(20)), |pool| pool.slack(0.0));
    let (queues, mut rng) = (rig.queues::<2>(), fastrand::Rng::with_seed(1));
    let mut blocks = Vec::new();
    let mut stretch = || {
        let (moves, mut peak) = (rig.pool.stats().moves, [0; 3]);
        for _ in 0..1500 {
            while blocks.len() > rng.usize(4..16) {
                let (queue, block) = blocks.swap_remove(rng.usize(..blocks.len()));
                rig.free(queue, block);
            }
            let queue = &queues[rng.usize(..2)];
            blocks.push((queue, rig.alloc(queue, log_uniform(&mut rng, MIB, 256 * MIB))));
            let usage = rig.sim.usage();
            peak = [
                peak[0].max(usage.addresses),
                peak[1].max(usage.mappings),
                peak[2].max(usage.events),
            ];
        }
        println!("addresses, mappings, events: {peak:?}; {} moves", rig.pool.stats().moves - moves);
        peak
    };
    let peaks = [(); 6].map(|()| stretch());
    assert!(rig.pool.stats().moves > 100, "the run must keep moving pages");
    for figure in 0..3 {
        let [early, late] =
            [&peaks[..2], &peaks[4..]].map(|part| part[0][figure].max(part[1][figure]));
        assert!(late <= early * 3 / 2 + 8, "{peaks:?}");
    }
}

#[test]
fn pinned_pages_stay_put_through_the_free_trims_and_moves() {
    let rig = Rig::new(Sim::builder(), |pool| pool.limit(GIB));
    let queues = rig.queues::<1>();
    let [queue] = &queues;
    let block = rig.alloc(queue, 64 * MIB);
    let pages =
        || [0, 32 * MIB, 64 * MIB - 1].map(|offset| rig.sim.physical(block.ptr.offset(offset)));
    let (pin, before) = (rig.pool.pin(block.ptr).unwrap(), pages());
    rig.free(queue, block);
    rig.drain_and_trim();
    assert_eq!((pages(), rig.pool.stats().pinned), (before, 64 * MIB));

    let kept = rig.checkerboard(&queues, 14, 64 * MIB);
    rig.cycle(queue, 512 * MIB);
    assert!(rig.pool.stats().moves > 0);
    assert_eq!(pages(), before);

    drop(pin);
    kept.into_iter().for_each(|(_, block)| rig.free(queue, block));
    rig.drain_and_trim();
    assert_eq!(rig.sim.usage().held, 0);
}

#[test]
fn a_peer_reaches_present_future_and_moved_memory() {
    for backing in [Backing::Pages, Backing::Slabs] {
        let rig = Rig::new(stalled().devices(2), |pool| pool.backing(backing).limit(GIB));
        let peer = rig.device.platform().device(1).unwrap();
        let (queues, remote) = (rig.queues::<1>(), peer.create_queue().unwrap());
        let mut blocks = rig.checkerboard(&queues, 12, 64 * MIB);
        rig.pool.allow_peer(&peer).unwrap();
        let later = if backing == Backing::Pages { [64, 500] } else { [64, 128] };
        blocks.extend(later.map(|mib| (0, rig.alloc(&queues[0], mib * MIB))));
        remote.wait(&queues[0].record().unwrap()).unwrap();
        for (_, block) in blocks {
            rig.sim.kernel(&remote, block.ptr, block.len);
            rig.pool.record_use(&remote, block.ptr).unwrap();
            rig.free(&queues[0], block);
        }
        rig.alloc(&queues[0], 900 * MIB);
    }
}

#[test]
fn what_trim_reports_has_really_gone_back() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [queue] = rig.queues();
    let blocks = [(); 3].map(|()| rig.alloc(&queue, 64 * MIB));
    blocks.into_iter().for_each(|block| rig.free(&queue, block));
    assert_eq!(rig.pool.trim(0).unwrap(), 0, "the frees are pending");
    let held = rig.sim.usage().held;
    assert_eq!((rig.drain_and_trim(), rig.sim.usage().held), (held, 0));
    assert_eq!(rig.sim.calls(Call::Unmap), rig.sim.calls(Call::Map));
    let sim = rig.sim.clone();
    drop((queue, rig));
    sim.finish().unwrap();
}
