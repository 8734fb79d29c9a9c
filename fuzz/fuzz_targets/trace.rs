//! Any bytes as a trace. They are refused at one of their lines, or give operations that a replay
//! can trust, and it makes no difference how they arrive.

#![no_main]

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};

use libfuzzer_sys::fuzz_target;
use streampool_cli::trace::{Operation, Trace, TraceError};

const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0];

fuzz_target!(|bytes: &[u8]| {
    // These may begin a pickle, and those have a target of their own.
    if matches!(bytes, [0x80 | b'(' | b'}' | b']', ..]) {
        return;
    }
    let is_gzip = bytes.starts_with(&GZIP_HEADER[..2]);
    let trace = match Trace::read(bytes) {
        Ok(trace) => trace,
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
            if let (TraceError::Row { line, .. }, false) = (error, is_gzip) {
                assert!(
                    (1..=bytes.split(|byte| b"\r\n".contains(byte)).count())
                        .contains(&(line as usize))
                );
            }
            return;
        }
    };
    let rows = checked_rows(&trace);
    let again = Trace::read(rows.as_bytes()).unwrap();
    assert_eq!(again.operations().len(), trace.operations().len());
    let figures = |trace: &Trace| (trace.slots(), trace.events(), trace.peak_live_bytes());
    assert_eq!(figures(&again), figures(&trace));

    let titled = format!("A \"title, {}\n{rows}", bytes.len()).replace('\n', "\r");
    assert_eq!(Trace::read(titled.as_bytes()).unwrap(), again);
    match Trace::read(&rows.as_bytes()[..rows.len() - bytes.len() % 12]) {
        Ok(cut) => assert!(cut.operations().len() + 1 >= again.operations().len()),
        Err(error) => assert!(matches!(error, TraceError::Empty), "{error}"),
    }

    let is_the_same = |source: &mut dyn Read| assert_eq!(Trace::read(source).unwrap(), trace);
    match (bytes.len() % 4, str::from_utf8(bytes).map(|text| text.trim_start_matches('\u{feff}'))) {
        (0, _) if !is_gzip => is_the_same(&mut &gzip(bytes)[..]),
        (1, Ok(text)) if !text.contains(['"', '\r']) && text.ends_with('\n') => {
            is_the_same(&mut format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")).as_bytes());
        }
        (2, Ok(text)) => {
            let units = [0xfeff].into_iter().chain(text.encode_utf16());
            is_the_same(&mut &units.flat_map(u16::to_le_bytes).collect::<Vec<_>>()[..]);
        }
        _ => is_the_same(&mut Trickle(bytes)),
    }
});

/// Checks that every index is in range and live, and writes the operations out as a trace.
fn checked_rows(trace: &Trace) -> String {
    let (mut live, mut recorded, mut peak) = (BTreeMap::new(), BTreeSet::new(), 0);
    let mut rows = String::from("op,id,bytes,stream\n");
    for (number, &operation) in trace.operations().iter().chain(trace.cleanup()).enumerate() {
        let (op, id, bytes, stream) = match operation {
            Operation::Alloc { slot, stream, bytes } => ("alloc", slot, bytes, Ok(stream)),
            Operation::AllocSync { slot, bytes } => ("alloc", slot, bytes, Err("none")),
            Operation::Free { slot, stream } => ("free", slot, 0, Ok(stream)),
            Operation::FreeSync { slot } => ("free", slot, 0, Err("none")),
            Operation::FreeIdle { slot } => ("free", slot, 0, Err("idle")),
            Operation::Use { slot, stream } => ("use", slot, 0, stream.ok_or("none")),
            Operation::Record { event, stream } => ("record", event, 0, Ok(stream)),
            Operation::Wait { event, stream } => ("wait", event, 0, Ok(stream)),
            other => panic!("this target does not know {other:?}"),
        };
        match op {
            "alloc" => assert!((id as usize) < trace.slots() && live.insert(id, bytes).is_none()),
            "free" => assert!(live.remove(&id).is_some()),
            "use" => assert!(live.contains_key(&id)),
            "record" => _ = recorded.insert(id),
            _ => assert!(recorded.contains(&id)),
        }
        assert!(stream.iter().all(|&stream| usize::from(stream) < trace.streams()));
        peak = peak.max(live.values().sum());
        if number < trace.operations().len() {
            let stream = stream.map_or_else(String::from, |stream| stream.to_string());
            rows += &format!("{op},{id},{bytes},{stream}\n");
        }
    }
    assert!(live.is_empty() && recorded.into_iter().eq(0..trace.events() as u32));
    assert_eq!(peak, trace.peak_live_bytes());
    rows
}

/// One stored block, which is far quicker to make than a compressed one.
fn gzip(bytes: &[u8]) -> Vec<u8> {
    let len = u16::try_from(bytes.len()).expect("inputs are short");
    let sizes = [len, !len].map(u16::to_le_bytes);
    let trailer = [crc32fast::hash(bytes), len.into()].map(u32::to_le_bytes);
    [&GZIP_HEADER[..], &[1], sizes.as_flattened(), bytes, trailer.as_flattened()].concat()
}

/// Gives a byte at a time, as a pipe may.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.by_ref().take(1).read(buffer)
    }
}
