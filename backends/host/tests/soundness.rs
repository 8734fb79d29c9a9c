//! Ways in which safe code could once reach memory that it had no right to.

use streampool_host::{Options, launch};
use streampool_pool::{MemoryKind, Pool, Queue};

fn setup() -> (Pool, Queue) {
    let device = Options::new().platform().unwrap().device(0).unwrap();
    (Pool::builder(&device).kind(MemoryKind::Host).build().unwrap(), device.create_queue().unwrap())
}

#[test]
fn a_copy_that_cannot_be_waited_for_does_not_outlive_its_borrow() {
    let (pool, queue) = setup();
    let mut buffer = pool.alloc(&queue, 64).unwrap();
    buffer.fill(1).unwrap();
    let task = launch(&queue, move || {
        let (mut read, mut written) = (vec![0; 64], vec![2; 64]);
        assert!(buffer.read(0, &mut read).is_err() && buffer.write(0, &written).is_err());
        written.fill(3);
        (buffer, read, written)
    });
    let (buffer, read, _written) = task.unwrap().join().unwrap();
    assert!(!buffer.bytes().unwrap().contains(&3));
    assert_eq!(read, [0; 64]);
}

#[test]
fn a_source_with_no_queue_is_not_read_after_its_copy_has_failed() {
    let (pool, queue) = setup();
    let (mut source, mut target) = (pool.alloc_sync(64).unwrap(), pool.alloc(&queue, 64).unwrap());
    target.fill(1).unwrap();
    let task = launch(&queue, move || {
        assert!(target.copy_from(&source).is_err());
        source.bytes_mut().unwrap().fill(2);
        (source, target)
    });
    let (_source, target) = task.unwrap().join().unwrap();
    assert_eq!(target.bytes().unwrap(), [1; 64]);
}

#[test]
fn a_copy_of_several_pieces_arrives_whole() {
    let (pool, queue) = setup();
    let written: Vec<_> = (0..(2 << 20) + 5).map(|at| (at % 251) as u8).collect();
    let (mut buffer, mut read) = (pool.alloc(&queue, 3 << 20).unwrap(), vec![0; written.len()]);
    buffer.write(7, &written).and_then(|()| buffer.read(7, &mut read)).unwrap();
    assert!(read == written && buffer.bytes().unwrap()[7..].starts_with(&written));
}
