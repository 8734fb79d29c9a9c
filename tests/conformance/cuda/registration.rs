//! What MPI, UCX and older programs ask the driver about a pool's block.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use cudarc::driver::sys::{self, CUipcMemHandle};
use streampool::{Backing, DevicePtr, Request};

use super::sys::{Gpu, cu};
use crate::fixture::{Case, Fixture, MIB, Outcome, cases};

/// Makes this program the child of [`legacy_ipc_works_exactly_on_slabs`], and gives an offset.
const CHILD: &str = "STREAMPOOL_CONFORMANCE_IPC";

pub fn all() -> Vec<Case> {
    cases![legacy_ipc_works_exactly_on_slabs, one_address_range_covers_a_registrable_block]
}

/// The start and size of the driver's allocation round `ptr`.
fn address_range(ptr: DevicePtr) -> (usize, usize) {
    let (_current, mut base, mut size) = (Gpu::get(0).enter(), 0, 0);
    cu!(cuMemGetAddressRange_v2(&mut base, &mut size, ptr.addr() as u64));
    (base as usize, size)
}

fn legacy_ipc_works_exactly_on_slabs(t: &Fixture) -> Outcome {
    let pool = t.pool()?;
    let mut block = pool.alloc_sync(3 * MIB)?;
    block.fill(b'x')?;
    let (_current, (base, _)) = (Gpu::get(0).enter(), address_range(block.ptr()));
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: the handle has room for the answer.
    let made = unsafe { sys::cuIpcGetMemHandle(&mut handle, base as u64) }.result();
    assert_eq!(made.is_ok(), pool.backing() == Backing::Slabs, "{made:?}");
    if made.is_ok() {
        let mut child = Command::new(std::env::current_exe()?)
            .env(CHILD, (block.ptr().addr() - base).to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        child.stdin.take().unwrap().write_all(&handle.reserved.map(|byte| byte as u8))?;
        let output = child.wait_with_output()?;
        assert!(output.status.success() && output.stdout == b"xxxx\n", "{output:?}");
    }
    Ok(())
}

/// Opens the handle on its input, and prints the block's first bytes.
pub fn run_if_child() {
    let Ok(offset) = std::env::var(CHILD) else { return };
    let (mut bytes, mut found, mut base) = ([0; 64], [0_u8; 4], 0);
    std::io::stdin().read_exact(&mut bytes).unwrap();
    streampool::cuda::platform().unwrap();
    let _current = Gpu::get(0).enter();
    let handle = CUipcMemHandle { reserved: bytes.map(|byte| byte as _) };
    let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    cu!(cuIpcOpenMemHandle_v2(&mut base, handle, flags));
    let at = base + offset.parse::<u64>().unwrap();
    cu!(cuMemcpyDtoH_v2(found.as_mut_ptr().cast(), at, found.len()));
    cu!(cuIpcCloseMemHandle(base));
    println!("{}", String::from_utf8_lossy(&found));
    std::process::exit(0);
}

/// Any block on slabs is in one allocation, and on pages an isolated one is.
fn one_address_range_covers_a_registrable_block(t: &Fixture) -> Outcome {
    let request = Request::new(1024 * MIB);
    let request = if t.backing == Backing::Pages { request.isolated() } else { request };
    let block = t.pool()?.alloc_sync(request)?;
    let (base, size) = address_range(block.ptr());
    assert!(base + size >= block.ptr().addr() + block.size(), "{size} bytes at {base:#x}");
    Ok(())
}
