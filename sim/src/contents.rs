//! What memory holds. Device memory is kept as runs, so its size costs nothing.

use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeMap;

use crate::memory::{Span, Spans};

/// What device memory holds before it is written: not zero, so that a missing fill shows.
const FRESH: u8 = 0xA5;

#[derive(Clone)]
enum Run {
    Repeat(u8),
    /// The first of `bytes` is at position `origin`, which may have wrapped.
    Bytes {
        bytes: Arc<[u8]>,
        origin: usize,
    },
}

impl Run {
    fn moved(&self, from: usize, to: usize) -> Self {
        let mut run = self.clone();
        if let Self::Bytes { origin, .. } = &mut run {
            *origin = origin.wrapping_sub(from).wrapping_add(to);
        }
        run
    }
}

impl PartialEq for Run {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Repeat(a), Self::Repeat(b)) => a == b,
            (Self::Bytes { bytes: a, origin: at }, Self::Bytes { bytes: b, origin: bt }) => {
                Arc::ptr_eq(a, b) && at == bt
            }
            _ => false,
        }
    }
}

impl Eq for Run {}

/// One side of a transfer.
pub(crate) enum Place {
    Simulated(Spans),
    /// The caller's own memory, which it keeps valid until the work has run.
    Ordinary(Range<usize>),
}

pub(crate) enum Effect {
    Fill(Spans, u8),
    Copy { to: Place, from: Place },
}

/// Either real addresses or simulated physical ones.
enum Piece {
    Real(Range<usize>),
    Sparse(Range<usize>),
}

impl Piece {
    fn of(span: &Span) -> Self {
        match span.host {
            Some(_) => Self::Real(span.addr..span.addr + span.physical.len()),
            None => Self::Sparse(span.physical.clone()),
        }
    }

    fn len(&self) -> usize {
        let (Self::Real(range) | Self::Sparse(range)) = self;
        range.len()
    }
}

impl Place {
    fn pieces(&self) -> Vec<Piece> {
        match self {
            Self::Simulated(spans) => spans.iter().map(Piece::of).collect(),
            Self::Ordinary(range) if range.is_empty() => Vec::new(),
            Self::Ordinary(range) => vec![Piece::Real(range.clone())],
        }
    }
}

pub(crate) fn clip(range: &Range<usize>, to: &Range<usize>) -> Range<usize> {
    range.start.max(to.start)..range.end.min(to.end)
}

/// Runs by physical address, or by offset while in transit.
#[derive(Default)]
pub(crate) struct Contents(RangeMap<usize, Run>);

impl Contents {
    pub fn forget(&mut self, physical: Range<usize>) {
        self.0.remove(physical);
    }

    pub fn apply(&mut self, effect: &Effect) {
        match effect {
            Effect::Fill(spans, byte) => {
                for piece in spans.iter().map(Piece::of) {
                    self.put(&piece, 0..piece.len(), &Run::Repeat(*byte));
                }
            }
            Effect::Copy { to, from } => {
                let transit = self.gather(from);
                let mut offset = 0;
                for piece in to.pieces() {
                    let window = offset..offset + piece.len();
                    for (range, run) in transit.0.overlapping(&window) {
                        let range = clip(range, &window);
                        let within = range.start - offset..range.end - offset;
                        self.put(&piece, within, &run.moved(offset, 0));
                    }
                    offset = window.end;
                }
            }
        }
    }

    fn gather(&self, from: &Place) -> Self {
        let (mut transit, mut offset) = (RangeMap::new(), 0);
        for piece in from.pieces() {
            let window = offset..offset + piece.len();
            match &piece {
                Piece::Real(range) => {
                    let start = std::ptr::with_exposed_provenance(range.start);
                    // SAFETY: a span keeps its host slab mapped, and the caller of `upload` keeps
                    // ordinary memory valid until now.
                    let bytes = unsafe { std::slice::from_raw_parts(start, range.len()) };
                    transit.insert(window, Run::Bytes { bytes: bytes.into(), origin: offset });
                }
                Piece::Sparse(physical) => {
                    transit.insert(window, Run::Repeat(FRESH));
                    for (range, run) in self.0.overlapping(physical) {
                        let range = clip(range, physical);
                        let start = range.start - physical.start + offset;
                        transit
                            .insert(start..start + range.len(), run.moved(physical.start, offset));
                    }
                }
            }
            offset += piece.len();
        }
        Self(transit)
    }

    /// Writes part of a piece. `within` and `run` are positioned from the piece's start.
    fn put(&mut self, piece: &Piece, within: Range<usize>, run: &Run) {
        match piece {
            Piece::Sparse(Range { start, .. }) => {
                self.0.insert(start + within.start..start + within.end, run.moved(0, *start));
            }
            Piece::Real(range) => {
                let to = std::ptr::with_exposed_provenance_mut::<u8>(range.start + within.start);
                match run {
                    // SAFETY: a span keeps its host slab mapped, and the caller of `download`
                    // keeps ordinary memory valid until now.
                    Run::Repeat(byte) => unsafe { to.write_bytes(*byte, within.len()) },
                    Run::Bytes { bytes, origin } => {
                        let bytes = &bytes[within.start.wrapping_sub(*origin)..][..within.len()];
                        // SAFETY: as above, and `bytes` is a private copy.
                        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
                    }
                }
            }
        }
    }
}
