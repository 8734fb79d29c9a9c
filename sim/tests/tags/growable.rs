//! Buffers that grow and shrink in place.

use streampool_pool::{Backing, Buffer, Error, Misuse, Queue, SleepOptions, WakeOptions, tag};
use streampool_sim::{Call, Sim};

use crate::{GIB, MIB, Rig, stalled};

const PAGE: usize = 2 * MIB;

fn plain() -> (Rig, Queue) {
    let rig = Rig::new(stalled(), |pool| pool);
    let [queue] = rig.queues();
    (rig, queue)
}

fn byte_at(buffer: &Buffer, offset: usize) -> u8 {
    let mut found = [0];
    buffer.read(offset, &mut found).map(|()| found[0]).unwrap()
}

#[test]
fn a_cache_grows_token_by_token_with_no_copy_and_no_wait() {
    const TOKEN: usize = 16 << 10;
    let (rig, queue) = plain();
    let mut layers: Vec<_> =
        (0..64).map(|_| rig.pool.alloc_growable(&queue, 4 * GIB).unwrap()).collect();
    let addresses: Vec<_> = layers.iter().map(Buffer::ptr).collect();
    assert_eq!((rig.on_device(), layers[0].size(), layers[0].capacity()), (0, 0, Some(4 * GIB)));
    for token in 0..400 {
        for layer in &mut layers {
            layer.resize((token + 1) * TOKEN).unwrap();
        }
        // SAFETY: the range is inside the buffer, on its queue.
        unsafe { queue.fill(addresses[7].offset(token * TOKEN), token as u8, TOKEN) }.unwrap();
        assert_eq!(rig.on_device(), 64 * ((token + 1) * TOKEN).next_multiple_of(PAGE));
    }
    assert_eq!((rig.sim.calls(Call::Copy), rig.sim.host_waits()), (0, 0));
    assert!(layers.iter().map(Buffer::ptr).eq(addresses));
    assert!((0..400).step_by(37).all(|token| byte_at(&layers[7], token * TOKEN) == token as u8));
}

#[test]
fn it_takes_the_pools_free_pages_and_gives_them_back() {
    let (rig, queue) = plain();
    rig.cycle(&queue, 256 * MIB);
    let (held, creates) = (rig.on_device(), rig.sim.calls(Call::Create));
    let mut buffer = rig.pool.alloc_growable(&queue, GIB).unwrap();
    buffer.resize(256 * MIB).unwrap();
    assert_eq!((rig.on_device(), rig.sim.calls(Call::Create)), (held, creates));
    buffer.resize(0).unwrap();
    queue.synchronize().unwrap();
    rig.alloc(&queue, 256 * MIB);
    assert!(rig.on_device() <= held + held / 16, "{:?}", rig.pool.stats());
}

#[test]
fn a_shrink_follows_the_work_on_its_queue_and_its_declared_uses() {
    let (rig, queue) = plain();
    let [user, other] = rig.queues();
    let mut buffer = rig.pool.alloc_growable(&queue, GIB).unwrap();
    let end = buffer.ptr().offset(PAGE);
    for taker in [&other, &queue] {
        buffer.resize(9 * PAGE).unwrap();
        rig.sim.allocated(&queue, end, 8 * PAGE);
        user.wait(&queue.record().unwrap()).unwrap();
        buffer.record_use(&user).unwrap();
        [&queue, &user].into_iter().for_each(|it| rig.sim.kernel(it, end, 8 * PAGE));
        rig.sim.freed(end);
        buffer.resize(PAGE).unwrap();
        rig.pool.trim(0).unwrap();
        rig.cycle(taker, 8 * PAGE);
    }
    assert_eq!(rig.sim.host_waits(), 0);
}

#[test]
fn going_to_and_fro_makes_no_driver_call() {
    let (rig, queue) = plain();
    let mut buffer = rig.pool.alloc_growable(&queue, GIB).unwrap();
    buffer.resize(20 * MIB).unwrap();
    let calls = rig.pool.stats().page_calls;
    (0..100).for_each(|it| buffer.resize(it * 7 % 21 * MIB).unwrap());
    assert_eq!(rig.pool.stats().page_calls, calls);
}

#[test]
fn a_refused_resize_changes_nothing() {
    let rig = Rig::new(stalled(), |pool| pool.limit(8 * MIB));
    let [queue] = rig.queues();
    let mut buffer = rig.pool.alloc_growable(&queue, 100 * MIB + 1).unwrap();
    buffer.resize(5 * MIB).and_then(|()| buffer.fill(3)).unwrap();
    assert!(matches!(buffer.resize(9 * MIB), Err(Error::OutOfMemory(_))));
    assert!(matches!(
        buffer.resize(100 * MIB + 2),
        Err(Error::Misuse(Misuse::PastCapacity { .. }))
    ));
    assert_eq!((buffer.size(), byte_at(&buffer, 5 * MIB - 1)), (5 * MIB, 3));
    buffer.resize(8 * MIB).unwrap();
    drop(buffer);

    for len in [0, 256] {
        let mut ordinary = rig.pool.alloc(&queue, len).unwrap();
        assert!(matches!(ordinary.resize(1), Err(Error::Misuse(Misuse::NotGrowable(_)))));
        assert_eq!(ordinary.capacity(), None);
    }
    let huge = rig.pool.alloc_growable(&queue, 1 << 60).unwrap_err();
    assert!(matches!(huge, Error::OutOfMemory(it) if it.out_of_addresses));
}

#[test]
fn buffers_that_come_and_go_leave_no_addresses_behind() {
    let (rig, queue) = plain();
    for _ in 0..500 {
        rig.pool.alloc_growable(&queue, GIB).unwrap().resize(6 * MIB).unwrap();
        queue.synchronize().unwrap();
    }
    assert!(
        rig.sim.usage().addresses <= 8 * GIB && rig.on_device() <= 12 * MIB,
        "{:?}",
        rig.sim.usage()
    );
    rig.drain_and_trim();
    assert_eq!(rig.sim.usage().addresses, 0);
}

#[test]
fn it_sleeps_with_its_tag() {
    let (rig, queue) = plain();
    let mut buffer = (tag("cache"), rig.pool.alloc_growable(&queue, GIB).unwrap()).1;
    buffer.resize(7 * MIB).and_then(|()| buffer.fill(5)).unwrap();
    assert_eq!(rig.of_tag("cache").used, 8 * MIB);
    // SAFETY: no work is launched meanwhile.
    unsafe { rig.pool.sleep(&["cache"], SleepOptions::new()) }.unwrap();
    assert!(matches!(buffer.resize(0), Err(Error::Misuse(Misuse::Asleep(_)))));
    assert_eq!(rig.on_device(), 0);
    rig.pool.wake(&[], WakeOptions::new()).unwrap();
    buffer.resize(20 * MIB).unwrap();
    assert_eq!(byte_at(&buffer, 7 * MIB - 1), 5);
}

#[test]
fn it_needs_pages() {
    let rig = Rig::new(stalled(), |pool| pool.backing(Backing::Slabs));
    let [queue] = rig.queues();
    let refused = rig.pool.alloc_growable(&queue, GIB);
    assert!(matches!(refused, Err(Error::Unsupported(why)) if why.contains("slabs")));
}

#[test]
fn a_busy_queue_reuses_the_pages_of_buffers_that_it_has_freed() {
    let (rig, queue) = plain();
    for byte in 0..50 {
        let mut buffer = rig.pool.alloc_growable(&queue, GIB).unwrap();
        buffer.resize(64 * MIB).unwrap();
        buffer.fill(byte).unwrap();
    }
    assert_eq!((rig.pool.stats().peak_reserved, rig.sim.host_waits()), (64 * MIB, 0));
}

#[test]
fn buffers_that_take_turns_share_the_pages_that_have_become_idle() {
    let rig = Rig::new(Sim::builder(), |pool| pool);
    let [queue] = rig.queues();
    let mut buffers = [(); 50].map(|()| rig.pool.alloc_growable(&queue, GIB).unwrap());
    for buffer in &mut buffers {
        buffer.resize(8 * MIB).unwrap();
        buffer.resize(0).unwrap();
    }
    assert_eq!(rig.pool.stats().peak_reserved, 8 * MIB);
}
