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
    Pinned,
    /// In ordinary memory of the host's from this provider, such as mapped files.
    In(&'a Arc<dyn Provider>),
}

/// One slab. Each range that is saved in it holds a reference.
pub(crate) struct Backup {
    pub base: DevicePtr,
    size: usize,
    provider: Arc<dyn Provider>,
    pub is_pinned: bool,
    /// A copy that could not be waited for has finished by this fence.
    pub stray: Mutex<Option<Fence>>,
    /// The ranges that have woken from it, by their starts: each one's end, and its bytes' place.
    pub woken: Mutex<BTreeMap<usize, (usize, DevicePtr)>>,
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
        self.0.lock().iter().map(|entry| (entry.tag, entry.backup.size)).collect()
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
        link: &Link,
        timelines: &Timelines,
    ) -> DriverResult<Option<Arc<Backup>>> {
        let serves = |it: &&Entry| it.tag == tag && it.backup.size >= size && it.is_idle(timelines);
        if let Some(entry) = self.0.lock().iter().find(serves) {
            entry.backup.woken.lock().clear();
            return Ok(Some(entry.backup.clone()));
        }
        self.keep(|it| it == tag, false);
        self.release_idle(timelines, true)?;
        let (provider, is_pinned) = match saving {
            Saving::In(provider) => (provider.clone(), false),
            _ => (link.call().provider(MemorySpec::new(MemoryKind::Host))?, true),
        };
        // Linux would grant more than it has, and kill the process as the pages are pinned.
        count_call();
        if provider.memory_info()?.free < size {
            return Ok(None);
        }
        count_call();
        let base = match provider.alloc(size) {
            Err(error) if error.kind == DriverErrorKind::OutOfMemory => return Ok(None),
            base => base?,
        };
        let (stray, woken) = Default::default();
        let backup = Arc::new(Backup { base, size, provider, is_pinned, stray, woken });
        self.0.lock().push(Entry { tag, backup: backup.clone(), kept: false });
        Ok(Some(backup))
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
        let is_due = |it: &Entry| {
            !it.kept && it.is_idle(timelines) && (may_wait || !it.backup.provider.free_waits())
        };
        loop {
            let mut entries = self.0.lock();
            let Some(index) = entries.iter().position(is_due) else { return Ok(()) };
            let entry = entries.swap_remove(index);
            drop(entries);
            let Backup { base, size, provider, .. } = &*entry.backup;
            count_call();
            // SAFETY: it is that provider's slab, and no copy is running.
            if let Err(error) = unsafe { provider.free(*base, *size) } {
                self.0.lock().push(entry);
                return Err(error);
            }
        }
    }
}
