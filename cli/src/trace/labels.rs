//! The source lines and tags of a trace's allocations.

use hashbrown::HashMap;

/// Longer names lose their start, since a path's end says the most.
const MOST_BYTES: usize = 1024;

/// An allocation's line and tag, as indices of [`Names`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    pub line: u16,
    pub tag: u16,
}

/// Names by index, where 0 is none. No name is an error, since these columns were once ignored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Names {
    list: Vec<String>,
    indices: HashMap<Vec<u8>, u16>,
}

impl Names {
    /// A name that comes after the table is full counts as none.
    pub(super) fn index(&mut self, name: &[u8]) -> u16 {
        let name = &name[name.len().saturating_sub(MOST_BYTES)..];
        if name.is_empty() {
            return 0;
        }
        if let Some(&index) = self.indices.get(name) {
            return index;
        }
        let Ok(index) = u16::try_from(self.list.len() + 1) else { return 0 };
        self.list.push(String::from_utf8_lossy(name).into());
        self.indices.insert(name.to_owned(), index);
        index
    }

    pub fn get(&self, index: u16) -> Option<&str> {
        Some(&self.list[usize::from(index.checked_sub(1)?)])
    }
}
