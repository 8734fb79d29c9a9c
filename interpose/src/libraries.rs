//! The libraries that keep the driver's allocator.
//!
//! They are known by the call stack, since several may call through one shared CUDA runtime.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::sync::{LazyLock, PoisonError, RwLock};

/// NCCL, NVSHMEM and the parts of UCX, which register what they allocate with a network card.
const NETWORKING: [&str; 6] = ["nccl", "nvshmem", "ucm", "ucp", "ucs", "uct"];
/// Enough to get past ourselves and the runtime, in a build with no inlining.
const FRAMES: usize = 32;

/// Those that `streampool exec --exclude` named.
static NAMED: LazyLock<Vec<String>> = LazyLock::new(|| {
    let list = std::env::var("STREAMPOOL_EXEC_EXCLUDE").unwrap_or_default();
    list.split(',').filter(|name| !name.is_empty()).map(str::to_owned).collect()
});

/// The addresses of those that are loaded, as of this many loads and unloads.
#[derive(Default)]
struct Loaded {
    changes: u64,
    ranges: Vec<Range<usize>>,
}

/// Whether the user has named any. The others register no stream-ordered memory.
#[inline]
pub(crate) fn any_named() -> bool {
    !NAMED.is_empty()
}

/// Whether this call comes from one of them.
pub(crate) fn is_excluded_caller() -> bool {
    static LOADED: RwLock<Loaded> = RwLock::new(Loaded { changes: 0, ranges: Vec::new() });
    let known = || LOADED.read().unwrap_or_else(PoisonError::into_inner);
    let mut now = Loaded::default();
    // SAFETY: both callbacks take a `Loaded`.
    let visit = |with, now: &mut Loaded| unsafe {
        libc::dl_iterate_phdr(Some(with), std::ptr::from_mut(now).cast())
    };
    visit(count_changes as Visitor, &mut now);
    if now.changes != known().changes {
        visit(add_if_excluded, &mut now);
        *LOADED.write().unwrap_or_else(PoisonError::into_inner) = now;
    }
    if known().ranges.is_empty() {
        return false;
    }
    let mut frames = [std::ptr::null_mut(); FRAMES];
    // SAFETY: there is room for that many.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), FRAMES as c_int) } as usize;
    let known = known();
    frames[..count].iter().any(|frame| known.ranges.iter().any(|it| it.contains(&frame.addr())))
}

type Visitor = unsafe extern "C" fn(*mut libc::dl_phdr_info, usize, *mut c_void) -> c_int;

unsafe extern "C" fn count_changes(
    info: *mut libc::dl_phdr_info,
    _: usize,
    to: *mut c_void,
) -> c_int {
    (*to.cast::<Loaded>()).changes = (*info).dlpi_adds + (*info).dlpi_subs;
    1
}

unsafe extern "C" fn add_if_excluded(
    info: *mut libc::dl_phdr_info,
    _: usize,
    to: *mut c_void,
) -> c_int {
    let info = &*info;
    let path = CStr::from_ptr(info.dlpi_name).to_string_lossy();
    let file = path.rsplit('/').next().unwrap_or_default();
    let is_it = |name| file.starts_with(name) || file.trim_start_matches("lib").starts_with(name);
    if NETWORKING.into_iter().chain(NAMED.iter().map(String::as_str)).any(is_it) {
        let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
        let ranges = headers.iter().filter(|it| it.p_type == libc::PT_LOAD).map(|it| {
            let start = (info.dlpi_addr + it.p_vaddr) as usize;
            start..start + it.p_memsz as usize
        });
        (*to.cast::<Loaded>()).ranges.extend(ranges);
    }
    0
}
