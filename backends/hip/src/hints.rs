//! Advice and prefetching.

use std::ffi::{c_int, c_uint};

use streampool_pool::backend::{DriverError, DriverResult, Hints, Lack, RawQueue};
use streampool_pool::{Advice, Destination, DevicePtr};

use crate::device::{HipDevice, stream};
use crate::runtime::call;
use crate::sys::*;

/// HIP's advice for one flag, and whom it is about.
fn translate(flag: Advice) -> Option<(c_uint, Destination)> {
    use Destination::{Device, Host};
    Some(match flag {
        Advice::SET_READ_MOSTLY => (hipMemAdviseSetReadMostly, Device),
        Advice::CLEAR_READ_MOSTLY => (hipMemAdviseUnsetReadMostly, Device),
        Advice::SET_PREFERRED_LOCATION => (hipMemAdviseSetPreferredLocation, Device),
        Advice::CLEAR_PREFERRED_LOCATION => (hipMemAdviseUnsetPreferredLocation, Device),
        Advice::SET_PREFERRED_LOCATION_HOST => (hipMemAdviseSetPreferredLocation, Host),
        Advice::CLEAR_PREFERRED_LOCATION_HOST => (hipMemAdviseUnsetPreferredLocation, Host),
        Advice::SET_ACCESSED_BY_DEVICE => (hipMemAdviseSetAccessedBy, Device),
        Advice::CLEAR_ACCESSED_BY_DEVICE => (hipMemAdviseUnsetAccessedBy, Device),
        Advice::SET_ACCESSED_BY_HOST => (hipMemAdviseSetAccessedBy, Host),
        Advice::CLEAR_ACCESSED_BY_HOST => (hipMemAdviseUnsetAccessedBy, Host),
        Advice::SET_NON_COHERENT_MEMORY => (hipMemAdviseSetCoarseGrain, Device),
        Advice::CLEAR_NON_COHERENT_MEMORY => (hipMemAdviseUnsetCoarseGrain, Device),
        _ => return None,
    })
}

impl HipDevice {
    fn lack(&self) -> Option<Lack> {
        (!self.migrates).then_some(Lack::Device("concurrent managed access"))
    }

    fn id_of(&self, place: Destination) -> c_int {
        match place {
            Destination::Device => self.ordinal,
            Destination::Host => CPU_DEVICE,
        }
    }
}

// SAFETY: neither call changes any contents.
unsafe impl Hints for HipDevice {
    fn lacks_advice(&self, flag: Advice) -> Option<Lack> {
        if translate(flag).is_some() { self.lack() } else { Some(Lack::Backend) }
    }

    unsafe fn advise(
        &self,
        _queue: RawQueue,
        ptr: DevicePtr,
        len: usize,
        flag: Advice,
    ) -> DriverResult<()> {
        let (advice, whom) = translate(flag)
            .ok_or_else(|| DriverError::unsupported("hipMemAdvise", "HIP has no such advice"))?;
        // SAFETY: the range is managed memory.
        unsafe { call!(self.hip, hipMemAdvise(ptr.addr(), len, advice, self.id_of(whom))) }
    }

    fn lacks_prefetch(&self, _to: Destination) -> Option<Lack> {
        self.lack()
    }

    unsafe fn prefetch(
        &self,
        queue: RawQueue,
        ptr: DevicePtr,
        len: usize,
        to: Destination,
    ) -> DriverResult<()> {
        // SAFETY: the stream is live, and the range is managed memory.
        self.current(|| unsafe {
            call!(self.hip, hipMemPrefetchAsync(ptr.addr(), len, self.id_of(to), stream(queue)))
        })
    }
}
