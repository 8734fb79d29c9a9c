//! What a test driver with a vendor's interface needs beyond the back-end traits.

use streampool_pool::backend::{DriverResult, Extent};

use crate::{Call, Sim};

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

    /// Blocks until all work on a device has finished. Unlike `synchronize`, it allows captures.
    pub fn drain(&self, device: usize) -> DriverResult<()> {
        let driver = self.driver(device);
        driver.drain(driver.enter(Call::Synchronize)?).map(drop)
    }
}
