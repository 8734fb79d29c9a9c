//! The advice on a block, which its free undoes so that the next owner starts with none.

use std::ops::Range;

use super::core::Core;
use crate::base::{Hint, Result, host_page};
use crate::cache::{Block, OpenLane, Status};
use crate::order::{Site, Use};
use crate::sync::Arc;

impl Core {
    /// The host pages that lie wholly inside a block, or all of one that the driver made alone.
    pub fn advisable(&self, block: &Block) -> Range<usize> {
        let page = host_page();
        match self.passes_through {
            true => block.addr..block.addr + block.requested(),
            false => block.addr.next_multiple_of(page)..(block.addr + block.size) / page * page,
        }
    }

    /// Undoes a block's advice, before a free on `site` takes its fence.
    #[inline]
    pub fn undo_advice(
        &self,
        lane: &mut OpenLane,
        block: &Block,
        site: Option<&Site>,
    ) -> Result<()> {
        if block.status == Status::Tied { self.undo_tied(lane, block, site) } else { Ok(()) }
    }

    fn undo_tied(&self, lane: &mut OpenLane, block: &Block, site: Option<&Site>) -> Result<()> {
        let Some(ties) = lane.books.ties.get_mut(&block.addr) else { return Ok(()) };
        while let Some(advised) = ties.advised.last() {
            let pages = self.advisable(block);
            let follows = |site: &&Site| {
                let view = site.view();
                site.can_wait()
                    && Arc::ptr_eq(site.link(), &advised.link)
                    && advised.after.iter().all(|fence| view.is_after(fence))
            };
            let undo = |raw| advised.link.apply(raw, pages, Hint::Advice(advised.undo));
            match site.filter(follows).and_then(|site| site.raw) {
                _ if advised.undo.is_empty() => {}
                Some(raw) => undo(raw)?,
                None => {
                    let fence = self.aside(&advised.link, &advised.after, undo)?;
                    ties.uses.push(Use { fence, until_free: false });
                }
            }
            ties.advised.pop();
        }
        Ok(())
    }
}
