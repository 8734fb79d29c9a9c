//! The allocators that run in this process. Each case gets a fresh pool.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Context, Result};
use streampool::{Backing, Pool};
use streampool_cli::replay::{Allocator, Player, Summary, replay};
use streampool_cli::trace::Trace;

use crate::cases::{Pairs, Script};
use crate::cuda::{Bare, MemPool};
use crate::machine::Machine;

/// An allocator that can run every case.
pub trait Contender {
    /// What tables call it.
    fn name(&self) -> String;

    /// The time of each run.
    fn pairs(&self, machine: &Machine, case: Pairs) -> Result<Vec<Duration>>;

    /// The time of each part.
    fn script(&self, machine: &Machine, script: &Script) -> Result<Vec<Duration>>;

    /// Replays a trace from an empty pool.
    fn replay(&self, machine: &Machine, trace: &Trace) -> Result<Summary>;
}

/// A contender that is an [`Allocator`].
trait InProcess {
    type Allocator: Allocator;

    fn label(&self) -> String;

    /// Lends a fresh pool to `case`, then gives all its memory back, so that no case pays for
    /// another's.
    fn with<T>(
        &self,
        machine: &Machine,
        case: impl FnOnce(&Self::Allocator) -> Result<T>,
    ) -> Result<T>;
}

impl<T: InProcess> Contender for T {
    fn name(&self) -> String {
        self.label()
    }

    fn pairs(&self, machine: &Machine, case: Pairs) -> Result<Vec<Duration>> {
        self.with(machine, |allocator| case.time(machine, allocator))
    }

    fn script(&self, machine: &Machine, script: &Script) -> Result<Vec<Duration>> {
        self.with(machine, |allocator| {
            machine.on_thread(|| {
                let mut player = Player::new(allocator, script.streams, script.slots)?;
                script.parts.iter().map(|part| Ok(player.play(part)?)).collect()
            })
        })
    }

    fn replay(&self, machine: &Machine, trace: &Trace) -> Result<Summary> {
        self.with(machine, |allocator| machine.on_thread(|| Ok(replay(allocator, trace, || ())?)))
    }
}

/// streampool's raw interface on registered queues, with at most one setting changed.
#[derive(Clone, Copy)]
pub enum Ours {
    /// None changed.
    Default,
    /// Slabs instead of pages.
    Slabs,
    /// A fixed slack.
    Slack(f64),
    /// A limit in bytes.
    Limit(usize),
}

impl Ours {
    /// As [`Contender::pairs`], but through the safe buffer.
    pub fn buffer_pairs(self, machine: &Machine, case: Pairs) -> Result<Vec<Duration>> {
        self.with(machine, |pool| {
            case.time_with(machine, pool, |pool, queue, bytes| {
                pool.alloc(queue, bytes).map(|buffer| drop(black_box(buffer)))
            })
        })
    }

    /// As [`Contender::pairs`], but on bare CUDA stream handles.
    pub fn bare_pairs(self, machine: &Machine, case: Pairs) -> Result<Vec<Duration>> {
        machine.context.context("bare handles need CUDA")?;
        self.with(machine, |pool| case.time(machine, &Bare(pool)))
    }
}

impl InProcess for Ours {
    type Allocator = Pool;

    fn label(&self) -> String {
        match self {
            Self::Default => "streampool".into(),
            Self::Slabs => "streampool, slabs".into(),
            Self::Slack(slack) => format!("streampool, slack {slack}"),
            Self::Limit(_) => "streampool, limited".into(),
        }
    }

    fn with<T>(&self, machine: &Machine, case: impl FnOnce(&Pool) -> Result<T>) -> Result<T> {
        let builder = Pool::builder(&machine.device);
        let builder = match *self {
            Self::Default => builder,
            Self::Slabs => builder.backing(Backing::Slabs),
            Self::Slack(slack) => builder.slack(slack),
            Self::Limit(bytes) => builder.limit(bytes),
        };
        let pool = builder.build()?;
        let result = case(&pool)?;
        pool.synchronize()?;
        pool.trim(0)?;
        Ok(result)
    }
}

/// `cuMemAllocFromPoolAsync`, with the release threshold at its maximum.
pub struct DriverPool;

impl InProcess for DriverPool {
    type Allocator = MemPool;

    fn label(&self) -> String {
        "driver pool".into()
    }

    fn with<T>(&self, machine: &Machine, case: impl FnOnce(&MemPool) -> Result<T>) -> Result<T> {
        case(&MemPool::new(machine.context.context("the driver pool needs CUDA")?)?)
    }
}
