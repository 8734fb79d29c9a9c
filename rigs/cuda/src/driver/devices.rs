//! Starting the driver, and what it says about its devices.

use std::ffi::{CString, c_char, c_int, c_uint};
use std::sync::LazyLock;

use cudarc::driver::sys::CUdevice_attribute::*;

use super::state::*;

const VERSION: c_int = 13000;

/// The statuses that the rig gives.
const STATUSES: [CUresult; 28] = [
    CUDA_SUCCESS,
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_ERROR_NOT_INITIALIZED,
    CUDA_ERROR_DEINITIALIZED,
    CUDA_ERROR_NO_DEVICE,
    CUDA_ERROR_INVALID_DEVICE,
    CUDA_ERROR_INVALID_CONTEXT,
    CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
    CUDA_ERROR_OPERATING_SYSTEM,
    CUDA_ERROR_INVALID_HANDLE,
    CUDA_ERROR_ILLEGAL_STATE,
    CUDA_ERROR_NOT_FOUND,
    CUDA_ERROR_NOT_READY,
    CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED,
    CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
    CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
    CUDA_ERROR_NOT_SUPPORTED,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
    CUDA_ERROR_STREAM_CAPTURE_MERGE,
    CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
    CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
    CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
    CUDA_ERROR_CAPTURED_EVENT,
    CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
    CUDA_ERROR_UNKNOWN,
];

pub fn ordinal(device: c_int) -> Outcome<usize> {
    let known = usize::try_from(device).ok().filter(|&device| device < GPUS.len());
    known.ok_or(refusal(CUDA_ERROR_INVALID_DEVICE, "no such device"))
}

/// Whether the device with this ordinal can be given access to memory on the GPU with this number.
pub fn can_reach(device: usize, gpu: usize) -> bool {
    GPUS[device] == gpu || GPUS[device].max(gpu) < SWITCHES.peers
}

fn capability(attribute: c_uint) -> Option<bool> {
    let machine = &*SWITCHES;
    let all = [
        (CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, true),
        (CU_DEVICE_ATTRIBUTE_INTEGRATED, machine.integrated),
        (CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, true),
        (CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, !machine.no_migration),
        (CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, !machine.no_register),
        (CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, !machine.no_host_pointer),
        (CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED, !machine.no_pages),
        (CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, !machine.no_pages),
        (CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, !machine.no_pages),
    ];
    // Older headers lack the attributes for host pages, with and without a NUMA node.
    let all = all.map(|(name, has)| (name as c_uint, has)).into_iter();
    let mut all = all.chain([141, 145].map(|name| (name, !machine.no_pages)));
    all.find(|&(name, _)| name == attribute).map(|(_, has)| has)
}

api! {
    fn cuDriverGetVersion(version: *mut c_int) { *version = VERSION }

    fn cuGetErrorName(status: u32, name: *mut *const c_char) {
        static NAMES: LazyLock<[CString; STATUSES.len()]> =
            LazyLock::new(|| STATUSES.map(|known| CString::new(format!("{known:?}")).unwrap()));
        let index = STATUSES.iter().position(|&known| known as u32 == status);
        *name = NAMES[index.ok_or(Failure::Finding("the rig never gave that status"))?].as_ptr();
    }

    fn cuInit(flags: c_uint) {
        require(flags == 0, "flags must be 0")?;
        if GPUS.is_empty() {
            return Err(status(CUDA_ERROR_NO_DEVICE));
        }
        start();
    }

    fn cuDeviceGetCount(count: *mut c_int) { *count = GPUS.len() as _ }

    fn cuDeviceGet(device: *mut c_int, which: c_int) { *device = ordinal(which)? as _ }

    fn cuDeviceGetName(name: *mut u8, len: c_int, device: c_int) {
        let text = format!("CUDA rig {}\0", GPUS[ordinal(device)?]);
        require(len as usize >= text.len(), "the name does not fit")?;
        name.copy_from(text.as_ptr(), text.len());
    }

    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int) {
        *bytes = ordinal(device).map(|_| SWITCHES.memory)?;
    }

    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: c_int) {
        *uuid = [1 + GPUS[ordinal(device)?] as u8; 16];
    }

    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int) {
        ordinal(device)?;
        let lack = Failure::Finding("the rig lacks that attribute");
        // 134 asks for the nearest NUMA node, and this machine has none.
        *value = if attribute == 134 { -1 } else { capability(attribute).ok_or(lack)?.into() };
    }

    fn cuDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int) {
        let (device, peer) = (ordinal(device)?, ordinal(peer)?);
        *can = (device != peer && can_reach(device, GPUS[peer])).into();
    }
}
