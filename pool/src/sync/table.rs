//! A table that is read with no lock.

use super::primitives::Entry;
use super::{Arc, AtomicUsize, Ordering};

/// Entries that sit in the table itself, one load away.
const INLINE: usize = if cfg!(loom) { 4 } else { 32 };

/// A table that only gains entries, so that reading it takes no lock.
pub(crate) struct Table<T> {
    first: [Entry<Arc<T>>; INLINE],
    /// Chunk `n` holds the indices from `INLINE << n` up to twice that.
    rest: [Entry<Chunk<T>>; 27],
    end: AtomicUsize,
}

type Chunk<T> = Box<[Entry<Arc<T>>]>;

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { first: Default::default(), rest: Default::default(), end: AtomicUsize::new(0) }
    }
}

impl<T> Table<T> {
    #[inline]
    pub fn get(&self, index: usize) -> Option<&Arc<T>> {
        match self.first.get(index) {
            Some(entry) => entry.get(),
            None => {
                let chunk = (index / INLINE).ilog2();
                self.rest[chunk as usize].get()?[index - (INLINE << chunk)].get()
            }
        }
    }

    #[inline]
    pub fn get_or_insert(&self, index: usize, make: impl FnOnce() -> T) -> &Arc<T> {
        self.get(index).unwrap_or_else(|| self.insert(index, make))
    }

    #[cold]
    fn insert(&self, index: usize, make: impl FnOnce() -> T) -> &Arc<T> {
        let further = |end: usize| Some(end.max(index + 1));
        _ = self.end.fetch_update(Ordering::AcqRel, Ordering::Relaxed, further);
        let entry = self.first.get(index).unwrap_or_else(|| {
            let chunk = (index / INLINE).ilog2();
            let empty = || (0..INLINE << chunk).map(|_| Entry::default()).collect();
            &self.rest[chunk as usize].get_or_init(empty)[index - (INLINE << chunk)]
        });
        entry.get_or_init(|| Arc::new(make()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<T>> {
        (0..self.end.load(Ordering::Acquire)).filter_map(|index| self.get(index))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_table_keeps_sparse_entries_across_chunks() {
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
