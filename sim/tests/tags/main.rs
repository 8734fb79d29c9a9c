//! Tags, sleep, spilling and growable buffers.
//!
//! A tag shuts the fast paths of the whole process, so these do not run beside the cases that count
//! driver calls.

mod growable;
#[allow(dead_code, reason = "it is shared")]
#[path = "../pool/rig.rs"]
mod rig;
mod sleep;
mod spill;
mod staging;

use rig::*;
use streampool_pool::{MemoryKind, TagStats};

impl Rig {
    fn on_device(&self) -> usize {
        self.sim.held(0, MemoryKind::Device)
    }

    fn on_host(&self) -> usize {
        self.sim.held(0, MemoryKind::Host)
    }

    fn of_tag(&self, tag: &str) -> TagStats {
        self.pool.tag_stats().into_iter().find(|it| it.tag == tag).unwrap_or_default()
    }
}
