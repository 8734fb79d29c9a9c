//! Recording and debugging modes, which close the fast paths of the whole process.

use std::path::PathBuf;
use std::sync::{PoisonError, RwLock};

use streampool_pool::{start_recording, stop_recording};

use crate::machine::Ran;

static PROCESS: RwLock<()> = RwLock::new(());

struct Recording(PathBuf);

impl Drop for Recording {
    fn drop(&mut self) {
        stop_recording().unwrap();
        std::fs::remove_file(&self.0).unwrap();
    }
}

pub fn undisturbed(run: impl FnOnce() -> Ran) -> Ran {
    let _shared = PROCESS.read().unwrap_or_else(PoisonError::into_inner);
    run()
}

/// Runs a program alone, and records it.
pub fn diverted(run: impl FnOnce() -> Ran) -> Ran {
    let _alone = PROCESS.write().unwrap_or_else(PoisonError::into_inner);
    let path = std::env::temp_dir().join(format!("streampool-machine-{}.csv", std::process::id()));
    start_recording(&path).unwrap();
    let recording = Recording(path);
    let ran = run();
    let trace = std::fs::read_to_string(&recording.0).unwrap();
    let rows = |action| trace.lines().filter(|row| row.starts_with(action)).count();
    assert!(ran.failed_calls > 0 || rows("alloc,") == rows("free,"), "{trace}");
    ran
}
