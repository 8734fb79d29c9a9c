//! Closes that wait for the importer's work, and the thread that completes them.

use std::sync::Mutex;
use std::time::Instant;

use super::connection::{Connection, RemoteHold};
use super::watch::{Look, Pause};
use super::{Worker, lock};
use crate::backend::Reports;
use crate::base::PATIENCE;
use crate::order::{Fences, Timelines};
use crate::sync::Arc;

/// After this many failed calls in a row a close is given up, and its block stays open.
const ATTEMPTS: u32 = 8;

pub(super) struct Closer {
    timelines: Arc<Timelines>,
    /// Never held during a driver call, so that a close does not wait.
    inbox: Mutex<Inbox>,
    /// Held for the whole of a pass.
    waiting: Mutex<Vec<Closing>>,
}

#[derive(Default)]
struct Inbox {
    closings: Vec<Closing>,
    /// The thread lives only while there is something to close.
    running: bool,
    worker: Option<Worker>,
}

struct Closing {
    connection: Arc<Connection>,
    /// `None` once only the connection's tidying is left.
    hold: Option<Arc<RemoteHold>>,
    fences: Fences,
    failures: u32,
    /// At the last pass it lacked only room in the socket, which the exporter may yet make.
    draining: bool,
}

impl Closer {
    pub fn new(timelines: Arc<Timelines>) -> Self {
        Self { timelines, inbox: Mutex::default(), waiting: Mutex::default() }
    }

    /// Ends `hold` after `fences`, or with none, clears up after a failed open.
    pub fn add(
        self: &Arc<Self>,
        connection: Arc<Connection>,
        hold: Option<Arc<RemoteHold>>,
        fences: Fences,
    ) {
        let reports = connection.link().reports.clone();
        let mut inbox = lock(&self.inbox);
        inbox.closings.push(Closing { connection, hold, fences, failures: 0, draining: false });
        if inbox.running {
            return;
        }
        let closer = self.clone();
        match Worker::spawn("streampool-close", move || closer.run()) {
            // The last thread has nothing left to do but return.
            Ok(worker) => (inbox.running, inbox.worker) = (true, Some(worker)),
            // The next close or synchronisation takes it up.
            Err(error) => reports.keep(error.into()),
        }
    }

    fn run(&self) {
        let mut pause = Pause::default();
        loop {
            self.pass();
            let (waiting, mut inbox) = (lock(&self.waiting), lock(&self.inbox));
            if waiting.is_empty() && inbox.closings.is_empty() {
                break inbox.running = false;
            }
            drop((inbox, waiting));
            std::thread::sleep(pause.next());
        }
    }

    /// Completes the closes whose work has finished. Says whether that was all of them.
    fn pass(&self) -> bool {
        let mut waiting = lock(&self.waiting);
        waiting.append(&mut lock(&self.inbox).closings);
        let reports: Option<Arc<Reports>> =
            waiting.first().map(|closing| closing.connection.link().reports.clone());
        let mut look = Look::new(&self.timelines);
        let done: Vec<_> = waiting.extract_if(.., |closing| closing.advance(&mut look)).collect();
        let all = waiting.is_empty();
        // The lock goes first: a last hold joins its reader, which may be in the user's handler.
        drop((waiting, done));
        reports.inspect(|reports| reports.deliver());
        all
    }

    /// As [`pass`](Self::pass), but waits for room in the sockets, since the process may exit next.
    pub fn settle(&self) {
        let mut pause = Pause::default();
        while !self.pass() && lock(&self.waiting).iter().any(|closing| closing.draining) {
            std::thread::sleep(pause.next());
        }
    }

    /// Waits for the work behind every close, and completes them. Leaves no thread.
    pub fn finish(&self) {
        let mut fences = Fences::default();
        self.pass();
        fences.extend(lock(&self.waiting).iter().flat_map(|closing| closing.fences.iter()));
        for fence in fences.iter() {
            self.timelines.get(fence.slot).link.note(self.timelines.block_on(fence));
        }
        let (start, mut pause) = (Instant::now(), Pause::default());
        while !self.pass() && start.elapsed() < PATIENCE {
            std::thread::sleep(pause.next());
        }
        let given_up = std::mem::take(&mut *lock(&self.waiting));
        let worker = lock(&self.inbox).worker.take();
        drop((given_up, worker));
    }
}

impl Closing {
    /// Does what can be done without waiting. Says whether it is over.
    fn advance(&mut self, look: &mut Look) -> bool {
        let connection = &self.connection;
        self.draining = false;
        let mut step = || {
            // Closing a slab may wait for the device, which a capture forbids.
            let Some(_no_capture) = connection.link().forbid_captures() else { return Ok(false) };
            for fence in self.fences.iter() {
                if !look.is_complete(fence)? {
                    return Ok(false);
                }
            }
            // A gate on some other queue may still need the connection.
            if self.hold.as_ref().is_some_and(|hold| hold.is_ready() == Ok(false)) {
                return Ok(false);
            }
            let Some(mut books) = connection.try_books() else { return Ok(false) };
            if let Some(hold) = self.hold.take() {
                hold.end(&mut books);
            }
            connection.tidy(&mut books).inspect(|_| self.draining = books.is_draining())
        };
        let over = connection.link().note(step());
        self.failures = if over.is_some() { 0 } else { self.failures + 1 };
        over.unwrap_or(self.failures == ATTEMPTS)
    }
}
