//! Allocating while a CUDA graph is captured. The graph gets no memory nodes, and its addresses
//! stay valid for every replay. Needs an NVIDIA GPU.

use std::error::Error;
use std::process::ExitCode;
use std::ptr::null_mut;

use cudarc::driver::{CudaContext, sys};
use streampool::{GraphMemory, MemoryKind};

const SIZE: usize = 4 << 20;

fn run() -> Result<(), Box<dyn Error>> {
    let device = streampool::cuda::platform()?.device(0)?;
    let _context = CudaContext::new(0)?; // for our own driver calls; the pool needs none
    let pool = device.default_pool(MemoryKind::Device)?;
    let queue = device.create_queue()?;
    let stream = queue.raw().0 as sys::CUstream;
    let (mut input, mut output) = (pool.alloc(&queue, SIZE)?, pool.alloc(&queue, SIZE)?);

    // Announce the capture before it begins, and keep the announcement until it has ended.
    let memory = GraphMemory::new(&device);
    let announcement = memory.announce(&queue)?;
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    // SAFETY: the stream is live.
    unsafe { sys::cuStreamBeginCapture_v2(stream, mode) }.result()?;

    let mut temporary = pool.alloc(&queue, SIZE)?;
    temporary.copy_from(&input)?;
    output.copy_from(&temporary)?;
    drop(temporary); // the graph keeps these bytes

    let (mut graph, mut executable) = (null_mut(), null_mut());
    // SAFETY: the stream is live, and each handle is used only after it is written.
    unsafe {
        sys::cuStreamEndCapture(stream, &mut graph).result()?;
        sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result()?;
        sys::cuGraphDestroy(graph).result()?;
    }
    drop(announcement);

    for value in 1..=3 {
        input.fill(value)?;
        // SAFETY: the graph's input, output and memory are all alive.
        unsafe { sys::cuGraphLaunch(executable, stream) }.result()?;
        let mut first = [0];
        output.read(0, &mut first)?;
        println!("replay {value} gave {}", first[0]);
    }
    println!("the graph owns {} bytes", pool.stats().graph_owned);

    // SAFETY: the graph is not launched again.
    unsafe { sys::cuGraphExecDestroy(executable) }.result()?;
    memory.release(&queue)?;
    queue.synchronize()?;
    println!("and after its release, {}", pool.stats().graph_owned);
    Ok(())
}

fn main() -> ExitCode {
    run()
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
