//! cudarc on pooled memory. Needs an NVIDIA GPU:
//!
//! ```sh
//! cargo test --test cudarc --features cudarc -- --ignored
//! ```

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use streampool::cudarc::{PooledSlice, PooledStream};
use streampool::{Error, Misuse, Pool};

const LEN: usize = 1 << 16;

/// Far longer than the host needs to enqueue the rest of a test.
const DELAY_NS: u64 = 40_000_000;

struct Gpu {
    context: Arc<CudaContext>,
    spin: CudaFunction,
    accumulate: CudaFunction,
    pool: Pool,
    /// A test that waits for the whole device would end another's capture.
    _alone: MutexGuard<'static, ()>,
}

impl Gpu {
    fn new(tracking: bool) -> Self {
        static ALONE: Mutex<()> = Mutex::new(());
        let alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
        let device = streampool::cuda::platform().unwrap().device(0).unwrap();
        let context = CudaContext::new(0).unwrap();
        if !tracking {
            // SAFETY: each test orders the uses of cudarc's own slices by hand.
            unsafe { context.disable_event_tracking() };
        }
        let module = context.load_module(include_str!("conformance/cuda/kernels.ptx").into());
        let [spin, accumulate] = ["spin", "accumulate"]
            .map(|name| module.as_ref().unwrap().load_function(name).unwrap());
        let pool = Pool::builder(&device).build().unwrap();
        Self { context, spin, accumulate, pool, _alone: alone }
    }

    fn wrap(&self, stream: Arc<CudaStream>) -> PooledStream {
        PooledStream::new(stream).unwrap().with_pool(&self.pool).unwrap()
    }

    fn new_stream(&self) -> PooledStream {
        self.wrap(self.context.new_stream().unwrap())
    }

    /// A slice of `byte`s, whose writing has finished.
    fn filled(&self, stream: &PooledStream, byte: u8) -> PooledSlice<u8> {
        let slice = stream.clone_htod(&vec![byte; LEN]).unwrap();
        stream.synchronize().unwrap();
        slice
    }

    /// Keeps `stream` busy. `zero` is a flag that is never set.
    fn delay(&self, stream: &CudaStream, zero: &PooledSlice<u8>) {
        let flag = zero.ptr().addr();
        let one = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the kernel only reads the flag, which outlives it.
        unsafe { stream.launch_builder(&self.spin).arg(&flag).arg(&DELAY_NS).launch(one) }.unwrap();
    }

    fn add(&self, stream: &CudaStream, sum: &mut PooledSlice<u8>, term: &PooledSlice<u8>) {
        let shape = LaunchConfig::for_num_elems(LEN as u32);
        // SAFETY: both have `LEN` bytes.
        unsafe { stream.launch_builder(&self.accumulate).arg(sum).arg(term).launch(shape) }
            .unwrap();
    }

    /// Zeroes whatever the pool gives `stream` next, and then asserts that `copy` is all `byte`.
    #[track_caller]
    fn expect_after_reuse(&self, stream: &PooledStream, copy: &PooledSlice<u8>, byte: u8) {
        let reused: Vec<_> = (0..4).map(|_| stream.alloc_zeros::<u8>(LEN).unwrap()).collect();
        self.context.synchronize().unwrap();
        assert!(stream.clone_dtoh(copy).unwrap() == [byte; LEN], "memory was reused too early");
        drop(reused);
        self.context.check_err().unwrap();
    }
}

/// The peak use of the driver's own pool.
fn driver_pool_peak(context: &CudaContext) -> u64 {
    let (mut pool, mut peak) = (std::ptr::null_mut(), 0u64);
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH;
    // SAFETY: the outputs have the right types.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()).result().unwrap();
        sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut peak).cast()).result().unwrap();
    }
    peak
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn every_kind_of_stream_computes_and_reuses_without_the_drivers_pool() {
    for tracking in [true, false] {
        let gpu = Gpu::new(tracking);
        let context = &gpu.context;
        // SAFETY: nothing is captured.
        let register = |stream| unsafe { PooledStream::registered(stream) };
        let streams = [
            PooledStream::new(context.default_stream()),
            PooledStream::new(context.per_thread_stream()),
            PooledStream::new(context.new_stream().unwrap()),
            register(context.default_stream()),
            register(context.new_stream().unwrap()),
        ];
        for stream in streams {
            let stream = stream.unwrap().with_pool(&gpu.pool).unwrap();
            let mut sum = stream.alloc_zeros::<u8>(LEN).unwrap();
            let mut addresses = Vec::new();
            for term in 1..=10 {
                let term = stream.clone_htod(&vec![term; LEN]).unwrap();
                gpu.add(&stream, &mut sum, &term);
                addresses.push(term.ptr());
            }
            assert!(addresses.iter().all(|&address| address == addresses[0]));
            assert!(stream.clone_dtoh(&stream.clone_dtod(&sum).unwrap()).unwrap() == [55; LEN]);
        }
        assert_eq!((gpu.pool.stats().used, driver_pool_peak(context)), (0, 0));
        // The driver's free would have failed on our pointers, and cudarc would have kept that.
        context.check_err().unwrap();
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn views_go_to_kernels_and_copies() {
    let gpu = Gpu::new(true);
    let stream = gpu.new_stream();
    let terms = stream.clone_htod(&[1u8, 2, 3, 4]).unwrap();
    let mut sums = stream.alloc_zeros::<u8>(4).unwrap();
    stream.memcpy_htod(&[10, 20], &mut sums.slice_mut(1..3)).unwrap();
    let two = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (2, 1, 1), shared_mem_bytes: 0 };
    let (mut to, from) = (sums.slice_mut(2..), terms.slice(..2));
    // SAFETY: both views have two bytes.
    unsafe { stream.launch_builder(&gpu.accumulate).arg(&mut to).arg(&from).launch(two) }.unwrap();
    assert_eq!(stream.clone_dtoh(&sums.slice(1..)).unwrap(), [10, 21, 2]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_free_waits_for_a_kernel_on_another_stream() {
    for tracking in [true, false] {
        let gpu = Gpu::new(tracking);
        let (home, other) = (gpu.new_stream(), gpu.new_stream());
        let [zero, mut sum, term] = [0, 0, 7].map(|byte| gpu.filled(&home, byte));
        if !tracking {
            term.record_use(&other).unwrap();
        }
        gpu.delay(&other, &zero);
        gpu.add(&other, &mut sum, &term);
        drop(term);
        gpu.expect_after_reuse(&home, &sum, 7);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_free_waits_for_a_kernel_on_the_last_stream_after_that_is_dropped() {
    let gpu = Gpu::new(true);
    let (home, other) = (gpu.wrap(gpu.context.default_stream()), gpu.new_stream());
    let [zero, mut sum, term] = [0, 0, 7].map(|byte| gpu.filled(&home, byte));
    gpu.delay(&other, &zero);
    gpu.add(&other, &mut sum, &term);
    drop(other);
    drop(term);
    gpu.expect_after_reuse(&home, &sum, 7);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_free_waits_for_a_copy_that_cudarc_has_forgotten() {
    for (tracking, declared) in [(true, false), (true, true), (false, false), (false, true)] {
        let gpu = Gpu::new(tracking);
        let (home, other) = (gpu.new_stream(), gpu.new_stream());
        let [zero, mut slow, mut quick, source] = [0, 0, 0, 7].map(|byte| gpu.filled(&home, byte));
        if declared {
            source.record_use(&other).unwrap();
        }
        gpu.delay(&other, &zero);
        other.memcpy_dtod(&source.slice(..), &mut slow).unwrap();
        // This takes the place of the slow copy in cudarc's one event for readers.
        home.memcpy_dtod(&source, &mut quick).unwrap();
        drop(source);
        gpu.expect_after_reuse(&home, &slow, 7);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn another_stream_waits_for_the_allocation() {
    for tracking in [true, false] {
        let gpu = Gpu::new(tracking);
        let (home, other) = (gpu.new_stream(), gpu.new_stream());
        let [zero, mut copy, old] = [0, 0, 7].map(|byte| gpu.filled(&home, byte));
        let address = old.ptr();
        gpu.delay(&home, &zero);
        home.memcpy_dtod(&old, &mut copy).unwrap();
        drop(old);
        // SAFETY: it is never read.
        let mut new = unsafe { home.alloc::<u8>(LEN) }.unwrap();
        assert_eq!(new.ptr(), address);
        other.memset_zeros(&mut new).unwrap();
        gpu.expect_after_reuse(&home, &copy, 7);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_per_thread_stream_is_another_stream_on_another_thread() {
    for dropped_there in [true, false] {
        let gpu = &Gpu::new(true);
        let stream = &gpu.wrap(gpu.context.per_thread_stream());
        let [zero, mut sum, term] = [0, 0, 7].map(|byte| gpu.filled(stream, byte));
        thread::scope(|scope| {
            if dropped_there {
                gpu.delay(stream, &zero);
                gpu.add(stream, &mut sum, &term);
                scope.spawn(|| {
                    drop(term);
                    gpu.expect_after_reuse(stream, &sum, 7);
                });
            } else {
                let used = scope.spawn(|| {
                    gpu.delay(stream, &zero);
                    gpu.add(stream, &mut sum, &term);
                    (term, &sum)
                });
                let (term, sum) = used.join().unwrap();
                drop(term);
                gpu.expect_after_reuse(stream, sum, 7);
            }
        });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_graph_keeps_what_was_allocated_in_its_capture() {
    let gpu = Gpu::new(false);
    let stream = gpu.new_stream();
    let [mut sum, term] = [0, 7].map(|byte| gpu.filled(&stream, byte));
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let scratch = stream.clone_dtod(&term).unwrap();
    gpu.add(&stream, &mut sum, &scratch);
    drop(scratch);
    let graph = stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap();
    let later = gpu.filled(&stream, 1);
    (0..3).for_each(|_| graph.launch().unwrap());
    assert!(stream.clone_dtoh(&later).unwrap() == [1; LEN]);
    gpu.expect_after_reuse(&stream, &sum, 21);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn bad_requests_are_errors() {
    let gpu = Gpu::new(true);
    let stream = gpu.new_stream();
    let overflow = stream.alloc_zeros::<u64>(usize::MAX / 4);
    assert!(matches!(overflow, Err(Error::Misuse(Misuse::SizeOverflow(_)))));
    gpu.pool.set_limit(Some(32 << 20)).unwrap();
    assert!(matches!(stream.alloc_zeros::<u32>(16 << 20), Err(Error::OutOfMemory(_))));

    // SAFETY: nothing is captured.
    let per_thread = unsafe { PooledStream::registered(gpu.context.per_thread_stream()) };
    assert!(matches!(per_thread, Err(Error::Misuse(Misuse::PerThreadQueue))));
    let host = streampool::host::platform().unwrap().device(0).unwrap();
    let foreign = stream.with_pool(&Pool::builder(&host).build().unwrap());
    assert!(matches!(foreign, Err(Error::Misuse(Misuse::WrongPlatform { .. }))));

    let empty = stream.alloc_zeros::<f32>(0).unwrap();
    assert!(empty.ptr().is_null() && stream.clone_dtoh(&empty).unwrap().is_empty());
}
