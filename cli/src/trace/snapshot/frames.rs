//! Picks the user's own line from a stack.

use std::fmt;

use deser::de::{Slot, default_atom};
use deser::{Atom, Deserialize, Error, State};

/// Linux's `PATH_MAX`.
const LONGEST_PATH: usize = 4096;

#[derive(Deserialize)]
pub(super) struct Frame {
    #[deser(default)]
    filename: Python,
    #[deser(default)]
    line: i128,
    #[deser(default)]
    name: IsAutograd,
}

/// A file of Python. Most frames are of C++, and those are not copied.
#[derive(Default)]
struct Python(Option<(Author, String)>);

#[derive(Default)]
struct IsAutograd(bool);

impl Deserialize<'_> for Python {
    fn deserialize_atom(slot: &mut Slot<Self>, atom: Atom, state: &mut State) -> Result<(), Error> {
        let Atom::Str(file) = &atom else { return default_atom(slot, atom, state) };
        slot.set(Self(Author::of(file).map(|author| (author, file.to_string()))));
        Ok(())
    }
}

impl Deserialize<'_> for IsAutograd {
    fn deserialize_atom(slot: &mut Slot<Self>, atom: Atom, state: &mut State) -> Result<(), Error> {
        let Atom::Str(name) = &atom else { return default_atom(slot, atom, state) };
        slot.set(Self(name.starts_with("torch::autograd::Engine::")));
        Ok(())
    }
}

/// Whose code a frame of Python is in, from the most telling to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Author {
    User,
    Package,
    /// PyTorch, code that it has generated, and Python's own library.
    Runtime,
}

impl Author {
    /// There is none for a frame of C or C++.
    fn of(file: &str) -> Option<Self> {
        if file.len() > LONGEST_PATH {
            return None;
        }
        if file.starts_with('<') {
            let typed = ["<stdin", "<ipython-input", "<python-input", "<cell"];
            let is_typed = typed.iter().any(|start| file.starts_with(start));
            return Some(if is_typed { Self::User } else { Self::Runtime });
        }
        if !file.ends_with(".py") && !file.ends_with(".ipynb") {
            return None;
        }
        let mut author = Self::User;
        let mut folders = file.split(['/', '\\']).peekable();
        while let (Some(folder), Some(&next)) = (folders.next(), folders.peek()) {
            author = match folder {
                "site-packages" | "dist-packages" if next == "torch" => {
                    return Some(Self::Runtime);
                }
                "site-packages" | "dist-packages" => return Some(Self::Package),
                "lib" | "lib64" if next.starts_with("python3") => Self::Runtime,
                "pytorch" if next == "torch" => Self::Runtime,
                _ if folder.starts_with("torchinductor_") => Self::Runtime,
                _ => author,
            };
        }
        Some(author)
    }
}

/// Where a block was allocated.
#[derive(Default)]
pub(super) enum Origin {
    #[default]
    Unknown,
    Line(String, u32),
    /// Its threads have no frames of Python.
    Backward,
}

/// The innermost frame comes first.
impl From<Vec<Frame>> for Origin {
    fn from(frames: Vec<Frame>) -> Self {
        let is_backward = frames.iter().any(|frame| frame.name.0);
        let python = frames.into_iter().filter_map(|frame| Some((frame.filename.0?, frame.line)));
        match python.min_by_key(|((author, _), _)| *author) {
            Some(((_, file), line)) => Self::Line(file, line.try_into().unwrap_or(0)),
            None if is_backward => Self::Backward,
            None => Self::Unknown,
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown => Ok(()),
            Self::Line(file, line) => write!(f, "{file}:{line}"),
            Self::Backward => f.write_str("the backward pass"),
        }
    }
}
