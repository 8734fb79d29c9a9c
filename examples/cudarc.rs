//! Runs a kernel on pooled memory with cudarc. Needs an NVIDIA GPU and NVRTC.
//!
//! ```sh
//! cargo run --example cudarc --features cudarc
//! ```

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use streampool::cudarc::PooledStream;

const SQUARE: &str = r#"
extern "C" __global__ void square(float* out, const float* in, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) out[i] = in[i] * in[i];
}"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // cudarc panics where there is no driver, so ask first.
    streampool::cuda::platform()?;
    let context = CudaContext::new(0)?;
    let module = context.load_module(cudarc::nvrtc::compile_ptx(SQUARE)?)?;
    let square = module.load_function("square")?;
    let stream = PooledStream::new(context.new_stream()?)?;

    let mut values = stream.clone_htod(&[1.0f32, 2.0, 3.0])?;
    let len = values.len() as u32;
    for _ in 0..3 {
        let mut squares = stream.alloc_zeros::<f32>(values.len())?;
        let mut launch = stream.launch_builder(&square);
        launch.arg(&mut squares).arg(&values).arg(&len);
        // SAFETY: the arguments are the kernel's, and both slices have `len` elements.
        unsafe { launch.launch(LaunchConfig::for_num_elems(len)) }?;
        values = squares; // frees the old values after the kernel, without waiting for it
    }

    println!("{:?}", stream.clone_dtoh(&values)?);
    let stats = stream.pool().stats();
    println!("{} allocations, {} of them growing the pool", stats.allocs, stats.growths);
    Ok(())
}
