//! The device and the processors that a run uses.

use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use core_affinity::CoreId;
use streampool::{Backend, Device, Pool, host};
use streampool_cli::replay::{Allocator, HOST_MEMORY};

use crate::cuda;

/// The first device of a back end, and the processors to pin threads to.
pub struct Machine {
    /// The device.
    pub device: Device,
    /// One processor of each core first, then their siblings.
    pub cpus: Vec<usize>,
    cores: usize,
    pub(crate) context: Option<cuda::Context>,
}

impl Machine {
    /// Opens `backend`; by default CUDA, or the host if there is no such device.
    pub fn open(backend: Option<Backend>) -> Result<Self> {
        let found = if Backend::Cuda.platform().is_ok() { Backend::Cuda } else { Backend::Host };
        let backend = backend.unwrap_or(found);
        let platform = match backend {
            Backend::Host => host::Options::new().memory(HOST_MEMORY).platform()?,
            _ => backend.platform()?,
        };
        let device = platform.device(0)?;
        let context = (backend == Backend::Cuda).then(cuda::Context::primary).transpose()?;

        let allowed = core_affinity::get_core_ids().context("cannot list the processors")?;
        let (mut cpus, siblings): (Vec<_>, Vec<_>) =
            allowed.iter().map(|core| core.id).partition(|&cpu| is_first_of_core(cpu));
        let cores = cpus.len();
        // Processor 0 takes most interrupts, so it comes last.
        cpus.reverse();
        cpus.extend(siblings);

        // What a driver does only once must not land in a first pass, or on a pinned thread, whose
        // affinity the driver's own threads would inherit.
        warm_up(&Pool::builder(&device).build()?)?;
        if let Some(context) = context {
            warm_up(&cuda::MemPool::new(context)?)?;
        }
        Ok(Self { device, cpus, cores, context })
    }

    /// Whether the device is CUDA's, where the peers can run.
    pub fn is_cuda(&self) -> bool {
        self.context.is_some()
    }

    /// The hardware, in a line.
    pub fn describe(&self) -> String {
        let field = |path: &str, prefix: &str| {
            let text = fs::read_to_string(path).unwrap_or_default();
            let value = text.lines().find_map(|line| line.strip_prefix(prefix));
            value.map_or("unknown", |value| value.trim_matches([' ', '\t', ':'])).to_owned()
        };
        let cuda = self.context.map(|context| format!(", driver for CUDA {}", context.version()));
        format!(
            "{} (`{}`{}); {}, {} cores, {} threads; kernel {}",
            self.device.info().name,
            self.device.platform().name(),
            cuda.unwrap_or_default(),
            field("/proc/cpuinfo", "model name"),
            self.cores,
            self.cpus.len(),
            field("/proc/sys/kernel/osrelease", ""),
        )
    }

    /// Runs `work` on that many pinned threads at once, each with the device's context current.
    pub fn on_threads<T: Send>(
        &self,
        threads: usize,
        work: impl Fn(Result<()>) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        thread::scope(|scope| {
            let spawn = |&cpu| {
                let work = &work;
                scope.spawn(move || work(self.enter(cpu)))
            };
            let threads: Vec<_> = self.cpus[..threads].iter().map(spawn).collect();
            threads.into_iter().map(|t| t.join().expect("a timed thread panicked")).collect()
        })
    }

    /// Runs `work` on one such thread.
    pub fn on_thread<T: Send>(&self, work: impl Fn() -> Result<T> + Sync) -> Result<T> {
        Ok(self.on_threads(1, |entered| entered.and_then(|()| work()))?.remove(0))
    }

    fn enter(&self, id: usize) -> Result<()> {
        ensure!(core_affinity::set_for_current(CoreId { id }), "cannot pin to processor {id}");
        Ok(self.context.map_or(Ok(()), cuda::Context::make_current)?)
    }
}

fn is_first_of_core(cpu: usize) -> bool {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    let siblings = fs::read_to_string(path).unwrap_or_default();
    let first = siblings.trim().split([',', '-']).next().and_then(|first| first.parse().ok());
    first.is_none_or(|first: usize| first == cpu)
}

fn warm_up(allocator: &impl Allocator) -> Result<()> {
    let queue = allocator.create_queue()?;
    // SAFETY: the block is fresh.
    unsafe { allocator.free(&queue, allocator.alloc(&queue, 1)?)? };
    Ok(allocator.synchronize()?)
}
