//! The library's side of `include/streampool_umf.h`.
//!
//! That header fills in UMF's table and hands over UMF's functions, so the library neither links
//! nor loads libumf, and works with whichever copy the caller has.

mod ops;
mod pool;
mod provider;

use std::ffi::c_int;
use std::sync::Arc;

use self::provider::{Calls, UmfProvider};
use crate::args::{choose, cleared, give, need, read_options};
use crate::device::streampool_device_t;
use crate::pool::{KINDS, builder, streampool_pool_options_t, streampool_pool_t};
use crate::status::{Failure, boundary, streampool_status_t};

/// `umf_result_t`.
type Status = c_int;

const SUCCESS: Status = 0;
const OUT_OF_HOST_MEMORY: Status = 1;
const PROVIDER_SPECIFIC: Status = 2;
const INVALID_ARGUMENT: Status = 3;
const INVALID_ALIGNMENT: Status = 4;
const NOT_SUPPORTED: Status = 5;
const DEPENDENCY_UNAVAILABLE: Status = 7;
const OUT_OF_RESOURCES: Status = 8;
const INVALID_CTL_PATH: Status = 9;
const UNKNOWN: Status = 0x7fff_fffe;

/// The body of the header's `streampool_pool_create_umf`.
#[unsafe(no_mangle)]
unsafe extern "C" fn streampool_umf_detail_create(
    device: Option<&streampool_device_t>,
    calls: *const Calls,
    options: *const streampool_pool_options_t,
    pool: Option<&mut *mut streampool_pool_t>,
) -> streampool_status_t {
    boundary(|| {
        let pool = cleared(pool);
        need!(device, pool);
        // SAFETY: the caller passes such a struct.
        let wanted = unsafe { read_options(options) }?;
        if !wanted.memory.is_null() {
            return Err(Failure::invalid("a pool takes `memory` or a UMF provider, not both"));
        }
        let kind = choose(&wanted.kind, &KINDS, "kind")?;
        // SAFETY: the header passes the calls, and the caller keeps the provider alive.
        let provider = unsafe { UmfProvider::new(calls, &device.device, kind) }?;
        // SAFETY: as above, and the caller says which device and kind its memory is of.
        let built = unsafe { builder(device, options)?.provider(Arc::new(provider)) }.build()?;
        *pool = give(streampool_pool_t::new(device.forever(), built, false));
        Ok(())
    })
}
