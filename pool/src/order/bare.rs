//! Timelines for bare streams, which are known by id and whose end is never announced.

use std::cell::RefCell;
use std::rc::Rc;

use hashbrown::HashMap;

use super::{Slot, Source, Timelines};
use crate::Result;
use crate::backend::RawQueue;
use crate::link::Link;
use crate::settings::late_fences_allowed;
use crate::sync::{Arc, Lock};

/// Streams that a device remembers before it lets go of those not in use.
const MOST_STREAMS: usize = 256;

/// While anyone but the map holds one, the stream keeps its slot.
struct Tenancy {
    id: u64,
    slot: Slot,
}

/// A hold on a bare stream's slot that costs no atomic instruction to copy.
#[derive(Clone)]
pub(crate) struct BareHold(Rc<(Arc<()>, Arc<Tenancy>)>);

impl BareHold {
    #[inline]
    pub fn slot(&self) -> Slot {
        self.0.1.slot
    }
}

thread_local! {
    /// A thread mostly stays with one stream, and then takes no shared lock to find it.
    static LAST: RefCell<Option<BareHold>> = const { RefCell::new(None) };
}

#[derive(Default)]
pub(super) struct BareStreams {
    /// Tells this device from all others, for as long as any thread remembers it.
    identity: Arc<()>,
    streams: Lock<HashMap<u64, Arc<Tenancy>>>,
}

impl Timelines {
    /// The slot of the live stream `raw`, whose id is `id`.
    #[inline]
    pub(super) fn bare(&self, link: &Arc<Link>, raw: RawQueue, id: u64) -> Result<BareHold> {
        let identity = &self.devices[link.ordinal].bare.identity;
        let is_it = |hold: &BareHold| hold.0.1.id == id && Arc::ptr_eq(&hold.0.0, identity);
        match LAST.try_with(|last| last.borrow().clone().filter(is_it)) {
            Ok(Some(hold)) => Ok(hold),
            _ => self.find_bare(link, raw, id),
        }
    }

    fn find_bare(&self, link: &Arc<Link>, raw: RawQueue, id: u64) -> Result<BareHold> {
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
        let hold = BareHold(Rc::new((bare.identity.clone(), tenancy)));
        // A thread that is exiting has nowhere to remember it, which only costs time.
        _ = LAST.try_with(|last| last.replace(Some(hold.clone())));
        Ok(hold)
    }
}
