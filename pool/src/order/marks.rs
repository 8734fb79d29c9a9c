//! The events that close one timeline's epochs, and their recycling.

use std::collections::VecDeque;

use crate::backend::{Link, RawEvent};
use crate::base::DriverResult;
use crate::sync::Arc;

/// Past this many marks a timeline looks for finished ones, then thins out the rest.
const MOST_MARKS: usize = 256;
const MOST_SPARE: usize = 32;

/// A driver event that we own.
pub(crate) struct Signal {
    pub raw: RawEvent,
    pub link: Arc<Link>,
}

impl Signal {
    pub fn new(link: &Arc<Link>) -> DriverResult<Arc<Self>> {
        Ok(Arc::new(Self { raw: link.call().create_event()?, link: link.clone() }))
    }

    pub fn is_complete(&self) -> DriverResult<bool> {
        // SAFETY: the event lives as long as `self`.
        unsafe { self.link.call().is_complete(self.raw) }
    }

    pub fn synchronize(&self) -> DriverResult<()> {
        // SAFETY: the event lives as long as `self`.
        unsafe { self.link.call().synchronize_event(self.raw) }
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        if !self.link.is_forked() {
            // SAFETY: this is the event's only owner.
            self.link.note(unsafe { self.link.call().destroy_event(self.raw) });
        }
    }
}

struct Mark {
    epoch: u64,
    signal: Arc<Signal>,
    /// Nobody has looked at it, so its event may be recorded again for a later epoch.
    movable: bool,
}

/// Marks that are not known to have finished, oldest first. A later one covers all before it.
#[derive(Default)]
pub(super) struct Marks {
    marks: VecDeque<Mark>,
    spare: Vec<Arc<Signal>>,
}

impl Marks {
    /// Closes `epoch` with an event that `record` records. Returns `false` if `record` does.
    #[inline]
    pub fn push(
        &mut self,
        link: &Arc<Link>,
        epoch: u64,
        movable: bool,
        record: impl FnOnce(RawEvent) -> DriverResult<bool>,
    ) -> DriverResult<bool> {
        if let Some(last) = self.marks.back_mut().filter(|last| last.movable) {
            let recorded = record(last.signal.raw)?;
            if recorded {
                (last.epoch, last.movable) = (epoch, movable);
            }
            return Ok(recorded);
        }
        let signal = self.spare.pop().map_or_else(|| Signal::new(link), Ok)?;
        let recorded = record(signal.raw);
        match recorded {
            Ok(true) => self.marks.push_back(Mark { epoch, signal, movable }),
            _ => self.spare.push(signal),
        }
        recorded
    }

    /// Stops the newest mark from moving, so that it can finish.
    pub fn seal(&mut self) {
        if let Some(last) = self.marks.back_mut() {
            last.movable = false;
        }
    }

    /// The earliest event that covers `epoch`, and the epoch that it closes.
    pub fn covering(&mut self, epoch: u64) -> Option<(Arc<Signal>, u64)> {
        let index = self.marks.partition_point(|mark| mark.epoch < epoch);
        let mark = self.marks.get_mut(index)?;
        mark.movable = false;
        Some((mark.signal.clone(), mark.epoch))
    }

    /// Asks the driver for the latest finished epoch, or 0.
    pub fn latest_finished(&mut self) -> DriverResult<u64> {
        self.seal();
        let (mut finished, mut pending) = (0, self.marks.len());
        // An idle queue takes one query and a stalled one two; the rest is a bisection.
        let mut guesses = [pending.saturating_sub(1), 0].into_iter();
        while finished < pending {
            let probe = guesses.next().unwrap_or((finished + pending) / 2);
            if self.marks[probe].signal.is_complete()? {
                finished = probe + 1;
            } else {
                pending = probe;
            }
        }
        Ok(finished.checked_sub(1).map_or(0, |last| self.marks[last].epoch))
    }

    /// Recycles the marks of epochs up to `completed`.
    pub fn forget(&mut self, completed: u64) {
        while let Some(mark) = self.marks.pop_front_if(|mark| mark.epoch <= completed) {
            if self.spare.len() < MOST_SPARE && Arc::strong_count(&mark.signal) == 1 {
                self.spare.push(mark.signal);
            }
        }
    }

    /// Destroys the events that wait to be used again.
    pub fn destroy_spare(&mut self) {
        self.spare.clear();
    }

    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.marks.len() >= MOST_MARKS && self.marks.len().is_multiple_of(MOST_MARKS)
    }

    /// Drops every second mark. Their fences then finish with the next one.
    pub fn thin(&mut self) {
        thin_out(&mut self.marks);
    }
}

/// Drops every second entry, and keeps the last.
pub(super) fn thin_out<T>(entries: &mut VecDeque<T>) {
    let mut from_end = entries.len();
    entries.retain(|_| {
        from_end -= 1;
        from_end.is_multiple_of(2)
    });
}
