//! Devices, and finding them.

use std::ffi::CString;
use std::hash::{Hash, Hasher};
use std::ptr::null_mut;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use streampool::backend::RawQueue;
use streampool::{Backend, Error, Native, Ownership, Platform, QueueOptions, Result};
use streampool_capi::device::{streampool_default_device, streampool_device_get};
use streampool_capi::status::streampool_status_t::STREAMPOOL_FORKED;

use crate::buffer::Import;
use crate::errors::raise;
use crate::event::Event;
use crate::gil::call;
use crate::pool::{Pool, parse_kind};
use crate::queue::Queue;

/// One device of a back end: "host", "sim", "cuda", "hip", "level-zero" or "opencl".
#[pyclass(module = "streampool", frozen, eq, hash)]
#[derive(PartialEq)]
pub struct Device(pub streampool::Device);

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.backend(), self.ordinal()).hash(state);
    }
}

/// Starts a back end through the C interface, which keeps a forked child away from the locks of
/// start-up, and prints the failures that have no caller.
fn platform(backend: &str) -> Result<Platform> {
    let backend: Backend = backend.parse()?;
    let name = CString::new(backend.name()).expect("names are plain");
    // SAFETY: the name is a C string.
    match unsafe { streampool_device_get(name.as_ptr(), 0, Some(&mut null_mut())) } {
        STREAMPOOL_FORKED => Err(Error::Forked),
        // This gives any other failure again.
        _ => backend.platform(),
    }
}

/// All of a back end's devices. With none, it raises `UnavailableError`, which says why.
#[pyfunction]
pub fn devices(py: Python<'_>, backend: &str) -> PyResult<Vec<Device>> {
    call(py, || Ok(platform(backend)?.devices().into_iter().map(Device).collect()))
}

/// The first real GPU, or else the host.
#[pyfunction]
pub fn default_device(py: Python<'_>) -> PyResult<Device> {
    call(py, || match streampool_default_device(Some(&mut null_mut())) {
        STREAMPOOL_FORKED => Err(Error::Forked),
        _ => streampool::default_device().map(Device),
    })
}

/// Refuses a device whose queues are not what the CUDA stream protocol carries.
pub fn check_streams(py: Python<'_>, device: &streampool::Device) -> PyResult<()> {
    match device.platform().name() {
        "cuda" | "hip" => Ok(()),
        other => Err(raise(py, "UnsupportedError", format!("{other} has no CUDA streams"))),
    }
}

#[pymethods]
impl Device {
    #[new]
    #[pyo3(signature = (backend, ordinal = 0))]
    fn new(py: Python<'_>, backend: &str, ordinal: usize) -> PyResult<Self> {
        call(py, || platform(backend)?.device(ordinal).map(Self))
    }

    /// The device with this handle or ordinal of the vendor's.
    #[staticmethod]
    fn wrap(py: Python<'_>, backend: &str, native: usize) -> PyResult<Self> {
        call(py, || {
            let platform = platform(backend)?;
            platform.wrap_device(Native::new(platform.name(), native)).map(Self)
        })
    }

    /// The vendor's handle or ordinal for it.
    #[getter]
    fn native(&self, py: Python<'_>) -> PyResult<usize> {
        call(py, || self.0.native().map(Native::raw))
    }

    /// The vendor's context that its queues and memory belong to, which stays the back end's.
    #[getter]
    fn native_context(&self, py: Python<'_>) -> PyResult<usize> {
        call(py, || self.0.native_context().map(Native::raw))
    }

    /// The back end's name.
    #[getter]
    fn backend(&self) -> &str {
        self.0.platform().name()
    }

    /// Its position in the back end.
    #[getter]
    fn ordinal(&self) -> usize {
        self.0.ordinal()
    }

    /// The product name.
    #[getter]
    fn name(&self) -> String {
        self.0.info().name
    }

    /// Bytes of device memory.
    #[getter]
    fn total_memory(&self) -> usize {
        self.0.info().total_memory
    }

    /// The same in every process, unlike the ordinal.
    #[getter]
    fn uuid<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyBytes>> {
        self.0.info().uuid.map(|uuid| PyBytes::new(py, &uuid))
    }

    /// Whether this is a GPU or another accelerator, rather than the host's processor.
    #[getter]
    fn accelerator(&self) -> bool {
        self.0.info().accelerator
    }

    /// The pool that everything in this process shares for one kind of this device's memory.
    #[pyo3(signature = (kind = "device"))]
    fn default_pool(&self, py: Python<'_>, kind: &str) -> PyResult<Pool> {
        call(py, || self.0.default_pool(parse_kind(kind)?)).map(Pool::from)
    }

    /// Makes an in-order queue. Turn `late_fences` off if it blocks on future work.
    #[pyo3(signature = (*, late_fences = None))]
    fn create_queue(&self, py: Python<'_>, late_fences: Option<bool>) -> PyResult<Queue> {
        let options = late_fences.into_iter().fold(QueueOptions::new(), QueueOptions::late_fences);
        call(py, || self.0.create_queue_with(options)).map(|queue| Queue::new(queue, None))
    }

    /// The legacy default queue.
    fn default_queue(&self, py: Python<'_>) -> PyResult<Queue> {
        call(py, || self.0.default_queue()).map(|queue| Queue::new(queue, None))
    }

    /// Another library's stream as a queue, which keeps it alive. It needs `__cuda_stream__`.
    fn wrap_queue(&self, py: Python<'_>, stream: Bound<'_, PyAny>) -> PyResult<Queue> {
        check_streams(py, &self.0)?;
        let (version, raw): (u32, usize) = stream.call_method0("__cuda_stream__")?.extract()?;
        if version != 0 {
            let message = format!("version {version} of the CUDA stream protocol is not known");
            return Err(raise(py, "UnsupportedError", message));
        }
        // Its owner may capture it, or block it on future work, and would not tell us.
        let options = QueueOptions::new().late_fences(false);
        // SAFETY: by the protocol the stream lives as long as its object, which the queue keeps.
        let wrap = || unsafe { self.0.wrap_queue(RawQueue(raw), Ownership::Borrowed, options) };
        call(py, wrap).map(|queue| Queue::new(queue, Some(stream.unbind())))
    }

    /// Another library's event, by the vendor's handle. It must have been recorded on this device.
    /// The result keeps `owner` alive, which is the object that would destroy it.
    #[pyo3(signature = (native, owner = None))]
    fn wrap_event(
        &self,
        py: Python<'_>,
        native: usize,
        owner: Option<Py<PyAny>>,
    ) -> PyResult<Event> {
        Event::wrap(py, &self.0, native, owner)
    }

    /// Opens what `Buffer.export` gave. Later work on `queue` follows the exporter's.
    fn open(&self, py: Python<'_>, queue: &Queue, handle: &[u8]) -> PyResult<Py<Import>> {
        Import::open(py, &self.0, queue, handle)
    }

    /// Blocks until all work on the device is done.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.0.synchronize())
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
