//! The physical bytes that are live or truly pending: freed, but with a use that has yet to run.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeMap;

use crate::clock::{Clock, QueueId, Stamp};
use crate::contents::clip;
use crate::memory::Spans;
use crate::queues::Queues;

#[derive(Default)]
pub(crate) struct Demand {
    /// The block that last needed each byte.
    needed: RangeMap<usize, u64>,
    /// Freed blocks, each filed by its id under one unfinished use.
    pending: BTreeMap<(QueueId, u64, u64), (Spans, Clock)>,
    pub bytes: usize,
    pub peak: usize,
}

impl Demand {
    pub fn start(&mut self, block: u64, spans: &Spans, queues: &Queues) {
        self.settle(queues);
        for span in spans {
            self.bytes += self.needed.gaps(&span.physical).map(|gap| gap.len()).sum::<usize>();
            self.needed.insert(span.physical.clone(), block);
        }
        self.peak = self.peak.max(self.bytes);
    }

    pub fn end(&mut self, block: u64, spans: Spans, uses: Clock, queues: &Queues) {
        let unfinished = uses.stamps().find(|&stamp| !queues.is_done(stamp));
        match unfinished {
            Some(stamp) => {
                drop(self.pending.insert((stamp.queue, stamp.seq, block), (spans, uses)))
            }
            None => spans.into_iter().for_each(|span| self.forget(span.physical, Some(block))),
        }
    }

    /// Drops the blocks whose uses have all run by now.
    pub fn settle(&mut self, queues: &Queues) {
        let mut from = 0;
        while let Some((&key, _)) = self.pending.range((from, 0, 0)..).next() {
            let (queue, seq, block) = key;
            if queues.is_done(Stamp { queue, seq }) {
                let (spans, uses) = self.pending.remove(&key).expect("it was just found");
                self.end(block, spans, uses, queues);
            } else {
                from = queue + 1;
            }
        }
    }

    /// Drops a range, or only the parts that `block` was the last to need.
    pub fn forget(&mut self, physical: Range<usize>, block: Option<u64>) {
        let parts = self.needed.overlapping(&physical);
        let parts = parts.filter(|(_, last)| block.is_none_or(|block| block == **last));
        for part in parts.map(|(range, _)| clip(range, &physical)).collect::<Vec<_>>() {
            self.bytes -= part.len();
            self.needed.remove(part);
        }
    }
}
