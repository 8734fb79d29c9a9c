//! A host that runs far ahead of its device.

use streampool_sim::{Call, Pace, Sim};

use crate::{GIB, MIB, Rig, log_uniform, stalled};

/// Four queues replace random blocks of their own, 1,000 operations ahead of the device. With
/// `drift`, one queue at a time has most of the memory, so it must keep changing hands.
fn four_busy_queues(seed: u64, (low, high): (usize, usize), live: usize, drift: bool) -> f64 {
    let rig = Rig::new(Sim::builder().pace(Pace::Lag(1000)), |pool| pool);
    let (queues, mut rng) = (rig.queues::<4>(), fastrand::Rng::with_seed(seed));
    let mut blocks = Vec::new();
    for step in 0..6000 {
        if blocks.len() == live {
            let (queue, block) = blocks.swap_remove(rng.usize(..live));
            rig.free(queue, block);
        }
        let queue = &queues[if drift && rng.u8(..4) > 0 { step / 750 % 4 } else { rng.usize(..4) }];
        blocks.push((queue, rig.alloc(queue, log_uniform(&mut rng, low, high))));
    }
    let (stats, usage) = (rig.pool.stats(), rig.sim.usage());
    assert_eq!((rig.sim.host_waits(), stats.host_waits), (0, 0));
    assert_eq!(rig.sim.calls(Call::Wait), stats.inserted_waits);
    let ratio = usage.peak_held as f64 / usage.peak_needed as f64;
    println!(
        "seed {seed}, {live} blocks of {low} to {high} bytes, drift {drift}: \
         {ratio:.3} of {} MiB, {} waits, {} page calls",
        usage.peak_needed / MIB,
        stats.inserted_waits,
        stats.page_calls,
    );
    ratio
}

#[test]
fn four_busy_queues_hold_little_more_than_is_live_or_pending() {
    let mixes = [
        ((256, 16 * MIB), 1000),
        ((MIB, 64 * MIB), 100),
        ((4096, MIB), 2000),
        ((8 * MIB, 8 * MIB), 64),
    ];
    let mut worst = 0.0_f64;
    for (sizes, live) in mixes {
        for (seed, drift) in [(1, false), (2, false), (3, true)] {
            worst = worst.max(four_busy_queues(seed, sizes, live, drift));
        }
    }
    assert!(worst <= 1.25, "{worst:.3}");
}

#[test]
fn no_wait_is_inserted_within_the_pending_budget_and_memory_stops_there() {
    let rig = Rig::new(stalled(), |pool| pool.pending_budget(256 * MIB));
    let [producer, consumer] = rig.queues();
    for round in 1..=200 {
        let block = rig.alloc(&producer, 16 * MIB);
        consumer.wait(&producer.record().unwrap()).unwrap();
        rig.free(&consumer, block);
        assert!(round > 16 || rig.pool.stats().inserted_waits == 0, "round {round}");
    }
    assert!(rig.sim.usage().peak_held <= 320 * MIB, "{:?}", rig.pool.stats());
    assert_eq!(rig.sim.host_waits(), 0);
}

#[test]
fn declared_uses_do_not_pile_up_with_the_hosts_lead() {
    let rig = Rig::new(stalled(), |pool| pool.limit(4 * GIB));
    let [a, b] = rig.queues();
    let mut early_peak = 0;
    for round in 0..100 {
        let block = rig.alloc(&a, GIB);
        b.wait(&a.record().unwrap()).unwrap();
        rig.sim.kernel(&b, block.ptr, block.len);
        rig.pool.record_use(&b, block.ptr).unwrap();
        a.wait(&b.record().unwrap()).unwrap();
        rig.free(&a, block);
        if round == 4 {
            early_peak = rig.sim.usage().peak_held;
        }
    }
    assert_eq!((rig.sim.usage().peak_held, rig.sim.host_waits()), (early_peak, 0));
}

#[test]
fn sixteen_threads_stay_out_of_the_driver_and_give_way_under_pressure() {
    let rig = Rig::new(Sim::builder(), |pool| pool.limit(256 * MIB));
    let queues = rig.queues::<16>();
    let churn = |rounds| {
        std::thread::scope(|scope| {
            for queue in &queues {
                let rig = &rig;
                scope.spawn(move || {
                    (0..rounds).for_each(|round| _ = rig.cycle(queue, 256 << (round % 8)))
                });
            }
        });
        rig.sim.total_calls()
    };
    let warm = churn(16);
    let calls = churn(500) - warm;
    assert!(calls < 16 * 500 / 20, "{calls} driver calls");
    // The threads are gone, and what their queues cached is not.
    rig.alloc(&queues[0], 256 * MIB);
}

#[test]
fn a_consumer_hands_blocks_back_in_batches() {
    const ITEMS: u64 = 1000;
    for (pace, size) in
        [(Pace::Lag(8), MIB / 4), (Pace::Lag(1000), MIB / 4), (Pace::Lag(1000), 16 * MIB)]
    {
        let rig = Rig::new(Sim::builder().pace(pace), |pool| pool);
        let [producer, consumer] = rig.queues();
        let [_, (before, _), (after, stats)] = [(); 3].map(|()| {
            for _ in 0..ITEMS {
                let block = rig.alloc(&producer, size);
                consumer.wait(&producer.record().unwrap()).unwrap();
                rig.free(&consumer, block);
            }
            (rig.pool.stats().driver_calls, rig.pool.stats())
        });
        assert!(after - before < ITEMS * 2 / 3, "{} calls for {size} bytes", after - before);
        assert!(stats.peak_reserved <= 320 * MIB, "{stats:?}");
    }
}

#[test]
fn one_wait_gives_a_producer_its_consumers_whole_batch() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [producer, consumer, bystander] = rig.queues();
    for _ in 0..400 {
        let block = rig.alloc(&producer, 16 * MIB);
        consumer.wait(&producer.record().unwrap()).unwrap();
        rig.sim.kernel(&consumer, block.ptr, block.len);
        rig.free(&consumer, block);
    }
    let stats = rig.pool.stats();
    assert!(stats.inserted_waits < 80 && stats.own_range_hits > 300, "{stats:?}");
    // What the producer has taken over is not yet for others.
    (0..20).for_each(|_| _ = rig.alloc(&bystander, 16 * MIB));
}

#[test]
fn a_lavish_slack_keeps_large_blocks_in_buckets_and_gives_way_under_pressure() {
    let rig = Rig::new(stalled(), |pool| pool.slack(4.0).limit(GIB));
    let [a, b] = rig.queues();
    let round = |extra| {
        let blocks = [3, 20, 100].map(|mib| rig.alloc(&a, mib * MIB - extra));
        blocks.into_iter().for_each(|block| rig.free(&a, block));
    };
    (0..10).for_each(|round_number| round(round_number * 1000));
    assert_eq!(rig.pool.stats().bucket_hits, 27);
    rig.alloc(&b, GIB);
}

#[test]
fn a_queue_that_was_once_found_busy_does_not_record_at_every_free_for_ever() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [a, b] = rig.queues();
    rig.cycle(&a, 64 * MIB);
    rig.alloc(&b, 64 * MIB);
    let before = rig.sim.calls(Call::Record);
    (0..1000).for_each(|_| _ = rig.cycle(&a, 2 * MIB));
    let events = rig.sim.calls(Call::Record) - before;
    assert!((1..200).contains(&events), "{events} events");
}

#[test]
fn finished_frees_beside_a_small_pending_one_do_not_count_against_the_budget() {
    let rig = Rig::new(stalled(), |pool| pool.initial_size(GIB).pending_budget(64 * MIB));
    let [a, b] = rig.queues();
    rig.cycle(&a, 2 * MIB);
    rig.cycle(&a, 3 * MIB);
    rig.alloc(&b, 8 * MIB);
    assert_eq!(rig.sim.calls(Call::Wait), 0);
}

#[test]
fn frees_that_the_host_has_waited_for_do_not_count_against_the_budget() {
    let rig = Rig::new(stalled(), |pool| pool.initial_size(GIB).pending_budget(64 * MIB));
    let [a, b] = rig.queues();
    let blocks = [512, 500, 2, 2].map(|mib| rig.alloc(&a, mib * MIB));
    blocks[..2].iter().for_each(|&block| rig.free(&a, block));
    a.synchronize().unwrap();
    blocks[2..].iter().for_each(|&block| rig.free(&a, block));
    rig.alloc(&b, 16 * MIB);
    assert_eq!(rig.sim.calls(Call::Wait), 0);
}
