//! Blocks: their lives, their contents, and mistakes with their pointers.

use std::ffi::c_void;
use std::ptr::null_mut;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use streampool_capi::status::*;
use streampool_capi::{block::*, event::*, inspect::*, queue::*, work::*};

use crate::arguments::*;
use crate::world::{Lane, Sort, World, device_of, wrap};

pub type Event = Handle<streampool_event_t>;

pub struct Block {
    pub ptr: *mut c_void,
    pub size: usize,
    pub pool: u64,
    /// Its pool's.
    pub depth: usize,
    /// Its first and last byte, or 0 once another pool has divided it.
    pub tag: u8,
    /// Comes after the allocation, and after all work on the block but declared uses.
    pub ready: Event,
    pub has_uses: bool,
}

#[derive(Arbitrary, Debug)]
pub struct Alloc {
    pool: u8,
    lane: u8,
    size: Size,
    how: Make,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Make {
    Plain,
    Bare(Alignment),
    With(Options),
    /// With a wait list of this many blocks' events.
    After(Options, u8),
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Options {
    alignment: Alignment,
    zeroed: bool,
    isolated: bool,
    version: Version,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Alignment {
    Default,
    Power(u8),
    Wrong(u8),
}

impl Alignment {
    fn get(self) -> usize {
        match self {
            Self::Default => 0,
            Self::Power(log @ ..240) => 1 << (log % 24),
            Self::Power(log) => 1 << (log % 64),
            Self::Wrong(log) => 3 << (log % 62),
        }
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Free {
    Plain,
    Bare,
    Idle,
    After,
    /// Then once more, which must be refused.
    Twice,
}

#[derive(Arbitrary, Debug)]
pub enum Mistake {
    Interior(u32),
    Foreign,
    OtherBackEnd,
    NullInWaitList,
}

pub fn record(lane: &Lane) -> Event {
    Handle::new(streampool_event_destroy, |event| streampool_event_record(lane.work.get(), event))
}

impl Block {
    fn ends(&self) -> [*mut c_void; 2] {
        [self.ptr, self.ptr.wrapping_byte_add(self.size.saturating_sub(1))]
    }

    /// Orders the lane after the block's work, and checks that `ends` hold its tag.
    pub fn expect_at(&self, ends: [*mut c_void; 2], lane: &Lane) {
        ok(streampool_queue_wait(lane.work.get(), self.ready.get()));
        for end in ends {
            let mut seen = !self.tag;
            // SAFETY: the block is live, and the queue is ordered after its writes.
            ok(unsafe { streampool_read(lane.work.get(), (&raw mut seen).cast(), end, 1) });
            assert_eq!(seen, self.tag, "at {end:?} of {} bytes at {:?}", self.size, self.ptr);
        }
    }

    pub fn expect(&self, lane: &Lane) {
        self.expect_at(self.ends(), lane);
    }

    /// Enqueues writing the tag again, which harms any block that gets the memory too early.
    pub fn write(&self, lane: &Lane) {
        ok(streampool_queue_wait(lane.work.get(), self.ready.get()));
        for end in self.ends().into_iter().take(self.size) {
            // SAFETY: the block is live, and callers order its free after this.
            ok(unsafe { streampool_fill(lane.work.get(), end, self.tag, 1) });
        }
    }
}

impl World {
    pub fn alloc(&mut self, Alloc { pool, lane, size, how }: Alloc) {
        let (pool, lane) = (self.pool(pool), self.lane(lane));
        let plain = |alignment| Options {
            alignment,
            zeroed: false,
            isolated: false,
            version: Version::Ours,
        };
        let Options { alignment, zeroed, isolated, version } = match how {
            Make::Plain => plain(Alignment::Default),
            Make::Bare(alignment) => plain(alignment),
            Make::With(options) | Make::After(options, _) => options,
        };
        let (size, alignment) = (size.get(), alignment.get());
        let request = streampool_request_t { struct_size: 0, size, alignment, zeroed, isolated };
        let mut request = Struct::input(version, request);
        let streampool_request_t { size, alignment, zeroed, isolated, .. } = request.get();
        let needs_a_queue = matches!(how, Make::After(..)) && lane.sort == Sort::NoQueue;
        let mistakes = [
            request.bad_input,
            invalid_unless(alignment == 0 || alignment.is_power_of_two()),
            invalid_unless(size.max(alignment) <= 1 << 61),
            (size >= 1 << 49).then_some(STREAMPOOL_OUT_OF_MEMORY),
            invalid_unless(!needs_a_queue),
        ];
        // A pool over the caller's memory has nothing to isolate.
        let allowed = [STREAMPOOL_OUT_OF_MEMORY, STREAMPOOL_UNSUPPORTED];
        let is_ample = pool.limit == usize::MAX && pool.depth == 0 && alignment < 1 << 40;
        let allowed = &allowed[..if is_ample { 0 } else { 1 + usize::from(isolated) }];

        let (handle, on, mut ptr) = (pool.handle.get(), lane.on(), std::ptr::dangling_mut());
        let (out, mut event) = (Some(&mut ptr), null_mut());
        // SAFETY: the request is such a struct, and the stream and the events are live.
        let status = unsafe {
            match how {
                Make::Plain => streampool_alloc(handle, on, size, out),
                Make::Bare(_) => streampool_alloc_bare(handle, lane.stream(), size, alignment, out),
                Make::With(_) => streampool_alloc_with(handle, on, request.ptr(), out),
                Make::After(_, count) => {
                    let events = self.blocks.iter().take(count.into()).map(|b| b.ready.raw());
                    let wait: Vec<_> = events.collect();
                    let (wait, count) = (wait.as_ptr(), wait.len());
                    streampool_alloc_after(handle, on, request.ptr(), wait, count, out, &mut event)
                }
            }
        };
        let success = judge(status, &mistakes, allowed);
        assert_eq!(ptr.is_null(), !success || size == 0);
        assert_eq!(event.is_null(), !success || !matches!(how, Make::After(..)));
        // SAFETY: it is null or a new event.
        succeeds(unsafe { streampool_event_destroy(event) }, &[STREAMPOOL_INVALID_ARGUMENT]);
        if ptr.is_null() {
            return;
        }

        assert!(ptr.addr().is_multiple_of(alignment.max(16)));
        let is_apart =
            |b: &Block| b.ptr.addr() + b.size <= ptr.addr() || ptr.addr() + size <= b.ptr.addr();
        assert!(self.blocks.iter().all(is_apart), "two live blocks overlap");
        let (pool, depth, ready) = (pool.info.id, pool.depth, record(&lane));
        let mut block = Block { ptr, size, pool, depth, tag: 0, ready, has_uses: false };
        if zeroed || isolated {
            block.expect(&lane);
        }
        self.last_tag += 1;
        block.tag = self.last_tag;
        block.write(&lane);
        block.ready = record(&lane);
        self.blocks.push(block);
    }

    /// Takes a block out of the model, once no work can touch it.
    pub fn take_settled(&mut self, block: u8) -> Option<Block> {
        let at = wrap(&self.blocks, block).filter(|&at| !self.blocks[at].has_uses)?;
        ok(streampool_event_synchronize(self.blocks[at].ready.get()));
        let mut complete = false;
        ok(streampool_event_is_complete(self.blocks[at].ready.get(), Some(&mut complete)));
        assert!(complete);
        Some(self.blocks.remove(at))
    }

    pub fn free(&mut self, block: u8, lane: u8, how: Free) {
        let Some(at) = wrap(&self.blocks, block) else { return };
        let (mut block, lane) = (self.blocks.remove(at), self.lane(lane));
        if block.tag != 0 {
            block.expect(&lane);
        }
        block.write(&lane);
        block.ready = record(&lane);
        let (on, ptr) = (lane.on(), block.ptr);
        // SAFETY: the block is live, and each way comes after its allocation and undeclared work.
        ok(unsafe {
            match how {
                Free::Bare => streampool_free_bare(self.device, lane.stream(), ptr),
                Free::Idle => {
                    ok(streampool_event_synchronize(block.ready.get()));
                    streampool_free_idle(self.device, ptr)
                }
                Free::After => {
                    let (other, mut event) = (self.lane(0), null_mut());
                    ok(streampool_free_after(
                        other.work.get(),
                        ptr,
                        &block.ready.raw(),
                        1,
                        &mut event,
                    ));
                    streampool_event_destroy(event)
                }
                Free::Plain | Free::Twice => streampool_free(on, ptr),
            }
        });
        // Inside a divided block, the address may be that block's.
        if matches!(how, Free::Twice) && block.depth == 0 {
            // SAFETY: no block has that address.
            let status = unsafe { streampool_free(on, ptr) };
            judge(status, &[Some(STREAMPOOL_DOUBLE_FREE), Some(STREAMPOOL_FOREIGN_POINTER)], &[]);
        }
    }

    pub fn use_elsewhere(&mut self, block: u8, lane: u8) {
        let Some(at) = wrap(&self.blocks, block) else { return };
        let (lane, block) = (self.lane(lane), &mut self.blocks[at]);
        block.write(&lane);
        block.has_uses = true;
        ok(streampool_record_use(lane.on(), block.ends()[1]));
    }

    pub fn misuse(&self, block: u8, lane: u8, mistake: Mistake) {
        let Some(at) = wrap(&self.blocks, block) else { return };
        let (block, lane, mut local, mut event) =
            (&self.blocks[at], self.lane(lane), 0, null_mut());
        // SAFETY: each call has to refuse its arguments, as is checked.
        let (status, expected) = unsafe {
            match mistake {
                Mistake::Interior(_) if block.size == 1 => return,
                Mistake::Interior(offset) => {
                    let ptr = block.ptr.byte_add(1 + offset as usize % (block.size - 1));
                    (streampool_free(lane.on(), ptr), STREAMPOOL_INTERIOR_POINTER)
                }
                Mistake::Foreign => {
                    let ptr = std::ptr::from_mut::<u8>(&mut local).cast();
                    (streampool_free(lane.on(), ptr), STREAMPOOL_FOREIGN_POINTER)
                }
                Mistake::OtherBackEnd => {
                    let other = pointer_from(|queue| streampool_no_queue(device_of(c"sim"), queue));
                    (streampool_free(other.as_ref(), block.ptr), STREAMPOOL_FOREIGN_POINTER)
                }
                Mistake::NullInWaitList => {
                    let wait = [block.ready.raw(), null_mut()];
                    let status =
                        streampool_free_after(lane.on(), block.ptr, wait.as_ptr(), 2, &mut event);
                    (status, STREAMPOOL_INVALID_ARGUMENT)
                }
            }
        };
        judge(status, &[Some(expected)], &[]);
    }

    pub fn find(&self, block: u8, offset: u32, version: Version) {
        let Some(at) = wrap(&self.blocks, block) else { return };
        let (block, mut info) = (&self.blocks[at], Struct::output(version));
        let ptr = block.ptr.wrapping_byte_add(offset as usize % block.size);
        // SAFETY: it is such a struct.
        let status = unsafe { streampool_find(self.device, ptr, info.ptr()) };
        if judge(status, &[info.bad_size], &[]) && info.is_whole() {
            let streampool_block_info_t { base, size, usable_size, pool_id, .. } = info.get();
            assert_eq!((base, size, pool_id), (block.ptr, block.size, block.pool));
            assert!(usable_size >= size);
        }
    }
}
