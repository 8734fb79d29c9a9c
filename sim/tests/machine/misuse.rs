//! Mistakes, each of which must be named and change nothing.

use streampool_pool::{DevicePtr, Error, Misuse, Request, Stats};

use crate::machine::Machine;
use crate::program::Mistake;

impl Machine<'_> {
    pub fn misuse(&mut self, mistake: Mistake, at: usize) {
        let (id, pool) = (self.member(at), self.pool(at));
        let lane = self.lane_on(at, pool.device(), false);
        let other = self.lane_on(at, &self.device(pool.device().ordinal() + 1), false);
        let member = &self.pools[id];
        let live = member.live.keys().nth(at % member.live.len().max(1));
        // A growable block may be empty.
        let live = live.filter(|&&ptr| pool.find(ptr).is_some_and(|block| block.size > 1));
        let freed = member.last_freed.filter(|&ptr| pool.find(ptr).is_none());
        let before = pool.stats();
        // SAFETY: no live block starts at any of these pointers, so nothing is freed.
        let free = |ptr| unsafe { pool.free_raw(lane.on(), ptr).unwrap_err() };
        let error = match (mistake, live, freed) {
            (Mistake::Foreign, ..) => free(DevicePtr::new(0x1000)),
            (Mistake::Interior, Some(ptr), _) => free(ptr.offset(1)),
            (Mistake::DoubleFree, _, Some(ptr)) => free(ptr),
            (Mistake::Overflow, ..) => pool.alloc_raw(lane.on(), usize::MAX).unwrap_err(),
            (Mistake::Alignment, ..) => {
                pool.alloc_raw(lane.on(), Request::new(1).alignment(48)).unwrap_err()
            }
            (Mistake::WrongDevice, ..) if other.device != lane.device => {
                pool.alloc_raw(other.on(), 1).unwrap_err()
            }
            _ => return,
        };
        let Error::Misuse(misuse) = error else { panic!("{mistake:?} gave: {error}") };
        let named = match misuse {
            Misuse::DoubleFree(_) => mistake == Mistake::DoubleFree,
            // Freed memory may have gone back to the driver.
            Misuse::ForeignPointer(_) => matches!(mistake, Mistake::Foreign | Mistake::DoubleFree),
            Misuse::InteriorPointer { .. } => mistake == Mistake::Interior,
            Misuse::SizeOverflow(_) => mistake == Mistake::Overflow,
            Misuse::BadAlignment(_) => mistake == Mistake::Alignment,
            Misuse::WrongDevice { .. } => mistake == Mistake::WrongDevice,
            _ => false,
        };
        assert!(named, "{mistake:?} gave: {misuse}");
        let figures = |it: Stats| (it.used, it.requested, it.reserved, it.allocs, it.frees);
        assert_eq!(figures(pool.stats()), figures(before), "{mistake:?} changed the pool");
    }
}
