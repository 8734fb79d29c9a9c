//! Sharing blocks between processes.
//!
//! An exporting platform has one [`server`] thread on a Unix socket. An importer has one
//! [`connection`] to each exporter, takes a *hold* on each block that it opens, and maps the
//! block's pages in a [`mirror`] of the exporter's addresses. Order crosses as two messages: the
//! exporter says when its work is done, which opens a gate on the importer's queue, and the
//! importer's [`closer`] ends a hold when its own work is. So neither side can be left waiting for
//! an event of a process that has died.
//!
//! Connections and mappings outlast their blocks. The exporter knows which extents it has [`sent`],
//! and recalls one before it releases it.

mod closer;
mod connection;
mod descriptor;
mod hold;
mod imports;
mod line;
mod mailbox;
mod mirror;
mod mirrors;
mod peer;
mod sent;
mod server;
mod socket;
mod watch;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

pub(crate) use descriptor::{Descriptor, NoFork};
pub(crate) use hold::is_open;
pub use wire::check_message;

use self::closer::Closer;
use self::imports::Imports;
use self::server::Server;
use crate::backend::{Link, Reports};
use crate::base::{Process, Result, ShareError, ShareHandle};
use crate::order::Timelines;
use crate::pool::Registry;
use crate::sync::Arc;

/// One platform's part in sharing. It has no thread or descriptor until it is used.
pub(crate) struct Exchange {
    timelines: Arc<Timelines>,
    /// Each device's pools.
    registries: Vec<Arc<Registry>>,
    reports: Arc<Reports>,
    server: Mutex<Option<Server>>,
    imports: Imports,
    closer: Arc<Closer>,
}

impl Exchange {
    pub fn new(
        timelines: Arc<Timelines>,
        registries: Vec<Arc<Registry>>,
        reports: Arc<Reports>,
    ) -> Self {
        let ((server, imports), closer) =
            (Default::default(), Closer::new(timelines.clone(), reports.clone()));
        Self { timelines, registries, reports, server, imports, closer: Arc::new(closer) }
    }

    /// The number that names the platform's socket, which listens from the first call on, and a
    /// secret for a new handle.
    fn listen(&self) -> Result<(u64, [u8; 16])> {
        let server = &mut *lock(&self.server);
        let server = match server {
            Some(server) => server,
            None => server.insert(Server::start(self)?),
        };
        Ok((server.name, server.new_secret()?))
    }

    fn is_exporter_of(&self, handle: &ShareHandle) -> bool {
        lock(&self.server).as_ref().is_some_and(|server| server.name == handle.exporter())
    }

    /// Completes the closes whose work has finished.
    pub fn settle(&self) {
        self.closer.settle();
    }

    /// Completes all closes, and stops every thread.
    pub fn shut_down(&self) {
        self.closer.finish();
        let server = lock(&self.server).take();
        drop(server);
    }
}

/// No user code runs under these locks, so a poisoned one still holds good data.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A thread that has been told to end by the time this is dropped, and is then joined.
struct Worker(Option<JoinHandle<()>>, Process);

impl Worker {
    fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<Self, ShareError> {
        let thread = thread::Builder::new().name(name.to_owned()).spawn(work);
        let thread = thread.map_err(|cause| ShareError::system("pthread_create", cause))?;
        Ok(Self(Some(thread), Process::current()))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let Some(thread) = self.0.take() else { return };
        if !self.1.is_current() {
            // The thread did not survive the fork.
            std::mem::forget(thread);
        } else if thread.thread().id() != thread::current().id() {
            // A panic there has been printed already.
            drop(thread.join());
        }
    }
}

/// A handle that names only a device, to make others from or to compare them with.
pub(crate) fn naming(link: &Link) -> ShareHandle {
    ShareHandle::naming(&link.reports.platform, link.driver.info().uuid)
}
