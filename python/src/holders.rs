//! Who holds the memory, and the figures for dashboards.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use streampool::{Holder, internal};

/// Who holds the memory of a pool, or of the process. Print it to read it.
///
/// Its figures are bytes. Its dictionaries are different views of the same blocks, largest first.
#[pyclass(module = "streampool", frozen)]
pub struct Holders(pub streampool::Holders);

fn by_name<'py>(py: Python<'py>, all: &[Holder]) -> PyResult<Bound<'py, PyDict>> {
    all.iter().map(|it| (&it.name, it.size)).into_py_dict(py)
}

#[pymethods]
impl Holders {
    /// In live blocks, as rounded.
    #[getter]
    fn used(&self) -> usize {
        self.0.used
    }

    /// By the line that allocated them, such as "train.py:12".
    #[getter]
    fn lines<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        by_name(py, &self.0.lines)
    }

    /// The part of `used` that has no line.
    #[getter]
    fn unattributed(&self) -> usize {
        self.0.unattributed
    }

    /// By the library that allocated them.
    #[getter]
    fn libraries<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        by_name(py, &self.0.libraries)
    }

    /// By tag, for the blocks that have one.
    #[getter]
    fn tags<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        by_name(py, &self.0.tags)
    }

    /// All that each of PyTorch's graph pools and `MemPool`s keeps, live or not.
    #[getter]
    fn graph_pools<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        by_name(py, &self.0.graph_pools)
    }

    /// Held by the process's other pools of the device's memory.
    #[getter]
    fn other_pools(&self) -> usize {
        self.0.other_pools
    }

    /// In use on the device, but in no pool of this process; or `None`.
    #[getter]
    fn elsewhere(&self) -> Option<usize> {
        self.0.elsewhere
    }

    /// The part of `elsewhere` that is this process's, or `None` if the driver cannot tell.
    #[getter]
    fn outside_pools(&self) -> Option<usize> {
        self.0.outside_pools
    }

    /// The rest of `elsewhere`, or `None` if the driver cannot tell.
    #[getter]
    fn other_processes(&self) -> Option<usize> {
        self.0.other_processes
    }

    /// What has grown since an `earlier` answer, and by how much.
    fn since(&self, earlier: &Self) -> Self {
        Self(self.0.since(&earlier.0))
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

/// Who holds the memory of all this process's pools, on all devices. Host memory is left out.
#[pyfunction]
pub fn holders(py: Python<'_>) -> Holders {
    Holders(py.detach(streampool::holders))
}

/// The process's figures as one flat dictionary, for TensorBoard or Weights & Biases.
///
/// A key is like "streampool/cuda0/device/used_bytes", and sums the pools of that device and kind.
/// It makes no driver call.
#[pyfunction]
pub fn metrics(py: Python<'_>) -> BTreeMap<String, u64> {
    let mut all = BTreeMap::<_, u64>::new();
    for pool in py.detach(internal::pool_figures) {
        // A pool's id may differ from run to run.
        let place = pool.name.rsplit_once('/').map_or("", |(place, _)| place).replace(':', "");
        for (name, value) in pool.figures {
            let sum = all.entry(format!("streampool/{place}/{name}")).or_default();
            *sum = sum.saturating_add(value);
        }
    }
    all
}

/// Has this process show in `streampool top` once it has a pool, unless `top=false` is set.
#[pyfunction]
pub fn show_in_top(py: Python<'_>) {
    py.detach(internal::show_in_top);
}
