//! Devices, whose handles last as long as the process.

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use streampool::{Backend, Device, DevicePtr, Error, MemoryKind, Platform, Result};

use crate::args::{cleared, lend, need, text, write_struct};
use crate::fork::{process, starting};
use crate::pool::{KINDS, streampool_pool_t};
use crate::queue::streampool_queue_t;
use crate::status::{Outcome, boundary, c_text, complain, status_of, streampool_status_t};

/// A device. Each has one handle, which lasts as long as the process.
pub struct streampool_device_t {
    pub(crate) device: Device,
    /// Somebody has made a pool on it beside the default ones.
    pub(crate) has_own_pools: AtomicBool,
    /// One of its pools divides a block of another, so an address can be in both.
    pub(crate) has_nested_pools: AtomicBool,
    pub(crate) no_queue: OnceLock<streampool_queue_t>,
    default_pools: [OnceLock<streampool_pool_t>; KINDS.len()],
    all: OnceLock<&'static [streampool_device_t]>,
    process: usize,
}

impl streampool_device_t {
    /// Makes the handles of a platform's devices. Call it within [`starting`].
    pub(crate) fn all_of(platform: &Platform) -> &'static [Self] {
        // A C program has no logger, where these would otherwise go.
        platform.on_error(|error| complain(error));
        let new = |device| {
            let (has_own_pools, has_nested_pools, no_queue, default_pools, all) =
                Default::default();
            Self {
                device,
                has_own_pools,
                has_nested_pools,
                no_queue,
                default_pools,
                all,
                process: process(),
            }
        };
        let all: &[Self] = Box::leak(platform.devices().into_iter().map(new).collect());
        for device in all {
            device.all.get_or_init(|| all);
            device.no_queue.get_or_init(|| streampool_queue_t::none(device));
        }
        all
    }

    /// The devices of its back end, by ordinal.
    pub(crate) fn siblings(&self) -> &'static [Self] {
        self.all.get().expect("it is set before the handle is seen")
    }

    pub(crate) fn sibling(&self, ordinal: usize) -> Result<&'static Self> {
        match self.siblings().get(ordinal) {
            Some(device) => Ok(device),
            None => Err(self.device.platform().device(ordinal).expect_err("it is absent")),
        }
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        if self.process == process() { Ok(()) } else { Err(Error::Forked) }
    }

    #[inline]
    pub(crate) fn made_default_pool(&self, kind: MemoryKind) -> Option<&streampool_pool_t> {
        self.default_pools[crate::pool::kind_for_c(kind) as usize].get()
    }

    #[inline]
    pub(crate) fn forever(&self) -> &'static Self {
        &self.siblings()[self.device.ordinal()]
    }

    #[inline]
    pub(crate) fn default_pool(&self, kind: MemoryKind) -> Result<&streampool_pool_t> {
        let slot = &self.default_pools[crate::pool::kind_for_c(kind) as usize];
        if let Some(pool) = slot.get() {
            return Ok(pool);
        }
        // A forked child fails here, before it could wait for a thread that it does not have.
        let pool = streampool_pool_t::new(self.forever(), self.device.default_pool(kind)?, true);
        Ok(slot.get_or_init(|| pool))
    }
}

/// The devices of a built-in back end, of which there is at least one.
#[inline]
pub(crate) fn devices(backend: Backend) -> Result<&'static [streampool_device_t]> {
    static FOUND: [OnceLock<&[streampool_device_t]>; Backend::ALL.len()] =
        [const { OnceLock::new() }; _];
    let slot = &FOUND[Backend::ALL.iter().position(|&b| b == backend).expect("it lists them all")];
    let start = || {
        let platform = backend.platform()?;
        Ok(*slot.get_or_init(|| streampool_device_t::all_of(&platform)))
    };
    slot.get().map_or_else(|| starting(start), |&found| Ok(found))
}

unsafe fn devices_named(backend: *const c_char) -> Outcome<&'static [streampool_device_t]> {
    // SAFETY: the caller passes a C string.
    Ok(devices(unsafe { text(backend, "backend") }?.parse()?)?)
}

/// Counts the devices of a back end: "host", "sim", "cuda", "hip", "level-zero" or "opencl".
/// With none, the status is `STREAMPOOL_UNAVAILABLE`, the count 0, and the message says why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_device_count(
    backend: *const c_char,
    count: Option<&mut usize>,
) -> streampool_status_t {
    boundary(|| {
        need!(count);
        *count = 0;
        // SAFETY: the caller passes a C string.
        *count = unsafe { devices_named(backend) }?.len();
        Ok(())
    })
}

/// Gets a back end's device by the vendor's ordinal. The first call starts the driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_device_get(
    backend: *const c_char,
    ordinal: usize,
    device: Option<&mut *mut streampool_device_t>,
) -> streampool_status_t {
    boundary(|| {
        let device = cleared(device);
        need!(device);
        // SAFETY: the caller passes a C string.
        *device = lend(unsafe { devices_named(backend) }?[0].sibling(ordinal)?);
        Ok(())
    })
}

/// Gets the first real GPU, or else the host.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_default_device(
    device: Option<&mut *mut streampool_device_t>,
) -> streampool_status_t {
    boundary(|| {
        let device = cleared(device);
        need!(device);
        let found = starting(streampool::default_device)?;
        *device = lend(&devices(found.platform().name().parse()?)?[found.ordinal()]);
        Ok(())
    })
}

/// What describes a device to people and to other processes.
#[repr(C)]
pub struct streampool_device_info_t {
    /// The size of this struct, which the caller sets.
    pub struct_size: usize,
    /// The back end's name.
    pub backend: [c_char; 64],
    /// The product name.
    pub name: [c_char; 256],
    /// Its position in the back end.
    pub ordinal: usize,
    /// Bytes of device memory.
    pub total_memory: usize,
    /// The same in every process, unlike the ordinal. All zeros if it has none.
    pub uuid: [u8; 16],
    /// Whether it is a GPU or another accelerator, rather than the host's processor.
    pub accelerator: bool,
}

/// Describes a device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_device_info(
    device: Option<&streampool_device_t>,
    info: *mut streampool_device_info_t,
) -> streampool_status_t {
    boundary(|| {
        need!(device);
        let found = device.device.info();
        let ours = streampool_device_info_t {
            struct_size: 0,
            backend: c_text(device.device.platform().name()),
            name: c_text(&found.name),
            ordinal: device.device.ordinal(),
            total_memory: found.total_memory,
            uuid: found.uuid.unwrap_or_default(),
            accelerator: found.accelerator,
        };
        // SAFETY: the caller passes such a struct.
        unsafe { write_struct(info, "info", ours) }
    })
}

/// Blocks until all work on the device is done. Its pools then return what is above their release
/// thresholds, and destroyed pools what they have left.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_device_synchronize(
    device: Option<&streampool_device_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(device);
        Ok(device.device.synchronize()?)
    })
}

/// Sends failures of `device`'s back end that have no caller, as in a destroy, to `handler` rather
/// than to standard error. It runs on any thread, with no lock held. It replaces the last handler,
/// and null removes that; a call that another thread has begun may still reach it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_on_error(
    device: Option<&streampool_device_t>,
    handler: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            status: streampool_status_t,
            message: *const c_char,
        ),
    >,
    user: *mut c_void,
) -> streampool_status_t {
    boundary(|| {
        need!(device);
        device.check_process()?;
        let user = DevicePtr::from_ptr(user);
        device.device.platform().on_error(move |error| {
            let Some(handler) = handler else { return complain(error) };
            let message = c_text::<1024>(&error.to_string());
            // SAFETY: the caller's function takes its own pointer, on any thread.
            unsafe { handler(user.as_ptr(), status_of(error), message.as_ptr()) }
        });
        Ok(())
    })
}
