//! Timelines for bare streams, which are known by id and whose end is never announced.

use std::cell::RefCell;

use hashbrown::HashMap;

use super::fence::{Fence, Slot};
use super::owners::Guest;
use super::timeline::{Source, Timeline};
use super::timelines::Timelines;
use crate::backend::{Identity, Link, RawQueue};
use crate::base::{DriverResult, Result, has_undeclared_uses, late_fences_allowed};
use crate::sync::{Arc, Mutex, Ordering};

/// Streams that a device remembers before it lets go of those not in use.
const MOST_STREAMS: usize = 256;

/// Streams that a thread finds again with no shared lock.
const MOST_FAMILIAR: usize = 8;

/// While anyone but the device's map holds one, the stream keeps its slot.
pub(crate) struct BareStream {
    pub slot: Slot,
    /// The owner of its frees, if they may have undeclared uses.
    pub owner: Option<Slot>,
}

struct Familiar {
    raw: RawQueue,
    guest: Option<Guest>,
    device: Arc<()>,
    identity: Identity,
    home: Slot,
    _hold: Option<Arc<BareStream>>,
}

impl Familiar {
    #[inline]
    fn is(&self, device: &Arc<()>, raw: RawQueue, guest: Option<Guest>) -> bool {
        self.raw == raw && self.guest == guest && Arc::ptr_eq(&self.device, device)
    }
}

thread_local! {
    static FAMILIAR: RefCell<Vec<Familiar>> = const { RefCell::new(Vec::new()) };
}

/// A stream's id and its guest, since two libraries on one stream are two owners.
type Key = (u64, Option<Guest>);

#[derive(Default)]
pub(super) struct BareStreams {
    /// Tells this device from all others, for as long as any thread remembers it.
    identity: Arc<()>,
    streams: Mutex<HashMap<Key, Arc<BareStream>>>,
}

impl Timelines {
    /// The [home](super::Site::home) of `guest` on the live stream `raw`, if this thread has met
    /// them and the stream is not capturing, and the stream's identity. The home stays that
    /// stream's until the thread next resolves a bare stream.
    ///
    /// Success has made [`Timelines::FAMILIAR_CALLS`] driver calls, which the caller counts. After
    /// a failed call, the general path asks again and returns the error.
    #[inline]
    pub fn familiar(
        &self,
        link: &Link,
        raw: RawQueue,
        guest: Option<Guest>,
    ) -> Option<(&Timeline, Identity)> {
        let (identity, home) = self.met(link, raw, guest)?;
        // SAFETY: the caller holds the stream alive.
        let capture = link.driver.captures().map(|driver| unsafe { driver.capture_id(raw) });
        let same = matches!(capture, None | Some(Ok(None)))
            // SAFETY: the stream is alive, and is not capturing.
            && matches!(unsafe { link.driver.identify_queue(raw) }, Ok(now) if now == identity);
        same.then(|| (&**self.get(home), identity))
    }

    /// The same for the legacy stream alone, with no driver call. It is never captured or destroyed.
    #[inline]
    pub fn familiar_legacy(
        &self,
        link: &Link,
        raw: RawQueue,
        guest: Option<Guest>,
    ) -> Option<&Timeline> {
        let (identity, home) = self.met(link, raw, guest)?;
        (identity == Identity::Legacy).then(|| &**self.get(home))
    }

    /// The identity and home that this thread last saw with the handle.
    #[inline]
    fn met(&self, link: &Link, raw: RawQueue, guest: Option<Guest>) -> Option<(Identity, Slot)> {
        // The general path looks out for the end of an unannounced capture.
        if link.unannounced.load(Ordering::Relaxed) != 0 {
            return None;
        }
        let device = &self.devices[link.ordinal].bare.identity;
        let find = |known: &RefCell<Vec<Familiar>>| {
            known.borrow().iter().find(|f| f.is(device, raw, guest)).map(|f| (f.identity, f.home))
        };
        FAMILIAR.try_with(find).ok()?
    }

    /// Lets this thread find a stream's `home` again, for as long as it has that `identity`.
    pub(super) fn make_familiar(
        &self,
        link: &Link,
        (raw, guest): (RawQueue, Option<Guest>),
        identity: Identity,
        home: Slot,
        hold: Option<Arc<BareStream>>,
    ) {
        let device = self.devices[link.ordinal].bare.identity.clone();
        // A thread that is exiting has nowhere to remember it, which only costs time.
        _ = FAMILIAR.try_with(|known| {
            let known = &mut *known.borrow_mut();
            known.retain(|f| !f.is(&device, raw, guest));
            known.truncate(MOST_FAMILIAR - 1);
            known.insert(0, Familiar { raw, guest, device, identity, home, _hold: hold });
        });
    }

    pub const FAMILIAR_CALLS: u64 = 2;

    /// The slots of `guest` on the stream with this id, if they are still remembered.
    pub(super) fn remembered(&self, link: &Link, id: u64, guest: Guest) -> Option<Arc<BareStream>> {
        self.devices[link.ordinal].bare.streams.lock().get(&(id, Some(guest))).cloned()
    }

    /// The slots of `guest` on the live stream `raw`, whose id is `id`.
    pub(super) fn bare(
        &self,
        link: &Arc<Link>,
        raw: RawQueue,
        id: u64,
        guest: Option<Guest>,
    ) -> Result<Arc<BareStream>> {
        let bare = &self.devices[link.ordinal].bare;
        let undeclared = has_undeclared_uses(guest.is_some())?;
        let key = (id, guest.filter(|_| undeclared));
        let mut streams = bare.streams.lock();
        let stream = match streams.get(&key) {
            Some(stream) => stream.clone(),
            None => {
                let order = link.describe(raw)?.order;
                let exact = !late_fences_allowed()?;
                if streams.len() >= MOST_STREAMS {
                    for (_, idle) in streams.extract_if(|_, held| Arc::get_mut(held).is_some()) {
                        self.retire(self.get(idle.slot));
                        idle.owner.inspect(|&owner| self.retire_owner(self.get(owner)));
                    }
                }
                let slot = self.acquire(link, Source::Bare, order, exact).slot;
                let owner = undeclared.then(|| self.owner_for(link, order).slot);
                streams.entry(key).or_insert(Arc::new(BareStream { slot, owner })).clone()
            }
        };
        drop(streams);
        let (home, hold) = (stream.owner.unwrap_or(stream.slot), Some(stream.clone()));
        self.make_familiar(link, (raw, guest), Identity::Unique(id), home, hold);
        Ok(stream)
    }
}

impl Timeline {
    /// Records the event for a free on `raw`, this timeline's live stream.
    #[inline]
    pub fn stamp_on(&self, raw: RawQueue) -> DriverResult<Fence> {
        self.close(&mut self.state.lock(), raw, true)
    }
}
