//! Applying release thresholds after work that others synchronised with, behind our back.

use std::sync::Weak;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use super::core::Core;
use crate::base::PerProcess;
use crate::sync::{Arc, Mutex};

/// A pool must be unused for this long. Trimming one that is in use would only make it grow again.
const QUIET: Duration = Duration::from_millis(50);

/// A thread that trims a pool to its threshold whenever the program stops using it.
pub(crate) struct Trimmer {
    stop: Sender<()>,
    thread: JoinHandle<()>,
}

/// The pools that have one, which must end before the driver's own exit handlers run.
static TRIMMED: PerProcess<Mutex<Vec<Weak<Core>>>> = PerProcess::new();

extern "C" fn exiting() {
    let pools = std::mem::take(&mut *TRIMMED.get().lock());
    pools.iter().filter_map(Weak::upgrade).for_each(|core| core.stop_trimmer());
}

impl Core {
    /// Starts the thread, if the pool has a threshold and its work can finish unseen.
    pub fn start_trimmer(self: &Arc<Self>) -> std::io::Result<()> {
        if self.release_threshold == usize::MAX || self.link.driver.is_simulated() {
            return Ok(());
        }
        let (pool, (stop, stopped)) = (Arc::downgrade(self), channel());
        let watch = move || {
            let (mut seen, mut settled) = (None, true);
            while stopped.recv_timeout(QUIET) == Err(RecvTimeoutError::Timeout) {
                let Some(core) = pool.upgrade() else { break };
                let now = Some(core.lanes.sum());
                if std::mem::replace(&mut seen, now) != now {
                    settled = false;
                } else if !settled {
                    settled = core.trim_when_quiet();
                }
            }
        };
        let thread = std::thread::Builder::new().name("streampool-trim".into()).spawn(watch)?;
        *self.trimmer.lock() = Some(Trimmer { stop, thread });

        let mut trimmed = TRIMMED.get().lock();
        if trimmed.is_empty() {
            // SAFETY: the handler does not unwind.
            assert_eq!(unsafe { libc::atexit(exiting) }, 0, "no host memory for an exit handler");
        }
        trimmed.retain(|pool| pool.strong_count() > 0);
        trimmed.push(Arc::downgrade(self));
        Ok(())
    }

    /// Says whether there is no more to do until the pool is next used.
    fn trim_when_quiet(&self) -> bool {
        if self.broken.get().is_some() || self.heap().reserved() <= self.release_threshold {
            return true;
        }
        self.poll();
        self.flush();
        let pending = self.heap().spaces.pending();
        let finished = pending.bytes == pending.graph_owned;
        // Freeing a slab waits for the device, and would end a capture.
        let may_wait = finished && !self.timelines.may_be_capturing(&self.link);
        let trimmed = self.trim(self.release_threshold, may_wait);
        let done = trimmed.is_err() || may_wait && pending.bytes == 0;
        self.link.enter_drop(|| trimmed.map(drop));
        done
    }

    /// Waits for the thread to end, if there is one.
    pub fn stop_trimmer(&self) {
        let Some(Trimmer { stop, thread }) = self.trimmer.lock().take() else { return };
        drop(stop);
        if thread.thread().id() != std::thread::current().id() {
            // A panic there has already been printed.
            drop(thread.join());
        }
    }
}
