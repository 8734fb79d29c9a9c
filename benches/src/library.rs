//! The section on pairs through the real shared library.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use streampool::{DevicePtr, Error};
use streampool_cli::replay::{Allocator, Counters};

use crate::calls::{SIZES, pair_row};
use crate::cases::Pairs;
use crate::contender::{Contender, DriverPool, Ours};
use crate::machine::Machine;
use crate::report::Target::AtLeast;
use crate::report::{Report, cell, figure, header, ratio};

const FILE: &str = "libstreampool.so";

/// A pointer to one of the library's opaque types.
type Handle = usize;

/// A pool of the library's own copy of a device.
struct Library {
    loaded: libloading::Library,
    alloc: unsafe extern "C" fn(Handle, Handle, usize, &mut DevicePtr) -> c_int,
    free: unsafe extern "C" fn(Handle, DevicePtr) -> c_int,
    device: Handle,
    pool: Handle,
}

/// Calls a function that is not timed, with arguments of the header's types.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),*)) => {
        match $library.loaded.get::<unsafe extern "C" fn($(call!(@infer $argument)),*) -> c_int>(stringify!($name)) {
            Ok(function) => {
                let status = function($($argument),*);
                $library.check(status)
            }
            Err(error) => Err(Error::Unsupported(error.to_string())),
        }
    };
    (@infer $argument:expr) => { _ };
}

impl Library {
    fn load() -> Result<libloading::Library> {
        let program = std::env::current_exe()?;
        // `cargo bench` runs the program from `deps`, which Cargo also keeps the library in.
        let path = Some(program.with_file_name(FILE)).filter(|path| path.exists());
        // SAFETY: the library has no initialiser.
        Ok(unsafe { libloading::Library::new(path.unwrap_or(PathBuf::from(FILE))) }?)
    }

    fn open(loaded: libloading::Library, machine: &Machine) -> Result<Self> {
        let backend = CString::new(machine.device.platform().name())?;
        // SAFETY: the types are the header's, and the outputs are valid.
        unsafe {
            let (alloc, free) = (*loaded.get("streampool_alloc")?, *loaded.get("streampool_free")?);
            let mut this = Self { loaded, alloc, free, device: 0, pool: 0 };
            call!(this, streampool_device_get(backend.as_ptr(), 0_usize, &raw mut this.device))?;
            call!(this, streampool_default_pool(this.device, 0 as c_int, &raw mut this.pool))?;
            Ok(this)
        }
    }

    /// Switches to a new pool, which a free is slower to find than the default one.
    fn use_own_pool(&mut self) -> Result<()> {
        let options = size_of::<usize>(); // a struct with only its size
        // SAFETY: the device is live, and the pointers valid.
        Ok(unsafe {
            call!(self, streampool_pool_create(self.device, &raw const options, &raw mut self.pool))
        }?)
    }

    #[inline]
    fn check(&self, status: c_int) -> streampool::Result<()> {
        if status == 0 { Ok(()) } else { Err(self.last_error()) }
    }

    #[cold]
    fn last_error(&self) -> Error {
        // SAFETY: the type is the header's, and the text is this thread's.
        Error::Unsupported(unsafe {
            match self.loaded.get::<extern "C" fn() -> *const c_char>("streampool_last_error") {
                Ok(message) => CStr::from_ptr(message()).to_string_lossy().into(),
                Err(error) => error.to_string(),
            }
        })
    }

    /// As [`Contender::pairs`]: each case starts from an empty pool.
    fn pairs(&self, machine: &Machine, case: Pairs) -> Result<Vec<Duration>> {
        let (runs, mut released) = (case.time(machine, self)?, 0_usize);
        self.synchronize()?;
        // SAFETY: the pool is live, and the output valid.
        unsafe { call!(self, streampool_pool_trim(self.pool, 0_usize, &raw mut released)) }?;
        Ok(runs)
    }
}

/// A registered queue, and the function that destroys it.
struct Queue(Handle, unsafe extern "C" fn(Handle) -> c_int);

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the queue is ours. The call fails only for a null one.
        assert_eq!(unsafe { self.1(self.0) }, 0);
    }
}

impl Allocator for Library {
    type Queue = Queue;

    fn create_queue(&self) -> streampool::Result<Queue> {
        let mut queue: Handle = 0;
        // SAFETY: the type is the header's, the device is live, and the output valid.
        unsafe {
            let destroy = self.loaded.get("streampool_queue_destroy");
            let destroy = *destroy.map_err(|error| Error::Unsupported(error.to_string()))?;
            call!(self, streampool_queue_create(self.device, &raw mut queue))?;
            Ok(Queue(queue, destroy))
        }
    }

    #[inline]
    fn alloc(&self, queue: &Queue, bytes: usize) -> streampool::Result<DevicePtr> {
        let mut ptr = DevicePtr::NULL;
        // SAFETY: the handles are live.
        self.check(unsafe { (self.alloc)(self.pool, queue.0, bytes, &mut ptr) }).map(|()| ptr)
    }

    #[inline]
    unsafe fn free(&self, queue: &Queue, ptr: DevicePtr) -> streampool::Result<()> {
        // SAFETY: the queue is live, and the caller passes an unused block.
        self.check(unsafe { (self.free)(queue.0, ptr) })
    }

    fn synchronize(&self) -> streampool::Result<()> {
        // SAFETY: the device is live.
        unsafe { call!(self, streampool_device_synchronize(self.device)) }
    }

    fn counters(&self) -> streampool::Result<Counters> {
        Err(Error::Unsupported("this section replays no trace".into()))
    }
}

/// Runs the section.
pub fn run(machine: &Machine, peers: &[Box<dyn Contender>], report: &mut Report) -> Result<()> {
    let (ours, own) = match Library::load() {
        Ok(loaded) => {
            let mut library = Library::open(loaded, machine)?;
            let ours = pair_row("streampool, C library", report, |c| library.pairs(machine, c));
            library.use_own_pool()?;
            let name = "streampool, C library, own pool";
            (Some(ours), Some(pair_row(name, report, |case| library.pairs(machine, case))))
        }
        Err(error) => {
            let hint = "`cargo build --release` makes it";
            report.note(&format!("**The C library was not run:** {error:#}; {hint}."))?;
            (None, None)
        }
    };
    let rust = pair_row("streampool, Rust", report, |case| Ours::Default.pairs(machine, case));
    let driver = peers.iter().find(|peer| peer.name() == DriverPool.name());
    let driver = driver.map(|peer| pair_row(&peer.name(), report, |c| peer.pairs(machine, c)));

    let mut rows = vec![header(["Allocator"].into_iter().chain(SIZES.map(|size| size.0)))];
    for row in ours.iter().chain(&own).chain([&rust]).chain(&driver) {
        let times = row.pairs.map(|ns| cell(ns, |ns| figure(ns, 1)));
        rows.push([row.name.clone()].into_iter().chain(times).collect());
    }
    let caption = "Nanoseconds for `streampool_alloc` and `streampool_free` in the shared library, \
                   on a registered queue, timed as under *Calls*. The free names no pool.";
    report.table("C library", caption, &rows)?;
    for (at, (size, ..)) in SIZES.into_iter().enumerate() {
        let [theirs, ours] = [&driver, &ours].map(|row| row.as_ref().and_then(|row| row.pairs[at]));
        let name = format!("Pair through the C library, {size}: speed over the driver pool's");
        report.bar(name, AtLeast(12.0), ratio(theirs, ours));
    }
    Ok(())
}
