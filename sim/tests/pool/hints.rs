//! What advice leaves in force, as the simulated driver holds it.

use streampool_pool::{
    Advice, Destination, DevicePtr, Error, GraphMemory, Hint, MemoryKind, On, PoolBuilder, Reason,
};
use streampool_sim::{Call, CaptureMode, Fault, SimBuilder};

use crate::{MIB, Rig, stalled};

const SIZE: usize = 2 * MIB;
const ONE_BLOCK: usize = SIZE + MIB;
const FLAGS: Advice = Advice::SET_READ_MOSTLY
    .union(Advice::SET_PREFERRED_LOCATION)
    .union(Advice::SET_ACCESSED_BY_DEVICE);

fn shared(sim: SimBuilder, pool: impl FnOnce(PoolBuilder) -> PoolBuilder) -> Rig {
    Rig::new(sim, |builder| pool(builder.kind(MemoryKind::Shared)))
}

impl Rig {
    /// The flags in force on any part of a range.
    fn advice(&self, ptr: DevicePtr, len: usize) -> Advice {
        (0..len).step_by(256).chain([len - 1]).map(|at| self.sim.advice(ptr.offset(at))).collect()
    }
}

#[test]
fn clearing_flags_come_first_and_supported_ones_are_applied() {
    let rig = shared(stalled(), |pool| pool);
    let buffer = rig.pool.alloc(&rig.device.create_queue().unwrap(), 100).unwrap();
    let to_host = Advice::SET_PREFERRED_LOCATION_HOST;
    for (flags, left, ignored) in [
        (FLAGS | Advice::BIAS_UNCACHED, FLAGS, Some(Advice::BIAS_UNCACHED)),
        (Advice::empty(), FLAGS, None),
        (Advice::DEFAULT | Advice::SET_READ_MOSTLY, Advice::SET_READ_MOSTLY, None),
        (Advice::DEFAULT, Advice::empty(), None),
        (to_host | Advice::CLEAR_PREFERRED_LOCATION, to_host, None),
        (
            Advice::SET_PREFERRED_LOCATION | Advice::CLEAR_PREFERRED_LOCATION_HOST,
            Advice::SET_PREFERRED_LOCATION,
            None,
        ),
    ] {
        let warning = buffer.advise(0, 100, flags, &[]).unwrap().warning;
        assert_eq!(warning.map(|warning| warning.ignored), ignored.map(Hint::Advice));
        assert_eq!(rig.advice(buffer.ptr(), 100), left, "after {flags:?}");
    }
}

#[test]
fn no_way_of_freeing_leaves_advice_for_the_next_owner() {
    for ids in [true, false] {
        let rig = shared(stalled().devices(2).stream_ids(ids), |pool| pool.limit(ONE_BLOCK));
        let ([owner, other], bare) = (rig.queues(), rig.sim.create_stream(0));
        let second = rig.device.platform().device(1).unwrap();
        let remote = second.create_queue().unwrap();
        // SAFETY: the stream outlives the test.
        let bare = unsafe { On::bare(&rig.device, bare) };
        let places = [On::queue(&owner), On::queue(&other), bare, On::no_queue()];
        let advisers = places.map(|on| (&rig.device, on)).into_iter();
        for (device, adviser) in advisers.chain([(&second, On::queue(&remote))]) {
            for freer in places.map(Some).into_iter().chain([None]) {
                let ptr = rig.pool.alloc_raw(On::no_queue(), SIZE).unwrap();
                // SAFETY: the block is live, and a pool's.
                unsafe { device.advise(adviser, ptr, SIZE, FLAGS, &[]) }.unwrap();
                assert_eq!(rig.advice(ptr, SIZE), FLAGS);
                match freer {
                    // SAFETY: the block has no work but the advice.
                    Some(on) => unsafe { rig.pool.free_raw(on, ptr) }.unwrap(),
                    // SAFETY: as above.
                    None => unsafe { rig.pool.free_idle(ptr) }.unwrap(),
                }
                assert_eq!(rig.advice(ptr, SIZE), Advice::empty(), "{adviser:?}, {freer:?}");
            }
        }
    }
}

#[test]
fn undoing_another_queues_advice_holds_up_the_block_but_not_the_freeing_queue() {
    let rig = shared(stalled(), |pool| pool);
    let [owner, other] = rig.queues();
    let buffer = rig.pool.alloc(&owner, SIZE).unwrap();
    let (ptr, hold) = (buffer.ptr(), rig.sim.hold(&other));
    // SAFETY: the block is live, and a pool's.
    unsafe { rig.device.advise(&other, ptr, SIZE, FLAGS, &[]) }.unwrap();
    drop(buffer);
    owner.synchronize().unwrap();
    assert_ne!(rig.pool.alloc(&owner, SIZE).unwrap().ptr(), ptr);
    drop(hold);
    rig.drain_and_trim();
    assert_eq!((rig.sim.usage().held, rig.sim.usage().queues), (0, 2));
}

#[test]
fn only_an_advised_block_costs_its_free_a_driver_call() {
    let rig = shared(stalled(), |pool| pool);
    let [queue] = rig.queues();
    for (flags, calls) in [(FLAGS, 3), (Advice::DEFAULT, 0), (Advice::BIAS_UNCACHED, 0)] {
        let buffer = rig.pool.alloc(&queue, 1000).unwrap();
        buffer.advise(0, 1000, flags, &[]).unwrap();
        let (ptr, before) = (buffer.ptr(), rig.sim.total_calls());
        drop(buffer);
        assert_eq!(rig.pool.alloc(&queue, 1000).unwrap().ptr(), ptr);
        assert_eq!(rig.sim.total_calls() - before, calls, "{flags:?}");
    }
}

#[test]
fn advice_and_its_end_never_reach_a_neighbour() {
    for (alignment, size) in [(None, 100), (Some(256), MIB + 256)] {
        let rig = shared(stalled(), |pool| match alignment {
            Some(bytes) => pool.alignment(bytes).initial_size(8 * MIB),
            None => pool,
        });
        let [queue] = rig.queues();
        let [before, middle, after] = [(); 3].map(|()| rig.pool.alloc(&queue, size).unwrap());
        assert_eq!(middle.advise(0, size, FLAGS, &[]).unwrap().warning, None);
        assert_eq!(rig.sim.advice(middle.ptr().offset(size / 2)), FLAGS);
        // A real driver rounds out to pages, so the middle block must leave shared ones alone.
        for end in [before.ptr().offset(size - 1), after.ptr()] {
            assert_eq!(rig.advice(DevicePtr::new(end.addr() & !4095), 4096), Advice::empty());
        }
        after.advise(0, size, FLAGS, &[]).unwrap();
        let flags_of_after = || [0, size / 2].map(|at| rig.sim.advice(after.ptr().offset(at)));
        let earlier = flags_of_after();
        drop(middle);
        assert_eq!((flags_of_after(), earlier[1]), (earlier, FLAGS));
    }
}

#[test]
fn advice_about_part_of_a_block_covers_only_its_pages() {
    let rig = shared(stalled(), |pool| pool);
    let buffer = rig.pool.alloc(&rig.device.create_queue().unwrap(), SIZE).unwrap();
    buffer.advise(MIB + 10, 20, FLAGS, &[]).unwrap();
    let advice = |offset, len| rig.advice(buffer.ptr().offset(offset), len);
    assert_eq!(advice(MIB, 4096), FLAGS);
    assert_eq!(advice(0, MIB) | advice(MIB + MIB / 2, MIB / 2), Advice::empty());
}

#[test]
fn a_block_with_no_page_of_its_own_gets_a_warning() {
    let rig = shared(stalled(), |pool| pool.alignment(256));
    let buffer = rig.pool.alloc_sync(1000).unwrap();
    let warning = buffer.advise(0, 1000, FLAGS, &[]).unwrap().warning.unwrap();
    assert_eq!((warning.reason, rig.sim.calls(Call::Advise)), (Reason::SharedPage, 0));
    assert_eq!(buffer.prefetch(0, 1000, Destination::Host, &[]).unwrap().warning, None);
}

#[test]
fn a_strict_refusal_does_nothing() {
    let rig = shared(stalled(), |pool| pool);
    let [queue, other] = rig.queues();
    let (buffer, wait) = (rig.pool.alloc(&queue, 100).unwrap(), [other.record().unwrap()]);
    rig.device.platform().set_strict(true);
    let refusal = buffer.advise(0, 100, FLAGS | Advice::BIAS_CACHED, &wait);
    assert!(matches!(refusal, Err(Error::AdapterSpecific(_))));
    assert_eq!([Call::Advise, Call::Wait].map(|call| rig.sim.calls(call)), [0, 0]);
    buffer.advise(0, 100, FLAGS, &wait).unwrap();
}

#[test]
fn a_failure_at_any_call_leaks_neither_advice_nor_memory() {
    for nth in 0.. {
        let rig = shared(stalled(), |pool| pool.limit(ONE_BLOCK));
        rig.device.platform().on_error(|_| {});
        let [owner, other] = rig.queues();
        let buffer = rig.pool.alloc(&owner, SIZE).unwrap();
        let ptr = buffer.ptr();
        rig.sim.inject(Fault::nth(nth));
        // SAFETY: the block is live, and a pool's.
        _ = unsafe { rig.device.advise(&other, ptr, SIZE, FLAGS, &[]) };
        drop(buffer);
        rig.sim.clear_faults();
        assert_eq!((rig.advice(ptr, SIZE), rig.pool.stats().used), (Advice::empty(), 0), "{nth}");
        rig.drain_and_trim();
        assert_eq!(rig.sim.usage().held, 0, "{nth}");
        if rig.sim.failed_calls() == 0 {
            return assert!(nth > 8, "the calls were not reached");
        }
    }
}

#[test]
fn a_capture_ignores_hints_and_survives_the_free_of_an_advised_block() {
    let rig = shared(stalled(), |pool| pool);
    let ([queue], memory) = (rig.queues(), GraphMemory::new(&rig.device));
    let buffer = rig.pool.alloc(&queue, SIZE).unwrap();
    let ptr = buffer.ptr();
    buffer.advise(0, SIZE, FLAGS, &[]).unwrap();
    let _announced = memory.announce(&queue).unwrap();
    rig.begin_capture(&queue, CaptureMode::Global);
    let warning = buffer.prefetch(0, SIZE, Destination::Device, &[]).unwrap().warning;
    assert_eq!(warning.unwrap().reason, Reason::Capturing);
    buffer.free().unwrap();
    assert!(rig.sim.end_capture(&queue).is_some());
    assert_eq!(rig.advice(ptr, SIZE), Advice::empty());
}
