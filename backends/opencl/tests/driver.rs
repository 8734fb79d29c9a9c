//! What is particular to the OpenCL back end. The conformance suite has the rest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use opencl3::command_queue::{CommandQueue, enqueue_barrier_with_wait_list};
use opencl3::context::Context;
use opencl3::device::CL_DEVICE_SVM_FINE_GRAIN_BUFFER;
use opencl3::event::{CL_COMPLETE, Event, create_user_event, retain_event, set_user_event_status};
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::program::Program;
use streampool_pool::backend::{Driver, Lack, MemorySpec, Provider, RawEvent, RawQueue};
use streampool_pool::internal::DeviceInternals;
use streampool_pool::{Advice, Destination, Device, DevicePtr, MemoryKind, Order};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const SIZE: usize = 1 << 16;

/// A context as a user would have, and our device over it.
struct Own {
    device: Device,
    context: Context,
}

impl Own {
    fn new() -> Outcome<Self> {
        let found = streampool_opencl::platform()?.device(0)?;
        let id = found.dyn_driver().natives().unwrap().device();
        let context = Context::from_device(&opencl3::device::Device::new(id as _))?;
        // SAFETY: the context is live, and `Own` drops the device first.
        let device =
            unsafe { streampool_opencl::platform_in(context.get() as usize) }?.device(0)?;
        Ok(Self { device, context })
    }

    fn driver(&self) -> &dyn Driver {
        self.device.dyn_driver()
    }

    fn queue(&self) -> Outcome<(CommandQueue, RawQueue)> {
        let queue = CommandQueue::create_default_with_properties(&self.context, 0, 0)?;
        let raw = RawQueue(queue.get() as _);
        Ok((queue, raw))
    }

    fn gate(&self) -> Event {
        Event::new(create_user_event(self.context.get()).unwrap())
    }

    fn hold(&self, queue: RawQueue) -> Event {
        let gate = self.gate();
        Event::new(
            // SAFETY: callers pass a live queue, and the list is the one gate.
            unsafe { enqueue_barrier_with_wait_list(queue.0 as _, 1, &gate.get()) }.unwrap(),
        );
        gate
    }

    fn mark(&self, queue: RawQueue) -> Outcome<RawEvent> {
        let event = self.driver().create_event()?;
        // SAFETY: the event is new, and callers pass a live queue.
        unsafe { self.driver().record(event, queue) }?;
        Ok(event)
    }

    /// Reads a slab through a queue of its own.
    fn read(&self, slab: DevicePtr) -> Outcome<Vec<u8>> {
        let ((queue, raw), mut bytes) = (self.queue()?, vec![0; SIZE]);
        // SAFETY: callers pass a whole slab, and `bytes` outlasts the copy.
        unsafe { self.driver().download(raw, bytes.as_mut_ptr(), slab, SIZE) }?;
        queue.finish()?;
        Ok(bytes)
    }

    /// A provider of each kind that the device has. Those that it lacks must be refused.
    fn providers(&self) -> Vec<(MemoryKind, Arc<dyn Provider>)> {
        let fine = self.context.get_svm_mem_capability() & CL_DEVICE_SVM_FINE_GRAIN_BUFFER != 0;
        let open = |kind| {
            let provider = self.driver().provider(MemorySpec::new(kind));
            assert_eq!(provider.is_ok(), fine || kind == MemoryKind::Device);
            Some((kind, provider.ok()?))
        };
        [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared]
            .into_iter()
            .filter_map(open)
            .collect()
    }

    /// Whether the event is still pending after a time in which free work would have run.
    fn is_stuck(&self, event: RawEvent) -> bool {
        std::thread::sleep(Duration::from_millis(50));
        // SAFETY: callers pass an event that they have not destroyed.
        !unsafe { self.driver().is_complete(event) }.unwrap()
    }
}

fn open(gate: &Event) {
    set_user_event_status(gate.get(), CL_COMPLETE).unwrap();
}

macro_rules! tests {
    ($(fn $name:ident($own:ident, $driver:ident) $body:block)*) => {$(
        #[test]
        #[ignore = "needs an OpenCL device, such as PoCL, which .ci/rigs/opencl installs"]
        fn $name() -> Outcome {
            let $own = Own::new()?;
            let $driver = $own.driver();
            // SAFETY: each test passes only its own live handles and slabs.
            unsafe { $body };
            Ok(())
        }
    )*};
}

tests! {
    fn only_queues_and_events_of_the_context_are_taken(own, driver) {
        let natives = driver.natives().unwrap();
        assert_eq!(natives.context()?, own.context.get() as usize);
        assert_eq!(natives.device(), own.context.default_device() as usize);
        let (_queue, raw) = own.queue()?;
        assert_eq!(driver.describe_queue(raw)?.order, Order::InOrder);

        let other = Own::new()?;
        let ((_queue, raw), gate) = (other.queue()?, other.gate());
        assert!(driver.describe_queue(raw).unwrap_err().message.contains("platform_in"));
        assert!(natives.import_event(gate.get() as _).is_err());
        open(&gate);
    }

    fn a_kernel_sees_each_kind_and_the_host_the_fine_grained(own, driver) {
        let source = "kernel void add(global uchar *bytes) { bytes[get_global_id(0)] += 2; }";
        let program = Program::create_and_build_from_source(&own.context, source, "")?;
        let (kernel, (queue, raw)) = (Kernel::create(&program, "add")?, own.queue()?);
        for (kind, provider) in own.providers() {
            let slab = provider.alloc(SIZE)?;
            driver.fill(raw, slab, 1, SIZE)?;
            driver.fill(raw, slab.offset(259), 5, 6)?;
            ExecuteKernel::new(&kernel)
                .set_arg_svm(slab.offset(256).as_ptr::<u8>())
                .set_global_work_size(16)
                .enqueue_nd_range(&queue)?;
            queue.finish()?;

            let mut expected = vec![1; SIZE];
            expected[256..272].fill(3);
            expected[259..265].fill(7);
            assert!(own.read(slab)? == expected);
            assert_eq!(provider.host_accessible(), kind != MemoryKind::Device);
            if provider.host_accessible() {
                assert!(std::slice::from_raw_parts(slab.as_ptr::<u8>(), SIZE) == expected);
            }
            let natives = driver.natives().unwrap();
            assert_eq!(natives.query(slab.offset(SIZE))?, None);
            let block = natives.query(slab.offset(SIZE - 1))?.unwrap();
            assert_eq!((block.base, block.size, block.kind), (slab, SIZE, kind));
            let free = provider.memory_info()?.free;
            natives.free(block)?;
            assert_eq!(provider.memory_info()?.free, free + SIZE);
        }
    }

    fn every_wait_on_an_out_of_order_queue_holds_it(own, driver) {
        let queue = driver.create_queue(Order::OutOfOrder)?;
        assert_eq!(driver.describe_queue(queue)?.order, Order::OutOfOrder);
        let provider = driver.provider(MemorySpec::default())?;
        let (slab, gates) = (provider.alloc(SIZE)?, [own.gate(), own.gate()]);
        driver.fill(queue, slab, 0, SIZE)?;
        driver.synchronize()?;
        for gate in &gates {
            let imported = driver.natives().unwrap().import_event(gate.get() as _)?;
            driver.wait(queue, imported)?;
            driver.natives().unwrap().drop_imported_event(imported, false)?;
        }
        driver.fill(queue, slab, 1, SIZE)?;
        let done = own.mark(queue)?;
        open(&gates[1]);
        let early = (own.is_stuck(done), own.read(slab)?[0]);
        open(&gates[0]);
        driver.synchronize_event(done)?;
        assert_eq!((early, own.read(slab)?[0]), ((true, 0), 1));
    }

    fn a_queue_that_the_user_released_is_waited_for_and_then_let_go(own, driver) {
        let (event, (queue, raw)) = (driver.create_event()?, own.queue()?);
        driver.identify_queue(raw)?;
        let gate = own.hold(raw);
        drop(queue);
        assert!(driver.record_device(event)? && own.is_stuck(event));
        open(&gate);
        driver.synchronize_event(event)?;

        // Each queue and event that is left holds a reference to the context.
        let before = own.context.reference_count()?;
        for _ in 0..100 {
            let (_queue, raw) = own.queue()?;
            driver.identify_queue(raw)?;
        }
        let deadline = Instant::now() + Duration::from_secs(10);
        while own.context.reference_count()? > before {
            assert!(Instant::now() < deadline, "queues were kept");
            driver.synchronize()?;
        }
    }

    fn an_imported_event_is_released_only_if_owned(own, driver) {
        let (natives, gate) = (driver.natives().unwrap(), own.gate());
        retain_event(gate.get()).unwrap();
        for (owned, left) in [(false, 2), (true, 1)] {
            let imported = natives.import_event(gate.get() as _)?;
            assert_eq!(natives.export_event(imported)?, gate.get() as usize);
            natives.drop_imported_event(imported, owned)?;
            assert_eq!(gate.reference_count()?, left);
        }
        open(&gate);
    }

    fn a_failed_command_is_an_error_and_not_completion(own, driver) {
        let gate = own.gate();
        let imported = driver.natives().unwrap().import_event(gate.get() as _)?;
        set_user_event_status(gate.get(), -5).unwrap();
        assert_eq!(driver.is_complete(imported).unwrap_err().code, -5);
    }

    fn prefetching_keeps_contents_and_advice_is_lacking(own, driver) {
        let (hints, (queue, raw)) = (driver.hints().unwrap(), own.queue()?);
        assert_eq!(hints.lacks_advice(Advice::SET_READ_MOSTLY), Some(Lack::Backend));
        let slab = own.providers().last().unwrap().1.alloc(SIZE)?;
        driver.fill(raw, slab, 9, SIZE)?;
        for to in [Destination::Device, Destination::Host] {
            assert_eq!(hints.lacks_prefetch(to), None);
            hints.prefetch(raw, slab.offset(4096), 4096, to)?;
        }
        queue.finish()?;
        assert!(own.read(slab)? == [9; SIZE]);
    }
}
