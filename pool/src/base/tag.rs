//! Tags, and the one that each thread allocates under.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use super::fork::{Diversion, PerProcess, is_diverted};

/// A name for a group of blocks. The empty name stands for those that have no tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tag(&'static str);

/// Each name is kept once, and for good.
static NAMES: PerProcess<Mutex<BTreeSet<&'static str>>> = PerProcess::new();

thread_local! {
    /// The tags that the thread is under, innermost last. The fast paths know nothing of tags, so
    /// they are shut meanwhile.
    static ENTERED: RefCell<Vec<(Tag, Diversion)>> = const { RefCell::new(Vec::new()) };
}

impl Tag {
    pub const NONE: Self = Self("");

    pub fn name(self) -> &'static str {
        self.0
    }

    /// The tag of the calling thread's new blocks.
    #[inline]
    pub fn current() -> Self {
        let innermost = |entered: &RefCell<Vec<(Tag, Diversion)>>| {
            entered.borrow().last().filter(|(_, it)| it.is_in_force()).map(|&(tag, _)| tag)
        };
        is_diverted().then(|| ENTERED.try_with(innermost).ok()?).flatten().unwrap_or(Self::NONE)
    }
}

/// Puts the calling thread under a tag, until [`pop_tag`].
pub fn push_tag(name: &str) {
    let mut names = NAMES.get().lock().unwrap_or_else(PoisonError::into_inner);
    let name = names.get(name).copied().unwrap_or_else(|| String::from(name).leak());
    names.insert(name);
    // A thread that is ending has no more use for a tag.
    _ = ENTERED.try_with(|entered| entered.borrow_mut().push((Tag(name), Diversion::new())));
}

/// Ends the calling thread's innermost tag, and says whether it had one.
pub fn pop_tag() -> bool {
    ENTERED.try_with(|entered| entered.borrow_mut().pop().is_some()).unwrap_or(false)
}

/// Whether any thread has ever been under this tag.
pub fn is_known_tag(name: &str) -> bool {
    name.is_empty() || NAMES.get().lock().unwrap_or_else(PoisonError::into_inner).contains(name)
}
