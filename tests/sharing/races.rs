//! Recalls that cross with opens and closes, on the host's real threads.

use std::sync::atomic::{AtomicBool, Ordering};

use streampool::internal::{GuestExport, PoolInternals, export_for_guest, open_for_guest};
use streampool::{Device, On, Pool};

use crate::local::{host_device, shareable};
use crate::{Cases, MIB, named};

pub const ALL: Cases<fn()> = named![every_open_shows_its_own_block_while_pages_come_and_go];

fn every_open_shows_its_own_block_while_pages_come_and_go() {
    let ((pool, _), importer) = (shareable(&host_device()), host_device());
    let failed = std::sync::Arc::new(AtomicBool::new(false));
    for device in [pool.device(), &importer] {
        let failed = failed.clone();
        device.platform().on_error(move |_| failed.store(true, Ordering::Relaxed));
    }
    std::thread::scope(|scope| {
        let (pool, importer) = (&pool, &importer);
        let senders = [0, 1, 2].map(|sender| scope.spawn(move || send(pool, importer, sender)));
        while !senders.iter().all(|sender| sender.is_finished()) {
            pool.trim(0).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
    });
    importer.synchronize().unwrap();
    pool.empty_cache().unwrap();
    assert_eq!((pool.stats().reserved, failed.load(Ordering::Relaxed)), (0, false));
    pool.validate().unwrap();
}

/// Marks each MiB of a block with a number that no other block has.
fn send(pool: &Pool, importer: &Device, sender: usize) {
    let queue = pool.device().create_queue().unwrap();
    for round in 0..300 {
        let (mark, size) = (3 * round + sender + 1, (1 + (round / 4 + sender) % 7) * MIB);
        let mut buffer = pool.alloc(&queue, size).unwrap();
        let marks = || (0..size).step_by(MIB);
        marks().for_each(|at| buffer.write(at, &mark.to_ne_bytes()).unwrap());
        // SAFETY: the writes have finished, and the block outlasts the open. It is host memory.
        unsafe {
            let ptr = match export_for_guest(pool, buffer.ptr()).unwrap() {
                GuestExport::Handle(bytes) if sender > 0 => open_for_guest(importer, &bytes),
                _ => importer.open_raw(On::no_queue(), &buffer.export().unwrap()),
            };
            let ptr = ptr.unwrap();
            marks().for_each(|at| assert_eq!(ptr.offset(at).as_ptr::<usize>().read(), mark));
            importer.close_raw(On::no_queue(), ptr).unwrap();
        }
    }
}
