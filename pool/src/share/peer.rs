//! One importer, as its exporter sees it.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use hashbrown::HashMap;
use rustix::event::{PollFd, PollFlags};

use super::descriptor::{Descriptor, NoFork};
use super::hold::Hold;
use super::socket::{Packet, Received, Socket};
use super::watch::Look;
use super::wire::{BATCH, Body, Message, Piece, Place, contains};
use crate::backend::Reports;
use crate::base::{PATIENCE, Result, ShareError, ShareHandle};
use crate::order::{Fence, Fences};
use crate::pool::Registry;
use crate::sync::Arc;

/// The most requests that one peer has served before the others get a turn.
const REQUESTS_PER_TURN: usize = 16;

pub(super) struct Peer {
    socket: Socket,
    reports: Arc<Reports>,
    /// When it connected, until it has shown a good handle.
    stranger_since: Option<Instant>,
    /// By the importer's number.
    holds: HashMap<u64, Hold>,
    /// The holds that it is owed a `Ready` for.
    awaited: Vec<(u64, Fence)>,
    /// No request is read while something waits here, so a peer that never reads cannot fill it.
    outbox: VecDeque<Packet>,
}

impl Peer {
    pub fn new(socket: Socket, reports: &Arc<Reports>) -> Self {
        let (holds, awaited, outbox) = Default::default();
        let (reports, stranger_since) = (reports.clone(), Some(Instant::now()));
        Self { socket, reports, stranger_since, holds, awaited, outbox }
    }

    pub fn is_stranger(&self) -> bool {
        self.stranger_since.is_some()
    }

    pub fn awaits_work(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub fn interest(&self) -> PollFd<'_> {
        let flags = if self.outbox.is_empty() { PollFlags::IN } else { PollFlags::OUT };
        PollFd::new(&self.socket, flags)
    }

    /// Does what can be done without waiting. Says whether the peer stays.
    pub fn serve(&mut self, stirred: bool, pools: &[Arc<Registry>], look: &mut Look) -> bool {
        let announced = self.announce(look);
        let served = if stirred || announced { self.exchange(pools, look) } else { Ok(true) };
        let overdue = self.stranger_since.is_some_and(|then| then.elapsed() > PATIENCE);
        match served {
            Ok(stays) => stays && !overdue,
            Err(error) => {
                // Anybody of this user can connect, so only an importer's mistakes are news.
                if !self.is_stranger() {
                    self.reports.keep(error.into());
                }
                false
            }
        }
    }

    /// Queues a `Ready` for each hold whose work is over. Says whether there was one.
    fn announce(&mut self, look: &mut Look) -> bool {
        let before = self.awaited.len();
        self.awaited.retain(|&(hold, fence)| {
            let finished = match look.is_complete(fence) {
                Ok(false) => return true,
                outcome => outcome.map_err(|error| self.reports.keep(error.into())).is_ok(),
            };
            let message = Message { hold, body: Body::Ready { finished } };
            self.outbox.push_back(Packet { message, fds: Vec::new() });
            false
        });
        self.awaited.len() < before
    }

    fn exchange(&mut self, pools: &[Arc<Registry>], look: &mut Look) -> Result<bool, ShareError> {
        for _ in 0..REQUESTS_PER_TURN {
            if !self.flush() {
                break;
            }
            let Message { hold, body } = match self.socket.receive()? {
                Received::Packet(packet) => packet.message,
                Received::Nothing => break,
                Received::End => return Ok(false),
            };
            let (body, fds) = match body {
                Body::Open(handle) => (self.open(hold, &handle, pools, look)?, Vec::new()),
                Body::Fetch(part) => self.fetch(hold, part)?,
                Body::Close => {
                    self.close(hold);
                    continue;
                }
                _ => return Err(ShareError::Protocol),
            };
            self.outbox.push_back(Packet { message: Message { hold, body }, fds });
        }
        Ok(true)
    }

    /// Sends what there is room for. Says whether that was all.
    fn flush(&mut self) -> bool {
        while let Some(packet) = self.outbox.front_mut() {
            match self.socket.send(&packet.message, &packet.fds, false) {
                Ok(false) => return false,
                // Too many descriptors are in flight, which fails this open and no other.
                Err(error @ ShareError::System { .. }) if !packet.fds.is_empty() => {
                    (packet.message.body, packet.fds) =
                        (Body::Failed(error.to_string()), Vec::new());
                }
                Ok(true) => _ = self.outbox.pop_front(),
                // Its last closes can still be read.
                Err(_) => {
                    self.outbox.clear();
                    self.socket.hang_up();
                }
            }
        }
        true
    }

    fn open(
        &mut self,
        number: u64,
        handle: &ShareHandle,
        pools: &[Arc<Registry>],
        look: &mut Look,
    ) -> Result<Body, ShareError> {
        if self.holds.contains_key(&number) {
            return Err(ShareError::Protocol);
        }
        let Some(hold) = Hold::find(pools, handle) else {
            return Ok(Body::Stale);
        };
        self.stranger_since = None;
        let ready = match look.is_complete(hold.ready) {
            Ok(ready) => ready,
            Err(error) => {
                hold.close(&Fences::default());
                return Ok(Body::Failed(error.to_string()));
            }
        };
        self.awaited.extend((!ready).then_some((number, hold.ready)));
        let (home, block, paged) = (hold.home.clone(), hold.block.clone(), hold.is_paged());
        self.holds.insert(number, hold);
        Ok(Body::Opened { place: Place { home, block, paged }, ready })
    }

    fn fetch(
        &self,
        number: u64,
        part: Range<usize>,
    ) -> Result<(Body, Vec<Descriptor>), ShareError> {
        let hold = self.holds.get(&number).filter(|hold| contains(&hold.block, &part));
        let parcels = match hold.ok_or(ShareError::Protocol)?.export(part, BATCH) {
            Ok(parcels) => parcels,
            Err(error) => return Ok((Body::Failed(error.to_string()), Vec::new())),
        };
        let (mut pieces, mut fds, mut no_fork) = (Vec::new(), Vec::new(), NoFork::new());
        for (range, parcel) in parcels {
            pieces.push(Piece { range, has_fd: parcel.fd.is_some(), bytes: parcel.bytes });
            fds.extend(parcel.fd.map(|fd| no_fork.adopt(fd)));
        }
        Ok((Body::Extents(pieces), fds))
    }

    fn close(&mut self, number: u64) {
        if let Some(hold) = self.holds.remove(&number) {
            hold.close(&Fences::default());
        }
    }

    pub fn take_last_closes(&mut self) {
        self.socket.hang_up();
        while let Ok(Received::Packet(Packet { message, .. })) = self.socket.receive() {
            if message.body == Body::Close {
                self.close(message.hold);
            }
        }
    }

    /// Gives up on the blocks that it has not closed.
    pub fn abandon(&mut self) {
        Hold::abandon(&self.holds.drain().map(|(_, hold)| hold).collect::<Vec<_>>());
    }
}
