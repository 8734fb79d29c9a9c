//! Closures as the host's kernels.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver};
use std::{slice, thread};

use streampool_pool::backend::RawQueue;
use streampool_pool::{Buffer, Device, Error, Misuse, Order, Queue, Result};

use crate::driver::HostDriver;

/// A launched closure. Dropping this neither waits for it nor cancels it.
#[derive(Debug)]
pub struct Task<T>(Receiver<thread::Result<T>>);

impl<T> Task<T> {
    /// Blocks until the closure has run, and gives its value or what it panicked with.
    pub fn join(self) -> thread::Result<T> {
        self.0.recv().unwrap_or_else(|lost| Err(Box::new(lost)))
    }
}

/// Enqueues `work` on a host queue. If it panics, the queue carries on.
///
/// The closure may allocate and free, but must not wait for its own queue or for later work.
pub fn launch<T: Send + 'static>(
    queue: &Queue,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<Task<T>> {
    // SAFETY: a queue's handle is live.
    unsafe { launch_bare(queue.device(), queue.raw(), work) }
}

/// Enqueues `work`, which gets the buffers' bytes in queue order.
///
/// Each buffer first moves to `queue`, as with [`Buffer::move_to`]. Whatever is done to it next,
/// dropping it included, takes effect after the closure. An exported buffer is refused, since
/// another process may write it. The bytes cannot leave the closure:
///
/// ```compile_fail
/// # fn f(queue: &streampool_pool::Queue, buffer: &mut streampool_pool::Buffer) {
/// let task = streampool_host::launch_with(queue, [buffer], |[bytes]| bytes);
/// # }
/// ```
pub fn launch_with<T: Send + 'static, const N: usize>(
    queue: &Queue,
    mut buffers: [&mut Buffer; N],
    work: impl FnOnce([&mut [u8]; N]) -> T + Send + 'static,
) -> Result<Task<T>> {
    host_driver(queue.device())?;
    if let Some(exported) = buffers.iter().find(|buffer| buffer.is_exported()) {
        return Err(Misuse::Exported(exported.ptr()).into());
    }
    buffers.iter_mut().try_for_each(|buffer| buffer.move_to(queue))?;
    let ranges = buffers.map(|buffer| (buffer.ptr(), buffer.size()));
    // Later uses of a buffer order themselves in the same way.
    if queue.order() == Order::OutOfOrder {
        queue.wait(&queue.record()?)?;
    }
    launch(queue, move || {
        work(ranges.map(|(ptr, len)| match len {
            0 => &mut [][..],
            // SAFETY: the buffers are distinct, initialised host memory. Every safe use of one, and
            // its free, is ordered on its queue, and so is not running now. None of that depends
            // on a destructor: a forgotten buffer is never freed.
            _ => unsafe { slice::from_raw_parts_mut(ptr.as_ptr(), len) },
        }))
    })
}

/// As [`launch`], on a bare handle or a default queue's.
///
/// # Safety
///
/// `queue` is a live queue of `device`.
pub unsafe fn launch_bare<T: Send + 'static>(
    device: &Device,
    queue: RawQueue,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<Task<T>> {
    let (result, task) = mpsc::sync_channel(1);
    let job = move || drop(result.send(panic::catch_unwind(AssertUnwindSafe(work))));
    // SAFETY: as the caller promises.
    unsafe { host_driver(device)?.run(queue, job) }?;
    Ok(Task(task))
}

fn host_driver(device: &Device) -> Result<&HostDriver> {
    let driver = device.driver::<HostDriver>().ok_or_else(|| {
        let platform = device.platform();
        Error::Unsupported(format!("closures run on host queues, not on {}", platform.name()))
    })?;
    driver.claim().map_err(|_| Error::Forked)?;
    Ok(driver)
}
