//! Pools, and promises 2 to 5.

use streampool_pool::{
    Backing, Device, DevicePtr, Error, MemoryKind, Misuse, On, Pool, Request, Result,
};
use streampool_sim::{Call, Sim};

use crate::machine::{Machine, Pinned, wrap};
use crate::program::{End, MIB, Mistake, PoolSpec};

/// The unit to which promise 4 rounds a request.
const PAGE: usize = 2 * MIB;
/// More than any program frees.
const NO_BUDGET: usize = 1 << 50;

pub struct Member {
    pub id: usize,
    pub device: Device,
    /// `None` once dropped.
    pub pool: Option<Pool>,
    pub spec: PoolSpec,
    pub limit: Option<usize>,
    /// Whether other devices may touch its memory.
    pub reachable: bool,
    pub last_freed: Option<DevicePtr>,
}

impl Machine<'_> {
    pub fn new_pool(&mut self, spec: PoolSpec) {
        let (device, limit) = (self.device(spec.device), spec.limit_mib.map(|mib| mib * MIB));
        let mut builder = Pool::builder(&device)
            .kind(spec.kind)
            .backing(if spec.slabs { Backing::Slabs } else { Backing::Auto })
            .initial_size(spec.initial_mib * MIB)
            .pending_budget(spec.budget_mib.map_or(NO_BUDGET, |mib| mib * MIB));
        if let Some(limit) = limit {
            builder = builder.limit(limit);
        }
        if let Some(mib) = spec.threshold_mib {
            builder = builder.release_threshold(mib * MIB);
        }
        if spec.no_slack {
            builder = builder.slack(0.0);
        }
        match self.call(|| builder.build()) {
            Ok(pool) => {
                let (id, reachable) = (self.next_id(), spec.kind != MemoryKind::Device);
                self.pools.push(Member {
                    id,
                    device,
                    pool,
                    spec,
                    limit,
                    reachable,
                    last_freed: None,
                });
            }
            Err(Error::OutOfMemory(_)) if self.program.memory_mib.is_some() => {}
            Err(error) => panic!("{error}"),
        }
    }

    /// One of the pools that have not been dropped, or else a new one.
    pub fn member(&mut self, index: usize) -> &mut Member {
        if self.pools.iter().all(|member| member.pool.is_none()) {
            self.armed = None;
            self.new_pool(PoolSpec::default());
        }
        let mut open: Vec<_> = self.pools.iter_mut().filter(|it| it.pool.is_some()).collect();
        open.swap_remove(index % open.len())
    }

    pub fn member_by_id(&mut self, id: usize) -> &mut Member {
        self.pools.iter_mut().find(|member| member.id == id).unwrap()
    }

    pub fn pool(&mut self, index: usize) -> Pool {
        self.member(index).pool.clone().unwrap()
    }

    /// Whether no pool can come under pressure.
    pub fn is_plentiful(&self) -> bool {
        let unbounded = |it: &Member| it.limit.is_none() && it.spec.budget_mib.is_none();
        self.program.memory_mib.is_none() && self.pools.iter().all(unbounded)
    }

    /// Drops a pool with its buffers live and its raw blocks just freed.
    pub fn drop_pool(&mut self, index: usize) {
        let id = self.member(index).id;
        while let Some(raw) = self.blocks.iter().position(|it| it.pool == id && it.buffer.is_none())
        {
            self.free(raw, End::Home);
        }
        let (pool, waits) = (self.member_by_id(id).pool.take(), Sim::host_waits_of_this_thread());
        drop(pool);
        assert_eq!(Sim::host_waits_of_this_thread(), waits, "dropping a pool waited");
        self.dropped_a_pool = true;
    }

    /// Runs an allocation of `len` bytes, and holds it to promises 2 to 4.
    pub fn allocating<T>(
        &mut self,
        pool: usize,
        len: usize,
        may_order: bool,
        may_block: bool,
        alloc: impl FnOnce() -> Result<T>,
    ) -> Option<T> {
        let &mut Member { spec, limit, pool: Some(ref handle), .. } = self.member_by_id(pool)
        else {
            unreachable!("only open pools allocate");
        };
        let handle = handle.clone();
        let scarce = limit.is_some() || self.program.memory_mib.is_some() || self.armed.is_some();
        let (before, blocks, waits) =
            (handle.stats(), Sim::host_waits_of_this_thread(), self.sim.calls(Call::Wait));
        let result = self.call(alloc);
        let after = handle.stats();
        if Sim::host_waits_of_this_thread() > blocks && !may_block {
            assert!(scarce, "promise 2: the host waited though memory was plentiful");
            assert!(after.host_waits > before.host_waits, "promise 2: a host wait was not counted");
        }
        if self.sim.calls(Call::Wait) > waits && !may_order {
            assert!(scarce || spec.budget_mib.is_some(), "promise 3: a needless wait");
            let counted = after.inserted_waits > before.inserted_waits;
            assert!(counted || !matches!(result, Ok(Some(_))), "promise 3: a wait was not counted");
        }
        result.unwrap_or_else(|error| {
            assert!(scarce && matches!(error, Error::OutOfMemory(_)), "{error}");
            self.check_exhausted(pool, len, &error);
            None
        })
    }

    /// Promise 4. Memory that graphs or dropped pools own cannot be seen from here.
    fn check_exhausted(&mut self, pool: usize, len: usize, error: &Error) {
        let member = self.pools.iter().find(|member| member.id == pool).unwrap();
        let rivals = || {
            self.pools
                .iter()
                .filter(|it| it.device == member.device && it.spec.kind == member.spec.kind)
        };
        let paged =
            |it: &Member| it.pool.as_ref().is_some_and(|pool| pool.backing() == Backing::Pages);
        let graph_owned = |it: &Member| it.pool.as_ref().map_or(0, |pool| pool.stats().graph_owned);
        if self.capturing
            || self.dropped_a_pool
            || !rivals().all(|it| paged(it) && graph_owned(it) == 0)
        {
            return;
        }
        let stuck = |member: &Member| {
            let (pool, id) = (member.pool.as_ref().unwrap(), member.id);
            let blocks =
                self.blocks.iter().filter(|it| it.pool == id).filter_map(|it| pool.find(it.ptr));
            let pins = self.pins.iter().filter(|it| it.pool == id).map(|it| (it.ptr, it.len));
            self.sim.footprint(blocks.map(|it| (it.base, it.usable_size)).chain(pins))
        };
        let exceeds = |held: usize, bound: Option<usize>| {
            bound.is_some_and(|bound| held + len.next_multiple_of(PAGE) > bound)
        };
        let (own, all) = (stuck(member), rivals().map(stuck).sum());
        assert!(
            exceeds(own, member.limit)
                || exceeds(all, self.program.memory_mib.map(|mib| mib * MIB)),
            "promise 4: live and pinned pages are {own} bytes, {all} on the device, yet: {error}"
        );
    }

    /// Runs a free, which may not wait, and says whether it succeeded.
    pub fn freeing(&mut self, free: impl FnOnce() -> Result<()>) -> bool {
        let waits = Sim::host_waits_of_this_thread();
        let freed = self.call(free).unwrap().is_some();
        assert_eq!(Sim::host_waits_of_this_thread(), waits, "promise 2: a free waited");
        freed
    }

    pub fn trim(&mut self, index: usize, keep: usize) {
        let pool = self.pool(index);
        let before = pool.stats().reserved;
        if let Some(released) = self.call(|| pool.trim(keep)).unwrap() {
            let after = pool.stats().reserved;
            assert!(released <= before - after, "trim claims {released} of {before} - {after}");
        }
    }

    pub fn set_limit(&mut self, index: usize, limit: Option<usize>) {
        let pool = self.pool(index);
        match self.call(|| pool.set_limit(limit)) {
            Ok(Some(())) => self.member(index).limit = limit,
            Ok(None) => {}
            Err(error) => {
                assert!(limit.is_some_and(|limit| pool.stats().reserved > limit), "{error}")
            }
        }
    }

    pub fn pin(&mut self, index: usize) {
        let Some(block) = wrap(&self.blocks, index).map(|index| &self.blocks[index]) else {
            return;
        };
        let (pool, ptr, len) = (block.pool, block.ptr, block.len);
        if let Some(handle) = self.member_by_id(pool).pool.clone().filter(|_| len > 0) {
            let len = handle.find(ptr).unwrap().usable_size;
            let (_guard, physical) = (handle.pin(ptr).unwrap(), self.physical_ends(ptr, len));
            self.pins.push(Pinned { _guard, pool, ptr, len, physical });
        }
    }

    pub fn allow_peer(&mut self, index: usize) {
        let pool = self.pool(index);
        let peer = self.device(pool.device().ordinal() + 1);
        if self.call(|| pool.allow_peer(&peer)).unwrap().is_some() {
            self.member(index).reachable = true;
        }
    }

    pub fn misuse(&mut self, mistake: Mistake, at: usize) {
        let pool = self.pool(at);
        let (id, last_freed) = (self.member(at).id, self.member(at).last_freed);
        let lane = self.lane_on(at, pool.device(), false);
        let other = self.lane_on(at, &self.device(pool.device().ordinal() + 1), false);
        let live = self.blocks.iter().find(|block| block.pool == id && block.len > 1);
        let before = pool.stats();
        let free = |on: On, ptr| unsafe { pool.free_raw(on, ptr).unwrap_err() };
        let error = match (mistake, live, last_freed.filter(|&ptr| pool.find(ptr).is_none())) {
            (Mistake::Foreign, ..) => free(lane.on(), DevicePtr::new(0x1000)),
            (Mistake::Interior, Some(block), _) => free(lane.on(), block.ptr.offset(1)),
            (Mistake::DoubleFree, _, Some(ptr)) => free(lane.on(), ptr),
            (Mistake::Overflow, ..) => pool.alloc_raw(lane.on(), usize::MAX).unwrap_err(),
            (Mistake::Alignment, ..) => {
                pool.alloc_raw(lane.on(), Request::new(1).align(48)).unwrap_err()
            }
            (Mistake::WrongDevice, ..) if other.device != lane.device => {
                pool.alloc_raw(other.on(), 1).unwrap_err()
            }
            _ => return,
        };
        let Error::Misuse(misuse) = error else { panic!("{mistake:?} gave: {error}") };
        let named = match misuse {
            Misuse::DoubleFree(_) => mistake == Mistake::DoubleFree,
            // Freed memory may have gone back to the driver.
            Misuse::ForeignPointer(_) => matches!(mistake, Mistake::Foreign | Mistake::DoubleFree),
            Misuse::InteriorPointer { .. } => mistake == Mistake::Interior,
            Misuse::SizeOverflow(_) => mistake == Mistake::Overflow,
            Misuse::BadAlignment(_) => mistake == Mistake::Alignment,
            Misuse::WrongDevice { .. } => mistake == Mistake::WrongDevice,
            _ => false,
        };
        assert!(named, "{mistake:?} gave: {misuse}");
        let figures =
            |it: streampool_pool::Stats| (it.used, it.requested, it.reserved, it.allocs, it.frees);
        assert_eq!(figures(pool.stats()), figures(before), "{mistake:?} changed the pool");
    }

    fn open_pools(&self) -> impl Iterator<Item = (&Member, &Pool)> {
        self.pools.iter().filter_map(|member| Some((member, member.pool.as_ref()?)))
    }

    pub fn check_pools(&self) {
        let mut reserved = 0;
        for (member, pool) in self.open_pools() {
            pool.validate().unwrap();
            let stats = pool.stats();
            reserved += stats.reserved;
            assert_eq!(stats.reserved, stats.used + stats.pending + stats.cached, "{stats:?}");
            assert!(
                stats.requested <= stats.used && stats.reserved <= stats.peak_reserved,
                "{stats:?}"
            );
            assert!(
                member.limit.is_none_or(|limit| stats.reserved <= limit),
                "over the limit: {stats:?}"
            );
            if self.families.is_empty() && self.sim.failed_calls() == 0 {
                let own = self.blocks.iter().filter(|block| block.pool == member.id);
                assert_eq!(stats.requested, own.map(|block| block.len).sum(), "{stats:?}");
            }
        }
        let held = self.sim.usage().held;
        assert!(reserved <= held, "{reserved} bytes are reserved, and the driver gave {held}");
        if !self.dropped_a_pool {
            assert_eq!(reserved, held, "reserved bytes against the driver's count");
        }
    }

    /// With everything freed and finished, a trim leaves nothing.
    pub fn check_emptied(&self) {
        for (_, pool) in self.open_pools() {
            pool.trim(0).unwrap();
            let stats = pool.stats();
            assert_eq!((stats.reserved, stats.graph_owned, stats.pinned), (0, 0, 0), "{stats:?}");
            assert_eq!(stats.allocs, stats.frees, "{stats:?}");
        }
    }
}
