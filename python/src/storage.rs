//! The bytes behind a buffer or an import, which other libraries' arrays hold too.

use std::process;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use streampool::{Buffer, Device, Error, Import, On, Result};

use crate::errors::report;
use crate::queue::Kept;

pub enum Owner {
    Buffer(Buffer),
    Import(Import),
}

pub struct State {
    /// Taken only at the end.
    owner: Option<Owner>,
    /// Keeps the owner's queue alive.
    pub queue: Option<Arc<Kept>>,
    /// Another library has had the address, and may have used it on any queue.
    lent: bool,
    /// Queues whose handles went with the address.
    shown: Vec<Arc<Kept>>,
}

impl State {
    pub fn owner(&mut self) -> &mut Owner {
        self.owner.as_mut().expect("it is held")
    }

    pub fn buffer(&mut self) -> &mut Buffer {
        match self.owner() {
            Owner::Buffer(buffer) => buffer,
            Owner::Import(_) => unreachable!("only the Buffer class asks"),
        }
    }

    /// Notes that the address is about to be handed out, and returns the queue to follow.
    pub fn lend(&mut self) -> Option<Arc<Kept>> {
        self.lent = true;
        let queue = self.queue.clone()?;
        if !self.shown.iter().any(|shown| Arc::ptr_eq(shown, &queue)) {
            self.shown.push(queue.clone());
        }
        Some(queue)
    }
}

/// Freed or closed when its last holder lets go. That needs no interpreter.
pub struct Storage {
    state: Mutex<State>,
    device: Device,
    process: u32,
}

impl Storage {
    pub fn new(owner: Owner, device: Device, queue: Option<Arc<Kept>>) -> Self {
        let state = State { owner: Some(owner), queue, lent: false, shown: Vec::new() };
        Self { state: Mutex::new(state), device, process: process::id() }
    }

    /// Call it without the GIL, since the holder may be waiting for the device.
    pub fn lock(&self) -> Result<MutexGuard<'_, State>> {
        // A forked child may have inherited the lock taken.
        if process::id() != self.process {
            return Err(Error::Forked);
        }
        Ok(self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Frees or closes it. If the borrowers' work cannot be fenced, the bytes are never reused.
    pub fn release(&mut self) -> Result<()> {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        let Some(owner) = state.owner.take().filter(|_| process::id() == self.process) else {
            return Ok(());
        };
        match (owner, state.lent) {
            (Owner::Buffer(buffer), false) => buffer.free(),
            (Owner::Import(import), false) => import.close(),
            (Owner::Buffer(buffer), true) => {
                let declare =
                    |pool: streampool::Pool| pool.record_use(On::no_queue(), buffer.ptr());
                match self.device.pool_of(buffer.ptr()).and_then(|p| p.map_or(Ok(()), declare)) {
                    Ok(()) => buffer.free(),
                    Err(error) => {
                        _ = buffer.into_raw();
                        Err(error)
                    }
                }
            }
            // SAFETY: the open is ours, and a close with no queue follows all work on the device.
            (Owner::Import(import), true) => unsafe {
                self.device.close_raw(On::no_queue(), import.into_raw())
            },
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        report(self.release());
    }
}
