//! Pools on the back end, with the limits that users of Level Zero have run into.

use streampool_level_zero::internal::sys::*;
use streampool_level_zero::{platform, platform_in, with_list};
use streampool_level_zero_rig::{Config, run_in_child};
use streampool_pool::backend::RawQueue;
use streampool_pool::{
    Backing, Device, Error, MemoryKind, Misuse, On, Ownership, Platform, Pool, QueueOptions,
};

use crate::user::User;
use crate::{GIB, MIB};

const BACKINGS: [Backing; 2] = [Backing::Slabs, Backing::Pages];

fn device() -> Device {
    // SAFETY: the devices share a context.
    unsafe { Platform::new("level-zero", streampool_level_zero::internal::drivers().unwrap()) }
        .device(0)
        .unwrap()
}

rig_tests! {
    // The simulator reports any release or reuse that comes before the kernel's end.
    fn pressure_does_not_release_a_pending_free(rig, memory: 256 * MIB) {
        for backing in BACKINGS {
            let device = device();
            let pool = Pool::builder(&device).backing(backing).build().unwrap();
            let [busy, other] = [(); 2].map(|()| device.create_queue().unwrap());
            let block = pool.alloc(&busy, 160 * MIB).unwrap();
            let (ptr, physical) = (block.ptr(), rig.sim.physical(block.ptr()));
            rig.sim.allocated(busy.raw(), ptr, 160 * MIB);
            let hold = rig.sim.hold(busy.raw());
            rig.sim.kernel(busy.raw(), ptr, 160 * MIB);
            rig.sim.freed(ptr);
            drop(block);

            pool.trim(0).unwrap();
            let mut next = pool.alloc(&other, 160 * MIB).unwrap();
            rig.sim.allocated(other.raw(), next.ptr(), 160 * MIB);
            next.fill(1).unwrap();
            pool.trim(0).unwrap();
            let filled = other.record().unwrap();
            assert_eq!(rig.sim.physical(ptr), physical);
            assert!(!filled.is_complete().unwrap());

            drop(hold);
            filled.synchronize().unwrap();
            rig.sim.freed(next.ptr());
            drop(next);
            device.synchronize().unwrap();
        }
    }

    // The driver would grant both, and the simulator would report that.
    fn the_second_16_gib_of_30_is_refused(_, max_alloc: 30 * GIB, current: false) {
        for backing in BACKINGS {
            let device = device();
            let pools = [(); 2].map(|()| Pool::builder(&device).backing(backing).build().unwrap());
            let queue = device.create_queue().unwrap();
            let first = pools[0].alloc(&queue, 16 * GIB).unwrap();
            for pool in &pools {
                let refused = pool.alloc(&queue, 16 * GIB).unwrap_err();
                assert!(matches!(refused, Error::OutOfMemory(_)), "{refused}");
            }
            drop((first, pools[1].alloc(&queue, 8 * GIB).unwrap()));
            device.synchronize().unwrap();
        }
    }

    fn past_the_largest_allocation_slabs_say_why_and_pages_succeed(_, intel: false) {
        let device = device();
        let [slabs, pages] = BACKINGS.map(|it| Pool::builder(&device).backing(it).build().unwrap());
        let queue = device.create_queue().unwrap();
        let refused = slabs.alloc(&queue, 6 * GIB).unwrap_err();
        assert!(!matches!(refused, Error::OutOfMemory(_)), "{refused}");
        assert!(refused.to_string().contains(&(4 * GIB).to_string()), "{refused}");
        drop(slabs.alloc(&queue, 4 * GIB).unwrap());

        let (mut block, mut read) = (pages.alloc(&queue, 6 * GIB).unwrap(), [0; 4]);
        block.write(6 * GIB - 4, b"last").unwrap();
        block.read(6 * GIB - 4, &mut read).unwrap();
        assert_eq!(&read, b"last");
        drop(block);
        device.synchronize().unwrap();
    }

    // The device may be working on another block of the same slab.
    fn without_concurrent_access_shared_bytes_are_copied_but_not_borrowed(_, concurrent: false) {
        let device = device();
        let queue = device.create_queue().unwrap();
        let [mut host, mut shared] = [MemoryKind::Host, MemoryKind::Shared]
            .map(|kind| device.default_pool(kind).unwrap().alloc(&queue, 4).unwrap());
        let refused = shared.bytes().unwrap_err();
        assert!(matches!(refused, Error::Misuse(Misuse::NoHostAccess(_))), "{refused}");

        let mut read = [0; 4];
        host.bytes_mut().unwrap().copy_from_slice(b"copy");
        shared.copy_from(&host).unwrap();
        shared.read(0, &mut read).unwrap();
        assert_eq!(&read, b"copy");
        drop((host, shared));
        device.synchronize().unwrap();
    }

    fn a_users_context_and_list_are_borrowed_or_owned(_) {
        for ownership in [Ownership::Borrowed, Ownership::Owned] {
            let user = User::new();
            let list = user.list(ZE_COMMAND_QUEUE_FLAG_IN_ORDER);
            {
                let platform = platform_in(user.context.0, &[user.device.0], ownership).unwrap();
                let device = platform.device(0).unwrap();
                let queue = device.wrap_queue(RawQueue(list.0), ownership, QueueOptions::new()).unwrap();
                let pool = device.default_pool(MemoryKind::Device).unwrap();
                let (mut block, mut read) = (pool.alloc(&queue, MIB).unwrap(), [0; 2]);
                block.fill(9).unwrap();
                block.read(0, &mut read).unwrap();
                assert_eq!(read, [9; 2]);
                drop(block);
                device.synchronize().unwrap();
            }
            // Destroying either twice is a finding, and not at all is a leak.
            if ownership == Ownership::Borrowed {
                user.api.zeCommandListDestroy(list).unwrap();
                user.destroy();
            }
        }
        assert!(matches!(platform_in(0, &[], Ownership::Owned), Err(Error::Unavailable { .. })));
    }

    // Such a free is completed by a thread of the pool's, which must not outlive the platform.
    fn a_borrowed_context_can_go_right_after_a_free_with_no_queue(_) {
        for _ in 0..300 {
            let user = User::new();
            {
                let platform = platform_in(user.context.0, &[user.device.0], Ownership::Borrowed);
                let device = platform.unwrap().device(0).unwrap();
                let pool = device.default_pool(MemoryKind::Device).unwrap();
                device.create_queue().unwrap().record().unwrap();
                pool.free_raw(On::no_queue(), pool.alloc_raw(On::no_queue(), MIB).unwrap()).unwrap();
            }
            user.destroy();
        }
    }

    fn a_users_appends_take_turns_with_the_pools(_) {
        let device = device();
        let (queue, api) = (device.create_queue().unwrap(), Api::get().unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| (0..500).for_each(|_| drop(queue.record().unwrap())));
            for _ in 0..500 {
                let barrier = |list: RawQueue| {
                    let list = ze_command_list_handle_t(list.0);
                    api.zeCommandListAppendBarrier(list, Default::default(), 0, std::ptr::null_mut())
                };
                with_list(&queue, barrier).unwrap().unwrap();
            }
        });
    }
}

#[test]
#[ignore = "needs .ci/rigs/level-zero"]
fn the_process_keeps_one_platform_and_its_context() {
    let report = run_in_child(Config::default(), |_| {
        let [first, again] = [(); 2].map(|()| platform().unwrap().devices());
        assert_eq!((first.len(), &first), (2, &again));
    });
    if let Some(report) = report {
        let complaints = report.complaints();
        assert!(
            matches!(complaints[..], [it] if it.contains("zeContextCreate = 1 ")),
            "{complaints:?}"
        );
    }
}
