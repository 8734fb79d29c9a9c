//! A table that is read with no lock.

use super::Arc;
use super::primitives::{AppendOnly, Entry, wait_until};

/// Entries that sit in the table itself, one load away, as the fast path needs.
const INLINE: usize = if cfg!(streampool_loom) { 4 } else { 32 };

/// A table that only gains entries, so that reading it takes no lock.
pub(crate) struct Table<T> {
    first: [Entry<Arc<T>>; INLINE],
    rest: AppendOnly<Entry<Arc<T>>>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { first: Default::default(), rest: Default::default() }
    }
}

impl<T> Table<T> {
    #[inline]
    fn entry(&self, index: usize) -> Option<&Entry<Arc<T>>> {
        self.first.get(index).or_else(|| self.rest.get(index - INLINE))
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&Arc<T>> {
        self.entry(index)?.get()
    }

    #[inline]
    pub fn get_or_insert(&self, index: usize, make: impl FnOnce() -> T) -> &Arc<T> {
        self.get(index).unwrap_or_else(|| self.insert(index, make))
    }

    #[cold]
    fn insert(&self, index: usize, make: impl FnOnce() -> T) -> &Arc<T> {
        while self.entry(index).is_none() && INLINE + self.rest.push(Entry::default()) < index {}
        // Another thread may be in the middle of pushing this very entry.
        wait_until(|| self.entry(index).is_some());
        self.entry(index).expect("entries stay").get_or_init(|| Arc::new(make()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<T>> {
        self.first.iter().chain(self.rest.iter().map(|(_, entry)| entry)).filter_map(Entry::get)
    }
}

#[cfg(all(test, not(streampool_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_table_keeps_sparse_entries() {
        let table = Table::default();
        let indices = [0, 31, 32, 63, 64, 5000];
        for index in indices {
            table.get_or_insert(index, || index);
        }
        assert_eq!(**table.get_or_insert(64, || 0), 64);
        assert!(table.get(65).is_none() && table.get(1 << 20).is_none());
        assert_eq!(table.iter().map(|entry| **entry).collect::<Vec<_>>(), indices);
    }
}
