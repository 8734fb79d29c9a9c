//! Fences on all work of a device, for frees that name no queue or have undeclared uses.

use std::thread::JoinHandle;

use super::fence::Fence;
use super::marks::Signal;
use super::timeline::{Source, Timeline};
use super::timelines::Timelines;
use crate::backend::Link;
use crate::base::{
    DriverError, DriverErrorKind, DriverResult, Misuse, Result, device_events_allowed,
    expects_unannounced_captures,
};
use crate::sync::{Arc, AtomicBool, Mutex, Ordering, wait_until};

/// Stands in for device-wide events where the driver has none, by synchronising on a thread.
#[derive(Default)]
pub(super) struct Sweeper {
    /// Both change only under the device-wide timeline's lock.
    running: Arc<AtomicBool>,
    wanted: Arc<AtomicBool>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Sweeper {
    fn request(&self, whole: &Arc<Timeline>) -> DriverResult<()> {
        self.wanted.store(true, Ordering::SeqCst);
        if self.running.load(Ordering::SeqCst) {
            return Ok(());
        }
        let (whole, running, wanted) = (whole.clone(), self.running.clone(), self.wanted.clone());
        let sweep = move || {
            loop {
                let state = whole.state.lock();
                if whole.link.is_capturing() || !wanted.swap(false, Ordering::SeqCst) {
                    running.store(false, Ordering::SeqCst);
                    break drop(state);
                }
                let epoch = whole.advance();
                drop(state);
                if whole.link.note(whole.link.call().synchronize()).is_some() {
                    whole.complete(epoch);
                }
            }
        };
        let thread =
            std::thread::Builder::new().name("streampool-sweep".into()).spawn(sweep).map_err(
                |e| DriverError::new(DriverErrorKind::Other, "pthread_create", 0, e.to_string()),
            )?;
        let mut threads = self.threads.lock();
        threads.retain(|thread| !thread.is_finished());
        threads.push(thread);
        self.running.store(true, Ordering::SeqCst);
        Ok(())
    }

    /// Blocks while the thread may be inside the driver.
    pub fn wait(&self) {
        wait_until(|| !self.running.load(Ordering::SeqCst));
    }
}

impl Timelines {
    /// Waits for the device's sweeping threads to end, so that none outlives the platform with a
    /// reference to the driver.
    pub fn join_sweeper(&self, link: &Link) {
        let threads = std::mem::take(&mut *self.devices[link.ordinal].sweeper.threads.lock());
        for thread in threads {
            if thread.thread().id() != std::thread::current().id() {
                // A panic there has already been printed.
                drop(thread.join());
            }
        }
    }

    /// A fence for all work now on the device.
    ///
    /// A device-wide event ends any capture in error, so during an announced capture the fence
    /// stays open until that ends.
    pub fn fence_device(&self, link: &Link) -> DriverResult<Fence> {
        let whole = self.whole(link);
        let sweeper = &self.devices[link.ordinal].sweeper;
        let mut state = whole.state.lock();
        if link.is_capturing() {
            sweeper.wanted.store(true, Ordering::SeqCst);
            return Ok(whole.open());
        }
        // SAFETY: the marks own the event.
        let record =
            |event| Ok(device_events_allowed() && unsafe { link.call().record_device(event) }?);
        match whole.close_with(&mut state, true, record)? {
            Some(fence) => {
                sweeper.wanted.store(false, Ordering::SeqCst);
                Ok(fence)
            }
            None => sweeper.request(whole).map(|()| whole.closed()),
        }
    }

    /// Whether owners' frees must wait for somebody to synchronise the device, as they do on their
    /// own allocators, because a fence could end a capture that nobody will tell us the end of.
    pub fn withholds_fences(&self, link: &Link) -> bool {
        expects_unannounced_captures() || link.unannounced.load(Ordering::SeqCst) != 0
    }

    /// Destroys the device's events, but for those that have yet to finish.
    pub fn destroy_events(&self, link: &Link) {
        for timeline in self.all().filter(|timeline| timeline.link.ordinal == link.ordinal) {
            let marks = &mut timeline.state.lock().marks;
            marks.forget(timeline.completed());
            marks.destroy_spare();
        }
    }

    /// Whether the device is known to have no work, with no wait and no risk to a capture.
    pub fn is_device_idle(&self, link: &Arc<Link>) -> bool {
        // Even on an idle device, an event takes some microseconds to finish.
        const QUERIES: usize = 64;
        let ask = || {
            let signal = Signal::new(link)?;
            // SAFETY: the event is ours.
            if !unsafe { link.call().record_device(signal.raw) }? {
                return Ok(false);
            }
            (0..QUERIES).try_fold(false, |done, _| Ok(done || signal.is_complete()?))
        };
        device_events_allowed() && !self.withholds_fences(link) && link.note(ask()) == Some(true)
    }

    /// Gives a device-wide `fence` an event that stays put, unless a capture may be in progress.
    pub(super) fn fence_device_late(&self, fence: Fence) {
        let whole = self.get(fence.slot);
        if !self.has_event(fence)
            && !whole.link.is_capturing()
            && !self.withholds_fences(&whole.link)
        {
            whole.link.note(self.fence_device(&whole.link));
        }
        whole.state.lock().marks.seal();
    }

    /// A fence for all work now on the device, left open because a capture is in progress.
    pub fn defer_device_fence(&self, link: &Link) -> Fence {
        let whole = self.whole(link);
        let _state = whole.state.lock();
        self.devices[link.ordinal].sweeper.wanted.store(true, Ordering::SeqCst);
        whole.open()
    }

    /// Records a device-wide fence that a capture put off, if no capture can be in progress.
    pub fn resume_device_fence(&self, link: &Link) {
        let device = &self.devices[link.ordinal];
        // Under the lock, or a free that has just seen the capture could ask too late.
        let state = self.whole(link).state.lock();
        let wanted = device.sweeper.wanted.load(Ordering::SeqCst);
        drop(state);
        if wanted && !self.may_be_capturing(link) {
            link.note(self.fence_device(link));
        }
    }

    /// Blocks until the device is idle, which completes every fence but those of graphs, and of
    /// owners whose memory a busy peer can reach.
    pub fn synchronize(&self, link: &Link) -> Result<()> {
        let no_capture =
            link.forbid_captures().ok_or(Misuse::Capturing("synchronise the device"))?;
        self.close_owners(link);
        let ending = |timeline: &Timeline| match timeline.state.lock().source {
            Source::Graph | Source::Follows(_) | Source::Owner => None,
            Source::Retired | Source::Bare => Some(timeline.closed()),
            _ => Some(timeline.fence(timeline.advance())),
        };
        let fences: Vec<_> = self.on_device(link).filter_map(|timeline| ending(timeline)).collect();
        let captures = self.open_captures(link);
        link.call().synchronize()?;
        drop(no_capture);
        // The driver refuses to wait for a device with a capture in progress.
        self.note_ended(link, &captures);
        for fence in fences {
            self.get(fence.slot).complete(fence.epoch);
        }
        // Those of other devices too, of which this one may be a peer.
        for owner in self.all().filter(|timeline| timeline.is_owner()) {
            self.settle_owner(owner, |leader| self.is_complete(leader));
        }
        for timeline in self.on_device(link).filter(|timeline| timeline.is_graph()) {
            self.poll(timeline.closed(), false);
        }
        Ok(())
    }
}
