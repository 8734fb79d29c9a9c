//! The heap's invariants, executed.

use super::nodes::State;
use super::{Heap, Supply, Zone};
use crate::base::Result;

macro_rules! ensure {
    ($holds:expr) => {
        if !$holds {
            return Err(format!("broken invariant: {}", stringify!($holds)));
        }
    };
}

impl Heap {
    /// Checks every invariant, and returns the bytes that lanes hold.
    pub fn validate(&self) -> Result<usize, String> {
        let ranges = &self.ranges;
        let (mut nodes, mut free_nodes, mut gaps, mut used, mut backed) = (0, 0, 0, 0, 0);
        for (&base, &(end, first)) in &ranges.regions {
            let mut at = base;
            for id in ranges.onward(first) {
                let node = &ranges[id];
                ensure!(node.addr == at && node.size > 0);
                if let Some(next) = node.next.get() {
                    let next = &ranges[next];
                    ensure!(next.prev == id);
                    ensure!(
                        !(node.is_free() && next.is_free()) || ranges.seams[node.zone as usize]
                    );
                    ensure!(
                        node.state != next.state
                            || !matches!(node.state, State::Clean | State::Gap)
                    );
                }
                at = node.end();
                nodes += 1;
                free_nodes += usize::from(node.is_free());
                gaps += usize::from(node.state == State::Gap);
                used += if matches!(node.state, State::Used(_)) { node.size } else { 0 };
                backed += if node.state == State::Gap { 0 } else { node.size };
                if let Supply::Pages(store) = &self.supply {
                    let active = (store.overlapping(node.addr..at))
                        .filter(|&(start, mapping)| {
                            store.is_active(start, mapping) && mapping.granted
                        })
                        .map(|(start, mapping)| {
                            (start + mapping.size).min(at) - start.max(node.addr)
                        });
                    ensure!(
                        active.sum::<usize>()
                            == if node.state == State::Gap { 0 } else { node.size }
                    );
                }
            }
            ensure!(at == end);
        }
        ensure!(nodes == ranges.nodes.len() && gaps == ranges.gaps.len());
        let listed = Zone::ALL.map(|zone| ranges.free_from(zone, 0).count());
        ensure!(free_nodes == listed[0] + listed[1]);
        for (_, shelf) in ranges.stocked() {
            let all = || shelf.bins.iter().flat_map(|bins| bins.from(&ranges.nodes, 0));
            ensure!(shelf.bytes == all().map(|id| ranges[id].size).sum::<usize>());
            let mut epochs = all().flat_map(|id| ranges.fences(id)).map(|fence| fence.epoch);
            ensure!(epochs.all(|epoch| (shelf.oldest..=shelf.newest).contains(&epoch)));
        }
        let held = match &self.supply {
            Supply::Pages(store) => store.pages.iter().map(|(_, page)| page.size).sum(),
            Supply::Slabs(slabs) => slabs.bytes(),
            Supply::Fixed => backed,
        };
        ensure!(held == self.budget.reserved && backed <= held);
        ensure!(self.budget.limit.is_none_or(|limit| held <= limit));
        ensure!(used == ranges.handed_out.iter().sum());
        Ok(used)
    }
}
