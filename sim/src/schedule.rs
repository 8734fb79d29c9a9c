//! Running what was enqueued.

use std::collections::{BTreeMap, BTreeSet};
use std::thread::ThreadId;

use streampool_pool::Order;

use crate::Pace;
use crate::clock::{Clock, QueueId, Stamp};
use crate::contents::Effect;
use crate::queues::Sort;
use crate::world::World;

/// How far ahead an out-of-order queue looks for work.
const WINDOW: usize = 8;

pub(crate) enum Action {
    /// A record or a wait.
    Mark,
    /// Cannot finish while this hold lasts.
    Gate(u64),
    Work(Vec<Effect>),
}

pub(crate) struct Op {
    pub seq: u64,
    enqueued_at: u64,
    needs: Clock,
    action: Action,
}

#[derive(Default)]
pub(crate) struct Schedule {
    /// The host's time, in operations.
    now: u64,
    /// The queues that have operations pending.
    busy: BTreeSet<QueueId>,
    /// Who made each hold that has not ended. A gate is opened by some other thread.
    pub holds: BTreeMap<u64, Option<ThreadId>>,
}

enum Obstacle {
    Empty,
    Held(Option<ThreadId>),
    Needs(Stamp),
}

impl World {
    /// Adds an operation that runs after `needs`.
    pub fn enqueue(&mut self, id: QueueId, mut needs: Clock, action: Action) {
        needs.join(&self.queues.barrier(id));
        if needs.stamps().next().is_some() {
            let mut after = std::mem::take(&mut self.queues.get(id).after);
            after.join(&needs);
            after.retain(|stamp| !self.queues.is_observed(stamp));
            self.queues.get(id).after = after;
        }
        let queue = self.queues.get(id);
        queue.seq += 1;
        if matches!(queue.sort, Sort::Lane(_)) {
            return;
        }
        let is_work = matches!(action, Action::Work(_));
        let unhindered = self.schedule.busy.is_empty() && self.schedule.holds.is_empty();
        if self.config.pace == Pace::AtOnce && unhindered {
            return self.perform(action);
        }
        queue.pending.push_back(Op {
            seq: queue.seq,
            enqueued_at: self.schedule.now,
            needs,
            action,
        });
        self.schedule.busy.insert(id);
        self.tick(is_work.into());
    }

    /// Moves the host's time on, and runs what the pace then calls for.
    pub fn tick(&mut self, operations: u64) {
        self.schedule.now += operations;
        let due = match self.config.pace {
            Pace::AtOnce => Some(u64::MAX),
            Pace::Manual => None,
            Pace::Lag(lag) => self.schedule.now.checked_sub(lag),
        };
        if let Some(due) = due {
            self.run_enqueued_by(due);
        }
    }

    pub fn run_enqueued_by(&mut self, time: u64) {
        let mut next = 0;
        while let Some(&id) = self.schedule.busy.range(next..).next() {
            let due = self.queues.get(id).pending.front().is_some_and(|op| op.enqueued_at <= time);
            // A step can free an earlier queue.
            next = if due && self.step(id) { 0 } else { id + 1 };
        }
    }

    /// Runs `goal` and what it waits for, or names the thread whose hold is in the way.
    pub fn run_until(&mut self, goal: Stamp) -> Result<(), Option<ThreadId>> {
        let mut goals = vec![goal];
        while let Some(&goal) = goals.last() {
            if self.queues.is_done(goal) {
                goals.pop();
                continue;
            }
            match self.obstacle(goal.queue) {
                Some(Obstacle::Held(holder)) => return Err(holder),
                Some(Obstacle::Needs(stamp)) => goals.push(stamp),
                Some(Obstacle::Empty) | None => self.run_one(goal.queue),
            }
        }
        Ok(())
    }

    pub fn step(&mut self, id: QueueId) -> bool {
        let ready = self.obstacle(id).is_none();
        if ready {
            self.run_one(id);
        }
        ready
    }

    pub fn step_random(&mut self) -> bool {
        let busy = self.schedule.busy.iter().copied();
        let ready: Vec<_> = busy.filter(|&id| self.obstacle(id).is_none()).collect();
        self.rng.choice(ready).is_some_and(|id| self.step(id))
    }

    fn obstacle(&self, id: QueueId) -> Option<Obstacle> {
        let Some(op) = self.queues.all[&id].pending.front() else { return Some(Obstacle::Empty) };
        if let Action::Gate(hold) = op.action
            && let Some(&holder) = self.schedule.holds.get(&hold)
        {
            return Some(Obstacle::Held(holder));
        }
        op.needs.stamps().find(|&stamp| !self.queues.is_done(stamp)).map(Obstacle::Needs)
    }

    fn run_one(&mut self, id: QueueId) {
        let queue = self.queues.get(id);
        let mut index = 0;
        if queue.order == Order::OutOfOrder {
            let free = |op: &&Op| {
                matches!(op.action, Action::Work(_)) && op.needs.stamps().next().is_none()
            };
            index =
                self.rng.usize(..queue.pending.iter().take(WINDOW).take_while(free).count().max(1));
        }
        let op = queue.pending.remove(index).expect("the queue has an operation ready");
        if queue.pending.is_empty() {
            self.schedule.busy.remove(&id);
            self.queues.forget_if_spent(id);
        }
        self.perform(op.action);
    }

    fn perform(&mut self, action: Action) {
        if let Action::Work(effects) = action {
            effects.iter().for_each(|effect| self.contents.apply(effect));
        }
    }
}
