//! Immediate command lists: who may append, and when one can be destroyed.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::{Condvar, Mutex, RwLock};
use streampool_pool::Order;
use streampool_pool::backend::{DriverError, DriverResult, Fencing, QueueInfo};

use crate::context::Context;
use crate::signals::Signal;
use crate::status::{invalid, output, present};
use crate::sys::*;

type List = ze_command_list_handle_t;

/// One context's lists.
#[derive(Default)]
pub(crate) struct Lists {
    /// Those that we made and have not been told to destroy.
    own: RwLock<HashMap<List, Own>>,
    next_id: AtomicU64,
    /// Those to destroy once their last barrier fires.
    dying: Mutex<Vec<Dying>>,
    /// Those being appended to. A set needs no notice of when a user's list comes or goes.
    busy: Mutex<HashSet<List>>,
    released: Condvar,
    /// Whether the context is known to have lists that we did not make.
    foreign: AtomicBool,
}

#[derive(Clone, Copy)]
struct Own {
    id: u64,
    device: usize,
    engine: u32,
    order: Order,
}

struct Dying {
    list: List,
    device: usize,
    last: Arc<Signal>,
}

/// The sole right to append to a list.
pub(crate) struct Turn<'a> {
    lists: &'a Lists,
    list: List,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.lists.busy.lock().remove(&self.list);
        self.lists.released.notify_all();
    }
}

impl Lists {
    /// Waits until no other thread is appending to `list`.
    pub fn turn(&self, list: List) -> Turn<'_> {
        self.released.wait_while(&mut self.busy.lock(), |busy| !busy.insert(list));
        Turn { lists: self, list }
    }

    /// The number of a list that we made.
    pub fn id(&self, list: List) -> Option<u64> {
        self.own.read().get(&list).map(|own| own.id)
    }

    pub fn expect_foreign(&self) {
        self.foreign.store(true, Relaxed);
    }
}

impl Context {
    pub fn create_list(&self, device: usize, order: Order) -> DriverResult<List> {
        self.bury_lists()?;
        let hardware = &self.devices[device];
        // An engine runs its lists' commands in one line, so a wait on one list stalls the others.
        let mut own = self.lists.own.write();
        let load = |&engine: &u32| {
            own.values().filter(|it| (it.device, it.engine) == (device, engine)).count()
        };
        let engine = (0..hardware.engines).min_by_key(load).unwrap_or(0);
        let desc = ze_command_queue_desc_t {
            ordinal: hardware.compute_group,
            index: engine,
            flags: if order == Order::InOrder { ZE_COMMAND_QUEUE_FLAG_IN_ORDER } else { 0 },
            mode: ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS,
            ..Default::default()
        };
        // SAFETY: the device is one of the context's.
        let list = output(|out| unsafe {
            self.api.zeCommandListCreateImmediate(self.handle, hardware.handle, &desc, out)
        })?;
        let id = self.lists.next_id.fetch_add(1, Relaxed);
        own.insert(list, Own { id, device, engine, order });
        Ok(list)
    }

    /// Appends a barrier, as [`Signals::barrier`](crate::signals::Signals::barrier) does.
    ///
    /// # Safety
    ///
    /// `list` is a live list of the context.
    pub unsafe fn barrier(
        &self,
        list: List,
        awaited: Option<Arc<Signal>>,
    ) -> DriverResult<Arc<Signal>> {
        let _turn = self.lists.turn(list);
        // SAFETY: the list is live, and it is our turn.
        unsafe { self.signals.barrier(list, awaited) }
    }

    /// Destroys a list once its work has run: the driver must not be asked sooner.
    ///
    /// # Safety
    ///
    /// `list` is a live list of the context on `device`, and gets no more work.
    pub unsafe fn destroy_list(&self, device: usize, list: List) -> DriverResult<()> {
        // Holding `own`, so that `wait_for_lists` neither misses it nor appends after `last`.
        let mut own = self.lists.own.write();
        // SAFETY: the list is live.
        let last = unsafe { self.barrier(list, None)? };
        own.remove(&list);
        self.lists.dying.lock().push(Dying { list, device, last });
        drop(own);
        self.bury_lists()
    }

    /// Destroys the dying lists whose work has run.
    fn bury_lists(&self) -> DriverResult<()> {
        let mut dying = self.lists.dying.lock();
        for at in (0..dying.len()).rev() {
            if dying[at].last.has_fired()? {
                // SAFETY: its last command has finished, and the lock makes this the only call.
                unsafe { self.api.zeCommandListDestroy(dying[at].list)? };
                dying.swap_remove(at);
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `list` is a live list.
    pub unsafe fn describe_list(&self, list: List) -> DriverResult<QueueInfo> {
        if let Some(own) = self.lists.own.read().get(&list) {
            return Ok(QueueInfo::new(own.device, own.order, Fencing::Late));
        }
        let api = self.api;
        // SAFETY: the list is live, and these calls only read it.
        unsafe {
            if output(|out| api.zeCommandListIsImmediate(list, out))? == 0 {
                return Err(invalid("zeCommandListIsImmediate", "the list is not immediate"));
            }
            if output(|out| api.zeCommandListGetContextHandle(list, out))? != self.handle {
                let why = "the list belongs to another context; wrap that with `platform_in`";
                return Err(invalid("zeCommandListGetContextHandle", why));
            }
            let device = output(|out| api.zeCommandListGetDeviceHandle(list, out))?;
            let device = self.ordinal(device).ok_or_else(|| {
                invalid("zeCommandListGetDeviceHandle", "the list's device is not in the platform")
            })?;
            // Before version 1.17 the driver cannot tell, and out of order is the safe guess.
            let mut flags = 0;
            present(api.zeCommandListImmediateGetFlags(list, &raw mut flags))?;
            let in_order = flags & ZE_COMMAND_QUEUE_FLAG_IN_ORDER != 0;
            let order = if in_order { Order::InOrder } else { Order::OutOfOrder };
            self.lists.expect_foreign();
            Ok(QueueInfo::new(device, order, Fencing::InCall))
        }
    }

    /// Blocks until all work on a device has finished.
    pub fn synchronize(&self, device: usize) -> DriverResult<()> {
        // SAFETY: the device is live.
        if !present(unsafe { self.api.zeDeviceSynchronize(self.devices[device].handle) })? {
            if self.lists.foreign.load(Relaxed) {
                return Err(DriverError::unsupported(
                    "zeDeviceSynchronize",
                    "drivers before Level Zero 1.14 cannot wait for command lists that streampool \
                     did not make; name a queue instead",
                ));
            }
            self.wait_for_lists(device)?;
        }
        self.bury_lists()?;
        self.signals.sweep()
    }

    /// Waits for the lists that we made or are to destroy. A barrier does it, because
    /// `zeCommandListHostSynchronize` would have to keep other threads from appending meanwhile.
    fn wait_for_lists(&self, device: usize) -> DriverResult<()> {
        let mut signals = Vec::new();
        {
            let own = self.lists.own.read();
            for (&list, _) in own.iter().filter(|(_, own)| own.device == device) {
                // SAFETY: the list cannot be destroyed while we hold `own`.
                signals.push(unsafe { self.barrier(list, None)? });
            }
            let dying = self.lists.dying.lock();
            signals.extend(dying.iter().filter(|d| d.device == device).map(|d| d.last.clone()));
        }
        signals.iter().try_for_each(|signal| signal.synchronize())
    }

    /// Waits for the dying lists, and destroys them.
    pub fn close_lists(&self) -> DriverResult<()> {
        self.lists.dying.lock().iter().try_for_each(|dying| dying.last.synchronize())?;
        self.bury_lists()
    }
}
