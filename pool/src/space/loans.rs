//! Blocks that have been exported or isolated, and what their frees must wait for.
//!
//! A freed block that is still open elsewhere stays out of the free lists, so nothing reuses,
//! moves or releases its memory.

use std::ops::Range;

use hashbrown::{HashMap, HashSet};

use super::Spaces;
use super::nodes::NodeId;
use super::quarantine::Cause;
use crate::backend::Extent;
use crate::base::ShareHandle;
use crate::order::{Fence, Fences};
use crate::store::Stored;

#[derive(Default)]
pub(crate) struct Loan {
    size: usize,
    /// The handles that open it. A free withdraws them.
    handles: HashSet<ShareHandle>,
    /// The one of them that orders no work.
    pub unordered: Option<ShareHandle>,
    /// How often that one has been sent, and not yet opened.
    pub unopened: usize,
    /// Holds that importers have on it.
    pub holds: usize,
    /// The work of its free, and of importers in this process.
    pub fences: Fences,
    /// Its range, once it has been freed.
    freed: Option<NodeId>,
    exported: bool,
    pub isolated: bool,
    /// An importer went away without closing it, and its work may still be running.
    pub abandoned: bool,
}

#[derive(Default)]
pub(crate) struct Loans {
    by_address: HashMap<usize, Loan>,
    /// Each handle's block, and the work that its importers come after.
    handles: HashMap<ShareHandle, (usize, Fence)>,
    /// Bytes in blocks that were exported, live or freed.
    exported: usize,
    /// Bytes in blocks that are freed, but still open.
    withheld: usize,
}

impl Loans {
    /// The loan of the live block in `range`, which is made if there is none.
    pub fn enter(&mut self, range: Range<usize>) -> &mut Loan {
        let new = || Loan { size: range.len(), ..Loan::default() };
        self.by_address.entry(range.start).or_insert_with(new)
    }

    pub fn add_handle(&mut self, range: Range<usize>, handle: ShareHandle, ready: Fence) {
        self.handles.insert(handle, (range.start, ready));
        let loan = self.enter(range);
        loan.handles.insert(handle);
        let newly = !std::mem::replace(&mut loan.exported, true);
        self.exported += if newly { loan.size } else { 0 };
    }

    /// Says whether the handle was one of ours.
    pub fn withdraw(&mut self, handle: &ShareHandle) -> bool {
        let Some((_, _, loan)) = self.find(handle) else { return false };
        loan.handles.remove(handle);
        loan.unordered.take_if(|unordered| unordered == handle);
        self.handles.remove(handle).is_some()
    }

    /// A handle's block, the work that its importers come after, and its loan.
    pub fn find(&mut self, handle: &ShareHandle) -> Option<(usize, Fence, &mut Loan)> {
        let &(addr, ready) = self.handles.get(handle)?;
        Some((addr, ready, self.at(addr)))
    }

    /// The loan of a block that has a handle or a hold.
    pub fn at(&mut self, addr: usize) -> &mut Loan {
        self.by_address.get_mut(&addr).expect("a loan outlasts its handles and holds")
    }

    pub fn unordered_handle(&self, addr: usize) -> Option<ShareHandle> {
        self.by_address.get(&addr)?.unordered
    }

    /// Whether some block is freed, but still open.
    pub fn has_withheld(&self) -> bool {
        self.withheld > 0
    }

    pub fn is_exported(&self, addr: usize) -> bool {
        self.by_address.get(&addr).is_some_and(|loan| loan.exported)
    }
}

impl Spaces {
    /// Takes a freed block into its loan. Gives the fences back if it has none.
    #[inline]
    pub fn free_loan(&mut self, node: NodeId, fences: Fences) -> Option<Fences> {
        let addr = self.ranges[node].addr;
        let Loans { by_address, handles, withheld, .. } = &mut self.loans;
        let Some(loan) = by_address.get_mut(&addr) else { return Some(fences) };
        loan.handles.drain().for_each(|handle| _ = handles.remove(&handle));
        loan.fences.extend(fences.iter());
        loan.freed = Some(node);
        *withheld += loan.size;
        self.end_loan_if_due(addr);
        None
    }

    /// Takes back a block that is both freed and closed.
    pub fn end_loan_if_due(&mut self, addr: usize) {
        let Loan { freed: Some(node), holds: 0, .. } = *self.loans.at(addr) else { return };
        let loan = self.loans.by_address.remove(&addr).expect("it was just found");
        self.loans.withheld -= loan.size;
        self.loans.exported -= if loan.exported { loan.size } else { 0 };
        match (loan.abandoned, loan.isolated) {
            (true, _) => self.quarantine(node, loan.fences, Cause::Abandoned),
            (_, true) => self.quarantine(node, loan.fences, Cause::Isolated),
            _ => self.put_back(node, loan.fences),
        }
    }

    /// Says whether the live block at `addr` has no loan, after ending one that no importer has or
    /// expects. A guest cannot withdraw its handle, so that ends here too.
    pub fn end_loan_if_unused(&mut self, addr: usize) -> bool {
        let Some(loan) = self.loans.by_address.get(&addr) else { return true };
        let is_unused = !(loan.isolated || loan.abandoned)
            && loan.holds + loan.unopened == 0
            && loan.handles.iter().all(|&handle| Some(handle) == loan.unordered)
            && loan.fences.iter().all(|fence| self.timelines.poll(fence, true));
        if is_unused {
            loan.handles.iter().for_each(|handle| _ = self.loans.handles.remove(handle));
            self.loans.exported -= loan.size;
            self.loans.by_address.remove(&addr);
        }
        is_unused
    }

    /// Bytes in blocks that were exported, live or freed.
    pub fn exported(&self) -> usize {
        self.loans.exported + self.quarantine.abandoned_bytes
    }

    /// Bytes in no live block, and not free either.
    pub fn withheld(&self) -> usize {
        self.loans.withheld + self.quarantine.bytes
    }

    /// The addresses that an importer mirrors for a block, and whether they are for pages: its slab
    /// or its reservation, or for a `narrow` importer, some whole pages round it.
    pub fn home_of(&self, block: &Range<usize>, narrow: bool) -> (Range<usize>, bool) {
        /// Blocks in one window share their pages' mappings, and an importer reserves no more.
        const WINDOW: usize = 256 << 20;
        let region = self.ranges.region_of(block.start).expect("a block is in a region");
        match region.slab {
            Some(slab) => return (self.store[slab].addresses(), false),
            None if !narrow => return (region.start..region.end, true),
            None => {}
        }
        let page_at = |addr| self.extents(addr..addr + 1).next().expect("a block has pages").0;
        let pages = page_at(block.start).start..page_at(block.end - 1).end;
        let start = pages.start - (pages.start - region.start) % WINDOW;
        let window = start..region.end.min(start + WINDOW);
        (if pages.end <= window.end { window } else { pages }, true)
    }

    /// The pages or the slab under part of a block, each with all its addresses.
    pub fn extents_under(
        &self,
        part: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, Stored)> {
        self.extents(part).map(|(range, id)| match self.store[id] {
            page @ Stored { raw: Extent::Page(_), .. } => (range, page),
            slab => (slab.addresses(), slab),
        })
    }
}
