//! What is particular to the CUDA back end. The conformance and sharing suites have the rest.

mod loading;
mod peers;
mod pinned;
mod platforms;

use streampool_pool::{Buffer, Device};

fn device(ordinal: usize) -> Device {
    streampool_cuda::platform().unwrap().device(ordinal).unwrap()
}

/// Checks that the device can write to a block, up to its last byte.
#[track_caller]
fn exercise(block: &mut Buffer) {
    let mut read = [0];
    block.fill(3).and_then(|()| block.read(block.size() - 1, &mut read)).unwrap();
    assert_eq!(read, [3]);
}
