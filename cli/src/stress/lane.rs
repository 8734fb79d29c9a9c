//! A queue, with the log of what it has seen in blocks.

use std::ops::Range;

use fastrand::Rng;
use streampool::{Buffer, Device, DevicePtr, Queue, Result};

use super::kernels::{self, Kernels, VERDICT};
use super::{Outcome, Shared};

const LOG_BYTES: usize = 4 << 20;
/// With the log's size, this bounds the host's lead over the queue.
const LOG_SAMPLES: usize = 2000;
/// With no kernels, larger blocks are checked through windows of this size.
const WINDOW: usize = 1 << 10;
/// Some checks cover a whole block of up to this size.
const WHOLE: usize = 256 << 10;

/// A live allocation, whose bytes follow from `tag` once the work enqueued so far has run.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub(super) ptr: DevicePtr,
    pub(super) len: usize,
    /// The kernels' pattern, or with none, its low byte throughout. 0 means zeros.
    pub(super) tag: u64,
}

pub(super) struct Lane {
    pub(super) queue: Queue,
    kernels: Option<Kernels>,
    /// The log, followed by the ballast.
    scratch: Buffer,
    logged: usize,
    /// The parts of blocks that the log holds copies of, or verdicts on, in order.
    samples: Vec<(Block, Range<usize>)>,
}

impl Lane {
    pub(super) fn new(shared: &Shared, device: &Device) -> Result<Self> {
        let scratch = shared.scratch.alloc_sync(LOG_BYTES + shared.options.ballast)?;
        shared.allocated(None, scratch.ptr(), scratch.size());
        let (queue, kernels) = (device.create_queue()?, Kernels::load(device)?);
        Ok(Self { queue, kernels, scratch, logged: 0, samples: Vec::new() })
    }

    pub(super) fn has_kernels(&self) -> bool {
        self.kernels.is_some()
    }

    /// Says whether a check passes a block that was just written, and fails it once one byte has
    /// changed. Otherwise a run that finds nothing would mean nothing.
    pub(super) fn proves_its_check(&mut self, shared: &Shared, rng: &mut Rng) -> Result<bool> {
        let len = if self.has_kernels() { (1 << 20) + 3 } else { WINDOW };
        let trial = shared.scratch.alloc(&self.queue, len)?;
        let block = Block { ptr: trial.ptr(), len, tag: 0x9e37_79b9_7f4a_7c15 };
        shared.allocated(Some(&self.queue), block.ptr, len);
        let (at, mut outcome) = (len - 1, Outcome::default());
        let (right, mut written) = (self.expected(block, at), [0]);
        // SAFETY: the block is this queue's alone, and is freed there.
        unsafe {
            self.write(block)?;
            self.check(block, rng, &mut outcome)?;
            self.queue.read(block.ptr.offset(at), &mut written)?;
            self.queue.fill(block.ptr.offset(at), !right, 1)?;
            self.check(block, rng, &mut outcome)?;
        }
        self.settle(&mut outcome)?;
        shared.freeing(block.ptr);
        Ok(written == [right] && outcome.findings == [self.finding(block, at, !right)])
    }

    /// Enqueues giving the block its contents.
    ///
    /// # Safety
    ///
    /// The queue is ordered after all other work on the block, and its free will be after the queue.
    pub(super) unsafe fn write(&self, block: Block) -> Result<()> {
        // SAFETY: as the caller promises, and the kernels are of the queue's device.
        unsafe {
            match &self.kernels {
                Some(kernels) => kernels.write(&self.queue, block),
                None => self.queue.fill(block.ptr, block.tag as u8, block.len),
            }
        }
    }

    fn expected(&self, block: Block, offset: usize) -> u8 {
        if self.has_kernels() { kernels::pattern(block, offset) } else { block.tag as u8 }
    }

    fn finding(&self, block: Block, offset: usize, seen: u8) -> String {
        let (Block { ptr, len, .. }, right) = (block, self.expected(block, offset));
        format!(
            "the block of {len} bytes at {ptr} held {seen:#04x} instead of {right:#04x} at offset \
             {offset}"
        )
    }

    /// Enqueues work that only takes time.
    pub(super) fn stall(&self, rng: &mut Rng) -> Result<()> {
        let (ballast, len) =
            (self.scratch.ptr().offset(LOG_BYTES), self.scratch.size() - LOG_BYTES);
        // SAFETY: only this lane uses its scratch memory, whose free waits for the device.
        (0..rng.u32(1..=16)).try_for_each(|_| unsafe { self.queue.fill(ballast, 0, len) })
    }

    /// Enqueues a check of the block: all of it, or with no kernels, perhaps its ends and a random
    /// part.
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
        if let Some(kernels) = &self.kernels {
            let log = self.scratch.ptr();
            // SAFETY: the log has room, and the caller vouches for the block.
            unsafe {
                if self.logged == 0 {
                    self.queue.fill(log, 0, LOG_SAMPLES * VERDICT)?;
                }
                kernels.check(&self.queue, block, log.offset(self.logged))?;
            }
            self.logged += VERDICT;
            self.samples.push((block, 0..block.len));
            return Ok(());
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
        // SAFETY: checks on this queue have written that much of the log.
        unsafe { self.queue.read(self.scratch.ptr(), &mut log)? };
        let mut rest = &log[..];
        let mut next = |len| rest.split_off(..len).expect("the log holds every sample");
        for (block, range) in std::mem::take(&mut self.samples) {
            let wrong = if self.has_kernels() {
                kernels::first_wrong(block, next(VERDICT))
            } else {
                let copy = next(range.len());
                let at = copy.iter().position(|&seen| seen != block.tag as u8);
                at.map(|at| (range.start + at, copy[at]))
            };
            if let Some((offset, seen)) = wrong {
                outcome.report(self.finding(block, offset, seen));
            }
        }
        Ok(())
    }
}
