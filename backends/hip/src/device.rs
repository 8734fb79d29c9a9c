//! One device's streams.

use std::ffi::{CStr, c_int};
use std::sync::{Arc, Mutex, PoisonError};

use streampool_pool::backend::{
    Captures, DefaultQueue, DeviceInfo, Driver, DriverError, DriverResult, Fencing, GateOpener,
    Hints, Identity, MemorySpec, Natives, Provider, QueueInfo, RawEvent, RawQueue,
};
use streampool_pool::{DevicePtr, Order};

use crate::event::Event;
use crate::memory::Memory;
use crate::runtime::{Runtime, call};
use crate::sys::*;

pub(crate) struct HipDevice {
    pub hip: &'static Runtime,
    pub ordinal: c_int,
    /// Without it, managed memory is pinned host memory and the runtime ignores hints.
    pub migrates: bool,
    /// Whether its streams can wait for a word of memory.
    pub waits_for_values: bool,
    maps_pages: bool,
    info: DeviceInfo,
    /// Streams given up while busy. `hipStreamDestroy` would wait for them.
    retired: Mutex<Vec<RawQueue>>,
}

/// The handle to pass for `queue`. Some calls would follow `hipStreamLegacy` as a pointer.
pub(crate) fn stream(queue: RawQueue) -> usize {
    if queue.0 == LEGACY_STREAM { NULL_STREAM } else { queue.0 }
}

impl HipDevice {
    pub fn new(hip: &'static Runtime, ordinal: c_int) -> DriverResult<Self> {
        let (mut name, mut total, mut uuid) = ([0u8; 257], 0, [0; 16]);
        // SAFETY: the outputs are valid, and the name's last byte stays zero.
        unsafe {
            call!(hip, hipDeviceGetName(name.as_mut_ptr().cast(), 256, ordinal))?;
            call!(hip, hipDeviceTotalMem(&mut total, ordinal))?;
            call!(hip, hipDeviceGetUuid(&mut uuid, ordinal))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        let mut info = DeviceInfo::new(name.to_string_lossy(), total);
        // Cards with no serial number all report zeros, or "XX".
        info.uuid = Some(uuid).filter(|uuid| uuid[2..] != [0; 14]);

        let has = |attribute| {
            let mut value = 0;
            // SAFETY: the output is valid.
            unsafe { call!(hip, hipDeviceGetAttribute(&mut value, attribute, ordinal)) }?;
            Ok(value != 0)
        };
        let migrates = has(hipDeviceAttributeConcurrentManagedAccess)?;
        // Before 6.2 a page remembers only one of its mappings.
        let maps_pages =
            hip.version >= (6, 2) && has(hipDeviceAttributeVirtualMemoryManagementSupported)?;
        let waits_for_values = has(hipDeviceAttributeCanUseStreamWaitValue)?;
        Ok(Self {
            hip,
            ordinal,
            migrates,
            waits_for_values,
            maps_pages,
            info,
            retired: Mutex::default(),
        })
    }

    /// Runs `work` with this device current, which also says whose default streams are meant.
    pub fn current<T>(&self, work: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        self.hip.on(self.ordinal, work)
    }

    /// Retires `queue`, if any, and destroys the retired streams that have finished.
    fn sweep(&self, queue: Option<RawQueue>) -> DriverResult<()> {
        let mut retired = self.retired.lock().unwrap_or_else(PoisonError::into_inner);
        retired.extend(queue);
        for index in (0..retired.len()).rev() {
            // SAFETY: the stream is live, and ours alone.
            unsafe {
                if self.is_idle(retired[index])? {
                    call!(self.hip, hipStreamDestroy(retired.swap_remove(index).0))?;
                }
            }
        }
        Ok(())
    }
}

impl Drop for HipDevice {
    fn drop(&mut self) {
        for queue in self.retired.get_mut().unwrap_or_else(PoisonError::into_inner) {
            // SAFETY: the stream is live, and ours alone.
            if let Err(error) = unsafe { call!(self.hip, hipStreamDestroy(queue.0)) } {
                log::error!("{error}");
            }
        }
    }
}

// SAFETY: HIP's events follow CUDA's rules, except in graph captures, which `Event` allows for.
unsafe impl Driver for HipDevice {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn provider(&self, spec: MemorySpec) -> DriverResult<Arc<dyn Provider>> {
        Ok(Arc::new(Memory::new(self.hip, self.ordinal, spec, self.maps_pages)?))
    }

    fn create_queue(&self, order: Order) -> DriverResult<RawQueue> {
        if order != Order::InOrder {
            let why = "HIP has no out-of-order streams";
            return Err(DriverError::unsupported("hipStreamCreateWithFlags", why));
        }
        self.sweep(None)?;
        let mut stream = 0;
        // SAFETY: the output is valid.
        self.current(|| unsafe {
            call!(self.hip, hipStreamCreateWithFlags(&mut stream, hipStreamNonBlocking))
        })?;
        Ok(RawQueue(stream))
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> DriverResult<()> {
        // The default streams belong to the runtime.
        self.sweep(Some(queue).filter(|queue| queue.0 > PER_THREAD_STREAM))
    }

    unsafe fn describe_queue(&self, queue: RawQueue) -> DriverResult<QueueInfo> {
        let mut device = self.ordinal;
        let fencing = match stream(queue) {
            NULL_STREAM => Fencing::Barrier,
            PER_THREAD_STREAM => Fencing::PerThread,
            stream => {
                // SAFETY: the stream is live and the output valid.
                unsafe { call!(self.hip, hipStreamGetDevice(stream, &mut device)) }?;
                Fencing::Late
            }
        };
        Ok(QueueInfo::new(device as usize, Order::InOrder, fencing))
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        let mut native = 0;
        // SAFETY: the output is valid.
        self.current(|| unsafe {
            call!(self.hip, hipEventCreateWithFlags(&mut native, hipEventDisableTiming))
        })?;
        Ok(Event::wrap(native))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the event is live, and not used again.
        unsafe {
            let native = Event::unwrap(event, self.hip);
            call!(self.hip, hipEventDestroy(native))
        }
    }

    unsafe fn record(&self, event: RawEvent, queue: RawQueue) -> DriverResult<()> {
        // SAFETY: both handles are live.
        self.current(|| unsafe { Event::get(event).record(self.hip, stream(queue)) })
    }

    unsafe fn is_complete(&self, event: RawEvent) -> DriverResult<bool> {
        // SAFETY: the event is live.
        unsafe { Event::get(event) }.is_complete(self.hip)
    }

    unsafe fn wait(&self, queue: RawQueue, event: RawEvent) -> DriverResult<()> {
        // SAFETY: both handles are live.
        self.current(|| unsafe { Event::get(event).hold_back(self, stream(queue)) })
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the event is live.
        unsafe { Event::get(event) }.synchronize(self.hip)
    }

    fn synchronize(&self) -> DriverResult<()> {
        // SAFETY: it takes no argument.
        self.current(|| unsafe { call!(self.hip, hipDeviceSynchronize()) })?;
        self.sweep(None)
    }

    unsafe fn fill(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        byte: u8,
        len: usize,
    ) -> DriverResult<()> {
        // SAFETY: the stream is live and the range valid.
        self.current(|| unsafe {
            call!(self.hip, hipMemsetAsync(dst.addr(), byte.into(), len, stream(queue)))
        })
    }

    unsafe fn copy(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        src: DevicePtr,
        len: usize,
    ) -> DriverResult<()> {
        let (dst, src) = (dst.addr(), src.addr());
        // SAFETY: the stream is live and the ranges valid.
        self.current(|| unsafe {
            call!(self.hip, hipMemcpyAsync(dst, src, len, hipMemcpyDefault, stream(queue)))
        })
    }

    unsafe fn identify_queue(&self, queue: RawQueue) -> DriverResult<Identity> {
        if stream(queue) == NULL_STREAM {
            return Ok(Identity::Legacy);
        }
        let Some(get_id) = self.hip.functions.hipStreamGetId else {
            return Ok(Identity::Unknown);
        };
        let mut id = 0;
        // SAFETY: the stream is live and the output valid.
        let ask = |_: &_| unsafe { get_id(queue.0, &mut id) };
        self.current(|| self.hip.run("hipStreamGetId", &[], ask))?;
        Ok(Identity::Unique(id))
    }

    fn default_queue(&self, which: DefaultQueue) -> Option<RawQueue> {
        Some(RawQueue(match which {
            DefaultQueue::Legacy => NULL_STREAM,
            DefaultQueue::PerThread => PER_THREAD_STREAM,
        }))
    }

    unsafe fn is_idle(&self, queue: RawQueue) -> DriverResult<bool> {
        let hip = self.hip;
        // SAFETY: the stream is live.
        self.current(|| unsafe {
            if hip.capture(stream(queue))?.is_near() {
                return Ok(false);
            }
            hip.relaxed(|| call!(hip, hipStreamQuery(stream(queue)) except [hipErrorNotReady]))
        })
    }

    unsafe fn gate(&self, queue: RawQueue) -> DriverResult<GateOpener> {
        // SAFETY: the stream is live.
        unsafe { self.close_gate(queue) }
    }

    fn captures(&self) -> Option<&dyn Captures> {
        Some(self)
    }

    fn hints(&self) -> Option<&dyn Hints> {
        Some(self)
    }

    fn natives(&self) -> Option<&dyn Natives> {
        Some(self)
    }
}
