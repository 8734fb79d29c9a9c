//! An importer's link to one exporter, for one device.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::Instant;

use hashbrown::HashMap;

use super::mirror::Mirror;
use super::socket::{Packet, Received, Socket};
use super::wire::{Body, Message, Place};
use super::{Worker, lock};
use crate::backend::{GateOpener, Link, Parcel, Provider};
use crate::base::{DevicePtr, DriverResult, PATIENCE, Result, ShareError, ShareHandle};
use crate::sync::Arc;

type Answer = Result<Packet, ShareError>;

pub(super) struct Connection {
    line: Arc<Line>,
    /// Held for the whole of an open, so that one request at a time awaits its answer.
    books: Mutex<Books>,
    _reader: Worker,
}

/// What the reader's thread shares. It opens gates, so it never waits for the driver or the books.
struct Line {
    socket: Socket,
    link: Arc<Link>,
    exporter: Mutex<Exporter>,
}

#[derive(Default)]
struct Exporter {
    gone: bool,
    /// The holds whose `Ready` has not come, and the gates that wait for each.
    unready: HashMap<u64, Vec<GateOpener>>,
    /// The holds whose work will never finish.
    unfinished: hashbrown::HashSet<u64>,
}

pub(super) struct Books {
    answers: Receiver<Answer>,
    last_hold: u64,
    /// By the exporter's addresses.
    mirrors: HashMap<Range<usize>, Mirror>,
    /// The mirrors that may have something to drop.
    untidy: Vec<Range<usize>>,
    /// Holds to end, once all that is unused has been unmapped.
    owed: Vec<u64>,
    /// Since when the socket has had no room for the next of those.
    full_since: Option<Instant>,
}

impl Books {
    /// Whether closes wait for room in the socket, and the exporter may yet make some.
    pub fn is_draining(&self) -> bool {
        self.full_since.is_some_and(|then| then.elapsed() < PATIENCE)
    }
}

/// A hold on another process's block, which is mapped here.
pub(super) struct RemoteHold {
    pub connection: Arc<Connection>,
    pub ptr: DevicePtr,
    number: u64,
    place: Place,
}

impl Connection {
    pub fn new(exporter: u64, link: &Arc<Link>) -> Result<Self, ShareError> {
        let socket = Socket::connect(exporter)?;
        let line = Arc::new(Line { socket, link: link.clone(), exporter: Mutex::default() });
        let ((forward, answers), shared) = (mpsc::channel(), line.clone());
        let _reader = Worker::spawn("streampool-open", move || shared.read(forward))?;
        let (mirrors, untidy, owed, full_since) = Default::default();
        let books = Mutex::new(Books { answers, last_hold: 0, mirrors, untidy, owed, full_since });
        Ok(Self { line, books, _reader })
    }

    pub fn link(&self) -> &Link {
        &self.line.link
    }

    pub fn is_gone(&self) -> bool {
        lock(&self.line.exporter).gone
    }

    /// Takes a hold and maps its block. After a failure the connection must be [tidied](Self::tidy).
    pub fn open(
        self: &Arc<Self>,
        handle: &ShareHandle,
        provider: Arc<dyn Provider>,
    ) -> Result<RemoteHold> {
        let books = &mut *lock(&self.books);
        books.last_hold += 1;
        let number = books.last_hold;
        match self.map(books, number, handle, &provider) {
            Ok((place, ptr)) => Ok(RemoteHold { connection: self.clone(), ptr, number, place }),
            Err(error) => {
                books.owed.push(number);
                Err(error)
            }
        }
    }

    fn map(
        &self,
        books: &mut Books,
        hold: u64,
        handle: &ShareHandle,
        provider: &Arc<dyn Provider>,
    ) -> Result<(Place, DevicePtr)> {
        let ask = |body| self.line.ask(&books.answers, &Message { hold, body });
        let Body::Opened { place, .. } = ask(Body::Open(*handle))?.message.body else {
            return Err(ShareError::Protocol.into());
        };
        let new = || Mirror::new(provider.clone(), &place);
        let mirror = books.mirrors.entry(place.home.clone()).or_insert_with(new);
        books.untidy.push(place.home.clone());
        if place.block.len() != handle.size() || !mirror.has(&place) {
            return Err(ShareError::Protocol.into());
        }
        let mut rest = place.block.clone();
        while let Some(part) = mirror.missing(rest.clone()) {
            let Packet { message, fds } = ask(Body::Fetch(part.clone()))?;
            if fds.len() < message.descriptors() {
                return Err(ShareError::system("recvmsg", rustix::io::Errno::MFILE).into());
            }
            let pieces = match message.body {
                Body::Extents(pieces) if pieces[0].range.contains(&part.start) => pieces,
                _ => return Err(ShareError::Protocol.into()),
            };
            let mut fds = fds.iter().map(AsFd::as_fd);
            for piece in pieces {
                let fd = piece.has_fd.then(|| fds.next()).flatten();
                mirror.add(piece.range, Parcel { fd, bytes: piece.bytes })?;
            }
            // While the descriptors are open, since some of ROCm's releases read them only now.
            mirror.grant(&part)?;
            rest.start = part.start;
        }
        mirror.enter(&place.block)?;
        let ptr = mirror.local(place.block.start);
        Ok((place, ptr))
    }

    /// The books, unless an open has them. That may be waiting for a stalled exporter.
    pub fn try_books(&self) -> Option<MutexGuard<'_, Books>> {
        match self.books.try_lock() {
            Ok(books) => Some(books),
            Err(TryLockError::Poisoned(books)) => Some(books.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Unmaps what is unused, then ends the holds that are over. Says whether all have been ended.
    pub fn tidy(&self, books: &mut Books) -> DriverResult<bool> {
        while let Some(home) = books.untidy.last().cloned() {
            if books.mirrors.get_mut(&home).map_or(Ok(false), Mirror::tidy)? {
                books.mirrors.remove(&home);
            }
            books.untidy.pop();
        }
        while let Some(&hold) = books.owed.last() {
            match self.line.socket.send(&Message { hold, body: Body::Close }, &[], false) {
                Ok(true) | Err(ShareError::ExporterGone) => {}
                Ok(false) => {
                    books.full_since.get_or_insert_with(Instant::now);
                    return Ok(false);
                }
                Err(error) => self.line.link.reports.keep(error.into()),
            }
            lock(&self.line.exporter).unfinished.remove(&hold);
            books.owed.pop();
            books.full_since = None;
        }
        Ok(true)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.line.socket.hang_up();
    }
}

impl RemoteHold {
    /// Whether the exporter's work has finished. It is an error if it never will.
    pub fn is_ready(&self) -> Result<bool, ShareError> {
        let exporter = lock(&self.connection.line.exporter);
        if exporter.unfinished.contains(&self.number) {
            return Err(ShareError::Unfinished);
        }
        Ok(!exporter.unready.contains_key(&self.number))
    }

    /// Calls `opener` when the exporter's work is over, which may be now.
    pub fn when_ready(&self, opener: GateOpener) -> DriverResult<()> {
        let mut exporter = lock(&self.connection.line.exporter);
        let Some(gates) = exporter.unready.get_mut(&self.number) else {
            drop(exporter);
            return opener();
        };
        gates.push(opener);
        Ok(())
    }

    /// Ends the hold at the next [tidy](Connection::tidy). No work here can still touch the block.
    pub fn end(&self, books: &mut Books) {
        let home = self.place.home.clone();
        books.mirrors.get_mut(&home).expect("a hold keeps its mirror").leave(&self.place.block);
        books.untidy.push(home);
        books.owed.push(self.number);
    }
}

impl Line {
    fn ask(&self, answers: &Receiver<Answer>, request: &Message) -> Result<Packet, ShareError> {
        if !self.socket.send(request, &[], true)? {
            return Err(ShareError::Timeout);
        }
        let start = Instant::now();
        loop {
            let packet = match answers.recv_timeout(PATIENCE.saturating_sub(start.elapsed())) {
                Ok(answer) => answer?,
                Err(RecvTimeoutError::Timeout) => return Err(ShareError::Timeout),
                Err(RecvTimeoutError::Disconnected) => return Err(ShareError::ExporterGone),
            };
            return match packet.message.body {
                // The answer to a request that timed out.
                _ if packet.message.hold != request.hold => continue,
                Body::Stale => Err(ShareError::Stale),
                Body::Failed(why) => Err(ShareError::Refused(why)),
                _ => Ok(packet),
            };
        }
    }

    /// The reader's life, which ends with the connection.
    fn read(&self, answers: Sender<Answer>) {
        let reports = &self.link.reports;
        loop {
            match self.socket.wait_readable().and_then(|()| self.socket.receive()) {
                Ok(Received::Packet(packet)) => self.take(packet, &answers),
                Ok(Received::Nothing) => {}
                Ok(Received::End) => break,
                Err(error) => break drop(answers.send(Err(error))),
            }
            reports.deliver();
        }
        self.socket.hang_up();
        let mut exporter = lock(&self.exporter);
        exporter.gone = true;
        let unready: Vec<_> = exporter.unready.keys().copied().collect();
        drop((exporter, answers));
        unready.into_iter().for_each(|hold| self.open_gates(hold, false));
        reports.deliver();
    }

    fn take(&self, packet: Packet, answers: &Sender<Answer>) {
        let hold = packet.message.hold;
        match packet.message.body {
            Body::Ready { finished } => return self.open_gates(hold, finished),
            Body::Opened { ready: false, .. } => {
                lock(&self.exporter).unready.entry(hold).or_default();
            }
            _ => {}
        }
        // Nobody is waiting if the connection is being dropped.
        drop(answers.send(Ok(packet)));
    }

    fn open_gates(&self, hold: u64, finished: bool) {
        let mut exporter = lock(&self.exporter);
        let Some(gates) = exporter.unready.remove(&hold) else { return };
        exporter.unfinished.extend((!finished).then_some(hold));
        drop(exporter);
        if !finished && !gates.is_empty() {
            self.link.reports.keep(ShareError::Unfinished.into());
        }
        gates.into_iter().for_each(|opener| _ = self.link.note(opener()));
    }
}
