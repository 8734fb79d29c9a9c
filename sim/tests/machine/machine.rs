//! The machine's state and its main loop.

use std::sync::Arc;

use streampool_pool::internal::PoolInternals;
use streampool_pool::{Device, Event, Platform};
use streampool_sim::{Call, Sim};

use crate::blocks::{Block, Probe};
use crate::diversion::{diverted, undisturbed};
use crate::faults::{Faults, Plan};
use crate::graphs::Family;
use crate::growables::Growable;
use crate::lanes::Lane;
use crate::pools::{Member, Pinned};
use crate::program::{End, MIB, Op, Program, Sort, TAGS, Without};
use crate::sharing::Opening;
use crate::undeclared::{Owner, Use};

pub struct Machine<'a> {
    pub program: &'a Program,
    pub sim: Sim,
    pub faults: Arc<Faults>,
    pub lanes: Vec<Lane>,
    /// Dropped lanes whose borrowed stream must still outlive a buffer.
    pub lingering: Vec<Lane>,
    pub events: Vec<Event>,
    /// Dropped pools stay, so a position here names a pool for good.
    pub pools: Vec<Member>,
    pub blocks: Vec<Block>,
    pub asleep: Vec<Block>,
    /// How many `Sleep` operations it is inside.
    pub sleeps: usize,
    pub growables: Vec<Growable>,
    /// That of new blocks.
    pub tag: &'static str,
    pub pins: Vec<Pinned>,
    pub openings: Vec<Opening>,
    pub families: Vec<Family>,
    pub probes: Vec<Probe>,
    /// Undeclared uses of freed blocks that their owners have yet to wait for.
    pub unawaited: Vec<(Owner, Use)>,
    pub has_owners: bool,
    /// Whether a pool may have held memory on the host, which its peak leaves out.
    pub used_host: bool,
    pub capturing: bool,
    /// Some pool is out of sight: dropped before it had a block, never built, or the library's own.
    pub unseen: bool,
    /// Some block has been used on another device than its own.
    pub crossed: bool,
    last_id: usize,
    pub platform: Platform,
}

/// Wraps an index around a list, if the list has anything.
pub fn wrap<T>(list: &[T], index: usize) -> Option<usize> {
    index.checked_rem(list.len())
}

/// What a run came to.
#[derive(Clone, Copy, Debug)]
pub struct Ran {
    /// Fewer than the program has, if a device was lost.
    pub operations: usize,
    pub driver_calls: u64,
    pub failed_calls: u64,
}

/// Runs a program, and panics if the library breaks a promise.
pub fn run(program: &Program) -> Ran {
    run_auditing(program, 1)
}

/// The checker and the promises judge every operation, and the books every `interval`th.
pub fn run_auditing(program: &Program, interval: usize) -> Ran {
    let run = || execute(program, interval);
    if program.diverted { diverted(run) } else { undisturbed(run) }
}

fn execute(program: &Program, interval: usize) -> Ran {
    let (mut machine, mut operations) = (Machine::new(program), 0);
    for op in &program.ops {
        machine.apply(op);
        operations += 1;
        if machine.faults.is_lost() {
            break;
        }
        if operations % interval == 0 {
            machine.audit();
        }
    }
    let sim = machine.sim.clone();
    if machine.faults.is_lost() {
        machine.outlive_loss()
    } else {
        machine.finish()
    }
    Ran { operations, driver_calls: sim.total_calls(), failed_calls: sim.failed_calls() }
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
            .late_fences(has(Without::LateFences))
            .free_waits(has(Without::WaitingFrees))
            .overcommits(!has(Without::Honesty))
            .build();
        let platform = sim.platform();
        let mut machine = Self {
            program,
            faults: Arc::new(Faults::new(&sim, &platform, !has(Without::DeviceEvents))),
            sim,
            platform,
            lanes: Vec::new(),
            lingering: Vec::new(),
            events: Vec::new(),
            pools: Vec::new(),
            blocks: Vec::new(),
            asleep: Vec::new(),
            sleeps: 0,
            growables: Vec::new(),
            tag: "",
            pins: Vec::new(),
            openings: Vec::new(),
            families: Vec::new(),
            probes: Vec::new(),
            unawaited: Vec::new(),
            has_owners: program
                .ops
                .iter()
                .any(|op| matches!(op, Op::NewOwner(..) | Op::PrivateAlloc { .. })),
            used_host: program.pool.spill_mib > 0,
            capturing: false,
            unseen: program.diverted,
            crossed: false,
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

    pub fn lacks(&self, capability: Without) -> bool {
        self.program.without.contains(&capability)
    }

    pub fn apply(&mut self, op: &Op) {
        let _tag =
            (!self.tag.is_empty() || self.sleeps > 0).then(|| streampool_pool::tag(self.tag));
        // Inside the others, the machine could not keep its own promises after a loss.
        self.faults.plan().may_lose = self.sleeps == 0
            && !matches!(
                op,
                Op::Sleep { .. }
                    | Op::Capture { .. }
                    | Op::Replay { .. }
                    | Op::Release { .. }
                    | Op::DropLane(_)
                    | Op::PrivateFree { .. }
            );
        match *op {
            Op::NewLane(sort, device) => drop(self.new_lane(sort, device)),
            Op::NewOwner(sort, device) => {
                let lane = self.make_lane_with(sort, device, true);
                self.lanes.push(lane);
            }
            Op::UseUndeclared { block, lane } => self.use_undeclared(block, lane),
            Op::DropLane(lane) => self.drop_lane(lane),
            Op::NewPool(spec) => self.new_pool(spec),
            Op::HastenCompaction(pool) => self.pool(pool).hasten_compaction(),
            Op::DropPool(pool) => self.drop_pool(pool),
            Op::Alloc { pool, lane, size, extra, make } => {
                self.alloc(pool, lane, size, extra, make)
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
            Op::OnRecycledHandle { pool, size } => (0..2).for_each(|_| {
                let device = self.pool(pool).device().ordinal();
                let lane = self.make_lane(Sort::Bare, device);
                self.use_once(pool, &lane, size);
                lane.destroy();
            }),
            Op::Wait { first, then } => {
                let (first, then) = (self.lane(first), self.lane(then));
                then.wait(&first.record());
            }
            Op::Record(lane) => {
                let event = self.lane(lane).record();
                self.events.push(event);
            }
            Op::Await { event, lane } => {
                let lane = self.lane(lane);
                wrap(&self.events, event).inspect(|&event| lane.wait(&self.events[event]));
            }
            Op::Query(event) => {
                if let Some(event) = wrap(&self.events, event).map(|it| self.events.remove(it)) {
                    self.faults.insist(|| event.is_complete());
                    self.faults.dispose(event);
                }
            }
            Op::SetPace(pace) => self.sim.set_pace(pace),
            Op::Steps(steps) => drop(self.sim.step_random(steps)),
            Op::Run(lane) => {
                let lane = self.lane(lane);
                assert!(self.sim.run(lane.stream()));
            }
            Op::SyncLane(lane) => self.lane(lane).synchronize(),
            Op::SyncDevice(device) => self.synchronize(device),
            Op::Quiesce => self.quiesce(),
            Op::ResetPeaks(pool) => self.reset_peaks(pool),
            Op::Trim { pool, keep_mib } => self.trim(pool, keep_mib * MIB),
            Op::Limit { pool, mib } => self.set_limit(pool, mib.map(|mib| mib * MIB)),
            Op::Pin(block) => self.pin(block),
            Op::Unpin(pin) => {
                self.faults.dispose(wrap(&self.pins, pin).map(|it| self.pins.remove(it)))
            }
            Op::AllowPeer(pool) => self.allow_peer(pool),
            Op::Misuse(mistake, at) => self.misuse(mistake, at),
            Op::Fail(nth, blow) => self.faults.plan().armed = Some((nth, blow)),
            Op::Flaky(percent) => self.faults.plan().percent = percent,
            Op::Lose(device) => {
                self.sim.lose_device(device % self.program.devices);
                self.faults.plan().lost = true;
            }
            Op::Hint { block, lane, which } => self.hint(block, lane, which),
            Op::Read(block) => {
                self.blocks.iter_mut().for_each(Block::join_undeclared);
                self.read(block);
            }
            Op::CopyBuffer { to, from } => self.copy(to, from),
            Op::Rewrap(block) => self.rewrap(block),
            Op::Share { block, lane, withdraw } => self.share(block, lane, withdraw),
            Op::Close(opening) => self.close(opening),
            Op::Capture { lane, announce, share, mode, ref body } => {
                self.capture(lane, announce, share, mode, body);
            }
            Op::Replay { graph, lane } => self.replay(graph, lane),
            Op::Release { lane, family } => self.release(family, lane),
            Op::Spare { pool, size } => self.add_spare(pool, size),
            Op::PrivateAlloc { pool, which, stream, size } => {
                self.private_alloc(pool, which, stream, size)
            }
            Op::PrivateFree { pool, block, shared } => {
                let id = self.member(pool);
                self.private_free(id, block, shared);
            }
            Op::PrivateRelease { pool, which } => {
                let id = self.member(pool);
                self.private_release(id, which);
            }
            Op::Tag(tag) => self.tag = TAGS[tag],
            Op::Sleep { pool, tag, backup, keep, ref body } => {
                self.sleep(pool, tag.map(|tag| TAGS[tag]).as_slice(), backup, keep, body);
            }
            Op::FreeAsleep(block) => self.free_asleep(block),
            Op::NewGrowable { pool, lane, capacity } => self.new_growable(pool, lane, capacity),
            Op::Resize { growable, lane, part, shared } => {
                self.resize(growable, lane, part, shared)
            }
            Op::FreeGrowable { growable, lane } => self.free_growable(growable, lane),
        }
    }

    /// Gives everything back, after which nothing may be left but what the driver would not take.
    fn finish(mut self) {
        self.faults.plan().may_lose = false;
        self.faults.dispose(std::mem::take(&mut self.pins));
        while !self.families.is_empty() {
            self.release(0, None);
        }
        while !self.blocks.is_empty() {
            self.free(0, End::Home);
        }
        while !self.growables.is_empty() {
            self.free_growable(0, 0);
        }
        while !self.lanes.is_empty() {
            self.drop_lane(0);
        }
        self.free_spares();
        self.unawaited.clear();
        self.lingering.drain(..).for_each(Lane::destroy);
        *self.faults.plan() = Plan::default();
        self.quiesce();
        self.audit();
        self.probes.iter().for_each(Probe::verify);
        let sim = self.sim.clone();
        drop(self);
        let (left, refused) = (sim.usage(), [Call::DestroyQueue, Call::DestroyEvent]);
        match refused.map(|call| sim.failures(call) as usize) {
            [0, 0] => sim.finish().unwrap(),
            handles => {
                sim.check().unwrap();
                assert_eq!(
                    ([left.queues, left.events], left.held, left.addresses),
                    (handles, 0, 0)
                );
            }
        }
    }
}

/// A failed run must not leave downloads queued into memory that is about to be freed.
impl Drop for Machine<'_> {
    fn drop(&mut self) {
        self.sim.clear_faults();
        self.sim.run_all();
    }
}
