//! What the checker reports.

use std::fmt;

/// Which rule was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ViolationKind {
    /// Two live blocks share physical bytes, or work reached a block that is not its own.
    Overlap,
    /// Memory was reused with nothing to order that after its last use.
    Race,
    /// An address was not mapped, not granted to the device, or not in a live block.
    BadAccess,
    /// Memory was unmapped, released or freed while something could still touch it.
    EarlyRelease,
    /// A queue, event, page, slab or block did not exist, or no longer did.
    DeadHandle,
    /// A call's arguments broke the driver's rules.
    BadCall,
    /// A graph capture was invalidated, or one of its events was used outside it.
    Capture,
    /// A driver that overcommits was asked for more than it has.
    Overcommit,
    /// A thread blocked behind its own hold.
    Deadlock,
    /// Something was left at the end.
    Leak,
}

/// A broken rule.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// Which rule.
    pub kind: ViolationKind,
    /// What happened. For a race, both uses, each with its queue, and its source line unless it
    /// was a driver call such as a fill.
    pub message: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

// Tests see this through `unwrap`, where escaped text is hard to read.
impl fmt::Debug for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Violation {}
