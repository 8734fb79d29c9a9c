//! A queue whose frees may have undeclared uses keeps them from everyone else until the device is
//! done with them.

use streampool::QueueOptions;

use crate::fixture::{Case, Fixture, Outcome, cases};
use crate::lane::{Kind, Lane};
use crate::race::races;

pub fn all() -> Vec<Case> {
    cases![
        nobody_overtakes_an_undeclared_use for [Kind::Registered, Kind::Bare, Kind::Legacy],
        the_owner_has_the_memory_at_once,
        a_trim_leaves_the_memory_until_the_use_is_done,
    ]
}

fn owner(t: &Fixture) -> Outcome<Lane> {
    Ok(Lane::registered(t.device.create_queue_with(QueueOptions::new().undeclared_uses(true))?))
}

fn nobody_overtakes_an_undeclared_use(t: &Fixture, intruder: Kind) -> Outcome {
    let (owner, [reader], intruder) = (owner(t)?, t.lanes(), t.lane(intruder)?);
    races(t, |race| {
        let victim = race.victim(&owner);
        let read = race.read_late(&reader, victim);
        owner.free(&race.pool, victim);
        if race.tight {
            // With no device-wide event, only the host can wait.
            read.hold.release_soon();
            return race.finish(read, race.intrude(&intruder));
        }
        let intrusion = race.intrude(&intruder);
        race.expect_no_needless_wait(&intrusion);
        race.finish(read, intrusion)
    })
}

fn the_owner_has_the_memory_at_once(t: &Fixture) -> Outcome {
    let (owner, [reader]) = (owner(t)?, t.lanes());
    races(t, |race| {
        let victim = race.victim(&owner);
        let read = race.read_late(&reader, victim);
        owner.free(&race.pool, victim);
        let again = owner.alloc(&race.pool, race.size);
        let stats = race.pool.stats();
        assert_eq!((again, stats.inserted_waits, stats.host_waits), (victim, 0, 0));
        owner.queue().wait(&reader.queue().record()?)?;
        race.finish(read, race.overwrite(&owner, again))
    })
}

fn a_trim_leaves_the_memory_until_the_use_is_done(t: &Fixture) -> Outcome {
    let (owner, [reader]) = (owner(t)?, t.lanes());
    races(t, |race| {
        let victim = race.victim(&owner);
        let read = race.read_late(&reader, victim);
        owner.free(&race.pool, victim);
        race.pool.trim(0)?;
        assert!(race.pool.stats().pending >= race.size, "{:?}", race.pool.stats());
        read.hold.release();
        t.eventually(|| race.pool.trim(0).is_ok() && race.pool.stats().reserved == 0);
        Ok(())
    })
}
