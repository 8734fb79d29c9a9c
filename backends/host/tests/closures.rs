//! What only the host can do: run closures, and survive a fork with its memory file shared.

use std::sync::mpsc;

use streampool_host::{Options, launch, launch_with};
use streampool_pool::{Backing, Device, Error, Order, Pool, Queue, QueueOptions};

const MIB: usize = 1 << 20;

fn device() -> Device {
    Options::new().memory(64 << 30).platform().unwrap().device(0).unwrap()
}

/// A pool with room for one block of 2 MiB, and a queue.
fn setup(order: Order) -> (Pool, Queue) {
    let device = device();
    let queue = device.create_queue_with(QueueOptions::new().order(order)).unwrap();
    (Pool::builder(&device).limit(2 * MIB).build().unwrap(), queue)
}

#[test]
fn a_closure_has_the_bytes_to_itself_until_it_ends() {
    for order in [Order::InOrder, Order::OutOfOrder] {
        let ((pool, queue), (open, gate)) = (setup(order), mpsc::channel::<()>());
        let mut first = pool.alloc(&queue, 2 * MIB).unwrap();
        first.fill(1).unwrap();
        let task = launch_with(&queue, [&mut first], move |[bytes]| {
            gate.recv().unwrap_err();
            bytes.iter().all(|&byte| byte == 1)
        });
        first.fill(2).unwrap();
        drop(first);
        pool.alloc(&queue, 2 * MIB).unwrap().fill(3).unwrap();
        drop(pool);
        std::thread::sleep(std::time::Duration::from_millis(30));
        drop(open);
        assert!(task.unwrap().join().unwrap(), "{order:?}");
    }
}

#[test]
fn a_forgotten_buffer_outlives_everything_else() {
    let ((pool, queue), (open, gate)) = (setup(Order::InOrder), mpsc::channel::<()>());
    let (mut buffer, mut empty) = (pool.alloc(&queue, MIB).unwrap(), pool.alloc_sync(0).unwrap());
    let task = launch_with(&queue, [&mut buffer, &mut empty], move |[bytes, none]| {
        gate.recv().unwrap_err();
        bytes.fill(1);
        (bytes.len(), none.len())
    });
    std::mem::forget(buffer);
    drop((empty, pool, queue, open));
    assert_eq!(task.unwrap().join().unwrap(), (MIB, 0));
}

#[test]
fn a_panic_reaches_its_task_and_the_queue_carries_on() {
    let (_, queue) = setup(Order::InOrder);
    let failed = launch(&queue, || std::panic::resume_unwind(Box::new(7))).unwrap();
    let next = launch(&queue, || 8).unwrap();
    queue.synchronize().unwrap();
    assert_eq!(failed.join().map(|()| 0).unwrap_err().downcast_ref(), Some(&7));
    assert_eq!(next.join().unwrap(), 8);
}

#[test]
fn an_out_of_order_queue_runs_later_work_first() {
    let ((_, queue), (open, gate)) = (setup(Order::OutOfOrder), mpsc::channel());
    let earlier = launch(&queue, move || gate.recv_timeout(std::time::Duration::from_secs(10)));
    launch(&queue, || ()).unwrap().join().unwrap();
    assert!(!queue.record().unwrap().is_complete().unwrap(), "an event covers all earlier work");
    open.send(5).unwrap();
    assert_eq!(earlier.unwrap().join().unwrap(), Ok(5));
}

#[test]
fn waiting_for_its_own_queue_is_an_error() {
    let (_, queue) = setup(Order::InOrder);
    let own = queue.clone();
    let outcome = launch(&queue, move || own.synchronize()).unwrap().join().unwrap();
    assert!(outcome.unwrap_err().to_string().contains("cannot wait for the queue"));
}

#[test]
fn a_forked_child_changes_nothing() {
    let (pool, queue) = setup(Order::InOrder);
    assert_eq!(pool.backing(), Backing::Pages);
    let mut buffer = pool.alloc(&queue, 2 * MIB).unwrap();
    buffer.fill(7).unwrap();
    queue.synchronize().unwrap();
    // SAFETY: the child only calls the pool, and leaves without running exit handlers.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refused = matches!(pool.alloc(&queue, 1), Err(Error::Forked))
            && matches!(launch(&queue, || ()), Err(Error::Forked))
            && buffer.fill(0).is_err();
        drop(buffer);
        drop(pool.trim(0));
        drop((pool, queue));
        // SAFETY: as above.
        unsafe { libc::_exit((!refused).into()) };
    }
    let (mut status, mut found) = (-1, vec![0; 2 * MIB]);
    // SAFETY: the call writes only to `status`.
    unsafe { libc::waitpid(child, &mut status, 0) };
    buffer.read(0, &mut found).unwrap();
    assert!(status == 0 && found.iter().all(|&byte| byte == 7), "status {status}");
}
