//! Level Zero's events, recycled.
//!
//! Such an event fires once, and may be reset or destroyed only when no command refers to it. So
//! each record takes a fresh one, a [`Signal`], which goes back when it has fired and nobody holds
//! it. A wait fires a signal of its own, which holds the one waited for until the wait is over.
//!
//! On some cards Intel's driver turns an event that an in-order list fires into a counter of that
//! list's, which the host can then never fire. So the host has events of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossbeam_queue::SegQueue;
use parking_lot::Mutex;
use streampool_pool::backend::DriverResult;

use crate::status::{log_failure, output};
use crate::sys::*;

const EVENTS_PER_POOL: u32 = 256;

/// An event that will fire, or has.
pub(crate) struct Signal {
    api: &'static Api,
    pub event: ze_event_handle_t,
    origin: Origin,
    /// What the command that fires this one waits for.
    awaited: Option<Arc<Signal>>,
    dropped: Arc<SegQueue<Retired>>,
}

/// Who fires one of our events, for all of its life.
#[derive(Clone, Copy)]
enum Firer {
    List,
    Host,
}

enum Origin {
    Pooled(Firer),
    Imported { owned: AtomicBool },
}

/// An event that nobody holds, but that may not have fired yet.
struct Retired {
    event: ze_event_handle_t,
    awaited: Option<Arc<Signal>>,
    /// None for an imported one.
    firer: Option<Firer>,
}

impl Signal {
    pub fn has_fired(&self) -> DriverResult<bool> {
        // SAFETY: the event lives as long as the signal.
        unsafe { has_fired(self.api, self.event) }
    }

    /// Blocks until the signal fires.
    pub fn synchronize(&self) -> DriverResult<()> {
        // SAFETY: the event lives as long as the signal.
        unsafe { self.api.zeEventHostSynchronize(self.event, u64::MAX) }
    }

    /// Makes an imported event ours to destroy.
    pub fn adopt(&self) {
        if let Origin::Imported { owned } = &self.origin {
            owned.store(true, Relaxed);
        }
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        let firer = match &self.origin {
            Origin::Pooled(firer) => Some(*firer),
            Origin::Imported { owned } if owned.load(Relaxed) => None,
            Origin::Imported { .. } => return,
        };
        self.dropped.push(Retired { event: self.event, awaited: self.awaited.take(), firer });
    }
}

unsafe fn has_fired(api: &Api, event: ze_event_handle_t) -> DriverResult<bool> {
    // SAFETY: the caller's event is live.
    match unsafe { api.zeEventQueryStatus(event) } {
        Ok(()) => Ok(true),
        Err(error) if error.code == i64::from(ZE_RESULT_NOT_READY) => Ok(false),
        Err(error) => Err(error),
    }
}

/// One context's events.
pub(crate) struct Signals {
    api: &'static Api,
    context: ze_context_handle_t,
    devices: Vec<ze_device_handle_t>,
    dropped: Arc<SegQueue<Retired>>,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    pools: Vec<ze_event_pool_handle_t>,
    /// Places not yet used in the last pool.
    room: u32,
    /// Events that are reset and unused, by their [`Firer`].
    idle: [Vec<ze_event_handle_t>; 2],
    /// Retired events that had not fired at the last sweep.
    unfired: Vec<Retired>,
}

impl Signals {
    /// # Safety
    ///
    /// The context has these devices, and lives until [`close`](Self::close).
    pub unsafe fn new(
        api: &'static Api,
        context: ze_context_handle_t,
        devices: Vec<ze_device_handle_t>,
    ) -> Self {
        Self { api, context, devices, dropped: Arc::default(), stock: Mutex::default() }
    }

    /// Appends a barrier that follows `awaited`, or else all the list's work, and fires the result.
    ///
    /// # Safety
    ///
    /// `list` is a live list of the context, and nobody else is appending to it.
    pub unsafe fn barrier(
        &self,
        list: ze_command_list_handle_t,
        awaited: Option<Arc<Signal>>,
    ) -> DriverResult<Arc<Signal>> {
        let event = self.take(Firer::List)?;
        let mut wait = awaited.as_ref().map(|signal| signal.event);
        let (count, waits) = wait.as_mut().map_or((0, std::ptr::null_mut()), |e| (1, &raw mut *e));
        // SAFETY: the list is the caller's, `event` is reset, and the signal keeps `awaited` alive.
        match unsafe { self.api.zeCommandListAppendBarrier(list, event, count, waits) } {
            Ok(()) => Ok(self.signal(event, Origin::Pooled(Firer::List), awaited)),
            Err(error) => {
                self.stock.lock().idle[Firer::List as usize].push(event);
                Err(error)
            }
        }
    }

    /// A signal that the caller fires from the host.
    pub fn for_host(&self) -> DriverResult<Arc<Signal>> {
        Ok(self.signal(self.take(Firer::Host)?, Origin::Pooled(Firer::Host), None))
    }

    /// # Safety
    ///
    /// `event` is a host-visible event of the context, and outlives every use of the signal.
    pub unsafe fn import(&self, event: ze_event_handle_t) -> Arc<Signal> {
        self.signal(event, Origin::Imported { owned: AtomicBool::new(false) }, None)
    }

    fn signal(
        &self,
        event: ze_event_handle_t,
        origin: Origin,
        awaited: Option<Arc<Signal>>,
    ) -> Arc<Signal> {
        Arc::new(Signal { api: self.api, event, origin, awaited, dropped: self.dropped.clone() })
    }

    fn take(&self, firer: Firer) -> DriverResult<ze_event_handle_t> {
        let mut stock = self.stock.lock();
        if stock.idle[firer as usize].is_empty() && self.is_due(&stock) {
            self.sweep_stock(&mut stock)?;
        }
        stock.idle[firer as usize].pop().map_or_else(|| self.create(&mut stock), Ok)
    }

    /// Sweeping only once the retired have doubled keeps the queries per record constant, and the
    /// number of events within twice the most that were in use.
    fn is_due(&self, stock: &Stock) -> bool {
        self.dropped.len() >= stock.unfired.len()
    }

    fn create(&self, stock: &mut Stock) -> DriverResult<ze_event_handle_t> {
        if stock.room == 0 {
            let desc = ze_event_pool_desc_t {
                flags: ZE_EVENT_POOL_FLAG_HOST_VISIBLE,
                count: EVENTS_PER_POOL,
                ..Default::default()
            };
            let (count, devices) = (self.devices.len() as u32, self.devices.as_ptr().cast_mut());
            // SAFETY: the context is live, and the driver only reads the devices.
            stock.pools.push(output(|out| unsafe {
                self.api.zeEventPoolCreate(self.context, &desc, count, devices, out)
            })?);
            stock.room = EVENTS_PER_POOL;
        }
        // The widest scope: whoever sees the event may go on to touch the memory, the host included.
        let desc = ze_event_desc_t {
            index: EVENTS_PER_POOL - stock.room,
            signal: ZE_EVENT_SCOPE_FLAG_HOST,
            wait: ZE_EVENT_SCOPE_FLAG_HOST,
            ..Default::default()
        };
        let pool = stock.pools[stock.pools.len() - 1];
        // SAFETY: the index is unused, and the lock keeps other threads off the pool.
        let event = output(|out| unsafe { self.api.zeEventCreate(pool, &desc, out) })?;
        stock.room -= 1;
        Ok(event)
    }

    /// Takes back every retired event that has fired.
    pub fn sweep(&self) -> DriverResult<()> {
        self.sweep_stock(&mut self.stock.lock())
    }

    pub fn sweep_if_due(&self) -> DriverResult<()> {
        let mut stock = self.stock.lock();
        if self.is_due(&stock) { self.sweep_stock(&mut stock) } else { Ok(()) }
    }

    fn sweep_stock(&self, stock: &mut Stock) -> DriverResult<()> {
        let mut at = 0;
        loop {
            // Taking back a wait's event can retire the one it waited for.
            stock.unfired.extend(std::iter::from_fn(|| self.dropped.pop()));
            let Some(&Retired { event, firer, .. }) = stock.unfired.get(at) else { return Ok(()) };
            // SAFETY: a retired event is live. Once it has fired no command refers to it, as a wait
            // would still hold its signal.
            unsafe {
                if !has_fired(self.api, event)? {
                    at += 1;
                    continue;
                } else if let Some(firer) = firer {
                    self.api.zeEventHostReset(event)?;
                    stock.idle[firer as usize].push(event);
                } else {
                    self.api.zeEventDestroy(event)?;
                }
            }
            drop(stock.unfired.swap_remove(at).awaited);
        }
    }

    /// Waits for every barrier, and destroys all events. No signal may be left.
    pub fn close(&self) -> DriverResult<()> {
        let mut stock = self.stock.lock();
        loop {
            self.sweep_stock(&mut stock)?;
            let Some(retired) = stock.unfired.iter().find(|retired| retired.firer.is_some()) else {
                break;
            };
            // SAFETY: a retired event is live.
            unsafe { self.api.zeEventHostSynchronize(retired.event, u64::MAX)? };
        }
        let Stock { pools, idle, unfired, .. } = std::mem::take(&mut *stock);
        // What is left is imported, and might never fire.
        for event in unfired.iter().map(|retired| retired.event).chain(idle.concat()) {
            // SAFETY: all our commands have finished.
            log_failure(unsafe { self.api.zeEventDestroy(event) });
        }
        // SAFETY: their events are gone.
        pools.into_iter().try_for_each(|pool| unsafe { self.api.zeEventPoolDestroy(pool) })
    }
}
