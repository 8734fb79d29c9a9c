//! Captures, hints and native handles.

use streampool_pool::backend::{
    Captures, DriverResult, ForeignBlock, Hints, Lack, Natives, RawEvent, RawQueue,
};
use streampool_pool::{Advice, Destination, DevicePtr, MemoryKind};

use crate::ViolationKind::{BadCall, DeadHandle};
use crate::contents::clip;
use crate::memory::Spans;
use crate::work::{Task, Work};
use crate::world::World;
use crate::{Call, SimDriver};

// SAFETY: capture ids come from a counter, and callbacks wait for their graph's last replay.
unsafe impl Captures for SimDriver {
    unsafe fn capture_id(&self, queue: RawQueue) -> DriverResult<Option<u64>> {
        let mut world = self.enter(Call::CaptureId)?;
        let queue = world.resolve(self.ordinal, queue)?;
        Ok(world.capture_on(queue))
    }

    unsafe fn on_graph_gone(
        &self,
        queue: RawQueue,
        gone: Box<dyn FnOnce() + Send>,
    ) -> DriverResult<()> {
        let mut world = self.enter(Call::OnGraphGone)?;
        let queue = world.resolve(self.ordinal, queue)?;
        let Some(capture) = world.capture_on(queue) else {
            return world.refuse(BadCall, "the queue is not capturing");
        };
        world.capture(capture).graph.on_gone.push(gone);
        Ok(())
    }
}

/// What one flag leaves in force, or `None` if CUDA has no such advice.
fn advised(old: Advice, flag: Advice) -> Option<Advice> {
    let preferred = Advice::SET_PREFERRED_LOCATION | Advice::SET_PREFERRED_LOCATION_HOST;
    Some(match flag {
        Advice::SET_READ_MOSTLY | Advice::SET_ACCESSED_BY_DEVICE | Advice::SET_ACCESSED_BY_HOST => {
            old | flag
        }
        Advice::SET_PREFERRED_LOCATION | Advice::SET_PREFERRED_LOCATION_HOST => {
            (old - preferred) | flag
        }
        Advice::CLEAR_PREFERRED_LOCATION | Advice::CLEAR_PREFERRED_LOCATION_HOST => old - preferred,
        Advice::CLEAR_READ_MOSTLY => old - Advice::SET_READ_MOSTLY,
        Advice::CLEAR_ACCESSED_BY_DEVICE => old - Advice::SET_ACCESSED_BY_DEVICE,
        Advice::CLEAR_ACCESSED_BY_HOST => old - Advice::SET_ACCESSED_BY_HOST,
        _ => return None,
    })
}

fn shared_spans(world: &mut World, ptr: DevicePtr, len: usize) -> DriverResult<Spans> {
    let spans = world.translate(ptr, len, None)?;
    let kind = |addr| world.memory.region_at(addr).map(|(_, region)| region.kind);
    if len == 0 || spans.iter().any(|span| kind(span.addr) != Some(MemoryKind::Shared)) {
        return world.refuse(BadCall, format!("{len} bytes at {ptr} are not shared memory"));
    }
    Ok(spans)
}

// SAFETY: hints change no contents.
unsafe impl Hints for SimDriver {
    fn lacks_advice(&self, flag: Advice) -> Option<Lack> {
        advised(Advice::empty(), flag).is_none().then_some(Lack::Backend)
    }

    unsafe fn advise(
        &self,
        queue: RawQueue,
        ptr: DevicePtr,
        len: usize,
        flag: Advice,
    ) -> DriverResult<()> {
        let mut world = self.enter(Call::Advise)?;
        world.resolve_own(self.ordinal, queue)?;
        let spans = shared_spans(&mut world, ptr, len)?;
        let Some(fresh) = advised(Advice::empty(), flag) else {
            return world.refuse(BadCall, format!("the device lacks {flag:?}"));
        };
        let advice = &mut world.memory.advice;
        for span in spans {
            let old = advice.overlapping(&span.physical);
            let old: Vec<_> = old.map(|(range, old)| (clip(range, &span.physical), *old)).collect();
            advice.insert(span.physical, fresh);
            advice.extend(
                old.into_iter().filter_map(|(range, old)| Some((range, advised(old, flag)?))),
            );
        }
        Ok(())
    }

    fn lacks_prefetch(&self, _to: Destination) -> Option<Lack> {
        None
    }

    unsafe fn prefetch(
        &self,
        queue: RawQueue,
        ptr: DevicePtr,
        len: usize,
        _to: Destination,
    ) -> DriverResult<()> {
        let mut world = self.enter(Call::Prefetch)?;
        let queue = world.resolve_own(self.ordinal, queue)?;
        shared_spans(&mut world, ptr, len)?;
        world.submit(queue, Work { ptr, len, task: Task::Prefetch })
    }
}

// SAFETY: every answer is read from the simulator's own tables.
unsafe impl Natives for SimDriver {
    fn device(&self) -> usize {
        self.ordinal
    }

    fn context(&self) -> DriverResult<usize> {
        self.enter(Call::Context).map(|_| 0xC000 + 16 * self.ordinal)
    }

    unsafe fn export_event(&self, event: RawEvent) -> DriverResult<usize> {
        let mut world = self.enter(Call::ExportEvent)?;
        world.event(event)?;
        Ok(world.events.imports.get(&event.0).copied().unwrap_or(event.0))
    }

    unsafe fn import_event(&self, native: usize) -> DriverResult<RawEvent> {
        let mut world = self.enter(Call::ImportEvent)?;
        world.event(RawEvent(native))?;
        let handle = world.new_event_handle();
        world.events.imports.insert(handle, native);
        Ok(RawEvent(handle))
    }

    unsafe fn drop_imported_event(&self, event: RawEvent, owned: bool) -> DriverResult<()> {
        let mut world = self.enter(Call::DropImportedEvent)?;
        match world.events.imports.remove(&event.0) {
            Some(native) if !owned || world.events.all.remove(&native).is_some() => Ok(()),
            _ => world.refuse(DeadHandle, format!("there is no imported event {:#x}", event.0)),
        }
    }

    fn query(&self, ptr: DevicePtr) -> DriverResult<Option<ForeignBlock>> {
        let world = self.enter(Call::Query)?;
        Ok(world.memory.region_at(ptr.addr()).map(|(base, region)| {
            ForeignBlock::new(DevicePtr::new(base), region.size, region.kind, region.device)
        }))
    }

    unsafe fn free(&self, block: ForeignBlock) -> DriverResult<()> {
        let mut world = self.enter(Call::Free)?;
        world.forbid_by_mode(self.ordinal)?;
        self.drain(world)?.free_slab(block.base, block.size)
    }
}
