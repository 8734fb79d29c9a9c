//! Finding devices.

use std::sync::Arc;

use streampool_pool::backend::{Driver, DriverErrorKind, DriverResult};

use crate::context::Context;
use crate::hardware::Hardware;
use crate::status::{output, outputs};
use crate::sys::*;

/// The devices of the first GPU driver that has any, in a new context; or why there are none.
pub fn drivers() -> Result<Vec<Arc<dyn Driver>>, String> {
    match first_context(Api::get()?) {
        Ok(Some(context)) => Ok(context.drivers()),
        Ok(None) => Err("no Level Zero driver has a GPU".into()),
        Err(error) if matches!(error.kind, DriverErrorKind::ShutDown) => {
            Err(format!("found no GPU with a driver for Level Zero 1.10 or later: {error}"))
        }
        Err(error) => Err(error.to_string()),
    }
}

fn first_context(api: &'static Api) -> DriverResult<Option<Arc<Context>>> {
    let mut gpus =
        ze_init_driver_type_desc_t { flags: ZE_INIT_DRIVER_TYPE_FLAG_GPU, ..Default::default() };
    // SAFETY: every handle comes from the call before, and the new context is ours alone.
    unsafe {
        for driver in outputs(|count, out| api.zeInitDrivers(count, out, &raw mut gpus))? {
            let devices = query(api, outputs(|count, out| api.zeDeviceGet(driver, count, out))?)?;
            if !devices.is_empty() {
                let desc = ze_context_desc_t::default();
                let handle = output(|out| api.zeContextCreate(driver, &desc, out))?;
                return Ok(Some(Context::new(api, handle, devices, true)));
            }
        }
    }
    Ok(None)
}

/// These devices in the user's context.
///
/// # Safety
///
/// The context has these devices, and is either `owned` or outlives the result.
pub(crate) unsafe fn drivers_in(
    context: usize,
    devices: &[usize],
    owned: bool,
) -> Result<Vec<Arc<dyn Driver>>, String> {
    if context == 0 || devices.is_empty() || devices.contains(&0) {
        return Err("a context and at least one device are needed, and none may be null".into());
    }
    let api = Api::get()?;
    // SAFETY: the caller's promise.
    let context = unsafe {
        let devices = query(api, devices.iter().copied().map(ze_device_handle_t));
        let devices = devices.map_err(|error| error.to_string())?;
        Context::new(api, ze_context_handle_t(context), devices, owned)
    };
    context.lists.expect_foreign();
    Ok(context.drivers())
}

unsafe fn query(
    api: &'static Api,
    devices: impl IntoIterator<Item = ze_device_handle_t>,
) -> DriverResult<Vec<Hardware>> {
    // SAFETY: the caller's devices are live.
    devices.into_iter().map(|device| unsafe { Hardware::query(api, device) }).collect()
}
