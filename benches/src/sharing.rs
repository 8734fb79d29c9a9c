//! Opening another process's memory. This process exports, and a child opens.

use std::io::{self, BufRead, BufReader, Write};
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

/// Microseconds for the first open of new memory, for one after a close, and for one of what is
/// already open.
type Times = [f64; 3];

/// Runs the part.
pub fn run(machine: &Machine, results: &mut Results) {
    for (case, bytes) in SIZES {
        let mut add = |who, times: Result<Times>| {
            let names = ["first_us", "reopen_us", "again_us"];
            let figures = times.map(|times| names.into_iter().zip(times).collect());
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
    let queue = machine.device.create_queue()?;
    in_child(|open| {
        let mut buffer = pool.alloc(&queue, request)?;
        let handle = buffer.export()?;
        machine.device.synchronize()?;
        let times = open(Handle::Ours(handle.as_bytes().to_vec()));
        drop(buffer);
        machine.device.synchronize()?;
        // This takes the child's mappings back.
        pool.trim(0)?;
        times
    })
}

fn driver(bytes: usize) -> Result<Times> {
    let _context = CudaContext::new(0)?;
    let (mut ptr, mut handle) = (0, [0; size_of::<sys::CUipcMemHandle>()]);
    // SAFETY: the pointers are to locals of the right sizes, and the child has closed by the free.
    in_child(|open| unsafe {
        sys::cuMemAlloc_v2(&mut ptr, bytes).result()?;
        sys::cuIpcGetMemHandle((&raw mut handle).cast(), ptr).result()?;
        let times = open(Handle::Driver(handle.to_vec()));
        sys::cuMemFree_v2(ptr).result()?;
        times
    })
}

type Open<'a> = &'a mut dyn FnMut(Handle) -> Result<Times>;

/// The medians of several rounds with one child, each of which has it open a new block.
fn in_child(mut round: impl FnMut(Open) -> Result<Times>) -> Result<Times> {
    let mut command = Command::new(std::env::current_exe()?);
    let mut child = command.arg(IMPORTER).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut handles = child.stdin.take().context("no pipe")?;
    let mut answers = BufReader::new(child.stdout.take().context("no pipe")?).lines();
    let mut open = move |handle| {
        writeln!(handles, "{}", serde_json::to_string(&handle)?)?;
        Ok(serde_json::from_str(&answers.next().context("the importer ended early")??)?)
    };
    let rounds: Result<Vec<_>> = (0..=ROUNDS).map(|_| round(&mut open)).collect();
    drop(open);
    let (status, rounds) = (child.wait()?, rounds?);
    ensure!(status.success(), "the importer ended with {status}");
    // The first round connects, and starts the driver.
    Ok(std::array::from_fn(|at| median(&rounds[1..].iter().map(|it| it[at]).collect::<Vec<_>>())))
}

/// The child's life: reads handles, and prints their times.
pub fn import() -> Result<()> {
    let mut context = None;
    for line in io::stdin().lines() {
        let times = match serde_json::from_str(&line?)? {
            Handle::Ours(bytes) => {
                let handle = ShareHandle::from_bytes(&bytes)?;
                let device = handle.backend().parse::<Backend>()?.platform()?.device(0)?;
                let queue = device.create_queue()?;
                // SAFETY: nothing touches the block.
                let open = || Ok(unsafe { device.open_raw(&queue, &handle) }?);
                // SAFETY: as above.
                let close = |ptr| Ok(unsafe { device.close_raw(&queue, ptr) }?);
                opens(open, close, || Ok(device.synchronize()?))?
            }
            Handle::Driver(bytes) => {
                context = context.map_or_else(|| CudaContext::new(0), Ok).map(Some)?;
                let handle =
                    sys::CUipcMemHandle { reserved: std::array::from_fn(|at| bytes[at] as _) };
                let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
                let open = || {
                    let mut ptr = 0;
                    // SAFETY: the pointer is to a local.
                    unsafe { sys::cuIpcOpenMemHandle_v2(&mut ptr, handle, flags).result() }?;
                    Ok(ptr)
                };
                // SAFETY: each close undoes one open.
                let close = |ptr| Ok(unsafe { sys::cuIpcCloseMemHandle(ptr).result() }?);
                opens(open, close, || Ok(()))?
            }
        };
        println!("{}", serde_json::to_string(&times)?);
    }
    Ok(())
}

/// `settle` completes the closes, so that the next open starts with nothing open.
fn opens<T: Copy>(
    open: impl Fn() -> Result<T>,
    close: impl Fn(T) -> Result<()>,
    settle: impl Fn() -> Result<()>,
) -> Result<Times> {
    let pass = || -> Result<_> {
        // The exporter's thread goes back to sleep, as it would have before a message.
        std::thread::sleep(Duration::from_millis(5));
        let start = Instant::now();
        let ptr = open()?;
        let opening = start.elapsed().as_nanos() as f64;
        let again = time(|| (0..REPEATS).try_for_each(|_| open().map(drop)))?;
        (0..=REPEATS).try_for_each(|_| close(ptr))?;
        settle().map(|()| (opening / 1e3, again / 1e3 / f64::from(REPEATS)))
    };
    let ((first, _), (reopen, again)) = (pass()?, pass()?);
    Ok([first, reopen, again])
}
