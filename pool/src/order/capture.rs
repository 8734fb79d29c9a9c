//! Graph captures: which graph a capturing stream works for, and when that graph lets go.

use std::thread::ThreadId;

use hashbrown::HashMap;

use super::{Fence, Slot, Source, Timeline, Timelines};
use crate::backend::{DefaultQueue, RawQueue};
use crate::link::{Link, count_call};
use crate::sync::{Arc, Lock, Ordering};
use crate::{Order, Result};

/// The timelines of one graph, or of several that share their memory.
#[derive(Default)]
pub(crate) struct Graph {
    streams: Lock<Vec<GraphStream>>,
}

struct GraphStream {
    /// A capturing stream has no id to ask for. The thread tells per-thread streams apart.
    key: (RawQueue, Option<ThreadId>),
    slot: Slot,
    /// The capture that it was last part of.
    capture: u64,
}

impl Graph {
    pub fn is_empty(&self) -> bool {
        self.streams.lock().is_empty()
    }

    pub(super) fn owns(&self, slot: Slot) -> bool {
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
}

impl Timelines {
    /// Whether a capture that we have seen can still be in progress. Nobody tells us when an
    /// unannounced one ends, so it counts until its graph is gone.
    pub fn may_be_capturing(&self, link: &Link) -> bool {
        let table = self.devices[link.ordinal].captures.lock();
        !table.announced.is_empty() || !table.unannounced.is_empty()
    }

    /// Readies a device for a capture on `origin`, which stays alive until [`Self::end_capture`].
    pub fn announce(&self, link: &Link, origin: RawQueue, graph: Arc<Graph>) {
        let device = &self.devices[link.ordinal];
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
        link.wait_for_calm_calls();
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
    ) -> Result<(Arc<Graph>, &Arc<Timeline>)> {
        let graph = self.graph_of(link, raw, capture)?;
        let per_thread = link.driver.default_queue(DefaultQueue::PerThread) == Some(raw);
        let key = (raw, per_thread.then(|| std::thread::current().id()));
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
        drop(table);

        let (timelines, ordinal) = (Arc::downgrade(self), link.ordinal);
        let gone = Box::new(move || {
            let Some(timelines) = timelines.upgrade() else { return };
            let entry = timelines.devices[ordinal].captures.lock().unannounced.remove(&capture);
            if let Some(graph) = entry {
                timelines.release(&graph, None);
            }
        });
        let driver = link.driver.captures().expect("the driver reported a capture");
        count_call();
        // SAFETY: the caller holds the queue alive.
        if let Err(error) = unsafe { driver.on_graph_gone(raw, gone) } {
            captures.lock().unannounced.remove(&capture);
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
