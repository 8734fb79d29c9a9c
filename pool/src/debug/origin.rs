//! Where a block was allocated.

use std::fmt;
use std::sync::OnceLock;

use hashbrown::{HashMap, HashSet};

use crate::base::{Line, PerProcess};
use crate::sync::{Arc, Mutex};

/// Frames that tell one origin from another, ours included.
const MOST_FRAMES: usize = 64;
/// The caller's frames that are shown.
const SHOWN_FRAMES: usize = 12;
/// Those that name a holder. One would often be a wrapper's, such as a container's allocator.
const FRAMES_IN_A_LINE: usize = 6;

static DESCRIBE: OnceLock<fn() -> Option<String>> = OnceLock::new();

/// Each place is kept once, however many blocks come from it.
static KNOWN: PerProcess<Mutex<HashSet<Arc<Origin>>>> = PerProcess::new();

/// Lets an interpreter say where the checking mode's blocks are allocated, a frame a line. It is
/// asked with no pool lock held, and `None` leaves it to the native stack. The first call wins.
pub fn describe_origins_with(describe: fn() -> Option<String>) {
    DESCRIBE.get_or_init(|| describe);
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    /// Return addresses, which are named only when they are shown.
    Native(Vec<usize>),
    Described(String),
}

impl Origin {
    /// The place of this call. The same place gives the same allocation.
    pub fn here() -> Arc<Self> {
        let described = DESCRIBE.get().and_then(|describe| describe());
        let origin = described.map_or_else(|| Self::Native(return_addresses()), Self::Described);
        KNOWN.get().lock().get_or_insert(Arc::new(origin)).clone()
    }
}

/// The native stack of this call as one line, innermost frame first.
pub(super) fn native_line() -> Option<Line> {
    static LINES: PerProcess<Mutex<HashMap<Vec<usize>, Option<Line>>>> = PerProcess::new();
    let addresses = return_addresses();
    let known = LINES.get().lock().get(&addresses).copied();
    known.unwrap_or_else(|| {
        let frames: Vec<_> = callers(&addresses).into_iter().take(FRAMES_IN_A_LINE).collect();
        let line = (!frames.is_empty()).then(|| Line::new(&frames.join(" < "))).flatten();
        LINES.get().lock().insert(addresses, line);
        line
    })
}

fn return_addresses() -> Vec<usize> {
    let mut addresses = Vec::with_capacity(MOST_FRAMES);
    // SAFETY: Linux's unwinder needs no lock, and a forked child could inherit the crate's held.
    unsafe {
        backtrace::trace_unsynchronized(|frame| {
            addresses.push(frame.ip().addr());
            addresses.len() < MOST_FRAMES
        });
    }
    addresses
}

/// An indented line for each frame, innermost first.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let frames = match self {
            Self::Native(addresses) => callers(addresses),
            Self::Described(text) => text.lines().map(str::to_owned).collect(),
        };
        frames.iter().take(SHOWN_FRAMES).try_for_each(|frame| write!(f, "\n    {frame}"))
    }
}

/// The frames from the pool's caller on, less the standard library's and those with no name.
fn callers(addresses: &[usize]) -> Vec<String> {
    let mut frames = Vec::new();
    for &address in addresses {
        backtrace::resolve(std::ptr::without_provenance_mut(address), |symbol| {
            let place = symbol.filename().zip(symbol.lineno());
            let place = place.map(|(file, line)| format!(" ({}:{line})", file.display()));
            frames
                .extend(symbol.name().map(|name| format!("{name:#}{}", place.unwrap_or_default())));
        });
    }
    let is_of = |frame: &str, names: &[&str]| {
        names.iter().any(|name| frame.trim_start_matches('<').starts_with(name))
    };
    frames.retain(|frame| {
        !is_of(frame, &["std::", "core::", "alloc::"]) && !frame.contains(" (/rustc/")
    });
    let is_ours = |frame: &String| {
        let is_c_function = frame.starts_with("streampool_") && !frame.contains("::");
        // An inlined function has only its short name, and its file in a checkout or a package.
        let is_inlined = ["/pool/src/", "/streampool-pool-", "/interpose/src/"]
            .iter()
            .any(|it| frame.contains(it));
        let crates = ["streampool_pool::", "streampool_capi::", "streampool_interpose::"];
        is_c_function || is_inlined || is_of(frame, &crates)
    };
    let is_start = |frame: &String| is_of(frame, &["__libc_start", "start_thread"]);
    frames.truncate(frames.iter().position(is_start).unwrap_or(frames.len()));
    frames.split_off(frames.iter().rposition(is_ours).map_or(0, |last| last + 1))
}
