//! A memory barrier in two halves: one that is free, and one that pays for both.
//!
//! [`light`] in one thread and [`heavy`] in another act as a sequentially consistent fence in each.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence, fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

static AVAILABLE: AtomicBool = AtomicBool::new(false);

/// Asks the kernel for the heavy half. That can take milliseconds, so no allocation does it.
pub fn prepare() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| AVAILABLE.store(register_and_run(), Ordering::Relaxed));
}

fn register_and_run() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
        && membarrier(MembarrierCommand::PrivateExpedited).is_ok()
}

/// Whether anything new may come to rely on [`heavy`].
pub(super) fn is_available() -> bool {
    AVAILABLE.load(Ordering::Relaxed)
}

#[inline(always)]
pub(super) fn light() {
    compiler_fence(Ordering::SeqCst);
}

/// Makes every running thread of the process pass a fence.
pub(super) fn heavy() {
    fence(Ordering::SeqCst);
    // Some kernels forget the registration at a fork.
    if membarrier(MembarrierCommand::PrivateExpedited).is_err() && !register_and_run() {
        // A sandbox has since forbidden the call. Processors hold a store back for microseconds at
        // most, so time does the same, once for each lock that still has a favourite.
        AVAILABLE.store(false, Ordering::Relaxed);
        std::thread::sleep(Duration::from_millis(20));
    }
    fence(Ordering::SeqCst);
}

/// A multiple of 8, above 0, that no other running thread has.
#[inline(always)]
pub(super) fn this_thread() -> usize {
    let thread: usize;
    // SAFETY: the ABI keeps the thread's own pointer there. `pthread_self` would cost a call.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) thread, options(nostack, nomem, pure, preserves_flags));
    }
    // SAFETY: it has no preconditions.
    #[cfg(not(target_arch = "x86_64"))]
    unsafe {
        thread = libc::pthread_self() as usize;
    }
    thread
}
