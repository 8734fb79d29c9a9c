//! What an exporter's other threads ask of its server.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Condvar, Mutex};
use std::thread::{self, ThreadId};

use rustix::event::{EventfdFlags, eventfd};

use super::descriptor::{Descriptor, NoFork};
use super::lock;
use crate::base::{PATIENCE, Result, ShareError};
use crate::store::Importers;

pub(super) struct Mailbox {
    /// Readable while there is mail.
    bell: Descriptor,
    state: Mutex<State>,
    progress: Condvar,
}

#[derive(Default)]
pub(super) struct Mail {
    /// The serials of extents.
    pub recalls: Vec<u64>,
    pub recall_all: bool,
    /// The number of the latest request to settle.
    pub settle: Option<u64>,
    pub stop: bool,
}

#[derive(Default)]
struct State {
    mail: Option<Mail>,
    /// How many requests to settle have been made, and how many are over.
    asked: u64,
    settled: u64,
    server: Option<ThreadId>,
}

impl Mailbox {
    pub fn new() -> Result<Self, ShareError> {
        let mut no_fork = NoFork::new();
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let bell = no_fork.adopt(fd.map_err(|cause| ShareError::system("eventfd", cause))?);
        Ok(Self { bell, state: Mutex::default(), progress: Condvar::new() })
    }

    fn mail<'a>(&self, state: &'a mut State) -> &'a mut Mail {
        state.mail.get_or_insert_with(|| {
            rustix::io::write(&self.bell, &1u64.to_ne_bytes()).expect("the counter has room");
            Mail::default()
        })
    }

    /// Gets back all that importers do not have open, and then stops the server.
    pub fn close(&self) {
        if !self.bell.is_inherited() {
            self.mail(&mut lock(&self.state)).recall_all = true;
            self.settle();
            self.mail(&mut lock(&self.state)).stop = true;
        }
    }

    /// Makes this thread the one that takes the mail.
    pub fn attend(&self) {
        lock(&self.state).server = Some(thread::current().id());
    }

    pub fn take(&self) -> Mail {
        let mut state = lock(&self.state);
        // It fails only if the bell has not been rung.
        _ = rustix::io::read(&self.bell, &mut [0; 8]);
        state.mail.take().unwrap_or_default()
    }

    /// Ends the requests to settle up to this one.
    pub fn note_settled(&self, number: u64) {
        lock(&self.state).settled = number;
        self.progress.notify_all();
    }
}

impl Importers for Mailbox {
    fn recall(&self, serial: u64) {
        self.mail(&mut lock(&self.state)).recalls.push(serial);
    }

    fn settle(&self) {
        let mut state = lock(&self.state);
        // The user's error handler runs on the server's thread too.
        if state.server != Some(thread::current().id()) {
            state.asked += 1;
            let number = state.asked;
            self.mail(&mut state).settle = Some(number);
            drop(self.progress.wait_timeout_while(state, PATIENCE, |it| it.settled < number));
        }
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
