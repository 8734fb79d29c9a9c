//! What we read of a snapshot. Fields that some releases of PyTorch lack have defaults.

use std::borrow::Cow;

use deser::adapters::{Borrowed, FromInto};
use deser::de::{Layer, LayerEvent, Limits, Next};
use deser::{Atom, Context, Deserialize, Error, ErrorKind, Event};
use deser_pickle::{Deserializer, DeserializerConfig};
use streampool::internal::PrivateId;

use super::frames::{Frame, Origin};
use super::opcodes::census;

/// PyTorch nests nine deep.
const MAX_DEPTH: usize = 32;
const MAX_ITEMS: usize = 4_000_000;
const MAX_STRING_BYTES: usize = 1 << 20;
/// Frames and whole stacks are written once and then referred to, so a real snapshot unfolds to
/// several values for each of its bytes. A bomb unfolds to billions.
const MAX_VALUES_PER_BYTE: usize = 64;

#[derive(Deserialize)]
#[deser(expecting = "a dict with `segments`")]
pub(super) struct Snapshot<'a> {
    pub segments: Vec<Segment<'a>>,
    #[deser(default)]
    pub device_traces: Vec<Vec<Entry<'a>>>,
}

/// Memory that PyTorch held when the snapshot was taken.
#[derive(Deserialize)]
pub(super) struct Segment<'a> {
    #[deser(default)]
    pub device: usize,
    pub address: u64,
    pub total_size: u64,
    #[deser(default)]
    pub stream: i128,
    #[deser(default)]
    pub segment_pool_id: PrivateId,
    pub blocks: Vec<Block<'a>>,
}

#[derive(Deserialize)]
pub(super) struct Block<'a> {
    pub address: Option<u64>,
    /// It may be larger than the request, if what was left was not worth splitting off.
    pub size: u64,
    pub requested_size: Option<u64>,
    #[deser(as = Borrowed)]
    pub state: Cow<'a, str>,
    #[deser(default, as = FromInto<Vec<Frame>>)]
    pub frames: Origin,
    /// Where PyTorch 1.13 and 2.0 have the request and its frames.
    #[deser(default)]
    pub history: Vec<Request>,
}

#[derive(Deserialize)]
pub(super) struct Request {
    pub real_size: u64,
    #[deser(default, as = FromInto<Vec<Frame>>)]
    pub frames: Origin,
}

/// One event of a device's history.
#[derive(Deserialize)]
pub(super) struct Entry<'a> {
    #[deser(as = Borrowed)]
    pub action: Cow<'a, str>,
    pub addr: Option<u64>,
    pub size: Option<u64>,
    #[deser(default)]
    pub stream: i128,
    pub pool_id: Option<PrivateId>,
    #[deser(default, as = FromInto<Vec<Frame>>)]
    pub frames: Origin,
    #[deser(default, as = Borrowed)]
    pub user_metadata: Cow<'a, str>,
}

pub(super) fn load(bytes: &[u8]) -> Result<Snapshot<'_>, String> {
    let census = census(bytes)?;
    let limits = Limits::builder().max_depth(MAX_DEPTH).max_items(MAX_ITEMS);
    let config = DeserializerConfig::builder()
        .context(Context::with(limits.max_len(MAX_STRING_BYTES).build()))
        .max_shared_events(census.bytes * MAX_VALUES_PER_BYTE);
    let mut pickle = Deserializer::from_slice_with_config(bytes, config.build());
    let records = Records { left: census.dicts };
    let loaded = if census.is_list {
        // `torch.cuda.memory_snapshot()` gives the segments alone.
        let segments = pickle.deserialize_with(|driver| driver.push_layer(records));
        segments.map(|segments| Snapshot { segments, device_traces: Vec::new() })
    } else {
        pickle.deserialize_with(|driver| driver.push_layer(records))
    };
    loaded.map_err(|error: Error| {
        let cause: String = error.message().chars().take(200).collect();
        let (cause, at) = (cause.replace(char::is_control, " "), error.offset().unwrap_or(0));
        match error.kind() {
            ErrorKind::LimitExceeded => format!(
                "the pickle passes a limit on nesting, length or repetition at byte {at}: {cause}"
            ),
            _ => format!("the pickle is not a PyTorch memory snapshot: {cause} at byte {at}"),
        }
    })
}

/// Refuses more segments, blocks and entries than the file has dicts, so that references to the
/// same ones cannot fill the memory. Each is known by a key that it must have.
struct Records {
    left: usize,
}

impl Layer for Records {
    fn event<'de>(
        &mut self,
        event: LayerEvent<'_, 'de>,
        next: &mut Next<'_, 'de>,
    ) -> Result<(), Error> {
        if let Event::Atom(Atom::Str(key)) = event.event()
            && matches!(&**key, "action" | "state" | "blocks" | "real_size")
            && next.state().is_map_key()
        {
            let repeated = || Error::new(ErrorKind::LimitExceeded, "its records are repeated");
            self.left = self.left.checked_sub(1).ok_or_else(repeated)?;
        }
        next.emit(event)
    }
}
