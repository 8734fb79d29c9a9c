//! An importer's link to one exporter, for one device. It lasts until the exporter has gone.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Mutex, TryLockError};
use std::time::Instant;

use rustix::process::{Resource, getrlimit};

use super::line::{Line, Reply};
use super::mirror::Home;
use super::mirrors::Mirrors;
use super::socket::Socket;
use super::wire::{Answer, BATCH, LIST, Message, Place};
use super::{Worker, lock};
use crate::backend::{Link, Provider};
use crate::base::{DevicePtr, DriverResult, PATIENCE, Result, ShareError, ShareHandle};
use crate::sync::Arc;

/// After this many failed calls in a row, nobody waits for a close or an unmapping any more.
pub(super) const ATTEMPTS: u32 = 8;

pub(super) struct Connection {
    pub exporter: u64,
    pub line: Arc<Line>,
    /// This process has a limit on addresses, so it mirrors little and keeps nothing.
    narrow: bool,
    /// Held for the whole of an open, so that one request at a time awaits its answer.
    books: Mutex<Books>,
    /// Holds that are over, until the books are free.
    ended: Mutex<Vec<Claim>>,
    _reader: Worker,
}

struct Books {
    replies: Receiver<Result<Reply, ShareError>>,
    last_hold: u64,
    mirrors: Mirrors,
    /// Holds that the exporter has yet to hear the end of.
    closed: Vec<u64>,
    /// The number of the last `Settle` that has been answered.
    settled: u64,
    /// Since when the socket has had no room for what is owed.
    full_since: Option<Instant>,
    /// Nothing is kept any more.
    is_ending: bool,
    failures: u32,
}

/// What an open asks for.
pub(super) struct Wanted<'a> {
    pub handle: &'a ShareHandle,
    /// The block's place, if the caller knows that it is still there and needs no ordering.
    pub place: Option<&'a Place>,
    pub provider: Arc<dyn Provider>,
    /// The block is another device's.
    pub is_remote: bool,
}

/// A hold on another process's block, which is mapped here.
pub(super) struct RemoteHold {
    pub connection: Arc<Connection>,
    pub ptr: DevicePtr,
    pub claim: Claim,
}

#[derive(Clone)]
pub(super) struct Claim {
    pub hold: u64,
    home: Home,
    block: Range<usize>,
}

/// What a [tidy](Connection::tidy) has left.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Left {
    /// No mapping, and no exporter either.
    NoUse,
    NoChores,
    Chores,
    /// Only messages, for which the exporter may yet make room.
    Messages,
}

impl Wanted<'_> {
    fn home(&self, place: &Place) -> Home {
        let (range, kind) = (place.home.clone(), self.handle.kind());
        Home { range, paged: place.paged, kind, is_remote: self.is_remote }
    }
}

impl Connection {
    pub fn new(exporter: u64, link: &Arc<Link>, bell: SyncSender<()>) -> Result<Self, ShareError> {
        let line = Arc::new(Line::new(Socket::connect(exporter)?, link, bell));
        let ((forward, replies), shared) = (mpsc::channel(), line.clone());
        let _reader = Worker::spawn("streampool-open", move || shared.read(forward))?;
        let (last_hold, mirrors, closed, settled, full_since, is_ending, failures) =
            Default::default();
        let books =
            Books { replies, last_hold, mirrors, closed, settled, full_since, is_ending, failures };
        let narrow = getrlimit(Resource::As).current.is_some();
        Ok(Self { exporter, line, narrow, books: books.into(), ended: Mutex::default(), _reader })
    }

    /// Takes a hold and maps its block. After a failure the connection must be [tidied](Self::tidy).
    pub fn open(self: &Arc<Self>, wanted: &Wanted) -> Result<RemoteHold> {
        let books = &mut *lock(&self.books);
        books.last_hold += 1;
        let hold = books.last_hold;
        let opened = self.map(books, hold, wanted).and_then(|(Place { block, .. }, home, keep)| {
            let keep = keep && !books.is_ending;
            let ptr = books.mirrors.change(&home, |mirror| {
                mirror.enter(&block, keep).map(|()| mirror.local(block.start))
            })?;
            Ok(RemoteHold { connection: self.clone(), ptr, claim: Claim { hold, home, block } })
        });
        opened.inspect_err(|_| books.closed.push(hold))
    }

    /// Gives the block's place and mirror, and whether its mappings are worth keeping.
    fn map(&self, books: &mut Books, hold: u64, wanted: &Wanted) -> Result<(Place, Home, bool)> {
        let has = |books: &Books, place| {
            books.mirrors.get(&wanted.home(place)).is_some_and(|mirror| mirror.has(place))
        };
        let request = Message::Open { hold, narrow: self.narrow, handle: *wanted.handle };
        if let Some(place) = wanted.place.filter(|place| has(books, place)) {
            self.line.expect_answer(hold);
            self.send(books, &request)?;
            return Ok((place.clone(), wanted.home(place), false));
        }
        let Reply { mut answer, mut fds, .. } = self.ask(books, hold, &request)?;
        let (place, keep) = match &answer {
            Answer::Opened { place, keep, .. } if place.block.len() == wanted.handle.size() => {
                (place.clone(), *keep)
            }
            _ => return Err(books.refuse(&answer).into()),
        };
        let (home, mut from, mut passes) = (wanted.home(&place), place.block.start, 0);
        loop {
            books.mirrors.add(
                &home,
                &wanted.provider,
                answer.pieces(),
                &std::mem::take(&mut fds),
            )?;
            let more = answer.pieces().get(BATCH - 1).map(|last| last.range.end);
            from = match more.filter(|&next| from < next && next < place.block.end) {
                Some(next) => next,
                None if books.mirrors.get(&home).is_some_and(|mirror| mirror.has(&place)) => {
                    return Ok((place, home, keep));
                }
                // The exporter counted on extents that it sent for an open that had timed out.
                None if passes == 0 => {
                    passes += 1;
                    place.block.start
                }
                None => return Err(ShareError::Protocol.into()),
            };
            Reply { answer, fds, .. } = self.ask(books, hold, &Message::Fetch { hold, from })?;
            if !matches!(answer, Answer::Extents(_)) {
                return Err(books.refuse(&answer).into());
            }
        }
    }

    /// Sends a request behind all that is owed, so that the exporter knows what is mapped here.
    fn send(&self, books: &mut Books, request: &Message) -> Result<(), ShareError> {
        let sent = self.flush(books, true) && self.line.socket.send(request, &[], true)?;
        if sent { Ok(()) } else { Err(ShareError::Timeout) }
    }

    fn ask(&self, books: &mut Books, hold: u64, request: &Message) -> Result<Reply, ShareError> {
        self.send(books, request)?;
        let start = Instant::now();
        loop {
            let reply = match books.replies.recv_timeout(PATIENCE.saturating_sub(start.elapsed())) {
                Ok(reply) => reply?,
                Err(RecvTimeoutError::Timeout) => return Err(ShareError::Timeout),
                Err(RecvTimeoutError::Disconnected) => return Err(ShareError::ExporterGone),
            };
            match reply.answer {
                // The answer to a request that timed out.
                _ if reply.hold != hold => books.mirrors.decline(reply.answer.pieces()),
                Answer::Stale => return Err(ShareError::Stale),
                Answer::Failed(why) => return Err(ShareError::Refused(why)),
                _ => return Ok(reply),
            }
        }
    }

    /// Ends a hold at the next [tidy](Self::tidy). No work here can still touch its block.
    pub fn end(&self, claim: Claim) {
        lock(&self.ended).push(claim);
    }

    pub fn allow_peer(&self, peer: usize) -> DriverResult<()> {
        lock(&self.books).mirrors.allow_peer(peer)
    }

    /// Has each mapping go as soon as it is unused.
    pub fn keep_nothing(&self) {
        lock(&self.books).keep_nothing();
    }

    /// Ends the holds that are over, unmaps what should go, and answers the `Settle` with this
    /// number. It does not wait for an open, which may itself be waiting for a stalled exporter.
    pub fn tidy(&self, settle: Option<u64>) -> Left {
        let books = &mut *match self.books.try_lock() {
            Ok(books) => books,
            Err(TryLockError::Poisoned(books)) => books.into_inner(),
            Err(TryLockError::WouldBlock) => return Left::Chores,
        };
        let Books { replies, mirrors, closed, .. } = books;
        for Claim { hold, home, block } in std::mem::take(&mut *lock(&self.ended)) {
            mirrors.change(&home, |mirror| mirror.leave(&block));
            closed.push(hold);
        }
        self.line.take_recalls().into_iter().for_each(|mapping| mirrors.recall(mapping));
        replies.try_iter().flatten().for_each(|late| mirrors.decline(late.answer.pieces()));
        let is_gone = self.line.is_gone();
        if is_gone {
            books.keep_nothing();
        }
        let tell = |it: &mut Mirrors| _ = self.tell(&mut it.unmapped, Message::Unmapped, false);
        let tidied = self.line.link.note(books.mirrors.tidy(&self.line.link, tell));
        books.failures = if tidied.is_some() { 0 } else { books.failures + 1 };
        let will_retry = (1..ATTEMPTS).contains(&books.failures);
        let mut has_room = self.flush(books, false);
        if let Some(settle) = settle.filter(|&it| has_room && !will_retry && it != books.settled) {
            has_room = self.notify(&Message::Settled(settle), false);
            books.settled = if has_room { settle } else { books.settled };
        }
        books.full_since = (!has_room).then(|| books.full_since.unwrap_or_else(Instant::now));
        match books.full_since {
            Some(then) if then.elapsed() < PATIENCE => Left::Messages,
            Some(_) => Left::Chores,
            None if will_retry || tidied == Some(false) => Left::Chores,
            None if is_gone && books.mirrors.is_empty() => Left::NoUse,
            None => Left::NoChores,
        }
    }

    /// Tells the exporter what has been unmapped and closed. Says whether there was room for it all.
    fn flush(&self, books: &mut Books, block: bool) -> bool {
        books.closed.iter().for_each(|&hold| self.line.forget(hold));
        self.tell(&mut books.mirrors.unmapped, Message::Unmapped, block)
            && self.tell(&mut books.closed, Message::Close, block)
    }

    fn tell(&self, numbers: &mut Vec<u64>, message: fn(Vec<u64>) -> Message, block: bool) -> bool {
        while !numbers.is_empty() {
            let rest = numbers.len().saturating_sub(LIST);
            if !self.notify(&message(numbers[rest..].to_vec()), block) {
                return false;
            }
            numbers.truncate(rest);
        }
        true
    }

    /// Sends a message that gets no answer, or returns `false` if there is no room for it.
    fn notify(&self, message: &Message, block: bool) -> bool {
        self.line.socket.send(message, &[], block).unwrap_or_else(|error| {
            if error != ShareError::ExporterGone {
                self.line.link.reports.keep(error.into());
            }
            true
        })
    }
}

impl Books {
    /// Turns down an answer that the protocol does not allow.
    fn refuse(&mut self, answer: &Answer) -> ShareError {
        self.mirrors.decline(answer.pieces());
        ShareError::Protocol
    }

    fn keep_nothing(&mut self) {
        if !std::mem::replace(&mut self.is_ending, true) {
            self.mirrors.recall_all();
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.line.socket.hang_up();
    }
}
