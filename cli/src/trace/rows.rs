//! From records to operations.

use std::io::{BufRead, Read};

use csv::ByteRecord;

use super::builder::{Builder, On};
use super::header::{self, Column, Format, Header};
use super::records::{Records, bare};
use super::thousands::Thousands;
use super::{MAX_ROW_BYTES, TraceError, quote};

pub(super) fn parse(mut text: impl BufRead) -> Result<Builder, TraceError> {
    let mut start = Vec::new();
    text.by_ref().take(MAX_ROW_BYTES).read_to_end(&mut start)?;
    let delimiter = header::delimiter(&start);
    let mut records = Records::new(start.chain(text), delimiter);

    let (line, record) = records.next()?.ok_or(TraceError::Empty)?;
    let header = &Header::parse(record).map_err(|reason| TraceError::Row { line, reason })?;
    let (mut builder, mut thousands) = (Builder::default(), Thousands::default());
    while let Some((line, record)) = records.next()? {
        if delimiter == b',' {
            thousands.check(header, line, record)?;
        }
        let added = Row { header, record }.add_to(&mut builder);
        added.map_err(|reason| TraceError::Row { line, reason })?;
    }
    Ok(builder)
}

struct Row<'a> {
    header: &'a Header,
    record: &'a ByteRecord,
}

impl Row<'_> {
    fn add_to(&self, builder: &mut Builder) -> Result<(), String> {
        let (fields, width) = (self.record.len(), self.header.width);
        let short = self.header.positions.iter().any(|&position| position >= fields);
        if short || !self.record.iter().skip(width).all(|field| bare(field).is_empty()) {
            return Err(format!("the header has {width} columns, but this row has {fields}"));
        }
        let op = self.field(Column::Op);
        let is = |word: &str| op.eq_ignore_ascii_case(word.as_bytes());
        let number = |column| self.number(column);
        let id = || number(Column::Id);
        match self.header.format {
            Format::Ours if is("alloc") => {
                let pool = self.header.pool.and_then(|at| self.record.get(at)).unwrap_or_default();
                builder.alloc(id()?, number(Column::Bytes)?, self.on()?, bare(pool))
            }
            Format::Ours if is("free") => {
                let stated = !self.field(Column::Bytes).is_empty();
                let bytes = stated.then(|| number(Column::Bytes)).transpose()?;
                builder.free(id()?, bytes.filter(|&bytes| bytes != 0), self.on()?)
            }
            Format::Ours if is("use") => builder.declare_use(id()?, self.on()?),
            Format::Ours if is("record") => builder.record(id()?, self.on()?),
            Format::Ours if is("wait") => builder.wait(id()?, self.on()?),
            Format::Ours => Err(format!(
                "`op` is {}, not `alloc`, `free`, `use`, `record` or `wait`",
                quote(op)
            )),
            Format::Rmm if is("allocate failure") => Ok(()),
            Format::Rmm if is("allocate") || is("free") => {
                let (pointer, bytes) = (id()?, number(Column::Bytes)?);
                let stream = On::Stream(number(Column::Stream)?);
                match pointer {
                    // All of RMM's empty blocks are null, so they cannot be paired.
                    0 => Ok(()),
                    _ if is("free") => builder.free(pointer, None, stream),
                    _ => builder.alloc(pointer, bytes, stream, b""),
                }
            }
            Format::Rmm => Err(format!(
                "`Action` is {}, not `allocate`, `free` or `allocate failure`",
                quote(op)
            )),
        }
    }

    fn on(&self) -> Result<On, String> {
        match self.field(Column::Stream) {
            word if word.eq_ignore_ascii_case(b"none") => Ok(On::NoQueue),
            word if word.eq_ignore_ascii_case(b"idle") => Ok(On::Idle),
            _ => self.number(Column::Stream).map(On::Stream),
        }
    }

    fn field(&self, column: Column) -> &[u8] {
        bare(&self.record[self.header.positions[column as usize]])
    }

    /// Takes only digits: a spreadsheet's `1.024` or `1.5E+08` is ambiguous or has lost some.
    fn number(&self, column: Column) -> Result<u64, String> {
        let field = self.field(column);
        let (digits, radix) = match field {
            b"(nil)" if self.header.format == Format::Rmm => return Ok(0),
            [b'0', b'x' | b'X', digits @ ..] => (digits, 16),
            // pandas writes whole numbers so, in a column that has empty cells.
            [digits @ .., b'.', b'0'] | digits => (digits, 10),
        };
        let parsed = str::from_utf8(digits).ok().and_then(|s| u64::from_str_radix(s, radix).ok());
        parsed.ok_or_else(|| {
            format!(
                "`{}` is {}, not a whole number from 0 to 2^64 - 1 in plain digits (no \
                 separators, decimals, exponent or unit)",
                self.header.format.names()[column as usize],
                quote(field)
            )
        })
    }
}
