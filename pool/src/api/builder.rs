//! Making a pool.

use std::fmt;
use std::ops::Range;

use super::device::Device;
use super::pool::Pool;
use crate::backend::{DEFAULT_ALIGNMENT, MemorySpec, Provider, counting_calls};
use crate::base::{
    Backing, DevicePtr, Diversion, Error, MemoryKind, Misuse, OutOfMemory, PoolId, Result,
    Settings, Size, is_sharing_preferred,
};
use crate::cache::LARGEST_CLASS;
use crate::debug::{Checker, list_at_exit, record_from_environment};
use crate::hint::advice_unit;
use crate::placement::{Heap, SMALL, Tuning};
use crate::pool::{Core, OutOfMemoryHandler, Request};
use crate::space::{Listing, Spaces};
use crate::store::{Budget, ExtentSource, PageSource, SlabSource, Store};
use crate::sync::{Arc, Lock, Mutex, Ordering};

/// The settings of a new [`Pool`].
///
/// For device memory, what is not set here comes from the `STREAMPOOL` environment variable.
#[must_use]
pub struct PoolBuilder {
    device: Device,
    spec: MemorySpec,
    settings: Settings,
    origin: Origin,
    is_default: bool,
    on_out_of_memory: Option<OutOfMemoryHandler>,
}

enum Origin {
    Device,
    Provider(Arc<dyn Provider>),
    /// With none, it is given slabs later.
    Memory(Option<Range<usize>>),
}

impl PoolBuilder {
    pub(super) fn new(device: &Device) -> Self {
        let (device, (spec, settings)) = (device.clone(), Default::default());
        let (origin, on_out_of_memory) = (Origin::Device, None);
        Self { device, spec, settings, origin, is_default: false, on_out_of_memory }
    }

    /// The kind of memory. The default is [`MemoryKind::Device`].
    pub fn kind(mut self, kind: MemoryKind) -> Self {
        self.spec.kind = kind;
        self
    }

    /// Hints that kernels never write the pool's memory. Fills and copies still may.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.spec.read_only = read_only;
        self
    }

    /// Lets the pool's blocks be [exported](crate::Buffer::export) to other processes. Building
    /// then fails if the back end cannot share this kind of memory. The default is off.
    pub fn shareable(mut self, shareable: bool) -> Self {
        self.settings.shareable = Some(shareable);
        self
    }

    /// The most that the pool ever holds, even briefly. The default is no limit.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.settings.limit = Some(Size::Bytes(bytes));
        self
    }

    /// Memory to take at once, so that early allocations need not grow the pool.
    pub fn initial_size(mut self, bytes: usize) -> Self {
        self.settings.initial_size = Some(Size::Bytes(bytes));
        self
    }

    /// Trims the pool to `bytes` whenever a queue or the device is synchronised through this
    /// library, and from a thread of its own once it has been unused for a tenth of a second. By
    /// default the pool keeps what it has.
    pub fn release_threshold(mut self, bytes: usize) -> Self {
        self.settings.release_threshold = Some(Size::Bytes(bytes));
        self
    }

    /// Device memory that growth leaves free, for libraries that call the driver themselves.
    pub fn headroom(mut self, bytes: usize) -> Self {
        self.settings.headroom = Some(Size::Bytes(bytes));
        self
    }

    /// How many freed bytes may be pending on other queues before a request waits for them on the
    /// device rather than grows the pool. The default is the peak of live bytes, or 256 MiB if
    /// that is more.
    pub fn pending_budget(mut self, bytes: usize) -> Self {
        self.settings.pending_budget = Some(Size::Bytes(bytes));
        self
    }

    /// Host memory for requests that nothing else can serve, so that a rare peak is slow rather than
    /// fatal. It does not count against the limit, and needs pages. The default is none.
    pub fn spill(mut self, bytes: usize) -> Self {
        self.settings.spill = Some(bytes);
        self
    }

    /// The alignment of every block, a power of two from 16 B to 2 MiB. The default is 512 B on CUDA
    /// and HIP, and 256 B elsewhere. For shared memory that takes advice it is a page of the host,
    /// so that blocks never share advice.
    pub fn alignment(mut self, bytes: usize) -> Self {
        self.settings.alignment = Some(bytes);
        self
    }

    /// Pages or slabs.
    pub fn backing(mut self, backing: Backing) -> Self {
        self.settings.backing = Some(backing);
        self
    }

    /// The trade between memory and time: the pool grows to this fraction above its peak of live
    /// bytes before it moves pages. 0 holds the least, and more is faster.
    ///
    /// The default starts small, widens while moves keep recurring, and narrows as the device fills.
    pub fn slack(mut self, fraction: f64) -> Self {
        self.settings.slack = Some(Some(fraction));
        self
    }

    /// Applies settings in text form, such as `limit=8GiB,backing=slabs` or `limit=80%`.
    pub fn settings(mut self, text: &str) -> Result<Self> {
        self.settings = self.settings.with(text)?;
        self.settings.check_for_pool()?;
        Ok(self)
    }

    /// Takes memory from `provider` rather than from the device's own.
    ///
    /// # Safety
    ///
    /// Its memory is of the pool's kind, and the device's queues can reach it.
    pub unsafe fn provider(mut self, provider: Arc<dyn Provider>) -> Self {
        self.origin = Origin::Provider(provider);
        self
    }

    /// Divides `len` bytes at `ptr` that the caller already has. The pool never grows or frees.
    ///
    /// # Safety
    ///
    /// The range is initialised memory of the pool's kind that the device's queues can reach, and
    /// no work is pending on it. It stays valid, and is used only through the pool, until the pool
    /// and its blocks are gone and their work is done.
    pub unsafe fn over(mut self, ptr: DevicePtr, len: usize) -> Self {
        self.origin = Origin::Memory(Some(ptr.addr()..ptr.addr().wrapping_add(len)));
        self
    }

    pub(super) fn for_default(self) -> Self {
        Self { is_default: true, ..self }
    }

    pub(super) fn over_nothing(self) -> Self {
        Self { origin: Origin::Memory(None), ..self }
    }

    /// Calls `handler`, with no pool lock held, before a request blocks the host or fails. If it
    /// returns `true` the request is tried again, for as long as each call frees something.
    pub fn on_out_of_memory(
        mut self,
        handler: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.on_out_of_memory = Some(Arc::new(handler));
        self
    }

    /// Makes the pool.
    pub fn build(self) -> Result<Pool> {
        let device = self.device.clone();
        let core = device.link().enter(|| {
            // A program may make and drop pools for ever, and never synchronise through this library.
            device.state().registry.to_visit().iter().for_each(|core| core.reap_if_closed());
            self.build_core()
        })?;
        Ok(Pool::new(device, core, true))
    }

    pub(super) fn build_core(self) -> Result<Arc<Core>> {
        let Self { device, mut spec, mut settings, origin, is_default, on_out_of_memory } = self;
        let link = device.link();
        let environment = Settings::from_environment()?;
        environment.record.as_deref().map_or(Ok(()), record_from_environment)?;
        let stacks = settings.stacks.or(environment.stacks);
        // Whoever runs the program has the last word on turning it off.
        let top = environment.top.filter(|&shown| !shown).or(settings.top).or(environment.top);
        if matches!(origin, Origin::Device) {
            let Settings { check, passthrough, .. } = environment;
            let for_any_kind = Settings { check, passthrough, ..Settings::default() };
            settings = settings.or(if spec.kind == MemoryKind::Device {
                environment
            } else {
                for_any_kind
            });
        }
        let passthrough = settings.passthrough == Some(true);
        if passthrough {
            if matches!(origin, Origin::Memory(_)) {
                return Err(Error::setting("passthrough", "the pool's memory is the user's own"));
            }
            (settings.backing, settings.initial_size) = (Some(Backing::Slabs), None);
        } else if spec.kind == MemoryKind::Shared && matches!(origin, Origin::Device) {
            settings.alignment = settings.alignment.or_else(|| advice_unit(link));
        }
        let preferred = matches!(origin, Origin::Device) && spec.kind == MemoryKind::Device;
        spec.shareable = settings.shareable.unwrap_or(preferred && is_sharing_preferred());
        let provider = match &origin {
            Origin::Device => Some(link.call().provider(spec)?),
            Origin::Provider(provider) => Some(provider.clone()),
            Origin::Memory(_) => None,
        };
        let can_share = provider.as_ref().is_some_and(|provider| provider.sharing().is_some());
        if settings.shareable == Some(true) && !can_share {
            let reason = format!("this pool's source of {} memory cannot share it", spec.kind);
            return Err(Error::setting("shareable", reason));
        }
        let natural = provider.as_ref().map_or(DEFAULT_ALIGNMENT, |provider| provider.alignment());
        let unit = *settings.alignment.get_or_insert(natural);
        settings.check()?;
        let sizes = settings.sizes(spec.kind, || device.info().total_memory)?;
        let limit = sizes.limit.filter(|&bytes| bytes != usize::MAX);
        let host_accessible = provider.as_ref().map(|provider| provider.host_accessible());
        let is_left_to_us = settings.backing.unwrap_or_default() == Backing::Auto
            && settings.spill.unwrap_or(0) == 0;
        if let Some(provider) = provider.as_deref().filter(|_| is_default && is_left_to_us)
            && device.needs_slabs(provider)?
        {
            settings.backing = Some(Backing::Slabs);
        }
        let choose = |provider| choose_source(provider, settings.backing.unwrap_or_default());
        let source = provider.map(choose).transpose()?;
        let has_tags = spec.kind == MemoryKind::Device && source.is_some();
        let mut store = Store::new(source, Budget::new(limit, sizes.headroom.unwrap_or(0)));
        store.spilled.limit = settings.spill.unwrap_or(0);
        let spills = store.spilled.limit > 0;
        if spills && !(has_tags && store.is_paged() && store.pages().has_host_pages()) {
            let reason = "it needs device memory on pages, and a back end that can map the host's";
            return Err(Error::setting("spill", reason));
        }
        let backing = if store.is_paged() { Backing::Pages } else { Backing::Slabs };
        let given = match origin {
            Origin::Memory(Some(range)) => Some(usable_part(range, unit, limit, &settings)?),
            _ => None,
        };
        // A guard would hide overruns from the sanitizer that blocks are passed through for.
        let checker = (settings.check == Some(true)).then(|| checker(&device, !passthrough));
        let checker = checker.transpose()?;
        let (id, registry) = (PoolId::next(), &device.state().registry);
        let listing = Listing(registry.directory.clone(), id);
        let spaces = Spaces::new(store, unit, listing, device.timelines().clone(), link.clone());
        let mut heap =
            Heap::new(spaces, Tuning::new(settings.slack.flatten(), spec.kind == MemoryKind::Host));
        given.map_or(Ok(()), |memory| heap.adopt_whole(memory))?;
        let core = Arc::new(Core {
            link: link.clone(),
            shift: unit.ilog2(),
            largest_class: if heap.tuning.caches_all_sizes() { LARGEST_CLASS } else { SMALL },
            lanes: Default::default(),
            heap: Lock::new(heap).into(),
            freeing_slabs: Default::default(),
            timelines: device.timelines().clone(),
            registry: Arc::downgrade(registry),
            id,
            kind: spec.kind,
            host_accessible,
            backing,
            private_backing: settings.private_backing.unwrap_or_default(),
            shareable: spec.shareable && can_share,
            has_tags,
            backups: Default::default(),
            spilling: spills.then(Default::default),
            release_threshold: sizes.release_threshold.unwrap_or(usize::MAX),
            trimmer: Default::default(),
            broken: Default::default(),
            pending_budget: sizes.pending_budget,
            handlers: Mutex::new(on_out_of_memory.into_iter().collect()),
            closed: false.into(),
            passes_through: passthrough,
            guard_bytes: checker.as_ref().map_or(0, Checker::guard_bytes),
            _diversion: (passthrough || stacks == Some(true) || checker.is_some())
                .then(Diversion::new),
            watcher: checker.map(|checker| Box::new(checker) as _),
            driver_calls: Default::default(),
            stacks,
            last_attributed: Default::default(),
        });
        let prefilled = (core.start_trimmer())
            .map_err(|error| Error::setting("release_threshold", format!("no thread: {error}")))
            .and_then(|()| core.prefill(sizes.initial_size.unwrap_or(0)));
        if prefilled.is_err() && !core.heap().spaces.is_empty() {
            // What the driver would not take back is offered again, as a dropped pool's memory is.
            core.close();
            device.state().registry.add(core.clone());
        }
        prefilled.or_else(|error| core.end_watcher(false).and(Err(error)))?;
        list_at_exit(&core);
        if spills || core.watcher.is_some() || core.release_threshold != usize::MAX {
            core.ask_for_visits();
        }
        device.state().registry.add(core.clone());
        crate::top::note_pool(top);
        Ok(core)
    }
}

/// The checking mode, with host memory for copies of its `guards` if it is to have them.
fn checker(device: &Device, guards: bool) -> Result<Checker> {
    let build = || {
        let builder = Pool::builder(device).kind(MemoryKind::Host);
        let core = builder.settings("check=false,passthrough=false,backing=slabs")?.build_core()?;
        match core.host_accessible {
            Some(true) => Ok(core),
            _ => Err(Misuse::NoHostAccess(MemoryKind::Host).into()),
        }
    };
    let explain = |error: Error| Error::setting("check", format!("it needs host memory: {error}"));
    Ok(Checker::new(guards.then(build).transpose().map_err(explain)?))
}

fn choose_source(provider: Arc<dyn Provider>, backing: Backing) -> Result<Arc<dyn ExtentSource>> {
    match (backing, provider.pages().map(|pages| pages.by_default())) {
        (Backing::Pages, None) => {
            Err(Error::setting("backing", "the back end cannot map pages of this kind of memory"))
        }
        (Backing::Pages, _) | (Backing::Auto, Some(true)) => Ok(Arc::new(PageSource(provider))),
        _ => Ok(Arc::new(SlabSource(provider))),
    }
}

/// The aligned part of the user's memory, within the limit.
fn usable_part(
    range: Range<usize>,
    unit: usize,
    limit: Option<usize>,
    settings: &Settings,
) -> Result<Range<usize>> {
    if settings.backing == Some(Backing::Pages) {
        return Err(Error::setting("backing", "a pool over the user's memory has no pages"));
    }
    let start = range.start.checked_next_multiple_of(unit).filter(|_| range.start != 0);
    let len = start.map_or(0, |start| range.end.saturating_sub(start));
    match (start, len.min(limit.unwrap_or(usize::MAX)) & !(unit - 1)) {
        (Some(start), len @ 1..) => Ok(start..start + len),
        _ => Err(Error::setting("over", format!("the memory holds no block aligned to {unit}"))),
    }
}

impl Core {
    fn prefill(&self, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        Request::new(bytes).check().map_err(|e| Error::setting("initial_size", e))?;
        let (filled, calls) = counting_calls(|| self.heap().prefill(bytes));
        self.driver_calls.store(calls, Ordering::Relaxed);
        if matches!(filled, Ok(true)) {
            return Ok(());
        }
        self.link.note(self.heap().spaces.trim(0));
        Err(filled.err().unwrap_or_else(|| self.refusal(bytes)))
    }
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("PoolBuilder").field("device", &self.device).field("spec", &self.spec))
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
