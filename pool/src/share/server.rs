//! The exporter's thread. It waits for no one peer, so a silent or slow one stalls nobody else.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::mailbox::{Mail, Mailbox};
use super::peer::Peer;
use super::socket::{Socket, poll};
use super::watch::{Look, Pause};
use super::{Exchange, Worker};
use crate::backend::Reports;
use crate::base::{Result, ShareError, random};
use crate::order::Timelines;
use crate::pool::Registry;
use crate::sync::Arc;

/// How long connections are left waiting after one could not be taken, and how often deadlines are
/// checked.
const RESPITE: Duration = Duration::from_millis(100);

pub(super) struct Server {
    pub name: u64,
    /// Unused ones, since one system call gives many.
    secrets: Vec<[u8; 16]>,
    mailbox: Arc<Mailbox>,
    _worker: Worker,
}

struct Serving {
    listener: Socket,
    mailbox: Arc<Mailbox>,
    peers: Vec<Peer>,
    registries: Vec<Arc<Registry>>,
    timelines: Arc<Timelines>,
    reports: Arc<Reports>,
    pause: Pause,
    /// When accepting last failed.
    refused: Option<Instant>,
    /// The latest request to settle, until it is over.
    settling: Option<u64>,
}

impl Server {
    pub fn start(exchange: &Exchange) -> Result<Self, ShareError> {
        let (name, mailbox) = (u64::from_le_bytes(random()?), Arc::new(Mailbox::new()?));
        let serving = Serving {
            listener: Socket::listen(name)?,
            mailbox: mailbox.clone(),
            peers: Vec::new(),
            registries: exchange.registries.clone(),
            timelines: exchange.timelines.clone(),
            reports: exchange.reports.clone(),
            pause: Pause::default(),
            refused: None,
            settling: None,
        };
        let _worker = Worker::spawn("streampool-share", || serving.run())?;
        Ok(Self { name, secrets: Vec::new(), mailbox, _worker })
    }

    pub fn new_secret(&mut self) -> Result<[u8; 16], ShareError> {
        if self.secrets.is_empty() {
            self.secrets.extend(random::<256>()?.as_chunks().0);
        }
        Ok(self.secrets.pop().expect("there are some"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.mailbox.close();
    }
}

impl Serving {
    fn run(mut self) {
        self.mailbox.attend();
        loop {
            match self.turn() {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => {
                    self.reports.keep(error.into());
                    std::thread::sleep(RESPITE);
                }
            }
            self.reports.deliver();
        }
        self.peers.iter_mut().for_each(Peer::dismiss);
        self.mailbox.note_settled(u64::MAX);
    }

    /// Waits for something to do, and does it. Says whether to go on.
    fn turn(&mut self) -> Result<bool, ShareError> {
        let listening = self.refused.is_none_or(|then| then.elapsed() >= RESPITE);
        let timeout = if self.peers.iter().any(Peer::awaits_work) {
            Some(self.pause.next())
        } else {
            self.pause = Pause::default();
            let has_deadline = self.settling.is_some() || self.peers.iter().any(Peer::is_stranger);
            (!listening || has_deadline).then_some(RESPITE)
        };
        let connections = if listening { PollFlags::IN } else { PollFlags::empty() };
        let own =
            [PollFd::new(&*self.mailbox, PollFlags::IN), PollFd::new(&self.listener, connections)];
        let mut fds: Vec<_> =
            own.into_iter().chain(self.peers.iter().map(Peer::interest)).collect();
        poll(&mut fds, timeout)?;
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();

        let mail = if ready[0] { self.mailbox.take() } else { Mail::default() };
        self.peers.iter_mut().for_each(|peer| peer.forward(&mail));
        self.settling = mail.settle.or(self.settling);
        let (mut look, mut stirred) = (Look::new(&self.timelines), ready[2..].iter());
        self.peers.retain_mut(|peer| {
            let stays = peer.serve(stirred.next() == Some(&true), &self.registries, &mut look);
            if !stays {
                peer.abandon();
            }
            stays
        });
        if let Some(number) = self.settling.take_if(|_| !self.peers.iter().any(Peer::is_settling)) {
            self.mailbox.note_settled(number);
        }
        if mail.stop {
            return Ok(false);
        }
        if ready[1] {
            match self.listener.accept() {
                Ok(socket) => {
                    self.refused = None;
                    let peer = |socket| Peer::new(socket, &self.reports, self.mailbox.clone());
                    self.peers.extend(socket.map(peer));
                }
                // Reported once for each spell.
                Err(error) if self.refused.replace(Instant::now()).is_none() => return Err(error),
                Err(_) => {}
            }
        }
        Ok(true)
    }
}
