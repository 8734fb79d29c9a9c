//! What the devices of one platform share.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Mutex, OnceLock};

use opencl3::context::context::{create_context, release_context, retain_context};
use opencl3::device::Device;
use opencl3::error_codes::ClError;
use opencl3::types::{cl_context, cl_device_svm_capabilities};
use streampool_pool::DevicePtr;
use streampool_pool::backend::{DriverError, DriverResult};

use crate::memory::Slab;
use crate::queues::Queues;
use crate::status::{failed, report};

pub(crate) fn device_info_failed(error: ClError) -> DriverError {
    failed("clGetDeviceInfo")(error.0)
}

/// One `cl_context`, since only queues of one context can wait for each other.
pub(crate) struct Context {
    /// By ordinal.
    pub devices: Vec<Device>,
    /// By ordinal.
    pub queues: Vec<Queues>,
    /// What every device can do, since an allocation belongs to them all.
    pub svm: cl_device_svm_capabilities,
    pub max_alloc: usize,
    /// By base address. OpenCL cannot describe a pointer.
    pub slabs: Mutex<BTreeMap<DevicePtr, Slab>>,
    /// Made on first use, so that listing devices stays cheap.
    raw: OnceLock<DriverResult<usize>>,
}

impl Context {
    pub fn new(devices: Vec<Device>) -> DriverResult<Self> {
        let (mut svm, mut max_alloc) = (!0, usize::MAX);
        for device in &devices {
            svm &= device.svm_mem_capability();
            let largest = device.max_mem_alloc_size().map_err(device_info_failed)?;
            max_alloc = max_alloc.min(largest as usize);
        }
        let queues = devices.iter().map(|_| Queues::default()).collect();
        Ok(Self { devices, queues, svm, max_alloc, slabs: Mutex::default(), raw: OnceLock::new() })
    }

    /// Uses `context` rather than make one.
    ///
    /// # Safety
    ///
    /// `context` is live, and has exactly these devices.
    pub unsafe fn over(context: cl_context, devices: Vec<Device>) -> DriverResult<Self> {
        let mut this = Self::new(devices)?;
        // SAFETY: the caller's promise.
        unsafe { retain_context(context) }.map_err(failed("clRetainContext"))?;
        this.raw = Ok(context.expose_provenance()).into();
        Ok(this)
    }

    pub fn raw(&self) -> DriverResult<cl_context> {
        let made = self.raw.get_or_init(|| {
            let ids: Vec<_> = self.devices.iter().map(Device::id).collect();
            let context = create_context(&ids, ptr::null(), None, ptr::null_mut());
            Ok(context.map_err(failed("clCreateContext"))?.expose_provenance())
        });
        made.clone().map(ptr::with_exposed_provenance_mut)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.queues.clear();
        if let Some(&Ok(context)) = self.raw.get() {
            let context = ptr::with_exposed_provenance_mut(context);
            // SAFETY: the reference is ours.
            report("clReleaseContext", unsafe { release_context(context) });
        }
    }
}
