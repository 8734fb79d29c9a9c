//! An importer's socket to one exporter, and the thread that reads it.
//!
//! The reader opens gates, so it never waits for the driver or for an open. It leaves all such work
//! to the closer.

use std::sync::mpsc::{Sender, SyncSender};
use std::sync::{Condvar, Mutex, PoisonError};

use hashbrown::{HashMap, HashSet};

use super::descriptor::Descriptor;
use super::lock;
use super::socket::{Packet, Received, Socket};
use super::wire::{Answer, Message};
use crate::backend::{GateOpener, Link};
use crate::base::{DriverResult, PATIENCE, Result, ShareError};
use crate::sync::Arc;

pub(super) struct Reply {
    pub hold: u64,
    pub answer: Answer,
    pub fds: Vec<Descriptor>,
}

pub(super) struct Line {
    pub socket: Socket,
    pub link: Arc<Link>,
    exporter: Mutex<Exporter>,
    answered: Condvar,
    /// Wakes the closer.
    bell: SyncSender<()>,
}

/// What the exporter has said so far.
#[derive(Default)]
struct Exporter {
    gone: bool,
    /// The holds that were asked for with no wait, and whose answer has not come.
    unanswered: HashSet<u64>,
    /// The holds whose `Ready` has not come, and the gates that wait for each.
    unready: HashMap<u64, Vec<GateOpener>>,
    /// The holds whose work will never finish.
    unfinished: HashSet<u64>,
    recalls: Vec<u64>,
    /// The number of its latest `Settle`.
    settle: u64,
}

impl Line {
    pub fn new(socket: Socket, link: &Arc<Link>, bell: SyncSender<()>) -> Self {
        let (exporter, answered) = Default::default();
        Self { socket, link: link.clone(), exporter, answered, bell }
    }

    pub fn is_gone(&self) -> bool {
        lock(&self.exporter).gone
    }

    pub fn take_recalls(&self) -> Vec<u64> {
        std::mem::take(&mut lock(&self.exporter).recalls)
    }

    pub fn latest_settle(&self) -> u64 {
        lock(&self.exporter).settle
    }

    /// Says that no open will be waiting for the answer about `hold`.
    pub fn expect_answer(&self, hold: u64) {
        lock(&self.exporter).unanswered.insert(hold);
    }

    /// Blocks until such an answer has come, or cannot be expected.
    pub fn wait_for_answer(&self, hold: u64) {
        let is_due = |it: &mut Exporter| !it.gone && it.unanswered.contains(&hold);
        let waited = self.answered.wait_timeout_while(lock(&self.exporter), PATIENCE, is_due);
        let (mut exporter, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        if wait.timed_out() {
            // A stopped exporter holds up only one close.
            exporter.unanswered.clear();
        }
    }

    /// Whether the exporter's work for a hold has finished. It is an error if it never will.
    pub fn is_ready(&self, hold: u64) -> Result<bool, ShareError> {
        let exporter = lock(&self.exporter);
        if exporter.unfinished.contains(&hold) {
            return Err(ShareError::Unfinished);
        }
        Ok(!exporter.unready.contains_key(&hold))
    }

    /// Calls `opener` when that work is over, which may be now.
    pub fn when_ready(&self, hold: u64, opener: GateOpener) -> DriverResult<()> {
        let mut exporter = lock(&self.exporter);
        let Some(gates) = exporter.unready.get_mut(&hold) else {
            drop(exporter);
            return opener();
        };
        gates.push(opener);
        Ok(())
    }

    /// Forgets a hold that is over.
    pub fn forget(&self, hold: u64) {
        let mut exporter = lock(&self.exporter);
        exporter.unfinished.remove(&hold);
        exporter.unanswered.remove(&hold);
    }

    /// The reader's life, which ends with the connection.
    pub fn read(&self, replies: Sender<Result<Reply, ShareError>>) {
        let reports = &self.link.reports;
        loop {
            let taken = match self.socket.wait_readable().and_then(|()| self.socket.receive()) {
                Ok(Received::Packet(packet)) => self.take(packet),
                Ok(Received::Nothing) => Ok(None),
                Ok(Received::End) => break,
                Err(error) => Err(error),
            };
            let failed = taken.is_err();
            // Nobody is waiting if the connection is being dropped.
            taken.transpose().into_iter().for_each(|reply| drop(replies.send(reply)));
            if failed {
                break;
            }
            reports.deliver();
        }
        self.socket.hang_up();
        let mut exporter = lock(&self.exporter);
        exporter.gone = true;
        let unready: Vec<_> = exporter.unready.keys().copied().collect();
        drop((exporter, replies));
        unready.into_iter().for_each(|hold| self.open_gates(hold, false));
        self.answered.notify_all();
        _ = self.bell.try_send(());
        reports.deliver();
    }

    /// Acts on a message, or gives it back if it is for an open.
    fn take(&self, Packet { message, fds }: Packet) -> Result<Option<Reply>, ShareError> {
        match message {
            Message::Answer { hold, answer } => {
                let mut exporter = lock(&self.exporter);
                if let Answer::Opened { ready: false, .. } = answer {
                    exporter.unready.entry(hold).or_default();
                }
                let was_expected = exporter.unanswered.remove(&hold);
                drop(exporter);
                if was_expected {
                    self.answered.notify_all();
                }
                let is_news = !was_expected || !answer.pieces().is_empty();
                return Ok(is_news.then_some(Reply { hold, answer, fds }));
            }
            Message::Ready { hold, finished } => {
                self.open_gates(hold, finished);
                return Ok(None);
            }
            Message::Recall(mappings) => lock(&self.exporter).recalls.extend(mappings),
            Message::Settle(number) => lock(&self.exporter).settle = number,
            _ => return Err(ShareError::Protocol),
        }
        // It fails if the bell has been rung already.
        _ = self.bell.try_send(());
        Ok(None)
    }

    fn open_gates(&self, hold: u64, finished: bool) {
        let mut exporter = lock(&self.exporter);
        let Some(gates) = exporter.unready.remove(&hold) else { return };
        exporter.unfinished.extend((!finished).then_some(hold));
        drop(exporter);
        if !finished && !gates.is_empty() {
            self.link.reports.keep(ShareError::Unfinished.into());
        }
        gates.into_iter().for_each(|opener| _ = self.link.note(opener()));
    }
}
