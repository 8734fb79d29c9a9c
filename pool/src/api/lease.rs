//! What stands behind a buffer: a pool, or memory that was allocated elsewhere.

use super::calls::{abandon, free, free_after, record_use};
use super::device::Device;
use super::event::Event;
use super::on::On;
use super::queue::{Ownership, Queue};
use crate::backend::{ForeignBlock, Link, MemorySpec};
use crate::base::{DevicePtr, DriverErrorKind, Error, MemoryKind, Misuse, Result};
use crate::order::Use;
use crate::pool::Core;
use crate::sync::{Arc, Mutex};

/// Keeps a pool alive for one queue's buffers, in a cache line that other queues never write.
/// A wrapped buffer has one of its own.
#[repr(align(128))]
pub(super) struct Lease {
    pub origin: Origin,
    pub device: Device,
}

pub(super) enum Origin {
    Pool(Arc<Core>),
    /// A pool's block that somebody else frees.
    Lent(Arc<Core>),
    Foreign {
        block: ForeignBlock,
        ownership: Ownership,
        /// The devices of its declared uses. With no pool to keep fences, each is waited for whole.
        users: Mutex<Vec<Device>>,
    },
}

impl Lease {
    pub fn new(core: Arc<Core>, device: Device) -> Self {
        Self { origin: Origin::Pool(core), device }
    }

    pub fn link(&self) -> &Link {
        self.device.link()
    }

    pub fn kind(&self) -> MemoryKind {
        match &self.origin {
            Origin::Pool(core) | Origin::Lent(core) => core.kind,
            Origin::Foreign { block, .. } => block.kind,
        }
    }

    /// Its pool, unless the memory was allocated elsewhere.
    pub fn core(&self) -> Option<&Core> {
        match &self.origin {
            Origin::Pool(core) | Origin::Lent(core) => Some(core),
            Origin::Foreign { .. } => None,
        }
    }

    pub fn record_use(&self, on: On, ptr: DevicePtr, until_free: bool) -> Result<()> {
        match &self.origin {
            Origin::Pool(core) | Origin::Lent(core) => record_use(core, on, ptr, until_free),
            Origin::Foreign { .. } => {
                let user = on.device().unwrap_or(&self.device);
                let declare = |()| self.hold_back(user, ptr);
                self.link().enter(|| self.link().check_platform(user.link()).map(declare))
            }
        }
    }

    /// Whether the block was allocated in the graph that `queue` is capturing.
    pub fn is_of_graph(&self, queue: &Queue, ptr: DevicePtr) -> Result<bool> {
        let Some(core) = self.core().filter(|_| !ptr.is_null()) else { return Ok(ptr.is_null()) };
        let site = queue.site()?;
        let (lane, _, block) = core.locate(ptr, None)?;
        Ok(site.owns(lane.books.ties.get(&block.addr).and_then(|ties| ties.born)))
    }

    /// Declares a use by all work now on `user`, with no driver call that could fail.
    pub fn hold_back(&self, user: &Device, ptr: DevicePtr) {
        match &self.origin {
            Origin::Pool(core) | Origin::Lent(core) => {
                if let Ok((mut lane, id, _)) = core.locate(ptr, None) {
                    let fence = core.timelines.defer_device_fence(user.link());
                    core.add_use(lane.tie(id), Use { fence, until_free: false });
                }
            }
            Origin::Foreign { users, .. } => {
                let mut users = users.lock();
                if !users.contains(user) {
                    users.push(user.clone());
                }
            }
        }
    }

    #[inline]
    pub fn free(&self, on: On, ptr: DevicePtr) -> Result<()> {
        match &self.origin {
            Origin::Pool(core) => free(core, on, ptr),
            _ => self.free_wrapped(on, ptr),
        }
    }

    #[cold]
    fn free_wrapped(&self, on: On, ptr: DevicePtr) -> Result<()> {
        let Origin::Foreign { block, ownership: Ownership::Owned, .. } = self.origin else {
            return Ok(());
        };
        let free = || {
            self.record_use(on, ptr, false)?;
            self.wait_for_uses(ptr)?;
            // SAFETY: the allocation is ours, and all work on it has finished.
            Ok(unsafe { self.device.natives()?.free(block) }?)
        };
        free().or_else(Error::unless_after_the_end)
    }

    pub fn free_after(&self, on: On, ptr: DevicePtr, wait: &[Event]) -> Result<Event> {
        if let Origin::Pool(core) = &self.origin {
            return free_after(core, on, ptr, wait);
        }
        on.wait_for_all(self.link(), wait)?;
        let event = on.record()?;
        self.free(on, ptr).map(|()| event)
    }

    /// Reports a free that failed with no caller to try again.
    #[cold]
    pub fn abandon(&self, on: On, ptr: DevicePtr, error: Error) {
        match &self.origin {
            Origin::Pool(core) => abandon(core, on, ptr, error),
            _ => self.link().enter_drop(|| Err(error)),
        }
    }

    /// Fails unless the host may touch this memory while the device works on other blocks.
    pub fn check_host_access(&self) -> Result<()> {
        let kind = self.kind();
        let known = match &self.origin {
            _ if kind == MemoryKind::Device => Some(false),
            Origin::Pool(core) | Origin::Lent(core) => core.host_accessible,
            Origin::Foreign { .. } => None,
        };
        let ask = || match self.link().call().provider(MemorySpec::new(kind)) {
            Err(error) if error.kind == DriverErrorKind::Unsupported => Ok(false),
            provider => provider.map(|provider| provider.host_accessible()),
        };
        match self.link().enter(|| Ok(known.map_or_else(ask, Ok)?))? {
            true => Ok(()),
            false => Err(Misuse::NoHostAccess(kind).into()),
        }
    }

    /// Blocks until the work of the declared uses so far has finished.
    pub fn wait_for_uses(&self, ptr: DevicePtr) -> Result<()> {
        match &self.origin {
            Origin::Pool(core) | Origin::Lent(core) => core.enter(|| core.wait_for_uses(ptr)),
            Origin::Foreign { users, .. } => {
                let users = users.lock().clone();
                users.iter().try_for_each(|user| user.timelines().synchronize(user.link()))
            }
        }
    }
}
