//! Host and shared memory: ordered like device memory, and open to the host once that is safe.

use streampool::backend::MemorySpec;
use streampool::{Buffer, Error, MemoryKind, Misuse, Pool};

use crate::fixture::{Case, Fixture, KIB, Outcome, cases, needs};
use crate::lane::Kind;
use crate::race::{NEW, OLD};

const SIZE: usize = 64 * KIB;
const COPIES: &str = "a_copy_between_queues_is_ordered_both_ways";
const BUFFER_QUEUES: [Kind; 4] =
    [Kind::Registered, Kind::FencedInCall, Kind::OutOfOrder, Kind::Legacy];

pub fn all() -> Vec<Case> {
    let of_kind = |kind| {
        let cases: Vec<Case> = cases![
            the_host_and_the_device_see_each_others_writes,
            the_host_waits_for_the_buffers_work for BUFFER_QUEUES,
            the_host_waits_for_an_earlier_owner for BUFFER_QUEUES,
            the_host_waits_for_declared_uses for Kind::ALL,
            the_host_waits_for_a_forgotten_reader,
            the_host_does_not_wait_for_other_blocks,
            read_only_memory_takes_fills_and_copies,
        ];
        // CUDA blocks in a copy from host memory to host memory, so no queue can be held over one.
        let can_hold = move |case: &Case| kind != MemoryKind::Host || !case.name.ends_with(COPIES);
        cases
            .into_iter()
            .chain(super::order::all().into_iter().filter(can_hold))
            .map(move |case| case.in_memory(kind))
    };
    let mut all = cases![device_memory_is_closed_to_the_host];
    all.extend([MemoryKind::Host, MemoryKind::Shared].into_iter().flat_map(of_kind));
    all
}

fn open_pool(t: &Fixture) -> Outcome<Pool> {
    let open = t.driver().provider(MemorySpec::new(t.memory))?.host_accessible();
    let pool = t.pool_with(|builder| builder.limit(4096 * KIB))?;
    if !open {
        let refusal = pool.alloc_sync(KIB)?.bytes().map(drop);
        assert!(matches!(refusal, Err(Error::Misuse(Misuse::NoHostAccess(_)))));
    }
    needs(open, "the host may not touch this memory, and is refused").map(|()| pool)
}

#[track_caller]
fn expect(buffer: &Buffer, byte: u8) {
    assert!(buffer.bytes().unwrap() == vec![byte; buffer.size()], "the bytes are not {byte:#04x}");
}

fn device_memory_is_closed_to_the_host(t: &Fixture) -> Outcome {
    let refusal = t.pool()?.alloc_sync(KIB)?.bytes_mut().map(drop);
    assert!(matches!(refusal, Err(Error::Misuse(Misuse::NoHostAccess(MemoryKind::Device)))));
    Ok(())
}

fn the_host_and_the_device_see_each_others_writes(t: &Fixture) -> Outcome {
    let (pool, queue) = (open_pool(t)?, t.device.create_queue()?);
    let (mut first, mut second) = (pool.alloc(&queue, SIZE + 1)?, pool.alloc_sync(SIZE + 1)?);
    assert_eq!((first.kind(), pool.alloc(&queue, 0)?.bytes_mut()?.len()), (t.memory, 0));
    first.bytes_mut()?.fill(OLD);
    second.copy_from(&first)?;
    first.fill(NEW)?;
    expect(&first, NEW);
    expect(&second, OLD);
    Ok(())
}

fn the_host_waits_for_the_buffers_work(t: &Fixture, kind: Kind) -> Outcome {
    let (pool, lane) = (open_pool(t)?, t.lane(kind)?);
    let mut buffer = pool.alloc(lane.queue(), SIZE)?;
    buffer.bytes_mut()?.fill(OLD);
    let hold = t.hold(&lane);
    buffer.fill(NEW)?;
    hold.release_soon();
    expect(&buffer, NEW);
    Ok(())
}

/// The block is reused at once in queue order, while a copy has yet to read the old contents.
fn the_host_waits_for_an_earlier_owner(t: &Fixture, kind: Kind) -> Outcome {
    let (pool, lane) = (open_pool(t)?, t.lane(kind)?);
    let size = 4096 * KIB;
    let (mut earlier, witness) = (pool.alloc(lane.queue(), size)?, t.scratch(size));
    earlier.bytes_mut()?.fill(OLD);
    let (hold, ptr) = (t.hold(&lane), earlier.ptr());
    lane.copy(witness, ptr, size);
    drop(earlier);
    let mut later = pool.alloc(lane.queue(), size)?;
    assert_eq!(later.ptr(), ptr);
    hold.release_soon();
    later.bytes_mut()?.fill(NEW);
    lane.synchronize();
    t.expect(witness, size, OLD);
    Ok(())
}

fn the_host_waits_for_declared_uses(t: &Fixture, kind: Kind) -> Outcome {
    let (pool, [owner], user) = (open_pool(t)?, t.lanes(), t.lane(kind)?);
    let mut buffer = pool.alloc(owner.queue(), SIZE)?;
    // The second round shows that waiting for a use does not end it.
    for byte in [OLD, NEW] {
        buffer.bytes_mut()?.fill(0);
        let hold = t.hold(&user);
        user.fill(buffer.ptr(), SIZE, byte);
        if byte == OLD || !BUFFER_QUEUES.contains(&kind) {
            pool.record_use(user.on(), buffer.ptr())?;
        }
        hold.release_soon();
        expect(&buffer, byte);
    }
    Ok(())
}

/// The order of a copy must not rest on the destructor of anything.
fn the_host_waits_for_a_forgotten_reader(t: &Fixture) -> Outcome {
    let (pool, [owner, other]) = (open_pool(t)?, t.lanes());
    let on_device = t.pool_with(|builder| builder.kind(MemoryKind::Device))?;
    let (mut source, mut reader) = (pool.alloc(owner.queue(), SIZE)?, on_device.alloc_sync(SIZE)?);
    source.bytes_mut()?.fill(OLD);
    reader.move_to(other.queue())?;
    let hold = t.hold(&other);
    reader.copy_from(&source)?;
    // As `mem::forget` does, but the rig would report that leak.
    let copy = reader.into_raw();
    hold.release_soon();
    source.bytes_mut()?.fill(NEW);
    other.synchronize();
    t.expect(copy, SIZE, OLD);
    other.free(&on_device, copy);
    Ok(())
}

fn the_host_does_not_wait_for_other_blocks(t: &Fixture) -> Outcome {
    let (pool, [busy, calm]) = (open_pool(t)?, t.lanes());
    let (mut held, mut free) = (pool.alloc(busy.queue(), KIB)?, pool.alloc(calm.queue(), KIB)?);
    let hold = t.hold(&busy);
    held.fill(OLD)?;
    free.bytes_mut()?.fill(NEW);
    hold.release();
    expect(&held, OLD);
    expect(&free, NEW);
    Ok(())
}

fn read_only_memory_takes_fills_and_copies(t: &Fixture) -> Outcome {
    let (pool, queue) = (t.pool_with(|builder| builder.read_only(true))?, t.device.create_queue()?);
    let (mut first, mut second) = (pool.alloc(&queue, SIZE)?, pool.alloc(&queue, SIZE)?);
    first.fill(OLD)?;
    second.copy_from(&first)?;
    queue.synchronize()?;
    t.expect(second.ptr(), SIZE, OLD);
    Ok(())
}
