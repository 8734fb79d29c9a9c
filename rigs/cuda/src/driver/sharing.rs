//! Memory for other processes. At its first export a page or slab moves into a file in the run's
//! folder, which each process then maps.

use std::ffi::{c_int, c_uint};
use std::fs::{self, File};
use std::io;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use memmap2::MmapRaw;
use streampool_pool::backend::{Extent, RawPage};

use super::captures::forbid_by_mode;
use super::contexts::current;
use super::devices::can_reach;
use super::pages::Page;
use super::slabs::{Kind, Place, free};
use super::state::*;

pub const POSIX_FD: c_uint = 1;
const LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
/// A file's last byte is the number of the memory's GPU, or this.
const HOST: u8 = u8::MAX;

/// `CUipcMemHandle`, which names a file.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
struct Name {
    process: [u8; 4],
    serial: [u8; 8],
    unused: [u8; 52],
}

impl Name {
    fn process(&self) -> u32 {
        u32::from_ne_bytes(self.process)
    }

    fn path(&self) -> PathBuf {
        let file = format!("memory-{}-{}", self.process(), usize::from_ne_bytes(self.serial));
        crate::run::folder().unwrap_or_else(std::env::temp_dir).join(file)
    }

    fn open(&self) -> io::Result<File> {
        File::options().read(true).write(true).open(self.path())
    }
}

/// The mapped file behind a page or slab. It must outlive the simulator's extent.
pub struct Shared {
    map: MmapRaw,
    name: Option<Name>,
    /// How often this process has opened a slab and not closed it.
    opens: usize,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(name) = self.name.filter(|name| name.process() == std::process::id()) {
            _ = fs::remove_file(name.path());
        }
    }
}

fn system(_: io::Error) -> Failure {
    status(CUDA_ERROR_OPERATING_SYSTEM)
}

impl Shared {
    unsafe fn keep(extent: Extent, file: &File, name: Option<Name>) -> Outcome<Self> {
        let shared = Self { map: MmapRaw::map_raw(file).map_err(system)?, name, opens: 1 };
        sim().keep_in(extent, shared.map.as_mut_ptr());
        Ok(shared)
    }

    /// The name of an extent's file, which is made if `slot` has none.
    unsafe fn export(
        slot: &mut Option<Self>,
        serial: usize,
        extent: Extent,
        (size, place): (usize, Place),
    ) -> Outcome<Name> {
        if slot.is_none() {
            let process = std::process::id().to_ne_bytes();
            let name = Name { process, serial: serial.to_ne_bytes(), unused: [0; _] };
            let file = File::create_new(name.path()).map_err(system)?;
            let last = if let Place::Gpu(gpu) = place { gpu as u8 } else { HOST };
            file.write_all_at(&[last], size as u64).map_err(system)?;
            *slot = Some(Self::keep(extent, &file, Some(name))?);
        }
        Ok(slot.as_ref().and_then(|shared| shared.name).expect("an export has a name"))
    }
}

/// The size and place of the memory in a file.
fn describe(file: &File) -> Outcome<(usize, Place)> {
    let (size, mut last) = (file.metadata().map_err(system)?.len().saturating_sub(1), [0]);
    file.read_exact_at(&mut last, size).map_err(|_| status(CUDA_ERROR_INVALID_VALUE))?;
    Ok((size as usize, if last == [HOST] { Place::Host } else { Place::Gpu(last[0].into()) }))
}

api! {
    fn cuMemExportToShareableHandle(fd: *mut c_int, handle: usize, how: c_uint, flags: u64) {
        require(how == POSIX_FD && flags == 0, "bad type or flags")?;
        let mut tables = tables();
        let (serial, page) = (tables.new_handle(), tables.page(handle)?);
        require(page.exportable, "the page was not made for that")?;
        let extent = Extent::Page(RawPage(handle));
        let name = Shared::export(&mut page.shared, serial, extent, (page.size, page.place))?;
        *fd = name.open().map_err(system)?.into_raw_fd();
    }

    // The descriptor stays the caller's.
    fn cuMemImportFromShareableHandle(handle: *mut usize, fd: usize, how: c_uint) {
        require(how == POSIX_FD && c_int::try_from(fd).is_ok(), "not a descriptor")?;
        let file =
            File::from(BorrowedFd::borrow_raw(fd as _).try_clone_to_owned().map_err(system)?);
        let ((size, place), mut tables) = (describe(&file)?, tables());
        let mut page = Page::new(size, place);
        page.imported = true;
        *handle = tables.add_page(page)?;
        tables.page(*handle)?.shared =
            Some(Shared::keep(Extent::Page(RawPage(*handle)), &file, None)?);
    }

    // Programs try this on memory of any sort, so a refusal is no finding.
    fn cuIpcGetMemHandle(handle: *mut Name, ptr: usize) {
        current()?;
        let mut tables = tables();
        let own = tables.slab_at(ptr).filter(|(_, slab)| slab.kind == Kind::Device);
        let own = own.filter(|(_, slab)| slab.details.pool == 0);
        let (base, serial) = (own.ok_or(status(CUDA_ERROR_INVALID_VALUE))?.0, tables.new_handle());
        let slab = tables.slabs.get_mut(&base).expect("it was just found");
        let (extent, place) = (Extent::Slab(slab.simulated), Place::Gpu(GPUS[slab.context.device]));
        *handle = Shared::export(&mut slab.shared, serial, extent, (slab.size, place))?;
    }

    fn cuIpcOpenMemHandle_v2(ptr: *mut usize, name: Name, flags: c_uint) {
        let context = current()?;
        require(flags == LAZY_ENABLE_PEER_ACCESS, "the one flag must be given")?;
        let foreign = name.process() != std::process::id();
        require_or(foreign, CUDA_ERROR_INVALID_CONTEXT, "the exporter cannot open its own handle")?;
        forbid_by_mode()?;
        let mut tables = tables();
        for (&base, slab) in
            tables.slabs.iter_mut().filter(|it| it.1.context.family == context.family)
        {
            if let Some(shared) = slab.shared.as_mut().filter(|shared| shared.name == Some(name)) {
                (*ptr, shared.opens) = (base, shared.opens + 1);
                return Ok(());
            }
        }
        let lives = Path::new("/proc").join(name.process().to_string()).exists();
        let file = name.open().ok().filter(|_| lives).ok_or(status(CUDA_ERROR_INVALID_HANDLE))?;
        let (size, place) = describe(&file)?;
        if !matches!(place, Place::Gpu(gpu) if can_reach(context.device, gpu)) {
            return Err(status(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED));
        }
        *ptr = tables.add_slab(context, Kind::Opened, size, None)?;
        let slab = tables.slabs.get_mut(&*ptr).expect("it was just added");
        slab.shared = Some(Shared::keep(Extent::Slab(slab.simulated), &file, Some(name))?);
    }

    fn cuIpcCloseMemHandle(ptr: usize) {
        let shared = |slab: &mut super::slabs::Slab| {
            slab.shared.as_mut().is_some_and(|shared| {
                let others = shared.opens > 1;
                shared.opens -= usize::from(others);
                others
            })
        };
        let still_open = tables().slabs.get_mut(&ptr).is_some_and(shared);
        if !still_open {
            free(ptr, &[Kind::Opened], CUDA_ERROR_INVALID_VALUE)?;
        }
    }
}
