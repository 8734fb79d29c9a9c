//! Level Zero: an Intel GPU, or the test driver when run by `streampool-level-zero-rig`.

use std::ptr::null_mut;
use std::sync::Mutex;

use streampool::Platform;
use streampool::backend::RawQueue;
use streampool::internal::DeviceInternals;
use streampool::level_zero::internal::sys::*;
use streampool_level_zero_rig::{Config, Rig as TestDriver};

use super::{Release, Rig};

struct LevelZero {
    platform: Platform,
    test_driver: Option<&'static TestDriver>,
    /// The pool of each hold's event.
    event_pools: Mutex<Vec<ze_event_pool_handle_t>>,
}

/// Each case has a context of its own, so that the loader can count what it leaves behind.
pub fn open() -> Result<Box<dyn Rig>, String> {
    let test_driver = TestDriver::start(Config { memory: 4 << 30, ..Config::default() });
    // SAFETY: the devices share a context.
    let platform =
        unsafe { Platform::new("level-zero", streampool::level_zero::internal::drivers()?) };
    Ok(Box::new(LevelZero { platform, test_driver, event_pools: Mutex::default() }))
}

impl Rig for LevelZero {
    fn platform(&self) -> &Platform {
        &self.platform
    }

    /// Makes the list wait for an event that only the host signals.
    fn hold(&self, device: usize, queue: RawQueue) -> Release {
        let (api, device) = (Api::get().unwrap(), self.platform.device(device).unwrap());
        let driver = device.dyn_driver();
        let natives = driver.natives().unwrap();
        let context = ze_context_handle_t(natives.context().unwrap());
        let (flags, scope) = (ZE_EVENT_POOL_FLAG_HOST_VISIBLE, ZE_EVENT_SCOPE_FLAG_HOST);
        let pool_desc = ze_event_pool_desc_t { flags, count: 1, ..Default::default() };
        let event_desc = ze_event_desc_t { signal: scope, wait: scope, ..Default::default() };
        let (mut pool, mut event) = Default::default();
        // SAFETY: the queue is live, and the rest is made here.
        unsafe {
            api.zeEventPoolCreate(context, &pool_desc, 0, null_mut(), &raw mut pool).unwrap();
            api.zeEventCreate(pool, &event_desc, &raw mut event).unwrap();
            let gate = natives.import_event(event.0).unwrap();
            driver.wait(queue, gate).unwrap();
            natives.drop_imported_event(gate, true).unwrap();
        }
        self.event_pools.lock().unwrap().push(pool);
        // SAFETY: the back end destroys the event only once it has fired.
        Box::new(move || unsafe { api.zeEventHostSignal(event) }.unwrap())
    }

    fn verdict(&self) -> Result<(), String> {
        let violations = self.test_driver.map(|rig| rig.sim.take_violations()).unwrap_or_default();
        violations.first().map_or(Ok(()), |violation| Err(violation.to_string()))
    }
}

impl Drop for LevelZero {
    fn drop(&mut self) {
        self.platform
            .devices()
            .iter()
            .for_each(|device| device.dyn_driver().synchronize().unwrap());
        for &pool in self.event_pools.get_mut().unwrap().iter() {
            // SAFETY: waiting for the devices made the back end destroy the pool's event.
            unsafe { Api::get().unwrap().zeEventPoolDestroy(pool) }.unwrap();
        }
    }
}
