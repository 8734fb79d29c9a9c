//! Advice and prefetching.

use streampool_pool::backend::{DriverError, DriverResult, Hints, Lack, RawQueue};
use streampool_pool::{Advice, Destination, DevicePtr};

use crate::driver::LevelZero;
use crate::sys::*;

/// The advice that one flag means. Ours are bits and Level Zero's count from zero, so no cast works.
fn translate(flag: Advice) -> Option<&'static [u32]> {
    Some(match flag {
        // When an allocation has both of these two, Intel's driver stops moving it back to the
        // host, which then reads stale bytes. So each takes the other's place.
        Advice::SET_READ_MOSTLY => {
            &[ZE_MEMORY_ADVICE_CLEAR_PREFERRED_LOCATION, ZE_MEMORY_ADVICE_SET_READ_MOSTLY]
        }
        Advice::SET_PREFERRED_LOCATION => {
            &[ZE_MEMORY_ADVICE_CLEAR_READ_MOSTLY, ZE_MEMORY_ADVICE_SET_PREFERRED_LOCATION]
        }
        Advice::CLEAR_READ_MOSTLY => &[ZE_MEMORY_ADVICE_CLEAR_READ_MOSTLY],
        Advice::CLEAR_PREFERRED_LOCATION => &[ZE_MEMORY_ADVICE_CLEAR_PREFERRED_LOCATION],
        Advice::SET_NON_ATOMIC_MOSTLY => &[ZE_MEMORY_ADVICE_SET_NON_ATOMIC_MOSTLY],
        Advice::CLEAR_NON_ATOMIC_MOSTLY => &[ZE_MEMORY_ADVICE_CLEAR_NON_ATOMIC_MOSTLY],
        Advice::BIAS_CACHED => &[ZE_MEMORY_ADVICE_BIAS_CACHED],
        Advice::BIAS_UNCACHED => &[ZE_MEMORY_ADVICE_BIAS_UNCACHED],
        Advice::SET_PREFERRED_LOCATION_HOST => {
            &[ZE_MEMORY_ADVICE_SET_SYSTEM_MEMORY_PREFERRED_LOCATION]
        }
        Advice::CLEAR_PREFERRED_LOCATION_HOST => {
            &[ZE_MEMORY_ADVICE_CLEAR_SYSTEM_MEMORY_PREFERRED_LOCATION]
        }
        _ => return None,
    })
}

impl LevelZero {
    fn lacks_shared_memory(&self) -> Option<Lack> {
        (!self.hardware().shared_memory).then_some(Lack::Device("shared memory"))
    }
}

// SAFETY: the one pair of hints that is known to change what the host reads is never left set.
unsafe impl Hints for LevelZero {
    fn lacks_advice(&self, flag: Advice) -> Option<Lack> {
        translate(flag).map_or(Some(Lack::Backend), |_| self.lacks_shared_memory())
    }

    fn lacks_together(&self, flags: Advice) -> Option<(Advice, Lack)> {
        let lack = Lack::Device("read-mostly memory with a preferred location");
        let both = flags.contains(Advice::SET_READ_MOSTLY | Advice::SET_PREFERRED_LOCATION);
        both.then_some((Advice::SET_READ_MOSTLY, lack))
    }

    unsafe fn advise(
        &self,
        queue: RawQueue,
        ptr: DevicePtr,
        len: usize,
        flag: Advice,
    ) -> DriverResult<()> {
        let steps = translate(flag).ok_or_else(|| {
            DriverError::unsupported("zeCommandListAppendMemAdvise", format!("no {flag:?}"))
        })?;
        let device = self.hardware().handle;
        self.append(queue, |api, list| {
            let _alone = self.context.advising.lock();
            // SAFETY: the caller's list is live, and the range is shared memory.
            steps.iter().try_for_each(|&advice| unsafe {
                api.zeCommandListAppendMemAdvise(list, device, ptr.as_ptr(), len, advice)
            })
        })
    }

    fn lacks_prefetch(&self, to: Destination) -> Option<Lack> {
        match to {
            Destination::Device => self.lacks_shared_memory(),
            Destination::Host => Some(Lack::Backend),
        }
    }

    unsafe fn prefetch(
        &self,
        queue: RawQueue,
        ptr: DevicePtr,
        len: usize,
        to: Destination,
    ) -> DriverResult<()> {
        if to == Destination::Host {
            let why = "Level Zero prefetches only to the device";
            return Err(DriverError::unsupported("zeCommandListAppendMemoryPrefetch", why));
        }
        // SAFETY: the caller's list is live, and the range is shared memory.
        self.append(queue, |api, list| unsafe {
            api.zeCommandListAppendMemoryPrefetch(list, ptr.as_ptr(), len)
        })
    }
}
