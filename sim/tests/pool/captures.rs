//! Allocating and freeing around graph capture.

use streampool_pool::{Backing, GraphMemory, Ownership, Queue, QueueOptions};
use streampool_sim::{Call, CaptureMode, Graph, Sim, Stream};

use crate::{MIB, Rig, replay, stalled};

const MODES: [CaptureMode; 3] =
    [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];

impl Rig {
    #[track_caller]
    pub fn begin_capture(&self, stream: impl Into<Stream>, mode: CaptureMode) {
        // SAFETY: these tests announce the captures of queues that work on host memory.
        unsafe { self.sim.begin_capture(stream, mode) }
    }

    pub fn capture(
        &self,
        memory: &GraphMemory,
        queue: &Queue,
        mode: CaptureMode,
        body: impl FnOnce(),
    ) -> Graph {
        let _announced = memory.announce(queue).unwrap();
        self.begin_capture(queue, mode);
        body();
        self.sim.end_capture(queue).unwrap_or_else(|| panic!("{:?}", self.sim.check()))
    }
}

#[test]
fn graph_addresses_outlast_canaries_and_trims_until_the_release() {
    for (mode, backing) in MODES.into_iter().zip([Backing::Pages, Backing::Slabs, Backing::Pages]) {
        let rig = Rig::new(stalled().free_waits(false), |pool| pool.backing(backing));
        let ([queue], memory) = (rig.queues(), GraphMemory::new(&rig.device));
        let graph = rig.capture(&memory, &queue, mode, || {
            let block = rig.alloc_filled(&queue, 8 * MIB, 0xEE);
            rig.free(&queue, block);
        });
        let canaries: Vec<_> =
            (0..8).map(|index| (index, rig.alloc_filled(&queue, 8 * MIB, index as u8))).collect();
        rig.drain_and_trim();
        (0..1000).for_each(|_| replay(&graph, &queue));
        rig.assert_intact(&queue, &canaries);
        canaries.into_iter().for_each(|(_, block)| rig.free(&queue, block));
        rig.drain_and_trim();
        assert!(rig.pool.stats().graph_owned >= 8 * MIB);

        replay(&graph, &queue);
        memory.release(&queue).unwrap();
        assert_eq!(rig.pool.trim(0).unwrap(), 0, "the last replay has not run");
        rig.drain_and_trim();
        assert_eq!(rig.sim.usage().held, 0);
    }
}

#[test]
fn blocks_are_reused_within_a_capture_and_between_graphs_that_share_memory() {
    let rig = Rig::new(stalled(), |pool| pool.limit(64 * MIB));
    let ([queue], memory) = (rig.queues(), GraphMemory::new(&rig.device));
    for mode in MODES {
        let body = || (0..10).for_each(|_| _ = rig.cycle(&queue, 64 * MIB));
        replay(&rig.capture(&memory, &queue, mode, body), &queue);
    }
}

#[test]
fn no_late_fence_lands_in_a_capture_while_other_threads_use_the_pool() {
    for mode in MODES {
        let rig = Rig::new(stalled(), |pool| pool.limit(128 * MIB));
        let ([captured, other], memory) = (rig.queues(), GraphMemory::new(&rig.device));
        rig.cycle(&captured, 64 * MIB);
        let graph = rig.capture(&memory, &captured, mode, || {
            rig.cycle(&captured, 32 * MIB);
            // Only the memory freed before the capture can make up this request.
            std::thread::scope(|scope| drop(scope.spawn(|| rig.cycle(&other, 96 * MIB))));
        });
        replay(&graph, &captured);
    }
}

#[test]
fn a_block_used_in_a_capture_is_not_reused_while_the_graph_may_touch_it() {
    for announced in [true, false] {
        let rig = Rig::new(Sim::builder(), |pool| pool);
        let ([a, c], memory) = (rig.queues(), GraphMemory::new(&rig.device));
        let bare = rig.sim.create_stream(0);
        let block = rig.alloc(&a, MIB);
        rig.device.synchronize().unwrap();
        let announcement = announced.then(|| memory.announce(&c).unwrap());
        let (stream, on) = if announced {
            (c.raw(), (&c).into())
        } else {
            (bare, crate::Target::on(bare, &rig.device))
        };
        rig.begin_capture(stream, CaptureMode::ThreadLocal);
        rig.sim.kernel(stream, block.ptr, block.len);
        rig.pool.record_use(on, block.ptr).unwrap();
        rig.free(&a, block);
        assert!(!rig.alloc(&a, MIB).overlaps(block));
        let graph = rig.sim.end_capture(stream).unwrap();
        drop(announcement);
        rig.device.synchronize().unwrap();
        assert!(!rig.alloc(&a, MIB).overlaps(block));
        replay(&graph, stream);
    }
}

#[test]
fn an_unannounced_capture_returns_its_memory_when_the_graph_is_gone() {
    let rig = Rig::new(stalled(), |pool| pool);
    let stream = rig.sim.create_stream(0);
    rig.cycle(stream, 8 * MIB);
    rig.begin_capture(stream, CaptureMode::Global);
    rig.cycle(stream, 8 * MIB);
    let graph = rig.sim.end_capture(stream).unwrap();
    rig.drain_and_trim();
    replay(&graph, stream);
    drop(graph);
    rig.pool.trim(0).unwrap();
    assert!(rig.sim.usage().held >= 8 * MIB);
    rig.sim.run_all();
    rig.drain_and_trim();
    assert_eq!(rig.sim.usage().held, 0);
}

#[test]
fn running_out_during_a_capture_leaves_it_valid() {
    for backing in [Backing::Pages, Backing::Slabs] {
        let rig = Rig::new(stalled().memory(256 * MIB), |pool| pool.backing(backing));
        let ([queue], memory) = (rig.queues(), GraphMemory::new(&rig.device));
        rig.cycle(&queue, 200 * MIB);
        rig.capture(&memory, &queue, CaptureMode::Global, || drop(rig.refusal(&queue, 300 * MIB)));
    }
}

#[test]
fn a_request_in_a_capture_that_needs_the_cache_leaves_it_valid() {
    for backing in [Backing::Pages, Backing::Slabs] {
        let rig = Rig::new(stalled().memory(256 * MIB), |pool| pool.backing(backing));
        let ([queue], memory) = (rig.queues(), GraphMemory::new(&rig.device));
        rig.cycle(&queue, 200 * MIB);
        rig.device.synchronize().unwrap();
        rig.capture(&memory, &queue, CaptureMode::Global, || {
            // Pages are used again. The slab would have to be freed, which a capture forbids.
            match backing {
                Backing::Pages => _ = rig.alloc(&queue, 230 * MIB),
                _ => {
                    assert!(rig.refusal(&queue, 230 * MIB).to_string().contains("before a capture"))
                }
            }
        });
        assert!(backing == Backing::Pages || rig.try_alloc(&queue, 230 * MIB).is_ok());
    }
}

#[test]
fn running_out_beside_an_unannounced_capture_leaves_it_valid() {
    let rig = Rig::new(stalled(), |pool| pool.limit(64 * MIB));
    let [captured, other] = [(); 2].map(|()| rig.sim.create_stream(0));
    let block = rig.alloc(captured, 64 * MIB);
    rig.begin_capture(captured, CaptureMode::Global);
    // This free wants an event on the whole device, which would end the capture.
    rig.free(captured, block);
    rig.refusal(other, 64 * MIB);
    assert!(rig.sim.end_capture(captured).is_some());
}

#[test]
fn a_wrapper_that_is_dropped_in_a_capture_records_nothing_there() {
    let rig = Rig::new(stalled(), |pool| pool);
    let ([origin], memory) = (rig.queues(), GraphMemory::new(&rig.device));
    let (stream, options) = (rig.sim.create_stream(0), QueueOptions::new());
    // SAFETY: the stream outlives the wrapper, and its capture is announced.
    let wrapper = unsafe { rig.device.wrap_queue(stream, Ownership::Borrowed, options) }.unwrap();
    rig.cycle(&wrapper, 8 * MIB);
    let announced = memory.announce(&origin).unwrap();
    rig.begin_capture(stream, CaptureMode::Global);
    let records = rig.sim.calls(Call::Record);
    drop(wrapper);
    assert_eq!(rig.sim.calls(Call::Record), records);
    assert!(rig.sim.end_capture(stream).is_some());
    drop(announced);
    rig.alloc(&origin, 8 * MIB);
}

#[test]
fn a_free_in_a_capture_also_waits_for_the_work_before_it() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [captured, other] = [(); 2].map(|()| rig.sim.create_stream(0));
    let block = rig.alloc(captured, 8 * MIB);
    rig.begin_capture(captured, CaptureMode::Global);
    rig.free(captured, block);
    // The graph goes with no replay, so nothing else shows that the first kernel has run.
    drop(rig.sim.end_capture(captured));
    rig.sim.tick();
    assert!(!rig.alloc(other, 8 * MIB).overlaps(block));
}
