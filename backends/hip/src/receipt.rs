//! Receipts: words of pinned memory that a stream writes as it passes an event.
//!
//! While a stream captures, HIP will not query or wait for any event of that stream, even one from
//! before the capture. A receipt can be read, and waited for, at any time.

use std::collections::VecDeque;
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};
use std::sync::{Mutex, MutexGuard, PoisonError};

use streampool_pool::backend::DriverResult;

use crate::runtime::{Runtime, call};
use crate::sys::*;

const WORDS_AT_ONCE: usize = 512;

/// A word, and the value that it has once the stream has passed. Words only count up, so a copy of
/// a receipt stays true when the word is used again.
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    word: &'static AtomicU64,
    value: u64,
}

/// The last receipt of each word that no event has. The words are never freed.
#[derive(Default)]
pub(crate) struct Words(Mutex<VecDeque<Receipt>>);

impl Words {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Receipt>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn give_back(&self, receipt: Receipt) {
        self.lock().push_back(receipt);
    }

    /// A word with no write to come, which could overtake ours from another stream.
    fn take(&self) -> Option<Receipt> {
        let mut spare = self.lock();
        for _ in 0..spare.len().min(WORDS_AT_ONCE) {
            match spare.pop_front()? {
                receipt if receipt.is_written() => return Some(receipt),
                receipt => spare.push_back(receipt),
            }
        }
        None
    }
}

impl Runtime {
    fn new_words(&self) -> DriverResult<Receipt> {
        let (mut base, size) = (0, WORDS_AT_ONCE * size_of::<AtomicU64>());
        let flags = hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent;
        // SAFETY: the memory is that large, is zeroed first, and is never freed.
        let words: &[AtomicU64] = unsafe {
            self.relaxed(|| call!(self, hipHostMalloc(&mut base, size, flags)))?;
            let first =
                with_exposed_provenance_mut::<AtomicU64>(self.non_null("hipHostMalloc", base)?);
            first.write_bytes(0, WORDS_AT_ONCE);
            std::slice::from_raw_parts(first, WORDS_AT_ONCE)
        };
        let mut spare = self.words.lock();
        words[1..].iter().for_each(|word| spare.push_front(Receipt { word, value: 0 }));
        Ok(Receipt { word: &words[0], value: 0 })
    }
}

impl Receipt {
    /// Enqueues the write. The result must be [given back](Words::give_back) once.
    ///
    /// # Safety
    ///
    /// `stream` is live, and is not capturing.
    pub unsafe fn request(hip: &Runtime, stream: usize) -> DriverResult<Self> {
        let last = hip.words.take().map_or_else(|| hip.new_words(), Ok)?;
        let next = Self { value: last.value + 1, ..last };
        // SAFETY: the stream is live, and the word is pinned for good.
        unsafe { call!(hip, hipStreamWriteValue64(stream, next.word.as_ptr(), next.value, 0)) }
            .inspect_err(|_| hip.words.give_back(last))
            .map(|()| next)
    }

    pub fn is_written(self) -> bool {
        self.word.load(Acquire) >= self.value
    }

    /// Holds back later work on `stream` until the receipt is written.
    ///
    /// # Safety
    ///
    /// `stream` is live, and its device can wait for a value.
    pub unsafe fn hold_back(self, hip: &Runtime, stream: usize) -> DriverResult<()> {
        let (word, at_least) = (self.word.as_ptr(), hipStreamWaitValueGte);
        // SAFETY: the stream is live, and the word is pinned for good.
        unsafe { call!(hip, hipStreamWaitValue64(stream, word, self.value, at_least, u64::MAX)) }
    }
}
