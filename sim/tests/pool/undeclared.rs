//! Frees that may have undeclared uses, as PyTorch's and CuPy's do.

use streampool_pool::backend::{DefaultQueue, Driver, Identity, RawQueue};
use streampool_pool::internal::{
    DeviceInternals, Guest, Library, PoolInternals, try_alloc, try_free,
};
use streampool_pool::{Device, GraphMemory, On, Order, Ownership, Pool, Queue, QueueOptions};
use streampool_sim::{Call, CaptureMode, Pace, Sim, Stream};

use crate::{Block, GIB, MIB, Rig, Target, stalled};

/// A library on a bare stream.
#[derive(Clone, Copy)]
struct AsGuest(RawQueue, Guest);

impl From<AsGuest> for Stream {
    fn from(guest: AsGuest) -> Self {
        guest.0.into()
    }
}

impl Target for AsGuest {
    fn on<'a>(self, device: &'a Device) -> On<'a>
    where
        Self: 'a,
    {
        // SAFETY: the simulator checks the handle.
        unsafe { device.guest_stream(self.0, self.1) }
    }
}

impl Rig {
    fn owner(&self) -> Queue {
        self.device.create_queue_with(QueueOptions::new().undeclared_uses(true)).unwrap()
    }

    /// Allocates a block on `owner`, which then goes idle while `reader` has yet to read it.
    fn lend(&self, owner: impl Target, reader: impl Into<Stream>, len: usize) -> Block {
        let block = self.alloc(owner, len);
        owner.on(&self.device).record().unwrap().synchronize().unwrap();
        self.sim.kernel(reader, block.ptr, len);
        block
    }

    /// The same, and frees it with nothing declared.
    fn free_under_a_reader(&self, owner: impl Target, reader: &Queue, len: usize) -> Block {
        let block = self.lend(owner, reader, len);
        self.sim.freed(block.ptr);
        // SAFETY: the owner's rule covers the reader.
        unsafe { self.pool.free_raw(owner.on(&self.device), block.ptr).unwrap() };
        block
    }

    /// Where the pool puts a block, which the checker is not told of.
    fn peek(&self, queue: impl Target, len: usize) -> Block {
        let on = queue.on(&self.device);
        let ptr = self.pool.alloc_raw(on, len).unwrap();
        // SAFETY: no work touches it.
        unsafe { self.pool.free_raw(on, ptr).unwrap() };
        Block { ptr, len }
    }
}

#[test]
fn the_owner_has_the_memory_at_once_and_others_when_the_device_has_finished() {
    for len in [4096, 8 * MIB] {
        let rig = Rig::new(stalled(), |pool| pool.slack(0.0));
        let (owner, [reader, other]) = (rig.owner(), rig.queues());
        let freed = rig.free_under_a_reader(&owner, &reader, len);
        assert_eq!(rig.peek(&owner, len).ptr, freed.ptr);
        // Being ordered after the owner says nothing of the reader.
        other.wait(&owner.record().unwrap()).unwrap();
        owner.synchronize().unwrap();
        assert!(!rig.alloc(&other, len).overlaps(freed));

        rig.sim.run_all();
        rig.pool.catch_up().unwrap();
        assert_eq!((rig.pool.stats().pending, rig.pool.stats().inserted_waits), (0, 0));
    }
}

#[test]
fn a_warm_pair_makes_no_driver_call() {
    let rig = Rig::new(stalled(), |pool| pool);
    let owner = rig.owner();
    let sizes = [256, MIB, 64 * MIB];
    sizes.into_iter().for_each(|len| _ = rig.cycle(&owner, len));
    let calls = rig.sim.total_calls();
    for len in sizes.repeat(50) {
        rig.cycle(&owner, len);
    }
    assert_eq!(rig.sim.total_calls(), calls);
}

#[test]
fn a_guests_free_on_a_bare_stream_records_no_event() {
    let rig = Rig::new(stalled(), |pool| pool);
    let stream = AsGuest(rig.sim.create_stream(0), Guest::CuPy);
    let first = rig.cycle(stream, 8 * MIB);
    assert!((0..50).all(|_| rig.cycle(stream, 8 * MIB).ptr == first.ptr));
    assert_eq!(rig.sim.calls(Call::Record) + rig.sim.calls(Call::RecordDevice), 0);
}

#[test]
fn two_libraries_on_one_stream_are_two_owners() {
    for stream_ids in [true, false] {
        let rig = Rig::new(stalled().stream_ids(stream_ids), |pool| pool);
        let legacy = rig.sim.driver(0).default_queue(DefaultQueue::Legacy).unwrap();
        let [reader] = rig.queues();
        for raw in [rig.sim.create_stream(0), legacy] {
            let freed = rig.free_under_a_reader(AsGuest(raw, Guest::PyTorch), &reader, 8 * MIB);
            assert!(!rig.alloc(AsGuest(raw, Guest::CuPy), 8 * MIB).overlaps(freed));
            assert!(!rig.alloc(raw, 8 * MIB).overlaps(freed));
            assert_eq!(rig.peek(AsGuest(raw, Guest::PyTorch), 8 * MIB).ptr, freed.ptr);
        }
    }
}

#[test]
fn a_free_that_cannot_name_its_stream_still_goes_to_its_owner_and_not_to_the_handles_heir() {
    let rig = Rig::new(stalled(), |pool| pool);
    let ([reader], stream) = (rig.queues(), AsGuest(rig.sim.create_stream(0), Guest::PyTorch));
    // SAFETY: the stream is alive.
    let id = unsafe { rig.device.identify(stream.0) }.unwrap().unwrap();
    assert!(matches!(id, Identity::Unique(_)));
    let block = rig.lend(stream, &reader, 8 * MIB);
    rig.sim.freed(block.ptr);
    // SAFETY: the owner's rule covers the reader.
    unsafe { rig.pool.free_raw(rig.device.absent_stream(&id, stream.1), block.ptr).unwrap() };
    assert_eq!(rig.peek(stream, 8 * MIB).ptr, block.ptr);

    // SAFETY: it is not used again.
    unsafe { rig.sim.destroy_stream(stream.0) };
    assert_eq!(rig.sim.create_stream(0), stream.0);
    assert!(!rig.alloc(stream, 8 * MIB).overlaps(block));
}

#[test]
fn memory_that_the_owner_took_back_and_never_used_is_still_covered_wherever_it_is_freed() {
    for idle in [false, true] {
        let rig = Rig::new(stalled(), |pool| pool);
        let (owner, [reader, other]) = (rig.owner(), rig.queues());
        let freed = rig.free_under_a_reader(&owner, &reader, 8 * MIB);
        let again = rig.pool.alloc_raw(&owner, 8 * MIB).unwrap();
        // SAFETY: no work touches the new block.
        unsafe { if idle { rig.pool.free_idle(again) } else { rig.pool.free_raw(&other, again) } }
            .unwrap();
        assert!(!rig.alloc(&other, 8 * MIB).overlaps(freed));
    }
}

#[test]
fn nobody_has_at_once_what_an_out_of_order_queue_frees() {
    let rig = Rig::new(stalled(), |pool| pool);
    let options = QueueOptions::new().undeclared_uses(true).order(Order::OutOfOrder);
    let (owner, [reader]) = (rig.device.create_queue_with(options).unwrap(), rig.queues());
    let freed = rig.free_under_a_reader(&owner, &reader, 8 * MIB);
    assert!(!rig.alloc(&owner, 8 * MIB).overlaps(freed));
}

#[test]
fn a_page_moves_for_its_owner_and_its_old_address_outlasts_the_reader() {
    let rig = Rig::new(stalled(), |pool| pool.limit(32 * MIB));
    let (owner, [reader]) = (rig.owner(), rig.queues());
    let blocks = [(); 4].map(|()| rig.lend(&owner, &reader, 8 * MIB));
    for block in [blocks[0], blocks[2]] {
        rig.free(&owner, block);
    }
    let moved = rig.peek(&owner, 16 * MIB);
    assert_eq!(rig.sim.physical(moved.ptr).is_some(), rig.pool.stats().moves == 1);
    owner.synchronize().unwrap();
    assert_eq!((rig.pool.trim(0).unwrap(), rig.sim.calls(Call::Unmap)), (0, 0));
    rig.sim.run_all();
    assert_eq!(rig.pool.trim(0).unwrap(), 16 * MIB);
}

#[test]
fn no_queue_waits_for_the_device_until_memory_has_run_out() {
    let rig = Rig::new(stalled(), |pool| pool.pending_budget(0).limit(24 * MIB));
    let (owner, [reader, other]) = (rig.owner(), rig.queues());
    rig.free_under_a_reader(&owner, &reader, 8 * MIB);
    let waits = || (rig.pool.stats().inserted_waits, rig.pool.stats().host_waits);
    for expected in [(0, 0), (0, 0), (1, 0)] {
        rig.alloc(&other, 8 * MIB);
        assert_eq!(waits(), expected);
    }
}

#[test]
fn with_no_device_wide_event_the_host_waits_when_memory_has_run_out() {
    let rig = Rig::new(stalled().device_events(false), |pool| pool.limit(8 * MIB));
    let (owner, [reader, other]) = (rig.owner(), rig.queues());
    rig.free_under_a_reader(&owner, &reader, 8 * MIB);
    rig.alloc(&other, 8 * MIB);
    assert_eq!(rig.pool.stats().inserted_waits, 0);
}

#[test]
fn another_pool_reclaims_the_memory_only_after_the_reader() {
    let rig = Rig::new(stalled().memory(16 * MIB), |pool| pool);
    let (owner, [reader, other]) = (rig.owner(), rig.queues());
    rig.free_under_a_reader(&owner, &reader, 16 * MIB);
    let rival = Pool::builder(&rig.device).build().unwrap();
    let buffer = rival.alloc(&other, 16 * MIB).unwrap();
    rig.sim.allocated(&other, buffer.ptr(), 16 * MIB);
    assert_eq!((rig.pool.stats().reserved, rival.stats().host_waits), (0, 1));
}

#[test]
fn a_reader_on_a_peer_is_covered_too() {
    let rig = Rig::new(stalled().devices(2), |pool| pool);
    let peer = rig.device.platform().device(1).unwrap();
    rig.pool.allow_peer(&peer).unwrap();
    let (owner, reader) = (rig.owner(), peer.create_queue().unwrap());
    rig.free_under_a_reader(&owner, &reader, 8 * MIB);
    assert_eq!(rig.drain_and_trim(), 0);
    peer.synchronize().unwrap();
    assert_eq!(rig.pool.trim(0).unwrap(), 8 * MIB);
}

#[test]
fn during_a_capture_the_memory_stays_with_its_owner() {
    let rig = Rig::new(Sim::builder().pace(Pace::AtOnce), |pool| pool);
    let (owner, [origin, other]) = (rig.owner(), rig.queues());
    let before = rig.cycle(&owner, 8 * MIB);
    let during = rig.alloc(&owner, 32 * MIB);
    let memory = GraphMemory::new(&rig.device);
    let capture = memory.announce(&origin).unwrap();
    // SAFETY: it is announced.
    unsafe { rig.sim.begin_capture(&origin, CaptureMode::Global) };
    assert!(rig.alloc(&other, 8 * MIB).overlaps(before) || during.overlaps(before));
    rig.free(&owner, during);
    assert!(!rig.alloc(&other, 32 * MIB).overlaps(during));
    assert!(rig.sim.end_capture(&origin).is_some());
    drop(capture);
    assert!(rig.alloc(&other, 32 * MIB).overlaps(during));
}

#[test]
fn an_unannounced_capture_forbids_the_event_until_its_stream_is_seen_outside_it() {
    let rig = Rig::new(Sim::builder().pace(Pace::AtOnce), |pool| pool);
    let (owner, [other]) = (rig.owner(), rig.queues());
    let origin = AsGuest(rig.sim.create_stream(0), Guest::CuPy);
    let freed = rig.cycle(&owner, 32 * MIB);
    // SAFETY: only a bare stream takes part.
    unsafe { rig.sim.begin_capture(origin, CaptureMode::Global) };
    assert!(!rig.cycle(origin, 32 * MIB).overlaps(freed));
    assert!(!rig.alloc(&other, 32 * MIB).overlaps(freed));
    let _graph = rig.sim.end_capture(origin).unwrap();
    assert!(rig.alloc(origin, 32 * MIB).overlaps(freed));
}

#[test]
fn streams_of_one_capture_do_not_take_each_others_frees() {
    let rig = Rig::new(stalled(), |pool| pool);
    let (owner, [reader, other]) = (rig.owner(), rig.queues());
    let memory = GraphMemory::new(&rig.device);
    let capture = memory.announce(&owner).unwrap();
    // SAFETY: it is announced.
    unsafe { rig.sim.begin_capture(&owner, CaptureMode::Global) };
    let block = rig.alloc(&owner, 8 * MIB);
    reader.wait(&owner.record().unwrap()).unwrap();
    rig.sim.kernel(&reader, block.ptr, block.len);
    rig.free(&owner, block);
    other.wait(&owner.record().unwrap()).unwrap();
    assert!(!rig.alloc(&other, 8 * MIB).overlaps(block));
    for joined in [&reader, &other] {
        owner.wait(&joined.record().unwrap()).unwrap();
    }
    assert_eq!(rig.alloc(&owner, 8 * MIB).ptr, block.ptr);
    assert!(rig.sim.end_capture(&owner).is_some());
    drop(capture);
}

#[test]
fn owners_that_take_turns_on_a_busy_device_hold_no_more_each_round() {
    let rig = Rig::new(stalled(), |pool| pool);
    let mut rng = fastrand::Rng::with_seed(1);
    for _round in 0..40 {
        // New ones each time, as a program that makes a stream for each task has.
        let owners = [(); 4].map(|()| rig.owner());
        for owner in owners.iter().cycle().take(12) {
            let blocks = [(); 4].map(|()| rig.alloc(owner, rng.usize(8..=64) * MIB));
            blocks.into_iter().for_each(|block| rig.free(owner, block));
        }
        rig.device.synchronize().unwrap();
    }
    let each_at_most = 4 * 64 * MIB;
    assert!(rig.pool.stats().peak_reserved <= 4 * each_at_most * 5 / 4, "{:?}", rig.pool.stats());
}

/// As under FSDP, where the gradients are a side stream's.
#[test]
fn a_small_rival_does_not_scatter_a_busy_owners_blocks() {
    let run = |with_rival: bool| {
        let rig = Rig::new(stalled(), |pool| pool);
        let (main, side, mut rng) = (rig.owner(), rig.owner(), fastrand::Rng::with_seed(1));
        let side = if with_rival { &side } else { &main };
        for step in 0..40 {
            let unit = rng.usize(4 * MIB..16 * MIB);
            let layer = || {
                rig.cycle(&main, 4 * unit);
                [1, 3, 4, 1].map(|count| rig.alloc(&main, count * unit))
            };
            let saved = [(); 24].map(|()| layer());
            let logits = [(); 3].map(|()| rig.alloc(&main, 90 * unit));
            logits.into_iter().for_each(|block| rig.free(&main, block));
            let mut gradients = Vec::new();
            for layer in saved.into_iter().rev() {
                rig.cycle(&main, 4 * unit);
                layer.into_iter().for_each(|block| rig.free(&main, block));
                gradients.push(rig.alloc(side, 12 * MIB));
                rig.sim.step_random(20);
            }
            gradients.into_iter().for_each(|block| rig.free(side, block));
            if step % 4 == 3 {
                rig.device.synchronize().unwrap();
            }
        }
        rig.pool.stats()
    };
    let (alone, beside) = (run(false), run(true));
    assert!(
        beside.peak_reserved <= alone.peak_reserved + 2 * 24 * 12 * MIB,
        "{beside:?} {alone:?}"
    );
    assert!(beside.page_calls <= 2 * alone.page_calls, "{beside:?} {alone:?}");
}

#[test]
fn a_kept_graph_whose_stream_is_never_seen_again_does_not_make_the_pool_run_out() {
    let rig = Rig::new(Sim::builder().pace(Pace::AtOnce), |pool| pool.limit(34 * MIB));
    let (owner, [other], origin) = (rig.owner(), rig.queues(), rig.sim.create_stream(0));
    // SAFETY: only a bare stream takes part.
    unsafe { rig.sim.begin_capture(origin, CaptureMode::Global) };
    rig.cycle(origin, 4096);
    let _graph = rig.sim.end_capture(origin).unwrap();
    rig.cycle(&owner, 32 * MIB);
    rig.free(&other, rig.alloc(&other, 32 * MIB));
    // That wait has shown that the capture is over.
    rig.cycle(&owner, 32 * MIB);
    rig.alloc(&other, 32 * MIB);
    assert_eq!(rig.pool.stats().host_waits, 1);
}

#[test]
fn emptying_the_cache_waits_for_the_device_only_if_that_frees_something() {
    let rig = Rig::new(stalled(), |pool| pool);
    let owner = rig.owner();
    rig.alloc(&owner, 4096);
    rig.cycle(&owner, 4096);
    rig.pool.empty_cache().unwrap();
    assert_eq!(rig.sim.host_waits(), 0);
    rig.cycle(&owner, 8 * MIB);
    rig.pool.empty_cache().unwrap();
    assert_eq!((rig.sim.host_waits(), rig.pool.stats().reserved), (1, 2 * MIB));
}

#[test]
fn an_owner_goes_back_to_making_no_driver_call_once_its_rival_has_gone() {
    let rig = Rig::new(stalled(), |pool| pool);
    let (owner, [rival]) = (rig.owner(), rig.queues());
    rig.cycle(&owner, 64 * MIB);
    rig.alloc(&rival, 64 * MIB);
    let calls_in_a_run = || {
        let before = rig.sim.total_calls();
        (0..500).for_each(|_| _ = rig.cycle(&owner, 64 * MIB));
        rig.sim.total_calls() - before
    };
    assert!(calls_in_a_run() > 0);
    assert_eq!(calls_in_a_run(), 0);
}

#[test]
fn a_buffer_that_moves_between_wrappers_of_the_default_stream_takes_the_new_ones_rule() {
    let rig = Rig::new(stalled(), |pool| pool);
    let (plain, [reader]) = (rig.device.default_queue().unwrap(), rig.queues());
    let options = QueueOptions::new().undeclared_uses(true);
    // SAFETY: the default stream is never destroyed.
    let owner = unsafe { rig.device.wrap_queue(plain.native(), Ownership::Borrowed, options) };
    let mut buffer = rig.pool.alloc(&plain, 4 * MIB).unwrap();
    let block = Block { ptr: buffer.ptr(), len: buffer.size() };
    buffer.move_to(&owner.unwrap()).unwrap();
    rig.sim.kernel(&reader, block.ptr, block.len);
    drop(buffer);
    assert!(!rig.peek(&plain, block.len).overlaps(block));
}

#[test]
fn the_quick_calls_serve_any_size_on_any_thread_and_only_ask_about_the_stream() {
    let rig = Rig::new(stalled(), |pool| pool);
    let work = |raw| {
        let (cupy, sizes) = (AsGuest(raw, Guest::CuPy), [256, 9 * MIB, 3 * MIB]);
        let take = |size| try_alloc(&rig.pool, cupy.on(&rig.device), size, Library::CuPy);
        assert_eq!(take(256), None, "the thread has not met the stream");
        sizes.map(|size| rig.alloc(cupy, size)).into_iter().for_each(|it| rig.free(cupy, it));
        let questions = || rig.sim.calls(Call::CaptureId) + rig.sim.calls(Call::IdentifyQueue);
        let others = rig.sim.total_calls() - questions();
        for (ptr, _) in sizes.map(|size| take(size).unwrap()) {
            // SAFETY: no work touches it.
            assert!(unsafe { try_free(&rig.pool, cupy.on(&rig.device), ptr) });
        }
        assert_eq!((take(GIB), rig.sim.total_calls() - questions()), (None, others));
    };
    for raw in [rig.device.default_queue().unwrap().raw(), rig.sim.create_stream(0)] {
        for _ in 0..2 {
            std::thread::scope(|scope| _ = scope.spawn(|| work(raw)));
            rig.device.synchronize().unwrap();
            rig.pool.trim(0).unwrap();
        }
    }
}
