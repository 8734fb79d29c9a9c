//! Graph capture, by CUDA's rules.

use std::collections::BTreeMap;
use std::thread::{self, ThreadId};

use streampool_pool::Order;
use streampool_pool::backend::DriverResult;

use crate::ViolationKind;
use crate::clock::{Clock, QueueId, Stamp};
use crate::queues::Sort;
use crate::work::Work;
use crate::world::World;

pub(crate) type Callback = Box<dyn FnOnce() + Send>;

/// Whose unsafe calls, such as freeing a slab, invalidate a capture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CaptureMode {
    /// Any thread's.
    #[default]
    Global,
    /// Those of the thread that began it.
    ThreadLocal,
    /// Nobody's.
    Relaxed,
}

/// Work, and an id from the moment when it was captured.
pub(crate) type Node = (Work, u64);

pub(crate) struct Capture {
    mode: CaptureMode,
    thread: ThreadId,
    /// Each queue with its lane; the first began the capture.
    members: Vec<(QueueId, QueueId)>,
    valid: bool,
    pub graph: GraphState,
}

#[derive(Default)]
pub(crate) struct GraphState {
    pub nodes: Vec<Node>,
    pub on_gone: Vec<Callback>,
    pub last_replay: Clock,
}

#[derive(Default)]
pub(crate) struct Graphs {
    pub live: BTreeMap<u64, GraphState>,
    /// Destroyed, but perhaps still running.
    pub dying: Vec<GraphState>,
}

impl World {
    pub fn begin_capture(&mut self, queue: QueueId, mode: CaptureMode) -> DriverResult<()> {
        self.forbid_capturing(queue)?;
        if self.queues.get(queue).sort == Sort::Legacy {
            return self.refuse(ViolationKind::Capture, "the legacy stream cannot be captured");
        }
        let (id, thread) = (self.next_id(), thread::current().id());
        let graph = GraphState::default();
        self.captures.insert(id, Capture { mode, thread, members: Vec::new(), valid: true, graph });
        self.join_capture(id, queue).map(drop)
    }

    /// Sends a queue's work to a new lane of the capture.
    pub fn join_capture(&mut self, capture: u64, id: QueueId) -> DriverResult<QueueId> {
        let queue = self.queues.get(id);
        let (device, handle) = (queue.device, queue.handle);
        if queue.sort == Sort::Legacy {
            return self.invalidate(capture, "the legacy stream cannot join a capture");
        }
        let lane = self.add_queue(device, handle, Order::InOrder, Sort::Lane(capture));
        self.queues.get(id).lane = Some(lane);
        self.capture(capture).members.push((id, lane));
        Ok(lane)
    }

    /// Ends the capture that `queue` began, and returns its graph's id.
    pub fn end_capture(&mut self, queue: QueueId) -> DriverResult<u64> {
        let Some(id) = self.capture_on(queue).filter(|id| self.captures[id].members[0].0 == queue)
        else {
            return self.refuse(ViolationKind::Capture, "the queue did not begin a capture");
        };
        let capture = self.captures.remove(&id).expect("a lane's capture exists");
        let end = self.queues.end_of(capture.members[0].1);
        let mut stray = None;
        for (member, lane_id) in capture.members {
            self.queues.get(member).lane = None;
            let lane = self.queues.all.remove(&lane_id).expect("a member has a lane");
            if !end.covers(Stamp { queue: lane_id, seq: lane.seq }) {
                stray = Some(lane.handle.0);
            }
        }
        let why = match stray {
            _ if !capture.valid => "the capture was invalidated".to_owned(),
            Some(handle) => format!("queue {handle:#x} joined the capture and was not joined back"),
            None => {
                self.graphs.live.insert(id, capture.graph);
                return Ok(id);
            }
        };
        self.graphs.dying.push(capture.graph);
        self.refuse(ViolationKind::Capture, why)
    }

    pub fn capture(&mut self, id: u64) -> &mut Capture {
        self.captures.get_mut(&id).expect("a lane's capture exists")
    }

    pub fn capture_on(&self, queue: QueueId) -> Option<u64> {
        self.queues.capture_of(self.queues.all[&queue].lane?)
    }

    /// A capture on a blocking stream, which any use of the legacy stream would reach into.
    pub fn blocking_capture(&self, device: usize) -> Option<u64> {
        self.queues.blocking_on(device).find_map(|queue| self.capture_on(queue))
    }

    /// Where a queue's next operation goes: on the queue, or on its lane.
    pub fn destination(&mut self, id: QueueId) -> DriverResult<QueueId> {
        let queue = &self.queues.all[&id];
        if queue.sort == Sort::Legacy
            && let Some(capture) = self.blocking_capture(queue.device)
        {
            return self.invalidate(capture, "the legacy stream would wait for a capturing one");
        }
        Ok(queue.lane.unwrap_or(id))
    }

    pub fn invalidate<T>(&mut self, id: u64, why: &str) -> DriverResult<T> {
        if let Some(capture) = self.captures.get_mut(&id) {
            capture.valid = false;
        }
        self.refuse(ViolationKind::Capture, format!("{why} (capture {id})"))
    }

    /// For calls that a capturing queue does not allow.
    pub fn forbid_capturing(&mut self, queue: QueueId) -> DriverResult<()> {
        self.capture_on(queue).map_or(Ok(()), |id| self.invalidate(id, "the queue is capturing"))
    }

    fn forbid_where(
        &mut self,
        device: usize,
        why: &str,
        forbids: impl Fn(&Capture) -> bool,
    ) -> DriverResult<()> {
        let on_device = |&(queue, _): &(QueueId, QueueId)| self.queues.all[&queue].device == device;
        let mut captures = self.captures.iter();
        let found = captures.find(|(_, it)| forbids(it) && it.members.iter().any(on_device));
        found.map(|(&id, _)| id).map_or(Ok(()), |id| self.invalidate(id, why))
    }

    /// For calls that cover a whole device, which no mode allows.
    pub fn forbid_captures_on(&mut self, device: usize) -> DriverResult<()> {
        self.forbid_where(device, "a queue of the device is capturing", |_| true)
    }

    /// For calls that the mode of a capture on their device may forbid.
    pub fn forbid_by_mode(&mut self, device: usize) -> DriverResult<()> {
        self.forbid_where(device, "the capture's mode forbids this call", |it| match it.mode {
            CaptureMode::Global => true,
            CaptureMode::ThreadLocal => it.thread == thread::current().id(),
            CaptureMode::Relaxed => false,
        })
    }

    /// The callbacks of destroyed graphs that have finished. Calling them tells the host so.
    pub fn take_due_callbacks(&mut self) -> Vec<Callback> {
        let mut due = Vec::new();
        for graph in std::mem::take(&mut self.graphs.dying) {
            if graph.on_gone.is_empty() || self.poll(&graph.last_replay) {
                due.extend(graph.on_gone);
            } else {
                self.graphs.dying.push(graph);
            }
        }
        due
    }
}
