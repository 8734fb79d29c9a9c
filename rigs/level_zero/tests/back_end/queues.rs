//! Devices and command lists.

use streampool_level_zero::internal::sys::ZE_COMMAND_QUEUE_FLAG_IN_ORDER;
use streampool_pool::backend::{DriverErrorKind, Fencing, Identity, QueueInfo, RawQueue};
use streampool_pool::{MemoryKind, Order};
use streampool_sim::Pace;

use crate::user::User;
use crate::{GIB, List, MIB, devices, provider};

/// Waiting for the device covers live lists and destroyed ones.
fn synchronize_runs_all_work(sim: &streampool_sim::Sim) {
    sim.set_pace(Pace::Manual);
    let [device] = devices();
    let (live, destroyed) = (List::new(&device), List::new(&device));
    let marks = [live.record(), destroyed.record()];
    drop(destroyed);
    assert!(!marks.iter().any(|mark| mark.is_complete()));
    device.synchronize().unwrap();
    assert!(marks.iter().all(|mark| mark.is_complete()));
    assert_eq!(sim.usage().queues, 1);
}

rig_tests! {
    fn devices_are_described(_) {
        let [first, second] = devices().map(|device| device.info());
        assert_eq!((first.name.as_str(), first.total_memory), ("Simulated accelerator", 30 * GIB));
        assert!(first.accelerator && first.uuid.is_some() && first.uuid != second.uuid);
    }

    fn no_device_is_a_reason(_, devices: 0) {
        assert_eq!(streampool_level_zero::internal::drivers().err().unwrap(), "no Level Zero driver has a GPU");
    }

    fn own_lists_are_fenced_late_and_told_apart(_) {
        let [first, second] = devices();
        let list = List::with(&second, Order::OutOfOrder);
        let info = QueueInfo::new(1, Order::OutOfOrder, Fencing::Late);
        assert_eq!(first.describe_queue(list.raw).unwrap(), info);

        let (raw, id) = (list.raw, second.identify_queue(list.raw).unwrap());
        drop(list);
        let next = List::new(&second);
        assert_eq!(next.raw, raw, "the driver reuses the handle");
        assert!(matches!(id, Identity::Unique(_)) && second.identify_queue(raw).unwrap() != id);
    }

    fn destroying_a_busy_list_does_not_wait(rig) {
        let [device] = devices();
        let list = List::new(&device);
        let hold = rig.sim.hold(list.raw);
        let mark = list.record();
        drop(list);
        assert_eq!((rig.sim.host_waits(), rig.sim.usage().queues), (0, 1));
        drop(hold);
        assert!(mark.is_complete());
        let _next = List::new(&device);
        assert_eq!(rig.sim.usage().queues, 1);
    }

    fn threads_share_a_list(_) {
        let [device] = devices();
        let memory = provider(&device, MemoryKind::Device);
        let slab = memory.alloc(MIB).unwrap();
        let wrapped = RawQueue(User::beside(&*device).list(ZE_COMMAND_QUEUE_FLAG_IN_ORDER).0);
        for list in [List::new(&device), List { device: &device, raw: wrapped }] {
            std::thread::scope(|scope| {
                for _ in 0..4 {
                    scope.spawn(|| for _ in 0..200 {
                        device.fill(list.raw, slab, 1, 16).unwrap();
                        list.wait(&list.record());
                    });
                }
            });
            list.finish();
        }
        memory.free(slab, MIB).unwrap();
    }

    fn synchronize_on_a_current_driver(rig) {
        synchronize_runs_all_work(&rig.sim);
    }

    fn synchronize_on_an_older_driver(rig, current: false) {
        synchronize_runs_all_work(&rig.sim);
    }

    fn wrapped_lists_are_fenced_in_the_call(_) {
        let [device, other] = devices();
        for (flags, order) in [(ZE_COMMAND_QUEUE_FLAG_IN_ORDER, Order::InOrder), (0, Order::OutOfOrder)] {
            let list = List { device: &other, raw: RawQueue(User::beside(&*other).list(flags).0) };
            let info = QueueInfo::new(1, order, Fencing::InCall);
            assert_eq!(device.describe_queue(list.raw).unwrap(), info);
            assert_eq!(other.identify_queue(list.raw).unwrap(), Identity::Unknown);
        }
    }

    fn an_older_driver_is_not_trusted_about_wrapped_lists(_, current: false) {
        let [device] = devices();
        let raw = RawQueue(User::beside(&*device).list(ZE_COMMAND_QUEUE_FLAG_IN_ORDER).0);
        let list = List { device: &device, raw };
        assert_eq!(device.describe_queue(list.raw).unwrap().order, Order::OutOfOrder);
        assert_eq!(device.synchronize().unwrap_err().kind, DriverErrorKind::Unsupported);
    }

    fn a_list_of_another_context_is_refused(_) {
        let ([device], user) = (devices(), User::new());
        let list = user.list(0);
        let error = device.describe_queue(RawQueue(list.0)).unwrap_err();
        assert!(error.message.contains("another context"), "{error}");
        user.api.zeCommandListDestroy(list).unwrap();
        user.destroy();
    }
}
