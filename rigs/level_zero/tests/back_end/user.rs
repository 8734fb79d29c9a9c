//! A program that calls Level Zero itself.

use std::ptr::null_mut;

use streampool_level_zero::internal::sys::*;
use streampool_pool::backend::{Driver, DriverResult};

pub fn output<T: Default>(call: impl FnOnce(*mut T) -> DriverResult<()>) -> T {
    let mut value = T::default();
    call(&raw mut value).unwrap();
    value
}

pub struct User {
    pub api: &'static Api,
    pub context: ze_context_handle_t,
    pub device: ze_device_handle_t,
}

impl User {
    /// With a context of its own, on the first device.
    pub fn new() -> Self {
        let api = Api::get().unwrap();
        let flags = ZE_INIT_DRIVER_TYPE_FLAG_GPU;
        let mut gpus = ze_init_driver_type_desc_t { flags, ..Default::default() };
        // SAFETY: the handles are live, and each pointer is to a local of the call's type.
        unsafe {
            let driver = output(|out| api.zeInitDrivers(&mut 1, out, &mut gpus));
            let device = output(|out| api.zeDeviceGet(driver, &mut 1, out));
            let context = output(|out| api.zeContextCreate(driver, &Default::default(), out));
            Self { api, context, device }
        }
    }

    /// In the back end's context.
    pub fn beside(device: &dyn Driver) -> Self {
        let natives = device.natives().unwrap();
        let context = ze_context_handle_t(natives.context().unwrap());
        Self { api: Api::get().unwrap(), context, device: ze_device_handle_t(natives.device()) }
    }

    pub fn list(&self, flags: u32) -> ze_command_list_handle_t {
        let mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS;
        let desc = ze_command_queue_desc_t { ordinal: 1, flags, mode, ..Default::default() };
        // SAFETY: the handles are live, and each pointer is to a local of the call's type.
        output(|out| unsafe {
            self.api.zeCommandListCreateImmediate(self.context, self.device, &desc, out)
        })
    }

    pub fn alloc(&self, size: usize) -> DriverResult<*mut void> {
        let (desc, mut ptr) = (Default::default(), null_mut());
        // SAFETY: the handles are live, and each pointer is to a local of the call's type.
        unsafe { self.api.zeMemAllocDevice(self.context, &desc, size, 0, self.device, &mut ptr)? };
        Ok(ptr)
    }

    /// An event that fires after the list's work, and its pool.
    pub fn signal(&self, list: usize) -> (ze_event_handle_t, ze_event_pool_handle_t) {
        let (flags, scope) = (ZE_EVENT_POOL_FLAG_HOST_VISIBLE, ZE_EVENT_SCOPE_FLAG_HOST);
        let pool = ze_event_pool_desc_t { flags, count: 1, ..Default::default() };
        let event = ze_event_desc_t { signal: scope, wait: scope, ..Default::default() };
        let (api, list) = (self.api, ze_command_list_handle_t(list));
        // SAFETY: the handles are live, and each pointer is to a local of the call's type.
        unsafe {
            let pool = output(|out| api.zeEventPoolCreate(self.context, &pool, 0, null_mut(), out));
            let event = output(|out| api.zeEventCreate(pool, &event, out));
            api.zeCommandListAppendBarrier(list, event, 0, null_mut()).unwrap();
            (event, pool)
        }
    }

    pub fn destroy(self) {
        // SAFETY: the context is ours, and is not used again.
        unsafe { self.api.zeContextDestroy(self.context) }.unwrap();
    }
}
