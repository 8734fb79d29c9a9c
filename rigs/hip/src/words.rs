//! Words of coherent host memory, which streams write and wait for.

use std::ffi::c_uint;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use cubecl_hip_sys::*;
use streampool_pool::DevicePtr;

use crate::state::*;
use crate::streams::queue;
use crate::{PLAIN, sim};

/// They last as long as the process, so the simulator, which looks for leaks, does not have them.
pub fn alloc(size: usize) -> Outcome<DevicePtr> {
    require_relaxed()?;
    let words = Vec::from_iter((0..size / 8).map(|_| AtomicU64::new(u64::MAX))).leak();
    tables().words.extend(words.iter().map(|word| (word.as_ptr().expose_provenance(), None)));
    Ok(DevicePtr::from_ptr(words.as_ptr()))
}

/// The checker cannot see the host read a word. It is told when a caller has reason to, which is on
/// finding that the stream is capturing.
pub fn may_be_read(stream: usize) {
    let tables = tables();
    let writes = tables.words.values().flatten().filter(|(writer, ..)| *writer == stream);
    writes.for_each(|(.., store)| sim().read_word(store));
}

api! {
    fn hipStreamWriteValue64(stream: usize, word: *mut u64, value: u64, flags: c_uint) {
        let mut tables = tables();
        let last =
            tables.words.get_mut(&word.addr()).ok_or(Failure::Finding("not a coherent word"))?;
        let word = AtomicU64::from_ptr(word);
        let settled = last.as_ref().is_none_or(|&(_, value, _)| word.load(SeqCst) == value);
        require(flags == 0 && settled, "bad flags, or an earlier write may land after this one")?;
        *last = Some((stream, value, sim().write_word((current(), queue(stream)?), word, value)?));
    }

    fn hipStreamWaitValue64(stream: usize, word: usize, value: u64, flags: c_uint, mask: u64) {
        require(current() != PLAIN, "the device cannot wait for a value")?;
        require((flags, mask) == (hipStreamWaitValueGte, u64::MAX), "the rig has no such wait")?;
        let tables = tables();
        let write = tables.words.get(&word).and_then(Option::as_ref).filter(|it| it.1 == value);
        let (.., store) = write.ok_or(Failure::Finding("no stream is to write that value"))?;
        sim().wait_for_word((current(), queue(stream)?), store)?;
    }
}
