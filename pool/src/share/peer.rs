//! One importer, as its exporter sees it.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use rustix::event::{PollFd, PollFlags};

use super::descriptor::Descriptor;
use super::hold::Hold;
use super::mailbox::Mail;
use super::sent::Sent;
use super::socket::{Packet, Received, Socket};
use super::watch::{Look, Waiting};
use super::wire::{Answer, LIST, Message};
use crate::backend::Reports;
use crate::base::{PATIENCE, Result, ShareError, ShareHandle};
use crate::order::Fences;
use crate::pool::Registry;
use crate::store::Importers;
use crate::sync::Arc;

/// The most requests that one peer has served before the others get a turn.
const REQUESTS_PER_TURN: usize = 16;

/// A trim goes on without an importer that has unmapped nothing for this long.
const SETTLING: Duration = Duration::from_secs(1);

pub(super) struct Peer {
    socket: Socket,
    reports: Arc<Reports>,
    /// When it connected, until it has shown a good handle.
    stranger_since: Option<Instant>,
    /// By the importer's number, each with the addresses that the importer mirrors for it.
    holds: HashMap<u64, (Hold, Range<usize>)>,
    sent: Sent,
    /// The holds that it is owed a `Ready` for.
    awaited: Waiting<u64>,
    /// The `Settle` that it has yet to answer, and when it last made progress with that.
    settling: Option<(u64, Instant)>,
    /// No request is read while something waits here, so a peer that never reads cannot fill it.
    outbox: VecDeque<Packet>,
}

type Reply = (Answer, Vec<Descriptor>);

fn failed(error: impl ToString) -> Reply {
    (Answer::Failed(error.to_string()), Vec::new())
}

impl Peer {
    pub fn new(socket: Socket, reports: &Arc<Reports>, importers: Arc<dyn Importers>) -> Self {
        let (holds, awaited, settling, outbox) = Default::default();
        let (reports, stranger_since) = (reports.clone(), Some(Instant::now()));
        let sent = Sent::new(importers);
        Self { socket, reports, stranger_since, holds, sent, awaited, settling, outbox }
    }

    pub fn is_stranger(&self) -> bool {
        self.stranger_since.is_some()
    }

    pub fn awaits_work(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// Whether it owes an answer to a `Settle`, and is still worth waiting for.
    pub fn is_settling(&self) -> bool {
        self.settling.is_some_and(|(_, since)| since.elapsed() < SETTLING)
    }

    pub fn interest(&self) -> PollFd<'_> {
        let flags = if self.outbox.is_empty() { PollFlags::IN } else { PollFlags::OUT };
        PollFd::new(&self.socket, flags)
    }

    pub fn forward(&mut self, mail: &Mail) {
        mail.recalls.iter().for_each(|&serial| self.sent.recall(serial));
        if mail.recall_all {
            self.sent.recall_all();
        }
        self.post_recalls();
        // One that is overdue is not asked again, so it holds up only one trim.
        let answers = self.settling.is_none() || self.is_settling();
        if let Some(number) = mail.settle.filter(|_| answers && !self.sent.is_empty()) {
            let since = self.settling.map_or_else(Instant::now, |(_, since)| since);
            self.settling = Some((number, since));
            self.post(Message::Settle(number));
        }
    }

    fn post(&mut self, message: Message) {
        self.outbox.push_back(Packet { message, fds: Vec::new() });
    }

    fn post_recalls(&mut self) {
        let recalls = std::mem::take(&mut self.sent.recalls);
        recalls.chunks(LIST).for_each(|list| self.post(Message::Recall(list.to_vec())));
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
        let before = self.outbox.len();
        for (hold, outcome) in self.awaited.take_over(look) {
            let finished = outcome.map_err(|error| self.reports.keep(error.into())).is_ok();
            self.post(Message::Ready { hold, finished });
        }
        self.outbox.len() > before
    }

    fn exchange(&mut self, pools: &[Arc<Registry>], look: &mut Look) -> Result<bool, ShareError> {
        for _ in 0..REQUESTS_PER_TURN {
            if !self.flush() {
                break;
            }
            let (hold, (answer, fds)) = match self.socket.receive()? {
                Received::Nothing => break,
                Received::End => return Ok(false),
                Received::Packet(packet) => match packet.message {
                    Message::Open { hold, narrow, handle } => {
                        (hold, self.open(hold, &handle, narrow, pools, look)?)
                    }
                    Message::Fetch { hold, from } => (hold, self.fetch(hold, from)?),
                    notice => {
                        self.take_notice(notice)?;
                        continue;
                    }
                },
            };
            self.outbox.push_back(Packet { message: Message::Answer { hold, answer }, fds });
            self.post_recalls();
        }
        Ok(true)
    }

    /// Acts on a message that gets no answer.
    fn take_notice(&mut self, notice: Message) -> Result<(), ShareError> {
        match notice {
            Message::Close(numbers) => {
                let holds = numbers.iter().filter_map(|number| self.holds.remove(number));
                holds.for_each(|(hold, _)| hold.close(&Fences::default()));
            }
            Message::Unmapped(numbers) => {
                self.settling = self.settling.map(|(number, _)| (number, Instant::now()));
                self.sent.remove(numbers);
            }
            Message::Settled(number) => _ = self.settling.take_if(|(asked, _)| *asked == number),
            _ => return Err(ShareError::Protocol),
        }
        Ok(())
    }

    /// Sends what there is room for. Says whether that was all.
    fn flush(&mut self) -> bool {
        while let Some(packet) = self.outbox.front_mut() {
            match self.socket.send(&packet.message, &packet.fds, false) {
                Ok(false) => return false,
                // Too many descriptors are in flight, which fails this open and no other.
                Err(error @ ShareError::System { .. }) if !packet.fds.is_empty() => {
                    self.sent.remove(packet.message.pieces().iter().map(|piece| piece.mapping));
                    if let Message::Answer { answer, .. } = &mut packet.message {
                        (*answer, packet.fds) = failed(error);
                    }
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
        narrow: bool,
        pools: &[Arc<Registry>],
        look: &mut Look,
    ) -> Result<Reply, ShareError> {
        if self.holds.contains_key(&number) {
            return Err(ShareError::Protocol);
        }
        let Some(hold) = Hold::find(pools, handle) else {
            return Ok((Answer::Stale, Vec::new()));
        };
        self.stranger_since = None;
        let place = hold.place(narrow);
        let mut prepare = || -> Result<_> {
            let ready = look.is_complete(hold.ready)?;
            Ok((ready, self.sent.send(&hold, &place.home, hold.block.start)?))
        };
        let (ready, (pieces, fds)) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => {
                hold.close(&Fences::default());
                return Ok(failed(error));
            }
        };
        if !ready {
            self.awaited.insert(hold.ready, number);
        }
        let keep = !hold.isolated && !narrow;
        self.holds.insert(number, (hold, place.home.clone()));
        Ok((Answer::Opened { place, keep, ready, pieces }, fds))
    }

    fn fetch(&mut self, number: u64, from: usize) -> Result<Reply, ShareError> {
        let held = self.holds.get(&number).filter(|(hold, _)| hold.block.contains(&from));
        let (hold, home) = held.ok_or(ShareError::Protocol)?;
        let sent = self.sent.send(hold, home, from);
        Ok(sent.map_or_else(failed, |(pieces, fds)| (Answer::Extents(pieces), fds)))
    }

    /// Ends the connection. What is still held stays so, as live blocks do.
    pub fn dismiss(&mut self) {
        self.socket.hang_up();
        while let Ok(Received::Packet(packet)) = self.socket.receive() {
            // A request can no longer be answered.
            _ = self.take_notice(packet.message);
        }
        self.sent.clear();
    }

    /// Gives up on the blocks that it has not closed.
    pub fn abandon(&mut self) {
        self.sent.clear();
        Hold::abandon(&self.holds.drain().map(|(_, (hold, _))| hold).collect::<Vec<_>>());
    }
}
