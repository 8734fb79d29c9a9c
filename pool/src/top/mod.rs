//! What `streampool top` sees of a process, and how it asks.
//!
//! A process that shows has one thread, which sleeps on a Unix socket. The socket's name is
//! abstract, so nothing outlives the process, and watchers find it in `/proc/net/unix`. A watcher
//! sends one byte, and reads a report up to the end of the connection.

mod client;
mod report;
mod server;

use std::io;
use std::os::fd::{AsFd, AsRawFd};

pub use client::{Answer, Watched, ask_all, find_watched};
pub use report::{PoolFigures, Report, pool_figures};
pub(crate) use server::note_pool;
pub use server::show_in_top;

/// What a watcher asks for. Each gets the figures too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Question {
    /// Nothing more. The process makes no driver call.
    Figures = b'f',
    /// Who holds the memory.
    Holders = b'h',
    /// To give the driver all that is free.
    Trim = b't',
}

/// A socket's name goes on with the process id, and a random number that nobody can take first.
fn name_prefix() -> String {
    format!("streampool-top-{}-", rustix::process::geteuid().as_raw())
}

/// An abstract socket has no permissions, so both sides check who the other is.
fn check_same_user(socket: impl AsFd) -> io::Result<()> {
    // Through libc, since rustix cannot hold the process id 0 of a peer in another PID namespace.
    let (mut peer, fd) = (libc::ucred { pid: 0, uid: !0, gid: 0 }, socket.as_fd().as_raw_fd());
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the call writes at most `len` bytes to `peer`, which a failure leaves as nobody.
    unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    let same = peer.uid == rustix::process::geteuid().as_raw();
    same.then_some(()).ok_or(io::ErrorKind::PermissionDenied.into())
}
