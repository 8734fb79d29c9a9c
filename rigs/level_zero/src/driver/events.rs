//! Events, which fire once and must outlast the commands that name them.

use streampool_level_zero::internal::sys::*;
use streampool_pool::backend::RawEvent;
use streampool_sim::Hold;

use super::{Failure, Outcome, Rig, State, plain};

pub(super) struct EventPool {
    pub context: ze_context_handle_t,
    devices: Vec<usize>,
    taken: Vec<bool>,
}

#[derive(Default)]
pub(super) struct Event {
    pool: ze_event_pool_handle_t,
    index: usize,
    /// The command that fires it, since the last reset.
    pub source: Option<Source>,
    /// Each command that names it, and that command's list.
    pub commands: Vec<(ze_command_list_handle_t, usize)>,
    /// The lists that wait for the host to signal it.
    pub holds: Vec<Hold>,
    pub signalled_by_host: bool,
    /// Whether an in-order list has ever fired it. On Max and Battlemage cards, Intel's driver then
    /// makes it a counter of the list's, which a reset does not undo.
    pub counter: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Source {
    pub device: usize,
    pub event: RawEvent,
    pub list: ze_command_list_handle_t,
    pub command: usize,
    /// Whether the command follows all earlier ones on its list.
    pub follows_all: bool,
}

impl State {
    fn event(&mut self, event: ze_event_handle_t) -> Outcome<&mut Event> {
        Ok(self.events.get_mut(&event).ok_or("no such event")?)
    }

    /// An event that a command on `list` may name.
    pub(super) fn event_for(
        &mut self,
        list: ze_command_list_handle_t,
        event: ze_event_handle_t,
    ) -> Outcome<&mut Event> {
        let pool = self.event(event)?.pool;
        let (pool, list) = (&self.pools[&pool], &self.lists[&list]);
        require!(pool.context == list.context, "the event is of another context");
        require!(pool.devices.contains(&list.device), "the device cannot see the event");
        self.event(event)
    }

    /// Notes that the host has seen an event fire.
    fn see(&mut self, source: Source) {
        match self.lists.get_mut(&source.list) {
            Some(list) if source.follows_all => list.see_all_to(source.command),
            Some(list) => drop(list.unseen.remove(&source.command)),
            None => {}
        }
    }
}

impl Rig {
    /// Resets an event, which is allowed only once the host knows that no command needs it.
    unsafe fn reset(&self, state: &mut State, event: ze_event_handle_t) -> Outcome {
        for (list, command) in state.event(event)?.commands.clone() {
            let unseen = state.lists.get(&list).is_some_and(|list| list.unseen.contains(&command));
            require!(!unseen, "a command may still signal the event or wait for it");
        }
        let event = state.event(event)?;
        if let Some(source) = event.source {
            self.device(source.device).destroy_event(source.event)?;
        }
        (event.source, event.commands, event.signalled_by_host) = (None, Vec::new(), false);
        Ok(())
    }
}

entry_points! {
    rig;

    fn zeEventPoolCreate(
        context: ze_context_handle_t, desc: *const ze_event_pool_desc_t, count: u32,
        devices: *mut ze_device_handle_t, out: *mut ze_event_pool_handle_t,
    ) {
        let (mut state, desc) = (rig.enter(context)?, *desc);
        plain(desc.stype, desc.pNext, ZE_STRUCTURE_TYPE_EVENT_POOL_DESC)?;
        require!(desc.flags == ZE_EVENT_POOL_FLAG_HOST_VISIBLE, "the host cannot see the events");
        let devices = match count as usize {
            0 => (0..rig.config.devices).collect(),
            count => (0..count).map(|at| rig.ordinal(*devices.add(at))).collect::<Outcome<_>>()?,
        };
        *out = ze_event_pool_handle_t(state.new_handle());
        state.pools.insert(*out, EventPool { context, devices, taken: vec![false; desc.count as usize] });
        Ok(())
    }

    fn zeEventPoolDestroy(pool: ze_event_pool_handle_t) {
        let pool = rig.state.lock().pools.remove(&pool).ok_or("no such event pool")?;
        require!(!pool.taken.contains(&true), "the pool still has events");
        Ok(())
    }

    fn zeEventCreate(
        pool: ze_event_pool_handle_t, desc: *const ze_event_desc_t, out: *mut ze_event_handle_t,
    ) {
        let (mut state, desc, index) = (rig.state.lock(), *desc, (*desc).index as usize);
        plain(desc.stype, desc.pNext, ZE_STRUCTURE_TYPE_EVENT_DESC)?;
        let scopes = desc.signal & desc.wait;
        require!(scopes & ZE_EVENT_SCOPE_FLAG_HOST != 0, "the event leaves caches stale");
        let taken = &mut state.pools.get_mut(&pool).ok_or("no such event pool")?.taken;
        require!(taken.get(index) == Some(&false), "the index is taken or outside the pool");
        taken[index] = true;
        *out = ze_event_handle_t(state.new_handle());
        state.events.insert(*out, Event { pool, index, ..Event::default() });
        Ok(())
    }

    fn zeEventDestroy(event: ze_event_handle_t) {
        let mut state = rig.state.lock();
        rig.reset(&mut state, event)?;
        let Event { pool, index, .. } = state.events.remove(&event).ok_or("no such event")?;
        state.pools.get_mut(&pool).ok_or("no such event pool")?.taken[index] = false;
        Ok(())
    }

    fn zeEventHostReset(event: ze_event_handle_t) {
        rig.reset(&mut rig.state.lock(), event)
    }

    fn zeEventHostSignal(event: ze_event_handle_t) {
        let mut state = rig.state.lock();
        let event = state.event(event)?;
        require!(event.source.is_none(), "a command signals the event");
        require!(!event.counter, "the host cannot signal an event that has become a counter");
        event.signalled_by_host = true;
        event.holds.clear();
        Ok(())
    }

    fn zeEventQueryStatus(event: ze_event_handle_t) {
        let mut state = rig.state.lock();
        let event = state.event(event)?;
        match event.source {
            None if event.signalled_by_host => Ok(()),
            Some(source) if rig.device(source.device).is_complete(source.event)? => {
                state.see(source);
                Ok(())
            }
            _ => Err(Failure::Status(ZE_RESULT_NOT_READY)),
        }
    }

    fn zeEventHostSynchronize(event: ze_event_handle_t, timeout: u64) {
        require!(timeout == u64::MAX, "the test driver has no timeouts");
        let source = rig.state.lock().event(event)?.source.ok_or("nothing will fire the event")?;
        rig.device(source.device).synchronize_event(source.event)?;
        rig.state.lock().see(source);
        Ok(())
    }
}
