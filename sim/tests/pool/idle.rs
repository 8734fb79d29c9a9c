//! Promise 3: memory that was idle stays available to every queue, whatever is freed beside it.

use streampool_pool::{Backing, PoolBuilder, Queue};

use crate::{Block, GIB, MIB, Rig, stalled};

/// A rig that cannot grow, whose 8 GiB are idle but for small blocks of `busy` at these places.
fn idle_round(
    places: &[usize],
    pool: impl FnOnce(PoolBuilder) -> PoolBuilder,
) -> (Rig, [Queue; 2], Vec<Block>) {
    let rig = Rig::new(stalled(), |builder| pool(builder.limit(8 * GIB).initial_size(8 * GIB)));
    let [busy, other] = rig.queues();
    let (mut kept, mut fillers, mut at) = (Vec::new(), Vec::new(), 0);
    for &place in places {
        fillers.extend((place > at).then(|| rig.alloc(&busy, place - at)));
        kept.push(rig.alloc(&busy, 6 * MIB));
        at = place + 6 * MIB;
    }
    fillers.into_iter().for_each(|block| rig.free(&busy, block));
    busy.synchronize().unwrap();
    (rig, [busy, other], kept)
}

#[test]
fn a_busy_queues_frees_leave_the_idle_memory_beside_them_to_others() {
    for backing in [Backing::Pages, Backing::Slabs] {
        for places in [&[0][..], &[GIB], &[0, 7 * GIB], &[MIB * 512, GIB, 6 * GIB, 7 * GIB]] {
            let (rig, [busy, other], kept) = idle_round(places, |pool| pool.backing(backing));
            kept.into_iter().for_each(|block| rig.free(&busy, block));
            assert_eq!(rig.pool.stats().pending, places.len() * 6 * MIB);
            let before = rig.sim.host_waits();
            rig.alloc(&other, 4 * GIB);
            assert_eq!((rig.pool.stats().inserted_waits, rig.sim.host_waits()), (0, before));
        }
    }
}

#[test]
fn what_the_busy_queue_has_used_since_is_not_idle() {
    let (rig, [busy, other], kept) = idle_round(&[0], |pool| pool);
    rig.free(&busy, kept[0]);
    let used = [GIB, 2 * GIB].map(|len| rig.cycle(&busy, len));
    assert_eq!(rig.pool.stats().pending, 2 * GIB);
    assert!(!rig.alloc(&other, 6 * GIB).overlaps(used[1]));
    assert_eq!(rig.pool.stats().inserted_waits, 0);
}

#[test]
fn a_trim_releases_the_idle_memory_beside_a_pending_free() {
    let (rig, [busy, _], kept) = idle_round(&[GIB, 2 * GIB], |pool| pool);
    kept.into_iter().for_each(|block| rig.free(&busy, block));
    rig.pool.trim(0).unwrap();
    assert!(rig.sim.usage().held <= 4 * 6 * MIB, "{:?}", rig.sim.usage());
}

#[test]
fn the_idle_part_of_a_moved_page_stays_idle() {
    let rig = Rig::new(stalled(), |pool| pool.limit(4 * MIB));
    let [busy, other] = rig.queues();
    let [pending, idle] = [(); 2].map(|()| rig.alloc(&busy, MIB));
    rig.free(&busy, idle);
    busy.synchronize().unwrap();
    rig.free(&busy, pending);
    rig.alloc(&busy, 2 * MIB + MIB / 2);
    let stats = rig.pool.stats();
    assert!(stats.moves == 1 && stats.pending <= MIB, "{stats:?}");
    rig.alloc(&other, MIB);
    assert_eq!(rig.pool.stats().inserted_waits, 0);
}

#[test]
fn a_crowd_of_busy_queues_hides_no_free_memory() {
    for has_finished_unseen in [false, true] {
        let rig = Rig::new(stalled(), |pool| pool);
        let ([first, asker], crowd) = (rig.queues(), rig.queues::<100>());
        let large = rig.alloc(&first, 8 * GIB);
        let blocks = crowd.each_ref().map(|queue| [(); 2].map(|()| rig.alloc(queue, 2 * MIB)));
        for (index, (queue, blocks)) in crowd.iter().zip(blocks).enumerate() {
            blocks.into_iter().for_each(|block| rig.free(queue, block));
            if index == 50 && has_finished_unseen {
                rig.free(&first, large);
                rig.cycle(&first, 4096);
                first.record().unwrap();
                rig.sim.run(&first);
            } else if index == 50 {
                rig.free(&first, large);
                first.synchronize().unwrap();
                [6, 7].into_iter().for_each(|size| _ = rig.cycle(&first, size * MIB));
            }
        }
        let before = rig.pool.stats().reserved;
        rig.alloc(&asker, 4 * GIB);
        assert_eq!((rig.pool.stats().reserved, rig.pool.stats().inserted_waits), (before, 0));
    }
}

#[test]
fn declared_uses_on_stalled_queues_do_not_hide_those_that_have_finished() {
    let rig = Rig::new(stalled(), |pool| pool);
    let ([producer, consumer], crowd) = (rig.queues(), rig.queues::<100>());
    let hand = |from: &Queue, to: &Queue, len| {
        let block = rig.alloc(from, len);
        to.wait(&from.record().unwrap()).unwrap();
        rig.pool.record_use(to, block.ptr).unwrap();
        rig.sim.kernel(to, block.ptr, len);
        rig.sim.freed(block.ptr);
        // SAFETY: its one other use is declared.
        unsafe { rig.pool.free_raw(from, block.ptr) }.unwrap();
    };
    crowd.windows(2).for_each(|pair| hand(&pair[0], &pair[1], 4096));
    for _ in 0..100 {
        hand(&producer, &consumer, 8 * MIB);
        [&producer, &consumer].into_iter().for_each(|queue| _ = rig.sim.run(queue));
    }
    assert!(rig.pool.stats().peak_reserved <= 32 * MIB);
}
