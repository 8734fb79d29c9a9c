//! Models that loom runs in many interleavings, on the pool's own code. `.ci/models` runs them.
//!
//! Loom takes a `SeqCst` access for `AcqRel`, so it is stricter than the hardware about those.

mod captures;
mod device;
mod parts;
mod reuse;

use std::cell::Cell;

use loom::model::Builder;

thread_local! {
    /// Loom's search misses some orders that begin far from its first, so it is run from both ends.
    static RIGHT_FIRST: Cell<bool> = const { Cell::new(false) };
}

/// Lets locks have favourites, from here to the end of this run of the model.
fn allow_favours() {
    crate::sync::barrier::AVAILABLE.set(true);
}

/// Explores each interleaving with at most `preemptions`, or `LOOM_MAX_PREEMPTIONS`, switches that
/// were not forced.
fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    check(Builder::new(), preemptions, model);
}

/// As [`explore`], for models with too many interleavings. It stops after 1,000 from each end, or
/// `LOOM_MAX_PERMUTATIONS`.
fn explore_some(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = Builder::new();
    builder.checkpoint_interval = 1000;
    builder.max_permutations.get_or_insert(1000);
    check(builder, preemptions, model);
}

fn check(mut builder: Builder, preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 20_000;
    let runs = std::sync::Arc::new(std::sync::atomic::AtomicU64::new(0));
    let model = std::sync::Arc::new(model);
    for right_first in [false, true] {
        let (counter, model) = (runs.clone(), model.clone());
        builder.check(move || {
            counter.fetch_add(1, crate::sync::Ordering::Relaxed);
            RIGHT_FIRST.set(right_first);
            crate::sync::barrier::AVAILABLE.set(false);
            let model = model.clone();
            spawn(move || model()).join().unwrap();
        });
    }
    println!("{runs:?} interleavings");
}

/// Loom's own stacks are too small for a pool.
fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

/// Runs `left` and `right` at once.
fn race<S: Send + Sync + 'static>(
    shared: &crate::sync::Arc<S>,
    left: impl FnOnce(&S),
    right: impl FnOnce(&S) + Send + 'static,
) {
    let other = shared.clone();
    let right = spawn(move || right(&other));
    if RIGHT_FIRST.get() {
        loom::thread::yield_now();
    }
    left(shared);
    right.join().unwrap();
}
