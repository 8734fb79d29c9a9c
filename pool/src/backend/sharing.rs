//! Memory that other processes can map.

use std::os::fd::{BorrowedFd, OwnedFd};

use super::provider::RawPage;
use crate::base::{DevicePtr, DriverError, DriverResult};

/// One whole page or slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// A page, mapped or not.
    Page(RawPage),
    /// A slab, by its first byte.
    Slab(DevicePtr),
}

/// What names an extent in another process.
#[derive(Debug)]
pub struct Parcel<Fd = OwnedFd> {
    /// A descriptor, which the pool passes over its socket and then closes.
    pub fd: Option<Fd>,
    /// Whatever else the driver needs, such as a `CUipcMemHandle`.
    pub bytes: [u8; 64],
}

impl Parcel {
    /// A parcel that is only a descriptor.
    pub fn of_fd(fd: OwnedFd) -> Self {
        Self { fd: Some(fd), bytes: [0; 64] }
    }
}

impl<'a> Parcel<BorrowedFd<'a>> {
    /// The descriptor, which `call` needs.
    pub fn fd_for(&self, call: &'static str) -> DriverResult<BorrowedFd<'a>> {
        self.fd.ok_or_else(|| DriverError::unsupported(call, "the exporter sent no descriptor"))
    }
}

/// Lets a queue go on past its [gate](super::Driver::gate). It must not wait for any other driver call.
pub type GateOpener = Box<dyn FnOnce() -> DriverResult<()> + Send>;

/// Exports and imports the extents of providers whose [`MemorySpec`](super::MemorySpec) is
/// shareable. No call may need the right to trace another process.
///
/// # Safety
///
/// An imported extent must be the exported one's memory. Callers must pass live extents of this
/// provider with their sizes, and parcels that the same back end made: for this device, unless it
/// [imports from peers](Self::imports_from_peers).
#[allow(clippy::missing_safety_doc)]
pub unsafe trait Sharing: Send + Sync {
    /// Describes an extent for another process. It may be exported any number of times.
    unsafe fn export(&self, extent: Extent, size: usize) -> DriverResult<Parcel>;

    /// Imports a page, which is then mapped once and released through [`Pages`](super::Pages).
    /// Releasing it leaves the exporter's page as it is.
    unsafe fn import_page(&self, parcel: Parcel<BorrowedFd>, size: usize) -> DriverResult<RawPage>;

    /// Maps a slab, where the device can use it at once.
    unsafe fn import_slab(
        &self,
        parcel: Parcel<BorrowedFd>,
        size: usize,
    ) -> DriverResult<DevicePtr>;

    /// Unmaps an imported slab that no work can still touch. May wait for the device.
    unsafe fn close_slab(&self, ptr: DevicePtr, size: usize) -> DriverResult<()>;

    /// Whether it imports other devices' extents too, even those of a device that this process
    /// cannot see. If this device cannot reach the memory, the import or the grant must fail.
    fn imports_from_peers(&self) -> bool {
        false
    }

    /// Makes a page whose parcel leads to no other memory, unless that is true of every page.
    fn create_apart(&self, _size: usize) -> DriverResult<Option<RawPage>> {
        Ok(None)
    }

    /// Allocates a slab whose parcel leads to no other memory, unless that is true of every slab.
    fn alloc_apart(&self, _size: usize) -> DriverResult<Option<DevicePtr>> {
        Ok(None)
    }
}
