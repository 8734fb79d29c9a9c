//! Kernels and graphs, straight through the driver.

use std::ffi::{CString, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use cudarc::driver::sys::{self, CUgraphNodeType, CUstream, CUstreamCaptureMode};
use streampool::DevicePtr;
use streampool::backend::RawQueue;

use crate::fixture::{Fixture, PATIENCE};
use crate::lane::Lane;
use crate::rigs::Release;

/// Calls the driver, which must succeed.
macro_rules! cu {
    ($call:ident($($argument:expr),* $(,)?)) => {{
        // SAFETY: the cases pass live handles, and outputs of the right types.
        let status = unsafe { cudarc::driver::sys::$call($($argument),*) };
        assert_eq!(status, cudarc::driver::sys::CUresult::CUDA_SUCCESS, stringify!($call));
    }};
}
pub(crate) use cu;

/// The most holds in one run; each has a flag of its own.
const FLAGS: usize = 1 << 14;

pub fn stream(queue: RawQueue) -> CUstream {
    with_exposed_provenance_mut(queue.0)
}

/// A stream that is implicitly ordered with the legacy stream.
pub fn blocking_stream(t: &Fixture) -> Lane {
    let (_current, mut stream) = (Gpu::get(0).enter(), null_mut());
    cu!(cuStreamCreate(&mut stream, 0));
    Lane::adopt(&t.device, RawQueue(stream.expose_provenance()))
}

/// One device's primary context, and our kernels in it.
pub struct Gpu {
    context: usize,
    /// `spin` and `accumulate`. The CUDA rig runs no kernels.
    kernels: Option<[usize; 2]>,
    flags: &'static [AtomicU32],
    next_flag: AtomicUsize,
}

impl Gpu {
    pub fn get(ordinal: usize) -> &'static Self {
        static LOADED: Mutex<Vec<(usize, &Gpu)>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap();
        if let Some(&(_, gpu)) = loaded.iter().find(|(known, _)| *known == ordinal) {
            return gpu;
        }
        let gpu = Box::leak(Box::new(Self::load(ordinal)));
        loaded.push((ordinal, gpu));
        gpu
    }

    fn load(ordinal: usize) -> Self {
        let (mut device, mut context) = (0, null_mut());
        let mut flags = null_mut();
        cu!(cuDeviceGet(&mut device, ordinal as i32));
        cu!(cuDevicePrimaryCtxRetain(&mut context, device));
        let _current = Current::push(context);
        let kernels = (!streampool_cuda_rig::is_active()).then(Self::load_kernels);
        cu!(cuMemHostAlloc(&mut flags, FLAGS * 4, sys::CU_MEMHOSTALLOC_DEVICEMAP));
        // The driver can wait for the device when it first needs more streams, so get that over.
        let mut streams = [null_mut(); 64];
        streams.iter_mut().for_each(|stream| cu!(cuStreamCreate(stream, 1)));
        streams.into_iter().for_each(|stream| cu!(cuStreamDestroy_v2(stream)));
        // SAFETY: the memory is this large, is zeroed first, and is never freed.
        let flags = unsafe {
            flags.cast::<u32>().write_bytes(0, FLAGS);
            std::slice::from_raw_parts(flags.cast(), FLAGS)
        };
        Self { context: context.expose_provenance(), kernels, flags, next_flag: 0.into() }
    }

    fn load_kernels() -> [usize; 2] {
        let (mut module, ptx) = (null_mut(), CString::new(include_str!("kernels.ptx")).unwrap());
        cu!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()));
        [c"spin", c"accumulate"].map(|name| {
            let mut function = null_mut();
            cu!(cuModuleGetFunction(&mut function, module, name.as_ptr()));
            function.expose_provenance()
        })
    }

    pub fn runs_kernels(&self) -> bool {
        self.kernels.is_some()
    }

    /// Makes the primary context current for a while. Cases otherwise run with none.
    pub fn enter(&self) -> Current {
        Current::push(with_exposed_provenance_mut(self.context))
    }

    fn launch(&self, kernel: usize, queue: RawQueue, shape: (u32, u32), mut arguments: [u64; 2]) {
        let (_current, kernel) = (self.enter(), with_exposed_provenance_mut(kernel));
        let mut list = arguments.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        let ((blocks, threads), list) = (shape, list.as_mut_ptr());
        cu!(cuLaunchKernel(
            kernel,
            blocks,
            1,
            1,
            threads,
            1,
            1,
            0,
            stream(queue),
            list,
            null_mut()
        ));
    }

    /// The kernel gives up by itself, so that a crash cannot leave the GPU spinning.
    pub fn spin(&self, queue: RawQueue) -> Release {
        let flag = &self.flags[self.next_flag.fetch_add(1, Ordering::Relaxed)];
        let (word, limit) = (flag.as_ptr().addr() as u64, 2 * PATIENCE.as_nanos() as u64);
        if let Some([spin, _]) = self.kernels {
            self.launch(spin, queue, (1, 1), [word, limit]);
        } else {
            let _current = self.enter();
            cu!(cuStreamWaitValue32_v2(stream(queue), word, 1, 0));
        }
        Box::new(|| flag.store(1, Ordering::SeqCst))
    }

    /// Enqueues `dst[i] += src[i]` over `len` bytes, a multiple of 256. With no kernels it is a
    /// copy, which touches the same memory.
    pub fn accumulate(&self, queue: RawQueue, dst: DevicePtr, src: DevicePtr, len: usize) {
        let [dst, src] = [dst, src].map(|ptr| ptr.addr() as u64);
        if let Some([_, accumulate]) = self.kernels {
            self.launch(accumulate, queue, (len as u32 / 256, 256), [dst, src]);
        } else {
            let _current = self.enter();
            cu!(cuMemcpyAsync(dst, src, len, stream(queue)));
        }
    }
}

/// Pops a context when dropped.
pub struct Current(());

impl Current {
    pub fn push(context: sys::CUcontext) -> Self {
        cu!(cuCtxPushCurrent_v2(context));
        Self(())
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        cu!(cuCtxPopCurrent_v2(&mut null_mut()));
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Mode {
    Global,
    ThreadLocal,
    Relaxed,
}

/// An executable graph of device 0.
pub struct Graph(sys::CUgraphExec);

impl Graph {
    /// Captures what `body` enqueues. The capture must stay valid, and have no memory nodes.
    pub fn capture<T>(queue: RawQueue, mode: Mode, body: impl FnOnce() -> T) -> (Self, T) {
        let mode = match mode {
            Mode::Global => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            Mode::ThreadLocal => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            Mode::Relaxed => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        };
        let (_current, mut graph, mut executable) = (Gpu::get(0).enter(), null_mut(), null_mut());
        cu!(cuStreamBeginCapture_v2(stream(queue), mode));
        // A capture that was left open would fail every later case.
        let value = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        // SAFETY: the stream is live.
        let status = unsafe { sys::cuStreamEndCapture(stream(queue), &mut graph) };
        let value = value.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        assert_eq!(status, sys::CUresult::CUDA_SUCCESS, "the capture did not survive");

        let mut count = 0;
        cu!(cuGraphGetNodes(graph, null_mut(), &mut count));
        assert!(count > 0, "nothing was captured");
        let mut nodes = vec![null_mut(); count];
        cu!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count));
        for node in nodes {
            use CUgraphNodeType::*;
            let mut kind = CU_GRAPH_NODE_TYPE_EMPTY;
            cu!(cuGraphNodeGetType(node, &mut kind));
            let work =
                [CU_GRAPH_NODE_TYPE_KERNEL, CU_GRAPH_NODE_TYPE_MEMCPY, CU_GRAPH_NODE_TYPE_MEMSET];
            assert!(work.contains(&kind), "the graph has a {kind:?}");
        }
        cu!(cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        cu!(cuGraphDestroy(graph));
        (Self(executable), value)
    }

    pub fn launch(&self, queue: RawQueue) {
        let _current = Gpu::get(0).enter();
        cu!(cuGraphLaunch(self.0, stream(queue)));
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _current = Gpu::get(0).enter();
        cu!(cuGraphExecDestroy(self.0));
    }
}
