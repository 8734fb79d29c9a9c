//! Hints, and the warnings for those that were ignored.

use std::fmt;

use super::host_page;
use super::types::{Advice, Destination, MemoryKind};

/// Advice or a prefetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Hint {
    /// Advice with these flags.
    Advice(Advice),
    /// A prefetch in this direction.
    Prefetch(Destination),
}

/// Why a hint was ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The memory is of this other kind, or is unknown to the driver.
    NotShared(Option<MemoryKind>),
    /// The vendor's interface has no such hint.
    Backend,
    /// The device lacks the named capability.
    Device(&'static str),
    /// Each page of the range also holds other blocks, which the advice would reach.
    SharedPage,
    /// The queue is capturing a graph.
    Capturing,
}

/// An adapter-specific warning: a hint that had no effect. Its text says what to do instead.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Warning {
    /// The back end's name.
    pub backend: String,
    /// Why the hint was ignored.
    pub reason: Reason,
    /// The prefetch, or those flags of the advice that were not applied.
    pub ignored: Hint,
}

impl fmt::Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Advice(advice) => {
                f.write_str("the advice ").and_then(|()| bitflags::parser::to_writer(advice, f))
            }
            Self::Prefetch(Destination::Device) => f.write_str("a prefetch to the device"),
            Self::Prefetch(Destination::Host) => f.write_str("a prefetch to the host"),
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHARE: &str = "allocate from a pool of shared memory, or leave the hint out";
        const COPY: &str = "leave it out, or use device memory and copy explicitly";
        write!(f, "{} ignored {}: ", self.backend, self.ignored)?;
        match self.reason {
            Reason::NotShared(Some(kind)) => write!(f, "this is {kind} memory; {SHARE}"),
            Reason::NotShared(None) => write!(f, "the driver does not know this memory; {SHARE}"),
            Reason::Backend => write!(f, "the back end has no such hint; {COPY}"),
            Reason::Device(capability) => write!(f, "the device lacks {capability}; {COPY}"),
            Reason::SharedPage => write!(
                f,
                "its pages also hold other blocks; give the pool an alignment of {} bytes",
                host_page()
            ),
            Reason::Capturing => f.write_str("a graph is being captured; give the hint outside it"),
        }
    }
}

impl std::error::Error for Warning {}
