//! Pools, their settings and their figures.

use std::hash::{Hash, Hasher};

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use streampool::internal::{Library, Size, attribute};
use streampool::{DevicePtr, Error, MemoryKind, Request, Result, ShareHandle, TagStats};

use crate::buffer::Buffer;
use crate::device::Device;
use crate::errors::{class, exception, report};
use crate::gil::{Detached, call};
use crate::holders::Holders;
use crate::queue::Queue;

/// Queue-ordered allocation of one kind of one device's memory, from any thread.
///
/// This makes a pool of your own; `Device.default_pool` is the one that all may use. The settings
/// are those of the `STREAMPOOL` variable, and sizes may be text such as "8GiB".
#[pyclass(module = "streampool", frozen, eq, hash)]
pub struct Pool(Detached<streampool::Pool>);

impl Pool {
    pub fn get(&self) -> &streampool::Pool {
        &self.0
    }

    /// The bytes of an argument, which may be written as a setting is. No bound is `None`.
    fn bound(&self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
        let size = if value.hasattr("__index__")? {
            Ok(Size::Bytes(value.extract()?))
        } else {
            value.str()?.to_string().parse().map_err(|expected| Error::Setting {
                name: name.into(),
                reason: format!("`{value}` is not {expected}"),
            })
        };
        let total = || self.0.device().info().total_memory;
        let bytes = call(value.py(), || size?.bytes(name, self.0.kind(), total))?;
        Ok(Some(bytes).filter(|&bytes| bytes != usize::MAX))
    }

    /// Runs an allocation, and puts its buffer down to the caller's line.
    fn buffer(
        &self,
        py: Python<'_>,
        queue: Option<&Queue>,
        alloc: impl FnOnce() -> Result<streampool::Buffer> + Send,
    ) -> PyResult<Py<Buffer>> {
        let home = queue.map(Queue::get);
        let note = |it: &streampool::Buffer| {
            attribute(&self.0, home, it.ptr(), it.size(), Library::Python)
        };
        Buffer::create(py, call(py, || alloc().inspect(note))?, queue)
    }
}

impl From<streampool::Pool> for Pool {
    fn from(pool: streampool::Pool) -> Self {
        Self(Detached::new(pool))
    }
}

impl PartialEq for Pool {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

impl Hash for Pool {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.id().hash(state);
    }
}

pub fn parse_kind(name: &str) -> Result<MemoryKind> {
    let kinds = [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared];
    kinds.into_iter().find(|kind| kind.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
        let reason = format!("`{name}` is not device, host or shared");
        Error::Setting { name: "kind".into(), reason }
    })
}

/// A keyword argument as the `STREAMPOOL` variable would have it.
fn setting(name: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<String> {
    let text = value.str()?.to_string();
    if let Some(mark) = text.chars().find(|&it| ",=:".contains(it)) {
        let reason = format!("`{text}` has a `{mark}`, which no value has");
        return Err(exception(name.py(), &Error::Setting { name: name.to_string(), reason }));
    }
    Ok(format!("{name}={text}"))
}

fn request(size: usize, alignment: usize, zeroed: bool, isolated: bool) -> Request {
    let request = Request::new(size).alignment(alignment);
    match (zeroed, isolated) {
        (_, true) => request.isolated(),
        (true, false) => request.zeroed(),
        (false, false) => request,
    }
}

#[pymethods]
impl Pool {
    #[new]
    #[pyo3(signature = (device, kind = "device", *, read_only = false, **settings))]
    fn new(
        py: Python<'_>,
        device: &Device,
        kind: &str,
        read_only: bool,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let items = settings.into_iter().flatten().map(|(name, value)| setting(&name, &value));
        let text = items.collect::<PyResult<Vec<_>>>()?.join(",");
        let build = || {
            let builder = streampool::Pool::builder(&device.0).kind(parse_kind(kind)?);
            builder.read_only(read_only).settings(&text)?.build()
        };
        call(py, build).map(Self::from)
    }

    /// The device whose memory it holds.
    #[getter]
    fn device(&self) -> Device {
        Device(self.0.device().clone())
    }

    /// "device", "host" or "shared".
    #[getter]
    fn kind(&self) -> String {
        self.0.kind().to_string()
    }

    /// "pages" or "slabs".
    #[getter]
    fn backing(&self) -> String {
        self.0.backing().to_string()
    }

    /// The most bytes that it may hold, or `None`.
    #[getter]
    fn limit(&self, py: Python<'_>) -> Option<usize> {
        py.detach(|| self.0.limit())
    }

    /// Whether its buffers can be exported.
    #[getter]
    fn shareable(&self) -> bool {
        self.0.is_shareable()
    }

    /// Allocates a buffer on `queue`, where it is also freed. Does not wait for the device.
    #[pyo3(signature = (queue, size, *, alignment = 1, zeroed = false, isolated = false))]
    fn alloc(
        &self,
        py: Python<'_>,
        queue: &Queue,
        size: usize,
        alignment: usize,
        zeroed: bool,
        isolated: bool,
    ) -> PyResult<Py<Buffer>> {
        let request = request(size, alignment, zeroed, isolated);
        self.buffer(py, Some(queue), || self.0.alloc(queue.get(), request))
    }

    /// Allocates a buffer that anything can use at once, and that is freed after all work then on
    /// the device.
    #[pyo3(signature = (size, *, alignment = 1, zeroed = false, isolated = false))]
    fn alloc_sync(
        &self,
        py: Python<'_>,
        size: usize,
        alignment: usize,
        zeroed: bool,
        isolated: bool,
    ) -> PyResult<Py<Buffer>> {
        self.buffer(py, None, || self.0.alloc_sync(request(size, alignment, zeroed, isolated)))
    }

    /// Makes a buffer of size 0 that `resize` can take up to `capacity`, with no copy and no change
    /// of address. The capacity takes only addresses.
    fn alloc_growable(
        &self,
        py: Python<'_>,
        queue: &Queue,
        capacity: usize,
    ) -> PyResult<Py<Buffer>> {
        self.buffer(py, Some(queue), || self.0.alloc_growable(queue.get(), capacity))
    }

    /// Declares that `queue` uses the block that holds `ptr`, whichever library allocated it. Its
    /// free then also waits for that queue's work, up to the free or the end of the `Queue`.
    fn record_use(&self, py: Python<'_>, queue: &Queue, ptr: usize) -> PyResult<()> {
        call(py, || self.0.record_use(queue.get(), DevicePtr::new(ptr)))
    }

    /// Lets `peer` reach all of this pool's memory, present and future.
    fn allow_peer(&self, py: Python<'_>, peer: &Device) -> PyResult<()> {
        call(py, || self.0.allow_peer(&peer.0))
    }

    /// Returns completed frees to the driver until at most `keep` bytes are held, and says how
    /// many bytes that was.
    #[pyo3(signature = (keep = 0))]
    fn trim(&self, py: Python<'_>, keep: usize) -> PyResult<usize> {
        call(py, || self.0.trim(keep))
    }

    /// Sets or removes the limit, trimming if need be. If the pool still holds more, that is an
    /// error and the old limit stays. It may be text such as "8GiB" or "80%".
    fn set_limit(&self, py: Python<'_>, limit: &Bound<'_, PyAny>) -> PyResult<()> {
        let limit = self.bound("limit", limit)?;
        call(py, || self.0.set_limit(limit))
    }

    /// The pool's figures, once it has caught up with the work that has finished. Waits for nothing.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let stats = py.detach(|| {
            report(self.0.catch_up());
            self.0.stats()
        });
        stats_object(py, stats)
    }

    /// The figures of each tag that holds anything here. Blocks with no tag are under "".
    fn tag_stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let all = PyDict::new(py);
        for TagStats { tag, used, reserved, asleep, backup, .. } in py.detach(|| self.0.tag_stats())
        {
            let fields =
                [("used", used), ("reserved", reserved), ("asleep", asleep), ("backup", backup)];
            all.set_item(tag, class(py, "TagStats")?.call((), Some(&fields.into_py_dict(py)?))?)?;
        }
        Ok(all)
    }

    /// Who holds its memory: by source line, library, tag and graph pool, and on the rest of the device.
    fn holders(&self, py: Python<'_>) -> Holders {
        Holders(py.detach(|| self.0.holders()))
    }

    /// Sets the peaks to the present values.
    fn reset_peaks(&self, py: Python<'_>) {
        py.detach(|| self.0.reset_peaks());
    }

    /// Makes one of this pool's handles stale. Those who have it open keep the block.
    fn withdraw(&self, py: Python<'_>, handle: &[u8]) -> PyResult<()> {
        call(py, || self.0.withdraw(&ShareHandle::from_bytes(handle)?))
    }

    /// Whether anyone has the handle's block open. Once not, what they wrote can be read.
    fn is_open(&self, py: Python<'_>, handle: &[u8]) -> PyResult<bool> {
        call(py, || self.0.is_open(&ShareHandle::from_bytes(handle)?))
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.get())
    }
}

pub fn stats_object(py: Python<'_>, stats: streampool::Stats) -> PyResult<Bound<'_, PyAny>> {
    macro_rules! named {
        ($($field:ident)*) => { [$((stringify!($field), stats.$field as u64)),*] };
    }
    let fields = named! {
        used requested pending cached reserved pinned graph_owned exported peak_used
        peak_reserved allocs frees bucket_hits own_range_hits completed_hits moves growths
        inserted_waits host_waits driver_calls page_calls asleep backup spilled
    };
    class(py, "Stats")?.call((), Some(&fields.into_py_dict(py)?))
}
