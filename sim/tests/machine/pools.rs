//! Making, dropping and adjusting pools.

use std::collections::{BTreeMap, BTreeSet};

use streampool_pool::{Backing, Device, DevicePtr, Error, MemoryKind, Pin, Pool, PoolBuilder};
use streampool_sim::Sim;

use crate::handler::Handler;
use crate::machine::{Machine, wrap};
use crate::pending::Pending;
use crate::private::Framework;
use crate::program::{MIB, PoolSpec, Without};

/// More than any program frees.
const NO_BUDGET: usize = 1 << 50;

/// A pool, and what it should hold.
pub struct Member {
    pub device: Device,
    /// `None` once dropped.
    pub pool: Option<Pool>,
    /// A handle that does not keep it open, from the time of its first block.
    pub window: Option<Pool>,
    pub spec: PoolSpec,
    pub limit: Option<usize>,
    /// Whether other devices may touch its memory.
    pub reachable: bool,
    pub last_freed: Option<DevicePtr>,
    /// The size asked for and the size given.
    pub live: BTreeMap<DevicePtr, (usize, usize)>,
    /// The tag of each of those.
    pub tags: BTreeMap<DevicePtr, &'static str>,
    /// Those that have slept with no backup, and have not been written since.
    pub lost: BTreeSet<DevicePtr>,
    pub has_isolated: bool,
    pub pending: Pending,
    pub used: usize,
    pub peak_used: usize,
    /// Its host waits and inserted waits, as last seen.
    pub counted: (u64, u64),
    pub handler: Handler,
    pub framework: Option<Framework>,
}

impl Member {
    pub fn view(&self) -> Option<&Pool> {
        self.pool.as_ref().or(self.window.as_ref())
    }

    /// Its budget for pending frees, or for a default pool the least that that can be.
    pub fn budget(&self) -> Option<usize> {
        self.spec.budget_mib.or(self.spec.default.then_some(256)).map(|mib| mib * MIB)
    }
}

pub struct Pinned {
    _guard: Pin,
    pub pool: usize,
    pub ptr: DevicePtr,
    pub len: usize,
    pub physical: [Option<usize>; 2],
}

fn builder(device: &Device, spec: PoolSpec, has_pages: bool) -> PoolBuilder {
    let mut builder = Pool::builder(device)
        .settings(&format!("check={},passthrough={}", spec.check, spec.passthrough))
        .unwrap()
        .kind(spec.kind)
        .backing(if spec.slabs { Backing::Slabs } else { Backing::Auto })
        .initial_size(spec.initial_mib * MIB)
        .headroom(spec.headroom_mib * MIB)
        .shareable(spec.shareable)
        .pending_budget(spec.budget_mib.map_or(NO_BUDGET, |mib| mib * MIB));
    if has_pages && spec.kind == MemoryKind::Device && !spec.slabs && !spec.passthrough {
        builder = builder.spill(spec.spill_mib * MIB);
    }
    if spec.private_slabs {
        builder = builder.settings("private_backing=slabs").unwrap();
    }
    if let Some(mib) = spec.limit_mib {
        builder = builder.limit(mib * MIB);
    }
    if let Some(mib) = spec.threshold_mib {
        builder = builder.release_threshold(mib * MIB);
    }
    if let Some(bytes) = spec.alignment {
        builder = builder.alignment(bytes);
    }
    spec.slack.into_iter().fold(builder, PoolBuilder::slack)
}

impl Machine<'_> {
    pub fn new_pool(&mut self, spec: PoolSpec) {
        let (device, handler) = (self.device(spec.device), Handler::default());
        let made = self.faults.attempt(|| match spec.default {
            true => device.default_pool(spec.kind),
            false => handler.attach(builder(&device, spec, !self.lacks(Without::Pages))).build(),
        });
        match made {
            Ok(Some(pool)) => self.enrol(pool, spec, handler),
            Ok(None) => self.unseen = true,
            Err(Error::OutOfMemory(_)) if self.program.memory_mib.is_some() => self.unseen = true,
            Err(error) => panic!("{error}"),
        }
    }

    fn enrol(&mut self, pool: Pool, spec: PoolSpec, handler: Handler) {
        let device = pool.device().clone();
        let same = |it: &&mut Member| {
            spec.default && it.spec.default && (&it.device, it.spec.kind) == (&device, spec.kind)
        };
        if let Some(member) = self.pools.iter_mut().find(same) {
            assert!(member.view().is_none_or(|old| *old == pool), "a second default pool");
            return member.pool = Some(pool);
        }
        self.pools.push(Member {
            device,
            pool: Some(pool),
            window: None,
            spec,
            limit: spec.limit_mib.map(|mib| mib * MIB),
            reachable: spec.kind != MemoryKind::Device,
            last_freed: None,
            live: BTreeMap::new(),
            tags: BTreeMap::new(),
            lost: BTreeSet::new(),
            has_isolated: false,
            pending: Pending::new(&self.sim),
            used: 0,
            peak_used: 0,
            counted: (0, 0),
            handler,
            framework: None,
        });
    }

    /// The position of one of the pools that have not been dropped, or else of a new one.
    pub fn member(&mut self, index: usize) -> usize {
        let open = || (0..self.pools.len()).filter(|&id| self.pools[id].pool.is_some());
        index.checked_rem(open().count()).and_then(|nth| open().nth(nth)).unwrap_or_else(|| {
            let (device, spec) = (self.device(0), PoolSpec::default());
            let handler = Handler::default();
            self.enrol(
                self.faults.insist(|| {
                    handler.attach(builder(&device, spec, !self.lacks(Without::Pages))).build()
                }),
                spec,
                handler,
            );
            self.pools.len() - 1
        })
    }

    pub fn pool(&mut self, index: usize) -> Pool {
        let id = self.member(index);
        self.pools[id].pool.clone().unwrap()
    }

    /// Whether no pool can come under pressure.
    pub fn is_plentiful(&self) -> bool {
        let unbounded = |it: &Member| it.limit.is_none() && it.budget().is_none();
        let plan = *self.faults.plan();
        let has_no_faults = plan.armed.is_none() && plan.percent == 0;
        has_no_faults && self.program.memory_mib.is_none() && self.pools.iter().all(unbounded)
    }

    /// Drops a pool with its blocks live. The raw ones are later freed by their pointers alone.
    pub fn drop_pool(&mut self, index: usize) {
        let id = self.member(index);
        // These are held to the rules for frees, which may wait in a debugging mode.
        self.free_private_blocks(id);
        let waits = Sim::host_waits_of_this_thread();
        let member = &mut self.pools[id];
        self.unseen |= member.window.is_none();
        self.faults.dispose(member.framework.take());
        self.faults.dispose(member.pool.take());
        assert_eq!(Sim::host_waits_of_this_thread(), waits, "dropping a pool waited");
        for &ptr in member.live.keys() {
            assert_eq!(member.device.pool_of(ptr).unwrap(), member.window);
        }
    }

    pub fn trim(&mut self, index: usize, keep: usize) {
        let pool = self.pool(index);
        let before = pool.stats().reserved;
        if let Some(released) = self.faults.attempt(|| pool.trim(keep)).unwrap() {
            assert_eq!(released, before - pool.stats().reserved, "what a trim claims");
            assert!(before > keep || released == 0, "a trim of {before} bytes to {keep}");
        }
    }

    pub fn set_limit(&mut self, index: usize, limit: Option<usize>) {
        let (id, pool) = (self.member(index), self.pool(index));
        match self.faults.attempt(|| pool.set_limit(limit)) {
            Ok(Some(())) => self.pools[id].limit = limit,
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
        let (pool, ptr, member) = (block.pool, block.ptr, &self.pools[block.pool]);
        if let Some(&(_, len)) = member.live.get(&ptr) {
            let _guard = member.view().unwrap().pin(ptr.offset(len - 1)).unwrap();
            self.pins.push(Pinned {
                _guard,
                pool,
                ptr,
                len,
                physical: self.physical_ends(ptr, len),
            });
        }
    }

    pub fn physical_ends(&self, ptr: DevicePtr, len: usize) -> [Option<usize>; 2] {
        [0, len - 1].map(|offset| self.sim.physical(ptr.offset(offset)))
    }

    pub fn allow_peer(&mut self, index: usize) {
        let (id, pool) = (self.member(index), self.pool(index));
        let peer = self.device(pool.device().ordinal() + 1);
        if self.faults.attempt(|| pool.allow_peer(&peer)).unwrap().is_some() {
            self.pools[id].reachable = true;
            // Owners' frees now wait for the peer too.
            self.crossed |= self.has_owners;
        }
    }
}
