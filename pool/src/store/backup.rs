//! Host memory that holds the bytes of sleeping blocks.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::backend::{Link, MemorySpec, Provider, count_call};
use crate::base::{DevicePtr, DriverErrorKind, DriverResult, MemoryKind, Tag};
use crate::order::{Fence, Timelines};
use crate::sync::{Arc, Mutex};

/// Where a sleep saves the bytes.
#[derive(Clone, Copy)]
pub(crate) enum Saving<'a> {
    Nowhere,
    OnHost,
    /// In this provider's unpinned slabs, such as mapped files.
    In(&'a Arc<dyn Provider>),
}

/// How a new backup is made.
#[derive(Clone, Copy)]
pub(crate) struct Staging {
    /// The size of its stage, should it not be pinned.
    pub size: usize,
    /// Whether that is quicker than pinning it.
    pub pays: bool,
}

#[derive(Clone)]
pub(crate) struct Slab {
    pub base: DevicePtr,
    pub size: usize,
    provider: Arc<dyn Provider>,
}

impl Slab {
    /// `None` if the host has too little memory, or `alloc` gives that.
    fn new(
        provider: &Arc<dyn Provider>,
        size: usize,
        alloc: impl FnOnce(&dyn Provider) -> DriverResult<Option<DevicePtr>>,
    ) -> DriverResult<Option<Self>> {
        // Linux would grant more than it has, and kill the process as the pages are touched.
        count_call();
        if provider.memory_info()?.free < size {
            return Ok(None);
        }
        count_call();
        match alloc(&**provider) {
            Err(error) if error.kind == DriverErrorKind::OutOfMemory => Ok(None),
            base => Ok(base?.map(|base| Self { base, size, provider: provider.clone() })),
        }
    }

    fn pinned(provider: &Arc<dyn Provider>, size: usize) -> DriverResult<Option<Self>> {
        Self::new(provider, size, |provider| provider.alloc(size).map(Some))
    }

    /// # Safety
    ///
    /// It has not been freed, and no copy is running.
    unsafe fn free(&self) -> DriverResult<()> {
        count_call();
        // SAFETY: it is that provider's slab.
        unsafe { self.provider.free(self.base, self.size) }
    }
}

/// Each range that is saved in it holds a reference.
pub(crate) struct Backup {
    pub slab: Slab,
    /// Pinned memory for copies to pass through, if the slab was not pinned when it was made.
    stage: Mutex<Option<Slab>>,
    is_pinned: Mutex<bool>,
    /// A copy that could not be waited for has finished by this fence.
    pub stray: Mutex<Option<Fence>>,
    /// The ranges that have woken from it, by their starts: each one's end, and its bytes' place.
    pub woken: Mutex<BTreeMap<usize, (usize, DevicePtr)>>,
}

impl Backup {
    fn new(
        size: usize,
        saving: Saving,
        staging: Staging,
        link: &Link,
    ) -> DriverResult<Option<Self>> {
        let host = link.call().provider(MemorySpec::new(MemoryKind::Host))?;
        let with = |slab, stage: Option<Slab>| {
            let (is_pinned, (stray, woken)) = (Mutex::new(stage.is_none()), Default::default());
            Self { slab, stage: Mutex::new(stage), is_pinned, stray, woken }
        };
        let source = match saving {
            Saving::In(provider) => Some(provider),
            _ => staging.pays.then_some(&host),
        };
        let unpinned = source.map(|it| Slab::new(it, size, |it| it.alloc_unpinned(size)));
        let Some(slab) = unpinned.transpose()?.flatten() else {
            return Ok(Slab::pinned(&host, size)?.map(|slab| with(slab, None)));
        };
        match Slab::pinned(&host, staging.size) {
            Ok(stage @ Some(_)) => Ok(Some(with(slab, stage))),
            // SAFETY: nothing has used it.
            lacking => unsafe { slab.free() }.and(lacking).map(|_| None),
        }
    }

    /// The stage, unless the driver can copy straight to the slab.
    pub fn stage(&self) -> Option<Slab> {
        self.stage.lock().clone().filter(|_| !*self.is_pinned.lock())
    }

    /// One whose release has failed half way has no stage.
    fn can_hold(&self, size: usize) -> bool {
        self.slab.size >= size && (*self.is_pinned.lock() || self.stage.lock().is_some())
    }

    fn free_waits(&self) -> bool {
        self.stage.lock().iter().chain([&self.slab]).any(|slab| slab.provider.free_waits())
    }

    /// After a failure it can be called again.
    ///
    /// # Safety
    ///
    /// It has not been freed, and no copy is running.
    unsafe fn free(&self) -> DriverResult<()> {
        let stage = self.stage.lock().clone();
        // SAFETY: the caller's promise.
        unsafe {
            stage.iter().try_for_each(|stage| stage.free())?;
            *self.stage.lock() = None;
            self.slab.free()
        }
    }

    /// Makes later copies faster, if the provider can. They work either way.
    pub fn pin(&self) {
        if self.stage().is_some() {
            let Slab { base, size, provider } = &self.slab;
            count_call();
            // SAFETY: it is that provider's slab, and sleeps and wakes take turns.
            let is_pinned = unsafe { provider.pin(*base, *size) }.is_ok();
            *self.is_pinned.lock() = is_pinned;
        }
    }
}

struct Entry {
    tag: Tag,
    backup: Arc<Backup>,
    /// The user wants it for the tag's next sleep.
    kept: bool,
}

impl Entry {
    fn is_idle(&self, timelines: &Timelines) -> bool {
        Arc::strong_count(&self.backup) == 1 && !self.has_stray_copy(timelines)
    }

    fn has_stray_copy(&self, timelines: &Timelines) -> bool {
        self.backup.stray.lock().is_some_and(|fence| !timelines.is_complete(fence))
    }
}

/// A pool's backups. No driver call is made under their lock.
#[derive(Default)]
pub(crate) struct Backups(Mutex<Vec<Entry>>);

impl Backups {
    /// The bytes held for each tag, a backup at a time.
    pub fn sizes(&self) -> Vec<(Tag, usize)> {
        self.0.lock().iter().map(|entry| (entry.tag, entry.backup.slab.size)).collect()
    }

    pub fn has_stray_copy(&self, timelines: &Timelines) -> bool {
        self.0.lock().iter().any(|entry| entry.has_stray_copy(timelines))
    }

    /// A backup of at least `size` bytes: one that the tag has kept, or else a new one in its place.
    /// It is `None` if the host has too little memory.
    pub fn obtain(
        &self,
        tag: Tag,
        size: usize,
        saving: Saving,
        staging: Staging,
        link: &Link,
        timelines: &Timelines,
    ) -> DriverResult<Option<Arc<Backup>>> {
        let serves =
            |it: &&Entry| it.tag == tag && it.backup.can_hold(size) && it.is_idle(timelines);
        if let Some(entry) = self.0.lock().iter().find(serves) {
            entry.backup.woken.lock().clear();
            return Ok(Some(entry.backup.clone()));
        }
        self.keep(|it| it == tag, false);
        self.release_idle(timelines, true)?;
        let backup = Backup::new(size, saving, staging, link)?.map(Arc::new);
        self.0.lock().extend(backup.clone().map(|backup| Entry { tag, backup, kept: false }));
        Ok(backup)
    }

    /// Says whether the backups of these tags outlast the ranges that are saved in them.
    pub fn keep(&self, tags: impl Fn(Tag) -> bool, kept: bool) {
        self.0.lock().iter_mut().filter(|it| tags(it.tag)).for_each(|it| it.kept = kept);
    }

    /// Where a kept backup of `tag` has the bytes that `range` woke with.
    pub fn kept_copy(&self, tag: Tag, range: Range<usize>) -> Option<DevicePtr> {
        self.0.lock().iter().rev().filter(|it| it.tag == tag && it.kept).find_map(|entry| {
            let (&start, &(end, host)) =
                entry.backup.woken.lock().range(..=range.start).next_back()?;
            (range.end <= end).then(|| host.offset(range.start - start))
        })
    }

    /// Frees those that nothing is saved in. A driver may wait for the device to do that.
    pub fn release_idle(&self, timelines: &Timelines, may_wait: bool) -> DriverResult<()> {
        let is_due =
            |it: &Entry| !it.kept && it.is_idle(timelines) && (may_wait || !it.backup.free_waits());
        loop {
            let mut entries = self.0.lock();
            let Some(index) = entries.iter().position(is_due) else { return Ok(()) };
            let entry = entries.swap_remove(index);
            drop(entries);
            // SAFETY: it is idle, and off the list.
            if let Err(error) = unsafe { entry.backup.free() } {
                self.0.lock().push(entry);
                return Err(error);
            }
        }
    }
}
