//! Driver calls that fail.

use std::sync::mpsc;

use streampool_pool::backend::DriverErrorKind;
use streampool_pool::internal::PoolInternals;
use streampool_pool::{Backing, Error, Pool};
use streampool_sim::{Call, Fault, Sim};

use crate::{MIB, Rig, stalled};

/// From the nth driver call of a 200 MiB request on, fails one call or all that take memory.
fn fail_each_call_in_turn(backing: Backing, holes: usize, lasting: bool) {
    for nth in 0.. {
        let rig =
            Rig::new(stalled().free_waits(false), |pool| pool.backing(backing).limit(512 * MIB));
        let queues = rig.queues::<2>();
        let kept = rig.checkerboard(&queues, 2 * holes, 32 * MIB);
        let (held, before) = (rig.sim.usage().held, rig.pool.stats());
        if lasting {
            // Each of these takes its turn once those before it have struck.
            (0..50).for_each(|later| {
                rig.sim.inject(Fault::nth(nth + later).of([
                    Call::Alloc,
                    Call::Create,
                    Call::Map,
                    Call::Grant,
                ]))
            });
        } else {
            rig.sim.inject(Fault::nth(nth));
        }
        let result = rig.try_alloc(&queues[0], 200 * MIB);
        rig.sim.clear_faults();
        rig.pool.validate().unwrap();
        match result {
            Ok(block) => rig.free(&queues[0], block),
            Err(Error::Driver(_) | Error::OutOfMemory(_)) => {
                assert!(rig.sim.failed_calls() > 0 && rig.sim.usage().held <= held, "call {nth}");
                assert_eq!(rig.pool.stats().used, before.used, "call {nth}");
            }
            Err(error) => panic!("call {nth}: {error}"),
        }
        rig.cycle(&queues[1], 100 * MIB);
        rig.assert_intact(&queues[0], &kept);
        kept.into_iter().for_each(|(_, block)| rig.free(&queues[0], block));
        rig.drain_and_trim();
        let sim = rig.sim.clone();
        drop((queues, rig));
        sim.finish().unwrap_or_else(|leak| panic!("call {nth}: {leak}"));
        if sim.failed_calls() == 0 {
            return assert!(nth > 0, "the request made no driver call");
        }
    }
}

#[test]
fn a_failed_growth_rolls_back_whole() {
    for lasting in [false, true] {
        fail_each_call_in_turn(Backing::Pages, 0, lasting);
        fail_each_call_in_turn(Backing::Slabs, 0, lasting);
    }
}

#[test]
fn a_failed_move_rolls_back_whole() {
    for lasting in [false, true] {
        fail_each_call_in_turn(Backing::Pages, 8, lasting);
        fail_each_call_in_turn(Backing::Pages, 6, lasting);
    }
}

#[test]
fn an_address_that_a_failed_move_left_with_no_grant_is_unmapped_before_older_ones() {
    let rig = Rig::new(Sim::builder(), |pool| pool.slack(0.0).limit(64 * MIB));
    rig.device.platform().on_error(|_| {});
    let queues = rig.queues::<1>();
    let [queue] = &queues;
    let hole = rig.checkerboard(&queues, 4, 2 * MIB)[0].1.ptr.addr() - 2 * MIB;
    let moved = rig.alloc(queue, 4 * MIB);
    rig.alloc(queue, 4 * MIB);
    rig.free(queue, moved);
    // Both pages get a third address, which can be neither granted nor taken away.
    rig.sim.inject(Fault::always().of([Call::Grant, Call::Unmap]));
    assert!(rig.try_alloc(queue, 6 * MIB).is_err());
    rig.sim.clear_faults();
    assert_eq!(rig.alloc(queue, 4 * MIB).ptr, moved.ptr);
    assert_eq!(rig.alloc(queue, 2 * MIB).ptr.addr(), hole);
}

#[test]
fn a_lost_device_gives_errors_and_nothing_unfenced() {
    let rig = Rig::new(stalled(), |pool| pool.limit(64 * MIB));
    let [a, b] = rig.queues();
    rig.cycle(&a, 64 * MIB);
    rig.sim.lose_device(0);
    let result = rig.try_alloc(&b, 64 * MIB);
    assert!(
        matches!(&result, Err(Error::Driver(error)) if error.kind == DriverErrorKind::DeviceLost),
        "{result:?}"
    );
}

#[test]
fn a_failure_inside_a_drop_is_reported() {
    let (rig, (send, errors)) = (Rig::new(Sim::builder(), |pool| pool), mpsc::channel());
    rig.device.platform().on_error(move |error| _ = send.send(error.to_string()));
    let queues = rig.queues::<1>();
    rig.sim.inject(Fault::always().of([Call::DestroyQueue]));
    drop(queues);
    assert!(errors.try_recv().unwrap().contains("destroy_queue"));

    // The event outlives the pool's own interest in it.
    let [queue] = rig.queues();
    let event = queue.record().unwrap();
    queue.synchronize().unwrap();
    queue.synchronize().unwrap();
    rig.sim.inject(Fault::always().of([Call::DestroyEvent]));
    drop(event);
    assert!(errors.try_recv().unwrap().contains("destroy_event"));
}

#[test]
fn a_pool_that_can_be_neither_filled_nor_emptied_leaks_nothing() {
    let sim = Sim::new();
    let device = sim.platform().device(0).unwrap();
    sim.inject(Fault::always().of([Call::Map, Call::Release]));
    assert!(Pool::builder(&device).initial_size(MIB).build().is_err());
    sim.clear_faults();
    device.synchronize().unwrap();
    sim.finish().unwrap();
}

#[test]
fn a_lost_peer_keeps_only_the_memory_that_it_used() {
    let rig = Rig::new(stalled().devices(2), |pool| pool.backing(Backing::Slabs));
    let ([queue], peer) = (rig.queues(), rig.device.platform().device(1).unwrap());
    let remote = peer.create_queue().unwrap();
    let [shared, own] = [(); 2].map(|()| rig.alloc(&queue, 64 * MIB));
    rig.pool.record_use(&remote, shared.ptr).unwrap();
    [shared, own].into_iter().for_each(|block| rig.free(&queue, block));
    rig.sim.lose_device(1);
    let sim = rig.sim.clone();
    drop((queue, remote, peer, rig));
    assert_eq!(sim.usage().held, 64 * MIB);
}

#[test]
fn frees_succeed_quietly_after_the_driver_has_shut_down() {
    let (rig, (send, errors)) = (Rig::new(stalled(), |pool| pool), mpsc::channel());
    rig.device.platform().on_error(move |error| _ = send.send(error.to_string()));
    let ([queue], bare) = (rig.queues(), rig.sim.create_stream(0));
    let (first, second) = (rig.alloc(&queue, MIB), rig.alloc(bare, 64 * MIB));
    rig.sim.shut_down();
    rig.free(&queue, first);
    rig.free(bare, second);
    drop((queue, rig));
    assert_eq!(errors.try_recv().ok(), None);
}
