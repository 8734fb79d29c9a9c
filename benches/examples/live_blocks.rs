//! Churns with a given number of live blocks, for `instructions.sh` to count under callgrind.

use anyhow::{Context, Result};
use streampool::{Backend, Pool};
use streampool_bench::cases::Churn;
use streampool_cli::replay::Player;
use streampool_cli::trace::Operation;

fn main() -> Result<()> {
    let live = std::env::args().nth(1).context("give the number of live blocks")?.parse()?;
    let churn = Churn::of_small_blocks(live);
    let pool = Pool::builder(&Backend::Sim.platform()?.device(0)?).build()?;
    let mut player = Player::new(&pool, 1, live)?;
    let [warm_up, runs @ ..] = &churn.runs;
    let operations = runs.concat();
    player.play(&churn.fill)?;
    player.play(warm_up)?;
    counted(&mut player, &operations)?;
    println!("{}", operations.len());
    Ok(())
}

/// Callgrind counts only inside this function.
#[inline(never)]
fn counted(player: &mut Player<Pool>, operations: &[Operation]) -> Result<()> {
    std::hint::black_box(player.play(operations))?;
    Ok(())
}
