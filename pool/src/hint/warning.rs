//! Hints that were ignored, and who hears of them.

use std::fmt;

use hashbrown::HashSet;

use crate::settings::strict_by_default;
use crate::sync::{Arc, Lock};
use crate::{Advice, Destination, Device, Error, MemoryKind, Platform, Result};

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

impl Warning {
    pub(super) fn new(device: &Device, ignored: Hint, reason: Reason) -> Self {
        Self { backend: device.platform().name().to_owned(), reason, ignored }
    }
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
                super::host_page()
            ),
            Reason::Capturing => f.write_str("a graph is being captured; give the hint outside it"),
        }
    }
}

impl std::error::Error for Warning {}

type Handler = Arc<dyn Fn(&Warning) + Send + Sync>;

/// What becomes of one device's warnings.
#[derive(Default)]
pub(crate) struct Warnings(Lock<State>);

#[derive(Default)]
struct State {
    strict: Option<bool>,
    handler: Option<Handler>,
    /// By single flag, so that there are few however flags are combined.
    told: HashSet<(Reason, Hint)>,
}

impl Warnings {
    /// Fails if warnings are errors.
    pub(super) fn tolerate(&self, warning: &Warning) -> Result<()> {
        let strict = self.0.lock().strict;
        match strict.map_or_else(strict_by_default, Ok)? {
            true => Err(Error::AdapterSpecific(Box::new(warning.clone()))),
            false => Ok(()),
        }
    }

    /// Passes on a warning that says something new. Call it with no lock held.
    pub(super) fn tell(&self, warning: &Warning) {
        let mut state = self.0.lock();
        let before = state.told.len();
        match warning.ignored {
            Hint::Advice(advice) => {
                state.told.extend(advice.iter().map(|flag| (warning.reason, Hint::Advice(flag))));
            }
            prefetch => _ = state.told.insert((warning.reason, prefetch)),
        }
        if state.told.len() > before {
            let handler = state.handler.clone();
            drop(state);
            log::warn!(target: "streampool", "{warning}");
            handler.inspect(|handler| handler(warning));
        }
    }
}

impl Platform {
    fn warnings(&self) -> impl Iterator<Item = &Lock<State>> {
        let usable = self.0.devices.iter().filter(|device| !device.link.is_forked());
        usable.map(|device| &device.warnings.0)
    }

    /// Sends warnings to `handler` as well as to `log`. It runs with no pool lock held.
    ///
    /// Every call returns its own warning, but these two hear of each flag or direction only once
    /// for each reason and device. A new handler hears of them afresh.
    pub fn on_warning(&self, handler: impl Fn(&Warning) + Send + Sync + 'static) {
        let handler: Handler = Arc::new(handler);
        for state in self.warnings() {
            let mut state = state.lock();
            state.told.clear();
            let previous = state.handler.replace(handler.clone());
            // Dropping it runs the user's code.
            drop((state, previous));
        }
    }

    /// Whether a hint that would give a warning fails instead, with [`Error::AdapterSpecific`],
    /// and does nothing. The default is `strict` in `STREAMPOOL`, or else `false`.
    pub fn set_strict(&self, strict: bool) {
        self.warnings().for_each(|state| state.lock().strict = Some(strict));
    }
}
