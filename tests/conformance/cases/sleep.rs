//! Other memory under the same addresses: sleep, spilling and growable buffers.

use streampool::{Backing, Error, SleepOptions, WakeOptions, tag};

use crate::fixture::{Case, Fixture, MIB, Outcome, Stop, cases};

pub fn all() -> Vec<Case> {
    cases![
        a_tag_wakes_with_its_bytes_at_its_addresses,
        a_spilled_block_holds_its_bytes,
        a_buffer_grows_behind_held_work,
    ]
}

fn a_tag_wakes_with_its_bytes_at_its_addresses(t: &Fixture) -> Outcome {
    let (pool, [lane]) = (t.pool()?, t.lanes());
    let sizes = [(300, 1), (MIB, 2), (5 * MIB + 512, 3), (70 * MIB, 4)];
    let blocks = sizes.map(|(len, byte)| {
        let _tag = tag("weights");
        let ptr = lane.alloc(&pool, len);
        lane.stamp(ptr, len, byte);
        (ptr, len, byte)
    });
    for keep in [true, true, false] {
        // SAFETY: no work is launched meanwhile.
        let slept = unsafe { pool.sleep(&["weights"], SleepOptions::new()) };
        if t.backing == Backing::Slabs {
            assert!(matches!(slept, Err(Error::Unsupported(_))), "{slept:?}");
            continue;
        }
        assert_eq!((slept?.saved, pool.stats().reserved), (pool.stats().used, 0));
        // Someone else has the memory meanwhile.
        lane.free(&pool, lane.filled(&pool, 80 * MIB, 0xFF));
        lane.synchronize();
        pool.wake(&[], WakeOptions::new().keep_backup(keep))?;
        assert_eq!(pool.stats().backup > 0, keep);
    }
    lane.synchronize();
    for (ptr, len, byte) in blocks {
        t.expect_stamp(ptr, len, byte);
        lane.free(&pool, ptr);
    }
    Ok(())
}

fn a_spilled_block_holds_its_bytes(t: &Fixture) -> Outcome {
    t.needs_pages()?;
    if !t.provider.pages().is_some_and(|pages| pages.has_host_pages()) {
        assert!(matches!(t.builder().spill(MIB).build(), Err(Error::Setting { .. })));
        return Err(Stop::Skip("the driver maps no pages of the host's".into()));
    }
    let (pool, [lane]) = (t.pool_with(|it| it.limit(8 * MIB).spill(64 * MIB))?, t.lanes());
    let queue = t.device.create_queue()?;
    let mut mixed = pool.alloc_growable(&queue, 64 * MIB)?;
    mixed.resize(8 * MIB).and_then(|()| mixed.resize(14 * MIB))?;
    mixed.fill(7)?;
    let spilled =
        [(500, 8), (38 * MIB, 9)].map(|(len, byte)| (lane.filled(&pool, len, byte), len, byte));
    assert_eq!((pool.stats().reserved, pool.stats().spilled), (8 * MIB, 46 * MIB));
    t.device.synchronize()?;
    t.expect(mixed.ptr(), mixed.size(), 7);
    for (ptr, len, byte) in spilled {
        t.expect(ptr, len, byte);
        lane.free(&pool, ptr);
    }
    drop(mixed);
    t.device.synchronize()?;
    assert_eq!(pool.stats().spilled, 0);
    Ok(())
}

fn a_buffer_grows_behind_held_work(t: &Fixture) -> Outcome {
    t.needs_pages()?;
    let (pool, [lane]) = (t.pool()?, t.lanes());
    let (ptr, hold) = (pool.alloc_growable_raw(lane.on(), 1024 * MIB)?, t.hold(&lane));
    for step in 0..8 {
        // SAFETY: all the block's work is on this lane.
        unsafe { pool.resize_raw(lane.on(), ptr, (step + 1) * 3 * MIB) }?;
        lane.stamp(ptr.offset(step * 3 * MIB), 3 * MIB, step as u8);
    }
    // SAFETY: as above.
    unsafe { pool.resize_raw(lane.on(), ptr, 12 * MIB) }?;
    assert_eq!((pool.trim(0)?, pool.stats().host_waits), (0, 0));
    drop(hold);
    lane.synchronize();
    assert_eq!(pool.trim(0)?, 12 * MIB);
    (0..4).for_each(|step| t.expect_stamp(ptr.offset(step * 3 * MIB), 3 * MIB, step as u8));
    lane.free(&pool, ptr);
    Ok(())
}
