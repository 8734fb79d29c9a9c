//! Streams, and what their handles mean.

use std::ffi::{c_int, c_uint};

use streampool_pool::backend::{Driver, Identity, RawEvent, RawQueue};

use super::captures::forbid_by_mode;
use super::contexts::{Context, current, green_context};
use super::state::*;

pub const LEGACY: RawQueue = RawQueue(1);
const PER_THREAD: RawQueue = RawQueue(2);
const NON_BLOCKING: c_uint = 1;

#[derive(Clone, Copy)]
pub struct Stream {
    pub raw: RawQueue,
    pub context: Context,
    /// Whether it is ordered with the legacy stream.
    pub blocking: bool,
}

/// The default streams are those of the current context.
pub fn stream(handle: usize) -> Outcome<Stream> {
    if handle > PER_THREAD.0 {
        let found = tables().streams.get(&handle).copied();
        return found.ok_or(refusal(CUDA_ERROR_INVALID_HANDLE, "no such stream"));
    }
    let (context, blocking) = (current()?, handle == PER_THREAD.0);
    let allowed = !blocking || context.green().is_none();
    require_or(allowed, CUDA_ERROR_INVALID_HANDLE, "a green context has no per-thread stream")?;
    Ok(Stream {
        raw: if blocking { PER_THREAD } else { context.default_stream },
        context,
        blocking,
    })
}

impl Stream {
    pub fn device(self) -> usize {
        self.context.device
    }

    /// A new event of the simulator's, after all work so far.
    pub unsafe fn mark(self) -> Outcome<RawEvent> {
        let (driver, event) = (driver(self.device()), driver(self.device()).create_event()?);
        driver.record(event, self.raw)?;
        Ok(event)
    }

    /// Whether its work has finished, after waiting for that if told to.
    pub unsafe fn finish(self, wait: bool) -> Outcome<bool> {
        let (driver, end) = (driver(self.device()), self.mark()?);
        if wait {
            driver.synchronize_event(end)?;
        }
        let done = driver.is_complete(end)?;
        driver.destroy_event(end)?;
        Ok(done)
    }
}

/// A stream whose progress the host may ask about.
fn for_host(handle: usize) -> Outcome<Stream> {
    let stream = stream(handle)?;
    stream.forbid_capturing()?;
    stream.admit_work()?;
    forbid_by_mode().map(|()| stream)
}

fn create(context: Context, flags: c_uint) -> Outcome<usize> {
    require(flags <= NON_BLOCKING, "unknown flags")?;
    let (device, blocking) = (context.device, flags != NON_BLOCKING);
    let raw =
        if blocking { sim().create_blocking_stream(device) } else { sim().create_stream(device) };
    tables().streams.insert(raw.0, Stream { raw, context, blocking });
    Ok(raw.0)
}

api! {
    fn cuStreamCreate(stream: *mut usize, flags: c_uint) {
        *stream = create(current()?, flags)?
    }

    fn cuGreenCtxStreamCreate(stream: *mut usize, green: usize, flags: c_uint, _priority: c_int) {
        require(flags == NON_BLOCKING, "a green context's streams are non-blocking")?;
        *stream = create(green_context(green)?, flags)?;
    }

    // The next stream gets the same handle.
    fn cuStreamDestroy_v2(handle: usize) {
        let found = tables().streams.remove(&handle);
        let stream = found.ok_or(refusal(CUDA_ERROR_INVALID_HANDLE, "no such stream"))?;
        driver(stream.device()).destroy_queue(stream.raw)?;
    }

    fn cuStreamGetCtx(handle: usize, context: *mut usize) {
        *context = stream(handle)?.context.handle
    }

    fn cuStreamGetCtx_v2(handle: usize, context: *mut usize, green: *mut usize) {
        let own = stream(handle)?.context;
        (*context, *green) = (own.family, own.green().unwrap_or(0));
    }

    fn cuStreamGetId(handle: usize, id: *mut u64) {
        let stream = stream(handle)?;
        stream.forbid_capturing()?;
        *id = match driver(stream.device()).identify_queue(stream.raw)? {
            Identity::Unique(id) => id,
            _ => u64::MAX - stream.device() as u64,
        };
    }

    fn cuStreamQuery(handle: usize) {
        ready(for_host(handle)?.finish(false)?)?
    }

    fn cuStreamSynchronize(handle: usize) {
        for_host(handle)?.finish(true)?;
    }
}
