//! What Intel's driver does beyond the specification. The functions also run on that driver.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;

use streampool_pool::backend::DriverErrorKind::Unsupported;
use streampool_pool::backend::{Driver, Extent, MemorySpec, Parcel, Provider};
use streampool_pool::internal::DeviceInternals;
use streampool_pool::{Backing, MemoryKind, Platform, Pool};

use crate::{GIB, List, MIB, devices, provider};

const SIZE: usize = 2 * MIB;

fn shareable(device: &Arc<dyn Driver>) -> Arc<dyn Provider> {
    let mut spec = MemorySpec::default();
    spec.shareable = true;
    device.provider(spec).unwrap()
}

fn open_files() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Imports as the pool does, closing the parcel at once. The program's next file gets its number.
fn import_and_close<T>(
    parcel: Parcel,
    import: impl Fn(Parcel<std::os::fd::BorrowedFd>) -> T,
    close: impl Fn(T),
) {
    let (exported, before) = (parcel.fd.unwrap(), open_files());
    for _ in 0..3 {
        let lent = File::from(exported.try_clone().unwrap());
        let imported = import(Parcel { fd: Some(lent.as_fd()), bytes: [0; 64] });
        lent.metadata().expect("the import closed the caller's descriptor");
        drop(lent);
        let own = File::open("/dev/null").unwrap();
        close(imported);
        own.metadata().expect("the driver closed the program's own file");
    }
    assert_eq!(open_files(), before, "a descriptor was leaked");
}

pub fn importing_a_slab_closes_and_leaks_no_file() {
    let [device] = devices();
    let memory = shareable(&device);
    let (sharing, slab) = (memory.sharing().unwrap(), memory.alloc(SIZE).unwrap());
    // SAFETY: the slabs are ours, and no work touches them.
    unsafe {
        import_and_close(
            sharing.export(Extent::Slab(slab), SIZE).unwrap(),
            |parcel| sharing.import_slab(parcel, SIZE).unwrap(),
            |imported| sharing.close_slab(imported, SIZE).unwrap(),
        );
        memory.free(slab, SIZE).unwrap();
    }
}

pub fn importing_a_page_closes_and_leaks_no_file() {
    let [device] = devices();
    let memory = shareable(&device);
    let (sharing, pages) = (memory.sharing().unwrap(), memory.pages().unwrap());
    let page = pages.create(SIZE).unwrap();
    // SAFETY: the pages are ours, and are never mapped.
    unsafe {
        import_and_close(
            sharing.export(Extent::Page(page), SIZE).unwrap(),
            |parcel| sharing.import_page(parcel, SIZE).unwrap(),
            |imported| pages.release(imported, SIZE).unwrap(),
        );
        pages.release(page, SIZE).unwrap();
    }
}

pub fn gates_open_after_events_have_been_recycled() {
    let [device] = devices();
    let list = List::new(&device);
    for _ in 0..5 {
        (0..5).for_each(|_| list.finish());
        // SAFETY: the list is live.
        unsafe { device.gate(list.raw) }.and_then(|open| open()).unwrap();
    }
    list.finish();
}

pub fn a_block_past_the_largest_allocation_gets_a_slab() {
    let [driver] = devices();
    let largest = provider(&driver, MemoryKind::Device).max_alloc();
    // SAFETY: it has one device.
    let device = unsafe { Platform::new("level-zero", vec![driver]) }.device(0).unwrap();
    use MemoryKind::{Device, Host, Shared};
    for (kind, shareable) in [(Device, false), (Device, true), (Host, false), (Shared, false)] {
        let pool = Pool::builder(&device).backing(Backing::Slabs).kind(kind).shareable(shareable);
        let pool = pool.build().unwrap();
        let block = pool.alloc_sync(largest + MIB).unwrap();
        assert!(pool.stats().reserved >= block.size());
        drop(block);
        device.synchronize().unwrap();
    }
}

rig_tests! {
    fn slabs_are_imported_by_a_driver_that_closes_descriptors(_) {
        importing_a_slab_closes_and_leaks_no_file();
    }

    fn slabs_are_imported_by_a_driver_that_leaves_them_open(_, closes_imports: false) {
        importing_a_slab_closes_and_leaks_no_file();
    }

    fn pages_are_imported(_) {
        importing_a_page_closes_and_leaks_no_file();
    }

    fn a_driver_that_ignores_a_pages_descriptor_is_found_out(_, closes_imports: false) {
        let [device] = devices();
        let (memory, file) = (shareable(&device), File::open("/dev/null").unwrap());
        let (before, parcel) = (open_files(), Parcel { fd: Some(file.as_fd()), bytes: [0; 64] });
        let refusal = memory.sharing().unwrap().import_page(parcel, SIZE).unwrap_err();
        assert_eq!((refusal.kind, open_files()), (Unsupported, before));
    }

    fn gates_open(_) {
        gates_open_after_events_have_been_recycled();
    }

    fn limits_are_relaxed(_, max_alloc: 64 * MIB) {
        a_block_past_the_largest_allocation_gets_a_slab();
    }

    fn only_a_block_that_needs_it_gets_an_oversize_slab(_, max_alloc: GIB / 4) {
        let device = Platform::new("level-zero", devices::<1>().into()).device(0).unwrap();
        let pool = Pool::builder(&device).backing(Backing::Slabs).build().unwrap();
        for mib in [200, 220, 240, 250] {
            let blocks = [(); 4].map(|()| pool.alloc_sync(mib * MIB).unwrap());
            for block in &blocks {
                let natives = device.dyn_driver().natives();
                assert!(natives.unwrap().query(block.ptr()).unwrap().unwrap().size <= GIB / 4);
            }
            drop(blocks);
            device.synchronize().unwrap();
        }
    }

    fn a_waiting_queue_stalls_no_other_while_there_are_engines(_, engines_stall: true) {
        let [device] = devices();
        let [held, first, second, third] = [(); 4].map(|()| List::new(&device));
        // This one takes the engine that has come free, and not the next in turn.
        drop(second);
        let (second, open) = (List::new(&device), device.gate(held.raw).unwrap());
        let finished = [&first, &second, &third].map(|list| list.record().is_complete());
        let crowded = List::new(&device);
        let stalled = !crowded.record().is_complete();
        open().unwrap();
        assert_eq!((finished, stalled), ([true; 3], true));
    }
}
