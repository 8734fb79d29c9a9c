//! Queues.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use pyo3::prelude::*;

use crate::device::{Device, check_streams};
use crate::event::Event;
use crate::gil::{Detached, call};

/// A queue, and the object that owns its stream if we do not. Whatever has a clone of the queue
/// also holds one of these, and drops it last.
pub struct Kept {
    pub queue: streampool::Queue,
    _stream: Option<Py<PyAny>>,
}

/// A line of work on one device, such as a CUDA stream.
#[pyclass(module = "streampool", frozen, eq, hash)]
pub struct Queue(Detached<Arc<Kept>>);

impl Queue {
    pub fn new(queue: streampool::Queue, stream: Option<Py<PyAny>>) -> Self {
        Arc::new(Kept { queue, _stream: stream }).into()
    }

    pub fn get(&self) -> &streampool::Queue {
        &self.0.queue
    }

    pub fn keep(&self) -> Arc<Kept> {
        self.0.clone()
    }
}

impl From<Arc<Kept>> for Queue {
    fn from(kept: Arc<Kept>) -> Self {
        Self(Detached::new(kept))
    }
}

impl PartialEq for Queue {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

impl Hash for Queue {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.get().raw().hash(state);
    }
}

#[pymethods]
impl Queue {
    /// The device that it runs on.
    #[getter]
    fn device(&self) -> Device {
        Device(self.get().device().clone())
    }

    /// The vendor's handle, which stays the queue's.
    #[getter]
    fn native(&self) -> usize {
        self.get().native().raw()
    }

    /// An event that finishes after all work now on the queue.
    fn record(&self, py: Python<'_>) -> PyResult<Event> {
        call(py, || self.get().record()).map(Event::from)
    }

    /// Makes later work on the queue wait for `event`.
    fn wait(&self, py: Python<'_>, event: &Event) -> PyResult<()> {
        call(py, || self.get().wait(event.get()))
    }

    /// Blocks until all work on the queue is done.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.get().synchronize())
    }

    fn __cuda_stream__(&self, py: Python<'_>) -> PyResult<(u32, usize)> {
        check_streams(py, self.get().device()).map(|()| (0, self.native()))
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.get())
    }
}
