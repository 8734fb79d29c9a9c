//! Handles, misuse, and opening in the exporter's own platform.

use streampool::internal::PoolInternals;
use streampool::sim::{CaptureMode, Sim};
use streampool::{
    Backing, Device, Error, MemoryKind, Misuse, Pool, Queue, Request, ShareError, ShareHandle, host,
};

use crate::{Cases, MIB, named};

pub const ALL: Cases<fn()> = named![
    damaged_bytes_are_typed_errors,
    a_handle_names_its_device_by_uuid,
    an_open_in_the_same_platform_is_ordered_both_ways,
    exported_bytes_cannot_be_borrowed,
    misuse_is_refused,
    a_capture_refuses_exports_and_opens_and_survives,
    isolated_blocks_are_aligned_and_keep_to_the_limit,
];

pub fn shareable(device: &Device) -> (Pool, Queue) {
    (Pool::builder(device).shareable(true).build().unwrap(), device.create_queue().unwrap())
}

/// The first device of a platform that stands for a process, which sees these of the simulator's.
pub fn process(sim: &Sim, visible: &[usize]) -> Device {
    let drivers = visible.iter().map(|&ordinal| sim.driver(ordinal) as _).collect();
    // SAFETY: the drivers are of one simulator.
    unsafe { streampool::Platform::new("sim", drivers) }.device(0).unwrap()
}

pub fn host_device() -> Device {
    host::Options::new().memory(1 << 30).platform().unwrap().device(0).unwrap()
}

pub fn open(queue: &Queue, handle: &ShareHandle) -> streampool::Result<streampool::Import> {
    // SAFETY: the cases order the two sides' uses.
    unsafe { queue.device().open(queue, handle) }
}

fn damaged_bytes_are_typed_errors() {
    let (pool, queue) = shareable(&host_device());
    let mut buffer = pool.alloc(&queue, 100).unwrap();
    let handle = buffer.export().unwrap();
    let (bytes, parse) = (handle.as_bytes(), ShareHandle::from_bytes);
    assert_eq!(parse(bytes), Ok(handle));
    assert_eq!((handle.size(), handle.kind(), handle.backend()), (100, MemoryKind::Device, "host"));
    for len in 0..bytes.len() {
        assert_eq!(parse(&bytes[..len]), Err(ShareError::Length(len)));
    }
    assert_eq!(parse(&[&bytes[..], b"\n"].concat()), Err(ShareError::Length(81)));
    for bit in 0..bytes.len() * 8 {
        let mut altered = *bytes;
        altered[bit / 8] ^= 1 << (bit % 8);
        let expected = match bit {
            0..32 => ShareError::NotAHandle,
            32..64 => ShareError::Version(2 ^ 1 << (bit - 32)),
            _ => ShareError::Altered,
        };
        assert_eq!(parse(&altered), Err(expected));
    }

    // With the checksum put right, only the exporter can tell: another secret, or a greater size.
    let importer = host_device().create_queue().unwrap();
    for at in [48, 66] {
        let mut forged = *bytes;
        forged[at] ^= 1;
        let checksum = crc32fast::hash(&forged[..76]);
        forged[76..].copy_from_slice(&checksum.to_le_bytes());
        for queue in [&queue, &importer] {
            let opened = open(queue, &parse(&forged).unwrap());
            assert!(matches!(opened, Err(Error::Share(ShareError::Stale))), "{opened:?}");
        }
    }
}

fn a_handle_names_its_device_by_uuid() {
    let sim = Sim::builder().devices(2).build();
    let (pool, queue) = shareable(&sim.platform().device(1).unwrap());
    let mut buffer = pool.alloc(&queue, 100).unwrap();
    let handle = buffer.export().unwrap();
    assert_eq!(handle.device_uuid(), pool.device().info().uuid);

    assert!(!handle.is_for(&sim.platform().device(0).unwrap()) && !handle.is_for(&host_device()));
    assert!(handle.is_for(&process(&sim, &[1])));
    let opened = open(&host_device().create_queue().unwrap(), &handle);
    assert!(matches!(opened, Err(Error::Share(ShareError::Foreign { .. }))), "{opened:?}");
}

/// The checker follows happens-before, so it sees a missing wait however the work is timed.
fn an_open_in_the_same_platform_is_ordered_both_ways() {
    const SIZE: usize = 4 * MIB;
    let sim = Sim::new();
    let device = sim.platform().device(0).unwrap();
    let pool = Pool::builder(&device).shareable(true).limit(SIZE).build().unwrap();
    let [producer, consumer] = [(); 2].map(|()| device.create_queue().unwrap());
    let mut buffer = pool.alloc(&producer, SIZE).unwrap();
    let ptr = buffer.ptr();
    sim.allocated(&producer, ptr, SIZE);
    let writing = sim.hold(&producer);
    buffer.fill(1).unwrap();
    let (handle, waits) = (buffer.export().unwrap(), sim.host_waits());

    let import = open(&consumer, &handle).unwrap();
    assert_eq!(import.ptr(), ptr);
    assert!(!consumer.record().unwrap().is_complete().unwrap());
    drop(writing);
    let reading = sim.hold(&consumer);
    sim.kernel(&consumer, ptr, SIZE);
    drop(import);
    assert!(pool.is_open(&handle).unwrap());
    sim.freed(ptr);
    drop(buffer);

    let next = pool.alloc(&producer, SIZE).unwrap();
    sim.allocated(&producer, next.ptr(), SIZE);
    assert_eq!((sim.host_waits(), pool.stats().inserted_waits), (waits, 1));
    drop(reading);
    sim.check().unwrap();
}

fn exported_bytes_cannot_be_borrowed() {
    let device = host_device();
    let pool = Pool::builder(&device).kind(MemoryKind::Host).shareable(true).build().unwrap();
    let queue = device.create_queue().unwrap();
    let mut buffer = pool.alloc(&queue, 100).unwrap();
    buffer.bytes_mut().unwrap().fill(1);
    let handle = buffer.export().unwrap();
    let import = open(&host_device().create_queue().unwrap(), &handle).unwrap();
    pool.withdraw(&handle).unwrap();

    let refused = |result: Result<(), _>| matches!(result, Err(Error::Misuse(Misuse::Exported(_))));
    assert!(refused(buffer.bytes().map(drop)) && refused(buffer.bytes_mut().map(drop)));
    assert!(refused(host::launch_with(&queue, [&mut buffer], |_| ()).map(drop)));
    let mut bytes = [0; 100];
    import.read(0, &mut bytes).unwrap();
    assert_eq!(bytes, [1; 100]);
    assert!(matches!(import.read(1, &mut bytes), Err(Error::Misuse(Misuse::OutOfBounds { .. }))));
}

fn misuse_is_refused() {
    let device = host_device();
    let (pool, queue) = shareable(&device);
    let private = Pool::builder(&device).build().unwrap();
    assert!(pool.is_shareable() && !private.is_shareable());
    assert!(matches!(private.alloc(&queue, 1).unwrap().export(), Err(Error::Unsupported(_))));
    assert!(matches!(pool.alloc(&queue, 0).unwrap().export(), Err(Error::Unsupported(_))));

    let ptr = pool.alloc_raw(&queue, 100).unwrap();
    // SAFETY: no buffer owns the block, and no work touches it.
    unsafe {
        let inside = pool.export_raw(&queue, ptr.offset(1));
        assert!(matches!(inside, Err(Error::Misuse(Misuse::InteriorPointer { .. }))));
        let handle = pool.export_raw(&queue, ptr).unwrap();
        assert!(matches!(private.withdraw(&handle), Err(Error::Share(ShareError::Stale))));
        assert_eq!(device.open_raw(&queue, &handle).unwrap(), ptr);
        pool.free_raw(&queue, ptr).unwrap();
        assert!(matches!(pool.free_raw(&queue, ptr), Err(Error::Misuse(Misuse::DoubleFree(_)))));
        device.close_raw(&queue, ptr).unwrap();
        assert!(matches!(device.close_raw(&queue, ptr), Err(Error::Misuse(Misuse::NotOpen(_)))));
    }
    assert_eq!(pool.stats().exported, 0);
    pool.validate().unwrap();

    let simulated = Sim::new().platform().device(0).unwrap();
    let managed = Pool::builder(&simulated).kind(MemoryKind::Shared).shareable(true).build();
    assert!(matches!(managed, Err(Error::Setting { name, .. }) if name == "shareable"));
}

fn a_capture_refuses_exports_and_opens_and_survives() {
    let sim = Sim::new();
    let (pool, queue) = shareable(&sim.platform().device(0).unwrap());
    let mut buffer = pool.alloc(&queue, 100).unwrap();
    let handle = buffer.export().unwrap();
    let memory = streampool::GraphMemory::new(pool.device());
    let announced = memory.announce(&queue).unwrap();
    // SAFETY: the test has only device memory.
    unsafe { sim.begin_capture(&queue, CaptureMode::Global) };
    assert!(matches!(buffer.export(), Err(Error::Misuse(Misuse::Capturing(_)))));
    assert!(matches!(open(&queue, &handle), Err(Error::Misuse(Misuse::Capturing(_)))));
    assert!(sim.end_capture(&queue).is_some());
    drop(announced);
    sim.check().unwrap();
}

fn isolated_blocks_are_aligned_and_keep_to_the_limit() {
    for backing in [Backing::Pages, Backing::Slabs] {
        let sim = Sim::new();
        let device = sim.platform().device(0).unwrap();
        let pool = Pool::builder(&device).backing(backing).limit(16 * MIB).build().unwrap();
        let queue = device.create_queue().unwrap();
        drop(pool.alloc(&queue, 16 * MIB).unwrap());
        for align in [1, 4096, 8 * MIB].repeat(4) {
            let buffer =
                pool.alloc(&queue, Request::new(3 * MIB).alignment(align).isolated()).unwrap();
            assert!(buffer.ptr().addr().is_multiple_of(align));
            let other = pool.alloc(&queue, 256).unwrap();
            let alone = [&buffer, &other].map(|it| sim.footprint([(it.ptr(), it.size())]));
            let together = sim.footprint([&buffer, &other].map(|it| (it.ptr(), it.size())));
            assert_eq!(together, alone[0] + alone[1]);
            pool.validate().unwrap();
        }
        let too_large = pool.alloc(&queue, Request::new(16 * MIB + 1).isolated());
        assert!(matches!(too_large, Err(Error::OutOfMemory(_))));
        device.synchronize().unwrap();
        pool.trim(0).unwrap();
        assert_eq!((sim.usage().held, sim.usage().addresses), (0, 0));
        sim.check().unwrap();
    }
}
