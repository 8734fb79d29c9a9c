//! Pairs frees with allocations, and gives blocks and streams their dense indices.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::{MAX_LIVE_BYTES, MAX_OPERATIONS, MAX_STREAMS, Operation, Trace, TraceError};

struct Block {
    slot: u32,
    stream: u16,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct Builder {
    operations: Vec<Operation>,
    live: HashMap<u64, Block>,
    streams: HashMap<u64, u16>,
    /// Reusing slots keeps a replay's table of pointers small enough to stay in the cache.
    spare_slots: Vec<u32>,
    live_bytes: usize,
    peak_live_bytes: usize,
}

impl Builder {
    pub(super) fn alloc(&mut self, id: u64, bytes: u64, stream: u64) -> Result<(), String> {
        let stream = self.stream(stream)?;
        let bytes = usize::try_from(bytes)
            .ok()
            .filter(|&bytes| bytes <= MAX_LIVE_BYTES - self.live_bytes)
            .ok_or_else(|| format!("{bytes} more bytes would pass the limit of 1 PiB live"))?;
        let slot = self.spare_slots.pop().unwrap_or(self.live.len() as u32);
        let Entry::Vacant(entry) = self.live.entry(id) else {
            return Err(format!("block {id} ({id:#x}) is allocated again while it is live"));
        };
        entry.insert(Block { slot, stream, bytes });
        self.live_bytes += bytes;
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
        self.push(Operation::Alloc { slot, stream, bytes })
    }

    /// `bytes`, if given, must be the size that was allocated.
    pub(super) fn free(&mut self, id: u64, bytes: Option<u64>, stream: u64) -> Result<(), String> {
        let stream = self.stream(stream)?;
        let block = self.live.remove(&id).ok_or_else(|| {
            format!("block {id} ({id:#x}) is freed, but was never allocated or is already free")
        })?;
        if let Some(bytes) = bytes.filter(|&bytes| bytes != block.bytes as u64) {
            return Err(format!("block {id} has {} bytes, but is freed as {bytes}", block.bytes));
        }
        self.live_bytes -= block.bytes;
        self.spare_slots.push(block.slot);
        self.push(Operation::Free { slot: block.slot, stream })
    }

    pub(super) fn finish(self) -> Result<Trace, TraceError> {
        if self.operations.is_empty() {
            return Err(TraceError::Empty);
        }
        let mut live: Vec<_> = self.live.values().map(|block| (block.slot, block.stream)).collect();
        live.sort_unstable();
        Ok(Trace {
            operations: self.operations,
            slots: live.len() + self.spare_slots.len(),
            cleanup: live.iter().map(|&(slot, stream)| Operation::Free { slot, stream }).collect(),
            streams: self.streams.len(),
            peak_live_bytes: self.peak_live_bytes,
        })
    }

    fn stream(&mut self, name: u64) -> Result<u16, String> {
        let next = self.streams.len();
        match self.streams.entry(name) {
            Entry::Occupied(entry) => Ok(*entry.get()),
            Entry::Vacant(entry) if next < MAX_STREAMS => Ok(*entry.insert(next as u16)),
            Entry::Vacant(_) => Err(format!("more streams than the limit of {MAX_STREAMS}")),
        }
    }

    fn push(&mut self, operation: Operation) -> Result<(), String> {
        if self.operations.len() == MAX_OPERATIONS {
            return Err(format!("more operations than the limit of {MAX_OPERATIONS}"));
        }
        self.operations.push(operation);
        Ok(())
    }
}
