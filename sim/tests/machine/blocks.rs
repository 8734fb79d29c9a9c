//! Allocating, using and freeing, with no more ordering than promise 1 asks of a caller.

use std::sync::atomic::{AtomicU8, Ordering};

use streampool_pool::backend::{Driver, Identity};
use streampool_pool::internal::{DeviceInternals, Library, try_alloc, try_free};
use streampool_pool::{Buffer, DevicePtr, Event, MemoryKind, On, Pool, Request, Result};

use crate::lanes::Lane;
use crate::machine::{Machine, wrap};
use crate::program::{End, Extra, Make, Sort, Tell};
use crate::promises::Asked;
use crate::sharing::Exported;
use crate::undeclared::{Owner, Use};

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
    pub fn precede(&self, other: &Lane, machine: &Machine) {
        match self {
            Self::Lane(lane) if lane.id == other.id => {}
            Self::Lane(lane) if machine.program.seed % 2 == 1 => lane.link(other),
            _ => other.wait(&self.event()),
        }
    }
}

pub struct Block {
    pub pool: usize,
    pub ptr: DevicePtr,
    pub len: usize,
    pub buffer: Option<Buffer>,
    pub home: Home,
    /// The lanes whose `Queue` the buffer may hold.
    pub wrappers: Vec<usize>,
    /// What its first and last bytes hold.
    pub tag: u8,
    pub advised: bool,
    pub exported: Exported,
    /// It may have declared uses, the library's own included.
    pub tied: bool,
    pub undeclared: Vec<Use>,
}

impl Block {
    /// Orders its home after its undeclared uses.
    pub fn join_undeclared(&mut self) {
        if let Home::Lane(home) = &self.home {
            self.undeclared.drain(..).for_each(|it| it.precede(home));
        }
    }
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

impl Lane {
    pub fn tag(&self, ptr: DevicePtr, len: usize, tag: u8) {
        for at in ends(ptr, len) {
            // SAFETY: the simulator checks the queue and the address.
            unsafe { self.driver.fill(self.raw, at, tag, 1).unwrap() };
        }
    }

    pub fn probe(&self, ptr: DevicePtr, len: usize, expected: u8) -> impl Iterator<Item = Probe> {
        ends(ptr, len).map(move |at| {
            let probe = Probe { found: Box::new((!expected).into()), expected, at };
            // SAFETY: the machine keeps its probes until all work has run.
            unsafe { self.driver.download(self.raw, probe.found.as_ptr(), at, 1).unwrap() };
            probe
        })
    }
}

impl Machine<'_> {
    /// Some programs call as CuPy's hook does, which keeps the interpreter's lock if it can.
    fn tries_quick_calls(&self) -> bool {
        self.program.seed.is_multiple_of(3)
    }

    pub fn alloc(&mut self, pool: usize, lane: usize, len: usize, extra: Extra, make: Make) {
        let (handle, pool) = (self.pool(pool), self.member(pool));
        let safe = matches!(make, Make::Safe | Make::SafeAfter(_) | Make::SafeSync);
        let sync = matches!(make, Make::Sync | Make::SafeSync);
        let mut lane = self.lane_on(lane, handle.device(), safe);
        // Host memory is real, and zeroing much of it would take most of a run's time.
        let real = handle.kind() != MemoryKind::Device;
        let (request, align, zeroed) = match extra {
            Extra::Aligned(align) => (Request::new(len).alignment(align), align, false),
            Extra::Zeroed if !real || len <= 1 << 16 => (Request::new(len).zeroed(), 1, true),
            Extra::Isolated if !real => (Request::new(len).isolated(), 1, true),
            _ => (Request::new(len), 1, false),
        };
        self.pools[pool].has_isolated |= extra == Extra::Isolated;
        let other = match make {
            Make::After(other) | Make::SafeAfter(other) => {
                Some(self.lane_on(other, handle.device(), false))
            }
            _ => None,
        };
        if !sync {
            self.await_uses(&lane);
        }
        let waits: Vec<_> = other.iter().map(Lane::record).collect();
        // Where a queue's order is loose or unknown, it waits for its own zeroing.
        let may_order = other.is_some() || zeroed && self.in_order(&lane).is_none();
        let asked = Asked {
            len,
            align,
            lane: self.in_order(&lane),
            may_order,
            may_block: sync && zeroed,
            ..Asked::default()
        };

        let raw = |ptr, done| (ptr, (None, done));
        let owned = |buffer: Buffer, done| (buffer.ptr(), (Some(buffer), done));
        let queue = || lane.queue.as_ref().unwrap();
        let quick = || try_alloc(&handle, lane.on(), len, Library::CuPy);
        let is_quick = self.tries_quick_calls() && extra == Extra::Plain;
        let made = self.allocating(pool, asked, || match make {
            Make::Raw if is_quick && let Some((ptr, _)) = quick() => Ok(raw(ptr, None)),
            Make::Raw => handle.alloc_raw(lane.on(), request).map(|it| raw(it, None)),
            Make::Sync => handle.alloc_raw(On::no_queue(), request).map(|it| raw(it, None)),
            Make::After(_) => {
                handle.alloc_raw_after(lane.on(), request, &waits).map(|it| raw(it.0, Some(it.1)))
            }
            Make::Safe => handle.alloc(queue(), request).map(|it| owned(it, None)),
            Make::SafeSync => handle.alloc_sync(request).map(|it| owned(it, None)),
            Make::SafeAfter(_) => {
                handle.alloc_after(queue(), request, &waits).map(|it| owned(it.0, Some(it.1)))
            }
        });
        let Some((ptr, (mut buffer, done))) = made else { return };
        let lost = self.faults.is_lost();
        if let (Some(other), Some(done), false) = (other, done, safe || lost) {
            other.wait(&done);
            lane = other;
        }
        match sync {
            true => self.sim.allocated_sync(ptr, len),
            false => self.sim.allocated(lane.stream(), ptr, len),
        }
        let tag = (self.next_id() % 100 + 1) as u8;
        if !lost {
            if let Some(buffer) = buffer.as_mut().filter(|_| sync) {
                self.faults.insist(|| buffer.move_to(lane.queue.as_ref().unwrap()));
            }
            if zeroed {
                self.probes.extend(lane.probe(ptr, len, 0));
                lane.barrier();
            }
            if handle.kind() == MemoryKind::Shared {
                assert!(ends(ptr, len).all(|at| self.sim.advice(at).is_empty()), "stale advice");
            }
            lane.tag(ptr, len, tag);
            self.sim.kernel(lane.stream(), ptr, len);
        }
        self.blocks.push(Block {
            pool,
            ptr,
            len,
            wrappers: buffer.iter().map(|_| lane.id).collect(),
            buffer,
            home: Home::Lane(lane),
            tag,
            advised: false,
            exported: Exported::No,
            tied: sync && safe,
            undeclared: Vec::new(),
        });
    }

    pub fn use_elsewhere(&mut self, index: usize, lane: usize, tell: Tell) {
        let Some(index) = wrap(&self.blocks, index) else { return };
        let member = &self.pools[self.blocks[index].pool];
        let Some(pool) = member.view().cloned() else { return };
        let (device, anywhere) = (pool.device(), member.reachable && tell != Tell::Move);
        let mut block = self.blocks.remove(index);
        let registered = block.buffer.is_some() || tell == Tell::Beforehand;
        let lane = self.lane_where(lane, device, Sort::Created, |lane| {
            (anywhere || lane.device == *device) && (lane.queue.is_some() || !registered)
        });
        let (Block { ptr, len, .. }, faults) = (&block, &self.faults);
        let (ptr, len) = (*ptr, *len);
        let declare = |block: &Block| {
            faults.insist(|| match &block.buffer {
                Some(buffer) => buffer.record_use(lane.queue.as_ref().unwrap()),
                None => pool.record_use(lane.on(), ptr),
            })
        };
        if tell == Tell::Move {
            block.join_undeclared();
        }
        match (tell, &mut block.buffer) {
            (Tell::Move, Some(it)) => faults.insist(|| it.move_to(lane.queue.as_ref().unwrap())),
            _ => block.home.precede(&lane, self),
        }
        if tell == Tell::Beforehand {
            declare(&block);
        }
        self.sim.kernel(lane.stream(), ptr, len);
        match (tell, &block.home) {
            (Tell::Beforehand, _) => {}
            (Tell::Move, _) => block.home = Home::Lane(lane.clone()),
            (Tell::JoinBack, Home::Lane(home)) => Home::Lane(lane.clone()).precede(home, self),
            _ => declare(&block),
        }
        self.crossed |= lane.device != *device;
        block.tied = true;
        block.wrappers.extend(block.buffer.iter().map(|_| lane.id));
        self.blocks.insert(index, block);
    }

    pub fn free(&mut self, index: usize, end: End) {
        let Some(index) = wrap(&self.blocks, index) else { return };
        let Block {
            pool: id,
            ptr,
            len,
            buffer,
            home,
            tag,
            advised,
            exported,
            tied,
            undeclared,
            ..
        } = self.blocks.remove(index);
        let Some(pool) = self.pools[id].view().cloned() else { return };
        if let Home::Lane(lane) = &home {
            lane.barrier();
            self.probes.extend(lane.probe(ptr, len, tag));
            self.sim.kernel(lane.stream(), ptr, len);
        }
        let lane = match (end, &home) {
            (End::On(at) | End::After(at), _) => self.lane_on(at, pool.device(), buffer.is_some()),
            (_, Home::Lane(lane)) => lane.clone(),
            _ => self.lane_on(0, pool.device(), buffer.is_some()),
        };
        let tied = tied || advised || exported != Exported::No;
        let on_lane = match end {
            End::Home => buffer.is_none() || matches!(home, Home::Lane(_)),
            End::On(_) | End::After(_) => buffer.is_none(),
            End::NoQueue | End::Idle => false,
        };
        let (alone, mut waits) = ((on_lane && !tied).then_some(lane.id), Vec::new());
        let is_home = matches!(&home, Home::Lane(home) if home.id == lane.id);
        // A guest's free may name its stream by id alone, in case that is gone.
        let absent = match lane.owner {
            Some(Owner::Guest(.., guest)) if end == End::NoQueue && is_home => {
                // SAFETY: the lane is alive.
                let identity = self.faults.insist(|| unsafe { lane.device.identify(lane.raw) });
                Some((identity.unwrap_or(Identity::Unknown), guest))
            }
            _ => None,
        };
        let by_owner = lane.owner.is_some() && is_home && (end == End::Home || absent.is_some());
        match (lane.owner.filter(|_| by_owner), &home) {
            (Some(owner), _) => self.unawaited.extend(undeclared.into_iter().map(|it| (owner, it))),
            (None, Home::Lane(home)) => undeclared.iter().for_each(|it| it.precede(home)),
            (None, Home::After(_)) => {
                assert!(undeclared.is_empty(), "its lane waited before it went")
            }
        }
        match end {
            _ if buffer.is_some() => {}
            End::Home | End::On(_) => home.precede(&lane, self),
            End::After(_) => waits.push(home.event()),
            End::NoQueue => {}
            End::Idle => {
                let event = home.event();
                self.faults.insist(|| event.synchronize());
            }
        }
        self.let_go(ptr);
        let may_order = advised || !waits.is_empty();
        let Some(buffer) = buffer else {
            // SAFETY: the block's work is declared, or ordered before each of these frees as it asks.
            self.give_by(id, may_order, |pool| unsafe {
                match end {
                    End::Home if self.tries_quick_calls() && try_free(pool, lane.on(), ptr) => {
                        Ok(())
                    }
                    End::Home | End::On(_) => pool.free_raw(lane.on(), ptr),
                    End::After(_) => pool.free_raw_after(lane.on(), ptr, &waits).map(drop),
                    End::NoQueue => match &absent {
                        Some((id, guest)) => {
                            pool.free_raw(lane.device.absent_stream(id, *guest), ptr)
                        }
                        None => pool.free_raw(On::no_queue(), ptr),
                    },
                    End::Idle => pool.free_idle(ptr),
                }
            });
            return self.pools[id].dismiss(ptr, alone, by_owner && !tied);
        };
        let failed = self.sim.failed_calls();
        self.freeing(may_order, || match end {
            End::On(_) => buffer.free_on(lane.queue.as_ref().unwrap()),
            End::After(_) => buffer.free_after(lane.queue.as_ref().unwrap(), &[]).map(drop),
            End::Home => buffer.free(),
            End::NoQueue | End::Idle => {
                drop(buffer);
                Ok(())
            }
        });
        // One failure is survived. After a second the block may stay live, to be freed by pointer.
        if self.sim.failed_calls() > failed + 1 && pool.find(ptr).is_some() {
            // SAFETY: its buffer is gone, and its work is on this device or declared.
            self.give_by(id, true, |pool| unsafe { pool.free_raw(On::no_queue(), ptr) });
        }
        self.pools[id].dismiss(ptr, alone, by_owner && !tied);
    }

    /// Allocates and uses a block for the caller to keep, if the lane is on the pool's device.
    pub fn take(&mut self, pool: usize, lane: &Lane, len: usize) -> Option<Taken> {
        let (handle, pool) = (self.pool(pool), self.member(pool));
        if *handle.device() != lane.device || len == 0 {
            return None;
        }
        self.await_uses(lane);
        let alloc = || Ok((handle.alloc_raw(lane.on(), len)?, ()));
        let asked = Asked { len, lane: self.in_order(lane), ..Asked::default() };
        let (ptr, ()) = self.allocating(pool, asked, alloc)?;
        self.sim.allocated(lane.stream(), ptr, len);
        self.sim.kernel(lane.stream(), ptr, len);
        Some(Taken { pool, ptr })
    }

    pub fn give(&mut self, Taken { pool, ptr }: Taken, lane: &Lane) {
        self.sim.freed(ptr);
        // SAFETY: callers have ordered the lane after the block's work, or a graph holds it.
        self.give_by(pool, false, |pool| unsafe { pool.free_raw(lane.on(), ptr) });
        self.pools[pool].dismiss(ptr, None, false);
    }

    /// A raw free that fails must leave the block live, so it can be tried again.
    fn give_by(&self, id: usize, may_order: bool, free: impl Fn(&Pool) -> Result<()>) {
        let pool = self.pools[id].view().unwrap();
        if !self.freeing(may_order, || free(pool)) && !self.faults.is_lost() {
            self.faults.insist(|| free(pool));
        }
    }

    /// A block's whole life.
    pub fn use_once(&mut self, pool: usize, lane: &Lane, len: usize) {
        if let Some(block) = self.take(pool, lane, len) {
            self.give(block, lane);
        }
    }
}

/// A raw block that its taker looks after.
#[derive(Clone, Copy)]
pub struct Taken {
    pub pool: usize,
    pub ptr: DevicePtr,
}
