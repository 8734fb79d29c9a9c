//! Device memory as pages.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};

use streampool_pool::DevicePtr;
use streampool_pool::backend::{DriverResult, Pages, RawPage};

use crate::runtime::{Runtime, call};
use crate::sys::*;

/// The runtime may allow 4 KiB, but each page costs several calls, and the GPU's address
/// translation works best on stretches of this size.
const SMALLEST_PAGE: usize = 2 << 20;

pub(crate) struct HipPages {
    hip: &'static Runtime,
    prop: MemAllocationProp,
    granularity: usize,
    /// Where each reservation really starts, by the aligned address that we gave for it.
    starts: Mutex<HashMap<DevicePtr, usize>>,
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
        Ok(Self { hip, prop, granularity: size.max(SMALLEST_PAGE), starts: Mutex::default() })
    }

    fn starts(&self) -> MutexGuard<'_, HashMap<DevicePtr, usize>> {
        self.starts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

// SAFETY: these are the runtime's virtual memory calls. Each names its device, has it current, or
// needs none.
unsafe impl Pages for HipPages {
    fn granularity(&self) -> usize {
        self.granularity
    }

    /// Fresh mappings are reported to lose writes on some cards that claim to support them.
    fn by_default(&self) -> bool {
        false
    }

    /// Some releases of HIP 7 check a range that is given access against the sizes of the first
    /// mappings in its reservation, whichever mappings it covers.
    fn mixes_sizes(&self) -> bool {
        self.hip.version.0 < 7
    }

    /// HIP 6 ignores the alignment that it is asked for, so there is a spare page's worth.
    fn reserve(&self, size: usize) -> DriverResult<DevicePtr> {
        let (mut start, padded) = (0, size.saturating_add(self.granularity));
        // SAFETY: the output is valid.
        unsafe {
            call!(self.hip, hipMemAddressReserve(&mut start, padded, self.granularity, 0, 0))
        }?;
        let start = self.hip.non_null("hipMemAddressReserve", start)?;
        let base = DevicePtr::new(start.next_multiple_of(self.granularity));
        self.starts().insert(base, start);
        Ok(base)
    }

    unsafe fn unreserve(&self, base: DevicePtr, size: usize) -> DriverResult<()> {
        let mut starts = self.starts();
        let start = starts.get(&base).copied().unwrap_or(base.addr());
        // SAFETY: this is a whole reservation, with no mapping.
        unsafe { call!(self.hip, hipMemAddressFree(start, size + self.granularity)) }?;
        starts.remove(&base);
        Ok(())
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
        let unmap = || unsafe { call!(self.hip, hipMemUnmap(at.addr(), size)) };
        // HIP 7 sends this to the current device, whichever has the page.
        self.hip.on(self.prop.location.id, unmap)
    }
}
