//! Advice and prefetching: which hints reach the driver, and which become warnings.

mod flags;
mod target;
mod warnings;

use std::ops::Range;

pub(crate) use target::HintTarget;
pub(crate) use warnings::{WarningHandler, Warnings};

use crate::backend::{Lack, Link};
use crate::base::{Advice, Hint, MemoryKind, Reason, host_page};

/// A hint, split into what the driver gets and what it does not.
pub(crate) struct HintPlan {
    pub applied: Option<(Hint, Range<usize>)>,
    pub ignored: Option<(Hint, Reason)>,
}

impl HintPlan {
    pub fn new(
        link: &Link,
        block: Option<&HintTarget>,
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

/// The alignment that gives each block of shared memory its own advice, if there is any advice.
pub(crate) fn advice_unit(link: &Link) -> Option<usize> {
    let (resets, _) = Advice::DEFAULT.split(link.driver.hints()?);
    (!resets.is_empty()).then(host_page)
}
