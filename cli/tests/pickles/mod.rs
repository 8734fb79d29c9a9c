//! Makes snapshots in the shape that PyTorch's `THCPModule_memorySnapshot` gives them.

use serde_json::{Value, json};

/// In protocol 2, with no memo.
pub fn pickle(value: &Value) -> Vec<u8> {
    [&b"\x80\x02"[..], &encode(value), b"."].concat()
}

fn encode(value: &Value) -> Vec<u8> {
    let string = |it: &str| [b"X", &(it.len() as u32).to_le_bytes()[..], it.as_bytes()].concat();
    match value {
        Value::String(text) => string(text),
        Value::Number(it) => [&b"\x8a\x10"[..], &it.as_i128().unwrap().to_le_bytes()].concat(),
        Value::Array(items) => {
            [&b"]("[..], &items.iter().flat_map(encode).collect::<Vec<_>>(), b"e"].concat()
        }
        Value::Object(items) => {
            let pairs = items.iter().flat_map(|(key, it)| [string(key), encode(it)].concat());
            [&b"}("[..], &pairs.collect::<Vec<_>>(), b"u"].concat()
        }
        Value::Null | Value::Bool(_) => b"N".to_vec(),
    }
}

pub fn entry(action: &str, address: usize, size: usize) -> Value {
    json!({ "action": action, "addr": address, "size": size, "stream": 0, "frames": [] })
}

/// A segment of device 0 with one live block at its start, unless `requested` is 0.
pub fn segment(address: usize, size: usize, requested: usize) -> Value {
    let state = if requested > 0 { "active_allocated" } else { "inactive" };
    let block =
        json!({ "address": address, "size": size, "requested_size": requested, "state": state });
    json!({ "device": 0, "address": address, "total_size": size, "stream": 0, "blocks": [block] })
}

/// A job that allocates or frees at each place in turn, with a history of all but the `lost` first
/// steps. Also gives the peak of live bytes from then on, in PyTorch's units.
pub fn job(steps: &[(u8, u16)], lost: usize) -> (Value, usize) {
    const APART: usize = 1 << 20;
    let (mut sizes, mut entries, mut peak) = ([0_usize; 256], Vec::new(), 0);
    let live = |sizes: &[usize]| sizes.iter().map(|it| it.next_multiple_of(512)).sum::<usize>();
    for (number, &(place, size)) in steps.iter().enumerate() {
        let before = live(&sizes);
        let (address, held) = (usize::from(place) * APART, &mut sizes[usize::from(place)]);
        let (actions, size) = match std::mem::take(held) {
            0 => {
                *held = usize::from(size) + 1;
                (&["alloc"][..], *held)
            }
            size => (&["free_requested", "free_completed"][..], size),
        };
        if number >= lost {
            entries.extend(actions.iter().map(|action| entry(action, address, size)));
            peak = peak.max(before);
        }
    }
    let used = sizes.iter().enumerate().filter(|&(_, &size)| size > 0);
    let segments: Vec<_> = used.map(|(place, &size)| segment(place * APART, APART, size)).collect();
    (json!({ "segments": segments, "device_traces": [entries] }), peak.max(live(&sizes)))
}
