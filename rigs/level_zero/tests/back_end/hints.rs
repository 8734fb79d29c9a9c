//! Advice and prefetching.

use streampool_level_zero::internal::sys::*;
use streampool_pool::backend::Lack;
use streampool_pool::{Advice, Destination, Hint, MemoryKind, Platform};
use streampool_sim::Call;

use crate::{List, MIB, devices, provider};

rig_tests! {
    fn each_flag_arrives_as_its_namesake(rig) {
        let [device] = devices();
        let (memory, list) = (provider(&device, MemoryKind::Shared), List::new(&device));
        let (hints, slab) = (device.hints().unwrap(), memory.alloc(MIB).unwrap());
        let mut applied = 0;
        for (name, flag) in (Advice::all() - Advice::DEFAULT).iter_names() {
            let name = name.replace("PREFERRED_LOCATION_HOST", "SYSTEM_MEMORY_PREFERRED_LOCATION");
            let name = format!("ZE_MEMORY_ADVICE_{name}");
            let Some((_, namesake)) = CONSTANTS.iter().find(|constant| constant.0 == name) else {
                assert_eq!(hints.lacks_advice(flag), Some(Lack::Backend));
                continue;
            };
            assert_eq!(hints.lacks_advice(flag), None);
            hints.advise(list.raw, slab, MIB, flag).unwrap();
            assert_eq!(rig.log().advice.last(), Some(namesake), "{name}");
            applied += 1;
        }
        assert_eq!(applied, 10);
        memory.free(slab, MIB).unwrap();
    }

    fn read_mostly_and_a_preferred_device_replace_each_other(rig) {
        let [device] = devices();
        let (memory, list) = (provider(&device, MemoryKind::Shared), List::new(&device));
        let (hints, slab) = (device.hints().unwrap(), memory.alloc(MIB).unwrap());
        hints.advise(list.raw, slab, 256, Advice::SET_READ_MOSTLY).unwrap();
        hints.advise(list.raw, slab.offset(256), 256, Advice::SET_PREFERRED_LOCATION).unwrap();
        let replaced = [ZE_MEMORY_ADVICE_CLEAR_READ_MOSTLY, ZE_MEMORY_ADVICE_SET_PREFERRED_LOCATION];
        assert!(rig.log().advice.ends_with(&replaced));
        hints.advise(list.raw, slab, 256, Advice::SET_READ_MOSTLY).unwrap();
        memory.free(slab, MIB).unwrap();
    }

    fn of_those_two_in_one_call_the_one_left_out_is_named(_rig) {
        let [driver] = devices();
        // SAFETY: it has one device.
        let device = unsafe { Platform::new("level-zero", vec![driver]) }.device(0).unwrap();
        let pool = device.default_pool(MemoryKind::Shared).unwrap();
        let buffer = pool.alloc(&device.create_queue().unwrap(), MIB).unwrap();
        let both = Advice::SET_READ_MOSTLY | Advice::SET_PREFERRED_LOCATION;
        let warning = buffer.advise(0, MIB, both, &[]).unwrap().warning.unwrap();
        assert_eq!(warning.ignored, Hint::Advice(Advice::SET_READ_MOSTLY));
    }

    fn prefetches_go_only_to_the_device(rig) {
        let [device] = devices();
        let (memory, list) = (provider(&device, MemoryKind::Shared), List::new(&device));
        let (hints, slab) = (device.hints().unwrap(), memory.alloc(MIB).unwrap());
        assert_eq!(hints.lacks_prefetch(Destination::Host), Some(Lack::Backend));
        assert_eq!(hints.lacks_prefetch(Destination::Device), None);
        hints.prefetch(list.raw, slab, MIB, Destination::Device).unwrap();
        assert_eq!(rig.sim.calls(Call::Prefetch), 1);
        list.finish();
        memory.free(slab, MIB).unwrap();
    }

    fn a_device_without_shared_memory_lacks_every_hint(_, shared: false) {
        let [device] = devices();
        let (hints, lack) = (device.hints().unwrap(), Some(Lack::Device("shared memory")));
        assert_eq!(hints.lacks_advice(Advice::SET_READ_MOSTLY), lack);
        assert_eq!(hints.lacks_prefetch(Destination::Device), lack);
    }
}
