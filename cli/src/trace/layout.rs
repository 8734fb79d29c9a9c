//! Where a file's header is, and what parts its fields and lines.

use std::io::{self, Read};

use super::header::{self, Header};
use super::records::{DELIMITERS, Records, bare};

/// The most lines above the header, not counting empty ones.
const MOST_TITLE_LINES: usize = 100;

pub(super) struct Layout {
    /// The bytes and the lines above the header.
    pub title: (usize, usize),
    pub delimiter: u8,
    pub line_end: u8,
}

impl Layout {
    /// If `start` has no right header, it points at the likeliest, whose fault is then reported.
    pub(super) fn of(start: &[u8]) -> Self {
        let mut with_feeds = Vec::new();
        Feeds::new(start).read_to_end(&mut with_feeds).expect("a slice can be read");
        let is_right = |row: &_| Header::parse(row).is_ok();
        let is_close = |row: &_| header::known_columns(row) >= 3;
        (Self::find(start, b'\n', is_right))
            .or_else(|| Self::find(&with_feeds, b'\r', is_right))
            .or_else(|| Self::find(&with_feeds, b'\r', is_close))
            .unwrap_or(Self { title: (0, 0), delimiter: header::delimiter(start), line_end: b'\n' })
    }

    fn find(text: &[u8], line_end: u8, wanted: impl Fn(&csv::ByteRecord) -> bool) -> Option<Self> {
        let (mut offset, mut titles) = (0, 0);
        for (number, line) in text.split_inclusive(|&byte| byte == b'\n').enumerate() {
            let (rest, title) = (&text[offset..], (offset, number));
            offset += line.len();
            if line.iter().all(super::records::is_filler) {
                continue;
            }
            let delimiter = header::delimiter(rest);
            if matches!(Records::new(rest, delimiter).next(), Ok(Some(it)) if wanted(it.fields)) {
                return Some(Self { title, delimiter, line_end });
            }
            titles += 1;
            if titles > MOST_TITLE_LINES || is_operation(line) {
                break;
            }
        }
        None
    }
}

/// A row above the header, as in a sorted sheet, must not be passed over as a title.
fn is_operation(line: &[u8]) -> bool {
    let fields = || line.split(|byte| DELIMITERS.contains(byte)).map(bare);
    let is_op =
        |field: &[u8]| header::OPS.iter().any(|op| field.eq_ignore_ascii_case(op.as_bytes()));
    fields().count() >= 4 && fields().any(is_op)
}

/// Ends with a line feed each line that ends in CR or CRLF.
pub(super) struct Feeds<R> {
    source: R,
    after_return: bool,
}

impl<R> Feeds<R> {
    pub(super) fn new(source: R) -> Self {
        Self { source, after_return: false }
    }
}

impl<R: Read> Read for Feeds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, mut kept) = (self.source.read(buffer)?, 0);
            for at in 0..count {
                let byte = buffer[at];
                if !(std::mem::replace(&mut self.after_return, byte == b'\r') && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
