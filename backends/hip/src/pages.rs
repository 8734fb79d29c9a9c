//! Device memory as pages.

use std::ffi::c_int;

use streampool_pool::DevicePtr;
use streampool_pool::backend::{DriverResult, Pages, RawPage};

use crate::runtime::{Runtime, call};
use crate::sys::*;

pub(crate) struct HipPages {
    hip: &'static Runtime,
    prop: MemAllocationProp,
    granularity: usize,
}

fn location(id: c_int) -> MemLocation {
    MemLocation { type_: hipMemLocationTypeDevice, id }
}

impl HipPages {
    pub fn new(hip: &'static Runtime, device: c_int, shareable: bool) -> DriverResult<Self> {
        let prop = MemAllocationProp {
            type_: hipMemAllocationTypePinned,
            requestedHandleType: if shareable {
                hipMemHandleTypePosixFileDescriptor
            } else {
                hipMemHandleTypeNone
            },
            location: location(device),
            win32HandleMetaData: 0,
            allocFlags: [0; 2],
        };
        let (mut size, which) = (0, hipMemAllocationGranularityRecommended);
        // SAFETY: both pointers are valid.
        unsafe { call!(hip, hipMemGetAllocationGranularity(&mut size, &prop, which)) }?;
        Ok(Self { hip, prop, granularity: size })
    }
}

// SAFETY: these are the runtime's virtual memory calls. Each names its device, or needs none.
unsafe impl Pages for HipPages {
    fn granularity(&self) -> usize {
        self.granularity
    }

    /// Fresh mappings are reported to lose writes on some cards that claim to support them.
    fn by_default(&self) -> bool {
        false
    }

    fn reserve(&self, size: usize) -> DriverResult<DevicePtr> {
        let mut base = 0;
        // SAFETY: the output is valid.
        unsafe { call!(self.hip, hipMemAddressReserve(&mut base, size, self.granularity, 0, 0)) }?;
        self.hip.non_null("hipMemAddressReserve", base).map(DevicePtr::new)
    }

    unsafe fn unreserve(&self, base: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: this is a whole reservation, with no mapping.
        unsafe { call!(self.hip, hipMemAddressFree(base.addr(), size)) }
    }

    fn create(&self, size: usize) -> DriverResult<RawPage> {
        let mut page = 0;
        // SAFETY: both pointers are valid.
        unsafe { call!(self.hip, hipMemCreate(&mut page, size, &self.prop, 0)) }?;
        self.hip.non_null("hipMemCreate", page).map(RawPage)
    }

    unsafe fn release(&self, page: RawPage, _size: usize) -> DriverResult<()> {
        // SAFETY: the page is live, with no mapping.
        unsafe { call!(self.hip, hipMemRelease(page.0)) }
    }

    unsafe fn map(&self, at: DevicePtr, page: RawPage, size: usize) -> DriverResult<()> {
        // SAFETY: the page is live, and the addresses reserved and vacant.
        unsafe { call!(self.hip, hipMemMap(at.addr(), size, 0, page.0, 0)) }
    }

    unsafe fn grant(&self, at: DevicePtr, size: usize, peers: &[usize]) -> DriverResult<()> {
        let devices = peers.iter().map(|&peer| location(peer as c_int)).chain([self.prop.location]);
        let access: Vec<_> = devices
            .map(|location| MemAccessDesc { location, flags: hipMemAccessFlagsProtReadWrite })
            .collect();
        // SAFETY: the range is whole mappings, and the list has that length.
        unsafe { call!(self.hip, hipMemSetAccess(at.addr(), size, access.as_ptr(), access.len())) }
    }

    unsafe fn unmap(&self, at: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: this is one idle mapping. HIP mishandles a range of several.
        unsafe { call!(self.hip, hipMemUnmap(at.addr(), size)) }
    }
}
