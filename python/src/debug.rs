//! Recording, and Python's frames for the checking mode.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::gil::{call, on_python_thread};

/// Starts to write a trace of this process for `streampool replay`. The file must not exist.
#[pyfunction]
pub fn start_recording(py: Python<'_>, path: PathBuf) -> PyResult<()> {
    call(py, || streampool::start_recording(path))
}

/// Ends the recording, if there is one. It is an error if a failed write ended it early.
#[pyfunction]
pub fn stop_recording(py: Python<'_>) -> PyResult<()> {
    call(py, streampool::stop_recording)
}

/// The Python stack of the thread that is allocating, if it has one.
pub fn origin() -> Option<String> {
    let describe = |py: Python<'_>| -> PyResult<Option<String>> {
        py.import("streampool._stack")?.call_method0("describe_stack")?.extract()
    };
    on_python_thread(|py| describe(py).ok().flatten())?
}
