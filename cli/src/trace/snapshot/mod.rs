//! PyTorch's memory snapshots, as traces of what our PyTorch layer would ask of a pool.

mod frames;
mod history;
mod opcodes;
mod pickle;

use std::collections::BTreeMap;
use std::io::Read;

use self::history::Device;
use super::builder::Builder;
use super::{Trace, TraceError};

/// The most bytes in a snapshot, once it is decompressed.
pub const MAX_SNAPSHOT_BYTES: u64 = 1 << 30;

/// What PyTorch's own allocator did on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) struct Job {
    /// The entries in its history.
    pub history_entries: usize,
    /// What was live when the history began.
    pub earlier_bytes: usize,
    pub peak_reserved_bytes: usize,
    pub out_of_memory_errors: usize,
}

/// Protocols 0 and 1 have no mark of their own, so they are known by their first dict or list.
pub(super) fn is_pickle(start: &[u8]) -> bool {
    matches!(
        start,
        [0x80, 2..=5, ..] | [b'(', b'd' | b'l', b'p', b'0', b'\n', ..] | [b'}' | b']', b'q', 0, ..]
    )
}

/// Each device is a pool, named as in `cuda:0`.
pub(super) fn read(source: impl Read, pool: Option<&str>) -> Result<Trace, TraceError> {
    let mut bytes = Vec::new();
    source.take(MAX_SNAPSHOT_BYTES + 1).read_to_end(&mut bytes)?;
    check_size(bytes.len() as u64)?;
    let snapshot = pickle::load(&bytes).map_err(TraceError::Snapshot)?;

    let mut devices = BTreeMap::<usize, Device>::new();
    for segment in &snapshot.segments {
        devices.entry(segment.device).or_default().segments.push(segment);
    }
    for (ordinal, entries) in snapshot.device_traces.iter().enumerate() {
        if !entries.is_empty() {
            devices.entry(ordinal).or_default().entries = entries;
        }
    }
    let (mut builder, mut jobs) = (Builder::default(), BTreeMap::new());
    for (ordinal, device) in devices {
        let name = format!("cuda:{ordinal}");
        let job = device.add_to(&mut builder, &name);
        let job = job.map_err(|reason| TraceError::Snapshot(format!("{name}: {reason}")))?;
        jobs.insert(name, job);
    }
    let mut trace = builder.finish(pool)?;
    let (job, warnings) = jobs.remove(&trace.pool).expect("each pool is a device");
    (trace.job, trace.warnings) = (Some(job), warnings);
    Ok(trace)
}

pub(super) fn check_size(bytes: u64) -> Result<(), TraceError> {
    if bytes > MAX_SNAPSHOT_BYTES {
        let reason = "the snapshot is larger than the limit of 1 GiB; record it again with a \
                      smaller `max_entries`, or with `stacks=\"python\"`";
        return Err(TraceError::Snapshot(reason.into()));
    }
    Ok(())
}
