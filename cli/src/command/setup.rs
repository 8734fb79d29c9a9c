//! The flags that choose a device and set up its pool.

use std::fmt;

use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use serde::Serialize;
use streampool::sim::{Pace, Sim};
use streampool::{Backend, Backing, Platform, Pool, host};

use super::{Failure, size};

#[derive(clap::Args)]
pub(super) struct Setup {
    /// auto (the first GPU, or else the host), host, sim, cuda, hip, level-zero or opencl
    #[arg(long, default_value = "auto", value_parser = parse_choice, help_heading = "Device")]
    backend: Choice,
    /// The device's ordinal
    #[arg(long, default_value_t = 0, value_name = "N", help_heading = "Device")]
    device: usize,
    /// How many operations sim's queues run behind the host [default: 0]
    #[arg(long, value_name = "N", help_heading = "Device")]
    sim_lag: Option<u64>,
    /// How many devices sim has [default: 1]
    #[arg(long, value_name = "N", value_parser = count(64), help_heading = "Device")]
    sim_devices: Option<usize>,

    /// pages or slabs [default: pages where the back end has them]
    #[arg(long, help_heading = "Pool")]
    backing: Option<Backing>,
    /// How far past the peak of live bytes to grow before moving pages, such as 0.05 [default:
    /// adapts]
    #[arg(long, value_name = "FRACTION", help_heading = "Pool")]
    slack: Option<f64>,
    /// Any settings, as in the STREAMPOOL variable: initial_size=1GiB,alignment=512
    #[arg(long, value_name = "LIST", help_heading = "Pool")]
    settings: Option<String>,
}

#[derive(Clone, Copy)]
enum Choice {
    Auto,
    Named(Backend),
}

fn parse_choice(text: &str) -> Result<Choice, String> {
    if text == "auto" {
        return Ok(Choice::Auto);
    }
    let expected = "expected auto, host, sim, cuda, hip, level-zero or opencl";
    text.parse().map(Choice::Named).map_err(|_| expected.into())
}

pub(super) fn parse_size(text: &str) -> Result<usize, String> {
    let bytes = text.parse::<ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok());
    bytes.ok_or_else(|| "expected a size such as 8GiB, 512MiB or 4096".into())
}

/// Takes a number from 1 to `most`.
pub(super) fn count(most: u64) -> RangedU64ValueParser<usize> {
    (1..=most).into()
}

/// A fresh pool.
pub(super) struct Target {
    pub(super) pool: Pool,
    /// The simulator behind it, if that is the back end.
    pub(super) sim: Option<Sim>,
    pub(super) place: Place,
}

/// Where a command ran.
#[derive(Serialize)]
pub(super) struct Place {
    backend: String,
    device: usize,
    device_name: String,
    backing: String,
    limit_bytes: Option<usize>,
}

impl Setup {
    pub(super) fn lags(&self) -> bool {
        self.sim_lag.is_some_and(|lag| lag > 0)
    }

    /// `host_memory` replaces the machine's memory as what the host back end may hand out.
    pub(super) fn open(
        &self,
        limit: Option<usize>,
        host_memory: Option<usize>,
    ) -> Result<Target, Failure> {
        let (platform, sim) = self.platform(host_memory)?;
        let (backend, devices) = (platform.name().to_owned(), platform.devices());
        let device = devices.get(self.device).ok_or_else(|| {
            let (ordinal, last) = (self.device, devices.len().saturating_sub(1));
            Failure::Input(format!("{backend} has no device {ordinal}; its last is {last}"))
        })?;

        let mut builder = Pool::builder(device);
        if let Some(settings) = &self.settings {
            builder = builder.settings(settings)?;
        }
        if let Some(backing) = self.backing {
            builder = builder.backing(backing);
        }
        if let Some(slack) = self.slack {
            builder = builder.slack(slack);
        }
        if let Some(limit) = limit {
            builder = builder.limit(limit);
        }
        let pool = builder.build()?;
        let place = Place {
            backend,
            device: self.device,
            device_name: device.info().name,
            backing: pool.backing().to_string(),
            limit_bytes: pool.limit(),
        };
        Ok(Target { pool, sim, place })
    }

    fn platform(&self, host_memory: Option<usize>) -> Result<(Platform, Option<Sim>), Failure> {
        let platform = match self.backend {
            Choice::Named(Backend::Sim) => {
                let pace = self.sim_lag.filter(|_| self.lags()).map_or(Pace::AtOnce, Pace::Lag);
                let sim = Sim::builder().devices(self.sim_devices.unwrap_or(1)).pace(pace).build();
                return Ok((sim.platform(), Some(sim)));
            }
            _ if self.sim_lag.is_some() || self.sim_devices.is_some() => {
                return Err(Failure::Input("the --sim- flags need --backend sim".into()));
            }
            Choice::Named(backend) => backend.platform()?,
            Choice::Auto => streampool::default_device()?.platform().clone(),
        };
        match host_memory.filter(|_| platform.name() == Backend::Host.to_string()) {
            Some(bytes) => Ok((host::Options::new().memory(bytes).platform()?, None)),
            None => Ok((platform, None)),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { backend, device, device_name, backing, limit_bytes } = self;
        writeln!(f, "back end       {backend}, device {device} ({device_name}), on {backing}")?;
        limit_bytes.map_or(Ok(()), |limit| writeln!(f, "limit          {}", size(limit)))
    }
}
