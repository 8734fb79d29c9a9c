//! Immediate command lists, and the commands on them.

use std::collections::BTreeSet;

use streampool_level_zero::internal::sys::*;
use streampool_pool::backend::{Driver, RawQueue};
use streampool_pool::{Destination, DevicePtr, MemoryKind, Order};

use super::devices::{COMPUTE_GROUP, ENGINES, handle};
use super::events::Source;
use super::{Failure, Outcome, Rig, State, plain};

pub(super) struct List {
    pub context: ze_context_handle_t,
    pub device: usize,
    engine: u32,
    flags: u32,
    /// The commands that the host cannot know to have finished.
    pub unseen: BTreeSet<usize>,
    appending: bool,
}

impl List {
    pub fn see_all_to(&mut self, command: usize) {
        self.unseen = self.unseen.split_off(&(command + 1));
    }
}

impl State {
    fn list(&mut self, list: ze_command_list_handle_t) -> Outcome<&mut List> {
        Ok(self.lists.get_mut(&list).ok_or("no such command list")?)
    }
}

/// A command that is being appended.
struct Command<'a> {
    state: &'a mut State,
    driver: &'a dyn Driver,
    queue: RawQueue,
    context: ze_context_handle_t,
    device: usize,
    number: usize,
}

impl Command<'_> {
    /// The kind of the driver's memory in a range, which the device must be able to reach.
    fn reach(&self, ptr: *const void, size: usize) -> Outcome<Option<MemoryKind>> {
        require!(size > 0, "an empty range");
        self.state.reach(self.context, self.device, ptr.addr(), size)
    }
}

impl Rig {
    fn append(
        &self,
        handle: ze_command_list_handle_t,
        append: impl FnOnce(&mut Command) -> Outcome,
    ) -> Outcome {
        let overlapped = std::mem::replace(&mut self.state.lock().list(handle)?.appending, true);
        require!(!overlapped, "two threads appended to one list at once");
        // Gives another thread the chance to.
        std::thread::yield_now();
        let state = &mut *self.state.lock();
        let (number, list) = (state.new_handle(), state.list(handle)?);
        list.appending = false;
        let (context, device, engine) = (list.context, list.device, list.engine);
        let (driver, queue) = (&*self.device(device), RawQueue(handle.0));
        let last = state.engines.insert((device, engine), handle);
        if let Some(last) =
            last.filter(|last| self.config.engines_stall && state.lists.contains_key(last))
        {
            let end = driver.create_event()?;
            // SAFETY: the simulator checks handles.
            unsafe {
                driver.record(end, RawQueue(last.0)).and(driver.wait(queue, end))?;
                driver.destroy_event(end)?;
            }
        }
        append(&mut Command { state, driver, queue, context, device, number })?;
        state.list(handle)?.unseen.insert(number);
        Ok(())
    }
}

fn no_events(signal: ze_event_handle_t, waits: u32) -> Outcome {
    require!(signal.0 == 0 && waits == 0, "the test driver has events only on barriers");
    Ok(())
}

entry_points! {
    rig;

    fn zeCommandListCreateImmediate(
        context: ze_context_handle_t, device: ze_device_handle_t,
        desc: *const ze_command_queue_desc_t, out: *mut ze_command_list_handle_t,
    ) {
        let (mut state, device, desc) = (rig.enter(context)?, rig.ordinal(device)?, *desc);
        plain(desc.stype, desc.pNext, ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC)?;
        require!(desc.ordinal == COMPUTE_GROUP && desc.index < ENGINES, "not a compute engine");
        require!(desc.mode == ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS, "appends might block");
        let in_order = desc.flags & ZE_COMMAND_QUEUE_FLAG_IN_ORDER != 0;
        let order = if in_order { Order::InOrder } else { Order::OutOfOrder };
        *out = ze_command_list_handle_t(rig.device(device).create_queue(order)?.0);
        let unseen = BTreeSet::new();
        let (engine, flags) = (desc.index, desc.flags);
        state.lists.insert(*out, List { context, device, engine, flags, unseen, appending: false });
        Ok(())
    }

    fn zeCommandListDestroy(handle: ze_command_list_handle_t) {
        let mut state = rig.state.lock();
        let list = state.list(handle)?;
        require!(list.unseen.is_empty() && !list.appending, "the list may still have work");
        rig.device(list.device).destroy_queue(RawQueue(handle.0))?;
        state.lists.remove(&handle);
        Ok(())
    }

    fn zeCommandListGetContextHandle(list: ze_command_list_handle_t, out: *mut ze_context_handle_t) {
        *out = rig.state.lock().list(list)?.context;
        Ok(())
    }

    fn zeCommandListGetDeviceHandle(list: ze_command_list_handle_t, out: *mut ze_device_handle_t) {
        *out = handle(rig.state.lock().list(list)?.device);
        Ok(())
    }

    fn zeCommandListIsImmediate(list: ze_command_list_handle_t, out: *mut u8) {
        rig.state.lock().list(list)?;
        *out = 1;
        Ok(())
    }

    fn zeCommandListImmediateGetFlags(list: ze_command_list_handle_t, out: *mut u32) {
        rig.since_1_10()?;
        *out = rig.state.lock().list(list)?.flags;
        Ok(())
    }

    fn zeCommandListAppendBarrier(
        list: ze_command_list_handle_t, signal: ze_event_handle_t, count: u32,
        waits: *mut ze_event_handle_t,
    ) {
        rig.append(list, |Command { state, driver, queue, device, number, .. }| {
            for at in 0..count as usize {
                let event = state.event_for(list, *waits.add(at))?;
                match event.source {
                    Some(source) => driver.wait(*queue, source.event)?,
                    None if event.signalled_by_host => {}
                    None if event.counter => return Err("no list counts for the event".into()),
                    None => event.holds.push(rig.sim.hold(*queue)),
                }
                event.commands.push((list, *number));
            }
            if signal.0 == 0 {
                return Ok(());
            }
            let in_order = state.list(list)?.flags & ZE_COMMAND_QUEUE_FLAG_IN_ORDER != 0;
            let signal = state.event_for(list, signal)?;
            require!(signal.source.is_none() && !signal.signalled_by_host, "the event was not reset");
            let event = driver.create_event()?;
            if let Err(error) = driver.record(event, *queue) {
                driver.destroy_event(event)?;
                return Err(error.into());
            }
            signal.counter |= in_order;
            let follows_all = in_order || count == 0;
            signal.source = Some(Source { device: *device, event, list, command: *number, follows_all });
            signal.commands.push((list, *number));
            Ok(())
        })
    }

    fn zeCommandListAppendMemoryFill(
        list: ze_command_list_handle_t, dst: *mut void, pattern: *const u8, pattern_size: usize,
        size: usize, signal: ze_event_handle_t, count: u32, _waits: *mut ze_event_handle_t,
    ) {
        no_events(signal, count)?;
        require!(pattern_size == 1, "the pattern is larger than the engine allows");
        rig.append(list, |command| {
            command.reach(dst, size)?.ok_or("a fill outside the driver's memory")?;
            Ok(command.driver.fill(command.queue, DevicePtr::from_ptr(dst), *pattern, size)?)
        })
    }

    fn zeCommandListAppendMemoryCopy(
        list: ze_command_list_handle_t, dst: *mut void, src: *const void, size: usize,
        signal: ze_event_handle_t, count: u32, _waits: *mut ze_event_handle_t,
    ) {
        no_events(signal, count)?;
        rig.append(list, |command| {
            let (driver, queue) = (command.driver, command.queue);
            let (to, from) = (DevicePtr::from_ptr(dst), DevicePtr::from_ptr(src));
            Ok(match (command.reach(dst, size)?, command.reach(src, size)?) {
                (Some(_), Some(_)) => driver.copy(queue, to, from, size),
                (Some(_), None) => driver.upload(queue, to, src.cast(), size),
                (None, Some(_)) => driver.download(queue, dst.cast(), from, size),
                (None, None) => return Err("a copy outside the driver's memory".into()),
            }?)
        })
    }

    fn zeCommandListAppendMemAdvise(
        list: ze_command_list_handle_t, device: ze_device_handle_t, ptr: *const void, size: usize,
        advice: u32,
    ) {
        rig.append(list, |command| {
            require!(rig.ordinal(device)? == command.device, "advice about another device");
            require!(command.reach(ptr, size)? == Some(MemoryKind::Shared), "not shared memory");
            command.state.log.advice.push(advice);
            command.state.advise(ptr.addr(), advice)
        })
    }

    fn zeCommandListAppendMemoryPrefetch(
        list: ze_command_list_handle_t, ptr: *const void, size: usize,
    ) {
        rig.append(list, |command| {
            command.reach(ptr, size)?;
            let hints = command.driver.hints().expect("the simulator takes hints");
            Ok(hints.prefetch(command.queue, DevicePtr::from_ptr(ptr), size, Destination::Device)?)
        })
    }
}
