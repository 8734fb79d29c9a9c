//! Calls whose cost must not grow with the number of something: promise 8.

use std::hint::black_box;

use streampool_pool::internal::PrivatePools;
use streampool_pool::{DevicePtr, On, Order, Pool, Queue, QueueOptions, Request, Result};
use streampool_sim::{Pace, Sim};

const MIB: usize = 1 << 20;
const ROUNDS: usize = 400;

/// Sets up `case` with `count` of its thing, and has `counted` run it. Returns how many times it
/// did its work, or `None` if there is no such case.
pub fn run(
    case: &str,
    count: usize,
    counted: fn(&mut dyn FnMut() -> Result<()>) -> Result<()>,
) -> Result<Option<usize>> {
    let sim = Sim::builder().memory(4 << 40).pace(Pace::Manual).build();
    let device = sim.platform().device(0)?;
    // A request past the budget waits for the oldest frees, and one at the limit must.
    let (case, lead) = (case.split_once('+').unwrap_or((case, "")), count * 4096);
    let pool = match case.1 {
        "budget" => Pool::builder(&device).pending_budget(lead / 2),
        "limit" => {
            Pool::builder(&device).pending_budget(usize::MAX).limit(lead.next_multiple_of(2 * MIB))
        }
        _ => Pool::builder(&device).pending_budget(usize::MAX),
    };
    let (case, pool, queue) = (case.0, pool.build()?, device.create_queue()?);
    let repeat = |work: &mut dyn FnMut() -> Result<()>| {
        (0..ROUNDS / 4).try_for_each(|_| work())?;
        counted(&mut || (0..ROUNDS).try_for_each(|_| work())).map(|()| Some(ROUNDS))
    };
    let stats = || black_box(pool.stats());
    let aligned = Request::new(4096).alignment(1 << 16);
    let rounds = match case {
        "declared-uses" | "scattered-uses" | "no-queue" | "out-of-order" => {
            let busy = device.create_queue_with(QueueOptions::new().order(Order::OutOfOrder))?;
            let block = pool.alloc(&busy, 256)?;
            sim.kernel(&busy, block.ptr(), 256);
            let mut work = || match case {
                "declared-uses" => pool.alloc(&queue, 4096)?.record_use(&busy),
                // A live block after each keeps the pending ones from merging.
                "scattered-uses" => {
                    let block = pool.alloc(&queue, 4096)?;
                    pool.alloc_raw(&queue, 4096).and_then(|_| block.record_use(&busy))
                }
                "no-queue" => pair(&pool, On::no_queue(), 4096),
                _ => pair(&pool, On::queue(&busy), 4096),
            };
            (0..count + ROUNDS).try_for_each(|_| work())?;
            repeat(&mut work)
        }
        "stats-holes" => {
            holes(&pool, &queue, count, 4096).and_then(|()| repeat(&mut || Ok(_ = stats())))
        }
        "aligned-holes" => {
            holes(&pool, &queue, count, 4096)?;
            repeat(&mut || pool.alloc_raw(&queue, aligned).map(drop))
        }
        "growth-holes" => {
            holes(&pool, &queue, count, 3 * MIB / 2)?;
            repeat(&mut || pool.alloc_raw(&queue, 1024 * MIB).map(drop))
        }
        "private-holes" => {
            let (private, id) = (PrivatePools::new(&pool, || false), (0, 1));
            let alloc =
                |size| private.alloc(id, queue.raw(), size).map(|it| DevicePtr::new(it.start));
            // SAFETY: no work uses the blocks.
            let free = |ptr| unsafe { private.free(id, ptr) };
            private.retain(id, None)?;
            let blocks = (0..2 * count).map(|_| alloc(4096)).collect::<Result<Vec<_>>>()?;
            blocks.into_iter().step_by(2).try_for_each(free)?;
            repeat(&mut || free(alloc(2048)?))
        }
        "living-queues" | "dead-queues" => {
            let mut queues =
                (0..count).map(|_| device.create_queue()).collect::<Result<Vec<_>>>()?;
            queues.iter().try_for_each(|queue| pair(&pool, On::queue(queue), 4096))?;
            queues.retain(|_| case == "living-queues");
            device.synchronize()?;
            repeat(&mut || pair(&pool, On::queue(&queue), aligned).map(|()| _ = stats()))
        }
        "pools" => {
            let pools =
                (0..count).map(|_| Pool::builder(&device).build()).collect::<Result<Vec<_>>>()?;
            pools.iter().try_for_each(|pool| pair(pool, On::queue(&queue), 4096))?;
            repeat(&mut || {
                let ptr = pools[0].alloc_raw(&queue, 4096)?;
                // SAFETY: the block is fresh.
                unsafe { device.pool_of(ptr)?.expect("it has a pool").free_raw(&queue, ptr) }?;
                queue.synchronize()
            })
        }
        "free-pages" => {
            let phase = |size| {
                let blocks = (0..count * 2 * MIB / size).map(|_| pool.alloc(&queue, size));
                blocks.collect::<Result<Vec<_>>>().map(drop)
            };
            phase(MIB)?;
            counted(&mut || phase(64 * MIB).and_then(|()| phase(MIB))).map(|()| Some(count))
        }
        _ => Ok(None),
    };
    // Tearing it all down would take longer than the case.
    std::mem::forget((pool, queue, device, sim));
    rounds
}

fn pair(pool: &Pool, on: On, request: impl Into<Request>) -> Result<()> {
    // SAFETY: the block is fresh.
    unsafe { pool.free_raw(on, pool.alloc_raw(on, request)?) }
}

/// Leaves `count` free ranges of `size`, each between two live blocks.
fn holes(pool: &Pool, queue: &Queue, count: usize, size: usize) -> Result<()> {
    let blocks = (0..2 * count).map(|_| pool.alloc_raw(queue, size)).collect::<Result<Vec<_>>>()?;
    // SAFETY: no work uses the blocks.
    blocks.into_iter().step_by(2).try_for_each(|ptr| unsafe { pool.free_raw(queue, ptr) })
}
