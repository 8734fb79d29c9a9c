//! A simulated device's memory, as the pool sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use streampool_pool::backend::{
    DriverResult, MemoryInfo, MemorySpec, Pages, Provider, RawPage, Sharing,
};
use streampool_pool::{DevicePtr, MemoryKind};

use crate::ViolationKind::BadCall;
use crate::memory::Devices;
use crate::world::World;
use crate::{Call, SimDriver};

pub(crate) struct SimProvider {
    pub driver: SimDriver,
    kind: MemoryKind,
    shareable: bool,
    /// Who can reach this provider's slabs.
    pub granted: Devices,
}

impl SimProvider {
    pub fn new(driver: SimDriver, spec: MemorySpec) -> Self {
        let MemorySpec { kind, shareable, .. } = spec;
        let granted = if kind == MemoryKind::Device { 1 << driver.ordinal } else { u64::MAX };
        Self { driver, kind, shareable, granted: Arc::new(AtomicU64::new(granted)) }
    }
}

fn device_set(world: &mut World, ordinals: &[usize]) -> DriverResult<u64> {
    match ordinals.iter().find(|&&ordinal| ordinal >= world.config.devices) {
        Some(ordinal) => world.refuse(BadCall, format!("there is no device {ordinal}")),
        None => Ok(ordinals.iter().fold(0, |set, ordinal| set | 1 << ordinal)),
    }
}

// SAFETY: slabs get addresses that nothing else has. Only those backed by a fresh mapping of real
// memory claim to be host-accessible.
unsafe impl Provider for SimProvider {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        let mut world = self.driver.enter(Call::Alloc)?;
        world.alloc_slab(self.driver.ordinal, self.kind, size, self.granted.clone())
    }

    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        let mut world = self.driver.enter(Call::Free)?;
        if !self.free_waits() {
            return world.free_slab(ptr, size);
        }
        world.forbid_by_mode(self.driver.ordinal)?;
        // Checked before the wait, which callers may not rely on.
        world.free_slab(ptr, size)?;
        self.driver.drain(world).map(drop)
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        let world = self.driver.enter(Call::MemoryInfo)?;
        let (total, held) =
            (world.config.memory, world.memory.held_of(self.driver.ordinal, self.kind));
        Ok(MemoryInfo::new(total.saturating_sub(held), total))
    }

    fn free_waits(&self) -> bool {
        self.driver.shared.config.free_waits
    }

    fn max_alloc(&self) -> usize {
        self.driver.shared.config.max_alloc
    }

    fn overcommits(&self) -> bool {
        self.driver.shared.config.overcommits
    }

    fn host_accessible(&self) -> bool {
        self.kind != MemoryKind::Device
    }

    fn allow_peer(&self, peer: usize) -> DriverResult<()> {
        let mut world = self.driver.enter(Call::AllowPeer)?;
        self.granted.fetch_or(device_set(&mut world, &[peer])?, Relaxed);
        Ok(())
    }

    fn pages(&self) -> Option<&dyn Pages> {
        (self.driver.shared.config.pages && self.kind == MemoryKind::Device).then_some(self)
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        (self.shareable && self.kind == MemoryKind::Device).then_some(self)
    }
}

// SAFETY: reservations get addresses that nothing else has, and each call checks before it acts.
unsafe impl Pages for SimProvider {
    fn granularity(&self) -> usize {
        self.driver.shared.config.granularity
    }

    fn reserve(&self, size: usize) -> DriverResult<DevicePtr> {
        self.driver.enter(Call::Reserve)?.reserve(self.driver.ordinal, size)
    }

    unsafe fn unreserve(&self, base: DevicePtr, size: usize) -> DriverResult<()> {
        self.driver.enter(Call::Unreserve)?.unreserve(base, size)
    }

    fn create(&self, size: usize) -> DriverResult<RawPage> {
        self.driver.enter(Call::Create)?.create_page(self.driver.ordinal, MemoryKind::Device, size)
    }

    fn has_host_pages(&self) -> bool {
        true
    }

    fn create_on_host(&self, size: usize) -> DriverResult<RawPage> {
        self.driver.enter(Call::Create)?.create_page(self.driver.ordinal, MemoryKind::Host, size)
    }

    unsafe fn release(&self, page: RawPage, size: usize) -> DriverResult<()> {
        self.driver.enter(Call::Release)?.release_page(page, size)
    }

    unsafe fn map(&self, at: DevicePtr, page: RawPage, size: usize) -> DriverResult<()> {
        self.driver.enter(Call::Map)?.map(at, page, size)
    }

    unsafe fn grant(&self, at: DevicePtr, size: usize, peers: &[usize]) -> DriverResult<()> {
        let mut world = self.driver.enter(Call::Grant)?;
        let devices = device_set(&mut world, peers)? | 1 << self.driver.ordinal;
        world.grant(at, size, devices)
    }

    unsafe fn unmap(&self, at: DevicePtr, size: usize) -> DriverResult<()> {
        self.driver.enter(Call::Unmap)?.unmap(at, size)
    }
}
