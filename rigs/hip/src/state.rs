//! What the runtime remembers, and how its functions are declared.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::c_int;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use cubecl_hip_sys::*;
use streampool_pool::MemoryKind;
use streampool_pool::backend::Provider;
pub use streampool_rig_kit::{Failure, Machine, Outcome, ready, require};
use streampool_sim::{Sim, SimDriver, Written};

pub const DEVICES: usize = 3;

/// What HIP keeps for each thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Thread {
    /// The current device.
    pub device: usize,
    /// The capture mode.
    pub mode: hipStreamCaptureMode,
    /// What `hipGetLastError` would return, by HIP 7's rules.
    pub last_error: hipError_t,
    /// Makes the next allocation succeed with a null address, as some releases did.
    pub null_next: bool,
    /// Whether the last advice about grain, which the simulator lacks, made it coarse.
    pub coarse_grain: bool,
}

thread_local! {
    /// The calling thread's state, which tests may read and change.
    pub static THREAD: RefCell<Thread> = RefCell::default();
}

#[derive(Default)]
pub struct Tables {
    pub findings: Vec<String>,
    /// Each stream's device.
    pub streams: HashMap<usize, usize>,
    /// Each event's device, the stream of its last record, and whether that was capturing.
    pub events: HashMap<usize, (usize, usize, bool)>,
    /// Each page's device and size.
    pub pages: HashMap<usize, (usize, usize)>,
    /// The start, size and device of each mapping, oldest first.
    pub mappings: Vec<(usize, usize, usize)>,
    /// The size of each reservation, by its start.
    pub reservations: BTreeMap<usize, usize>,
    /// The events that a thread is blocked on.
    pub locked: HashSet<usize>,
    /// The coherent words of host memory, each with the stream and value of its last write.
    pub words: HashMap<usize, Option<(usize, u64, Written)>>,
    /// The pages that were made to be exported.
    pub exportable: HashSet<usize>,
    /// Who may reach whom.
    pub peers: HashSet<(usize, usize)>,
    /// The stream of each capture whose graph was asked for.
    pub graphs: HashMap<usize, usize>,
}

pub static RIG: LazyLock<Machine> = LazyLock::new(|| {
    Machine::new(Sim::builder().devices(DEVICES).memory(32 << 30).granularity(4096))
});

pub fn tables() -> MutexGuard<'static, Tables> {
    static TABLES: LazyLock<Mutex<Tables>> = LazyLock::new(Mutex::default);
    TABLES.lock().unwrap()
}

pub fn current() -> usize {
    THREAD.with_borrow(|thread| thread.device)
}

/// The current device's driver, which refuses the streams of others.
pub fn driver() -> Arc<SimDriver> {
    RIG.sim.driver(current())
}

pub fn provider(device: usize, kind: MemoryKind) -> &'static dyn Provider {
    RIG.provider(device, kind)
}

pub fn ordinal(device: c_int) -> Outcome<usize> {
    require((0..DEVICES as c_int).contains(&device), "no such device").map(|()| device as usize)
}

/// Nobody can know that no other thread is capturing, so this is asked for always.
pub fn require_relaxed() -> Outcome {
    let mode = THREAD.with_borrow(|thread| thread.mode);
    require(mode == hipStreamCaptureMode_hipStreamCaptureModeRelaxed, "needs relaxed capture mode")
}

/// Runs the body of one function, and gives its status.
pub fn conclude(name: &str, body: impl FnOnce() -> Outcome) -> hipError_t {
    let Err(failure) = body() else { return hipError_t_hipSuccess };
    let status = failure.status();
    tables().findings.extend(failure.rule().map(|rule| format!("{name}: {rule}")));
    if status != hipError_t_hipErrorNotReady {
        THREAD.with_borrow_mut(|thread| thread.last_error = status);
    }
    status
}

/// Defines C functions whose bodies may use `?`, and `find`, which gives their addresses.
macro_rules! api {
    ($(also $plain:ident;)* $(fn $name:ident($($arg:ident: $ty:ty),* $(,)?) $body:block)*) => {
        streampool_rig_kit::c_functions! {
            inline(never), $crate::state::conclude;
            $(fn $name($($arg: $ty),*) $body)*
        }

        pub fn find(name: &str) -> Option<*const std::ffi::c_void> {
            match name {
                $(stringify!($plain) => Some($plain as _),)*
                $(stringify!($name) => Some($name as _),)*
                _ => None,
            }
        }
    };
}
pub(crate) use api;
