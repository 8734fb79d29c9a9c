//! Announcing the program's graph captures, so that the pool does nothing to end one.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use streampool_pool::backend::RawQueue;
use streampool_pool::internal::DeviceInternals;
use streampool_pool::{Capture, GraphMemory, Result};

use crate::driver::{self, ask};
use crate::gpu::{Gpu, lock};
use crate::loader::is_preloaded;
use crate::status::{Outcome, status_of};
use crate::streams::PER_THREAD;

/// The stream that began a capture. The thread tells per-thread streams apart.
type Origin = (usize, Option<libc::pthread_t>);

struct Open {
    origins: Vec<Origin>,
    /// One for each device, since a stream of any may join.
    announcements: Vec<(&'static Gpu, Capture)>,
}

static OPEN: Mutex<Open> = Mutex::new(Open { origins: Vec::new(), announcements: Vec::new() });
static ANY_OPEN: AtomicBool = AtomicBool::new(false);

fn origin(stream: usize) -> Origin {
    // SAFETY: it has no preconditions.
    (stream, (stream == PER_THREAD).then(|| unsafe { libc::pthread_self() }))
}

impl Open {
    /// Makes the announcements agree with the origins.
    fn settle(&mut self) -> Result<()> {
        ANY_OPEN.store(!self.origins.is_empty(), SeqCst);
        if self.origins.is_empty() {
            self.announcements.clear();
            return Ok(());
        }
        for gpu in Gpu::started() {
            if !self.announcements.iter().any(|(told, _)| std::ptr::eq(*told, gpu)) {
                // The legacy stream is never captured, so this takes on nobody's blocks.
                self.announcements
                    .push((gpu, GraphMemory::new(&gpu.device).announce(&gpu.legacy)?));
            }
        }
        Ok(())
    }

    fn close(&mut self, stream: usize) -> Outcome {
        if let Some(index) = self.origins.iter().position(|&it| it == origin(stream)) {
            self.origins.swap_remove(index);
        }
        self.settle().map_err(status_of)
    }
}

#[inline]
pub(crate) fn any_open() -> bool {
    ANY_OPEN.load(SeqCst)
}

/// Whether work on `stream` would be captured, or would end a capture in error.
#[inline]
pub(crate) unsafe fn involve(stream: usize) -> bool {
    (any_open() || !is_preloaded()) && ask(|to| driver::cuStreamIsCapturing(stream, to)) != Ok(0)
}

/// Tells a device that was started during a capture.
pub(crate) fn tell_newcomers() -> Result<()> {
    lock(&OPEN).settle()
}

pub(crate) fn begin(stream: usize, begin: impl FnOnce() -> Outcome) -> Outcome {
    Gpu::started().try_for_each(Gpu::revive)?;
    let mut open = lock(&OPEN);
    open.origins.push(origin(stream));
    let begun = open.settle().map_err(status_of).and_then(|()| begin());
    begun.or_else(|status| open.close(stream).and(Err(status)))
}

pub(crate) unsafe fn end(stream: usize, graph: *mut usize) -> Outcome {
    // A library in this process may have allocated in it from the pool, which learns of the end
    // by seeing the stream outside it.
    let show = || {
        let device = driver::context_of(stream).map(|context| {
            Gpu::started().find(|gpu| gpu.primary == context).map(|gpu| &gpu.device)
        });
        device.ok().flatten().map(|device| device.identify(RawQueue(stream)))
    };
    let mut open = lock(&OPEN);
    let ended = driver::cuStreamEndCapture(stream, graph);
    // Some failures end the capture, and others leave it open.
    if ended.is_ok() || ask(|to| driver::cuStreamIsCapturing(stream, to)) == Ok(0) {
        show();
        open.close(stream)?;
    }
    ended
}

/// A capture ends with the stream that began it.
pub(crate) fn destroying(stream: usize, destroy: impl FnOnce() -> Outcome) -> Outcome {
    if !any_open() {
        return destroy();
    }
    let mut open = lock(&OPEN);
    destroy().and_then(|()| open.close(stream))
}
