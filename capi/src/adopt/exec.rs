//! The call through which `streampool exec` finds this library, so that a program that also uses it
//! has one pool. It may change in any release.

use std::ffi::c_char;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_interpose(
    release: *const c_char,
    symbol: *const c_char,
) -> usize {
    // SAFETY: both are strings.
    unsafe { streampool_interpose::own_replacement(release, symbol) }
}
