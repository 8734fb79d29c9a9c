//! Runs one case for `instructions` to count under callgrind, and prints its number of pairs.
//! `shapes` judges the memory that generated programs hold instead.

use std::error::Error;
use std::hint::black_box;
use std::ops::Range;

use streampool_costs::shapes::{KINDS, Shape};
use streampool_costs::{Churn, crowds, play};
use streampool_pool::{DevicePtr, On, Pool, Result};
use streampool_sim::Sim;

const USAGE: &str = "give `raw`, `legacy` or `buffer` and the bytes, `churn LIVE LEAST MOST`, a \
                     case of `crowds.rs` and a count, or `shapes FIRST_SEED COUNT`";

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
        ("legacy", &[bytes]) => {
            // SAFETY: the legacy default stream is never destroyed.
            let on = unsafe { On::bare(pool.device(), pool.device().default_queue()?.raw()) };
            // SAFETY: the block is fresh.
            pairs(|| unsafe { pool.free_raw(on, pool.alloc_raw(on, black_box(bytes))?) })?
        }
        ("buffer", &[bytes]) => pairs(|| pool.alloc(&queue, black_box(bytes)).map(drop))?,
        ("churn", &[live, least, most]) => {
            let (churn, mut blocks) = (Churn::new(live, least..most), vec![DevicePtr::NULL; live]);
            let steps = churn.runs.concat();
            play(&pool, &queue, &mut blocks, &churn.fill)?;
            play(&pool, &queue, &mut blocks, &churn.warm_up)?;
            counted(&mut || play(&pool, &queue, &mut blocks, &steps))?;
            steps.len() / 2
        }
        ("shapes", &[first, count]) => return judge_shapes(first as u64..(first + count) as u64),
        (_, &[count]) => crowds::run(&case, count, counted)?.ok_or(USAGE)?,
        _ => return Err(USAGE.into()),
    };
    println!("{pairs}");
    Ok(())
}

/// Prints the memory that each kind of program holds. Fails if any passes the bound.
fn judge_shapes(seeds: Range<u64>) -> Result<(), Box<dyn Error>> {
    let mut over = Vec::new();
    for (name, kind) in KINDS {
        let mut worst = 0.0f64;
        for seed in seeds.clone() {
            let shape = Shape::new(kind, seed);
            let pool = Pool::builder(&Sim::new().platform().device(0)?).build()?;
            shape.play(&pool)?;
            let held = pool.stats().peak_reserved.saturating_sub(64 << 20);
            let ratio = held as f64 / shape.peak_live as f64;
            worst = worst.max(ratio);
            over.extend((ratio > 1.25).then_some((name, seed)));
        }
        println!("{name}: at most {worst:.2} times the live bytes, plus 64 MiB");
    }
    if over.is_empty() { Ok(()) } else { Err(format!("over 1.25 times: {over:?}").into()) }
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
