//! A UMF provider as a source of slabs.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use streampool::backend::{DriverError, DriverErrorKind, DriverResult, MemoryInfo, Provider};
use streampool::{Device, DevicePtr, MemoryKind};

use super::{
    NOT_SUPPORTED, OUT_OF_HOST_MEMORY, OUT_OF_RESOURCES, PROVIDER_SPECIFIC, SUCCESS, Status,
};
use crate::args::{need, read_struct};
use crate::status::{Failure, Outcome};

/// UMF cannot say how much a provider has, so it is taken to have this much until it refuses.
const ADDRESS_SPACE: usize = 1 << 47;

const SLAB_ALIGNMENT: usize = 256;

thread_local! {
    /// The status of this thread's last allocation from a provider.
    pub(super) static LAST_ALLOC: Cell<Status> = const { Cell::new(SUCCESS) };
}

/// A `umf_memory_provider_handle_t`, which any thread may use.
type Handle = DevicePtr;
type Alloc = unsafe extern "C" fn(Handle, usize, usize, *mut *mut c_void) -> Status;
type Free = unsafe extern "C" fn(Handle, *mut c_void, usize) -> Status;
type NativeError = unsafe extern "C" fn(Handle, *mut *const c_char, *mut i32) -> Status;
type Name = unsafe extern "C" fn(Handle, *mut *const c_char) -> Status;

/// `streampool_umf_calls_t`.
#[repr(C)]
pub(super) struct Calls {
    struct_size: usize,
    provider: Handle,
    alloc: Option<Alloc>,
    free: Option<Free>,
    native_error: Option<NativeError>,
    name: Option<Name>,
}

pub(super) struct UmfProvider {
    handle: Handle,
    alloc: Alloc,
    free: Free,
    native_error: NativeError,
    on_accelerator: bool,
    kind: MemoryKind,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    slabs: HashMap<DevicePtr, usize>,
    /// The size of a refusal that the pool has not yet asked about.
    refused: Option<usize>,
    /// The provider may be gone.
    closed: bool,
}

impl UmfProvider {
    /// `calls` are UMF's, and their provider lives until [`close`](Self::close) or the last slab's
    /// free. Its memory is of `kind`, and `device` can reach it.
    pub unsafe fn new(calls: *const Calls, device: &Device, kind: MemoryKind) -> Outcome<Self> {
        // SAFETY: the header passes such a struct.
        let Calls { provider: handle, alloc, free, native_error, name, .. } =
            unsafe { read_struct(calls, "calls") }?;
        need!(alloc, free, native_error, name);
        if handle.is_null() {
            return Err(Failure::null("provider"));
        }
        let mut text = null();
        // SAFETY: the provider is alive, and its name is a C string.
        let name = unsafe {
            (name(handle, &mut text) == SUCCESS && !text.is_null()).then(|| CStr::from_ptr(text))
        };
        let on_accelerator = device.info().accelerator;
        // The host's fills and copies would fault on a GPU's memory.
        if let Some(name) = name.filter(|name| [c"CUDA", c"LEVEL_ZERO"].contains(name))
            && device.platform().name() == "host"
        {
            let name = name.to_string_lossy();
            return Err(Failure::invalid(format_args!(
                "a {name} provider needs its GPU as `device`"
            )));
        }
        Ok(Self {
            handle,
            alloc,
            free,
            native_error,
            on_accelerator,
            kind,
            state: Mutex::default(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check(&self, call: &'static str, status: Status, kind: DriverErrorKind) -> DriverResult<()> {
        if status == SUCCESS {
            return Ok(());
        }
        let (mut text, mut code) = (null(), 0);
        // SAFETY: the provider is alive, and its message is a C string.
        let native = unsafe {
            let has_one = status == PROVIDER_SPECIFIC
                && (self.native_error)(self.handle, &mut text, &mut code) == SUCCESS;
            (has_one && !text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        };
        let message = match native {
            Some(text) => format!("{text}, native error {code}"),
            None => "see umf_result_t".to_owned(),
        };
        Err(DriverError::new(kind, call, status.into(), message))
    }

    /// No work or block is left in the slab.
    unsafe fn release(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the slab is the provider's, which is alive.
        let status = unsafe { (self.free)(self.handle, ptr.as_ptr(), size) };
        self.check("umfMemoryProviderFree", status, DriverErrorKind::Other)
    }

    /// Never calls the provider again. With `release`, first frees the slabs that are left, whose
    /// blocks nobody uses any more.
    pub unsafe fn close(&self, release: bool) -> DriverResult<()> {
        let mut state = self.state();
        state.closed = true;
        let left = state.slabs.drain().filter(|_| release);
        // SAFETY: as the caller promises.
        let results: Vec<_> = left.map(|(ptr, size)| unsafe { self.release(ptr, size) }).collect();
        results.into_iter().collect()
    }
}

// SAFETY: UMF's providers give memory that overlaps nothing else, and the C interface makes no
// Rust reference to it.
unsafe impl Provider for UmfProvider {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        const CALL: &str = "umfMemoryProviderAlloc";
        let (mut state, mut ptr) = (self.state(), null_mut());
        if state.closed {
            return Err(DriverError::unsupported(CALL, "the UMF pool has been destroyed"));
        }
        // SAFETY: the provider is alive, and writes only to `ptr`.
        let status = match unsafe { (self.alloc)(self.handle, size, SLAB_ALIGNMENT, &mut ptr) } {
            SUCCESS if ptr.is_null() => OUT_OF_HOST_MEMORY,
            status => status,
        };
        LAST_ALLOC.set(status);
        let kind = match status {
            // The OS and Level Zero providers report exhaustion as their own error.
            OUT_OF_HOST_MEMORY | OUT_OF_RESOURCES | PROVIDER_SPECIFIC => {
                DriverErrorKind::OutOfMemory
            }
            NOT_SUPPORTED => DriverErrorKind::Unsupported,
            _ => DriverErrorKind::Other,
        };
        self.check(CALL, status, kind).inspect_err(|_| state.refused = Some(size))?;
        let ptr = DevicePtr::from_ptr(ptr);
        state.slabs.insert(ptr, size);
        Ok(ptr)
    }

    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        let mut state = self.state();
        if !state.closed {
            // SAFETY: the caller's promises are the same.
            unsafe { self.release(ptr, size) }?;
            state.slabs.remove(&ptr);
            state.refused = None;
        }
        Ok(())
    }

    /// Just after a refusal, less than was refused: the pool then asks for a smaller slab.
    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        let free = self.state().refused.take().map_or(ADDRESS_SPACE, |size| size - 1);
        Ok(MemoryInfo::new(free, ADDRESS_SPACE))
    }

    fn free_waits(&self) -> bool {
        self.on_accelerator
    }

    fn host_accessible(&self) -> bool {
        !self.on_accelerator || self.kind == MemoryKind::Host
    }
}
