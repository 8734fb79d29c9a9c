//! A framework's private pools, whose blocks go back only to the stream that allocated them.

use std::sync::Arc;

use streampool_pool::internal::{PrivateId, PrivatePools};
use streampool_pool::{DevicePtr, Queue};
use streampool_sim::Sim;

use crate::machine::{Machine, wrap};
use crate::promises::Asked;

const IDS: [PrivateId; 2] = [(0, 1), (0, 2)];

/// Those beside one pool, and the framework's streams, which last as long.
pub struct Framework {
    pools: Arc<PrivatePools>,
    streams: [Queue; 2],
    blocks: Vec<Block>,
    /// The ends of the blocks that each pool has had, and the memory that must stay behind them.
    mapped: [Vec<(DevicePtr, Option<usize>)>; 2],
}

#[derive(Clone, Copy)]
struct Block {
    which: usize,
    stream: usize,
    ptr: DevicePtr,
    len: usize,
}

impl Framework {
    /// Takes note of the pages that a sleep or a wake has left. All must be there if it is `awake`.
    pub fn note_new_pages(&mut self, sim: &streampool_sim::Sim, awake: bool) {
        for (ptr, physical) in self.mapped.iter_mut().flatten() {
            *physical = sim.physical(*ptr);
            assert!(physical.is_some() || !awake, "a private pool has lost a page");
        }
    }

    pub fn check(&self, sim: &streampool_sim::Sim) {
        for &(ptr, physical) in self.mapped.iter().flatten() {
            assert_eq!(sim.physical(ptr), physical, "a private pool's page moved");
        }
    }
}

impl Machine<'_> {
    pub fn private_alloc(&mut self, index: usize, which: usize, stream: usize, len: usize) {
        let (id, pool) = (self.member(index), self.pool(index));
        let queue = |_| self.faults.insist(|| pool.device().create_queue());
        let mut framework = self.pools[id].framework.take().unwrap_or_else(|| {
            let (pools, (blocks, mapped)) =
                (PrivatePools::new(&pool, || false), Default::default());
            Framework { pools, streams: [0, 1].map(queue), blocks, mapped }
        });
        let (pools, queue, len) = (&framework.pools, &framework.streams[stream], len.max(1));
        if pools.users(IDS[which]) == 0 {
            pools.retain(IDS[which], None).unwrap();
        }
        let alloc = || Ok((DevicePtr::new(pools.alloc(IDS[which], queue.raw(), len)?.start), ()));
        if let Some((ptr, ())) = self.allocating(id, Asked { len, ..Asked::default() }, alloc) {
            self.sim.allocated(queue, ptr, len);
            self.sim.kernel(queue, ptr, len);
            framework.blocks.push(Block { which, stream, ptr, len });
            let ends = [ptr, ptr.offset(len - 1)];
            framework.mapped[which].extend(ends.map(|end| (end, self.sim.physical(end))));
        }
        self.pools[id].framework = Some(framework);
    }

    /// Frees a block, after a declared use on the other stream if it is `shared`.
    pub fn private_free(&mut self, id: usize, block: usize, shared: bool) {
        let Some(Framework { pools, streams, blocks, .. }) = &mut self.pools[id].framework else {
            return;
        };
        let Some(block) = wrap(blocks, block).map(|it| blocks.remove(it)) else { return };
        let Block { which, stream, ptr, len } = block;
        let (own, other) = (&streams[stream], &streams[1 - stream]);
        if shared {
            self.faults.insist(|| other.wait(&own.record()?));
            self.sim.kernel(other, ptr, len);
            self.faults.insist(|| pools.record_use(other, ptr));
        }
        self.sim.kernel(own, ptr, len);
        self.sim.freed(ptr);
        let waits = Sim::host_waits_of_this_thread();
        // SAFETY: it is that pool's, and its other use is declared.
        self.faults.insist(|| unsafe { pools.free(IDS[which], ptr) });
        let waited = Sim::host_waits_of_this_thread() > waits;
        assert!(!waited || self.program.diverted, "promise 2: a free waited");
        self.pools[id].dismiss(ptr, None, true);
    }

    pub fn private_release(&mut self, id: usize, which: usize) {
        let Some(Framework { pools, mapped, .. }) = &mut self.pools[id].framework else { return };
        if pools.users(IDS[which]) > 0 {
            assert_eq!(self.faults.insist(|| pools.release(IDS[which])), 0);
            mapped[which].clear();
        }
    }

    pub fn free_private_blocks(&mut self, id: usize) {
        self.private_release(id, 0);
        while self.pools[id].framework.as_ref().is_some_and(|it| !it.blocks.is_empty()) {
            self.private_free(id, 0, false);
        }
    }

    pub fn end_framework(&mut self, id: usize) {
        self.free_private_blocks(id);
        self.faults.dispose(self.pools[id].framework.take());
    }
}
