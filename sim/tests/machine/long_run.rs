//! As many operations as are asked for, on every core.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crate::machine::run_auditing;
use crate::program::Program;

const PROGRAM_OPERATIONS: usize = 400;
const AUDIT_INTERVAL: usize = 64;
const CLOSE_AUDIT_INTERVAL: usize = 8;
const MOST_FAILURES: usize = 12;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

fn program(seed: u64) -> Program {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut bytes = vec![0; 1 + 16 * rng.usize(2..PROGRAM_OPERATIONS)];
    rng.fill(&mut bytes);
    // A program with debugging modes stops every other thread, so few have them.
    bytes[0] &= if seed.is_multiple_of(32) { 0xFF } else { 0x3F };
    Program::from_bytes(&bytes)
}

fn fails(program: &Program) -> bool {
    catch_unwind(AssertUnwindSafe(|| run_auditing(program, 1))).is_err()
}

/// Drops ever shorter runs of operations, where the program fails without them.
fn shrink(mut program: Program) -> Program {
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    for run in [64, 16, 4, 1, 1] {
        for start in (0..program.ops.len()).step_by(run).rev() {
            let mut shorter = program.clone();
            shorter.ops.drain(start..program.ops.len().min(start + run));
            if fails(&shorter) {
                program = shorter;
            }
        }
    }
    std::panic::set_hook(hook);
    program
}

/// Prints a short program that fails as that of `seed` did.
fn explain(seed: u64) {
    let attempt = |condition| {
        let Some(program) = Some(program(seed)).filter(fails).map(shrink) else { return false };
        println!("SEED={seed}{condition} shrinks to {program:?}");
        fails(&program)
    };
    // A tag on any thread shuts the fast paths, so one program can change another's course.
    let beside_a_tag = || {
        let _tag = streampool_pool::tag("another program's");
        std::thread::scope(|scope| scope.spawn(|| attempt(", beside a tag,")).join().unwrap())
    };
    if !attempt("") && !beside_a_tag() {
        println!("SEED={seed} did not fail again, so its failure depends on timing");
    }
}

#[test]
#[ignore = "takes minutes; `.ci/long simulated` runs it"]
fn long_run() {
    let (goal, first) = (setting("OPERATIONS", 100_000_000), setting("SEED", 0));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let [next, operations, calls, failed] = [first, 0, 0, 0].map(AtomicU64::new);
    let (failures, start) = (Mutex::new(Vec::new()), Instant::now());
    let seconds = setting("SECONDS_AT_MOST", u64::MAX);
    let gives_up =
        || failures.lock().unwrap().len() >= MOST_FAILURES || start.elapsed().as_secs() >= seconds;
    let work = || {
        while operations.load(Relaxed) < goal && !gives_up() {
            let seed = next.fetch_add(1, Relaxed);
            let Ok(ran) = catch_unwind(|| run_auditing(&program(seed), AUDIT_INTERVAL)) else {
                println!("SEED={seed} fails");
                failures.lock().unwrap().push(seed);
                continue;
            };
            operations.fetch_add(ran.operations as u64, Relaxed);
            calls.fetch_add(ran.driver_calls, Relaxed);
            failed.fetch_add(ran.failed_calls, Relaxed);
        }
    };
    std::thread::scope(|scope| {
        (0..setting("THREADS", cores as u64)).for_each(|_| _ = scope.spawn(work))
    });
    println!(
        "{operations:?} operations in the programs of seeds {first}..{next:?}, with {calls:?} \
         driver calls of which {failed:?} failed, in {:.0?}",
        start.elapsed()
    );
    let failures = failures.into_inner().unwrap();
    failures.iter().for_each(|&seed| explain(seed));
    assert!(failures.is_empty(), "these seeds failed: {failures:?}");
    assert!(operations.into_inner() >= goal, "the time ran out");
}

#[test]
#[ignore = "runs the programs that SEEDS lists, for `.ci/mutants`"]
fn listed_seeds() {
    for seed in std::env::var("SEEDS").expect("SEEDS is set").split_whitespace() {
        run_auditing(&program(seed.parse().expect("a whole number")), CLOSE_AUDIT_INTERVAL);
    }
}
