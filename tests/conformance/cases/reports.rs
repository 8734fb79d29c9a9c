//! Failures that users of other allocators have reported, where no other case is the same.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use streampool::Error;

use crate::fixture::{Case, Fixture, KIB, MIB, Outcome, PATIENCE, cases, poll};
use crate::lane::{Kind, Lane};

pub fn all() -> Vec<Case> {
    cases![
        a_forked_child_frees_and_is_refused_beside_a_busy_thread,
        sixteen_threads_stay_out_of_the_driver_and_give_way,
        fresh_memory_keeps_its_writes_through_trims,
    ]
}

/// Whether `child` returns `true` in a forked process, and in time.
fn succeeds_in_a_fork(child: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child runs `child`, which takes no lock, and leaves without running a handler.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    if pid == 0 {
        // SAFETY: as above.
        unsafe { libc::_exit(i32::from(!child())) };
    }
    let mut status = 0;
    // SAFETY: the child is ours.
    let ended = poll(PATIENCE, || unsafe { libc::waitpid(pid, &mut status, libc::WNOHANG) } == pid);
    // SAFETY: it has not been waited for, so the number is still its own.
    assert!(ended || unsafe { libc::kill(pid, libc::SIGKILL) } == 0);
    ended && status == 0
}

fn a_forked_child_frees_and_is_refused_beside_a_busy_thread(t: &Fixture) -> Outcome {
    let (pool, [ours, theirs], done) = (t.pool()?, t.lanes(), AtomicBool::new(false));
    let ptr = ours.filled(&pool, 3 * MIB, 7);
    ours.synchronize();
    let child = || {
        // SAFETY: the block's work has finished.
        let freed = unsafe { pool.free_raw(ours.on(), ptr) };
        freed.is_ok() && matches!(pool.alloc_raw(ours.on(), KIB), Err(Error::Forked))
    };
    let unharmed = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                let blocks = [2, 3].map(|mib| theirs.alloc(&pool, mib * MIB));
                blocks.into_iter().for_each(|ptr| theirs.free(&pool, ptr));
                theirs.synchronize();
            }
        });
        let unharmed = (0..5).all(|_| succeeds_in_a_fork(child));
        done.store(true, Relaxed);
        unharmed
    });
    assert!(unharmed, "a child hung or got the wrong answer");
    t.expect(ptr, 3 * MIB, 7);
    ours.free(&pool, ptr);
    Ok(())
}

fn sixteen_threads_stay_out_of_the_driver_and_give_way(t: &Fixture) -> Outcome {
    const LIMIT: usize = 64 * MIB;
    const ROUNDS: usize = 400;
    let pool = t.pool_with(|builder| builder.limit(LIMIT))?;
    let lanes = (0..16).map(|_| t.lane(Kind::Registered)).collect::<Outcome<Vec<_>>>()?;
    let churn = |lane: &Lane| {
        (0..ROUNDS).for_each(|round| lane.free(&pool, lane.alloc(&pool, 256 << (round % 8))));
    };
    lanes.iter().for_each(churn);
    let warm = pool.stats().driver_calls;
    thread::scope(|scope| lanes.iter().for_each(|lane| _ = scope.spawn(|| churn(lane))));
    let calls = (pool.stats().driver_calls - warm) as usize;
    assert!(calls < ROUNDS || lanes[0].is_fenced_only_in_calls(), "{calls} driver calls");
    lanes[0].free(&pool, lanes[0].alloc(&pool, LIMIT));
    Ok(())
}

/// On some of AMD's devices a quarter of such rounds lose their writes, so there it is long.
fn fresh_memory_keeps_its_writes_through_trims(t: &Fixture) -> Outcome {
    const SIZE: usize = 64 * MIB;
    let on_hip = std::env::var(crate::REQUIRE).is_ok_and(|names| names.contains("hip"));
    let (pool, [busy, other]) = (t.pool_with(|pool| pool.pending_budget(2 * SIZE))?, t.lanes());
    for round in 0..if on_hip { 600 } else { 4 } {
        let (byte, first) = ((round % 200 + 1) as u8, busy.alloc(&pool, SIZE));
        let hold = t.hold(&busy);
        busy.stamp(first, SIZE, 0xFF);
        busy.free(&pool, first);
        let second = other.alloc(&pool, SIZE);
        other.stamp(second, SIZE, byte);
        drop(hold);
        assert_ne!(second, first, "the second block is to be a fresh mapping");
        other.synchronize();
        t.expect_stamp(second, SIZE, byte);
        other.free(&pool, second);
        t.device.synchronize()?;
        assert!(pool.trim(0)? >= SIZE);
    }
    Ok(())
}
