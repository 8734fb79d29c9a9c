//! Random work on many queues and threads that checks every block's contents.
//!
//! Each block is filled with a byte of its own. A check is a copy, in queue order, into a log that
//! the host reads much later. So the host seldom waits, the queues fall behind it, and memory that
//! the pool hands out too early shows up as another block's byte. On CUDA, kernels write and
//! check every byte, and the log holds their verdicts.

mod kernels;
mod lane;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use streampool::internal::PoolInternals;
use streampool::sim::Sim;
use streampool::{Backing, Device, DevicePtr, Pool, Queue, Result};

use worker::{Parcel, Worker};

/// The most findings that are kept in words.
const MAX_FINDINGS: usize = 10;

/// The shape of a run.
#[derive(Clone)]
pub struct Options {
    /// Fixes each thread's choices.
    pub seed: u64,
    /// How long to go on.
    pub duration: Duration,
    /// Threads that share the pool.
    pub threads: usize,
    /// Queues for each thread, at least one.
    pub queues: usize,
    /// The largest block.
    pub max_size: usize,
    /// The bytes of one fill that only holds a queue up: about 50 µs worth.
    pub ballast: usize,
    /// Other devices whose queues read blocks.
    pub peers: Vec<Device>,
    /// The simulator behind the pool, if there is one. Its checker is told of every block.
    pub sim: Option<Sim>,
}

/// What a run found. The names are the command's JSON keys.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// Allocations, frees and the other random steps.
    pub operations: u64,
    /// Blocks that were written and checked.
    pub blocks: u64,
    /// Whether compiled kernels did that, rather than fills and copies.
    pub kernels: bool,
    /// Requests that were refused for lack of memory.
    pub refusals: u64,
    /// Checks that failed.
    pub violations: u64,
    /// The first few of them.
    pub findings: Vec<String>,
}

impl Outcome {
    /// Counts a violation.
    pub fn report(&mut self, finding: String) {
        self.violations += 1;
        if self.findings.len() < MAX_FINDINGS {
            self.findings.push(finding);
        }
    }

    fn add(&mut self, other: Self) {
        self.operations += other.operations;
        self.blocks += other.blocks;
        self.kernels |= other.kernels;
        self.refusals += other.refusals;
        self.violations += other.violations;
        self.findings.extend(other.findings);
        self.findings.truncate(MAX_FINDINGS);
    }
}

/// What the threads share.
struct Shared<'a> {
    pool: &'a Pool,
    /// Holds the logs and the ballast, away from the pool that is being tested and its limit.
    scratch: Pool,
    options: &'a Options,
    /// Blocks on their way from one thread to another.
    parcels: Mutex<Vec<Parcel>>,
    stop: AtomicBool,
}

/// Stresses a pool that nothing else uses, and calls `tick` now and then with the time so far.
///
/// It takes over the platform's error callback, and counts what arrives there as violations.
pub fn stress(pool: &Pool, options: &Options, tick: impl Fn(Duration)) -> Result<Outcome> {
    let device = &pool.device().clone();
    let callerless = Arc::new(Mutex::new(Outcome::default()));
    device.platform().on_error({
        let callerless = Arc::clone(&callerless);
        move |error| lock(&callerless).report(error.to_string())
    });
    let scratch = Pool::builder(device).backing(Backing::Slabs).build()?;
    scratch.set_limit(None)?;
    for peer in &options.peers {
        pool.allow_peer(peer)?;
        scratch.allow_peer(peer)?;
    }
    let shared = Shared { pool, scratch, options, parcels: Mutex::default(), stop: false.into() };

    let mut seeds = fastrand::Rng::with_seed(options.seed);
    let workers: Vec<_> =
        (0..options.threads).map(|_| Worker::new(&shared, seeds.fork())).collect::<Result<_>>()?;
    let start = Instant::now();
    let outcomes: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = workers.into_iter().map(|w| scope.spawn(|| w.run())).collect();
        // A thread finishes early only if it has failed.
        while start.elapsed() < options.duration && !threads.iter().any(|t| t.is_finished()) {
            thread::sleep(Duration::from_millis(20));
            tick(start.elapsed());
        }
        shared.stop.store(true, Ordering::Relaxed);
        threads.into_iter().map(|t| t.join().expect("a stress thread panicked")).collect()
    });

    let outcomes = outcomes.into_iter().collect::<Result<Vec<_>>>()?;
    for device in options.peers.iter().chain([device]) {
        device.synchronize()?;
    }

    // The checker's findings come first, since they name the cause.
    let mut total = Outcome::default();
    for violation in options.sim.iter().flat_map(Sim::take_violations) {
        total.report(violation.to_string());
    }
    outcomes.into_iter().for_each(|outcome| total.add(outcome));
    if let Err(broken) = pool.validate() {
        total.report(format!("the pool's bookkeeping is broken: {broken}"));
    }
    let used = pool.stats().used;
    if used != 0 {
        total.report(format!("{used} bytes count as used after every block was freed"));
    }
    total.add(std::mem::take(&mut lock(&callerless)));
    Ok(total)
}

impl Shared<'_> {
    /// Tells the simulator of a block that `queue` may use, or anyone if there is none.
    fn allocated(&self, queue: Option<&Queue>, ptr: DevicePtr, len: usize) {
        match (&self.options.sim, queue) {
            (Some(sim), Some(q)) => sim.allocated((q.device().ordinal(), q.raw()), ptr, len),
            (Some(sim), None) => sim.allocated_sync(ptr, len),
            (None, _) => {}
        }
    }

    /// Tells the simulator that a block is about to be freed.
    fn freeing(&self, ptr: DevicePtr) {
        if let Some(sim) = &self.options.sim {
            sim.freed(ptr);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().expect("no thread panics with a lock held")
}
