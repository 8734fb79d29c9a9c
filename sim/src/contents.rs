//! What memory holds. Device memory is kept as runs, so its size costs nothing.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Release};

use rangemap::RangeMap;

use crate::memory::Spans;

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
    Store(&'static AtomicU64, u64),
}

/// Either real addresses or simulated physical ones.
enum Piece {
    Real(Range<usize>),
    Sparse(Range<usize>),
}

impl Piece {
    fn len(&self) -> usize {
        let (Self::Real(range) | Self::Sparse(range)) = self;
        range.len()
    }
}

pub(crate) fn clip(range: &Range<usize>, to: &Range<usize>) -> Range<usize> {
    range.start.max(to.start)..range.end.min(to.end)
}

#[derive(Default)]
pub(crate) struct Contents {
    /// By physical address.
    runs: RangeMap<usize, Run>,
    /// The real memory that holds a page or slab instead, by its physical start.
    lent: BTreeMap<usize, Range<usize>>,
}

impl Contents {
    pub fn forget(&mut self, physical: Range<usize>) {
        self.lent.remove(&physical.start);
        self.runs.remove(physical);
    }

    /// Keeps a whole page or slab at the real address `at`, and moves there what was written to it.
    pub fn keep_at(&mut self, physical: Range<usize>, at: usize) {
        let real = at..at + physical.len();
        let written = self.runs.overlapping(&physical);
        let written = written.map(|(range, run)| (clip(range, &physical), run.clone()));
        for (range, run) in written.collect::<Vec<_>>() {
            let within = range.start - physical.start..range.end - physical.start;
            self.put(&Piece::Real(real.clone()), within, &run.moved(physical.start, 0));
        }
        self.lent.insert(physical.start, real);
        self.runs.remove(physical);
    }

    fn pieces(&self, place: &Place) -> Vec<Piece> {
        match place {
            Place::Simulated(spans) => self.pieces_of(spans),
            Place::Ordinary(range) if range.is_empty() => Vec::new(),
            Place::Ordinary(range) => vec![Piece::Real(range.clone())],
        }
    }

    fn pieces_of(&self, spans: &Spans) -> Vec<Piece> {
        let mut pieces = Vec::new();
        for span in spans {
            let Range { start: mut next, end } = span.physical;
            if span.host.is_some() {
                pieces.push(Piece::Real(span.addr..span.addr + (end - next)));
                continue;
            }
            let first = self.lent.range(..=next).next_back().map_or(next, |(&start, _)| start);
            for (&start, real) in self.lent.range(first..end) {
                let part = clip(&(start..start + real.len()), &span.physical);
                if !part.is_empty() {
                    let at = real.start + (part.start - start);
                    pieces.extend([
                        Piece::Sparse(next..part.start),
                        Piece::Real(at..at + part.len()),
                    ]);
                    next = part.end;
                }
            }
            pieces.push(Piece::Sparse(next..end));
        }
        pieces.retain(|piece| piece.len() > 0);
        pieces
    }

    pub fn apply(&mut self, effect: &Effect) {
        match effect {
            Effect::Fill(spans, byte) => {
                for piece in self.pieces_of(spans) {
                    self.put(&piece, 0..piece.len(), &Run::Repeat(*byte));
                }
            }
            Effect::Store(word, value) => word.store(*value, Release),
            Effect::Copy { to, from } => {
                let transit = self.gather(from);
                let mut offset = 0;
                for piece in self.pieces(to) {
                    let window = offset..offset + piece.len();
                    for (range, run) in transit.overlapping(&window) {
                        let range = clip(range, &window);
                        let within = range.start - offset..range.end - offset;
                        self.put(&piece, within, &run.moved(offset, 0));
                    }
                    offset = window.end;
                }
            }
        }
    }

    /// The runs of `from`, by offset.
    fn gather(&self, from: &Place) -> RangeMap<usize, Run> {
        let (mut transit, mut offset) = (RangeMap::new(), 0);
        for piece in self.pieces(from) {
            let window = offset..offset + piece.len();
            match &piece {
                Piece::Real(range) => {
                    let start = std::ptr::with_exposed_provenance(range.start);
                    // SAFETY: a span keeps its host slab mapped, and the callers of `upload` and
                    // `keep_in` keep their memory valid until now.
                    let bytes = unsafe { std::slice::from_raw_parts(start, range.len()) };
                    transit.insert(window, Run::Bytes { bytes: bytes.into(), origin: offset });
                }
                Piece::Sparse(physical) => {
                    transit.insert(window, Run::Repeat(FRESH));
                    for (range, run) in self.runs.overlapping(physical) {
                        let range = clip(range, physical);
                        let start = range.start - physical.start + offset;
                        transit
                            .insert(start..start + range.len(), run.moved(physical.start, offset));
                    }
                }
            }
            offset += piece.len();
        }
        transit
    }

    /// Writes part of a piece. `within` and `run` are positioned from the piece's start.
    fn put(&mut self, piece: &Piece, within: Range<usize>, run: &Run) {
        match piece {
            Piece::Sparse(Range { start, .. }) => {
                self.runs.insert(start + within.start..start + within.end, run.moved(0, *start));
            }
            Piece::Real(range) => {
                let to = std::ptr::with_exposed_provenance_mut::<u8>(range.start + within.start);
                match run {
                    // SAFETY: a span keeps its host slab mapped, and the callers of `download`
                    // and `keep_in` keep their memory valid until now.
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
