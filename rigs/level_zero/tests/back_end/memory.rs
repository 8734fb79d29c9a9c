//! Slabs, pages, limits and peers.

use streampool_level_zero::internal::sys::*;
use streampool_pool::MemoryKind::{Device, Host, Shared};
use streampool_pool::backend::DriverErrorKind::{OutOfMemory, Unsupported};
use streampool_pool::backend::MemorySpec;
use streampool_sim::{Call, Fault};

use crate::user::User;
use crate::{GIB, List, MIB, devices, provider};

rig_tests! {
    fn every_kind_holds_what_is_written(_) {
        let [device] = devices();
        let list = List::new(&device);
        for kind in [Device, Host, Shared] {
            let memory = provider(&device, kind);
            assert_eq!(memory.host_accessible(), kind != Device);
            assert_eq!(memory.pages().is_some(), kind == Device);
            let (slab, mut read) = (memory.alloc(MIB).unwrap(), [0; 6]);
            device.fill(list.raw, slab, b'.', MIB).unwrap();
            device.fill(list.raw, slab, 0, 0).unwrap();
            device.upload(list.raw, slab.offset(1), b"ab".as_ptr(), 2).unwrap();
            device.copy(list.raw, slab.offset(4), slab.offset(1), 2).unwrap();
            device.download(list.raw, read.as_mut_ptr(), slab, 6).unwrap();
            list.finish();
            assert_eq!(&read, b".ab.ab");
            memory.free(slab, MIB).unwrap();
        }
    }

    fn a_missing_kind_is_unsupported(_, shared: false) {
        let [device] = devices();
        assert_eq!(device.provider(MemorySpec::new(Shared)).err().unwrap().kind, Unsupported);
    }

    fn read_only_memory_is_biased_to_the_cache(rig) {
        let [device] = devices();
        let (on_device, on_host) = (ZE_DEVICE_MEM_ALLOC_FLAG_BIAS_CACHED, ZE_HOST_MEM_ALLOC_FLAG_BIAS_CACHED);
        for (read_only, flags) in [(false, [0; 4]), (true, [on_device, on_host, on_device, on_host])] {
            for mut spec in [Device, Host, Shared].map(MemorySpec::new) {
                spec.read_only = read_only;
                let memory = device.provider(spec).unwrap();
                memory.free(memory.alloc(MIB).unwrap(), MIB).unwrap();
            }
            assert_eq!(std::mem::take(&mut rig.log().allocation_flags), flags);
        }
    }

    fn one_budget_covers_slabs_pages_shared_memory_and_contexts(_, memory: 6 * GIB, current: false) {
        let ([device], [again]) = (devices(), devices());
        let (memory, shared) = (provider(&device, Device), provider(&again, Shared));
        let pages = memory.pages().unwrap();
        let (slab, page) = (memory.alloc(2 * GIB).unwrap(), pages.create(2 * GIB).unwrap());
        let migrating = shared.alloc(GIB).unwrap();
        assert!(memory.overcommits() && shared.overcommits());
        assert_eq!(memory.memory_info().unwrap().free, GIB);
        assert_eq!(memory.alloc(2 * GIB).unwrap_err().kind, OutOfMemory);
        assert_eq!(pages.create(2 * GIB).unwrap_err().kind, OutOfMemory);

        memory.free(slab, 2 * GIB).unwrap();
        pages.release(page, 2 * GIB).unwrap();
        shared.free(migrating, GIB).unwrap();
        assert_eq!(memory.memory_info().unwrap().free, 6 * GIB);
    }

    fn the_budget_counts_what_others_hold(_, memory: 6 * GIB) {
        let ([device], user) = (devices(), User::new());
        let (memory, theirs) = (provider(&device, Device), user.alloc(4 * GIB).unwrap());
        assert_eq!(memory.memory_info().unwrap().free, 2 * GIB);
        assert_eq!(memory.alloc(3 * GIB).unwrap_err().kind, OutOfMemory);
        user.api.zeMemFree(user.context, theirs).unwrap();
        user.destroy();
    }

    fn a_slab_that_cannot_be_resident_is_given_back(rig) {
        let [device] = devices();
        let memory = provider(&device, Device);
        rig.sim.inject(Fault::nth(0).of([Call::AllowPeer]).kind(OutOfMemory));
        let error = memory.alloc(GIB).unwrap_err();
        assert_eq!((error.kind, error.call), (OutOfMemory, "zeContextMakeMemoryResident"));
        assert_eq!((rig.sim.usage().held, memory.memory_info().unwrap().free), (0, 30 * GIB));
    }

    fn a_peer_reaches_old_and_new_slabs(rig) {
        let [device, peer] = devices();
        let (memory, list) = (provider(&device, Device), List::new(&peer));
        let old = [(); 2].map(|()| memory.alloc(MIB).unwrap());
        rig.sim.inject(Fault::nth(1).of([Call::AllowPeer]).kind(OutOfMemory));
        assert_eq!(memory.allow_peer(1).unwrap_err().kind, OutOfMemory);
        rig.sim.clear_faults();

        memory.allow_peer(1).unwrap();
        for slab in old.into_iter().chain([memory.alloc(MIB).unwrap()]) {
            peer.fill(list.raw, slab, 1, MIB).unwrap();
            list.finish();
            memory.free(slab, MIB).unwrap();
        }
    }

    fn devices_that_are_not_peers_say_so(_, peers: false) {
        let [device] = devices();
        assert_eq!(provider(&device, Device).allow_peer(1).unwrap_err().kind, Unsupported);
        assert_eq!(provider(&device, Shared).allow_peer(1).unwrap_err().kind, Unsupported);
        provider(&device, Host).allow_peer(1).unwrap();
        assert!(provider(&device, Host).allow_peer(2).is_err());
    }

    fn a_page_moves_with_its_contents(_, intel: false) {
        let [device, peer] = devices();
        let (memory, list) = (provider(&device, Device), List::new(&peer));
        let pages = memory.pages().unwrap();
        let size = pages.granularity();
        assert_eq!(size, 2 * MIB);
        let base = pages.reserve(3 * size).unwrap();
        let [first, second, third] = [0, 1, 2].map(|at| base.offset(at * size));
        let [moving, staying] = [(); 2].map(|()| pages.create(size).unwrap());
        pages.map(first, moving, size).unwrap();
        pages.map(second, staying, size).unwrap();
        pages.grant(first, 2 * size, &[1]).unwrap();
        peer.fill(list.raw, first, 7, 2 * size).unwrap();
        list.finish();

        pages.map(third, moving, size).unwrap();
        pages.grant(third, size, &[1]).unwrap();
        pages.unmap(first, size).unwrap();
        let mut byte = 0;
        peer.download(list.raw, &raw mut byte, third, 1).unwrap();
        list.finish();
        assert_eq!(byte, 7);

        for (at, page) in [(second, staying), (third, moving)] {
            pages.unmap(at, size).unwrap();
            pages.release(page, size).unwrap();
        }
        pages.unreserve(base, 3 * size).unwrap();
    }
}
