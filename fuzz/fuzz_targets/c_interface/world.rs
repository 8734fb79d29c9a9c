//! The model, and its pools and queues.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{null, null_mut};
use std::rc::Rc;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use streampool_capi::status::*;
use streampool_capi::{device::*, hold::*, inspect::*, pool::*, queue::*};

use crate::arguments::*;
use crate::blocks::{Block, Free};

const SETTINGS: [&str; 11] = [
    "backing=slabs",
    "backing=pages",
    "shareable=true",
    "alignment=16",
    "alignment=2MiB",
    "initial_size=3MiB",
    "release_threshold=0",
    "pending_budget=0",
    "slack=0",
    "spill=8MiB",
    "slack=\u{fffd}",
];

pub struct World {
    pub device: Option<&'static streampool_device_t>,
    /// The first is the default pool.
    pub pools: Vec<Pool>,
    /// Never empty.
    pub lanes: Vec<Rc<Lane>>,
    pub blocks: Vec<Block>,
    /// Blocks that other pools divide.
    pub divided: Vec<Block>,
    pub pins: Vec<Handle<streampool_pin_t>>,
    pub capture: Option<(Handle<streampool_capture_t>, Handle<streampool_graph_memory_t>)>,
    pub last_tag: u8,
    /// How many tags the thread is under.
    pub tags: usize,
}

pub struct Pool {
    pub handle: Handle<streampool_pool_t>,
    pub info: streampool_pool_info_t,
    pub limit: usize,
    /// How many other pools' blocks it lies in.
    pub depth: usize,
}

/// A host queue, and the way in which the pool is told of it. Fields drop in this order.
pub struct Lane {
    alias: Option<Handle<streampool_queue_t>>,
    pub work: Handle<streampool_queue_t>,
    pub sort: Sort,
}

impl Lane {
    pub fn on(&self) -> Option<&streampool_queue_t> {
        self.alias.as_ref().unwrap_or(&self.work).get()
    }

    pub fn stream(&self) -> *mut c_void {
        pointer_from(|stream| streampool_queue_native(self.work.get(), stream))
    }
}

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
pub enum Sort {
    Registered,
    Wrapped,
    Bare,
    NoQueue,
}

#[derive(Arbitrary, Debug)]
pub struct NewQueue {
    sort: Sort,
    order: i8,
    no_late_fences: bool,
    undeclared_uses: bool,
    version: Version,
}

#[derive(Arbitrary, Debug)]
pub struct NewPool {
    kind: i8,
    limit: Option<Size>,
    settings: [Option<u8>; 3],
    /// The block to divide.
    over: Option<u8>,
    handler: Option<bool>,
    version: Version,
}

/// Wraps an index around a list, if the list has anything.
pub fn wrap<T>(list: &[T], index: u8) -> Option<usize> {
    usize::from(index).checked_rem(list.len())
}

pub fn device_of(backend: &CStr) -> Option<&'static streampool_device_t> {
    // SAFETY: the name is a C string, and a device lasts as long as the process.
    unsafe { pointer_from(|device| streampool_device_get(backend.as_ptr(), 0, device)).as_ref() }
}

unsafe extern "C" fn no_failure_lacks_a_caller(
    _: *mut c_void,
    status: Status,
    text: *const c_char,
) {
    // SAFETY: the message is a C string.
    panic!("{status:?}: {:?}", unsafe { CStr::from_ptr(text) });
}

/// Claims to have freed something if `user` is not null, and has not.
extern "C" fn on_out_of_memory(user: *mut c_void, _size: usize) -> bool {
    !user.is_null()
}

impl Pool {
    fn new(handle: Handle<streampool_pool_t>, limit: usize, depth: usize) -> Self {
        let mut info = Struct::output(Version::Ours);
        // SAFETY: it is such a struct.
        ok(unsafe { streampool_pool_info(handle.get(), info.ptr()) });
        Self { handle, info: info.get(), limit, depth }
    }

    pub fn stats(&self) -> streampool_stats_t {
        let mut stats = Struct::output(Version::Ours);
        // SAFETY: it is such a struct.
        ok(unsafe { streampool_pool_stats(self.handle.get(), stats.ptr()) });
        stats.get()
    }
}

impl World {
    pub fn new() -> Self {
        let device = device_of(c"host");
        // SAFETY: the handler needs nothing.
        ok(unsafe { streampool_on_error(device, Some(no_failure_lacks_a_caller), null_mut()) });
        let default = |pool: Option<&mut _>| streampool_default_pool(device, any_enum(0), pool);
        let pools = vec![Pool::new(Handle::new(streampool_pool_destroy, default), usize::MAX, 0)];
        let (lanes, blocks, divided, pins, capture, last_tag, tags) = Default::default();
        let mut world =
            Self { device, pools, lanes, blocks, divided, pins, capture, last_tag, tags };
        let (sort, version) = (Sort::Registered, Version::Ours);
        world.new_queue(NewQueue {
            sort,
            order: 0,
            no_late_fences: false,
            undeclared_uses: false,
            version,
        });
        world
    }

    pub fn lane(&self, index: u8) -> Rc<Lane> {
        self.lanes[wrap(&self.lanes, index).unwrap()].clone()
    }

    pub fn pool(&self, index: u8) -> &Pool {
        &self.pools[wrap(&self.pools, index).unwrap()]
    }

    pub fn new_pool(&mut self, new: NewPool) {
        let names = new.settings.iter().flatten().map(|&at| SETTINGS[at as usize % SETTINGS.len()]);
        let settings = CString::new(names.collect::<Vec<_>>().join(",")).unwrap();
        let outer = new.over.and_then(|block| self.take_settled(block));
        let options = streampool_pool_options_t {
            struct_size: 0,
            kind: any_enum(new.kind % 4),
            read_only: false,
            limit: new.limit.map_or(0, Size::get),
            settings: if settings.is_empty() { null() } else { settings.as_ptr() },
            memory: outer.as_ref().map_or(null_mut(), |block| block.ptr),
            memory_size: outer.as_ref().map_or(0, |block| block.size),
            on_out_of_memory: new.handler.map(|_| on_out_of_memory as _),
            user: std::ptr::without_provenance_mut((new.handler == Some(true)).into()),
        };
        let mut options = Struct::input(new.version, options);
        let seen = options.get();
        let has_kind = !matches!(new.version, Version::Older(n) if n as usize % 8 == 7);
        let mistakes = [
            options.bad_input,
            invalid_unless(!has_kind || (0..3).contains(&(new.kind % 4))),
            (!seen.settings.is_null() && settings.to_str().is_ok_and(|text| !text.is_ascii()))
                .then_some(STREAMPOOL_BAD_SETTING),
        ];
        let handle = Handle::try_new(Some(streampool_pool_destroy), |pool| {
            // SAFETY: it is such a struct, and the divided block is idle and stays until the end.
            let status = unsafe { streampool_pool_create(self.device, options.ptr(), pool) };
            judge(status, &mistakes, &[STREAMPOOL_BAD_SETTING, STREAMPOOL_OUT_OF_MEMORY])
        });
        let limit = if seen.limit == 0 { usize::MAX } else { seen.limit };
        let is_inner = handle.is_some() && !seen.memory.is_null();
        let depth = outer.as_ref().filter(|_| is_inner).map_or(0, |block| block.depth + 1);
        self.pools.extend(handle.map(|handle| Pool::new(handle, limit, depth)));
        match outer {
            Some(outer) if is_inner => self.divided.push(Block { tag: 0, ..outer }),
            outer => self.blocks.extend(outer),
        }
    }

    pub fn destroy_pool(&mut self, pool: u8) {
        if let Some(at @ 1..) = wrap(&self.pools, pool) {
            self.pools.remove(at);
        }
    }

    pub fn new_queue(&mut self, new: NewQueue) {
        let (device, order, no_late_fences) = (self.device, new.order % 4, new.no_late_fences);
        let options = streampool_queue_options_t {
            struct_size: 0,
            order: any_enum(order),
            no_late_fences,
            undeclared_uses: new.undeclared_uses.into(),
        };
        let mut options = Struct::input(new.version, options);
        let mistakes =
            [options.bad_input, invalid_unless(!options.has_fields() || (0..3).contains(&order))];
        let Some(work) = Handle::try_new(Some(streampool_queue_destroy), |queue| {
            // SAFETY: it is such a struct.
            judge(
                unsafe { streampool_queue_create_with(device, options.ptr(), queue) },
                &mistakes,
                &[],
            )
        }) else {
            return;
        };
        let mut lane = Lane { alias: None, work, sort: new.sort };
        let stream = lane.stream();
        // SAFETY: the stream outlives its alias, and has the order in `options`.
        let alias = |queue: Option<&mut _>| unsafe {
            match new.sort {
                Sort::Wrapped => {
                    streampool_queue_wrap(device, stream, any_enum(0), options.ptr(), queue)
                }
                Sort::Bare => streampool_queue_bare(device, stream, queue),
                _ => streampool_no_queue(device, queue),
            }
        };
        lane.alias =
            (new.sort != Sort::Registered).then(|| Handle::new(streampool_queue_destroy, alias));
        self.lanes.push(Rc::new(lane));
    }

    pub fn destroy_queue(&mut self, lane: u8) {
        // An announcement may hold a wrapper of the stream.
        if self.lanes.len() > 1 && self.capture.is_none() {
            self.lanes.remove(wrap(&self.lanes, lane).unwrap());
        }
    }

    pub fn synchronize(&self, lane: u8) {
        let lane = self.lane(lane);
        let forbidden = self.capture.is_some() && lane.sort == Sort::NoQueue;
        let mistakes = [forbidden.then_some(STREAMPOOL_CAPTURING)];
        judge(streampool_queue_synchronize(lane.on()), &mistakes, &[]);
    }

    /// Every pool's figures agree with the model and with each other.
    pub fn check(&self) {
        for pool in &self.pools {
            let live = self.blocks.iter().chain(&self.divided).filter(|b| b.pool == pool.info.id);
            let (count, bytes) = live.fold((0, 0), |(count, bytes), b| (count + 1, bytes + b.size));
            let stats = pool.stats();
            assert_eq!((stats.allocs - stats.frees, stats.requested), (count, bytes));
            assert_eq!(stats.reserved + stats.spilled, stats.used + stats.pending + stats.cached);
            assert!(stats.requested <= stats.used && stats.reserved <= pool.limit);
        }
    }

    /// Frees everything, after which the default pool must be able to give it all back.
    pub fn finish(mut self) {
        self.capture = None;
        (0..self.tags).for_each(|_| self.pop_tag());
        self.pins.clear();
        while !self.blocks.is_empty() || !self.divided.is_empty() {
            while !self.blocks.is_empty() {
                self.free(0, 0, Free::Plain);
            }
            self.check();
            let depth = self.divided.iter().map(|block| block.depth).max().unwrap_or(0);
            self.pools.retain(|pool| pool.depth <= depth);
            ok(streampool_device_synchronize(self.device));
            self.blocks.extend(self.divided.extract_if(.., |block| block.depth == depth));
        }
        self.pools.truncate(1);
        ok(streampool_device_synchronize(self.device));
        self.set_limit(0, Size::Huge(0, 0));
        self.trim(0, Size::Bytes(0));
        assert_eq!(self.pools[0].stats().reserved, 0);
    }
}
