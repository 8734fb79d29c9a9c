//! Events keep CUDA's rules.

use streampool_pool::backend::DriverErrorKind;
use streampool_pool::{MemoryKind, Order};
use streampool_sim::{Call, Fault, Pace};

use crate::{List, MIB, Mark, devices, provider};

rig_tests! {
    fn a_record_replaces_one_in_flight(rig) {
        let [device] = devices();
        let (busy, idle) = (List::new(&device), List::new(&device));
        assert!(Mark { device: &device, raw: device.create_event().unwrap() }.is_complete());

        let _hold = rig.sim.hold(busy.raw);
        let mark = busy.record();
        assert!(!mark.is_complete());
        device.record(mark.raw, idle.raw).unwrap();
        assert!(mark.is_complete());
        device.record(mark.raw, busy.raw).unwrap();
        assert!(!mark.is_complete());
    }

    fn a_wait_outlasts_its_event(rig) {
        let [device, other] = devices();
        for order in [Order::InOrder, Order::OutOfOrder] {
            let (busy, idle) = (List::with(&device, order), List::new(&device));
            let waiter = List::with(&other, order);
            let (signal_hold, wait_hold) = (rig.sim.hold(busy.raw), rig.sim.hold(waiter.raw));
            let mark = busy.record();
            waiter.wait(&mark);
            device.record(mark.raw, idle.raw).unwrap();
            drop(mark);
            let after = waiter.record();

            // The event fires while the wait is still queued, and must not be reset under it.
            drop(signal_hold);
            (0..100).for_each(|_| idle.finish());
            device.synchronize().unwrap();
            assert!(!after.is_complete());
            drop(wait_hold);
            assert!(after.is_complete());
        }
    }

    fn records_and_waits_order_an_out_of_order_list(rig) {
        rig.sim.set_pace(Pace::Manual);
        let [device] = devices();
        let memory = provider(&device, MemoryKind::Device);
        let slab = memory.alloc(MIB).unwrap();
        let [writer, reader] = [(); 2].map(|()| List::with(&device, Order::OutOfOrder));
        let mut bytes = [0; 8];
        for at in 0..8 {
            device.fill(writer.raw, slab.offset(at), at as u8 + 1, 1).unwrap();
        }
        reader.wait(&writer.record());
        device.download(reader.raw, bytes.as_mut_ptr(), slab, 8).unwrap();
        reader.finish();
        assert_eq!(bytes, [1, 2, 3, 4, 5, 6, 7, 8]);
        memory.free(slab, MIB).unwrap();
    }

    fn events_and_queries_stay_bounded(rig) {
        const ROUNDS: u64 = 5000;
        const LAG: u64 = 200;
        rig.sim.set_pace(Pace::Lag(LAG));
        let [device] = devices();
        let (first, second) = (List::new(&device), List::new(&device));
        for _ in 0..ROUNDS {
            second.wait(&first.record());
            rig.sim.tick();
        }
        // Each round has a record and a wait in flight.
        assert!(rig.events() as u64 <= 2 * 2 * LAG + 8, "{} events", rig.events());
        assert!(rig.sim.calls(Call::IsComplete) <= 4 * 2 * ROUNDS);
        assert_eq!(rig.sim.host_waits(), 0);
    }

    fn a_failed_record_keeps_the_earlier_one(rig) {
        let [device] = devices();
        let (busy, idle) = (List::new(&device), List::new(&device));
        let hold = rig.sim.hold(busy.raw);
        let mark = busy.record();
        rig.sim.inject(Fault::nth(0).of([Call::Record]).kind(DriverErrorKind::OutOfMemory));
        let error = device.record(mark.raw, idle.raw).unwrap_err();
        rig.sim.clear_faults();
        assert_eq!((error.kind, error.call), (DriverErrorKind::OutOfMemory, "zeCommandListAppendBarrier"));
        assert_eq!(error.message, "ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY");
        assert!(!mark.is_complete());
        drop(hold);
        assert!(mark.is_complete());
    }
}
