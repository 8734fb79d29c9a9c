//! Picks the line that an allocation is put down to: the innermost one that is the user's own.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use pyo3::prelude::*;
use streampool::internal::{Line, find_lines_with};

use crate::frames::{Frame, Reader, Text};

const MOST_FRAMES: usize = 256;
const MOST_HASHED: usize = 256;
/// A thread's caches start again past this size, for programs that keep generating code.
const MOST_CACHED: usize = 1 << 16;

struct Setup {
    reader: Reader,
    /// The folders of the standard library and of installed commands.
    pythons: Vec<String>,
    /// The working directory at the import, which is left out of names.
    home: String,
}

static SETUP: OnceLock<Setup> = OnceLock::new();
/// The folders of this package, and of the libraries that it has taken over.
static LIBRARIES: boxcar::Vec<String> = boxcar::Vec::new();
/// An exiting interpreter frees the frames of its daemon threads, so it first waits for readers.
static EXITING: AtomicBool = AtomicBool::new(false);
static READERS: AtomicUsize = AtomicUsize::new(0);

/// Whose a file is. A program that is installed has no line of the user's, and the next best is taken.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Author {
    User,
    Package,
    Library,
}

#[derive(Default)]
struct Caches {
    /// By the address, length and end of a file's name, since hashing it whole for each frame is slow.
    authors: HashMap<u128, Author>,
    /// By a hash of the file and position. An address would not do, as code is freed and compiled anew.
    lines: HashMap<u64, Option<Line>>,
}

impl Setup {
    #[cold]
    fn author(&self, file: Text) -> Author {
        let file = &*file.decode();
        let is_in = |folder: &String| file.starts_with(folder);
        let is_generated = ["<frozen ", "<eval_with_key>", "/torchinductor_"];
        if LIBRARIES.iter().any(|(_, it)| is_in(it))
            || is_generated.iter().any(|it| file.contains(it))
        {
            Author::Library
        } else if installed_name(file).is_some() {
            Author::Package
        } else if self.pythons.iter().any(is_in) {
            Author::Library
        } else {
            Author::User
        }
    }

    #[cold]
    fn name(&self, file: Text, frame: Frame) -> Option<Line> {
        let file = file.decode();
        let short = installed_name(&file).or(file.strip_prefix(&self.home)).unwrap_or(&file);
        Line::new(&format!("{short}:{}", frame.line()))
    }

    fn find(&self, Caches { authors, lines }: &mut Caches) -> Option<Line> {
        if authors.len() + lines.len() > MOST_CACHED {
            authors.clear();
            lines.clear();
        }
        let mut best: Option<(Author, Text, Frame)> = None;
        // A stack goes back and forth between a few files, and only the innermost frame of each counts.
        let mut met = [0; 4];
        // SAFETY: the caller has put off the interpreter's end, and nothing here runs Python.
        for frame in unsafe { self.reader.frames() }.take(MOST_FRAMES) {
            let id = frame.file_id();
            if met.contains(&id) {
                continue;
            }
            met = [id, met[0], met[1], met[2]];
            let Some(file) = frame.file() else { continue };
            let end = file.bytes.last_chunk().map_or(0, |&end| u64::from_ne_bytes(end));
            let key = u128::from(end) << 64 | (id ^ file.bytes.len().rotate_right(16)) as u128;
            let author = *authors.entry(key).or_insert_with(|| self.author(file));
            if best.is_none_or(|(best, ..)| author < best) {
                best = Some((author, file, frame));
            }
            if author == Author::User {
                break;
            }
        }
        let (_, file, frame) = best?;
        let (table, first_line, offset) = frame.position();
        // A long function's table would take microseconds to hash, so its address stands for most.
        let start = &table[..table.len().min(MOST_HASHED)];
        let rest = (table.len() > MOST_HASHED).then_some((table.as_ptr(), table.len()));
        let key = lines.hasher().hash_one((file.bytes, start, rest, first_line, offset));
        *lines.entry(key).or_insert_with(|| self.name(file, frame))
    }
}

/// A file's path from the folder of installed packages, if it is in one.
fn installed_name(file: &str) -> Option<&str> {
    let split = file.rsplit_once("/site-packages/").or_else(|| file.rsplit_once("/dist-packages/"));
    split.map(|(_, name)| name)
}

fn current_line() -> Option<Line> {
    thread_local! {
        static CACHES: RefCell<Caches> = RefCell::default();
    }
    READERS.fetch_add(1, SeqCst);
    let setup = SETUP.get().filter(|_| !EXITING.load(SeqCst));
    let line =
        setup.and_then(|it| CACHES.try_with(|caches| it.find(&mut caches.borrow_mut())).ok()?);
    READERS.fetch_sub(1, SeqCst);
    line
}

/// Starts to put allocations down to lines, if frames can be read and the caller's, which is
/// at `line` of `file`, reads right. Each folder ends in a slash.
#[pyfunction]
pub fn start_finding_lines(
    py: Python<'_>,
    here: (String, i32),
    pythons: Vec<String>,
    home: String,
) {
    // SAFETY: the caller has seen that it is an ordinary build.
    let Some(reader) = (unsafe { Reader::new(py.version_info().minor) }) else { return };
    // SAFETY: we have the GIL.
    let frame = unsafe { reader.frames() }.next();
    if frame.and_then(|it| Some((it.file()?.decode(), it.line()))) == Some(here) {
        SETUP.get_or_init(|| Setup { reader, pythons, home });
        find_lines_with(current_line);
    }
}

/// For the interpreter's exit.
#[pyfunction]
pub fn stop_finding_lines() {
    EXITING.store(true, SeqCst);
    // Not for ever, since a forked child may count a reader that did not survive the fork.
    let deadline = Instant::now() + Duration::from_secs(1);
    while READERS.load(SeqCst) > 0 && Instant::now() < deadline {
        std::thread::yield_now();
    }
}

/// Says that no line in this folder is the user's own.
#[pyfunction]
pub fn skip_lines_in(folder: String) {
    LIBRARIES.push(folder);
}
