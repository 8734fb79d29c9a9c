//! Any sequence of C calls on the host back end, with right and wrong arguments.
//!
//! A model of the blocks says what each call must answer. Every block carries a byte of its own,
//! and every struct has exactly the bytes that it claims, so that the sanitizer sees an overrun.

#![no_main]

mod arguments;
mod blocks;
mod extras;
mod growable;
mod tags;
mod world;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use libfuzzer_sys::fuzz_target;

use crate::arguments::{Size, Version};
use crate::blocks::{Alloc, Free, Mistake};
use crate::growable::Grow;
use crate::tags::Sleep;
use crate::world::{NewPool, NewQueue, World};

/// Indices wrap around whatever exists.
#[derive(Arbitrary, Debug)]
enum Step {
    NewPool(NewPool),
    DestroyPool(u8),
    NewQueue(NewQueue),
    DestroyQueue(u8),
    Alloc(Alloc),
    Free { block: u8, lane: u8, how: Free },
    Use { block: u8, lane: u8 },
    Misuse { block: u8, lane: u8, mistake: Mistake },
    Find { block: u8, offset: u32, version: Version },
    Inspect { pool: u8, version: Version },
    Trim { pool: u8, keep: Size },
    Limit { pool: u8, limit: Size },
    Pin(u8),
    Unpin(u8),
    Hint { block: u8, lane: u8, size: Size, advice: Option<u32>, to: i8, version: Version },
    Share { block: u8, lane: u8, damage: Option<u8>, withdraw: bool },
    Announce(u8),
    Synchronize(u8),
    Grow(Grow),
    ResizeWrongly { block: u8, lane: u8 },
    PushTag(Option<u8>),
    PopTag,
    Sleep(Sleep),
    Holders { pool: u8, version: Version },
}

fuzz_target!(|steps: Vec<Step>| {
    let mut world = World::new();
    for step in steps.into_iter().take(64) {
        match step {
            Step::NewPool(options) => world.new_pool(options),
            Step::DestroyPool(pool) => world.destroy_pool(pool),
            Step::NewQueue(options) => world.new_queue(options),
            Step::DestroyQueue(lane) => world.destroy_queue(lane),
            Step::Alloc(alloc) => world.alloc(alloc),
            Step::Free { block, lane, how } => world.free(block, lane, how),
            Step::Use { block, lane } => world.use_elsewhere(block, lane),
            Step::Misuse { block, lane, mistake } => world.misuse(block, lane, mistake),
            Step::Find { block, offset, version } => world.find(block, offset, version),
            Step::Inspect { pool, version } => world.inspect(pool, version),
            Step::Trim { pool, keep } => world.trim(pool, keep),
            Step::Limit { pool, limit } => world.set_limit(pool, limit),
            Step::Pin(block) => world.pin(block),
            Step::Unpin(pin) => world.unpin(pin),
            Step::Hint { block, lane, size, advice, to, version } => {
                world.hint(block, lane, size, advice.ok_or(to), version);
            }
            Step::Share { block, lane, damage, withdraw } => {
                world.share(block, lane, damage, withdraw);
            }
            Step::Announce(lane) => world.announce(lane),
            Step::Synchronize(lane) => world.synchronize(lane),
            Step::Grow(grow) => world.grow(grow),
            Step::ResizeWrongly { block, lane } => world.resize_wrongly(block, lane),
            Step::PushTag(tag) => world.push_tag(tag),
            Step::PopTag => world.pop_tag(),
            Step::Sleep(sleep) => world.sleep(sleep),
            Step::Holders { pool, version } => world.ask_for_holders(pool, version),
        }
        world.check();
    }
    world.finish();
});
