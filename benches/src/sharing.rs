//! Opening another process's memory. This process exports, and a child opens.

use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaContext, sys};
use serde::{Deserialize, Serialize};
use streampool::{Backend, Backing, Pool, Request, ShareHandle};

use crate::machine::Machine;
use crate::micro::time;
use crate::results::{Part, Results, median};

/// The argument that makes this program the importer.
pub const IMPORTER: &str = "--importer";

const SIZES: [(&str, usize); 2] = [("1 MiB", 1 << 20), ("1 GiB", 1 << 30)];
const ROUNDS: usize = 9;
const REPEATS: u32 = 1000;

#[derive(Serialize, Deserialize)]
enum Handle {
    Ours(Vec<u8>),
    Driver(Vec<u8>),
}

/// Microseconds for a first open, and for one of what is already open.
type Times = [f64; 2];

/// Runs the part.
pub fn run(machine: &Machine, results: &mut Results) {
    for (case, bytes) in SIZES {
        let mut add = |who, times: Result<Times>| {
            let figures =
                times.map(|[first, again]| vec![("first_us", first), ("again_us", again)]);
            results.add(Part::Sharing, case, who, figures);
        };
        add("Pages", ours(machine, Backing::Pages, false, bytes));
        add("An isolated page", ours(machine, Backing::Pages, true, bytes));
        add("Slabs", ours(machine, Backing::Slabs, false, bytes));
        if machine.is_cuda() {
            add("`cuIpcOpenMemHandle`", driver(bytes));
        }
    }
}

fn ours(machine: &Machine, backing: Backing, isolated: bool, bytes: usize) -> Result<Times> {
    let pool = Pool::builder(&machine.device).shareable(true).backing(backing).build()?;
    let request = if isolated { Request::new(bytes).isolated() } else { Request::new(bytes) };
    let mut buffer = pool.alloc(&machine.device.create_queue()?, request)?;
    let handle = buffer.export()?;
    machine.device.synchronize()?;
    let times = in_child(&Handle::Ours(handle.as_bytes().to_vec()));
    drop((buffer, pool));
    machine.device.synchronize()?;
    times
}

fn driver(bytes: usize) -> Result<Times> {
    let _context = CudaContext::new(0)?;
    let (mut ptr, mut handle) = (0, [0; size_of::<sys::CUipcMemHandle>()]);
    // SAFETY: the pointers are to locals of the right sizes, and the child has ended by the free.
    unsafe {
        sys::cuMemAlloc_v2(&mut ptr, bytes).result()?;
        sys::cuIpcGetMemHandle((&raw mut handle).cast(), ptr).result()?;
        let times = in_child(&Handle::Driver(handle.to_vec()));
        sys::cuMemFree_v2(ptr).result()?;
        times
    }
}

fn in_child(handle: &Handle) -> Result<Times> {
    let mut command = Command::new(std::env::current_exe()?);
    let mut child = command.arg(IMPORTER).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    child.stdin.take().context("no pipe")?.write_all(&serde_json::to_vec(handle)?)?;
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "the importer ended with {}", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// The child's life: reads a handle, and prints its times.
pub fn import() -> Result<()> {
    let times = match serde_json::from_reader(io::stdin())? {
        Handle::Ours(bytes) => {
            let handle = ShareHandle::from_bytes(&bytes)?;
            let device = handle.backend().parse::<Backend>()?.platform()?.device(0)?;
            let queue = device.create_queue()?;
            // SAFETY: nothing touches the block.
            let open = || Ok(unsafe { device.open_raw(&queue, &handle) }?);
            // SAFETY: as above.
            let close = |ptr| Ok(unsafe { device.close_raw(&queue, ptr) }?);
            rounds(open, close, || Ok(device.synchronize()?))?
        }
        Handle::Driver(bytes) => {
            let _context = CudaContext::new(0)?;
            let handle = sys::CUipcMemHandle { reserved: std::array::from_fn(|at| bytes[at] as _) };
            let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
            let open = || {
                let mut ptr = 0;
                // SAFETY: the pointer is to a local.
                unsafe { sys::cuIpcOpenMemHandle_v2(&mut ptr, handle, flags).result() }?;
                Ok(ptr)
            };
            // SAFETY: each close undoes one open.
            rounds(open, |ptr| Ok(unsafe { sys::cuIpcCloseMemHandle(ptr).result() }?), || Ok(()))?
        }
    };
    Ok(serde_json::to_writer(io::stdout(), &times)?)
}

/// `settle` completes the closes, so that the next round starts with nothing open.
fn rounds<T: Copy>(
    open: impl Fn() -> Result<T>,
    close: impl Fn(T) -> Result<()>,
    settle: impl Fn() -> Result<()>,
) -> Result<Times> {
    let (mut first, mut again) = (Vec::new(), Vec::new());
    for _ in 0..=ROUNDS {
        let start = Instant::now();
        let ptr = open()?;
        first.push(start.elapsed().as_nanos() as f64);
        again.push(time(|| (0..REPEATS).try_for_each(|_| open().map(drop)))?);
        (0..=REPEATS).try_for_each(|_| close(ptr))?;
        settle()?;
        // The exporter's thread goes back to sleep, as it would have before a first open.
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok([median(&first[1..]) / 1e3, median(&again[1..]) / 1e3 / f64::from(REPEATS)])
}
