//! Churns with a given number of live blocks, for `instructions.sh` to count under callgrind.

use anyhow::{Result, bail};
use streampool::Pool;
use streampool::sim::Sim;
use streampool_bench::cases::Churn;
use streampool_cli::replay::Player;
use streampool_cli::trace::Operation;

fn main() -> Result<()> {
    let numbers =
        std::env::args().skip(1).map(|text| text.parse()).collect::<Result<Vec<_>, _>>()?;
    let [live, least, most] = numbers[..] else { bail!("give live blocks, least and most bytes") };
    let churn = Churn::new(live, least..most);
    let sim = Sim::builder().memory(4 << 40).build();
    let pool = Pool::builder(&sim.platform().device(0)?).build()?;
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
