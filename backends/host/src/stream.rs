//! A queue of jobs, and the threads that run them.
//!
//! Jobs are numbered as they arrive. An event is a number to compare with the queue's progress, so
//! recording and querying one involve no worker.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use streampool_pool::Order;
use streampool_pool::backend::{DriverError, DriverErrorKind, DriverResult};

use crate::os::{self, lock};

/// The most jobs that an out-of-order queue runs at once.
const MAX_WORKERS: usize = 16;

thread_local! {
    /// The id of the stream that this thread works for, and the number of its current job.
    static RUNNING: Cell<Option<(u64, u64)>> = const { Cell::new(None) };
}

pub(crate) enum Job {
    Run(Box<dyn FnOnce() + Send>),
    /// Holds back every later job until all the marks are reached.
    Wait(Vec<Mark>),
    /// Holds back every later job until the sender is dropped.
    Gate(std::sync::mpsc::Receiver<()>),
}

/// The first `jobs` jobs of a stream.
#[derive(Clone)]
pub(crate) struct Mark {
    stream: Arc<Stream>,
    jobs: u64,
}

impl Mark {
    pub(crate) fn is_reached(&self) -> bool {
        self.stream.finished.load(Ordering::Acquire) >= self.jobs
    }

    /// Whether new work on `stream` comes after this mark with no wait.
    pub(crate) fn precedes(&self, stream: &Stream) -> bool {
        self.is_reached() || (self.stream.id == stream.id && stream.order == Order::InOrder)
    }

    /// Blocks until the mark is reached, unless the caller is one of the jobs before it.
    pub(crate) fn synchronize(&self) -> DriverResult<()> {
        if RUNNING.get().is_some_and(|(id, job)| id == self.stream.id && job < self.jobs) {
            let why = "a closure cannot wait for the queue that it runs on";
            let code = libc::EDEADLK.into();
            return Err(DriverError::new(DriverErrorKind::Other, "synchronize", code, why));
        }
        self.block();
        Ok(())
    }

    fn block(&self) {
        let state = lock(&self.stream.state);
        drop(self.stream.progress.wait_while(state, |_| !self.is_reached()));
    }
}

pub(crate) struct Stream {
    pub(crate) id: u64,
    pub(crate) device: usize,
    pub(crate) order: Order,
    /// `finished <= submitted`, and every job numbered below `finished` is done. Both are written
    /// under the lock. `submitted` is sequentially consistent: a thread that submits and then reads
    /// the pool's epoch, and one that raises the epoch and then records, must not miss each other.
    submitted: AtomicU64,
    finished: AtomicU64,
    state: Mutex<State>,
    work: Condvar,
    progress: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Job>,
    /// The number of the first waiting job.
    next: u64,
    /// The numbers of running jobs, lowest first.
    running: Vec<u64>,
    /// Whether a running job holds back the rest.
    blocked: bool,
    closed: bool,
    workers: Vec<JoinHandle<()>>,
}

impl Stream {
    pub(crate) fn is_idle(&self) -> bool {
        let submitted = self.submitted.load(Ordering::SeqCst);
        self.finished.load(Ordering::Acquire) >= submitted
    }

    /// The end of the work submitted so far, if any is unfinished.
    pub(crate) fn mark(self: &Arc<Self>) -> Option<Mark> {
        let jobs = self.submitted.load(Ordering::SeqCst);
        (self.finished.load(Ordering::Acquire) < jobs).then(|| Mark { stream: self.clone(), jobs })
    }

    pub(crate) fn submit(self: &Arc<Self>, job: Job) -> DriverResult<()> {
        let mut state = lock(&self.state);
        let wanted = match self.order {
            Order::InOrder => 1,
            Order::OutOfOrder => MAX_WORKERS.min(state.running.len() + state.waiting.len() + 1),
        };
        if state.workers.len() < wanted {
            let stream = self.clone();
            let worker = thread::Builder::new().name("streampool-host".into());
            let worker = worker.spawn(move || stream.serve());
            state.workers.push(worker.map_err(|cause| os::error("pthread_create", cause))?);
        }
        state.waiting.push_back(job);
        self.submitted.fetch_add(1, Ordering::SeqCst);
        self.work.notify_one();
        Ok(())
    }

    /// A worker's life, which ends once the stream is closed and empty.
    fn serve(&self) {
        let mut state = lock(&self.state);
        while !(state.closed && state.waiting.is_empty()) {
            let job = if state.blocked { None } else { state.waiting.pop_front() };
            let Some(job) = job else {
                state = self.work.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let number = state.next;
            let blocks = !matches!(job, Job::Run(_));
            state.next += 1;
            state.running.push(number);
            state.blocked = blocks;
            drop(state);

            RUNNING.set(Some((self.id, number)));
            match job {
                // Dropping a panic's payload could panic again, and end the worker.
                Job::Run(work) => std::mem::forget(panic::catch_unwind(AssertUnwindSafe(work))),
                Job::Wait(marks) => marks.iter().for_each(Mark::block),
                Job::Gate(opened) => _ = opened.recv(),
            }

            state = lock(&self.state);
            state.running.retain(|&other| other != number);
            let oldest = state.running.first().copied().unwrap_or(state.next);
            self.finished.store(oldest, Ordering::Release);
            self.progress.notify_all();
            if blocks {
                state.blocked = false;
                self.work.notify_all();
            }
        }
    }
}

/// Keeps a stream open. Work submitted before the drop still runs.
pub(crate) struct OpenStream {
    pub(crate) stream: Arc<Stream>,
    process: u32,
}

impl OpenStream {
    pub(crate) fn new(device: usize, order: Order) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let stream = Stream {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            device,
            order,
            submitted: AtomicU64::new(0),
            finished: AtomicU64::new(0),
            state: Mutex::default(),
            work: Condvar::new(),
            progress: Condvar::new(),
        };
        Self { stream: Arc::new(stream), process: std::process::id() }
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            // The workers did not survive the fork, so their handles must not be touched.
            return std::mem::forget(self.stream.clone());
        }
        let mut state = lock(&self.stream.state);
        state.closed = true;
        let workers = std::mem::take(&mut state.workers);
        drop(state);
        self.stream.work.notify_all();
        // Idle workers leave at once. Joining them keeps leak checkers quiet.
        if self.stream.is_idle() {
            workers.into_iter().for_each(|worker| drop(worker.join()));
        }
    }
}
