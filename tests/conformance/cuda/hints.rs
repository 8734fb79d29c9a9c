//! What hints and native handles come to, as CUDA itself reports it.

use std::ptr::null_mut;

use cudarc::driver::sys::CUmem_range_attribute::{self, *};
use cudarc::driver::sys::CUresult;
use streampool::{Advice, Destination, DevicePtr, MemoryKind, Native, On, Ownership};

use super::sys::{Gpu, cu, stream};
use crate::fixture::{Case, Fixture, KIB, MIB, Outcome, cases, needs};

const DEVICE: i32 = 0;
const HOST: i32 = -1;
const NOBODY: i32 = -2;
const NO_ADVICE: [i32; 3] = [0, NOBODY, NOBODY];

pub fn all() -> Vec<Case> {
    let shared: Vec<Case> =
        cases![hints_are_read_back, advice_ends_with_its_block, neighbours_keep_their_own_advice,];
    let shared = shared.into_iter().map(|case| case.in_memory(MemoryKind::Shared));
    let plain: Vec<Case> = cases![native_handles_are_cudas];
    shared.chain(plain).collect()
}

/// The value that the whole range has, or the default if its pages differ.
fn read(attribute: CUmem_range_attribute, ptr: DevicePtr, len: usize) -> i32 {
    let (_current, mut value) = (Gpu::get(0).enter(), 0i32);
    cu!(cuMemRangeGetAttribute((&raw mut value).cast(), 4, attribute, ptr.addr() as u64, len));
    value
}

fn advice(ptr: DevicePtr, len: usize) -> [i32; 3] {
    let attributes = [
        CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY,
        CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION,
        CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY,
    ];
    attributes.map(|attribute| read(attribute, ptr, len))
}

fn needs_hints(t: &Fixture) -> Outcome {
    let lack = t.driver().hints().unwrap().lacks_prefetch(Destination::Device);
    needs(lack.is_none(), "no concurrent managed access")
}

fn hints_are_read_back(t: &Fixture) -> Outcome {
    const SIZE: usize = 100_000;
    needs_hints(t)?;
    let buffer = t.device.default_pool(t.memory)?.alloc(&t.device.create_queue()?, SIZE)?;
    for (flags, expected) in [
        (Advice::SET_READ_MOSTLY | Advice::BIAS_CACHED, [1, NOBODY, NOBODY]),
        (Advice::SET_PREFERRED_LOCATION | Advice::SET_ACCESSED_BY_HOST, [1, DEVICE, HOST]),
        (Advice::SET_PREFERRED_LOCATION_HOST | Advice::CLEAR_READ_MOSTLY, [0, HOST, HOST]),
        (Advice::DEFAULT | Advice::SET_ACCESSED_BY_DEVICE, [0, NOBODY, DEVICE]),
        (Advice::DEFAULT, NO_ADVICE),
    ] {
        buffer.advise(0, SIZE, flags, &[])?;
        assert_eq!(advice(buffer.ptr(), SIZE), expected, "{flags:?}");
    }
    for (to, location) in [(Destination::Device, DEVICE), (Destination::Host, HOST)] {
        buffer.prefetch(0, SIZE, to, &[])?.event.synchronize()?;
        let found = read(CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION, buffer.ptr(), SIZE);
        assert_eq!(found, location);
    }
    Ok(())
}

fn advice_ends_with_its_block(t: &Fixture) -> Outcome {
    const SIZE: usize = 2 * MIB;
    needs_hints(t)?;
    let (pool, [owner, other]) = (t.pool_with(|builder| builder.limit(SIZE))?, t.lanes());
    let flags =
        Advice::SET_READ_MOSTLY | Advice::SET_PREFERRED_LOCATION | Advice::SET_ACCESSED_BY_HOST;
    let mut ptr = owner.alloc(&pool, SIZE);
    for adviser in [owner.on(), other.on(), On::no_queue()] {
        // Neither the advice nor its end may wait for the device.
        let hold = t.hold(&owner);
        // SAFETY: the block is a pool's.
        unsafe { t.device.advise(adviser, ptr, SIZE, flags, &[]) }?;
        assert_eq!(advice(ptr, SIZE), [1, DEVICE, HOST]);
        owner.free(&pool, ptr);
        let earlier = std::mem::replace(&mut ptr, owner.alloc(&pool, SIZE));
        assert_eq!(ptr, earlier);
        for page in [0, SIZE / 2, SIZE - 1] {
            assert_eq!(advice(ptr.offset(page), 1), NO_ADVICE);
        }
        hold.release();
    }
    owner.free(&pool, ptr);
    Ok(())
}

fn neighbours_keep_their_own_advice(t: &Fixture) -> Outcome {
    needs_hints(t)?;
    let (queue, packed) = (t.device.create_queue()?, t.pool()?);
    for (pool, size) in [(t.device.default_pool(t.memory)?, 100), (packed, MIB + 5 * KIB)] {
        let [before, middle, after] = [(); 3].map(|()| pool.alloc(&queue, size).unwrap());
        let centre = |ptr: DevicePtr| advice(ptr.offset(size / 2), 1);
        assert_eq!(middle.advise(0, size, Advice::SET_READ_MOSTLY, &[])?.warning, None);
        assert_eq!(centre(middle.ptr()), [1, NOBODY, NOBODY]);
        for end in
            [&before, &after].into_iter().flat_map(|it| [0, size - 1].map(|at| it.ptr().offset(at)))
        {
            assert_eq!(advice(end, 1), NO_ADVICE);
        }
        after.advise(0, size, Advice::SET_READ_MOSTLY, &[])?;
        drop(middle);
        assert_eq!(centre(after.ptr()), [1, NOBODY, NOBODY]);
    }
    Ok(())
}

fn native_handles_are_cudas(t: &Fixture) -> Outcome {
    let (_current, queue) = (Gpu::get(0).enter(), t.device.create_queue()?);
    let (mut context, mut event) = (null_mut(), null_mut());
    cu!(cuCtxGetCurrent(&mut context));
    let (context, device) = (Native::new("cuda", context.addr()), Native::new("cuda", 0));
    assert_eq!(t.device.platform().wrap_context(device, context)?, t.device);

    let ours = queue.record()?;
    let ours = std::ptr::with_exposed_provenance_mut(ours.native()?.raw());
    cu!(cuEventSynchronize(ours));
    cu!(cuEventCreate(&mut event, 0));
    cu!(cuEventRecord(event, stream(queue.raw())));
    let native = Native::new("cuda", event.expose_provenance());
    // SAFETY: the event is live until the second wrapper destroys it.
    unsafe {
        t.device.wrap_event(native, Ownership::Borrowed)?.synchronize()?;
        assert_eq!(cudarc::driver::sys::cuEventQuery(event), CUresult::CUDA_SUCCESS);
        queue.wait(&t.device.wrap_event(native, Ownership::Owned)?)?;
    }
    Ok(queue.synchronize()?)
}
