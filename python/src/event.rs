//! Events, ours and other libraries'.

use pyo3::prelude::*;
use streampool::{Native, Ownership};

use crate::device::Device;
use crate::errors::raise;
use crate::gil::{Detached, call};

/// A point in a queue's work, which the host and other queues can wait for.
#[pyclass(module = "streampool", frozen)]
pub struct Event {
    event: Detached<streampool::Event>,
    /// What keeps a wrapped event alive. It is dropped last.
    _owner: Option<Py<PyAny>>,
}

impl From<streampool::Event> for Event {
    fn from(event: streampool::Event) -> Self {
        Self { event: Detached::new(event), _owner: None }
    }
}

impl Event {
    pub fn wrap(
        py: Python<'_>,
        device: &streampool::Device,
        native: usize,
        owner: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        if native == 0 {
            return Err(raise(py, "MisuseError", "the event is null; record it first"));
        }
        let native = Native::new(device.platform().name(), native);
        // SAFETY: the caller vouches for the handle, as for an address, and its owner is kept.
        let event = call(py, || unsafe { device.wrap_event(native, Ownership::Borrowed) })?;
        Ok(Self { event: Detached::new(event), _owner: owner })
    }

    pub fn get(&self) -> &streampool::Event {
        &self.event
    }
}

#[pymethods]
impl Event {
    /// The device of the queue that it was recorded on.
    #[getter]
    fn device(&self) -> Device {
        Device(self.event.device().clone())
    }

    /// The vendor's handle, which stays the event's: wait for it or query it, but never record it.
    #[getter]
    fn native(&self, py: Python<'_>) -> PyResult<usize> {
        call(py, || self.event.native().map(Native::raw))
    }

    /// Whether the work before it has finished. Does not wait.
    fn is_complete(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || self.event.is_complete())
    }

    /// Blocks until the work before it has finished.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.event.synchronize())
    }

    fn __repr__(&self) -> String {
        format!("{:?}", *self.event)
    }
}
