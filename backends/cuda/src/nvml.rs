//! What this process holds on a device, which only NVIDIA's management library can tell.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::Library;

const SUCCESS: c_int = 0;
/// The figure of a process whose memory the operating system manages, as under WSL.
const NOT_AVAILABLE: u64 = u64::MAX;
const MOST_PROCESSES: usize = 1024;

/// `nvmlProcessInfo_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Process {
    pid: c_uint,
    used: u64,
    instances: [c_uint; 2],
}

type Init = unsafe extern "C" fn() -> c_int;
type Find = unsafe extern "C" fn(*const c_char, *mut *mut c_void) -> c_int;
type List = unsafe extern "C" fn(*mut c_void, *mut c_uint, *mut Process) -> c_int;

/// The started library. It is never unloaded.
fn library() -> Option<&'static Library> {
    static NVML: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: it is the driver's library, and the function has that type.
    let start = || unsafe {
        let library = Library::new("libnvidia-ml.so.1").ok()?;
        let status = library.get::<Init>(b"nvmlInit_v2\0").ok()?();
        (status == SUCCESS).then_some(library)
    };
    NVML.get_or_init(start).as_ref()
}

/// `None` where the library is missing or does not list us, as in a PID namespace or under MIG.
pub(crate) fn used_by_process(uuid: [u8; 16]) -> Option<usize> {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    let name = ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
    let (library, name) = (library()?, CString::new(name).ok()?);
    let (mut device, mut count) = (std::ptr::null_mut(), MOST_PROCESSES as c_uint);
    let mut all = vec![Process::default(); MOST_PROCESSES];
    // SAFETY: the functions have those types, and the list has room for `count` entries.
    let listed = unsafe {
        let find = library.get::<Find>(b"nvmlDeviceGetHandleByUUID\0").ok()?;
        let list = library.get::<List>(b"nvmlDeviceGetComputeRunningProcesses_v3\0").ok()?;
        find(name.as_ptr(), &mut device) == SUCCESS
            && list(device, &mut count, all.as_mut_ptr()) == SUCCESS
    };
    let own = all.iter().take(count as usize).find(|it| listed && it.pid == std::process::id())?;
    (own.used != NOT_AVAILABLE).then_some(own.used as usize)
}
