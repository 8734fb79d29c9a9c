//! The exporter's thread. It waits for no one peer, so a silent or slow one stalls nobody else.

use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};

use super::descriptor::{Descriptor, NoFork};
use super::peer::Peer;
use super::socket::{Socket, poll};
use super::watch::{Look, Pause};
use super::{Exchange, Worker};
use crate::backend::Reports;
use crate::base::{Result, ShareError, random};
use crate::order::Timelines;
use crate::pool::Registry;
use crate::sync::Arc;

/// How long connections are left waiting after one could not be taken.
const RESPITE: Duration = Duration::from_millis(100);

pub(super) struct Server {
    pub name: u64,
    stop: Arc<Descriptor>,
    _worker: Worker,
}

struct Serving {
    listener: Socket,
    stop: Arc<Descriptor>,
    peers: Vec<Peer>,
    registries: Vec<Arc<Registry>>,
    timelines: Arc<Timelines>,
    reports: Arc<Reports>,
    pause: Pause,
    /// When accepting last failed.
    refused: Option<Instant>,
}

impl Server {
    pub fn start(exchange: &Exchange) -> Result<Self, ShareError> {
        let name = u64::from_le_bytes(random()?);
        let stop = {
            let mut no_fork = NoFork::new();
            let fd = eventfd(0, EventfdFlags::CLOEXEC);
            Arc::new(no_fork.adopt(fd.map_err(|cause| ShareError::system("eventfd", cause))?))
        };
        let serving = Serving {
            listener: Socket::listen(name)?,
            stop: stop.clone(),
            peers: Vec::new(),
            registries: exchange.registries.clone(),
            timelines: exchange.timelines.clone(),
            reports: exchange.reports.clone(),
            pause: Pause::default(),
            refused: None,
        };
        Ok(Self { name, stop, _worker: Worker::spawn("streampool-share", || serving.run())? })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if !self.stop.is_inherited() {
            rustix::io::write(&*self.stop, &1u64.to_ne_bytes()).expect("the counter has room");
        }
    }
}

impl Serving {
    fn run(mut self) {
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
        // Closes that have arrived count. What is still held stays so, as live blocks do.
        self.peers.iter_mut().for_each(Peer::take_last_closes);
    }

    /// Waits for something to do, and does it. Says whether to go on.
    fn turn(&mut self) -> Result<bool, ShareError> {
        let listening = self.refused.is_none_or(|then| then.elapsed() >= RESPITE);
        let timeout = if self.peers.iter().any(Peer::awaits_work) {
            Some(self.pause.next())
        } else {
            self.pause = Pause::default();
            (!listening || self.peers.iter().any(Peer::is_stranger)).then_some(RESPITE)
        };
        let connections = if listening { PollFlags::IN } else { PollFlags::empty() };
        let own =
            [PollFd::new(&*self.stop, PollFlags::IN), PollFd::new(&self.listener, connections)];
        let mut fds: Vec<_> =
            own.into_iter().chain(self.peers.iter().map(Peer::interest)).collect();
        poll(&mut fds, timeout)?;
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();

        let (mut look, mut stirred) = (Look::new(&self.timelines), ready[2..].iter());
        self.peers.retain_mut(|peer| {
            let stays = peer.serve(stirred.next() == Some(&true), &self.registries, &mut look);
            if !stays {
                peer.abandon();
            }
            stays
        });
        if ready[1] {
            match self.listener.accept() {
                Ok(socket) => {
                    self.refused = None;
                    self.peers.extend(socket.map(|socket| Peer::new(socket, &self.reports)));
                }
                // Reported once for each spell.
                Err(error) if self.refused.replace(Instant::now()).is_none() => return Err(error),
                Err(_) => {}
            }
        }
        Ok(!ready[0])
    }
}
