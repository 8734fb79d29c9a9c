//! Where one call is ordered: its queue, resolved to a timeline.

use super::bare::BareStream;
use super::capture::{Graph, Role};
use super::fence::{Fence, Fences};
use super::marks::Signal;
use super::owners::Guest;
use super::timeline::{Source, Timeline};
use super::timelines::{Timelines, View};
use crate::backend::{DefaultQueue, Fencing, Identity, Link, RawQueue};
use crate::base::{DriverResult, Order, Result, has_undeclared_uses};
use crate::sync::Arc;

/// A queue for the length of one call, during which its handle is alive.
pub(crate) struct Site<'a> {
    timelines: &'a Arc<Timelines>,
    /// The device-wide timeline stands in where there is no queue, or it cannot be told apart.
    pub timeline: &'a Timeline,
    /// The [owner](super::owners) of its frees, if they may have undeclared uses.
    pub owner: Option<&'a Timeline>,
    pub raw: Option<RawQueue>,
    kind: Kind<'a>,
}

enum Kind<'a> {
    /// A registered queue whose open epoch somebody can close later.
    Late,
    /// A registered queue that must be fenced during this call.
    Eager,
    Bare {
        _hold: Arc<BareStream>,
    },
    /// A bare stream with no id: each of its fences gets a timeline of its own.
    Anonymous,
    NoQueue,
    /// A bare stream that may be gone, so that only its owner is known.
    Absent {
        _hold: Option<Arc<BareStream>>,
    },
    Capturing {
        graph: Arc<Graph>,
        /// The timeline of the stream's work from before the capture, if it is registered.
        outside: Option<&'a Timeline>,
    },
}

/// A declared use of a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Use {
    pub fence: Fence,
    /// Whether it also covers the timeline's later work, up to the free.
    pub until_free: bool,
}

impl<'a> Site<'a> {
    /// A registered queue that is known not to be capturing, and can be fenced late.
    #[inline]
    pub fn late(timelines: &'a Arc<Timelines>, timeline: &'a Timeline, raw: RawQueue) -> Self {
        Self { timelines, timeline, owner: None, raw: Some(raw), kind: Kind::Late }
    }

    pub fn registered(
        timelines: &'a Arc<Timelines>,
        timeline: &'a Timeline,
        owner: Option<&'a Timeline>,
        source: Source,
    ) -> Result<Self> {
        let raw = source.queue().expect("a registered queue has a handle");
        let link = &timeline.link;
        let late = matches!(source, Source::Late(_)) && !link.is_capturing();
        let kind = match source {
            // It cannot be captured itself, and an event on it would end others' captures.
            Source::Barrier(_) => Kind::Late,
            // Guests' streams get captured with no announcement, and a miss may fence the device.
            _ if late && owner.is_none() => Kind::Late,
            _ => match timelines.capture_of(link, raw)? {
                Some(capture) => {
                    let role = owner.map(|owner| Role::Registered(owner.slot));
                    return Self::capturing(timelines, link, raw, capture, Some(timeline), role);
                }
                None if late => Kind::Late,
                None => Kind::Eager,
            },
        };
        Ok(Self { timelines, timeline, owner, raw: Some(raw), kind })
    }

    #[inline]
    pub fn bare(
        timelines: &'a Arc<Timelines>,
        link: &'a Arc<Link>,
        raw: RawQueue,
        guest: Option<Guest>,
    ) -> Result<Self> {
        let undeclared = has_undeclared_uses(guest.is_some())?;
        if let Some(capture) = timelines.capture_of(link, raw)? {
            let role = undeclared.then_some(Role::Bare(guest));
            return Self::capturing(timelines, link, raw, capture, None, role);
        }
        // SAFETY: the caller holds the stream alive, and it is not capturing.
        let (timeline, owner, kind) = match unsafe { link.call().identify_queue(raw) }? {
            Identity::Unique(id) => {
                let hold = timelines.bare(link, raw, id, guest)?;
                let owner = hold.owner.map(|owner| timelines.get(owner));
                (timelines.get(hold.slot), owner, Kind::Bare { _hold: hold })
            }
            Identity::Legacy => {
                let legacy = link.driver.default_queue(DefaultQueue::Legacy).unwrap_or(raw);
                let owner = undeclared.then(|| timelines.owner_by_handle(link, legacy, guest));
                let timeline = timelines.legacy(link, legacy);
                let home = owner.unwrap_or(timeline).slot;
                timelines.make_familiar(link, (raw, guest), Identity::Legacy, home, None);
                (timeline, owner, Kind::Late)
            }
            Identity::Unknown => {
                let (info, whole) = (link.describe(raw)?, timelines.whole(link));
                let is_one_stream =
                    info.order == Order::InOrder && info.fencing != Fencing::PerThread;
                // Guests' own allocators go by the handle too.
                let owner = undeclared.then(|| match guest.is_some() && is_one_stream {
                    true => timelines.owner_by_handle(link, raw, guest),
                    false => timelines.unowned(link),
                });
                (whole, owner, Kind::Anonymous)
            }
        };
        Ok(Self { timelines, timeline, owner: owner.map(|it| &**it), raw: Some(raw), kind })
    }

    pub fn no_queue(timelines: &'a Arc<Timelines>, link: &Link) -> Self {
        let timeline = timelines.whole(link);
        Self { timelines, timeline, owner: None, raw: None, kind: Kind::NoQueue }
    }

    /// For a block of a private space, whose stream has this `timeline` in the space's graph. It can
    /// wait for nothing on the device, since the graph may be replayed on any stream.
    pub fn private(timelines: &'a Arc<Timelines>, timeline: &'a Timeline) -> Self {
        Self { timelines, timeline, owner: Some(timeline), raw: None, kind: Kind::NoQueue }
    }

    /// For a free that nobody may have until all work now on the device is done. Makes no driver call.
    pub fn unowned(timelines: &'a Arc<Timelines>, link: &Arc<Link>) -> Self {
        Self { owner: Some(timelines.unowned(link)), ..Self::no_queue(timelines, link) }
    }

    /// For a free by `guest` on a bare stream that may be gone, and that had this `identity`.
    pub fn absent(
        timelines: &'a Arc<Timelines>,
        link: &Arc<Link>,
        identity: Identity,
        guest: Guest,
    ) -> Result<Self> {
        let no_queue = Self::no_queue(timelines, link);
        if !has_undeclared_uses(true)? {
            return Ok(no_queue);
        }
        let (owner, hold) = match identity {
            Identity::Unique(id) => {
                let hold = timelines.remembered(link, id, guest);
                (hold.as_ref().and_then(|hold| hold.owner).map(|it| timelines.get(it)), hold)
            }
            Identity::Legacy => {
                let legacy = link.driver.default_queue(DefaultQueue::Legacy);
                (legacy.map(|raw| timelines.owner_by_handle(link, raw, Some(guest))), None)
            }
            Identity::Unknown => (None, None),
        };
        let owner = owner.unwrap_or_else(|| timelines.unowned(link));
        Ok(Self { owner: Some(owner), kind: Kind::Absent { _hold: hold }, ..no_queue })
    }

    #[cold]
    fn capturing(
        timelines: &'a Arc<Timelines>,
        link: &Arc<Link>,
        raw: RawQueue,
        capture: u64,
        outside: Option<&'a Timeline>,
        owner: Option<Role>,
    ) -> Result<Self> {
        let in_order = outside.is_none_or(Timeline::is_in_order);
        let order = if in_order { Order::InOrder } else { Order::OutOfOrder };
        let join = |role| timelines.capturing(link, raw, capture, order, role);
        let (graph, timeline) = join(Role::Work)?;
        let owner = owner.map(join).transpose()?.map(|(_, owner)| &**owner);
        let kind = Kind::Capturing { graph, outside };
        Ok(Self { timelines, timeline, owner, raw: Some(raw), kind })
    }

    /// The timeline whose lane and free ranges serve this call's allocations.
    #[inline]
    pub fn home(&self) -> &'a Timeline {
        self.owner.filter(|owner| owner.is_in_order()).unwrap_or(self.timeline)
    }

    /// What it is ordered after, as of now.
    pub fn view(&self) -> View<'a> {
        self.timelines.view(self.timeline, self.home())
    }

    #[inline]
    pub fn link(&self) -> &'a Arc<Link> {
        &self.timeline.link
    }

    #[inline]
    pub fn is_capturing(&self) -> bool {
        matches!(self.kind, Kind::Capturing { .. })
    }

    /// Whether the pool may make this queue wait for another.
    pub fn can_wait(&self) -> bool {
        self.raw.is_some() && !self.is_capturing()
    }

    /// A fence for the work so far, recording an event only if nobody could do so later.
    #[inline]
    pub fn stamp(&self) -> DriverResult<Fence> {
        match (&self.kind, self.raw) {
            (Kind::Late | Kind::Capturing { .. }, _) => Ok(self.timeline.open()),
            (Kind::Anonymous, Some(raw)) => Ok(self.close_anonymous(raw)?.1),
            (_, Some(raw)) => self.timeline.stamp_on(raw),
            (_, None) => self.timelines.fence_device(self.link()),
        }
    }

    /// The fence that a free here leaves with.
    #[inline]
    pub fn stamp_free(&self) -> DriverResult<Fence> {
        self.owner.map_or_else(|| self.stamp(), |owner| Ok(owner.open()))
    }

    /// [`Self::stamp_free`], if that takes no driver call and later work here is ordered after it.
    pub fn late_stamp(&self) -> Option<Fence> {
        let is_late = matches!(self.kind, Kind::Late) && self.timeline.is_in_order();
        is_late.then(|| self.home().open())
    }

    fn close_anonymous(&self, raw: RawQueue) -> DriverResult<(Arc<Signal>, Fence)> {
        let timeline = self.timelines.acquire(self.link(), Source::Bare, Order::OutOfOrder, true);
        let closed = close_and_hold(timeline, raw);
        self.timelines.retire(timeline);
        closed.map(|(signal, fence, _)| (signal, fence))
    }

    /// Whether a block that was `born` at this fence was made in the graph being captured here.
    pub fn owns(&self, born: Option<Fence>) -> bool {
        let Kind::Capturing { graph, .. } = &self.kind else { return false };
        born.is_some_and(|fence| graph.owns(fence.slot) && !self.timelines.is_complete(fence))
    }

    /// What a free or a use in a capture must also cover, unless the block was made in this graph:
    /// the work that the stream has outside the capture.
    pub fn outside_capture(&self, born: Option<Fence>) -> Option<Use> {
        let Kind::Capturing { outside, .. } = &self.kind else { return None };
        (!self.owns(born)).then(|| match outside {
            Some(timeline) => Use { fence: timeline.open(), until_free: true },
            None => {
                Use { fence: self.timelines.defer_device_fence(self.link()), until_free: false }
            }
        })
    }

    /// Declares a use by the work on this queue.
    pub fn declare(&self) -> DriverResult<Use> {
        Ok(match self.kind {
            Kind::Late | Kind::Eager | Kind::Capturing { .. } => {
                Use { fence: self.timeline.open(), until_free: true }
            }
            _ => Use { fence: self.stamp()?, until_free: false },
        })
    }

    /// Records an event for the user. Returns it, the fence that it closes, and what that is
    /// ordered after.
    pub fn record(&self, raw: RawQueue) -> DriverResult<(Arc<Signal>, Fence, Fences)> {
        match self.kind {
            Kind::Anonymous => {
                self.close_anonymous(raw).map(|(signal, fence)| (signal, fence, Fences::default()))
            }
            Kind::Capturing { .. } => {
                let signal = Signal::new(self.link())?;
                let known = self.timeline.state.lock().known.clone();
                let fence = self.timeline.fence(self.timeline.advance());
                // SAFETY: the event is ours, and the queue is alive for this call.
                unsafe { self.link().call().record(signal.raw, raw) }?;
                Ok((signal, fence, known))
            }
            _ => close_and_hold(self.timeline, raw),
        }
    }

    /// Remembers that this queue has been made to wait for `fences`.
    pub fn learn(&self, fences: impl IntoIterator<Item = Fence>) {
        // Order inside a graph says nothing about real queues, nor the other way round.
        let applies = |fence: &Fence| match &self.kind {
            Kind::Capturing { graph, .. } => graph.owns(fence.slot),
            Kind::Anonymous | Kind::NoQueue | Kind::Absent { .. } => false,
            _ => !self.timelines.get(fence.slot).is_graph(),
        };
        let fences: Vec<_> = fences.into_iter().filter(applies).collect();
        self.timelines.learn(self.timeline, fences);
    }

    /// Makes this queue wait for `fence`, which has an event unless it is complete. Returns the
    /// number of events that it waits for.
    pub fn wait_for(&self, fence: Fence) -> DriverResult<u64> {
        let (raw, timeline) = (self.raw.expect("only queues wait"), self.timelines.get(fence.slot));
        let (closed, waits) = match self.timelines.leaders(timeline, fence.epoch) {
            Some((closed, leaders)) => {
                (closed, leaders.iter().map(|it| self.wait_for(it)).sum::<DriverResult<_>>()?)
            }
            None => {
                let Some((signal, closed)) = timeline.signal(fence.epoch) else { return Ok(0) };
                // SAFETY: the signal holds the event, and the queue is alive for this call.
                unsafe { self.link().call().wait(raw, signal.raw) }?;
                (closed, 1)
            }
        };
        self.learn([closed]);
        Ok(waits)
    }
}

fn close_and_hold(
    timeline: &Timeline,
    raw: RawQueue,
) -> DriverResult<(Arc<Signal>, Fence, Fences)> {
    let mut state = timeline.state.lock();
    state.marks.forget(timeline.completed());
    let fence = timeline.close(&mut state, raw, false)?;
    let (signal, _) = state.marks.covering(fence.epoch).expect("it was just marked");
    Ok((signal, fence, state.known.clone()))
}

impl Timelines {
    /// Adds what a free that happens now must wait for because of `declared`.
    pub fn settle_use(self: &Arc<Self>, declared: Use, fences: &mut Fences) -> Result<()> {
        if !declared.until_free {
            fences.add(declared.fence);
            return Ok(());
        }
        let timeline = self.get(declared.fence.slot);
        let link = &timeline.link;
        let mut state = timeline.state.lock();
        if declared.fence.epoch < state.born {
            return Ok(());
        }
        // The lock keeps a registered queue alive for these calls.
        let capture = match state.source {
            Source::Late(raw) | Source::Eager(raw) if link.is_capturing() => {
                link.capture_of(raw)?.map(|capture| (raw, capture))
            }
            _ => None,
        };
        fences.add(match state.source {
            Source::Retired | Source::Follows(_) => timeline.closed(),
            Source::Eager(raw) if !link.is_capturing() => timeline.close(&mut state, raw, false)?,
            _ => timeline.open(),
        });
        drop(state);
        if let Some((raw, capture)) = capture {
            let site = Site::capturing(self, link, raw, capture, Some(timeline), None)?;
            fences.add(site.timeline.open());
        }
        Ok(())
    }
}
