//! What the checking mode says when a process or a platform ends.

use streampool::sim::Sim;
use streampool::{Backend, DevicePtr, MemoryKind, Pool, Queue};

use crate::{Rig, apart};

fn default_pool(kind: MemoryKind) -> (Pool, Queue) {
    let device = Backend::Host.platform().unwrap().device(0).unwrap();
    (device.default_pool(kind).unwrap(), device.create_queue().unwrap())
}

#[inline(never)]
fn leak_weights(pool: &Pool, queue: &Queue) -> DevicePtr {
    std::hint::black_box(pool.alloc_raw(queue, 1 << 20).unwrap())
}

#[test]
fn live_blocks_are_listed_at_exit_by_place_and_their_guards_are_checked() {
    let Some(ended) = apart("check=true", || {
        let (pool, queue) = default_pool(MemoryKind::Device);
        let ptrs: Vec<_> = (0..3).map(|_| leak_weights(&pool, &queue)).collect();
        // SAFETY: the overrun stays within the block's guard bytes.
        unsafe { queue.fill(ptrs[1].offset((1 << 20) + 2), 0, 1) }.unwrap();
        queue.synchronize().unwrap();
        std::mem::forget(pool.alloc(&queue, 100).unwrap());
        drop(pool.alloc(&queue, 7000).unwrap());
    }) else {
        return;
    };
    let said = ended.said();
    let expected = [
        "overrun: a write at offset 1048578 of the 1048576 bytes at 0x",
        "leak_weights",
        "ends with 3.0 MiB in 4 blocks live; overruns: 1; unchecked: 0",
        "3.0 MiB in 3 blocks, allocated at",
        "leak_weights (",
        "100 B in 1 block, allocated at",
    ];
    expected.iter().fold(&said[..], |rest, it| rest.split_once(it).expect(&said).1);
    let mut first_frames = said.split("allocated at\n").skip(1).flat_map(|it| it.lines().next());
    assert!(first_frames.all(|frame| frame.contains("tests/debugging/leaks.rs:")), "{said}");
}

#[test]
fn every_pool_is_listed_at_exit() {
    let leak = |kind| {
        let (pool, queue) = default_pool(kind);
        leak_weights(&pool, &queue);
    };
    let body = || [MemoryKind::Device, MemoryKind::Host].into_iter().for_each(leak);
    if let Some(said) = apart("check=true", body).map(|ended| ended.said()) {
        assert_eq!(said.matches("ends with 1.0 MiB in 1 block live").count(), 2, "{said}");
    }
}

#[test]
fn a_clean_program_says_nothing() {
    let body = || {
        let (pool, queue) = default_pool(MemoryKind::Shared);
        pool.alloc(&queue, 100).unwrap().fill(1).unwrap();
    };
    apart("check=true", body).inspect(|ended| assert_eq!(ended.said(), ""));
}

#[test]
fn with_no_handler_an_overrun_is_printed_at_once() {
    let body = || {
        let (pool, queue) = default_pool(MemoryKind::Host);
        // SAFETY: the overrun stays within the block's guard bytes.
        pool.alloc(&queue, 8).map(|it| unsafe { queue.fill(it.ptr(), 0, 9) }).unwrap().unwrap();
        queue.synchronize().unwrap();
        eprintln!("synchronised");
    };
    if let Some(said) = apart("check=true", body).map(|ended| ended.said()) {
        let (before, after) = said.split_once("synchronised").unwrap();
        assert!(before.contains("offset 8 of the 8") && after.contains("overruns: 1"), "{said}");
    }
}

#[test]
fn a_platform_that_ends_lists_its_blocks_in_an_interpreter_s_words() {
    let body = || {
        streampool::internal::describe_origins_with(|| {
            Some("train.py:7 in step\ntrain.py:9 in main".into())
        });
        let rig = Rig::stalled(Sim::builder(), "check=true,passthrough=true");
        leak_weights(&rig.pool, &rig.queues::<1>()[0]);
        drop(rig);
        eprintln!("dropped");
    };
    let expected = "allocated at\n    train.py:7 in step\n    train.py:9 in main\ndropped\n";
    apart("", body).inspect(|ended| assert!(ended.said().ends_with(expected), "{}", ended.said()));
}

#[test]
fn a_stuck_queue_does_not_stop_the_exit() {
    let body = || {
        let rig = Rig::stalled(Sim::builder(), "check=true");
        let [queue] = rig.queues();
        let held = rig.sim().hold(&queue);
        drop(rig.pool.alloc(&queue, 100).unwrap());
        std::mem::forget((rig, queue, held));
    };
    apart("", body).inspect(|ended| assert!(ended.said().contains("unchecked: 1")));
}
