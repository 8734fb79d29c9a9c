//! From a file's bytes to UTF-8 text.

use std::io::{self, BufRead, BufReader, Read, Take};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// Recorded traces expand about 5 times, and a bomb about 1,000 times.
const MAX_EXPANSION: u64 = 100;
/// Generated traces can be very repetitive, so this much text is allowed from any file.
const FREE_TEXT_MIB: u64 = 256;

/// The first few bytes of `source`, and all of it.
pub(super) fn peek(mut source: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    let mut start = Vec::new();
    source.by_ref().take(8).read_to_end(&mut start)?;
    Ok((start.clone(), io::Cursor::new(start).chain(source)))
}

/// Decompresses `source` if it is gzipped.
pub(super) fn decompress<'a>(source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let (start, source) = peek(source)?;
    Ok(if start.starts_with(&GZIP_MAGIC) {
        Box::new(Gunzip { decoder: MultiGzDecoder::new(source.take(u64::MAX)), written: 0 })
    } else {
        Box::new(source)
    })
}

/// Follows the byte-order mark, if there is one.
pub(super) fn decode(bytes: impl Read) -> impl BufRead {
    BufReader::new(DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes))
}

/// A gzip reader that refuses bombs. The `Take` only counts the compressed bytes.
struct Gunzip<R> {
    decoder: MultiGzDecoder<Take<R>>,
    written: u64,
}

impl<R: Read> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer).map_err(|error| {
            io::Error::new(error.kind(), format!("the gzip data is damaged or cut short: {error}"))
        })?;
        self.written += count as u64;
        let compressed = u64::MAX - self.decoder.get_ref().limit();
        if self.written > (FREE_TEXT_MIB << 20).max(compressed * MAX_EXPANSION) {
            return Err(io::Error::other(format!(
                "the gzip data expands past the limit of {FREE_TEXT_MIB} MiB or {MAX_EXPANSION} \
                 times its size; if it really is a trace, decompress it first"
            )));
        }
        Ok(count)
    }
}
