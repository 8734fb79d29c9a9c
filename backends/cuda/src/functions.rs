//! The driver's functions, all from the one library that we opened.
//!
//! cudarc gives only the types. Its own functions open `libcuda.so` first, which may be a toolkit's
//! stub, and it declares only what the toolkit on the *building* machine has.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdeviceptr, CUevent, CUgraph, CUhostFn, CUipcMemHandle,
    CUmem_advise, CUmemAccessDesc, CUmemAllocationGranularity_flags, CUmemAllocationHandleType,
    CUmemAllocationProp, CUmemGenericAllocationHandle, CUpointer_attribute, CUresult, CUstream,
    CUstreamCaptureMode, CUstreamCaptureStatus, CUuserObject, CUuuid,
};
use libloading::Library;

const FILE: &str = "libcuda.so.1";
const OLDEST_VERSION: c_int = 12020;

/// `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Location {
    kind: c_uint,
    id: c_int,
}

impl Location {
    pub(crate) const HOST: Self = Self { kind: 2, id: 0 };

    pub(crate) fn device(ordinal: usize) -> Self {
        Self { kind: 1, id: ordinal as c_int }
    }

    /// One NUMA node of the host. Before CUDA 13, pages of the host's must name one.
    pub(crate) fn host_node(id: c_int) -> Self {
        Self { kind: 3, id }
    }
}

/// Declares the table. The compiler compares the `checked` signatures with cudarc's; it has the
/// `unchecked` ones only for some toolkits. A driver may lack the `optional` ones.
macro_rules! functions {
    (
        checked { $($checked:ident $checked_types:tt;)* }
        unchecked { $($unchecked:ident $unchecked_types:tt;)* }
        optional { $($optional:ident $optional_types:tt;)* }
    ) => {
        pub(crate) struct Functions {
            $(pub(crate) $checked: unsafe extern "C" fn $checked_types -> CUresult,)*
            $(pub(crate) $unchecked: unsafe extern "C" fn $unchecked_types -> CUresult,)*
            $(pub(crate) $optional: Option<unsafe extern "C" fn $optional_types -> CUresult>,)*
        }

        $(const _: unsafe fn $checked_types -> CUresult = sys::$checked;)*

        impl Functions {
            /// # Safety
            ///
            /// `library` is NVIDIA's driver.
            unsafe fn find(library: &'static Library) -> Result<Self, String> {
                // SAFETY: each type is that of the function in `cuda.h`.
                unsafe {
                    Ok(Self {
                        $($checked: symbol(library, stringify!($checked))?,)*
                        $($unchecked: symbol(library, stringify!($unchecked))?,)*
                        $($optional: symbol(library, stringify!($optional)).ok(),)*
                    })
                }
            }
        }
    };
}

type Page = CUmemGenericAllocationHandle;

functions! {
    checked {
        cuInit(c_uint);
        cuGetErrorName(CUresult, *mut *const c_char);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut CUdevice, c_int);
        cuDeviceGetName(*mut c_char, c_int, CUdevice);
        cuDeviceTotalMem_v2(*mut usize, CUdevice);
        cuDeviceGetUuid_v2(*mut CUuuid, CUdevice);
        cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        cuCtxGetCurrent(*mut CUcontext);
        cuCtxPushCurrent_v2(CUcontext);
        cuCtxPopCurrent_v2(*mut CUcontext);
        cuCtxGetDevice(*mut CUdevice);
        cuCtxSynchronize();
        cuCtxEnablePeerAccess(CUcontext, c_uint);
        cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);

        cuStreamCreate(*mut CUstream, c_uint);
        cuStreamDestroy_v2(CUstream);
        cuStreamGetCtx(CUstream, *mut CUcontext);
        cuStreamQuery(CUstream);
        cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
        cuStreamWaitEvent(CUstream, CUevent, c_uint);
        cuStreamWaitValue32_v2(CUstream, CUdeviceptr, u32, c_uint);
        cuEventCreate(*mut CUevent, c_uint);
        cuEventDestroy_v2(CUevent);
        cuEventRecord(CUevent, CUstream);
        cuEventQuery(CUevent);
        cuEventSynchronize(CUevent);
        cuUserObjectCreate(*mut CUuserObject, *mut c_void, CUhostFn, c_uint, c_uint);
        cuUserObjectRelease(CUuserObject, c_uint);
        cuGraphRetainUserObject(CUgraph, CUuserObject, c_uint, c_uint);
        cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
        cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
        cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream);

        cuMemGetInfo_v2(*mut usize, *mut usize);
        cuMemAlloc_v2(*mut CUdeviceptr, usize);
        cuMemAllocManaged(*mut CUdeviceptr, usize, c_uint);
        cuMemFree_v2(CUdeviceptr);
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cuMemFreeHost(*mut c_void);
        cuMemHostRegister_v2(*mut c_void, usize, c_uint);
        cuMemHostUnregister(*mut c_void);
        cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr);
        cuPointerGetAttributes(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);

        cuMemGetAllocationGranularity(
            *mut usize, *const CUmemAllocationProp, CUmemAllocationGranularity_flags
        );
        cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, u64);
        cuMemAddressFree(CUdeviceptr, usize);
        cuMemCreate(*mut Page, usize, *const CUmemAllocationProp, u64);
        cuMemRelease(Page);
        cuMemMap(CUdeviceptr, usize, usize, Page, u64);
        cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
        cuMemUnmap(CUdeviceptr, usize);

        cuMemExportToShareableHandle(*mut c_void, Page, CUmemAllocationHandleType, u64);
        cuMemImportFromShareableHandle(*mut Page, *mut c_void, CUmemAllocationHandleType);
        cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
        cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint);
        cuIpcCloseMemHandle(CUdeviceptr);
    }
    unchecked {
        cuDeviceGetAttribute(*mut c_int, c_uint, CUdevice);
        cuStreamGetId(CUstream, *mut u64);
        cuStreamGetCaptureInfo_v2(
            CUstream, *mut CUstreamCaptureStatus, *mut u64, *mut CUgraph, *mut c_void, *mut usize
        );
        cuMemAdvise_v2(CUdeviceptr, usize, CUmem_advise, Location);
        cuMemPrefetchAsync_v2(CUdeviceptr, usize, Location, c_uint, CUstream);
    }
    // Since CUDA 12.5.
    optional {
        cuCtxRecordEvent(CUcontext, CUevent);
        cuStreamGetCtx_v2(CUstream, *mut CUcontext, *mut *mut c_void);
    }
}

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// The functions, once [`load`] has succeeded.
#[inline]
pub(crate) fn functions() -> &'static Functions {
    FUNCTIONS.get().expect("nothing is called before the driver is loaded")
}

/// Opens the driver for good, or says why it cannot be used.
pub(crate) fn load() -> Result<(), String> {
    // SAFETY: NVIDIA's library has no initialiser with preconditions.
    let library = Box::leak(Box::new(unsafe { Library::new(FILE) }.map_err(|error| {
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        format!("no NVIDIA driver was found ({cause})")
    })?));
    type GetVersion = unsafe extern "C" fn(*mut c_int) -> c_uint;
    let mut version = 0;
    // SAFETY: that is the function's type, and it writes only to `version`.
    let status = unsafe { symbol::<GetVersion>(library, "cuDriverGetVersion")?(&mut version) };
    if status == CUresult::CUDA_ERROR_STUB_LIBRARY as c_uint {
        return Err(format!("the {FILE} on the library path is a toolkit's stub, not a driver"));
    } else if status != 0 {
        return Err(format!("cuDriverGetVersion failed (status {status})"));
    } else if version < OLDEST_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(format!("the driver has CUDA {major}.{minor}; 12.2 or later is needed"));
    }
    // SAFETY: it has the driver's name.
    let found = unsafe { Functions::find(library) }?;
    FUNCTIONS.get_or_init(|| found);
    Ok(())
}

/// # Safety
///
/// `T` is the function's type.
unsafe fn symbol<T: Copy>(library: &'static Library, name: &str) -> Result<T, String> {
    // SAFETY: as the caller promises.
    let found = unsafe { library.get::<T>(name) };
    found.map(|symbol| *symbol).map_err(|_| format!("{FILE} has no {name}"))
}
