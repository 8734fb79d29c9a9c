//! From text to operations.

use std::io::{self, BufRead, Read};

use csv::{ByteRecord, ReaderBuilder, Terminator};

use super::builder::{Builder, On};
use super::{MAX_BLANK_ROWS, MAX_ROW_BYTES, TraceError, quote};

const DELIMITERS: &[u8] = b",;\t";
/// How far the CSV reader may read ahead of the row that it returns.
const READ_AHEAD: usize = 8 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Ours,
    Rmm,
}

/// What a column means. Both formats have these four, under their own names.
#[derive(Clone, Copy)]
enum Column {
    Op,
    Id,
    Bytes,
    Stream,
}

impl Format {
    /// In the order of [`Column`].
    fn names(self) -> [&'static str; 4] {
        match self {
            Self::Ours => ["op", "id", "bytes", "stream"],
            Self::Rmm => ["Action", "Pointer", "Size", "Stream"],
        }
    }
}

pub(super) fn parse(mut text: impl BufRead) -> Result<Builder, TraceError> {
    // The header's own separator is the file's.
    let mut start = Vec::new();
    text.by_ref().take(MAX_ROW_BYTES).read_to_end(&mut start)?;
    let delimiter = start.iter().copied().find(|byte| DELIMITERS.contains(byte)).unwrap_or(b',');

    // With every row ending in a line feed, the reader's position gives exact line numbers.
    let mut reader = ReaderBuilder::new()
        .delimiter(delimiter)
        .terminator(Terminator::Any(b'\n'))
        .has_headers(false)
        .flexible(true)
        .buffer_capacity(READ_AHEAD)
        .from_reader(start.chain(text).chain(&b"\n"[..]).take(0));

    let mut record = ByteRecord::new();
    let mut header = None;
    let mut builder = Builder::default();
    let mut blank_rows = 0;
    loop {
        let before = reader.position().clone();
        reader.get_mut().set_limit(MAX_ROW_BYTES + READ_AHEAD as u64);
        let more = reader.read_byte_record(&mut record).map_err(io::Error::from)?;
        if reader.position().byte() - before.byte() > MAX_ROW_BYTES {
            let reason = format!(
                "no row ends within the limit of {MAX_ROW_BYTES} bytes; look for an unclosed \
                 quote, or line ends other than LF and CRLF"
            );
            return Err(TraceError::Row { line: before.line(), reason });
        }
        if !more {
            return Ok(builder);
        }

        let outcome = if record.iter().all(is_blank) {
            blank_rows += 1;
            if blank_rows <= MAX_BLANK_ROWS {
                continue;
            }
            Err(format!("more blank rows than the limit of {MAX_BLANK_ROWS}"))
        } else if let Some(header) = &header {
            Row { header, record: &record }.add_to(&mut builder)
        } else {
            Header::parse(&record).map(|parsed| header = Some(parsed))
        };
        if let Err(reason) = outcome {
            let quoted_line_ends = record.as_slice().iter().filter(|&&byte| byte == b'\n').count();
            let line = reader.position().line() - quoted_line_ends as u64 - 1;
            return Err(TraceError::Row { line: line.max(before.line()), reason });
        }
    }
}

struct Header {
    format: Format,
    /// Where each [`Column`] is.
    positions: [usize; 4],
    pool: Option<usize>,
    width: usize,
}

impl Header {
    fn parse(record: &ByteRecord) -> Result<Self, String> {
        let find = |name: &'static str| {
            (0..record.len())
                .filter(move |&at| record[at].trim_ascii().eq_ignore_ascii_case(name.as_bytes()))
        };
        if record.iter().any(|field| field.trim_ascii().contains(&b'\r')) {
            return Err("lines end in a bare carriage return; save with LF or CRLF".into());
        }
        let format = [Format::Ours, Format::Rmm]
            .into_iter()
            .find(|format| find(format.names()[0]).next().is_some())
            .ok_or_else(|| {
                format!(
                    "expected the header `op,id,bytes,stream` or RMM's \
                     `Thread,Time,Action,Pointer,Size,Stream`, but the first row starts with {}",
                    quote(&record[0])
                )
            })?;
        let mut positions = [0; 4];
        for (position, name) in positions.iter_mut().zip(format.names()) {
            let mut found = find(name);
            *position = found.next().ok_or_else(|| format!("the header has no `{name}` column"))?;
            if found.next().is_some() {
                return Err(format!("the header has two `{name}` columns"));
            }
        }
        Ok(Self { format, positions, pool: find("pool").next(), width: record.len() })
    }
}

struct Row<'a> {
    header: &'a Header,
    record: &'a ByteRecord,
}

impl Row<'_> {
    fn add_to(&self, builder: &mut Builder) -> Result<(), String> {
        let (fields, width) = (self.record.len(), self.header.width);
        let short = self.header.positions.iter().any(|&position| position >= fields);
        if short || !self.record.iter().skip(width).all(is_blank) {
            return Err(format!("the header has {width} columns, but this row has {fields}"));
        }
        let op = self.field(Column::Op);
        let is = |word: &str| op.eq_ignore_ascii_case(word.as_bytes());
        let number = |column| self.number(column);
        let id = || number(Column::Id);
        match self.header.format {
            Format::Ours if is("alloc") => {
                let pool = self.header.pool.and_then(|at| self.record.get(at)).unwrap_or_default();
                builder.alloc(id()?, number(Column::Bytes)?, self.on()?, pool.trim_ascii())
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
        self.record[self.header.positions[column as usize]].trim_ascii()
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

fn is_blank(field: &[u8]) -> bool {
    field.trim_ascii().is_empty()
}
