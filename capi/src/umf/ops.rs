//! The members of `umf_memory_pool_ops_t`. After a failure, `streampool_last_error` says why.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};

use streampool::{DevicePtr, Error, Misuse, Request};

use super::pool::{Params, UmfPool};
use super::provider::{Calls, LAST_ALLOC};
use super::{
    DEPENDENCY_UNAVAILABLE, INVALID_ALIGNMENT, INVALID_ARGUMENT, INVALID_CTL_PATH, NOT_SUPPORTED,
    OUT_OF_HOST_MEMORY, PROVIDER_SPECIFIC, SUCCESS, Status, UNKNOWN,
};
use crate::args::{cleared, give, need, take, text};
use crate::status::streampool_status_t::*;
use crate::status::{Failure, Outcome, boundary};

/// `CTL_QUERY_READ`.
const READ: c_int = 0;

thread_local! {
    static LAST_ERROR: Cell<Status> = const { Cell::new(SUCCESS) };
}

/// Runs the body of a member.
#[inline(always)]
fn member(body: impl FnOnce() -> Outcome) -> Status {
    match boundary(body) {
        STREAMPOOL_SUCCESS => SUCCESS,
        STREAMPOOL_OUT_OF_MEMORY => OUT_OF_HOST_MEMORY,
        STREAMPOOL_INVALID_ARGUMENT
        | STREAMPOOL_DOUBLE_FREE
        | STREAMPOOL_FOREIGN_POINTER
        | STREAMPOOL_INTERIOR_POINTER
        | STREAMPOOL_WRONG_DEVICE
        | STREAMPOOL_BAD_SETTING => INVALID_ARGUMENT,
        STREAMPOOL_UNSUPPORTED | STREAMPOOL_CAPTURING | STREAMPOOL_FORKED => NOT_SUPPORTED,
        STREAMPOOL_UNAVAILABLE => DEPENDENCY_UNAVAILABLE,
        _ => UNKNOWN,
    }
}

/// Runs the body of a member that returns memory, and keeps the reason if that is null.
#[inline(always)]
fn allocating(
    pool: Option<&UmfPool>,
    body: impl FnOnce(&UmfPool) -> streampool::Result<DevicePtr>,
) -> *mut c_void {
    let (mut ptr, mut exact) = (DevicePtr::NULL, None);
    let status = member(|| {
        need!(pool);
        ptr = body(pool).inspect_err(|error| exact = exact_status(error))?;
        Ok(())
    });
    if ptr.is_null() {
        LAST_ERROR.set(exact.unwrap_or(status));
    }
    ptr.as_ptr()
}

/// What UMF tells apart, and our statuses do not.
#[cold]
fn exact_status(error: &Error) -> Option<Status> {
    let from_provider = Some(LAST_ALLOC.replace(SUCCESS)).filter(|&status| status != SUCCESS);
    match error {
        Error::Misuse(Misuse::BadAlignment(_)) => Some(INVALID_ALIGNMENT),
        Error::Misuse(Misuse::SizeOverflow(_)) => Some(OUT_OF_HOST_MEMORY),
        Error::OutOfMemory(_) => from_provider.filter(|&status| status == PROVIDER_SPECIFIC),
        Error::Driver(_) | Error::Unsupported(_) => from_provider,
        _ => None,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn streampool_umf_initialize(
    calls: *const Calls,
    params: *const Params,
    pool: Option<&mut *mut UmfPool>,
) -> Status {
    member(|| {
        let pool = cleared(pool);
        need!(pool);
        // SAFETY: the header passes the calls, and UMF its caller's parameters.
        *pool = give(unsafe { UmfPool::new(calls, params) }?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn streampool_umf_finalize(pool: *mut UmfPool) -> Status {
    // SAFETY: it came from `streampool_umf_initialize`.
    member(|| Ok(unsafe { take(pool, "pool") }?.close()?))
}

#[unsafe(no_mangle)]
extern "C" fn streampool_umf_malloc(pool: Option<&UmfPool>, size: usize) -> *mut c_void {
    allocating(pool, |pool| pool.alloc(size.into()))
}

#[unsafe(no_mangle)]
extern "C" fn streampool_umf_calloc(
    pool: Option<&UmfPool>,
    count: usize,
    size: usize,
) -> *mut c_void {
    allocating(pool, |pool| pool.alloc_zeroed(count.saturating_mul(size)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn streampool_umf_realloc(
    pool: Option<&UmfPool>,
    ptr: DevicePtr,
    size: usize,
) -> *mut c_void {
    // SAFETY: the caller gives up the block.
    allocating(pool, |pool| unsafe { pool.resize(ptr, size) })
}

#[unsafe(no_mangle)]
extern "C" fn streampool_umf_aligned_malloc(
    pool: Option<&UmfPool>,
    size: usize,
    alignment: usize,
) -> *mut c_void {
    allocating(pool, |pool| pool.alloc(Request::new(size).alignment(alignment.max(1))))
}

#[unsafe(no_mangle)]
extern "C" fn streampool_umf_malloc_usable_size(
    pool: Option<&UmfPool>,
    ptr: DevicePtr,
    size: Option<&mut usize>,
) -> Status {
    member(|| {
        need!(pool, size);
        *size = if ptr.is_null() { 0 } else { pool.block(ptr)?.usable_size };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn streampool_umf_free(pool: Option<&UmfPool>, ptr: DevicePtr) -> Status {
    member(|| {
        need!(pool);
        // SAFETY: the caller gives up the block.
        Ok(unsafe { pool.free(ptr) }?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn streampool_umf_get_last_allocation_error(_pool: Option<&UmfPool>) -> Status {
    LAST_ERROR.get()
}

#[unsafe(no_mangle)]
extern "C" fn streampool_umf_trim_memory(pool: Option<&UmfPool>, keep: usize) -> Status {
    member(|| {
        need!(pool);
        Ok(pool.trim(keep)?)
    })
}

/// Reads the two figures that UMF's disjoint pool has under these names.
#[unsafe(no_mangle)]
unsafe extern "C" fn streampool_umf_ctl(
    pool: Option<&UmfPool>,
    name: *const c_char,
    value: *mut usize,
    size: usize,
    query: c_int,
) -> Status {
    let mut is_known = true;
    let status = member(|| {
        need!(pool);
        // SAFETY: UMF passes a C string.
        let figure = match &*unsafe { text(name, "name") }? {
            "stats.used_memory" => pool.pool.stats().used,
            "stats.reserved_memory" => pool.pool.stats().reserved,
            _ => {
                is_known = false;
                return Ok(());
            }
        };
        if query != READ || value.is_null() || size != size_of::<usize>() {
            return Err(Failure::invalid("a figure can only be read, into a size_t"));
        }
        // SAFETY: the caller's value is this large.
        unsafe { value.write_unaligned(figure) };
        Ok(())
    });
    if is_known { status } else { INVALID_CTL_PATH }
}
