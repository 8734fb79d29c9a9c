//! The least that a back end needs. This runtime's work is done when its call returns, so its
//! queues and events have nothing to keep.

use std::alloc::{self, Layout};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use streampool::backend::{
    DeviceInfo, Driver, DriverError, DriverErrorKind, DriverResult, Fencing, MemoryInfo,
    MemorySpec, Provider, QueueInfo, RawEvent, RawQueue,
};
use streampool::{DevicePtr, MemoryKind, Order, Platform};

const MEMORY: usize = 1 << 30;

struct Heap;

fn layout(size: usize) -> Layout {
    Layout::from_size_align(size.max(1), 256).expect("slabs are within `max_alloc`")
}

// SAFETY: each slab is a zeroed allocation of its own.
unsafe impl Provider for Heap {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        // SAFETY: the layout is not empty.
        let ptr = unsafe { alloc::alloc_zeroed(layout(size)) };
        if ptr.is_null() {
            return Err(DriverError::new(DriverErrorKind::OutOfMemory, "alloc", 0, "no memory"));
        }
        Ok(DevicePtr::from_ptr(ptr))
    }

    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the pool passes what `alloc` gave it.
        unsafe { alloc::dealloc(ptr.as_ptr(), layout(size)) };
        Ok(())
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        Ok(MemoryInfo::new(MEMORY, MEMORY))
    }

    fn max_alloc(&self) -> usize {
        MEMORY
    }
}

/// Counts its handles, so that no two are alike.
struct Immediate(AtomicUsize);

// SAFETY: no work is ever unfinished, so every event is complete and every wait is met.
unsafe impl Driver for Immediate {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("An immediate device", MEMORY)
    }

    fn provider(&self, spec: MemorySpec) -> DriverResult<Arc<dyn Provider>> {
        match spec.kind {
            MemoryKind::Device => Ok(Arc::new(Heap)),
            _ => Err(DriverError::unsupported("provider", "there is only device memory")),
        }
    }

    fn create_queue(&self, _: Order) -> DriverResult<RawQueue> {
        Ok(RawQueue(self.0.fetch_add(1, Ordering::Relaxed)))
    }

    unsafe fn destroy_queue(&self, _: RawQueue) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn describe_queue(&self, _: RawQueue) -> DriverResult<QueueInfo> {
        Ok(QueueInfo::new(0, Order::InOrder, Fencing::Late))
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        Ok(RawEvent(self.0.fetch_add(1, Ordering::Relaxed)))
    }

    unsafe fn destroy_event(&self, _: RawEvent) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn record(&self, _: RawEvent, _: RawQueue) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn is_complete(&self, _: RawEvent) -> DriverResult<bool> {
        Ok(true)
    }

    unsafe fn wait(&self, _: RawQueue, _: RawEvent) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn synchronize_event(&self, _: RawEvent) -> DriverResult<()> {
        Ok(())
    }

    fn synchronize(&self) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn fill(&self, _: RawQueue, dst: DevicePtr, byte: u8, len: usize) -> DriverResult<()> {
        // SAFETY: the caller passes a valid range.
        unsafe { dst.as_ptr::<u8>().write_bytes(byte, len) };
        Ok(())
    }

    unsafe fn copy(
        &self,
        _: RawQueue,
        dst: DevicePtr,
        src: DevicePtr,
        len: usize,
    ) -> DriverResult<()> {
        // SAFETY: the caller passes valid ranges that do not overlap.
        unsafe { dst.as_ptr::<u8>().copy_from_nonoverlapping(src.as_ptr(), len) };
        Ok(())
    }
}

fn main() -> streampool::Result<()> {
    // SAFETY: it has one device.
    let platform =
        unsafe { Platform::new("immediate", vec![Arc::new(Immediate(AtomicUsize::new(1)))]) };
    let device = platform.device(0)?;
    let (pool, queue) = (device.default_pool(MemoryKind::Device)?, device.create_queue()?);

    for byte in 0..=255 {
        let (mut buffer, mut read) = (pool.alloc(&queue, 4096)?, [0]);
        buffer.fill(byte)?;
        buffer.read(4095, &mut read)?;
        assert_eq!(read, [byte]);
    }
    let stats = pool.stats();
    println!("{} blocks from {} bytes", stats.allocs, stats.reserved);
    Ok(())
}
