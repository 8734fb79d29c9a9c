//! Pairs rows by their ids, and gives blocks, events and streams their dense indices.

use std::cmp::Reverse;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use streampool::internal::PrivateId;

use super::labels::{Label, Names};
use super::{
    MAX_LIVE_BYTES, MAX_NAME_BYTES, MAX_OPERATIONS, MAX_POOLS, MAX_STREAMS, Operation, StreamName,
    Trace, TraceError, quote,
};

/// The `stream` column.
#[derive(Clone, Copy)]
pub(super) enum On {
    Stream(u64),
    Private(u64, PrivateId),
    NoQueue,
    Idle,
}

struct Block {
    slot: u32,
    pool: u16,
    stream: Option<u16>,
    bytes: usize,
}

/// Hands out the lowest indices that it can, so that a replay's tables stay in the cache.
#[derive(Default)]
struct Slots {
    spare: Vec<u32>,
    count: u32,
}

impl Slots {
    fn take(&mut self) -> u32 {
        self.spare.pop().unwrap_or_else(|| {
            self.count += 1;
            self.count - 1
        })
    }
}

#[derive(Default)]
struct Pool {
    name: String,
    slots: Slots,
    live_bytes: usize,
    peak_live_bytes: usize,
}

#[derive(Default)]
pub(super) struct Builder {
    operations: Vec<Operation>,
    /// Each operation's pool, once there are several.
    owners: Vec<u16>,
    pools: Vec<Pool>,
    pool_names: HashMap<Vec<u8>, u16>,
    live: HashMap<u64, Block>,
    /// For each event id, how many `record` rows came before its last one.
    events: HashMap<u64, u32>,
    records: u32,
    streams: HashMap<StreamName, u16>,
    stream_names: Vec<StreamName>,
    /// A stream of each private pool.
    private_pools: HashMap<PrivateId, u16>,
    labels: Vec<Label>,
    names: Names,
}

type Outcome<T = ()> = Result<T, String>;

impl Builder {
    pub(super) fn alloc(&mut self, id: u64, bytes: u64, on: On, pool: &[u8]) -> Outcome {
        let (stream, index) = (self.queue_or_none(on)?, self.pool(pool)?);
        let pool = &mut self.pools[usize::from(index)];
        let bytes = usize::try_from(bytes)
            .ok()
            .filter(|&bytes| bytes <= MAX_LIVE_BYTES - pool.live_bytes)
            .ok_or_else(|| format!("{bytes} more bytes would pass the limit of 1 PiB live"))?;
        let Entry::Vacant(entry) = self.live.entry(id) else {
            return Err(format!("block {id} ({id:#x}) is allocated again while it is live"));
        };
        let slot = pool.slots.take();
        entry.insert(Block { slot, pool: index, stream, bytes });
        pool.live_bytes += bytes;
        pool.peak_live_bytes = pool.peak_live_bytes.max(pool.live_bytes);
        let operation = match stream {
            Some(stream) if matches!(on, On::Private(..)) => {
                Operation::AllocPrivate { slot, stream, bytes }
            }
            Some(stream) => Operation::Alloc { slot, stream, bytes },
            None => Operation::AllocSync { slot, bytes },
        };
        self.push(operation, index)
    }

    /// Gives the allocation that was just added its source line and tag, which may be empty.
    pub(super) fn label(&mut self, line: &[u8], tag: &[u8]) {
        let label = Label { line: self.names.index(line), tag: self.names.index(tag) };
        if label != Label::default() {
            self.labels.resize(self.operations.len() - 1, Label::default());
            self.labels.push(label);
        }
    }

    pub(super) fn operations(&self) -> usize {
        self.operations.len()
    }

    /// Whether `name` is the start of a pool's name, and not itself one.
    pub(super) fn is_part_of_a_name(&self, name: &[u8]) -> bool {
        !self.pool_names.contains_key(name) && self.pool_names.keys().any(|it| it.starts_with(name))
    }

    /// Releases a private pool of `pool`, if it has been used.
    pub(super) fn release(&mut self, id: PrivateId, pool: &[u8]) -> Outcome {
        match (self.private_pools.get(&id), self.pool_names.get(pool)) {
            (Some(&stream), Some(&pool)) => self.push(Operation::Release { stream }, pool),
            _ => Ok(()),
        }
    }

    /// `bytes`, if given, must be the size that was allocated.
    pub(super) fn free(&mut self, id: u64, bytes: Option<u64>, on: On) -> Outcome {
        let block = self.live.remove(&id).ok_or_else(|| not_live(id, "freed"))?;
        if let Some(bytes) = bytes.filter(|&bytes| bytes != block.bytes as u64) {
            return Err(format!("block {id} has {} bytes, but is freed as {bytes}", block.bytes));
        }
        let (pool, slot) = (&mut self.pools[usize::from(block.pool)], block.slot);
        pool.live_bytes -= block.bytes;
        pool.slots.spare.push(slot);
        let operation = match on {
            On::Stream(name) => Operation::Free { slot, stream: self.stream((name, None))? },
            On::Private(name, id) => {
                Operation::FreePrivate { slot, stream: self.stream((name, Some(id)))? }
            }
            On::NoQueue => Operation::FreeSync { slot },
            On::Idle => Operation::FreeIdle { slot },
        };
        self.push(operation, block.pool)
    }

    pub(super) fn declare_use(&mut self, id: u64, on: On) -> Outcome {
        let stream = self.queue_or_none(on)?;
        let &Block { slot, pool, .. } = self.live.get(&id).ok_or_else(|| not_live(id, "used"))?;
        self.push(Operation::Use { slot, stream }, pool)
    }

    pub(super) fn record(&mut self, id: u64, on: On) -> Outcome {
        let (event, stream) = (self.records, self.queue(on)?);
        self.events.insert(id, event);
        self.records += 1;
        self.push(Operation::Record { event, stream }, 0)
    }

    pub(super) fn wait(&mut self, id: u64, on: On) -> Outcome {
        let stream = self.queue(on)?;
        let unknown = || format!("event {id} ({id:#x}) is waited for, but was never recorded");
        self.push(Operation::Wait { event: *self.events.get(&id).ok_or_else(unknown)?, stream }, 0)
    }

    /// The trace of the pool called `wanted`, or else of the one with the most live bytes.
    pub(super) fn finish(self, wanted: Option<&str>) -> Result<Trace, TraceError> {
        let Self {
            mut operations,
            owners,
            pools,
            live,
            records,
            stream_names,
            mut labels,
            names,
            ..
        } = self;
        let mut pools: Vec<_> = (0..=u16::MAX).zip(pools).collect();
        pools.sort_by_key(|(_, pool)| Reverse(pool.peak_live_bytes));
        let chosen = pools.iter().position(|(_, pool)| wanted.is_none_or(|name| name == pool.name));
        let Some((index, pool)) = chosen.map(|at| pools.remove(at)) else {
            let Some(wanted) = wanted.filter(|_| !pools.is_empty()) else {
                return Err(TraceError::Empty);
            };
            let names = pools.iter().take(20).map(|(_, pool)| quote(pool.name.as_bytes()));
            let known = names.collect::<Vec<_>>().join(", ");
            return Err(TraceError::NoSuchPool { wanted: quote(wanted.as_bytes()), known });
        };
        let is_kept = |at: usize, operation: &Operation| {
            owners.get(at).is_none_or(|&owner| owner == index)
                || matches!(operation, Operation::Record { .. } | Operation::Wait { .. })
        };
        let (mut labelled, mut all) = (operations.iter().enumerate(), 0..);
        labels.retain(|_| labelled.next().is_some_and(|(at, operation)| is_kept(at, operation)));
        operations.retain(|operation| all.next().is_some_and(|at| is_kept(at, operation)));
        let mut live: Vec<_> = live.into_values().filter(|block| block.pool == index).collect();
        live.sort_unstable_by_key(|block| block.slot);
        let is_private = |&stream: &u16| stream_names[usize::from(stream)].1.is_some();
        let free = |Block { slot, stream, .. }| match stream {
            Some(stream) if is_private(&stream) => Operation::FreePrivate { slot, stream },
            Some(stream) => Operation::Free { slot, stream },
            None => Operation::FreeIdle { slot },
        };
        let releases = (0..stream_names.len() as u16)
            .filter(is_private)
            .map(|stream| Operation::Release { stream });
        Ok(Trace {
            events: share_event_slots(&mut operations, records),
            operations,
            cleanup: live.into_iter().map(free).chain(releases).collect(),
            slots: pool.slots.count as usize,
            stream_names,
            peak_live_bytes: pool.peak_live_bytes,
            pool: pool.name,
            other_pools: pools.into_iter().map(|(_, it)| (it.name, it.peak_live_bytes)).collect(),
            labels,
            names,
            job: None,
            warnings: Vec::new(),
        })
    }

    fn pool(&mut self, name: &[u8]) -> Outcome<u16> {
        if let Some(&index) = self.pool_names.get(name) {
            return Ok(index);
        }
        if name.len() > MAX_NAME_BYTES {
            return Err(format!("`pool` is longer than the limit of {MAX_NAME_BYTES} bytes"));
        }
        let index = self.pools.len();
        if index == MAX_POOLS {
            return Err(format!("more pools than the limit of {MAX_POOLS}"));
        }
        self.pool_names.insert(name.to_owned(), index as u16);
        self.pools.push(Pool { name: String::from_utf8_lossy(name).into(), ..Pool::default() });
        Ok(index as u16)
    }

    fn queue(&mut self, on: On) -> Outcome<u16> {
        self.queue_or_none(on)?.ok_or_else(|| "`stream` is `none`, but events need a stream".into())
    }

    fn queue_or_none(&mut self, on: On) -> Outcome<Option<u16>> {
        match on {
            On::Stream(name) => self.stream((name, None)).map(Some),
            On::Private(name, id) => self.stream((name, Some(id))).map(Some),
            On::NoQueue => Ok(None),
            On::Idle => Err("`stream` is `idle`, which only a free can be".into()),
        }
    }

    fn stream(&mut self, name: StreamName) -> Outcome<u16> {
        let next = self.stream_names.len();
        match self.streams.entry(name) {
            Entry::Occupied(entry) => Ok(*entry.get()),
            Entry::Vacant(entry) if next < MAX_STREAMS => {
                self.stream_names.push(name);
                self.private_pools.extend(name.1.map(|id| (id, next as u16)));
                Ok(*entry.insert(next as u16))
            }
            Entry::Vacant(_) => Err(format!("more streams than the limit of {MAX_STREAMS}")),
        }
    }

    fn push(&mut self, operation: Operation, pool: u16) -> Outcome {
        if self.operations.len() == MAX_OPERATIONS {
            return Err(format!("more operations than the limit of {MAX_OPERATIONS}"));
        }
        if self.pools.len() > 1 {
            self.owners.resize(self.operations.len(), 0);
            self.owners.push(pool);
        }
        self.operations.push(operation);
        Ok(())
    }
}

fn not_live(id: u64, what: &str) -> String {
    format!("block {id} ({id:#x}) is {what}, but was never allocated or is already free")
}

/// Renumbers events so that each holds a slot only up to its last wait, and counts the slots. A
/// replay then keeps few of the driver's events, however many the trace has.
fn share_event_slots(operations: &mut [Operation], records: u32) -> usize {
    let (mut slots, mut held) = (Slots::default(), vec![None; records as usize]);
    for operation in operations.iter_mut().rev() {
        let is_record = matches!(operation, Operation::Record { .. });
        if let Operation::Record { event, .. } | Operation::Wait { event, .. } = operation {
            *event = *held[*event as usize].get_or_insert_with(|| slots.take());
            slots.spare.extend(is_record.then_some(*event));
        }
    }
    slots.count as usize
}
