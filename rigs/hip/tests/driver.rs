//! What is particular to the HIP back end. The conformance suite has the rest.

use std::sync::mpsc::{self, TryRecvError};
use std::sync::{Mutex, PoisonError};

use streampool_hip_rig::{PLAIN, THREAD, Thread, platform, sim, verdict};
use streampool_pool::backend::{
    Driver, DriverErrorKind, DriverResult, Fencing, Identity, Lack, MemorySpec, RawQueue,
};
use streampool_pool::internal::DeviceInternals;
use streampool_pool::{
    Advice, Backing, Destination, DevicePtr, GraphMemory, MemoryKind, On, Order, Platform, Pool,
    Queue,
};
use streampool_sim::{Call, CaptureMode, Fault};

/// The tests share one runtime.
static ALONE: Mutex<()> = Mutex::new(());

const SIZE: usize = 2 << 20;
const KINDS: [MemoryKind; 3] = [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared];

/// Runs `test` alone on one device, from a thread that is set up for another and must stay so.
fn on(
    platform: streampool_pool::Result<Platform>,
    device: usize,
    test: impl FnOnce(&dyn Driver, RawQueue) -> DriverResult<()>,
) {
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let thread = Thread { device: (device + 1) % 3, mode: 1, ..Thread::default() };
    THREAD.set(thread);
    let device = platform.unwrap().device(device).unwrap();
    let driver = device.dyn_driver();
    let queue = driver.create_queue(Order::InOrder).unwrap();
    let result = test(driver, queue);
    // SAFETY: it was made above, and no test destroys it.
    unsafe { driver.destroy_queue(queue) }.and_then(|()| driver.synchronize()).unwrap();
    verdict().unwrap();
    result.unwrap();
    assert_eq!(THREAD.take(), thread);
    sim().finish().unwrap();
}

fn with_slab(
    driver: &dyn Driver,
    kind: MemoryKind,
    test: impl FnOnce(DevicePtr) -> DriverResult<()>,
) -> DriverResult<()> {
    let provider = driver.provider(MemorySpec::new(kind))?;
    let ptr = provider.alloc(SIZE)?;
    test(ptr)?;
    driver.synchronize()?;
    // SAFETY: it is the whole slab, and the device is idle.
    unsafe { provider.free(ptr, SIZE) }
}

#[test]
fn other_versions_are_refused() {
    assert!(platform::<5, 7>().unwrap_err().to_string().contains("found HIP 5.7"));
    assert!(platform::<8, 0>().unwrap_err().to_string().contains("need HIP 6 or 7"));
}

#[test]
fn devices_are_described() {
    let devices = platform::<7, 1>().unwrap().devices();
    let info = devices[1].info();
    assert_eq!((&*info.name, info.total_memory, info.uuid), ("HIP rig 1", 32 << 30, Some([2; 16])));
    assert_eq!(devices[PLAIN].info().uuid, None);
}

#[test]
fn streams_have_ids_only_where_the_runtime_has_them() {
    // SAFETY: the queue is live, and so is all that the test makes itself.
    on(platform::<6, 3>(), 0, |driver, queue| unsafe {
        assert_eq!(driver.identify_queue(queue)?, Identity::Unknown);
        assert_eq!(driver.identify_queue(RawQueue(0))?, Identity::Legacy);
        Ok(())
    });
    // SAFETY: the queue is live, and so is all that the test makes itself.
    on(platform::<7, 1>(), 0, |driver, queue| unsafe {
        assert!(matches!(driver.identify_queue(queue)?, Identity::Unique(_)));
        Ok(())
    });
}

#[test]
fn default_streams_are_those_of_the_device() {
    // SAFETY: the handles and memory are the test's own or default ones, and are live.
    on(platform::<7, 1>(), 1, |driver, _| unsafe {
        let event = driver.create_event()?;
        for (raw, fencing) in
            [(0, Fencing::Barrier), (1, Fencing::Barrier), (2, Fencing::PerThread)]
        {
            let info = driver.describe_queue(RawQueue(raw))?;
            assert_eq!((info.device, info.fencing), (1, fencing));
            let hold = sim().hold((1, RawQueue(raw)));
            driver.record(event, RawQueue(raw))?;
            assert!(!driver.is_complete(event)? && !driver.is_idle(RawQueue(raw))?);
            drop(hold);
            assert!(driver.is_complete(event)? && driver.is_idle(RawQueue(raw))?);
        }
        driver.destroy_event(event)
    });
}

#[test]
fn a_busy_stream_is_destroyed_once_it_is_idle() {
    // SAFETY: the handles and memory are the test's own or default ones, and are live.
    on(platform::<6, 3>(), 0, |driver, _| unsafe {
        let (busy, event) = (driver.create_queue(Order::InOrder)?, driver.create_event()?);
        let hold = sim().hold(busy);
        driver.record(event, busy)?;
        driver.destroy_queue(busy)?;
        assert_eq!(sim().usage().queues, 2);
        drop(hold);
        driver.synchronize()?;
        assert_eq!(sim().usage().queues, 1);
        assert!(driver.is_complete(event)?);
        driver.destroy_event(event)
    });
}

#[test]
fn exhaustion_is_an_error_that_leaves_no_trace() {
    on(platform::<7, 1>(), 0, |driver, _| {
        for kind in KINDS {
            let provider = driver.provider(MemorySpec::new(kind))?;
            let error = provider.alloc(33 << 30).unwrap_err();
            assert_eq!(
                (error.kind, &*error.message),
                (DriverErrorKind::OutOfMemory, "hipErrorOutOfMemory")
            );
            THREAD.with_borrow_mut(|thread| thread.null_next = true);
            assert_eq!(provider.alloc(SIZE).unwrap_err().kind, DriverErrorKind::OutOfMemory);
        }
        Ok(())
    });
}

#[test]
fn foreign_memory_of_each_kind_is_described_and_freed() {
    // SAFETY: the handles and memory are the test's own or default ones, and are live.
    on(platform::<7, 1>(), 1, |driver, _| unsafe {
        let natives = driver.natives().unwrap();
        assert_eq!(natives.device(), 1);
        assert_eq!(natives.context(), sim().driver(1).natives().unwrap().context());
        for kind in KINDS {
            let base = driver.provider(MemorySpec::new(kind))?.alloc(SIZE)?;
            let block = natives.query(base.offset(SIZE - 1))?.unwrap();
            assert_eq!((block.base, block.size, block.kind, block.device), (base, SIZE, kind, 1));
            natives.free(block)?;
            assert_eq!(natives.query(base)?, None);
        }
        assert_eq!(natives.query(DevicePtr::NULL)?, None);
        Ok(())
    });
}

#[test]
fn an_imported_event_is_destroyed_only_if_owned() {
    // SAFETY: the queue is live, and so is all that the test makes itself.
    on(platform::<7, 1>(), 0, |driver, queue| unsafe {
        let (natives, event) = (driver.natives().unwrap(), driver.create_event()?);
        let hold = sim().hold(queue);
        driver.record(event, queue)?;
        for owned in [false, true] {
            let imported = natives.import_event(natives.export_event(event)?)?;
            assert!(!driver.is_complete(imported)?);
            natives.drop_imported_event(imported, owned)?;
            assert_eq!(sim().usage().events, usize::from(!owned));
        }
        drop(hold);
        natives.drop_imported_event(event, false)
    });
}

#[test]
fn peers_reach_device_memory_once_allowed() {
    on(platform::<7, 1>(), 0, |driver, _| {
        let provider = driver.provider(MemorySpec::default())?;
        with_slab(driver, MemoryKind::Device, |ptr| {
            provider.allow_peer(1)?;
            provider.allow_peer(1)?;
            sim().allocated_sync(ptr, SIZE);
            sim().kernel((1, RawQueue(0)), ptr, SIZE);
            sim().freed(ptr);
            sim().driver(1).synchronize()
        })?;
        assert_eq!(provider.allow_peer(PLAIN).unwrap_err().kind, DriverErrorKind::Unsupported);
        driver.provider(MemorySpec::new(MemoryKind::Host))?.allow_peer(PLAIN)
    });
}

#[test]
fn pages_are_opt_in_and_need_the_device_and_hip_6_2() {
    let cases = [
        (platform::<6, 2>(), 0, Some(false)),
        (platform::<6, 1>(), 0, None),
        (platform::<7, 1>(), PLAIN, None),
    ];
    for (platform, device, by_default) in cases {
        on(platform, device, |driver, _| {
            let provider = driver.provider(MemorySpec::default())?;
            assert_eq!(provider.pages().map(|pages| pages.by_default()), by_default);
            Ok(())
        });
    }
}

#[test]
fn each_flag_of_advice_is_applied_and_cleared_or_lacking() {
    // SAFETY: the queue is live, and so is all that the test makes itself.
    on(platform::<7, 1>(), 1, |driver, queue| unsafe {
        let hints = driver.hints().unwrap();
        let lacking = Advice::SET_NON_ATOMIC_MOSTLY
            | Advice::CLEAR_NON_ATOMIC_MOSTLY
            | Advice::BIAS_CACHED
            | Advice::BIAS_UNCACHED;
        for flag in Advice::all() - Advice::DEFAULT {
            assert_eq!(hints.lacks_advice(flag), lacking.contains(flag).then_some(Lack::Backend));
        }
        with_slab(driver, MemoryKind::Shared, |ptr| {
            let in_force = || match THREAD.with_borrow(|thread| thread.coarse_grain) {
                true => sim().advice(ptr) | Advice::SET_NON_COHERENT_MEMORY,
                false => sim().advice(ptr),
            };
            let settings = (Advice::all() - lacking).iter_names();
            for (_, set) in settings.filter(|(name, _)| name.starts_with("SET_")) {
                hints.advise(queue, ptr, SIZE, set)?;
                assert_eq!(in_force(), set);
                hints.advise(queue, ptr, SIZE, Advice::from_bits_retain(set.bits() << 1))?;
                assert_eq!(in_force(), Advice::empty());
            }
            let before = sim().calls(Call::Prefetch);
            hints.prefetch(queue, ptr, SIZE, Destination::Device)?;
            hints.prefetch(queue, ptr, SIZE, Destination::Host)?;
            assert_eq!(sim().calls(Call::Prefetch), before + 2);
            Ok(())
        })
    });
}

#[test]
fn a_device_that_cannot_migrate_lacks_every_hint() {
    on(platform::<7, 1>(), PLAIN, |driver, _| {
        let (hints, lack) = (driver.hints().unwrap(), Lack::Device("concurrent managed access"));
        assert_eq!(hints.lacks_advice(Advice::SET_READ_MOSTLY), Some(lack));
        assert_eq!(hints.lacks_prefetch(Destination::Host), Some(lack));
        Ok(())
    });
}

#[test]
fn an_earlier_event_can_be_asked_and_waited_for_while_its_stream_captures() {
    // SAFETY: the queue is live, and so is all that the test makes itself.
    on(platform::<6, 3>(), 0, |driver, queue| unsafe {
        let (event, hold) = (driver.create_event()?, sim().hold(queue));
        driver.record(event, queue)?;
        sim().begin_capture(queue, CaptureMode::Global);
        assert!(!driver.is_complete(event)?);
        let other = driver.create_queue(Order::InOrder)?;
        driver.wait(other, event)?;
        assert!(!driver.is_idle(other)?);
        drop(hold);
        driver.synchronize_event(event)?;
        assert!(driver.is_complete(event)? && driver.is_idle(other)?);

        // One from within the capture never finishes.
        driver.record(event, queue)?;
        assert!(!driver.is_complete(event)? && driver.synchronize_event(event).is_err());
        assert!(sim().end_capture(queue).is_some());
        driver.destroy_queue(other).and(driver.destroy_event(event))
    });
}

#[test]
fn a_device_that_cannot_wait_for_a_value_waits_in_a_capture_only_for_what_has_finished() {
    // SAFETY: the queue is live, and so is all that the test makes itself.
    on(platform::<6, 3>(), PLAIN, |driver, queue| unsafe {
        let (event, hold) = (driver.create_event()?, sim().hold(queue));
        driver.record(event, queue)?;
        sim().begin_capture(queue, CaptureMode::Global);
        assert!(driver.wait(RawQueue(0), event).is_err());
        drop(hold);
        driver.wait(RawQueue(0), event)?;
        assert!(sim().end_capture(queue).is_some());
        driver.destroy_event(event)
    });
}

#[test]
fn an_event_that_is_recorded_again_is_not_finished_by_its_earlier_record() {
    // SAFETY: the queue is live, and so is all that the test makes itself.
    on(platform::<7, 1>(), 0, |driver, queue| unsafe {
        let (event, other) = (driver.create_event()?, driver.create_queue(Order::InOrder)?);
        let holds = (sim().hold(other), sim().hold(queue));
        // More than one allocation of words holds.
        for _ in 0..600 {
            driver.record(event, other).and(driver.record(event, queue))?;
        }
        sim().begin_capture(queue, CaptureMode::Global);
        drop(holds.0);
        assert!(!driver.is_complete(event)?);
        drop(holds.1);
        assert!(driver.is_complete(event)? && sim().end_capture(queue).is_some());
        driver.destroy_queue(other).and(driver.destroy_event(event))
    });
}

#[test]
fn under_a_limit_a_queue_gets_what_another_freed_before_its_capture() -> streampool_pool::Result<()>
{
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    for finished in [false, true] {
        let device = platform::<7, 1>()?.device(0)?;
        let pool = Pool::builder(&device).limit(SIZE).build()?;
        let (first, second) = (device.create_queue()?, device.create_queue()?);
        let hold = Some(sim().hold(&first)).filter(|_| !finished);
        let use_all = |queue: &Queue| {
            let block = pool.alloc(queue, SIZE)?;
            sim().allocated(queue, block.ptr(), SIZE);
            sim().kernel(queue, block.ptr(), SIZE);
            sim().freed(block.ptr());
            block.free()
        };
        use_all(&first)?;
        let memory = GraphMemory::new(&device);
        let capture = memory.announce(&first)?;
        // SAFETY: the test has only device memory.
        unsafe { sim().begin_capture(&first, CaptureMode::Global) };
        let served = use_all(&second);
        assert!(sim().end_capture(&first).is_some());
        drop((capture, hold));
        served.and(memory.release(&first)).and(device.synchronize())?;
        verdict().unwrap();
    }
    Ok(())
}

#[test]
fn a_thread_that_waits_for_an_event_holds_up_no_other() {
    // SAFETY: the queue is live, and so is all that the test makes itself.
    on(platform::<7, 1>(), 0, |driver, queue| unsafe {
        let (event, hold) = (driver.create_event()?, sim().hold(queue));
        driver.record(event, queue)?;
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| driver.synchronize_event(event));
            std::thread::sleep(std::time::Duration::from_millis(50));
            let asked =
                (driver.is_complete(event), driver.wait(RawQueue(0), event), waiter.is_finished());
            drop(hold);
            assert_eq!(asked, (Ok(false), Ok(()), false));
            waiter.join().unwrap()
        })?;
        driver.destroy_event(event)
    });
}

#[test]
fn pages_are_large_and_aligned_and_leave_from_any_thread() -> streampool_pool::Result<()> {
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    for platform in [platform::<6, 3>()?, platform::<7, 1>()?] {
        // The thread's current device is 0.
        let device = platform.device(1)?;
        let pool = Pool::builder(&device).backing(Backing::Pages).build()?;
        let before = sim().calls(Call::Create);
        let small = pool.alloc_sync(SIZE / 2)?;
        assert_eq!(sim().calls(Call::Create), before + 1);
        assert!(small.ptr().addr().is_multiple_of(SIZE));
        // A pool that may choose gives these pages of several sizes.
        let large = [3, 200, 5, 600, 2].map(|pages| pool.alloc_sync(pages * SIZE));
        let served = large.into_iter().try_for_each(|block| block?.free()).and(small.free());
        let trimmed = device.synchronize().and(pool.trim(0));
        verdict().unwrap();
        served.and(trimmed)?;
        assert_eq!(sim().usage().pages, 0);
    }
    Ok(())
}

#[test]
fn a_graph_is_gone_after_its_last_replay_and_never_after_a_failure() {
    // SAFETY: the queue is live, and so is all that the test makes itself.
    on(platform::<7, 1>(), 0, |driver, queue| unsafe {
        let captures = driver.captures().unwrap();
        let watch = || {
            let (tell, told) = mpsc::channel();
            (captures.on_graph_gone(queue, Box::new(move || tell.send(()).unwrap())), told)
        };
        assert_eq!(captures.capture_id(queue)?, None);
        assert!(watch().0.is_err());
        sim().begin_capture(queue, CaptureMode::Global);
        assert!(captures.capture_id(queue)?.is_some());

        sim().inject(Fault::nth(0).of([Call::OnGraphGone]));
        let (failed, told) = watch();
        assert!(failed.is_err());
        assert_eq!(told.try_recv(), Err(TryRecvError::Disconnected));

        let (attached, told) = watch();
        let graph = sim().end_capture(queue).unwrap();
        let hold = sim().hold(queue);
        graph.replay(queue);
        drop(graph);
        assert_eq!(told.try_recv(), Err(TryRecvError::Empty));
        drop(hold);
        assert_eq!(told.try_recv(), Ok(()));
        attached
    });
}

#[test]
fn graphs_are_not_trusted_before_hip_6_2() {
    // SAFETY: the queue is live, and so is all that the test makes itself.
    on(platform::<6, 1>(), 0, |driver, queue| unsafe {
        let refused = driver.captures().unwrap().on_graph_gone(queue, Box::new(|| ()));
        assert_eq!(refused.unwrap_err().kind, DriverErrorKind::Unsupported);
        Ok(())
    });
}

#[test]
fn a_pool_serves_a_capture_on_a_stream_with_earlier_frees() -> streampool_pool::Result<()> {
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    for (platform, announce) in [
        (platform::<6, 3>()?, true),
        (platform::<6, 3>()?, false),
        (platform::<7, 1>()?, true),
        (platform::<7, 1>()?, false),
    ] {
        let device = platform.device(0)?;
        let (pool, queue) = (Pool::builder(&device).build()?, device.create_queue()?);
        // SAFETY: `queue` outlives every call that takes it.
        let bare = unsafe { On::bare(&device, queue.raw()) };
        let on = if announce { On::queue(&queue) } else { bare };
        let scratch = || {
            let ptr = pool.alloc_raw(on, SIZE)?;
            sim().allocated(queue.raw(), ptr, SIZE);
            sim().kernel(queue.raw(), ptr, SIZE);
            sim().freed(ptr);
            // SAFETY: the block's one kernel is on that queue.
            unsafe { pool.free_raw(on, ptr) }
        };
        scratch()?;
        let memory = GraphMemory::new(&device);
        let capture = announce.then(|| memory.announce(&queue)).transpose()?;
        // SAFETY: the test has only device memory.
        unsafe { sim().begin_capture(queue.raw(), CaptureMode::Global) };
        scratch().and_then(|()| scratch())?;
        let graph = sim().end_capture(queue.raw()).unwrap();
        drop(capture);
        // SAFETY: the graph touches only device memory.
        unsafe { graph.replay(queue.raw()) };
        scratch()?;
        // SAFETY: the graph touches only device memory.
        unsafe { graph.replay(queue.raw()) };
        assert!(pool.stats().graph_owned >= SIZE);

        drop(graph);
        memory.release(on)?;
        device.synchronize()?;
        pool.trim(0)?;
        assert_eq!(pool.stats().reserved, 0);
        verdict().unwrap();
    }
    Ok(())
}
