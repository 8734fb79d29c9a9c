//! The usual way of CuPy's allocations, which runs no Python code.

mod cython;
mod memory;

use std::ffi::c_int;
use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::PyType;
use pyo3::{ffi, intern};
use streampool::backend::RawQueue;
use streampool::internal::{DeviceInternals, Guest, Library, try_alloc, try_free};
use streampool::{DevicePtr, On};

use self::cython::Cython;
use self::memory::{MemoryClass, Owner};
use crate::errors::class;
use crate::plugin::{Block, PER_THREAD, has_orphans};
use crate::pool::Pool;

/// It is never dropped, since arrays outlive every module.
struct CuPy {
    cython: Cython,
    memory: MemoryClass,
    external_stream: Py<PyType>,
    /// The object that is current by default, or `None` if that stands for each thread's own stream.
    null_stream: Py<PyAny>,
    /// By ordinal: the pool, and a function that gives the current stream.
    devices: Py<PyAny>,
    gpus: Box<[OnceLock<Gpu>]>,
}

struct Gpu {
    cupy: &'static CuPy,
    ordinal: c_int,
    pool: Py<Pool>,
    current: Py<PyAny>,
}

/// A handle, and the object that keeps it alive.
type Stream = (usize, Py<PyAny>);

/// Further devices take the way through Python.
const MOST_GPUS: usize = 64;

impl CuPy {
    #[inline]
    fn current_gpu(&'static self, py: Python<'_>) -> PyResult<Option<&'static Gpu>> {
        let ordinal = self.cython.current_device(py)?;
        let Some(gpu) = self.gpus.get(ordinal as usize) else { return Ok(None) };
        if gpu.get().is_none() {
            let (pool, current) = self.devices.bind(py).get_item(ordinal)?.extract()?;
            _ = gpu.set(Gpu { cupy: self, ordinal, pool, current });
        }
        Ok(gpu.get())
    }
}

impl Gpu {
    /// The pool, and a stream as CuPy uses it.
    ///
    /// # Safety
    ///
    /// The stream is alive.
    #[inline]
    unsafe fn on(&self, raw: usize) -> (&streampool::Pool, On<'_>) {
        let pool = self.pool.get().get();
        // SAFETY: the caller's promise.
        (pool, unsafe { pool.device().guest_stream(RawQueue(raw), Guest::CuPy) })
    }

    #[inline]
    fn alloc(&'static self, py: Python<'_>, size: usize) -> PyResult<Owner> {
        let cupy = self.cupy;
        let stream = match cupy.null_stream.is_none(py) {
            true => self.current.bind(py).call0()?,
            false => cupy.cython.current_stream(py, self.ordinal)?,
        };
        let (raw, is_external) = match stream.is(&cupy.null_stream) {
            true => (0, false),
            false => (
                stream.getattr(intern!(py, "ptr"))?.extract()?,
                stream.get_type().is_subclass(cupy.external_stream.bind(py))?,
            ),
        };
        let block = || {
            let keeper = (!is_external).then(|| stream.clone().unbind());
            let current = Some(self.current.clone_ref(py));
            Block::on_stream(py, self.pool.get(), size, raw, keeper, current, false)
        };
        if is_external || raw == PER_THREAD {
            return block().map(Owner::Block);
        }
        // SAFETY: the stream is current.
        let (pool, on) = unsafe { self.on(raw) };
        let ptr = match (!has_orphans()).then(|| try_alloc(pool, on, size, Library::CuPy)).flatten()
        {
            Some((ptr, _)) => ptr,
            None => block()?.into_ptr(),
        };
        Ok(Owner::Stream(self, ptr, (raw, stream.unbind())))
    }

    /// Frees a block if its stream is still current, and the free is a quick one.
    #[inline]
    fn try_free(&self, py: Python<'_>, ptr: DevicePtr, (raw, stream): &Stream) -> bool {
        // SAFETY: the block and the stream are the caller's. CuPy is not called during an exit or
        // an exception.
        unsafe {
            let (pool, on) = self.on(*raw);
            ffi::Py_IsInitialized() != 0
                && !PyErr::occurred(py)
                && (self.cupy.cython.current_stream(py, self.ordinal)).is_ok_and(|it| it.is(stream))
                && try_free(pool, on, ptr)
        }
    }

    fn block_at(&self, py: Python<'_>, ptr: DevicePtr, stream: Stream) -> Block {
        Block::of_stream(self.pool.get(), ptr, stream, self.current.clone_ref(py))
    }
}

#[pyclass(module = "streampool._native", frozen)]
pub struct CuPyHook(&'static CuPy);

#[pymethods]
impl CuPyHook {
    /// `None` for a release of CuPy whose compiled code differs from what we know.
    #[staticmethod]
    fn find(
        devices: Py<PyAny>,
        cuda: &Bound<'_, PyAny>,
        null_stream: Py<PyAny>,
    ) -> PyResult<Option<Self>> {
        let Ok(Some(cython)) = Cython::find(cuda) else { return Ok(None) };
        // SAFETY: its layout has been checked.
        let memory = unsafe { MemoryClass::new(cuda.py(), &cython.base_memory) }?;
        let external_stream = cuda.getattr("ExternalStream")?.extract()?;
        let gpus = (0..MOST_GPUS).map(|_| OnceLock::new()).collect();
        let cupy = CuPy { cython, memory, external_stream, null_stream, devices, gpus };
        Ok(Some(Self(Box::leak(Box::new(cupy)))))
    }

    /// A method for `pool`, which it calls back when hooks are watching or memory has run out.
    #[pyo3(signature = (pool, size))]
    fn malloc<'py>(&self, pool: &Bound<'py, PyAny>, size: usize) -> PyResult<Bound<'py, PyAny>> {
        let (py, cupy) = (pool.py(), self.0);
        let is_watched = cupy.cython.has_hooks(py)?;
        let Some(gpu) = cupy.current_gpu(py)?.filter(|_| !is_watched) else {
            return pool.call_method1("_malloc", (size,));
        };
        match gpu.alloc(py, size) {
            // SAFETY: the class derives from `BaseMemory`.
            Ok(owner) => unsafe {
                cupy.cython.pointer_to(cupy.memory.make(py, owner, size, gpu.ordinal)?)
            },
            Err(error) if error.matches(py, class(py, "OutOfMemoryError")?)? => {
                pool.call_method1("_collect_and_malloc", (size,))
            }
            Err(error) => Err(error),
        }
    }
}
