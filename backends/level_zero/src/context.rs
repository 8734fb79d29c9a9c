//! A context, which all devices of a platform share so that their queues can wait for each other.

use std::sync::Arc;

use parking_lot::Mutex;
use streampool_pool::backend::{Driver, DriverResult};

use crate::driver::LevelZero;
use crate::hardware::Hardware;
use crate::lists::Lists;
use crate::signals::Signals;
use crate::status::log_failure;
use crate::sys::*;

pub(crate) struct Context {
    pub api: &'static Api,
    pub handle: ze_context_handle_t,
    /// By ordinal.
    pub devices: Vec<Hardware>,
    pub lists: Lists,
    pub signals: Signals,
    /// Held while advice is applied, since some takes two calls.
    pub advising: Mutex<()>,
    owned: bool,
    /// A forked child must make no driver call.
    process: u32,
}

impl Context {
    /// # Safety
    ///
    /// `handle` is a context that has these devices, and it outlives the result.
    pub unsafe fn new(
        api: &'static Api,
        handle: ze_context_handle_t,
        devices: Vec<Hardware>,
        owned: bool,
    ) -> Arc<Self> {
        let handles = devices.iter().map(|device| device.handle).collect();
        Arc::new(Self {
            api,
            handle,
            devices,
            lists: Lists::default(),
            // SAFETY: the caller's promise; `drop` closes the signals first.
            signals: unsafe { Signals::new(api, handle, handles) },
            advising: Mutex::default(),
            owned,
            process: std::process::id(),
        })
    }

    pub fn drivers(self: Arc<Self>) -> Vec<Arc<dyn Driver>> {
        let driver = |ordinal| Arc::new(LevelZero { context: self.clone(), ordinal }) as _;
        (0..self.devices.len()).map(driver).collect()
    }

    pub fn ordinal(&self, handle: ze_device_handle_t) -> Option<usize> {
        self.devices.iter().position(|device| device.handle == handle)
    }

    fn close(&self) -> DriverResult<()> {
        self.close_lists()?;
        self.signals.close()?;
        // SAFETY: the context is ours, and all that we made in it is gone.
        if self.owned { unsafe { self.api.zeContextDestroy(self.handle) } } else { Ok(()) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            log_failure(self.close());
        }
    }
}
