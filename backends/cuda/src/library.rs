//! Starting the driver.

use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;
use streampool_pool::backend::DriverResult;

use crate::context::Context;
use crate::functions;
use crate::status::{check, cu};

pub(crate) struct Library {
    /// One for each device, by ordinal.
    pub(crate) contexts: Vec<Context>,
}

impl Library {
    /// The started driver, or the reason why there is none. It is never unloaded.
    pub(crate) fn get() -> Result<&'static Self, &'static str> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        let load = || functions::load().and_then(|()| start().map_err(|error| error.to_string()));
        LIBRARY.get_or_init(load).as_ref().map_err(String::as_str)
    }
}

fn start() -> DriverResult<Library> {
    let mut count = 0;
    // SAFETY: the library is loaded, and writes only to `count`.
    unsafe {
        cu!(cuInit(0))?;
        cu!(cuDeviceGetCount(&mut count))?;
    }
    if count == 0 {
        check("cuDeviceGetCount", CUresult::CUDA_ERROR_NO_DEVICE)?;
    }
    Ok(Library { contexts: (0..count).map(Context::new).collect::<Result<_, _>>()? })
}
