//! The watcher's side: finding the processes that show, and asking them.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::report::Report;
use super::{Question, check_same_user, name_prefix};

/// No report is read past this many bytes.
const LONGEST: usize = 256 << 20;

/// A process that shows in `top`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Watched {
    /// As the process itself sees it.
    pub pid: u32,
    socket: String,
}

/// What came of asking a process.
#[derive(Debug)]
pub enum Answer {
    /// It answered.
    Report(Box<Report>),
    /// It did not in time, as when it is stopped.
    Silent,
    /// It has ended, or is another user's.
    Gone,
}

/// This user's processes that show, by process id. None is contacted.
pub fn find_watched() -> io::Result<Vec<Watched>> {
    let (table, prefix) = (std::fs::read("/proc/net/unix")?, name_prefix());
    let watched = |line: &str| {
        let socket = line.split_whitespace().nth(7)?.strip_prefix('@')?;
        let pid = socket.strip_prefix(&prefix)?.split_once('-')?.0.parse().ok()?;
        Some(Watched { pid, socket: socket.to_owned() })
    };
    // Each open connection has the name too.
    let all: BTreeSet<_> = String::from_utf8_lossy(&table).lines().filter_map(watched).collect();
    Ok(all.into_iter().collect())
}

/// Asks them all at once, and waits no longer than `patience` for them together. An error is the
/// watcher's own, such as a lack of descriptors.
pub fn ask_all(all: &[Watched], question: Question, patience: Duration) -> io::Result<Vec<Answer>> {
    let asked: Vec<_> = all.iter().map(|it| it.ask(question)).collect();
    let deadline = Instant::now() + patience;
    let answer = |asked: io::Result<UnixStream>| match asked.and_then(|it| read(it, deadline)) {
        Ok(bytes) => {
            Ok(Report::decode(&bytes).map_or(Answer::Gone, |it| Answer::Report(it.into())))
        }
        Err(error) => match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Ok(Answer::Silent),
            ErrorKind::ConnectionRefused
            | ErrorKind::ConnectionReset
            | ErrorKind::BrokenPipe
            | ErrorKind::PermissionDenied => Ok(Answer::Gone),
            _ => Err(error),
        },
    };
    asked.into_iter().map(answer).collect()
}

impl Watched {
    fn ask(&self, question: Question) -> io::Result<UnixStream> {
        // A blocking connect would hang once a stopped process's backlog is full.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(self.socket.as_bytes())?)?;
        check_same_user(&socket)?;
        net::send(&socket, &[question as u8], SendFlags::NOSIGNAL)?;
        Ok(socket.into())
    }
}

fn read(mut stream: UnixStream, deadline: Instant) -> io::Result<Vec<u8>> {
    stream.set_nonblocking(false)?;
    let (mut bytes, mut piece) = (Vec::new(), [0; 1 << 16]);
    while bytes.len() < LONGEST {
        // What has arrived is read even when another process has used up the time.
        let left = deadline.saturating_duration_since(Instant::now());
        stream.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
        match stream.read(&mut piece) {
            Ok(0) => break,
            Ok(len) => bytes.extend(&piece[..len]),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(bytes)
}
