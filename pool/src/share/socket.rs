//! Unix sockets that carry whole messages and descriptors between processes of one user.
//!
//! Their names are abstract, so a killed process leaves no file behind.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
    sockopt,
};

use super::descriptor::{Descriptor, NoFork};
use super::wire::{BATCH, LONGEST, Message};
use crate::base::{PATIENCE, Result, ShareError};

const CONTROL: usize = rustix::cmsg_space!(ScmRights(BATCH));

pub(super) struct Socket(Descriptor);

pub(super) struct Packet {
    pub message: Message,
    pub fds: Vec<Descriptor>,
}

pub(super) enum Received {
    Packet(Packet),
    Nothing,
    /// The other side has gone.
    End,
}

fn failed(call: &'static str) -> impl Fn(Errno) -> ShareError {
    move |cause| ShareError::system(call, cause)
}

fn address(name: u64) -> SocketAddrUnix {
    SocketAddrUnix::new_abstract_name(format!("streampool-{name:016x}").as_bytes())
        .expect("the name is short")
}

impl Socket {
    fn new(flags: SocketFlags) -> Result<Self, ShareError> {
        let (mut no_fork, flags) = (NoFork::new(), flags | SocketFlags::CLOEXEC);
        let fd = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None);
        Ok(Self(no_fork.adopt(fd.map_err(failed("socket"))?)))
    }

    pub fn listen(name: u64) -> Result<Self, ShareError> {
        let socket = Self::new(SocketFlags::NONBLOCK)?;
        net::bind(&socket, &address(name)).map_err(failed("bind"))?;
        net::listen(&socket, libc::SOMAXCONN).map_err(failed("listen"))?;
        Ok(socket)
    }

    /// The next connection, if one is waiting and is this user's.
    pub fn accept(&self) -> Result<Option<Self>, ShareError> {
        let mut no_fork = NoFork::new();
        let socket = match net::accept_with(self, SocketFlags::CLOEXEC) {
            Ok(fd) => Self(no_fork.adopt(fd)),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return Ok(None),
            Err(cause) => return Err(ShareError::system("accept", cause)),
        };
        drop(no_fork);
        Ok(socket.check_user().is_ok().then_some(socket))
    }

    /// Connects, and checks the listener's user before any secret is sent.
    pub fn connect(name: u64) -> Result<Self, ShareError> {
        let socket = Self::new(SocketFlags::empty())?;
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(PATIENCE))
            .map_err(failed("setsockopt"))?;
        match retry_on_intr(|| net::connect(&socket, &address(name))) {
            Ok(()) => socket.check_user().map(|()| socket),
            Err(Errno::CONNREFUSED | Errno::NOENT) => Err(ShareError::ExporterGone),
            Err(Errno::AGAIN) => Err(ShareError::Timeout),
            Err(cause) => Err(ShareError::system("connect", cause)),
        }
    }

    fn check_user(&self) -> Result<(), ShareError> {
        // Through libc, since a peer in another PID namespace has process id 0.
        let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (fd, out) = (std::os::fd::AsRawFd::as_raw_fd(&self.as_fd()), (&raw mut peer).cast());
        // SAFETY: the call writes at most `len` bytes to `peer`.
        if unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) } < 0 {
            return Err(ShareError::system("getsockopt", std::io::Error::last_os_error()));
        }
        let same = peer.uid == rustix::process::geteuid().as_raw();
        if same { Ok(()) } else { Err(ShareError::OtherUser(peer.uid)) }
    }

    /// Sends a message, or returns `false` if there is no room for it, at once unless `block`.
    pub fn send(
        &self,
        message: &Message,
        fds: &[Descriptor],
        block: bool,
    ) -> Result<bool, ShareError> {
        let (bytes, fds) = (message.encode(), fds.iter().map(AsFd::as_fd).collect::<Vec<_>>());
        let mut space = [MaybeUninit::uninit(); CONTROL];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(&fds)));
        let mut flags = SendFlags::NOSIGNAL;
        flags.set(SendFlags::DONTWAIT, !block);
        match retry_on_intr(|| net::sendmsg(self, &[IoSlice::new(&bytes)], &mut control, flags)) {
            Ok(_) => Ok(true),
            Err(Errno::AGAIN) => Ok(false),
            Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => Err(ShareError::ExporterGone),
            Err(cause) => Err(ShareError::system("sendmsg", cause)),
        }
    }

    /// Takes the next message without waiting. It has too few descriptors if this process has no
    /// room for them.
    pub fn receive(&self) -> Result<Received, ShareError> {
        let (mut bytes, mut space) = ([0; LONGEST], [MaybeUninit::uninit(); CONTROL]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let mut no_fork = NoFork::new();
        let got = net::recvmsg(self, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags);
        let mut fds = Vec::new();
        for item in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = item {
                fds.extend(rights.map(|fd| no_fork.adopt(fd)));
            }
        }
        drop(no_fork);
        match got {
            Ok(got) if got.bytes == 0 => Ok(Received::End),
            Ok(got) if got.flags.contains(ReturnFlags::TRUNC) => Err(ShareError::Protocol),
            Ok(got) => {
                let message = Message::decode(&bytes[..got.bytes])?;
                Ok(Received::Packet(Packet { message, fds }))
            }
            // A reset is reported ahead of the messages that came before it.
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => Ok(Received::Nothing),
            Err(cause) => Err(ShareError::system("recvmsg", cause)),
        }
    }

    /// Ends the connection for both sides, and wakes a thread that waits on it.
    pub fn hang_up(&self) {
        if !self.0.is_inherited() {
            // It fails only if the connection has ended already.
            _ = net::shutdown(self, net::Shutdown::Both);
        }
    }

    pub fn wait_readable(&self) -> Result<(), ShareError> {
        poll(&mut [PollFd::new(self, PollFlags::IN)], None)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Waits until one of `fds` is ready, the time is up, or a signal comes.
pub(super) fn poll(fds: &mut [PollFd], timeout: Option<Duration>) -> Result<(), ShareError> {
    let timeout = timeout.map(|timeout| Timespec::try_from(timeout).expect("it is short"));
    match rustix::event::poll(fds, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(cause) => Err(ShareError::system("poll", cause)),
    }
}
