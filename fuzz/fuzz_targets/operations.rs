//! Any bytes as a program for the simulator's state machine, whose checks are the oracles.
//!
//! A failure prints the program as the source of a test for `sim/tests/machine/regressions.rs`.

#![no_main]
#![allow(dead_code, reason = "the machine's own tests use the rest")]

use libfuzzer_sys::arbitrary::{Arbitrary, Result, Unstructured};
use libfuzzer_sys::fuzz_target;

include!("../../sim/tests/machine/modules.rs");

impl Arbitrary<'_> for program::Program {
    fn arbitrary(bytes: &mut Unstructured) -> Result<Self> {
        bytes.bytes(bytes.len()).map(Self::from_bytes)
    }
}

fuzz_target!(|program: program::Program| {
    machine::run(&program);
});
