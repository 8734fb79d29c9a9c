//! Any bytes as a PyTorch snapshot, and as the steps of a job whose history begins midway. The
//! first is refused in plain text or gives operations that a replay can trust. The second gives the
//! job's own peak.

#![no_main]

#[path = "../../cli/tests/pickles/mod.rs"]
mod pickles;

use std::collections::BTreeMap;

use libfuzzer_sys::fuzz_target;
use streampool_cli::trace::{Operation, Trace, TraceError};

fuzz_target!(|bytes: &[u8]| {
    check(&[b"\x80\x04", bytes].concat());

    let Some((&[lost, high, low, byte], steps)) = bytes.split_first_chunk() else { return };
    let step = |&[place, high, low]: &[u8; 3]| (place % 32, u16::from_be_bytes([high, low]));
    let steps: Vec<_> = steps.as_chunks().0.iter().take(100).map(step).collect();
    let (snapshot, peak) = pickles::job(&steps, lost.into());
    let mut pickle = pickles::pickle(&snapshot);
    assert_eq!(check(&pickle), peak);

    // One wrong byte reaches further than random ones do.
    let at = 2 + usize::from(u16::from_be_bytes([high, low])) % (pickle.len() - 2);
    pickle[at] = byte;
    check(&pickle);
});

/// Returns the peak of live bytes, or 0 for a refusal.
fn check(pickle: &[u8]) -> usize {
    let trace = match Trace::read(pickle) {
        Ok(trace) => trace,
        Err(error) => {
            assert!(matches!(error, TraceError::Snapshot(_) | TraceError::Empty), "{error:?}");
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
            return 0;
        }
    };
    let (mut live, mut peak) = (BTreeMap::new(), 0);
    for &operation in trace.operations().iter().chain(trace.cleanup()) {
        let private =
            matches!(operation, Operation::AllocPrivate { .. } | Operation::FreePrivate { .. });
        match operation {
            Operation::Alloc { slot, stream, bytes }
            | Operation::AllocPrivate { slot, stream, bytes } => {
                assert!((slot as usize) < trace.slots() && usize::from(stream) < trace.streams());
                assert!(bytes.is_multiple_of(512));
                assert!(live.insert(slot, (bytes, (stream, private))).is_none());
            }
            Operation::Free { slot, stream } | Operation::FreePrivate { slot, stream } => {
                assert_eq!(live.remove(&slot).unwrap().1, (stream, private));
            }
            Operation::Release { stream } => assert!(usize::from(stream) < trace.streams()),
            other => panic!("a snapshot gave {other:?}"),
        }
        peak = peak.max(live.values().map(|it| it.0).sum());
    }
    assert!(live.is_empty());
    assert_eq!(peak, trace.peak_live_bytes());
    peak
}
