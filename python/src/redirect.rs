//! Sending one library's calls to the CUDA driver through the pool, with nothing preloaded.

use std::error::Error;
use std::ffi::CString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::abi::{PT_GNU_RELRO, SHT_RELA};
use elf::endian::NativeEndian;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use rustix::mm::{MprotectFlags, mprotect};
use streampool::internal::Library;

/// Loads JAX's plug-in for good, and points its imports of `dlsym`, by which it finds the driver, at
/// ours.
#[pyfunction]
pub fn redirect(py: Python<'_>, library: PathBuf) -> PyResult<()> {
    let failed = |error| PyOSError::new_err(format!("{}: {error}", library.display()));
    py.detach(|| replace_dlsym(&library).map_err(failed))?;
    // Under `exec`, its calls cannot be told from those of other native code.
    let caller = if streampool_interpose::is_preloaded() { Library::Native } else { Library::Jax };
    streampool_interpose::attribute_ordered_blocks(caller);
    Ok(())
}

/// How often a redirected library has configured one of the driver's pools.
#[pyfunction]
pub fn pools_configured() -> usize {
    streampool_interpose::pools_configured()
}

fn replace_dlsym(library: &Path) -> Result<(), Box<dyn Error>> {
    let mut file = ElfStream::<NativeEndian, _>::open_stream(File::open(library)?)?;
    let (symbols, names) = file.dynamic_symbol_table()?.ok_or("it has no symbols")?;
    let dlsym = symbols.iter().position(|it| names.get(it.st_name as usize).ok() == Some("dlsym"));
    let mut slots = Vec::new();
    for section in file.section_headers().clone().iter().filter(|it| it.sh_type == SHT_RELA) {
        let imports = file.section_data_as_relas(section)?;
        slots.extend(imports.filter(|it| Some(it.r_sym as usize) == dlsym).map(|it| it.r_offset));
    }
    if slots.is_empty() {
        return Err("it does not import dlsym".into());
    }

    let (base, page) = (load(library)?, rustix::param::page_size());
    let page_of = |offset: u64| (base + offset as usize) / page * page;
    // The loader has made the whole pages of this segment read-only.
    let sealed = file.segments().iter().find(|it| it.p_type == PT_GNU_RELRO);
    let sealed = sealed.map_or(0..0, |it| page_of(it.p_vaddr)..page_of(it.p_vaddr + it.p_memsz));
    for slot in slots {
        // SAFETY: the loader wrote the address of `dlsym` there, and ours has the same type.
        unsafe {
            mprotect(page_of(slot) as _, page, MprotectFlags::READ | MprotectFlags::WRITE)?;
            *((base + slot as usize) as *mut *const ()) = streampool_interpose::dlsym as _;
            if sealed.contains(&page_of(slot)) {
                mprotect(page_of(slot) as _, page, MprotectFlags::READ)?;
            }
        }
    }
    Ok(())
}

/// Returns what the loader added to the library's addresses.
fn load(library: &Path) -> Result<usize, Box<dyn Error>> {
    let (path, mut map) =
        (CString::new(library.as_os_str().as_bytes())?, std::ptr::null::<usize>());
    // SAFETY: the caller was about to load it. That figure is the first field of a link map.
    unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY);
        if handle.is_null()
            || libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) != 0
        {
            return Err(std::ffi::CStr::from_ptr(libc::dlerror()).to_string_lossy().into());
        }
        Ok(*map)
    }
}
