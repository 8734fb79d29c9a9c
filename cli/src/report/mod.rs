//! The page of `replay --report`. All is summed up here, so its size does not grow with the trace.

mod blocks;
mod holders;
mod reuse;
mod timeline;

use serde::Serialize;
use streampool::{Pool, Result};

use self::blocks::{Peak, SizeClass};
pub(crate) use self::holders::{Holder, Holders};
use self::reuse::Reuse;
use self::timeline::{Pass, Sample, Served};
use crate::replay::Player;
use crate::trace::{Operation, Trace};

/// The busiest streams are shown apart, up to this many. The rest are one group.
const MOST_GROUPS: usize = 7;

/// What one pass from an empty pool shows.
#[derive(Serialize)]
pub(crate) struct Picture {
    operations: usize,
    /// Why the pass ended early. The moment that is shown is then that one, not the peak.
    failure: Option<String>,
    groups: Vec<String>,
    samples: Vec<Sample>,
    /// The sample of the moment that `peak` describes.
    moment: usize,
    peak: Peak,
    holders: Holders,
    sizes: Vec<SizeClass>,
    reuse: Vec<Reuse>,
    served: Served,
}

impl Picture {
    /// Plays `trace` once on the fresh `pool`, telling `played` how many more operations are done.
    pub fn take(player: Player, pool: &Pool, trace: &Trace, played: impl Fn(u64)) -> Result<Self> {
        let groups = Groups::of(trace);
        let Pass { samples, moment, failure, reuse, served } =
            timeline::play(player, pool, trace, &groups, played)?;
        let peak = Peak::at(trace, samples[moment].operation, &groups);
        Ok(Self {
            operations: trace.operations().len(),
            failure,
            holders: Holders::at(trace, samples[moment].operation),
            sizes: blocks::sizes(trace, &peak),
            groups: groups.names,
            samples,
            moment,
            peak,
            reuse,
            served,
        })
    }

    /// The whole page. `about` is what the command prints as JSON, as far as it is known.
    pub fn page(&self, about: &impl Serialize) -> String {
        // With no `<` in it, no text of the user's can end the script element that holds it.
        let data = serde_json::json!({ "about": about, "picture": self }).to_string();
        let (style, data) = (include_str!("page.css"), data.replace('<', "\\u003c"));
        let script = concat!(include_str!("draw.js"), include_str!("page.js"));
        format!(include_str!("page.html"), style = style, data = data, script = script)
    }
}

/// An allocation or a free, on a stream or on none.
#[derive(Clone, Copy)]
enum Change {
    Alloc { slot: usize, stream: Option<u16>, bytes: usize },
    Free { slot: usize, stream: Option<u16> },
}

impl Change {
    fn of(operation: Operation) -> Option<Self> {
        let alloc = |slot, stream, bytes| Self::Alloc { slot: slot as usize, stream, bytes };
        let free = |slot, stream| Self::Free { slot: slot as usize, stream };
        Some(match operation {
            Operation::Alloc { slot, stream, bytes }
            | Operation::AllocPrivate { slot, stream, bytes } => alloc(slot, Some(stream), bytes),
            Operation::AllocSync { slot, bytes } => alloc(slot, None, bytes),
            Operation::Free { slot, stream } | Operation::FreePrivate { slot, stream } => {
                free(slot, Some(stream))
            }
            Operation::FreeSync { slot } | Operation::FreeIdle { slot } => free(slot, None),
            Operation::Use { .. }
            | Operation::Record { .. }
            | Operation::Wait { .. }
            | Operation::Release { .. } => {
                return None;
            }
        })
    }

    /// Those of a trace, each with the number of its operation, counted from 1.
    fn all(trace: &Trace) -> impl Iterator<Item = (usize, Self)> {
        (1..).zip(trace.operations()).filter_map(|(at, &it)| Some((at, Self::of(it)?)))
    }
}

/// Streams as the page shows them, busiest first.
struct Groups {
    names: Vec<String>,
    /// By stream. The last entry is for calls with no queue.
    of_stream: Vec<usize>,
}

impl Groups {
    fn of(trace: &Trace) -> Self {
        let none = trace.streams();
        let mut weights = vec![None::<u128>; none + 1];
        for (_, change) in Change::all(trace) {
            let (stream, bytes) = match change {
                Change::Alloc { stream, bytes, .. } => (stream, bytes),
                Change::Free { stream, .. } => (stream, 0),
            };
            *weights[stream.map_or(none, usize::from)].get_or_insert(0) += bytes as u128;
        }
        let mut busiest: Vec<_> = (0..=none).filter(|&at| weights[at].is_some()).collect();
        busiest.sort_by_key(|&at| std::cmp::Reverse(weights[at]));
        let apart = if busiest.len() > MOST_GROUPS { MOST_GROUPS - 1 } else { busiest.len() };
        let name = |&at: &usize| match trace.stream_names().get(at) {
            None => "no queue".to_owned(),
            Some((_, Some(id))) => format!("private pool {id:?}"),
            // RMM and PyTorch name streams by their addresses.
            Some(&(name, _)) if name > u32::MAX.into() => format!("stream {name:#x}"),
            Some((name, _)) => format!("stream {name}"),
        };
        let mut names: Vec<_> = busiest[..apart].iter().map(name).collect();
        if apart < busiest.len() {
            names.push(format!("{} other streams", busiest.len() - apart));
        }
        let mut of_stream = vec![0; none + 1];
        busiest.iter().enumerate().for_each(|(rank, &at)| of_stream[at] = rank.min(apart));
        Self { names, of_stream }
    }

    fn group(&self, stream: Option<u16>) -> usize {
        self.of_stream[stream.map_or(self.of_stream.len() - 1, usize::from)]
    }
}
