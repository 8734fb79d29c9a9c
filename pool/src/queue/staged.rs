//! Copies to and from the host's own memory for safe callers.
//!
//! When a wait fails, its copy may still run. So the driver sees only a buffer of ours, which is
//! then leaked, and never memory whose borrow is about to end.

use std::mem::ManuallyDrop;

use crate::{DevicePtr, Queue, Result};

/// Small enough to stay in the cache, and large enough to hide the wait for each piece.
const PIECE: usize = 1 << 20;

fn with_stage(len: usize, copy: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
    let mut stage = ManuallyDrop::new(vec![0; len.min(PIECE)]);
    copy(&mut stage).map(|()| drop(ManuallyDrop::into_inner(stage)))
}

impl Queue {
    /// As [`write`](Self::write), but `bytes` are let go of after an error too.
    ///
    /// # Safety
    ///
    /// As for [`fill`](Self::fill).
    pub(crate) unsafe fn write_staged(&self, dst: DevicePtr, bytes: &[u8]) -> Result<()> {
        self.check_transfer()?;
        with_stage(bytes.len(), |stage| {
            bytes.chunks(PIECE).zip((0..).step_by(PIECE)).try_for_each(|(piece, offset)| {
                let stage = &mut stage[..piece.len()];
                stage.copy_from_slice(piece);
                // SAFETY: the caller vouches for the range, and an error leaks the stage.
                unsafe { self.write(dst.offset(offset), stage) }
            })
        })
    }

    /// As [`read`](Self::read), but `bytes` are let go of after an error too.
    ///
    /// # Safety
    ///
    /// As for [`fill`](Self::fill).
    pub(crate) unsafe fn read_staged(&self, src: DevicePtr, bytes: &mut [u8]) -> Result<()> {
        self.check_transfer()?;
        with_stage(bytes.len(), |stage| {
            bytes.chunks_mut(PIECE).zip((0..).step_by(PIECE)).try_for_each(|(piece, offset)| {
                let stage = &mut stage[..piece.len()];
                // SAFETY: the caller vouches for the range, and an error leaks the stage.
                unsafe { self.read(src.offset(offset), stage) }?;
                piece.copy_from_slice(stage);
                Ok(())
            })
        })
    }
}
