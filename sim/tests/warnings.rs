//! Warnings and the process: its environment and its logger. One test, as both are global.

use std::sync::Mutex;

use streampool_pool::{Advice, Destination, Error, MemoryKind};
use streampool_sim::Sim;

struct Lines(Mutex<Vec<String>>);

impl log::Log for Lines {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let line = format!("{} {}: {}", record.level(), record.target(), record.args());
        self.0.lock().unwrap().push(line);
    }

    fn flush(&self) {}
}

#[test]
fn the_environment_makes_warnings_errors_and_the_log_hears_each_once() {
    static LINES: Lines = Lines(Mutex::new(Vec::new()));
    log::set_logger(&LINES).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    // SAFETY: no other thread of this program reads the environment now.
    unsafe { std::env::set_var("STREAMPOOL", "strict=true") };

    let platform = Sim::new().platform();
    let pool = platform.device(0).unwrap().default_pool(MemoryKind::Device).unwrap();
    let buffer = pool.alloc_sync(100).unwrap();
    let prefetch = move |buffer: &streampool_pool::Buffer| {
        buffer.prefetch(0, 100, Destination::Host, &[]).map(drop)
    };
    assert!(matches!(prefetch(&buffer), Err(Error::AdapterSpecific(_))));

    platform.set_strict(false);
    // The handler may call back in.
    let other = pool.alloc_sync(100).unwrap();
    platform.on_warning(move |_| prefetch(&other).unwrap());
    let both = Advice::SET_READ_MOSTLY | Advice::BIAS_CACHED;
    for flags in [both, Advice::SET_READ_MOSTLY, Advice::BIAS_CACHED].repeat(100) {
        assert!(buffer.advise(0, 100, flags, &[]).unwrap().warning.is_some());
    }
    let lines =
        ["the advice SET_READ_MOSTLY | BIAS_CACHED", "a prefetch to the host"].map(|hint| {
            format!(
                "WARN streampool: sim ignored {hint}: this is device memory; \
             allocate from a pool of shared memory, or leave the hint out"
            )
        });
    assert_eq!(*LINES.0.lock().unwrap(), lines);
}
