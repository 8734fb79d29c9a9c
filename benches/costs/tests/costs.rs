//! Costs that can be counted instead of timed: driver calls, heap allocations and host memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use streampool_costs::{Churn, play};
use streampool_host::Options;
use streampool_pool::{Backing, DevicePtr, Pool, Queue};

/// Counts for each thread, so that tests can run side by side.
struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    static BYTES: Cell<isize> = const { Cell::new(0) };
}

// SAFETY: it only counts, and passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.set(BYTES.get() + layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static HEAP: Counting = Counting;

fn pool(backing: Backing) -> Pool {
    let device = Options::new().memory(256 << 30).platform().unwrap().device(0).unwrap();
    Pool::builder(&device).backing(backing).build().unwrap()
}

fn assert_warm_pairs_are_free(pair: impl Fn(&Pool, &Queue, usize)) {
    for backing in [Backing::Pages, Backing::Slabs] {
        for bytes in [256, 1 << 20, 64 << 20] {
            let pool = pool(backing);
            let queue = pool.device().create_queue().unwrap();
            let cost = |pairs| {
                let (calls, allocations) = (pool.stats().driver_calls, ALLOCATIONS.get());
                (0..pairs).for_each(|_| pair(&pool, &queue, bytes));
                let allocations = ALLOCATIONS.get() - allocations;
                (pool.stats().driver_calls - calls, allocations)
            };
            let (calls, allocations) = cost(10);
            assert!(calls > 0 && allocations > 0, "the counters missed the first pairs' costs");
            assert_eq!(cost(100_000), (0, 0), "{bytes} bytes on {backing:?}");
        }
    }
}

#[test]
fn a_raw_pair_makes_no_driver_call_and_no_heap_allocation() {
    assert_warm_pairs_are_free(|pool, queue, bytes| {
        let ptr = pool.alloc_raw(queue, bytes).unwrap();
        // SAFETY: the block is fresh.
        unsafe { pool.free_raw(queue, ptr).unwrap() };
    });
}

#[test]
fn a_buffer_pair_makes_no_driver_call_and_no_heap_allocation() {
    assert_warm_pairs_are_free(|pool, queue, bytes| drop(pool.alloc(queue, bytes).unwrap()));
}

#[test]
fn a_live_block_takes_at_most_128_bytes_of_host_memory() {
    const BLOCKS: usize = 1_000_000;
    let churn = Churn::new(BLOCKS, 256..8 << 10);
    let pool = pool(Backing::Auto);
    let (queue, mut blocks) =
        (pool.device().create_queue().unwrap(), vec![DevicePtr::NULL; BLOCKS]);
    let before = BYTES.get();
    for part in [&churn.fill, &churn.warm_up].into_iter().chain(&churn.runs) {
        play(&pool, &queue, &mut blocks, part).unwrap();
    }
    let each = (BYTES.get() - before) as f64 / BLOCKS as f64;
    println!("{each:.1} bytes a block");
    assert!((1.0..=128.0).contains(&each), "{each:.1} bytes a block");
    play(&pool, &queue, &mut blocks, &churn.drain).unwrap();
}
