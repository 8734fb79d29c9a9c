//! The simulator itself, driven through its raw drivers with no pool.

/// Makes driver calls that pass no host pointer, rightly or wrongly.
macro_rules! raw {
    ($($calls:tt)*) => {
        // SAFETY: the simulator turns every misuse of a handle or device address into a violation.
        unsafe { $($calls)* }
    };
}

mod captures;
mod checks;
mod contents;
mod time;

use std::sync::Arc;

use streampool_pool::backend::{Driver, MemorySpec, Pages, Provider, RawEvent, RawPage, RawQueue};
use streampool_pool::{DevicePtr, MemoryKind};
use streampool_sim::{Sim, SimBuilder, SimDriver, ViolationKind};

const PAGE: usize = 2 << 20;

/// Device 0, with two streams and a slab of one page's size.
struct Rig {
    sim: Sim,
    driver: Arc<SimDriver>,
    provider: Arc<dyn Provider>,
    a: RawQueue,
    b: RawQueue,
    slab: DevicePtr,
}

impl Rig {
    fn new() -> Self {
        Self::with(Sim::builder())
    }

    fn with(builder: SimBuilder) -> Self {
        let sim = builder.build();
        let driver = sim.driver(0);
        let provider = driver.provider(MemorySpec::new(MemoryKind::Device)).unwrap();
        let (a, b, slab) =
            (sim.create_stream(0), sim.create_stream(0), provider.alloc(PAGE).unwrap());
        Self { sim, driver, provider, a, b, slab }
    }

    fn pages(&self) -> &dyn Pages {
        self.provider.pages().unwrap()
    }

    /// One page, mapped and granted at two addresses.
    fn aliased_page(&self) -> (RawPage, DevicePtr, DevicePtr) {
        let pages = self.pages();
        let (page, base) = (pages.create(PAGE).unwrap(), pages.reserve(2 * PAGE).unwrap());
        raw! {
            pages.map(base, page, PAGE).unwrap();
            pages.map(base.offset(PAGE), page, PAGE).unwrap();
            pages.grant(base, 2 * PAGE, &[]).unwrap();
        }
        (page, base, base.offset(PAGE))
    }

    fn record(&self, queue: RawQueue) -> RawEvent {
        let event = self.driver.create_event().unwrap();
        raw!(self.driver.record(event, queue).unwrap());
        event
    }

    fn order(&self, first: RawQueue, then: RawQueue) {
        raw!(self.driver.wait(then, self.record(first)).unwrap());
    }

    fn is_complete(&self, event: RawEvent) -> bool {
        raw!(self.driver.is_complete(event).unwrap())
    }

    /// A block's whole life.
    #[track_caller]
    fn use_once(&self, queue: RawQueue, ptr: DevicePtr) {
        self.sim.allocated(queue, ptr, 256);
        self.sim.kernel(queue, ptr, 256);
        self.sim.freed(ptr);
    }

    fn read(&self, ptr: DevicePtr, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: `bytes` outlives the wait below.
        unsafe { self.driver.download(self.a, bytes.as_mut_ptr(), ptr, len).unwrap() };
        self.driver.synchronize().unwrap();
        bytes
    }

    /// Asserts that there were violations since the last call, all of one kind.
    #[track_caller]
    fn caught(&self, kind: ViolationKind) {
        let found = self.sim.take_violations();
        assert!(!found.is_empty() && found.iter().all(|it| it.kind == kind), "{found:?}");
    }

    #[track_caller]
    fn clean(&self) {
        self.sim.check().unwrap();
    }
}
