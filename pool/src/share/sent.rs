//! The extents that one importer has been sent, and has not yet unmapped.

use std::ops::Range;

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::descriptor::{Descriptor, NoFork};
use super::hold::{Hold, distinct};
use super::wire::{BATCH, Piece};
use crate::backend::{Parcel, count_call};
use crate::base::Result;
use crate::pool::Core;
use crate::store::{Importers, Stored};
use crate::sync::Arc;

pub(super) struct Sent {
    importers: Arc<dyn Importers>,
    /// By the mapping's number.
    mappings: HashMap<u64, Mapping>,
    /// Each extent's mappings. It has several if it has moved, until the old ones are unmapped.
    by_serial: HashMap<u64, SmallVec<[u64; 1]>>,
    last_number: u64,
    /// Recalls that have yet to be sent.
    pub recalls: Vec<u64>,
    /// A copy of the latest descriptor, for as long as its mapping keeps that memory anyway. While
    /// the machine has no exported page, NVIDIA's driver takes over ten times as long to export one.
    latest: Option<(u64, Descriptor)>,
}

struct Mapping {
    core: Arc<Core>,
    serial: u64,
    home: Range<usize>,
    at: usize,
    recalled: bool,
}

impl Sent {
    pub fn new(importers: Arc<dyn Importers>) -> Self {
        let (mappings, by_serial, recalls) = Default::default();
        Self { importers, mappings, by_serial, last_number: 0, recalls, latest: None }
    }

    pub fn is_empty(&self) -> bool {
        self.mappings.is_empty()
    }

    fn has(&self, serial: u64, home: &Range<usize>, at: usize) -> bool {
        let mut mappings = self.by_serial.get(&serial).into_iter().flatten();
        mappings.any(|number| self.mappings[number].at == at && self.mappings[number].home == *home)
    }

    /// Exports a batch of the extents that the importer's mirror of `home` lacks, under a held
    /// block from the address `from` on.
    pub fn send(
        &mut self,
        hold: &Hold,
        home: &Range<usize>,
        from: usize,
    ) -> Result<(Vec<Piece>, Vec<Descriptor>)> {
        let heap = hold.core.heap();
        let under = heap.spaces.extents_under(from..hold.block.end);
        let lacking = under.filter(|(range, extent)| !self.has(extent.serial, home, range.start));
        let extents: Vec<_> = lacking.take(BATCH).collect();
        let provider = heap.spaces.store.provider().cloned();
        drop(heap);
        let sharing = provider.as_ref().and_then(|provider| provider.sharing());
        let sharing = sharing.expect("the builder checked");
        let export = |(range, extent): &(Range<usize>, Stored)| {
            count_call();
            // SAFETY: the hold keeps the block's extents live.
            let Parcel { fd, bytes } = unsafe { sharing.export(extent.raw, range.len()) }?;
            Ok((fd.map(|fd| NoFork::new().adopt(fd)), bytes))
        };
        let parcels: Vec<_> = hold.core.enter(|| extents.iter().map(export).collect())?;
        let (mut pieces, mut fds) = (Vec::new(), Vec::new());
        for ((range, Stored { serial, .. }), (fd, bytes)) in extents.into_iter().zip(parcels) {
            let (core, home) = (hold.core.clone(), home.clone());
            let mapping =
                self.add(Mapping { core, serial, home, at: range.start, recalled: false });
            pieces.push(Piece { mapping, serial, range, has_fd: fd.is_some(), bytes });
            fds.extend(fd);
        }
        if let Some(copy) = fds.last().and_then(Descriptor::try_clone) {
            self.latest = Some((self.last_number, copy));
        }
        Ok((pieces, fds))
    }

    fn add(&mut self, mapping: Mapping) -> u64 {
        // A page that moves often must not leave a mapping behind at each address.
        self.recall(mapping.serial);
        mapping.core.heap().spaces.store.remote.add(mapping.serial, &self.importers);
        self.last_number += 1;
        self.by_serial.entry(mapping.serial).or_default().push(self.last_number);
        self.mappings.insert(self.last_number, mapping);
        self.last_number
    }

    pub fn recall(&mut self, serial: u64) {
        for number in self.by_serial.get(&serial).into_iter().flatten() {
            let mapping = self.mappings.get_mut(number).expect("it is listed");
            self.recalls
                .extend((!std::mem::replace(&mut mapping.recalled, true)).then_some(number));
        }
    }

    pub fn recall_all(&mut self) {
        let serials: Vec<_> = self.by_serial.keys().copied().collect();
        serials.into_iter().for_each(|serial| self.recall(serial));
    }

    /// Forgets those of these mappings that exist.
    pub fn remove(&mut self, numbers: impl IntoIterator<Item = u64>) {
        let mut awaiting = Vec::new();
        for number in numbers {
            self.latest.take_if(|(mapping, _)| *mapping == number);
            let Some(Mapping { core, serial, .. }) = self.mappings.remove(&number) else {
                continue;
            };
            let others = self.by_serial.get_mut(&serial).expect("it is listed");
            others.retain(|other| *other != number);
            if others.is_empty() {
                self.by_serial.remove(&serial);
            }
            let was_awaited = core.heap().spaces.store.remote.remove(serial);
            awaiting.extend(was_awaited.then_some(core));
        }
        distinct(awaiting).iter().for_each(|core| core.after_recall());
    }

    /// Forgets them all, since the connection has ended. An importer that lives then unmaps them.
    pub fn clear(&mut self) {
        self.remove(self.mappings.keys().copied().collect::<Vec<_>>());
    }
}
