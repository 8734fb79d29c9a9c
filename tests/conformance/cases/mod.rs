//! The cases that every back end runs.

mod blocks;
mod driver;
mod exhaustion;
mod hints;
mod kinds;
mod misuse;
mod natives;
mod order;
mod pages;
mod pools;
mod reports;
mod sleep;
mod threads;
mod undeclared;

use crate::fixture::Case;

pub fn all() -> Vec<Case> {
    let modules = [
        driver::all,
        blocks::all,
        misuse::all,
        order::all,
        undeclared::all,
        threads::all,
        pools::all,
        exhaustion::all,
        pages::all,
        sleep::all,
        kinds::all,
        hints::all,
        natives::all,
        reports::all,
    ];
    modules.into_iter().flat_map(|cases| cases()).collect()
}
