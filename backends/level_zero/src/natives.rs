//! Level Zero's own handles, both ways.

use streampool_pool::backend::{DriverResult, ForeignBlock, Natives, RawEvent};
use streampool_pool::{DevicePtr, MemoryKind};

use crate::driver::{LevelZero, Slot};
use crate::status::{invalid, output};
use crate::sys::*;

// SAFETY: every answer is the driver's.
unsafe impl Natives for LevelZero {
    fn device(&self) -> usize {
        self.hardware().handle.0
    }

    fn context(&self) -> DriverResult<usize> {
        Ok(self.context.handle.0)
    }

    unsafe fn export_event(&self, event: RawEvent) -> DriverResult<usize> {
        // SAFETY: the caller's event is live.
        let signal = unsafe { Slot::signal(event) };
        Ok(signal.ok_or_else(|| invalid("export_event", "the event has no record"))?.event.0)
    }

    unsafe fn import_event(&self, native: usize) -> DriverResult<RawEvent> {
        // SAFETY: the caller's event is live.
        let signal = unsafe { self.context.signals.import(ze_event_handle_t(native)) };
        // An event that the host cannot query is refused here, rather than in some later sweep.
        signal.has_fired()?;
        Ok(Slot::create(Some(signal)))
    }

    unsafe fn drop_imported_event(&self, event: RawEvent, owned: bool) -> DriverResult<()> {
        // SAFETY: the caller gives up a live event.
        if let Some(signal) = unsafe { Slot::destroy(event) }
            && owned
        {
            signal.adopt();
            drop(signal);
            self.context.signals.sweep_if_due()?;
        }
        Ok(())
    }

    fn query(&self, ptr: DevicePtr) -> DriverResult<Option<ForeignBlock>> {
        if ptr.is_null() {
            return Ok(None);
        }
        let (api, context) = (self.context.api, self.context.handle);
        let mut device = ze_device_handle_t::default();
        // SAFETY: any address may be asked about.
        let properties = output(|out| unsafe {
            api.zeMemGetAllocProperties(context, ptr.as_ptr(), out, &raw mut device)
        })?;
        let kind = match properties.r#type {
            ZE_MEMORY_TYPE_DEVICE => MemoryKind::Device,
            ZE_MEMORY_TYPE_SHARED => MemoryKind::Shared,
            ZE_MEMORY_TYPE_HOST | ZE_MEMORY_TYPE_HOST_IMPORTED => MemoryKind::Host,
            _ => return Ok(None),
        };
        // Host memory has no device, and shared memory need not.
        let ordinal = if device.0 == 0 { Some(self.ordinal) } else { self.context.ordinal(device) };
        let Some(ordinal) = ordinal else { return Ok(None) };
        let mut size = 0;
        // SAFETY: as above.
        let base = output(|out| unsafe {
            api.zeMemGetAddressRange(context, ptr.as_ptr(), out, &raw mut size)
        })?;
        Ok(Some(ForeignBlock::new(DevicePtr::from_ptr(base), size, kind, ordinal)))
    }

    unsafe fn free(&self, block: ForeignBlock) -> DriverResult<()> {
        // Unlike `cuMemFree`, `zeMemFree` does not wait for the work that uses the memory.
        (0..self.context.devices.len()).try_for_each(|device| self.context.synchronize(device))?;
        // SAFETY: the caller gives up an allocation of this context, whose devices are idle.
        unsafe { self.context.api.zeMemFree(self.context.handle, block.base.as_ptr()) }
    }
}
