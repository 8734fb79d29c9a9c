//! Calls and drops without the GIL.

use std::ops::Deref;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::errors::exception;

/// Runs `work` without the GIL, and raises its error.
pub fn call<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> streampool::Result<T> + Send,
) -> PyResult<T> {
    py.detach(work).map_err(|error| exception(py, &error))
}

/// Runs `work` with the GIL, for native code that has called us with it or without. Does nothing
/// on a thread that Python has never run on, or once the interpreter is exiting.
pub fn on_python_thread<T>(work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    // SAFETY: neither call needs the GIL, and the second is made only while there is an interpreter.
    if unsafe { ffi::Py_IsInitialized() == 0 || ffi::PyGILState_GetThisThreadState().is_null() } {
        return None;
    }
    Python::try_attach(work)
}

/// A field of a Python object, whose drop may enter a driver.
pub struct Detached<T: Send>(Option<T>);

impl<T: Send> Detached<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only by the drop")
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        Python::try_attach(|py| py.detach(|| self.0 = None));
    }
}
