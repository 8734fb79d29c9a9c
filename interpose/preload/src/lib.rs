//! `libstreampool_preload.so`, which stands before the driver and the C library in a process.
//!
//! A program that is linked to the driver binds to the functions here. Any other, and so every copy
//! of the CUDA runtime, finds the driver's through `dlsym`.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::atomic::AtomicUsize;

use streampool_interpose::{IpcHandle, PoolProperties, with_calls};

/// Tells every copy of streampool in the process that all calls to the driver are seen.
#[unsafe(no_mangle)]
extern "C" fn streampool_is_preloaded() {}

// A jump keeps the caller's return address, from which `dlsym` learns where to search.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    cfg_select! {
        target_arch = "x86_64" => std::arch::naked_asm!("jmp {}", sym streampool_interpose::dlsym),
        target_arch = "aarch64" => std::arch::naked_asm!("b {}", sym streampool_interpose::dlsym),
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = streampool_interpose::prepare;

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = streampool_interpose::warn_if_nothing_was_caught;

macro_rules! export {
    ($($symbol:ident $since:literal ($($arg:ident: $type:ty),*) => $_body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($arg: $type),*) -> c_uint {
            static KNOWN: AtomicUsize = AtomicUsize::new(0);
            type Function = unsafe extern "C" fn($($type),*) -> c_uint;
            let found = streampool_interpose::remembered(&KNOWN, || {
                streampool_interpose::replacement(concat!(stringify!($symbol), "\0"))
            });
            // SAFETY: the replacement comes from the same list, and the caller keeps `cuda.h`'s rules.
            unsafe { std::mem::transmute::<usize, Function>(found)($($arg),*) }
        }
    )*};
}

with_calls!(export);
