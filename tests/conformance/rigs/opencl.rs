//! OpenCL: a queue is held by a barrier on a user event.

use opencl3::event::{CL_COMPLETE, Event, create_user_event, set_user_event_status};
use streampool::Platform;
use streampool::backend::RawQueue;
use streampool::internal::DeviceInternals;

use super::{Release, Rig};

struct OpenCl(Platform);

pub fn open() -> Result<Box<dyn Rig>, String> {
    Ok(Box::new(OpenCl(streampool::opencl::platform().map_err(|error| error.to_string())?)))
}

impl Rig for OpenCl {
    fn platform(&self) -> &Platform {
        &self.0
    }

    fn hold(&self, device: usize, queue: RawQueue) -> Release {
        let device = self.0.device(device).unwrap();
        let (driver, natives) = (device.dyn_driver(), device.dyn_driver().natives().unwrap());
        let gate = Event::new(create_user_event(natives.context().unwrap() as _).unwrap());
        // SAFETY: the suite passes live queues, and the event is live.
        unsafe {
            let imported = natives.import_event(gate.get() as _).unwrap();
            driver.wait(queue, imported).unwrap();
            natives.drop_imported_event(imported, false).unwrap();
        }
        Box::new(move || set_user_event_status(gate.get(), CL_COMPLETE).unwrap())
    }
}
