//! CUDA kernels that write and check every byte of a block.
//!
//! Unlike a fill, their pattern depends on the offset, so a page at the wrong place shows too.

use std::ffi::{CStr, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};

use cudarc::driver::sys::{self, CUresult};
use streampool::backend::{DriverError, DriverErrorKind};
use streampool::{Backend, Device, DevicePtr, Queue, Result};

use super::lane::Block;

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
const THREADS: usize = 256;
/// Few enough that other queues' kernels run beside a long one.
const MOST_GROUPS: usize = 256;

/// The bytes of what a check found, which stay zero if all was well.
pub(super) const VERDICT: usize = size_of::<u64>();

macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}

fn check(call: &'static str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    Err(DriverError::new(DriverErrorKind::Other, call, status as i64, format!("{status:?}")).into())
}

/// The kernels in one device's context. They are never unloaded, since that waits for the device.
#[derive(Clone, Copy)]
pub(super) struct Kernels {
    context: usize,
    write: usize,
    check: usize,
}

impl Kernels {
    /// `None` unless the device is CUDA's.
    pub(super) fn load(device: &Device) -> Result<Option<Self>> {
        if Backend::Cuda.name() != device.platform().name() {
            return Ok(None);
        }
        let context = device.native_context()?.raw();
        within(context, || {
            let mut module = null_mut();
            // SAFETY: the text ends with a zero.
            unsafe { call!(cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
            let function = |name: &CStr| {
                let mut function = null_mut();
                // SAFETY: the module is loaded.
                unsafe { call!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }
                    .map(|()| function.expose_provenance())
            };
            let (write, check) = (function(c"write_block")?, function(c"check_block")?);
            Ok(Some(Self { context, write, check }))
        })
    }

    /// Enqueues writing the block's pattern.
    ///
    /// # Safety
    ///
    /// The queue is of this device, and nothing else touches the block when the kernel runs.
    pub(super) unsafe fn write(&self, queue: &Queue, block: Block) -> Result<()> {
        // SAFETY: as the caller promises. This kernel takes no verdict.
        unsafe { self.launch(self.write, queue, block, DevicePtr::NULL) }
    }

    /// Enqueues comparing the block with its pattern.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write), and `verdict` is an aligned word that the queue may write.
    pub(super) unsafe fn check(
        &self,
        queue: &Queue,
        block: Block,
        verdict: DevicePtr,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.launch(self.check, queue, block, verdict) }
    }

    /// # Safety
    ///
    /// As for the kernel's own method.
    unsafe fn launch(
        &self,
        kernel: usize,
        queue: &Queue,
        block: Block,
        verdict: DevicePtr,
    ) -> Result<()> {
        let mut values =
            [block.ptr.addr() as u64, block.len as u64, block.tag, verdict.addr() as u64];
        let mut list = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        let (kernel, list) = (with_exposed_provenance_mut(kernel), list.as_mut_ptr());
        let stream = with_exposed_provenance_mut(queue.raw().0);
        let (groups, threads) =
            (block.len.div_ceil(THREADS).min(MOST_GROUPS) as u32, THREADS as u32);
        // SAFETY: the arguments are the kernel's, and the caller vouches for the memory.
        within(self.context, || unsafe {
            call!(cuLaunchKernel(kernel, groups, 1, 1, threads, 1, 1, 0, stream, list, null_mut()))
        })
    }
}

/// Has the context current only for `work`, so that the pool's calls go on running with none.
fn within<T>(context: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the back end never releases its contexts.
    unsafe { call!(cuCtxPushCurrent_v2(with_exposed_provenance_mut(context))) }?;
    let result = work();
    // SAFETY: this undoes the push.
    let popped = unsafe { call!(cuCtxPopCurrent_v2(&mut null_mut())) };
    result.and_then(|value| popped.map(|()| value))
}

/// What the kernels put at `offset` of a block.
pub(super) fn pattern(block: Block, offset: usize) -> u8 {
    block.tag.wrapping_mul(offset as u64 + 1).to_be_bytes()[0]
}

/// The offset and value of the first wrong byte that a verdict tells of.
pub(super) fn first_wrong(block: Block, verdict: &[u8]) -> Option<(usize, u8)> {
    let word = usize::from_le_bytes(verdict.try_into().expect("a verdict is one word"));
    (word != 0).then(|| (block.len.wrapping_sub(word >> 8), word as u8))
}
