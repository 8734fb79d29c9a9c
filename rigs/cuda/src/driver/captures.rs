//! Stream capture, and the calls that end one in error.

use std::cell::Cell;
use std::ffi::c_uint;
use std::thread::{self, ThreadId};

use cudarc::driver::sys::CUgraphNodeType;
use cudarc::driver::sys::CUstreamCaptureStatus::*;
use streampool_pool::backend::Captures;
use streampool_sim::CaptureMode;

use super::graphs::{self, Graph};
use super::state::*;
use super::streams::{LEGACY, Stream, stream};

const GLOBAL: c_uint = 0;
const RELAXED: c_uint = 2;

thread_local! {
    static MODE: Cell<c_uint> = const { Cell::new(GLOBAL) };
}

pub struct Capture {
    mode: c_uint,
    thread: ThreadId,
    valid: bool,
    /// The first began it.
    pub streams: Vec<Stream>,
    pub nodes: Vec<CUgraphNodeType>,
}

pub fn invalidate(id: u64, status: CUresult, rule: &'static str) -> Failure {
    tables().captures.entry(id).and_modify(|capture| capture.valid = false);
    refusal(status, rule)
}

/// Fails if there are such captures, and invalidates them.
fn forbid(status: CUresult, rule: &'static str, which: impl Fn(&Capture) -> bool) -> Outcome {
    let mut tables = tables();
    let hit = tables.captures.values_mut().filter(|capture| which(capture));
    require_or(hit.map(|capture| capture.valid = false).count() == 0, status, rule)
}

/// For the calls that `cuda.h` calls potentially unsafe, such as allocating or asking about work.
pub fn forbid_by_mode() -> Outcome {
    let (mode, me) = (MODE.get(), thread::current().id());
    forbid(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "needs relaxed mode during a capture", |it| {
        let own = it.thread == me && it.mode != RELAXED;
        mode != RELAXED && own || mode == GLOBAL && it.mode == GLOBAL
    })
}

/// For calls that cover a whole device, which no mode allows.
pub fn forbid_captures_on(device: usize) -> Outcome {
    forbid(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream of the device is capturing", |it| {
        it.streams.iter().any(|stream| stream.device() == device)
    })
}

impl Stream {
    /// Whether this is the legacy stream, and would wait for a stream in `capture`.
    fn waits_for(self, capture: &Capture) -> bool {
        let blocks = |other: &Stream| other.blocking && other.device() == self.device();
        self.raw == LEGACY && capture.streams.iter().any(blocks)
    }

    /// The capture that it is part of, and whether that is still valid.
    fn capture(self) -> Outcome<Option<(u64, bool)>> {
        let tables = tables();
        // SAFETY: the simulator checks handles.
        let id = unsafe { driver(self.device()).capture_id(self.raw) }?;
        Ok(id.map(|id| (id, tables.captures[&id].valid)))
    }

    /// Checks that it can take work, and gives the capture that the work will be part of.
    pub fn admit_work(self) -> Outcome<Option<u64>> {
        let rule = "the legacy stream would wait for a capturing one";
        forbid(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, rule, |capture| self.waits_for(capture))?;
        match self.capture()? {
            Some((_, false)) => Err(status(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)),
            capture => Ok(capture.map(|(id, _)| id)),
        }
    }

    pub fn forbid_capturing(self) -> Outcome {
        let Some((id, _)) = self.capture()? else { return Ok(()) };
        Err(invalidate(id, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing"))
    }

    /// Its `CUstreamCaptureStatus`, and the id of a valid capture. Asking disturbs nothing.
    fn capture_status(self) -> Outcome<(c_uint, Option<u64>)> {
        if tables().captures.values().any(|capture| self.waits_for(capture)) {
            return Err(status(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT));
        }
        Ok(match self.capture()? {
            None => (CU_STREAM_CAPTURE_STATUS_NONE as _, None),
            Some((id, true)) => (CU_STREAM_CAPTURE_STATUS_ACTIVE as _, Some(id)),
            Some((_, false)) => (CU_STREAM_CAPTURE_STATUS_INVALIDATED as _, None),
        })
    }
}

api! {
    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_uint) {
        require(*mode <= RELAXED, "unknown mode")?;
        *mode = MODE.replace(*mode);
    }

    fn cuStreamBeginCapture_v2(handle: usize, mode: c_uint) {
        let stream = stream(handle)?;
        require(mode <= RELAXED, "unknown mode")?;
        let unsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        require_or(stream.raw != LEGACY, unsupported, "the legacy stream cannot be captured")?;
        require_or(stream.capture()?.is_none(), CUDA_ERROR_ILLEGAL_STATE, "it is capturing")?;

        let (mut tables, driver) = (tables(), driver(stream.device()));
        // The simulator knows nothing of threads' modes, so it is left out of that rule.
        sim().begin_capture((stream.device(), stream.raw), CaptureMode::Relaxed);
        let id = driver.capture_id(stream.raw)?.expect("it has just begun");
        driver.on_graph_gone(stream.raw, Box::new(move || graphs::gone(id)))?;
        let (thread, streams) = (thread::current().id(), vec![stream]);
        tables
            .captures
            .insert(id, Capture { mode, thread, valid: true, streams, nodes: Vec::new() });
    }

    fn cuStreamEndCapture(handle: usize, graph: *mut usize) {
        *graph = 0;
        let stream = stream(handle)?;
        let (id, _) =
            stream.capture()?.ok_or(refusal(CUDA_ERROR_ILLEGAL_STATE, "not capturing"))?;
        let mut tables = tables();
        let Capture { mode, thread, streams, .. } = &tables.captures[&id];
        let began = streams[0].raw == stream.raw;
        require_or(began, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "another stream began it")?;
        let allowed = *mode == RELAXED || *thread == thread::current().id();
        require_or(allowed, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began it")?;

        let Capture { valid, nodes, .. } = tables.captures.remove(&id).expect("it was just read");
        let work = sim().end_capture((stream.device(), stream.raw));
        require_or(valid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the capture was invalidated")?;
        let work = work.ok_or(status(CUDA_ERROR_STREAM_CAPTURE_UNJOINED))?;
        *graph = tables.graphs.add(id, Graph { work, nodes });
    }

    fn cuStreamIsCapturing(handle: usize, status: *mut c_uint) {
        *status = stream(handle)?.capture_status()?.0;
    }

    fn cuStreamGetCaptureInfo_v2(
        handle: usize,
        status: *mut c_uint,
        id: *mut u64,
        graph: *mut usize,
        dependencies: *mut usize,
        count: *mut usize,
    ) {
        require(dependencies.is_null() && count.is_null(), "the rig keeps no dependencies")?;
        let capture;
        (*status, capture) = stream(handle)?.capture_status()?;
        if let (Some(capture), Some(id)) = (capture, id.as_mut()) {
            *id = capture;
        }
        if let (Some(capture), Some(graph)) = (capture, graph.as_mut()) {
            *graph = graphs::handle(capture);
        }
    }
}
