//! Which pools and queues the `STREAMPOOL` variable applies to.

use std::collections::VecDeque;

use streampool::internal::{DeviceInternals, Guest};
use streampool::sim::{Call, CaptureMode, Sim};
use streampool::{MemoryKind, On, Pool, QueueOptions};

use crate::{Rig, apart};

#[test]
fn the_variable_limits_device_memory_alone_and_a_builder_overrides_it() {
    let body = || {
        let sim = Sim::builder().build();
        let device = sim.platform().device(0).unwrap();
        let limit = |kind| device.default_pool(kind).unwrap().limit();
        let kinds = [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared];
        assert_eq!(kinds.map(limit), [Some(8 << 20), None, None]);
        assert_eq!(Pool::builder(&device).limit(4 << 20).build().unwrap().limit(), Some(4 << 20));
    };
    apart("limit=8MiB", body).inspect(|ended| assert_eq!(ended.said(), ""));
}

/// For a plain queue, one that asked, the legacy one, a bare stream and a guest's: whether another
/// queue is kept from its free while an unrelated one is busy.
fn kept_from_others(rig: &Rig) -> [bool; 5] {
    let ([plain, busy, other], device) = (rig.queues(), &rig.device);
    let asked = device.create_queue_with(QueueOptions::new().undeclared_uses(true)).unwrap();
    let (legacy, stream) = (device.default_queue().unwrap(), rig.sim().create_stream(0));
    // SAFETY: the stream outlives both.
    let (bare, guest) =
        unsafe { (On::bare(device, stream), device.guest_stream(stream, Guest::CuPy)) };
    [On::queue(&plain), On::queue(&asked), On::queue(&legacy), bare, guest].map(|on| {
        let (pool, _hold) = (Pool::builder(device).build().unwrap(), rig.sim().hold(&busy));
        let ptr = pool.alloc_raw(on, 32 << 20).unwrap();
        // SAFETY: no work touches it.
        unsafe { pool.free_raw(on, ptr).unwrap() };
        pool.alloc_raw(&other, 32 << 20).unwrap() != ptr
    })
}

fn expect_kept(settings: &str, expected: [bool; 5]) {
    let body = || {
        let sim = Sim::new();
        let rig = Rig::on(sim.platform(), Some(sim), "");
        assert_eq!(kept_from_others(&rig), expected);
        let has_events = expected.contains(&true) && !settings.contains("device_events");
        assert_eq!(rig.sim().calls(Call::RecordDevice) > 0, has_events);
    };
    apart(settings, body).inspect(|ended| assert_eq!(ended.said(), ""));
}

#[test]
fn by_default_undeclared_uses_are_for_guests_and_queues_that_ask() {
    expect_kept("", [false, true, false, false, true]);
}

#[test]
fn the_variable_gives_undeclared_uses_to_every_queue() {
    expect_kept("undeclared_uses=true", [true; 5]);
}

#[test]
fn the_variable_takes_undeclared_uses_from_every_queue() {
    expect_kept("undeclared_uses=false", [false; 5]);
}

#[test]
fn a_thread_can_stand_in_for_the_drivers_device_wide_events() {
    expect_kept("undeclared_uses=true,device_events=false", [true; 5]);
}

#[test]
fn where_captures_are_unannounced_memory_stays_with_its_owner_until_it_runs_out() {
    let body = || {
        let sim = Sim::new();
        let rig = Rig::on(sim.platform(), Some(sim.clone()), "limit=1GiB");
        let ([owner, other], foreign) = (rig.queues(), sim.create_stream(0));
        // SAFETY: the pool never sees this stream.
        unsafe { sim.begin_capture(foreign, CaptureMode::Relaxed) };
        let mut blocks = VecDeque::new();
        for step in 0..2000 {
            blocks.push_back(rig.pool.alloc(&owner, (2 + step * 7919 % 23) << 20).unwrap());
            if blocks.len() > 8 {
                blocks.remove(step % 5);
            }
        }
        rig.pool.alloc(&other, 64 << 20).unwrap();
        rig.pool.catch_up().unwrap();
        assert!(sim.end_capture(foreign).is_some());
        let usage = sim.usage();
        assert!(rig.pool.stats().moves > 0 && usage.mappings < 4 * usage.pages + 64, "{usage:?}");

        blocks.clear();
        rig.pool.alloc(&other, 1 << 30).unwrap();
        sim.check().unwrap();
    };
    let settings = "undeclared_uses=true,unannounced_captures=true";
    apart(settings, body).inspect(|ended| assert_eq!(ended.said(), ""));
}
