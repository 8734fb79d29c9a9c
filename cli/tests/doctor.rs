//! `streampool doctor`. The checks of Python's libraries are tested with the package.

#[allow(dead_code)]
mod common;

use std::process::Command;

use serde_json::Value;

/// The exit status and the findings, with `setup` run first in the same shell.
fn doctor(setup: &str) -> (i32, Vec<Value>) {
    let script = format!(
        "unset STREAMPOOL; export CXX=true; {setup}; exec \"$0\" doctor --json --python false"
    );
    let output = Command::new("sh")
        .args(["-c", &script, env!("CARGO_BIN_EXE_streampool")])
        .output()
        .unwrap();
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    let findings = result["findings"].as_array().unwrap().clone();
    assert!(findings.iter().all(|it| (it["status"] == "ok") == it["advice"].is_null()), "{result}");
    (output.status.code().unwrap(), findings)
}

fn has(findings: &[Value], check: &str, status: &str, words: &str) -> bool {
    let says = |it: &Value| it["message"].as_str().unwrap().contains(words);
    findings.iter().any(|it| it["check"] == check && it["status"] == status && says(it))
}

#[test]
fn every_check_is_made_and_no_setting_is_acted_on() {
    let recording = std::env::temp_dir().join(format!("streampool-doctor-{}", std::process::id()));
    let (status, findings) = doctor(&format!("export STREAMPOOL=record={}", recording.display()));
    assert!(status == 0 && !recording.exists(), "{findings:?}");
    for check in ["driver", "pages", "compiler", "libraries", "limits", "settings", "conflicts"] {
        assert!(findings.iter().any(|it| it["check"] == check), "{check}");
    }
    let output = common::command("doctor").env("NUMBA_CUDA_MEMORY_MANAGER", "a\x1b[2J").output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(text.contains("warning  conflicts  NUMBA_CUDA_MEMORY_MANAGER=a [2J"), "{text}");
}

#[test]
fn each_fault_is_named() {
    let setup = "ulimit -n 200; ulimit -v 2000000000; export CXX=/no/compiler STREAMPOOL=limt=1 \
                 PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True CUDA_LAUNCH_BLOCKING=0 \
                 PYTORCH_ALLOC_CONF=per_process_memory_fraction:0.5";
    let (status, findings) = doctor(setup);
    assert_eq!(status, 1);
    for (check, status, words) in [
        ("limits", "warning", "only 200 files"),
        ("limits", "warning", "addresses are limited to 1.9 TiB"),
        ("compiler", "warning", "/no/compiler"),
        ("libraries", "warning", "not checked"),
        ("settings", "error", "limt"),
        ("conflicts", "warning", "expandable_segments"),
    ] {
        assert!(has(&findings, check, status, words), "{words}: {findings:#?}");
    }
    for harmless in ["CUDA_LAUNCH_BLOCKING", "per_process_memory_fraction"] {
        assert!(!has(&findings, "conflicts", "warning", harmless), "{findings:#?}");
    }
}
