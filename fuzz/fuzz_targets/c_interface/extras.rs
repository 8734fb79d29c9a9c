//! Calls beside a block's life: figures, limits, pins, hints, sharing and announcements.

use std::ptr::null_mut;

use streampool_capi::status::*;
use streampool_capi::{device::*, hint::*, hold::*, inspect::*, pool::*, share::*};

use crate::arguments::*;
use crate::world::{Sort, World, wrap};

/// Runs a call that fills a struct, which must keep the size that its caller set.
fn fill<T>(version: Version, call: impl FnOnce(*mut T) -> Status) {
    let mut output = Struct::<T>::output(version);
    let size = output.ptr().cast::<usize>();
    // SAFETY: every struct starts with its size.
    let size = move || unsafe { size.read() };
    let before = size();
    judge(call(output.ptr()), &[output.bad_size], &[]);
    assert_eq!(size(), before);
}

impl World {
    pub fn inspect(&self, pool: u8, version: Version) {
        let pool = self.pool(pool);
        // SAFETY: each gets a struct of its own type.
        unsafe {
            fill(version, |info| streampool_device_info(self.device, info));
            fill(version, |info| streampool_pool_info(pool.handle.get(), info));
            fill(version, |stats| streampool_pool_stats(pool.handle.get(), stats));
        }
        ok(streampool_pool_allow_peer(pool.handle.get(), self.device));
        ok(streampool_pool_reset_peaks(pool.handle.get()));
        let stats = pool.stats();
        assert_eq!((stats.peak_used, stats.peak_reserved), (stats.used, stats.reserved));
    }

    pub fn trim(&self, pool: u8, keep: Size) {
        let (pool, mut released) = (self.pool(pool), 0);
        let before = pool.stats().reserved;
        ok(streampool_pool_trim(pool.handle.get(), keep.get(), Some(&mut released)));
        assert_eq!(before - pool.stats().reserved, released);
    }

    pub fn set_limit(&mut self, pool: u8, limit: Size) {
        let at = wrap(&self.pools, pool).unwrap();
        let (pool, limit) = (&mut self.pools[at], limit.get());
        if succeeds(streampool_pool_set_limit(pool.handle.get(), limit), &[STREAMPOOL_BAD_SETTING])
        {
            pool.limit = limit;
        } else {
            assert!(pool.stats().reserved > limit);
        }
    }

    pub fn pin(&mut self, block: u8) {
        let Some(at) = wrap(&self.blocks, block) else { return };
        let pin =
            |pin: Option<&mut _>| streampool_pin_create(self.device, self.blocks[at].ptr, pin);
        self.pins.push(Handle::new(streampool_pin_destroy, pin));
    }

    pub fn unpin(&mut self, pin: u8) {
        wrap(&self.pins, pin).map(|at| self.pins.remove(at));
    }

    /// Gives advice, or else prefetches. The host applies neither, and must say so.
    pub fn hint(&self, block: u8, lane: u8, size: Size, hint: Result<u32, i8>, version: Version) {
        let Some(at) = wrap(&self.blocks, block) else { return };
        let (block, lane, size) = (&self.blocks[at], self.lane(lane), size.get());
        let mut warning = Struct::output(version);
        // SAFETY: the block is live, and it is such a struct.
        let status = unsafe {
            match hint {
                Ok(advice) => streampool_advise(lane.on(), block.ptr, size, advice, warning.ptr()),
                Err(to) => {
                    streampool_prefetch(lane.on(), block.ptr, size, any_enum(to), warning.ptr())
                }
            }
        };
        let is_known = hint.map_or_else(|to| (0..2).contains(&to), |advice| advice < 1 << 17);
        let mistakes = [warning.bad_size, invalid_unless(is_known && size <= block.size)];
        let allowed = [STREAMPOOL_INVALID_ARGUMENT, STREAMPOOL_UNSUPPORTED];
        if judge(status, &mistakes, &allowed) && warning.is_whole() {
            let streampool_warning_t { reason, message, .. } = warning.get();
            assert_eq!(reason as i32 == 0, message[0] == 0);
            assert!(message.contains(&0));
        }
    }

    /// Exports a block and opens it again, unless its handle is damaged or withdrawn on the way.
    pub fn share(&self, block: u8, lane: u8, damage: Option<u8>, withdraw: bool) {
        let Some(at) = wrap(&self.blocks, block) else { return };
        let (block, lane) = (&self.blocks[at], self.lane(lane));
        let Some(pool) = self.pools.iter().find(|pool| pool.info.id == block.pool) else { return };
        // With no queue, the open would wait for a fence that the announcement puts off.
        if lane.sort == Sort::NoQueue && self.capture.is_some() {
            return;
        }
        block.expect(&lane);
        let (mut handle, mut ptr) = (streampool_share_handle_t { bytes: [0; 80] }, null_mut());
        // SAFETY: the block is live, and the lane is ordered after its allocation.
        let status = unsafe { streampool_share_export(lane.on(), block.ptr, Some(&mut handle)) };
        let refusals =
            [STREAMPOOL_INVALID_ARGUMENT, STREAMPOOL_UNSUPPORTED, STREAMPOOL_SHARE_ERROR];
        assert_eq!(succeeds(status, &refusals), pool.info.shareable);
        if !pool.info.shareable {
            return;
        }
        if withdraw {
            ok(streampool_share_withdraw(pool.handle.get(), Some(&handle)));
        }
        // SAFETY: it is such a struct.
        fill(Version::Ours, |info| unsafe { streampool_share_info(Some(&handle), info) });
        damage.inspect(|&at| handle.bytes[at as usize % 80] ^= 1);
        let mistake =
            damage.map(|_| STREAMPOOL_BAD_HANDLE).or(withdraw.then_some(STREAMPOOL_STALE_HANDLE));
        // SAFETY: the block is only read, and the close comes after that.
        let status = unsafe { streampool_share_open(lane.on(), Some(&handle), Some(&mut ptr)) };
        if judge(status, &[mistake], &[]) {
            let mut open = false;
            ok(streampool_share_is_open(pool.handle.get(), Some(&handle), Some(&mut open)));
            assert!(open);
            block.expect_at([ptr, ptr.wrapping_byte_add(block.size - 1)], &lane);
            // SAFETY: the reads have finished.
            ok(unsafe { streampool_share_close(lane.on(), ptr) });
        }
    }

    /// Announces a capture, or ends the announcement.
    pub fn announce(&mut self, lane: u8) {
        let lane = self.lane(lane);
        if let Some((capture, memory)) = self.capture.take() {
            let early = streampool_graph_memory_release(memory.get(), lane.on());
            judge(early, &[Some(STREAMPOOL_CAPTURING)], &[]);
            drop(capture);
            return ok(streampool_graph_memory_release(memory.get(), lane.on()));
        }
        let create = |memory: Option<&mut _>| streampool_graph_memory_create(self.device, memory);
        let memory = Handle::new(streampool_graph_memory_destroy, create);
        let mistakes = [invalid_unless(matches!(lane.sort, Sort::Registered | Sort::Wrapped))];
        let capture = Handle::try_new(Some(streampool_capture_end), |capture| {
            judge(streampool_capture_announce(memory.get(), lane.on(), capture), &mistakes, &[])
        });
        self.capture = capture.map(|capture| (capture, memory));
    }
}
