//! The socket's messages: a tag and then the fields. Numbers are 64 bits, least significant byte
//! first, and all addresses are the exporter's.

use std::ops::Range;

use crate::base::{Result, ShareError, ShareHandle};

/// The most extents, and so descriptors, in one message.
pub(super) const BATCH: usize = 64;

/// The most numbers in a list.
pub(super) const LIST: usize = 512;

/// No message is longer.
pub(super) const LONGEST: usize = 80 + BATCH * (40 + 64);

const LONGEST_REASON: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// Asks for a hold, which the importer numbers. A `narrow` one has few addresses to spare.
    Open { hold: u64, narrow: bool, handle: ShareHandle },
    /// Asks for more of the extents that the importer lacks, from an address in a held block on.
    Fetch { hold: u64, from: usize },
    /// Ends those of these holds that exist.
    Close(Vec<u64>),
    /// The importer no longer has these mappings, or never made them.
    Unmapped(Vec<u64>),
    /// All that was due at the `Settle` with this number has been sent.
    Settled(u64),

    /// To an `Open` or a `Fetch`.
    Answer { hold: u64, answer: Answer },
    /// The exporter's work is over, and whether it ended well.
    Ready { hold: u64, finished: bool },
    /// Asks for these mappings to go, once no open block lies on them.
    Recall(Vec<u64>),
    /// Asks for the closes and unmappings that are due.
    Settle(u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    /// It comes with the first extents that the importer lacks, whose mappings it may `keep` after
    /// the close. Unless it is `ready`, a `Ready` follows.
    Opened {
        place: Place,
        keep: bool,
        ready: bool,
        pieces: Vec<Piece>,
    },
    Extents(Vec<Piece>),
    Stale,
    Failed(String),
}

/// Where a block lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Place {
    /// Its slab, or all or part of its reservation.
    pub home: Range<usize>,
    /// Inside `home`.
    pub block: Range<usize>,
    pub paged: bool,
    /// The [`stamp`] of the extents under the block.
    pub stamp: u64,
}

/// One extent's parcel. The descriptors come with the message, in the same order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    /// Names this mapping of the extent, until it is `Unmapped`.
    pub mapping: u64,
    pub serial: u64,
    pub range: Range<usize>,
    pub has_fd: bool,
    pub bytes: [u8; 64],
}

/// A digest of a block's address and its extents' serials. Pages move, so this is what tells an
/// importer that the ones it has kept are still the right ones.
pub(super) fn stamp(start: usize, serials: impl Iterator<Item = u64>) -> u64 {
    serials.fold(start as u64, |digest, serial| {
        (digest.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)) ^ serial
    })
}

impl Answer {
    pub fn pieces(&self) -> &[Piece] {
        match self {
            Self::Opened { pieces, .. } | Self::Extents(pieces) => pieces,
            Self::Stale | Self::Failed(_) => &[],
        }
    }
}

impl Place {
    fn encode(&self) -> Vec<u8> {
        let Self { home, block, paged, stamp } = self;
        let addresses = [home.start, home.end, block.start, block.end].map(|it| it as u64);
        [words(&addresses), words(&[u64::from(*paged), *stamp])].concat()
    }

    /// A handle followed by this, which is its block's place.
    pub fn after(&self, handle: &ShareHandle) -> Vec<u8> {
        [&handle.as_bytes()[..], &self.encode()].concat()
    }

    /// Undoes [`Self::after`].
    pub fn with_handle(bytes: &[u8]) -> Result<(ShareHandle, Self), ShareError> {
        let (handle, rest) = bytes.split_at(bytes.len().min(ShareHandle::LEN));
        let (handle, mut reader) = (ShareHandle::from_bytes(handle)?, Reader(rest));
        let place = reader.place().filter(|it| it.block.len() == handle.size());
        Ok((handle, place.filter(|_| reader.0.is_empty()).ok_or(ShareError::Altered)?))
    }
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let list = |tag, numbers: &[u64]| [words(&[tag]), words(numbers)].concat();
        let mut bytes = match *self {
            Self::Open { hold, narrow, ref handle } => {
                [&words(&[1, hold, narrow.into()])[..], handle.as_bytes()].concat()
            }
            Self::Fetch { hold, from } => words(&[2, hold, from as u64]),
            Self::Close(ref holds) => list(3, holds),
            Self::Answer { hold, ref answer } => match *answer {
                Answer::Opened { ref place, keep, ready, .. } => {
                    [words(&[4, hold]), place.encode(), words(&[keep.into(), ready.into()])]
                        .concat()
                }
                Answer::Extents(_) => words(&[5, hold]),
                Answer::Stale => words(&[7, hold]),
                Answer::Failed(ref why) => {
                    let why = &why[..why.floor_char_boundary(LONGEST_REASON)];
                    [&words(&[8, hold])[..], why.as_bytes()].concat()
                }
            },
            Self::Ready { hold, finished } => words(&[6, hold, finished.into()]),
            Self::Recall(ref mappings) => list(9, mappings),
            Self::Unmapped(ref mappings) => list(10, mappings),
            Self::Settle(number) => words(&[11, number]),
            Self::Settled(number) => words(&[12, number]),
        };
        for piece in self.pieces() {
            let Piece { mapping, serial, range: Range { start, end }, has_fd, .. } = *piece;
            bytes.extend(words(&[mapping, serial, start as u64, end as u64, has_fd.into()]));
            bytes.extend(piece.bytes);
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, ShareError> {
        let mut reader = Reader(bytes);
        reader.message().filter(|_| reader.0.is_empty()).ok_or(ShareError::Protocol)
    }

    pub fn pieces(&self) -> &[Piece] {
        match self {
            Self::Answer { answer, .. } => answer.pieces(),
            _ => &[],
        }
    }
}

fn words(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn message(&mut self) -> Option<Message> {
        Some(match self.number()? {
            1 => {
                let (hold, narrow) = (self.number()?, self.flag()?);
                Message::Open { hold, narrow, handle: ShareHandle::from_bytes(self.rest()).ok()? }
            }
            2 => Message::Fetch { hold: self.number()?, from: self.address()? },
            3 => Message::Close(self.many(LIST, Self::number)?),
            6 => Message::Ready { hold: self.number()?, finished: self.flag()? },
            9 => Message::Recall(self.many(LIST, Self::number)?),
            10 => Message::Unmapped(self.many(LIST, Self::number)?),
            11 => Message::Settle(self.number()?),
            12 => Message::Settled(self.number()?),
            tag => Message::Answer { hold: self.number()?, answer: self.answer(tag)? },
        })
    }

    fn answer(&mut self, tag: u64) -> Option<Answer> {
        Some(match tag {
            4 => {
                let (place, keep, ready) = (self.place()?, self.flag()?, self.flag()?);
                Answer::Opened { place, keep, ready, pieces: self.many(BATCH, Self::piece)? }
            }
            5 => Answer::Extents(self.many(BATCH, Self::piece)?),
            7 => Answer::Stale,
            8 if self.0.len() <= LONGEST_REASON => {
                Answer::Failed(str::from_utf8(self.rest()).ok()?.to_owned())
            }
            _ => return None,
        })
    }

    fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    /// Items up to the end, or the `most` that there may be.
    fn many<T>(&mut self, most: usize, item: fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..most).map_while(|_| (!self.0.is_empty()).then(|| item(self))).collect()
    }

    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*first)
    }

    fn number(&mut self) -> Option<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn address(&mut self) -> Option<usize> {
        self.bytes().map(usize::from_le_bytes)
    }

    fn flag(&mut self) -> Option<bool> {
        self.number().filter(|&flag| flag <= 1).map(|flag| flag == 1)
    }

    fn range(&mut self) -> Option<Range<usize>> {
        Some(self.address()?..self.address()?).filter(|range| !range.is_empty())
    }

    fn place(&mut self) -> Option<Place> {
        let (home, block) = (self.range()?, self.range()?);
        let place = Place { home, block, paged: self.flag()?, stamp: self.number()? };
        contains(&place.home, &place.block).then_some(place)
    }

    fn piece(&mut self) -> Option<Piece> {
        let (mapping, serial, range) = (self.number()?, self.number()?, self.range()?);
        Some(Piece { mapping, serial, range, has_fd: self.flag()?, bytes: self.bytes()? })
    }
}

pub(super) fn contains(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// For fuzzing: says whether `bytes` are a message, and panics unless they are its only encoding.
pub fn check_message(bytes: &[u8]) -> bool {
    let Ok(message) = Message::decode(bytes) else { return false };
    assert!(message.encode() == bytes && bytes.len() <= LONGEST && message.pieces().len() <= BATCH);
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn opened(block: Range<usize>, pieces: usize) -> Message {
        let place = Place { home: 16..64, block, paged: true, stamp: 5 };
        let piece = Piece { mapping: 1, serial: 2, range: 16..32, has_fd: true, bytes: [7; 64] };
        let answer =
            Answer::Opened { place, keep: true, ready: false, pieces: vec![piece; pieces] };
        Message::Answer { hold: u64::MAX, answer }
    }

    #[test]
    fn a_message_survives_the_wire_but_not_a_lost_or_extra_byte() {
        let extents = Answer::Extents(opened(16..64, 3).pieces().to_vec());
        for message in [
            Message::Fetch { hold: 1, from: 2 },
            Message::Close(vec![3; LIST]),
            Message::Unmapped(vec![4, 5]),
            Message::Settled(6),
            opened(16..64, 0),
            opened(16..64, BATCH),
            Message::Answer { hold: 1, answer: extents },
            Message::Answer { hold: 1, answer: Answer::Stale },
            Message::Ready { hold: 1, finished: true },
            Message::Recall(vec![7]),
            Message::Settle(8),
        ] {
            let bytes = message.encode();
            assert_eq!(Message::decode(&bytes), Ok(message));
            assert!(check_message(&bytes));
            assert!(!check_message(&bytes[..bytes.len() - 1]));
            assert!(!check_message(&[&bytes[..], &[0]].concat()));
        }
    }

    #[test]
    fn a_block_outside_its_home_or_too_long_a_list_is_refused() {
        let outside = [8..32, 32..65, 32..32].map(|block| opened(block, 0));
        let long = [opened(16..64, BATCH + 1), Message::Close(vec![0; LIST + 1])];
        for message in outside.into_iter().chain(long) {
            assert_eq!(Message::decode(&message.encode()), Err(ShareError::Protocol));
        }
    }

    #[test]
    fn a_long_reason_is_cut_between_characters() {
        let answer = Answer::Failed("€".repeat(LONGEST));
        assert!(check_message(&Message::Answer { hold: 1, answer }.encode()));
    }

    #[test]
    fn a_stamp_tells_apart_every_order_of_a_few_pages() {
        let orders = (0..8 * 8 * 8 * 8).map(|n: u64| [n >> 9, n >> 6 & 7, n >> 3 & 7, n & 7]);
        let stamps: hashbrown::HashSet<_> = orders.map(|it| stamp(0, it.into_iter())).collect();
        assert_eq!(stamps.len(), 8 * 8 * 8 * 8);
    }
}
