//! Holding memory in place: pins, and the memory of captured graphs.

use std::ffi::c_void;

use streampool::{Capture, DevicePtr, GraphMemory, Pin};

use crate::args::{cleared, give, need, take};
use crate::device::streampool_device_t;
use crate::lookup::pool_of;
use crate::queue::streampool_queue_t;
use crate::status::{boundary, streampool_status_t};

/// Keeps a block's pages or slab at their addresses, through trims and moves.
pub struct streampool_pin_t {
    _pin: Pin,
}

/// Pins the block that holds `ptr`, as NCCL and RDMA registrations need. The block can still be
/// freed, and its addresses reused.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_pin_create(
    device: Option<&streampool_device_t>,
    ptr: *const c_void,
    pin: Option<&mut *mut streampool_pin_t>,
) -> streampool_status_t {
    boundary(|| {
        let pin = cleared(pin);
        need!(device, pin);
        let ptr = DevicePtr::from_ptr(ptr);
        *pin = give(streampool_pin_t { _pin: pool_of(device, ptr)?.pin(ptr)? });
        Ok(())
    })
}

/// Ends a pin, before or after its block's free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_pin_destroy(pin: *mut streampool_pin_t) -> streampool_status_t {
    // SAFETY: the handle came from `give`.
    boundary(|| unsafe { take(pin, "pin") }.map(drop))
}

/// Owns what is allocated or freed in a graph capture, in any pool of one device, so that those
/// addresses stay valid for every replay. Graphs that share one reuse each other's freed blocks:
/// replay them one at a time, in the order of their capture.
pub struct streampool_graph_memory_t(GraphMemory);

/// An announced capture.
pub struct streampool_capture_t {
    _capture: Capture,
}

/// Makes memory for graphs on a device. It holds nothing yet. Captures on bare streams need none.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_graph_memory_create(
    device: Option<&streampool_device_t>,
    memory: Option<&mut *mut streampool_graph_memory_t>,
) -> streampool_status_t {
    boundary(|| {
        let memory = cleared(memory);
        need!(device, memory);
        *memory = give(streampool_graph_memory_t(GraphMemory::new(&device.device)));
        Ok(())
    })
}

/// Lets the memory go after the work now on `queue`, where the last replay has been put. Does not
/// wait. Its graphs must not be replayed afterwards, but it can serve new captures.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_graph_memory_release(
    memory: Option<&streampool_graph_memory_t>,
    queue: Option<&streampool_queue_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(memory, queue);
        Ok(memory.0.release(queue.on())?)
    })
}

/// Destroys the handle, and releases what it still holds after all work now on the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_graph_memory_destroy(
    memory: *mut streampool_graph_memory_t,
) -> streampool_status_t {
    // SAFETY: the handle came from `give`.
    boundary(|| unsafe { take(memory, "memory") }.map(drop))
}

/// Announces a capture on a registered queue. Call it before the vendor's call that begins the
/// capture. Other queues and threads carry on.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_capture_announce(
    memory: Option<&streampool_graph_memory_t>,
    queue: Option<&streampool_queue_t>,
    capture: Option<&mut *mut streampool_capture_t>,
) -> streampool_status_t {
    boundary(|| {
        let capture = cleared(capture);
        need!(memory, queue, capture);
        *capture = give(streampool_capture_t { _capture: memory.0.announce(queue.registered()?)? });
        Ok(())
    })
}

/// Ends the announcement and destroys its handle, after the vendor's call that ends the capture.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_capture_end(
    capture: *mut streampool_capture_t,
) -> streampool_status_t {
    // SAFETY: the handle came from `give`.
    boundary(|| unsafe { take(capture, "capture") }.map(drop))
}
