//! The flags that choose a device and set up its pool.

use std::fmt;

use clap::builder::RangedU64ValueParser;
use serde::Serialize;
use streampool::internal::Size;
use streampool::sim::{Pace, Sim};
use streampool::{Backend, Backing, MemoryKind, Platform, Pool, host};

use super::{Failure, size};
use crate::replay::HOST_MEMORY;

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
    /// How far past the peak of live bytes to grow before moving pages, such as 0.05 or 5%
    /// [default: auto]
    #[arg(long, value_name = "FRACTION", help_heading = "Pool")]
    slack: Option<String>,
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
    let text = text.trim().to_ascii_lowercase().replace(['_', ' '], "-");
    if text == "auto" {
        return Ok(Choice::Auto);
    }
    let expected = "expected auto, host, sim, cuda, hip, level-zero or opencl";
    text.parse().map(Choice::Named).map_err(|_| expected.into())
}

/// A size as in the settings, where it may also be `none` or a percentage.
pub(super) fn parse_bound(text: &str) -> Result<Size, String> {
    text.parse().map_err(|expected| format!("expected {expected}"))
}

pub(super) fn parse_size(text: &str) -> Result<usize, String> {
    match parse_bound(text)? {
        Size::Bytes(bytes) if bytes != usize::MAX => Ok(bytes),
        _ => Err("expected a size such as 8GiB, 512MiB or 4096".into()),
    }
}

/// What the pool is for, which decides the device that stands in for a GPU.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Work,
    /// It touches no memory, so the host can hand out more than it has.
    Replay,
    /// Unless a back end is named, it is on `sim`, whose device then has this much memory.
    Forecast(usize),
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

    pub(super) fn open(&self, limit: Option<Size>, purpose: Purpose) -> Result<Target, Failure> {
        let (platform, sim) = self.platform(purpose)?;
        let (backend, devices) = (platform.name().to_owned(), platform.devices());
        let device = devices.get(self.device).ok_or_else(|| {
            let (ordinal, last) = (self.device, devices.len().saturating_sub(1));
            Failure::Input(format!("{backend} has no device {ordinal}; its last is {last}"))
        })?;

        // The command's own lines would explain nothing in an error.
        let mut builder = Pool::builder(device).settings("stacks=false")?;
        if let Some(settings) = &self.settings {
            builder = builder.settings(settings)?;
        }
        if let Some(backing) = self.backing {
            builder = builder.backing(backing);
        }
        if let Some(slack) = &self.slack {
            builder = builder.settings(&format!("slack={slack}"))?;
        }
        if let Some(limit) = limit {
            builder = builder
                .limit(limit.bytes("limit", MemoryKind::Device, || device.info().total_memory)?);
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

    fn platform(&self, purpose: Purpose) -> Result<(Platform, Option<Sim>), Failure> {
        let (choice, sim) = match (self.backend, purpose) {
            (Choice::Auto | Choice::Named(Backend::Sim), Purpose::Forecast(memory)) => {
                (Choice::Named(Backend::Sim), Sim::builder().memory(memory))
            }
            (choice, _) => (choice, Sim::builder()),
        };
        let platform = match choice {
            Choice::Named(Backend::Sim) => {
                let pace = self.sim_lag.filter(|_| self.lags()).map_or(Pace::AtOnce, Pace::Lag);
                let sim = sim.devices(self.sim_devices.unwrap_or(1)).pace(pace).build();
                return Ok((sim.platform(), Some(sim)));
            }
            _ if self.sim_lag.is_some() || self.sim_devices.is_some() => {
                return Err(Failure::Input("the --sim- flags need --backend sim".into()));
            }
            Choice::Named(backend) => backend.platform()?,
            Choice::Auto => streampool::default_device()?.platform().clone(),
        };
        if platform.name() == Backend::Host.name() && !matches!(purpose, Purpose::Work) {
            return Ok((host::Options::new().memory(HOST_MEMORY).platform()?, None));
        }
        Ok((platform, None))
    }
}

impl Place {
    /// Whether times there say nothing about a GPU.
    pub(super) fn is_simulated(&self) -> bool {
        self.backend == Backend::Sim.name()
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { backend, device, device_name, backing, limit_bytes } = self;
        writeln!(f, "back end       {backend}, device {device} ({device_name}), on {backing}")?;
        limit_bytes.map_or(Ok(()), |limit| writeln!(f, "limit          {}", size(limit)))
    }
}
