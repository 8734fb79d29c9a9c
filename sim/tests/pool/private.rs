//! Frameworks' private pools, which keep their addresses for graphs.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use streampool_pool::backend::{MemorySpec, Provider};
use streampool_pool::internal::{
    DeviceInternals, PoolInternals, PrivateId, PrivatePools, Supplier,
};
use streampool_pool::{
    Backing, DevicePtr, Error, GraphMemory, MemoryKind, PoolBuilder, Queue, Result,
};
use streampool_sim::{Call, CaptureMode};

use crate::{GIB, MIB, Rig, log_uniform, replay, stalled};

const ID: PrivateId = (0, 1);

/// One private pool beside the rig's, whose blocks are told to the checker.
struct Private {
    pools: Arc<PrivatePools>,
    rig: Rig,
}

impl Private {
    fn new(pool: impl FnOnce(PoolBuilder) -> PoolBuilder) -> Self {
        let rig = Rig::new(stalled(), pool);
        let pools = PrivatePools::new(&rig.pool, || false);
        pools.retain(ID, None).unwrap();
        Self { pools, rig }
    }

    fn with_supplier() -> (Self, Arc<Slabs>) {
        let private = Self::new(|pool| pool);
        let provider =
            private.rig.device.dyn_driver().provider(MemorySpec::new(MemoryKind::Device));
        let slabs = Arc::new(Slabs(provider.unwrap(), Mutex::default()));
        private.pools.release(ID).unwrap();
        private.pools.retain(ID, Some(slabs.clone())).unwrap();
        (private, slabs)
    }

    fn try_alloc(&self, queue: &Queue, size: usize) -> Result<Range<usize>> {
        let block = self.pools.alloc(ID, queue.raw(), size)?;
        self.rig.sim.allocated(queue, DevicePtr::new(block.start), block.len());
        self.rig.sim.kernel(queue, DevicePtr::new(block.start), block.len());
        Ok(block)
    }

    fn alloc(&self, queue: &Queue, size: usize) -> Range<usize> {
        self.try_alloc(queue, size).unwrap()
    }

    fn use_on(&self, queue: &Queue, owner: &Queue, block: &Range<usize>) {
        queue.wait(&owner.record().unwrap()).unwrap();
        self.rig.sim.kernel(queue, DevicePtr::new(block.start), block.len());
        self.pools.record_use(queue, DevicePtr::new(block.start)).unwrap();
    }

    fn free(&self, block: &Range<usize>) {
        self.rig.sim.freed(DevicePtr::new(block.start));
        // SAFETY: the checker verifies that the free is ordered after all uses.
        unsafe { self.pools.free(ID, DevicePtr::new(block.start)) }.unwrap();
    }

    fn held(&self) -> usize {
        let segments = self.pools.segments().unwrap().into_iter();
        segments.filter(|(_, id)| *id == Some(ID)).map(|(segment, _)| segment.range.len()).sum()
    }
}

/// A user's allocator, and the sizes of its live slabs.
struct Slabs(Arc<dyn Provider>, Mutex<Vec<usize>>);

// SAFETY: the slabs are the simulator's.
unsafe impl Supplier for Slabs {
    fn alloc(&self, size: usize) -> Option<DevicePtr> {
        self.0.alloc(size).ok().inspect(|_| self.1.lock().unwrap().push(size))
    }

    fn free(&self, slab: Range<usize>) {
        // SAFETY: the checker verifies that it is a whole slab with no work left.
        unsafe { self.0.free(DevicePtr::new(slab.start), slab.len()) }.unwrap();
        let mut live = self.1.lock().unwrap();
        let index = live.iter().position(|&size| size == slab.len()).unwrap();
        live.remove(index);
    }
}

#[test]
fn a_private_pool_never_races_and_gives_everything_back() {
    let on = |backing| Private::new(|pool| pool.backing(backing));
    for private in [on(Backing::Pages), on(Backing::Slabs), Private::with_supplier().0] {
        let (queues, mut rng) = (private.rig.queues::<3>(), fastrand::Rng::with_seed(1));
        let mut live = Vec::new();
        for _ in 0..2000 {
            let queue = &queues[rng.usize(..3)];
            if rng.usize(..40) >= live.len() {
                live.push((queue, private.alloc(queue, log_uniform(&mut rng, 512, 32 * MIB))));
            } else {
                let (owner, block) = live.swap_remove(rng.usize(..live.len()));
                if rng.bool() {
                    private.use_on(queue, owner, &block);
                }
                private.free(&block);
            }
            private.rig.sim.step_random(rng.usize(..3));
        }
        private.pools.release(ID).unwrap();
        live.iter().for_each(|(_, block)| private.free(block));
        private.pools.shed().unwrap();
        private.rig.pool.empty_cache().unwrap();
        assert_eq!(private.rig.sim.usage().held, 0);
    }
}

#[test]
fn graphs_that_share_a_pool_hold_what_the_largest_needs_in_any_order() {
    for seed in 0..4 {
        let private = Private::new(|pool| pool);
        let ([queue], mut batches) = (private.rig.queues(), Vec::from_iter(1..=16));
        if seed > 0 {
            fastrand::Rng::with_seed(seed).shuffle(&mut batches);
        }
        for batch in batches {
            let blocks = [(); 2].map(|()| private.alloc(&queue, batch * 48 * MIB + 512));
            blocks.iter().for_each(|block| private.free(block));
        }
        assert_eq!(private.held(), 2 * 16 * 48 * MIB + 2 * MIB);
    }
}

#[test]
fn a_freed_block_is_part_of_a_larger_one_under_a_limit() {
    let private = Private::new(|pool| pool);
    let [queue] = private.rig.queues();
    private.pools.set_allowed(Some(4 * GIB)).unwrap();
    private.free(&private.alloc(&queue, 3 * GIB));
    private.alloc(&queue, 7 * GIB / 2);
}

#[test]
fn pages_pass_between_spaces_with_no_trip_through_the_driver() {
    let private = Private::new(|pool| pool);
    let (rig, [a, b]) = (&private.rig, private.rig.queues());
    rig.cycle(&a, GIB);
    rig.device.synchronize().unwrap();
    private.free(&private.alloc(&a, GIB));
    private.pools.release(ID).unwrap();
    rig.device.synchronize().unwrap();
    rig.alloc(&b, GIB);
    assert!(rig.sim.usage().peak_held < GIB + GIB / 16 && rig.sim.calls(Call::Release) == 0);
}

#[test]
fn its_idle_memory_stays_put_and_is_held_but_not_live() {
    let private = Private::new(|pool| pool.limit(16 * MIB));
    let (rig, [queue]) = (&private.rig, private.rig.queues());
    private.free(&private.alloc(&queue, 16 * MIB));
    private.alloc(&queue, 4 * MIB);
    assert_eq!(rig.drain_and_trim(), 0);
    let figures = rig.refusal(&queue, MIB);
    assert_eq!((figures.used, figures.pending, figures.graph_owned), (4 * MIB, 12 * MIB, 16 * MIB));
    assert!(private.pools.borrow(queue.raw(), 2 * MIB).unwrap().is_none());
    private.pools.set_lends(ID, true).unwrap();
    assert_eq!(private.pools.borrow(queue.raw(), 2 * MIB).unwrap().unwrap().0, ID);
}

#[test]
fn a_block_outlives_its_pool_and_a_later_one_of_the_same_name() {
    let private = Private::new(|pool| pool);
    let (rig, [a, b]) = (&private.rig, private.rig.queues());
    let (output, temporary) = (private.alloc(&a, 4 * MIB), private.alloc(&a, 256 * MIB));
    private.free(&temporary);
    private.pools.release(ID).unwrap();
    rig.pool.empty_cache().unwrap();
    assert_eq!(rig.sim.usage().held, 4 * MIB);
    private.pools.retain(ID, None).unwrap();
    private.alloc(&b, 4 * MIB);
    rig.sim.kernel(&a, DevicePtr::new(output.start), output.len());
    private.free(&output);
    assert_ne!(private.alloc(&b, 4 * MIB), output);
    assert_ne!(rig.alloc(&b, 4 * MIB).ptr.addr(), output.start);
}

#[test]
fn pools_that_come_and_go_do_not_use_up_addresses() {
    let private = Private::new(|pool| pool);
    let [queue] = private.rig.queues();
    for _ in 0..300 {
        private.free(&private.alloc(&queue, 64 * MIB));
        private.pools.release(ID).unwrap();
        private.rig.device.synchronize().unwrap();
        private.pools.retain(ID, None).unwrap();
    }
    let usage = private.rig.sim.usage();
    assert!(usage.addresses <= 8 * 80 * GIB && usage.peak_held <= 128 * MIB, "{usage:?}");
}

#[test]
fn a_use_holds_a_block_until_it_is_done() {
    let private = Private::new(|pool| pool);
    let [a, b] = private.rig.queues();
    let block = private.alloc(&a, 16 * MIB);
    private.use_on(&b, &a, &block);
    private.free(&block);
    assert_ne!(private.alloc(&a, 16 * MIB), block);
    private.rig.sim.run_all();
    assert_eq!(private.alloc(&a, 16 * MIB), block);
}

#[test]
fn emptying_the_cache_waits_for_a_use_so_that_the_next_graph_has_the_block() {
    let private = Private::new(|pool| pool);
    let [a, b] = private.rig.queues();
    let block = private.alloc(&a, 16 * MIB);
    private.use_on(&b, &a, &block);
    private.free(&block);
    private.rig.pool.empty_cache().unwrap();
    assert_eq!(private.alloc(&a, 16 * MIB), block);
}

#[test]
fn captured_and_plain_work_share_a_pool_and_a_captured_use_ends_with_the_release() {
    let private = Private::new(|pool| pool);
    let (rig, [a, b]) = (&private.rig, private.rig.queues());
    let warm_up = private.alloc(&a, 16 * MIB);
    private.free(&warm_up);
    rig.device.synchronize().unwrap();

    let memory = GraphMemory::new(&rig.device);
    let announced = memory.announce(&a).unwrap();
    rig.begin_capture(&a, CaptureMode::Global);
    assert_eq!(private.alloc(&a, 16 * MIB), warm_up);
    private.use_on(&b, &a, &warm_up);
    private.free(&warm_up);
    assert_ne!(private.alloc(&a, 16 * MIB), warm_up);
    a.wait(&b.record().unwrap()).unwrap();
    let graph = rig.sim.end_capture(&a).unwrap();
    drop(announced);
    memory.release(&a).unwrap();

    replay(&graph, &a);
    rig.device.synchronize().unwrap();
    assert_eq!(private.alloc(&a, 16 * MIB), warm_up);
}

#[test]
fn a_block_comes_back_at_its_address_with_the_uses_that_lay_there() {
    let private = Private::new(|pool| pool);
    let [a, b] = private.rig.queues();
    let [first, second, third] = [(); 3].map(|()| private.alloc(&a, 4 * MIB));
    private.use_on(&b, &a, &first);
    private.free(&first);
    private.free(&second);

    let at = |block| private.pools.alloc_at(ID, a.raw(), block);
    assert!(at(second.start..third.start + 512).is_err(), "it reaches a live block");
    assert!(at(third.end..third.end + 16 * MIB).is_err(), "it has no memory");
    assert!(at(512..1024).is_err(), "it is not the pool's");
    let across = first.start + MIB..second.end;
    at(across.clone()).unwrap();
    // SAFETY: no work has used it.
    let free = || unsafe { private.pools.free(ID, DevicePtr::new(across.start)) };
    assert!(free().is_ok() && free().is_err());
    assert_eq!(private.alloc(&a, 5 * MIB).start, third.end, "the use still holds the range");
    private.rig.sim.run_all();
    assert_eq!(private.alloc(&a, 8 * MIB).start, first.start);
}

#[test]
fn an_undivided_pool_hands_out_whole_pages_or_slabs() {
    for private in [Private::new(|pool| pool), Private::with_supplier().0] {
        let [a] = private.rig.queues();
        private.pools.set_undivided(ID).unwrap();
        let block = private.alloc(&a, 7 * MIB);
        assert_eq!(block.len(), 8 * MIB);
        private.free(&block);
        assert_eq!(private.alloc(&a, 2 * MIB), block);
        assert_eq!(private.alloc(&a, 2 * MIB).len(), 2 * MIB);
    }
}

#[test]
fn a_suppliers_slabs_share_the_allowance_and_the_ladder_with_the_pool() {
    let (private, slabs) = Private::with_supplier();
    let (rig, [a]) = (&private.rig, private.rig.queues());
    private.pools.set_allowed(Some(90 * MIB)).unwrap();
    rig.cycle(&a, 80 * MIB);
    let block = private.alloc(&a, 60 * MIB);
    assert!(matches!(private.try_alloc(&a, 40 * MIB), Err(Error::OutOfMemory(_))));
    rig.refusal(&a, 40 * MIB);
    private.free(&block);
    private.pools.release(ID).unwrap();
    assert_eq!(*slabs.1.lock().unwrap(), [60 * MIB], "it waits until the memory is wanted");
    rig.alloc(&a, 80 * MIB);
    assert!(slabs.1.lock().unwrap().is_empty() && rig.sim.usage().peak_held <= 90 * MIB);
}

fn on_slabs(limit: usize) -> Private {
    Private::new(|pool| pool.limit(limit).settings("private_backing=slabs").unwrap())
}

#[test]
fn slabs_beside_pages_share_the_limit() {
    let private = on_slabs(100 * MIB);
    let (rig, [queue]) = (&private.rig, private.rig.queues());
    rig.cycle(&queue, 90 * MIB);
    // The pages must go for the slab, and the slab for the pages after it.
    let block = private.alloc(&queue, 60 * MIB);
    assert_eq!((rig.pool.backing(), rig.sim.usage().slabs), (Backing::Pages, 1));
    assert_eq!(
        (rig.pool.stats().used, rig.refusal(&queue, 50 * MIB).limit),
        (60 * MIB, Some(100 * MIB))
    );
    private.pools.release(ID).unwrap();
    private.free(&block);
    rig.cycle(&queue, 90 * MIB);
    assert_eq!(rig.sim.usage().slabs, 0);
    assert!(rig.pool.stats().peak_reserved <= 100 * MIB);
}

#[test]
fn the_slabs_of_released_pools_do_not_pile_up() {
    let private = on_slabs(GIB);
    let (rig, [queue]) = (&private.rig, private.rig.queues());
    for _ in 0..10 {
        let blocks = [100, 40 * MIB].map(|size| private.alloc(&queue, size));
        blocks.iter().for_each(|block| private.free(block));
        private.pools.release(ID).unwrap();
        private.pools.retain(ID, None).unwrap();
        rig.device.synchronize().unwrap();
    }
    assert!(rig.pool.stats().reserved < 100 * MIB, "{:?}", rig.pool.stats());
    rig.pool.empty_cache().unwrap();
    assert_eq!((rig.pool.stats().reserved, rig.sim.usage().slabs), (0, 0));
}
