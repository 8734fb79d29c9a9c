//! A driver that cannot be used is an error with its reason, never a panic. Each case builds a
//! stand-in for NVIDIA's library, and loads it in a child process.

use std::fs;
use std::path::Path;
use std::process::Command;

use streampool_pool::Error;

/// Tells a test that it is the child.
const CHILD: &str = "STREAMPOOL_TEST_CHILD";

/// Has no function that is newer than CUDA 11, unless it says that it is CUDA 12.
fn source(version: u32) -> String {
    let mut source = format!(
        r#"
        #[no_mangle] extern "C" fn cuDriverGetVersion(out: &mut u32) -> u32 {{ *out = {version}; 0 }}
        #[no_mangle] extern "C" fn cuInit(_flags: u32) -> u32 {{ 100 }}
        #[no_mangle] extern "C" fn cuGetErrorName(_status: u32, out: &mut *const u8) -> u32 {{
            *out = b"CUDA_ERROR_NO_DEVICE\0".as_ptr();
            0
        }}"#
    );
    let newer = "cuStreamGetId cuStreamGetCaptureInfo_v2 cuMemAdvise_v2 cuMemPrefetchAsync_v2";
    for name in newer.split(' ').filter(|_| version >= 12000) {
        source += &format!(r#"#[no_mangle] extern "C" fn {name}() {{}}"#);
    }
    source
}

fn expect_unavailable(test: &str, version: u32, expected: &str) {
    if std::env::var_os(CHILD).is_some() {
        let error = streampool_cuda::platform().unwrap_err();
        assert!(matches!(&error, Error::Unavailable { reason, .. } if reason.contains(expected)));
        return println!("{error}");
    }
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test);
    _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("cuda.rs"), source(version)).unwrap();
    let mut rustc = Command::new("rustc");
    rustc.args(["--crate-type=cdylib", "cuda.rs"]).current_dir(&folder);
    assert!(rustc.status().unwrap().success());
    fs::hard_link(folder.join("libcuda.so"), folder.join("libcuda.so.1")).unwrap();

    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", test, "--nocapture"]).env(CHILD, "1").env("LD_LIBRARY_PATH", &folder);
    let output = child.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains(expected), "{output:?}");
}

#[test]
fn too_old() {
    expect_unavailable("too_old", 11080, "CUDA 11.8; 12.2 or later");
}

#[test]
fn no_device() {
    expect_unavailable("no_device", 12020, "CUDA_ERROR_NO_DEVICE");
}
