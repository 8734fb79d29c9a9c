//! Native handles, both ways.

use streampool_level_zero::internal::sys::*;
use streampool_pool::backend::ForeignBlock;
use streampool_pool::{DevicePtr, MemoryKind};
use streampool_sim::Pace;

use crate::user::User;
use crate::{List, MIB, devices, provider};

rig_tests! {
    fn an_exported_event_is_the_last_record(rig) {
        let [device] = devices();
        let (list, api) = (List::new(&device), Api::get().unwrap());
        let hold = rig.sim.hold(list.raw);
        let mark = list.record();
        let native = ze_event_handle_t(device.natives().unwrap().export_event(mark.raw).unwrap());
        assert_eq!(api.zeEventQueryStatus(native).unwrap_err().code, ZE_RESULT_NOT_READY.into());
        drop(hold);
        api.zeEventQueryStatus(native).unwrap();
    }

    fn an_imported_event_is_destroyed_if_owned_and_only_after_its_waits(rig) {
        let [device] = devices();
        let (user, natives) = (User::beside(&*device), device.natives().unwrap());
        let (busy, waiter) = (List::new(&device), List::new(&device));
        for owned in [true, false] {
            let hold = rig.sim.hold(busy.raw);
            let (native, pool) = user.signal(busy.raw.0);
            let event = natives.import_event(native.0).unwrap();
            assert_eq!(natives.export_event(event).unwrap(), native.0);
            device.wait(waiter.raw, event).unwrap();
            natives.drop_imported_event(event, owned).unwrap();
            assert!(!waiter.record().is_complete());
            drop(hold);
            device.synchronize().unwrap();
            // The driver refuses a second destruction, and a pool that still has its event.
            if !owned {
                user.api.zeEventDestroy(native).unwrap();
            }
            user.api.zeEventPoolDestroy(pool).unwrap();
        }
    }

    fn a_query_finds_any_allocation_of_the_context(_) {
        let [first, second] = devices();
        let natives = first.natives().unwrap();
        for (kind, ordinal) in [(MemoryKind::Device, 1), (MemoryKind::Shared, 1), (MemoryKind::Host, 0)] {
            let memory = provider(&second, kind);
            let slab = memory.alloc(MIB).unwrap();
            let found = natives.query(slab.offset(MIB - 1)).unwrap();
            assert_eq!(found, Some(ForeignBlock::new(slab, MIB, kind, ordinal)));
            memory.free(slab, MIB).unwrap();
        }
        assert_eq!(natives.query(DevicePtr::from_ptr(&raw const natives)).unwrap(), None);
        assert_eq!(natives.query(DevicePtr::NULL).unwrap(), None);
    }

    fn foreign_memory_is_freed_after_its_work(rig) {
        rig.sim.set_pace(Pace::Manual);
        let [device] = devices();
        let (natives, list) = (device.natives().unwrap(), List::new(&device));
        let ptr = DevicePtr::from_ptr(User::beside(&*device).alloc(MIB).unwrap());
        rig.sim.kernel(list.raw, ptr, MIB);
        natives.free(natives.query(ptr).unwrap().unwrap()).unwrap();
        assert_eq!(rig.sim.usage().held, 0);
    }
}
