//! The ways in which people write settings: lists, sizes, fractions and switches.

use std::borrow::Cow;
use std::str::FromStr;

use bytesize::{ByteSize, Unit};

use super::error::{Error, Result};
use super::types::MemoryKind;

/// A value, or what was expected in its place.
pub(super) type Read<T> = Result<T, &'static str>;

const YES: [&str; 8] = ["true", "1", "yes", "on", "t", "y", "enable", "enabled"];
const NO: [&str; 8] = ["false", "0", "no", "off", "f", "n", "disable", "disabled"];
const NONE: [&str; 3] = ["none", "null", "nil"];
const UNLIMITED: [&str; 3] = ["unlimited", "inf", "infinity"];

/// A setting's bytes, which may depend on the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    /// `usize::MAX` stands for no bound.
    Bytes(usize),
    /// Of the device's memory.
    Percent(f64),
}

impl Size {
    /// The bytes of the setting `name`, for a pool of `kind` on a device that has `total`.
    pub fn bytes(self, name: &str, kind: MemoryKind, total: impl Fn() -> usize) -> Result<usize> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Percent(_) if kind == MemoryKind::Host => Err(Error::setting(
                name,
                "a percentage is of the device's memory; give host memory a size such as 8GiB",
            )),
            Self::Percent(percent) => Ok((total() as f64 * percent / 100.0) as usize),
        }
    }
}

/// Reads a limit. The error says what was expected.
impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Read<Self> {
        bound(unquoted(text))
    }
}

/// Each `name=value` or `name:value` of a list, and each name that stands alone.
///
/// Commas part them. So do semicolons and white space, but only before one of `names` with a value,
/// since a size or a path may have those too.
pub(super) fn items<'a>(
    text: &'a str,
    names: &'a [&str],
) -> impl Iterator<Item = (&'a str, Option<&'a str>)> {
    let is_gap = |it: char| it == ';' || it.is_whitespace();
    unquoted(text).split(',').flat_map(move |mut rest| {
        let (mut found, mut searched) = (Vec::new(), 0);
        while let Some(sign) = rest[searched..].find(['=', ':']).map(|at| searched + at) {
            let words = rest[searched..sign].trim_end().rsplit_once(is_gap);
            match words.filter(|(_, last)| searched > 0 && names.contains(&&*name(last))) {
                Some((before, _)) => {
                    let item;
                    (item, rest) = rest.split_at(searched + before.len());
                    found.push(item);
                    searched = 0;
                }
                None => searched = sign + 1,
            }
        }
        found.push(rest);
        let trimmed = found.into_iter().map(move |item| unquoted(item.trim_matches(is_gap)));
        trimmed.filter(|item| !item.is_empty()).map(|item| match item.split_once(['=', ':']) {
            Some((name, value)) => (unquoted(name), Some(unquoted(value))),
            None => (item, None),
        })
    })
}

/// Files of variables, such as Docker's, pass their quotes on.
fn unquoted(text: &str) -> &str {
    let text = text.trim();
    let inside = |quote| {
        text.strip_prefix(quote)?.strip_suffix(quote).filter(|it: &&str| !it.contains(quote))
    };
    ['"', '\''].into_iter().find_map(inside).map_or(text, str::trim)
}

/// A name as the table of settings has it.
pub(super) fn name(typed: &str) -> String {
    typed.trim_start_matches('-').to_ascii_lowercase().replace('-', "_")
}

fn is_one_of(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

pub(super) fn is_none(text: &str) -> bool {
    is_one_of(text, &NONE)
}

/// Whether it asks for the default, where the setting gives the word no meaning of its own.
pub(super) fn is_default(text: &str) -> bool {
    is_none(text) || is_one_of(text, &["auto", "default"])
}

pub(super) fn switch(text: &str) -> Read<bool> {
    match (is_one_of(text, &YES), is_one_of(text, &NO)) {
        (false, false) => Err("true or false"),
        (yes, _) => Ok(yes),
    }
}

/// A number such as `0.1`, or a percentage. `auto` is `None`.
pub(super) fn fraction(text: &str) -> Read<Option<f64>> {
    if is_default(text) {
        return Ok(None);
    }
    let number = percent(text).map(|percent| percent / 100.0).or_else(|| text.parse().ok());
    number.map(Some).ok_or("auto or a fraction such as 0.1")
}

fn percent(text: &str) -> Option<f64> {
    text.strip_suffix('%')?.trim_end().parse().ok()
}

/// Bytes, such as `8GiB`, `8e9` or `8_000_000`.
pub(super) fn bytes(text: &str) -> Read<usize> {
    const EXPECTED: &str = "a size such as 8GiB";
    let text = if text.contains('_') { Cow::from(text.replace('_', "")) } else { text.into() };
    if let Ok(size) = text.parse::<ByteSize>() {
        return Ok(size.as_u64() as usize);
    }
    let digits = text.trim_end_matches(char::is_alphabetic);
    let number = digits.trim_end().parse().ok().filter(|it: &f64| (0.0..f64::MAX).contains(it));
    match (number.ok_or(EXPECTED)?, &text[digits.len()..]) {
        // Nobody means bytes by `0.8` or `1.5`, but a program may compute `68719476736.8`.
        (number, "") if number > 0.0 && number < 1024.0 => {
            Err("a size with a unit, such as 1.5GiB or 80%")
        }
        (number, "") => Ok(number as usize),
        (number, unit) => Ok((number * unit.parse::<Unit>().map_err(|_| EXPECTED)?) as usize),
    }
}

/// Bytes, or none of them.
pub(super) fn bytes_or_none(text: &str) -> Read<usize> {
    if is_none(text) || switch(text) == Ok(false) { Ok(0) } else { bytes(text) }
}

/// Bytes, none of them, or a percentage.
pub(super) fn size(text: &str) -> Read<Size> {
    match percent(text) {
        Some(percent @ 0.0..=100.0) => Ok(Size::Percent(percent)),
        Some(_) => Err("a percentage from 0 to 100 of the device's memory"),
        None => bytes_or_none(text).map(Size::Bytes),
    }
}

/// A size that can be turned off.
pub(super) fn bound(text: &str) -> Read<Size> {
    let is_off = text != "0" && switch(text) == Ok(false);
    if is_off || is_none(text) || is_one_of(text, &UNLIMITED) {
        return Ok(Size::Bytes(usize::MAX));
    }
    size(text)
}
