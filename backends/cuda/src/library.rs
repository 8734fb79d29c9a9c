//! Finding the driver, and the part of its interface that cudarc cannot be relied on for.
//!
//! cudarc declares what the toolkit on the *building* machine has, and panics on a symbol that the
//! driver lacks. So whatever differs between toolkits is declared here, and looked up by name.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    CUcontext, CUdeviceptr, CUevent, CUgraph, CUmem_advise, CUresult, CUstream,
    CUstreamCaptureStatus,
};
use streampool_pool::backend::DriverResult;

use crate::context::Context;
use crate::status::{check, cu};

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
}

type GetCaptureInfo = unsafe extern "C" fn(
    CUstream,
    *mut CUstreamCaptureStatus,
    *mut u64,
    *mut CUgraph,
    *mut c_void,
    *mut usize,
) -> CUresult;

pub(crate) struct Library {
    pub(crate) stream_get_id: unsafe extern "C" fn(CUstream, *mut u64) -> CUresult,
    pub(crate) stream_get_capture_info: GetCaptureInfo,
    pub(crate) mem_advise:
        unsafe extern "C" fn(CUdeviceptr, usize, CUmem_advise, Location) -> CUresult,
    pub(crate) mem_prefetch:
        unsafe extern "C" fn(CUdeviceptr, usize, Location, c_uint, CUstream) -> CUresult,
    /// Since CUDA 12.5.
    pub(crate) ctx_record_event: Option<unsafe extern "C" fn(CUcontext, CUevent) -> CUresult>,
    /// One for each device, by ordinal.
    pub(crate) contexts: Vec<Context>,
    _loaded: libloading::Library,
}

impl Library {
    /// The started driver, or the reason why there is none. It is never unloaded.
    pub(crate) fn get() -> Result<&'static Self, &'static str> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        LIBRARY.get_or_init(Self::load).as_ref().map_err(String::as_str)
    }

    fn load() -> Result<Self, String> {
        // SAFETY: NVIDIA's library has no initialiser with preconditions.
        let loaded = unsafe { libloading::Library::new(FILE) }.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            format!("no NVIDIA driver was found ({cause})")
        })?;
        // SAFETY: each type is that of the function in `cuda.h`. cudarc finds the same library.
        unsafe {
            let mut version = 0;
            symbol::<unsafe extern "C" fn()>(&loaded, "cuDriverGetVersion")?;
            cu!(cuDriverGetVersion(&mut version)).map_err(|error| error.to_string())?;
            if version < OLDEST_VERSION {
                let (major, minor) = (version / 1000, version % 1000 / 10);
                return Err(format!(
                    "the driver has CUDA {major}.{minor}; 12.2 or later is needed"
                ));
            }
            Ok(Self {
                stream_get_id: symbol(&loaded, "cuStreamGetId")?,
                stream_get_capture_info: symbol(&loaded, "cuStreamGetCaptureInfo_v2")?,
                mem_advise: symbol(&loaded, "cuMemAdvise_v2")?,
                mem_prefetch: symbol(&loaded, "cuMemPrefetchAsync_v2")?,
                ctx_record_event: symbol(&loaded, "cuCtxRecordEvent").ok(),
                contexts: start().map_err(|error| error.to_string())?,
                _loaded: loaded,
            })
        }
    }
}

/// # Safety
///
/// `T` is the function's type, and is not called after the library is unloaded.
unsafe fn symbol<T: Copy>(library: &libloading::Library, name: &str) -> Result<T, String> {
    // SAFETY: as the caller promises.
    let found = unsafe { library.get::<T>(name) };
    found.map(|symbol| *symbol).map_err(|_| format!("{FILE} has no {name}"))
}

fn start() -> DriverResult<Vec<Context>> {
    let mut count = 0;
    // SAFETY: the library is loaded, and writes only to `count`.
    unsafe {
        cu!(cuInit(0))?;
        cu!(cuDeviceGetCount(&mut count))?;
    }
    if count == 0 {
        check("cuDeviceGetCount", CUresult::CUDA_ERROR_NO_DEVICE)?;
    }
    (0..count).map(Context::new).collect()
}
