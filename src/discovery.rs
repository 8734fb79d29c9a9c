//! Finding back ends and devices.

use std::fmt;
use std::str::FromStr;

use crate::{Device, Error, Platform, Result};

/// A built-in back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Real memory, and queues on worker threads.
    Host,
    /// A simulated GPU.
    Sim,
    /// NVIDIA GPUs.
    Cuda,
    /// AMD GPUs.
    Hip,
    /// Intel GPUs.
    LevelZero,
    /// Any OpenCL device with shared virtual memory.
    OpenCl,
}

impl Backend {
    /// Every back end, whether or not it can run here. Vendors' own come before OpenCL.
    pub const ALL: &[Self] =
        &[Self::Host, Self::Sim, Self::Cuda, Self::Hip, Self::LevelZero, Self::OpenCl];

    /// The name that [`Display`](fmt::Display) writes and [`FromStr`] reads.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Sim => "sim",
            Self::Cuda => "cuda",
            Self::Hip => "hip",
            Self::LevelZero => "level-zero",
            Self::OpenCl => "opencl",
        }
    }

    /// The back end's devices, which are the same at every call.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if it has no driver or no device, or was left out of the build.
    pub fn platform(self) -> Result<Platform> {
        match self {
            Self::Host => crate::host::platform(),
            #[cfg(feature = "sim")]
            Self::Sim => {
                use std::sync::LazyLock;
                static PLATFORM: LazyLock<Platform> =
                    LazyLock::new(|| crate::sim::Sim::new().platform());
                Ok(PLATFORM.clone())
            }
            #[cfg(feature = "cuda")]
            Self::Cuda => crate::cuda::platform(),
            #[cfg(feature = "hip")]
            Self::Hip => crate::hip::platform(),
            #[cfg(feature = "level-zero")]
            Self::LevelZero => crate::level_zero::platform(),
            #[cfg(feature = "opencl")]
            Self::OpenCl => crate::opencl::platform(),
            #[allow(unreachable_patterns, reason = "it is reached when a feature is off")]
            _ => Err(Error::Unavailable {
                backend: self.to_string(),
                reason: format!("streampool was built without its `{self}` feature"),
            }),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|backend| backend.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|backend| backend.name()).collect();
            let reason = format!("`{name}` is not one of {}", names.join(", "));
            Error::Setting { name: "backend".into(), reason }
        })
    }
}

/// The first real GPU, or else the host.
pub fn default_device() -> Result<Device> {
    let real = Backend::ALL.iter().filter(|&&backend| backend != Backend::Sim);
    let mut devices = real.flat_map(|backend| backend.platform()).flat_map(|found| found.devices());
    match devices.find(|device| device.info().accelerator) {
        Some(gpu) => Ok(gpu),
        None => Backend::Host.platform()?.device(0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_round_trip_and_a_wrong_one_lists_them() {
        for &backend in Backend::ALL {
            assert_eq!(backend.to_string().parse::<Backend>().unwrap(), backend);
        }
        let error = "metal".parse::<Backend>().unwrap_err().to_string();
        assert!(error.contains("metal") && error.contains("level-zero"), "{error}");
    }

    #[test]
    fn a_back_end_gives_the_same_devices_or_a_reason() {
        for &backend in Backend::ALL {
            match backend.platform() {
                Ok(platform) => {
                    assert_eq!(platform.name(), backend.name());
                    assert!(!platform.devices().is_empty());
                    assert_eq!(platform.devices(), backend.platform().unwrap().devices());
                }
                Err(Error::Unavailable { backend: name, reason }) => {
                    assert!(name == backend.name() && !reason.is_empty());
                }
                Err(other) => panic!("{backend}: {other}"),
            }
        }
    }
}
