//! Legacy IPC, over the pool's own sharing.

use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::ops::Range;
use std::sync::Mutex;

use streampool_pool::{Backing, DevicePtr, Error, On, ShareError, ShareHandle};

use crate::blocks::{Block, Origin};
use crate::gpu::{Gpu, lock};
use crate::status::{INVALID_CONTEXT, INVALID_VALUE, Outcome, status_of};
use crate::{driver, plain, pointers};

const LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
/// Where a [`ShareHandle`] names its back end. Without that it has just the driver's size.
const BACK_END: Range<usize> = 8..24;
const CUDA: &[u8; 16] = b"cuda\0\0\0\0\0\0\0\0\0\0\0\0";

/// `CUipcMemHandle`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct IpcHandle([u8; 64]);

impl IpcHandle {
    fn new(handle: &ShareHandle) -> Self {
        let bytes = handle.as_bytes();
        let kept = [&bytes[..BACK_END.start], &bytes[BACK_END.end..]].concat();
        Self(kept.try_into().expect("that leaves 64 bytes"))
    }

    /// `None` for one of the driver's, which fails the checksum.
    fn ours(&self) -> Option<ShareHandle> {
        let (head, tail) = self.0.split_at(BACK_END.start);
        ShareHandle::from_bytes(&[head, CUDA, tail].concat()).ok()
    }
}

/// By address. A block has one handle for its whole life.
static EXPORTED: Mutex<BTreeMap<usize, IpcHandle>> = Mutex::new(BTreeMap::new());
/// By address, each with its count of opens.
static OPENED: Mutex<BTreeMap<usize, (Block, usize)>> = Mutex::new(BTreeMap::new());

pub(crate) fn forget(base: usize) {
    lock(&EXPORTED).remove(&base);
}

/// The other process's block that holds `ptr`.
pub(crate) fn opened_at(ptr: usize) -> Option<Block> {
    let before = lock(&OPENED).range(..=ptr).next_back().map(|(_, &(block, _))| block);
    before.filter(|block| ptr - block.base < block.size)
}

pub(crate) unsafe fn export(handle: *mut IpcHandle, ptr: usize) -> Outcome {
    let block = match pointers::resolve(ptr) {
        (Some(block @ Block { origin: Origin::Plain(_) | Origin::Direct, .. }), _)
            if !handle.is_null() =>
        {
            block
        }
        (Some(_), _) => return Err(INVALID_VALUE),
        // PyTorch's users name a private pool's slab by its start, even if that is free.
        (None, _) if Gpu::started().any(|gpu| gpu.pool.backing() == Backing::Pages) => {
            return driver::cuIpcGetMemHandle(handle, ptr);
        }
        (None, ptr) => return driver::cuIpcGetMemHandle(handle, ptr),
    };
    block.expect_notes();
    let mut exported = lock(&EXPORTED);
    // The free of a direct block is not seen, and leaves its handle here.
    let is_stale = |it| matches!(block.gpu.pool.is_open(&it), Err(Error::Share(ShareError::Stale)));
    if exported.get(&block.base).and_then(IpcHandle::ours).is_none_or(is_stale) {
        // The driver's handles order nothing, so an open must not wait for this process's work.
        let idle = block.gpu.device.create_queue().map_err(status_of)?;
        let made = block.gpu.pool.export_raw(&idle, DevicePtr::new(block.base));
        exported.insert(block.base, IpcHandle::new(&made.map_err(status_of)?));
    }
    *handle = exported[&block.base];
    Ok(())
}

pub(crate) unsafe fn open(
    ptr: *mut usize,
    handle: IpcHandle,
    flags: c_uint,
    by_driver: impl FnOnce() -> Outcome,
) -> Outcome {
    let Some(ours) = handle.ours() else { return by_driver() };
    if ptr.is_null() || flags > LAZY_ENABLE_PEER_ACCESS {
        return Err(INVALID_VALUE);
    }
    let (gpu, context) = Gpu::current()?.ok_or(INVALID_CONTEXT)?;
    if lock(&EXPORTED).values().any(|own| *own == handle) {
        return Err(INVALID_CONTEXT);
    }
    let opened = gpu.device.open_raw(On::no_queue(), &ours).map_err(status_of)?;
    let block = Block::new(opened, ours.size(), gpu, Origin::Opened(context));
    lock(&OPENED).entry(block.base).or_insert((block, 0)).1 += 1;
    *ptr = block.base;
    Ok(())
}

pub(crate) unsafe fn close(ptr: usize) -> Outcome {
    let Some(block) = opened_at(ptr) else { return driver::cuIpcCloseMemHandle(ptr) };
    if ptr != block.base {
        return Err(INVALID_VALUE);
    }
    let is_idle = plain::wait_for_users(&block)?;
    let mut opened = lock(&OPENED);
    let (_, opens) = opened.get_mut(&ptr).ok_or(INVALID_VALUE)?;
    block.gpu.device.close_raw(On::no_queue(), DevicePtr::new(ptr)).map_err(status_of)?;
    *opens -= 1;
    if *opens == 0 {
        opened.remove(&ptr);
        pointers::forget(ptr);
    }
    drop(opened);
    // This tells the exporter, which would otherwise take our exit for a death.
    let told: Result<(), Error> = if is_idle { block.gpu.device.synchronize() } else { Ok(()) };
    told.map_err(status_of)
}

/// Closes all that `context` has open.
pub(crate) unsafe fn close_all(context: usize) -> Outcome {
    let all: Vec<_> = lock(&OPENED).values().copied().collect();
    let mut own = all.into_iter().filter(|(block, _)| block.context() == Some(context));
    own.try_for_each(|(block, opens)| (0..opens).try_for_each(|_| close(block.base)))
}
