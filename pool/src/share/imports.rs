//! The blocks that a platform has open, and how often.

use std::sync::{Mutex, Weak, mpsc};

use hashbrown::HashMap;

use super::connection::{Connection, RemoteHold};
use super::watch::{Look, Pause};
use super::{Exchange, ShareError, ShareHandle, lock};
use crate::backend::{DriverErrorKind, MemorySpec};
use crate::order::{Fence, Fences, Site};
use crate::pool::Hold;
use crate::sync::Arc;
use crate::{Device, DevicePtr, Error, Misuse, On, Result};

/// So that a block which stays open, and is handed over again and again, costs no more with time.
const MOST_HOLDS: usize = 8;

#[derive(Default)]
pub(super) struct Imports(Mutex<Table>);

/// A handle, and the ordinal of the device that opened it.
type Key = (ShareHandle, usize);

#[derive(Default)]
struct Table {
    by_handle: HashMap<Key, Held>,
    by_address: HashMap<DevicePtr, Opened>,
    /// By exporter and ordinal.
    connections: HashMap<(u64, usize), Weak<Connection>>,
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
    pub(super) fn open(&self, device: &Device, on: On, handle: &ShareHandle) -> Result<DevicePtr> {
        let link = device.link();
        let site = on.site(device.timelines(), link)?;
        link.check_device(site.link())?;
        if site.is_capturing() {
            return Err(Misuse::Capturing("open a handle").into());
        }
        let key = (*handle, device.ordinal());
        let held = self.open_again(&key).map_or_else(|| self.open_anew(device, key), Ok)?;
        let ordered = match &held {
            Held::Here(hold) => wait_here(device, &site, hold.ready),
            Held::Remote(hold) => wait_remote(&site, hold),
        };
        if let Err(error) = ordered {
            self.close_after(held.ptr(), None)?;
            return Err(error);
        }
        Ok(held.ptr())
    }

    fn open_again(&self, key: &Key) -> Option<Held> {
        let table = &mut *lock(&self.imports.0);
        let held = table.by_handle.get(key)?;
        table.by_address.get_mut(&held.ptr()).expect("a handle's block is open").count += 1;
        Some(held.clone())
    }

    fn open_anew(&self, device: &Device, key: Key) -> Result<Held> {
        let handle = &key.0;
        handle.check_device(device)?;
        let held = if self.is_exporter_of(handle) {
            let devices = &device.platform().0.devices;
            let hold = devices.iter().find_map(|device| device.registry.hold(handle));
            Held::Here(hold.ok_or(ShareError::Stale)?)
        } else {
            Held::Remote(Arc::new(self.open_remote(device, handle)?))
        };
        let mut table = lock(&self.imports.0);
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

    fn open_remote(&self, device: &Device, handle: &ShareHandle) -> Result<RemoteHold> {
        let spec = MemorySpec { shareable: true, ..MemorySpec::new(handle.kind()) };
        let provider = device.link().call().provider(spec)?;
        if provider.sharing().is_none() {
            let (name, kind) = (device.platform().name(), handle.kind());
            return Err(Error::Unsupported(format!("{name} cannot share {kind} memory")));
        }
        let connection = self.connect(device, handle.exporter())?;
        let hold = connection.open(handle, provider);
        if hold.is_err() {
            let tidied = connection.try_books().map(|mut books| connection.tidy(&mut books));
            if tidied.and_then(|tidied| device.link().note(tidied)) != Some(true) {
                self.closer.add(connection, None, Fences::default());
            }
        }
        hold
    }

    fn connect(&self, device: &Device, exporter: u64) -> Result<Arc<Connection>, ShareError> {
        let key = (exporter, device.ordinal());
        let known = |table: &Table| table.connections.get(&key).and_then(Weak::upgrade);
        if let Some(connection) = known(&lock(&self.imports.0)) {
            return Ok(connection);
        }
        // With no lock held, since this exporter may be slow.
        let new = Arc::new(Connection::new(exporter, device.link())?);
        let mut table = lock(&self.imports.0);
        table.connections.retain(|_, connection| connection.strong_count() > 0);
        Ok(known(&table).unwrap_or_else(|| {
            table.connections.insert(key, Arc::downgrade(&new));
            new.clone()
        }))
    }

    pub(super) fn close(&self, device: &Device, on: On, ptr: DevicePtr) -> Result<()> {
        let fence = on.site(device.timelines(), device.link())?.stamp()?;
        // A late event would also cover later work, and keep the exporter waiting for that.
        let is_last = lock(&self.imports.0).by_address.get(&ptr).is_some_and(|it| it.count == 1);
        if is_last {
            device.timelines().poll(fence, true);
        }
        self.close_after(ptr, Some(fence))
    }

    /// Undoes one open. The last one ends the block's holds, after the fences of them all.
    pub(super) fn close_after(
        &self,
        ptr: DevicePtr,
        fences: impl IntoIterator<Item = Fence>,
    ) -> Result<()> {
        let mut table = lock(&self.imports.0);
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
                self.closer.add(hold.connection.clone(), Some(hold), fences.clone())
            }
        }
    }

    /// Fails if the exporter's work on an open block will never finish.
    pub(super) fn check(&self, ptr: DevicePtr) -> Result<()> {
        let table = lock(&self.imports.0);
        for (_, held) in &table.by_address.get(&ptr).ok_or(Misuse::NotOpen(ptr))?.holds {
            if let Held::Remote(hold) = held {
                hold.is_ready()?;
            }
        }
        Ok(())
    }
}

/// Orders a queue, or with none the host, after work of this process.
fn wait_here(device: &Device, site: &Site, ready: Fence) -> Result<()> {
    let (timelines, mut pause) = (device.timelines(), Pause::default());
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
    if hold.connection.is_gone() {
        return Err(ShareError::ExporterGone.into());
    }
    if hold.is_ready()? {
        return Ok(());
    }
    if let Some(raw) = site.raw {
        // SAFETY: the queue is alive for this call, and is not capturing.
        match unsafe { site.link().call().gate(raw) } {
            Err(error) if error.kind == DriverErrorKind::Unsupported => {}
            opener => return Ok(hold.when_ready(opener?)?),
        }
    }
    let (wake, woken) = mpsc::channel::<()>();
    hold.when_ready(Box::new(move || {
        drop(wake);
        Ok(())
    }))?;
    _ = woken.recv();
    Ok(hold.is_ready().map(drop)?)
}
