//! Calling whichever driver is on the library path. Nothing here comes from the back end.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

pub use cudarc::driver::sys::CUresult::{self, *};
use libloading::Library;

pub const MIB: usize = 1 << 20;
pub const PAGE: usize = 2 * MIB;
pub const NON_BLOCKING: u32 = 1;
pub const GLOBAL: u32 = 0;
pub const THREAD_LOCAL: u32 = 1;
pub const RELAXED: u32 = 2;
const PATIENCE: Duration = Duration::from_secs(10);

/// Calls a function of up to six arguments, each of which is passed in a register.
pub fn call(name: &str, arguments: &[usize]) -> CUresult {
    type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> CUresult;
    // SAFETY: the driver is safe to load.
    static DRIVER: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());
    let [a, b, c, d, e, f] = std::array::from_fn(|at| *arguments.get(at).unwrap_or(&0));
    // SAFETY: a function ignores the registers that it has no argument for. The tests pass valid
    // outputs, and memory that outlives its work.
    unsafe { DRIVER.get::<Function>(name).unwrap()(a, b, c, d, e, f) }
}

/// Gives the status of a call.
macro_rules! status {
    ($name:ident($($argument:expr),*)) => {
        $crate::calls::call(stringify!($name), &[$($argument as usize),*])
    };
}

/// Makes a call that must succeed, or give the status after `=>`.
macro_rules! cu {
    ($name:ident $arguments:tt) => { cu!($name $arguments => CUDA_SUCCESS) };
    ($name:ident $arguments:tt => $expected:expr) => {
        assert_eq!($crate::calls::status!($name $arguments), $expected, stringify!($name))
    };
}

/// Makes a call that must succeed, and gives what it writes to its first argument.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut value = 0usize;
        cu!($name(&raw mut value $(, $argument)*));
        value
    }};
}
pub(crate) use {cu, get, status};

/// Starts the driver, and makes a device's primary context current.
pub fn enter(device: usize) -> usize {
    cu!(cuInit(0));
    let context = get!(cuDevicePrimaryCtxRetain(device));
    cu!(cuCtxSetCurrent(context));
    context
}

pub fn new_stream() -> usize {
    get!(cuStreamCreate(NON_BLOCKING))
}

/// A new event, recorded on a stream.
pub fn mark(stream: usize) -> usize {
    let event = get!(cuEventCreate(2));
    cu!(cuEventRecord(event, stream));
    event
}

pub fn free_memory() -> usize {
    let mut total = 0usize;
    get!(cuMemGetInfo_v2(&raw mut total))
}

pub fn fill(ptr: usize, byte: u8, len: usize) {
    cu!(cuMemsetD8Async(ptr, byte, len, 0));
    cu!(cuStreamSynchronize(0));
}

pub fn byte_at(ptr: usize) -> u8 {
    let mut byte = 0u8;
    cu!(cuMemcpyDtoH_v2(&raw mut byte, ptr, 1));
    byte
}

pub fn attribute(name: cudarc::driver::sys::CUpointer_attribute, ptr: usize) -> usize {
    get!(cuPointerGetAttribute(name, ptr))
}

/// A stream that waits until this is dropped.
pub struct Hold(&'static AtomicU32);

impl Hold {
    pub fn new(stream: usize) -> Self {
        // All at once, since pinning more might wait for a stream that is held.
        static WORDS: LazyLock<usize> = LazyLock::new(|| get!(cuMemHostAlloc(4096, 3)));
        static USED: AtomicUsize = AtomicUsize::new(0);
        // SAFETY: no test has a thousand holds, and the memory is never freed.
        let word = unsafe { AtomicU32::from_ptr((*WORDS + 4 * USED.fetch_add(1, SeqCst)) as _) };
        word.store(0, SeqCst);
        cu!(cuStreamWaitValue32_v2(stream, word.as_ptr(), 1, 0));
        // A call that waits when it should not must fail the test, and not hang it.
        std::thread::spawn(|| {
            std::thread::sleep(PATIENCE);
            if word.swap(1, SeqCst) == 0 {
                eprintln!("the host waited for a held stream");
                std::process::abort();
            }
        });
        Self(word)
    }

    /// Checks that `call` returns only after the stream has been let go.
    pub fn blocks(self, call: impl FnOnce()) {
        let word = self.0;
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(50));
            drop(self);
        });
        call();
        assert_eq!(word.load(SeqCst), 1, "the call did not wait");
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.store(1, SeqCst);
    }
}

#[track_caller]
pub fn eventually(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// `CUmemAllocationProp`, as words: its type, handle types, location, and flags.
#[derive(Clone, Copy)]
#[repr(align(8))]
pub struct Properties(pub [u32; 8]);

impl Properties {
    pub const HOST: Self = Self([1, 0, 3, 0, 0, 0, 0, 0]);

    pub fn device(ordinal: usize) -> Self {
        Self([1, 0, 1, ordinal as u32, 0, 0, 0, 0])
    }

    pub fn exportable(mut self) -> Self {
        self.0[1] = 1;
        self
    }

    pub fn rdma_capable(mut self) -> Self {
        self.0[6] = 1 << 8;
        self
    }

    pub fn create(self, size: usize) -> usize {
        get!(cuMemCreate(size, self.0.as_ptr(), 0))
    }
}

/// Maps pages of one size side by side in a new reservation, with no access.
pub fn map(pages: &[usize]) -> usize {
    let base = get!(cuMemAddressReserve(8 * PAGE, 0, 0, 0));
    for (index, &page) in pages.iter().enumerate() {
        cu!(cuMemMap(base + index * PAGE, PAGE, 0, page, 0));
    }
    base
}

/// Lets a device read and write a range.
pub fn grant(ptr: usize, size: usize, device: usize) -> CUresult {
    let access = [1, device as u32, 3];
    status!(cuMemSetAccess(ptr, size, access.as_ptr(), 1))
}

pub fn map_and_grant(pages: &[usize], device: usize) -> usize {
    let base = map(pages);
    assert_eq!(grant(base, pages.len() * PAGE, device), CUDA_SUCCESS);
    base
}

/// A green context with all of a device's multiprocessors, and a stream in it.
pub fn green_stream(device: usize) -> (usize, usize) {
    let (mut resource, multiprocessors, default_stream) = ([0u64; 128], 1, 1);
    cu!(cuDeviceGetDevResource(device, resource.as_mut_ptr(), multiprocessors));
    let description = get!(cuDevResourceGenerateDesc(resource.as_ptr(), 1));
    let green = get!(cuGreenCtxCreate(description, device, default_stream));
    (green, get!(cuGreenCtxStreamCreate(green, NON_BLOCKING, 0)))
}

/// Checks that the rig has reported the rule that a test broke on purpose.
#[track_caller]
pub fn was_found(rule: &str) {
    if streampool_cuda_rig::is_active() {
        let found = streampool_cuda_rig::take_findings().expect_err("nothing was found");
        assert!(found.contains(rule), "{found}");
    }
}
