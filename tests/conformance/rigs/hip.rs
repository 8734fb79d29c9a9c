//! HIP on a GPU: a stream is held by waiting for a flag in pinned memory.

use std::ffi::c_int;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::mpsc;

use libloading::Library;
use streampool::backend::{MemorySpec, RawQueue};
use streampool::{Advice, Destination, MemoryKind, Platform};

use super::{Release, Rig};
use crate::fixture::{Case, Fixture, MIB, Outcome, PATIENCE, cases, needs};
use crate::hold::A_MOMENT;
use crate::lane::Kind;

/// The runtime that the back end loaded.
static RUNTIME: LazyLock<Library> = LazyLock::new(|| {
    let chosen = std::env::var_os("STREAMPOOL_HIP_LIBRARY");
    let mut names =
        chosen.into_iter().chain(["libamdhip64.so.7".into(), "libamdhip64.so.6".into()]);
    // SAFETY: it is loaded already.
    names.find_map(|name| unsafe { Library::new(name) }.ok()).unwrap()
});

/// Calls the runtime, which must succeed.
macro_rules! hip {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: the cases pass live handles, and arguments of the header's types.
        let status = unsafe {
            type Function<F> = libloading::Symbol<'static, F>;
            let function: Function<unsafe extern "C" fn($(hip!(@infer $argument)),*) -> u32> =
                RUNTIME.get(stringify!($name)).unwrap();
            function($($argument),*)
        };
        assert_eq!(status, 0, stringify!($name));
    };
    (@infer $argument:expr) => { _ };
}

/// A flag that no other hold has had.
fn new_flag() -> &'static AtomicU32 {
    const FLAGS: usize = 1 << 14;
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    static ALL: LazyLock<&[AtomicU32]> = LazyLock::new(|| {
        let (mut flags, portable_and_mapped) = (std::ptr::null_mut::<AtomicU32>(), 3u32);
        hip!(hipHostMalloc(&raw mut flags, FLAGS * 4, portable_and_mapped));
        // SAFETY: the memory is this large, is zeroed first, and is never freed.
        unsafe {
            flags.write_bytes(0, FLAGS);
            std::slice::from_raw_parts(flags, FLAGS)
        }
    });
    &ALL[NEXT.fetch_add(1, Ordering::Relaxed)]
}

struct Hip(Platform);

pub fn open() -> Result<Box<dyn Rig>, String> {
    Ok(Box::new(Hip(streampool::hip::platform().map_err(|error| error.to_string())?)))
}

impl Rig for Hip {
    fn platform(&self) -> &Platform {
        &self.0
    }

    fn hold(&self, device: usize, queue: RawQueue) -> Release {
        let (flag, at_least) = (new_flag(), 0u32);
        hip!(hipSetDevice(device as c_int));
        hip!(hipStreamWaitValue32(queue.0, flag.as_ptr(), 1u32, at_least, u32::MAX));
        Box::new(|| flag.store(1, Ordering::SeqCst))
    }

    fn own_cases(&self) -> Vec<Case> {
        cases![hints_can_be_read_back, a_capture_survives_the_back_ends_calls]
    }
}

fn hints_can_be_read_back(t: &Fixture) -> Outcome {
    const READ_MOSTLY: u32 = 1;
    const PREFERRED: u32 = 2;
    const ACCESSED_BY: u32 = 3;
    const PREFETCHED_TO: u32 = 4;
    const HOST: c_int = -1;
    const NOBODY: c_int = -2;

    let (hints, lane) = (t.driver().hints().unwrap(), t.lane(Kind::Bare)?);
    needs(hints.lacks_prefetch(Destination::Host).is_none(), "the device takes no hints")?;
    let provider = t.driver().provider(MemorySpec::new(MemoryKind::Shared))?;
    let ptr = provider.alloc(2 * MIB)?;
    let read = |attribute: u32| {
        let mut value: c_int = 99;
        hip!(hipMemRangeGetAttribute(&raw mut value, 4usize, attribute, ptr.addr(), 2 * MIB));
        value
    };
    for (flag, attribute, expected) in [
        (Advice::SET_READ_MOSTLY, READ_MOSTLY, 1),
        (Advice::CLEAR_READ_MOSTLY, READ_MOSTLY, 0),
        (Advice::SET_PREFERRED_LOCATION, PREFERRED, 0),
        (Advice::CLEAR_PREFERRED_LOCATION, PREFERRED, NOBODY),
        (Advice::SET_PREFERRED_LOCATION_HOST, PREFERRED, HOST),
        (Advice::CLEAR_PREFERRED_LOCATION_HOST, PREFERRED, NOBODY),
        (Advice::SET_ACCESSED_BY_DEVICE, ACCESSED_BY, 0),
        (Advice::CLEAR_ACCESSED_BY_DEVICE, ACCESSED_BY, NOBODY),
        (Advice::SET_ACCESSED_BY_HOST, ACCESSED_BY, HOST),
        (Advice::CLEAR_ACCESSED_BY_HOST, ACCESSED_BY, NOBODY),
    ] {
        // SAFETY: the queue is live, and the range is shared memory.
        unsafe { hints.advise(lane.raw, ptr, 2 * MIB, flag) }?;
        assert_eq!(read(attribute), expected, "{flag:?}");
    }
    for (to, expected) in [(Destination::Device, 0), (Destination::Host, HOST)] {
        // SAFETY: as above.
        unsafe { hints.prefetch(lane.raw, ptr, 2 * MIB, to) }?;
        lane.mark().synchronize();
        assert_eq!(read(PREFETCHED_TO), expected);
    }
    // SAFETY: the slab is ours and idle.
    Ok(unsafe { provider.free(ptr, 2 * MIB) }?)
}

fn a_capture_survives_the_back_ends_calls(t: &Fixture) -> Outcome {
    let (lane, other) = (t.lane(Kind::Bare)?, t.lane(Kind::Bare)?);
    let (captures, earlier, elsewhere) =
        (t.driver().captures().unwrap(), lane.mark(), other.mark());
    let (mut graph, mut exec, global) = (0usize, 0usize, 0u32);
    let (tell, gone) = mpsc::channel();

    hip!(hipStreamBeginCapture(lane.raw.0, global));
    let ptr = t.scratch(MIB);
    assert!(t.free_memory() > 0 && !earlier.is_complete());
    elsewhere.synchronize();
    assert!(elsewhere.is_complete());
    lane.fill(ptr, MIB, 6);
    // SAFETY: the queues are live.
    unsafe {
        assert!(captures.capture_id(lane.raw)?.is_some());
        assert_eq!(captures.capture_id(other.raw)?, None);
        captures.on_graph_gone(lane.raw, Box::new(move || _ = tell.send(())))?;
    }
    hip!(hipStreamEndCapture(lane.raw.0, &raw mut graph));

    hip!(hipGraphInstantiateWithFlags(&raw mut exec, graph, 0u64));
    hip!(hipGraphDestroy(graph));
    let hold = t.hold(&lane);
    hip!(hipGraphLaunch(exec, lane.raw.0));
    hip!(hipGraphExecDestroy(exec));
    assert!(gone.recv_timeout(A_MOMENT).is_err());
    hold.release();
    t.device.synchronize()?;
    gone.recv_timeout(PATIENCE)?;
    t.expect(ptr, MIB, 6);
    Ok(())
}
