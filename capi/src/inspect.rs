//! What a pool and its blocks say about themselves.

use std::ffi::c_void;

use streampool::{Backing, DevicePtr, Error, Misuse};

use crate::args::{lend, need, size_at, write_struct};
use crate::device::streampool_device_t;
use crate::lookup::pool_of;
use crate::pool::{kind_for_c, streampool_kind_t, streampool_pool_t};
use crate::status::{boundary, streampool_status_t};

/// What a pool's memory is made of. Later versions may add others.
#[repr(i32)]
pub enum streampool_backing_t {
    /// Physical pages that move to where they are needed.
    STREAMPOOL_BACKING_PAGES = 1,
    /// Plain driver allocations.
    STREAMPOOL_BACKING_SLABS = 2,
}

/// What a pool is.
#[repr(C)]
pub struct streampool_pool_info_t {
    /// The size of this struct, which the caller sets.
    pub struct_size: usize,
    /// The device whose memory it holds.
    pub device: *mut streampool_device_t,
    /// Tells it from all other pools of this copy of the library.
    pub id: u64,
    /// The kind of its memory.
    pub kind: streampool_kind_t,
    /// Whether it is on pages or slabs.
    pub backing: streampool_backing_t,
    /// The most bytes that it may hold, or `SIZE_MAX`.
    pub limit: usize,
    /// Whether its blocks can be exported.
    pub shareable: bool,
}

/// Describes a pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_pool_info(
    pool: Option<&streampool_pool_t>,
    info: *mut streampool_pool_info_t,
) -> streampool_status_t {
    boundary(|| {
        need!(pool);
        let ours = streampool_pool_info_t {
            struct_size: 0,
            device: lend(pool.device),
            id: pool.pool.id().get(),
            kind: kind_for_c(pool.pool.kind()),
            backing: match pool.pool.backing() {
                Backing::Pages => streampool_backing_t::STREAMPOOL_BACKING_PAGES,
                _ => streampool_backing_t::STREAMPOOL_BACKING_SLABS,
            },
            limit: pool.pool.limit().unwrap_or(usize::MAX),
            shareable: pool.pool.is_shareable(),
        };
        // SAFETY: the caller passes such a struct.
        unsafe { write_struct(info, "info", ours) }
    })
}

/// A live block.
#[repr(C)]
pub struct streampool_block_info_t {
    /// The size of this struct, which the caller sets.
    pub struct_size: usize,
    /// Its first byte.
    pub base: *mut c_void,
    /// The size that was asked for.
    pub size: usize,
    /// The size that it was rounded to, all of which may be used.
    pub usable_size: usize,
    /// Its pool's device.
    pub device: *mut streampool_device_t,
    /// The `id` of its pool.
    pub pool_id: u64,
    /// Where it lives.
    pub kind: streampool_kind_t,
}

/// Describes the live block that holds `ptr`, in any pool of `device`'s back end. If there is none,
/// the status is `STREAMPOOL_FOREIGN_POINTER` or `STREAMPOOL_DOUBLE_FREE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_find(
    device: Option<&streampool_device_t>,
    ptr: *const c_void,
    info: *mut streampool_block_info_t,
) -> streampool_status_t {
    boundary(|| {
        need!(device);
        // SAFETY: the caller passes such a struct.
        unsafe { size_at(info, "info") }?;
        let ptr = DevicePtr::from_ptr(ptr);
        let block = pool_of(device, ptr)?.find(ptr).ok_or(Error::from(Misuse::DoubleFree(ptr)))?;
        let ours = streampool_block_info_t {
            struct_size: 0,
            base: block.base.as_ptr(),
            size: block.size,
            usable_size: block.usable_size,
            device: lend(device.sibling(block.device.ordinal())?),
            pool_id: block.pool.get(),
            kind: kind_for_c(block.kind),
        };
        // SAFETY: the caller passes such a struct.
        unsafe { write_struct(info, "info", ours) }
    })
}

/// A pool's figures: exact when it is quiet, and each a recent value while threads are in it.
/// `reserved + asleep + spilled = used + pending + cached`.
#[repr(C)]
pub struct streampool_stats_t {
    /// The size of this struct, which the caller sets.
    pub struct_size: usize,
    /// Bytes in live blocks, as rounded.
    pub used: usize,
    /// Bytes in live blocks, as asked for.
    pub requested: usize,
    /// Freed bytes that the pool has not yet seen complete. Their own queue can reuse them.
    pub pending: usize,
    /// Free bytes that any queue can have.
    pub cached: usize,
    /// All bytes held from the back end.
    pub reserved: usize,
    /// Bytes in pinned pages or slabs, whatever they hold.
    pub pinned: usize,
    /// The part of `used` and `pending` that graphs hold.
    pub graph_owned: usize,
    /// The part of `used` and `pending` in exported blocks.
    pub exported: usize,
    /// The most that `used` has been. It is exact for one queue. For several it is sampled at each
    /// allocation that no bucket serves, so it may miss a peak that buckets alone made.
    pub peak_used: usize,
    /// The most that `reserved` has been. It is always exact.
    pub peak_reserved: usize,
    /// Allocations of more than 0 bytes.
    pub allocs: u64,
    /// Their frees.
    pub frees: u64,
    /// Allocations served by their queue's buckets.
    pub bucket_hits: u64,
    /// Allocations served by their queue's own free ranges.
    pub own_range_hits: u64,
    /// Allocations served by other frees: complete, ordered before their queue, or waited for.
    pub completed_hits: u64,
    /// Allocations for which pages moved.
    pub moves: u64,
    /// Allocations for which the pool grew, and no page moved.
    pub growths: u64,
    /// Times that the pool made one queue wait for another.
    pub inserted_waits: u64,
    /// Times that an allocation blocked the host: as a last attempt, or to zero with no queue.
    pub host_waits: u64,
    /// All driver calls made for this pool.
    pub driver_calls: u64,
    /// Those that created, mapped, unmapped or released a page.
    pub page_calls: u64,
    /// The part of `used` and `pending` that is asleep, and so not in `reserved`.
    pub asleep: usize,
    /// Bytes of host memory for the backups of sleeps.
    pub backup: usize,
    /// Bytes of the host pages that it has spilled to. They are not in `reserved`.
    pub spilled: usize,
}

/// Gets a pool's figures. Makes no driver call, so `pending` lags until `streampool_pool_catch_up`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_pool_stats(
    pool: Option<&streampool_pool_t>,
    stats: *mut streampool_stats_t,
) -> streampool_status_t {
    boundary(|| {
        need!(pool);
        let figures = pool.pool.stats();
        let ours = streampool_stats_t {
            struct_size: 0,
            used: figures.used,
            requested: figures.requested,
            pending: figures.pending,
            cached: figures.cached,
            reserved: figures.reserved,
            pinned: figures.pinned,
            graph_owned: figures.graph_owned,
            exported: figures.exported,
            peak_used: figures.peak_used,
            peak_reserved: figures.peak_reserved,
            allocs: figures.allocs,
            frees: figures.frees,
            bucket_hits: figures.bucket_hits,
            own_range_hits: figures.own_range_hits,
            completed_hits: figures.completed_hits,
            moves: figures.moves,
            growths: figures.growths,
            inserted_waits: figures.inserted_waits,
            host_waits: figures.host_waits,
            driver_calls: figures.driver_calls,
            page_calls: figures.page_calls,
            asleep: figures.asleep,
            backup: figures.backup,
            spilled: figures.spilled,
        };
        // SAFETY: the caller passes such a struct.
        unsafe { write_struct(stats, "stats", ours) }
    })
}

/// Sets a pool's peaks to the present values.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_pool_reset_peaks(
    pool: Option<&streampool_pool_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(pool);
        pool.pool.reset_peaks();
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_header_has_every_figure() {
        let header = include_str!("../include/streampool.h");
        let (_, rest) = header.split_once("struct streampool_stats_t {").unwrap();
        let (in_c, _) = rest.split_once('}').unwrap();
        let in_rust = format!("{:#?}", streampool::Stats::default());
        let names: Vec<_> = in_rust.lines().filter_map(|line| line.split_once(':')).collect();
        assert_eq!(names.len() + 1, in_c.matches(";\n").count());
        for (name, _) in names {
            assert!(in_c.contains(&format!(" {};", name.trim())), "{name}");
        }
    }
}
