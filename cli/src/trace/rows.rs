//! From records to operations.

use std::io::{self, BufRead, Read};

use csv::ByteRecord;

use super::builder::{Builder, On};
use super::header::{self, Column, Format, Header};
use super::layout::{Feeds, Layout};
use super::records::{End, Record, Records, bare};
use super::thousands::Thousands;
use super::{MAX_ROW_BYTES, TraceError, quote};

/// Also returns a warning if the last row was cut off.
pub(super) fn parse(mut text: impl BufRead) -> Result<(Builder, Option<String>), TraceError> {
    let mut start = Vec::new();
    text.by_ref().take(MAX_ROW_BYTES).read_to_end(&mut start)?;
    let Layout { title: (title_bytes, title_lines), delimiter, line_end } = Layout::of(&start);
    let mut text: Box<dyn Read> = match line_end {
        b'\r' => Box::new(Feeds::new(start.chain(text))),
        _ => Box::new(start.chain(text)),
    };
    // Empty lines take the title's place, so that the others keep their numbers.
    io::copy(&mut text.by_ref().take(title_bytes as u64), &mut io::sink())?;
    let mut records =
        Records::new(io::repeat(b'\n').take(title_lines as u64).chain(text), delimiter);

    let Record { line, fields, .. } = records.next()?.ok_or(TraceError::Empty)?;
    let header = &Header::parse(fields).map_err(|reason| TraceError::Row { line, reason })?;
    let (mut builder, mut thousands) = (Builder::default(), Thousands::default());
    let (mut warning, mut narrowest) = (None, header.named);
    while let Some(Record { line, fields: record, end }) = records.next()? {
        let row = Row { header, record };
        if end == End::Quote || end == End::File && row.is_cut_off(&builder) {
            warning = Some(format!("line {line}: the last row is cut off, and was left out"));
            break;
        }
        if end == End::File && record.len() < narrowest {
            warning = Some(format!("line {line}: the last row is short, and may be cut off"));
        }
        narrowest = narrowest.min(record.len());
        if delimiter == b',' {
            thousands.check(header, line, record)?;
        }
        row.add_to(&mut builder).map_err(|reason| TraceError::Row { line, reason })?;
    }
    Ok((builder, warning))
}

struct Row<'a> {
    header: &'a Header,
    record: &'a ByteRecord,
}

impl Row<'_> {
    /// Whether it is the start of a row, and not a whole one. A total below the rows is neither.
    fn is_cut_off(&self, builder: &Builder) -> bool {
        let starts = |field: &[u8], word: &str| {
            word.as_bytes().get(..field.len()).is_some_and(|it| it.eq_ignore_ascii_case(field))
        };
        let (positions, last) = (self.header.positions, self.record.len() - 1);
        let at = |column: Column| positions[column as usize];
        let op = self.optional(Some(at(Column::Op)));
        if !header::OPS.iter().any(|word| starts(op, word)) {
            return false;
        }
        let end = bare(&self.record[last]);
        let is_unfinished = |word: &&str| end.len() < word.len() && starts(end, word);
        let is_alloc = op.eq_ignore_ascii_case(b"alloc");
        // Where the columns are in another order, any of them may be the last.
        let last_is_open = match last {
            _ if last == at(Column::Op) => {
                !header::OPS.iter().any(|it| op.eq_ignore_ascii_case(it.as_bytes()))
            }
            _ if last == at(Column::Stream) => {
                ["0x0", "none", "idle"].iter().any(is_unfinished) && end != b"0"
            }
            _ if last == at(Column::Id) || is_alloc && last == at(Column::Bytes) => {
                matches!(end, b"" | b"0x")
            }
            _ => false,
        };
        let pool_is_open = is_alloc && self.header.pool >= Some(last);
        positions.iter().any(|&position| position > last)
            || last_is_open
            || pool_is_open && builder.is_part_of_a_name(self.optional(self.header.pool))
    }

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
                let Header { pool, line, tag, .. } = *self.header;
                builder.alloc(id()?, number(Column::Bytes)?, self.on()?, self.optional(pool))?;
                builder.label(self.optional(line), self.optional(tag));
                Ok(())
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

    fn optional(&self, position: Option<usize>) -> &[u8] {
        position.and_then(|at| self.record.get(at)).map_or(b"", bare)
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
