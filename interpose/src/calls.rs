//! The list of the calls that are replaced.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::ipc::IpcHandle;
use crate::mempools::PoolProperties;
use crate::status::Outcome;
use crate::streams::per_thread;
use crate::{
    captures, contexts, driver, ipc, lookup, mempools, ordered, plain, pointers, room, streams,
};

/// Gives `$macro` each call: its symbol in the driver, the CUDA version that brought it, its
/// arguments, and what is done in its place. Handles and device addresses are `usize`.
#[macro_export]
macro_rules! with_calls {
    ($macro:ident) => { $macro! {
        cuInit 2000 (flags: c_uint) => driver::cuInit(flags);
        cuGetProcAddress 11030 (name: *const c_char, found: *mut usize, version: c_int, flags: u64)
            => driver::cuGetProcAddress(name, found, version, flags)
                .map(|()| lookup::replace_entry_point(name, found, version, flags));
        cuGetProcAddress_v2 12000
            (name: *const c_char, found: *mut usize, version: c_int, flags: u64, why: *mut c_uint)
            => driver::cuGetProcAddress_v2(name, found, version, flags, why)
                .map(|()| lookup::replace_entry_point(name, found, version, flags));

        cuMemAlloc_v2 3020 (ptr: *mut usize, size: usize) => plain::alloc(ptr, size);
        cuMemAllocPitch_v2 3020
            (ptr: *mut usize, pitch: *mut usize, width: usize, height: usize, element: c_uint)
            => plain::alloc_pitched(ptr, pitch, width, height, element);
        cuMemFree_v2 3020 (ptr: usize) => plain::free(ptr);
        cuMemHostAlloc 2020 (ptr: *mut usize, size: usize, flags: c_uint)
            => plain::alloc_pinned(ptr, size, flags, || driver::cuMemHostAlloc(ptr, size, flags));
        cuMemAllocHost_v2 3020 (ptr: *mut usize, size: usize)
            => plain::alloc_pinned(ptr, size, 0, || driver::cuMemAllocHost_v2(ptr, size));
        cuMemFreeHost 2000 (ptr: usize) => plain::free_pinned(ptr);

        cuMemAllocAsync 11020 (ptr: *mut usize, size: usize, stream: usize)
            => ordered::alloc(ptr, size, None, stream);
        cuMemAllocAsync_ptsz 11020 (ptr: *mut usize, size: usize, stream: usize)
            => ordered::alloc(ptr, size, None, per_thread(stream));
        cuMemAllocFromPoolAsync 11020 (ptr: *mut usize, size: usize, pool: usize, stream: usize)
            => ordered::alloc(ptr, size, Some(pool), stream);
        cuMemAllocFromPoolAsync_ptsz 11020 (ptr: *mut usize, size: usize, pool: usize, stream: usize)
            => ordered::alloc(ptr, size, Some(pool), per_thread(stream));
        cuMemFreeAsync 11020 (ptr: usize, stream: usize) => ordered::free(ptr, stream);
        cuMemFreeAsync_ptsz 11020 (ptr: usize, stream: usize)
            => ordered::free(ptr, per_thread(stream));

        cuMemPoolCreate 11020 (pool: *mut usize, properties: *const PoolProperties)
            => mempools::create(pool, properties);
        cuMemPoolDestroy 11020 (pool: usize) => mempools::destroy(pool);
        cuMemPoolGetAttribute 11020 (pool: usize, attribute: c_uint, value: *mut c_void)
            => mempools::attribute(pool, attribute, value);
        cuMemPoolSetAttribute 11020 (pool: usize, attribute: c_uint, value: *mut c_void)
            => mempools::set_attribute(pool, attribute, value);
        cuMemPoolSetAccess 11020 (pool: usize, list: *const [c_int; 3], count: usize)
            => mempools::set_access(pool, list, count);
        cuMemPoolTrimTo 11020 (pool: usize, keep: usize) => mempools::trim(pool, keep);
        cuDeviceSetMemPool 11020 (device: c_int, pool: usize)
            => driver::cuDeviceSetMemPool(device, pool).map(|()| streams::forget_routes());
        cuMemSetMemPool 13000 (location: *const c_void, kind: c_uint, pool: usize)
            => driver::cuMemSetMemPool(location, kind, pool).map(|()| streams::forget_routes());

        cuStreamCreate 2000 (stream: *mut usize, flags: c_uint)
            => driver::cuStreamCreate(stream, flags).map(|()| streams::created(*stream));
        cuStreamCreateWithPriority 5050 (stream: *mut usize, flags: c_uint, priority: c_int)
            => driver::cuStreamCreateWithPriority(stream, flags, priority)
                .map(|()| streams::created(*stream));
        cuStreamDestroy_v2 4000 (stream: usize) => streams::destroy(stream);
        cuStreamDestroy 2000 (stream: usize) => streams::destroy(stream);

        cuStreamBeginCapture 10000 (stream: usize)
            => captures::begin(stream, || driver::cuStreamBeginCapture(stream));
        cuStreamBeginCapture_ptsz 10000 (stream: usize)
            => captures::begin(per_thread(stream), || {
                driver::cuStreamBeginCapture(per_thread(stream))
            });
        cuStreamBeginCapture_v2 10010 (stream: usize, mode: c_uint)
            => captures::begin(stream, || driver::cuStreamBeginCapture_v2(stream, mode));
        cuStreamBeginCapture_v2_ptsz 10010 (stream: usize, mode: c_uint)
            => captures::begin(per_thread(stream), || {
                driver::cuStreamBeginCapture_v2(per_thread(stream), mode)
            });
        cuStreamBeginCaptureToGraph 12030
            (stream: usize, graph: usize, nodes: usize, edges: usize, count: usize, mode: c_uint)
            => captures::begin(stream, || {
                driver::cuStreamBeginCaptureToGraph(stream, graph, nodes, edges, count, mode)
            });
        cuStreamBeginCaptureToGraph_ptsz 12030
            (stream: usize, graph: usize, nodes: usize, edges: usize, count: usize, mode: c_uint)
            => captures::begin(per_thread(stream), || {
                let stream = per_thread(stream);
                driver::cuStreamBeginCaptureToGraph(stream, graph, nodes, edges, count, mode)
            });
        cuStreamEndCapture 10000 (stream: usize, graph: *mut usize) => captures::end(stream, graph);
        cuStreamEndCapture_ptsz 10000 (stream: usize, graph: *mut usize)
            => captures::end(per_thread(stream), graph);

        cuMemGetAddressRange_v2 3020 (base: *mut usize, size: *mut usize, ptr: usize)
            => pointers::range(base, size, ptr);
        cuPointerGetAttribute 4000 (value: *mut c_void, attribute: c_uint, ptr: usize)
            => pointers::attribute(value, attribute, ptr);
        cuPointerGetAttributes 7000
            (count: c_uint, attributes: *const c_uint, values: *const *mut c_void, ptr: usize)
            => pointers::attributes(count, attributes, values, ptr);
        cuPointerSetAttribute 6000 (value: *const c_void, attribute: c_uint, ptr: usize)
            => pointers::set_attribute(value, attribute, ptr);
        cuMemHostGetFlags 2030 (flags: *mut c_uint, ptr: usize) => pointers::host_flags(flags, ptr);
        cuMemHostUnregister 4000 (ptr: usize) => pointers::unregister(ptr);
        cuMemRetainAllocationHandle 11000 (page: *mut u64, ptr: usize)
            => pointers::retain_page(page, ptr);

        cuIpcGetMemHandle 4010 (handle: *mut IpcHandle, ptr: usize) => ipc::export(handle, ptr);
        cuIpcOpenMemHandle 4010 (ptr: *mut usize, handle: IpcHandle, flags: c_uint)
            => ipc::open(ptr, handle, flags, || driver::cuIpcOpenMemHandle(ptr, handle, flags));
        cuIpcOpenMemHandle_v2 11000 (ptr: *mut usize, handle: IpcHandle, flags: c_uint)
            => ipc::open(ptr, handle, flags, || driver::cuIpcOpenMemHandle_v2(ptr, handle, flags));
        cuIpcCloseMemHandle 4010 (ptr: usize) => ipc::close(ptr);

        cuCtxEnablePeerAccess 4000 (owner: usize, flags: c_uint)
            => contexts::enable_peer(owner, flags);
        cuCtxDestroy_v2 4000 (context: usize) => contexts::destroy(context);
        cuDevicePrimaryCtxReset 7000 (device: c_int)
            => contexts::reset(device).and_then(|()| driver::cuDevicePrimaryCtxReset(device));
        cuDevicePrimaryCtxReset_v2 11000 (device: c_int)
            => contexts::reset(device).and_then(|()| driver::cuDevicePrimaryCtxReset_v2(device));

        cuMemGetInfo_v2 3020 (free: *mut usize, total: *mut usize) => room::info(free, total);
        cuMemAllocManaged 6000 (ptr: *mut usize, size: usize, flags: c_uint)
            => room::making_room(|| driver::cuMemAllocManaged(ptr, size, flags));
        cuMemCreate 10020 (page: *mut u64, size: usize, properties: usize, flags: u64)
            => room::making_room(|| driver::cuMemCreate(page, size, properties, flags));
        cuArrayCreate_v2 3020 (array: *mut usize, shape: usize)
            => room::making_room(|| driver::cuArrayCreate_v2(array, shape));
        cuArray3DCreate_v2 3020 (array: *mut usize, shape: usize)
            => room::making_room(|| driver::cuArray3DCreate_v2(array, shape));
        cuMipmappedArrayCreate 5000 (array: *mut usize, shape: usize, levels: c_uint)
            => room::making_room(|| driver::cuMipmappedArrayCreate(array, shape, levels));
        cuGraphLaunch 10000 (graph: usize, stream: usize)
            => room::making_room(|| driver::cuGraphLaunch(graph, stream));
        cuGraphLaunch_ptsz 10000 (graph: usize, stream: usize)
            => room::making_room(|| driver::cuGraphLaunch(graph, per_thread(stream)));
    } };
}

/// One version of one call.
pub(crate) struct Call {
    /// With a zero byte at its end.
    pub symbol: &'static str,
    pub since: c_int,
    pub replacement: unsafe extern "C" fn(),
}

impl Call {
    pub fn named(symbol: &[u8]) -> Option<&'static Self> {
        CALLS.iter().find(|call| call.symbol.as_bytes().strip_suffix(b"\0") == Some(symbol))
    }

    /// Its name with no version, as `cuGetProcAddress` takes it.
    pub fn name(&self) -> &'static str {
        self.symbol.split(['_', '\0']).next().unwrap_or_default()
    }

    /// Whether the null stream means the thread's own in it.
    pub fn is_per_thread(&self) -> bool {
        self.symbol.ends_with("_ptsz\0")
    }
}

/// A forked child cannot use the driver, which says so. Our locks may be held for good in it.
static FORKED: AtomicBool = AtomicBool::new(false);

/// Call this before taking any lock.
pub(crate) fn watch_for_forks() {
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
    }
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.swap(true, Relaxed) {
        // SAFETY: the handler only stores a flag.
        assert_eq!(unsafe { libc::pthread_atfork(None, None, Some(in_child)) }, 0);
    }
}

macro_rules! define {
    ($($symbol:ident $since:literal ($($arg:ident: $type:ty),*) => $body:expr;)*) => {
        pub(crate) static CALLS: &[Call] = &[$({
            unsafe extern "C" fn replacement($($arg: $type),*) -> c_uint {
                let outcome: Outcome =
                    if FORKED.load(Relaxed) { driver::$symbol($($arg),*) } else { $body };
                outcome.err().unwrap_or(0)
            }
            type Function = unsafe extern "C" fn($($type),*) -> c_uint;
            Call {
                symbol: concat!(stringify!($symbol), "\0"),
                since: $since,
                // SAFETY: it is called only as what it is.
                replacement: unsafe {
                    std::mem::transmute::<Function, unsafe extern "C" fn()>(replacement)
                },
            }
        }),*];
    };
}

with_calls!(define);
