//! A lane's live bytes, by who allocated them.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::blocks::Block;
use crate::base::Attribution;

/// It has no entry of 0 bytes.
#[derive(Default)]
pub(super) struct Attributed(HashMap<Attribution, usize>);

impl Attributed {
    #[inline]
    pub fn add(&mut self, block: &Block) {
        if let Some(to) = block.attribution().filter(|_| block.size > 0) {
            *self.0.entry(to).or_default() += block.size;
        }
    }

    #[inline]
    pub fn remove(&mut self, block: &Block) {
        if let Some(Entry::Occupied(mut bytes)) = block.attribution().map(|to| self.0.entry(to)) {
            *bytes.get_mut() -= block.size;
            if *bytes.get() == 0 {
                bytes.remove();
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Attribution, usize)> {
        self.0.iter().map(|(&to, &bytes)| (to, bytes))
    }
}
