//! New pages for the tags that wake.

use std::ops::Range;

use super::Heap;
use super::tuning::Tuning;
use crate::base::{Error, Result, Tag};
use crate::space::{Fill, Step};

/// Pages that have been put under sleeping ranges, with their tags.
pub(crate) type Remapped = Vec<(Tag, Range<usize>)>;

impl Heap {
    /// The bytes of the pages that `tags` need in order to wake.
    pub fn bytes_to_wake(&self, tags: &[Tag]) -> usize {
        tags.iter().flat_map(|&tag| self.spaces.runs_to_map(tag)).map(|(run, _)| run.len()).sum()
    }

    /// Maps those pages. `None`, if there is no room for them all, changes nothing.
    pub fn remap(&mut self, tags: &[Tag]) -> Result<Option<Remapped>> {
        let bytes = self.bytes_to_wake(tags);
        let (room, store) = (self.spaces.store.room(bytes)?, &self.spaces.store);
        if room < bytes {
            return Ok(None);
        }
        let (capacity, granularity) = (self.reserved().saturating_add(room), store.granularity);
        let (largest, mut pages) = (store.largest_page(), Remapped::new());
        let mut map_all = || {
            for &tag in tags {
                for (mut run, zone) in self.spaces.runs_to_map(tag) {
                    let most = Tuning::largest_page(zone, capacity, granularity).min(largest);
                    let next_page = || {
                        let (at, size) = (run.start, 1 << run.len().min(most).checked_ilog2()?);
                        run.start += size;
                        Some(Step { at, size, fill: Fill::New })
                    };
                    let steps: Vec<_> = std::iter::from_fn(next_page).collect();
                    self.spaces.map_sleeping(tag, &steps)?;
                    pages.extend(steps.iter().map(|step| (tag, step.at..step.at + step.size)));
                }
            }
            Ok(())
        };
        let mapped = map_all().map_err(Error::Driver);
        if mapped.is_err() {
            self.undo_remap(std::mem::take(&mut pages));
        }
        self.spaces.unless_refused(mapped.map(|()| Some(pages)))
    }

    pub fn undo_remap(&mut self, pages: Remapped) {
        pages.into_iter().for_each(|(tag, page)| self.spaces.release_sleeping(tag, [page]));
    }
}
