//! The classes that are written in Python, and our errors and warnings as instances of them.

use std::ffi::CString;
use std::fmt::Display;
use std::io::{self, Write};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use streampool::backend::DriverErrorKind;
use streampool::{Error, Warning};

/// A copy, because the interpreter empties modules while finalisers can still call us.
static CLASSES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();

pub fn load_classes(py: Python<'_>) -> PyResult<()> {
    let load = || {
        let classes = py.import("streampool._errors")?.dict().copy()?;
        classes.update(py.import("streampool._values")?.dict().as_mapping())?;
        Ok(classes.unbind())
    };
    CLASSES.get_or_try_init(py, load).map(drop)
}

pub fn class<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    CLASSES.get(py).expect("the module has been imported").bind(py).as_any().get_item(name)
}

/// An exception of the package's class `name`.
pub fn raise(py: Python<'_>, name: &str, message: impl Display) -> PyErr {
    let made = class(py, name).and_then(|class| class.call1((message.to_string(),)));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let name = match error {
        Error::OutOfMemory(_) => "OutOfMemoryError",
        Error::Misuse(_) => "MisuseError",
        Error::Driver(_) => "DriverError",
        Error::Share(_) => "ShareError",
        Error::Unavailable { .. } => "UnavailableError",
        Error::Unsupported(_) => "UnsupportedError",
        Error::AdapterSpecific(_) => "AdapterSpecificError",
        Error::Setting { .. } => "SettingError",
        Error::Forked => "ForkedError",
        _ => "Error",
    };
    raise(py, name, error)
}

pub fn warn(py: Python<'_>, warning: &Warning) -> PyResult<()> {
    PyErr::warn(py, &class(py, "AdapterSpecificWarning")?, &CString::new(warning.to_string())?, 1)
}

/// Prints a failure that has no caller, from any thread and at any stage of the interpreter's life.
pub fn report(outcome: streampool::Result<()>) {
    match outcome {
        Ok(()) | Err(Error::Forked) => {}
        Err(Error::Driver(error)) if error.kind == DriverErrorKind::ShutDown => {}
        // A failure to write there has nowhere to be reported.
        Err(error) => drop(writeln!(io::stderr(), "streampool: {error}")),
    }
}
