//! Blocks that have been exported or isolated, and what their frees must wait for.
//!
//! A freed block that is still open elsewhere stays out of the free lists, so nothing reuses,
//! moves or releases its memory.

use std::ops::Range;

use hashbrown::HashMap;

use super::nodes::NodeId;
use super::{Heap, Supply};
use crate::backend::Extent;
use crate::base::{DevicePtr, ShareHandle};
use crate::order::{Fence, Fences};

#[derive(Default)]
pub(crate) struct Loan {
    size: usize,
    /// The handles that open it. A free withdraws them.
    handles: Vec<ShareHandle>,
    /// Holds that importers have on it.
    pub holds: usize,
    /// The work of its free, and of importers in this process.
    pub fences: Fences,
    /// Its range, once it has been freed.
    freed: Option<NodeId>,
    pub exported: bool,
    pub isolated: bool,
    /// An importer went away without closing it, and its work may still be running.
    pub abandoned: bool,
}

#[derive(Default)]
pub(crate) struct Loans {
    by_address: HashMap<usize, Loan>,
    /// Each handle's block, and the work that its importers come after.
    handles: HashMap<ShareHandle, (usize, Fence)>,
}

/// Bytes that sharing accounts for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lent {
    /// In blocks that were exported, live or freed.
    pub exported: usize,
    /// In no live block, and not free either.
    pub withheld: usize,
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
        loan.exported = true;
        loan.handles.push(handle);
    }

    /// Says whether the handle was one of ours.
    pub fn withdraw(&mut self, handle: &ShareHandle) -> bool {
        let Some((_, _, loan)) = self.find(handle) else { return false };
        loan.handles.retain(|other| other != handle);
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

    pub fn is_exported(&self, addr: usize) -> bool {
        self.by_address.get(&addr).is_some_and(|loan| loan.exported)
    }
}

impl Heap {
    /// Frees the range of a block that may have a loan.
    #[inline]
    pub fn give_back_block(&mut self, node: NodeId, fences: Fences) {
        let addr = self.ranges[node].addr;
        let Loans { by_address, handles } = &mut self.loans;
        let Some(loan) = by_address.get_mut(&addr) else {
            return self.give_back_after(node, fences);
        };
        loan.handles.drain(..).for_each(|handle| _ = handles.remove(&handle));
        loan.fences.extend(fences.iter());
        loan.freed = Some(node);
        self.end_loan_if_due(addr);
    }

    /// Takes back a block that is both freed and closed.
    pub fn end_loan_if_due(&mut self, addr: usize) {
        let Loan { freed: Some(node), holds: 0, .. } = *self.loans.at(addr) else { return };
        let loan = self.loans.by_address.remove(&addr).expect("it was just found");
        if loan.abandoned || loan.isolated {
            self.condemn(node, loan.fences, loan.abandoned);
        } else {
            self.give_back_after(node, loan.fences);
        }
    }

    pub fn lent(&self) -> Lent {
        let loans = self.loans.by_address.values();
        let loans = loans.map(|loan| (loan.size, loan.exported, loan.freed.is_some()));
        let condemned = self.condemned.iter();
        let condemned = condemned.map(|it| (self.ranges[it.node].size, it.abandoned, true));
        loans.chain(condemned).fold(Lent::default(), |sum, (size, exported, withheld)| Lent {
            exported: sum.exported + if exported { size } else { 0 },
            withheld: sum.withheld + if withheld { size } else { 0 },
        })
    }

    /// The reservation or slab that holds a block's address.
    pub fn home_of(&self, addr: usize) -> Range<usize> {
        let region = self.ranges.regions.range(..=addr).next_back();
        let (&start, &(end, _)) = region.expect("a block is in a region");
        match &self.supply {
            Supply::Slabs(slabs) => slabs.slab(start),
            _ => start..end,
        }
    }

    /// The first `most` pages, or the slab, under part of a block.
    pub fn extents_under(&self, part: Range<usize>, most: usize) -> Vec<(Range<usize>, Extent)> {
        let Supply::Pages(store) = &self.supply else {
            let slab = self.home_of(part.start);
            return vec![(slab.clone(), Extent::Slab(DevicePtr::new(slab.start)))];
        };
        (store.overlapping(part).take(most))
            .map(|(at, mapping)| {
                (at..at + mapping.size, Extent::Page(store.page(mapping.page).raw))
            })
            .collect()
    }
}
