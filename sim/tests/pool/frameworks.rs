//! What the PyTorch layer builds on: arenas, and a pool's layout.

use std::ops::Range;

use streampool_pool::internal::{Arena, PoolInternals};
use streampool_pool::{Backing, DevicePtr, GraphMemory, On, Queue};
use streampool_sim::CaptureMode;

use crate::{MIB, Rig, log_uniform, replay, stalled};

/// An arena on slabs of the rig's pool, whose blocks are told to the checker.
struct Private<'a> {
    rig: &'a Rig,
    arena: Arena,
    slabs: usize,
}

impl<'a> Private<'a> {
    fn new(rig: &'a Rig, undivided: bool) -> Self {
        Self { rig, arena: Arena::new(&rig.device, undivided), slabs: 0 }
    }

    fn alloc(&mut self, queue: &Queue, size: usize) -> Range<usize> {
        let block = self.arena.alloc(queue.raw(), size).unwrap().unwrap_or_else(|| {
            let len = self.arena.slab_size(size);
            let base = self.rig.pool.alloc_raw(On::no_queue(), len).unwrap().addr();
            self.arena.add_slab(queue.raw(), size, base..base + len);
            self.slabs += 1;
            self.arena.alloc(queue.raw(), size).unwrap().expect("the slab has room")
        });
        self.rig.sim.allocated(queue, DevicePtr::new(block.start), block.len());
        self.rig.sim.kernel(queue, DevicePtr::new(block.start), block.len());
        block
    }

    fn use_on(&mut self, queue: &Queue, owner: &Queue, block: &Range<usize>) {
        queue.wait(&owner.record().unwrap()).unwrap();
        self.rig.sim.kernel(queue, DevicePtr::new(block.start), block.len());
        self.arena.record_use(queue, DevicePtr::new(block.start)).unwrap();
    }

    fn free(&mut self, block: &Range<usize>) {
        self.rig.sim.freed(DevicePtr::new(block.start));
        self.arena.free(DevicePtr::new(block.start)).unwrap();
    }

    fn give_back_empty_slabs(&mut self) {
        while let Some(slab) = self.arena.take_empty_slab() {
            // SAFETY: it is a block of the pool's, and all work on it is already on the device.
            unsafe { self.rig.pool.free_raw(On::no_queue(), DevicePtr::new(slab.start)) }.unwrap();
            self.slabs -= 1;
        }
    }
}

fn rig() -> Rig {
    Rig::new(stalled(), |pool| pool)
}

#[test]
fn an_arena_never_races_and_gives_every_slab_back() {
    let rig = rig();
    let (queues, mut rng) = (rig.queues::<3>(), fastrand::Rng::with_seed(1));
    let (mut private, mut live) = (Private::new(&rig, false), Vec::new());
    for _ in 0..3000 {
        let queue = &queues[rng.usize(..3)];
        if rng.usize(..40) >= live.len() {
            let size = log_uniform(&mut rng, 512, 32 * MIB).next_multiple_of(512);
            live.push((queue, private.alloc(queue, size)));
        } else {
            let (owner, block) = live.swap_remove(rng.usize(..live.len()));
            if rng.bool() {
                private.use_on(queue, owner, &block);
            }
            private.free(&block);
        }
        rig.sim.step_random(rng.usize(..3));
        if rng.usize(..100) == 0 {
            private.give_back_empty_slabs();
        }
    }
    live.iter().for_each(|(_, block)| private.free(block));
    private.give_back_empty_slabs();
    assert_eq!((private.slabs, rig.pool.stats().used), (0, 0));
}

#[test]
fn a_use_holds_an_arena_block_until_it_is_done() {
    let rig = rig();
    let ([a, b], mut private) = (rig.queues(), Private::new(&rig, false));
    let block = private.alloc(&a, 16 * MIB);
    private.use_on(&b, &a, &block);
    private.free(&block);
    assert_ne!(private.alloc(&a, 16 * MIB), block);
    rig.sim.run_all();
    assert_eq!(private.alloc(&a, 16 * MIB), block);
}

#[test]
fn captured_and_plain_work_share_an_arena_and_a_captured_use_ends_with_the_release() {
    let rig = rig();
    let ([a, b], mut private) = (rig.queues(), Private::new(&rig, false));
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
    let rig = rig();
    let ([a, b], mut private) = (rig.queues(), Private::new(&rig, false));
    let [first, second, third] = [(); 3].map(|()| private.alloc(&a, 4 * MIB));
    private.use_on(&b, &a, &first);
    private.free(&first);
    private.free(&second);

    let arena = &mut private.arena;
    assert!(arena.alloc_at(second.start..third.start + 1).is_err(), "it reaches a live block");
    assert!(arena.alloc_at(third.end..third.end + 16 * MIB).is_err(), "it leaves the slab");
    assert!(arena.alloc_at(512..1024).is_err(), "it is in no slab");
    let across = first.start + MIB..second.end;
    arena.alloc_at(across.clone()).unwrap();
    arena.free(DevicePtr::new(across.start)).unwrap();
    assert!(arena.free(DevicePtr::new(across.start)).is_err());
    private.alloc(&a, 5 * MIB);
    assert_eq!(private.slabs, 2, "the use still holds the range");
    rig.sim.run_all();
    assert_eq!(private.alloc(&a, 8 * MIB).start, first.start);
}

#[test]
fn an_undivided_arena_hands_out_whole_slabs() {
    let rig = rig();
    let ([a], mut private) = (rig.queues(), Private::new(&rig, true));
    let block = private.alloc(&a, 7 * MIB);
    assert_eq!(block.len(), 8 * MIB);
    private.free(&block);
    assert_eq!(private.alloc(&a, 2 * MIB), block);
    assert_eq!(private.alloc(&a, 2 * MIB).len(), 2 * MIB);
}

#[test]
fn segments_add_up_to_what_is_reserved_and_hold_the_live_blocks() {
    for backing in [Backing::Pages, Backing::Slabs] {
        let rig = Rig::new(stalled(), |pool| pool.backing(backing));
        let queues = rig.queues::<1>();
        let mut kept = rig.checkerboard(&queues, 16, 8 * MIB);
        kept.extend(rig.checkerboard(&queues, 16, 4096));
        kept.push((0, rig.alloc(&queues[0], 48 * MIB)));
        let segments = rig.pool.segments().unwrap();
        let bytes: usize = segments.iter().map(|(segment, _)| segment.len()).sum();
        assert_eq!(bytes, rig.pool.stats().reserved);
        for (_, block) in kept {
            let block = block.ptr.addr()..block.ptr.addr() + block.len;
            let holds =
                |(it, _): &&(Range<usize>, _)| it.start <= block.start && block.end <= it.end;
            assert_eq!(segments.iter().find(holds).unwrap().1, block.len() == 4096);
        }
    }
}

#[test]
fn a_growth_limit_below_the_live_bytes_only_stops_growth() {
    let rig = rig();
    let [queue] = rig.queues();
    let [first, _second] = [(); 2].map(|()| rig.alloc(&queue, 64 * MIB));
    rig.pool.limit_growth(Some(96 * MIB)).unwrap();
    rig.refusal(&queue, 16 * MIB);
    rig.free(&queue, first);
    rig.alloc(&queue, 16 * MIB);
    rig.pool.limit_growth(None).unwrap();
    rig.alloc(&queue, 256 * MIB);
}
