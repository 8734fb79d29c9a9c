//! The vendor's own handles, both ways.

use super::buffer::Buffer;
use super::device::Device;
use super::event::Event;
use super::platform::Platform;
use super::queue::{Ownership, Queue};
use crate::backend::{Natives, RawQueue, count_call};
use crate::base::{DevicePtr, Error, Misuse, Result};

/// A vendor's handle, with the name of its back end so that no other takes it.
///
/// A [`RawQueue`] or a [`DevicePtr`] converts into one with no name, which is not checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Native<'a> {
    backend: Option<&'a str>,
    raw: usize,
}

impl<'a> Native<'a> {
    /// A handle of the back end with this [name](Platform::name). 0 is an ordinal like any other.
    pub const fn new(backend: &'a str, raw: usize) -> Self {
        Self { backend: Some(backend), raw }
    }

    /// The name of its back end.
    pub const fn backend(self) -> Option<&'a str> {
        self.backend
    }

    /// The pointer or ordinal that the vendor's functions take.
    pub const fn raw(self) -> usize {
        self.raw
    }

    pub(crate) fn raw_for(self, platform: &Platform) -> Result<usize> {
        match self.backend.filter(|&name| name != platform.name()) {
            None => Ok(self.raw),
            Some(found) => {
                let (expected, found) = (platform.name().to_owned(), found.to_owned());
                Err(Misuse::WrongPlatform { expected, found }.into())
            }
        }
    }
}

impl From<RawQueue> for Native<'_> {
    fn from(queue: RawQueue) -> Self {
        Self { backend: None, raw: queue.0 }
    }
}

impl From<DevicePtr> for Native<'_> {
    fn from(ptr: DevicePtr) -> Self {
        Self { backend: None, raw: ptr.addr() }
    }
}

impl Platform {
    /// The device with this native handle: the same one each time. Nobody owns a device.
    pub fn wrap_device(&self, device: Native) -> Result<Device> {
        let raw = device.raw_for(self)?;
        for device in self.devices() {
            if device.natives()?.device() == raw {
                return Ok(device);
            }
        }
        Err(Misuse::UnknownHandle { what: "device", raw }.into())
    }

    /// As [`wrap_device`](Self::wrap_device), if the device works in `context`, which stays the
    /// platform's. Another context needs a platform of its own, where the back end offers that.
    pub fn wrap_context(&self, device: Native, context: Native) -> Result<Device> {
        let (raw, device) = (context.raw_for(self)?, self.wrap_device(device)?);
        if device.native_context()?.raw != raw {
            return Err(Misuse::UnknownHandle { what: "context", raw }.into());
        }
        Ok(device)
    }
}

impl Device {
    pub(crate) fn natives(&self) -> Result<&dyn Natives> {
        let lack =
            || Error::Unsupported(format!("{} has no native handles", self.platform().name()));
        count_call();
        self.link().enter(|| self.link().driver.natives().ok_or_else(lack))
    }

    fn name_handle(&self, raw: usize) -> Native<'_> {
        Native::new(self.platform().name(), raw)
    }

    /// The vendor's handle or ordinal for it.
    pub fn native(&self) -> Result<Native<'_>> {
        Ok(self.name_handle(self.natives()?.device()))
    }

    /// The vendor's context that its queues and memory belong to, which stays the platform's.
    pub fn native_context(&self) -> Result<Native<'_>> {
        Ok(self.name_handle(self.natives()?.context()?))
    }

    /// Wraps an event that was made elsewhere, for queues and the host to wait for.
    ///
    /// # Safety
    ///
    /// `event` is a live event of this device that has been recorded. It outlives the wrapper, its
    /// clones and the waits for them; if it is [`Owned`](Ownership::Owned) and this call succeeds,
    /// nobody else destroys it.
    pub unsafe fn wrap_event(&self, event: Native, ownership: Ownership) -> Result<Event> {
        let native = event.raw_for(self.platform())?;
        // SAFETY: the caller vouches for the event.
        let raw = unsafe { self.natives()?.import_event(native) }?;
        Ok(Event::imported(self, raw, ownership))
    }

    /// Rebuilds a buffer on `queue` from a pointer to a pool's block, or to any allocation that the
    /// driver knows. It reaches from there to the end, and its kind and device are the memory's.
    ///
    /// An [`Owned`](Ownership::Owned) buffer needs the first byte. It frees a pool's block in queue
    /// order, and other memory through the driver, after waiting for the device.
    ///
    /// # Safety
    ///
    /// The memory is initialised, and earlier work on it is before this point on `queue` or has
    /// finished. Until the buffer is gone and its work is done, the memory stays allocated, and
    /// nothing else touches it out of order with that work or while its bytes are borrowed. If it
    /// is owned and this call succeeds, nobody else frees it.
    pub unsafe fn wrap_buffer<'a>(
        &self,
        memory: impl Into<Native<'a>>,
        ownership: Ownership,
        queue: Option<&Queue>,
    ) -> Result<Buffer> {
        let ptr = DevicePtr::new(memory.into().raw_for(self.platform())?);
        queue.iter().try_for_each(|queue| self.link().check_platform(queue.device().link()))?;
        let unknown = Misuse::UnknownHandle { what: "allocation", raw: ptr.addr() };
        self.link().enter(|| self.locate(ptr))?.ok_or(unknown)?.into_buffer(ptr, ownership, queue)
    }
}

impl Queue {
    /// The vendor's handle, which stays the queue's.
    pub fn native(&self) -> Native<'_> {
        self.device().name_handle(self.raw().0)
    }
}

impl Event {
    /// The vendor's handle, which stays the event's: wait for it or query it, but never record it.
    pub fn native(&self) -> Result<Native<'_>> {
        // SAFETY: the event lives as long as `self`.
        let raw = unsafe { self.device().natives()?.export_event(self.raw()) }?;
        Ok(self.device().name_handle(raw))
    }
}

impl Buffer {
    /// Its pointer, which stays the buffer's.
    pub fn native(&self) -> Native<'_> {
        self.device().name_handle(self.ptr().addr())
    }
}
