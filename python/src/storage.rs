//! The bytes behind a buffer or an import, which other libraries' arrays hold too.

use std::process;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use streampool::internal::DeviceInternals;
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
    /// The size of each array that DLPack has made of it, for as long as that lives.
    arrays: Vec<Weak<usize>>,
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
    pub fn lend(&mut self) -> Result<Option<Arc<Kept>>> {
        if let Owner::Buffer(buffer) = self.owner() {
            buffer.device().check_awake(buffer.ptr())?;
        }
        self.lent = true;
        let Some(queue) = self.queue.clone() else { return Ok(None) };
        if !self.shown.iter().any(|shown| Arc::ptr_eq(shown, &queue)) {
            self.shown.push(queue.clone());
        }
        Ok(Some(queue))
    }

    /// Keeps it from shrinking below `size` while the result lives.
    pub fn note_array(&mut self, size: usize) -> Arc<usize> {
        let array = Arc::new(size);
        self.arrays.retain(|array| array.strong_count() > 0);
        self.arrays.push(Arc::downgrade(&array));
        array
    }

    /// Resizes a buffer, unless an array shows more bytes than would be left. Returns how many.
    pub fn resize(&mut self, size: usize) -> Result<Option<usize>> {
        let shown = self.arrays.iter().filter_map(Weak::upgrade).map(|it| *it).max();
        let (lent, buffer) = (self.lent, self.buffer());
        if size < buffer.size() && buffer.capacity().is_some() {
            if shown > Some(size) {
                return Ok(shown);
            } else if lent {
                outlast_borrowers(buffer)?;
            }
        }
        buffer.resize(size).map(|()| None)
    }
}

/// Declares a use by all work now on the device, since a borrower may have used any queue.
fn outlast_borrowers(buffer: &Buffer) -> Result<()> {
    let pool = buffer.device().pool_of(buffer.ptr())?;
    pool.map_or(Ok(()), |pool| pool.record_use(On::no_queue(), buffer.ptr()))
}

/// Freed or closed when its last holder lets go. That needs no interpreter.
pub struct Storage {
    state: Mutex<State>,
    device: Device,
    process: u32,
}

impl Storage {
    pub fn new(owner: Owner, device: Device, queue: Option<Arc<Kept>>) -> Self {
        let (lent, shown, arrays) = Default::default();
        let state = State { owner: Some(owner), queue, lent, shown, arrays };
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
            (Owner::Buffer(buffer), true) => match outlast_borrowers(&buffer) {
                Ok(()) => buffer.free(),
                Err(error) => {
                    _ = buffer.into_raw();
                    Err(error)
                }
            },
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
