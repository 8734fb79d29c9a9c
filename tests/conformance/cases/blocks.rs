//! What one allocation gives: its size, alignment, contents and description.

use streampool::backend::MemorySpec;
use streampool::{Backing, MemoryKind, Request};

use crate::fixture::{Case, Fixture, KIB, MIB, Outcome, cases, needs, supported};

const SIZES: [usize; 9] = [1, 255, 256, 257, 4097, 100_000, MIB, MIB + 1, 5 * MIB + 3];

pub fn all() -> Vec<Case> {
    cases![
        odd_sizes_do_not_overlap for [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared],
        a_buffer_is_written_copied_and_read,
        any_power_of_two_aligns,
        a_pool_aligns_all_its_blocks,
        recycled_blocks_are_zeroed_on_request,
        size_zero_holds_no_memory,
        any_address_finds_its_block,
    ]
}

fn odd_sizes_do_not_overlap(t: &Fixture, kind: MemoryKind) -> Outcome {
    let provider = supported(t.driver().provider(MemorySpec::new(kind)))?;
    needs(t.backing == Backing::Slabs || provider.pages().is_some(), "no pages of this kind")?;
    let (pool, [lane]) = (t.pool_with(|builder| builder.kind(kind))?, t.lanes());
    let mut blocks = Vec::new();
    for (size, byte) in SIZES.into_iter().chain(SIZES).zip(1..) {
        let ptr = lane.alloc(&pool, size);
        let block = pool.find(ptr).unwrap();
        assert!(block.usable_size >= size && block.kind == kind, "{block:?}");
        assert_eq!(ptr.addr() % t.provider.alignment().max(256), 0);
        lane.fill(ptr, block.usable_size, byte);
        blocks.push((ptr, block.usable_size, byte));
    }
    lane.synchronize();
    for (ptr, size, byte) in blocks {
        t.expect(ptr, size, byte);
        if provider.host_accessible() {
            // SAFETY: the host can reach this memory, and no work is using it.
            assert_eq!(unsafe { ptr.offset(size - 1).as_ptr::<u8>().read() }, byte);
        }
        lane.free(&pool, ptr);
    }
    Ok(())
}

fn a_buffer_is_written_copied_and_read(t: &Fixture) -> Outcome {
    let (pool, queue) = (t.pool_with(|builder| builder.read_only(true))?, t.device.create_queue()?);
    let pattern: Vec<u8> = (0..70_001u32).map(|at| (at % 251) as u8).collect();
    let mut first = pool.alloc(&queue, pattern.len() + 10)?;
    let mut second = pool.alloc(&queue, first.size())?;
    first.fill(9)?;
    first.write(5, &pattern)?;
    second.copy_from(&first)?;
    drop(first);
    let mut found = vec![0; second.size()];
    second.read(0, &mut found)?;
    assert!(found == [&[9; 5], &pattern[..], &[9; 5]].concat());
    second.free()?;
    assert_eq!(pool.stats().used, 0);
    Ok(())
}

fn any_power_of_two_aligns(t: &Fixture) -> Outcome {
    let (pool, [lane]) = (t.pool()?, t.lanes());
    let mut blocks = Vec::new();
    for (align, byte) in (0..=24).map(|bits| 1usize << bits).zip(1..) {
        for size in [100, MIB + 100] {
            // A cached block of the same size must not be handed out as it is.
            lane.free(&pool, lane.alloc(&pool, size));
            let ptr = lane.alloc(&pool, Request::new(size).alignment(align));
            assert_eq!(ptr.addr() % align, 0, "{size} bytes aligned to {align}");
            lane.fill(ptr, size, byte);
            blocks.push((ptr, size, byte));
        }
    }
    lane.synchronize();
    for (ptr, size, byte) in blocks {
        t.expect(ptr, size, byte);
        lane.free(&pool, ptr);
    }
    Ok(())
}

fn a_pool_aligns_all_its_blocks(t: &Fixture) -> Outcome {
    let pool = t.pool_with(|builder| builder.alignment(16 * KIB))?;
    let blocks = SIZES.map(|size| pool.alloc_sync(size).unwrap());
    assert_eq!(blocks.each_ref().map(|block| block.ptr().addr() % (16 * KIB)), [0; SIZES.len()]);
    Ok(())
}

fn recycled_blocks_are_zeroed_on_request(t: &Fixture) -> Outcome {
    let [lane] = t.lanes();
    for size in [1000, 4 * MIB] {
        let pool = t.pool_with(|builder| builder.limit(4 * MIB))?;
        let hold = t.hold(&lane);
        lane.free(&pool, lane.filled(&pool, size, 0xFF));
        let zeroed = lane.alloc(&pool, Request::new(size).zeroed());
        hold.release();
        lane.synchronize();
        t.expect(zeroed, size, 0);

        lane.fill(zeroed, size, 0xFF);
        lane.free(&pool, zeroed);
        lane.queue().synchronize()?;
        t.expect(pool.alloc_sync(Request::new(size).zeroed())?.ptr(), size, 0);
    }
    Ok(())
}

fn size_zero_holds_no_memory(t: &Fixture) -> Outcome {
    let (pool, [lane]) = (t.pool()?, t.lanes());
    let mut empty = pool.alloc(lane.queue(), Request::new(0).zeroed())?;
    assert_eq!((empty.size(), pool.alloc_sync(0)?.size()), (0, 0));
    empty.fill(1)?;
    empty.read(0, &mut [])?;
    empty.free()?;
    let ptr = lane.alloc(&pool, 0);
    lane.free(&pool, ptr);
    lane.free(&pool, ptr);
    assert_eq!(pool.stats().peak_reserved, 0);
    Ok(())
}

fn any_address_finds_its_block(t: &Fixture) -> Outcome {
    let (pool, other, [lane]) = (t.pool()?, t.pool()?, t.lanes());
    let blocks = SIZES.map(|size| (lane.alloc(&pool, size), size));
    for (base, size) in blocks {
        for inside in [base, base.offset(size / 2), base.offset(size - 1)] {
            for block in [pool.find(inside).unwrap(), t.device.find(inside).unwrap()] {
                assert_eq!((block.base, block.size, block.kind), (base, size, MemoryKind::Device));
                assert_eq!((&block.device, block.pool), (&t.device, pool.id()));
            }
            assert!(other.find(inside).is_none());
        }
        lane.free(&pool, base);
        assert!(pool.find(base).is_none());
    }
    assert!(t.device.find(t.scratch(KIB)).is_none());
    Ok(())
}
