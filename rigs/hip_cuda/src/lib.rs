//! A library with HIP's ABI that forwards to NVIDIA's driver, so that the HIP back end's calls can
//! be run on a GPU that is truly asynchronous. This does not test AMD's runtime.
//!
//! HIP took most of its codes, flags and layouts from CUDA, so most functions only change name.
//! Those that differ, and the thread's current device, are handled by hand.

#![allow(non_snake_case, non_upper_case_globals, unsafe_op_in_unsafe_fn)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_uint};
use std::sync::{LazyLock, Mutex};

use cubecl_hip_sys::*;
use libloading::Library;

/// A handle, an address or a size.
type Word = usize;
type Outcome = Result<(), hipError_t>;

// SAFETY: NVIDIA's driver is safe to load.
static CUDA: LazyLock<Option<Library>> =
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.ok());
/// The device of each live stream: HIP, unlike CUDA, can be asked about a dead one.
static STREAMS: Mutex<BTreeMap<Word, c_int>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// None until the thread's first call.
    static DEVICE: Cell<Option<c_int>> = const { Cell::new(None) };
}

/// Calls the driver's function of that name, with arguments of the types given.
macro_rules! cu {
    ($name:ident($($arg:expr),*)) => {{
        let library = CUDA.as_ref().ok_or(hipError_t_hipErrorNoDevice)?;
        let function = library.get::<unsafe extern "C" fn($(cu!(@infer $arg)),*) -> hipError_t>(stringify!($name));
        match function.map_err(|_| hipError_t_hipErrorNotSupported)?($($arg),*) {
            0 => Ok(()),
            status => Err(status),
        }
    }};
    (@infer $arg:expr) => { _ };
}

unsafe fn set_device(device: c_int) -> Outcome {
    let mut context: Word = 0;
    cu!(cuInit(0))?;
    cu!(cuDevicePrimaryCtxRetain(&raw mut context, device))?;
    cu!(cuCtxSetCurrent(context))?;
    DEVICE.set(Some(device));
    Ok(())
}

/// Exports functions, each run with the context of the thread's device current.
macro_rules! export {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: $ty),*) -> hipError_t {
            let body = || -> Outcome {
                if DEVICE.get().is_none() {
                    set_device(0)?;
                }
                $body;
                Ok(())
            };
            body().err().unwrap_or(hipError_t_hipSuccess)
        }
    )*};
}

macro_rules! rename {
    ($($name:ident = $cuda:ident($($arg:ident: $ty:ty),*);)*) => {
        export! { $(fn $name($($arg: $ty),*) { cu!($cuda($($arg),*))? })* }
    };
}

rename! {
    hipGetDeviceCount = cuDeviceGetCount(count: Word);
    hipDeviceGetName = cuDeviceGetName(name: Word, len: c_int, device: c_int);
    hipDeviceTotalMem = cuDeviceTotalMem_v2(bytes: Word, device: c_int);
    hipDeviceGetUuid = cuDeviceGetUuid_v2(uuid: Word, device: c_int);
    hipDevicePrimaryCtxRetain = cuDevicePrimaryCtxRetain(context: Word, device: c_int);
    hipDeviceSynchronize = cuCtxSynchronize();
    hipDeviceCanAccessPeer = cuDeviceCanAccessPeer(can: Word, device: c_int, peer: c_int);

    hipStreamGetId = cuStreamGetId(stream: Word, id: Word);
    hipStreamQuery = cuStreamQuery(stream: Word);
    hipStreamWaitEvent = cuStreamWaitEvent(stream: Word, event: Word, flags: c_uint);
    hipEventCreateWithFlags = cuEventCreate(event: Word, flags: c_uint);
    hipEventDestroy = cuEventDestroy_v2(event: Word);
    hipEventRecord = cuEventRecord(event: Word, stream: Word);
    hipEventQuery = cuEventQuery(event: Word);
    hipStreamWriteValue64 =
        cuStreamWriteValue64_v2(stream: Word, ptr: Word, value: u64, flags: c_uint);
    hipEventSynchronize = cuEventSynchronize(event: Word);
    hipMemsetAsync = cuMemsetD8Async(dst: Word, byte: c_int, len: Word, stream: Word);

    hipMalloc = cuMemAlloc_v2(ptr: Word, size: Word);
    hipMallocManaged = cuMemAllocManaged(ptr: Word, size: Word, flags: c_uint);
    hipFree = cuMemFree_v2(ptr: Word);
    hipHostFree = cuMemFreeHost(ptr: Word);
    hipMemGetInfo = cuMemGetInfo_v2(free: Word, total: Word);
    hipMemGetAddressRange = cuMemGetAddressRange_v2(base: Word, size: Word, ptr: Word);
    hipMemPrefetchAsync = cuMemPrefetchAsync(ptr: Word, len: Word, device: c_int, stream: Word);
    hipMemRangeGetAttribute =
        cuMemRangeGetAttribute(out: Word, size: Word, which: c_uint, ptr: Word, len: Word);

    hipMemGetAllocationGranularity =
        cuMemGetAllocationGranularity(size: Word, prop: Word, which: c_uint);
    hipMemAddressReserve =
        cuMemAddressReserve(ptr: Word, size: Word, align: Word, at: Word, flags: u64);
    hipMemAddressFree = cuMemAddressFree(ptr: Word, size: Word);
    hipMemRelease = cuMemRelease(page: Word);
    hipMemMap = cuMemMap(ptr: Word, size: Word, offset: Word, page: Word, flags: u64);
    hipMemSetAccess = cuMemSetAccess(ptr: Word, size: Word, list: Word, count: Word);
    hipMemUnmap = cuMemUnmap(ptr: Word, size: Word);

    hipMemExportToShareableHandle =
        cuMemExportToShareableHandle(fd: Word, page: Word, how: c_uint, flags: u64);
    hipMemImportFromShareableHandle =
        cuMemImportFromShareableHandle(page: Word, fd: Word, how: c_uint);
    hipIpcGetMemHandle = cuIpcGetMemHandle(handle: Word, ptr: Word);
    hipIpcOpenMemHandle = cuIpcOpenMemHandle_v2(ptr: Word, handle: hipIpcMemHandle_t, flags: c_uint);
    hipIpcCloseMemHandle = cuIpcCloseMemHandle(ptr: Word);
    hipLaunchHostFunc = cuLaunchHostFunc(stream: Word, function: Word, data: Word);

    hipThreadExchangeStreamCaptureMode = cuThreadExchangeStreamCaptureMode(mode: Word);
    hipStreamBeginCapture = cuStreamBeginCapture_v2(stream: Word, mode: c_uint);
    hipStreamEndCapture = cuStreamEndCapture(stream: Word, graph: Word);
    hipStreamGetCaptureInfo_v2 = cuStreamGetCaptureInfo_v2(
        stream: Word, status: Word, id: Word, graph: Word, nodes: Word, count: Word
    );
    hipGraphInstantiateWithFlags = cuGraphInstantiateWithFlags(exec: Word, graph: Word, flags: u64);
    hipGraphLaunch = cuGraphLaunch(exec: Word, stream: Word);
    hipGraphExecDestroy = cuGraphExecDestroy(exec: Word);
    hipGraphDestroy = cuGraphDestroy(graph: Word);
    hipUserObjectCreate =
        cuUserObjectCreate(object: Word, data: Word, destroy: Word, count: c_uint, flags: c_uint);
    hipUserObjectRelease = cuUserObjectRelease(object: Word, count: c_uint);
    hipGraphRetainUserObject =
        cuGraphRetainUserObject(graph: Word, object: Word, count: c_uint, flags: c_uint);
}

export! {
    fn hipRuntimeGetVersion(version: *mut c_int) { *version = 70_100_000 }

    // The driver keeps no last error.
    fn hipGetLastError() {}

    fn hipGetDevice(device: *mut c_int) { *device = DEVICE.get().unwrap_or(0) }

    fn hipSetDevice(device: c_int) { set_device(device)? }

    fn hipDeviceGetAttribute(value: Word, attribute: hipDeviceAttribute_t, device: c_int) {
        let attribute: c_uint = match attribute {
            hipDeviceAttribute_t_hipDeviceAttributeConcurrentManagedAccess => 89,
            hipDeviceAttribute_t_hipDeviceAttributeVirtualMemoryManagementSupported => 102,
            hipDeviceAttribute_t_hipDeviceAttributeCanUseStreamWaitValue => 122,
            _ => return Err(hipError_t_hipErrorInvalidValue),
        };
        cu!(cuDeviceGetAttribute(value, attribute, device))?;
    }

    fn hipDeviceEnablePeerAccess(owner: c_int, flags: c_uint) {
        let mut context: Word = 0;
        cu!(cuDevicePrimaryCtxRetain(&raw mut context, owner))?;
        cu!(cuCtxEnablePeerAccess(context, flags))?;
    }

    fn hipStreamCreateWithFlags(stream: *mut Word, flags: c_uint) {
        cu!(cuStreamCreate(stream, flags))?;
        STREAMS.lock().unwrap().insert(*stream, DEVICE.get().unwrap_or(0));
    }

    fn hipStreamDestroy(stream: Word) {
        STREAMS.lock().unwrap().remove(&stream);
        cu!(cuStreamDestroy_v2(stream))?;
    }

    fn hipStreamGetDevice(stream: Word, device: *mut c_int) {
        let streams = STREAMS.lock().unwrap();
        *device = *streams.get(&stream).ok_or(hipError_t_hipErrorContextIsDestroyed)?;
    }

    fn hipStreamWaitValue32(stream: Word, ptr: Word, value: u32, flags: c_uint, _mask: u32) {
        cu!(cuStreamWaitValue32_v2(stream, ptr, value, flags))?;
    }

    fn hipStreamWaitValue64(stream: Word, ptr: Word, value: u64, flags: c_uint, _mask: u64) {
        cu!(cuStreamWaitValue64_v2(stream, ptr, value, flags))?;
    }

    // NVIDIA's pinned memory is always coherent.
    fn hipHostMalloc(ptr: Word, size: Word, flags: c_uint) {
        cu!(cuMemHostAlloc(ptr, size, flags & !hipHostMallocCoherent))?;
    }

    fn hipMemcpyAsync(dst: Word, src: Word, len: Word, _kind: c_uint, stream: Word) {
        cu!(cuMemcpyAsync(dst, src, len, stream))?;
    }

    fn hipMemCreate(page: Word, size: Word, prop: *const hipMemAllocationProp, flags: u64) {
        // CUDA's last four bytes are reserved, where HIP's are padding.
        let mut copy = [0u64; 4];
        copy.as_mut_ptr().cast::<u8>().copy_from(prop.cast(), 28);
        cu!(cuMemCreate(page, size, copy.as_ptr(), flags))?;
    }

    fn hipMemAdvise(ptr: Word, len: Word, advice: hipMemoryAdvise, device: c_int) {
        // NVIDIA's managed memory is always coherent.
        if advice < hipMemoryAdvise_hipMemAdviseSetCoarseGrain {
            cu!(cuMemAdvise(ptr, len, advice, device))?;
        }
    }

    fn hipPointerGetAttributes(attributes: *mut hipPointerAttribute_t, ptr: Word) {
        const MEMORY_TYPE: c_uint = 2;
        const IS_MANAGED: c_uint = 8;
        const DEVICE_ORDINAL: c_uint = 9;
        attributes.write_bytes(0, 1);
        cu!(cuPointerGetAttribute(&raw mut (*attributes).type_, MEMORY_TYPE, ptr))?;
        cu!(cuPointerGetAttribute(&raw mut (*attributes).isManaged, IS_MANAGED, ptr))?;
        cu!(cuPointerGetAttribute(&raw mut (*attributes).device, DEVICE_ORDINAL, ptr))?;
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipGetErrorName(status: hipError_t) -> *const c_char {
    let mut name = c"hipErrorUnknown".as_ptr();
    let found = (|| cu!(cuGetErrorName(status, &raw mut name)))();
    if found.is_ok() { name } else { c"hipErrorUnknown".as_ptr() }
}
