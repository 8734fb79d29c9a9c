//! Queues of every sort, behind one face.

use std::sync::Arc;

use streampool_pool::backend::{DefaultQueue, Driver, RawQueue};
use streampool_pool::internal::{DeviceInternals, Guest};
use streampool_pool::{Device, Event, On, Order, Ownership, Queue, QueueOptions};
use streampool_sim::{SimDriver, Stream};

use crate::blocks::Home;
use crate::faults::Faults;
use crate::machine::{Machine, wrap};
use crate::program::{Sort, Without};
use crate::undeclared::Owner;

#[derive(Clone)]
pub struct Lane {
    pub id: usize,
    pub sort: Sort,
    pub device: Device,
    pub raw: RawQueue,
    /// `None` for a bare handle.
    pub queue: Option<Queue>,
    /// Whose frees its are, if they may have undeclared uses.
    pub owner: Option<Owner>,
    pub driver: Arc<SimDriver>,
    faults: Arc<Faults>,
}

impl Lane {
    pub fn on(&self) -> On<'_> {
        if let Some(Owner::Guest(.., guest)) = self.owner {
            // SAFETY: a lane is not used after it is destroyed.
            return unsafe { self.device.guest_stream(self.raw, guest) };
        }
        match &self.queue {
            Some(queue) => On::queue(queue),
            None if self.sort == Sort::PerThread => On::per_thread(&self.device).unwrap(),
            // SAFETY: a lane is not used after it is destroyed.
            None => unsafe { On::bare(&self.device, self.raw) },
        }
    }

    pub fn is_legacy(&self) -> bool {
        matches!(self.sort, Sort::Legacy | Sort::BareLegacy)
    }

    pub fn is_blocking(&self) -> bool {
        matches!(self.sort, Sort::OwnedBlocking | Sort::BareBlocking | Sort::PerThread)
    }

    pub fn stream(&self) -> Stream {
        (self.device.ordinal(), self.raw).into()
    }

    pub fn record(&self) -> Event {
        self.faults.insist(|| self.on().record())
    }

    pub fn wait(&self, event: &Event) {
        self.faults.insist(|| self.on().wait(event));
    }

    pub fn synchronize(&self) {
        let bare = || self.on().record()?.synchronize();
        self.faults.attempt(|| self.queue.as_ref().map_or_else(bare, Queue::synchronize)).unwrap();
    }

    /// Makes `then` wait for this lane behind the pool's back, so that it cannot lean on that.
    pub fn link(&self, then: &Self) {
        let driver = &self.driver;
        let event = driver.create_event().unwrap();
        // SAFETY: the event was just made, and both lanes are alive.
        unsafe {
            driver.record(event, self.raw).unwrap();
            then.driver.wait(then.raw, event).unwrap();
            driver.destroy_event(event).unwrap();
        }
    }

    /// Orders later work after earlier work.
    pub fn barrier(&self) {
        if self.sort == Sort::OutOfOrder {
            self.link(self);
        }
    }

    pub fn destroy(self) {
        self.faults.dispose(self.queue);
        if matches!(self.sort, Sort::Borrowed | Sort::Bare | Sort::BareBlocking) {
            // SAFETY: its wrapper, if it had one, is gone.
            unsafe { self.faults.sim.destroy_stream(self.raw) };
        }
    }
}

impl Machine<'_> {
    pub fn make_lane(&mut self, sort: Sort, device: usize) -> Lane {
        self.make_lane_with(sort, device, false)
    }

    pub fn make_lane_with(&mut self, sort: Sort, device: usize, undeclared_uses: bool) -> Lane {
        let (id, device) = (self.next_id(), self.device(device));
        let options = QueueOptions::new().undeclared_uses(undeclared_uses);
        let (sim, ordinal) = (&self.sim, device.ordinal());
        let registered = |make: &dyn Fn() -> streampool_pool::Result<Queue>| {
            let queue = self.faults.insist(make);
            (queue.raw(), Some(queue))
        };
        let created = |options| registered(&|| device.create_queue_with(options));
        // SAFETY: the stream is new, outlives its wrappers, and is captured only when announced.
        let wrapped =
            |raw, owner| registered(&|| unsafe { device.wrap_queue(raw, owner, options) });
        let default = |which| (sim.driver(ordinal).default_queue(which).unwrap(), None);
        let (raw, queue) = match sort {
            Sort::Created => created(options),
            Sort::OutOfOrder => created(options.order(Order::OutOfOrder)),
            Sort::NoLateFences => created(options.late_fences(false)),
            Sort::Borrowed => wrapped(sim.create_stream(ordinal), Ownership::Borrowed),
            Sort::OwnedBlocking => wrapped(sim.create_blocking_stream(ordinal), Ownership::Owned),
            Sort::Legacy if undeclared_uses => {
                wrapped(default(DefaultQueue::Legacy).0, Ownership::Borrowed)
            }
            Sort::Legacy => registered(&|| device.default_queue()),
            Sort::Bare => (sim.create_stream(ordinal), None),
            Sort::BareBlocking => (sim.create_blocking_stream(ordinal), None),
            Sort::BareLegacy => default(DefaultQueue::Legacy),
            Sort::PerThread => default(DefaultQueue::PerThread),
        };
        let owner = undeclared_uses.then(|| match queue {
            Some(_) => Owner::Queue(id),
            None => Owner::Guest(ordinal, raw, [Guest::PyTorch, Guest::CuPy][id % 2]),
        });
        Lane {
            id,
            owner,
            sort,
            device,
            raw,
            queue,
            driver: sim.driver(ordinal),
            faults: self.faults.clone(),
        }
    }

    /// A lane's id, if the pool can tell that its later work follows its earlier.
    pub fn in_order(&self, lane: &Lane) -> Option<usize> {
        let anonymous = lane.queue.is_none() && self.lacks(Without::StreamIds);
        (!anonymous && lane.sort != Sort::OutOfOrder).then_some(lane.id)
    }

    pub fn new_lane(&mut self, sort: Sort, device: usize) -> Lane {
        let lane = self.make_lane(sort, device);
        self.lanes.push(lane.clone());
        lane
    }

    /// One of the lanes that suit, or else a new one of a sort that does.
    pub fn lane_where(
        &mut self,
        index: usize,
        device: &Device,
        or: Sort,
        suits: impl Fn(&Lane) -> bool,
    ) -> Lane {
        let suitable = || self.lanes.iter().filter(|lane| suits(lane));
        let found =
            index.checked_rem(suitable().count()).and_then(|it| suitable().nth(it).cloned());
        found.unwrap_or_else(|| self.new_lane(or, device.ordinal()))
    }

    pub fn lane(&mut self, index: usize) -> Lane {
        self.lane_where(index, &self.device(0), Sort::Created, |_| true)
    }

    pub fn lane_on(&mut self, index: usize, device: &Device, registered: bool) -> Lane {
        let suits = |lane: &Lane| lane.device == *device && (lane.queue.is_some() || !registered);
        self.lane_where(index, device, Sort::Created, suits)
    }

    pub fn drop_lane(&mut self, index: usize) {
        let Some(index) = wrap(&self.lanes, index) else { return };
        let lane = self.lanes.remove(index);
        while let Some(opening) = self.openings.iter().position(|it| it.lane.id == lane.id) {
            self.close(opening);
        }
        for block in &mut self.blocks {
            if matches!(&block.home, Home::Lane(home) if home.id == lane.id) {
                block.join_undeclared();
                block.home = Home::After(lane.record());
            }
        }
        // Guests go by the handle where streams have no ids, as on HIP 6, whose destroy waits.
        if matches!(lane.owner, Some(Owner::Guest(..))) && self.lacks(Without::StreamIds) {
            let last = lane.record();
            self.faults.insist(|| last.synchronize());
        }
        let wrapper_lives = |block: &crate::blocks::Block| block.wrappers.contains(&lane.id);
        if lane.sort == Sort::Borrowed && self.blocks.iter().any(wrapper_lives) {
            self.lingering.push(lane);
        } else {
            lane.destroy();
        }
    }
}
