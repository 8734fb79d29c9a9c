//! What a test driver with a vendor's interface needs beyond the back-end traits.

use std::sync::atomic::AtomicU64;

use streampool_pool::backend::{DriverResult, Extent, RawQueue};

use crate::clock::Clock;
use crate::contents::Effect;
use crate::schedule::Action;
use crate::{Call, Sim};

/// The work up to a [`Sim::write_word`].
#[doc(hidden)]
pub struct Written(Clock);

#[doc(hidden)]
impl Sim {
    /// Keeps the bytes of a page or device slab in real memory, which the host or another process
    /// can then see. What was written to it so far is moved there.
    ///
    /// # Safety
    ///
    /// `memory` is as large as the extent, and stays valid until that is released or freed.
    ///
    /// # Panics
    ///
    /// If there is no such extent.
    pub unsafe fn keep_in(&self, extent: Extent, memory: *mut u8) {
        let world = &mut *self.shared.lock();
        let (start, size) = match extent {
            Extent::Page(page) => world.memory.pages.get(&page.0).map(|it| (it.physical, it.size)),
            Extent::Slab(at) => {
                world.memory.regions.get(&at.addr()).map(|it| (it.physical, it.size))
            }
        }
        .expect("the extent exists");
        world.contents.keep_at(start..start + size, memory.expose_provenance());
    }

    /// Makes a queue store a value in the host's memory, after its earlier work.
    pub fn write_word(
        &self,
        (device, queue): (usize, RawQueue),
        word: &'static AtomicU64,
        value: u64,
    ) -> DriverResult<Written> {
        let mut world = self.shared.lock();
        let queue = world.resolve_own(device, queue)?;
        world.forbid_capturing(queue)?;
        world.enqueue(queue, Clock::default(), Action::Work(vec![Effect::Store(word, value)]));
        Ok(Written(world.queues.end_of(queue)))
    }

    /// Makes a queue wait for such a store.
    pub fn wait_for_word(
        &self,
        (device, queue): (usize, RawQueue),
        store: &Written,
    ) -> DriverResult<()> {
        let mut world = self.shared.lock();
        let queue = world.resolve_own(device, queue)?;
        world.forbid_capturing(queue)?;
        world.enqueue(queue, store.0.clone(), Action::Mark);
        Ok(())
    }

    /// Tells the checker that the host may have read the word, and so knows if the store was made.
    pub fn read_word(&self, store: &Written) {
        self.shared.lock().poll(&store.0);
    }

    /// Blocks until all work on a device has finished. Unlike `synchronize`, it allows captures.
    pub fn drain(&self, device: usize) -> DriverResult<()> {
        let driver = self.driver(device);
        driver.drain(driver.enter(Call::Synchronize)?).map(drop)
    }
}
