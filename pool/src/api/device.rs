//! A device: the maker of queues and the home of pools.

use std::any::Any;
use std::fmt;

use super::native::Native;
use super::platform::Platform;
use super::pool::{BlockInfo, Pool};
use super::queue::{Ownership, Queue, QueueOptions};
use crate::backend::{DefaultQueue, DeviceInfo, Driver, Link, RawQueue};
use crate::base::{DevicePtr, Error, MemoryKind, Result};
use crate::hint::Warnings;
use crate::order::Timelines;
use crate::pool::Registry;
use crate::sync::Arc;

/// One device of a [`Platform`].
#[derive(Clone, PartialEq, Eq)]
pub struct Device {
    platform: Platform,
    ordinal: usize,
}

pub(crate) struct DeviceState {
    pub link: Arc<Link>,
    pub registry: Arc<Registry>,
    pub warnings: Warnings,
}

impl DeviceState {
    pub fn new(link: Arc<Link>) -> Self {
        Self { link, registry: Registry::new(), warnings: Warnings::default() }
    }
}

impl Device {
    pub(crate) fn new(platform: Platform, ordinal: usize) -> Self {
        Self { platform, ordinal }
    }

    #[inline]
    pub(crate) fn state(&self) -> &DeviceState {
        &self.platform.0.devices[self.ordinal]
    }

    #[inline]
    pub(crate) fn link(&self) -> &Arc<Link> {
        &self.state().link
    }

    #[inline]
    pub(crate) fn timelines(&self) -> &Arc<Timelines> {
        &self.platform.0.timelines
    }

    /// The platform that it belongs to.
    pub fn platform(&self) -> &Platform {
        &self.platform
    }

    /// Its position in the platform.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Its name, size and UUID.
    pub fn info(&self) -> DeviceInfo {
        self.link().driver.info()
    }

    /// Its driver, if that is a `T`. This is how a back end offers functions of its own.
    pub fn driver<T: Driver>(&self) -> Option<&T> {
        (&*self.link().driver as &dyn Any).downcast_ref()
    }

    /// The pool that everything in this process shares for one kind of this device's memory.
    ///
    /// It is made on first use, with the settings in the `STREAMPOOL` environment variable.
    pub fn default_pool(&self, kind: MemoryKind) -> Result<Pool> {
        Pool::default_of(self, kind)
    }

    /// Makes an in-order queue.
    pub fn create_queue(&self) -> Result<Queue> {
        self.create_queue_with(QueueOptions::new())
    }

    /// Makes a queue.
    pub fn create_queue_with(&self, options: QueueOptions) -> Result<Queue> {
        Queue::create(self, options)
    }

    /// Registers a queue that was made elsewhere. The driver says what its order is, unless
    /// `options` do.
    ///
    /// # Safety
    ///
    /// `queue` is a live queue of this back end that is not capturing. It outlives the wrapper, its
    /// clones and its buffers, and has the order that `options` give, if any; if it is
    /// [`Owned`](Ownership::Owned) and this call succeeds, nobody else destroys it.
    /// Any capture that it joins is [announced](crate::GraphMemory::announce).
    pub unsafe fn wrap_queue<'a>(
        &self,
        queue: impl Into<Native<'a>>,
        ownership: Ownership,
        options: QueueOptions,
    ) -> Result<Queue> {
        let raw = RawQueue(queue.into().raw_for(&self.platform)?);
        Queue::register(self, raw, ownership, options)
    }

    /// The legacy default queue. Since an event on it holds up other queues, the pool records one
    /// only when it is short of memory.
    pub fn default_queue(&self) -> Result<Queue> {
        Queue::legacy(self, false)
    }

    pub(crate) fn default_handle(&self, which: DefaultQueue) -> Result<RawQueue> {
        self.link().driver.default_queue(which).ok_or_else(|| {
            Error::Unsupported(format!("{} has no default queue", self.platform.name()))
        })
    }

    /// Blocks until all work on the device is done. Its pools then return what is above their
    /// release thresholds, and dropped pools what they have left. Closes of imports are completed.
    pub fn synchronize(&self) -> Result<()> {
        self.link().enter(|| {
            self.timelines().synchronize(self.link())?;
            self.platform.0.sharing.settle();
            self.state().registry.after_synchronize(true)
        })
    }

    /// The live block that holds `ptr`, in any of this device's pools. Where one pool divides a
    /// block of another, it is the inner one's.
    pub fn find(&self, ptr: DevicePtr) -> Option<BlockInfo> {
        let pools = self.link().enter(|| Ok(self.state().registry.at(ptr))).ok()?;
        pools.iter().find_map(|core| BlockInfo::find(core, self, ptr))
    }

    /// The pool of this device whose addresses include `ptr`, so that a block can be freed by its
    /// pointer alone. Where one pool divides a block of another, it is the inner one.
    ///
    /// The handle keeps no pool open, and may be that of a pool whose other handles are gone.
    pub fn pool_of(&self, ptr: DevicePtr) -> Result<Option<Pool>> {
        Pool::holding(self, ptr)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}:{})", self.platform.name(), self.ordinal)
    }
}
