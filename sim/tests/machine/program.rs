//! Programs, and how they are drawn.

use std::fmt;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::Union;
use streampool_pool::MemoryKind;
use streampool_sim::{CaptureMode, Pace};

pub const MIB: usize = 1 << 20;

/// A capability that the simulated driver lacks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Without {
    Pages,
    StreamIds,
    DeviceEvents,
    LateFencing,
    WaitingFrees,
    /// It overcommits.
    Honesty,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sort {
    Created,
    OutOfOrder,
    NoLateFences,
    Borrowed,
    OwnedBlocking,
    Legacy,
    Bare,
    BareBlocking,
    BareLegacy,
    PerThread,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct PoolSpec {
    pub device: usize,
    pub kind: MemoryKind,
    pub slabs: bool,
    pub limit_mib: Option<usize>,
    pub initial_mib: usize,
    pub threshold_mib: Option<usize>,
    pub budget_mib: Option<usize>,
    pub no_slack: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Make {
    Raw,
    Safe,
    /// With a wait list, and first used on another queue behind the completion event.
    After(usize),
    Sync,
    SafeSync,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Home,
    /// On this queue, made to wait first.
    On(usize),
    /// On this queue, with a wait list.
    After(usize),
    NoQueue,
    Idle,
}

/// How the pool learns of a use on another queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tell {
    Afterwards,
    /// Before the work, which only a registered queue allows.
    Beforehand,
    /// It does not: the block's own queue waits for the other.
    JoinBack,
    /// The other queue becomes the block's own.
    Move,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mistake {
    Foreign,
    Interior,
    DoubleFree,
    Overflow,
    Alignment,
    WrongDevice,
}

/// Indices wrap around whatever exists.
#[derive(Clone, Debug)]
pub enum Op {
    NewLane(Sort, usize),
    DropLane(usize),
    NewPool(PoolSpec),
    DropPool(usize),
    Alloc {
        pool: usize,
        lane: usize,
        size: usize,
        align: usize,
        zeroed: bool,
        make: Make,
    },
    Free(usize, End),
    Use {
        block: usize,
        lane: usize,
        tell: Tell,
    },
    /// A block's whole life, on the default stream of a thread that then ends.
    OnNewThread {
        pool: usize,
        size: usize,
    },
    Wait {
        first: usize,
        then: usize,
    },
    Steps(usize),
    Run(usize),
    SyncLane(usize),
    SyncDevice(usize),
    Trim {
        pool: usize,
        keep_mib: usize,
    },
    Limit {
        pool: usize,
        mib: Option<usize>,
    },
    Pin(usize),
    Unpin(usize),
    AllowPeer(usize),
    Misuse(Mistake, usize),
    /// Fails this driver call of the next call into the pool.
    Fail(u64),
    Capture {
        lane: usize,
        announce: bool,
        share: bool,
        mode: CaptureMode,
        body: Vec<Step>,
    },
    Replay {
        graph: usize,
        lane: usize,
    },
    Release {
        lane: Option<usize>,
        family: usize,
    },
}

/// What happens during a capture.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Take {
        pool: usize,
        size: usize,
    },
    Give(usize),
    /// Another queue joins, allocates, uses and frees, and is joined back.
    Fork {
        lane: usize,
        pool: usize,
        size: usize,
    },
    /// A block's whole life on a queue that is not capturing.
    Beside {
        lane: usize,
        pool: usize,
        size: usize,
    },
    /// Work on a block from before the capture, which is then freed in it, or on a queue outside.
    Input {
        pool: usize,
        size: usize,
        freed_on: Option<usize>,
    },
    Shrink(usize),
    Advance(usize),
}

#[derive(Clone)]
pub struct Program {
    pub seed: u64,
    pub pace: Pace,
    pub devices: usize,
    pub memory_mib: Option<usize>,
    pub without: Vec<Without>,
    pub pool: PoolSpec,
    pub ops: Vec<Op>,
}

/// Prints source code, an operation to a line.
impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, pace, devices, memory_mib, without, pool, ops } = self;
        write!(f, "Program {{ seed: {seed}, pace: {pace:?}, devices: {devices}, ")?;
        writeln!(f, "memory_mib: {memory_mib:?}, without: vec!{without:?},")?;
        writeln!(f, "pool: {pool:?}, ops: vec![")?;
        for op in ops {
            writeln!(f, "    {},", format!("{op:?}").replace('[', "vec!["))?;
        }
        write!(f, "] }}")
    }
}

#[derive(Clone, Copy, Default)]
pub struct Features {
    /// Limits and small devices.
    pub pressure: bool,
    pub graphs: bool,
    pub faults: bool,
}

fn index() -> std::ops::Range<usize> {
    0..12
}

/// Some sizes recur, to hit buckets; the large ones leave holes that only moving pages can fill.
fn size() -> impl Strategy<Value = usize> {
    prop_oneof![
        4 => select(&[256, 4096, MIB, 2 * MIB, 8 * MIB, 32 * MIB][..]),
        1 => 0..5000_usize,
        2 => 1..3 * MIB,
        3 => (1..48_usize).prop_map(|mib| mib * MIB),
        2 => 1..70 * MIB,
    ]
}

/// `None` with no pressure.
fn scarce(features: Features, chance: f64) -> BoxedStrategy<Option<usize>> {
    if features.pressure {
        prop::option::weighted(chance, 16..256_usize).boxed()
    } else {
        Just(None).boxed()
    }
}

fn pool_spec(features: Features) -> impl Strategy<Value = PoolSpec> {
    use MemoryKind::*;
    let kind = select(&[Device, Device, Device, Device, Device, Host, Shared][..]);
    let sometimes = || prop::option::weighted(0.25, select(&[0, 4, 40][..]));
    let initial = select(&[0, 0, 0, 6][..]);
    let parts = (0..2_usize, kind, prop::bool::weighted(0.2), scarce(features, 0.6), initial);
    (parts, sometimes(), sometimes(), any::<bool>()).prop_map(
        |((device, kind, slabs, limit_mib, initial_mib), threshold_mib, budget_mib, no_slack)| {
            PoolSpec {
                device,
                kind,
                slabs,
                limit_mib,
                initial_mib,
                threshold_mib,
                budget_mib,
                no_slack,
            }
        },
    )
}

fn alloc() -> impl Strategy<Value = Op> {
    let make = prop_oneof![
        8 => Just(Make::Raw),
        3 => Just(Make::Safe),
        1 => index().prop_map(Make::After),
        1 => select(&[Make::Sync, Make::SafeSync][..]),
    ];
    let align = prop_oneof![8 => Just(1), 1 => (0..24).prop_map(|log| 1_usize << log)];
    (index(), index(), size(), align, prop::bool::weighted(0.1), make).prop_map(
        |(pool, lane, size, align, zeroed, make)| Op::Alloc {
            pool,
            lane,
            size,
            align,
            zeroed,
            make,
        },
    )
}

fn free() -> impl Strategy<Value = Op> {
    let end = prop_oneof![
        12 => Just(End::Home),
        3 => index().prop_map(End::On),
        2 => index().prop_map(End::After),
        1 => Just(End::NoQueue),
        1 => Just(End::Idle),
    ];
    (index(), end).prop_map(|(block, end)| Op::Free(block, end))
}

fn capture() -> impl Strategy<Value = Op> {
    let elsewhere = || (index(), index(), size());
    let step = prop_oneof![
        4 => (index(), size()).prop_map(|(pool, size)| Step::Take { pool, size }),
        3 => index().prop_map(Step::Give),
        1 => elsewhere().prop_map(|(lane, pool, size)| Step::Fork { lane, pool, size }),
        2 => elsewhere().prop_map(|(lane, pool, size)| Step::Beside { lane, pool, size }),
        1 => (prop::option::of(index()), index(), size())
            .prop_map(|(freed_on, pool, size)| Step::Input { pool, size, freed_on }),
        1 => index().prop_map(Step::Shrink),
        1 => (0..20_usize).prop_map(Step::Advance),
    ];
    let mode = select(&[CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed][..]);
    (index(), any::<bool>(), any::<bool>(), mode, vec(step, 0..10)).prop_map(
        |(lane, announce, share, mode, body)| Op::Capture { lane, announce, share, mode, body },
    )
}

fn op(features: Features) -> impl Strategy<Value = Op> {
    use {Mistake::*, Sort::*, Tell::*};
    let sorts = &[
        Created,
        Created,
        OutOfOrder,
        NoLateFences,
        Borrowed,
        OwnedBlocking,
        Legacy,
        Bare,
        Bare,
        BareBlocking,
        BareLegacy,
        PerThread,
    ];
    let tell = select(&[Afterwards, Beforehand, JoinBack, Move][..]);
    let mistake = select(&[Foreign, Interior, DoubleFree, Overflow, Alignment, WrongDevice][..]);
    let pair = || (index(), index());
    let (graphs, faults) = (u32::from(features.graphs), u32::from(features.faults));
    let limit = (index(), scarce(features, 0.8));
    let release = (prop::option::of(index()), index());
    let weighted = vec![
        (60, alloc().boxed()),
        (54, free().boxed()),
        (12, (select(&sorts[..]), 0..2_usize).prop_map(|(sort, at)| Op::NewLane(sort, at)).boxed()),
        (5, index().prop_map(Op::DropLane).boxed()),
        (2, pool_spec(features).prop_map(Op::NewPool).boxed()),
        (1, index().prop_map(Op::DropPool).boxed()),
        (
            12,
            (pair(), tell).prop_map(|((block, lane), tell)| Op::Use { block, lane, tell }).boxed(),
        ),
        (1, (index(), size()).prop_map(|(pool, size)| Op::OnNewThread { pool, size }).boxed()),
        (6, pair().prop_map(|(first, then)| Op::Wait { first, then }).boxed()),
        (8, (1..30_usize).prop_map(Op::Steps).boxed()),
        (4, index().prop_map(Op::Run).boxed()),
        (2, index().prop_map(Op::SyncLane).boxed()),
        (1, index().prop_map(Op::SyncDevice).boxed()),
        (
            3,
            (index(), 0..40_usize).prop_map(|(pool, keep_mib)| Op::Trim { pool, keep_mib }).boxed(),
        ),
        (1, limit.prop_map(|(pool, mib)| Op::Limit { pool, mib }).boxed()),
        (2, index().prop_map(Op::Pin).boxed()),
        (2, index().prop_map(Op::Unpin).boxed()),
        (1, index().prop_map(Op::AllowPeer).boxed()),
        (3, (mistake, index()).prop_map(|(mistake, at)| Op::Misuse(mistake, at)).boxed()),
        (30 * faults, (0..10_u64).prop_map(Op::Fail).boxed()),
        (6 * graphs, capture().boxed()),
        (12 * graphs, pair().prop_map(|(graph, lane)| Op::Replay { graph, lane }).boxed()),
        (3 * graphs, release.prop_map(|(lane, family)| Op::Release { lane, family }).boxed()),
    ];
    Union::new_weighted(weighted.into_iter().filter(|(weight, _)| *weight > 0).collect())
}

pub fn program(features: Features) -> impl Strategy<Value = Program> {
    use Without::*;
    let pace = select(&[Pace::Manual, Pace::Manual, Pace::Manual, Pace::Lag(12), Pace::AtOnce][..]);
    let without = select(&[Pages, StreamIds, DeviceEvents, LateFencing, WaitingFrees, Honesty][..]);
    let sim =
        (0..1000_u64, pace, select(&[1, 1, 2][..]), scarce(features, 0.4), vec(without, 0..3));
    (vec(op(features), 0..150), pool_spec(features), sim).prop_map(
        |(ops, pool, (seed, pace, devices, memory_mib, without))| Program {
            seed,
            pace,
            devices,
            memory_mib,
            without,
            pool,
            ops,
        },
    )
}
