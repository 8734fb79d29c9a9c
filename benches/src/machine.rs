//! The device and the processors that a run uses.

use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use core_affinity::CoreId;
use streampool::{Backend, Device};

/// The first CUDA device or the host, and the processors to pin threads to.
pub struct Machine {
    pub(crate) device: Device,
    /// One processor of each core first, then their siblings.
    pub(crate) cpus: Vec<usize>,
}

impl Machine {
    /// Opens CUDA, unless `host` is set or there is no such device.
    pub fn open(host: bool) -> Result<Self> {
        let cuda = (!host).then(|| Backend::Cuda.platform().ok()).flatten();
        let device = cuda.map_or_else(|| Backend::Host.platform(), Ok)?.device(0)?;
        let allowed = core_affinity::get_core_ids().context("cannot list the processors")?;
        // Processor 0 takes most interrupts, so it comes last of the cores.
        let mut cpus: Vec<_> = allowed.iter().rev().map(|core| core.id).collect();
        cpus.sort_by_key(|&cpu| !is_first_of_core(cpu));
        Ok(Self { device, cpus })
    }

    pub(crate) fn is_cuda(&self) -> bool {
        self.device.platform().name() == "cuda"
    }

    /// The hardware, in a line.
    pub fn describe(&self) -> Result<String> {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
        let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name"));
        let model = model.unwrap_or("unknown").trim_matches([' ', '\t', ':']);
        let host = format!("{} processors, {model}", self.cpus.len());
        if !self.is_cuda() {
            return Ok(format!("The `host` back end; {host}"));
        }
        let mut version = 0;
        // SAFETY: the driver is there, and the pointer is to a local.
        unsafe { cudarc::driver::sys::cuDriverGetVersion(&mut version) }.result()?;
        let (name, major, minor) = (&self.device.info().name, version / 1000, version % 1000 / 10);
        Ok(format!("{name}, CUDA {major}.{minor}; {host}"))
    }

    /// Runs `work` on a thread that stays on one processor.
    pub(crate) fn pinned<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let id = self.cpus[0];
        let work = || {
            ensure!(core_affinity::set_for_current(CoreId { id }), "cannot pin to processor {id}");
            work()
        };
        thread::scope(|scope| scope.spawn(work).join().expect("a timed thread panicked"))
    }
}

fn is_first_of_core(cpu: usize) -> bool {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    let siblings = fs::read_to_string(path).unwrap_or_default();
    let first = siblings.trim().split([',', '-']).next().and_then(|first| first.parse().ok());
    first.is_none_or(|first: usize| first == cpu)
}
