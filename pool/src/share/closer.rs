//! An importer's connections, and the thread that looks after them: it completes closes once their
//! work is done, and unmaps what exporters have recalled.

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Mutex, Once, PoisonError, RwLock};
use std::time::Instant;

use super::connection::{ATTEMPTS, Connection, Left, RemoteHold};
use super::watch::{Look, Pause, Waiting};
use super::{Worker, lock};
use crate::backend::{Link, Reports};
use crate::base::{PATIENCE, PerProcess, Result, ShareError};
use crate::order::{Fences, Timelines};
use crate::sync::Arc;

pub(super) struct Closer {
    timelines: Arc<Timelines>,
    reports: Arc<Reports>,
    /// Never held during a driver call, so that a close does not wait.
    inbox: Mutex<Inbox>,
    /// Held for the whole of a pass.
    waiting: Mutex<Waiting<Closing>>,
    bell: SyncSender<()>,
    rung: Mutex<Receiver<()>>,
}

#[derive(Default)]
struct Inbox {
    connections: Vec<Arc<Connection>>,
    closings: Vec<Closing>,
    /// The thread lives while there is a connection.
    running: bool,
    worker: Option<Worker>,
}

struct Closing {
    hold: Arc<RemoteHold>,
    fences: Fences,
    failures: u32,
}

/// What a pass has left to do.
struct Rest {
    any: bool,
    /// Some of it lacks only room in a socket, which the exporter may yet make.
    draining: bool,
}

/// Whether the process is exiting. The threads read it for each pass, since an exporter that exits
/// at the same time must not send them into a driver that is shutting down.
static EXITING: PerProcess<RwLock<bool>> = PerProcess::new();

extern "C" fn exiting() {
    *EXITING.get().write().unwrap_or_else(PoisonError::into_inner) = true;
}

impl Closer {
    pub fn new(timelines: Arc<Timelines>, reports: Arc<Reports>) -> Self {
        let ((bell, rung), (inbox, waiting)) = (mpsc::sync_channel(1), Default::default());
        Self { timelines, reports, inbox, waiting, bell, rung: Mutex::new(rung) }
    }

    pub fn connections(&self, link: &Link) -> Vec<Arc<Connection>> {
        let inbox = lock(&self.inbox);
        inbox
            .connections
            .iter()
            .filter(|it| it.line.link.ordinal == link.ordinal)
            .cloned()
            .collect()
    }

    pub fn connection_to(&self, exporter: u64, link: &Link) -> Option<Arc<Connection>> {
        let is_it = |it: &&Arc<Connection>| {
            (it.exporter, it.line.link.ordinal) == (exporter, link.ordinal) && !it.line.is_gone()
        };
        lock(&self.inbox).connections.iter().rfind(is_it).cloned()
    }

    /// Makes a connection, which must then be [adopted](Self::adopt).
    pub fn connect(&self, exporter: u64, link: &Arc<Link>) -> Result<Connection, ShareError> {
        Connection::new(exporter, link, self.bell.clone())
    }

    pub fn adopt(self: &Arc<Self>, connection: Arc<Connection>) -> Result<(), ShareError> {
        static WATCH: Once = Once::new();
        // SAFETY: the handler does not unwind.
        WATCH.call_once(|| assert_eq!(unsafe { libc::atexit(exiting) }, 0, "no host memory"));
        let (mut inbox, closer) = (lock(&self.inbox), self.clone());
        if !inbox.running {
            // The last thread has nothing left to do but return.
            inbox.worker = Some(Worker::spawn("streampool-close", move || closer.run())?);
            inbox.running = true;
        }
        inbox.connections.push(connection);
        self.wake();
        Ok(())
    }

    /// Ends `hold` after `fences`.
    pub fn add(&self, hold: Arc<RemoteHold>, fences: Fences) {
        lock(&self.inbox).closings.push(Closing { hold, fences, failures: 0 });
        self.wake();
    }

    /// Does a connection's chores now, or leaves them to the thread.
    pub fn clear_up(&self, connection: &Connection) {
        connection.tidy(None);
        self.wake();
    }

    fn wake(&self) {
        // It fails if the bell has been rung already.
        _ = self.bell.try_send(());
    }

    fn run(&self) {
        let (rung, mut pause) = (lock(&self.rung), Pause::default());
        loop {
            let exiting = EXITING.get().read().unwrap_or_else(PoisonError::into_inner);
            let passed = (!*exiting).then(|| self.pass_quietly());
            drop(exiting);
            let has_rest = passed.is_some_and(|(rest, _connections)| rest.any);
            self.reports.deliver();
            let mut inbox = lock(&self.inbox);
            if inbox.connections.is_empty() {
                break inbox.running = false;
            }
            drop(inbox);
            if has_rest {
                std::thread::sleep(pause.next());
            }
            let was_rung = if has_rest { rung.try_recv().is_ok() } else { rung.recv().is_ok() };
            if was_rung {
                pause = Pause::default();
            }
        }
    }

    /// Completes the closes whose work has finished, and does what the exporters have asked for.
    /// The thread takes up the rest.
    fn pass(&self) -> Rest {
        let (rest, connections) = self.pass_quietly();
        let any_is_gone = connections.into_iter().any(|connection| connection.line.is_gone());
        if rest.any || any_is_gone {
            self.wake();
        }
        self.reports.deliver();
        rest
    }

    /// The same with no callback. The caller drops the connections with no lock held, since that
    /// joins a reader, which may be in the user's handler.
    fn pass_quietly(&self) -> (Rest, Vec<Arc<Connection>>) {
        let mut waiting = lock(&self.waiting);
        let mut inbox = lock(&self.inbox);
        let connections = inbox.connections.clone();
        // These are read first, so that each answer covers all that was due when it was asked for.
        let settles: Vec<_> = connections.iter().map(|it| it.line.latest_settle()).collect();
        let mut closings = std::mem::take(&mut inbox.closings);
        drop(inbox);
        let mut look = Look::new(&self.timelines);
        for (mut closing, outcome) in waiting.take_over(&mut look) {
            closing.failures +=
                u32::from(closing.hold.connection.line.link.note(outcome).is_none());
            closings.push(closing);
        }
        let mut put_off: Vec<_> =
            closings.into_iter().filter_map(|it| it.advance(&mut look, &mut waiting)).collect();
        let left: Vec<_> =
            connections.iter().zip(settles).map(|(it, n)| it.tidy(Some(n))).collect();

        let mut inbox = lock(&self.inbox);
        inbox.closings.append(&mut put_off);
        for (useless, _) in connections.iter().zip(&left).filter(|(_, it)| **it == Left::NoUse) {
            inbox.connections.retain(|other| !Arc::ptr_eq(other, useless));
        }
        let draining = left.contains(&Left::Messages);
        let any = draining
            || left.contains(&Left::Chores)
            || !waiting.is_empty()
            || !inbox.closings.is_empty();
        (Rest { any, draining }, connections)
    }

    /// As [`pass`](Self::pass), but waits for room in the sockets, since the process may exit next.
    pub fn settle(&self) {
        let mut pause = Pause::default();
        while self.pass().draining {
            std::thread::sleep(pause.next());
        }
    }

    /// Waits for the work behind every close, completes them, and unmaps all that was kept. Leaves
    /// no thread.
    pub fn finish(&self) {
        let connections = lock(&self.inbox).connections.clone();
        connections.iter().for_each(|connection| connection.keep_nothing());
        let mut fences = Fences::default();
        self.pass();
        fences.extend(lock(&self.waiting).iter().flat_map(|closing| closing.fences.iter()));
        for fence in fences.iter() {
            self.timelines.get(fence.slot).link.note(self.timelines.block_on(fence));
        }
        let (start, mut pause) = (Instant::now(), Pause::default());
        while self.pass().any && start.elapsed() < PATIENCE {
            std::thread::sleep(pause.next());
        }
        let given_up = std::mem::take(&mut *lock(&self.waiting));
        let inbox = std::mem::take(&mut *lock(&self.inbox));
        self.wake();
        drop((given_up, inbox));
    }
}

impl Closing {
    /// Ends the hold, or files it under the work that it waits for. Gives it back if it must simply
    /// be tried again. After too many failures it is given up, and its block stays open.
    fn advance(mut self, look: &mut Look, waiting: &mut Waiting<Self>) -> Option<Self> {
        let RemoteHold { connection, claim, .. } = &*self.hold;
        let pending = self.fences.iter().find_map(|fence| {
            look.is_complete(fence).map(|complete| (!complete).then_some(fence)).transpose()
        });
        match connection.line.link.note(pending.transpose()) {
            Some(Some(fence)) if self.failures < ATTEMPTS => waiting.insert(fence, self),
            Some(Some(_)) => {}
            // A gate on some other queue may still wait for this hold.
            Some(None) if connection.line.is_ready(claim.hold) == Ok(false) => return Some(self),
            Some(None) => connection.end(claim.clone()),
            None => {
                self.failures += 1;
                return (self.failures < ATTEMPTS).then_some(self);
            }
        }
        None
    }
}
