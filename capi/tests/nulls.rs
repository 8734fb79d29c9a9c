//! Each pointer of each function in the header, made null in turn.

mod common;

use std::fmt::Write;

use common::{Program, root, run};

/// The functions that take a null pool for the default one.
const DEFAULT_THE_POOL: [&str; 5] =
    ["alloc", "alloc_with", "alloc_after", "share_withdraw", "share_is_open"];

/// Those whose description gives null a meaning: options, some pools, blocks, native streams,
/// handlers and their data.
fn may_be_null(function: &str, parameter: &str) -> bool {
    let defaults_the_pool = DEFAULT_THE_POOL.contains(&&function["streampool_".len()..]);
    ["void *ptr", "const void *ptr", "void *stream", "void *user"].contains(&parameter)
        || ["handler", "options"].contains(&name_of(parameter))
        || name_of(parameter) == "pool" && defaults_the_pool
        || function == "streampool_backend_create" // `backend.c` has a valid table to try it with.
}

/// The parameters of a declaration, which may be function pointers.
fn parameters(list: &str) -> Vec<&str> {
    let mut depth = 0;
    let between = |c| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        c == ',' && depth == 0
    };
    list.split(between).map(str::trim).collect()
}

fn name_of(parameter: &str) -> &str {
    let declarator = parameter.split(')').next().unwrap();
    declarator.rsplit([' ', '*']).next().unwrap()
}

/// An argument that passes the checks for null.
fn valid(parameter: &str) -> String {
    let handle = ["device", "pool", "queue", "event", "buffer"]
        .into_iter()
        .find(|kind| parameter.contains(&format!("streampool_{kind}_t *")));
    match handle {
        _ if parameter.contains("(*") => {
            format!("({})abort", parameter.replacen(name_of(parameter), "", 1))
        }
        _ if !parameter.contains('*') => "1".into(),
        _ if parameter.contains("**") => "scratch()".into(),
        _ if parameter.contains("char *") => "backend".into(),
        Some(kind) if parameter.contains("*const *") => format!("&{kind}"),
        Some(kind) => kind.into(),
        None => "scratch()".into(),
    }
}

#[test]
fn a_null_argument_is_an_error_that_names_it() {
    let header = std::fs::read_to_string(root("capi/include/streampool.h")).unwrap();
    let mut calls = String::new();
    for declaration in header.split("\nstreampool_status_t ").skip(1) {
        let (function, list) = declaration.split_once(");\n").unwrap().0.split_once('(').unwrap();
        let list = parameters(list);
        for null in list.iter().filter(|it| it.contains('*') && !may_be_null(function, it)) {
            let argument = |it: &&str| if it == null { "NULL".into() } else { valid(it) };
            let arguments = list.iter().map(argument).collect::<Vec<_>>().join(", ");
            let words = format!("`{}` is null", name_of(null));
            writeln!(calls, "FAILS({function}({arguments}), INVALID_ARGUMENT, {words:?});")
                .unwrap();
        }
    }
    assert!(calls.lines().count() > 100, "{calls}");

    let folder = env!("CARGO_TARGET_TMPDIR");
    std::fs::write(format!("{folder}/null_calls.h"), calls).unwrap();
    let program = Program::new("capi/tests/c/nulls.c").flag("-I").flag(folder);
    run(program.build().args(["nulls", "host"]));
}
