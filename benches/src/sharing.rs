//! The section on opening another process's memory. This process exports, and a child opens.

use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use cudarc::driver::sys;
use serde::{Deserialize, Serialize};
use streampool::{Backend, Backing, Pool, Request, ShareHandle};

use crate::cases::median;
use crate::cuda::{Context, call, failure};
use crate::machine::Machine;
use crate::report::Target::AtLeast;
use crate::report::{Report, cell, figure, header, ratio};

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

/// Microseconds for one open.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Times {
    first: f64,
    again: f64,
}

/// Runs the section.
pub fn run(machine: &Machine, with_driver: bool, report: &mut Report) -> Result<()> {
    let names =
        SIZES.iter().flat_map(|(size, _)| [format!("{size}, first"), format!("{size}, again")]);
    let mut rows = vec![header(["Opened with".to_owned()].into_iter().chain(names))];
    let mut row = |who: &str, time: &dyn Fn(usize) -> Result<Times>, report: &mut Report| {
        let times =
            SIZES.map(|(size, bytes)| report.keep(&format!("µs to open {size}"), who, time(bytes)));
        let cells =
            times.map(|t| [cell(t, |t| figure(t.first, 0)), cell(t, |t| figure(t.again, 2))]);
        rows.push([who.to_owned()].into_iter().chain(cells.into_iter().flatten()).collect());
        times
    };
    for (who, backing, isolated) in [
        ("streampool, pages", Backing::Pages, false),
        ("streampool, an isolated page", Backing::Pages, true),
        ("streampool, slabs", Backing::Slabs, false),
    ] {
        let times = row(who, &|bytes| ours(machine, backing, isolated, bytes), report);
        for ((size, _), times) in SIZES.into_iter().zip(times) {
            let gain = ratio(times.map(|t| t.first), times.map(|t| t.again));
            report.bar(format!("Open {size} ({who}): first time over again"), AtLeast(10.0), gain);
        }
    }
    if with_driver {
        row("`cuIpcOpenMemHandle`", &driver, report);
    }
    let caption = "Microseconds for another process to open a block: the median of nine rounds, \
                   after one to warm up. *First* is with nothing of that exporter open, so ours \
                   includes connecting to it. *Again* is the mean of 1,000 further opens.";
    report.table("Sharing", caption, &rows)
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
    Context::primary()?;
    let (mut ptr, mut handle) = (0, [0; size_of::<sys::CUipcMemHandle>()]);
    // SAFETY: the pointers are to locals of the right sizes, and the child has ended by the free.
    unsafe {
        call!(cuMemAlloc_v2(&mut ptr, bytes))?;
        call!(cuIpcGetMemHandle((&raw mut handle).cast(), ptr))?;
        let times = in_child(&Handle::Driver(handle.to_vec()));
        call!(cuMemFree_v2(ptr))?;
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
            time(open, close, || Ok(device.synchronize()?))?
        }
        Handle::Driver(bytes) => {
            Context::primary()?;
            let handle = sys::CUipcMemHandle { reserved: std::array::from_fn(|at| bytes[at] as _) };
            let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
            let open = || {
                let mut ptr = 0;
                // SAFETY: the pointer is to a local.
                unsafe { call!(cuIpcOpenMemHandle_v2(&mut ptr, handle, flags)) }?;
                Ok(ptr)
            };
            // SAFETY: each close undoes one open.
            time(open, |ptr| Ok(unsafe { call!(cuIpcCloseMemHandle(ptr)) }?), || Ok(()))?
        }
    };
    Ok(serde_json::to_writer(io::stdout(), &times)?)
}

/// `settle` completes the closes, so that the next round starts with nothing open.
fn time<T: Copy>(
    open: impl Fn() -> Result<T>,
    close: impl Fn(T) -> Result<()>,
    settle: impl Fn() -> Result<()>,
) -> Result<Times> {
    let (mut first, mut again) = (Vec::new(), Vec::new());
    for _ in 0..=ROUNDS {
        let start = Instant::now();
        let ptr = open()?;
        first.push(start.elapsed());
        let start = Instant::now();
        (0..REPEATS).try_for_each(|_| open().map(drop))?;
        again.push(start.elapsed());
        (0..=REPEATS).try_for_each(|_| close(ptr))?;
        settle()?;
        // The exporter's thread goes back to sleep, as it would have before a first open.
        std::thread::sleep(Duration::from_millis(5));
    }
    let micros = |runs: &[Duration]| median(runs).as_secs_f64() * 1e6;
    Ok(Times { first: micros(&first), again: micros(&again) / f64::from(REPEATS) })
}
