//! The two sorts of memory that a provider gives.

use crate::backend::{Extent, Pages, Provider};
use crate::base::DriverResult;
use crate::sync::Arc;

/// Makes and releases extents of one sort.
pub(crate) trait ExtentSource: Send + Sync {
    fn provider(&self) -> &Arc<dyn Provider>;

    /// An extent that is `apart` shares nothing with others when it is exported.
    fn create(&self, size: usize, apart: bool) -> DriverResult<Extent>;

    /// # Safety
    ///
    /// The extent is one of this provider's, of this size. It has no mapping and no work left.
    unsafe fn release(&self, extent: Extent, size: usize) -> DriverResult<()>;

    /// The driver's calls for mapping, if the extents are pages.
    fn pages(&self) -> Option<&dyn Pages> {
        None
    }
}

/// Over a provider that has pages.
pub(crate) struct PageSource(pub Arc<dyn Provider>);

pub(crate) struct SlabSource(pub Arc<dyn Provider>);

impl ExtentSource for PageSource {
    fn provider(&self) -> &Arc<dyn Provider> {
        &self.0
    }

    fn create(&self, size: usize, apart: bool) -> DriverResult<Extent> {
        let sharing = self.0.sharing().filter(|_| apart);
        let page = sharing.map_or(Ok(None), |sharing| sharing.create_apart(size))?;
        page.map_or_else(|| self.pages().expect("it has pages").create(size), Ok).map(Extent::Page)
    }

    unsafe fn release(&self, extent: Extent, size: usize) -> DriverResult<()> {
        // SAFETY: the caller's promises.
        unsafe {
            match extent {
                Extent::Page(page) => self.pages().expect("it has pages").release(page, size),
                Extent::Slab(ptr) => self.0.free(ptr, size),
            }
        }
    }

    fn pages(&self) -> Option<&dyn Pages> {
        self.0.pages()
    }
}

impl ExtentSource for SlabSource {
    fn provider(&self) -> &Arc<dyn Provider> {
        &self.0
    }

    fn create(&self, size: usize, apart: bool) -> DriverResult<Extent> {
        let sharing = self.0.sharing().filter(|_| apart);
        let slab = sharing.map_or(Ok(None), |sharing| sharing.alloc_apart(size))?;
        slab.map_or_else(|| self.0.alloc(size), Ok).map(Extent::Slab)
    }

    unsafe fn release(&self, extent: Extent, size: usize) -> DriverResult<()> {
        let Extent::Slab(ptr) = extent else { unreachable!("it made only slabs") };
        // SAFETY: the caller's promises.
        unsafe { self.0.free(ptr, size) }
    }
}
