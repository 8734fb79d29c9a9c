//! Runs one case for `instructions` to count under callgrind, and prints its number of pairs.

use std::error::Error;
use std::hint::black_box;

use streampool_costs::{Churn, play};
use streampool_pool::{DevicePtr, Pool, Result};
use streampool_sim::Sim;

const USAGE: &str = "give `raw BYTES`, `buffer BYTES` or `churn LIVE LEAST MOST`";

fn main() -> Result<(), Box<dyn Error>> {
    let mut words = std::env::args().skip(1);
    let case = words.next().ok_or(USAGE)?;
    let numbers = words.map(|word| word.parse()).collect::<Result<Vec<usize>, _>>()?;
    let sim = Sim::builder().memory(4 << 40).build();
    let pool = Pool::builder(&sim.platform().device(0)?).build()?;
    let queue = pool.device().create_queue()?;
    let pairs = match (&*case, &numbers[..]) {
        ("raw", &[bytes]) => pairs(|| {
            let ptr = pool.alloc_raw(&queue, black_box(bytes))?;
            // SAFETY: the block is fresh.
            unsafe { pool.free_raw(&queue, black_box(ptr)) }
        })?,
        ("buffer", &[bytes]) => pairs(|| pool.alloc(&queue, black_box(bytes)).map(drop))?,
        ("churn", &[live, least, most]) => {
            let (churn, mut blocks) = (Churn::new(live, least..most), vec![DevicePtr::NULL; live]);
            let steps = churn.runs.concat();
            play(&pool, &queue, &mut blocks, &churn.fill)?;
            play(&pool, &queue, &mut blocks, &churn.warm_up)?;
            counted(&mut || play(&pool, &queue, &mut blocks, &steps))?;
            steps.len() / 2
        }
        _ => return Err(USAGE.into()),
    };
    println!("{pairs}");
    Ok(())
}

fn pairs(pair: impl Fn() -> Result<()>) -> Result<usize> {
    let mut run = || (0..Churn::PAIRS).try_for_each(|_| pair());
    run()?;
    counted(&mut run)?;
    Ok(Churn::PAIRS)
}

/// Callgrind counts only inside this function.
#[inline(never)]
fn counted(work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    black_box(black_box(work)())
}
