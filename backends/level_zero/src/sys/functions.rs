//! The function table.

use std::error::Error;
use std::sync::OnceLock;

use libloading::Library;
use streampool_pool::backend::{DriverError, DriverResult};

use super::*;

/// The loader's name, as the dynamic linker looks for it.
pub const LOADER: &str = "libze_loader.so.1";

impl Api {
    /// Loads the loader, once, or says why it cannot.
    pub fn get() -> Result<&'static Self, &'static str> {
        static API: OnceLock<Result<Api, String>> = OnceLock::new();
        let load = || {
            // SAFETY: the library of this name is the loader, whose initialisers ask nothing of us.
            match unsafe { Library::new(LOADER) } {
                // SAFETY: as above.
                Ok(library) => Ok(unsafe { Self::resolve(Box::leak(Box::new(library))) }),
                Err(error) => Err(cannot_load(&error)),
            }
        };
        API.get_or_init(load).as_ref().map_err(String::as_str)
    }
}

/// The dynamic linker's own words are one level down.
fn cannot_load(error: &dyn Error) -> String {
    format!("cannot load {LOADER}: {}", error.source().unwrap_or(error))
}

functions! {
    zeInitDrivers(
        count: *mut u32, out: *mut ze_driver_handle_t, desc: *mut ze_init_driver_type_desc_t,
    );
    zeDeviceGet(driver: ze_driver_handle_t, count: *mut u32, out: *mut ze_device_handle_t);
    zeDeviceGetProperties(device: ze_device_handle_t, out: *mut ze_device_properties_t);
    zeDeviceGetMemoryProperties(
        device: ze_device_handle_t, count: *mut u32, out: *mut ze_device_memory_properties_t,
    );
    zeDeviceGetMemoryAccessProperties(
        device: ze_device_handle_t, out: *mut ze_device_memory_access_properties_t,
    );
    zeDeviceGetCommandQueueGroupProperties(
        device: ze_device_handle_t, count: *mut u32, out: *mut ze_command_queue_group_properties_t,
    );
    zeDeviceGetExternalMemoryProperties(
        device: ze_device_handle_t, out: *mut ze_device_external_memory_properties_t,
    );
    zeDeviceCanAccessPeer(device: ze_device_handle_t, peer: ze_device_handle_t, out: *mut u8);
    zeDeviceSynchronize(device: ze_device_handle_t);
    zeContextCreate(
        driver: ze_driver_handle_t, desc: *const ze_context_desc_t, out: *mut ze_context_handle_t,
    );
    zeContextDestroy(context: ze_context_handle_t);
    zeContextMakeMemoryResident(
        context: ze_context_handle_t, device: ze_device_handle_t, ptr: *mut void, size: usize,
    );
    zeContextEvictMemory(
        context: ze_context_handle_t, device: ze_device_handle_t, ptr: *mut void, size: usize,
    );
    zeCommandListCreateImmediate(
        context: ze_context_handle_t, device: ze_device_handle_t,
        desc: *const ze_command_queue_desc_t, out: *mut ze_command_list_handle_t,
    );
    zeCommandListDestroy(list: ze_command_list_handle_t);
    zeCommandListGetContextHandle(list: ze_command_list_handle_t, out: *mut ze_context_handle_t);
    zeCommandListGetDeviceHandle(list: ze_command_list_handle_t, out: *mut ze_device_handle_t);
    zeCommandListIsImmediate(list: ze_command_list_handle_t, out: *mut u8);
    zeCommandListImmediateGetFlags(list: ze_command_list_handle_t, out: *mut u32);
    zeCommandListAppendBarrier(
        list: ze_command_list_handle_t, signal: ze_event_handle_t, wait_count: u32,
        waits: *mut ze_event_handle_t,
    );
    zeCommandListAppendMemoryFill(
        list: ze_command_list_handle_t, dst: *mut void, pattern: *const void, pattern_size: usize,
        size: usize, signal: ze_event_handle_t, wait_count: u32, waits: *mut ze_event_handle_t,
    );
    zeCommandListAppendMemoryCopy(
        list: ze_command_list_handle_t, dst: *mut void, src: *const void, size: usize,
        signal: ze_event_handle_t, wait_count: u32, waits: *mut ze_event_handle_t,
    );
    zeCommandListAppendMemAdvise(
        list: ze_command_list_handle_t, device: ze_device_handle_t, ptr: *const void, size: usize,
        advice: u32,
    );
    zeCommandListAppendMemoryPrefetch(
        list: ze_command_list_handle_t, ptr: *const void, size: usize,
    );
    zeEventPoolCreate(
        context: ze_context_handle_t, desc: *const ze_event_pool_desc_t, device_count: u32,
        devices: *mut ze_device_handle_t, out: *mut ze_event_pool_handle_t,
    );
    zeEventPoolDestroy(pool: ze_event_pool_handle_t);
    zeEventCreate(
        pool: ze_event_pool_handle_t, desc: *const ze_event_desc_t, out: *mut ze_event_handle_t,
    );
    zeEventDestroy(event: ze_event_handle_t);
    zeEventQueryStatus(event: ze_event_handle_t);
    zeEventHostSynchronize(event: ze_event_handle_t, timeout: u64);
    zeEventHostSignal(event: ze_event_handle_t);
    zeEventHostReset(event: ze_event_handle_t);
    zeMemAllocDevice(
        context: ze_context_handle_t, desc: *const ze_device_mem_alloc_desc_t, size: usize,
        align: usize, device: ze_device_handle_t, out: *mut *mut void,
    );
    zeMemAllocHost(
        context: ze_context_handle_t, desc: *const ze_host_mem_alloc_desc_t, size: usize,
        align: usize, out: *mut *mut void,
    );
    zeMemAllocShared(
        context: ze_context_handle_t, device_desc: *const ze_device_mem_alloc_desc_t,
        host_desc: *const ze_host_mem_alloc_desc_t, size: usize, align: usize,
        device: ze_device_handle_t, out: *mut *mut void,
    );
    zeMemFree(context: ze_context_handle_t, ptr: *mut void);
    zeMemGetAllocProperties(
        context: ze_context_handle_t, ptr: *const void, out: *mut ze_memory_allocation_properties_t,
        device: *mut ze_device_handle_t,
    );
    zeMemGetAddressRange(
        context: ze_context_handle_t, ptr: *const void, base: *mut *mut void, size: *mut usize,
    );
    zeVirtualMemQueryPageSize(
        context: ze_context_handle_t, device: ze_device_handle_t, size: usize, out: *mut usize,
    );
    zeVirtualMemReserve(
        context: ze_context_handle_t, start: *const void, size: usize, out: *mut *mut void,
    );
    zeVirtualMemFree(context: ze_context_handle_t, ptr: *const void, size: usize);
    zeVirtualMemMap(
        context: ze_context_handle_t, ptr: *const void, size: usize, page: ze_physical_mem_handle_t,
        offset: usize, access: u32,
    );
    zeVirtualMemUnmap(context: ze_context_handle_t, ptr: *const void, size: usize);
    zePhysicalMemCreate(
        context: ze_context_handle_t, device: ze_device_handle_t, desc: *mut ze_physical_mem_desc_t,
        out: *mut ze_physical_mem_handle_t,
    );
    zePhysicalMemGetProperties(
        context: ze_context_handle_t, page: ze_physical_mem_handle_t,
        out: *mut ze_physical_mem_properties_t,
    );
    zePhysicalMemDestroy(context: ze_context_handle_t, page: ze_physical_mem_handle_t);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loader_that_cannot_be_opened_says_why() {
        // SAFETY: a directory is no library, so nothing runs.
        let error = unsafe { Library::new("/") }.unwrap_err();
        assert!(cannot_load(&error).contains("Is a directory"), "{}", cannot_load(&error));
    }
}
