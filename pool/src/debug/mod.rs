//! What the whole process shares for debugging: the recording, and the pools to list at exit.
//!
//! None of it costs the fast path anything. While it is in use a [`Diversion`](crate::fork) sends
//! every call to the general path, where `pool/watched.rs` takes over.

mod origin;
mod recording;
mod trace_file;

pub(crate) use origin::Origin;
pub use origin::describe_origins_with;
pub(crate) use recording::{Recording, record_from_environment, with_recording};
pub use recording::{start_recording, stop_recording};

/// Writes to standard error, for those who turned a mode on and may have no logger.
pub(crate) fn tell(message: impl std::fmt::Display) {
    // Not `eprintln`, whose lock a forked child could inherit held. There is nobody else to tell.
    _ = rustix::io::write(rustix::stdio::stderr(), format!("streampool: {message}\n").as_bytes());
}
