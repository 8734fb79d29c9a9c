//! Recording and the checking mode, from C.

mod common;

use common::{Program, run};

#[test]
fn a_c_program_is_recorded_and_its_live_blocks_are_listed_by_line() {
    let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/recorded-from-c.csv");
    _ = std::fs::remove_file(path);
    let mut program = Program::new("capi/tests/c/debugging.c").build();
    let (_, said) = run(program.arg(path).env("STREAMPOOL", "check=true"));
    let first_frame = said.split_once("in 1 block, allocated at\n").expect(&said).1.lines().next();
    assert!(first_frame.unwrap().starts_with("    leak_weights ("), "{said}");
    assert!(first_frame.unwrap().contains("debugging.c:7"), "{said}");

    let trace = std::fs::read_to_string(path).unwrap().replace("host:0/device/2", "P");
    assert_eq!(
        trace,
        "op,id,bytes,stream,pool,line,tag\nalloc,1,3000,0,P,,\nalloc,2,100,0,P,,\nfree,2,100,0,,,\n"
    );
}

#[test]
fn a_c_program_learns_who_holds_its_memory() {
    run(&mut Program::new("capi/tests/c/holders.c").build());
}
