//! `streampool devices`.

use std::fmt;

use serde::Serialize;
use streampool::{Backend, Device, Error};

use super::{Failure, print, size};

#[derive(Serialize)]
struct Listing(Vec<Entry>);

#[derive(Serialize)]
struct Entry {
    backend: String,
    devices: Vec<Description>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

#[derive(Serialize)]
struct Description {
    ordinal: usize,
    name: String,
    total_memory_bytes: usize,
}

pub(super) fn run(json: bool) -> Result<(), Failure> {
    print(&Listing(Backend::ALL.iter().copied().map(entry).collect()), json)
}

fn entry(backend: Backend) -> Entry {
    let (devices, reason) = match backend.platform() {
        Ok(platform) => (platform.devices().iter().map(describe).collect(), None),
        Err(Error::Unavailable { reason, .. }) => (Vec::new(), Some(reason)),
        Err(error) => (Vec::new(), Some(error.to_string())),
    };
    Entry { backend: backend.to_string(), devices, reason }
}

fn describe(device: &Device) -> Description {
    let info = device.info();
    Description {
        ordinal: device.ordinal(),
        name: info.name,
        total_memory_bytes: info.total_memory,
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Entry { backend, devices, reason } in &self.0 {
            for Description { ordinal, name, total_memory_bytes } in devices {
                writeln!(f, "{backend:<11} {ordinal}: {name}, {}", size(*total_memory_bytes))?;
            }
            if let Some(reason) = reason {
                writeln!(f, "{backend:<11} none: {reason}")?;
            }
        }
        Ok(())
    }
}
