//! Advice and prefetching.

use super::device::Device;
use super::event::Event;
use super::on::On;
use super::platform::Platform;
use crate::base::{Advice, Destination, DevicePtr, Hint, Misuse, Result, Warning};
use crate::hint::{HintPlan, WarningHandler, Warnings};
use crate::sync::Arc;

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
        self.link().enter(|| self.give_hint(on, ptr, len, hint, wait))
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
        let plan = HintPlan::new(
            link,
            block.as_ref().map(|it| &it.target),
            ptr.addr()..ptr.addr() + len,
            hint,
            capturing,
        );
        let warning = plan.ignored.map(|(hint, reason)| Warning {
            backend: self.platform().name().to_owned(),
            reason,
            ignored: hint,
        });
        warning.iter().try_for_each(|warning| self.state().warnings.tolerate(warning))?;

        wait.iter().try_for_each(|event| on.wait(event))?;
        let event = match (plan.applied, block) {
            (Some((hint, range)), Some(block)) => {
                // Noted first, since a call that fails may have applied some of the flags.
                block.target.note_hint(link, hint, None)?;
                link.apply(on.handle()?.1, range, hint)?;
                let event = on.record()?;
                block.target.note_hint(link, hint, event.fence()).map(|()| event)?
            }
            _ => on.record()?,
        };
        warning.iter().for_each(|warning| self.state().warnings.tell(warning));
        Ok(Hinted { event, warning })
    }
}

impl Platform {
    fn warnings(&self) -> impl Iterator<Item = &Warnings> {
        let usable = self.0.devices.iter().filter(|device| !device.link.is_forked());
        usable.map(|device| &device.warnings)
    }

    /// Sends warnings to `handler` as well as to `log`. It runs with no pool lock held.
    ///
    /// Every call returns its own warning, but these two hear of each flag or direction only once
    /// for each reason and device. A new handler hears of them afresh.
    pub fn on_warning(&self, handler: impl Fn(&Warning) + Send + Sync + 'static) {
        let handler: WarningHandler = Arc::new(handler);
        self.warnings().for_each(|warnings| warnings.set_handler(handler.clone()));
    }

    /// Whether a hint that would give a warning fails instead, with
    /// [`Error::AdapterSpecific`](crate::Error::AdapterSpecific),
    /// and does nothing. The default is `strict` in `STREAMPOOL`, or else `false`.
    pub fn set_strict(&self, strict: bool) {
        self.warnings().for_each(|warnings| warnings.set_strict(strict));
    }
}
