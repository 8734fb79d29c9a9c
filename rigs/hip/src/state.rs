//! What the runtime remembers, and how its functions are declared.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ffi::c_int;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use cubecl_hip_sys::*;
use streampool_pool::MemoryKind;
use streampool_pool::backend::{Driver, DriverError, MemorySpec, Provider};
use streampool_sim::{Sim, SimDriver};

pub const DEVICES: usize = 3;
const KINDS: [MemoryKind; 3] = [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared];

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
    /// Each event's device, and the stream of its last record.
    pub events: HashMap<usize, (usize, usize)>,
    /// Each page's device and size.
    pub pages: HashMap<usize, (usize, usize)>,
    /// The pages that were made to be exported.
    pub exportable: HashSet<usize>,
    /// Who may reach whom.
    pub peers: HashSet<(usize, usize)>,
    /// The stream of each capture whose graph was asked for.
    pub graphs: HashMap<usize, usize>,
}

pub struct Rig {
    pub sim: Sim,
    providers: HashMap<(usize, MemoryKind), Arc<dyn Provider>>,
    tables: Mutex<Tables>,
}

pub static RIG: LazyLock<Rig> = LazyLock::new(|| {
    let sim = Sim::builder().devices(DEVICES).memory(4 << 30).build();
    let all = (0..DEVICES).flat_map(|device| KINDS.map(|kind| (device, kind)));
    let provider = |(device, kind)| sim.driver(device).provider(MemorySpec::new(kind)).unwrap();
    let providers = all.map(|key| (key, provider(key))).collect();
    Rig { sim, providers, tables: Mutex::default() }
});

pub fn tables() -> MutexGuard<'static, Tables> {
    RIG.tables.lock().unwrap()
}

pub fn current() -> usize {
    THREAD.with_borrow(|thread| thread.device)
}

/// The current device's driver, which refuses the streams of others.
pub fn driver() -> Arc<SimDriver> {
    RIG.sim.driver(current())
}

pub fn provider(device: usize, kind: MemoryKind) -> &'static dyn Provider {
    &*RIG.providers[&(device, kind)]
}

pub enum Failure {
    /// A status that a correct caller may get.
    Status(hipError_t),
    /// The caller broke this rule.
    Finding(&'static str),
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl From<DriverError> for Failure {
    /// The simulator uses CUDA's codes, and HIP took these over.
    fn from(error: DriverError) -> Self {
        Self::Status(error.code as _)
    }
}

pub fn require(kept: bool, rule: &'static str) -> Outcome {
    if kept { Ok(()) } else { Err(Failure::Finding(rule)) }
}

pub fn ordinal(device: c_int) -> Outcome<usize> {
    require((0..DEVICES as c_int).contains(&device), "no such device").map(|()| device as usize)
}

/// Nobody can know that no other thread is capturing, so this is asked for always.
pub fn require_relaxed() -> Outcome {
    let mode = THREAD.with_borrow(|thread| thread.mode);
    require(mode == hipStreamCaptureMode_hipStreamCaptureModeRelaxed, "needs relaxed capture mode")
}

pub fn conclude(name: &str, outcome: Outcome) -> hipError_t {
    let status = match outcome {
        Ok(()) => return hipError_t_hipSuccess,
        Err(Failure::Status(status)) => status,
        Err(Failure::Finding(rule)) => {
            tables().findings.push(format!("{name}: {rule}"));
            hipError_t_hipErrorInvalidValue
        }
    };
    if status != hipError_t_hipErrorNotReady {
        THREAD.with_borrow_mut(|thread| thread.last_error = status);
    }
    status
}

/// Defines C functions whose bodies may use `?`, and `find`, which gives their addresses.
macro_rules! api {
    ($(also $plain:ident;)* $(fn $name:ident($($arg:ident: $ty:ty),* $(,)?) $body:block)*) => {
        $(unsafe extern "C" fn $name($($arg: $ty),*) -> cubecl_hip_sys::hipError_t {
            let body = || -> $crate::state::Outcome {
                $body;
                Ok(())
            };
            $crate::state::conclude(stringify!($name), body())
        })*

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
