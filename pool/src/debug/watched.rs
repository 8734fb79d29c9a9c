//! The general path while calls are diverted: recording, checking and passing through.

use super::checked::Checker;
use super::recording::{Recording, with_recording};
use crate::base::{DevicePtr, Result};
use crate::order::Site;
use crate::pool::{Core, Request, Shape};

impl Core {
    pub(super) fn checker(&self) -> Option<&Checker> {
        (self.watcher.as_deref()? as &dyn std::any::Any).downcast_ref()
    }

    /// The pool's name in traces and messages, such as `cuda:0/device/1`.
    pub(super) fn name(&self) -> String {
        let plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
        let platform = self.link.reports.platform.replace(|c| !plain(c), "_");
        format!("{platform}:{}/{}/{}", self.link.ordinal, self.kind, self.id.get())
    }

    /// Runs `write` on the recording, which then has this pool's live blocks.
    fn recorded<T>(&self, write: impl FnOnce(&mut Recording) -> Result<T>) -> Option<T> {
        with_recording(|recording| {
            if recording.meet(self.id, || self.name()) {
                for lane in self.lanes.iter() {
                    let live: Vec<_> = lane.open().live().copied().collect();
                    for block in live {
                        let on = recording.stream(&lane.timeline, None);
                        recording.alloc(
                            self.id,
                            DevicePtr::new(block.addr),
                            block.requested(),
                            on,
                        )?;
                    }
                }
            }
            write(recording)
        })
    }

    #[cold]
    pub fn alloc_watched(&self, site: &Site, request: Request) -> Result<DevicePtr> {
        // First, or the new block would be among those that were already live.
        self.recorded(|_| Ok(()));
        let checker = self.checker();
        let room = request.size + self.guard_bytes;
        let shape = Shape { requested: request.size, ..self.shape(room) };
        let ptr = self.alloc_at(site, request, shape)?;
        if let Some(checker) = checker {
            checker.arm(self, site, ptr, request.size);
        }
        self.recorded(|recording| {
            let on = recording.stream_at(Some(site));
            recording.alloc(self.id, ptr, request.size, on)
        });
        Ok(ptr)
    }

    /// Frees a block on `site`, or with none, an idle block.
    #[cold]
    pub fn free_watched(&self, site: Option<&Site>, ptr: DevicePtr) -> Result<()> {
        self.locate_start(ptr, site.map(Site::home))?;
        let traced = self.recorded(|recording| Ok(recording.take(self.id, ptr))).flatten();
        let free = || site.map_or_else(|| self.free_unused(ptr), |site| self.free_at(site, ptr));
        let freed = match self.checker() {
            Some(checker) => checker.free(self, site, ptr, free),
            None => free(),
        };
        if let Some(block) = traced {
            with_recording(|recording| {
                let on = recording.stream_at(site);
                match freed {
                    Ok(()) => recording.free(block, on)?,
                    Err(_) => recording.restore(self.id, ptr, block),
                }
                Ok(())
            });
        }
        if freed.is_ok() && self.passes_through {
            self.return_to_driver(site).unwrap_or_else(|error| self.link.reports.keep(error));
        }
        freed
    }

    #[cold]
    pub fn use_watched(&self, site: &Site, base: DevicePtr) {
        self.recorded(|recording| {
            let on = recording.stream_at(Some(site));
            recording.declare_use(self.id, base, on)
        });
    }

    /// Waits for the frees so far and hands their blocks to the driver, so that a sanitizer sees
    /// any later use. While that could end a capture, they stay for a later free.
    fn return_to_driver(&self, site: Option<&Site>) -> Result<()> {
        if site.is_some_and(Site::is_capturing) || self.timelines.may_be_capturing(&self.link) {
            return Ok(());
        }
        self.heap.lock().counts.host_waits += 1;
        self.wait_for_frees(true, &mut false)?;
        self.trim(0, true).map(drop)
    }
}
