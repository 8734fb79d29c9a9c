//! Advice and prefetching for managed memory.

use cudarc::driver::sys::CUmem_advise;
use streampool_pool::backend::{DriverError, DriverResult, Hints, Lack, RawQueue};
use streampool_pool::{Advice, Destination, DevicePtr};

use crate::driver::{CudaDriver, address};
use crate::functions::Location;
use crate::status::cu;

/// CUDA's advice for one flag, and whom it is about. Read-mostly advice is about nobody.
fn translate(flag: Advice) -> Option<(CUmem_advise, Destination)> {
    use CUmem_advise::*;
    use Destination::{Device, Host};
    Some(match flag {
        Advice::SET_READ_MOSTLY => (CU_MEM_ADVISE_SET_READ_MOSTLY, Host),
        Advice::CLEAR_READ_MOSTLY => (CU_MEM_ADVISE_UNSET_READ_MOSTLY, Host),
        Advice::SET_PREFERRED_LOCATION => (CU_MEM_ADVISE_SET_PREFERRED_LOCATION, Device),
        Advice::CLEAR_PREFERRED_LOCATION => (CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, Device),
        Advice::SET_PREFERRED_LOCATION_HOST => (CU_MEM_ADVISE_SET_PREFERRED_LOCATION, Host),
        Advice::CLEAR_PREFERRED_LOCATION_HOST => (CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, Host),
        Advice::SET_ACCESSED_BY_DEVICE => (CU_MEM_ADVISE_SET_ACCESSED_BY, Device),
        Advice::CLEAR_ACCESSED_BY_DEVICE => (CU_MEM_ADVISE_UNSET_ACCESSED_BY, Device),
        Advice::SET_ACCESSED_BY_HOST => (CU_MEM_ADVISE_SET_ACCESSED_BY, Host),
        Advice::CLEAR_ACCESSED_BY_HOST => (CU_MEM_ADVISE_UNSET_ACCESSED_BY, Host),
        _ => return None,
    })
}

impl CudaDriver {
    fn location(&self, place: Destination) -> Location {
        match place {
            Destination::Device => Location::device(self.context.ordinal),
            Destination::Host => Location::HOST,
        }
    }

    fn lacks_concurrent_access(&self) -> Option<Lack> {
        (!self.has_concurrent_managed_access()).then_some(Lack::Device("concurrent managed access"))
    }
}

// SAFETY: advice and prefetching move pages, and never change what they hold.
unsafe impl Hints for CudaDriver {
    fn lacks_advice(&self, flag: Advice) -> Option<Lack> {
        match translate(flag) {
            None => Some(Lack::Backend),
            Some((_, Destination::Device)) => self.lacks_concurrent_access(),
            Some((_, Destination::Host)) => None,
        }
    }

    unsafe fn advise(
        &self,
        _queue: RawQueue,
        ptr: DevicePtr,
        len: usize,
        flag: Advice,
    ) -> DriverResult<()> {
        let (advice, about) = translate(flag)
            .ok_or_else(|| DriverError::unsupported("cuMemAdvise", "CUDA has no such advice"))?;
        let about = self.location(about);
        // SAFETY: the range is managed memory.
        let call = || unsafe { cu!(cuMemAdvise_v2(address(ptr), len, advice, about)) };
        self.context.enter_relaxed(call)
    }

    fn lacks_prefetch(&self, _to: Destination) -> Option<Lack> {
        self.lacks_concurrent_access()
    }

    unsafe fn prefetch(
        &self,
        queue: RawQueue,
        ptr: DevicePtr,
        len: usize,
        to: Destination,
    ) -> DriverResult<()> {
        let to = self.location(to);
        self.enter_stream(queue, |stream| {
            // SAFETY: the stream is live, and the range is managed memory.
            unsafe { cu!(cuMemPrefetchAsync_v2(address(ptr), len, to, 0, stream)) }
        })
    }
}
