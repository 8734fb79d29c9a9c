//! Graph captures: which graph a capturing stream works for, and when that graph lets go.

use std::thread::ThreadId;

use hashbrown::HashMap;

use super::fence::{Fence, Slot};
use super::owners::Guest;
use super::timeline::{Source, Timeline};
use super::timelines::Timelines;
use crate::backend::{DefaultQueue, Link, RawQueue, count_call};
use crate::base::{DriverResult, Order, Result};
use crate::sync::{Arc, Mutex, Ordering};

/// The timelines of one graph, or of several that share their memory.
#[derive(Default)]
pub(crate) struct Graph {
    streams: Mutex<Vec<GraphStream>>,
}

/// A capturing stream has no id to ask for. The thread tells per-thread streams apart.
type StreamKey = (RawQueue, Option<ThreadId>);

fn key_of(link: &Link, raw: RawQueue) -> StreamKey {
    let per_thread = link.driver.default_queue(DefaultQueue::PerThread) == Some(raw);
    (raw, per_thread.then(|| std::thread::current().id()))
}

/// Which of a stream's timelines in a graph: that of its work, or that of one owner's frees. An
/// owner's has no events, so no other stream of the capture is ever ordered after it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Work,
    Registered(Slot),
    Bare(Option<Guest>),
}

struct GraphStream {
    key: (StreamKey, Role),
    slot: Slot,
    /// The capture that it was last part of.
    capture: u64,
}

impl Graph {
    pub fn is_empty(&self) -> bool {
        self.streams.lock().is_empty()
    }

    pub fn owns(&self, slot: Slot) -> bool {
        self.streams.lock().iter().any(|stream| stream.slot == slot)
    }
}

struct Announcement {
    origin: RawQueue,
    graph: Arc<Graph>,
}

#[derive(Default)]
pub(super) struct CaptureTable {
    announced: Vec<Announcement>,
    /// Captures that nobody announced, until their graphs are gone.
    unannounced: HashMap<u64, Arc<Graph>>,
    /// The streams of those that may still be in progress. The link counts them.
    joined: HashMap<StreamKey, u64>,
}

impl CaptureTable {
    /// Notes which unannounced capture a stream is part of, if any.
    fn note(&mut self, link: &Link, stream: StreamKey, capture: Option<u64>) {
        if let Some(&earlier) = self.joined.get(&stream).filter(|&&it| Some(it) != capture) {
            self.end(link, &[earlier]);
        }
        self.joined.extend(capture.map(|capture| (stream, capture)));
        link.unannounced.store(self.joined.len(), Ordering::SeqCst);
    }

    fn forget(&mut self, link: &Link, gone: u64) -> Option<Arc<Graph>> {
        self.end(link, &[gone]);
        self.unannounced.remove(&gone)
    }

    fn end(&mut self, link: &Link, ended: &[u64]) {
        self.joined.retain(|_, capture| !ended.contains(capture));
        link.unannounced.store(self.joined.len(), Ordering::SeqCst);
    }
}

impl Timelines {
    /// Whether a capture that we have seen can still be in progress. Nobody tells us when an
    /// unannounced one ends, so it counts until one of its streams is seen outside it, the device
    /// is synchronised, or its graph is gone.
    #[inline]
    pub fn may_be_capturing(&self, link: &Link) -> bool {
        link.is_capturing() || link.unannounced.load(Ordering::SeqCst) != 0
    }

    /// The unannounced captures that may be in progress.
    pub(super) fn open_captures(&self, link: &Link) -> Vec<u64> {
        self.devices[link.ordinal].captures.lock().joined.values().copied().collect()
    }

    pub(super) fn note_ended(&self, link: &Link, captures: &[u64]) {
        self.devices[link.ordinal].captures.lock().end(link, captures);
    }

    /// The capture that the live stream `raw` is part of. Any that it was in before has ended.
    #[inline]
    pub fn capture_of(&self, link: &Link, raw: RawQueue) -> DriverResult<Option<u64>> {
        if link.unannounced.load(Ordering::SeqCst) == 0 {
            return link.capture_of(raw);
        }
        // Locked first, or the stream could join another capture before the answer is noted.
        let mut table = self.devices[link.ordinal].captures.lock();
        let capture = link.capture_of(raw)?;
        let unannounced = capture.filter(|capture| table.unannounced.contains_key(capture));
        table.note(link, key_of(link, raw), unannounced);
        Ok(capture)
    }

    /// Readies a device for a capture on `origin`, which stays alive until [`Self::end_capture`].
    pub fn announce(&self, link: &Link, origin: RawQueue, graph: Arc<Graph>) {
        let device = &self.devices[link.ordinal];
        // The capture can then have what was freed before it.
        if self.close_owners(link) {
            self.fence_device_late(self.whole(link).open());
        }
        let mut table = device.captures.lock();
        table.announced.push(Announcement { origin, graph });
        if link.begin_announcement() {
            for timeline in self.on_device(link) {
                let mut state = timeline.state.lock();
                if let Source::Late(raw) | Source::Barrier(raw) = state.source {
                    link.note(timeline.close(&mut state, raw, false));
                }
            }
        }
        drop(table);
        device.sweeper.wait();
        link.wait_for_device_waits();
    }

    pub fn end_capture(&self, link: &Link, origin: RawQueue, graph: &Arc<Graph>) {
        let mut table = self.devices[link.ordinal].captures.lock();
        let is_it = |a: &Announcement| a.origin == origin && Arc::ptr_eq(&a.graph, graph);
        let index = table.announced.iter().position(is_it).expect("it was announced");
        table.announced.remove(index);
        link.announced.fetch_sub(1, Ordering::SeqCst);
        drop(table);
        self.resume_device_fence(link);
    }

    /// The graph and timeline that stand for `raw` while it is part of `capture`.
    pub(super) fn capturing(
        self: &Arc<Self>,
        link: &Arc<Link>,
        raw: RawQueue,
        capture: u64,
        order: Order,
        role: Role,
    ) -> Result<(Arc<Graph>, &Arc<Timeline>)> {
        let graph = self.graph_of(link, raw, capture)?;
        let key = (key_of(link, raw), role);
        let mut streams = graph.streams.lock();
        let index = streams.iter().position(|stream| stream.key == key);
        if let Some(stream) = index.map(|i| &streams[i]).filter(|s| s.capture == capture) {
            let timeline = self.get(stream.slot);
            drop(streams);
            return Ok((graph, timeline));
        }
        let slot = match index {
            Some(index) => streams.swap_remove(index).slot,
            None => self.acquire(link, Source::Graph, order, false).slot,
        };
        // Graphs that share memory never run at once, so earlier captures count as finished.
        let earlier: Vec<_> = (streams.iter().filter(|stream| stream.capture != capture))
            .map(|stream| Fence { slot: stream.slot, epoch: self.get(stream.slot).advance() })
            .collect();
        self.learn(self.get(slot), earlier);
        streams.push(GraphStream { key, slot, capture });
        drop(streams);
        Ok((graph, self.get(slot)))
    }

    /// The timeline that stands for all of `raw`'s work, captured or not, until `graph` is released.
    pub fn in_graph(&self, link: &Arc<Link>, graph: &Graph, raw: RawQueue) -> &Arc<Timeline> {
        let (key, mut streams) = ((key_of(link, raw), Role::Work), graph.streams.lock());
        let slot = streams.iter().find(|stream| stream.key == key).map(|stream| stream.slot);
        self.get(slot.unwrap_or_else(|| {
            let slot = self.acquire(link, Source::Graph, Order::InOrder, false).slot;
            streams.push(GraphStream { key, slot, capture: 0 });
            slot
        }))
    }

    fn graph_of(
        self: &Arc<Self>,
        link: &Arc<Link>,
        raw: RawQueue,
        capture: u64,
    ) -> Result<Arc<Graph>> {
        let captures = &self.devices[link.ordinal].captures;
        let mut table = captures.lock();
        if let Some(graph) = table.unannounced.get(&capture) {
            return Ok(graph.clone());
        }
        for announcement in table.announced.iter().rev() {
            if announcement.origin == raw || link.capture_of(announcement.origin)? == Some(capture)
            {
                return Ok(announcement.graph.clone());
            }
        }
        let graph = Arc::new(Graph::default());
        table.unannounced.insert(capture, graph.clone());
        table.note(link, key_of(link, raw), Some(capture));
        drop(table);

        let (timelines, ordinal) = (Arc::downgrade(self), link.ordinal);
        let gone = Box::new(move || {
            let Some(timelines) = timelines.upgrade() else { return };
            let link = &timelines.get(Slot(ordinal as u32)).link;
            let entry = timelines.devices[ordinal].captures.lock().forget(link, capture);
            if let Some(graph) = entry {
                timelines.release(&graph, None);
            }
        });
        let driver = link.driver.captures().expect("the driver reported a capture");
        count_call();
        // SAFETY: the caller holds the queue alive.
        if let Err(error) = unsafe { driver.on_graph_gone(raw, gone) } {
            captures.lock().forget(link, capture);
            return Err(error.into());
        }
        Ok(graph)
    }

    /// Lets a graph's memory go once `after` is complete, or at once. Makes no driver call.
    pub fn release(&self, graph: &Graph, after: Option<Fence>) {
        let streams = std::mem::take(&mut *graph.streams.lock());
        for stream in streams {
            let timeline = self.get(stream.slot);
            let mut state = timeline.state.lock();
            let last = timeline.advance();
            state.source = after.map_or(Source::Retired, Source::Follows);
            if after.is_none() {
                timeline.complete(last);
            }
            drop(state);
            self.recycle(timeline);
        }
    }
}
