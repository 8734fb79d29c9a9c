//! A pool's settings, and their text form as in the `STREAMPOOL` environment variable.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};

use bytesize::ByteSize;

use super::error::{Error, Result};
use crate::sync::OnceLock;

const VARIABLE: &str = "STREAMPOOL";
const NAMES: &str = "alignment, backing, check, device_events, headroom, initial_size, late_fences, \
                     limit, passthrough, pending_budget, private_backing, record, release_threshold, \
                     shareable, slack, spill, strict, unannounced_captures and undeclared_uses";

/// What a pool's memory is made of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// Pages where the back end recommends them, and otherwise slabs.
    #[default]
    Auto,
    /// Physical pages that move to where they are needed, so that all free memory is usable.
    Pages,
    /// Plain driver allocations, for legacy IPC, RDMA registration and memory that cannot map.
    Slabs,
}

impl fmt::Display for Backing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Pages => "pages",
            Self::Slabs => "slabs",
        })
    }
}

impl FromStr for Backing {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = |backing: &Self| backing.to_string().eq_ignore_ascii_case(text);
        [Self::Auto, Self::Pages, Self::Slabs].into_iter().find(named).ok_or_else(|| {
            Error::setting("backing", format!("`{text}` is not auto, pages or slabs"))
        })
    }
}

/// `None` is the default. A size that can be turned off is then `usize::MAX`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Settings {
    pub limit: Option<usize>,
    pub initial_size: Option<usize>,
    pub release_threshold: Option<usize>,
    pub headroom: Option<usize>,
    pub pending_budget: Option<usize>,
    pub spill: Option<usize>,
    pub alignment: Option<usize>,
    pub backing: Option<Backing>,
    pub private_backing: Option<Backing>,
    pub slack: Option<Option<f64>>,
    pub late_fences: Option<bool>,
    pub undeclared_uses: Option<bool>,
    pub device_events: Option<bool>,
    pub unannounced_captures: Option<bool>,
    pub strict: Option<bool>,
    pub shareable: Option<bool>,
    pub check: Option<bool>,
    pub passthrough: Option<bool>,
    pub record: Option<PathBuf>,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        match std::env::var(VARIABLE) {
            Ok(text) => Self::default().with(&text).map_err(|error| match error {
                Error::Setting { name, reason } => {
                    Error::Setting { name, reason: format!("{reason} (in {VARIABLE})") }
                }
                other => other,
            }),
            Err(std::env::VarError::NotPresent) => Ok(Self::default()),
            Err(error) => Err(Error::setting(VARIABLE, error)),
        }
    }

    /// These settings, changed by a list such as `limit=8GiB,backing=slabs`.
    pub fn with(mut self, text: &str) -> Result<Self> {
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (name, value) =
                item.split_once('=').ok_or_else(|| Error::setting(item, "expected name=value"))?;
            self.set(name.trim(), value.trim())?;
        }
        self.check().map(|()| self)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let bad = |expected| Error::setting(name, format!("`{value}` is not {expected}"));
        let size = || {
            let bytes = value.parse::<ByteSize>().map_err(|_| bad("a size such as 8GiB"))?;
            Ok::<_, Error>(Some(bytes.as_u64() as usize))
        };
        let size_or_none = || if value == "none" { Ok(Some(usize::MAX)) } else { size() };
        let switch = || value.parse().map(Some).map_err(|_| bad("true or false"));
        match name {
            "limit" => self.limit = size_or_none()?,
            "initial_size" => self.initial_size = size()?,
            "release_threshold" => self.release_threshold = size_or_none()?,
            "headroom" => self.headroom = size()?,
            "pending_budget" => self.pending_budget = size_or_none()?,
            "spill" if value == "none" => self.spill = Some(0),
            "spill" => self.spill = size()?,
            "alignment" => self.alignment = size()?,
            "backing" => self.backing = Some(value.parse()?),
            "private_backing" => {
                let backing = value.parse().map_err(|_| bad("auto, pages or slabs"))?;
                self.private_backing = Some(backing);
            }
            "slack" if value == "auto" => self.slack = Some(None),
            "slack" => {
                let fraction = value.parse().map_err(|_| bad("auto or a fraction such as 0.1"))?;
                self.slack = Some(Some(fraction));
            }
            "late_fences" => self.late_fences = switch()?,
            "undeclared_uses" => self.undeclared_uses = switch()?,
            "device_events" => self.device_events = switch()?,
            "unannounced_captures" => self.unannounced_captures = switch()?,
            "shareable" => self.shareable = switch()?,
            "strict" => self.strict = switch()?,
            "check" => self.check = switch()?,
            "passthrough" => self.passthrough = switch()?,
            "record" if value.is_empty() => return Err(bad("a file's path")),
            "record" => self.record = Some(value.into()),
            _ => return Err(Error::setting(name, format!("unknown; the settings are {NAMES}"))),
        }
        Ok(())
    }

    /// These settings, with `defaults` for those that are not set.
    pub fn or(self, defaults: Self) -> Self {
        Self {
            limit: self.limit.or(defaults.limit),
            initial_size: self.initial_size.or(defaults.initial_size),
            release_threshold: self.release_threshold.or(defaults.release_threshold),
            headroom: self.headroom.or(defaults.headroom),
            pending_budget: self.pending_budget.or(defaults.pending_budget),
            spill: self.spill.or(defaults.spill),
            alignment: self.alignment.or(defaults.alignment),
            backing: self.backing.or(defaults.backing),
            private_backing: self.private_backing.or(defaults.private_backing),
            slack: self.slack.or(defaults.slack),
            late_fences: self.late_fences.or(defaults.late_fences),
            undeclared_uses: self.undeclared_uses.or(defaults.undeclared_uses),
            device_events: self.device_events.or(defaults.device_events),
            unannounced_captures: self.unannounced_captures.or(defaults.unannounced_captures),
            strict: self.strict.or(defaults.strict),
            shareable: self.shareable.or(defaults.shareable),
            check: self.check.or(defaults.check),
            passthrough: self.passthrough.or(defaults.passthrough),
            record: self.record.or(defaults.record),
        }
    }

    pub fn check(&self) -> Result<()> {
        if let Some(bytes) = self.alignment
            && !(bytes.is_power_of_two() && (16..=2 << 20).contains(&bytes))
        {
            let reason = format!("{bytes} is not a power of two from 16 B to 2 MiB");
            return Err(Error::setting("alignment", reason));
        }
        if let Some(Some(slack)) = self.slack
            && !(0.0..=1000.0).contains(&slack)
        {
            return Err(Error::setting("slack", format!("{slack} is not between 0 and 1000")));
        }
        if let (Some(initial), Some(limit)) = (self.initial_size, self.limit)
            && initial > limit
        {
            let reason = format!("{initial} bytes is more than the limit of {limit}");
            return Err(Error::setting("initial_size", reason));
        }
        Ok(())
    }
}

/// The variable as it was when the first queue was met. All queues must go by the same rules.
#[inline]
fn for_queues() -> Result<&'static Settings> {
    static SETTINGS: OnceLock<Result<Settings>> = OnceLock::new();
    SETTINGS.get_or_init(Settings::from_environment).as_ref().map_err(Error::clone)
}

/// Whether queues are fenced late unless their options say otherwise.
pub(crate) fn late_fences_allowed() -> Result<bool> {
    Ok(for_queues()?.late_fences.unwrap_or(true))
}

/// Whether a queue's frees may have undeclared uses. The variable overrides what was `asked` for.
#[inline]
pub(crate) fn has_undeclared_uses(asked: bool) -> Result<bool> {
    Ok(for_queues()?.undeclared_uses.unwrap_or(asked))
}

/// Whether the driver's device-wide events are used, where it has them.
pub(crate) fn device_events_allowed() -> bool {
    for_queues().is_ok_and(|settings| settings.device_events != Some(false))
}

static CAPTURES_EXPECTED: AtomicBool = AtomicBool::new(false);

/// Says that from now on, a graph capture that the pool knows nothing of may be open at any time.
pub fn expect_unannounced_captures() {
    CAPTURES_EXPECTED.store(true, Ordering::SeqCst);
}

/// Whether that has been said. The variable overrides it.
pub(crate) fn expects_unannounced_captures() -> bool {
    let set = for_queues().ok().and_then(|settings| settings.unannounced_captures);
    set.unwrap_or_else(|| CAPTURES_EXPECTED.load(Ordering::SeqCst))
}

static SHARING_PREFERRED: AtomicBool = AtomicBool::new(false);

/// Makes this process's later pools of device memory shareable, where their back end can share and
/// their settings do not say.
pub fn prefer_sharing() {
    SHARING_PREFERRED.store(true, Ordering::Relaxed);
}

pub(crate) fn is_sharing_preferred() -> bool {
    SHARING_PREFERRED.load(Ordering::Relaxed)
}

static LEGACY_IPC_EXPECTED: AtomicBool = AtomicBool::new(false);

/// Says that the blocks of later private pools may be given to the driver's legacy IPC, which
/// takes only slabs.
pub fn expect_legacy_ipc() {
    LEGACY_IPC_EXPECTED.store(true, Ordering::Relaxed);
}

pub(crate) fn expects_legacy_ipc() -> bool {
    LEGACY_IPC_EXPECTED.load(Ordering::Relaxed)
}

static PLAIN_COPIES_EXPECTED: AtomicBool = AtomicBool::new(false);

/// Says that a library may copy between devices with the driver's plain copy, which cannot reach
/// the pages of a device that is no peer.
pub fn expect_plain_copies() {
    PLAIN_COPIES_EXPECTED.store(true, Ordering::Relaxed);
}

pub(crate) fn expects_plain_copies() -> bool {
    PLAIN_COPIES_EXPECTED.load(Ordering::Relaxed)
}

/// Whether warnings are errors on platforms that have not been told.
pub(crate) fn strict_by_default() -> Result<bool> {
    static STRICT: OnceLock<Result<bool>> = OnceLock::new();
    STRICT.get_or_init(|| Ok(Settings::from_environment()?.strict.unwrap_or(false))).clone()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_sets_each_name() {
        let text = " limit = 8GiB, backing=Slabs,slack=0.1,,pending_budget=none,alignment=512";
        let expected = Settings {
            limit: Some(8 << 30),
            backing: Some(Backing::Slabs),
            slack: Some(Some(0.1)),
            pending_budget: Some(usize::MAX),
            alignment: Some(512),
            ..Settings::default()
        };
        assert_eq!(Settings::default().with(text).unwrap(), expected);
    }

    #[test]
    fn a_wrong_setting_is_named() {
        for (text, culprit) in [
            ("limt=1GiB", "limt"),
            ("limit", "limit"),
            ("limit=lots", "limit"),
            ("headroom=-1", "headroom"),
            ("backing=bricks", "backing"),
            ("slack=NaN", "slack"),
            ("slack=-0.1", "slack"),
            ("alignment=100", "alignment"),
            ("late_fences=maybe", "late_fences"),
            ("undeclared_uses=some", "undeclared_uses"),
            ("strict=1", "strict"),
            ("check=yes", "check"),
            ("record=", "record"),
            ("limit=1MiB,initial_size=2MiB", "initial_size"),
        ] {
            let error = Settings::default().with(text).unwrap_err();
            assert!(matches!(&error, Error::Setting { name, .. } if name == culprit), "{error}");
        }
    }
}
