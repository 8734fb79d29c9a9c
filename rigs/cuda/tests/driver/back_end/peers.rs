//! Several GPUs. Of the rig's three, only the first two can be peers.

use streampool_cuda_rig::run_test;
use streampool_pool::backend::RawQueue;
use streampool_pool::internal::{PrivatePools, expect_legacy_ipc, expect_plain_copies};
use streampool_pool::{Backing, Buffer, MemoryKind, Pool};

use super::device;
use crate::calls::*;

fn default_pool(ordinal: usize) -> Pool {
    device(ordinal).default_pool(MemoryKind::Device).unwrap()
}

fn filled(pool: &Pool, byte: u8) -> Buffer {
    let mut block = pool.alloc_sync(3 * MIB).unwrap();
    block.fill(byte).unwrap();
    block
}

/// Copies between each two of these devices as a library does that knows nothing of pages.
fn copy_plainly(ordinals: &[usize]) {
    // The first block is made while its device's pool is the only one.
    let blocks: Vec<_> =
        ordinals.iter().map(|&it| filled(&default_pool(it), it as u8 + 1)).collect();
    for (&from, source) in ordinals.iter().zip(&blocks) {
        for (&to, on) in ordinals.iter().flat_map(|to| [(to, from), (to, *to)]) {
            let target = filled(&default_pool(to), 0);
            enter(on);
            cu!(cuMemcpyAsync(target.ptr().addr(), source.ptr().addr(), source.size(), 0));
            cu!(cuCtxSynchronize());
            enter(to);
            assert_eq!(byte_at(target.ptr().addr()), from as u8 + 1);
        }
    }
}

#[test]
fn the_default_pools_of_peers_are_open_to_each_other() {
    run_test("gpus=2", || {
        expect_plain_copies();
        copy_plainly(&[0, 1]);
        assert_eq!([0, 1].map(|it| default_pool(it).backing()), [Backing::Pages; 2]);
        // A program that turns peer access on is still the first to do so.
        let owner = enter(0);
        enter(1);
        cu!(cuCtxEnablePeerAccess(owner, 0));
    });
}

#[test]
fn plain_copies_work_between_devices_that_are_not_peers() {
    run_test("", || {
        expect_plain_copies();
        copy_plainly(&[0, 1, 2]);
    });
}

#[test]
fn a_buffer_is_copied_from_pages_on_any_device() {
    run_test("", || {
        let pools = [0, 1, 2].map(|it| Pool::builder(&device(it)).build().unwrap());
        assert_eq!(
            (default_pool(2).backing(), pools[2].backing()),
            (Backing::Pages, Backing::Pages)
        );
        for (from, to) in [(0, 1), (1, 0), (0, 2), (2, 1)] {
            let (mut target, mut read) = (filled(&pools[to], 0), [0]);
            target.copy_from(&filled(&pools[from], 7)).unwrap();
            target.read(target.size() - 1, &mut read).unwrap();
            assert_eq!(read, [7]);
            // The plain copy comes first, since only that can be captured.
            was_found("closed to the device");
        }
    });
}

#[test]
fn legacy_ipc_takes_private_pools_once_it_is_expected() {
    run_test("", || {
        let (pools, mut handle) = (PrivatePools::new(&default_pool(0), || false), [0u8; 64]);
        let mut export = |id| {
            pools.retain(id, None).unwrap();
            let block = pools.alloc(id, RawQueue(1), 5 * MIB).unwrap();
            enter(0);
            status!(cuIpcGetMemHandle(handle.as_mut_ptr(), block.start))
        };
        assert_eq!(export((0, 1)), CUDA_ERROR_INVALID_VALUE);
        expect_legacy_ipc();
        assert_eq!(export((0, 2)), CUDA_SUCCESS);
        assert_eq!(default_pool(0).backing(), Backing::Pages);
    });
}
