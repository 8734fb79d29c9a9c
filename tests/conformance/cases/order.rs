//! No byte is handed out while earlier work may still touch it, and nobody waits for nothing.

use streampool::{DevicePtr, On};

use crate::fixture::{Case, Fixture, KIB, MIB, Outcome, cases, poll, supported};
use crate::hold::A_MOMENT;
use crate::lane::{Kind, Lane};
use crate::race::{LateRead, NEW, OLD, Race, races};

pub fn all() -> Vec<Case> {
    cases![
        a_queue_reuses_its_own_free for Kind::ALL,
        nobody_overtakes_a_free for Kind::ALL,
        an_intruder_never_overtakes for Kind::ALL,
        a_destroyed_queue_is_not_its_successor for [Kind::Bare, Kind::Registered, Kind::Wrapped],
        a_declared_use_delays_reuse for Kind::ALL,
        a_declared_use_covers_work_up_to_the_free,
        a_use_on_another_device_delays_reuse,
        a_free_waits_for_its_list,
        an_allocation_waits_for_its_list,
        a_wait_is_remembered,
        a_buffer_is_freed_on_another_queue,
        a_buffer_moves_to_another_queue,
        a_copy_between_queues_is_ordered_both_ways,
        a_synchronous_allocation_takes_only_finished_frees,
        a_free_with_no_queue_follows_all_work,
        the_host_never_waits for [Kind::Registered, Kind::Bare],
        memory_does_not_grow_with_the_hosts_lead,
    ]
}

fn a_queue_reuses_its_own_free(t: &Fixture, kind: Kind) -> Outcome {
    let lane = t.lane(kind)?;
    races(t, |race| {
        let (victim, read) = race.pending_victim(&lane);
        let intrusion = race.intrude(&lane);
        if kind == Kind::Registered {
            assert_eq!((intrusion.ptr, race.pool.stats().inserted_waits), (victim, 0));
        }
        race.finish(read, intrusion)
    })
}

fn overtake(t: &Fixture, owner: &Lane, intruder: &Lane) -> Outcome {
    races(t, |race| {
        let (_, read) = race.pending_victim(owner);
        let intrusion = race.intrude(intruder);
        race.expect_no_needless_wait(&intrusion);
        race.finish(read, intrusion)
    })
}

fn nobody_overtakes_a_free(t: &Fixture, kind: Kind) -> Outcome {
    overtake(t, &t.lane(kind)?, &t.lane(Kind::Registered)?)
}

fn an_intruder_never_overtakes(t: &Fixture, kind: Kind) -> Outcome {
    overtake(t, &t.lane(Kind::Registered)?, &t.lane(kind)?)
}

/// The new queue often gets the old one's handle.
fn a_destroyed_queue_is_not_its_successor(t: &Fixture, kind: Kind) -> Outcome {
    races(t, |race| {
        let (_, read) = race.pending_victim(&t.lane(kind)?);
        let successor = t.lane(kind)?;
        let intrusion = race.intrude(&successor);
        race.expect_no_needless_wait(&intrusion);
        race.finish(read, intrusion)
    })
}

/// Frees a block that `user` has yet to read, and allocates again on the same queue.
fn reuse_after_use(
    race: &Race,
    victim: DevicePtr,
    read: LateRead,
    owner: &Lane,
    user: &Lane,
) -> Outcome {
    owner.free(&race.pool, victim);
    // The free could record no event on such a queue, which leaves only the host to wait for it.
    if race.tight && user.is_fenced_only_in_calls() {
        read.hold.release_soon();
        return race.finish(read, race.intrude(owner));
    }
    let intrusion = race.intrude(owner);
    race.expect_no_needless_wait(&intrusion);
    race.finish(read, intrusion)
}

fn declared_use(t: &Fixture, user: &Lane) -> Outcome {
    let [owner] = t.lanes();
    races(t, |race| {
        if user.device != t.device {
            supported(race.pool.allow_peer(&user.device))?;
            supported(t.provider.allow_peer(user.device.ordinal()))?;
        }
        let victim = race.victim(&owner);
        let read = race.read_late(user, victim);
        race.pool.record_use(user.on(), victim)?;
        reuse_after_use(race, victim, read, &owner, user)
    })
}

fn a_declared_use_delays_reuse(t: &Fixture, kind: Kind) -> Outcome {
    declared_use(t, &t.lane(kind)?)
}

fn a_use_on_another_device_delays_reuse(t: &Fixture) -> Outcome {
    declared_use(t, &Lane::new(&t.second_device()?, Kind::Registered)?)
}

fn a_declared_use_covers_work_up_to_the_free(t: &Fixture) -> Outcome {
    let [owner, user] = t.lanes();
    races(t, |race| {
        let victim = race.victim(&owner);
        race.pool.record_use(user.on(), victim)?;
        user.queue().synchronize()?;
        let read = race.read_late(&user, victim);
        reuse_after_use(race, victim, read, &owner, &user)
    })
}

fn a_free_waits_for_its_list(t: &Fixture) -> Outcome {
    let [owner, freer, intruder] = t.lanes();
    races(t, |race| {
        let victim = race.victim(&owner);
        let read = race.read_late(&owner, victim);
        // SAFETY: the list orders the free after the block's work.
        let freed =
            unsafe { race.pool.free_raw_after(freer.on(), victim, &[owner.on().record()?]) }?;
        let intrusion = race.intrude(&intruder);
        assert!(!freed.is_complete()?);
        race.finish(read, intrusion)?;
        t.eventually(|| freed.is_complete().unwrap());
        Ok(())
    })
}

fn an_allocation_waits_for_its_list(t: &Fixture) -> Outcome {
    let (pool, [producer, consumer]) = (t.pool()?, t.lanes());
    let source = t.scratch(KIB);
    let hold = t.hold(&producer);
    producer.fill(source, KIB, NEW);
    let (block, ready) = pool.alloc_after(consumer.queue(), KIB, &[producer.queue().record()?])?;
    consumer.copy(block.ptr(), source, KIB);
    assert!(!poll(A_MOMENT, || ready.is_complete().unwrap()));
    hold.release();
    ready.synchronize()?;
    consumer.synchronize();
    t.expect(block.ptr(), KIB, NEW);
    Ok(())
}

fn a_wait_is_remembered(t: &Fixture) -> Outcome {
    let [owner, next] = t.lanes();
    races(t, |race| {
        let (_, read) = race.pending_victim(&owner);
        next.queue().wait(&owner.queue().record()?)?;
        let intrusion = race.intrude(&next);
        assert_eq!(race.pool.stats().inserted_waits, 0);
        race.finish(read, intrusion)
    })
}

fn a_buffer_is_freed_on_another_queue(t: &Fixture) -> Outcome {
    let [owner, other] = t.lanes();
    races(t, |race| {
        let mut victim = race.pool.alloc(owner.queue(), race.size)?;
        victim.fill(OLD)?;
        let read = race.read_late(&owner, victim.ptr());
        victim.free_on(other.queue())?;
        race.finish(read, race.intrude(&other))
    })
}

fn a_buffer_moves_to_another_queue(t: &Fixture) -> Outcome {
    let [first, second, intruder] = t.lanes();
    races(t, |race| {
        let mut victim = race.pool.alloc(first.queue(), race.size)?;
        let hold = t.hold(&first);
        victim.fill(OLD)?;
        victim.move_to(second.queue())?;
        let moved = second.mark();
        assert!(!poll(A_MOMENT, || moved.is_complete()));
        let read = race.read_late(&second, victim.ptr());
        drop(victim);
        hold.release();
        race.finish(read, race.intrude(&intruder))
    })
}

/// The copy must follow the source's earlier writes, and precede its later ones.
fn a_copy_between_queues_is_ordered_both_ways(t: &Fixture) -> Outcome {
    let (pool, lanes) = (t.pool()?, t.lanes::<2>());
    for held in &lanes {
        let mut source = pool.alloc(lanes[0].queue(), KIB)?;
        let mut copy = pool.alloc(lanes[1].queue(), KIB)?;
        let hold = t.hold(held);
        source.fill(OLD)?;
        copy.copy_from(&source)?;
        source.fill(NEW)?;
        std::thread::sleep(A_MOMENT);
        hold.release();
        lanes.iter().for_each(Lane::synchronize);
        t.expect(copy.ptr(), KIB, OLD);
        t.expect(source.ptr(), KIB, NEW);
    }
    Ok(())
}

fn a_synchronous_allocation_takes_only_finished_frees(t: &Fixture) -> Outcome {
    let [owner, writer] = t.lanes();
    races(t, |race| {
        let (_, read) = race.pending_victim(&owner);
        if race.tight {
            read.hold.release_soon();
        }
        let ptr = race.pool.alloc_raw(On::no_queue(), race.size)?;
        assert!(race.tight || race.pool.stats().host_waits == 0);
        race.finish(read, race.overwrite(&writer, ptr))
    })
}

/// The reader is a queue that the pool has never heard of.
fn a_free_with_no_queue_follows_all_work(t: &Fixture) -> Outcome {
    let (stranger, [owner]) = (t.lane(Kind::Bare)?, t.lanes());
    races(t, |race| {
        let victim = race.victim(&owner);
        let read = race.read_late(&stranger, victim);
        // SAFETY: all work on the block is already on the device.
        unsafe { race.pool.free_raw(On::no_queue(), victim) }?;
        if race.tight {
            read.hold.release_soon();
        }
        race.finish(read, race.intrude(&owner))
    })
}

fn the_host_never_waits(t: &Fixture, kind: Kind) -> Outcome {
    let pool = t.pool_with(|builder| builder.release_threshold(0))?;
    let lanes = [t.lane(kind)?, t.lane(kind)?];
    let hold = t.hold(&lanes[0]);
    let mut live = std::collections::VecDeque::new();
    for step in 0..200 {
        let lane = &lanes[step % 2];
        live.push_back((lane, lane.alloc(&pool, 300 << (step * 7 % 15))));
        if live.len() > 9 {
            let (lane, ptr) = live.pop_front().unwrap();
            lane.free(&pool, ptr);
        }
    }
    live.into_iter().for_each(|(lane, ptr)| lane.free(&pool, ptr));
    hold.release();
    assert_eq!(pool.stats().host_waits, 0);
    Ok(())
}

/// The pattern in which PyTorch's `record_stream` piles memory up.
fn memory_does_not_grow_with_the_hosts_lead(t: &Fixture) -> Outcome {
    const SIZE: usize = 16 * MIB;
    const ROUNDS: u8 = 40;
    let (pool, [owner, user]) = (t.pool_with(|builder| builder.limit(4 * SIZE))?, t.lanes());
    let seen = t.scratch(usize::from(ROUNDS) * KIB);
    let hold = t.hold(&user);
    for round in 0..ROUNDS {
        let ptr = owner.alloc(&pool, SIZE);
        owner.fill(ptr, KIB, round);
        user.queue().wait(&owner.queue().record()?)?;
        user.copy(seen.offset(usize::from(round) * KIB), ptr, KIB);
        pool.record_use(user.on(), ptr)?;
        owner.queue().wait(&user.queue().record()?)?;
        owner.free(&pool, ptr);
    }
    hold.release();
    owner.synchronize();
    (0..ROUNDS).for_each(|round| t.expect(seen.offset(usize::from(round) * KIB), KIB, round));
    assert_eq!(pool.stats().host_waits, 0);
    Ok(())
}
