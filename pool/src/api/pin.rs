//! Pins, for memory that is registered with something outside the pool.

use std::fmt;
use std::ops::Range;

use super::device::Device;
use crate::base::{DevicePtr, Result};
use crate::pool::Core;
use crate::store::Store;
use crate::sync::Arc;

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
        let range = core.enter(|| {
            // The lane's lock keeps the block live until it is pinned.
            let (_lane, _, block) = core.locate(ptr, None)?;
            device.platform().check_awake(ptr)?;
            let range = block.addr..block.addr + block.size;
            core.heap().spaces.for_extents(range.clone(), Store::pin);
            Ok(range)
        })?;
        Ok(Self { core, range, _device: device })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.core.enter_drop(|| {
            self.core.heap().spaces.for_extents(self.range.clone(), Store::unpin);
            self.core.reap_if_closed();
            Ok(())
        });
    }
}

impl fmt::Debug for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pin({:#x?})", self.range)
    }
}
