//! The socket's messages: a tag, the importer's number for a hold, and then the fields. Numbers
//! are 64 bits, least significant byte first.

use std::ops::Range;

use crate::base::{Result, ShareError, ShareHandle};

/// The most extents, and so descriptors, in one message.
pub(super) const BATCH: usize = 64;

/// No message is longer.
pub(super) const LONGEST: usize = 16 + BATCH * (24 + 64);

const LONGEST_REASON: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Message {
    pub hold: u64,
    pub body: Body,
}

/// All addresses are the exporter's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Body {
    /// Asks for a hold. The answer is `Opened` or `Stale`.
    Open(ShareHandle),
    /// Asks for the extents under part of a held block. The answer is `Extents` or `Failed`.
    Fetch(Range<usize>),
    /// Ends a hold, if there is one with that number.
    Close,
    /// Unless it is `ready`, a `Ready` follows.
    Opened {
        place: Place,
        ready: bool,
    },
    /// The first extents of a fetch, in order.
    Extents(Vec<Piece>),
    /// The exporter's work is over, and whether it ended well.
    Ready {
        finished: bool,
    },
    Stale,
    Failed(String),
}

/// Where a block lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Place {
    /// Its slab, or a part of its reservation that has all its pages.
    pub home: Range<usize>,
    /// Inside `home`.
    pub block: Range<usize>,
    pub paged: bool,
}

/// One extent's parcel. The descriptors come with the message, in the same order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    pub range: Range<usize>,
    pub has_fd: bool,
    pub bytes: [u8; 64],
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let start =
            |tag: usize, fields: &[usize]| words(&[&[tag, self.hold as usize], fields].concat());
        match &self.body {
            Body::Open(handle) => [&start(1, &[])[..], handle.as_bytes()].concat(),
            Body::Fetch(part) => start(2, &[part.start, part.end]),
            Body::Close => start(3, &[]),
            Body::Opened { place: Place { home, block, paged }, ready } => {
                let (paged, ready) = (usize::from(*paged), usize::from(*ready));
                start(4, &[home.start, home.end, block.start, block.end, paged, ready])
            }
            Body::Extents(pieces) => {
                let mut message = start(5, &[]);
                for Piece { range, has_fd, bytes } in pieces {
                    message.extend(words(&[range.start, range.end, usize::from(*has_fd)]));
                    message.extend(bytes);
                }
                message
            }
            Body::Ready { finished } => start(6, &[usize::from(*finished)]),
            Body::Stale => start(7, &[]),
            Body::Failed(why) => {
                let why = &why[..why.floor_char_boundary(LONGEST_REASON)];
                [&start(8, &[])[..], why.as_bytes()].concat()
            }
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, ShareError> {
        let mut reader = Reader(bytes);
        reader.message().filter(|_| reader.0.is_empty()).ok_or(ShareError::Protocol)
    }

    /// How many descriptors come with it.
    pub fn descriptors(&self) -> usize {
        match &self.body {
            Body::Extents(pieces) => pieces.iter().filter(|piece| piece.has_fd).count(),
            _ => 0,
        }
    }
}

fn words(numbers: &[usize]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn message(&mut self) -> Option<Message> {
        let (tag, hold) = (self.number()?, self.number()? as u64);
        let body = match tag {
            1 => Body::Open(ShareHandle::from_bytes(std::mem::take(&mut self.0)).ok()?),
            2 => Body::Fetch(self.range()?),
            3 => Body::Close,
            4 => {
                let (home, block, paged) = (self.range()?, self.range()?, self.flag()?);
                contains(&home, &block).then_some(())?;
                Body::Opened { place: Place { home, block, paged }, ready: self.flag()? }
            }
            5 => {
                let mut pieces = vec![self.piece()?];
                while !self.0.is_empty() && pieces.len() < BATCH {
                    pieces.push(self.piece()?);
                }
                Body::Extents(pieces)
            }
            6 => Body::Ready { finished: self.flag()? },
            7 => Body::Stale,
            8 if self.0.len() <= LONGEST_REASON => {
                Body::Failed(str::from_utf8(std::mem::take(&mut self.0)).ok()?.to_owned())
            }
            _ => return None,
        };
        Some(Message { hold, body })
    }

    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*first)
    }

    fn number(&mut self) -> Option<usize> {
        self.bytes().map(usize::from_le_bytes)
    }

    fn flag(&mut self) -> Option<bool> {
        self.number().filter(|&flag| flag <= 1).map(|flag| flag == 1)
    }

    fn range(&mut self) -> Option<Range<usize>> {
        Some(self.number()?..self.number()?).filter(|range| !range.is_empty())
    }

    fn piece(&mut self) -> Option<Piece> {
        Some(Piece { range: self.range()?, has_fd: self.flag()?, bytes: self.bytes()? })
    }
}

pub(super) fn contains(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// For fuzzing: says whether `bytes` are a message, and panics unless they are its only encoding.
pub fn check_message(bytes: &[u8]) -> bool {
    let Ok(message) = Message::decode(bytes) else { return false };
    assert!(message.encode() == bytes && bytes.len() <= LONGEST && message.descriptors() <= BATCH);
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn opened(block: Range<usize>) -> Body {
        Body::Opened { place: Place { home: 16..64, block, paged: true }, ready: false }
    }

    #[test]
    fn a_message_survives_the_wire_but_not_a_lost_or_extra_byte() {
        let piece = Piece { range: 16..32, has_fd: true, bytes: [7; 64] };
        let extents = Body::Extents(vec![piece; BATCH]);
        let ready = Body::Ready { finished: true };
        for body in [Body::Fetch(1..2), Body::Close, opened(16..64), extents, ready, Body::Stale] {
            let message = Message { hold: u64::MAX, body };
            let bytes = message.encode();
            assert_eq!(Message::decode(&bytes), Ok(message));
            assert!(check_message(&bytes));
            assert!(!check_message(&bytes[..bytes.len() - 1]));
            assert!(!check_message(&[&bytes[..], &[0]].concat()));
        }
    }

    #[test]
    fn a_block_outside_its_home_is_refused() {
        for block in [8..32, 32..65, 32..32] {
            let bytes = Message { hold: 1, body: opened(block) }.encode();
            assert_eq!(Message::decode(&bytes), Err(ShareError::Protocol));
        }
    }

    #[test]
    fn a_long_reason_is_cut_between_characters() {
        let bytes = Message { hold: 1, body: Body::Failed("€".repeat(LONGEST)) }.encode();
        assert!(check_message(&bytes));
    }
}
