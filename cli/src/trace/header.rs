//! The header, which gives a file's format, separator and columns.

use csv::ByteRecord;

use super::quote;
use super::records::{DELIMITERS, Records, bare};

const FORMATS: [Format; 2] = [Format::Ours, Format::Rmm];
/// The words of both formats' first [`Column`].
pub(super) const OPS: [&str; 7] =
    ["alloc", "free", "use", "record", "wait", "allocate", "allocate failure"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Ours,
    Rmm,
}

/// What a column means. Both formats have these four, under their own names.
#[derive(Clone, Copy)]
pub(super) enum Column {
    Op,
    Id,
    Bytes,
    Stream,
}

impl Format {
    /// In the order of [`Column`].
    pub(super) fn names(self) -> [&'static str; 4] {
        match self {
            Self::Ours => ["op", "id", "bytes", "stream"],
            Self::Rmm => ["Action", "Pointer", "Size", "Stream"],
        }
    }
}

/// The separator with which the first row of `start` has the most columns that we know.
pub(super) fn delimiter(start: &[u8]) -> u8 {
    let known = |&delimiter: &u8| match Records::new(start, delimiter).next() {
        Ok(Some(row)) => known_columns(row.fields),
        _ => 0,
    };
    // Of equals the last is taken, so that is the comma.
    DELIMITERS.into_iter().rev().max_by_key(known).unwrap_or(b',')
}

pub(super) fn known_columns(row: &ByteRecord) -> usize {
    FORMATS.iter().flat_map(|it| it.names()).flat_map(|name| find(row, name)).count()
}

fn find(record: &ByteRecord, name: &str) -> impl Iterator<Item = usize> {
    (0..record.len()).filter(move |&at| bare(&record[at]).eq_ignore_ascii_case(name.as_bytes()))
}

pub(super) struct Header {
    pub format: Format,
    /// Where each [`Column`] is.
    pub positions: [usize; 4],
    pub pool: Option<usize>,
    pub line: Option<usize>,
    pub tag: Option<usize>,
    pub width: usize,
    /// The width without the unnamed columns at its end.
    pub named: usize,
}

impl Header {
    pub(super) fn parse(record: &ByteRecord) -> Result<Self, String> {
        let find = |name| find(record, name);
        if record.as_slice().contains(&0) {
            return Err(
                "the file has NUL bytes, so it is UTF-32, UTF-16 with no byte-order mark, \
                        or not text; save it as CSV in UTF-8"
                    .into(),
            );
        }
        if record.iter().any(|field| field.trim_ascii().contains(&b'\r')) {
            return Err("the header has a carriage return in a name".into());
        }
        let format = FORMATS
            .into_iter()
            .find(|format| find(format.names()[0]).next().is_some())
            .ok_or_else(|| {
                format!(
                    "expected the header `op,id,bytes,stream`, RMM's \
                     `Thread,Time,Action,Pointer,Size,Stream` or a PyTorch snapshot, but this row \
                     starts with {}",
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
        let unnamed = record.iter().rev().take_while(|name| bare(name).is_empty()).count();
        let [pool, line, tag] = ["pool", "line", "tag"].map(|name| find(name).next());
        let width = record.len();
        Ok(Self { format, positions, pool, line, tag, width, named: width - unnamed })
    }
}
