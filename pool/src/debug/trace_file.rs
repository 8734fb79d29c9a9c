//! The file of a recording. It has no buffer, so neither a crash nor a fork can lose or repeat rows.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};

use crate::base::{Error, Result};

pub(super) struct TraceFile {
    file: File,
    pub path: PathBuf,
    /// The bytes in whole rows.
    len: u64,
    rows: csv::Writer<Row>,
}

/// Where the CSV writer leaves a row, which it lends only by a shared reference.
#[derive(Default)]
struct Row(Cell<Vec<u8>>);

impl io::Write for Row {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl TraceFile {
    /// Makes a new file. If `path` is taken and `may_rename`, the process id goes into its name.
    pub fn create(wanted: &Path, may_rename: bool) -> Result<Self> {
        if wanted.extension().is_some_and(|extension| extension == "gz") {
            let reason = "a recording is plain text; leave out `.gz`, and compress it afterwards";
            return Err(Error::setting("record", reason));
        }
        let (mut path, mut taken) = (wanted.to_owned(), 0);
        let file = loop {
            match File::create_new(&path) {
                Ok(file) => break file,
                Err(error)
                    if error.kind() == io::ErrorKind::AlreadyExists
                        && may_rename
                        && wanted.is_file() =>
                {
                    path = renamed(wanted, taken);
                    taken += 1;
                }
                Err(error) => {
                    let reason = format!("cannot create {}: {error}", path.display());
                    return Err(Error::setting("record", reason));
                }
            }
        };
        let mut made = Self { file, path, len: 0, rows: csv::Writer::from_writer(Row::default()) };
        made.write(["op", "id", "bytes", "stream", "pool", "line", "tag"])?;
        Ok(made)
    }

    /// Appends a row. After a failure the file ends with the row before.
    pub fn write(&mut self, cells: [&str; 7]) -> Result<()> {
        self.rows.write_record(cells).expect("a vector takes any bytes");
        self.rows.flush().expect("a vector takes any bytes");
        let row = self.rows.get_ref().0.take();
        if let Err(error) = self.file.write_all(&row) {
            let state = match self.file.set_len(self.len) {
                Ok(()) => "it has the rows up to then",
                Err(_) => "its last row may be cut short",
            };
            let reason = format!("cannot write {}: {error}; {state}", self.path.display());
            return Err(Error::setting("record", reason));
        }
        self.len += row.len() as u64;
        Ok(())
    }
}

/// `run.csv` becomes `run.4711.csv`, then `run.4711-1.csv`: containers repeat process ids.
fn renamed(path: &Path, taken: u32) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{}", std::process::id()));
    if taken > 0 {
        name.push(format!("-{taken}"));
    }
    if let Some(extension) = path.extension() {
        name.extend([".".as_ref(), extension]);
    }
    path.with_file_name(name)
}
