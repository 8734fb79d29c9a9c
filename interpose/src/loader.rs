//! Questions to the dynamic loader.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

pub(crate) const DRIVER: &CStr = c"libcuda.so.1";
/// The C library, or the Python module that stands in for it.
pub(crate) const OUR_LIBRARY: &CStr = c"libstreampool.so";

/// What `find` gives, which is asked again while that is 0.
///
/// Racing threads each ask. Waiting for one could deadlock, since the waiter may be a library's
/// constructor, which holds the loader's lock.
#[inline]
pub fn remembered(known: &AtomicUsize, find: impl FnOnce() -> usize) -> usize {
    let mut found = known.load(Ordering::Acquire);
    if found == 0 {
        found = find();
        known.store(found, Ordering::Release);
    }
    found
}

/// The address of the C library's `dlsym`, or of the next library's that replaces it.
pub(crate) fn real_dlsym() -> usize {
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    remembered(&KNOWN, || {
        // Since it moved into libc, and before that on x86-64 and on Arm.
        let versions = [c"GLIBC_2.34", c"GLIBC_2.2.5", c"GLIBC_2.17"].into_iter();
        // SAFETY: both are strings.
        let find = |version: &CStr| unsafe {
            libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), version.as_ptr()).addr()
        };
        versions.map(find).find(|&found| found != 0).expect("the C library is glibc")
    })
}

pub(crate) unsafe fn symbol(handle: *mut c_void, name: *const c_char) -> usize {
    type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> usize;
    std::mem::transmute::<usize, Dlsym>(real_dlsym())(handle, name)
}

/// A symbol of a library that is loaded already, and that then stays loaded; or 0.
pub(crate) fn in_loaded(library: &CStr, name: &CStr) -> usize {
    // SAFETY: both are strings, and nothing is loaded.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let found = if handle.is_null() { 0 } else { symbol(handle, name.as_ptr()) };
        // A failure here is none of the program's.
        libc::dlerror();
        found
    }
}

/// `name` ends with a zero byte.
#[cold]
pub(crate) fn in_driver(name: &str) -> usize {
    in_loaded(DRIVER, CStr::from_bytes_with_nul(name.as_bytes()).expect("it is a C string"))
}

/// Where the library or program that holds `address` begins.
pub(crate) fn object_at(address: usize) -> Option<usize> {
    // SAFETY: the loader writes only to `info`, for which zeros are valid.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address as _, &mut info) != 0).then(|| info.dli_fbase.addr())
    }
}

/// Whether every call to the driver comes to us, and not just one library's.
pub fn is_preloaded() -> bool {
    const NO: usize = 1;
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: the name is a string.
    let find = || unsafe {
        let found = symbol(libc::RTLD_DEFAULT, c"streampool_is_preloaded".as_ptr());
        libc::dlerror();
        found.max(NO)
    };
    remembered(&KNOWN, find) != NO
}

/// For the start of a process. Once the driver has its threads, this takes some 10 ms.
pub extern "C" fn prepare() {
    streampool_pool::internal::prepare_locks();
}
