//! Finding a function by its plain name and a CUDA version, as the runtime does.

use std::ffi::{CStr, CString, c_char, c_int, c_uint};

use super::state::*;

const PER_THREAD_DEFAULT_STREAM: u64 = 2;
const SYMBOL_NOT_FOUND: c_uint = 1;

/// From `cudaTypedefs.h`, the versions that brought a `_v2` after CUDA 4.
const SECOND_VERSIONS: [(&str, c_int); 9] = [
    ("cuMemHostRegister", 6050),
    ("cuStreamBeginCapture", 10010),
    ("cuDevicePrimaryCtxReset", 11000),
    ("cuIpcOpenMemHandle", 11000),
    ("cuStreamGetCaptureInfo", 11030),
    ("cuStreamWaitValue32", 11070),
    ("cuGetProcAddress", 12000),
    ("cuMemAdvise", 12020),
    ("cuStreamGetCtx", 12050),
];

/// One of the rig's own exports, even where a preloaded library has that name too.
unsafe fn own(symbol: &str) -> usize {
    let mut info: libc::Dl_info = std::mem::zeroed();
    libc::dladdr(own as *const _, &mut info);
    let library = libc::dlopen(info.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
    let found = CString::new(symbol).map_or(0, |name| libc::dlsym(library, name.as_ptr()).addr());
    libc::dlclose(library);
    found
}

unsafe fn find(name: *const c_char, version: c_int, flags: u64) -> Outcome<usize> {
    require(version <= 13000 && flags <= PER_THREAD_DEFAULT_STREAM, "bad version or flags")?;
    let name = CStr::from_ptr(name).to_string_lossy();
    let since = SECOND_VERSIONS.iter().find(|(it, _)| *it == name).map_or(3020, |it| it.1);
    let versions = ["_v2", ""].into_iter().skip(usize::from(version < since));
    let streams =
        || ["_ptsz", ""].into_iter().skip(usize::from(flags != PER_THREAD_DEFAULT_STREAM));
    let suffixes =
        versions.flat_map(|version| streams().map(move |stream| [version, stream].concat()));
    Ok(suffixes.map(|suffix| own(&format!("{name}{suffix}"))).find(|&it| it != 0).unwrap_or(0))
}

api! {
    fn cuGetProcAddress(name: *const c_char, function: *mut usize, version: c_int, flags: u64) {
        *function = find(name, version, flags)?;
        if *function == 0 {
            return Err(status(CUDA_ERROR_NOT_FOUND));
        }
    }

    // This one succeeds with a null function.
    fn cuGetProcAddress_v2(
        name: *const c_char,
        function: *mut usize,
        version: c_int,
        flags: u64,
        result: *mut c_uint,
    ) {
        *function = find(name, version, flags)?;
        if let Some(result) = result.as_mut() {
            *result = if *function == 0 { SYMBOL_NOT_FOUND } else { 0 };
        }
    }
}
