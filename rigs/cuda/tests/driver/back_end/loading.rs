//! Finding the driver. One that cannot be used is an error with its reason, never a panic.

use std::fs;
use std::process::Command;

use streampool_cuda_rig::{Run, is_active, run_test};
use streampool_pool::{Error, Pool};

use super::{device, exercise};

/// Repeats the test with `file` replaced by a library that has only `cuDriverGetVersion`.
fn replace(file: &str, version: u32, status: u32) {
    let run = Run::new("").unwrap();
    let (source, library) = (run.libraries().join("stub.c"), run.libraries().join(file));
    let text = format!("int cuDriverGetVersion(int *out) {{ *out = {version}; return {status}; }}");
    fs::write(&source, text).and_then(|()| fs::remove_file(&library)).unwrap();
    let built =
        Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([library, source]).status();
    assert!(built.unwrap().success());
    run.repeat_test(&[]);
}

fn expect_unavailable(expected: &str) {
    let error = streampool_cuda::platform().unwrap_err();
    let explained =
        matches!(&error, Error::Unavailable { reason, .. } if reason.contains(expected));
    assert!(explained, "{error}");
}

const STUB: u32 = cudarc::driver::sys::CUresult::CUDA_ERROR_STUB_LIBRARY as u32;

#[test]
fn a_toolkits_stub_does_not_hide_the_driver() {
    if !is_active() {
        return replace("libcuda.so", 0, STUB);
    }
    exercise(&mut Pool::builder(&device(0)).build().unwrap().alloc_sync(1).unwrap());
}

#[test]
fn a_stub_in_the_drivers_place_is_named() {
    if is_active() {
        expect_unavailable("toolkit's stub")
    } else {
        replace("libcuda.so.1", 0, STUB)
    }
}

#[test]
fn an_old_driver_is_refused() {
    match is_active() {
        true => expect_unavailable("CUDA 11.8; 12.2 or later"),
        false => replace("libcuda.so.1", 11080, 0),
    }
}

#[test]
fn a_missing_function_is_named() {
    if is_active() {
        expect_unavailable("has no cuInit")
    } else {
        replace("libcuda.so.1", 12020, 0)
    }
}

#[test]
fn a_driver_with_no_device_says_so() {
    run_test("gpus=0", || expect_unavailable("CUDA_ERROR_NO_DEVICE"));
}
