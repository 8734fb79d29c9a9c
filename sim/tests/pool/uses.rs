//! Each use of a block holds back its reuse, whatever other uses it has and however it is freed.

use streampool_pool::backend::{Driver, MemorySpec};
use streampool_pool::{
    Destination, DevicePtr, Error, MemoryKind, Misuse, Order, Ownership, Queue, QueueOptions,
};
use streampool_sim::{Call, Fault};

use crate::{Block, MIB, Rig, Target, stalled};

impl Rig {
    /// Orders `queue` after `home`, and puts a kernel on the block there.
    fn use_on(&self, queue: impl Target, home: &Queue, block: Block) {
        queue.on(&self.device).wait(&home.record().unwrap()).unwrap();
        self.sim.kernel(queue, block.ptr, block.len);
    }

    fn declare(&self, queue: impl Target, block: Block) {
        self.pool.record_use(queue.on(&self.device), block.ptr).unwrap();
    }
}

#[test]
fn a_later_use_does_not_stand_for_one_on_another_queue() {
    for bare in [[false, false], [false, true], [true, false], [true, true]] {
        let rig = Rig::new(stalled(), |pool| pool.limit(8 * MIB));
        let [home, first, second] = rig.queues();
        let block = rig.alloc(&home, 8 * MIB);
        for (user, bare) in [&first, &second].into_iter().zip(bare) {
            rig.use_on(user, &home, block);
            if bare { rig.declare(user.raw(), block) } else { rig.declare(user, block) }
        }
        rig.free(&home, block);
        rig.alloc(&home, 8 * MIB);
        assert_eq!(rig.pool.stats().inserted_waits, 2, "{bare:?}");
    }
}

#[test]
fn an_idle_free_still_waits_for_declared_uses() {
    for len in [4096, 8 * MIB] {
        let rig = Rig::new(stalled(), |pool| pool);
        let [home, user] = rig.queues();
        let block = rig.alloc(&home, len);
        home.synchronize().unwrap();
        rig.declare(&user, block);
        rig.sim.kernel(&user, block.ptr, len);
        rig.sim.freed(block.ptr);
        // SAFETY: the work on its own queue has finished, and the rest is declared.
        unsafe { rig.pool.free_idle(block.ptr).unwrap() };
        assert!(!rig.alloc(&home, len).overlaps(block));
        // SAFETY: a null pointer is no block.
        unsafe { rig.pool.free_idle(DevicePtr::NULL).unwrap() };
    }
}

#[test]
fn a_buffer_freed_on_another_queue_waits_for_both() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [home, other] = rig.queues();
    let buffer = rig.pool.alloc(&home, 8 * MIB).unwrap();
    assert_eq!(buffer.queue(), Some(&home));
    let block = Block { ptr: buffer.ptr(), len: 8 * MIB };
    rig.sim.allocated(&home, block.ptr, block.len);
    rig.use_on(&other, &home, block);
    rig.sim.kernel(&home, block.ptr, block.len);
    rig.sim.freed(block.ptr);
    buffer.free_on(&other).unwrap();
    assert!([&home, &other].iter().all(|&queue| !rig.alloc(queue, 8 * MIB).overlaps(block)));
}

#[test]
fn freeing_a_buffer_returns_the_failure_that_a_drop_reports() {
    let rig = Rig::new(stalled(), |pool| pool);
    let (send, reports) = std::sync::mpsc::channel();
    rig.device.platform().on_error(move |error| _ = send.send(error.clone()));
    let [freed, dropped] = [(); 2].map(|()| rig.pool.alloc_sync(MIB).unwrap());
    rig.sim.inject(Fault::nth(0).of([Call::RecordDevice]));
    assert!(matches!(freed.free(), Err(Error::Driver(_))));
    assert!(reports.try_recv().is_err());
    rig.sim.inject(Fault::nth(0).of([Call::RecordDevice]));
    drop(dropped);
    assert!(matches!(reports.try_recv(), Ok(Error::Driver(_))));
    assert_eq!(rig.pool.stats().used, 0);
}

#[test]
fn a_refused_free_makes_no_queue_wait_for_its_list() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [a, b] = rig.queues();
    let (block, wait) = (rig.cycle(&a, MIB), [b.record().unwrap()]);
    // SAFETY: the pool refuses a block that is already free.
    let again = unsafe { rig.pool.free_raw_after(&a, block.ptr, &wait) };
    assert!(matches!(again, Err(Error::Misuse(Misuse::DoubleFree(_)))), "{again:?}");
    assert_eq!(rig.sim.calls(Call::Wait), 0);
}

#[test]
fn a_buffers_work_is_in_order_on_a_queue_that_is_not() {
    let rig = Rig::new(stalled(), |pool| pool);
    let options = QueueOptions::new().order(Order::OutOfOrder);
    let queue = rig.device.create_queue_with(options).unwrap();
    assert_eq!(
        [&queue, &rig.queues::<1>()[0]].map(Queue::order),
        [Order::OutOfOrder, Order::InOrder]
    );
    let mut buffer = rig.pool.alloc(&queue, 4096).unwrap();
    (0..2).for_each(|byte| buffer.fill(byte).unwrap());
    assert_eq!(rig.sim.calls(Call::Wait), 2);
}

#[test]
fn a_queues_use_up_to_the_free_outlasts_its_use_up_to_now() {
    let rig = Rig::new(stalled(), |pool| pool.kind(MemoryKind::Shared));
    let [home, user] = rig.queues();
    let block = rig.alloc(&home, 8 * MIB);
    home.synchronize().unwrap();
    rig.declare(&user, block);
    // SAFETY: the block is live.
    let hinted = unsafe { rig.device.prefetch(&user, block.ptr, 1, Destination::Device, &[]) };
    hinted.unwrap();
    user.synchronize().unwrap();
    rig.sim.kernel(&user, block.ptr, block.len);
    rig.free(&home, block);
    assert!(!rig.alloc(&home, 8 * MIB).overlaps(block));
}

#[test]
fn a_wrapped_allocation_is_freed_only_after_its_work() {
    let rig = Rig::new(stalled().free_waits(false), |pool| pool);
    let [queue] = rig.queues();
    let provider = rig.sim.driver(0).provider(MemorySpec::new(MemoryKind::Device)).unwrap();
    let ptr = provider.alloc(MIB).unwrap();
    // SAFETY: the allocation is new, and the buffer is its only owner.
    let mut buffer =
        unsafe { rig.device.wrap_buffer(ptr, Ownership::Owned, Some(&queue)) }.unwrap();
    buffer.fill(1).unwrap();
    drop(buffer);
    assert_eq!((rig.sim.calls(Call::Synchronize), rig.sim.usage().held), (1, 0));
}
