//! The blocks that a platform has open, and how often.

use std::sync::{Mutex, mpsc};

use hashbrown::HashMap;

use super::connection::{Connection, RemoteHold, Wanted};
use super::hold::Hold;
use super::watch::{Look, Pause};
use super::wire::Place;
use super::{Exchange, lock, naming};
use crate::backend::{Link, MemorySpec, Provider};
use crate::base::DriverErrorKind::{Other, Unsupported};
use crate::base::{DevicePtr, Error, MemoryKind, Misuse, Result, ShareError, ShareHandle};
use crate::order::{Fence, Fences, Site, Timelines};
use crate::sync::Arc;

/// So that a block which stays open, and is handed over again and again, costs no more with time.
const MOST_HOLDS: usize = 8;

#[derive(Default)]
pub(super) struct Imports {
    opens: Mutex<Opens>,
    /// By ordinal and kind.
    providers: Mutex<HashMap<(usize, MemoryKind), Arc<dyn Provider>>>,
    /// By ordinal: the other devices that its imports are open to. It is held while a connection
    /// is added, so that none misses a peer.
    peers: Mutex<HashMap<usize, Vec<usize>>>,
}

/// A handle, and the ordinal of the device that opened it.
type Key = (ShareHandle, usize);

#[derive(Default)]
struct Opens {
    by_handle: HashMap<Key, Held>,
    by_address: HashMap<DevicePtr, Opened>,
}

#[derive(Default)]
struct Opened {
    /// Opens, less closes.
    count: usize,
    /// One for each of the latest handles that it was opened with.
    holds: Vec<(Key, Held)>,
    /// The work before each close so far.
    fences: Fences,
}

#[derive(Clone)]
enum Held {
    /// The block is this platform's own, and needs no mapping.
    Here(Hold),
    Remote(Arc<RemoteHold>),
}

impl Held {
    fn ptr(&self) -> DevicePtr {
        match self {
            Self::Here(hold) => DevicePtr::new(hold.block.start),
            Self::Remote(hold) => hold.ptr,
        }
    }
}

impl Exchange {
    pub fn open(&self, site: &Site, handle: &ShareHandle) -> Result<DevicePtr> {
        self.open_at(site, handle, None)
    }

    /// Opens what [`Self::export_unordered`] named, for a guest that keeps the block live until the
    /// close. If its pages are mapped already, this waits for no answer.
    pub fn open_unordered(&self, link: &Link, bytes: &[u8]) -> Result<DevicePtr> {
        let (handle, place) = Place::with_handle(bytes)?;
        self.open_at(&Site::no_queue(&self.timelines, link), &handle, Some(&place))
    }

    fn open_at(
        &self,
        site: &Site,
        handle: &ShareHandle,
        place: Option<&Place>,
    ) -> Result<DevicePtr> {
        let link = site.link();
        if site.is_capturing() {
            return Err(Misuse::Capturing("open a handle").into());
        }
        let key = (*handle, link.ordinal);
        let held = self.open_again(&key).map_or_else(|| self.open_anew(link, key, place), Ok)?;
        let ordered = match &held {
            Held::Here(hold) => wait_here(&self.timelines, site, hold.ready),
            Held::Remote(hold) => wait_remote(site, hold),
        };
        if let Err(error) = ordered {
            self.close_after(held.ptr(), None)?;
            return Err(error);
        }
        Ok(held.ptr())
    }

    fn open_again(&self, key: &Key) -> Option<Held> {
        let table = &mut *lock(&self.imports.opens);
        let held = table.by_handle.get(key)?;
        table.by_address.get_mut(&held.ptr()).expect("a handle's block is open").count += 1;
        Some(held.clone())
    }

    fn open_anew(&self, link: &Arc<Link>, key: Key, place: Option<&Place>) -> Result<Held> {
        let handle = &key.0;
        let held = if self.is_exporter_of(handle) {
            let hold = Hold::find(&self.registries, handle);
            Held::Here(hold.ok_or(ShareError::Stale)?)
        } else {
            Held::Remote(Arc::new(self.open_remote(link, handle, place)?))
        };
        let mut table = lock(&self.imports.opens);
        let opened = table.by_address.entry(held.ptr()).or_default();
        opened.count += 1;
        opened.holds.push((key, held.clone()));
        let oldest = (opened.holds.len() > MOST_HOLDS).then(|| opened.holds.remove(0));
        oldest.iter().for_each(|(key, _)| _ = table.by_handle.remove(key));
        table.by_handle.insert(key, held.clone());
        drop(table);
        // The newer holds keep the block, so this one waits for no work.
        oldest.into_iter().for_each(|(_, held)| self.end(held, &Fences::default()));
        Ok(held)
    }

    fn open_remote(
        &self,
        link: &Arc<Link>,
        handle: &ShareHandle,
        place: Option<&Place>,
    ) -> Result<RemoteHold> {
        let here = naming(link);
        let foreign = || ShareError::Foreign { exported: handle.device(), offered: here.device() };
        if !handle.has_backend_of(&here) {
            return Err(foreign().into());
        }
        let (provider, is_remote) =
            (self.provider(link, handle.kind())?, !handle.has_device_of(&here));
        if is_remote && !provider.sharing().is_some_and(|it| it.imports_from_peers()) {
            return Err(foreign().into());
        }
        let wanted = Wanted { handle, place, provider, is_remote };
        // A failed open leaves a hold to end, and perhaps mappings.
        let open =
            |it: Arc<Connection>| it.open(&wanted).inspect_err(|_| self.closer.clear_up(&it));
        let known = self.closer.connection_to(handle.exporter(), link);
        let hold = match known.clone().map(open) {
            // An exporter that lives hangs up on a connection that has shown it no good handle.
            None | Some(Err(Error::Share(ShareError::ExporterGone))) => {
                open(self.connect(link, handle.exporter(), known)?)
            }
            Some(hold) => hold,
        };
        let unreachable = |cause| ShareError::Unreachable {
            exported: handle.device(),
            offered: here.device(),
            cause,
        };
        hold.map_err(|error| match error {
            Error::Unsupported(cause) if is_remote => unreachable(cause).into(),
            Error::Driver(cause) if is_remote && cause.kind == Other => {
                unreachable(cause.to_string()).into()
            }
            other => other,
        })
    }

    fn provider(&self, link: &Link, kind: MemoryKind) -> Result<Arc<dyn Provider>> {
        let mut providers = lock(&self.imports.providers);
        if let Some(provider) = providers.get(&(link.ordinal, kind)) {
            return Ok(provider.clone());
        }
        let provider =
            link.call().provider(MemorySpec { shareable: true, ..MemorySpec::new(kind) })?;
        if provider.sharing().is_none() {
            let name = &link.reports.platform;
            return Err(Error::Unsupported(format!("{name} cannot share {kind} memory")));
        }
        providers.insert((link.ordinal, kind), provider.clone());
        Ok(provider)
    }

    /// Connects to an exporter, perhaps in place of a connection that has `ended`.
    fn connect(
        &self,
        link: &Arc<Link>,
        exporter: u64,
        ended: Option<Arc<Connection>>,
    ) -> Result<Arc<Connection>> {
        // With no lock held, since this exporter may be slow.
        let new = Arc::new(self.closer.connect(exporter, link)?);
        let peers = lock(&self.imports.peers);
        // Another thread may have been quicker, and a block must have one address.
        let is_new = |it: &Arc<_>| ended.as_ref().is_none_or(|ended| !Arc::ptr_eq(it, ended));
        if let Some(other) = self.closer.connection_to(exporter, link).filter(is_new) {
            return Ok(other);
        }
        peers
            .get(&link.ordinal)
            .into_iter()
            .flatten()
            .try_for_each(|&peer| new.allow_peer(peer))?;
        self.closer.adopt(new.clone())?;
        Ok(new)
    }

    /// Opens the device memory that `link` imports, now and later, to another device.
    pub fn allow_peer(&self, link: &Link, peer: usize) -> Result<()> {
        let mut peers = lock(&self.imports.peers);
        let peers = peers.entry(link.ordinal).or_default();
        if !peers.contains(&peer) {
            self.closer.connections(link).iter().try_for_each(|it| it.allow_peer(peer))?;
            peers.push(peer);
        }
        Ok(())
    }

    pub fn close(&self, site: &Site, ptr: DevicePtr) -> Result<()> {
        let fence = site.stamp()?;
        // A late event would also cover later work, and keep the exporter waiting for that.
        let is_last =
            lock(&self.imports.opens).by_address.get(&ptr).is_some_and(|it| it.count == 1);
        if is_last {
            self.timelines.poll(fence, true);
        }
        self.close_after(ptr, Some(fence))
    }

    /// Undoes one open. The last one ends the block's holds, after the fences of them all.
    pub fn close_after(
        &self,
        ptr: DevicePtr,
        fences: impl IntoIterator<Item = Fence>,
    ) -> Result<()> {
        let mut table = lock(&self.imports.opens);
        let opened = table.by_address.get_mut(&ptr).ok_or(Misuse::NotOpen(ptr))?;
        opened.fences.extend(fences);
        opened.count -= 1;
        if opened.count > 0 {
            return Ok(());
        }
        let Opened { holds, fences, .. } = table.by_address.remove(&ptr).expect("it was found");
        holds.iter().for_each(|(key, _)| _ = table.by_handle.remove(key));
        drop(table);
        holds.into_iter().for_each(|(_, held)| self.end(held, &fences));
        Ok(())
    }

    fn end(&self, held: Held, fences: &Fences) {
        match held {
            Held::Here(hold) => hold.close(fences),
            Held::Remote(hold) => {
                // The caller may let the block be freed next, so the exporter must know of the hold.
                hold.connection.line.wait_for_answer(hold.claim.hold);
                self.closer.add(hold, fences.clone());
            }
        }
    }

    /// Fails if the exporter's work on an open block will never finish.
    pub fn check(&self, ptr: DevicePtr) -> Result<()> {
        let table = lock(&self.imports.opens);
        for (_, held) in &table.by_address.get(&ptr).ok_or(Misuse::NotOpen(ptr))?.holds {
            if let Held::Remote(hold) = held {
                hold.connection.line.is_ready(hold.claim.hold)?;
            }
        }
        Ok(())
    }
}

/// Orders a queue, or with none the host, after work of this process.
fn wait_here(timelines: &Timelines, site: &Site, ready: Fence) -> Result<()> {
    let mut pause = Pause::default();
    let view = site.view();
    if view.is_after(ready) {
        return Ok(());
    }
    if site.can_wait() && timelines.has_event(ready) {
        return Ok(site.wait_for(ready).map(drop)?);
    }
    while !timelines.block_on(ready)? && !Look::new(timelines).is_complete(ready)? {
        std::thread::sleep(pause.next());
    }
    Ok(())
}

/// Orders a queue, or with none the host, after the exporter's work.
fn wait_remote(site: &Site, hold: &RemoteHold) -> Result<()> {
    let (line, hold) = (&hold.connection.line, hold.claim.hold);
    if line.is_gone() {
        return Err(ShareError::ExporterGone.into());
    }
    if line.is_ready(hold)? {
        return Ok(());
    }
    if let Some(raw) = site.raw {
        // SAFETY: the queue is alive for this call, and is not capturing.
        match unsafe { site.link().call().gate(raw) } {
            Err(error) if error.kind == Unsupported => {}
            opener => return Ok(line.when_ready(hold, opener?)?),
        }
    }
    let (wake, woken) = mpsc::channel::<()>();
    line.when_ready(
        hold,
        Box::new(move || {
            drop(wake);
            Ok(())
        }),
    )?;
    _ = woken.recv();
    Ok(line.is_ready(hold).map(drop)?)
}
