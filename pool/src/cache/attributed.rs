//! A lane's live bytes, by who allocated them.

use hashbrown::HashMap;

use super::blocks::Block;
use crate::base::Attribution;

/// Few programs allocate from more lines than this, unless they keep generating code.
const MOST_IDLE: usize = 1024;

/// An entry of 0 bytes stays until there are many, since its line is likely to allocate again.
#[derive(Default)]
pub(super) struct Attributed(HashMap<Attribution, usize>);

impl Attributed {
    #[inline]
    pub fn add(&mut self, block: &Block) {
        let Some(to) = block.attribution() else { return };
        match self.0.get_mut(&to) {
            Some(bytes) => *bytes += block.size,
            None => self.insert(to, block.size),
        }
    }

    #[cold]
    fn insert(&mut self, to: Attribution, bytes: usize) {
        if self.0.len() == self.0.capacity() && self.0.len() > MOST_IDLE {
            self.0.retain(|_, bytes| *bytes > 0);
            self.0.reserve(self.0.len());
        }
        self.0.insert(to, bytes);
    }

    #[inline]
    pub fn remove(&mut self, block: &Block) {
        if let Some(bytes) = block.attribution().and_then(|to| self.0.get_mut(&to)) {
            *bytes -= block.size;
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Attribution, usize)> {
        self.0.iter().map(|(&to, &bytes)| (to, bytes)).filter(|&(_, bytes)| bytes > 0)
    }
}
