//! The blocks that a platform has open, and how often.

use std::sync::{Mutex, Weak, mpsc};

use hashbrown::HashMap;

use super::connection::{Connection, RemoteHold};
use super::hold::Hold;
use super::watch::{Look, Pause};
use super::{Exchange, lock, naming};
use crate::backend::{Link, MemorySpec};
use crate::base::{DevicePtr, DriverErrorKind, Error, Misuse, Result, ShareError, ShareHandle};
use crate::order::{Fence, Fences, Site, Timelines};
use crate::sync::Arc;

/// So that a block which stays open, and is handed over again and again, costs no more with time.
const MOST_HOLDS: usize = 8;

#[derive(Default)]
pub(super) struct Imports(Mutex<Opens>);

/// A handle, and the ordinal of the device that opened it.
type Key = (ShareHandle, usize);

#[derive(Default)]
struct Opens {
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
    pub fn open(&self, site: &Site, handle: &ShareHandle) -> Result<DevicePtr> {
        let link = site.link();
        if site.is_capturing() {
            return Err(Misuse::Capturing("open a handle").into());
        }
        let key = (*handle, link.ordinal);
        let held = self.open_again(&key).map_or_else(|| self.open_anew(link, key), Ok)?;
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
        let table = &mut *lock(&self.imports.0);
        let held = table.by_handle.get(key)?;
        table.by_address.get_mut(&held.ptr()).expect("a handle's block is open").count += 1;
        Some(held.clone())
    }

    fn open_anew(&self, link: &Arc<Link>, key: Key) -> Result<Held> {
        let handle = &key.0;
        handle.check_device(&naming(link))?;
        let held = if self.is_exporter_of(handle) {
            let hold = Hold::find(&self.registries, handle);
            Held::Here(hold.ok_or(ShareError::Stale)?)
        } else {
            Held::Remote(Arc::new(self.open_remote(link, handle)?))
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

    fn open_remote(&self, link: &Arc<Link>, handle: &ShareHandle) -> Result<RemoteHold> {
        let spec = MemorySpec { shareable: true, ..MemorySpec::new(handle.kind()) };
        let provider = link.call().provider(spec)?;
        if provider.sharing().is_none() {
            let (name, kind) = (&link.reports.platform, handle.kind());
            return Err(Error::Unsupported(format!("{name} cannot share {kind} memory")));
        }
        let connection = self.connect(link, handle.exporter())?;
        let hold = connection.open(handle, provider);
        if hold.is_err() {
            let tidied = connection.try_books().map(|mut books| connection.tidy(&mut books));
            if tidied.and_then(|tidied| link.note(tidied)) != Some(true) {
                self.closer.add(connection, None, Fences::default());
            }
        }
        hold
    }

    fn connect(&self, link: &Arc<Link>, exporter: u64) -> Result<Arc<Connection>, ShareError> {
        let key = (exporter, link.ordinal);
        let known = |table: &Opens| table.connections.get(&key).and_then(Weak::upgrade);
        if let Some(connection) = known(&lock(&self.imports.0)) {
            return Ok(connection);
        }
        // With no lock held, since this exporter may be slow.
        let new = Arc::new(Connection::new(exporter, link)?);
        let mut table = lock(&self.imports.0);
        table.connections.retain(|_, connection| connection.strong_count() > 0);
        Ok(known(&table).unwrap_or_else(|| {
            table.connections.insert(key, Arc::downgrade(&new));
            new.clone()
        }))
    }

    pub fn close(&self, site: &Site, ptr: DevicePtr) -> Result<()> {
        let fence = site.stamp()?;
        // A late event would also cover later work, and keep the exporter waiting for that.
        let is_last = lock(&self.imports.0).by_address.get(&ptr).is_some_and(|it| it.count == 1);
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
    pub fn check(&self, ptr: DevicePtr) -> Result<()> {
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
