//! Allocating, using and freeing, with no more ordering than promise 1 asks of a caller.

use std::sync::atomic::{AtomicU8, Ordering};

use streampool_pool::backend::Driver;
use streampool_pool::{Buffer, DevicePtr, Event, On, Pool, Request};

use crate::lanes::Lane;
use crate::machine::{Machine, wrap};
use crate::program::{End, Make, Sort, Tell, Without};

/// What other queues must be ordered after to touch a block.
pub enum Home {
    Lane(Lane),
    /// Its lane is gone.
    After(Event),
}

impl Home {
    fn event(&self) -> Event {
        match self {
            Self::Lane(lane) => lane.record(),
            Self::After(event) => event.clone(),
        }
    }

    /// Half of all programs order their queues behind the pool's back, so that it gets no events.
    fn precede(&self, other: &Lane, machine: &Machine) {
        match self {
            Self::Lane(lane) if lane.id == other.id => {}
            Self::Lane(lane) if machine.program.seed % 2 == 1 => lane.link(other, &machine.sim),
            _ => other.wait(&self.event()),
        }
    }
}

pub struct Block {
    /// The id of its pool's `Member`.
    pub pool: usize,
    /// `None` if only the buffer keeps the pool alive.
    pub handle: Option<Pool>,
    pub ptr: DevicePtr,
    pub len: usize,
    pub buffer: Option<Buffer>,
    pub home: Home,
    /// The lanes whose `Queue` the buffer may hold.
    pub wrappers: Vec<usize>,
    /// What its first and last bytes hold.
    tag: u8,
    /// The devices of its other uses, for an idle free to wait for.
    used_on: Vec<usize>,
}

/// A byte read in queue order, and judged at the end so that the host never waits for it.
pub struct Probe {
    found: Box<AtomicU8>,
    expected: u8,
    at: DevicePtr,
}

impl Probe {
    pub fn verify(&self) {
        let found = self.found.load(Ordering::Relaxed);
        assert_eq!(found, self.expected, "the byte at {}", self.at);
    }
}

fn ends(ptr: DevicePtr, len: usize) -> impl Iterator<Item = DevicePtr> {
    len.checked_sub(1).into_iter().flat_map(move |last| [ptr, ptr.offset(last)])
}

impl Machine<'_> {
    fn probe(&mut self, lane: &Lane, ptr: DevicePtr, len: usize, expected: u8) {
        let driver = self.sim.driver(lane.device.ordinal());
        for at in ends(ptr, len) {
            let probe = Probe { found: Box::new((!expected).into()), expected, at };
            unsafe { driver.download(lane.raw, probe.found.as_ptr(), at, 1).unwrap() };
            self.probes.push(probe);
        }
    }

    pub fn alloc(
        &mut self,
        pool: usize,
        lane: usize,
        (len, align, zeroed): (usize, usize, bool),
        make: Make,
    ) {
        let handle = self.pool(pool);
        let (pool, device) = (self.member(pool).id, handle.device().clone());
        let mut lane = self.lane_on(lane, &device, matches!(make, Make::Safe | Make::SafeSync));
        let request = Request::new(len).align(align);
        let request = if zeroed { request.zeroed() } else { request };
        let other = if let Make::After(other) = make {
            Some(self.lane_on(other, &device, false))
        } else {
            None
        };
        let waits: Vec<_> = other.iter().map(Lane::record).collect();
        // Where a queue's order is loose or unknown, it waits for its own zeroing.
        let anonymous = lane.queue.is_none() && self.program.without.contains(&Without::StreamIds);
        let ordered = other.is_some() || zeroed && (anonymous || lane.sort == Sort::OutOfOrder);
        let sync = matches!(make, Make::Sync | Make::SafeSync);

        let safe = |buffer: Buffer| (buffer.ptr(), Some(buffer), None);
        let made = self.allocating(pool, len + align - 1, ordered, sync && zeroed, || match make {
            Make::Raw => handle.alloc_raw(lane.on(), request).map(|ptr| (ptr, None, None)),
            Make::Safe => handle.alloc(lane.queue.as_ref().unwrap(), request).map(safe),
            Make::After(_) => handle
                .alloc_raw_after(lane.on(), request, &waits)
                .map(|(ptr, done)| (ptr, None, Some(done))),
            Make::Sync => handle.alloc_raw(On::no_queue(), request).map(|ptr| (ptr, None, None)),
            Make::SafeSync => handle.alloc_sync(request).map(safe),
        });
        let Some((ptr, mut buffer, done)) = made else { return };
        assert!(ptr.addr().is_multiple_of(align.max(256)) && ptr.is_null() == (len == 0));
        if len > 0 {
            let info = handle.find(ptr.offset(len - 1)).unwrap();
            assert_eq!((info.base, info.size, info.pool), (ptr, len, handle.id()));
        }
        if let (Some(other), Some(done)) = (other, done) {
            other.wait(&done);
            lane = other;
        }
        if sync {
            self.sim.allocated_sync(ptr, len);
            if let Some(buffer) = &mut buffer {
                buffer.move_to(lane.queue.as_ref().unwrap()).unwrap();
            }
        } else {
            self.sim.allocated(lane.stream(), ptr, len);
        }

        if zeroed {
            self.probe(&lane, ptr, len, 0);
            lane.barrier(&self.sim);
        }
        let tag = (self.next_id() % 100 + 1) as u8;
        for at in ends(ptr, len) {
            unsafe { self.sim.driver(device.ordinal()).fill(lane.raw, at, tag, 1).unwrap() };
        }
        self.sim.kernel(lane.stream(), ptr, len);
        let wrappers = buffer.iter().map(|_| lane.id).collect();
        let (handle, home) = (buffer.is_none().then_some(handle), Home::Lane(lane));
        let used_on = Vec::new();
        self.blocks.push(Block { pool, handle, ptr, len, buffer, home, wrappers, tag, used_on });
    }

    pub fn use_elsewhere(&mut self, index: usize, lane: usize, tell: Tell) {
        let Some(index) = wrap(&self.blocks, index) else { return };
        let mut block = self.blocks.remove(index);
        let member = self.member_by_id(block.pool);
        let (device, anywhere) = (member.device.clone(), member.reachable && tell != Tell::Move);
        let registered = block.buffer.is_some() || tell == Tell::Beforehand;
        let lane = self.lane_where(lane, &device, Sort::Created, |lane| {
            (anywhere || lane.device == device) && (lane.queue.is_some() || !registered)
        });
        let Block { ptr, len, .. } = block;
        let declare = |block: &mut Block| match (&mut block.buffer, &block.handle) {
            (Some(buffer), _) => buffer.record_use(lane.queue.as_ref().unwrap()),
            (None, pool) => pool.as_ref().unwrap().record_use(lane.on(), ptr),
        };
        match (tell, &mut block.buffer) {
            (Tell::Move, Some(buffer)) => buffer.move_to(lane.queue.as_ref().unwrap()).unwrap(),
            _ => block.home.precede(&lane, self),
        }
        if tell == Tell::Beforehand {
            declare(&mut block).unwrap();
        }
        self.sim.kernel(lane.stream(), ptr, len);
        match (tell, &block.home) {
            (Tell::Beforehand, _) => {}
            (Tell::Move, _) => block.home = Home::Lane(lane.clone()),
            (Tell::JoinBack, Home::Lane(home)) => Home::Lane(lane.clone()).precede(home, self),
            _ => {
                if self.call(|| declare(&mut block)).unwrap().is_none() {
                    declare(&mut block).unwrap();
                }
            }
        }
        block.used_on.push(lane.device.ordinal());
        block.wrappers.extend(block.buffer.iter().map(|_| lane.id));
        self.blocks.insert(index, block);
    }

    pub fn free(&mut self, index: usize, end: End) {
        let Some(index) = wrap(&self.blocks, index) else { return };
        let Block { pool, handle, ptr, len, buffer, home, tag, used_on, .. } =
            self.blocks.remove(index);
        let device = self.member_by_id(pool).device.clone();
        if let Home::Lane(lane) = &home {
            lane.barrier(&self.sim);
            self.probe(lane, ptr, len, tag);
            self.sim.kernel(lane.stream(), ptr, len);
        }
        let lane = match (end, &home) {
            (End::On(lane) | End::After(lane), _) => self.lane_on(lane, &device, buffer.is_some()),
            (_, Home::Lane(lane)) => lane.clone(),
            _ => self.lane_on(0, &device, buffer.is_some()),
        };
        let mut waits = Vec::new();
        match end {
            _ if buffer.is_some() => {}
            End::Home | End::On(_) => home.precede(&lane, self),
            End::After(_) => waits.push(home.event()),
            End::NoQueue => {}
            End::Idle => {
                used_on.iter().for_each(|&device| self.device(device).synchronize().unwrap());
                home.event().synchronize().unwrap();
            }
        }
        self.sim.freed(ptr);

        let free_raw = |pool: &Pool| unsafe {
            match end {
                End::Home | End::On(_) => pool.free_raw(lane.on(), ptr),
                End::After(_) => pool.free_raw_after(lane.on(), ptr, &waits).map(drop),
                End::NoQueue => pool.free_raw(On::no_queue(), ptr),
                End::Idle => pool.free_idle(ptr),
            }
        };
        let free_buffer = |buffer: Buffer| match end {
            End::On(_) => buffer.free_on(lane.queue.as_ref().unwrap()),
            End::After(_) => buffer.free_after(lane.queue.as_ref().unwrap(), &[]).map(drop),
            End::Home => buffer.free(),
            End::NoQueue | End::Idle => {
                drop(buffer);
                Ok(())
            }
        };
        let freed =
            self.freeing(|| buffer.map_or_else(|| free_raw(handle.as_ref().unwrap()), free_buffer));
        // A raw free that fails must either take effect or leave the block live.
        if let Some(pool) = handle.filter(|pool| !freed && pool.find(ptr).is_some()) {
            free_raw(&pool).unwrap();
        }
        self.member_by_id(pool).last_freed = Some(ptr).filter(|ptr| !ptr.is_null());
    }

    /// Allocates and uses a block for the caller to keep, if the lane is on the pool's device.
    pub fn take(&mut self, pool: usize, lane: &Lane, len: usize) -> Option<DevicePtr> {
        let (handle, id) = (self.pool(pool), self.member(pool).id);
        if handle.device().ordinal() != lane.device.ordinal() {
            return None;
        }
        let ptr = self.allocating(id, len, false, false, || handle.alloc_raw(lane.on(), len))?;
        self.sim.allocated(lane.stream(), ptr, len);
        self.sim.kernel(lane.stream(), ptr, len);
        Some(ptr)
    }

    pub fn give(&mut self, pool: &Pool, lane: &Lane, ptr: DevicePtr) {
        self.sim.freed(ptr);
        let free = || unsafe { pool.free_raw(lane.on(), ptr) };
        if !self.freeing(free) && pool.find(ptr).is_some() {
            free().unwrap();
        }
    }

    /// A block's whole life.
    pub fn use_once(&mut self, pool: usize, lane: &Lane, len: usize) {
        let handle = self.pool(pool);
        if let Some(ptr) = self.take(pool, lane, len) {
            self.give(&handle, lane, ptr);
        }
    }
}
