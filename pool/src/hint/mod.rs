//! Advice and prefetching: which hints reach the driver, and which become warnings.

mod flags;
mod warning;

use std::ops::Range;

pub(crate) use warning::Warnings;
pub use warning::{Hint, Reason, Warning};

use crate::backend::{DriverResult, Hints, Lack, RawQueue};
use crate::link::{Link, count_call};
use crate::pool::Located;
use crate::sync::OnceLock;
use crate::{Advice, Destination, Device, DevicePtr, Event, MemoryKind, Misuse, On, Result};

/// What advice or a prefetch came to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Hinted {
    /// Finishes after the wait list and the hint, even one that was ignored.
    pub event: Event,
    /// What was ignored, if anything.
    pub warning: Option<Warning>,
}

impl Device {
    /// Advises the driver about `len` bytes of shared memory, a pool's or anyone's, after making
    /// the queue wait for `wait`. Most drivers apply advice at once, and some in queue order.
    ///
    /// Flags that cannot be applied give a [`Warning`], and the others still are. Those that clear
    /// come first, so [`Advice::DEFAULT`] with others leaves only those. A pool's block loses its
    /// advice when it is freed.
    ///
    /// # Safety
    ///
    /// The memory is not freed during the call, nor, unless it is a pool's, before the event.
    pub unsafe fn advise<'a>(
        &self,
        on: impl Into<On<'a>>,
        ptr: DevicePtr,
        len: usize,
        advice: Advice,
        wait: &[Event],
    ) -> Result<Hinted> {
        self.hint(on.into(), ptr, len, Hint::Advice(advice), wait)
    }

    /// Enqueues moving `len` bytes of shared memory, a pool's or anyone's, after making the queue
    /// wait for `wait`. If they cannot be moved, that gives a [`Warning`].
    ///
    /// # Safety
    ///
    /// As for [`advise`](Self::advise).
    pub unsafe fn prefetch<'a>(
        &self,
        on: impl Into<On<'a>>,
        ptr: DevicePtr,
        len: usize,
        to: Destination,
        wait: &[Event],
    ) -> Result<Hinted> {
        self.hint(on.into(), ptr, len, Hint::Prefetch(to), wait)
    }

    pub(crate) fn hint(
        &self,
        on: On,
        ptr: DevicePtr,
        len: usize,
        hint: Hint,
        wait: &[Event],
    ) -> Result<Hinted> {
        self.link().delivering(|| self.give_hint(on, ptr, len, hint, wait))
    }

    /// Every refusal comes before the first change, so a call that is refused does nothing.
    fn give_hint(
        &self,
        on: On,
        ptr: DevicePtr,
        len: usize,
        hint: Hint,
        wait: &[Event],
    ) -> Result<Hinted> {
        let link = self.link();
        let Some(device) = on.device() else {
            return self.give_hint(On::queue(&self.create_queue()?), ptr, len, hint, wait);
        };
        link.check_device(device.link())?;
        wait.iter().try_for_each(|event| link.check_platform(event.device().link()))?;
        if let Hint::Advice(advice) = hint {
            advice.check()?;
        }
        if len == 0 {
            return Err(Misuse::EmptyRange.into());
        }
        let block = self.locate(ptr)?;
        block.iter().try_for_each(|block| block.check_range(ptr, len))?;
        // Memory that the driver does not know still ends with the address space.
        Misuse::check_range(0, len, usize::MAX - ptr.addr())?;

        // Waiting for an event of a capture brings the queue into it.
        let capturing =
            on.site(self.timelines(), link)?.is_capturing() || wait.iter().any(Event::is_captured);
        let plan = Plan::new(link, block.as_ref(), ptr.addr()..ptr.addr() + len, hint, capturing);
        let warning = plan.ignored.map(|(hint, reason)| Warning::new(self, hint, reason));
        warning.iter().try_for_each(|warning| self.state().warnings.tolerate(warning))?;

        wait.iter().try_for_each(|event| on.wait(event))?;
        let event = match (plan.applied, block) {
            (Some((hint, range)), Some(block)) => {
                // Noted first, since a call that fails may have applied some of the flags.
                block.note_hint(link, hint, None)?;
                link.apply(on.handle()?.1, range, hint)?;
                let event = on.record()?;
                block.note_hint(link, hint, event.fence()).map(|()| event)?
            }
            _ => on.record()?,
        };
        warning.iter().for_each(|warning| self.state().warnings.tell(warning));
        Ok(Hinted { event, warning })
    }
}

/// A hint, split into what the driver gets and what it does not.
struct Plan {
    applied: Option<(Hint, Range<usize>)>,
    ignored: Option<(Hint, Reason)>,
}

impl Plan {
    fn new(
        link: &Link,
        block: Option<&Located>,
        range: Range<usize>,
        hint: Hint,
        capturing: bool,
    ) -> Self {
        let ignore = |reason| Self { applied: None, ignored: Some((hint, reason)) };
        if hint == Hint::Advice(Advice::empty()) {
            return Self { applied: None, ignored: None };
        }
        let Some(block) = block.filter(|block| block.kind == MemoryKind::Shared) else {
            return ignore(Reason::NotShared(block.map(|block| block.kind)));
        };
        let Some(hints) = link.driver.hints() else { return ignore(Reason::Backend) };
        let (applied, ignored, range) = match hint {
            Hint::Prefetch(to) => match hints.lacks_prefetch(to) {
                Some(lack) => return ignore(lack.into()),
                None => (hint, None, range),
            },
            Hint::Advice(advice) => match advice.split(hints) {
                (applied, Some((_, lack))) if applied.is_empty() => return ignore(lack.into()),
                (applied, lacking) => {
                    let ignored = lacking.map(|(flags, lack)| (Hint::Advice(flags), lack.into()));
                    (Hint::Advice(applied), ignored, block.own_pages(range))
                }
            },
        };
        match () {
            () if capturing => ignore(Reason::Capturing),
            () if range.is_empty() => ignore(Reason::SharedPage),
            () => Self { applied: Some((applied, range)), ignored },
        }
    }
}

impl From<Lack> for Reason {
    fn from(lack: Lack) -> Self {
        match lack {
            Lack::Backend => Self::Backend,
            Lack::Device(capability) => Self::Device(capability),
        }
    }
}

impl Link {
    /// Gives the driver a hint that it has, about shared memory, on a live queue of this device.
    pub(crate) fn apply(&self, raw: RawQueue, range: Range<usize>, hint: Hint) -> DriverResult<()> {
        let call = || -> &dyn Hints {
            count_call();
            self.driver.hints().expect("the driver has the hint")
        };
        let (ptr, len) = (DevicePtr::new(range.start), range.len());
        match hint {
            // SAFETY: callers have checked the queue, the range and the hint.
            Hint::Prefetch(to) => unsafe { call().prefetch(raw, ptr, len, to) },
            Hint::Advice(advice) => {
                // SAFETY: as above.
                advice.steps().try_for_each(|flag| unsafe { call().advise(raw, ptr, len, flag) })
            }
        }
    }

    /// The alignment that gives each block of shared memory its own advice, if there is any advice.
    pub(crate) fn advice_unit(&self) -> Option<usize> {
        let (resets, _) = Advice::DEFAULT.split(self.driver.hints()?);
        (!resets.is_empty()).then(host_page)
    }
}

/// Drivers round the range of advice out to this.
pub(crate) fn host_page() -> usize {
    static SIZE: OnceLock<usize> = OnceLock::new();
    // SAFETY: the call has no conditions, and cannot fail for this name.
    *SIZE.get_or_init(|| unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize)
}
