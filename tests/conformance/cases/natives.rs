//! The vendor's own handles: out, and back in again.

use streampool::Ownership::{Borrowed, Owned};
use streampool::backend::MemorySpec;
use streampool::{DevicePtr, Error, MemoryKind, Misuse, Native, Order, QueueOptions, Result};

use crate::fixture::{Case, Fixture, KIB, Outcome, cases, poll};
use crate::hold::A_MOMENT;
use crate::race::{NEW, OLD, races};

const SIZE: usize = 64 * KIB;

pub fn all() -> Vec<Case> {
    let mut all = cases![
        a_native_device_is_the_same_device,
        a_context_is_known_by_its_handle,
        another_back_ends_handle_is_a_mismatch,
        a_queue_is_lent_or_given,
        an_event_orders_work_through_its_handle,
        a_rebuilt_buffer_is_freed_in_queue_order,
        a_buffer_is_on_its_memorys_device,
        an_unknown_pointer_is_no_buffer,
    ];
    for kind in [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared] {
        let cases: Vec<Case> = cases![our_pointer_gives_a_buffer, a_foreign_pointer_gives_a_buffer];
        all.extend(cases.into_iter().map(|case| case.in_memory(kind)));
    }
    all
}

#[track_caller]
fn misuse<T: std::fmt::Debug>(result: Result<T>) -> Misuse {
    match result {
        Err(Error::Misuse(misuse)) => misuse,
        other => panic!("expected a misuse: {other:?}"),
    }
}

fn a_native_device_is_the_same_device(t: &Fixture) -> Outcome {
    let platform = t.device.platform();
    for device in platform.devices() {
        let native = device.native()?;
        assert_eq!(native.backend(), Some(platform.name()));
        assert_eq!(platform.wrap_device(Native::new(platform.name(), native.raw()))?, device);
    }
    let unknown = platform.wrap_device(Native::new(platform.name(), 999));
    assert_eq!(misuse(unknown), Misuse::UnknownHandle { what: "device", raw: 999 });
    Ok(())
}

fn a_context_is_known_by_its_handle(t: &Fixture) -> Outcome {
    let (platform, device, context) =
        (t.device.platform(), t.device.native()?, t.device.native_context()?);
    assert_eq!(context, t.device.native_context()?);
    assert_eq!(platform.wrap_context(device, context)?, t.device);
    let raw = context.raw() + 1;
    let other = platform.wrap_context(device, Native::new(platform.name(), raw));
    assert_eq!(misuse(other), Misuse::UnknownHandle { what: "context", raw });
    Ok(())
}

fn another_back_ends_handle_is_a_mismatch(t: &Fixture) -> Outcome {
    let other = if t.device.platform().name() == "host" {
        streampool::sim::Sim::new().platform()
    } else {
        streampool::host::platform()?
    };
    let (device, platform) = (other.device(0)?, t.device.platform());
    let queue = device.create_queue()?;
    let (event, buffer) = (queue.record()?, device.default_pool(t.memory)?.alloc(&queue, KIB)?);
    // SAFETY: each handle is refused before it is used.
    let refusals = unsafe {
        [
            misuse(platform.wrap_device(device.native()?)),
            misuse(platform.wrap_context(t.device.native()?, device.native_context()?)),
            misuse(t.device.wrap_queue(queue.native(), Borrowed, QueueOptions::new())),
            misuse(t.device.wrap_event(event.native()?, Borrowed)),
            misuse(t.device.wrap_buffer(buffer.native(), Borrowed, None)),
            misuse(t.device.wrap_buffer(t.scratch(KIB), Borrowed, Some(&queue))),
        ]
    };
    let (expected, found) = (platform.name().to_owned(), other.name().to_owned());
    assert_eq!(refusals.to_vec(), vec![Misuse::WrongPlatform { expected, found }; 6]);
    Ok(())
}

fn a_queue_is_lent_or_given(t: &Fixture) -> Outcome {
    let (pool, raw) = (t.pool()?, t.driver().create_queue(Order::InOrder)?);
    let native = Native::new(t.device.platform().name(), raw.0);
    for (ownership, byte) in [(Borrowed, OLD), (Owned, NEW)] {
        // SAFETY: the queue is live until the second wrapper destroys it.
        let queue = unsafe { t.device.wrap_queue(native, ownership, QueueOptions::new()) }?;
        assert_eq!(queue.native(), native);
        let mut buffer = pool.alloc(&queue, KIB)?;
        buffer.fill(byte)?;
        queue.synchronize()?;
        t.expect(buffer.ptr(), KIB, byte);
    }
    Ok(())
}

fn an_event_orders_work_through_its_handle(t: &Fixture) -> Outcome {
    let ([producer, consumer], source, copy) = (t.lanes(), t.scratch(KIB), t.scratch(KIB));
    let hold = t.hold(&producer);
    producer.fill(source, KIB, NEW);
    let event = producer.queue().record()?;
    // SAFETY: `event` outlives the wrapper and the wait.
    let wrapped = unsafe { t.device.wrap_event(event.native()?, Borrowed) }?;
    assert_eq!(wrapped.native()?, event.native()?);
    consumer.queue().wait(&wrapped)?;
    consumer.copy(copy, source, KIB);
    let copied = consumer.mark();
    assert!(!poll(A_MOMENT, || wrapped.is_complete().unwrap() || copied.is_complete()));
    hold.release();
    wrapped.synchronize()?;
    copied.synchronize();
    t.expect(copy, KIB, NEW);
    drop(wrapped);
    assert!(event.is_complete()?);
    Ok(())
}

fn our_pointer_gives_a_buffer(t: &Fixture) -> Outcome {
    let (pool, queue) = (t.pool()?, t.device.create_queue()?);
    let mut first = pool.alloc(&queue, SIZE + 1)?;
    first.fill(OLD)?;
    assert_eq!(first.native().raw(), first.ptr().addr());
    let (base, inside) = (first.ptr(), first.into_raw().offset(KIB));
    // SAFETY: the block is ours, and all its work is on `queue`.
    let wrap = |ptr, ownership| unsafe { t.device.wrap_buffer(ptr, ownership, Some(&queue)) };

    let mut tail = wrap(inside, Borrowed)?;
    assert_eq!((tail.size(), tail.kind(), tail.device()), (SIZE + 1 - KIB, t.memory, &t.device));
    tail.fill(NEW)?;
    drop(tail);
    assert_eq!(misuse(wrap(inside, Owned)), Misuse::InteriorPointer { ptr: inside, base });

    let (whole, mut seam) = (wrap(base, Owned)?, [0; 2]);
    whole.read(KIB - 1, &mut seam)?;
    assert_eq!((whole.size(), seam), (SIZE + 1, [OLD, NEW]));
    drop(whole);
    assert_eq!((pool.stats().used, misuse(wrap(base, Borrowed))), (0, Misuse::DoubleFree(base)));
    Ok(())
}

fn a_foreign_pointer_gives_a_buffer(t: &Fixture) -> Outcome {
    let (provider, [lane, user]) = (t.driver().provider(MemorySpec::new(t.memory))?, t.lanes());
    let (base, witness) = (provider.alloc(SIZE)?, t.scratch(SIZE));
    // SAFETY: the slab is ours, and its work is on the lane or is declared.
    let wrap = |ptr, ownership| unsafe { t.device.wrap_buffer(ptr, ownership, Some(lane.queue())) };
    assert_eq!(wrap(base.offset(KIB), Borrowed)?.size(), SIZE - KIB);
    wrap(base, Borrowed)?.fill(OLD)?;

    let owned = wrap(base, Owned)?;
    assert_eq!((owned.size(), owned.kind(), owned.device()), (SIZE, t.memory, &t.device));
    match owned.bytes() {
        Ok(bytes) => assert!(bytes == [OLD; SIZE]),
        refusal => {
            assert!(t.memory == MemoryKind::Device || !provider.host_accessible());
            assert_eq!(misuse(refusal), Misuse::NoHostAccess(t.memory));
        }
    }
    lane.synchronize();
    let hold = t.hold(&user);
    user.copy(witness, base, SIZE);
    owned.record_use(user.queue())?;
    let copied = user.mark();
    hold.release_soon();
    owned.free()?;
    assert!(copied.is_complete());
    t.expect(witness, SIZE, OLD);
    assert!(matches!(misuse(wrap(base, Borrowed)), Misuse::UnknownHandle { .. }));
    Ok(())
}

fn a_rebuilt_buffer_is_freed_in_queue_order(t: &Fixture) -> Outcome {
    let [owner, intruder] = t.lanes();
    races(t, |race| {
        let victim = race.victim(&owner);
        let read = race.read_late(&owner, victim);
        // SAFETY: the block is ours, and its work is on that queue.
        drop(unsafe { t.device.wrap_buffer(victim, Owned, Some(owner.queue())) }?);
        let intrusion = race.intrude(&intruder);
        race.expect_no_needless_wait(&intrusion);
        race.finish(read, intrusion)
    })
}

fn a_buffer_is_on_its_memorys_device(t: &Fixture) -> Outcome {
    let (second, ours) = (t.second_device()?, t.pool()?.alloc_sync(KIB)?);
    for ptr in [ours.ptr(), t.scratch(KIB)] {
        // SAFETY: the memory outlives the buffer, which does nothing.
        assert_eq!(unsafe { second.wrap_buffer(ptr, Borrowed, None) }?.device(), &t.device);
    }
    Ok(())
}

fn an_unknown_pointer_is_no_buffer(t: &Fixture) -> Outcome {
    let ordinary = Box::new(0u8);
    for ptr in [DevicePtr::NULL, DevicePtr::from_ptr(&*ordinary)] {
        // SAFETY: it is refused.
        let refusal = misuse(unsafe { t.device.wrap_buffer(ptr, Borrowed, None) });
        assert_eq!(refusal, Misuse::UnknownHandle { what: "allocation", raw: ptr.addr() });
    }
    Ok(())
}
