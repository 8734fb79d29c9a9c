//! Copies to and from the host's own memory for safe callers.
//!
//! When a wait fails, its copy may still run. So the driver sees only a buffer of ours, which is
//! then kept for good, and never memory whose borrow is about to end.

use std::sync::Mutex;

use super::queue::Queue;
use crate::base::{DevicePtr, Result};

/// Small enough to stay in the cache, and large enough to hide the wait for each piece.
const PIECE: usize = 1 << 20;

/// Calls `copy` with the offset and the stage of each piece, and a flag to set if it strays.
fn in_pieces(
    len: usize,
    mut copy: impl FnMut(usize, &mut [u8], &mut bool) -> Result<()>,
) -> Result<()> {
    static STRAYS: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());
    let (mut stage, mut stray) = (vec![0; len.min(PIECE)], false);
    let copied = (0..len.max(1))
        .step_by(PIECE)
        .try_for_each(|offset| copy(offset, &mut stage[..PIECE.min(len - offset)], &mut stray));
    if stray {
        STRAYS.lock().expect("a push does not panic").push(stage);
    }
    copied
}

impl Queue {
    /// As [`write`](Self::write), but `bytes` are let go of after an error too.
    ///
    /// # Safety
    ///
    /// As for [`fill`](Self::fill).
    pub(crate) unsafe fn write_staged(&self, dst: DevicePtr, bytes: &[u8]) -> Result<()> {
        in_pieces(bytes.len(), |offset, stage, stray| {
            let (dst, len) = (dst.offset(offset), stage.len());
            stage.copy_from_slice(&bytes[offset..][..len]);
            // SAFETY: the caller vouches for the range, and the stage outlasts the copy.
            self.transfer(dst, len, stray, |driver| unsafe {
                driver.upload(self.raw(), dst, stage.as_ptr(), len)
            })
        })
    }

    /// As [`read`](Self::read), but `bytes` are let go of after an error too.
    ///
    /// # Safety
    ///
    /// As for [`fill`](Self::fill).
    pub(crate) unsafe fn read_staged(&self, src: DevicePtr, bytes: &mut [u8]) -> Result<()> {
        in_pieces(bytes.len(), |offset, stage, stray| {
            let (src, len) = (src.offset(offset), stage.len());
            // SAFETY: the caller vouches for the range, and the stage outlasts the copy.
            self.transfer(src, len, stray, |driver| unsafe {
                driver.download(self.raw(), stage.as_mut_ptr(), src, len)
            })?;
            bytes[offset..][..len].copy_from_slice(stage);
            Ok(())
        })
    }
}
