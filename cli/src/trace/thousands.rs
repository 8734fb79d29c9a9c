//! Finds numbers that an unquoted thousands separator has split, as in `alloc,1,4,096,0`.
//!
//! Under a fifth column such a row still parses. But a size of 4 on stream 512 is a fair row too, so
//! it takes a second sign to refuse one: a leading zero, or rows that do not fit the header.

use csv::ByteRecord;

use super::TraceError;
use super::header::{Column, Header};
use super::records::bare;

#[derive(Default)]
pub(super) struct Thousands {
    /// The error for the first row that may be split.
    doubt: Option<TraceError>,
    /// Some row leaves out its last columns, so a split one could have the header's width.
    short_rows: bool,
}

impl Thousands {
    pub(super) fn check(
        &mut self,
        header: &Header,
        line: u64,
        record: &ByteRecord,
    ) -> Result<(), TraceError> {
        self.short_rows |= record.len() < header.named;
        if let Some((column, [high, low])) = split(header, record) {
            let error = || {
                let name = header.format.names()[column as usize];
                let reason = format!(
                    "`{name}` may be {},{} with a thousands separator; write numbers in plain \
                     digits, and give every row just the columns that the header names",
                    high.escape_ascii(),
                    low.escape_ascii()
                );
                TraceError::Row { line, reason }
            };
            if record.len() > header.named || low[0] == b'0' {
                return Err(error());
            }
            self.doubt.get_or_insert_with(error);
        }
        self.doubt.take_if(|_| self.short_rows).map_or(Ok(()), Err)
    }
}

/// Two fields that could be one number, if what follows could be the value that they pushed along.
fn split<'a>(header: &Header, record: &'a ByteRecord) -> Option<(Column, [&'a [u8]; 2])> {
    let pushed = bare(record.get(header.positions.iter().max()? + 1)?);
    let is = |word: &[u8]| pushed.eq_ignore_ascii_case(word);
    if !(pushed.first()?.is_ascii_digit() || is(b"none") || is(b"idle")) {
        return None;
    }
    // An id before a small size is too common to doubt in a row that fits.
    let columns: &[_] = match record.len() > header.named {
        true => &[Column::Bytes, Column::Id, Column::Stream],
        false => &[Column::Bytes],
    };
    columns.iter().find_map(|&column| {
        let at = header.positions[column as usize];
        let (high, low) = (record[at].trim_ascii_start(), record[at + 1].trim_ascii_end());
        let grouped = matches!(high, [b'1'..=b'9', ..]) && high.len() <= 3 && low.len() == 3;
        (grouped && high.iter().chain(low).all(u8::is_ascii_digit)).then_some((column, [high, low]))
    })
}
