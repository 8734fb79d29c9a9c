//! Plain values, errors and settings, and what tells a forked child from its parent.

mod advice;
mod attribution;
mod biased_arc;
mod driver_error;
mod error;
mod fork;
mod handle;
mod holders;
mod settings;
mod share_error;
mod spelling;
mod tag;
mod types;
mod warning;

pub(crate) use attribution::Attribution;
pub use attribution::{Library, Line, find_lines_with};
pub(crate) use biased_arc::BiasedArc;
pub use driver_error::{DriverError, DriverErrorKind, DriverResult};
pub use error::{Error, Misuse, OutOfMemory, Result};
pub(crate) use fork::{Diversion, PerProcess, Process, is_diverted};
pub use handle::ShareHandle;
pub(crate) use handle::random;
pub use holders::{Holder, HolderRow, Holders, holder_rows, printable};
pub use settings::{
    Backing, check_environment, expect_legacy_ipc, expect_plain_copies,
    expect_unannounced_captures, prefer_sharing,
};
pub(crate) use settings::{
    Settings, device_events_allowed, expects_legacy_ipc, expects_plain_copies,
    expects_unannounced_captures, has_undeclared_uses, is_sharing_preferred, late_fences_allowed,
    strict_by_default,
};
pub(crate) use share_error::PATIENCE;
pub use share_error::ShareError;
pub use spelling::Size;
pub(crate) use tag::Tag;
pub use tag::{is_known_tag, pop_tag, push_tag};
pub use types::{Advice, Destination, DevicePtr, MemoryKind, Order, PoolId};
pub use warning::{Hint, Reason, Warning};

use crate::sync::OnceLock;

/// Writes to standard error, for those who turned a mode on and may have no logger.
pub(crate) fn tell(message: impl std::fmt::Display) {
    // Not `eprintln`, whose lock a forked child could inherit held. There is nobody else to tell.
    _ = rustix::io::write(rustix::stdio::stderr(), format!("streampool: {message}\n").as_bytes());
}

/// Drivers round the range of advice out to this.
pub(crate) fn host_page() -> usize {
    static SIZE: OnceLock<usize> = OnceLock::new();
    // SAFETY: the call has no conditions, and cannot fail for this name.
    *SIZE.get_or_init(|| unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize)
}
