//! The program's streams. One whose making and end we see becomes a registered queue.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use streampool_pool::backend::RawQueue;
use streampool_pool::{On, Ownership, Queue, QueueOptions};

use crate::driver::{self, ask};
use crate::gpu::{Gpu, lock};
use crate::loader::is_preloaded;
use crate::status::{Outcome, say_once, status_of};
use crate::usage::Usage;
use crate::{captures, mempools};

/// `CU_STREAM_PER_THREAD`. The handles below it mean the legacy stream.
pub(crate) const PER_THREAD: usize = 2;
/// The routes that a thread finds again with no lock.
const REMEMBERED: usize = 16;

/// The streams that we saw made. Each gets its queue at its first allocation or free.
static STREAMS: Mutex<BTreeMap<usize, Option<Box<Queue>>>> = Mutex::new(BTreeMap::new());
/// Routes from before this last changed may be wrong.
static GENERATION: AtomicUsize = AtomicUsize::new(1);

/// What a call is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Free,
    /// From this pool of the driver's, or else from the current one.
    Alloc(Option<usize>),
}

/// All that a stream-ordered call needs to know.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub gpu: &'static Gpu,
    /// For an allocation that we serve.
    pub usage: Option<&'static Usage>,
    /// It lives until its stream is destroyed, and no call on a stream may overlap that.
    queue: Option<NonNull<Queue>>,
    stream: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Key {
    generation: usize,
    stream: usize,
    /// For a default stream.
    context: usize,
    purpose: Purpose,
}

/// What a handle means in a call whose name ends with `_ptsz`.
#[inline]
pub(crate) fn per_thread(stream: usize) -> usize {
    if stream == 0 { PER_THREAD } else { stream }
}

pub(crate) fn forget_routes() {
    GENERATION.fetch_add(1, Ordering::Release);
}

pub(crate) fn created(stream: usize) {
    // Otherwise a library that we do not see could capture it.
    if is_preloaded() {
        lock(&STREAMS).insert(stream, None);
    }
}

pub(crate) unsafe fn destroy(stream: usize) -> Outcome {
    let queue = lock(&STREAMS).remove(&stream).flatten();
    if queue.is_some() {
        forget_routes();
    }
    // Its last event is recorded now.
    drop(queue);
    captures::destroying(stream, || driver::cuStreamDestroy_v2(stream))
}

/// Lets go of the queues of a device that is about to be reset.
pub(crate) fn forget_all(gpu: &Gpu) {
    let is_its =
        |queue: &Option<Box<Queue>>| queue.as_ref().is_some_and(|it| *it.device() == gpu.device);
    let gone: Vec<_> = lock(&STREAMS).extract_if(.., |_, queue| is_its(queue)).collect();
    forget_routes();
    drop(gone);
}

impl Route {
    /// `None` if the pool cannot work on `stream`, which is not capturing.
    #[inline]
    pub unsafe fn find(stream: usize, purpose: Purpose) -> Outcome<Option<Self>> {
        thread_local! {
            static KNOWN: [Cell<Option<(Key, Route)>>; REMEMBERED] =
                const { [const { Cell::new(None) }; REMEMBERED] };
        }
        let is_default = stream <= PER_THREAD;
        let context = if is_default { ask(|to| driver::cuCtxGetCurrent(to))? } else { 0 };
        let key = Key { generation: GENERATION.load(Ordering::Acquire), stream, context, purpose };
        // Multiplying by the golden ratio spreads aligned handles over the places.
        let hash = stream.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (usize::BITS - REMEMBERED.ilog2());
        KNOWN.with(|known| {
            let place = &known[hash ^ usize::from(purpose == Purpose::Free)];
            if let Some((_, route)) = place.get().filter(|(known, _)| *known == key) {
                return Ok(Some(route));
            }
            let route = Self::work_out(stream, purpose)?;
            // The handle of a stream whose end we do not see may come back on another device.
            if let Some(route) = route.filter(|route| is_default || route.queue.is_some()) {
                place.set(Some((key, route)));
            }
            Ok(route)
        })
    }

    #[cold]
    unsafe fn work_out(stream: usize, purpose: Purpose) -> Outcome<Option<Self>> {
        let context = driver::context_of(stream)?;
        let gpu = Gpu::of(context)?;
        // A green context shares the primary one's memory, but has default streams of its own, and
        // can take its other streams with it when it goes.
        let is_green = ask(|to| driver::cuStreamGetCtx(stream, to)) != Ok(context);
        if context != gpu.primary || is_green && stream <= PER_THREAD {
            say_once!(
                "stream-ordered calls outside the primary context use the driver's pool, or wait"
            );
            return Ok(None);
        }
        let queue = match stream {
            ..PER_THREAD => Some(NonNull::from(&gpu.legacy)),
            _ if is_green => None,
            _ => Self::queue(gpu, stream)?,
        };
        let usage = match purpose {
            Purpose::Alloc(pool) => mempools::usage(gpu, pool),
            Purpose::Free => None,
        };
        Ok(Some(Self { gpu, usage, queue, stream }))
    }

    unsafe fn queue(gpu: &Gpu, stream: usize) -> Outcome<Option<NonNull<Queue>>> {
        let mut streams = lock(&STREAMS);
        let Some(slot) = streams.get_mut(&stream) else { return Ok(None) };
        if slot.is_none() {
            let queue =
                gpu.device.wrap_queue(RawQueue(stream), Ownership::Borrowed, QueueOptions::new());
            *slot = Some(Box::new(queue.map_err(status_of)?));
        }
        Ok(slot.as_deref().map(NonNull::from))
    }

    #[inline]
    pub unsafe fn on(&self) -> On<'_> {
        match self.queue {
            Some(queue) => On::queue(queue.as_ref()),
            None => On::bare(&self.gpu.device, RawQueue(self.stream)),
        }
    }
}
