//! The general path while calls are diverted: recording, checking and passing through.

use std::ops::Range;

use super::checked::Checker;
use super::origin::native_line;
use super::recording::{Recording, with_recording};
use crate::base::{Attribution, DevicePtr, Library, Line, Result, Tag};
use crate::cache::Shape;
use crate::order::Site;
use crate::pool::{Core, Request};

impl Core {
    pub(super) fn checker(&self) -> Option<&Checker> {
        (self.watcher.as_deref()? as &dyn std::any::Any).downcast_ref()
    }

    /// The pool's name in traces and messages, such as `cuda:0/device/1`.
    pub fn name(&self) -> String {
        let plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
        let platform = self.link.reports.platform.replace(|c| !plain(c), "_");
        format!("{platform}:{}/{}/{}", self.link.ordinal, self.kind, self.id.get())
    }

    /// The line of this call: the interpreter's, or else the native stack if that was asked for.
    fn line(&self) -> Option<Line> {
        match self.stacks {
            Some(true) => Line::current().or_else(native_line),
            Some(false) => None,
            None => Line::current(),
        }
    }

    fn tag_at(&self, addr: usize) -> Tag {
        self.heap().spaces.tag_at(addr)
    }

    /// Attributes a new block to its native stack, if that was asked for. Returns its line.
    pub fn take_stack(&self, site: &Site, ptr: DevicePtr) -> Option<Line> {
        let line = (self.stacks == Some(true)).then(|| self.line()).flatten();
        line.inspect(|_| {
            self.attribute(ptr, Some(site.home()), Attribution::new(Library::Native, line))
        })
    }

    /// Runs `write` on the recording, which then has this pool's live blocks.
    fn recorded<T>(&self, write: impl FnOnce(&mut Recording) -> Result<T>) -> Option<T> {
        with_recording(|recording| {
            if recording.meet(self.id, || self.name()) {
                for lane in self.lanes.all() {
                    let live: Vec<_> =
                        lane.open().live().filter(|it| it.size > 0).copied().collect();
                    for block in live {
                        let on = recording.stream(&lane.timeline, None);
                        recording.alloc(
                            self.id,
                            DevicePtr::new(block.addr),
                            block.requested(),
                            on,
                            (
                                block.attribution().and_then(Attribution::line),
                                self.tag_at(block.addr),
                            ),
                        )?;
                    }
                }
            }
            write(recording)
        })
    }

    /// Runs an allocation of `size` bytes on `site`, and writes its row if there is a recording.
    pub fn recording_alloc(
        &self,
        site: &Site,
        size: usize,
        alloc: impl FnOnce() -> Result<Option<Range<usize>>>,
    ) -> Result<Option<Range<usize>>> {
        // First, or the new block would be among those that were already live.
        self.recorded(|_| Ok(()));
        let Some(block) = alloc()? else { return Ok(None) };
        let line = self.take_stack(site, DevicePtr::new(block.start));
        self.recorded(|recording| {
            let on = recording.stream(site.home(), site.raw.map(|raw| raw.0));
            let who = (line.or_else(|| self.line()), self.tag_at(block.start));
            recording.alloc(self.id, DevicePtr::new(block.start), size, on, who)
        });
        Ok(Some(block))
    }

    #[cold]
    pub fn alloc_watched(&self, site: &Site, request: Request) -> Result<DevicePtr> {
        let shape =
            Shape { requested: request.size, ..self.shape(request.size + self.guard_bytes) };
        let block = self.recording_alloc(site, request.size, || {
            let ptr = self.alloc_at(site, request, shape)?;
            self.checker().inspect(|checker| checker.arm(self, site, ptr, request.size));
            Ok(Some(ptr.addr()..ptr.addr() + request.size))
        });
        Ok(DevicePtr::new(block?.expect("it was allocated").start))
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

    /// A trace has a change of a growable block's pages as its free, and an allocation.
    #[cold]
    pub fn resize_watched(&self, site: &Site, ptr: DevicePtr, size: usize) -> Result<()> {
        self.recorded(|_| Ok(()));
        if self.resize(site, ptr, size)? {
            let line = self.line();
            self.recorded(|recording| {
                let on = recording.stream_at(Some(site));
                recording.take(self.id, ptr).map_or(Ok(()), |block| recording.free(block, on))?;
                let who = (line, self.tag_at(ptr.addr()));
                if size > 0 { recording.alloc(self.id, ptr, size, on, who) } else { Ok(()) }
            });
        }
        Ok(())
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
        self.heap().counts.host_waits += 1;
        self.wait_for_frees(true, &mut false)?;
        self.trim(0, true).map(drop)
    }
}
