//! How much a pool takes, and when it lets go.

use std::sync::Arc;

use streampool_pool::{Backing, Error, MemoryKind, Pool, QueueOptions, Request};
use streampool_sim::Sim;

use crate::{GIB, MIB, Rig, log_uniform, stalled};

#[test]
fn a_pool_grows_to_its_slack_and_then_moves_pages() {
    for (slack, moves) in [(0.0, true), (1.0, false)] {
        let rig = Rig::new(stalled(), |pool| pool.slack(slack).limit(GIB));
        let queues = rig.queues::<1>();
        rig.checkerboard(&queues, 8, 8 * MIB);
        rig.alloc(&queues[0], 32 * MIB);
        let stats = rig.pool.stats();
        assert_eq!(stats.moves > 0, moves, "{stats:?}");
        assert!(stats.peak_reserved as f64 <= (64 * MIB) as f64 * (1.0 + slack), "{stats:?}");
    }
}

#[test]
fn recurring_moves_widen_the_slack_until_they_stop() {
    let rig = Rig::new(Sim::builder(), |pool| pool);
    let ([queue], mut rng) = (rig.queues(), fastrand::Rng::with_seed(1));
    let mut blocks = Vec::new();
    let mut stretch = || {
        let moves = rig.pool.stats().moves;
        for _ in 0..500 {
            if blocks.len() == 12 {
                rig.free(&queue, blocks.swap_remove(rng.usize(..12)));
            }
            blocks.push(rig.alloc(&queue, log_uniform(&mut rng, 2 * MIB, 32 * MIB)));
        }
        rig.pool.stats().moves - moves
    };
    let (moves, stats) = ([(); 4].map(|()| stretch()), rig.pool.stats());
    assert!(moves[0] > 10 && moves[3] < 5, "{moves:?}");
    assert!(stats.peak_reserved <= stats.peak_used + 72 * MIB, "{stats:?}");
}

#[test]
fn a_cycle_of_sizes_stops_passing_the_same_memory_back_and_forth() {
    let settles = |sizes: &[usize], queues: usize, undeclared: bool| {
        let rig = Rig::new(Sim::builder(), |pool| pool);
        let queue =
            || rig.device.create_queue_with(QueueOptions::new().undeclared_uses(undeclared));
        let queues: Vec<_> = (0..queues).map(|_| queue().unwrap()).collect();
        let cycles = |count| {
            for (&size, queue) in (0..count).flat_map(|_| sizes.iter().zip(queues.iter().cycle())) {
                drop(rig.pool.alloc(queue, size).unwrap());
            }
            rig.pool.stats()
        };
        let (warm, later) = (cycles(200), cycles(50));
        assert_eq!((later.moves, later.driver_calls), (warm.moves, warm.driver_calls), "{sizes:?}");
        assert!(later.peak_reserved <= later.peak_used / 20 * 21 + 20 * MIB, "{later:?}");
    };
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut sizes = |most| [(); 10].map(|()| log_uniform(&mut rng, 64, most));
        settles(&sizes(GIB), 1, seed % 2 == 0);
        settles(&sizes(MIB), 5, false);
    }
    // The benchmark's loop of `torch.empty`.
    settles(&Vec::from_iter((8..28).step_by(2).map(|bits| 1 << bits)), 1, true);
}

#[test]
fn pages_are_as_large_as_the_manual_says() {
    for (limit, page) in [(4 * GIB, 2 * MIB), (usize::MAX, 32 * MIB)] {
        let rig = Rig::new(stalled(), |pool| pool.limit(limit).initial_size(limit.min(16 * GIB)));
        let usage = rig.sim.usage();
        assert_eq!(usage.held / usage.pages, page);
    }
}

#[test]
fn the_initial_size_is_rounded_to_fit_the_limit() {
    const SIZE: usize = 5 * MIB + 255;
    for (backing, held) in [(Backing::Pages, 4 * MIB), (Backing::Slabs, 5 * MIB)] {
        let rig = Rig::new(stalled(), |pool| pool.backing(backing).initial_size(SIZE).limit(SIZE));
        assert_eq!(rig.sim.usage().held, held);
    }
}

#[test]
fn a_pool_over_the_users_memory_keeps_to_its_aligned_part() {
    let rig = Rig::new(stalled(), |pool| pool);
    let memory = rig.pool.alloc_sync(4096).unwrap();
    // SAFETY: the memory is idle, and outlives the inner pool.
    let inner = unsafe { Pool::builder(&rig.device).over(memory.ptr().offset(1), 1022) };
    assert_eq!(inner.build().unwrap().stats().reserved, 512);
}

#[test]
fn pages_are_refused_where_there_are_none() {
    let device = Sim::builder().pages(false).build().platform().device(0).unwrap();
    let built = Pool::builder(&device).backing(Backing::Pages).build();
    assert!(built.is_err_and(|error| error.to_string().contains("cannot map pages")));
}

#[test]
fn an_isolated_block_is_one_allocation_and_goes_back_after_its_free() {
    for backing in [Backing::Pages, Backing::Slabs] {
        let sim = Sim::builder().max_alloc(4 * MIB).free_waits(false);
        let rig = Rig::new(sim, |pool| pool.backing(backing));
        let [queue] = rig.queues();
        let isolated = |len| rig.pool.alloc(&queue, Request::new(len).isolated());
        assert!(matches!(isolated(4 * MIB + 1), Err(Error::Unsupported(_))));
        (0..10).for_each(|_| drop(isolated(4 * MIB).unwrap()));
        queue.synchronize().unwrap();
        assert_eq!((rig.sim.usage().peak_held, rig.sim.usage().held), (4 * MIB, 0));
    }
}

#[test]
fn a_dropped_pool_ends_with_its_last_block() {
    let rig = Rig::new(Sim::builder(), |pool| pool);
    let ([queue], alive) = (rig.queues(), Arc::new(()));
    let witness = alive.clone();
    let pool =
        Pool::builder(&rig.device).on_out_of_memory(move |_| Arc::strong_count(&witness) == 0);
    let buffer = pool.build().unwrap().alloc(&queue, 4096).unwrap();
    assert_eq!(Arc::strong_count(&alive), 2);
    drop(buffer);
    assert_eq!((Arc::strong_count(&alive), rig.sim.usage().held), (1, 0));
}

#[test]
fn a_default_pool_keeps_its_memory_when_its_handles_are_gone() {
    let rig = Rig::new(Sim::builder(), |pool| pool);
    let default = || rig.device.default_pool(MemoryKind::Host).unwrap();
    drop(default().alloc_sync(4096).unwrap());
    rig.device.synchronize().unwrap();
    assert!(default().stats().reserved > 0 && default().kind() == MemoryKind::Host);
}

#[test]
fn a_queues_buckets_keep_little_from_the_others() {
    let rig = Rig::new(Sim::builder(), |pool| pool.slack(1.0));
    let [a, b] = rig.queues();
    let blocks: Vec<_> = (0..256).map(|_| rig.alloc(&a, MIB / 4)).collect();
    blocks.into_iter().for_each(|block| rig.free(&a, block));
    (0..256).for_each(|_| _ = rig.alloc(&b, MIB / 4));
    assert!(rig.pool.stats().reserved <= 98 * MIB, "{:?}", rig.pool.stats());
}

#[test]
fn a_trim_forgets_the_peak_that_the_slack_follows() {
    let rig = Rig::new(stalled(), |pool| pool.slack(0.0).limit(GIB));
    let queues = rig.queues::<1>();
    rig.cycle(&queues[0], 512 * MIB);
    rig.drain_and_trim();
    rig.refusal(&queues[0], 2 * GIB);
    rig.checkerboard(&queues, 8, 8 * MIB);
    rig.alloc(&queues[0], 32 * MIB);
    assert_eq!(rig.pool.stats().reserved, 64 * MIB);
}

#[test]
fn small_blocks_have_pages_of_their_own() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [queue] = rig.queues();
    let blocks = [256, MIB, MIB + 1].map(|len| rig.alloc(&queue, len));
    let footprint = |count| rig.sim.footprint(blocks[..count].iter().map(|it| (it.ptr, it.len)));
    assert_eq!([2, 3].map(footprint), [2 * MIB, 4 * MIB]);
}

#[test]
fn a_checked_block_that_is_isolated_has_room_for_its_guard() {
    let rig = Rig::new(Sim::builder(), |pool| pool.settings("check=true").unwrap());
    drop(rig.pool.alloc(&rig.queues::<1>()[0], Request::new(2 * MIB).isolated()).unwrap());
}

#[test]
fn a_buffer_is_written_and_read_in_pieces_with_a_short_last_one() {
    let rig = Rig::new(stalled(), |pool| pool);
    let bytes: Vec<_> = (0..2 * MIB + 77).map(|at| (at % 251) as u8).collect();
    let (mut buffer, mut found) = (rig.pool.alloc_sync(bytes.len()).unwrap(), vec![0; bytes.len()]);
    buffer.write(0, &bytes).and_then(|()| buffer.read(0, &mut found)).unwrap();
    assert!(found == bytes);
}
