//! The rig's rules that one GPU cannot show: several devices, the switches, and its findings.

use std::process::Command;

use streampool_cuda_rig::{Run, is_active, run_test};

use crate::calls::*;

#[test]
fn peer_access_opens_slabs_and_not_pages() {
    run_test("", || {
        let owner = enter(0);
        let (slab, page) = (get!(cuMemAlloc_v2(PAGE)), Properties::device(0).create(PAGE));
        let mapped = map_and_grant(&[page], 0);
        enter(1);
        cu!(cuMemsetD8Async(slab, 1, PAGE, 0) => CUDA_ERROR_INVALID_VALUE);
        was_found("cannot use that address");
        cu!(cuCtxEnablePeerAccess(owner, 0));
        cu!(cuCtxEnablePeerAccess(owner, 0) => CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
        fill(slab, 1, PAGE);
        cu!(cuMemsetD8Async(mapped, 2, PAGE, 0) => CUDA_ERROR_INVALID_VALUE);
        was_found("closed to the device");
        assert_eq!(grant(mapped, PAGE, 1), CUDA_SUCCESS);
        fill(mapped, 2, PAGE);
        enter(0);
        assert_eq!([slab, mapped].map(byte_at), [1, 2]);
    });
}

#[test]
fn between_strangers_only_a_peer_copy_reaches_pages() {
    run_test("", || {
        let owner = enter(0);
        let slab = get!(cuMemAlloc_v2(PAGE));
        let mapped = map_and_grant(&[Properties::device(0).create(PAGE)], 0);
        fill(slab, 1, PAGE);
        fill(mapped, 2, PAGE);
        let (stranger, target) = (enter(2), get!(cuMemAlloc_v2(PAGE)));
        assert_eq!([1, 2].map(|device| get!(cuDeviceCanAccessPeer(device, 0))), [1, 0]);
        cu!(cuCtxEnablePeerAccess(owner, 0) => CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
        assert_eq!(grant(mapped, PAGE, 2), CUDA_ERROR_INVALID_DEVICE);

        cu!(cuMemcpyAsync(target, mapped, PAGE, 0) => CUDA_ERROR_INVALID_VALUE);
        was_found("closed to the device");
        cu!(cuMemcpyAsync(target, slab, PAGE, 0));
        assert_eq!(byte_at(target), 1);
        cu!(cuMemcpyPeerAsync(target, stranger, mapped, owner, PAGE, 0));
        assert_eq!(byte_at(target), 2);
    });
}

#[test]
fn visible_devices_keep_their_identity_and_their_peers() {
    if !is_active() {
        return Run::new("").unwrap().repeat_test(&[("CUDA_VISIBLE_DEVICES", "2,1,7,0")]);
    }
    cu!(cuInit(0));
    let mut uuid = [0u8; 16];
    cu!(cuDeviceGetUuid_v2(&raw mut uuid, 0));
    assert_eq!((get!(cuDeviceGetCount()), uuid), (2, [3; 16]));
    assert_eq!(get!(cuDeviceCanAccessPeer(0, 1)), 0);
}

#[test]
fn all_that_is_pinned_counts_against_the_host() {
    run_test("memory=8,host-memory=6", || {
        enter(0);
        let memory = memmap2::MmapMut::map_anon(PAGE).unwrap();
        let (page, mut out) = (Properties::HOST.create(PAGE), 0usize);
        get!(cuMemHostAlloc(PAGE, 0));
        cu!(cuMemHostRegister_v2(memory.as_ptr(), PAGE, 0));
        let host = Properties::HOST;
        cu!(cuMemCreate(&raw mut out, PAGE, host.0.as_ptr(), 0) => CUDA_ERROR_OUT_OF_MEMORY);
        assert_eq!(free_memory(), 8 * MIB);
        cu!(cuMemRelease(page));
        cu!(cuMemHostUnregister(memory.as_ptr()));
        Properties::HOST.create(2 * PAGE);
    });
}

#[test]
fn wsl_refuses_access_to_pages_marked_for_rdma() {
    run_test("rdma-fails", || {
        enter(0);
        let plain = Properties::device(0);
        let granted =
            [plain.rdma_capable(), plain].map(|it| grant(map(&[it.create(PAGE)]), PAGE, 0));
        assert_eq!(granted, [CUDA_ERROR_UNKNOWN, CUDA_SUCCESS]);
    });
}

#[test]
fn an_integrated_device_gives_more_than_it_calls_free() {
    run_test("integrated", || {
        enter(0);
        cu!(cuMemFree_v2(get!(cuMemAlloc_v2(4 * free_memory()))));
    });
}

#[test]
fn unmapping_under_running_work_is_found() {
    run_test("", || {
        enter(0);
        let mapped = map_and_grant(&[Properties::device(0).create(PAGE)], 0);
        cu!(cuMemsetD8Async(mapped, 1, PAGE, new_stream()));
        cu!(cuMemUnmap(mapped, PAGE));
        was_found("EarlyRelease");
    });
}

#[test]
fn a_finding_fails_a_test_that_passes() {
    let failure = std::panic::catch_unwind(|| {
        run_test("", || cu!(cuInit(1) => CUDA_ERROR_INVALID_VALUE));
    });
    if !is_active() {
        let message = failure.unwrap_err().downcast::<String>().unwrap();
        assert!(message.starts_with("the CUDA rig found:\ncuInit: flags"), "{message}");
    }
}

#[test]
fn the_command_passes_on_failures_and_refuses_unknown_switches() {
    let run = |words: &[&str]| {
        let output = Command::new(env!("CARGO_BIN_EXE_streampool-cuda-rig")).args(words).output();
        output.unwrap().status.success()
    };
    assert!(run(&["--gpus=8,peers=4", "true"]));
    assert!(!run(&["false"]) && !run(&["--gpus=many", "true"]) && !run(&[]));
}
