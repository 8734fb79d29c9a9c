//! Devices, peers and errors.

use std::ffi::{c_char, c_int, c_uint};

use cubecl_hip_sys::*;
use streampool_pool::MemoryKind;
use streampool_pool::backend::{Driver, Natives};

use crate::state::*;
use crate::{PLAIN, sim};

extern "C" fn hipGetLastError() -> hipError_t {
    THREAD.with_borrow_mut(|thread| std::mem::take(&mut thread.last_error))
}

extern "C" fn hipGetErrorName(status: hipError_t) -> *const c_char {
    match status {
        hipError_t_hipErrorOutOfMemory => c"hipErrorOutOfMemory".as_ptr(),
        _ => c"hipErrorUnknown".as_ptr(),
    }
}

fn are_peers(a: usize, b: usize) -> bool {
    a != b && a != PLAIN && b != PLAIN
}

api! {
    also hipGetLastError;
    also hipGetErrorName;

    fn hipGetDeviceCount(count: *mut c_int) { *count = DEVICES as _ }

    fn hipGetDevice(device: *mut c_int) { *device = current() as _ }

    fn hipSetDevice(device: c_int) {
        let device = ordinal(device)?;
        THREAD.with_borrow_mut(|thread| thread.device = device);
    }

    fn hipDeviceGetName(name: *mut u8, len: c_int, device: c_int) {
        let text = format!("HIP rig {}\0", ordinal(device)?);
        require(len as usize >= text.len(), "the name does not fit")?;
        name.copy_from(text.as_ptr(), text.len());
    }

    fn hipDeviceTotalMem(bytes: *mut usize, device: c_int) {
        *bytes = sim().driver(ordinal(device)?).info().total_memory;
    }

    fn hipDeviceGetUuid(uuid: *mut hipUUID, device: c_int) {
        (*uuid).bytes = [if ordinal(device)? == PLAIN { 0 } else { 1 + device as c_char }; 16];
    }

    fn hipDeviceGetAttribute(value: *mut c_int, attribute: hipDeviceAttribute_t, device: c_int) {
        let known = [
            hipDeviceAttribute_t_hipDeviceAttributeCanUseStreamWaitValue,
            hipDeviceAttribute_t_hipDeviceAttributeConcurrentManagedAccess,
            hipDeviceAttribute_t_hipDeviceAttributeVirtualMemoryManagementSupported,
        ];
        require(known.contains(&attribute), "unknown attribute")?;
        *value = (ordinal(device)? != PLAIN).into();
    }

    fn hipDevicePrimaryCtxRetain(context: *mut usize, device: c_int) {
        *context = sim().driver(ordinal(device)?).context()?;
    }

    fn hipDeviceSynchronize() { driver().synchronize()? }

    fn hipDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int) {
        *can = are_peers(ordinal(device)?, ordinal(peer)?).into();
    }

    fn hipDeviceEnablePeerAccess(owner: c_int, flags: c_uint) {
        let owner = ordinal(owner)?;
        require(flags == 0 && are_peers(current(), owner), "bad flags, or not a peer")?;
        if !tables().peers.insert((current(), owner)) {
            return Err(Failure::Status(hipError_t_hipErrorPeerAccessAlreadyEnabled));
        }
        provider(owner, MemoryKind::Device).allow_peer(current())?;
    }

    fn hipThreadExchangeStreamCaptureMode(mode: *mut hipStreamCaptureMode) {
        require(*mode <= hipStreamCaptureMode_hipStreamCaptureModeRelaxed, "unknown mode")?;
        THREAD.with_borrow_mut(|thread| mode.swap(&mut thread.mode));
    }
}
