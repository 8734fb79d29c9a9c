//! Allocation traces: our CSV, RMM's allocation log and PyTorch's snapshots, plain or gzipped.
//!
//! Reading resolves ids and streams to dense indices and checks that every row has its block or
//! event, so a replay looks nothing up.

mod builder;
mod header;
mod labels;
mod layout;
mod records;
mod rows;
mod snapshot;
mod text;
mod thousands;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use streampool::internal::PrivateId;

pub(crate) use self::labels::Label;
use self::labels::Names;
pub(crate) use self::snapshot::Job;
pub use self::snapshot::MAX_SNAPSHOT_BYTES;

/// The most bytes in one row.
pub const MAX_ROW_BYTES: u64 = 64 << 10;
/// The most rows in a trace that are empty, or hold only separators and spaces.
pub const MAX_BLANK_ROWS: u64 = 2_000_000;
/// The most streams in a trace.
pub const MAX_STREAMS: usize = 4096;
/// The most pools in a trace.
pub const MAX_POOLS: usize = 1 << 16;
/// The most bytes in a pool's name.
pub const MAX_NAME_BYTES: usize = 256;
/// The most operations in a trace.
pub const MAX_OPERATIONS: usize = 50_000_000;
/// The most bytes that a trace may have live at once.
pub const MAX_LIVE_BYTES: usize = 1 << 50;

/// One step of a trace. A block keeps its `slot` while it is live; a later block may reuse it.
/// So does an event, up to its last wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Operation {
    /// Allocates `bytes` on a stream.
    Alloc { slot: u32, stream: u16, bytes: usize },
    /// Frees a block on a stream, which need not be the one that allocated it.
    Free { slot: u32, stream: u16 },
    /// Allocates with no queue, for any stream at once.
    AllocSync { slot: u32, bytes: usize },
    /// Frees a block after all work on the device.
    FreeSync { slot: u32 },
    /// Frees a block that no undeclared work can touch.
    FreeIdle { slot: u32 },
    /// Declares that a stream uses a block, or with none, that any may have.
    Use { slot: u32, stream: Option<u16> },
    /// Records an event on a stream.
    Record { event: u32, stream: u16 },
    /// Makes a stream wait for an event.
    Wait { event: u32, stream: u16 },
    /// Allocates from one of PyTorch's private pools. Each has numbers of its own for streams.
    AllocPrivate { slot: u32, stream: u16, bytes: usize },
    /// Gives a block back to its private pool.
    FreePrivate { slot: u32, stream: u16 },
    /// Releases the private pool that has this stream.
    Release { stream: u16 },
}

/// The checked operations of one pool, with the events and waits among them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace {
    operations: Vec<Operation>,
    cleanup: Vec<Operation>,
    slots: usize,
    events: usize,
    stream_names: Vec<StreamName>,
    peak_live_bytes: usize,
    pool: String,
    other_pools: Vec<(String, usize)>,
    /// By operation, up to the last that has one.
    labels: Vec<Label>,
    names: Names,
    job: Option<Job>,
    warnings: Vec<String>,
}

/// A stream's number in the file, and the private pool that it stands for, if any.
pub(crate) type StreamName = (u64, Option<PrivateId>);

/// Why a trace could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TraceError {
    /// The file could not be opened, read or decompressed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// There is no allocation in the file.
    #[error("the trace has no allocations")]
    Empty,
    /// The file has no pool of the name that was asked for.
    #[error("the trace has no pool {wanted}; its largest are {known}")]
    NoSuchPool {
        /// That name, quoted.
        wanted: String,
        /// The first few that it has, quoted.
        known: String,
    },
    /// A pickle is no snapshot, or passes a limit.
    #[error("{0}")]
    Snapshot(String),
    /// A row is wrong, or passes a limit.
    #[error("line {line}: {reason}")]
    Row {
        /// Counted from 1, as an editor does.
        line: u64,
        /// What is wrong there.
        reason: String,
    },
}

impl Trace {
    /// Reads the trace in a file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, TraceError> {
        Self::read(File::open(path)?)
    }

    /// Reads a trace. Its content, not its name, says which format it has. Of several pools, it
    /// takes the one with the most live bytes.
    pub fn read(source: impl Read) -> Result<Self, TraceError> {
        Self::read_pool(source, 0, None)
    }

    /// `bytes` is the source's size if that is known, and otherwise 0.
    pub(crate) fn read_pool(
        source: impl Read,
        bytes: u64,
        pool: Option<&str>,
    ) -> Result<Self, TraceError> {
        let (start, content) = text::peek(text::decompress(source)?)?;
        if snapshot::is_pickle(&start) {
            snapshot::check_size(bytes)?;
            return snapshot::read(content, pool);
        }
        let (builder, warning) = rows::parse(text::decode(content))?;
        Ok(Self { warnings: warning.into_iter().collect(), ..builder.finish(pool)? })
    }

    /// The operations, in order.
    pub fn operations(&self) -> &[Operation] {
        &self.operations
    }

    /// Frees for the blocks that the trace leaves live, each on its own stream.
    pub fn cleanup(&self) -> &[Operation] {
        &self.cleanup
    }

    /// One more than the highest slot: the most blocks that are live at once.
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// The number of streams, which are numbered in order of appearance.
    pub fn streams(&self) -> usize {
        self.stream_names.len()
    }

    /// Each stream's number in the file.
    pub(crate) fn stream_names(&self) -> &[StreamName] {
        &self.stream_names
    }

    /// One more than the highest event.
    pub fn events(&self) -> usize {
        self.events
    }

    /// The pool's name, which is empty if the file gives none.
    pub(crate) fn pool(&self) -> &str {
        &self.pool
    }

    /// The names and peak live bytes of the pools that were left out, largest first.
    pub(crate) fn other_pools(&self) -> &[(String, usize)] {
        &self.other_pools
    }

    /// Whether any allocation has a line or a tag.
    pub(crate) fn has_labels(&self) -> bool {
        !self.labels.is_empty()
    }

    /// The line and tag of the allocation at this index of [`Self::operations`].
    pub(crate) fn label(&self, operation: usize) -> Label {
        self.labels.get(operation).copied().unwrap_or_default()
    }

    /// A label's line or tag.
    pub(crate) fn name(&self, index: u16) -> Option<&str> {
        self.names.get(index)
    }

    /// What PyTorch did, if this is from a snapshot.
    pub(crate) fn job(&self) -> Option<Job> {
        self.job
    }

    /// What the file lacks, in words.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The most bytes that are live at once, as asked for.
    pub fn peak_live_bytes(&self) -> usize {
        self.peak_live_bytes
    }
}

/// The start of a field, safe to print on a terminal.
fn quote(field: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&field[..field.len().min(40)]))
}
