//! A producer and a consumer on two queues, sharing one pool. Runs on a GPU, or else on the host.

use streampool::{Pool, Result};

const MIB: usize = 1 << 20;

fn main() -> Result<()> {
    let device = streampool::default_device()?;
    println!("{} ({})", device.info().name, device.platform().name());

    let pool = Pool::builder(&device).limit(64 * MIB).build()?;
    let (producer, consumer) = (device.create_queue()?, device.create_queue()?);
    let mut latest = pool.alloc(&consumer, 8 * MIB)?;

    // The host runs ahead of the device here, and still 800 MiB of batches fit in the limit.
    for number in 1..=100 {
        let mut batch = pool.alloc(&producer, 8 * MIB)?;
        batch.fill(number)?;
        batch.move_to(&consumer)?; // the consumer waits for the fill; the host does not
        latest.copy_from(&batch)?;
    } // each batch is freed after the consumer's copy

    let mut last = [0];
    latest.read(0, &mut last)?;
    let stats = pool.stats();
    println!("last batch: {}", last[0]);
    println!("{} allocations in {} MiB", stats.allocs, stats.peak_reserved / MIB);
    println!("the pool made the host wait {} times", stats.host_waits);

    // Running out of memory is an ordinary error, which says what to try.
    if let Err(error) = pool.alloc(&producer, 100 * MIB) {
        println!("{error}");
    }
    Ok(())
}
