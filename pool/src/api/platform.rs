//! One back end's devices, and what they share.

use std::fmt;

use super::device::{Device, DeviceState};
use crate::backend::{Driver, Link, Reports};
use crate::base::{Error, Result};
use crate::order::Timelines;
use crate::share::Exchange;
use crate::sync::Arc;

/// The devices of one back end. Their queues can wait for each other.
///
/// Dropping its last handle, with all its devices, queues, pools and buffers, waits for pending
/// frees and returns their memory. The built-in back ends' platforms last as long as the process.
#[derive(Clone)]
pub struct Platform(pub(crate) Arc<PlatformState>);

pub(crate) struct PlatformState {
    pub devices: Vec<DeviceState>,
    pub timelines: Arc<Timelines>,
    pub reports: Arc<Reports>,
    pub sharing: Exchange,
}

impl Platform {
    /// Makes a platform of `drivers`, whose positions are their ordinals. Makes no driver call.
    ///
    /// # Safety
    ///
    /// The drivers are devices of one back end, which understand each other's events and addresses.
    pub unsafe fn new(name: &str, drivers: Vec<Arc<dyn Driver>>) -> Self {
        crate::sync::prepare();
        let reports = Arc::new(Reports::new(name));
        let link = |(ordinal, driver)| Arc::new(Link::new(driver, ordinal, reports.clone()));
        let links: Vec<_> = drivers.into_iter().enumerate().map(link).collect();
        let timelines = Arc::new(Timelines::new(&links));
        let devices: Vec<_> = links.into_iter().map(DeviceState::new).collect();
        let registries = devices.iter().map(|device| device.registry.clone()).collect();
        let sharing = Exchange::new(timelines.clone(), registries, reports.clone());
        Self(Arc::new(PlatformState { devices, timelines, reports, sharing }))
    }

    /// The back end's name.
    pub fn name(&self) -> &str {
        &self.0.reports.platform
    }

    /// All its devices.
    pub fn devices(&self) -> Vec<Device> {
        (0..self.0.devices.len()).map(|ordinal| Device::new(self.clone(), ordinal)).collect()
    }

    /// The device with this ordinal.
    pub fn device(&self, ordinal: usize) -> Result<Device> {
        let count = self.0.devices.len();
        if ordinal >= count {
            let reason = format!("there is no device {ordinal}, as it has {count}");
            return Err(Error::Unavailable { backend: self.name().to_owned(), reason });
        }
        Ok(Device::new(self.clone(), ordinal))
    }

    /// Sends failures that have no caller, as in a drop, to `handler` rather than to `log`.
    ///
    /// It runs with no pool lock held, on any thread. A panic in it goes no further.
    pub fn on_error(&self, handler: impl Fn(&Error) + Send + Sync + 'static) {
        // A forked child reports nothing, and may have inherited the handler's lock held.
        if !self.0.is_forked() {
            self.0.reports.set_handler(Arc::new(handler));
        }
    }
}

impl PartialEq for Platform {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Platform {}

impl fmt::Debug for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Platform").field(&self.name()).finish()
    }
}

impl PlatformState {
    fn is_forked(&self) -> bool {
        self.devices.iter().any(|device| device.link.is_forked())
    }
}

impl Drop for PlatformState {
    fn drop(&mut self) {
        if !self.is_forked() {
            self.sharing.shut_down();
        }
        for device in self.devices.iter().filter(|device| !device.link.is_forked()) {
            for core in device.registry.all() {
                core.enter_drop(|| core.tear_down());
            }
            self.timelines.join_sweeper(&device.link);
        }
    }
}
