//! Tags and sleep. `streampool._sleep` gives them their public form.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use streampool::internal::{self, PoolInternals};
use streampool::{DevicePtr, SleepOptions, Slept, WakeOptions};

use crate::disk;
use crate::errors::class;
use crate::gil::call;
use crate::pool::Pool;

#[pyfunction]
pub fn push_tag(name: &str) {
    internal::push_tag(name);
}

#[pyfunction]
pub fn pop_tag() {
    internal::pop_tag();
}

#[pyfunction]
pub fn is_known_tag(name: &str) -> bool {
    internal::is_known_tag(name)
}

fn names(tags: &[String]) -> Vec<&str> {
    tags.iter().map(String::as_str).collect()
}

#[pyfunction]
#[pyo3(signature = (tags, backup, folder = None))]
pub fn sleep(
    py: Python<'_>,
    tags: Vec<String>,
    backup: bool,
    folder: Option<PathBuf>,
) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: the public function passes the promise on to its caller.
    let slept = call(py, || unsafe {
        match folder {
            Some(folder) => disk::sleep(&names(&tags), folder),
            None => streampool::sleep(&names(&tags), SleepOptions::new().backup(backup)),
        }
    })?;
    let Slept { released, saved, awake, .. } = slept;
    let fields = [("released", released), ("saved", saved), ("awake", awake)];
    class(py, "Slept")?.call((), Some(&fields.into_py_dict(py)?))
}

#[pyfunction]
pub fn wake(py: Python<'_>, tags: Vec<String>, keep_backup: bool) -> PyResult<()> {
    call(py, || streampool::wake(&names(&tags), WakeOptions::new().keep_backup(keep_backup)))
}

/// The host's address for `size` bytes of a block, if a backup has them.
#[pyfunction]
pub fn backup_of(py: Python<'_>, pool: &Pool, ptr: usize, size: usize) -> PyResult<Option<usize>> {
    Ok(call(py, || pool.get().backup_of(DevicePtr::new(ptr), size))?.map(DevicePtr::addr))
}

#[pyfunction]
pub fn set_headroom(py: Python<'_>, pool: &Pool, size: usize) -> PyResult<()> {
    call(py, || pool.get().set_headroom(size))
}
