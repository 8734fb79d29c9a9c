//! The back end's declarations and the test driver's tables, compiled against the real headers.

use std::io::Write;
use std::process::{Command, Stdio};

use streampool_level_zero::internal::sys::{CONSTANTS, FIELDS, FUNCTIONS, RESULTS, STRUCTURES};

/// A Rust parameter type, in C.
fn c_type(rust: &str) -> String {
    match rust.split_once(' ') {
        Some(("*mut", pointee)) => format!("{} *", c_type(pointee)),
        Some(("*const", pointee)) => format!("{} const *", c_type(pointee)),
        _ => rust.into(),
    }
}

/// C conditions that all hold if the declarations are right.
fn conditions() -> Vec<String> {
    let constants =
        RESULTS.iter().chain(CONSTANTS).map(|(name, value)| format!("{name} == {value}"));
    let sizes = STRUCTURES.iter().map(|(name, size)| format!("sizeof({name}) == {size}"));
    let fields = FIELDS.iter().map(|(name, field, offset, size)| {
        let field = field.trim_start_matches("r#");
        format!("offsetof({name}, {field}) == {offset} && sizeof((({name} *)0)->{field}) == {size}")
    });
    let functions = FUNCTIONS.iter().map(|(name, parameters)| {
        let parameters: Vec<_> = parameters.iter().map(|rust| c_type(rust)).collect();
        format!("_Generic(&{name}, u32 (*)({}): 1, default: 0)", parameters.join(", "))
    });
    constants.chain(sizes).chain(fields).chain(functions).collect()
}

fn assertions(conditions: &[String]) -> String {
    conditions.iter().map(|it| format!("_Static_assert({it}, {it:?});\n")).collect()
}

/// The compiler's complaints.
fn compile(source: &str) -> Result<(), String> {
    let mut cc = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-", "-include", "ze_ddi.h", "-DCHECK_SLOTS", "-I"])
        .arg(streampool_level_zero_rig::headers())
        .args(["-Du8=uint8_t", "-Du32=uint32_t", "-Du64=uint64_t", "-Dusize=size_t"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    cc.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = cc.wait_with_output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

#[test]
#[ignore = "needs .ci/rigs/level-zero-headers"]
fn constants_layouts_and_signatures_match() {
    compile(&assertions(&conditions())).unwrap_or_else(|complaints| panic!("{complaints}"));
}

#[test]
#[ignore = "needs .ci/rigs/level-zero-headers"]
fn a_wrong_signature_is_caught() {
    let wrong = conditions().pop().unwrap().replace("ze_context_handle_t", "ze_device_handle_t");
    assert!(compile(&assertions(&[wrong])).unwrap_err().contains("static assertion failed"));
}

#[test]
#[ignore = "needs .ci/rigs/level-zero-headers"]
fn the_test_drivers_slots_match_and_a_wrong_one_is_caught() {
    let tables = include_str!("../../tables.c");
    compile(tables).unwrap_or_else(|complaints| panic!("{complaints}"));
    let wrong = tables.replace("F(Device, Get, 0)", "F(Device, Get, 1)");
    assert!(compile(&wrong).unwrap_err().contains("static assertion failed"));
}
