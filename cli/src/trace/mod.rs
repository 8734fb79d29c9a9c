//! Allocation traces: our CSV and RMM's allocation log, plain or gzipped.
//!
//! Reading resolves ids and streams to dense indices and checks that every free has its
//! allocation, so a replay looks nothing up.

mod builder;
mod rows;
mod text;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// The most bytes in one row, with any empty lines before it.
pub const MAX_ROW_BYTES: u64 = 64 << 10;
/// The most rows in a trace that hold only separators and spaces.
pub const MAX_BLANK_ROWS: u64 = 2_000_000;
/// The most streams in a trace.
pub const MAX_STREAMS: usize = 4096;
/// The most operations in a trace.
pub const MAX_OPERATIONS: usize = 50_000_000;
/// The most bytes that a trace may have live at once.
pub const MAX_LIVE_BYTES: usize = 1 << 50;

/// One step of a trace. A block keeps its `slot` while it is live; a later block may reuse it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Operation {
    /// Allocates `bytes` on a stream.
    Alloc { slot: u32, stream: u16, bytes: usize },
    /// Frees a block on a stream, which need not be the one that allocated it.
    Free { slot: u32, stream: u16 },
}

/// A checked sequence of allocations and frees.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace {
    operations: Vec<Operation>,
    cleanup: Vec<Operation>,
    slots: usize,
    streams: usize,
    peak_live_bytes: usize,
}

/// Why a trace could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TraceError {
    /// The file could not be opened, read or decompressed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// There is no allocation in the file.
    #[error("the trace has no operations")]
    Empty,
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

    /// Reads a trace. Its content, not its name, says which format it has.
    pub fn read(source: impl Read) -> Result<Self, TraceError> {
        rows::parse(text::decode(source)?)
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
        self.streams
    }

    /// The most bytes that are live at once, as asked for.
    pub fn peak_live_bytes(&self) -> usize {
        self.peak_live_bytes
    }
}
