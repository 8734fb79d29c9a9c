//! The thread that answers watchers.

use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::report::{Report, pool_figures};
use super::{Question, check_same_user, name_prefix};
use crate::base::{PerProcess, Result, random, tell};
use crate::pool::{Core, Registry, holders};
use crate::share::{Descriptor, NoFork};

/// How long a watcher that is silent, or does not read, keeps the others waiting.
const PATIENCE: Duration = Duration::from_millis(250);
/// The first trim starts the events that pending frees wait for, so there are a few, this far apart.
const TRIMS: (usize, Duration) = (5, Duration::from_millis(20));

static SHOWN_BY_DEFAULT: AtomicBool = AtomicBool::new(false);
static STATE: PerProcess<Mutex<State>> = PerProcess::new();
/// Whether the process is exiting. It is held during an answer, which may be in a driver.
static EXITING: PerProcess<Mutex<bool>> = PerProcess::new();

#[derive(Default)]
struct State {
    has_pool: bool,
    /// What a pool's settings said last.
    setting: Option<bool>,
    started: bool,
}

fn lock<T: Default + Send>(mutex: &PerProcess<Mutex<T>>) -> MutexGuard<'_, T> {
    mutex.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// Has this process show in `streampool top` from its first pool on, unless `top=false` is set. It
/// makes no driver call, and until there is a pool it starts no thread.
pub fn show_in_top() {
    SHOWN_BY_DEFAULT.store(true, Ordering::Relaxed);
    lock(&STATE).start_if_wanted();
}

/// Notes that a pool has been made, with this value of `top`.
pub(crate) fn note_pool(setting: Option<bool>) {
    let mut state = lock(&STATE);
    (state.has_pool, state.setting) = (true, setting.or(state.setting));
    state.start_if_wanted();
}

impl State {
    fn start_if_wanted(&mut self) {
        let wanted = self.setting.unwrap_or_else(|| SHOWN_BY_DEFAULT.load(Ordering::Relaxed));
        if !wanted || !self.has_pool || std::mem::replace(&mut self.started, true) {
            return;
        }
        // A sandbox may forbid sockets or threads, and the program must still work.
        match (start(), self.setting) {
            (Ok(()), _) => {}
            (Err(error), Some(_)) => tell(format_args!("cannot show in `top`: {error}")),
            (Err(error), None) => log::warn!(target: "streampool", "cannot show in `top`: {error}"),
        }
    }
}

fn start() -> io::Result<()> {
    extern "C" fn exiting() {
        *lock(&EXITING) = true;
    }
    let number = u64::from_le_bytes(random().map_err(io::Error::other)?);
    let name = format!("{}{}-{number:016x}", name_prefix(), std::process::id());
    let (mut no_fork, flags) = (NoFork::new(), SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
    let listener =
        no_fork.adopt(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?);
    drop(no_fork);
    net::bind(&listener, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    net::listen(&listener, 16)?;
    let thread = std::thread::Builder::new().name("streampool-top".into());
    without_signals(|| thread.spawn(move || serve(&listener)))?;
    // SAFETY: the handler does not unwind. It runs before those of a driver that has started.
    assert_eq!(unsafe { libc::atexit(exiting) }, 0, "no host memory left for an exit handler");
    Ok(())
}

/// A thread inherits this mask, and so never takes a signal that the program waits for.
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let result = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        result
    }
}

fn serve(listener: &Descriptor) {
    while retry_on_intr(|| poll(&mut [PollFd::new(listener, PollFlags::IN)], None)).is_ok() {
        let mut no_fork = NoFork::new();
        let watcher = net::accept_with(listener, SocketFlags::CLOEXEC).map(|fd| no_fork.adopt(fd));
        drop(no_fork);
        match watcher {
            // A watcher that goes wrong finds out by itself.
            Ok(watcher) => _ = answer(&watcher),
            // The process is short of descriptors or memory, or has closed ours.
            Err(_) => std::thread::sleep(PATIENCE),
        }
    }
}

fn answer(watcher: &Descriptor) -> io::Result<()> {
    check_same_user(watcher)?;
    set_socket_timeout(watcher, Timeout::Recv, Some(PATIENCE))?;
    set_socket_timeout(watcher, Timeout::Send, Some(PATIENCE))?;
    let mut asked = [0];
    retry_on_intr(|| rustix::io::read(watcher, &mut asked))?;
    // One that gave up while we were stopped has told its user that nothing was done.
    let mut gone = [PollFd::new(watcher, PollFlags::RDHUP)];
    let exiting = lock(&EXITING);
    if poll(&mut gone, Some(&Timespec::default()))? > 0 || *exiting {
        return Err(Errno::PIPE.into());
    }
    let mut report = Report::default();
    if asked[0] == Question::Trim as u8 {
        match Registry::everywhere().iter().map(|core| trim(core)).sum::<Result<usize>>() {
            Ok(bytes) => report.released = Some(bytes as u64),
            Err(error) => report.failure = Some(error.to_string()),
        }
    }
    report.holders = (asked[0] == Question::Holders as u8).then(holders);
    report.pools = pool_figures();
    drop(exiting);
    let bytes = report.encode();
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        rest = &rest[retry_on_intr(|| net::send(watcher, rest, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}

fn trim(core: &Core) -> Result<usize> {
    let mut released = 0;
    for _ in 0..TRIMS.0 {
        // The program does not know of this call, so it may be in a capture.
        released += core.trim(0, !core.timelines.may_be_capturing(&core.link))?;
        let pending = core.heap().spaces.pending();
        if pending.bytes == pending.graph_owned {
            break;
        }
        std::thread::sleep(TRIMS.1);
    }
    Ok(released)
}
