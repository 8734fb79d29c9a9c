//! Handing out the replacements to those who look the driver's functions up by name.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::calls::{CALLS, Call};
use crate::driver::{self, ask};
use crate::loader::{self, OUR_LIBRARY, in_driver, in_loaded, object_at, remembered};
use crate::status::{DEINITIALIZED, say, say_once};

const RELEASE: &str = concat!(env!("CARGO_PKG_VERSION"), "\0");
const ENTRY: &CStr = c"streampool_interpose";
/// The newest CUDA whose calls are listed.
const NEWEST_VERSION: c_int = 13000;
const PER_THREAD_DEFAULT_STREAM: u64 = 2;

/// Whether anything has reached the driver by way of us.
static CAUGHT: AtomicBool = AtomicBool::new(false);

/// The replacement for `symbol` that works on this copy's pools, or 0 for another `release`.
pub unsafe extern "C" fn own_replacement(release: *const c_char, symbol: *const c_char) -> usize {
    let same = CStr::from_ptr(release).to_bytes_with_nul() == RELEASE.as_bytes();
    let call = Call::named(CStr::from_ptr(symbol).to_bytes()).filter(|_| same);
    call.map_or(0, |call| call.replacement as usize)
}

/// The replacement for `symbol`, which ends with a zero byte. If the process has the C library or
/// the Python module by the first call, all are that one's, so that there is one pool.
pub fn replacement(symbol: &str) -> usize {
    type Entry = unsafe extern "C" fn(*const c_char, *const c_char) -> usize;
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: each entry has that type, and is given two strings.
    let through = |entry: usize| unsafe {
        std::mem::transmute::<usize, Entry>(entry)(RELEASE.as_ptr().cast(), symbol.as_ptr().cast())
    };
    CAUGHT.store(true, Relaxed);
    through(remembered(&KNOWN, || match in_loaded(OUR_LIBRARY, ENTRY) {
        theirs if theirs != 0 && through(theirs) != 0 => theirs,
        _ => own_replacement as Entry as usize,
    }))
}

/// As the C library's, but with the replacements in place of the driver's functions.
///
/// It ends in a jump, since `RTLD_NEXT` and `RTLD_DEFAULT` go by the return address. That address is
/// also passed as a third argument.
#[unsafe(naked)]
pub unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    cfg_select! {
        target_arch = "x86_64" => naked_asm!(
            "push rdi",
            "push rsi",
            "push rax", // Aligns the stack.
            "call {}",
            "pop rsi",
            "pop rsi",
            "pop rdi",
            "mov rdx, [rsp]",
            "jmp rax",
            sym choose_dlsym,
        ),
        target_arch = "aarch64" => naked_asm!(
            "stp x29, x30, [sp, #-32]!",
            "stp x0, x1, [sp, #16]",
            "bl {}",
            "mov x16, x0",
            "ldp x0, x1, [sp, #16]",
            "ldp x29, x30, [sp], #32",
            "mov x2, x30",
            "br x16",
            sym choose_dlsym,
        ),
        _ => naked_asm!("/* The driver exists for no other processor. */"),
    }
}

unsafe extern "C" fn choose_dlsym(handle: *mut c_void, name: *const c_char) -> usize {
    let name = CStr::from_ptr(name).to_bytes();
    let call = name.starts_with(b"cu").then(|| Call::named(name)).flatten();
    // A search of the whole process meets the preloaded function, which is right if there is a driver.
    let is_search = [libc::RTLD_DEFAULT, libc::RTLD_NEXT].contains(&handle);
    match call {
        Some(call) if !is_search || in_driver(call.symbol) == 0 => find_call as *const () as usize,
        _ => loader::real_dlsym(),
    }
}

unsafe extern "C" fn find_call(handle: *mut c_void, name: *const c_char, caller: usize) -> usize {
    let call = Call::named(CStr::from_ptr(name).to_bytes()).expect("it was chosen for that");
    let (real, here) = (in_driver(call.symbol), find_call as *const () as usize);
    // The pool's back end needs the real ones, and the driver may ask for its own.
    let insiders = [here, in_loaded(OUR_LIBRARY, ENTRY), real].map(object_at);
    let is_insider = object_at(caller).is_some_and(|object| insiders.contains(&Some(object)));
    let found = loader::symbol(handle, name);
    if found != 0 && found == real {
        CAUGHT.store(true, Relaxed);
        return if is_insider { real } else { replacement(call.symbol) };
    }
    if found != 0 && real == 0 && object_at(found) == object_at(here) {
        // With no driver, the program must not find what was preloaded.
        return loader::symbol(libc::RTLD_NEXT, name);
    }
    found
}

/// Changes what `cuGetProcAddress` has `found`, if there is a replacement for that version.
pub(crate) unsafe fn replace_entry_point(
    name: *const c_char,
    found: *mut usize,
    version: c_int,
    flags: u64,
) {
    let (wanted, per_thread) = (CStr::from_ptr(name), flags & PER_THREAD_DEFAULT_STREAM != 0);
    let fits = |call: &&Call| {
        call.name().as_bytes() == wanted.to_bytes()
            && call.since <= version
            && (per_thread || !call.is_per_thread())
    };
    let call = CALLS.iter().filter(fits).max_by_key(|call| (call.since, call.is_per_thread()));
    let Some(call) = call.filter(|_| *found != 0) else { return };
    let listed = |to| driver::cuGetProcAddress_v2(name, to, NEWEST_VERSION, flags, &mut 0);
    if version > NEWEST_VERSION && ask(listed) != Ok(*found) {
        // Its arguments may differ. A runtime looks up all calls, so this one may never be made.
        let name = call.name();
        return say(format_args!("{name} of CUDA {version} is new to us, and bypasses the pool"));
    }
    *found = call.replacement as usize;
}

/// For the end of the process.
pub extern "C" fn warn_if_nothing_was_caught() {
    if CAUGHT.load(Relaxed) {
        return;
    }
    // SAFETY: the driver, if it is loaded, writes only to the count.
    if let Ok(_) | Err(DEINITIALIZED) = ask(|count| unsafe { driver::cuDeviceGetCount(count) }) {
        say_once!(
            "this process used CUDA, but none of its calls was caught, so it did not use the pool"
        );
    }
}

/// Whether nothing but the replacements can use this copy's pools.
pub(crate) fn is_only_copy() -> bool {
    object_at(in_loaded(OUR_LIBRARY, ENTRY)) != object_at(is_only_copy as *const () as usize)
}
