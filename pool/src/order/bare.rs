//! Timelines for bare streams, which are known by id and whose end is never announced.

use std::cell::RefCell;

use hashbrown::HashMap;

use super::{Fence, Slot, Source, Timeline, Timelines};
use crate::Result;
use crate::backend::{DriverResult, Identity, RawQueue};
use crate::link::Link;
use crate::settings::late_fences_allowed;
use crate::sync::{Arc, Lock};

/// Streams that a device remembers before it lets go of those not in use.
const MOST_STREAMS: usize = 256;

/// Streams that a thread finds again with no shared lock.
const MOST_FAMILIAR: usize = 8;

/// While anyone but the device's map holds one, the stream keeps its slot.
pub(crate) struct Tenancy {
    id: u64,
    pub slot: Slot,
}

struct Familiar {
    raw: RawQueue,
    device: Arc<()>,
    tenancy: Arc<Tenancy>,
}

thread_local! {
    static FAMILIAR: RefCell<Vec<Familiar>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub(super) struct BareStreams {
    /// Tells this device from all others, for as long as any thread remembers it.
    identity: Arc<()>,
    streams: Lock<HashMap<u64, Arc<Tenancy>>>,
}

impl Timelines {
    /// The timeline of the live stream `raw`, if this thread has met it and it is not capturing.
    /// It stays that stream's until the thread next resolves a bare stream.
    ///
    /// Success has made [`Timelines::FAMILIAR_CALLS`] driver calls, which the caller counts. After
    /// a failed call, the general path asks again and returns the error.
    #[inline]
    pub fn familiar(&self, link: &Link, raw: RawQueue) -> Option<&Timeline> {
        let identity = &self.devices[link.ordinal].bare.identity;
        let find = |known: &RefCell<Vec<Familiar>>| {
            let is_it = |f: &&Familiar| f.raw == raw && Arc::ptr_eq(&f.device, identity);
            known.borrow().iter().find(is_it).map(|f| (f.tenancy.id, f.tenancy.slot))
        };
        let (id, slot) = FAMILIAR.try_with(find).ok()??;
        // SAFETY: the caller holds the stream alive.
        let capture = link.driver.captures().map(|driver| unsafe { driver.capture_id(raw) });
        let same = matches!(capture, None | Some(Ok(None)))
            // SAFETY: the stream is alive, and is not capturing.
            && matches!(unsafe { link.driver.identify_queue(raw) }, Ok(Identity::Unique(now)) if now == id);
        same.then(|| &**self.get(slot))
    }

    pub const FAMILIAR_CALLS: u64 = 2;

    /// The slot of the live stream `raw`, whose id is `id`.
    pub(super) fn bare(&self, link: &Arc<Link>, raw: RawQueue, id: u64) -> Result<Arc<Tenancy>> {
        let bare = &self.devices[link.ordinal].bare;
        let mut streams = bare.streams.lock();
        let tenancy = match streams.get(&id) {
            Some(tenancy) => tenancy.clone(),
            None => {
                let order = link.describe(raw)?.order;
                let exact = !late_fences_allowed()?;
                if streams.len() >= MOST_STREAMS {
                    for (_, idle) in streams.extract_if(|_, held| Arc::get_mut(held).is_some()) {
                        self.retire(self.get(idle.slot));
                    }
                }
                let slot = self.acquire(link, Source::Bare, order, exact).slot;
                streams.entry(id).or_insert(Arc::new(Tenancy { id, slot })).clone()
            }
        };
        drop(streams);
        // A thread that is exiting has nowhere to remember it, which only costs time.
        _ = FAMILIAR.try_with(|known| {
            let known = &mut *known.borrow_mut();
            known.retain(|f| f.raw != raw || !Arc::ptr_eq(&f.device, &bare.identity));
            known.truncate(MOST_FAMILIAR - 1);
            let (device, tenancy) = (bare.identity.clone(), tenancy.clone());
            known.insert(0, Familiar { raw, device, tenancy });
        });
        Ok(tenancy)
    }
}

impl Timeline {
    /// Records the event for a free on `raw`, this timeline's live stream.
    #[inline]
    pub fn stamp_on(&self, raw: RawQueue) -> DriverResult<Fence> {
        self.close(&mut self.state.lock(), raw, true)
    }
}
