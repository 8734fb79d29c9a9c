//! The way of an allocation and of a free: the fast path, then the one for bare streams, and then
//! the general path, which resolves the queue and is open to the debugging modes.

use super::event::Event;
use super::on::On;
use super::queue::Queue;
use crate::base::{DevicePtr, Error, Result, is_diverted};
use crate::pool::{Core, Request};
use crate::space::SpaceId;

/// The fast path takes its lane's lock, and makes no driver call or heap allocation.
#[inline(always)]
pub(super) fn alloc(core: &Core, on: On, request: Request) -> Result<DevicePtr> {
    let Some(queue) = on.direct(&core.link).filter(|_| request.is_plain(core.unit())) else {
        return alloc_indirect(core, on, request);
    };
    match core.take_ready(core.lane(queue.home()).open(), core.shape(request.size)) {
        Some(ptr) => Ok(ptr),
        None => alloc_missed(core, queue, request.size),
    }
}

#[inline(always)]
pub(super) fn free(core: &Core, on: On, ptr: DevicePtr) -> Result<()> {
    match on.direct(&core.link) {
        Some(queue) if core.free_at_home(queue.home(), ptr) => Ok(()),
        _ => free_indirect(core, on, ptr),
    }
}

#[cold]
fn alloc_missed(core: &Core, queue: &Queue, size: usize) -> Result<DevicePtr> {
    core.enter(|| {
        let (site, shape) = (queue.site()?, core.shape(size));
        match site.is_capturing() {
            true => core.alloc_at(&site, Request::new(size), shape),
            false => core.miss(&site, shape, core.unit(), SpaceId::MAIN),
        }
    })
}

#[inline(never)]
fn alloc_indirect(core: &Core, on: On, request: Request) -> Result<DevicePtr> {
    let bare = on.bare_on(&core.link).and_then(|(raw, guest)| core.alloc_bare(raw, guest, request));
    bare.map_or_else(|| alloc_general(core, on, request), Ok)
}

#[inline(never)]
fn alloc_general(core: &Core, on: On, request: Request) -> Result<DevicePtr> {
    core.enter(|| {
        check_request(core, on, request)?;
        if request.size == 0 {
            return Ok(DevicePtr::NULL);
        }
        let site = on.site(&core.timelines, &core.link)?;
        match is_diverted() {
            true => core.alloc_watched(&site, request),
            false => core.alloc_at(&site, request, core.shape(request.size)),
        }
    })
}

/// Checks a request against its queue, before anything is changed.
pub(super) fn check_request(core: &Core, on: On, request: Request) -> Result<()> {
    request.check()?;
    on.device().map_or(Ok(()), |device| core.link.check_device(device.link()))
}

#[inline(never)]
fn free_indirect(core: &Core, on: On, ptr: DevicePtr) -> Result<()> {
    if ptr.is_null() || on.direct(&core.link).is_some_and(|it| core.free_away(it.home(), ptr)) {
        return Ok(());
    }
    let bare = on.bare_on(&core.link).and_then(|(raw, guest)| core.free_bare(raw, guest, ptr));
    bare.unwrap_or_else(|| free_refused(core, on, ptr)).or_else(Error::unless_after_the_end)
}

/// Frees a block that the fast paths have refused, perhaps only for its attribution.
#[inline(never)]
fn free_refused(core: &Core, on: On, ptr: DevicePtr) -> Result<()> {
    match on.direct(&core.link).is_some_and(|queue| core.drop_attribution(queue.home(), ptr)) {
        true => free(core, on, ptr),
        false => free_general(core, Some(on), ptr),
    }
}

/// With no `on`, no work can touch the block, unless through a graph or a declared use.
#[inline(never)]
pub(super) fn free_general(core: &Core, on: Option<On>, ptr: DevicePtr) -> Result<()> {
    core.enter(|| {
        let site = on.map(|on| on.site(&core.timelines, &core.link)).transpose()?;
        match &site {
            _ if is_diverted() => core.free_watched(site.as_ref(), ptr),
            Some(site) => core.free_at(site, ptr),
            None => core.free_unused(ptr),
        }?;
        core.reap_if_closed();
        Ok(())
    })
}

/// Frees a block after `wait`, and returns an event for that point of the queue.
pub(super) fn free_after(core: &Core, on: On, ptr: DevicePtr, wait: &[Event]) -> Result<Event> {
    if !ptr.is_null() {
        core.enter(|| Ok(core.locate_start(ptr, None).map(drop)?))?;
    }
    on.wait_for_all(&core.link, wait)?;
    // Recorded first, so that on any error the block is still live.
    let event = on.record()?;
    free(core, on, ptr).map(|()| event)
}

/// Makes the block's free also wait for work on `on`: up to the free, or only up to now.
pub(super) fn record_use(core: &Core, on: On, ptr: DevicePtr, until_free: bool) -> Result<()> {
    if ptr.is_null() {
        return Ok(());
    }
    core.enter(|| {
        let site = on.site(&core.timelines, &core.link)?;
        let base = core.declare_use(&site, ptr, until_free)?;
        if is_diverted() {
            core.use_watched(&site, base);
        }
        Ok(())
    })
}

/// Reports a free on `on` that failed with no caller to try again.
#[cold]
pub(super) fn abandon(core: &Core, on: On, ptr: DevicePtr, error: Error) {
    core.enter_drop(|| {
        core.abandon(on.device().map(|device| &**device.link()), ptr, error);
        Ok(())
    });
}
