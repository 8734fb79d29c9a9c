//! Which advice flags a driver has.

use crate::backend::{Hints, Lack};
use crate::base::Advice;

impl Advice {
    /// The flags that the driver has, with `DEFAULT` spelt out; and the others, with a reason.
    pub(super) fn split(self, hints: &dyn Hints) -> (Self, Option<(Self, Lack)>) {
        let (mut applied, mut ignored, mut why) = (Self::empty(), Self::empty(), Lack::Backend);
        for flag in self.iter() {
            let parts = if flag == Self::DEFAULT { Self::all().undoing() } else { flag };
            let had: Self = parts.iter().filter(|&p| hints.lacks_advice(p).is_none()).collect();
            applied |= had;
            if had.is_empty() {
                ignored |= flag;
                // The device's lack comes first, since another device could help with it.
                let mut lacks = parts.iter().filter_map(|part| hints.lacks_advice(part));
                why = lacks.find(|&lack| lack != Lack::Backend).unwrap_or(why);
            }
        }
        if let Some((displaced, lack)) = hints.lacks_together(applied) {
            (applied, ignored, why) = (applied - displaced, ignored | displaced, lack);
        }
        (applied, (!ignored.is_empty()).then_some((ignored, why)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{DriverResult, RawQueue};
    use crate::{Destination, DevicePtr};

    /// Has read-mostly advice, and would have a preferred location on a better device.
    struct Modest;

    // SAFETY: it is never given a hint.
    unsafe impl Hints for Modest {
        fn lacks_advice(&self, flag: Advice) -> Option<Lack> {
            match flag {
                Advice::SET_READ_MOSTLY | Advice::CLEAR_READ_MOSTLY => None,
                Advice::SET_PREFERRED_LOCATION => Some(Lack::Device("migration")),
                _ => Some(Lack::Backend),
            }
        }

        fn lacks_prefetch(&self, _: Destination) -> Option<Lack> {
            Some(Lack::Backend)
        }

        unsafe fn advise(
            &self,
            _: RawQueue,
            _: DevicePtr,
            _: usize,
            _: Advice,
        ) -> DriverResult<()> {
            unreachable!()
        }

        unsafe fn prefetch(
            &self,
            _: RawQueue,
            _: DevicePtr,
            _: usize,
            _: Destination,
        ) -> DriverResult<()> {
            unreachable!()
        }
    }

    #[test]
    fn the_default_is_what_the_driver_has_and_the_devices_lack_is_named() {
        let lacking = Advice::SET_PREFERRED_LOCATION | Advice::BIAS_UNCACHED;
        let expected = (Advice::CLEAR_READ_MOSTLY, Some((lacking, Lack::Device("migration"))));
        assert_eq!((Advice::DEFAULT | lacking).split(&Modest), expected);
    }
}
