//! From text to CSV records, each with its line.

use std::io::{self, Chain, Read, Take};

use csv::{ByteRecord, Reader, ReaderBuilder, Terminator};

use super::{MAX_BLANK_ROWS, MAX_ROW_BYTES, TraceError};

pub(super) const DELIMITERS: [u8; 3] = *b",;\t";
/// How far the CSV reader may read ahead of the row that it returns.
const READ_AHEAD: usize = 8 << 10;
/// The fewest separators in a row of either format.
const ROW_DELIMITERS: usize = 3;

type LineEnd = &'static [u8];

pub(super) struct Record<'a> {
    /// The line that it starts on.
    pub line: u64,
    pub fields: &'a ByteRecord,
    pub end: End,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    Line,
    /// The file ends with no line end, so perhaps in the middle of the record.
    File,
    /// The file ends in a quoted field that has no line end.
    Quote,
}

pub(super) struct Records<R> {
    /// The first added line end finishes the last row, so only an open quote reads on to the second.
    reader: Reader<Take<Chain<Chain<R, LineEnd>, LineEnd>>>,
    delimiter: u8,
    record: ByteRecord,
    blank_rows: u64,
}

impl<R: Read> Records<R> {
    pub(super) fn new(text: R, delimiter: u8) -> Self {
        // With every row ending in a line feed, the reader's position gives exact line numbers.
        let reader = ReaderBuilder::new()
            .delimiter(delimiter)
            .terminator(Terminator::Any(b'\n'))
            .has_headers(false)
            .flexible(true)
            .buffer_capacity(READ_AHEAD)
            .from_reader(text.chain(&b"\n"[..]).chain(&b"\n"[..]).take(0));
        Self { reader, delimiter, record: ByteRecord::new(), blank_rows: 0 }
    }

    /// The next record that is not blank.
    pub(super) fn next(&mut self) -> Result<Option<Record<'_>>, TraceError> {
        loop {
            let before = self.reader.position().clone();
            // One call passes over all the empty lines before a row.
            self.reader.get_mut().set_limit(MAX_BLANK_ROWS + MAX_ROW_BYTES + READ_AHEAD as u64);
            let more = self.reader.read_byte_record(&mut self.record).map_err(io::Error::from)?;
            let (source, after) = (self.reader.get_ref(), self.reader.position());
            let (cut, ended) = (source.limit() == 0, source.get_ref().get_ref().1.is_empty());
            if !more && !cut {
                return Ok(None);
            }

            let bytes = self.record.as_slice();
            let lines = after.line() - before.line();
            let quoted_lines = if lines == 1 && !cut { 0 } else { count(bytes, b'\n') as u64 };
            let empty_lines = (lines - quoted_lines).saturating_sub((!cut && !ended).into());
            let blank = bytes.iter().all(is_filler);
            self.blank_rows += empty_lines + u64::from(blank);

            let line = before.line() + empty_lines;
            let end = match source.get_ref().get_ref().0.get_ref().1 {
                [] if ended && quoted_lines == 2 => End::Quote,
                [] => End::File,
                _ => End::Line,
            };
            let is_open =
                ended || quoted_lines > 0 && self.record.iter().any(|it| self.holds_a_row(it));
            let (line, reason) = if self.blank_rows > MAX_BLANK_ROWS {
                (before.line(), format!("more blank rows than the limit of {MAX_BLANK_ROWS}"))
            } else if is_open && end != End::Quote {
                (line, "a quote is not closed in this row, and takes in the rows after it".into())
            } else if after.byte() - before.byte() - empty_lines > MAX_ROW_BYTES {
                let causes = "an unclosed quote, or line ends that change";
                let limit = format!("the limit of {MAX_ROW_BYTES} bytes");
                (line, format!("no row ends within {limit}; look for {causes}"))
            } else if blank && end != End::Quote {
                continue;
            } else {
                return Ok(Some(Record { line, fields: &self.record, end }));
            };
            return Err(TraceError::Row { line, reason });
        }
    }

    /// A note may have several lines, but a later row's quote can also close a stray one.
    fn holds_a_row(&self, field: &[u8]) -> bool {
        field.contains(&b'\n') && count(field, self.delimiter) >= ROW_DELIMITERS
    }
}

/// A field without the spaces round it. After a space, the CSV reader leaves quotes on too.
pub(super) fn bare(field: &[u8]) -> &[u8] {
    match field.trim_ascii() {
        [b'"', inside @ .., b'"'] => inside.trim_ascii(),
        field => field,
    }
}

/// What a blank row may hold. Its separators need not be the header's.
pub(super) fn is_filler(byte: &u8) -> bool {
    byte.is_ascii_whitespace() || DELIMITERS.contains(byte) || *byte == b'"'
}

fn count(bytes: &[u8], wanted: u8) -> usize {
    bytes.iter().filter(|&&byte| byte == wanted).count()
}
