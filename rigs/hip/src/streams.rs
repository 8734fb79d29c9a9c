//! Streams, events, their work and their captures.

use std::ffi::{c_int, c_uint, c_void};

use cubecl_hip_sys::*;
use streampool_pool::backend::{Captures, Driver, Identity, Natives, RawEvent, RawQueue};
use streampool_pool::{DevicePtr, Order};
use streampool_rig_kit::UserObject;

use crate::state::*;
use crate::{sim, words};

/// AMD's runtime follows `hipStreamLegacy` as a pointer in several calls.
pub fn queue(stream: usize) -> Outcome<RawQueue> {
    require(stream != 1, "hipStreamLegacy is not safe to pass").map(|()| RawQueue(stream))
}

pub unsafe fn is_capturing(stream: usize) -> Outcome<bool> {
    let Some(device) = tables().streams.get(&stream).copied() else { return Ok(false) };
    Ok(sim().driver(device).capture_id(RawQueue(stream))?.is_some())
}

/// An event that the host may ask about. Its stream's capture counts even if it began later.
unsafe fn event_for_host(event: usize) -> Outcome<RawEvent> {
    require_relaxed()?;
    let (stream, _) = last_record(event)?;
    require(!is_capturing(stream)?, "ends the capture on the event's stream")?;
    Ok(RawEvent(event))
}

/// The stream of an event's last record, and whether that was captured. Asking takes its lock.
fn last_record(event: usize) -> Outcome<(usize, bool)> {
    let tables = tables();
    require(!tables.locked.contains(&event), "blocks behind another thread's hipEventSynchronize")?;
    Ok(tables.events.get(&event).map_or((0, false), |&(_, stream, captured)| (stream, captured)))
}

api! {
    fn hipStreamCreateWithFlags(stream: *mut usize, flags: c_uint) {
        require(flags == hipStreamNonBlocking, "the null stream would hold it up")?;
        *stream = driver().create_queue(Order::InOrder)?.0;
        tables().streams.insert(*stream, current());
    }

    fn hipStreamDestroy(stream: usize) {
        let device = tables().streams.remove(&stream).ok_or(Failure::Finding("no such stream"))?;
        let driver = sim().driver(device);
        let idle = driver.is_idle(RawQueue(stream))?;
        driver.destroy_queue(RawQueue(stream))?;
        require(idle, "waits for the stream's work")?;
    }

    fn hipStreamGetDevice(stream: usize, device: *mut c_int) {
        let gone = Failure::Status(hipError_t_hipErrorContextIsDestroyed);
        *device = *tables().streams.get(&stream).ok_or(gone)? as _;
    }

    fn hipStreamGetId(stream: usize, id: *mut u64) {
        *id = match driver().identify_queue(queue(stream)?)? {
            Identity::Unique(id) => id,
            _ => u64::MAX,
        };
    }

    fn hipStreamQuery(stream: usize) {
        require_relaxed()?;
        require(!is_capturing(stream)?, "ends the stream's capture")?;
        ready(driver().is_idle(queue(stream)?)?)?;
    }

    fn hipStreamWaitEvent(stream: usize, event: usize, flags: c_uint) {
        require(flags == 0, "flags must be 0")?;
        let (source, captured) = last_record(event)?;
        if !captured && is_capturing(source)? {
            words::may_be_read(source);
            return Err(Failure::Status(hipError_t_hipErrorStreamCaptureIsolation));
        }
        driver().wait(queue(stream)?, RawEvent(event))?;
    }

    fn hipEventCreateWithFlags(event: *mut usize, flags: c_uint) {
        require(flags == hipEventDisableTiming, "timing is slow, and other flags weaken it")?;
        *event = driver().create_event()?.0;
        tables().events.insert(*event, (current(), 0, false));
    }

    fn hipEventDestroy(event: usize) {
        let (device, ..) = tables().events.remove(&event).ok_or(Failure::Finding("no such event"))?;
        sim().driver(device).destroy_event(RawEvent(event))?;
    }

    fn hipEventRecord(event: usize, stream: usize) {
        driver().record(RawEvent(event), queue(stream)?)?;
        let captured = is_capturing(stream)?;
        tables().events.insert(event, (current(), stream, captured));
    }

    fn hipEventQuery(event: usize) { ready(driver().is_complete(event_for_host(event)?)?)? }

    fn hipEventSynchronize(event: usize) {
        let raw = event_for_host(event)?;
        tables().locked.insert(event);
        let waited = driver().synchronize_event(raw);
        tables().locked.remove(&event);
        waited?;
    }

    fn hipMemsetAsync(dst: DevicePtr, value: c_int, len: usize, stream: usize) {
        require((0..=255).contains(&value), "not a byte")?;
        driver().fill(queue(stream)?, dst, value as u8, len)?;
    }

    fn hipMemcpyAsync(dst: DevicePtr, src: DevicePtr, len: usize, kind: c_uint, stream: usize) {
        require(kind == hipMemcpyKind_hipMemcpyDefault, "the direction must be left to HIP")?;
        let (driver, queue) = (driver(), queue(stream)?);
        match (driver.query(dst)?, driver.query(src)?) {
            (Some(_), None) => driver.upload(queue, dst, src.as_ptr(), len)?,
            (None, Some(_)) => driver.download(queue, dst.as_ptr(), src, len)?,
            _ => driver.copy(queue, dst, src, len)?,
        }
    }

    fn hipStreamGetCaptureInfo_v2(
        stream: usize,
        status: *mut hipStreamCaptureStatus,
        id: *mut u64,
        graph: *mut usize,
        nodes: *mut usize,
        count: *mut usize,
    ) {
        require(nodes.is_null() && count.is_null(), "the rig has no nodes")?;
        *status = hipStreamCaptureStatus_hipStreamCaptureStatusNone;
        if let Some(capture) = driver().capture_id(queue(stream)?)? {
            *status = hipStreamCaptureStatus_hipStreamCaptureStatusActive;
            (*id, *graph) = (capture, !capture as usize);
            tables().graphs.insert(*graph, stream);
            words::may_be_read(stream);
        }
    }

    fn hipUserObjectCreate(
        object: *mut *mut UserObject,
        data: usize,
        destroy: unsafe extern "C" fn(*mut c_void),
        references: c_uint,
        flags: c_uint,
    ) {
        let expected = (1, hipUserObjectFlags_hipUserObjectNoDestructorSync);
        require((references, flags) == expected, "bad count or flags")?;
        *object = Box::into_raw(Box::new(UserObject::new(data, destroy)));
    }

    fn hipUserObjectRelease(object: *mut UserObject, count: c_uint) {
        require(count == 1, "bad count")?;
        Box::from_raw(object).destroy();
    }

    fn hipGraphRetainUserObject(graph: usize, object: *mut UserObject, count: c_uint, flags: c_uint) {
        let expected = (1, hipUserObjectRetainFlags_hipGraphUserObjectMove);
        require((count, flags) == expected, "bad count or flags")?;
        let stream = *tables().graphs.get(&graph).ok_or(Failure::Finding("no such graph"))?;
        let object = object as usize;
        let gone = move || Box::from_raw(object as *mut UserObject).destroy();
        driver().on_graph_gone(RawQueue(stream), Box::new(gone))?;
    }
}
