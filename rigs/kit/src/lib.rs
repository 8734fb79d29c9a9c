//! What the test drivers have in common. The status codes are CUDA's, which HIP and the simulator
//! use too.

use std::collections::HashMap;
use std::ffi::c_void;
use std::process::{Command, Output};
use std::sync::Arc;

use streampool_pool::MemoryKind;
use streampool_pool::backend::{Driver, DriverError, MemorySpec, Provider};
use streampool_sim::{Sim, SimBuilder};

const INVALID_VALUE: u32 = 1;
const NOT_READY: u32 = 600;

/// Why a call did not succeed.
#[derive(Debug)]
pub enum Failure {
    /// A status that a correct caller may get.
    Status(u32),
    /// The caller broke this rule, and gets "invalid value".
    Finding(&'static str),
    /// The caller broke a rule that has a status of its own.
    Refusal(u32, &'static str),
}

/// The result of a call.
pub type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    /// What the call returns.
    pub fn status(&self) -> u32 {
        match *self {
            Self::Status(status) | Self::Refusal(status, _) => status,
            Self::Finding(_) => INVALID_VALUE,
        }
    }

    /// The rule that was broken, if one was.
    pub fn rule(&self) -> Option<&'static str> {
        match *self {
            Self::Status(_) => None,
            Self::Finding(rule) | Self::Refusal(_, rule) => Some(rule),
        }
    }
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        Self::Status(error.code as _)
    }
}

/// A finding, unless the rule was `kept`.
pub fn require(kept: bool, rule: &'static str) -> Outcome {
    if kept { Ok(()) } else { Err(Failure::Finding(rule)) }
}

/// The answer to a question about whether work has finished.
pub fn ready(done: bool) -> Outcome {
    if done { Ok(()) } else { Err(Failure::Status(NOT_READY)) }
}

/// Simulated devices, each with one provider for each kind of memory.
pub struct Machine {
    /// The devices and their checker.
    pub sim: Sim,
    providers: HashMap<(usize, MemoryKind), Arc<dyn Provider>>,
}

impl Machine {
    /// Makes the devices.
    pub fn new(builder: SimBuilder) -> Self {
        let (sim, mut providers) = (builder.build(), HashMap::new());
        for device in 0..sim.drivers().len() {
            for kind in [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared] {
                let provider = sim.driver(device).provider(MemorySpec::new(kind));
                providers.insert((device, kind), provider.expect("it has every kind"));
            }
        }
        Self { sim, providers }
    }

    /// The source of one kind of a device's memory.
    pub fn provider(&self, device: usize, kind: MemoryKind) -> &dyn Provider {
        &*self.providers[&(device, kind)]
    }
}

/// The caller's data, which a graph may own.
pub struct UserObject(usize, unsafe extern "C" fn(*mut c_void));

impl UserObject {
    /// # Safety
    ///
    /// `destroy` may be called once with `data`, on any thread.
    pub unsafe fn new(data: usize, destroy: unsafe extern "C" fn(*mut c_void)) -> Self {
        Self(data, destroy)
    }

    /// Calls the destructor.
    pub fn destroy(self) {
        // SAFETY: as the caller of `new` promised.
        unsafe { self.1(self.0 as _) }
    }
}

/// Runs the calling test again in a process of its own, where `command` starts the test program.
/// Gives all that was printed if it did not pass.
pub fn repeat_test(command: &mut Command) -> Result<(), String> {
    command.arg(std::thread::current().name().expect("a test's thread has its name"));
    let output = command.args(["--exact", "--include-ignored", "--nocapture"]).output();
    let Output { status, stdout, stderr } = output.map_err(|error| error.to_string())?;
    let printed = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    // A name that matches no test is a success too.
    let passed = status.success() && printed.contains("ok. 1 passed");
    if passed { Ok(()) } else { Err(format!("{status}\n{printed}")) }
}

/// Defines C functions whose bodies may use `?`. Each has the `$attribute`, and returns what `$run`
/// makes of its name and its body.
#[macro_export]
macro_rules! c_functions {
    ($attribute:meta, $run:path; $(fn $name:ident($($arg:ident: $ty:ty),*) $body:block)*) => {$(
        #[$attribute]
        unsafe extern "C" fn $name($($arg: $ty),*) -> u32 {
            $run(stringify!($name), || {
                $body;
                Ok(())
            })
        }
    )*};
}
