//! Where a block was allocated.

use std::backtrace::Backtrace;
use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::OnceLock;

use hashbrown::HashMap;

use crate::fork::PerProcess;
use crate::sync::{Arc, Lock};

/// Frames that tell one origin from another, ours included.
const MOST_FRAMES: usize = 64;
/// The caller's frames that are shown.
const SHOWN_FRAMES: usize = 12;

static DESCRIBE: OnceLock<fn() -> Option<String>> = OnceLock::new();

/// Stacks are kept once each, since naming their frames is slow.
static KNOWN: PerProcess<Lock<HashMap<Key, Arc<Origin>>>> = PerProcess::new();

/// Lets an interpreter say where the checking mode's blocks are allocated, a frame a line. It is
/// asked with no pool lock held, and `None` leaves it to the native stack. The first call wins.
pub fn describe_origins_with(describe: fn() -> Option<String>) {
    DESCRIBE.get_or_init(|| describe);
}

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Native(Vec<usize>),
    Described(String),
}

pub(crate) enum Origin {
    Native(Backtrace),
    Described(String),
}

impl Origin {
    /// The place of this call. The same place gives the same allocation.
    pub fn here() -> Arc<Self> {
        let described = DESCRIBE.get().and_then(|describe| describe());
        let key = described.map_or_else(|| Key::Native(return_addresses()), Key::Described);
        if let Some(origin) = KNOWN.get().lock().get(&key) {
            return origin.clone();
        }
        let origin = Arc::new(match &key {
            Key::Native(_) => Self::Native(Backtrace::force_capture()),
            Key::Described(text) => Self::Described(text.clone()),
        });
        KNOWN.get().lock().entry(key).or_insert(origin).clone()
    }
}

/// `Backtrace` does not give out its addresses, so they come from the unwinder that it uses.
fn return_addresses() -> Vec<usize> {
    type Visit = extern "C" fn(*mut c_void, &mut Vec<usize>) -> c_int;
    unsafe extern "C" {
        fn _Unwind_Backtrace(visit: Visit, addresses: *mut c_void) -> c_int;
        fn _Unwind_GetIP(frame: *mut c_void) -> usize;
    }
    extern "C" fn visit(frame: *mut c_void, addresses: &mut Vec<usize>) -> c_int {
        // SAFETY: the unwinder passes a frame that is valid during this call.
        addresses.push(unsafe { _Unwind_GetIP(frame) });
        c_int::from(addresses.len() == MOST_FRAMES)
    }
    let mut addresses = Vec::with_capacity(MOST_FRAMES);
    // SAFETY: `visit` gets the vector, which nothing else touches meanwhile. The result only says
    // why the walk ended.
    unsafe { _Unwind_Backtrace(visit, (&raw mut addresses).cast()) };
    addresses
}

/// An indented line for each frame, innermost first.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let frames = match self {
            Self::Native(backtrace) => callers(&backtrace.to_string()),
            Self::Described(text) => text.lines().map(str::to_owned).collect(),
        };
        frames.iter().take(SHOWN_FRAMES).try_for_each(|frame| write!(f, "\n    {frame}"))
    }
}

/// The frames of a printed backtrace from the pool's caller on, less the standard library's.
fn callers(backtrace: &str) -> Vec<String> {
    let mut frames: Vec<String> = Vec::new();
    for line in backtrace.lines().map(str::trim) {
        match (line.strip_prefix("at "), frames.last_mut()) {
            (Some(place), Some(frame)) => *frame += &format!(" ({place})"),
            _ => frames.push(line.split_once(": ").map_or(line, |(_, name)| name).to_owned()),
        }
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
        let is_inlined = frame.contains("/pool/src/pool/") || frame.contains("/streampool-pool-");
        is_c_function || is_inlined || is_of(frame, &["streampool_pool::", "streampool_capi::"])
    };
    frames.drain(..frames.iter().rposition(is_ours).map_or(0, |last| last + 1));
    // A stripped library has no names for its own frames.
    frames.split_off(frames.iter().position(|frame| frame != "<unknown>").unwrap_or(0))
}
