//! A runtime's own back end, from a table of C callbacks.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use streampool::backend::{DriverError, DriverErrorKind, DriverResult};
use streampool::{Backend, Platform};

use crate::args::{lend, read_struct, text};
use crate::device::{streampool_device_info_t, streampool_device_t};
use crate::fork::starting;
use crate::hint::streampool_destination_t;
use crate::pool::streampool_kind_t;
use crate::status::*;

/// Calls a callback with its device's context. One that is absent is unsupported.
macro_rules! call {
    ($runtime:expr, $name:ident($($argument:expr),*)) => {
        match $runtime.table.$name {
            // SAFETY: the table's author promises what its description asks.
            Some(callback) => $crate::backend::check(stringify!($name), unsafe {
                callback($runtime.context, $($argument),*)
            }),
            None => Err(DriverError::unsupported(stringify!($name), "the back end lacks it")),
        }
    };
}

/// cbindgen:ignore
mod driver;
/// cbindgen:ignore
mod provider;

/// What a back end says about one of its queues. It starts as an in-order queue of the device that
/// is asked, which takes events at any time.
#[repr(C)]
pub struct streampool_queue_info_t {
    /// The size of this struct, which the library sets.
    pub struct_size: usize,
    /// The ordinal of the queue's device.
    pub device: usize,
    /// Only events order its work.
    pub out_of_order: bool,
    /// An event may be recorded on it only during a call that names it.
    pub record_in_call_only: bool,
}

/// A back end. Each callback gets its device's context, and returns 0 or a failure: one of
/// `STREAMPOOL_OUT_OF_MEMORY`, `_UNSUPPORTED`, `_DEVICE_LOST` and `_SHUT_DOWN` where that fits, or
/// else `STREAMPOOL_DRIVER_ERROR` or a negative code of its own. A failed call changes nothing.
///
/// Callbacks come from any thread, several at once, and never in a forked child. None may call
/// streampool, wait for the device or disturb a capture unless it says so.
///
/// Events follow CUDA's rules. A record covers all work already on the queue and replaces the
/// event's earlier record. A wait holds back later work until the record that was current at the
/// call has finished, whatever then happens to the event. Work reaches the device unprompted.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct streampool_backend_t {
    /// The size of this struct.
    pub struct_size: usize,
    /// Its name, which no built-in back end has.
    pub name: *const c_char,

    /// Allocates a slab, best aligned to 256 bytes or more. A kind that it lacks is unsupported.
    pub alloc: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            kind: streampool_kind_t,
            size: usize,
            ptr: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Frees a slab that no work can touch. May wait for the device if `free_waits` is set.
    pub free: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            kind: streampool_kind_t,
            ptr: *mut c_void,
            size: usize,
        ) -> c_int,
    >,
    /// Says how many bytes of a kind could still be allocated, and how many there are in all.
    pub memory_info: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            kind: streampool_kind_t,
            available: *mut usize,
            total: *mut usize,
        ) -> c_int,
    >,
    /// Makes an event.
    pub create_event:
        Option<unsafe extern "C" fn(context: *mut c_void, event: *mut *mut c_void) -> c_int>,
    /// Destroys an event, finished or not.
    pub destroy_event:
        Option<unsafe extern "C" fn(context: *mut c_void, event: *mut c_void) -> c_int>,
    /// Records an event after all work on a queue.
    pub record: Option<
        unsafe extern "C" fn(context: *mut c_void, event: *mut c_void, queue: *mut c_void) -> c_int,
    >,
    /// Says whether an event's last record has finished.
    pub is_complete: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            event: *mut c_void,
            complete: *mut bool,
        ) -> c_int,
    >,
    /// Makes later work on a queue wait for an event, which may be another device's.
    pub wait: Option<
        unsafe extern "C" fn(context: *mut c_void, queue: *mut c_void, event: *mut c_void) -> c_int,
    >,
    /// Blocks until an event has finished.
    pub synchronize_event:
        Option<unsafe extern "C" fn(context: *mut c_void, event: *mut c_void) -> c_int>,
    /// Blocks until all work on the device has finished. It is the last that must not be null.
    pub synchronize: Option<unsafe extern "C" fn(context: *mut c_void) -> c_int>,

    /// Fills in a device's `name`, `total_memory`, `uuid` and `accelerator`.
    pub describe_device: Option<
        unsafe extern "C" fn(context: *mut c_void, info: *mut streampool_device_info_t) -> c_int,
    >,
    /// Describes a queue of any of the devices.
    pub describe_queue: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            queue: *mut c_void,
            info: *mut streampool_queue_info_t,
        ) -> c_int,
    >,
    /// Gives a number that no other queue ever has, even if the handle is reused. Without it, what
    /// a bare stream frees is reused only once it is complete or has been waited for.
    pub identify_queue: Option<
        unsafe extern "C" fn(context: *mut c_void, queue: *mut c_void, id: *mut u64) -> c_int,
    >,
    /// Makes a queue. Without it, queues must be wrapped or bare. It needs `destroy_queue`.
    pub create_queue: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            out_of_order: bool,
            queue: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Destroys a queue. Its work still runs, and its events stay valid.
    pub destroy_queue:
        Option<unsafe extern "C" fn(context: *mut c_void, queue: *mut c_void) -> c_int>,
    /// Enqueues setting bytes, which zeroed requests need.
    pub fill: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            queue: *mut c_void,
            dst: *mut c_void,
            byte: u8,
            size: usize,
        ) -> c_int,
    >,
    /// Enqueues a copy. Either range may be the host's own memory, and then it may block.
    pub copy: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            queue: *mut c_void,
            dst: *mut c_void,
            src: *const c_void,
            size: usize,
        ) -> c_int,
    >,
    /// Lets the device with ordinal `peer` reach all slabs of a kind, present and future.
    pub allow_peer: Option<
        unsafe extern "C" fn(context: *mut c_void, kind: streampool_kind_t, peer: usize) -> c_int,
    >,

    /// The smallest page of device memory, a power of two; or 0 for slabs alone. Pages make all
    /// free memory usable, and need the seven callbacks below.
    pub granularity: usize,
    /// Reserves addresses, with no memory behind them.
    pub reserve: Option<
        unsafe extern "C" fn(context: *mut c_void, size: usize, base: *mut *mut c_void) -> c_int,
    >,
    /// Gives back one whole reservation, which has no mapping.
    pub unreserve:
        Option<unsafe extern "C" fn(context: *mut c_void, base: *mut c_void, size: usize) -> c_int>,
    /// Makes a page: physical memory with no address.
    pub create_page:
        Option<unsafe extern "C" fn(context: *mut c_void, size: usize, page: *mut usize) -> c_int>,
    /// Returns the memory of a page that has no mapping.
    pub release_page:
        Option<unsafe extern "C" fn(context: *mut c_void, page: usize, size: usize) -> c_int>,
    /// Maps a whole page. It may be mapped at several addresses at once.
    pub map: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            at: *mut c_void,
            page: usize,
            size: usize,
        ) -> c_int,
    >,
    /// Opens a run of whole mappings to the device, and to `count` peers.
    pub grant: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            at: *mut c_void,
            size: usize,
            peers: *const usize,
            count: usize,
        ) -> c_int,
    >,
    /// Removes one mapping that no work can touch.
    pub unmap:
        Option<unsafe extern "C" fn(context: *mut c_void, at: *mut c_void, size: usize) -> c_int>,

    /// Gives the graph capture that a queue is part of, as a number that is never reused, or 0.
    pub capture_id: Option<
        unsafe extern "C" fn(context: *mut c_void, queue: *mut c_void, id: *mut u64) -> c_int,
    >,
    /// Arranges to call `gone(token)` once, when the graph that a queue is capturing is destroyed
    /// and its last replay has finished. Without it, captures must be announced.
    pub on_graph_gone: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            queue: *mut c_void,
            gone: unsafe extern "C" fn(token: *mut c_void),
            token: *mut c_void,
        ) -> c_int,
    >,

    /// Applies one flag of `supported_advice` to shared memory, at once or in queue order.
    pub advise: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            queue: *mut c_void,
            ptr: *const c_void,
            size: usize,
            flag: u32,
        ) -> c_int,
    >,
    /// Enqueues a migration of shared memory.
    pub prefetch: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            queue: *mut c_void,
            ptr: *const c_void,
            size: usize,
            to: streampool_destination_t,
        ) -> c_int,
    >,
    /// The `streampool_advice_t` flags that `advise` takes.
    pub supported_advice: u32,

    /// Whether `free` waits for unrelated work, as `cudaFree` does.
    pub free_waits: bool,
    /// Whether the runtime grants more than it has. The pool then keeps within `memory_info`.
    pub overcommits: bool,
    /// The largest slab or page, or 0 for any size.
    pub max_alloc: usize,
}

impl streampool_backend_t {
    fn check(&self) -> Outcome {
        macro_rules! require {
            ($($name:ident),+) => {$(
                self.$name.ok_or_else(|| Failure::null(concat!("backend->", stringify!($name))))?;
            )+};
        }
        require!(alloc, free, memory_info, create_event, destroy_event, record, is_complete);
        require!(wait, synchronize_event, synchronize);
        if self.create_queue.is_some() {
            require!(destroy_queue);
        }
        if self.supported_advice != 0 {
            require!(advise);
        }
        if self.granularity != 0 {
            require!(reserve, unreserve, create_page, release_page, map, grant, unmap);
            if !self.granularity.is_power_of_two() {
                return Err(Failure::invalid("`backend->granularity` is not a power of two"));
            }
        }
        Ok(())
    }
}

/// One device's callbacks.
#[derive(Clone, Copy)]
struct Runtime {
    table: streampool_backend_t,
    context: *mut c_void,
}

// SAFETY: the table's author promises that any thread may make any call.
unsafe impl Send for Runtime {}
// SAFETY: as above.
unsafe impl Sync for Runtime {}

fn check(call: &'static str, status: c_int) -> DriverResult<()> {
    let meanings = [
        (STREAMPOOL_OUT_OF_MEMORY, DriverErrorKind::OutOfMemory, "out of memory"),
        (STREAMPOOL_UNSUPPORTED, DriverErrorKind::Unsupported, "unsupported"),
        (STREAMPOOL_DEVICE_LOST, DriverErrorKind::DeviceLost, "the device is lost"),
        (STREAMPOOL_SHUT_DOWN, DriverErrorKind::ShutDown, "the runtime has shut down"),
    ];
    if status == 0 {
        return Ok(());
    }
    let known = meanings.into_iter().find(|meaning| meaning.0 as c_int == status);
    let (kind, text) = known.map_or((DriverErrorKind::Other, "an error"), |it| (it.1, it.2));
    Err(DriverError::new(kind, call, status.into(), text))
}

/// Makes a back end of `count` devices, one for each of `contexts`, and writes their handles to
/// `devices`. The table is copied. The callbacks and contexts must stay valid as long as the
/// process, and can end the back end's life by returning `STREAMPOOL_SHUT_DOWN`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_backend_create(
    backend: *const streampool_backend_t,
    contexts: *const *mut c_void,
    count: usize,
    devices: *mut *mut streampool_device_t,
) -> streampool_status_t {
    const MOST_DEVICES: usize = 1024;
    // SAFETY: the caller passes such a table, and two arrays of that length.
    boundary(|| unsafe {
        let table = read_struct(backend, "backend")?;
        let name = text(table.name, "backend->name")?;
        table.check()?;
        if name.is_empty() || name.parse::<Backend>().is_ok() {
            return Err(Failure::invalid(format_args!("a back end cannot be named `{name}`")));
        } else if !(1..=MOST_DEVICES).contains(&count) {
            return Err(Failure::invalid(format_args!("`count` is not 1 to {MOST_DEVICES}")));
        } else if contexts.is_null() || devices.is_null() {
            return Err(Failure::null(if contexts.is_null() { "contexts" } else { "devices" }));
        }
        let driver = |ordinal| {
            let runtime = Runtime { table, context: *contexts.add(ordinal) };
            Ok(Arc::new(driver::CallbackDriver::new(runtime, ordinal, &name)?) as _)
        };
        let all = starting(|| {
            let drivers = (0..count).map(driver).collect::<DriverResult<_>>()?;
            // One table of callbacks serves every device.
            Ok(streampool_device_t::all_of(&Platform::new(&name, drivers)))
        })?;
        all.iter().enumerate().for_each(|(at, device)| devices.add(at).write(lend(device)));
        Ok(())
    })
}
