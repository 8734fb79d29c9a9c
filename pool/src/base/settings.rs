//! A pool's settings, and their text form as in the `STREAMPOOL` environment variable.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};

use super::error::{Error, Result};
use super::spelling::{self, Read, Size, bound, bytes, bytes_or_none, fraction, size, switch};
use super::types::MemoryKind;
use crate::sync::OnceLock;

const VARIABLE: &str = "STREAMPOOL";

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

/// Makes `Settings` of a table. A line has a setting's name and type, the function that reads its
/// text, and, if it is not a pool's, why a builder refuses it.
macro_rules! settings {
    ($($name:ident: $type:ty = $read:ident $(, $elsewhere:ident)?;)*) => {
        /// `None` is the default. A size that can be turned off is then `usize::MAX`.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub(crate) struct Settings {
            $(pub $name: Option<$type>,)*
        }

        const NAMES: &[&str] = &[$(stringify!($name)),*];

        impl Settings {
            /// Returns `false` for an unknown name.
            fn set(&mut self, name: &str, value: Option<&str>) -> Result<bool> {
                match name {
                    $(stringify!($name) => {
                        // A switch's name alone turns it on.
                        let alone = (stringify!($read) == "switch").then_some("true");
                        self.$name = read(name, value.or(alone), $read)?;
                    })*
                    _ => return Ok(false),
                }
                Ok(true)
            }

            /// These settings, with `defaults` for those that are not set.
            pub fn or(self, defaults: Self) -> Self {
                Self { $($name: self.$name.or(defaults.$name),)* }
            }

            /// Fails if one is set that is not a pool's.
            pub fn check_for_pool(&self) -> Result<()> {
                $($(if self.$name.is_some() {
                    return Err(Error::setting(stringify!($name), $elsewhere));
                })?)*
                Ok(())
            }
        }
    };
}

settings! {
    alignment: usize = bytes;
    backing: Backing = backing;
    check: bool = switch;
    device_events: bool = switch, OF_PROCESS;
    headroom: Size = size;
    initial_size: Size = size;
    late_fences: bool = switch, OF_QUEUES;
    limit: Size = bound;
    passthrough: bool = switch;
    pending_budget: Size = bound;
    private_backing: Backing = backing;
    record: PathBuf = path, OF_RECORDING;
    release_threshold: Size = bound;
    shareable: bool = switch;
    slack: Option<f64> = fraction;
    spill: usize = bytes_or_none;
    stacks: bool = switch;
    strict: bool = switch, OF_PLATFORMS;
    top: bool = switch;
    unannounced_captures: bool = switch, OF_PROCESS;
    undeclared_uses: bool = switch, OF_QUEUES;
}

const OF_QUEUES: &str = "it belongs to queues; set it in their options or the environment";
const OF_PROCESS: &str = "it belongs to the process; set it in the environment";
const OF_PLATFORMS: &str = "it belongs to platforms; use `set_strict` or the environment";
const OF_RECORDING: &str = "it belongs to the process; use `start_recording` or the environment";

fn read<T>(name: &str, value: Option<&str>, read: fn(&str) -> Read<T>) -> Result<Option<T>> {
    let value = value.ok_or_else(|| Error::setting(name, "expected name=value"))?;
    match read(value) {
        Ok(read) => Ok(Some(read)),
        Err(_) if spelling::is_default(value) => Ok(None),
        Err(expected) => Err(Error::setting(name, format!("`{value}` is not {expected}"))),
    }
}

fn backing(text: &str) -> Read<Backing> {
    text.parse().map_err(|_| "auto, pages or slabs")
}

fn path(text: &str) -> Read<PathBuf> {
    if text.is_empty() || spelling::is_none(text) { Err("a file's path") } else { Ok(text.into()) }
}

/// The settings that may be percentages, in bytes.
pub(crate) struct Sizes {
    pub limit: Option<usize>,
    pub initial_size: Option<usize>,
    pub headroom: Option<usize>,
    pub release_threshold: Option<usize>,
    pub pending_budget: Option<usize>,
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
        for (typed, value) in spelling::items(text, NAMES) {
            if self.set(&spelling::name(typed), value)? {
                continue;
            }
            let reason = match value {
                None if typed.starts_with(|it: char| it.is_ascii_digit()) => {
                    "expected name=value; commas part settings, so a number cannot have one".into()
                }
                _ => format!("unknown; the settings are {}", NAMES.join(", ")),
            };
            return Err(Error::setting(typed, reason));
        }
        self.check().map(|()| self)
    }

    /// The sizes for a pool of `kind`, on a device with `total` bytes.
    pub fn sizes(&self, kind: MemoryKind, total: impl Fn() -> usize) -> Result<Sizes> {
        let bytes = |name, size: Option<Size>| size.map(|it| it.bytes(name, kind, &total));
        let sizes = Sizes {
            limit: bytes("limit", self.limit).transpose()?,
            initial_size: bytes("initial_size", self.initial_size).transpose()?,
            headroom: bytes("headroom", self.headroom).transpose()?,
            release_threshold: bytes("release_threshold", self.release_threshold).transpose()?,
            pending_budget: bytes("pending_budget", self.pending_budget).transpose()?,
        };
        let both = sizes.initial_size.zip(sizes.limit);
        both.map_or(Ok(()), |(initial, limit)| check_initial_size(initial, limit)).map(|()| sizes)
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
        match (self.initial_size, self.limit) {
            (Some(Size::Bytes(initial)), Some(Size::Bytes(limit))) => {
                check_initial_size(initial, limit)
            }
            _ => Ok(()),
        }
    }
}

fn check_initial_size(initial: usize, limit: usize) -> Result<()> {
    if initial > limit {
        let reason = format!("{initial} bytes is more than the limit of {limit}");
        return Err(Error::setting("initial_size", reason));
    }
    Ok(())
}

/// Fails if the `STREAMPOOL` variable is wrong, and does nothing that it says.
pub fn check_environment() -> Result<()> {
    Settings::from_environment().map(drop)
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
            limit: Some(Size::Bytes(8 << 30)),
            backing: Some(Backing::Slabs),
            slack: Some(Some(0.1)),
            pending_budget: Some(Size::Bytes(usize::MAX)),
            alignment: Some(512),
            ..Settings::default()
        };
        assert_eq!(Settings::default().with(text).unwrap(), expected);
    }

    #[test]
    fn other_spellings_mean_the_same() {
        let read = |text| Settings::default().with(text).unwrap();
        let sizes = ["limit=8e9", "limit=8_000_000_000", "limit=8000000000.4", "limit=8E+3 mb"];
        let lists = ["limit=1 GiB; check=1;", "limit : 1GiB\ncheck : on", "'limit=1GiB check=1'"];
        for (plain, others) in [
            ("check=true", &["check=True", "check=1", "CHECK=YES", "check:on", "check"][..]),
            ("check=false", &["check=False", "check=0", "check=Off", "check='no'"]),
            ("limit=none", &["limit=None", "limit=NULL", "limit=inf", "limit=off"]),
            ("limit=8GiB", &["LIMIT=8GiB", "limit:8GiB", "limit=\"8 gib\"", "--limit=8Gi"]),
            ("limit=8GB", &sizes),
            ("limit=80%", &["limit=80.0 %"]),
            ("limit=1GiB,check=true", &lists),
            ("slack=auto", &["slack=Auto", "slack=None"]),
            ("slack=0.25", &["slack=25%", "slack=.25"]),
            (
                "initial_size=0,spill=0",
                &["Initial-Size=None,spill=off", "initial_size=0.0;spill=0"],
            ),
            ("", &["check=None", "limit=default", "backing=None", "record=none", "\"\""]),
        ] {
            others.iter().for_each(|other| assert_eq!(read(other), read(plain), "{other}"));
        }
        assert_eq!(read("limit=0").limit, Some(Size::Bytes(0)));
        assert_eq!(read("record=/a b;c:D=e.csv").record, Some("/a b;c:D=e.csv".into()));
    }

    #[test]
    fn a_percentage_is_of_the_devices_memory() {
        let sizes = |text, kind| Settings::default().with(text).unwrap().sizes(kind, || 1000);
        let both = sizes("limit=80%,headroom=2.5%", MemoryKind::Device).unwrap();
        assert_eq!((both.limit, both.headroom), (Some(800), Some(25)));
        assert!(sizes("limit=80%,initial_size=801", MemoryKind::Device).is_err());
        assert!(sizes("limit=80%", MemoryKind::Host).is_err());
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
            ("strict=2", "strict"),
            ("check=", "check"),
            ("limit=0.8", "limit"),
            ("limit=1.024", "limit"),
            ("limit=101%", "limit"),
            ("limit=NaN", "limit"),
            ("limit=-8e9", "limit"),
            ("limit=1,5GiB", "5GiB"),
            ("limit=1GiB chek=1", "limit"),
            ("spill=50%", "spill"),
            ("record", "record"),
            ("record=", "record"),
            ("limit=1MiB,initial_size=2MiB", "initial_size"),
        ] {
            let error = Settings::default().with(text).unwrap_err();
            assert!(matches!(&error, Error::Setting { name, .. } if name == culprit), "{error}");
        }
    }
}
