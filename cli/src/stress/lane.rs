//! A queue, with the log of what it has seen in blocks.

use std::ops::Range;

use fastrand::Rng;
use streampool::{Buffer, Device, DevicePtr, Queue, Result};

use super::{Outcome, Shared};

const LOG_BYTES: usize = 4 << 20;
/// With the log's size, this bounds the host's lead over the queue.
const LOG_SAMPLES: usize = 2000;
/// Larger blocks are checked through windows of this size.
const WINDOW: usize = 1 << 10;
/// Some checks cover a whole block of up to this size.
const WHOLE: usize = 256 << 10;

/// A live allocation, all of whose bytes are `byte` once the work enqueued so far has run.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub(super) ptr: DevicePtr,
    pub(super) len: usize,
    pub(super) byte: u8,
}

pub(super) struct Lane {
    pub(super) queue: Queue,
    /// The log, followed by the ballast.
    scratch: Buffer,
    logged: usize,
    /// The parts of blocks that the log holds, in order.
    samples: Vec<(Block, Range<usize>)>,
}

impl Lane {
    pub(super) fn new(shared: &Shared, device: &Device) -> Result<Self> {
        let scratch = shared.scratch.alloc_sync(LOG_BYTES + shared.options.ballast)?;
        shared.allocated(None, scratch.ptr(), scratch.len());
        Ok(Self { queue: device.create_queue()?, scratch, logged: 0, samples: Vec::new() })
    }

    /// Enqueues work that only takes time.
    pub(super) fn stall(&self, rng: &mut Rng) -> Result<()> {
        let (ballast, len) = (self.scratch.ptr().offset(LOG_BYTES), self.scratch.len() - LOG_BYTES);
        // SAFETY: only this lane uses its scratch memory, whose free waits for the device.
        (0..rng.u32(1..=16)).try_for_each(|_| unsafe { self.queue.fill(ballast, 0, len) })
    }

    /// Enqueues a check of the block: all of it, or its ends and a random part.
    ///
    /// # Safety
    ///
    /// The queue is ordered after the block's last write, and its free will be after the queue.
    pub(super) unsafe fn check(
        &mut self,
        block: Block,
        rng: &mut Rng,
        outcome: &mut Outcome,
    ) -> Result<()> {
        if self.logged + WHOLE > LOG_BYTES || self.samples.len() >= LOG_SAMPLES {
            self.settle(outcome)?;
        }
        let (starts, len) = if block.len <= 4 * WINDOW || (block.len <= WHOLE && rng.u8(..8) == 0) {
            (&[0][..], block.len)
        } else {
            (&[0, rng.usize(..block.len - WINDOW), block.len - WINDOW][..], WINDOW)
        };
        for &start in starts {
            let end_of_log = self.scratch.ptr().offset(self.logged);
            // SAFETY: the log has room, and the caller vouches for the block.
            unsafe { self.queue.copy(end_of_log, block.ptr.offset(start), len)? };
            self.logged += len;
            self.samples.push((block, start..start + len));
        }
        Ok(())
    }

    /// Settles for the last time.
    pub(super) fn close(mut self, shared: &Shared, outcome: &mut Outcome) -> Result<()> {
        self.settle(outcome)?;
        self.queue.synchronize()?;
        shared.freeing(self.scratch.ptr());
        self.scratch.free()
    }

    /// Waits for the queue, and compares its log with what the blocks should have held.
    fn settle(&mut self, outcome: &mut Outcome) -> Result<()> {
        let mut log = vec![0; std::mem::take(&mut self.logged)];
        // SAFETY: copies on this queue have written that much of the log.
        unsafe { self.queue.read(self.scratch.ptr(), &mut log)? };
        let mut rest = &log[..];
        for (Block { ptr, len, byte }, range) in self.samples.drain(..) {
            let seen = rest.split_off(..range.len()).expect("the log holds every sample");
            if let Some(at) = seen.iter().position(|&seen| seen != byte) {
                outcome.report(format!(
                    "the block of {len} bytes at {ptr} held {:#04x} instead of {byte:#04x} at \
                     offset {}",
                    seen[at],
                    range.start + at
                ));
            }
        }
        Ok(())
    }
}
