//! What a device is, and how much of its memory is taken.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use streampool_pool::backend::{
    DeviceInfo, DriverError, DriverErrorKind, DriverResult, MemoryInfo,
};

use crate::status::{output, outputs};
use crate::sys::*;

const INTEL: u32 = 0x8086;

/// The bytes that we hold on each device, through any context.
static HELD: Mutex<BTreeMap<usize, Arc<AtomicUsize>>> = Mutex::new(BTreeMap::new());

/// One device's properties and budget.
pub(crate) struct Hardware {
    api: &'static Api,
    pub handle: ze_device_handle_t,
    pub info: DeviceInfo,
    pub max_alloc: usize,
    /// Whether a slab may be larger, by the extension for relaxed limits, as on Intel's driver.
    pub relaxes_limits: bool,
    /// The ordinal of the queue group that runs kernels.
    pub compute_group: u32,
    /// How many engines that group has.
    pub engines: u32,
    pub host_memory: bool,
    pub shared_memory: bool,
    /// Whether the host may touch a shared allocation while the device works on another part of it.
    pub concurrent_shared_access: bool,
    /// Whether it can use the shared memory of other devices.
    pub cross_device_memory: bool,
    /// Whether a page may be at two addresses at once. Intel's driver keeps one address for each
    /// page, and refuses a second.
    pub maps_twice: bool,
    held: Arc<AtomicUsize>,
}

impl Hardware {
    /// # Safety
    ///
    /// `handle` is a device.
    pub unsafe fn query(api: &'static Api, handle: ze_device_handle_t) -> DriverResult<Self> {
        // SAFETY: the device is live, and each output has its `stype` and room for its count.
        let (properties, access, memories, groups) = unsafe {
            (
                output(|out| api.zeDeviceGetProperties(handle, out))?,
                output(|out| api.zeDeviceGetMemoryAccessProperties(handle, out))?,
                outputs(|n, out| api.zeDeviceGetMemoryProperties(handle, n, out))?,
                outputs(|n, out| api.zeDeviceGetCommandQueueGroupProperties(handle, n, out))?,
            )
        };
        let compute_group = groups
            .iter()
            .position(|group| group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE != 0)
            .ok_or(DriverError::unsupported(
                "zeDeviceGetCommandQueueGroupProperties",
                "the device has no compute engine",
            ))?;

        let name = CStr::from_bytes_until_nul(&properties.name).unwrap_or_default();
        // We allocate from the first memory only.
        let total = memories.first().map_or(0, |memory| memory.totalSize as usize);
        let mut info = DeviceInfo::new(name.to_string_lossy(), total);
        info.uuid = Some(properties.uuid);
        info.accelerator = properties.r#type != ZE_DEVICE_TYPE_CPU;
        let usable = |capabilities| capabilities & ZE_MEMORY_ACCESS_CAP_FLAG_RW != 0;
        let shared = access.sharedSingleDeviceAllocCapabilities;
        Ok(Self {
            api,
            handle,
            info,
            max_alloc: properties.maxMemAllocSize as usize,
            relaxes_limits: properties.vendorId == INTEL,
            compute_group: compute_group as u32,
            engines: groups[compute_group].numQueues,
            host_memory: usable(access.hostAllocCapabilities),
            shared_memory: usable(shared),
            concurrent_shared_access: shared & ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT != 0,
            cross_device_memory: usable(access.sharedCrossDeviceAllocCapabilities),
            maps_twice: properties.vendorId != INTEL,
            held: HELD.lock().entry(handle.0).or_default().clone(),
        })
    }

    /// The lesser of what we have left and what the driver says it has.
    pub fn memory_info(&self) -> DriverResult<MemoryInfo> {
        // A driver without this extension leaves the figure as it is.
        let mut usable = ze_device_usablemem_size_ext_properties_t {
            currUsableMemSize: u64::MAX,
            ..Default::default()
        };
        let mut properties =
            ze_device_properties_t { pNext: (&raw mut usable).cast(), ..Default::default() };
        // SAFETY: the device is live, and both structures outlive the call.
        unsafe { self.api.zeDeviceGetProperties(self.handle, &raw mut properties)? };
        let total = self.info.total_memory;
        let free = (total - self.held.load(Relaxed)).min(usable.currUsableMemSize as usize);
        Ok(MemoryInfo::new(free, total))
    }

    /// Runs `allocate` if `size` bytes fit. The pool checks too, but two pools can race, and an
    /// overcommitted device is lost.
    pub fn within_budget<T>(
        &self,
        call: &'static str,
        size: usize,
        allocate: impl FnOnce() -> DriverResult<T>,
    ) -> DriverResult<T> {
        let MemoryInfo { free, total, .. } = self.memory_info()?;
        let charge = |held: usize| held.checked_add(size).filter(|&held| held <= total);
        if size > free || self.held.fetch_update(Relaxed, Relaxed, charge).is_err() {
            return Err(DriverError::new(
                DriverErrorKind::OutOfMemory,
                call,
                ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY.into(),
                format!("{size} bytes would overcommit the device, which has {free} free"),
            ));
        }
        allocate().inspect_err(|_| self.refund(size))
    }

    /// Returns bytes to the budget.
    pub fn refund(&self, size: usize) {
        self.held.fetch_sub(size, Relaxed);
    }

    /// Refuses an allocation that no amount of free memory would allow.
    pub fn check_size(&self, call: &'static str, size: usize) -> DriverResult<()> {
        if size <= self.max_alloc {
            return Ok(());
        }
        Err(DriverError::new(
            DriverErrorKind::Unsupported,
            call,
            ZE_RESULT_ERROR_UNSUPPORTED_SIZE.into(),
            format!("{size} bytes exceed the largest single allocation, {} bytes", self.max_alloc),
        ))
    }
}
