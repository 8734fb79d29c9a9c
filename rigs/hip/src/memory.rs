//! Slabs, pages and hints.

use std::ffi::{c_int, c_uint};

use cubecl_hip_sys::*;
use streampool_pool::backend::{Hints, Natives, Pages, RawPage, RawQueue};
use streampool_pool::{Advice, Destination, DevicePtr, MemoryKind};

use crate::state::*;
use crate::streams::queue;
use crate::{PLAIN, words};

const CPU_DEVICE: c_int = -1;
const MISALIGNMENT: usize = 4096;

fn alloc(kind: MemoryKind, size: usize) -> Outcome<DevicePtr> {
    require_relaxed()?;
    if THREAD.with_borrow_mut(|thread| std::mem::take(&mut thread.null_next)) {
        return Ok(DevicePtr::NULL);
    }
    Ok(provider(current(), kind).alloc(size)?)
}

unsafe fn free(ptr: DevicePtr, pinned: bool) -> Outcome {
    require_relaxed()?;
    let block = driver().query(ptr)?.ok_or(Failure::Finding("not an allocation"))?;
    require((block.kind == MemoryKind::Host) == pinned, "the wrong call for this kind")?;
    Ok(provider(block.device, block.kind).free(ptr, block.size)?)
}

fn pages(device: usize) -> Outcome<&'static dyn Pages> {
    require(device != PLAIN, "the device has no pages")?;
    Ok(provider(device, MemoryKind::Device).pages().unwrap())
}

fn device_at(location: hipMemLocation) -> Outcome<usize> {
    require(location.type_ == hipMemLocationType_hipMemLocationTypeDevice, "not a device")?;
    ordinal(location.id)
}

unsafe fn device_of(prop: *const hipMemAllocationProp) -> Outcome<usize> {
    require((*prop).type_ == hipMemAllocationType_hipMemAllocationTypePinned, "not pinned")?;
    require((*prop).win32HandleMetaData.is_null(), "a Windows handle")?;
    device_at((*prop).location)
}

fn page(handle: usize) -> Outcome<(&'static dyn Pages, usize)> {
    let (device, size) = *tables().pages.get(&handle).ok_or(Failure::Finding("no such page"))?;
    Ok((pages(device)?, size))
}

fn destination(device: c_int) -> Outcome<Destination> {
    if device == CPU_DEVICE {
        return Ok(Destination::Host);
    }
    require(ordinal(device)? != PLAIN, "the device ignores hints").map(|()| Destination::Device)
}

/// The simulator's flag for HIP's advice. It has no coarse grain.
fn flag(advice: hipMemoryAdvise, whom: Destination) -> Outcome<Option<Advice>> {
    let either = |device, host| if whom == Destination::Host { host } else { device };
    Ok(Some(match advice {
        hipMemoryAdvise_hipMemAdviseSetReadMostly => Advice::SET_READ_MOSTLY,
        hipMemoryAdvise_hipMemAdviseUnsetReadMostly => Advice::CLEAR_READ_MOSTLY,
        hipMemoryAdvise_hipMemAdviseSetPreferredLocation => {
            either(Advice::SET_PREFERRED_LOCATION, Advice::SET_PREFERRED_LOCATION_HOST)
        }
        hipMemoryAdvise_hipMemAdviseUnsetPreferredLocation => Advice::CLEAR_PREFERRED_LOCATION,
        hipMemoryAdvise_hipMemAdviseSetAccessedBy => {
            either(Advice::SET_ACCESSED_BY_DEVICE, Advice::SET_ACCESSED_BY_HOST)
        }
        hipMemoryAdvise_hipMemAdviseUnsetAccessedBy => {
            either(Advice::CLEAR_ACCESSED_BY_DEVICE, Advice::CLEAR_ACCESSED_BY_HOST)
        }
        hipMemoryAdvise_hipMemAdviseSetCoarseGrain
        | hipMemoryAdvise_hipMemAdviseUnsetCoarseGrain => {
            let coarse = advice == hipMemoryAdvise_hipMemAdviseSetCoarseGrain;
            THREAD.with_borrow_mut(|thread| thread.coarse_grain = coarse);
            return Ok(None);
        }
        _ => return Err(Failure::Finding("unknown advice")),
    }))
}

/// `hipMemSetAccess` as some releases of HIP 7 have it. The size must be that of the oldest few
/// mappings in the reservation, even if the range covers others.
pub unsafe extern "C" fn set_access_by_first_sizes(
    ptr: DevicePtr,
    size: usize,
    list: *const hipMemAccessDesc,
    count: usize,
) -> hipError_t {
    let adds_up = {
        let tables = tables();
        let home = tables.reservations.range(..=ptr.addr()).next_back();
        let home = home.map_or(0..0, |(&start, size)| start..start + size);
        let mut total = 0;
        tables.mappings.iter().filter(|(at, ..)| home.contains(at)).any(|(_, next, _)| {
            total += next;
            total == size
        })
    };
    match adds_up {
        true => hipMemSetAccess(ptr, size, list, count),
        false => conclude("hipMemSetAccess", || require(false, "the reservation has mixed sizes")),
    }
}

api! {
    fn hipMalloc(ptr: *mut DevicePtr, size: usize) { *ptr = alloc(MemoryKind::Device, size)? }

    fn hipHostMalloc(ptr: *mut DevicePtr, size: usize, flags: c_uint) {
        let everywhere = hipHostMallocPortable | hipHostMallocMapped;
        require(flags & !hipHostMallocCoherent == everywhere, "not for every device")?;
        let coherent = flags != everywhere;
        *ptr = if coherent { words::alloc(size) } else { alloc(MemoryKind::Host, size) }?;
    }

    fn hipMallocManaged(ptr: *mut DevicePtr, size: usize, flags: c_uint) {
        require(flags == hipMemAttachGlobal, "not for every stream")?;
        *ptr = alloc(MemoryKind::Shared, size)?;
    }

    fn hipFree(ptr: DevicePtr) { free(ptr, false)? }

    fn hipHostFree(ptr: DevicePtr) { free(ptr, true)? }

    fn hipMemGetInfo(free: *mut usize, total: *mut usize) {
        let info = provider(current(), MemoryKind::Device).memory_info()?;
        (*free, *total) = (info.free, info.total);
    }

    fn hipPointerGetAttributes(attributes: *mut hipPointerAttribute_t, ptr: DevicePtr) {
        if ptr.is_null() {
            return Err(Failure::Status(hipError_t_hipErrorInvalidValue));
        }
        attributes.write_bytes(0, 1);
        if let Some(block) = driver().query(ptr)? {
            (*attributes).device = block.device as _;
            (*attributes).isManaged = (block.kind == MemoryKind::Shared).into();
            (*attributes).type_ = match block.kind {
                MemoryKind::Device => hipMemoryType_hipMemoryTypeDevice,
                MemoryKind::Host => hipMemoryType_hipMemoryTypeHost,
                _ => hipMemoryType_hipMemoryTypeManaged,
            };
        }
    }

    fn hipMemGetAddressRange(base: *mut DevicePtr, size: *mut usize, ptr: DevicePtr) {
        let block = driver().query(ptr)?.ok_or(Failure::Status(hipError_t_hipErrorNotFound))?;
        (*base, *size) = (block.base, block.size);
    }

    fn hipMemAdvise(ptr: DevicePtr, len: usize, advice: hipMemoryAdvise, device: c_int) {
        if let Some(flag) = flag(advice, destination(device)?)? {
            driver().advise(RawQueue(0), ptr, len, flag)?;
        }
    }

    fn hipMemPrefetchAsync(ptr: DevicePtr, len: usize, device: c_int, stream: usize) {
        require([CPU_DEVICE, current() as _].contains(&device), "not the stream's device")?;
        driver().prefetch(queue(stream)?, ptr, len, destination(device)?)?;
    }

    fn hipMemGetAllocationGranularity(size: *mut usize, prop: *const hipMemAllocationProp, which: c_uint) {
        require(which <= 1, "unknown option")?;
        *size = pages(device_of(prop)?)?.granularity();
    }

    fn hipMemAddressReserve(ptr: *mut DevicePtr, size: usize, align: usize, at: usize, flags: u64) {
        require(align.is_power_of_two() && at == 0 && flags == 0, "bad alignment, hint or flags")?;
        // Like HIP 6, this ignores the alignment, and it makes sure to miss it.
        *ptr = pages(0)?.reserve(size + MISALIGNMENT)?.offset(MISALIGNMENT);
        tables().reservations.insert((*ptr).addr(), size);
    }

    fn hipMemAddressFree(ptr: usize, size: usize) {
        let mut tables = tables();
        pages(0)?.unreserve(DevicePtr::new(ptr - MISALIGNMENT), size + MISALIGNMENT)?;
        tables.reservations.remove(&ptr);
    }

    fn hipMemCreate(handle: *mut usize, size: usize, prop: *const hipMemAllocationProp, flags: u64) {
        require(flags == 0, "flags must be 0")?;
        let device = device_of(prop)?;
        *handle = pages(device)?.create(size)?.0;
        tables().pages.insert(*handle, (device, size));
        // The field after the type, which HIP 6 and 7 name differently.
        if *prop.cast::<c_uint>().add(1) != 0 {
            tables().exportable.insert(*handle);
        }
    }

    fn hipMemRelease(handle: usize) {
        let (pages, size) = page(handle)?;
        pages.release(RawPage(handle), size)?;
    }

    fn hipMemMap(ptr: DevicePtr, size: usize, offset: usize, handle: usize, flags: u64) {
        require(offset == 0 && flags == 0, "offset and flags must be 0")?;
        page(handle)?.0.map(ptr, RawPage(handle), size)?;
        let mut tables = tables();
        let (device, _) = tables.pages[&handle];
        tables.mappings.push((ptr.addr(), size, device));
    }

    fn hipMemSetAccess(ptr: DevicePtr, size: usize, list: *const hipMemAccessDesc, count: usize) {
        let mut devices = Vec::new();
        for access in std::slice::from_raw_parts(list, count) {
            let writable = access.flags == hipMemAccessFlags_hipMemAccessFlagsProtReadWrite;
            require(writable, "not writable")?;
            devices.push(device_at(access.location)?);
        }
        let last = devices.pop().ok_or(Failure::Finding("no device"))?;
        pages(last)?.grant(ptr, size, &devices)?;
    }

    fn hipMemUnmap(ptr: DevicePtr, size: usize) {
        let mut tables = tables();
        let at = tables.mappings.iter().position(|&it| it == (ptr.addr(), size, current()));
        let at = at.ok_or(Failure::Finding("not one mapping of the current device"))?;
        pages(0)?.unmap(ptr, size)?;
        tables.mappings.remove(at);
    }
}
