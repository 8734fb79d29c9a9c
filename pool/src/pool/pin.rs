//! Pins, for memory that is registered with something outside the pool.

use std::fmt;
use std::ops::Range;

use super::core::Core;
use crate::sync::Arc;
use crate::{Device, DevicePtr, Result};

/// Keeps a block's pages or slab in place through trims and moves, until it is dropped.
///
/// The block can still be freed, and its addresses reused.
#[must_use = "the pin ends when this is dropped"]
pub struct Pin {
    core: Arc<Core>,
    range: Range<usize>,
    _device: Device,
}

impl Pin {
    pub(super) fn new(core: Arc<Core>, device: Device, ptr: DevicePtr) -> Result<Self> {
        core.link.check_process()?;
        // The lane's lock keeps the block live until it is pinned.
        let (lane, _, block) = core.locate(ptr, None)?;
        let range = block.addr..block.addr + block.size;
        core.heap.lock().pin(range.clone());
        drop(lane);
        Ok(Self { core, range, _device: device })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if !self.core.link.is_forked() {
            self.core.heap.lock().unpin(self.range.clone());
            self.core.reap_if_closed();
        }
    }
}

impl fmt::Debug for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pin({:#x?})", self.range)
    }
}
