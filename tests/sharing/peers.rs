//! Handles and imports among several devices.

use streampool::backend::DriverErrorKind;
use streampool::sim::{Call, Fault, Sim};
use streampool::{Backing, Buffer, Device, Error, MemoryKind, Pool, Queue, ShareError};

use crate::local::{open, process};
use crate::side::eventually;
use crate::{Cases, MIB, named};

pub const ALL: Cases<fn()> = named![
    a_handle_opens_on_any_device_under_any_numbering,
    a_device_that_is_no_peer_is_told_so,
    imports_are_open_to_their_devices_peers,
];

const SIZE: usize = 3 * MIB;

/// The exporter is on the last of three devices.
fn on_both_backings(case: impl Fn(&Sim, &Pool, &mut Buffer)) {
    for backing in [Backing::Pages, Backing::Slabs] {
        let sim = Sim::builder().devices(3).build();
        let device = process(&sim, &[0, 1, 2]).platform().device(2).unwrap();
        let pool = Pool::builder(&device).shareable(true).backing(backing).build().unwrap();
        let mut buffer = pool.alloc(&device.create_queue().unwrap(), SIZE).unwrap();
        buffer.fill(7).unwrap();
        case(&sim, &pool, &mut buffer);
        drop((buffer, pool, device));
        sim.finish().unwrap();
    }
}

fn queue_on(first: &Device, ordinal: usize) -> Queue {
    first.platform().device(ordinal).unwrap().create_queue().unwrap()
}

fn a_handle_opens_on_any_device_under_any_numbering() {
    on_both_backings(|sim, pool, buffer| {
        let handle = buffer.export().unwrap();
        // The exporter's own process, another like it, and one that sees only another device.
        let queues = [
            queue_on(pool.device(), 1),
            queue_on(&process(sim, &[0, 1, 2]), 1),
            queue_on(&process(sim, &[0]), 0),
        ];
        for (byte, queue) in (7..).zip(queues) {
            assert!(!handle.is_for(queue.device()));
            let (mut import, mut last) = (open(&queue, &handle).unwrap(), [0]);
            import.read(SIZE - 1, &mut last).unwrap();
            assert_eq!(last, [byte]);
            import.fill(byte + 1).unwrap();
            queue.synchronize().unwrap();
            drop(import);
            eventually("it is closed", || !pool.is_open(&handle).unwrap());
        }
    });
}

fn a_device_that_is_no_peer_is_told_so() {
    on_both_backings(|sim, pool, buffer| {
        let (handle, queue) = (buffer.export().unwrap(), queue_on(&process(sim, &[0]), 0));
        let refused = if pool.backing() == Backing::Pages { Call::Grant } else { Call::Import };
        sim.inject(Fault::nth(0).of([refused]).kind(DriverErrorKind::Other));
        let opened = open(&queue, &handle);
        assert!(matches!(opened, Err(Error::Share(ShareError::Unreachable { .. }))), "{opened:?}");
        eventually("nothing is left open", || !pool.is_open(&handle).unwrap());
        open(&queue, &handle).unwrap();
    });
}

/// The simulator refuses a kernel on memory that its device may not reach.
fn imports_are_open_to_their_devices_peers() {
    for ordinal in [0, 2] {
        on_both_backings(|sim, pool, earlier| {
            let importer = process(sim, &[0, 1, 2]);
            let (own, peer) = (queue_on(&importer, ordinal), queue_on(&importer, 1));
            let mut later = pool.alloc(earlier.queue().unwrap(), 10 * SIZE).unwrap();
            let before = open(&own, &earlier.export().unwrap()).unwrap();
            let default = own.device().default_pool(MemoryKind::Device).unwrap();
            default.allow_peer(peer.device()).unwrap();
            let after = open(&own, &later.export().unwrap()).unwrap();
            own.synchronize().unwrap();
            for import in [before, after] {
                sim.kernel(&peer, import.ptr(), import.size());
                peer.synchronize().unwrap();
            }
            sim.check().unwrap();
        });
    }
}
