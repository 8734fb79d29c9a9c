//! Tags, and their sleep.

use streampool_pool::internal::{GuestExport, export_for_guest, open_for_guest};
use streampool_pool::internal::{PoolInternals, PrivatePools};
use streampool_pool::{
    Backing, Buffer, DevicePtr, Error, GraphMemory, MemoryKind, Misuse, Pool, Queue, Result,
    SleepOptions, Slept, WakeOptions, tag, wake,
};
use streampool_sim::{Call, CaptureMode, Fault};

use crate::{GIB, MIB, Rig, replay, stalled};

impl Rig {
    /// A buffer that the checker is not told of, filled with `byte`.
    fn tagged(&self, queue: &Queue, name: &str, len: usize, byte: u8) -> Buffer {
        let _tag = tag(name);
        let mut buffer = self.pool.alloc(queue, len).unwrap();
        buffer.fill(byte).map(|()| buffer).unwrap()
    }

    fn sleep(&self, tags: &[&str], backup: bool) -> Result<Slept> {
        // SAFETY: the simulator reports any work on memory that is not there.
        unsafe { self.pool.sleep(tags, SleepOptions::new().backup(backup)) }
    }

    fn wake(&self, tags: &[&str]) -> Result<()> {
        self.pool.wake(tags, WakeOptions::new())
    }
}

#[track_caller]
fn assert_holds(buffer: &Buffer, byte: u8) {
    for offset in (0..buffer.size()).step_by(MIB).chain([buffer.size() - 1]) {
        let mut found = [!byte];
        buffer.read(offset, &mut found).unwrap();
        assert_eq!(found, [byte], "at offset {offset} of {buffer:?}");
    }
}

fn is_asleep(buffer: &Buffer) -> bool {
    match buffer.read(0, &mut [0]) {
        Err(Error::Misuse(Misuse::Asleep(_))) => true,
        read => read.map(|()| false).unwrap(),
    }
}

fn plain() -> (Rig, Queue) {
    let rig = Rig::new(stalled(), |pool| pool);
    let [queue] = rig.queues();
    (rig, queue)
}

#[test]
fn a_tag_sleeps_while_the_others_work() {
    let (rig, queue) = plain();
    let sizes = [256, 5000, MIB, 3 * MIB, 9 * MIB + 256];
    let make =
        |&len| ["weights", "cache", ""].map(|it| rig.tagged(&queue, it, len, it.len() as u8));
    let all: Vec<_> = sizes.iter().map(make).collect();
    let (weights, before) = (rig.of_tag("weights"), rig.on_device());
    assert_eq!(weights.used, rig.of_tag("").used);

    let slept = rig.sleep(&["weights"], true).unwrap();
    assert_eq!(
        (slept.saved, slept.awake, slept.released),
        (weights.used, 0, before - rig.on_device())
    );
    assert!(slept.released >= weights.reserved);
    let stats = rig.of_tag("weights");
    assert_eq!([stats.used, stats.asleep, stats.backup, rig.on_host()], [weights.used; 4]);
    assert_eq!((stats.reserved, rig.pool.stats().asleep), (0, weights.used));
    for [weights, cache, untagged] in &all {
        assert!(is_asleep(weights));
        assert_holds(cache, 5);
        assert_holds(untagged, 0);
    }
    let late = rig.tagged(&queue, "weights", 3 * MIB, 1);
    assert_holds(&late, 1);

    rig.wake(&["weights"]).unwrap();
    all.iter().for_each(|[weights, ..]| assert_holds(weights, 7));
    assert_eq!((rig.on_host(), rig.pool.stats().asleep), (0, 0));
}

#[test]
fn with_no_tags_nothing_is_left_on_the_device() {
    let (rig, queue) = plain();
    let (weights, other) =
        (rig.tagged(&queue, "weights", 5 * MIB, 1), rig.tagged(&queue, "", 700, 2));
    drop([100, GIB].map(|len| rig.tagged(&queue, "", len, 3)));
    rig.sleep(&[], true).unwrap();
    assert_eq!(rig.on_device(), 0);
    rig.wake(&["weights"]).unwrap();
    assert_holds(&weights, 1);
    assert!(is_asleep(&other));
    rig.wake(&[]).unwrap();
    assert_holds(&other, 2);
}

#[test]
fn tags_nest_and_belong_to_their_thread() {
    let (rig, queue) = plain();
    let alloc = |len| rig.pool.alloc(&queue, len).unwrap();
    let _outer = tag("outer");
    let under = |name, len| {
        let _inner = tag(name);
        alloc(len)
    };
    let _blocks = [
        alloc(256),
        under("inner", 512),
        under("", 1024),
        std::thread::scope(|scope| scope.spawn(|| alloc(2048)).join().unwrap()),
        alloc(4096),
    ];
    assert_eq!(
        ["outer", "inner", ""].map(|it| rig.of_tag(it).used),
        [256 + 4096, 512, 1024 + 2048]
    );
}

#[test]
fn a_tags_free_pages_serve_everyone() {
    let rig = Rig::new(stalled(), |pool| pool.limit(GIB));
    let [queue] = rig.queues();
    for name in ["first", "second", "", "first"] {
        let _tag = tag(name);
        rig.cycle(&queue, GIB);
    }
    assert_eq!((rig.sim.calls(Call::Release), rig.pool.stats().host_waits), (0, 0));
}

#[test]
fn many_small_tags_hold_little_beside_a_large_pool() {
    let (rig, queue) = plain();
    let _large = rig.tagged(&queue, "", 20 * GIB, 0);
    let tags: Vec<_> =
        (0..100).map(|it| rig.tagged(&queue, &format!("adapter {it}"), 3 * MIB, 0)).collect();
    assert!(rig.on_device() <= 20 * GIB + tags.len() * 4 * MIB, "{:?}", rig.pool.stats());
}

#[test]
fn a_wake_that_lacks_memory_changes_nothing() {
    let rig = Rig::new(stalled().memory(64 * MIB), |pool| pool);
    let [queue] = rig.queues();
    let blocks =
        [("first", 1), ("second", 2)].map(|(it, byte)| rig.tagged(&queue, it, 20 * MIB, byte));
    rig.sleep(&[], true).unwrap();
    let other = Pool::builder(&rig.device).build().unwrap();
    let rival = other.alloc(&queue, 30 * MIB).unwrap();
    let before = (rig.on_device(), rig.on_host());
    assert!(matches!(rig.wake(&[]), Err(Error::OutOfMemory(it)) if it.size == 40 * MIB));
    assert_eq!((rig.on_device(), rig.on_host()), before);
    assert!(blocks.iter().all(is_asleep));

    // Still pending, and in another pool.
    drop(rival);
    rig.wake(&[]).unwrap();
    assert_holds(&blocks[0], 1);
    assert_holds(&blocks[1], 2);
}

#[test]
fn several_pools_wake_together_or_not_at_all() {
    const TAG: &str = "in two pools";
    let (rigs, len) = ([plain(), plain()], 6 * MIB);
    let blocks = rigs.each_ref().map(|(rig, queue)| rig.tagged(queue, TAG, len, 9));
    // SAFETY: no other test has this tag.
    let slept = unsafe { streampool_pool::sleep(&[TAG], SleepOptions::new()) };
    assert_eq!(slept.unwrap().saved, 2 * len);
    rigs[1].0.pool.set_limit(Some(len / 2)).unwrap();
    assert!(matches!(wake(&[TAG], WakeOptions::new()), Err(Error::OutOfMemory(_))));
    assert!(blocks.iter().all(is_asleep) && rigs[0].0.on_device() == 0);
    rigs[1].0.pool.set_limit(None).unwrap();
    wake(&[TAG], WakeOptions::new()).unwrap();
    blocks.iter().for_each(|block| assert_holds(block, 9));
}

#[test]
fn a_sleep_that_lacks_host_memory_leaves_all_awake() {
    let rig = Rig::new(stalled().memory(64 * MIB), |pool| pool);
    let [queue] = rig.queues();
    let blocks = ["first", "second"].map(|it| rig.tagged(&queue, it, 20 * MIB, 3));
    let _pinned =
        rig.device.default_pool(MemoryKind::Host).unwrap().alloc(&queue, 30 * MIB).unwrap();
    let on_host = rig.on_host();
    let error = rig.sleep(&[], true).unwrap_err();
    assert!(error.to_string().starts_with("out of host memory"), "{error}");
    blocks.iter().for_each(|block| assert_holds(block, 3));
    assert_eq!(rig.on_host(), on_host);
    assert_eq!(rig.sleep(&[], false).unwrap().released, 40 * MIB);
}

#[test]
fn repeating_either_is_harmless() {
    let (rig, queue) = plain();
    let block = rig.tagged(&queue, "weights", 5 * MIB, 1);
    rig.wake(&[]).unwrap();
    rig.sleep(&[], true).unwrap();
    for backup in [false, true] {
        assert_eq!(rig.sleep(&[], backup).unwrap(), Slept::default());
    }
    (0..2).for_each(|_| rig.wake(&[]).unwrap());
    assert_holds(&block, 1);
}

#[test]
fn sleeping_blocks_can_be_freed_and_then_need_no_memory() {
    let (rig, queue) = plain();
    let [first, second, third] = [1, 2, 3].map(|byte| rig.tagged(&queue, "weights", 8 * MIB, byte));
    rig.sleep(&[], true).unwrap();
    drop((first, third));
    assert_eq!(rig.pool.stats().asleep, 8 * MIB);
    rig.wake(&[]).unwrap();
    assert_holds(&second, 2);
    assert_eq!(rig.on_device(), 8 * MIB);

    rig.sleep(&[], true).unwrap();
    drop(second);
    rig.drain_and_trim();
    assert_eq!((rig.sim.usage().held, rig.sim.usage().addresses), (0, 0));
}

#[test]
fn calls_on_a_sleeping_block_are_errors() {
    let rig = Rig::new(stalled(), |pool| pool.shareable(true));
    let [queue] = rig.queues();
    let (mut block, mut awake) =
        (rig.tagged(&queue, "weights", MIB, 1), rig.tagged(&queue, "", MIB, 1));
    rig.sleep(&["weights"], true).unwrap();
    for result in [
        block.fill(0),
        block.write(8, &[0]),
        block.copy_from(&awake),
        awake.copy_from(&block),
        block.export().map(drop),
        // SAFETY: it is refused.
        unsafe { streampool_pool::internal::export_for_guest(&rig.pool, block.ptr()) }.map(drop),
        rig.pool.pin(block.ptr()).map(drop),
        // SAFETY: it is refused.
        unsafe { queue.fill(block.ptr().offset(9), 0, 1) },
    ] {
        assert!(matches!(result, Err(Error::Misuse(Misuse::Asleep(_)))), "{result:?}");
    }
}

#[test]
fn pinned_and_exported_blocks_stay_awake() {
    let rig = Rig::new(stalled(), |pool| pool.shareable(true));
    let [queue] = rig.queues();
    let [pinned, mut exported, other] =
        [1, 2, 3].map(|it| rig.tagged(&queue, "weights", 3 * MIB, it));
    let (pin, _handle) = (rig.pool.pin(pinned.ptr()).unwrap(), exported.export().unwrap());
    let physical = rig.sim.physical(pinned.ptr());
    assert_eq!(rig.sleep(&[], true).unwrap().awake, 6 * MIB);
    assert_holds(&pinned, 1);
    assert_holds(&exported, 2);
    assert!(is_asleep(&other) && rig.sim.physical(pinned.ptr()) == physical);

    drop((pin, exported));
    assert_eq!((rig.sleep(&[], true).unwrap().awake, rig.on_device()), (0, 0));
    rig.wake(&[]).unwrap();
    assert_holds(&pinned, 1);
    assert_holds(&other, 3);
}

#[test]
fn an_exported_block_sleeps_once_nobody_has_it_or_expects_it() {
    let rig = Rig::new(stalled(), |pool| pool.shareable(true));
    let ([queue], device) = (rig.queues(), rig.pool.device());
    let [mut exported, sent] = [1, 2].map(|it| rig.tagged(&queue, "weights", 4 * MIB, it));
    let awake = || rig.sleep(&[], true).and_then(|it| rig.wake(&[]).map(|()| it.awake)).unwrap();
    // SAFETY: the bytes are never borrowed.
    let send = || match unsafe { export_for_guest(&rig.pool, sent.ptr()) }.unwrap() {
        GuestExport::Handle(bytes) => bytes,
        slab => panic!("{slab:?}"),
    };
    let (handle, messages) = (exported.export().unwrap(), [send(), send()]);
    assert_eq!(awake(), 8 * MIB);
    rig.pool.withdraw(&handle).unwrap();
    for message in messages {
        assert_eq!(awake(), 4 * MIB, "a message is on its way");
        // SAFETY: the block is live, and no work uses it.
        let opened = unsafe { open_for_guest(device, &message) }.unwrap();
        assert_eq!(awake(), 4 * MIB, "it is open");
        // SAFETY: as above.
        unsafe { device.close_raw(&queue, opened) }.unwrap();
        device.synchronize().unwrap();
    }
    assert_eq!((awake(), rig.pool.stats().exported), (0, 0));
    assert_holds(&exported, 1);
    assert_holds(&sent, 2);
    send();
    assert!(awake() >= 4 * MIB);
}

#[test]
fn a_kept_backup_serves_the_next_sleep() {
    let (rig, queue) = plain();
    let mut block = rig.tagged(&queue, "weights", 8 * MIB, 0);
    let part = block.ptr().offset(MIB);
    let backup = || rig.pool.backup_of(part, 8).unwrap();
    for byte in 1..20 {
        block.fill(byte).unwrap();
        rig.sleep(&["weights"], true).unwrap();
        let saved = backup().unwrap();
        // SAFETY: it is the host's memory, and no copy is running.
        assert_eq!(unsafe { saved.as_ptr::<u8>().read() }, byte);
        rig.pool.wake(&["weights"], WakeOptions::new().keep_backup(true)).unwrap();
        rig.drain_and_trim();
        assert_holds(&block, byte);
        assert_eq!(backup(), Some(saved));
    }
    assert_eq!((rig.sim.calls(Call::Alloc), rig.on_host(), rig.on_device()), (1, 8 * MIB, 8 * MIB));
    rig.wake(&["weights"]).unwrap();
    assert_eq!((rig.on_host(), backup()), (0, None));
}

#[test]
fn a_large_tag_wakes_on_few_pages_in_place_of_free_ones() {
    let (rig, queue) = plain();
    let _blocks: Vec<_> = (0..1024).map(|_| rig.tagged(&queue, "cache", 8 * MIB, 0)).collect();
    rig.sleep(&["cache"], false).unwrap();
    rig.cycle(&queue, 8 * GIB);
    rig.device.synchronize().unwrap();
    let before = rig.sim.calls(Call::Create);
    rig.wake(&["cache"]).unwrap();
    assert!(rig.sim.calls(Call::Create) - before <= 8 * 1024 / 32 + 8);
    assert!(rig.on_device() <= 8 * GIB + 32 * MIB, "{:?}", rig.pool.stats());
}

#[test]
fn a_graph_replays_after_a_sleep() {
    let (rig, queue) = plain();
    let memory = GraphMemory::new(&rig.device);
    let (input, mut output) =
        (rig.tagged(&queue, "graphs", MIB, 4), rig.tagged(&queue, "graphs", MIB, 0));
    let announcement = memory.announce(&queue).unwrap();
    // SAFETY: the capture is announced.
    unsafe { rig.sim.begin_capture(&queue, CaptureMode::Global) };
    let mut scratch = rig.tagged(&queue, "graphs", 40 * MIB, 0);
    scratch.copy_from(&input).unwrap();
    // SAFETY: both blocks are live, and on this queue.
    unsafe { queue.copy(output.ptr(), scratch.ptr(), MIB) }.unwrap();
    // From now on only the graph has them.
    drop((input, scratch));
    assert!(matches!(rig.sleep(&[], true), Err(Error::Misuse(Misuse::Capturing(_)))));
    let graph = rig.sim.end_capture(&queue).unwrap();
    drop(announcement);

    rig.sleep(&["graphs"], true).unwrap();
    assert_eq!(rig.on_device(), 0);
    rig.wake(&[]).unwrap();
    output.fill(0).unwrap();
    replay(&graph, &queue);
    assert_holds(&output, 4);
}

#[test]
fn a_private_pool_sleeps_tag_by_tag() {
    let (rig, queue) = plain();
    let (pools, id) = (PrivatePools::new(&rig.pool, || false), (0, 1));
    pools.retain(id, None).unwrap();
    let [first, second] = ["first", "second"].map(|name| {
        let _tag = tag(name);
        let ptr = DevicePtr::new(pools.alloc(id, queue.raw(), 6 * MIB).unwrap().start);
        // SAFETY: it is that pool's, and has no work.
        unsafe { pools.free(id, ptr) }.map(|()| ptr).unwrap()
    });
    rig.sleep(&["first"], false).unwrap();
    assert_eq!([first, second].map(|it| rig.sim.physical(it).is_some()), [false, true]);
    rig.wake(&[]).unwrap();
    assert!(rig.sim.physical(first.offset(6 * MIB - 1)).is_some());

    rig.sleep(&[], true).unwrap();
    pools.release(id).unwrap();
    rig.drain_and_trim();
    assert_eq!((rig.sim.usage().held, rig.pool.stats().asleep), (0, 0));
}

#[test]
fn any_failed_call_loses_nothing() {
    for nth in 0.. {
        let (rig, queue) = plain();
        rig.device.platform().on_error(|_| {});
        let blocks =
            [(300, 1), (5 * MIB, 2)].map(|(len, byte)| rig.tagged(&queue, "weights", len, byte));
        rig.sim.inject(Fault::nth(nth));
        if rig.sleep(&[], true).is_ok() && rig.wake(&[]).is_err() {
            assert!(blocks.iter().all(is_asleep));
            rig.wake(&[]).unwrap();
        }
        rig.sim.clear_faults();
        assert_holds(&blocks[0], 1);
        assert_holds(&blocks[1], 2);
        drop(blocks);
        rig.drain_and_trim();
        assert_eq!(rig.sim.usage().held, 0, "after call {nth} failed");
        if rig.sim.failed_calls() == 0 {
            return assert!(nth > 20);
        }
    }
}

#[test]
fn slabs_take_tags_but_cannot_sleep() {
    let rig = Rig::new(stalled(), |pool| pool.backing(Backing::Slabs));
    let [queue] = rig.queues();
    let block = rig.tagged(&queue, "weights", MIB, 1);
    assert_eq!(rig.of_tag("weights").used, MIB);
    assert!(
        matches!(rig.sleep(&["weights"], true), Err(Error::Unsupported(why)) if why.contains("slabs"))
    );
    assert_holds(&block, 1);
}

#[test]
fn the_checking_mode_takes_no_lost_guard_for_an_overrun() {
    let rig = Rig::new(stalled(), |pool| pool.settings("check=true").unwrap());
    let (sender, errors) = std::sync::mpsc::channel();
    rig.device.platform().on_error(move |error| sender.send(error.clone()).unwrap());
    let [queue] = rig.queues();
    let [lost, saved, freed] = ["lost", "saved", "saved"].map(|it| rig.tagged(&queue, it, 1000, 1));
    // SAFETY: the guard is the pool's memory.
    unsafe { queue.fill(saved.ptr().offset(1000), 0, 1) }.unwrap();
    rig.sleep(&["lost"], false).and_then(|_| rig.sleep(&["saved"], true)).unwrap();
    drop(freed);
    rig.wake(&[]).unwrap();
    let at = saved.ptr();
    drop((lost, saved));
    rig.device.synchronize().unwrap();
    let errors: Vec<_> = errors.try_iter().collect();
    assert!(
        matches!(errors[..], [Error::Misuse(Misuse::Overrun { ptr, .. })] if ptr == at),
        "{errors:?}"
    );
}
