//! The answer to who holds the memory, and its text.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use bytesize::ByteSize;

use super::attribution::{ALWAYS_LOCATED, SAMPLED};

/// A source line, a library, a tag or a graph's pool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// Such as `train.py:12` or `CuPy`.
    pub name: String,
    /// The bytes that it holds.
    pub size: usize,
}

/// Who holds the memory of a pool, or of the process. Its figures are bytes, and each list has the
/// largest first. The lists are different views of the same blocks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holders {
    /// In live blocks, as rounded.
    pub used: usize,
    /// By the line that allocated them. Native callers have lines only with `stacks=true`.
    pub lines: Vec<Holder>,
    /// The part of `used` that has no line.
    pub unattributed: usize,
    /// By the library that allocated them.
    pub libraries: Vec<Holder>,
    /// By tag, for the blocks that have one.
    pub tags: Vec<Holder>,
    /// All that each of PyTorch's graph pools and `MemPool`s keeps, live or not. What other graphs
    /// hold is one entry.
    pub graph_pools: Vec<Holder>,
    /// Held by the process's other pools of the device's memory.
    pub other_pools: usize,
    /// In use on the device, but in no pool of this process.
    pub elsewhere: Option<usize>,
    /// The part of `elsewhere` that is this process's, if the driver can tell.
    pub outside_pools: Option<usize>,
    /// The rest of `elsewhere`, if the driver can tell.
    pub other_processes: Option<usize>,
}

/// One figure of an answer: its group, the holder's name if it has one, and the bytes.
pub type HolderRow<'a> = (&'static str, &'a str, usize);

/// Each figure of an answer, for the formats that have one flat list.
pub fn holder_rows(holders: &Holders) -> Vec<HolderRow<'_>> {
    let lists = [
        ("line", &holders.lines),
        ("library", &holders.libraries),
        ("tag", &holders.tags),
        ("graph_pool", &holders.graph_pools),
    ];
    let totals = [
        ("used", Some(holders.used)),
        ("unattributed", Some(holders.unattributed)),
        ("other_pools", Some(holders.other_pools)),
        ("elsewhere", holders.elsewhere),
        ("outside_pools", holders.outside_pools),
        ("other_processes", holders.other_processes),
    ];
    let named = lists.into_iter();
    let named =
        named.flat_map(|(group, all)| all.iter().map(move |it| (group, &*it.name, it.size)));
    named.chain(totals.into_iter().filter_map(|(group, size)| Some((group, "", size?)))).collect()
}

impl Holders {
    /// Adds up rows. Groups that this release does not know are left out.
    pub(crate) fn from_rows<'a, 'b>(
        rows: impl IntoIterator<Item = (&'a str, &'b str, usize)>,
    ) -> Self {
        let mut sums = BTreeMap::<_, usize>::new();
        for (group, name, size) in rows {
            let sum = sums.entry((group, name)).or_default();
            *sum = sum.saturating_add(size);
        }
        let total = |group| sums.get(&(group, "")).copied();
        let list = |group| {
            let held = sums.iter().filter(|&(key, &size)| key.0 == group && size > 0);
            let mut list: Vec<_> =
                held.map(|(key, &size)| Holder { name: key.1.to_owned(), size }).collect();
            list.sort_by_key(|holder| Reverse(holder.size));
            list
        };
        Self {
            used: total("used").unwrap_or(0),
            lines: list("line"),
            unattributed: total("unattributed").unwrap_or(0),
            libraries: list("library"),
            tags: list("tag"),
            graph_pools: list("graph_pool"),
            other_pools: total("other_pools").unwrap_or(0),
            elsewhere: total("elsewhere"),
            outside_pools: total("outside_pools"),
            other_processes: total("other_processes"),
        }
    }

    /// What has grown since an `earlier` answer, and by how much. What has not is left out, or is 0.
    pub fn since(&self, earlier: &Self) -> Self {
        let rows = holder_rows(earlier).into_iter();
        let before: BTreeMap<_, _> =
            rows.map(|(group, name, size)| ((group, name), size)).collect();
        Self::from_rows(holder_rows(self).into_iter().filter_map(|(group, name, size)| {
            // A holder that was absent held nothing, but a total that was absent was unknown.
            let before = before.get(&(group, name)).copied().or((!name.is_empty()).then_some(0))?;
            Some((group, name, size.saturating_sub(before)))
        }))
    }

    /// Writes the text, with so many `lines` and so many of each other list, and names of up to
    /// `width` characters.
    pub(crate) fn write(
        &self,
        f: &mut fmt::Formatter<'_>,
        (lines, others, width): (usize, usize, usize),
    ) -> fmt::Result {
        let size = |bytes: usize| ByteSize(bytes as u64).to_string();
        let rest = |all: &[Holder], shown: usize| {
            let bytes = all.iter().skip(shown).map(|it| it.size).sum();
            (all.len() > shown).then(|| (format!("{} more", all.len() - shown), size(bytes)))
        };
        let named = |all: &[Holder], shown: usize, width: usize| -> Vec<_> {
            let first =
                all.iter().take(shown).map(|it| (printable(&it.name, width), size(it.size)));
            first.chain(rest(all, shown)).collect()
        };
        write!(f, "Live blocks: {}", size(self.used))?;
        for (name, size) in named(&self.lines, lines, width) {
            write!(f, "\n{size:>11}  {name}")?;
        }
        if self.unattributed > 0 {
            write!(f, "\n{:>11}  with no line", size(self.unattributed))?;
            let has = |name| self.libraries.iter().any(|it| it.name == name);
            if has("PyTorch") {
                write!(f, "; 1 in {SAMPLED} tensors under {} has one", size(ALWAYS_LOCATED))?;
            }
            if has("native code") {
                write!(f, "; native code needs STREAMPOOL=stacks=true")?;
            }
        }
        let lists =
            [("library", &self.libraries), ("tag", &self.tags), ("graph pool", &self.graph_pools)];
        for (title, all) in lists.into_iter().filter(|(_, all)| !all.is_empty()) {
            let items = named(all, others, width / 3).into_iter();
            let items: Vec<_> = items.map(|(name, size)| format!("{name} {size}")).collect();
            write!(f, "\nBy {title}: {}", items.join(", "))?;
        }
        let beyond = [
            ("other pools", Some(self.other_pools)),
            ("the rest of this process", self.outside_pools),
            ("other processes", self.other_processes),
            (
                "the rest of this process and others",
                self.elsewhere.filter(|_| self.outside_pools.is_none()),
            ),
        ];
        let item = |(who, bytes): (_, Option<usize>)| {
            Some(format!("{who} {}", size(bytes.filter(|&bytes| bytes > 0)?)))
        };
        let beyond: Vec<_> = beyond.into_iter().filter_map(item).collect();
        if beyond.is_empty() {
            Ok(())
        } else {
            write!(f, "\nAlso on the device: {}", beyond.join(", "))
        }
    }
}

impl fmt::Display for Holders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, (20, 10, 600))
    }
}

/// A user's text for a terminal: with control characters escaped, and its middle left out if it has
/// more than `width` characters.
pub fn printable(text: &str, width: usize) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    let all: Vec<char> = text.chars().map(escape).collect::<String>().chars().collect();
    match all.len() > width {
        true => {
            all[..width / 2].iter().chain(&['…']).chain(&all[all.len() - width / 2..]).collect()
        }
        false => all.into_iter().collect(),
    }
}
