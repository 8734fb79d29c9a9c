//! Why a handle could not be made, read or opened.

use std::io;
use std::time::Duration;

/// How long one side of a share waits for the other's next step.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);

/// A failure of sharing. Nothing was opened, and nothing is left behind.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ShareError {
    /// The bytes do not start as a handle does.
    #[error("the bytes are not a streampool handle")]
    NotAHandle,
    /// The handle was cut short, or has bytes after its end.
    #[error("a handle has {len} bytes, but this has {0}", len = super::handle::ShareHandle::LEN)]
    Length(usize),
    /// The handle is from a release that speaks another version.
    #[error("the handle has version {0}, but this library reads {v}", v = super::handle::VERSION)]
    Version(u32),
    /// The handle was changed on its way.
    #[error("the handle has been altered")]
    Altered,
    /// The handle is for another back end, or for another device of one that opens only its own.
    #[error("the handle is for {exported}, not for {offered}")]
    Foreign {
        /// The back end and UUID of the exporter's device.
        exported: String,
        /// Those of the device that was asked to open it.
        offered: String,
    },
    /// The handle is for another device, whose memory the driver would not open to this one.
    #[error("the block is on {exported}, which {offered} could not reach as a peer: {cause}")]
    Unreachable {
        /// The back end and UUID of the exporter's device.
        exported: String,
        /// Those of the device that was asked to open it.
        offered: String,
        /// The driver's refusal.
        cause: String,
    },
    /// The exporter does not know the handle.
    #[error("the handle is stale: it was withdrawn, or its block was freed")]
    Stale,
    /// The exporter cannot be reached.
    #[error("the exporter has exited, or is on another machine or in another network namespace")]
    ExporterGone,
    /// The exporter ended while a queue here was waiting for its work. The queue went on.
    #[error("the exporter's work on an open block never finished, so its contents are not final")]
    Unfinished,
    /// An importer ended with the block open, so its work may still be running.
    #[error("an importer went away without closing the block")]
    ImporterGone,
    /// The exporter's socket belongs to another user.
    #[error("the exporter runs as user {0}, and only the same user may share")]
    OtherUser(u32),
    /// The exporter is stopped or stuck.
    #[error("the exporter did not answer within {} seconds", PATIENCE.as_secs())]
    Timeout,
    /// A driver call failed in the exporter.
    #[error("the exporter could not share the block: {0}")]
    Refused(String),
    /// The other side sent something that the protocol does not allow.
    #[error("the other process sent a malformed message")]
    Protocol,
    /// A system call failed here.
    #[error("{call} failed: {}", io::Error::from_raw_os_error(*code))]
    System {
        /// The call.
        call: &'static str,
        /// Its `errno`.
        code: i32,
    },
}

impl ShareError {
    pub(crate) fn system(call: &'static str, cause: impl Into<io::Error>) -> Self {
        Self::System { call, code: cause.into().raw_os_error().unwrap_or(0) }
    }
}
