//! Streams that wait for the host, on a word of pinned memory. Opening one is a plain store, so no
//! lock of the driver's can hold it up.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUstreamWaitValue_flags};
use streampool_pool::backend::{DriverResult, GateOpener, RawQueue};

use crate::driver::CudaDriver;
use crate::status::cu;

const WORDS_AT_ONCE: usize = 1024;

/// The words with no closed gate. They only count up, so one can be used again while a stream has
/// yet to pass its last gate. They are never freed.
fn spare() -> MutexGuard<'static, Vec<&'static AtomicU32>> {
    static SPARE: Mutex<Vec<&AtomicU32>> = Mutex::new(Vec::new());
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl CudaDriver {
    fn word(&self) -> DriverResult<&'static AtomicU32> {
        if let Some(word) = spare().pop() {
            return Ok(word);
        }
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let (mut memory, size) = (null_mut(), WORDS_AT_ONCE * size_of::<AtomicU32>());
        // SAFETY: the memory is that large, is zeroed first, and is never freed.
        let words: &[AtomicU32] = unsafe {
            self.context.enter_relaxed(|| cu!(cuMemHostAlloc(&mut memory, size, flags)))?;
            memory.cast::<u8>().write_bytes(0, size);
            std::slice::from_raw_parts(memory.cast(), WORDS_AT_ONCE)
        };
        spare().extend(&words[1..]);
        Ok(&words[0])
    }

    /// # Safety
    ///
    /// `queue` is live.
    pub(crate) unsafe fn close_gate(&self, queue: RawQueue) -> DriverResult<GateOpener> {
        let word = self.word()?;
        let (at, next) = (word.as_ptr().addr() as _, word.load(Ordering::Relaxed).wrapping_add(1));
        // The driver compares as sequence numbers, so the count may wrap.
        let reached = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as _;
        // SAFETY: the stream is live, and with unified addressing the device can read the word.
        self.enter_stream(queue, |on| unsafe {
            cu!(cuStreamWaitValue32_v2(on, at, next, reached))
        })
        .inspect_err(|_| spare().push(word))?;
        Ok(Box::new(move || {
            word.store(next, Ordering::SeqCst);
            spare().push(word);
            Ok(())
        }))
    }
}
