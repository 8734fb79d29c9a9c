//! Irregular work, under which the pool gathers its pages side by side.

use streampool_pool::internal::PoolInternals;
use streampool_pool::{Error, Pool, Queue};
use streampool_sim::{Call, Fault, Sim, SimBuilder};

use crate::{Block, GIB, MIB, Rig, stalled};

/// Serves requests of random lengths. Each layer has two large temporaries, and leaves its result
/// wherever there is room.
struct Server {
    queues: [Queue; 3],
    weights: Vec<(usize, Block)>,
    rng: fastrand::Rng,
    rig: Rig,
}

impl Server {
    fn new(sim: SimBuilder, seed: u64) -> Self {
        let rig = Rig::new(sim, |pool| pool);
        let queues = rig.queues();
        let weight = |index: usize| (index, rig.alloc_filled(&queues[0], 5 * MIB, index as u8));
        let weights = (0..60).map(weight).collect();
        Self { queues, weights, rng: fastrand::Rng::with_seed(seed), rig }
    }

    fn alloc(&self, queue: &Queue, len: usize) -> Block {
        loop {
            match self.rig.try_alloc(queue, len) {
                Err(Error::Driver(_) | Error::OutOfMemory(_))
                    if self.rig.sim.failed_calls() > 0 => {}
                block => return block.unwrap(),
            }
        }
    }

    /// Returns the page calls that it took.
    fn serve(&mut self, requests: usize, queues: usize) -> u64 {
        let before = self.rig.pool.stats().page_calls;
        for request in 0..requests {
            let (unit, queue) =
                (self.rng.usize(20 * MIB..160 * MIB), &self.queues[request % queues]);
            let (alloc, free) = (|len| self.alloc(queue, len), |it| self.rig.free(queue, it));
            let mut input = alloc(unit);
            for _layer in 0..12 {
                let parts = [(); 3].map(|()| alloc(unit));
                let attended = alloc(unit);
                parts.into_iter().for_each(free);
                let sum = alloc(unit);
                [input, attended].into_iter().for_each(free);
                let [wide, activated] = [(); 2].map(|()| alloc(4 * unit));
                free(wide);
                input = alloc(unit);
                [activated, sum].into_iter().for_each(free);
            }
            free(input);
            self.rig.sim.step_random(100);
        }
        self.rig.pool.stats().page_calls - before
    }

    fn finish(self) {
        let Self { queues, weights, rig, .. } = self;
        rig.assert_intact(&queues[0], &weights);
        weights.into_iter().for_each(|(_, block)| rig.free(&queues[0], block));
        rig.drain_and_trim();
        assert_eq!(rig.sim.usage().held, 0);
    }
}

#[test]
fn requests_that_never_repeat_come_to_move_few_pages() {
    for seed in 0..4 {
        let mut server = Server::new(Sim::builder(), seed);
        server.serve(100, 1);
        let (calls, stats) = (server.serve(200, 1), server.rig.pool.stats());
        assert!(calls < 200, "{calls} calls with seed {seed}");
        assert!(stats.peak_reserved <= stats.peak_used / 5 * 6, "{stats:?}");
        server.finish();
    }
}

#[test]
fn pages_move_safely_under_the_work_of_several_queues() {
    let mut server = Server::new(stalled(), 1);
    for _ in 0..10 {
        server.serve(10, 3);
        server.rig.pool.validate().unwrap();
    }
    assert_eq!(server.rig.sim.host_waits(), 0);
    server.finish();
}

#[test]
fn failed_calls_lose_nothing() {
    for seed in 0..4 {
        let mut server = Server::new(Sim::builder().seed(seed), seed);
        server.rig.device.platform().on_error(|_| {});
        let calls = [Call::Create, Call::Map, Call::Grant, Call::Unmap, Call::Release];
        server.rig.sim.inject(Fault::random(0.01).of(calls));
        server.serve(100, 1);
        server.rig.sim.clear_faults();
        server.finish();
    }
}

#[test]
fn what_a_trim_released_is_not_taken_back_unasked() {
    for by_another_pool in [false, true] {
        let mut server = Server::new(Sim::builder().memory(8 * GIB), 1);
        server.serve(30, 1);
        let (rig, queue) = (&server.rig, &server.queues[0]);
        // This keeps the run's addresses.
        rig.alloc(queue, 64 * MIB);
        if by_another_pool {
            let other = Pool::builder(&rig.device).build().unwrap();
            drop(other.alloc(queue, 7 * GIB).unwrap());
            rig.device.synchronize().unwrap();
            other.trim(0).unwrap();
        } else {
            rig.drain_and_trim();
        }
        for size in (0..2000).map(|index| (2 + index % 7 * 10) * MIB) {
            rig.cycle(queue, size);
        }
        assert!(rig.pool.stats().reserved < GIB * 3 / 4, "{:?}", rig.pool.stats());
    }
}
