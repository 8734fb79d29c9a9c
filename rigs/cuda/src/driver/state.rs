//! What the driver remembers, and how its functions are declared.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock};

pub use cudarc::driver::sys::CUresult::{self, *};
pub use streampool_rig_kit::{Failure, Machine, Outcome, ready, require};
use streampool_sim::{Sim, SimDriver};

use super::captures::Capture;
use super::contexts::Context;
use super::events::Event;
use super::graphs::Graphs;
use super::hints::PageHints;
use super::pages::{Mapping, Page};
use super::slabs::{Place, Slab};
use super::streams::Stream;
use crate::findings::report;
use crate::switches::{self, Switches};

pub static SWITCHES: LazyLock<Switches> = LazyLock::new(|| {
    std::env::var(switches::VARIABLE).unwrap_or_default().parse().expect("the run checked them")
});

/// The number of the GPU behind each ordinal. As in CUDA, the list ends at its first bad entry.
pub static GPUS: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else {
        return (0..SWITCHES.gpus).collect();
    };
    list.split(',').map_while(|gpu| gpu.parse().ok().filter(|&gpu| gpu < SWITCHES.gpus)).collect()
});

/// The simulator has no limit on memory, and lets every device reach all of it.
pub static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
    let builder = Sim::builder().devices(GPUS.len().max(1)).memory(1 << 48).free_waits(false);
    let machine = Machine::new(builder);
    for (device, peer) in (0..GPUS.len()).flat_map(|a| (0..GPUS.len()).map(move |b| (a, b))) {
        machine.provider(device, streampool_pool::MemoryKind::Device).allow_peer(peer).unwrap();
    }
    machine
});

pub fn sim() -> &'static Sim {
    &MACHINE.sim
}

pub fn driver(device: usize) -> Arc<SimDriver> {
    sim().driver(device)
}

/// Everything with a handle or an address. No call waits for work while it holds this.
#[derive(Default)]
pub struct Tables {
    pub contexts: HashMap<usize, Context>,
    /// Each context, with one whose slabs it may reach.
    pub peers: HashSet<(usize, usize)>,
    pub streams: HashMap<usize, Stream>,
    pub events: HashMap<usize, Event>,
    pub captures: BTreeMap<u64, Capture>,
    pub graphs: Graphs,
    pub slabs: BTreeMap<usize, Slab>,
    pub pages: HashMap<usize, Page>,
    pub mappings: BTreeMap<usize, Mapping>,
    /// The size of each reservation.
    pub reservations: BTreeMap<usize, usize>,
    pub held: HashMap<Place, usize>,
    /// By the number of each host page of managed memory.
    pub hints: BTreeMap<usize, PageHints>,
    last_handle: usize,
}

impl Tables {
    pub fn new_handle(&mut self) -> usize {
        self.last_handle += 16;
        0x3000_0000_0000 + self.last_handle
    }
}

pub fn tables() -> MutexGuard<'static, Tables> {
    static TABLES: LazyLock<Mutex<Tables>> = LazyLock::new(Mutex::default);
    TABLES.lock().unwrap()
}

/// A status that a correct caller may get.
pub fn status(status: CUresult) -> Failure {
    Failure::Status(status as u32)
}

/// A status for a caller that broke a rule.
pub fn refusal(status: CUresult, rule: &'static str) -> Failure {
    Failure::Refusal(status as u32, rule)
}

pub fn require_or(kept: bool, status: CUresult, rule: &'static str) -> Outcome {
    if kept { Ok(()) } else { Err(refusal(status, rule)) }
}

/// The process that started the driver. A forked child cannot use it.
static STARTED: OnceLock<u32> = OnceLock::new();
static EXITING: AtomicBool = AtomicBool::new(false);

pub fn start() {
    extern "C" fn shut_down() {
        EXITING.store(true, SeqCst);
    }
    STARTED.get_or_init(|| {
        // SAFETY: the handler only stores a flag.
        assert_eq!(unsafe { libc::atexit(shut_down) }, 0);
        std::process::id()
    });
}

/// Runs the body of one function, reports what it found, and gives its status.
pub fn run(name: &str, body: impl FnOnce() -> Outcome) -> u32 {
    let outcome = match STARTED.get() {
        _ if ["cuDriverGetVersion", "cuGetErrorName"].contains(&name) => body(),
        _ if name.starts_with("cuGetProcAddress") => body(),
        _ if EXITING.load(SeqCst) => Err(status(CUDA_ERROR_DEINITIALIZED)),
        None if name == "cuInit" => body(),
        // This is how a library asks whether anyone has started the driver.
        None if name == "cuDeviceGetCount" => Err(status(CUDA_ERROR_NOT_INITIALIZED)),
        Some(&process) if process == std::process::id() => {
            let outcome = body();
            sim().take_violations().iter().for_each(|found| report(&format!("{name}: {found}")));
            outcome
        }
        _ => Err(refusal(CUDA_ERROR_NOT_INITIALIZED, "this process did not call cuInit")),
    };
    let Err(failure) = outcome else { return CUDA_SUCCESS as u32 };
    failure.rule().into_iter().for_each(|rule| report(&format!("{name}: {rule}")));
    failure.status()
}

/// Exports functions whose bodies may use `?`.
macro_rules! api {
    ($(fn $name:ident($($arg:ident: $ty:ty),* $(,)?) $body:block)*) => {
        streampool_rig_kit::c_functions! {
            unsafe(no_mangle), $crate::driver::state::run;
            $(fn $name($($arg: $ty),*) $body)*
        }
    };
}
pub(crate) use api;
