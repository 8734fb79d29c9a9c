//! Failures and panics that safe code can arrange, and that must not break its borrows.

use streampool_pool::{MemoryKind, Pool};
use streampool_sim::{Call, Fault, Pace, Sim};

fn setup() -> (Sim, Pool) {
    let sim = Sim::builder().pace(Pace::Manual).build();
    let pool = Pool::builder(&sim.platform().device(0).unwrap()).kind(MemoryKind::Host);
    (sim, pool.build().unwrap())
}

fn fail_next(sim: &Sim, calls: &[Call]) {
    calls.iter().for_each(|&call| sim.inject(Fault::nth(0).of([call])));
}

#[test]
fn a_fill_that_could_not_be_waited_for_comes_before_a_borrow() {
    let (sim, pool) = setup();
    let mut buffer = pool.alloc_sync(64).unwrap();
    fail_next(&sim, &[Call::SynchronizeEvent, Call::Synchronize]);
    assert!(buffer.fill(7).is_err());
    let before = buffer.bytes().unwrap().to_vec();
    sim.run_all();
    assert_eq!(buffer.bytes().unwrap(), before);
}

#[test]
fn a_panic_in_the_error_handler_does_not_unwind_through_the_pool() {
    let (sim, pool) = setup();
    let (tell, heard) = std::sync::mpsc::channel();
    pool.device().platform().on_error(move |error| {
        tell.send(error.to_string()).unwrap();
        std::panic::resume_unwind(Box::new(()));
    });
    let buffer = pool.alloc(&pool.device().create_queue().unwrap(), 64).unwrap();
    // The queue's last event is recorded after the block has gone back.
    fail_next(&sim, &[Call::Record]);
    buffer.free().unwrap();
    assert_eq!((heard.try_iter().count(), pool.stats().frees), (1, 1));
}
