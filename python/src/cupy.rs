//! The usual way of CuPy's allocations, which runs no Python code.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::errors::class;
use crate::plugin::Block;
use crate::pool::Pool;

/// Its fields are CuPy's own functions and classes, but for `devices`.
#[pyclass(module = "streampool._native", frozen)]
pub struct CuPyHook {
    /// By ordinal: the pool, and a function that gives the current stream.
    devices: Py<PyAny>,
    current_device: Py<PyAny>,
    has_hooks: Py<PyAny>,
    external_stream: Py<PyType>,
    memory: Py<PyAny>,
    pointer: Py<PyAny>,
}

#[pymethods]
impl CuPyHook {
    #[new]
    fn new(devices: Py<PyAny>, cuda: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            devices,
            current_device: cuda.getattr("runtime")?.getattr("getDevice")?.unbind(),
            has_hooks: cuda.getattr("memory_hook")?.getattr("_has_memory_hooks")?.unbind(),
            external_stream: cuda.getattr("ExternalStream")?.extract()?,
            memory: cuda.getattr("UnownedMemory")?.unbind(),
            pointer: cuda.getattr("MemoryPointer")?.unbind(),
        })
    }

    /// A method for `pool`, which it calls back when hooks are watching or memory has run out.
    #[pyo3(signature = (pool, size))]
    fn malloc<'py>(
        &self,
        pool: &Bound<'py, PyAny>,
        size: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = pool.py();
        if self.has_hooks.bind(py).call0()?.is_truthy()? {
            return pool.call_method1("_watched_malloc", (size,));
        }
        let ordinal = self.current_device.bind(py).call0()?;
        let (ours, current): (Bound<'py, Pool>, Bound<'py, PyAny>) =
            self.devices.bind(py).get_item(&ordinal)?.extract()?;
        let stream = current.call0()?;
        let raw = stream.getattr(intern!(py, "ptr"))?.extract()?;
        let is_external = stream.get_type().is_subclass(self.external_stream.bind(py))?;
        let (keeper, current) = ((!is_external).then(|| stream.unbind()), Some(current.unbind()));
        let block = Block::on_stream(py, ours.get(), size.extract()?, raw, keeper, current, false);
        match block {
            Ok(block) => {
                let memory = self.memory.bind(py).call1((block.ptr(), size, block, ordinal))?;
                self.pointer.bind(py).call1((memory, 0))
            }
            Err(error) if error.matches(py, class(py, "OutOfMemoryError")?)? => {
                pool.call_method1("_collect_and_malloc", (size,))
            }
            Err(error) => Err(error),
        }
    }
}
