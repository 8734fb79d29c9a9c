//! What buffers and imports have in common.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyMemoryView};
use streampool::{DevicePtr, MemoryKind, Misuse, Result};

use crate::device::Device;
use crate::dlpack;
use crate::errors::{exception, raise};
use crate::gil::{Detached, call};
use crate::queue::Queue;
use crate::storage::{Owner, State, Storage};

/// The base of `Buffer` and `Import`: bytes on a device, with a queue that orders their use.
#[pyclass(module = "streampool", frozen, subclass)]
pub struct Memory {
    /// Locked only with the GIL, and never across a call.
    holds: Detached<Mutex<Holds>>,
    pub ptr: DevicePtr,
    /// It changes only under the storage's lock.
    pub size: AtomicUsize,
    pub kind: MemoryKind,
    pub device: streampool::Device,
}

struct Holds {
    /// Gone once the user has freed or closed it.
    own: Option<Arc<Storage>>,
    /// For users of the array interface, which hold this object and nothing else.
    borrowers: Option<Arc<Storage>>,
}

impl Memory {
    pub fn new(owner: Owner, kind: MemoryKind, queue: Option<&Queue>) -> Self {
        let (ptr, size, device) = match &owner {
            Owner::Buffer(buffer) => (buffer.ptr(), buffer.size(), buffer.device().clone()),
            Owner::Import(import) => (import.ptr(), import.size(), import.queue().device().clone()),
        };
        let own = Some(Arc::new(Storage::new(owner, device.clone(), queue.map(Queue::keep))));
        let holds = Detached::new(Mutex::new(Holds { own, borrowers: None }));
        Self { holds, ptr, size: size.into(), kind, device }
    }

    fn holds(&self, _: Python<'_>) -> MutexGuard<'_, Holds> {
        self.holds.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A hold that lasts even if another thread frees the object.
    pub fn storage(&self, py: Python<'_>) -> PyResult<Arc<Storage>> {
        let own = self.holds(py).own.clone();
        own.ok_or_else(|| {
            raise(py, "MisuseError", format!("{} has been freed or closed", self.ptr))
        })
    }

    /// Runs `work` without the GIL, after other threads' calls on this object.
    pub fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut State) -> Result<T> + Send,
    ) -> PyResult<T> {
        let storage = self.storage(py)?;
        call(py, move || work(&mut *storage.lock()?))
    }

    pub fn release(&self, py: Python<'_>) -> PyResult<()> {
        let own = self.holds(py).own.take();
        call(py, || own.and_then(Arc::into_inner).map_or(Ok(()), |mut last| last.release()))
    }

    /// The length of a range that ends with the bytes unless `size` is given.
    pub fn span(&self, py: Python<'_>, offset: usize, size: Option<usize>) -> PyResult<usize> {
        let (len, size) = (size.unwrap_or(self.size().saturating_sub(offset)), self.size());
        match offset.checked_add(len) {
            Some(end) if end <= size => Ok(len),
            _ => Err(exception(py, &Misuse::OutOfBounds { offset, len, size }.into())),
        }
    }
}

#[pymethods]
impl Memory {
    /// Its address, which is 0 if it is empty and not growable.
    #[getter]
    fn ptr(&self, py: Python<'_>) -> PyResult<usize> {
        self.storage(py).map(|_| self.ptr.addr())
    }

    /// The bytes that were asked for.
    #[getter]
    pub fn size(&self) -> usize {
        self.size.load(Ordering::Relaxed)
    }

    /// "device", "host" or "shared".
    #[getter]
    fn kind(&self) -> String {
        self.kind.to_string()
    }

    /// The device whose memory it is.
    #[getter]
    fn device(&self) -> Device {
        Device(self.device.clone())
    }

    /// The queue that its methods and its end are ordered on.
    #[getter]
    fn queue(&self, py: Python<'_>) -> PyResult<Option<Queue>> {
        Ok(self.with(py, |state| Ok(state.queue.clone()))?.map(Queue::from))
    }

    /// Enqueues setting every byte to `byte`.
    fn fill(&self, py: Python<'_>, byte: u8) -> PyResult<()> {
        self.with(py, |state| match state.owner() {
            Owner::Buffer(buffer) => buffer.fill(byte),
            Owner::Import(import) => import.fill(byte),
        })
    }

    /// Copies a bytes-like object in, and waits for that.
    #[pyo3(signature = (data, *, offset = 0))]
    fn write(&self, py: Python<'_>, data: &Bound<'_, PyAny>, offset: usize) -> PyResult<()> {
        // Other threads could change anything but `bytes` once the GIL is released.
        let data = match data.cast::<PyBytes>() {
            Ok(bytes) => bytes.clone(),
            Err(_) => PyMemoryView::from(data)?.call_method0("tobytes")?.cast_into()?,
        };
        let bytes = data.as_bytes();
        self.with(py, |state| match state.owner() {
            Owner::Buffer(buffer) => buffer.write(offset, bytes),
            Owner::Import(import) => import.write(offset, bytes),
        })
    }

    /// Copies `size` bytes out, or all up to the end, and waits for that.
    #[pyo3(signature = (*, offset = 0, size = None))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        offset: usize,
        size: Option<usize>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        PyBytes::new_with(py, self.span(py, offset, size)?, |bytes| {
            self.with(py, |state| match state.owner() {
                Owner::Buffer(buffer) => buffer.read(offset, bytes),
                Owner::Import(import) => import.read(offset, bytes),
            })
        })
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.release(py)
    }

    fn __dlpack_device__(&self) -> PyResult<(i32, i32)> {
        dlpack::device(self)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let versioned = max_version.is_some_and(|(major, _)| major >= 1);
        dlpack::export(py, self, dlpack::Wanted { stream, versioned, device: dl_device, copy })
    }

    #[getter(__cuda_array_interface__)]
    fn array_interface<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        if self.device.platform().name() != "cuda" {
            return Err(PyAttributeError::new_err("only CUDA's memory has a CUDA array interface"));
        }
        let storage = self.storage(py)?;
        self.holds(py).borrowers = Some(storage);
        // The interface forbids 0, and has 1 for the legacy default stream.
        let stream =
            self.with(py, |state| Ok(state.lend()?.map(|kept| kept.queue.raw().0.max(1))))?;
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", (self.size(),))?;
        interface.set_item("strides", py.None())?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("data", (self.ptr.addr(), false))?;
        interface.set_item("stream", stream)?;
        Ok(interface)
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        let (class, memory) = (this.get_type().name()?, this.get());
        let (Self { ptr, device, .. }, size) = (memory, memory.size());
        Ok(match memory.holds(this.py()).own {
            Some(_) => format!("{class}({size} bytes at {ptr} on {device:?})"),
            None => format!("{class}({size} bytes, released)"),
        })
    }
}
