//! The driver, its devices and contexts.

use streampool_level_zero::internal::sys::*;
use streampool_pool::MemoryKind;

use super::{Failure, Outcome, Rig, plain};

const DRIVER: ze_driver_handle_t = ze_driver_handle_t(0xd000);
/// The copy engines come first, to catch a caller that assumes group 0.
pub(super) const COMPUTE_GROUP: u32 = 1;
pub(super) const ENGINES: u32 = 4;

pub(super) fn handle(ordinal: usize) -> ze_device_handle_t {
    ze_device_handle_t(0xde00 + 16 * ordinal)
}

impl Rig {
    pub(super) fn ordinal(&self, device: ze_device_handle_t) -> Outcome<usize> {
        Ok((0..self.config.devices).find(|&at| handle(at) == device).ok_or("no such device")?)
    }
}

/// Answers a call that counts `total` items, or fetches them through `fill`.
unsafe fn enumerate<T>(
    count: *mut u32,
    out: *mut T,
    total: usize,
    fill: impl Fn(usize, &mut T) -> Outcome,
) -> Outcome {
    if *count == 0 || out.is_null() {
        *count = total as u32;
        return Ok(());
    }
    *count = (*count).min(total as u32);
    (0..*count as usize).try_for_each(|at| fill(at, &mut *out.add(at)))
}

entry_points! {
    rig;

    fn zeInitDrivers(
        count: *mut u32, out: *mut ze_driver_handle_t, desc: *mut ze_init_driver_type_desc_t,
    ) {
        plain((*desc).stype, (*desc).pNext, ZE_STRUCTURE_TYPE_INIT_DRIVER_TYPE_DESC)?;
        let gpus = (*desc).flags & ZE_INIT_DRIVER_TYPE_FLAG_GPU != 0;
        enumerate(count, out, gpus.into(), |_, out| {
            *out = DRIVER;
            Ok(())
        })
    }

    // Only the loader calls these three.
    fn zeDriverGetApiVersion(_driver: ze_driver_handle_t, out: *mut u32) {
        *out = 1 << 16 | 10;
        Ok(())
    }

    fn zeDriverGetProperties(_driver: ze_driver_handle_t, _out: *mut void) {
        Ok(())
    }

    fn zeDriverGetExtensionProperties(_driver: ze_driver_handle_t, count: *mut u32, _out: *mut void) {
        *count = 0;
        Ok(())
    }

    fn zeDeviceGet(driver: ze_driver_handle_t, count: *mut u32, out: *mut ze_device_handle_t) {
        require!(driver == DRIVER, "no such driver");
        enumerate(count, out, rig.config.devices, |at, out| {
            *out = handle(at);
            Ok(())
        })
    }

    fn zeDeviceGetProperties(device: ze_device_handle_t, out: *mut ze_device_properties_t) {
        let (ordinal, out) = (rig.ordinal(device)?, &mut *out);
        require!(out.stype == ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES, "the wrong stype");
        let info = rig.device(ordinal).info();
        out.r#type = ZE_DEVICE_TYPE_GPU;
        out.vendorId = if rig.config.intel { 0x8086 } else { 0 };
        out.maxMemAllocSize = rig.config.max_alloc as u64;
        out.uuid = info.uuid.unwrap_or_default();
        out.name = [0; 256];
        out.name[..info.name.len()].copy_from_slice(info.name.as_bytes());

        let usable = out.pNext.cast::<ze_device_usablemem_size_ext_properties_t>().as_mut();
        if let Some(usable) = usable
            && usable.stype == ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES
            && rig.config.current
        {
            let held = rig.sim.held(ordinal, MemoryKind::Device);
            usable.currUsableMemSize = rig.config.memory.saturating_sub(held) as u64;
        }
        Ok(())
    }

    fn zeDeviceGetMemoryProperties(
        device: ze_device_handle_t, count: *mut u32, out: *mut ze_device_memory_properties_t,
    ) {
        rig.ordinal(device)?;
        enumerate(count, out, 1, |_, out| {
            out.totalSize = rig.config.memory as u64;
            plain(out.stype, out.pNext, ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES)
        })
    }

    fn zeDeviceGetMemoryAccessProperties(
        device: ze_device_handle_t, out: *mut ze_device_memory_access_properties_t,
    ) {
        let (_, out) = (rig.ordinal(device)?, &mut *out);
        let capability = |has| if has { ZE_MEMORY_ACCESS_CAP_FLAG_RW } else { 0 };
        out.hostAllocCapabilities = capability(true);
        out.deviceAllocCapabilities = capability(true);
        out.sharedSingleDeviceAllocCapabilities = capability(rig.config.shared);
        if rig.config.shared && rig.config.concurrent {
            out.sharedSingleDeviceAllocCapabilities |= ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT;
        }
        out.sharedCrossDeviceAllocCapabilities = capability(rig.config.shared && rig.config.peers);
        out.sharedSystemAllocCapabilities = capability(false);
        plain(out.stype, out.pNext, ZE_STRUCTURE_TYPE_DEVICE_MEMORY_ACCESS_PROPERTIES)
    }

    fn zeDeviceGetCommandQueueGroupProperties(
        device: ze_device_handle_t, count: *mut u32, out: *mut ze_command_queue_group_properties_t,
    ) {
        rig.ordinal(device)?;
        enumerate(count, out, 2, |group, out| {
            out.flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY;
            if group as u32 == COMPUTE_GROUP {
                out.flags |= ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
            }
            (out.maxMemoryFillPatternSize, out.numQueues) = (1, ENGINES);
            plain(out.stype, out.pNext, ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES)
        })
    }

    fn zeDeviceCanAccessPeer(device: ze_device_handle_t, peer: ze_device_handle_t, out: *mut u8) {
        *out = (rig.ordinal(device)? == rig.ordinal(peer)? || rig.config.peers).into();
        Ok(())
    }

    fn zeDeviceSynchronize(device: ze_device_handle_t) {
        rig.since_1_10()?;
        let ordinal = rig.ordinal(device)?;
        let before = rig.state.lock().new_handle();
        rig.device(ordinal).synchronize()?;
        for list in rig.state.lock().lists.values_mut().filter(|list| list.device == ordinal) {
            list.see_all_to(before);
        }
        Ok(())
    }

    fn zeContextCreate(
        driver: ze_driver_handle_t, desc: *const ze_context_desc_t, out: *mut ze_context_handle_t,
    ) {
        require!(driver == DRIVER, "no such driver");
        plain((*desc).stype, (*desc).pNext, ZE_STRUCTURE_TYPE_CONTEXT_DESC)?;
        let mut state = rig.state.lock();
        *out = ze_context_handle_t(state.new_handle());
        state.contexts.insert(*out);
        Ok(())
    }

    fn zeContextDestroy(context: ze_context_handle_t) {
        let mut state = rig.enter(context)?;
        let mut in_use = (state.lists.values().map(|it| it.context))
            .chain(state.pools.values().map(|it| it.context))
            .chain(state.regions.values().map(|it| it.context))
            .chain(state.pages.values().map(|it| it.context));
        require!(in_use.all(|other| other != context), "the context still has objects");
        state.contexts.remove(&context);
        Ok(())
    }
}
