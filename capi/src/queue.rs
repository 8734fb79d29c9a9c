//! Queue handles: registered queues, bare streams and no queue.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use streampool::backend::RawQueue;
use streampool::{On, Order, Ownership, Queue, QueueOptions};

use crate::args::{choose, cleared, give, lend, need, read_options, take};
use crate::device::streampool_device_t;
use crate::status::{Failure, Outcome, boundary, streampool_status_t};

/// What a call is ordered on. It is one of:
///
/// - a registered queue, which is the fastest, as a pair on it makes no driver call;
/// - a bare stream, from `streampool_queue_bare`;
/// - no queue, from `streampool_no_queue`.
pub struct streampool_queue_t {
    pub(crate) device: &'static streampool_device_t,
    target: Target,
}

enum Target {
    Registered(Queue),
    Bare(RawQueue),
    NoQueue,
}

impl streampool_queue_t {
    pub(crate) fn new(device: &streampool_device_t, queue: Queue) -> Self {
        Self { device: device.forever(), target: Target::Registered(queue) }
    }

    pub(crate) fn none(device: &'static streampool_device_t) -> Self {
        Self { device, target: Target::NoQueue }
    }

    /// `stream` is alive whenever the value is used.
    #[inline]
    pub(crate) unsafe fn bare(device: &'static streampool_device_t, stream: *mut c_void) -> Self {
        Self { device, target: Target::Bare(RawQueue(stream.expose_provenance())) }
    }

    #[inline]
    pub(crate) fn on(&self) -> On<'_> {
        match &self.target {
            Target::Registered(queue) => On::queue(queue),
            // SAFETY: promised to `bare`.
            Target::Bare(raw) => unsafe { On::bare(&self.device.device, *raw) },
            Target::NoQueue => On::no_queue(),
        }
    }

    pub(crate) fn as_registered(&self) -> Option<&Queue> {
        match &self.target {
            Target::Registered(queue) => Some(queue),
            _ => None,
        }
    }

    pub(crate) fn registered(&self) -> Outcome<&Queue> {
        self.as_registered().ok_or_else(|| Failure::invalid("this call needs a registered queue"))
    }
}

/// Whether a queue runs its work in the order of submission.
#[repr(i32)]
pub enum streampool_order_t {
    /// In order for a new queue, and what the driver says for a wrapped one.
    STREAMPOOL_ORDER_DEFAULT = 0,
    /// Each piece of work starts after the one before has finished.
    STREAMPOOL_IN_ORDER = 1,
    /// Only events order work.
    STREAMPOOL_OUT_OF_ORDER = 2,
}

/// Who destroys a wrapped handle.
#[repr(i32)]
pub enum streampool_ownership_t {
    /// The caller does, after the wrapper is gone.
    STREAMPOOL_BORROWED = 0,
    /// The wrapper does, when it is destroyed.
    STREAMPOOL_OWNED = 1,
}

pub(crate) fn ownership_from_c(value: &MaybeUninit<streampool_ownership_t>) -> Outcome<Ownership> {
    choose(value, &[Ownership::Borrowed, Ownership::Owned], "ownership")
}

/// How to make or wrap a queue.
#[repr(C)]
pub struct streampool_queue_options_t {
    /// The size of this struct.
    pub struct_size: usize,
    /// Whether the queue orders its own work.
    pub order: MaybeUninit<streampool_order_t>,
    /// Record an event at each free, rather than when another queue wants the memory. Set it for
    /// a queue that blocks on future work, such as a collective, where a late event can deadlock.
    pub no_late_fences: bool,
    /// If not 0, other queues may still be using a block when it is freed here, with nothing
    /// declared, as PyTorch and CuPy allow. This queue may then have the memory at once, so it must
    /// wait for those uses before it works on a new block. Everyone else gets the memory only when
    /// all work that was on the device at the free is done.
    pub undeclared_uses: c_int,
}

unsafe fn options_from_c(options: *const streampool_queue_options_t) -> Outcome<QueueOptions> {
    // SAFETY: the caller passes such a struct.
    let theirs = unsafe { read_options(options) }?;
    let orders = [None, Some(Order::InOrder), Some(Order::OutOfOrder)];
    let ours = QueueOptions::new().undeclared_uses(theirs.undeclared_uses != 0);
    let ours = choose(&theirs.order, &orders, "order")?.map_or(ours, |order| ours.order(order));
    Ok(if theirs.no_late_fences { ours.late_fences(false) } else { ours })
}

fn make(
    device: Option<&streampool_device_t>,
    queue: Option<&mut *mut streampool_queue_t>,
    register: impl FnOnce(&streampool::Device) -> Outcome<Queue>,
) -> streampool_status_t {
    boundary(|| {
        let queue = cleared(queue);
        need!(device, queue);
        *queue = give(streampool_queue_t::new(device, register(&device.device)?));
        Ok(())
    })
}

/// Makes a registered, in-order queue.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_queue_create(
    device: Option<&streampool_device_t>,
    queue: Option<&mut *mut streampool_queue_t>,
) -> streampool_status_t {
    make(device, queue, |device| Ok(device.create_queue()?))
}

/// Makes a registered queue with options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_queue_create_with(
    device: Option<&streampool_device_t>,
    options: *const streampool_queue_options_t,
    queue: Option<&mut *mut streampool_queue_t>,
) -> streampool_status_t {
    // SAFETY: the caller passes such a struct.
    make(device, queue, |device| Ok(device.create_queue_with(unsafe { options_from_c(options) }?)?))
}

/// Registers a stream that was made elsewhere: a `CUstream`, `hipStream_t`, immediate command list
/// or `cl_command_queue`. Null is the legacy default stream, where there is one.
///
/// The stream must outlive the handle, and any graph capture that it joins must be announced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_queue_wrap(
    device: Option<&streampool_device_t>,
    stream: *mut c_void,
    ownership: MaybeUninit<streampool_ownership_t>,
    options: *const streampool_queue_options_t,
    queue: Option<&mut *mut streampool_queue_t>,
) -> streampool_status_t {
    make(device, queue, |device| {
        let (raw, ownership) =
            (RawQueue(stream.expose_provenance()), ownership_from_c(&ownership)?);
        // SAFETY: the caller's promises.
        Ok(unsafe { device.wrap_queue(raw, ownership, options_from_c(options)?) }?)
    })
}

/// Names a stream without registering it, and makes no driver call. Null is the legacy default
/// stream, where there is one.
///
/// The stream need only be alive during calls that take the handle. It may be captured with no
/// announcement, and may be the per-thread default stream. Each free on it records an event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_queue_bare(
    device: Option<&streampool_device_t>,
    stream: *mut c_void,
    queue: Option<&mut *mut streampool_queue_t>,
) -> streampool_status_t {
    boundary(|| {
        let queue = cleared(queue);
        need!(device, queue);
        // SAFETY: the caller's promise.
        *queue = give(unsafe { streampool_queue_t::bare(device.forever(), stream) });
        Ok(())
    })
}

/// Gets the handle that stands for no queue, which need not be destroyed. A block allocated on it
/// can be used at once by anything, and a free takes effect after all work already on the device.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_no_queue(
    device: Option<&streampool_device_t>,
    queue: Option<&mut *mut streampool_queue_t>,
) -> streampool_status_t {
    boundary(|| {
        let queue = cleared(queue);
        need!(device, queue);
        *queue = lend(device.no_queue.get().expect("it is set before the handle is seen"));
        Ok(())
    })
}

/// Destroys a queue's handle, and its stream if it owns one. Does not wait, and its blocks stay
/// valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_queue_destroy(
    queue: *mut streampool_queue_t,
) -> streampool_status_t {
    // SAFETY: the handle is live, and all but the device's own came from `give`.
    boundary(|| unsafe {
        match queue.as_ref() {
            Some(streampool_queue_t { target: Target::NoQueue, .. }) => Ok(()),
            _ => take(queue, "queue").map(drop),
        }
    })
}

/// Gets the vendor's handle of a queue, to launch work on. It stays the queue's.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_queue_native(
    queue: Option<&streampool_queue_t>,
    stream: Option<&mut *mut c_void>,
) -> streampool_status_t {
    boundary(|| {
        let stream = cleared(stream);
        need!(queue, stream);
        let raw = match queue.target {
            Target::Bare(raw) => raw,
            _ => queue.registered()?.raw(),
        };
        *stream = std::ptr::with_exposed_provenance_mut(raw.0);
        Ok(())
    })
}

/// Blocks until all work on the queue is done, or with no queue, all work on the device.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_queue_synchronize(
    queue: Option<&streampool_queue_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(queue);
        Ok(match &queue.target {
            Target::Registered(queue) => queue.synchronize(),
            Target::Bare(_) => queue.on().record()?.synchronize(),
            Target::NoQueue => queue.device.device.synchronize(),
        }?)
    })
}
