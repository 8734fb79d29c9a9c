//! Programs.

use std::fmt;

use streampool_pool::MemoryKind;
use streampool_sim::{CaptureMode, Pace};

pub const MIB: usize = 1 << 20;

/// A capability that the simulated driver lacks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Without {
    Pages,
    StreamIds,
    DeviceEvents,
    LateFences,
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
    pub private_slabs: bool,
    pub limit_mib: Option<usize>,
    pub initial_mib: usize,
    pub threshold_mib: Option<usize>,
    pub budget_mib: Option<usize>,
    pub slack: Option<f64>,
    pub spill_mib: usize,
    pub headroom_mib: usize,
    pub alignment: Option<usize>,
    pub shareable: bool,
    pub check: bool,
    pub passthrough: bool,
    /// The device's default pool of this kind, which takes none of the other settings.
    pub default: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extra {
    Plain,
    Aligned(usize),
    Zeroed,
    Isolated,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Make {
    Raw,
    Safe,
    /// With a wait list, and first used on another queue behind the completion event.
    After(usize),
    SafeAfter(usize),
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

/// How a driver call fails.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blow {
    Error,
    Exhaustion,
    Loss,
}

/// Indices wrap around whatever exists.
#[derive(Clone, Debug)]
pub enum Op {
    NewLane(Sort, usize),
    /// A lane whose frees may have undeclared uses.
    NewOwner(Sort, usize),
    DropLane(usize),
    NewPool(PoolSpec),
    DropPool(usize),
    Alloc {
        pool: usize,
        lane: usize,
        size: usize,
        extra: Extra,
        make: Make,
    },
    Free(usize, End),
    Use {
        block: usize,
        lane: usize,
        tell: Tell,
    },
    /// A use of an owner's block that the pool never hears of.
    UseUndeclared {
        block: usize,
        lane: usize,
    },
    /// A block's whole life, on the default stream of a thread that then ends.
    OnNewThread {
        pool: usize,
        size: usize,
    },
    /// The same on a bare stream that is then destroyed, and again on the heir to its handle.
    OnRecycledHandle {
        pool: usize,
        size: usize,
    },
    Wait {
        first: usize,
        then: usize,
    },
    /// Records an event and keeps it, so that it can grow stale.
    Record(usize),
    Await {
        event: usize,
        lane: usize,
    },
    /// Asks about a kept event, and drops it.
    Query(usize),
    SetPace(Pace),
    /// Finishes all work and trims, which must leave only what is in use.
    Quiesce,
    ResetPeaks(usize),
    HastenCompaction(usize),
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
    /// Fails the library's driver call of this number, counting from here.
    Fail(u64, Blow),
    /// From here on, fails this percentage of the library's driver calls.
    Flaky(u8),
    Lose(usize),
    /// Advice or a prefetch, from any queue.
    Hint {
        block: usize,
        lane: usize,
        which: usize,
    },
    /// The host reads a buffer.
    Read(usize),
    CopyBuffer {
        to: usize,
        from: usize,
    },
    /// A buffer becomes a raw block, or the reverse.
    Rewrap(usize),
    /// Exports a block, and opens the handle on a queue that then uses it.
    Share {
        block: usize,
        lane: usize,
        withdraw: bool,
    },
    Close(usize),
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
    /// A block that the pool's out-of-memory handler may free.
    Spare {
        pool: usize,
        size: usize,
    },
    /// A block of one of two private pools, for one of two streams.
    PrivateAlloc {
        pool: usize,
        which: usize,
        stream: usize,
        size: usize,
    },
    PrivateFree {
        pool: usize,
        block: usize,
        shared: bool,
    },
    PrivateRelease {
        pool: usize,
        which: usize,
    },
    /// The tag of all later allocations.
    Tag(usize),
    /// Puts a tag or all of a pool to sleep, runs `body`, and wakes it.
    Sleep {
        pool: usize,
        tag: Option<usize>,
        backup: bool,
        keep: bool,
        body: Vec<Op>,
    },
    /// In such a body, frees a block that is asleep.
    FreeAsleep(usize),
    NewGrowable {
        pool: usize,
        lane: usize,
        capacity: usize,
    },
    /// To so many 255ths of its capacity, and then a declared use on the lane `shared`.
    Resize {
        growable: usize,
        lane: usize,
        part: usize,
        shared: Option<usize>,
    },
    FreeGrowable {
        growable: usize,
        lane: usize,
    },
}

pub const TAGS: [&str; 3] = ["", "weights", "cache"];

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
    /// It is recorded, and its pools may have debugging modes, which promise only safety.
    pub diverted: bool,
    pub pool: PoolSpec,
    pub ops: Vec<Op>,
}

/// Prints source code, an operation to a line.
impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, pace, devices, memory_mib, without, diverted, pool, ops } = self;
        write!(f, "Program {{ seed: {seed}, pace: {pace:?}, devices: {devices}, ")?;
        writeln!(f, "memory_mib: {memory_mib:?}, without: vec!{without:?},")?;
        writeln!(f, "diverted: {diverted}, pool: {pool:?}, ops: vec![")?;
        for op in ops {
            writeln!(f, "    {},", format!("{op:?}").replace('[', "vec!["))?;
        }
        write!(f, "] }}")
    }
}
