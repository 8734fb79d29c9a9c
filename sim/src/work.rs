//! Work that touches memory: enqueued, captured or replayed.

use std::ops::Range;

use streampool_pool::DevicePtr;
use streampool_pool::backend::DriverResult;

use crate::ViolationKind::BadCall;
use crate::checker::Access;
use crate::clock::{Clock, QueueId};
use crate::contents::{Effect, Place};
use crate::memory::Spans;
use crate::schedule::Action;
use crate::world::World;

#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub ptr: DevicePtr,
    pub len: usize,
    pub task: Task,
}

/// What is done with the bytes at `ptr`.
#[derive(Clone, Copy)]
pub(crate) enum Task {
    /// Uses them, and changes nothing.
    Kernel,
    /// Needs them to be mapped, and races with nothing.
    Prefetch,
    Fill(u8),
    CopyFrom(DevicePtr),
    UploadFrom(usize),
    DownloadTo(usize),
}

impl World {
    pub fn submit(&mut self, queue: QueueId, work: Work) -> DriverResult<()> {
        let queue = self.destination(queue)?;
        let effect = self.prepare(queue, work, &self.queues.before_next(queue), None)?;
        if let Some(capture) = self.queues.capture_of(queue) {
            let node = (work, self.next_id());
            self.capture(capture).graph.nodes.push(node);
        }
        self.enqueue(queue, Clock::default(), Action::Work(effect.into_iter().collect()));
        Ok(())
    }

    /// Enqueues a graph as one operation, after its previous replay.
    pub fn replay(&mut self, graph: u64, queue: QueueId) -> DriverResult<()> {
        self.forbid_capturing(queue)?;
        let queue = self.destination(queue)?;
        let state = &self.graphs.live[&graph];
        let (nodes, previous) = (state.nodes.clone(), state.last_replay.clone());
        let mut before = self.queues.before_next(queue);
        before.join(&previous);
        // A node that fails has been reported, and the rest still run.
        let prepare = |(work, captured)| self.prepare(queue, work, &before, Some(captured)).ok()?;
        let effects = nodes.into_iter().filter_map(prepare).collect();
        self.enqueue(queue, previous, Action::Work(effects));
        let end = self.queues.end_of(queue);
        self.graphs.live.get_mut(&graph).expect("it was just found").last_replay = end;
        Ok(())
    }

    /// Checks work that is about to be the next operation on `queue`, and says what it will do.
    fn prepare(
        &mut self,
        queue: QueueId,
        work: Work,
        before: &Clock,
        captured: Option<u64>,
    ) -> DriverResult<Option<Effect>> {
        let Work { ptr, len, task } = work;
        let device = Some(self.queues.get(queue).device);
        let spans = self.translate(ptr, len, device)?;
        let touch = |world: &mut Self, ptr, spans: &Spans| {
            world.touch(&Access { queue, ptr, len, task, before, captured }, spans);
        };
        let source = match task {
            Task::CopyFrom(from) if from.addr().abs_diff(ptr.addr()) < len => {
                return self.refuse(BadCall, format!("{len} bytes at {from} and {ptr} overlap"));
            }
            Task::CopyFrom(from) => {
                let source = self.translate(from, len, device)?;
                touch(self, from, &source);
                source
            }
            _ => Spans::new(),
        };
        touch(self, ptr, &spans);
        let ordinary = |start: usize| Place::Ordinary(Range { start, end: start + len });
        let (to, from) = match task {
            Task::Kernel | Task::Prefetch => return Ok(None),
            Task::Fill(byte) => return Ok(Some(Effect::Fill(spans, byte))),
            Task::CopyFrom(_) => (Place::Simulated(spans), Place::Simulated(source)),
            Task::UploadFrom(from) => (Place::Simulated(spans), ordinary(from)),
            Task::DownloadTo(to) => (ordinary(to), Place::Simulated(spans)),
        };
        Ok(Some(Effect::Copy { to, from }))
    }
}
