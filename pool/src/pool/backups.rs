//! Getting a backup for a sleep, and copying bytes to it and back.

use std::ops::Range;
use std::sync::Mutex;
use std::thread;

use super::core::Core;
use crate::backend::RawQueue;
use crate::base::{DevicePtr, DriverResult, Error, Result, Tag};
use crate::order::Signal;
use crate::placement::{STAGE_PER_THREAD, Tuning};
use crate::space::Transfer;
use crate::store::Saving;
use crate::sync::Arc;

const BATCH: usize = STAGE_PER_THREAD / 2;

/// Some bytes of the device's, and their place on the host.
#[derive(Clone, Copy)]
struct Piece {
    device: DevicePtr,
    host: DevicePtr,
    len: usize,
}

impl Core {
    /// Gives the tag's ranges that are going to sleep their places in a backup.
    pub(super) fn prepare_backup(&self, tag: Tag, saving: Saving) -> Result<()> {
        let size = self.heap().spaces.bytes_to_save(tag);
        if size == 0 {
            return Ok(());
        }
        let staging = Tuning::staging(size, thread::available_parallelism().map_or(1, usize::from));
        let backup =
            self.backups.obtain(tag, size, saving, staging, &self.link, &self.timelines)?;
        let Some(backup) = backup else {
            let mut figures = self.out_of_memory(size);
            figures.for_backup = true;
            return Err(Error::OutOfMemory(Box::new(figures)));
        };
        self.heap().spaces.assign_backup(tag, &backup);
        Ok(())
    }

    /// The host's copy of `range`, if that is asleep and was saved, or woke with its backup kept.
    pub fn backup_of(&self, range: Range<usize>) -> Option<DevicePtr> {
        if self.is_asleep(DevicePtr::new(range.start)) {
            return self.heap().spaces.backup_of(range);
        }
        let tag = self.heap().spaces.tag_at(range.start);
        self.backups.kept_copy(tag, range)
    }

    /// Blocks until the copies are done. After an error, some may still be running.
    pub(super) fn copy_backups(&self, all: &[Transfer], to_host: bool) -> DriverResult<()> {
        let piece = |it: &Transfer| Piece {
            device: DevicePtr::new(it.range.start),
            host: it.host,
            len: it.range.len(),
        };
        for transfers in all.chunk_by(|a, b| a.backup.slab.base == b.backup.slab.base) {
            let (pieces, backup) = (transfers.iter().map(piece), &transfers[0].backup);
            match backup.stage() {
                Some(stage) => {
                    let parts = (0..stage.size).step_by(STAGE_PER_THREAD);
                    self.copy_staged(pieces, parts.map(|at| stage.base.offset(at)), to_host)?;
                }
                None => self.copy_pinned(pieces, to_host)?,
            }
            let woken = transfers.iter().filter(|_| !to_host);
            backup.woken.lock().extend(woken.map(|it| (it.range.start, (it.range.end, it.host))));
        }
        Ok(())
    }

    fn copy_pinned(&self, pieces: impl Iterator<Item = Piece>, to_host: bool) -> DriverResult<()> {
        self.on_own_queue(|raw| self.start_copies(raw, pieces, to_host)?.synchronize())
    }

    fn start_copies(
        &self,
        raw: RawQueue,
        pieces: impl Iterator<Item = Piece>,
        to_host: bool,
    ) -> DriverResult<Arc<Signal>> {
        for Piece { device, host, len } in pieces {
            let (dst, src) = if to_host { (host, device) } else { (device, host) };
            // SAFETY: the queue is alive, the range has its pages, and both are ours for now.
            unsafe { self.link.call().copy(raw, dst, src, len) }?;
        }
        self.signal_on(raw)
    }

    /// A thread for each of the `stages` takes batch after batch, since one thread copies within the
    /// host far more slowly than the bus carries.
    fn copy_staged(
        &self,
        pieces: impl Iterator<Item = Piece>,
        mut stages: impl Iterator<Item = DevicePtr>,
        to_host: bool,
    ) -> DriverResult<()> {
        let batches = Mutex::new(batches(pieces));
        let next = || batches.lock().expect("nothing panics with it").pop();
        let work = |stage| {
            let copy = |raw| self.copy_batches(raw, std::iter::from_fn(next), stage, to_host);
            self.counting(|| self.on_own_queue(copy))
        };
        thread::scope(|scope| {
            let own = stages.next().expect("a stage has room for one thread");
            let helper = || thread::Builder::new().name("streampool-copy".into());
            // The others do the share of a thread that cannot be started.
            let helpers: Vec<_> = stages
                .flat_map(|stage| helper().spawn_scoped(scope, move || work(stage)))
                .collect();
            let done = work(own);
            helpers
                .into_iter()
                .map(|it| it.join().expect("it does not panic"))
                .fold(done, Result::and)
        })
    }

    /// Uses the halves of `stage` in turn, so that the bus works on one and this thread on the other.
    fn copy_batches(
        &self,
        raw: RawQueue,
        batches: impl Iterator<Item = Vec<Piece>>,
        stage: DevicePtr,
        to_host: bool,
    ) -> DriverResult<()> {
        let finish = |(batch, half, copied): (Vec<Piece>, DevicePtr, Arc<Signal>)| {
            copied.synchronize()?;
            if to_host {
                copy_within_host(&batch, half, to_host);
            }
            Ok(())
        };
        let mut running = None;
        for (batch, half) in batches.zip([stage, stage.offset(BATCH)].into_iter().cycle()) {
            if !to_host {
                copy_within_host(&batch, half, to_host);
            }
            let copied = self.start_copies(raw, staged(&batch, half), to_host)?;
            running.replace((batch, half, copied)).map_or(Ok(()), finish)?;
        }
        running.map_or(Ok(()), finish)
    }
}

/// The pieces of a batch, with their places in `stage`.
fn staged(batch: &[Piece], stage: DevicePtr) -> impl Iterator<Item = Piece> {
    batch.iter().scan(stage, |next, &piece| {
        Some(Piece { host: std::mem::replace(next, next.offset(piece.len)), ..piece })
    })
}

fn copy_within_host(batch: &[Piece], stage: DevicePtr, to_backup: bool) {
    for (piece, staged) in batch.iter().zip(staged(batch, stage)) {
        let (dst, src) =
            if to_backup { (piece.host, staged.host) } else { (staged.host, piece.host) };
        // SAFETY: both are host memory that only this thread is using.
        unsafe { dst.as_ptr::<u8>().copy_from_nonoverlapping(src.as_ptr(), piece.len) };
    }
}

/// Cuts and gathers `pieces` into batches of [`BATCH`] bytes.
fn batches(pieces: impl Iterator<Item = Piece>) -> Vec<Vec<Piece>> {
    let (mut batches, mut room) = (Vec::<Vec<Piece>>::new(), 0);
    for Piece { device, host, len: whole } in pieces {
        let mut at = 0;
        while at < whole {
            if room == 0 {
                batches.push(Vec::new());
                room = BATCH;
            }
            let len = room.min(whole - at);
            let piece = Piece { device: device.offset(at), host: host.offset(at), len };
            batches.last_mut().expect("there is one").push(piece);
            (at, room) = (at + len, room - len);
        }
    }
    batches
}
