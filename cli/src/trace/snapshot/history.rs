//! One device's history, made whole with the help of the segments that it ends in.
//!
//! PyTorch keeps only the latest entries, and only since recording began. A block that the history
//! frees, or that the segments show, but that it never allocates, was live before it.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashSet;
use streampool::internal::PrivateId;

use super::Job;
use super::frames::Origin;
use super::pickle::{Entry, Segment};
use crate::size;
use crate::trace::builder::{Builder, On};

/// The PyTorch layer rounds each request up to this.
const UNIT: u64 = 512;
const NO_POOL: PrivateId = (0, 0);

#[derive(Default)]
pub(super) struct Device<'a> {
    pub segments: Vec<&'a Segment<'a>>,
    pub entries: &'a [Entry<'a>],
}

#[derive(Clone, Copy)]
struct Block<'a> {
    address: u64,
    bytes: u64,
    on: On,
    origin: &'a Origin,
    tag: &'a str,
}

enum Step<'a> {
    Alloc(Block<'a>),
    Free(Block<'a>),
    Release(PrivateId),
    OutOfMemory(u64),
}

impl<'a> Device<'a> {
    /// Adds its blocks as the pool `name`. Returns what PyTorch did, and what the user should know.
    pub fn add_to(&self, builder: &mut Builder, name: &str) -> Result<(Job, Vec<String>), String> {
        let steps = self.steps()?;
        let (earlier, later) = self.unrecorded(&steps);
        let mut tally = Tally { builder, name, live: BTreeMap::new(), bytes: 0, unpaired: 0 };
        earlier.iter().try_for_each(|block| tally.alloc(block))?;
        let (earlier_bytes, mut failures) = (tally.bytes as usize, Vec::new());
        for step in &steps {
            match step {
                Step::Alloc(block) => tally.alloc(block)?,
                Step::Free(block) => tally.free(block.address)?,
                Step::Release(id) => tally.builder.release(*id, name.as_bytes())?,
                Step::OutOfMemory(bytes) => failures.push((*bytes, tally.bytes)),
            }
        }
        if !later.is_empty() {
            // Recording stopped early. What is gone was freed at some time after that.
            let kept: HashSet<_> = self.live_blocks().map(|block| block.address).collect();
            let gone: Vec<_> = tally.live.keys().copied().filter(|at| !kept.contains(at)).collect();
            gone.into_iter().try_for_each(|address| tally.free(address))?;
            later.iter().try_for_each(|block| tally.alloc(block))?;
        }

        let mut warnings = Vec::new();
        if !steps.iter().any(|step| matches!(step, Step::Alloc(_) | Step::Free(_))) {
            warnings.push(
                "the snapshot has no history, so the forecast is only for the blocks that were \
                 live when it was taken; call torch.cuda.memory._record_memory_history() first"
                    .to_owned(),
            );
        } else if earlier_bytes > 0 {
            warnings.push(format!(
                "the history begins midway or has wrapped round, with {} live; the job may have \
                 needed more before that",
                size(earlier_bytes)
            ));
        }
        if let count @ 1.. = tally.unpaired + later.len() {
            warnings.push(format!(
                "the history has gaps: it lacks the allocation or the free of {count} blocks"
            ));
        }
        if let Some(&(asked, live)) = failures.last() {
            warnings.push(format!(
                "the job ran out of memory, last when it asked for {} with {} live; the forecast \
                 leaves out the requests that failed",
                size(asked as usize),
                size(live as usize)
            ));
        }
        let job = Job {
            history_entries: self.entries.len(),
            earlier_bytes,
            peak_reserved_bytes: self.peak_reserved() as usize,
            out_of_memory_errors: failures.len(),
        };
        Ok((job, warnings))
    }

    /// The blocks in use when the snapshot was taken.
    fn live_blocks(&self) -> impl Iterator<Item = Block<'a>> {
        self.segments.iter().flat_map(|&segment| {
            let mut next = segment.address;
            segment.blocks.iter().filter_map(move |block| {
                let (address, old) = (block.address.unwrap_or(next), block.history.first());
                next = address.wrapping_add(block.size);
                let requested = block.requested_size.or(old.map(|it| it.real_size));
                block.state.starts_with("active").then_some(Block {
                    address,
                    bytes: requested.filter(|&bytes| bytes > 0).unwrap_or(block.size),
                    on: on(segment.stream, segment.segment_pool_id),
                    origin: old.map_or(&block.frames, |it| &it.frames),
                    tag: "",
                })
            })
        })
    }

    /// Reads the history from its end, since most releases name a block's private pool only in the
    /// segments there. A segment says nothing of its addresses before it was allocated.
    fn steps(&self) -> Result<Vec<Step<'a>>, String> {
        let private = self.segments.iter().filter(|it| it.segment_pool_id != NO_POOL);
        let mut private: BTreeMap<_, _> = private
            .map(|it| (it.address, (it.address.saturating_add(it.total_size), it.segment_pool_id)))
            .collect();
        // A block that another stream still uses is no good to anyone until its free completes.
        let completes = self.entries.iter().any(|entry| entry.action == "free_completed");
        let mut steps = Vec::new();
        for (number, entry) in self.entries.iter().enumerate().rev() {
            let lacks = |key| format!("entry {number} of the history has no `{key}`");
            let place = || {
                let address = entry.addr.ok_or_else(|| lacks("addr"))?;
                Ok::<_, String>((address, entry.size.ok_or_else(|| lacks("size"))?))
            };
            let block = || {
                let (address, bytes) = place()?;
                let around = private.range(..=address).next_back().filter(|it| address < it.1.0);
                let pool = entry.pool_id.or(around.map(|it| it.1.1)).unwrap_or(NO_POOL);
                let (origin, tag) = (&entry.frames, &*entry.user_metadata);
                Ok::<_, String>(Block { address, bytes, on: on(entry.stream, pool), origin, tag })
            };
            match &*entry.action {
                "alloc" => steps.push(Step::Alloc(block()?)),
                "free_completed" | "free" => steps.push(Step::Free(block()?)),
                "free_requested" if !completes => steps.push(Step::Free(block()?)),
                "oom" => steps.push(Step::OutOfMemory(entry.size.unwrap_or(0))),
                "segment_alloc" | "segment_map" => {
                    let (start, bytes) = place()?;
                    forget(&mut private, start, start.saturating_add(bytes));
                }
                // PyTorch gives a private pool's memory back only once that is released.
                "segment_free" | "segment_unmap" => {
                    steps.extend(entry.pool_id.filter(|&id| id != NO_POOL).map(Step::Release));
                }
                _ => {}
            }
        }
        steps.reverse();
        Ok(steps)
    }

    /// The blocks that were allocated before the history, and those that were after it.
    fn unrecorded(&self, steps: &[Step<'a>]) -> (Vec<Block<'a>>, Vec<Block<'a>>) {
        let (mut seen, mut live, mut earlier) = (BTreeSet::new(), HashSet::new(), Vec::new());
        for step in steps {
            match *step {
                Step::Alloc(block) => {
                    seen.insert(block.address);
                    live.insert(block.address);
                }
                Step::Free(block) => {
                    live.remove(&block.address);
                    // Its frames and tag are those of the free.
                    let unnamed = Block { origin: &Origin::Unknown, tag: "", ..block };
                    earlier.extend(seen.insert(block.address).then_some(unnamed));
                }
                Step::Release(_) | Step::OutOfMemory(_) => {}
            }
        }
        let is_on_used_addresses = |it: &Block| {
            seen.range(it.address..it.address.saturating_add(it.bytes)).next().is_some()
        };
        let (later, lasting): (_, Vec<_>) = (self.live_blocks())
            .filter(|block| !live.contains(&block.address))
            .partition(is_on_used_addresses);
        // Those that outlast the history, such as weights, are likely to be the oldest.
        ([lasting, earlier].concat(), later)
    }

    /// Undoes the history's changes to the segments, from the last to the first.
    fn peak_reserved(&self) -> u64 {
        let mut held = self.segments.iter().map(|it| it.total_size).fold(0, u64::saturating_add);
        let mut peak = held;
        for entry in self.entries.iter().rev() {
            let bytes = entry.size.unwrap_or(0);
            match &*entry.action {
                "segment_alloc" | "segment_map" => held = held.saturating_sub(bytes),
                "segment_free" | "segment_unmap" => held = held.saturating_add(bytes),
                _ => {}
            }
            peak = peak.max(held);
        }
        peak
    }
}

fn on(stream: i128, pool: PrivateId) -> On {
    if pool == NO_POOL { On::Stream(stream as u64) } else { On::Private(stream as u64, pool) }
}

/// Takes the addresses from `start` to `end` out of `ranges`, which has each one's end by its start.
fn forget(ranges: &mut BTreeMap<u64, (u64, PrivateId)>, start: u64, end: u64) {
    while let Some((&from, &(to, pool))) = ranges.range(..end).next_back()
        && to > start
        && start < end
    {
        ranges.remove(&from);
        ranges.extend((to > end).then_some((end, (to, pool))));
        ranges.extend((from < start).then_some((from, (start, pool))));
    }
}

/// Gives blocks to the builder, which is strict, and makes up for the entries that are missing.
struct Tally<'a> {
    builder: &'a mut Builder,
    name: &'a str,
    /// The id, bytes and stream of the block at each address.
    live: BTreeMap<u64, (u64, u64, On)>,
    bytes: u64,
    unpaired: usize,
}

impl Tally<'_> {
    fn alloc(&mut self, block: &Block) -> Result<(), String> {
        if self.live.contains_key(&block.address) {
            self.unpaired += 1;
            self.free(block.address)?;
        }
        let id = self.builder.operations() as u64;
        let bytes = block.bytes.checked_next_multiple_of(UNIT).unwrap_or(u64::MAX);
        self.builder.alloc(id, bytes, block.on, self.name.as_bytes())?;
        self.builder.label(block.origin.to_string().as_bytes(), block.tag.as_bytes());
        self.live.insert(block.address, (id, bytes, block.on));
        self.bytes += bytes;
        Ok(())
    }

    fn free(&mut self, address: u64) -> Result<(), String> {
        let Some((id, bytes, on)) = self.live.remove(&address) else {
            self.unpaired += 1;
            return Ok(());
        };
        self.bytes -= bytes;
        self.builder.free(id, None, on)
    }
}
