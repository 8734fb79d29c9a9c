//! One GPU's streams and events.

use std::ffi::c_uint;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;

use cudarc::driver::sys::{
    CUdevice_attribute, CUdeviceptr, CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags,
    CUstreamCaptureStatus,
};
use streampool_pool::backend::{
    Captures, DefaultQueue, DeviceInfo, Driver, DriverError, DriverResult, Fencing, GateOpener,
    Hints, Identity, MemorySpec, Natives, Provider, QueueInfo, RawEvent, RawQueue,
};
use streampool_pool::{DevicePtr, Order};

use crate::context::{Context, relaxed, within};
use crate::functions::functions;
use crate::library::Library;
use crate::memory::CudaProvider;
use crate::status::{self, check, cu};

/// `CU_STREAM_LEGACY`. The null stream means the same.
const LEGACY: RawQueue = RawQueue(1);
/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: RawQueue = RawQueue(2);

pub(crate) fn is_legacy(queue: RawQueue) -> bool {
    queue.0 <= LEGACY.0
}

pub(crate) fn address(ptr: DevicePtr) -> CUdeviceptr {
    ptr.addr() as CUdeviceptr
}

fn cu_event(event: RawEvent) -> CUevent {
    with_exposed_provenance_mut(event.0)
}

#[derive(Clone, Copy)]
pub(crate) struct CudaDriver {
    pub(crate) library: &'static Library,
    pub(crate) context: &'static Context,
}

impl CudaDriver {
    /// Whether the device has a capability.
    pub(crate) fn has(&self, capability: CUdevice_attribute) -> DriverResult<bool> {
        Ok(self.attribute(capability as c_uint)? != 0)
    }

    pub(crate) fn attribute(&self, attribute: c_uint) -> DriverResult<i32> {
        let mut value = 0;
        // SAFETY: the device is valid, and the driver writes only to `value`.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, self.context.device)) }?;
        Ok(value)
    }

    /// Whether managed memory migrates on demand. If not, the host faults on it while any kernel
    /// runs. A device that cannot be asked is taken to lack it.
    pub(crate) fn has_concurrent_managed_access(&self) -> bool {
        self.has(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) == Ok(true)
    }

    /// Runs a call that takes its context from a handle, entering ours only if the driver asks.
    #[inline]
    fn directly<T>(&self, mut call: impl FnMut() -> DriverResult<T>) -> DriverResult<T> {
        match call() {
            Err(error) if status::is(&error, CUresult::CUDA_ERROR_INVALID_CONTEXT) => {
                self.context.enter(call)
            }
            result => result,
        }
    }

    /// Runs a frequent call on a stream, touching the thread's context only for a default stream.
    #[inline]
    pub(crate) fn on_stream<T>(
        &self,
        queue: RawQueue,
        mut call: impl FnMut(CUstream) -> DriverResult<T>,
    ) -> DriverResult<T> {
        if queue.0 > PER_THREAD.0 {
            self.directly(|| call(with_exposed_provenance_mut(queue.0)))
        } else {
            self.enter_stream(queue, call)
        }
    }

    /// Runs a call on a stream with our context current. Any use of the legacy stream would end a
    /// blocking stream's capture, so then this fails first, with `STREAM_CAPTURE_IMPLICIT`.
    pub(crate) fn enter_stream<T>(
        &self,
        queue: RawQueue,
        call: impl FnOnce(CUstream) -> DriverResult<T>,
    ) -> DriverResult<T> {
        let stream = with_exposed_provenance_mut(queue.0);
        self.context.enter(|| {
            if is_legacy(queue) {
                let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
                // SAFETY: the legacy stream always exists.
                unsafe { cu!(cuStreamIsCapturing(stream, &mut status)) }?;
            }
            call(stream)
        })
    }
}

// SAFETY: the trait's rules are CUDA's own, and stream ids are unique for the life of the process.
unsafe impl Driver for CudaDriver {
    fn info(&self) -> DeviceInfo {
        self.context.info.clone()
    }

    fn provider(&self, spec: MemorySpec) -> DriverResult<Arc<dyn Provider>> {
        Ok(Arc::new(CudaProvider::new(*self, spec)?))
    }

    fn create_queue(&self, order: Order) -> DriverResult<RawQueue> {
        if order != Order::InOrder {
            return Err(DriverError::unsupported("cuStreamCreate", "CUDA streams are in order"));
        }
        let (mut stream, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint);
        // SAFETY: the driver writes only to `stream`.
        self.context.enter_relaxed(|| unsafe { cu!(cuStreamCreate(&mut stream, flags)) })?;
        Ok(RawQueue(stream.expose_provenance()))
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> DriverResult<()> {
        // SAFETY: the stream is live.
        self.enter_stream(queue, |stream| relaxed(|| unsafe { cu!(cuStreamDestroy_v2(stream)) }))
    }

    unsafe fn describe_queue(&self, queue: RawQueue) -> DriverResult<QueueInfo> {
        if queue.0 <= PER_THREAD.0 {
            let fencing = if is_legacy(queue) { Fencing::Barrier } else { Fencing::PerThread };
            return Ok(QueueInfo::new(self.context.ordinal, Order::InOrder, fencing));
        }
        let (mut context, mut green, mut device) = (null_mut(), null_mut(), 0);
        // SAFETY: the stream is live, and so its context is.
        unsafe {
            // For a green context's stream the newer call gives the primary context, whose memory,
            // events and device-wide waits that stream shares.
            self.on_stream(queue, |stream| match functions().cuStreamGetCtx_v2 {
                Some(get) => check("cuStreamGetCtx", get(stream, &mut context, &mut green)),
                None => cu!(cuStreamGetCtx(stream, &mut context)),
            })?;
            within(context, || cu!(cuCtxGetDevice(&mut device)))?;
        }
        match self.library.contexts.iter().find(|ours| ours.device == device) {
            Some(ours) if ours.primary()? == context => {
                Ok(QueueInfo::new(ours.ordinal, Order::InOrder, Fencing::Late))
            }
            // Our events could not be recorded on it.
            _ => Err(DriverError::unsupported(
                "cuStreamGetCtx",
                "the stream belongs neither to its device's primary context nor, from CUDA 12.5, \
                 to a green context",
            )),
        }
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        let (mut event, flags) = (null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint);
        // SAFETY: the driver writes only to `event`.
        self.context.enter_relaxed(|| unsafe { cu!(cuEventCreate(&mut event, flags)) })?;
        Ok(RawEvent(event.expose_provenance()))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the event is live.
        self.context.enter_relaxed(|| unsafe { cu!(cuEventDestroy_v2(cu_event(event))) })
    }

    unsafe fn record(&self, event: RawEvent, queue: RawQueue) -> DriverResult<()> {
        // SAFETY: both handles are live.
        self.on_stream(queue, |stream| unsafe { cu!(cuEventRecord(cu_event(event), stream)) })
    }

    unsafe fn is_complete(&self, event: RawEvent) -> DriverResult<bool> {
        // SAFETY: the event is live.
        let query = || unsafe { cu!(cuEventQuery(cu_event(event)) unless CUDA_ERROR_NOT_READY) };
        self.directly(|| relaxed(query))
    }

    unsafe fn wait(&self, queue: RawQueue, event: RawEvent) -> DriverResult<()> {
        let event = cu_event(event);
        // SAFETY: both handles are live.
        self.on_stream(queue, |stream| unsafe { cu!(cuStreamWaitEvent(stream, event, 0)) })
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the event is live.
        self.context.enter_relaxed(|| unsafe { cu!(cuEventSynchronize(cu_event(event))) })
    }

    fn synchronize(&self) -> DriverResult<()> {
        // SAFETY: the call takes no arguments.
        self.context.enter_relaxed(|| unsafe { cu!(cuCtxSynchronize()) })
    }

    unsafe fn fill(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        byte: u8,
        len: usize,
    ) -> DriverResult<()> {
        // SAFETY: the stream is live, and the range stays valid until the work has run.
        self.enter_stream(queue, |stream| unsafe {
            cu!(cuMemsetD8Async(address(dst), byte, len, stream))
        })
    }

    unsafe fn copy(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        src: DevicePtr,
        len: usize,
    ) -> DriverResult<()> {
        let (to, from) = (address(dst), address(src));
        // SAFETY: as for `fill`. With unified addressing the driver works out the direction.
        self.enter_stream(queue, |stream| unsafe {
            match cu!(cuMemcpyAsync(to, from, len, stream)) {
                // Only a peer copy reaches pages that are closed to this device.
                Err(error) if status::is(&error, CUresult::CUDA_ERROR_INVALID_VALUE) => {
                    match (self.owner_of(dst), self.owner_of(src)) {
                        (Some(target), Some(source)) => {
                            cu!(cuMemcpyPeerAsync(to, target, from, source, len, stream))
                        }
                        _ => Err(error),
                    }
                }
                result => result,
            }
        })
    }

    unsafe fn identify_queue(&self, queue: RawQueue) -> DriverResult<Identity> {
        if is_legacy(queue) {
            return Ok(Identity::Legacy);
        }
        let mut id = 0;
        // SAFETY: the stream is live, and is not capturing.
        self.on_stream(queue, |stream| unsafe { cu!(cuStreamGetId(stream, &mut id)) })?;
        Ok(Identity::Unique(id))
    }

    fn default_queue(&self, which: DefaultQueue) -> Option<RawQueue> {
        Some(match which {
            DefaultQueue::Legacy => LEGACY,
            DefaultQueue::PerThread => PER_THREAD,
        })
    }

    unsafe fn is_idle(&self, queue: RawQueue) -> DriverResult<bool> {
        // SAFETY: the stream is live.
        let query = |stream| unsafe { cu!(cuStreamQuery(stream) unless CUDA_ERROR_NOT_READY) };
        match self.enter_stream(queue, |stream| relaxed(|| query(stream))) {
            Err(error) if status::is(&error, CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => {
                Ok(false)
            }
            result => result,
        }
    }

    /// Like `synchronize`, this ends any capture on the device in error. CUDA offers no way to ask
    /// whether there is one.
    unsafe fn record_device(&self, event: RawEvent) -> DriverResult<bool> {
        let Some(record) = functions().cuCtxRecordEvent else { return Ok(false) };
        let context = self.context.primary()?;
        // SAFETY: the event is live, and belongs to this context.
        let call = || check("cuCtxRecordEvent", unsafe { record(context, cu_event(event)) });
        self.context.enter_relaxed(call).map(|()| true)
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
