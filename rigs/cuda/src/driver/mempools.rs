//! Memory pools and stream-ordered allocation. Each block is a slab of its own, so a pool's reserved
//! bytes are only a figure.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::sync::{Mutex, MutexGuard};

use cudarc::driver::sys::CUgraphNodeType::*;
use streampool_pool::backend::Driver;

use super::allocations::release;
use super::contexts::{context, primary};
use super::devices::{can_reach, ordinal};
use super::pages::Location;
use super::slabs::Kind;
use super::state::*;
use super::streams::{Stream, stream};
use super::worker;

/// NVIDIA's pools grow by this much.
const CHUNK: usize = 32 << 20;
const FIRST_DEFAULT: usize = 0xD000;
/// Stands for the pool of a block whose free has been enqueued.
const FREED: usize = 1;

/// The start of `CUmemPoolProps`.
#[repr(C)]
struct Properties {
    kind: c_uint,
    handle_types: c_uint,
    location: Location,
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    location: Location,
    _flags: c_uint,
}

#[derive(Default)]
struct Pool {
    device: usize,
    threshold: usize,
    reserved: usize,
    peak_reserved: usize,
    peak_used: usize,
}

struct Pools {
    all: BTreeMap<usize, Pool>,
    /// By ordinal.
    current: BTreeMap<usize, usize>,
}

fn pools() -> MutexGuard<'static, Pools> {
    static POOLS: Mutex<Pools> =
        Mutex::new(Pools { all: BTreeMap::new(), current: BTreeMap::new() });
    POOLS.lock().unwrap()
}

impl Pools {
    fn default_of(&mut self, device: usize) -> usize {
        self.all.entry(FIRST_DEFAULT + device).or_insert(Pool { device, ..Pool::default() });
        FIRST_DEFAULT + device
    }

    fn current_of(&mut self, device: usize) -> usize {
        self.current.get(&device).copied().unwrap_or_else(|| self.default_of(device))
    }

    fn get(&mut self, handle: usize) -> Outcome<&mut Pool> {
        self.all.get_mut(&handle).ok_or(Failure::Finding("no such pool"))
    }
}

fn used(pool: usize) -> usize {
    let tables = tables();
    let own = tables.slabs.values().filter(|it| it.details.pool == pool && !it.details.in_graph);
    own.map(|slab| slab.size).sum()
}

impl Pool {
    fn trim(&mut self, handle: usize, keep: usize) {
        self.reserved = self.reserved.min(keep).max(used(handle)).next_multiple_of(CHUNK);
    }
}

fn alloc(size: usize, handle: Option<usize>, stream: Stream) -> Outcome<usize> {
    let mut pools = pools();
    let handle = handle.unwrap_or_else(|| pools.current_of(stream.device()));
    let pool = pools.get(handle)?;
    if size == 0 {
        return Ok(0);
    }
    let (owner, in_graph) =
        (context(primary(pool.device))?, stream.admit(CU_GRAPH_NODE_TYPE_MEM_ALLOC)?);
    let base = tables().add_slab(owner, Kind::Device, size, None)?;
    tables()
        .slabs
        .entry(base)
        .and_modify(|it| (it.details.pool, it.details.in_graph) = (handle, in_graph));
    pool.trim(handle, usize::MAX);
    pool.peak_used = pool.peak_used.max(used(handle));
    pool.peak_reserved = pool.peak_reserved.max(pool.reserved);
    Ok(base)
}

unsafe fn free(ptr: usize, stream: Stream) -> Outcome {
    if ptr == 0 {
        return Ok(());
    }
    let slab = tables().slabs.get(&ptr).filter(|it| it.kind == Kind::Device).map(|it| it.details);
    let details = slab.filter(|it| it.pool != FREED).ok_or(Failure::Finding("no such block"))?;
    if stream.admit_work()?.is_some() {
        require(details.in_graph, "a graph frees only what a graph has allocated")?;
        // It stays for every launch.
        return stream.admit(CU_GRAPH_NODE_TYPE_MEM_FREE).map(drop);
    }
    tables().slabs.entry(ptr).and_modify(|slab| slab.details.pool = FREED);
    if stream.finish(false)? {
        return release(ptr);
    }
    let (end, device) = (stream.mark()?, stream.device());
    let done = move || driver(device).is_complete(end).expect("the event is the rig's");
    worker::when(done, move || {
        driver(device).destroy_event(end).expect("the event is the rig's");
        release(ptr).expect("nothing else frees it");
    });
    Ok(())
}

fn per_thread(handle: usize) -> Outcome<Stream> {
    stream(if handle == 0 { 2 } else { handle })
}

api! {
    fn cuDeviceGetDefaultMemPool(pool: *mut usize, device: c_int) {
        *pool = pools().default_of(ordinal(device)?)
    }

    fn cuDeviceGetMemPool(pool: *mut usize, device: c_int) {
        *pool = pools().current_of(ordinal(device)?)
    }

    fn cuDeviceSetMemPool(device: c_int, pool: usize) {
        let (device, mut pools) = (ordinal(device)?, pools());
        require(pools.get(pool)?.device == device, "the pool is another device's")?;
        pools.current.insert(device, pool);
    }

    fn cuMemPoolCreate(pool: *mut usize, properties: *const Properties) {
        let Properties { kind, handle_types, location } = *properties;
        require(kind == 1 && handle_types <= 1, "not pinned, or an unknown handle type")?;
        let device = location.device()?.ok_or(Failure::Finding("the rig has no host pools"))?;
        *pool = tables().new_handle();
        pools().all.insert(*pool, Pool { device, ..Pool::default() });
    }

    // Its blocks stay valid, and its device goes back to the default pool.
    fn cuMemPoolDestroy(pool: usize) {
        let mut pools = pools();
        require(pool != FIRST_DEFAULT + pools.get(pool)?.device, "that is a default pool")?;
        pools.all.remove(&pool);
        pools.current.retain(|_, current| *current != pool);
    }

    fn cuMemPoolGetAttribute(handle: usize, attribute: c_uint, value: *mut usize) {
        let mut pools = pools();
        let pool = pools.get(handle)?;
        // The driver does this at each wait.
        pool.trim(handle, pool.threshold);
        let all = [pool.threshold, pool.reserved, pool.peak_reserved, used(handle), pool.peak_used];
        let found = (attribute as usize).checked_sub(4).and_then(|index| all.get(index));
        *value = *found.ok_or(Failure::Finding("the rig lacks that attribute"))?;
    }

    fn cuMemPoolSetAttribute(handle: usize, attribute: c_uint, value: *const usize) {
        let mut pools = pools();
        let pool = pools.get(handle)?;
        match attribute {
            1..=3 => {}
            4 => pool.threshold = *value,
            6 if *value == 0 => pool.peak_reserved = pool.reserved,
            8 if *value == 0 => pool.peak_used = used(handle),
            _ => return Err(Failure::Finding("that cannot be set, or only to 0")),
        }
    }

    fn cuMemPoolTrimTo(handle: usize, keep: usize) {
        pools().get(handle)?.trim(handle, keep)
    }

    // The rig opens the device's other slabs with the pool's.
    fn cuMemPoolSetAccess(handle: usize, list: *const Access, count: usize) {
        let owner = pools().get(handle)?.device;
        for index in 0..count {
            let user = (*list.add(index)).location.device()?.filter(|&user| can_reach(user, GPUS[owner]));
            let user = user.ok_or(status(CUDA_ERROR_INVALID_DEVICE))?;
            let pair = (primary(user), primary(owner));
            tables().peers.insert(pair);
        }
    }

    fn cuMemAllocAsync(ptr: *mut usize, size: usize, on: usize) {
        *ptr = alloc(size, None, stream(on)?)?
    }

    fn cuMemAllocAsync_ptsz(ptr: *mut usize, size: usize, on: usize) {
        *ptr = alloc(size, None, per_thread(on)?)?
    }

    fn cuMemAllocFromPoolAsync(ptr: *mut usize, size: usize, pool: usize, on: usize) {
        *ptr = alloc(size, Some(pool), stream(on)?)?
    }

    fn cuMemFreeAsync(ptr: usize, on: usize) {
        free(ptr, stream(on)?)?
    }

    fn cuMemFreeAsync_ptsz(ptr: usize, on: usize) {
        free(ptr, per_thread(on)?)?
    }
}
