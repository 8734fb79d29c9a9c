//! Calls from threads that have never touched the driver, and so have no context.

use std::sync::mpsc;
use std::thread;

use streampool::{Buffer, On};

use crate::fixture::{Case, Fixture, KIB, MIB, Outcome, cases};
use crate::lane::Kind;
use crate::race::races;

pub fn all() -> Vec<Case> {
    cases![
        every_call_works_on_a_new_thread for [Kind::Registered, Kind::Bare, Kind::Legacy],
        each_thread_has_its_own_default_queue,
        a_third_thread_frees_from_a_default_queue,
        a_dead_threads_cache_is_taken_back,
        buffers_pass_between_threads,
    ]
}

fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn every_call_works_on_a_new_thread(t: &Fixture, kind: Kind) -> Outcome {
    let pool = on_new_thread(|| t.pool())?;
    let lane = on_new_thread(|| t.lane(kind))?;
    let ptr = on_new_thread(|| lane.alloc(&pool, 3 * MIB));
    on_new_thread(|| lane.fill(ptr, 3 * MIB, 5));
    let event = on_new_thread(|| lane.on().record())?;
    on_new_thread(|| lane.on().wait(&event))?;
    t.eventually(|| on_new_thread(|| event.is_complete().unwrap()));
    on_new_thread(|| t.expect(ptr, 3 * MIB, 5));
    on_new_thread(|| lane.free(&pool, ptr));
    on_new_thread(|| t.device.synchronize())?;
    assert!(on_new_thread(|| pool.trim(0))? >= 3 * MIB);
    on_new_thread(|| drop((event, lane)));
    Ok(())
}

/// The handle is the same on both threads. The first stays alive, or has exited.
fn each_thread_has_its_own_default_queue(t: &Fixture) -> Outcome {
    let lane = t.lane(Kind::PerThread)?;
    races(t, |race| {
        let (_, read) = race.pending_victim(&lane);
        race.finish(read, on_new_thread(|| race.intrude(&lane)))?;

        let (_, read) = on_new_thread(|| race.pending_victim(&lane));
        race.finish(read, on_new_thread(|| race.intrude(&lane)))
    })
}

fn a_third_thread_frees_from_a_default_queue(t: &Fixture) -> Outcome {
    let lane = t.lane(Kind::PerThread)?;
    races(t, |race| {
        let victim = on_new_thread(|| race.victim(&lane));
        let read = race.read_late(&lane, victim);
        lane.free(&race.pool, victim);
        let intrusion = on_new_thread(|| race.intrude(&lane));
        race.expect_no_needless_wait(&intrusion);
        race.finish(read, intrusion)
    })
}

fn a_dead_threads_cache_is_taken_back(t: &Fixture) -> Outcome {
    const LIMIT: usize = 8 * MIB;
    let (pool, [theirs, ours]) = (t.pool_with(|builder| builder.limit(LIMIT))?, t.lanes());
    on_new_thread(|| {
        let blocks: Vec<_> = (0..64).map(|_| theirs.filled(&pool, 64 * KIB, 1)).collect();
        blocks.into_iter().for_each(|ptr| theirs.free(&pool, ptr));
    });
    let all = ours.filled(&pool, LIMIT, 2);
    ours.synchronize();
    theirs.synchronize();
    t.expect(all, LIMIT, 2);
    // SAFETY: all work on the block has finished.
    Ok(unsafe { pool.free_raw(On::no_queue(), all) }?)
}

/// A ring of threads, each of which checks and frees what the one before it wrote.
fn buffers_pass_between_threads(t: &Fixture) -> Outcome {
    const THREADS: usize = 4;
    const ROUNDS: usize = 60;
    let pool = t.pool()?;
    let (mut senders, receivers): (Vec<_>, Vec<_>) =
        (0..THREADS).map(|_| mpsc::channel::<(Buffer, u8)>()).unzip();
    senders.rotate_left(1);
    thread::scope(|scope| {
        for (index, (next, previous)) in senders.into_iter().zip(receivers).enumerate() {
            let (pool, queue) = (&pool, t.device.create_queue().unwrap());
            scope.spawn(move || {
                for round in 0..ROUNDS {
                    let byte = (index * ROUNDS + round) as u8;
                    let mut block = pool.alloc(&queue, 333 << ((round * 5 + index) % 13)).unwrap();
                    block.fill(byte).unwrap();
                    next.send((block, byte)).unwrap();

                    let (mut block, byte) = previous.recv().unwrap();
                    block.move_to(&queue).unwrap();
                    let mut found = vec![0; block.size()];
                    block.read(0, &mut found).unwrap();
                    assert!(found == vec![byte; block.size()], "round {round} of thread {index}");
                    // Still in flight when the block is freed.
                    block.fill(0xFF).unwrap();
                }
            });
        }
    });
    let (stats, total) = (pool.stats(), (THREADS * ROUNDS) as u64);
    assert_eq!((stats.used, stats.allocs, stats.frees), (0, total, total));
    Ok(())
}
