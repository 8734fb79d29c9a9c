//! The one policy for work that reaches from one device into another's memory.
//!
//! A driver's own peer access covers slabs and not pages, and its plain copy fails on pages that
//! are closed to the copying device. Programs know nothing of that. So the default pools of peers
//! are open to each other, and where a plain copy may meet a device that is no peer, the default
//! pools lie on slabs.

use super::device::Device;
use super::pool::Pool;
use crate::backend::{Provider, count_call};
use crate::base::{Backing, DriverErrorKind, MemoryKind, Result, expects_plain_copies, tell};
use crate::space::Spaces;
use crate::sync::Ordering;

fn is_peer(provider: &dyn Provider, peer: &Device) -> Result<Option<bool>> {
    count_call();
    match provider.is_peer(peer.ordinal()) {
        Err(error) if error.kind == DriverErrorKind::Unsupported => Ok(None),
        answer => Ok(answer?),
    }
}

impl Device {
    fn others(&self) -> impl Iterator<Item = Device> {
        self.platform().devices().into_iter().filter(move |other| other != self)
    }

    /// Whether its default pool must lie on slabs, unless the user has chosen.
    pub(super) fn needs_slabs(&self, provider: &dyn Provider) -> Result<bool> {
        for other in self.others().take_while(|_| expects_plain_copies()) {
            if is_peer(provider, &other)? == Some(false) {
                let (this, other) = (self.ordinal(), other.ordinal());
                log::info!("device {this} uses slabs, since device {other} is not its peer");
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Pool {
    /// Lets `peer` reach all of this pool's memory, present and future. For a pool of device
    /// memory, that includes the blocks that its device [opens](Device::open).
    pub fn allow_peer(&self, peer: &Device) -> Result<()> {
        self.core.enter(|| {
            self.core.link.check_platform(peer.link())?;
            if peer == self.device() {
                return Ok(());
            }
            {
                let Spaces { mappings, store, .. } = &mut self.core.heap().spaces;
                mappings.allow_peer(store, peer.ordinal())?;
            }
            self.note_peer(peer)
        })
    }

    fn note_peer(&self, peer: &Device) -> Result<()> {
        self.core.timelines.add_peer(&self.core.link, peer.link());
        // Imports have no pool, so they follow those of their device.
        match self.kind() {
            MemoryKind::Device => {
                self.device().sharing().allow_peer(&self.core.link, peer.ordinal())
            }
            _ => Ok(()),
        }
    }

    /// Opens a default pool of device memory and those that exist already to each other.
    pub(super) fn meet_peers(&self) {
        let has_met = &self.device().state().registry.has_met_peers;
        // A thread that comes meanwhile does it too, so that none has the pool before it is open.
        if has_met.load(Ordering::Acquire) {
            return;
        }
        for device in self.device().others() {
            if let Some(core) = device.state().registry.existing_default(MemoryKind::Device) {
                let other = Pool::new(device, core, false);
                self.open_unasked(other.device());
                other.open_unasked(self.device());
            }
        }
        has_met.store(true, Ordering::Release);
    }

    /// A failure is no error, since the program may never reach from one device to the other.
    fn open_unasked(&self, peer: &Device) {
        let warn = |cause: &dyn std::fmt::Display| {
            tell(format_args!(
                "a plain copy between devices {} and {} may fail, since {cause}. \
                 `STREAMPOOL=backing=slabs` prevents that.",
                self.device().ordinal(),
                peer.ordinal(),
            ));
        };
        let open = || {
            let mut heap = self.core.heap();
            let Spaces { mappings, store, .. } = &mut heap.spaces;
            match store.provider().map_or(Ok(None), |it| is_peer(&**it, peer))? {
                Some(true) => {
                    mappings.open_pages(store, peer.ordinal())?;
                    drop(heap);
                    self.note_peer(peer)?;
                }
                Some(false) if expects_plain_copies() && self.backing() == Backing::Pages => {
                    warn(&"they are not peers, and the first is on pages");
                }
                _ => {}
            }
            Ok(())
        };
        self.core.enter(open).unwrap_or_else(|error| warn(&error));
    }
}
