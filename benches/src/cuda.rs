//! The CUDA driver's own pool, and streams that streampool has never seen.
//!
//! Nothing here may be called unless streampool's CUDA back end has found a driver.

use std::{mem, ptr};

use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute, CUresult};
use streampool::backend::{DriverError, DriverErrorKind, RawQueue};
use streampool::{DevicePtr, On, Pool, Result};
use streampool_cli::replay::{Allocator, Counters};

/// Calls a driver function, and turns its status into a result.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        match sys::$function($($argument),*) {
            sys::CUresult::CUDA_SUCCESS => Ok(()),
            status => Err(failure(stringify!($function), status)),
        }
    };
}
pub(crate) use call;

#[cold]
pub(crate) fn failure(call: &'static str, status: CUresult) -> streampool::Error {
    let message = format!("{status:?}");
    streampool::Error::Driver(DriverError::new(
        DriverErrorKind::Other,
        call,
        status as i64,
        message,
    ))
}

/// The first device's primary context, which streampool uses too. It is never released.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    handle: usize,
    version: i32,
}

impl Context {
    /// Also makes it current on this thread.
    pub(crate) fn primary() -> Result<Self> {
        let (mut device, mut handle, mut version) = (0, ptr::null_mut(), 0);
        // SAFETY: the pointers are to locals of the right types.
        unsafe {
            call!(cuInit(0))?;
            call!(cuDriverGetVersion(&mut version))?;
            call!(cuDeviceGet(&mut device, 0))?;
            call!(cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        let context = Self { handle: handle as usize, version };
        context.make_current()?;
        Ok(context)
    }

    pub(crate) fn make_current(self) -> Result<()> {
        // SAFETY: the context is retained for good.
        unsafe { call!(cuCtxSetCurrent(self.handle as sys::CUcontext)) }
    }

    pub(crate) fn version(self) -> String {
        format!("{}.{}", self.version / 1000, self.version % 1000 / 10)
    }
}

/// A stream of the current context.
pub(crate) struct Stream(sys::CUstream);

impl Stream {
    fn new() -> Result<Self> {
        let mut stream = ptr::null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuStreamCreate(&mut stream, flags))? };
        Ok(Self(stream))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and is not used again.
        report(unsafe { call!(cuStreamDestroy_v2(self.0)) });
    }
}

fn report(result: Result<()>) {
    if let Err(error) = result {
        eprintln!("warning: {error}");
    }
}

/// A fresh driver pool at its fastest setting: it never gives memory back.
pub(crate) struct MemPool(sys::CUmemoryPool);

// SAFETY: the driver allows calls on one pool from any thread.
unsafe impl Sync for MemPool {}

impl MemPool {
    pub(crate) fn new(context: Context) -> Result<Self> {
        context.make_current()?;
        // SAFETY: zero is valid for every field, and means device 0, no sharing and no limit.
        let mut properties: sys::CUmemPoolProps = unsafe { mem::zeroed() };
        properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        let (mut handle, mut threshold) = (ptr::null_mut(), u64::MAX);
        // SAFETY: the pointers are to locals, and this attribute has 64 bits.
        unsafe {
            call!(cuMemPoolCreate(&mut handle, &properties))?;
            let pool = Self(handle);
            let attribute = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            call!(cuMemPoolSetAttribute(handle, attribute, (&raw mut threshold).cast()))?;
            Ok(pool)
        }
    }
}

impl Drop for MemPool {
    fn drop(&mut self) {
        report(self.synchronize());
        // SAFETY: the pool is ours, and is not used again.
        unsafe {
            report(call!(cuMemPoolTrimTo(self.0, 0)));
            report(call!(cuMemPoolDestroy(self.0)));
        }
    }
}

impl Allocator for MemPool {
    type Queue = Stream;

    fn create_queue(&self) -> Result<Stream> {
        Stream::new()
    }

    #[inline]
    fn alloc(&self, stream: &Stream, bytes: usize) -> Result<DevicePtr> {
        let mut address = 0;
        if bytes != 0 {
            // SAFETY: the pool and the stream are live.
            unsafe { call!(cuMemAllocFromPoolAsync(&mut address, bytes, self.0, stream.0))? };
        }
        Ok(DevicePtr::new(address as usize))
    }

    #[inline]
    unsafe fn free(&self, stream: &Stream, ptr: DevicePtr) -> Result<()> {
        if ptr.is_null() {
            return Ok(());
        }
        // SAFETY: the caller passes a live block.
        unsafe { call!(cuMemFreeAsync(ptr.addr() as u64, stream.0)) }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no arguments.
        unsafe { call!(cuCtxSynchronize()) }
    }

    fn counters(&self) -> Result<Counters> {
        let (attribute, mut peak) = (Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0_u64);
        // SAFETY: the pointer is to a local, and this attribute has 64 bits.
        unsafe { call!(cuMemPoolGetAttribute(self.0, attribute, (&raw mut peak).cast()))? };
        Ok(Counters { peak_reserved: peak as usize, ..Counters::default() })
    }
}

/// Our raw interface, on bare stream handles.
pub(crate) struct Bare<'a>(pub(crate) &'a Pool);

impl Bare<'_> {
    #[inline]
    fn on<'a>(&'a self, stream: &'a Stream) -> On<'a> {
        // SAFETY: the stream is live, and belongs to the device's primary context.
        unsafe { On::bare(self.0.device(), RawQueue(stream.0 as usize)) }
    }
}

impl Allocator for Bare<'_> {
    type Queue = Stream;

    fn create_queue(&self) -> Result<Stream> {
        Stream::new()
    }

    #[inline]
    fn alloc(&self, stream: &Stream, bytes: usize) -> Result<DevicePtr> {
        self.0.alloc_raw(self.on(stream), bytes)
    }

    #[inline]
    unsafe fn free(&self, stream: &Stream, ptr: DevicePtr) -> Result<()> {
        // SAFETY: the block is live, and no work has used it.
        unsafe { self.0.free_raw(self.on(stream), ptr) }
    }

    fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    fn counters(&self) -> Result<Counters> {
        self.0.counters()
    }
}
