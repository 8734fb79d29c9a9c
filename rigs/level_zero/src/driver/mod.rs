//! The driver's state, and what its entry points have in common.
#![allow(non_snake_case, clippy::too_many_arguments)]
// The entry points write through the pointers that they are given, as the specification says.
#![allow(unsafe_op_in_unsafe_fn)]

/// Defines entry points, and `find` for them. A body gives an [`Outcome`].
macro_rules! entry_points {
    ($rig:ident; $(fn $name:ident($($arg:ident: $type:ty),* $(,)?) $body:block)*) => {
        $(unsafe extern "C" fn $name($($arg: $type),*) -> u32 {
            #[allow(unused_variables)]
            let body = |$rig: &Rig| -> Outcome { $body };
            super::status(stringify!($name), body)
        })*

        pub(super) fn find(name: &str) -> Option<*const ()> {
            match name {
                $(stringify!($name) => Some($name as *const ()),)*
                _ => None,
            }
        }
    };
}

/// Makes a finding unless the condition holds.
macro_rules! require {
    ($condition:expr, $why:expr) => {
        let holds: bool = $condition;
        if !holds {
            return Err(Failure::Finding($why.into()));
        }
    };
}

mod devices;
mod events;
mod lists;
mod memory;
mod pages;
mod sharing;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{CStr, c_char};
use std::sync::{Arc, OnceLock};

use libloading::Library;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use streampool_level_zero::internal::sys::*;
use streampool_pool::backend::{Driver, DriverError, DriverErrorKind};
use streampool_sim::Sim;

use crate::process::{DRIVER, installed};

/// Starts a printed line about a broken rule.
pub(crate) const FINDING: &str = "test driver finding:";
/// Starts a printed line about a call that the driver failed.
pub(crate) const REFUSAL: &str = "test driver refused";

static RIG: OnceLock<Rig> = OnceLock::new();

/// What the driver pretends to be.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The number of devices.
    pub devices: usize,
    /// The bytes that each has. The driver grants more, which is a finding.
    pub memory: usize,
    /// The largest single allocation.
    pub max_alloc: usize,
    /// Whether it has what came after version 1.10: waiting for a device, reading a list's flags,
    /// and the free memory.
    pub current: bool,
    /// Whether devices reach each other's memory.
    pub peers: bool,
    /// Whether devices have shared memory.
    pub shared: bool,
    /// Whether the host and a device may touch one shared allocation at once.
    pub concurrent: bool,
    /// Whether it is Intel's, which maps a page at one address at a time, and has relaxed limits.
    pub intel: bool,
    /// Whether it closes the descriptors that it imports, as Intel's does from release 26.18. If
    /// not, it also makes a fresh page when asked to import one.
    pub closes_imports: bool,
    /// Whether lists that share an engine run in one line. That would hide races from the checker.
    pub engines_stall: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            devices: 2,
            memory: 30 << 30,
            max_alloc: 4 << 30,
            current: true,
            peers: true,
            shared: true,
            concurrent: true,
            intel: true,
            closes_imports: true,
            engines_stall: false,
        }
    }
}

/// What the driver was asked that the simulator does not record.
#[derive(Debug, Default)]
pub struct Log {
    /// Each `ze_memory_advice_t`, in order.
    pub advice: Vec<u32>,
    /// The flags of each allocation's descriptors, in order.
    pub allocation_flags: Vec<u32>,
}

/// This process's driver.
pub struct Rig {
    /// The devices behind it. A command list's handle is its stream's.
    pub sim: Sim,
    config: Config,
    state: Mutex<State>,
    _libraries: [Library; 2],
}

#[derive(Default)]
struct State {
    handles: usize,
    contexts: HashSet<ze_context_handle_t>,
    lists: HashMap<ze_command_list_handle_t, lists::List>,
    pools: HashMap<ze_event_pool_handle_t, events::EventPool>,
    events: HashMap<ze_event_handle_t, events::Event>,
    /// Allocations and mappings, by address.
    regions: BTreeMap<usize, memory::Region>,
    pages: HashMap<ze_physical_mem_handle_t, pages::Page>,
    /// The list that last had a command on each engine of each device.
    engines: HashMap<(usize, u32), ze_command_list_handle_t>,
    log: Log,
}

impl State {
    fn new_handle(&mut self) -> usize {
        self.handles += 16;
        0x7e00_0000 + self.handles
    }
}

enum Failure {
    /// What a real driver may answer to a correct call.
    Status(u32),
    Finding(String),
}

type Outcome<T = ()> = Result<T, Failure>;

impl From<&str> for Failure {
    fn from(why: &str) -> Self {
        Self::Finding(why.into())
    }
}

// The simulator keeps its own findings.
impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        Self::Status(match error.kind {
            DriverErrorKind::OutOfMemory => ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY,
            DriverErrorKind::DeviceLost => ZE_RESULT_ERROR_DEVICE_LOST,
            DriverErrorKind::ShutDown => ZE_RESULT_ERROR_UNINITIALIZED,
            DriverErrorKind::Unsupported => ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
            _ => ZE_RESULT_ERROR_UNKNOWN,
        })
    }
}

fn status(name: &str, body: impl FnOnce(&Rig) -> Outcome) -> u32 {
    match body(RIG.get().expect("the rig has started")) {
        Ok(()) => ZE_RESULT_SUCCESS,
        Err(Failure::Status(ZE_RESULT_NOT_READY)) => ZE_RESULT_NOT_READY,
        Err(Failure::Status(status)) => {
            eprintln!("{REFUSAL} {name}: {status:#x}");
            status
        }
        Err(Failure::Finding(why)) => {
            eprintln!("{REFUSAL} {name}; {FINDING} {why}");
            ZE_RESULT_ERROR_INVALID_ARGUMENT
        }
    }
}

/// Checks the `stype` of a descriptor, and that it has no extension.
fn plain(stype: u32, next: *mut void, expected: u32) -> Outcome {
    require!(stype == expected && next.is_null(), "a structure has the wrong stype or a pNext");
    Ok(())
}

unsafe extern "C" fn find(name: *const c_char) -> *const () {
    let name = CStr::from_ptr(name).to_string_lossy();
    let modules =
        [devices::find, events::find, lists::find, memory::find, pages::find, sharing::find];
    modules.iter().find_map(|find| find(&name)).expect("tables.c names an entry point")
}

impl Rig {
    /// Starts the driver, once, if this process runs [`under_rig`](crate::under_rig).
    pub fn start(config: Config) -> Option<&'static Self> {
        crate::process::is_child().then(|| RIG.get_or_init(|| Self::new(config)))
    }

    fn new(config: Config) -> Self {
        type Connect = unsafe extern "C" fn(unsafe extern "C" fn(*const c_char) -> *const ());
        // SAFETY: one library is built from `tables.c`, which has this function. The other is the
        // loader, which the back end then finds by its name.
        let _libraries = unsafe {
            let driver = Library::new(installed(DRIVER)).unwrap();
            driver.get::<Connect>("connect_test_driver").unwrap()(find);
            [driver, Library::new(installed("loader/lib").join(LOADER)).unwrap()]
        };
        let sim = Sim::builder()
            .devices(config.devices.max(1))
            .memory(config.memory)
            .overcommits(true)
            .free_waits(false)
            .build();
        Self { sim, config, state: Mutex::default(), _libraries }
    }

    /// Makes a finding if the simulator found a fault, or something is left in it.
    pub(crate) fn finish(&self) {
        if let Err(violation) = self.sim.finish() {
            eprintln!("{FINDING} {violation}");
        }
    }

    /// What the driver was asked.
    pub fn log(&self) -> MappedMutexGuard<'_, Log> {
        MutexGuard::map(self.state.lock(), |state| &mut state.log)
    }

    /// How many events exist.
    pub fn events(&self) -> usize {
        self.state.lock().events.len()
    }

    fn device(&self, ordinal: usize) -> Arc<dyn Driver> {
        self.sim.driver(ordinal)
    }

    /// Locks the state for a call on `context`.
    fn enter(&self, context: ze_context_handle_t) -> Outcome<MutexGuard<'_, State>> {
        let state = self.state.lock();
        require!(state.contexts.contains(&context), "no such context");
        Ok(state)
    }

    /// Fails as the loader does for a function that an older driver lacks.
    fn since_1_10(&self) -> Outcome {
        self.config.current.then_some(()).ok_or(Failure::Status(ZE_RESULT_ERROR_UNINITIALIZED))
    }
}
