//! Buffers, and blocks opened from other processes.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use streampool::{Advice, Destination, Device, Hinted, Result, ShareHandle};

use crate::errors::{raise, report, warn};
use crate::event::Event;
use crate::gil::call;
use crate::memory::Memory;
use crate::queue::Queue;
use crate::storage::Owner;

/// A block that is freed in queue order, by `free`, a `with` statement or the last reference.
#[pyclass(module = "streampool", frozen, extends = Memory)]
pub struct Buffer;

impl Buffer {
    pub fn create(
        py: Python<'_>,
        buffer: streampool::Buffer,
        queue: Option<&Queue>,
    ) -> PyResult<Py<Self>> {
        let kind = buffer.kind();
        let memory = Memory::new(Owner::Buffer(buffer), kind, queue);
        Py::new(py, PyClassInitializer::from(memory).add_subclass(Self))
    }
}

fn memory<'a>(buffer: &'a Bound<'_, Buffer>) -> &'a Memory {
    buffer.as_super().get()
}

/// Gives a hint, and turns what was ignored into a Python warning.
fn hint(
    this: &Bound<'_, Buffer>,
    give: impl FnOnce(&streampool::Buffer) -> Result<Hinted> + Send,
) -> PyResult<Event> {
    let hinted = memory(this).with(this.py(), |state| give(state.buffer()))?;
    let event = Event::from(hinted.event);
    hinted.warning.iter().try_for_each(|warning| warn(this.py(), warning)).map(|()| event)
}

#[pymethods]
impl Buffer {
    /// The most that its size can be, or `None` if it is not growable.
    #[getter]
    fn capacity(this: &Bound<'_, Self>) -> PyResult<Option<usize>> {
        memory(this).with(this.py(), |state| Ok(state.buffer().capacity()))
    }

    /// Grows or shrinks a growable buffer in queue order, and does not wait. It cannot give up bytes
    /// that an array from DLPack still shows.
    fn resize(this: &Bound<'_, Self>, size: usize) -> PyResult<()> {
        let memory = memory(this);
        let shown = memory.with(this.py(), |state| {
            let shown = state.resize(size)?;
            memory.size.store(state.buffer().size(), Ordering::Relaxed);
            Ok(shown)
        })?;
        shown.map_or(Ok(()), |shown| {
            let why = format!("another library's array still shows {shown} bytes; delete it first");
            Err(raise(this.py(), "MisuseError", why))
        })
    }

    /// Enqueues copying all of `source` to the start of this buffer, in order with both queues.
    fn copy_from(this: &Bound<'_, Self>, source: &Bound<'_, Self>) -> PyResult<()> {
        let py = this.py();
        if this.is(source) {
            return Err(raise(py, "MisuseError", "a buffer cannot be copied to itself"));
        }
        let (to, from) = (memory(this).storage(py)?, memory(source).storage(py)?);
        call(py, move || {
            // Locked in order of address, so that opposite copies cannot deadlock.
            let (mut to, mut from) = if Arc::as_ptr(&to) < Arc::as_ptr(&from) {
                (to.lock()?, from.lock()?)
            } else {
                let first = from.lock()?;
                (to.lock()?, first)
            };
            to.buffer().copy_from(from.buffer())
        })
    }

    /// Declares that `queue` uses the buffer, so that its free also waits for the work there.
    fn record_use(this: &Bound<'_, Self>, queue: &Queue) -> PyResult<()> {
        memory(this).with(this.py(), |state| state.buffer().record_use(queue.get()))
    }

    /// Makes `queue` the buffer's queue, after making it wait for the present one.
    fn move_to(this: &Bound<'_, Self>, queue: &Queue) -> PyResult<()> {
        memory(this).with(this.py(), |state| {
            state.buffer().move_to(queue.get())?;
            state.queue = Some(queue.keep());
            Ok(())
        })
    }

    /// Advises the driver about shared memory. Flags that cannot apply give a warning.
    #[pyo3(signature = (advice, *, offset = 0, size = None))]
    fn advise(
        this: &Bound<'_, Self>,
        advice: u32,
        offset: usize,
        size: Option<usize>,
    ) -> PyResult<Event> {
        let len = memory(this).span(this.py(), offset, size)?;
        hint(this, |buffer| buffer.advise(offset, len, Advice::from_bits_retain(advice), &[]))
    }

    /// Enqueues moving shared memory to the "device" or the "host", or else gives a warning.
    #[pyo3(signature = (to, *, offset = 0, size = None))]
    fn prefetch(
        this: &Bound<'_, Self>,
        to: &str,
        offset: usize,
        size: Option<usize>,
    ) -> PyResult<Event> {
        let to = match to {
            "device" => Destination::Device,
            "host" => Destination::Host,
            _ => {
                return Err(raise(
                    this.py(),
                    "MisuseError",
                    format!("`{to}` is not device or host"),
                ));
            }
        };
        let len = memory(this).span(this.py(), offset, size)?;
        hint(this, |buffer| buffer.prefetch(offset, len, to, &[]))
    }

    /// A handle for `Device.open`, in this process or another. The pool must be shareable.
    fn export<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyBytes>> {
        let handle = memory(this).with(this.py(), |state| state.buffer().export())?;
        Ok(PyBytes::new(this.py(), handle.as_bytes()))
    }

    /// Frees it in queue order, once no other library's array shows it. Does not wait.
    fn free(this: &Bound<'_, Self>) -> PyResult<()> {
        memory(this).release(this.py())
    }
}

/// An exported block that is open here, until `close`, a `with` statement or the last reference.
#[pyclass(module = "streampool", frozen, extends = Memory)]
pub struct Import;

impl Import {
    pub fn open(
        py: Python<'_>,
        device: &Device,
        queue: &Queue,
        handle: &[u8],
    ) -> PyResult<Py<Self>> {
        let (import, kind) = call(py, || {
            let handle = ShareHandle::from_bytes(handle)?;
            // SAFETY: the bytes are only ever copied, so a race with the exporter gives wrong
            // values and nothing worse.
            Ok((unsafe { device.open(queue.get(), &handle) }?, handle.kind()))
        })?;
        synchronize_at_exit(device);
        let memory = Memory::new(Owner::Import(import), kind, Some(queue));
        Py::new(py, PyClassInitializer::from(memory).add_subclass(Self))
    }
}

/// Sends a device's last closes once the interpreter has dropped its objects, since exporters
/// would otherwise take this process for killed, and never reuse those blocks.
fn synchronize_at_exit(device: &Device) {
    /// Locked with the GIL until the interpreter is gone, so no fork finds it taken.
    static DEVICES: Mutex<Vec<Device>> = Mutex::new(Vec::new());
    extern "C" fn at_exit() {
        let last = DEVICES.lock().unwrap_or_else(PoisonError::into_inner).pop();
        last.inspect(|device| report(device.synchronize()));
    }
    let mut devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
    if !devices.contains(device) {
        // SAFETY: the function takes nothing, and an extension module is never unloaded.
        assert_eq!(unsafe { libc::atexit(at_exit) }, 0, "no host memory left for an exit handler");
        devices.push(device.clone());
    }
}

#[pymethods]
impl Import {
    /// Closes it in queue order, once no other library's array shows it. Does not wait.
    fn close(this: &Bound<'_, Self>) -> PyResult<()> {
        this.as_super().get().release(this.py())
    }
}
