//! Sharing between platforms over one simulator, each of which stands for a process.
//!
//! A parcel names its memory twice, by its bytes and by its descriptor, so that a stand-in for a
//! vendor's driver can pass on whichever that driver has. Memory lasts until its last owner, the
//! exporter or an importer, lets go.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use streampool_pool::backend::{
    DriverErrorKind, DriverResult, Extent, GateOpener, Parcel, RawPage, RawQueue, Sharing,
};
use streampool_pool::{DevicePtr, MemoryKind};

use crate::ViolationKind::{BadCall, DeadHandle};
use crate::clock::Clock;
use crate::memory::{Region, SLAB_ALIGNMENT};
use crate::provider::SimProvider;
use crate::schedule::Action;
use crate::world::World;
use crate::{Call, SimDriver};

/// Exported pages and slabs, by physical address.
#[derive(Default)]
pub(crate) struct Exports(HashMap<usize, Export>);

struct Export {
    size: usize,
    device: usize,
    paged: bool,
    /// The exporter, until it lets go, and each import.
    owners: usize,
    /// The inodes of the pipes that are its descriptors.
    inodes: Vec<u64>,
}

impl Exports {
    /// Takes one owner from the memory at `physical`. Says whether others are left.
    pub fn leave(&mut self, physical: usize) -> bool {
        let Some(export) = self.0.get_mut(&physical) else { return false };
        export.owners -= 1;
        export.owners > 0 || self.0.remove(&physical).is_none()
    }
}

fn inode(fd: BorrowedFd) -> std::io::Result<u64> {
    Ok(File::from(fd.try_clone_to_owned()?).metadata()?.ino())
}

impl SimDriver {
    /// Tells this simulator's parcels from those of any other.
    fn mark(&self) -> [u8; 16] {
        (u128::from(std::process::id()) << 64 | Arc::as_ptr(&self.shared).addr() as u128)
            .to_le_bytes()
    }

    /// Adds an owner to a parcel's memory, and gives its physical address, size and device.
    fn claim(
        &self,
        world: &mut World,
        parcel: &Parcel<BorrowedFd>,
        paged: bool,
    ) -> DriverResult<(usize, usize, usize)> {
        let exports = &mut world.memory.exports.0;
        let found = match parcel.fd.map(inode) {
            Some(Ok(inode)) => exports.iter_mut().find(|(_, it)| it.inodes.contains(&inode)),
            None if parcel.bytes.starts_with(&self.mark()) => {
                let physical = usize::from_le_bytes(*parcel.bytes.last_chunk().expect("it has 64"));
                exports.iter_mut().find(|(at, _)| **at == physical)
            }
            _ => None,
        };
        match found {
            Some((&physical, export)) if export.paged == paged => {
                export.owners += 1;
                Ok((physical, export.size, export.device))
            }
            Some(_) => world.refuse(BadCall, "the parcel is of another backing"),
            None => {
                Err(world.error(DriverErrorKind::Unsupported, "this simulator did not export it"))
            }
        }
    }

    /// Holds a queue until the result is called.
    pub(crate) fn close_gate(&self, queue: RawQueue) -> DriverResult<GateOpener> {
        let mut world = self.enter(Call::Gate)?;
        let queue = world.resolve_own(self.ordinal, queue)?;
        world.forbid_capturing(queue)?;
        let (id, shared) = (world.next_id(), self.shared.clone());
        world.schedule.holds.insert(id, None);
        world.enqueue(queue, Clock::default(), Action::Gate(id));
        Ok(Box::new(move || {
            let mut world = shared.lock();
            world.schedule.holds.remove(&id);
            world.tick(0);
            shared.released.notify_all();
            Ok(())
        }))
    }
}

// SAFETY: an import has the physical addresses of what was exported. Its size is the exporter's,
// and the calls that map or close it check that.
unsafe impl Sharing for SimDriver {
    unsafe fn export(&self, extent: Extent, _size: usize) -> DriverResult<Parcel> {
        let mut world = self.enter(Call::Export)?;
        let memory = &world.memory;
        let found = match extent {
            Extent::Page(page) => {
                memory.pages.get(&page.0).map(|it| (it.physical, it.size, it.device))
            }
            Extent::Slab(ptr) => (memory.regions.get(&ptr.addr()))
                .filter(|it| it.page.is_none() && it.kind == MemoryKind::Device)
                .map(|it| (it.physical, it.size, it.device)),
        };
        let Some((physical, size, device)) = found else {
            return world.refuse(DeadHandle, format!("{extent:x?} is not device memory"));
        };
        let pipe =
            std::io::pipe().and_then(|(end, _)| Ok((inode(end.as_fd())?, OwnedFd::from(end))));
        let (inode, fd) =
            pipe.map_err(|why| world.error(DriverErrorKind::Other, why.to_string()))?;
        let paged = matches!(extent, Extent::Page(_));
        let new = Export { size, device, paged, owners: 1, inodes: Vec::new() };
        world.memory.exports.0.entry(physical).or_insert(new).inodes.push(inode);
        let mut parcel = Parcel::of_fd(fd);
        parcel.bytes[..16].copy_from_slice(&self.mark());
        parcel.bytes[56..].copy_from_slice(&physical.to_le_bytes());
        Ok(parcel)
    }

    unsafe fn import_page(&self, parcel: Parcel<BorrowedFd>, _: usize) -> DriverResult<RawPage> {
        let mut world = self.enter(Call::Import)?;
        let (physical, size, device) = self.claim(&mut world, &parcel, true)?;
        Ok(world.add_page(device, physical, size, true))
    }

    unsafe fn import_slab(&self, parcel: Parcel<BorrowedFd>, _: usize) -> DriverResult<DevicePtr> {
        let mut world = self.enter(Call::Import)?;
        let (physical, size, device) = self.claim(&mut world, &parcel, false)?;
        let base = world.memory.take_addresses(size, SLAB_ALIGNMENT).expect("addresses abound");
        let region = Region {
            size,
            physical,
            device,
            kind: MemoryKind::Device,
            page: None,
            granted: Arc::new(AtomicU64::new(1 << self.ordinal)),
            host: None,
            imported: true,
            uses: Default::default(),
        };
        world.memory.regions.insert(base, region);
        Ok(DevicePtr::new(base))
    }

    unsafe fn close_slab(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        let mut world = self.enter(Call::CloseSlab)?;
        if !world.memory.regions.get(&ptr.addr()).is_some_and(|region| region.imported) {
            return world.refuse(DeadHandle, format!("nothing was imported at {ptr}"));
        }
        world.free_slab(ptr, size)
    }
}

// SAFETY: these are the driver's calls.
unsafe impl Sharing for SimProvider {
    unsafe fn export(&self, extent: Extent, size: usize) -> DriverResult<Parcel> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.driver.export(extent, size) }
    }

    unsafe fn import_page(&self, parcel: Parcel<BorrowedFd>, size: usize) -> DriverResult<RawPage> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.driver.import_page(parcel, size) }
    }

    /// The provider's peers reach an imported slab as they do its own.
    unsafe fn import_slab(
        &self,
        parcel: Parcel<BorrowedFd>,
        size: usize,
    ) -> DriverResult<DevicePtr> {
        // SAFETY: the caller's promises are the same.
        let ptr = unsafe { self.driver.import_slab(parcel, size) }?;
        let regions = &mut self.driver.shared.lock().memory.regions;
        regions.get_mut(&ptr.addr()).expect("it was just imported").granted = self.granted.clone();
        Ok(ptr)
    }

    unsafe fn close_slab(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.driver.close_slab(ptr, size) }
    }

    fn imports_from_peers(&self) -> bool {
        true
    }
}
