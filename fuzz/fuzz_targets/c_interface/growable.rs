//! Blocks that grow and shrink, and then live on as any other.

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use streampool_capi::status::*;
use streampool_capi::{block::*, growable::*, inspect::*};

use crate::arguments::*;
use crate::blocks::{Block, record};
use crate::world::{World, wrap};

#[derive(Arbitrary, Debug)]
pub struct Grow {
    pool: u8,
    lane: u8,
    capacity: Size,
    sizes: [Size; 3],
}

impl World {
    pub fn grow(&mut self, Grow { pool, lane, capacity, sizes }: Grow) {
        self.last_tag += 1;
        let (pool, lane, capacity) = (self.pool(pool), self.lane(lane), capacity.get());
        let mistakes = [
            invalid_unless(capacity <= 1 << 61),
            (capacity >= 1 << 49).then_some(STREAMPOOL_OUT_OF_MEMORY),
            (!matches!(pool.info.backing, streampool_backing_t::STREAMPOOL_BACKING_PAGES))
                .then_some(STREAMPOOL_UNSUPPORTED),
        ];
        let mut ptr = std::ptr::dangling_mut();
        let status =
            streampool_alloc_growable(pool.handle.get(), lane.on(), capacity, Some(&mut ptr));
        assert_eq!(judge(status, &mistakes, &[]), !ptr.is_null());
        if ptr.is_null() {
            return;
        }
        let (id, depth, tag, ready) = (pool.info.id, pool.depth, self.last_tag, record(&lane));
        let mut block = Block { ptr, size: 0, pool: id, depth, tag, ready, has_uses: false };
        let scarce = (pool.limit < usize::MAX).then_some(STREAMPOOL_OUT_OF_MEMORY);
        let capturing = self.capture.as_ref().map(|_| STREAMPOOL_CAPTURING);
        let allowed: Vec<_> = scarce.into_iter().chain(capturing).collect();
        for size in sizes.map(Size::get) {
            // SAFETY: the block is live, and all work on it is on this lane.
            let status = unsafe { streampool_resize(lane.on(), ptr, size) };
            if judge(status, &[invalid_unless(size <= capacity)], &allowed) {
                if size >= block.size && block.size > 0 {
                    block.expect(&lane);
                }
                block.size = size;
                block.write(&lane);
                block.ready = record(&lane);
            }
        }
        match block.size {
            // SAFETY: as above.
            0 => ok(unsafe { streampool_free(lane.on(), ptr) }),
            _ => self.blocks.push(block),
        }
    }

    /// No size is right for a block that is not growable, and this one for none that is.
    pub fn resize_wrongly(&self, block: u8, lane: u8) {
        let Some(at) = wrap(&self.blocks, block) else { return };
        // SAFETY: the call has to refuse its arguments, as is checked.
        let status =
            unsafe { streampool_resize(self.lane(lane).on(), self.blocks[at].ptr, usize::MAX) };
        judge(status, &[invalid_unless(false)], &[]);
    }
}
