//! Living in a process with other users of CUDA: their contexts, streams and memory, and its exit.

use std::process::Command;
use std::ptr::null_mut;
use std::sync::Mutex;

use cudarc::driver::sys::{CUmem_range_attribute, CUpointer_attribute, CUstreamCaptureMode};
use streampool::backend::{Lack, MemorySpec};
use streampool::{Advice, Backing, Buffer, Destination, DevicePtr, MemoryKind, Pool};

use super::sys::{Current, Gpu, blocking_stream, cu};
use crate::fixture::{Case, Fixture, KIB, MIB, Outcome, cases, needs};
use crate::lane::Kind;
use crate::race::races;

/// Makes this program the child of [`frees_at_exit_succeed`], and names its backing.
const CHILD: &str = "STREAMPOOL_CONFORMANCE_EXIT";

pub fn all() -> Vec<Case> {
    cases![
        the_threads_context_is_left_as_it_was,
        a_legacy_free_follows_blocking_streams for [Kind::Legacy, Kind::BareLegacy],
        a_trim_serves_the_drivers_own_allocator,
        pages_are_fit_for_rdma,
        a_query_describes_only_mapped_memory,
        each_hint_reaches_the_driver,
        frees_at_exit_succeed,
    ]
}

/// The thread's current context and capture mode.
fn thread_state() -> (usize, CUstreamCaptureMode) {
    let (mut context, mut mode) = (null_mut(), CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL);
    cu!(cuCtxGetCurrent(&mut context));
    cu!(cuThreadExchangeStreamCaptureMode(&mut mode));
    cu!(cuThreadExchangeStreamCaptureMode(&mut { mode }));
    (context.addr(), mode)
}

/// A context that is not the primary one. cudarc's name for this call varies with the toolkit.
fn create_context() -> cudarc::driver::sys::CUcontext {
    type Create = unsafe extern "C" fn(*mut cudarc::driver::sys::CUcontext, u32, i32) -> u32;
    let mut context = null_mut();
    // SAFETY: the library is already loaded, and that is the function's type.
    unsafe {
        let library = libloading::Library::new("libcuda.so.1").unwrap();
        assert_eq!(library.get::<Create>("cuCtxCreate_v2").unwrap()(&mut context, 0, 0), 0);
    }
    cu!(cuCtxPopCurrent_v2(&mut context));
    context
}

fn the_threads_context_is_left_as_it_was(t: &Fixture) -> Outcome {
    let exercise = || -> Outcome {
        let (before, pool) = (thread_state(), t.pool()?);
        for kind in [Kind::Registered, Kind::Bare, Kind::Legacy, Kind::PerThread] {
            let lane = t.lane(kind)?;
            let ptr = lane.filled(&pool, 3 * MIB, kind as u8);
            let event = lane.on().record()?;
            t.eventually(|| event.is_complete().unwrap());
            t.expect(ptr, 3 * MIB, kind as u8);
            lane.free(&pool, ptr);
            t.device.synchronize()?;
            assert!(pool.trim(0)? >= 3 * MIB);
            assert_eq!(thread_state(), before, "{kind:?}");
        }
        Ok(())
    };
    assert_eq!(thread_state().0, 0, "an earlier call left a context current");
    exercise()?;
    let foreign = create_context();
    let outcome = {
        let _current = Current::push(foreign);
        exercise()
    };
    cu!(cuCtxDestroy_v2(foreign));
    outcome
}

/// Nothing is ever put on the legacy stream, which is ordered after the read all the same.
fn a_legacy_free_follows_blocking_streams(t: &Fixture, kind: Kind) -> Outcome {
    let (legacy, blocking, [intruder]) = (t.lane(kind)?, blocking_stream(t), t.lanes());
    races(t, |race| {
        let victim = race.victim(&legacy);
        let read = race.read_late(&blocking, victim);
        legacy.free(&race.pool, victim);
        race.finish(read, race.intrude(&intruder))
    })
}

/// The device is really filled here, so that the failures are the driver's.
fn a_trim_serves_the_drivers_own_allocator(t: &Fixture) -> Outcome {
    let (first, second, queue) = (t.pool()?, t.pool()?, t.device.create_queue()?);
    let tenth = t.free_memory() / 10;
    drop(first.alloc(&queue, 9 * tenth)?);
    queue.synchronize()?;
    let half = second.alloc(&queue, 5 * tenth)?;

    let reserved = second.stats().reserved;
    let refusal = second.alloc(&queue, 6 * tenth);
    assert!(matches!(refusal, Err(streampool::Error::OutOfMemory(_))), "{refusal:?}");
    assert!(second.stats().reserved <= reserved, "a failed growth was not rolled back");

    drop(half);
    queue.synchronize()?;
    first.trim(0)?;
    second.trim(0)?;
    t.scratch(9 * tenth);
    Ok(())
}

/// Whether a page that is marked for RDMA can be given access, which fails on some WSL2 drivers.
fn marked_pages_open() -> bool {
    // The words of `CUmemAllocationProp` and `CUmemAccessDesc`, whose fields vary with the toolkit.
    #[repr(align(8))]
    struct Words<const N: usize>([u32; N]);
    let (marked, read_write) = (Words([1, 0, 1, 0, 0, 0, 1 << 8, 0]), Words([1, 0, 3]));
    let (mut page, mut at, size) = (0, 0, 2 * MIB);
    cu!(cuMemCreate(&mut page, size, marked.0.as_ptr().cast(), 0));
    cu!(cuMemAddressReserve(&mut at, size, 0, 0, 0));
    cu!(cuMemMap(at, size, 0, page, 0));
    // SAFETY: the range is mapped, and the list has the driver's layout.
    let status =
        unsafe { cudarc::driver::sys::cuMemSetAccess(at, size, read_write.0.as_ptr().cast(), 1) };
    cu!(cuMemUnmap(at, size));
    cu!(cuMemAddressFree(at, size));
    cu!(cuMemRelease(page));
    status.result().is_ok()
}

fn pages_are_fit_for_rdma(t: &Fixture) -> Outcome {
    use cudarc::driver::sys::CUdevice_attribute::*;
    let (_current, mut supported, mut capable) = (Gpu::get(0).enter(), 0, 0u32);
    let attribute = CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
    cu!(cuDeviceGetAttribute(&mut supported, attribute, 0));
    needs(supported != 0, "the device has no RDMA")?;
    needs(t.backing == Backing::Slabs || marked_pages_open(), "the driver refuses pages for RDMA")?;
    let block = t.pool()?.alloc_sync(4 * MIB)?;
    let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE;
    cu!(cuPointerGetAttribute((&raw mut capable).cast(), attribute, block.ptr().addr() as u64));
    assert_ne!(capable, 0);
    Ok(())
}

/// Pages lie in a reservation that is far larger, and mostly unmapped.
fn a_query_describes_only_mapped_memory(t: &Fixture) -> Outcome {
    let (pool, natives) = (t.pool()?, t.driver().natives().unwrap());
    let buffer = pool.alloc_sync(MIB)?;
    let block = natives.query(buffer.ptr())?.unwrap();
    assert!((block.base..block.base.offset(block.size)).contains(&buffer.ptr()), "{block:?}");
    assert!(block.size <= pool.stats().reserved, "{block:?}");
    Ok(())
}

fn each_hint_reaches_the_driver(t: &Fixture) -> Outcome {
    use CUmem_range_attribute::{
        CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY as ACCESSED_BY,
        CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION as PREFETCHED,
        CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION as PREFERRED,
        CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY as READ_MOSTLY,
    };
    const SIZE: usize = 64 * KIB;
    const DEVICE: i32 = 0;
    const HOST: i32 = -1;
    const NOBODY: i32 = -2;
    let (hints, natives) = (t.driver().hints().unwrap(), t.driver().natives().unwrap());
    needs(hints.lacks_prefetch(Destination::Device).is_none(), "no concurrent managed access")?;
    let ptr = t.driver().provider(MemorySpec::new(MemoryKind::Shared))?.alloc(SIZE)?;
    let [lane] = t.lanes();
    let read = |attribute| {
        let (_current, mut value) = (Gpu::get(0).enter(), 0i32);
        cu!(cuMemRangeGetAttribute((&raw mut value).cast(), 4, attribute, ptr.addr() as u64, SIZE));
        value
    };
    let effects = [
        (Advice::SET_READ_MOSTLY, READ_MOSTLY, 1),
        (Advice::CLEAR_READ_MOSTLY, READ_MOSTLY, 0),
        (Advice::SET_PREFERRED_LOCATION, PREFERRED, DEVICE),
        (Advice::CLEAR_PREFERRED_LOCATION, PREFERRED, NOBODY),
        (Advice::SET_PREFERRED_LOCATION_HOST, PREFERRED, HOST),
        (Advice::CLEAR_PREFERRED_LOCATION_HOST, PREFERRED, NOBODY),
        (Advice::SET_ACCESSED_BY_DEVICE, ACCESSED_BY, DEVICE),
        (Advice::CLEAR_ACCESSED_BY_DEVICE, ACCESSED_BY, NOBODY),
        (Advice::SET_ACCESSED_BY_HOST, ACCESSED_BY, HOST),
        (Advice::CLEAR_ACCESSED_BY_HOST, ACCESSED_BY, NOBODY),
    ];
    for flag in Advice::all().difference(Advice::DEFAULT) {
        let Some(&(_, attribute, value)) = effects.iter().find(|effect| effect.0 == flag) else {
            assert_eq!(hints.lacks_advice(flag), Some(Lack::Backend));
            continue;
        };
        assert_eq!(hints.lacks_advice(flag), None);
        // SAFETY: the queue is live, and the range is managed.
        unsafe { hints.advise(lane.raw, ptr, SIZE, flag) }?;
        assert_eq!(read(attribute), value, "{flag:?}");
    }
    for (to, location) in [(Destination::Device, DEVICE), (Destination::Host, HOST)] {
        // SAFETY: as above.
        unsafe { hints.prefetch(lane.raw, ptr, SIZE, to) }?;
        lane.synchronize();
        assert_eq!(read(PREFETCHED), location);
    }

    let block = natives.query(ptr.offset(1))?.unwrap();
    assert_eq!((block.base, block.size, block.kind), (ptr, SIZE, MemoryKind::Shared));
    // SAFETY: the allocation is ours, and idle.
    unsafe { natives.free(block) }?;
    assert_eq!(natives.query(ptr)?, None);
    assert_eq!(natives.query(DevicePtr::NULL)?, None);
    Ok(())
}

fn frees_at_exit_succeed(t: &Fixture) -> Outcome {
    let mut child = Command::new(std::env::current_exe()?);
    let output = child.env(CHILD, format!("{:?}", t.backing)).output()?;
    assert!(output.status.success() && output.stdout == b"freed\n", "{output:?}");
    Ok(())
}

/// Exits with live and pending blocks, and frees them after the driver has shut down.
pub fn run_if_child() {
    static LEFT: Mutex<Vec<Buffer>> = Mutex::new(Vec::new());
    extern "C" fn free_all() {
        LEFT.lock().unwrap().drain(..).for_each(|block| block.free().unwrap());
        println!("freed");
    }

    let Ok(backing) = std::env::var(CHILD) else { return };
    let backing = if backing == "Pages" { Backing::Pages } else { Backing::Slabs };
    // SAFETY: the handler lives as long as the program. It runs after the driver's own handlers,
    // which are registered later.
    assert_eq!(unsafe { libc::atexit(free_all) }, 0);
    let device = streampool::cuda::platform().unwrap().device(0).unwrap();
    let pool = Pool::builder(&device).backing(backing).build().unwrap();
    for options in [true, false].map(|late| streampool::QueueOptions::new().late_fences(late)) {
        let queue = device.create_queue_with(options).unwrap();
        pool.alloc(&queue, 8 * MIB).unwrap().fill(1).unwrap();
        LEFT.lock().unwrap().push(pool.alloc(&queue, KIB).unwrap());
    }
    LEFT.lock().unwrap().push(pool.alloc_sync(8 * MIB).unwrap());
    drop(pool);
    std::process::exit(0);
}
