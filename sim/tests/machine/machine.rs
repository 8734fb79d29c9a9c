//! The machine's state, its main loop, and what must hold after every operation.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use streampool_pool::{Device, DevicePtr, Error, Pin, Platform, Result};
use streampool_sim::{Call, Fault, Sim};

use crate::blocks::{Block, Probe};
use crate::graphs::Family;
use crate::lanes::Lane;
use crate::pools::Member;
use crate::program::{End, MIB, Op, Program, Sort, Without};

pub struct Machine<'a> {
    pub program: &'a Program,
    pub sim: Sim,
    pub platform: Platform,
    pub lanes: Vec<Lane>,
    /// Dropped lanes whose borrowed stream must still outlive a buffer.
    pub lingering: Vec<Lane>,
    pub pools: Vec<Member>,
    pub blocks: Vec<Block>,
    pub pins: Vec<Pinned>,
    pub families: Vec<Family>,
    pub probes: Vec<Probe>,
    /// Failures that had no caller.
    pub reported: Arc<Mutex<Vec<String>>>,
    /// The fault for the next call into the pool.
    pub armed: Option<u64>,
    pub capturing: bool,
    /// A dropped pool keeps memory that no statistics show.
    pub dropped_a_pool: bool,
    last_id: usize,
}

pub struct Pinned {
    pub _guard: Pin,
    pub pool: usize,
    pub ptr: DevicePtr,
    pub len: usize,
    pub physical: [Option<usize>; 2],
}

/// Wraps an index around a list, if the list has anything.
pub fn wrap<T>(list: &[T], index: usize) -> Option<usize> {
    index.checked_rem(list.len())
}

pub fn run(program: &Program) {
    let mut machine = Machine::new(program);
    for op in &program.ops {
        machine.apply(op);
        machine.check();
    }
    machine.finish();
}

impl<'a> Machine<'a> {
    fn new(program: &'a Program) -> Self {
        let has = |capability| !program.without.contains(&capability);
        let sim = Sim::builder()
            .seed(program.seed)
            .pace(program.pace)
            .devices(program.devices)
            .memory(program.memory_mib.unwrap_or(80 << 10) * MIB)
            .pages(has(Without::Pages))
            .stream_ids(has(Without::StreamIds))
            .device_events(has(Without::DeviceEvents))
            .late_fencing(has(Without::LateFencing))
            .free_waits(has(Without::WaitingFrees))
            .overcommit(!has(Without::Honesty))
            .build();
        let (platform, reported) = (sim.platform(), Arc::<Mutex<Vec<_>>>::default());
        let sink = reported.clone();
        platform.on_error(move |error| sink.lock().unwrap().push(error.to_string()));
        let mut machine = Self {
            program,
            sim,
            platform,
            lanes: Vec::new(),
            lingering: Vec::new(),
            pools: Vec::new(),
            blocks: Vec::new(),
            pins: Vec::new(),
            families: Vec::new(),
            probes: Vec::new(),
            reported,
            armed: None,
            capturing: false,
            dropped_a_pool: false,
            last_id: 0,
        };
        machine.new_pool(program.pool);
        machine
    }

    pub fn next_id(&mut self) -> usize {
        self.last_id += 1;
        self.last_id
    }

    pub fn device(&self, index: usize) -> Device {
        self.platform.device(index % self.program.devices).unwrap()
    }

    fn apply(&mut self, op: &Op) {
        match *op {
            Op::NewLane(sort, device) => drop(self.new_lane(sort, device)),
            Op::DropLane(lane) => self.drop_lane(lane),
            Op::NewPool(spec) => self.new_pool(spec),
            Op::DropPool(pool) => self.drop_pool(pool),
            Op::Alloc { pool, lane, size, align, zeroed, make } => {
                self.alloc(pool, lane, (size, align, zeroed), make);
            }
            Op::Free(block, end) => self.free(block, end),
            Op::Use { block, lane, tell } => self.use_elsewhere(block, lane, tell),
            Op::OnNewThread { pool, size } => std::thread::scope(|scope| {
                scope.spawn(|| {
                    let device = self.pool(pool).device().ordinal();
                    let lane = self.make_lane(Sort::PerThread, device);
                    self.use_once(pool, &lane, size);
                });
            }),
            Op::Wait { first, then } => {
                let (first, then) = (self.lane(first), self.lane(then));
                then.wait(&first.record());
            }
            Op::Steps(steps) => drop(self.sim.step_random(steps)),
            Op::Run(lane) => {
                let lane = self.lane(lane);
                assert!(self.sim.run(lane.stream()));
            }
            Op::SyncLane(lane) => self.lane(lane).synchronize(),
            Op::SyncDevice(device) => self.device(device).synchronize().unwrap(),
            Op::Trim { pool, keep_mib } => self.trim(pool, keep_mib * MIB),
            Op::Limit { pool, mib } => self.set_limit(pool, mib.map(|mib| mib * MIB)),
            Op::Pin(block) => self.pin(block),
            Op::Unpin(pin) => drop(wrap(&self.pins, pin).map(|pin| self.pins.remove(pin))),
            Op::AllowPeer(pool) => self.allow_peer(pool),
            Op::Misuse(mistake, at) => self.misuse(mistake, at),
            Op::Fail(nth) => self.armed = Some(nth),
            Op::Capture { lane, announce, share, mode, ref body } => {
                self.capture(lane, announce, share, mode, body);
            }
            Op::Replay { graph, lane } => self.replay(graph, lane),
            Op::Release { lane, family } => self.release(family, lane),
        }
    }

    /// Calls into the pool under the armed fault. A failure that the fault explains is `Ok(None)`.
    pub fn call<T>(&mut self, call: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let failed = self.sim.failed_calls();
        if let Some(nth) = self.armed.take() {
            // A handle that the driver will not destroy can only be reported, and is then a leak.
            let spared = |call: &Call| matches!(call, Call::DestroyQueue | Call::DestroyEvent);
            self.sim
                .inject(Fault::nth(nth).of(Call::ALL.iter().copied().filter(|call| !spared(call))));
        }
        let result = call();
        self.sim.clear_faults();
        match result {
            Err(Error::Driver(_) | Error::OutOfMemory(_)) if self.sim.failed_calls() > failed => {
                Ok(None)
            }
            Err(error) => {
                // The violation, if there is one, says more.
                self.sim.check().unwrap();
                Err(error)
            }
            Ok(value) => Ok(Some(value)),
        }
    }

    pub fn check(&self) {
        self.sim.check().unwrap();
        self.check_pools();
        for pin in &self.pins {
            assert_eq!(self.physical_ends(pin.ptr, pin.len), pin.physical, "a pinned page moved");
        }
        if self.sim.failed_calls() == 0 {
            assert_eq!(*self.reported.lock().unwrap(), [""; 0], "a failure with no cause");
        }
    }

    pub fn physical_ends(&self, ptr: DevicePtr, len: usize) -> [Option<usize>; 2] {
        [0, len - 1].map(|offset| self.sim.physical(ptr.offset(offset)))
    }

    fn finish(mut self) {
        self.armed = None;
        self.pins.clear();
        while !self.families.is_empty() {
            self.release(0, None);
        }
        while !self.blocks.is_empty() {
            self.free(0, End::Home);
        }
        while !self.lanes.is_empty() {
            self.drop_lane(0);
        }
        self.lingering.drain(..).for_each(|lane| lane.destroy(&self.sim));
        self.sim.run_all();
        self.platform.devices().iter().for_each(|device| device.synchronize().unwrap());
        self.check();
        self.probes.iter().for_each(Probe::verify);
        self.check_emptied();
        let sim = self.sim.clone();
        drop(self);
        // The pool may finish on a thread of its own.
        let deadline = Instant::now() + Duration::from_secs(2);
        while sim.finish().is_err() && sim.check().is_ok() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        sim.finish().unwrap();
    }
}

/// A failed run must not leave downloads queued into memory that is about to be freed.
impl Drop for Machine<'_> {
    fn drop(&mut self) {
        self.sim.run_all();
    }
}
