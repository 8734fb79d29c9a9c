//! The shape of most ordering cases. A held queue has yet to read a block that is already freed,
//! and an intruder allocates and writes. The read must still see the old contents.

use streampool::{DevicePtr, Pool};

use crate::fixture::{Fixture, KIB, MIB, Outcome, poll};
use crate::hold::{A_MOMENT, Hold};
use crate::lane::{Lane, Mark};

pub const OLD: u8 = 0xA1;
pub const NEW: u8 = 0xE2;

pub struct Race<'a> {
    t: &'a Fixture,
    pub pool: Pool,
    pub size: usize,
    /// Whether the pool has room for one block only, which the intruder must therefore reuse.
    pub tight: bool,
    witness: DevicePtr,
}

/// Runs a race with a small block, a large one, and a large one in a pool with no other room.
pub fn races(t: &Fixture, run: impl Fn(&Race) -> Outcome) -> Outcome {
    for (size, tight) in [(4 * KIB, false), (4 * MIB, false), (4 * MIB, true)] {
        let pool = t.pool_with(|builder| {
            if tight { builder.limit(size) } else { builder.pending_budget(1024 * MIB) }
        })?;
        run(&Race { t, pool, size, tight, witness: t.scratch(size) })?;
    }
    Ok(())
}

/// A read that is stuck behind a hold.
pub struct LateRead {
    pub hold: Hold,
    done: Mark,
}

/// A write to a new block.
pub struct Intrusion {
    pub ptr: DevicePtr,
    done: Mark,
}

impl Race<'_> {
    /// A block that holds the old contents.
    pub fn victim(&self, lane: &Lane) -> DevicePtr {
        let ptr = lane.filled(&self.pool, self.size, OLD);
        lane.synchronize();
        ptr
    }

    pub fn read_late(&self, lane: &Lane, victim: DevicePtr) -> LateRead {
        let hold = self.t.hold(lane);
        lane.copy(self.witness, victim, self.size);
        LateRead { hold, done: lane.mark() }
    }

    /// A victim that `lane` has freed, but has yet to read.
    pub fn pending_victim(&self, lane: &Lane) -> (DevicePtr, LateRead) {
        let victim = self.victim(lane);
        let read = self.read_late(lane, victim);
        lane.free(&self.pool, victim);
        (victim, read)
    }

    #[track_caller]
    pub fn intrude(&self, lane: &Lane) -> Intrusion {
        self.overwrite(lane, lane.alloc(&self.pool, self.size))
    }

    /// Writes to a new block, and gives that write its chance to overtake the read.
    pub fn overwrite(&self, lane: &Lane, ptr: DevicePtr) -> Intrusion {
        lane.fill(ptr, self.size, NEW);
        let done = lane.mark();
        poll(A_MOMENT, || done.is_complete());
        Intrusion { ptr, done }
    }

    /// Checks that the pool made the intruder wait only if it had no other room.
    #[track_caller]
    pub fn expect_no_needless_wait(&self, intrusion: &Intrusion) {
        let stats = self.pool.stats();
        assert_eq!((stats.inserted_waits > 0, stats.host_waits), (self.tight, 0), "{stats:?}");
        if self.tight {
            assert!(!intrusion.done.is_complete(), "the intruder did not wait");
        } else {
            self.t.eventually(|| intrusion.done.is_complete());
        }
    }

    /// Lets the read go, and checks what both sides saw.
    #[track_caller]
    pub fn finish(&self, read: LateRead, intrusion: Intrusion) -> Outcome {
        read.hold.release();
        read.done.synchronize();
        intrusion.done.synchronize();
        self.t.expect(self.witness, self.size, OLD);
        self.t.expect(intrusion.ptr, self.size, NEW);
        // SAFETY: all work on the block has finished.
        Ok(unsafe { self.pool.free_idle(intrusion.ptr) }?)
    }
}
