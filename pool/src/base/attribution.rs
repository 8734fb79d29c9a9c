//! Who allocated a block: a library and a source line, together in 32 bits.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::{Mutex, OnceLock, PoisonError};

use super::fork::PerProcess;

/// PyTorch allocates thousands of times in a step, so of its blocks below this size only one in
/// [`SAMPLED`] is given a line.
pub(crate) const ALWAYS_LOCATED: usize = 256 << 10;
pub(crate) const SAMPLED: u32 = 16;

/// A program that keeps generating code gets no more lines than this.
const MOST_LINES: usize = 1 << 20;

/// A forked child keeps these, since its thread may have their numbers cached.
static TEXTS: boxcar::Vec<Box<str>> = boxcar::Vec::new();
static NUMBERS: PerProcess<Mutex<BTreeMap<&'static str, Line>>> = PerProcess::new();

static FIND: OnceLock<fn() -> Option<Line>> = OnceLock::new();

/// Lets an interpreter say which line the calling thread is at. That is asked during allocations,
/// so it must be quick and take none of the interpreter's locks. The first call wins.
pub fn find_lines_with(find: fn() -> Option<Line>) {
    FIND.get_or_init(|| find);
}

/// A place in a program, such as `train.py:12`. Each text is kept once, and for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Line(NonZeroU32);

impl Line {
    /// The line with this text, unless there are too many.
    pub fn new(text: &str) -> Option<Self> {
        let mut numbers = NUMBERS.get().lock().unwrap_or_else(PoisonError::into_inner);
        if !numbers.contains_key(text) && TEXTS.count() < MOST_LINES {
            let line = Self(NonZeroU32::MIN.saturating_add(TEXTS.push(text.into()) as u32));
            numbers.insert(line.text(), line);
        }
        numbers.get(text).copied()
    }

    pub(crate) fn text(self) -> &'static str {
        &TEXTS[self.0.get() as usize - 1]
    }

    /// The interpreter's line on this thread.
    pub(crate) fn current() -> Option<Self> {
        FIND.get().and_then(|find| find())
    }

    /// Stands for a line on a thread that the interpreter does not run on, such as autograd's.
    fn of_thread() -> Option<Self> {
        thread_local! {
            static LINE: Option<Line> = rustix::thread::name().ok().and_then(|name| {
                Line::new(&format!("thread {} (no Python)", name.to_string_lossy()))
            });
        }
        FIND.get().and_then(|_| LINE.with(|line| *line))
    }
}

/// The way by which a request came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Library {
    /// The Rust or C interface.
    Native,
    /// The Python package's own `Pool`.
    Python,
    PyTorch,
    CuPy,
    Numba,
    Rmm,
    Jax,
}

/// In the order of [`Library`].
const LIBRARIES: [&str; 7] =
    ["native code", "streampool.Pool", "PyTorch", "CuPy", "Numba", "RMM", "JAX"];
const LIBRARY_BITS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attribution(pub u32);

impl Attribution {
    pub fn new(library: Library, line: Option<Line>) -> Self {
        Self(line.map_or(0, |line| line.0.get()) << LIBRARY_BITS | library as u32)
    }

    /// That of a block of `size` bytes that `library` has just allocated on this thread.
    pub fn here(library: Library, size: usize) -> Self {
        let wanted = library != Library::PyTorch || size >= ALWAYS_LOCATED || is_sampled();
        Self::new(library, wanted.then(|| Line::current().or_else(Line::of_thread)).flatten())
    }

    pub fn library(self) -> &'static str {
        LIBRARIES[(self.0 % (1 << LIBRARY_BITS)) as usize]
    }

    pub fn line(self) -> Option<Line> {
        NonZeroU32::new(self.0 >> LIBRARY_BITS).map(Line)
    }

    /// This, with the line of `earlier` if it has none.
    pub fn or_line_of(self, earlier: Self) -> Self {
        match self.line() {
            Some(_) => self,
            None => Self(self.0 | earlier.0 >> LIBRARY_BITS << LIBRARY_BITS),
        }
    }
}

/// At random, since a fixed stride could miss one allocation of a loop for ever.
fn is_sampled() -> bool {
    thread_local! {
        static STATE: std::cell::Cell<u32> = const { std::cell::Cell::new(0) };
    }
    // The generator of Numerical Recipes, whose high bits are the good ones.
    STATE.set(STATE.get().wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    STATE.get() < u32::MAX / SAMPLED
}
