//! HIP's own handles.

#![allow(non_upper_case_globals)]

use streampool_pool::backend::{DriverResult, ForeignBlock, Natives, RawEvent};
use streampool_pool::{DevicePtr, MemoryKind};

use crate::device::HipDevice;
use crate::event::Event;
use crate::runtime::call;
use crate::sys::*;

// SAFETY: the answers are the runtime's.
unsafe impl Natives for HipDevice {
    fn device(&self) -> usize {
        self.ordinal as usize
    }

    fn context(&self) -> DriverResult<usize> {
        let mut context = 0;
        // SAFETY: the output is valid. HIP's primary contexts last for ever, and are not counted.
        unsafe { call!(self.hip, hipDevicePrimaryCtxRetain(&mut context, self.ordinal)) }?;
        Ok(context)
    }

    unsafe fn export_event(&self, event: RawEvent) -> DriverResult<usize> {
        // SAFETY: the event is live.
        Ok(unsafe { Event::get(event) }.native)
    }

    unsafe fn import_event(&self, native: usize) -> DriverResult<RawEvent> {
        if native == 0 {
            return Err(self.hip.error("import_event", hipErrorInvalidHandle));
        }
        Ok(Event::wrap(native))
    }

    unsafe fn drop_imported_event(&self, event: RawEvent, owned: bool) -> DriverResult<()> {
        // SAFETY: the event is live, and not used again.
        unsafe {
            let native = Event::unwrap(event, self.hip);
            if owned { call!(self.hip, hipEventDestroy(native)) } else { Ok(()) }
        }
    }

    fn query(&self, ptr: DevicePtr) -> DriverResult<Option<ForeignBlock>> {
        let (hip, ptr) = (self.hip, ptr.addr());
        let unknown = [hipErrorInvalidValue, hipErrorNotFound];
        let mut found = PointerAttribute::default();
        // SAFETY: the output is valid, and the address is only looked up.
        let known = unsafe { call!(hip, hipPointerGetAttributes(&mut found, ptr) except unknown) }?;
        let kind = match found.type_ {
            _ if !known => return Ok(None),
            _ if found.isManaged != 0 => MemoryKind::Shared,
            hipMemoryTypeDevice => MemoryKind::Device,
            hipMemoryTypeHost => MemoryKind::Host,
            _ => return Ok(None),
        };
        let (mut base, mut size) = (0, 0);
        // SAFETY: as above.
        unsafe { call!(hip, hipMemGetAddressRange(&mut base, &mut size, ptr) except unknown) }?;
        // Memory that the user only registered has no such range.
        let holds = (base..base + size).contains(&ptr);
        Ok(holds
            .then(|| ForeignBlock::new(DevicePtr::new(base), size, kind, found.device as usize)))
    }

    unsafe fn free(&self, block: ForeignBlock) -> DriverResult<()> {
        // SAFETY: `query` described the block, and the caller owns it.
        unsafe { self.hip.free(block.base, block.kind) }
    }
}
