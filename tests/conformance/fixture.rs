//! What every case is given: a device, pools with the backing under test, and ways to look at
//! memory that the pool knows nothing of.

use std::panic::Location;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use streampool::backend::{Driver, MemorySpec, Provider};
use streampool::internal::{DeviceInternals, PoolInternals};
use streampool::{Backing, Device, DevicePtr, Error, MemoryKind, Pool, PoolBuilder};

use crate::hold::Hold;
use crate::lane::{Kind, Lane};
use crate::rigs::Rig;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// How long to wait before deciding that something will never happen.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// Why a case ended early.
pub enum Stop {
    Skip(String),
    Fail(String),
}

pub type Outcome<T = ()> = Result<T, Stop>;

impl<E: std::error::Error> From<E> for Stop {
    #[track_caller]
    fn from(error: E) -> Self {
        Self::Fail(format!("{}: {error}", Location::caller()))
    }
}

/// Skips the case unless the back end has what it needs.
pub fn needs(has: bool, otherwise: &str) -> Outcome {
    if has { Ok(()) } else { Err(Stop::Skip(otherwise.into())) }
}

/// Skips the case if the call failed for lack of support.
#[track_caller]
pub fn supported<T>(result: Result<T, impl Into<Error>>) -> Outcome<T> {
    match result.map_err(Into::into) {
        Err(Error::Unsupported(reason)) => Err(Stop::Skip(reason)),
        result => Ok(result?),
    }
}

type Body = dyn Fn(&Fixture) -> Outcome + Send;

pub struct Case {
    pub name: String,
    memory: MemoryKind,
    body: Box<Body>,
}

impl Case {
    pub fn new(name: String, body: impl Fn(&Fixture) -> Outcome + Send + 'static) -> Self {
        Self { name, memory: MemoryKind::Device, body: Box::new(body) }
    }

    /// The same case, with pools of this kind.
    pub fn in_memory(self, memory: MemoryKind) -> Self {
        Self { name: format!("{}::in_{memory}_memory", self.name), memory, ..self }
    }
}

/// Lists functions as cases. One followed by `for LIST` gives a case for each value in the list.
macro_rules! cases {
    ($($function:ident $(for $values:expr)?),* $(,)?) => {{
        let module = module_path!().rsplit("::").next().unwrap();
        let mut all = Vec::new();
        $($crate::fixture::cases!(@add all, module, $function $(, $values)?);)*
        all
    }};
    (@add $all:ident, $module:ident, $function:ident) => {
        $all.extend([Case::new(format!("{}::{}", $module, stringify!($function)), $function)])
    };
    (@add $all:ident, $module:ident, $function:ident, $values:expr) => {
        $all.extend($values.into_iter().map(|value| {
            let name = format!("{}::{}::{value:?}", $module, stringify!($function));
            Case::new(name.replace(['(', ')', ' '], "").replace(',', "_"), move |t| $function(t, value))
        }))
    };
}
pub(crate) use cases;

pub struct Fixture {
    pub device: Device,
    pub backing: Backing,
    /// The kind of its pools.
    pub memory: MemoryKind,
    /// Device memory, straight from the driver.
    pub provider: Arc<dyn Provider>,
    rig: Box<dyn Rig>,
    reader: Mutex<Lane>,
    pools: Mutex<Vec<Pool>>,
    scratch: Mutex<Vec<(DevicePtr, usize)>>,
}

impl Fixture {
    pub fn run(rig: Box<dyn Rig>, backing: Backing, case: &Case) -> Outcome {
        let device = rig.platform().device(0)?;
        let provider = device.dyn_driver().provider(MemorySpec::default())?;
        let memory = case.memory;
        let pooled = supported(device.dyn_driver().provider(MemorySpec::new(memory)))?;
        needs(backing == Backing::Slabs || pooled.pages().is_some(), "no pages")?;
        let unheard = Arc::new(Mutex::new(Vec::new()));
        let heard = unheard.clone();
        rig.platform().on_error(move |error| heard.lock().unwrap().push(error.to_string()));

        let reader = Mutex::new(Lane::new(&device, Kind::Bare)?);
        let (pools, scratch) = Default::default();
        let t = Self { device, backing, memory, provider, rig, reader, pools, scratch };
        let outcome = (case.body)(&t);
        let cleanup = t.finish();
        let unheard = unheard.lock().unwrap().join("\n");
        let unheard = if unheard.is_empty() { Ok(()) } else { Err(Stop::Fail(unheard)) };
        match outcome {
            Err(Stop::Fail(_)) => outcome,
            _ => cleanup.and(unheard).and(outcome),
        }
    }

    fn finish(self) -> Outcome {
        self.device.synchronize()?;
        for pool in self.pools.into_inner().unwrap() {
            pool.validate().map_err(Stop::Fail)?;
            let stats = pool.stats();
            assert_eq!(stats.reserved, stats.used + stats.pending + stats.cached, "{stats:?}");
        }
        for (ptr, size) in self.scratch.into_inner().unwrap() {
            // SAFETY: the slab is ours, and the device is idle.
            unsafe { self.provider.free(ptr, size) }?;
        }
        self.device.synchronize()?;
        self.rig.verdict().map_err(Stop::Fail)
    }

    pub fn driver(&self) -> &dyn Driver {
        self.device.dyn_driver()
    }

    pub fn second_device(&self) -> Outcome<Device> {
        let second = self.rig.platform().devices().into_iter().nth(1);
        second.ok_or_else(|| Stop::Skip("only one device".into()))
    }

    pub fn needs_pages(&self) -> Outcome {
        needs(self.backing == Backing::Pages, "slabs do not move")
    }

    pub fn builder(&self) -> PoolBuilder {
        Pool::builder(&self.device).backing(self.backing).kind(self.memory)
    }

    /// A pool whose invariants are checked when the case ends.
    #[track_caller]
    pub fn pool_with(&self, set: impl FnOnce(PoolBuilder) -> PoolBuilder) -> Outcome<Pool> {
        let pool = set(self.builder()).build()?;
        assert_eq!(pool.backing(), self.backing);
        self.pools.lock().unwrap().push(pool.clone());
        Ok(pool)
    }

    #[track_caller]
    pub fn pool(&self) -> Outcome<Pool> {
        self.pool_with(|builder| builder)
    }

    pub fn lane(&self, kind: Kind) -> Outcome<Lane> {
        Lane::new(&self.device, kind)
    }

    /// Several ordinary queues.
    pub fn lanes<const N: usize>(&self) -> [Lane; N] {
        std::array::from_fn(|_| Lane::registered(self.device.create_queue().unwrap()))
    }

    /// Holds back all later work on a queue.
    pub fn hold(&self, lane: &Lane) -> Hold {
        let hold = Hold::new(self.rig.hold(lane.device.ordinal(), lane.raw), PATIENCE);
        lane.barrier();
        hold
    }

    /// Waits for something that happens on another thread.
    #[track_caller]
    pub fn eventually(&self, mut happened: impl FnMut() -> bool) {
        assert!(poll(PATIENCE, &mut happened), "it never happened");
    }

    /// Memory from outside any pool, which lasts until the case ends.
    pub fn scratch(&self, size: usize) -> DevicePtr {
        let ptr = self.provider.alloc(size).unwrap();
        self.scratch.lock().unwrap().push((ptr, size));
        ptr
    }

    /// The driver's own figure.
    pub fn free_memory(&self) -> usize {
        self.provider.memory_info().unwrap().free
    }

    /// Checks every byte of a range, whose writes must have finished.
    #[track_caller]
    pub fn expect(&self, ptr: DevicePtr, len: usize, byte: u8) {
        let found = self.reader.lock().unwrap().download(ptr, len);
        if found != vec![byte; len] {
            let at = found.iter().position(|&other| other != byte).unwrap();
            panic!("byte {at} of {len} at {ptr} is {:#04x}, not {byte:#04x}", found[at]);
        }
    }

    /// Checks what [`Lane::stamp`] wrote.
    #[track_caller]
    pub fn expect_stamp(&self, ptr: DevicePtr, len: usize, byte: u8) {
        for (at, len) in Lane::stamps(ptr, len) {
            self.expect(at, len, byte);
        }
    }
}

/// Whether `happened` came true within `limit`.
pub fn poll(limit: Duration, mut happened: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !happened() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    true
}
