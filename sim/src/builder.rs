//! What is simulated.

use std::time::Duration;

use crate::Sim;

/// When work runs. At any pace, a blocking call runs what it waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pace {
    /// As soon as it is enqueued, unless it is behind a [`Sim::hold`].
    #[default]
    AtOnce,
    /// Only when told: see [`Sim::step`] and its neighbours.
    Manual,
    /// This many operations after it was enqueued. An operation is a kernel, fill, copy or replay
    /// on any queue, or a [`Sim::tick`].
    Lag(u64),
}

/// Describes a [`Sim`]. The default is one 80 GiB device with CUDA's capabilities.
#[derive(Clone, Debug)]
#[must_use]
pub struct SimBuilder {
    pub(crate) seed: u64,
    pub(crate) devices: usize,
    pub(crate) memory: usize,
    pub(crate) granularity: usize,
    pub(crate) pace: Pace,
    pub(crate) pages: bool,
    pub(crate) stream_ids: bool,
    pub(crate) default_streams: bool,
    pub(crate) device_events: bool,
    pub(crate) late_fences: bool,
    pub(crate) captures: bool,
    pub(crate) hints: bool,
    pub(crate) free_waits: bool,
    pub(crate) max_alloc: usize,
    pub(crate) overcommits: bool,
    pub(crate) patience: Duration,
}

impl Default for SimBuilder {
    fn default() -> Self {
        Self {
            seed: 0,
            devices: 1,
            memory: 80 << 30,
            granularity: 2 << 20,
            pace: Pace::AtOnce,
            pages: true,
            stream_ids: true,
            default_streams: true,
            device_events: true,
            late_fences: true,
            captures: true,
            hints: true,
            free_waits: true,
            max_alloc: usize::MAX,
            overcommits: false,
            patience: Duration::from_secs(10),
        }
    }
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.$name = $name;
            self
        }
    )*};
}

impl SimBuilder {
    setters! {
        /// Seeds random schedules and faults.
        seed: u64,
        /// The number of devices, from 1 to 64.
        devices: usize,
        /// The bytes that each device has of each kind of memory.
        memory: usize,
        /// The smallest page, a power of two.
        granularity: usize,
        /// When work runs.
        pace: Pace,
        /// Whether device memory can be mapped in pages.
        pages: bool,
        /// Whether streams have ids that outlast the reuse of their handles.
        stream_ids: bool,
        /// Whether there are legacy and per-thread default streams.
        default_streams: bool,
        /// Whether one event can cover all work on a device.
        device_events: bool,
        /// Whether queues say that events may be recorded on them at any time.
        late_fences: bool,
        /// Whether the driver reports graph captures.
        captures: bool,
        /// Whether the driver takes advice and prefetches.
        hints: bool,
        /// Whether freeing a slab waits for all work on the device.
        free_waits: bool,
        /// The largest slab or page.
        max_alloc: usize,
        /// Whether the driver grants more memory than it has, which the checker then reports.
        overcommits: bool,
        /// How long a thread blocks behind its own [`Sim::hold`] before that counts as a deadlock.
        patience: Duration,
    }

    /// Makes the devices.
    ///
    /// # Panics
    ///
    /// If the number of devices or the granularity is out of range.
    pub fn build(self) -> Sim {
        assert!((1..=64).contains(&self.devices), "a simulator has 1 to 64 devices");
        assert!(self.granularity.is_power_of_two(), "the granularity must be a power of two");
        Sim::from_builder(self)
    }
}
