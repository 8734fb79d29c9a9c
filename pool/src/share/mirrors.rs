//! All that an importer has mapped of one exporter's memory, and what the exporter has yet to hear.

use std::os::fd::AsFd;

use hashbrown::{HashMap, HashSet};

use super::descriptor::Descriptor;
use super::mirror::{Home, Mirror};
use super::wire::{BATCH, Piece};
use crate::backend::{Link, Provider};
use crate::base::{DriverResult, Result, ShareError};
use crate::sync::Arc;

#[derive(Default)]
pub(super) struct Mirrors {
    by_home: HashMap<Home, Mirror>,
    /// Each mapping's mirror, and its start there.
    by_mapping: HashMap<u64, (Home, usize)>,
    /// The mirrors that may have something to drop.
    untidy: HashSet<Home>,
    /// The other devices that all of them are open to.
    peers: Vec<usize>,
    /// The mappings that have gone or were never made, until the exporter is told.
    pub unmapped: Vec<u64>,
}

impl Mirrors {
    pub fn is_empty(&self) -> bool {
        self.by_home.is_empty()
    }

    pub fn get(&self, home: &Home) -> Option<&Mirror> {
        self.by_home.get(home)
    }

    /// Runs `change` on a mirror that exists, and notes what that leaves to do.
    pub fn change<T>(&mut self, home: &Home, change: impl FnOnce(&mut Mirror) -> T) -> T {
        let mirror = self.by_home.get_mut(home).expect("a hold or a mapping keeps its mirror");
        let outcome = change(mirror);
        mirror.unmapped.iter().for_each(|mapping| _ = self.by_mapping.remove(mapping));
        self.unmapped.append(&mut mirror.unmapped);
        if !mirror.is_tidy() {
            self.untidy.insert(home.clone());
        }
        outcome
    }

    /// Says that these extents will not be mapped.
    pub fn decline(&mut self, pieces: &[Piece]) {
        self.unmapped.extend(pieces.iter().map(|piece| piece.mapping));
    }

    /// Maps a batch of extents in place of what was at their addresses, and declines the rest of
    /// it after a failure.
    pub fn add(
        &mut self,
        home: &Home,
        provider: &Arc<dyn Provider>,
        pieces: &[Piece],
        fds: &[Descriptor],
    ) -> Result<()> {
        let (Some(first), Some(last)) = (pieces.first(), pieces.last()) else { return Ok(()) };
        let new = || Mirror::new(provider.clone(), home.clone());
        self.by_home.entry(home.clone()).or_insert_with(new);
        self.untidy.insert(home.clone());
        let (peers, mut added) = (self.peers.clone(), 0);
        let outcome = self.change(home, |mirror| {
            if fds.len() < pieces.iter().filter(|piece| piece.has_fd).count() {
                return Err(ShareError::system("recvmsg", rustix::io::Errno::MFILE).into());
            }
            peers.into_iter().try_for_each(|peer| mirror.allow_peer(peer))?;
            // All unmaps come first, since CUDA cannot take one while the page awaits a grant.
            pieces.iter().try_for_each(|piece| mirror.clear(&piece.range))?;
            let mut fds = fds.iter().map(AsFd::as_fd);
            for piece in pieces {
                mirror.add(piece, piece.has_fd.then(|| fds.next()).flatten())?;
                added += 1;
                // At once, since a page may keep a descriptor until it is mapped.
                mirror.map(piece.range.start)?;
            }
            // While the descriptors are open, since some of ROCm's releases read them only now.
            Ok(mirror.grant(&(first.range.start..last.range.end.max(first.range.end)))?)
        });
        let entry = |piece: &Piece| (piece.mapping, (home.clone(), piece.range.start));
        self.by_mapping.extend(pieces[..added].iter().map(entry));
        self.decline(&pieces[added..]);
        outcome
    }

    pub fn recall(&mut self, mapping: u64) {
        if let Some((home, start)) = self.by_mapping.get(&mapping).cloned() {
            self.change(&home, |mirror| mirror.recall(start, mapping));
        }
    }

    pub fn recall_all(&mut self) {
        self.by_home.values_mut().for_each(Mirror::recall_all);
        self.untidy.extend(self.by_home.keys().cloned());
    }

    pub fn allow_peer(&mut self, peer: usize) -> DriverResult<()> {
        self.by_home.values_mut().try_for_each(|mirror| mirror.allow_peer(peer))?;
        if !self.peers.contains(&peer) {
            self.peers.push(peer);
        }
        Ok(())
    }

    /// Unmaps what is unused and not kept, and calls `progress` after each batch. Says whether that
    /// was all, which it is not if a capture keeps slabs open.
    pub fn tidy(&mut self, link: &Link, mut progress: impl FnMut(&mut Self)) -> DriverResult<bool> {
        for home in self.untidy.iter().cloned().collect::<Vec<_>>() {
            // Closing a slab may wait for the device, which a capture forbids.
            let no_capture = (!home.paged).then(|| link.forbid_captures());
            if let Some(None) = no_capture {
                continue;
            }
            let is_empty = loop {
                let is_empty = self.change(&home, |mirror| mirror.tidy(BATCH))?;
                if self.unmapped.len() >= BATCH || !home.paged {
                    progress(self);
                }
                if self.by_home[&home].is_tidy() {
                    break is_empty;
                }
            };
            self.untidy.remove(&home);
            if is_empty {
                self.by_home.remove(&home);
            }
        }
        Ok(self.untidy.is_empty())
    }
}
