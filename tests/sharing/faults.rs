//! Failing each driver call of an export, an open and a close in turn.

use streampool::internal::PoolInternals;
use streampool::sim::{Call, Fault, Sim};
use streampool::{Backing, Pool, Request};

use crate::local::{open, process};
use crate::side::eventually;
use crate::{Cases, MIB, named};

pub const ALL: Cases<fn()> = named![pages_lose_nothing, slabs_lose_nothing];

/// The calls whose failure the pool can make good.
const CALLS: [Call; 12] = [
    Call::Export,
    Call::Import,
    Call::CloseSlab,
    Call::Gate,
    Call::Alloc,
    Call::Reserve,
    Call::Create,
    Call::Map,
    Call::Grant,
    Call::Unmap,
    Call::Release,
    Call::Unreserve,
];

fn pages_lose_nothing() {
    fail_each_call(Backing::Pages);
}

fn slabs_lose_nothing() {
    fail_each_call(Backing::Slabs);
}

fn fail_each_call(backing: Backing) {
    for nth in 0.. {
        let sim = Sim::new();
        sim.inject(Fault::nth(nth).of(CALLS));
        share(&sim, backing);
        sim.finish().unwrap_or_else(|leak| panic!("after failing call {nth}: {leak}"));
        if sim.failed_calls() == 0 {
            return assert!(nth > 5, "only {nth} calls were made");
        }
    }
}

/// One call fails at most, so each step that fails must work when it is tried again.
fn share(sim: &Sim, backing: Backing) {
    let [exporter, importer] = [(); 2].map(|()| {
        let device = process(sim, &[0]);
        device.platform().on_error(|_| {});
        device
    });
    let pool = Pool::builder(&exporter).shareable(true).backing(backing).build().unwrap();
    let (producer, consumer) = (exporter.create_queue().unwrap(), importer.create_queue().unwrap());
    for request in [Request::new(5 * MIB), Request::new(100).isolated()] {
        let mut buffer = twice(|| pool.alloc(&producer, request));
        let writing = sim.hold(&producer);
        buffer.fill(7).unwrap();
        let handle = buffer.export().unwrap();
        let import = twice(|| open(&consumer, &handle));
        drop((buffer, writing));
        let mut byte = [0];
        import.read(import.size() - 1, &mut byte).unwrap();
        assert_eq!(byte, [7]);
        drop(import);
        eventually("it comes back", || pool.stats().exported == 0);
        twice(|| exporter.synchronize());
        pool.validate().unwrap();
    }
    twice(|| pool.trim(0));
    assert_eq!(pool.stats().reserved, 0);
}

fn twice<T>(mut step: impl FnMut() -> streampool::Result<T>) -> T {
    step().or_else(|_| step()).unwrap()
}
