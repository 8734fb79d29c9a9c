//! All simulated state, behind one lock, and the way into it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Instant;

use streampool_pool::backend::{DriverError, DriverErrorKind, DriverResult};

use crate::capture::{Capture, Graphs};
use crate::checker::Checker;
use crate::clock::Clock;
use crate::contents::Contents;
use crate::events::Events;
use crate::memory::Memory;
use crate::queues::Queues;
use crate::schedule::Schedule;
use crate::{Call, Fault, SimBuilder, Violation, ViolationKind};

/// Later violations are nearly always echoes of the first.
const MAX_VIOLATIONS: usize = 64;

thread_local! {
    pub(crate) static HOST_WAITS: Cell<u64> = const { Cell::new(0) };
}

/// The call in progress, for reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Site {
    pub name: &'static str,
    pub location: Option<&'static Location<'static>>,
}

pub(crate) struct World {
    pub config: SimBuilder,
    pub rng: fastrand::Rng,
    pub site: Site,
    pub queues: Queues,
    pub schedule: Schedule,
    pub events: Events,
    pub memory: Memory,
    pub contents: Contents,
    pub checker: Checker,
    pub captures: BTreeMap<u64, Capture>,
    pub graphs: Graphs,
    pub violations: Vec<Violation>,
    pub calls: [u64; Call::ALL.len()],
    pub host_waits: u64,
    pub faults: Vec<Fault>,
    pub failures: [u64; Call::ALL.len()],
    /// For each device, the error that every call now gives.
    pub broken: Vec<Option<DriverErrorKind>>,
    last_id: u64,
}

impl World {
    /// A number above all earlier ones.
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Notes a violation by the call in progress.
    pub fn report(&mut self, kind: ViolationKind, what: impl std::fmt::Display) {
        if self.violations.len() < MAX_VIOLATIONS {
            let Site { name, location } = self.site;
            let at = location.map(|at| format!(" at {at}")).unwrap_or_default();
            self.violations.push(Violation { kind, message: format!("`{name}`{at}: {what}") });
        }
    }

    /// Notes a violation, and fails the call as a driver would.
    pub fn refuse<T>(&mut self, kind: ViolationKind, what: impl Into<String>) -> DriverResult<T> {
        let what = what.into();
        self.report(kind, &what);
        Err(self.error(DriverErrorKind::Other, what))
    }

    /// An error from the call in progress, with CUDA's nearest status code.
    pub fn error(&self, kind: DriverErrorKind, message: impl Into<String>) -> DriverError {
        let code = match kind {
            DriverErrorKind::OutOfMemory => 2,
            DriverErrorKind::ShutDown => 4,
            DriverErrorKind::DeviceLost => 719,
            DriverErrorKind::Unsupported => 801,
            _ => 1,
        };
        DriverError::new(kind, self.site.name, code, message.into())
    }

    fn admit(&mut self, device: usize, call: Call) -> DriverResult<()> {
        self.site = Site { name: call.name(), location: None };
        self.calls[call as usize] += 1;
        let rng = &mut self.rng;
        let failure = self.broken[device].or_else(|| {
            self.faults.iter_mut().fold(None, |first, fault| first.or(fault.strikes(call, rng)))
        });
        let Some(kind) = failure else { return Ok(()) };
        self.failures[call as usize] += 1;
        let message = match kind {
            DriverErrorKind::DeviceLost => {
                self.broken[device] = failure;
                "the simulated device is lost"
            }
            DriverErrorKind::ShutDown => {
                self.broken.fill(failure);
                "the simulated driver has shut down"
            }
            _ => "an injected fault",
        };
        Err(self.error(kind, message))
    }
}

pub(crate) type Guard<'a> = MutexGuard<'a, World>;

pub(crate) struct Shared {
    pub config: SimBuilder,
    /// Signalled when a hold ends.
    pub released: Condvar,
    world: Mutex<World>,
}

impl Shared {
    pub fn new(config: SimBuilder) -> Self {
        let world = World {
            config: config.clone(),
            rng: fastrand::Rng::with_seed(config.seed),
            site: Site { name: "", location: None },
            queues: Queues::default(),
            schedule: Schedule::default(),
            events: Events::default(),
            memory: Memory::new(),
            contents: Contents::default(),
            checker: Checker::default(),
            captures: BTreeMap::new(),
            graphs: Graphs::default(),
            violations: Vec::new(),
            calls: [0; Call::ALL.len()],
            host_waits: 0,
            faults: Vec::new(),
            failures: [0; Call::ALL.len()],
            broken: vec![None; config.devices],
            last_id: 0,
        };
        Self { config, released: Condvar::new(), world: Mutex::new(world) }
    }

    pub fn lock(&self) -> Guard<'_> {
        self.world.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a driver call: counts it, and fails it if a fault says so.
    pub fn enter(&self, device: usize, call: Call) -> DriverResult<Guard<'_>> {
        let mut world = self.lock();
        world.admit(device, call)?;
        Ok(world)
    }

    /// Blocks the host until `clock` has finished, running whatever that takes.
    pub fn block_on<'a>(&self, mut world: Guard<'a>, clock: &Clock) -> DriverResult<Guard<'a>> {
        world.host_waits += 1;
        HOST_WAITS.set(HOST_WAITS.get() + 1);
        let (site, start) = (world.site, Instant::now());
        while let Some(holder) = clock.stamps().find_map(|stamp| world.run_until(stamp).err()) {
            let patience = self.config.patience;
            if holder == Some(thread::current().id()) && start.elapsed() >= patience {
                return world.refuse(ViolationKind::Deadlock, "this thread holds the queue");
            }
            let woken = self.released.wait_timeout(world, patience.max(MIN_SLEEP));
            world = woken.unwrap_or_else(PoisonError::into_inner).0;
            world.site = site;
        }
        world.queues.observe(clock);
        Ok(world)
    }
}

/// Keeps a waiter with no patience from spinning.
const MIN_SLEEP: std::time::Duration = std::time::Duration::from_millis(10);
