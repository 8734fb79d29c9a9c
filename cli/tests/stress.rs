//! `stress` can fail: it catches a driver whose events lie to the pool.

use std::sync::Arc;
use std::time::Duration;

use streampool::backend::{
    DeviceInfo, Driver, DriverResult, MemorySpec, Provider, QueueInfo, RawEvent, RawQueue,
};
use streampool::sim::{Pace, Sim};
use streampool::{Backing, DevicePtr, Order, Platform, Pool};
use streampool_cli::stress::{Options, Outcome, stress};

/// Says that every event is complete, if it `lies`, so that the pool reuses memory too early.
struct Liar {
    inner: Arc<dyn Driver>,
    lies: bool,
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        unsafe fn $name(&self, $($argument: $type),*) -> DriverResult<$result> {
            // SAFETY: the caller's promises are the same.
            unsafe { self.inner.$name($($argument),*) }
        }
    )*};
}

// SAFETY: the broken promise can only harm simulated memory.
unsafe impl Driver for Liar {
    unsafe fn is_complete(&self, event: RawEvent) -> DriverResult<bool> {
        // SAFETY: the caller's promises are the same.
        Ok(self.lies || unsafe { self.inner.is_complete(event)? })
    }

    fn info(&self) -> DeviceInfo {
        self.inner.info()
    }

    fn provider(&self, spec: MemorySpec) -> DriverResult<Arc<dyn Provider>> {
        self.inner.provider(spec)
    }

    fn create_queue(&self, order: Order) -> DriverResult<RawQueue> {
        self.inner.create_queue(order)
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        self.inner.create_event()
    }

    fn synchronize(&self) -> DriverResult<()> {
        self.inner.synchronize()
    }

    forward! {
        destroy_queue(queue: RawQueue) -> ();
        describe_queue(queue: RawQueue) -> QueueInfo;
        destroy_event(event: RawEvent) -> ();
        record(event: RawEvent, queue: RawQueue) -> ();
        wait(queue: RawQueue, event: RawEvent) -> ();
        synchronize_event(event: RawEvent) -> ();
        record_device(event: RawEvent) -> bool;
        fill(queue: RawQueue, dst: DevicePtr, byte: u8, len: usize) -> ();
        copy(queue: RawQueue, dst: DevicePtr, src: DevicePtr, len: usize) -> ();
        upload(queue: RawQueue, dst: DevicePtr, src: *const u8, len: usize) -> ();
        download(queue: RawQueue, dst: *mut u8, src: DevicePtr, len: usize) -> ();
    }
}

/// Without the `checker`, only blocks' contents can show a race, as on real hardware.
fn run(lies: bool, checker: bool) -> Outcome {
    // Work runs only when something waits for it, so queues overtake each other.
    let sim = Sim::builder().pace(Pace::Manual).build();
    // SAFETY: it has one device.
    let platform =
        unsafe { Platform::new("liar", vec![Arc::new(Liar { inner: sim.driver(0), lies })]) };
    let pool = Pool::builder(&platform.device(0).unwrap()).backing(Backing::Slabs).build().unwrap();
    let options = Options {
        seed: 1,
        duration: Duration::from_millis(500),
        threads: 2,
        queues: 3,
        max_size: 8 << 20,
        ballast: 1,
        peers: Vec::new(),
        sim: checker.then_some(sim),
    };
    stress(&pool, &options, |_| ()).unwrap()
}

/// Tries several times, since a busy machine gets through few steps in one run.
fn finds(checker: bool, text: &str) -> bool {
    (0..20).any(|_| run(true, checker).findings.iter().any(|finding| finding.contains(text)))
}

#[test]
fn contents_show_early_reuse() {
    assert!(finds(false, "instead of"));
}

#[test]
fn the_checker_shows_early_reuse() {
    assert!(finds(true, "Race"));
}

#[test]
fn an_honest_driver_passes() {
    let outcome = run(false, true);
    assert_eq!(outcome.violations, 0, "{:#?}", outcome.findings);
    assert!(outcome.blocks > 0);
}
