//! OpenCL's own handles.

use std::ptr;

use opencl3::error_codes::{CL_INVALID_CONTEXT, CL_INVALID_EVENT};
use opencl3::event::{CL_EVENT_CONTEXT, get_event_info, retain_event};
use streampool_pool::DevicePtr;
use streampool_pool::backend::{Driver, DriverResult, ForeignBlock, Natives, RawEvent};

use crate::device::ClDevice;
use crate::event::{Event, Marker};
use crate::lock;
use crate::status::failed;

// SAFETY: the handles are those that we use, and every slab is on the context's list.
unsafe impl Natives for ClDevice {
    fn device(&self) -> usize {
        self.context.devices[self.ordinal].id().expose_provenance()
    }

    fn context(&self) -> DriverResult<usize> {
        Ok(self.context.raw()?.expose_provenance())
    }

    unsafe fn export_event(&self, event: RawEvent) -> DriverResult<usize> {
        // SAFETY: the event is live.
        let record = unsafe { Event::get(event) }.last();
        let record = record.ok_or_else(|| failed("export_event")(CL_INVALID_EVENT))?;
        Ok(record.raw().expose_provenance())
    }

    unsafe fn import_event(&self, native: usize) -> DriverResult<RawEvent> {
        let native = ptr::with_exposed_provenance_mut(native);
        let context = get_event_info(native, CL_EVENT_CONTEXT).map_err(failed("clGetEventInfo"))?;
        if context.to_ptr() as usize != self.context()? {
            return Err(failed("import_event")(CL_INVALID_CONTEXT));
        }
        // SAFETY: the event is live, and the new reference is ours.
        unsafe {
            retain_event(native).map_err(failed("clRetainEvent"))?;
            Ok(Event::create(Some(Marker::adopt(native))))
        }
    }

    unsafe fn drop_imported_event(&self, event: RawEvent, owned: bool) -> DriverResult<()> {
        // SAFETY: the event is live and not used again; if owned, the user's reference is ours too.
        unsafe {
            if let Some(record) = Event::get(event).last().filter(|_| owned) {
                drop(Marker::adopt(record.raw()));
            }
            Event::destroy(event);
        }
        Ok(())
    }

    fn query(&self, ptr: DevicePtr) -> DriverResult<Option<ForeignBlock>> {
        let slabs = lock(&self.context.slabs);
        let before = slabs.range(..=ptr).next_back().map(|(_, slab)| slab.block);
        Ok(before.filter(|slab| ptr < slab.base.offset(slab.size)))
    }

    unsafe fn free(&self, block: ForeignBlock) -> DriverResult<()> {
        self.synchronize()?;
        // SAFETY: the caller owns the block, and the work on it has finished.
        unsafe { self.context.free(block.base) }
    }
}
