//! `streampool._native`: the Python API, the command and the C interface, in one library.

use pyo3::prelude::*;
// Exports every function of `streampool.h`.
use streampool_capi as _;

#[pymodule(name = "_native")]
mod native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `streampool` command, and returns its exit status.
    #[pyfunction]
    fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| streampool_cli::run(arguments))
    }
}
