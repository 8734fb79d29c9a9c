//! Programs from bytes. Any bytes make one, and lower bytes a simpler one.

use streampool_pool::MemoryKind;
use streampool_sim::{CaptureMode, Pace};

use crate::program::{
    Blow, End, Extra, MIB, Make, Mistake, Op, PoolSpec, Program, Sort, Step, Tell, Without,
};

/// The bytes that decide one operation, the devices, or the first pool.
pub type Throw = [u8; 16];

#[derive(Clone, Copy, Debug)]
pub struct Features {
    /// Limits and small devices.
    pub pressure: bool,
    pub graphs: bool,
    pub sharing: bool,
    pub faults: bool,
    pub undeclared_uses: bool,
    /// Tags, sleep, spilling and growable blocks.
    pub tags: bool,
    /// Recording, and pools that check their blocks or pass them through.
    pub modes: bool,
}

impl Features {
    /// Each of the lowest six bits turns on a field, in their order, and the top four the last.
    pub const fn of(bits: u8) -> Self {
        let (pressure, graphs) = (bits & 1 != 0, bits & 2 != 0);
        Self {
            pressure,
            graphs,
            sharing: bits & 4 != 0,
            faults: bits & 8 != 0,
            undeclared_uses: bits & 16 != 0,
            tags: bits & 32 != 0,
            modes: bits >> 4 == 15,
        }
    }
}

impl Program {
    /// The first byte chooses the features.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let (&bits, rest) = bytes.split_first().unwrap_or((&0, &[]));
        Self::draw(Features::of(bits), rest.as_chunks().0)
    }

    pub fn draw(features: Features, throws: &[Throw]) -> Self {
        use Without::*;
        let roll = |index: usize, shift| {
            let bytes = throws.get(index).map_or(&[][..], |throw| throw);
            Dice { bytes, features, shift }
        };
        let mut dice = roll(0, 0);
        dice.shift = dice.pick(&[3, 3, 2, 0]);
        let lacks = [Pages, StreamIds, DeviceEvents, LateFences, WaitingFrees, Honesty];
        Self {
            seed: dice.below(256) as u64,
            pace: dice.pace(),
            devices: dice.pick(&[1, 1, 2]),
            memory_mib: dice.scarce(40),
            without: lacks.into_iter().filter(|_| dice.chance(15)).collect(),
            diverted: features.modes,
            pool: roll(1, dice.shift).pool(),
            ops: (2..throws.len()).map(|index| roll(index, dice.shift).op()).collect(),
        }
    }
}

struct Dice<'a> {
    bytes: &'a [u8],
    features: Features,
    /// Sizes and limits are divided by two to this power.
    shift: u32,
}

/// An operation's weight, and how to draw it.
type Choice = (usize, fn(&mut Dice) -> Op);

const ALWAYS: &[Choice] = &[
    (60, |dice| dice.alloc()),
    (54, |dice| Op::Free(dice.index(), dice.end())),
    (10, |dice| Op::NewLane(dice.sort(), dice.below(2))),
    (5, |dice| Op::DropLane(dice.index())),
    (2, |dice| Op::NewPool(dice.pool())),
    (1, |dice| Op::DropPool(dice.index())),
    (12, |dice| {
        let tell = dice.pick(&[Tell::Afterwards, Tell::Beforehand, Tell::JoinBack, Tell::Move]);
        Op::Use { block: dice.index(), lane: dice.index(), tell }
    }),
    (1, |dice| match dice.below(4) {
        0 => Op::ResetPeaks(dice.index()),
        1 => Op::SetPace(dice.pace()),
        2 => Op::Quiesce,
        _ => Op::OnNewThread { pool: dice.index(), size: dice.size() },
    }),
    (1, |dice| Op::OnRecycledHandle { pool: dice.index(), size: dice.size() }),
    (6, |dice| Op::Wait { first: dice.index(), then: dice.index() }),
    (3, |dice| Op::Record(dice.index())),
    (3, |dice| Op::Await { event: dice.index(), lane: dice.index() }),
    (2, |dice| Op::Query(dice.index())),
    (8, |dice| Op::Steps(1 + dice.below(30))),
    (4, |dice| Op::Run(dice.index())),
    (2, |dice| Op::SyncLane(dice.index())),
    (1, |dice| Op::SyncDevice(dice.index())),
    (3, |dice| Op::Trim { pool: dice.index(), keep_mib: dice.below(40) >> dice.shift }),
    (1, |dice| Op::Limit { pool: dice.index(), mib: dice.scarce(80) }),
    (6, |dice| Op::HastenCompaction(dice.index())),
    (2, |dice| Op::Pin(dice.index())),
    (2, |dice| Op::Unpin(dice.index())),
    (1, |dice| Op::AllowPeer(dice.index())),
    (3, |dice| Op::Hint { block: dice.index(), lane: dice.index(), which: dice.index() }),
    (1, |dice| Op::Read(dice.index())),
    (2, |dice| Op::CopyBuffer { to: dice.index(), from: dice.index() }),
    (2, |dice| Op::Rewrap(dice.index())),
    (4, |dice| Op::Spare { pool: dice.index(), size: dice.size() }),
    (3, |dice| {
        use Mistake::*;
        let all = [Foreign, Interior, DoubleFree, Overflow, Alignment, WrongDevice];
        Op::Misuse(dice.pick(&all), dice.index())
    }),
];

const GRAPHS: &[Choice] = &[
    (6, |dice| dice.capture()),
    (10, |dice| Op::Replay { graph: dice.index(), lane: dice.index() }),
    (4, |dice| Op::Release { lane: dice.maybe(50, Dice::index), family: dice.index() }),
    (14, |dice| Op::PrivateAlloc {
        pool: dice.index(),
        which: dice.below(2),
        stream: dice.below(2),
        size: dice.size(),
    }),
    (12, |dice| Op::PrivateFree {
        pool: dice.index(),
        block: dice.index(),
        shared: dice.chance(30),
    }),
    (3, |dice| Op::PrivateRelease { pool: dice.index(), which: dice.below(2) }),
];

const SHARING: &[Choice] = &[
    (10, |dice| Op::Share { block: dice.index(), lane: dice.index(), withdraw: dice.chance(25) }),
    (8, |dice| Op::Close(dice.index())),
];

const FAULTS: &[Choice] = &[
    (18, |dice| {
        let blow = dice.pick(&[Blow::Error, Blow::Error, Blow::Exhaustion]);
        Op::Fail(dice.below(12) as u64, blow)
    }),
    (2, |dice| Op::Flaky(dice.pick(&[0, 2, 10, 30]))),
    (1, |dice| match dice.chance(25) {
        false => Op::Fail(dice.below(12) as u64, Blow::Loss),
        true => Op::Lose(dice.index()),
    }),
];

const UNDECLARED_USES: &[Choice] = &[
    (24, |dice| Op::NewOwner(dice.sort(), dice.pick(&[0, 0, 1]))),
    (40, |dice| Op::UseUndeclared { block: dice.index(), lane: dice.index() }),
    (1, |dice| Op::AllowPeer(dice.index())),
];

const TAGS: &[Choice] = &[
    (14, |dice| Op::Tag(dice.below(3))),
    (10, |dice| dice.sleep()),
    (6, |dice| Op::NewGrowable { pool: dice.index(), lane: dice.index(), capacity: dice.size() }),
    (30, |dice| Op::Resize {
        growable: dice.index(),
        lane: dice.pick(&[0, 0, 0, 1, 2, 3]),
        part: dice.below(256),
        shared: dice.maybe(20, Dice::index),
    }),
    (3, |dice| Op::FreeGrowable { growable: dice.index(), lane: dice.index() }),
];

/// What goes on while some blocks are asleep.
const MEANWHILE: &[Choice] = &[
    (6, |dice| dice.alloc()),
    (4, |dice| Op::Free(dice.index(), dice.end())),
    (6, |dice| Op::FreeAsleep(dice.index())),
    (2, |dice| Op::Tag(dice.below(3))),
    (1, |dice| Op::Steps(1 + dice.below(30))),
    (1, |dice| Op::SyncDevice(dice.index())),
    (1, |dice| Op::Trim { pool: dice.index(), keep_mib: 0 }),
    (1, |dice| Op::Pin(dice.index())),
    (1, |dice| Op::Unpin(dice.index())),
    (1, |dice| Op::AllowPeer(dice.index())),
    (2, |dice| dice.sleep()),
];

impl Dice<'_> {
    /// For `bound` up to 256.
    fn below(&mut self, bound: usize) -> usize {
        self.bytes.split_off_first().map_or(0, |&byte| usize::from(byte) * bound / 256)
    }

    fn far_below(&mut self, bound: usize) -> usize {
        (self.below(256) << 8 | self.below(256)) * bound / 65536
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn chance(&mut self, percent: usize) -> bool {
        self.below(100) >= 100 - percent
    }

    fn maybe<T>(&mut self, percent: usize, draw: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.chance(percent).then(|| draw(self))
    }

    fn index(&mut self) -> usize {
        self.below(12)
    }

    fn op(&mut self) -> Op {
        let Features { graphs, sharing, faults, undeclared_uses, tags, .. } = self.features;
        self.op_of(&[
            (true, ALWAYS),
            (graphs, GRAPHS),
            (sharing, SHARING),
            (faults, FAULTS),
            (undeclared_uses, UNDECLARED_USES),
            (tags, TAGS),
        ])
    }

    fn op_of(&mut self, groups: &[(bool, &[Choice])]) -> Op {
        let choices = || groups.iter().filter(|group| group.0).flat_map(|group| group.1);
        let mut roll = self.far_below(choices().map(|choice| choice.0).sum());
        for (weight, draw) in choices() {
            match roll.checked_sub(*weight) {
                Some(rest) => roll = rest,
                None => return draw(self),
            }
        }
        unreachable!("the roll is below the sum of the weights")
    }

    /// Some sizes recur, to hit buckets; the large ones leave holes that only moved pages fill.
    fn size(&mut self) -> usize {
        match self.below(12) {
            0..4 => self.pick(&[
                256,
                4096,
                MIB,
                2 * MIB,
                (8 * MIB) >> self.shift,
                (32 * MIB) >> self.shift,
            ]),
            4 => self.far_below(5000).saturating_sub(200),
            5..7 => 1 + self.far_below(3 * MIB),
            7..10 => (1 + self.below(48 >> self.shift)) * MIB,
            _ => 1 + self.far_below((70 * MIB) >> self.shift),
        }
    }

    /// A limit, or `None` with no pressure.
    fn scarce(&mut self, percent: usize) -> Option<usize> {
        let mib = self.maybe(percent, |dice| 8 + ((8 + dice.below(240)) >> dice.shift));
        mib.filter(|_| self.features.pressure)
    }

    fn pace(&mut self) -> Pace {
        self.pick(&[Pace::Manual, Pace::Manual, Pace::Manual, Pace::Lag(12), Pace::AtOnce])
    }

    fn sort(&mut self) -> Sort {
        use Sort::*;
        let registered = [Created, Created, OutOfOrder, NoLateFences, Borrowed, OwnedBlocking];
        let others = [Legacy, Bare, Bare, BareBlocking, BareLegacy, PerThread];
        self.pick([registered, others].as_flattened())
    }

    fn pool(&mut self) -> PoolSpec {
        use MemoryKind::*;
        let device = self.below(2);
        let kind = self.maybe(30, |dice| dice.pick(&[Host, Shared, Shared])).unwrap_or(Device);
        if self.chance(12) {
            return PoolSpec { device, kind, default: true, ..PoolSpec::default() };
        }
        let sometimes = [None, None, None, None, None, None, Some(0), Some(4), Some(40)];
        let mode = if self.features.modes { self.below(4) } else { 0 };
        PoolSpec {
            device,
            kind,
            check: mode & 1 != 0,
            passthrough: mode & 2 != 0,
            slabs: self.chance(20),
            limit_mib: self.scarce(60),
            initial_mib: self.pick(&[0, 0, 0, 6]),
            threshold_mib: self.pick(&sometimes),
            budget_mib: self.pick(&sometimes),
            slack: self.pick(&[None, None, Some(0.0), Some(0.0), Some(8.0)]),
            headroom_mib: self.pick(&[0, 0, 0, 0, 3]),
            alignment: self.maybe(15, |dice| 16 << dice.below(18)),
            shareable: self.features.sharing && kind == Device,
            default: false,
            spill_mib: if self.features.tags {
                self.pick(&[0, 0, 16, 200]) >> self.shift
            } else {
                0
            },
            private_slabs: self.chance(40),
        }
    }

    fn alloc(&mut self) -> Op {
        let make = match self.below(28) {
            0..16 => Make::Raw,
            16..23 => Make::Safe,
            23..25 => Make::After(self.index()),
            25 => Make::SafeAfter(self.index()),
            26 => Make::Sync,
            _ => Make::SafeSync,
        };
        let extra = match self.below(40) {
            0..32 => Extra::Plain,
            32..36 => Extra::Aligned(1 << self.below(24)),
            36..39 => Extra::Zeroed,
            _ => Extra::Isolated,
        };
        Op::Alloc { pool: self.index(), lane: self.index(), size: self.size(), extra, make }
    }

    fn end(&mut self) -> End {
        match self.below(19) {
            0..12 => End::Home,
            12..15 => End::On(self.index()),
            15..17 => End::After(self.index()),
            17 => End::NoQueue,
            _ => End::Idle,
        }
    }

    fn capture(&mut self) -> Op {
        use CaptureMode::*;
        let (lane, announce, share) = (self.index(), self.chance(50), self.chance(50));
        let mode = self.pick(&[Global, ThreadLocal, Relaxed]);
        let mut rng = fastrand::Rng::with_seed(self.far_below(65536) as u64);
        let steps = 0..self.below(10);
        let step = |_| Dice { bytes: &rng.u64(..).to_le_bytes(), ..*self }.step();
        Op::Capture { lane, announce, share, mode, body: steps.map(step).collect() }
    }

    fn sleep(&mut self) -> Op {
        let (pool, tag) = (self.index(), self.maybe(70, |dice| dice.below(3)));
        let (backup, keep) = (!self.chance(40), self.chance(30));
        let mut rng = fastrand::Rng::with_seed(self.far_below(65536) as u64);
        let ops = 0..self.below(7);
        let groups = [(true, MEANWHILE)];
        let op = |_| Dice { bytes: &rng.u128(..).to_le_bytes(), ..*self }.op_of(&groups);
        Op::Sleep { pool, tag, backup, keep, body: ops.map(op).collect() }
    }

    fn step(&mut self) -> Step {
        let (which, lane, pool, size) = (self.below(14), self.index(), self.index(), self.size());
        match which {
            0..4 => Step::Take { pool, size },
            4..7 => Step::Give(lane),
            7 => Step::Fork { lane, pool, size },
            8..10 => Step::Beside { lane, pool, size },
            10 => Step::Input { pool, size, freed_on: None },
            11 => Step::Input { pool, size, freed_on: Some(lane) },
            12 => Step::Shrink(pool),
            _ => Step::Advance(2 * lane),
        }
    }
}
