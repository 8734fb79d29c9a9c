//! Any text as a pool's settings. It is refused by name, or the pool then keeps to it.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use streampool_pool::internal::PoolInternals;
use streampool_pool::{Backing, Device, Error, Pool, PoolBuilder, Result};
use streampool_sim::Sim;

const MIB: usize = 1 << 20;
const MEMORY: usize = 64 * MIB;

fuzz_target!(|text: &str| {
    static UNUSED: LazyLock<Device> = LazyLock::new(|| Sim::new().platform().device(0).unwrap());
    let parse = |text: &str| Pool::builder(&UNUSED).settings(text);
    let meaning = |parsed: &Result<PoolBuilder>| format!("{parsed:?}");

    let parsed = parse(text);
    // Quotes round the whole list mean something else once more is added to it.
    let is_quoted = text.contains(['"', '\'']);
    let spaced = format!(", {} ,", text.replace(',', " ,, "));
    assert!(
        is_quoted || meaning(&parse(&spaced)) == meaning(&parsed),
        "spaces and empty items matter"
    );
    match &parsed {
        Ok(_) => {}
        Err(Error::Setting { name, reason }) => {
            let plain = |text: &str| text.to_ascii_lowercase().replace('-', "_");
            return assert!(
                plain(text).contains(&plain(name)) && !reason.is_empty(),
                "{name}: {reason}"
            );
        }
        Err(other) => panic!("{other}"),
    }
    let understood = meaning(&parsed);
    assert!(is_quoted || meaning(&parse(&format!("{text},{text}"))) == understood);
    assert_eq!(meaning(&parse(&text.to_ascii_uppercase().replace('=', ":"))), understood);
    if let Some(bytes) = text.strip_prefix("limit=").and_then(plain_size) {
        assert_eq!(size(&understood, "limit"), Some(bytes));
    }

    let sim = Sim::builder().memory(MEMORY).build();
    let device = sim.platform().device(0).unwrap();
    match Pool::builder(&device).settings(text).unwrap().build() {
        Ok(pool) => exercise(&pool, &understood),
        Err(Error::Setting { .. } | Error::OutOfMemory(_)) => {}
        Err(other) => panic!("{other}"),
    }
    device.synchronize().unwrap();
    drop(device);
    sim.finish().unwrap();
});

/// The value that a builder, as `Debug` shows it, has for a name.
fn value<'a>(builder: &'a str, name: &str) -> Option<&'a str> {
    builder.split_once(&format!(" {name}: Some("))?.1.split(')').next()
}

/// That value in bytes.
fn size(builder: &str, name: &str) -> Option<usize> {
    let value = value(builder, name)?;
    match value.strip_prefix("Percent(") {
        Some(percent) => Some((MEMORY as f64 * percent.parse::<f64>().unwrap() / 100.0) as usize),
        None => Some(value.trim_start_matches("Bytes(").parse().unwrap()),
    }
}

/// A size in one of the plainest forms.
fn plain_size(text: &str) -> Option<usize> {
    let units = [("KiB", 1 << 10), ("MiB", MIB), ("MB", 1_000_000), ("e6", 1_000_000), ("", 1)];
    let (digits, unit) =
        units.iter().find_map(|(end, unit)| Some((text.strip_suffix(end)?, unit)))?;
    Some(digits.parse::<u32>().ok()? as usize * unit)
}

/// `text` is the builder as `Debug` shows it.
fn exercise(pool: &Pool, text: &str) {
    let is = |name, word: &str| value(text, name).is_some_and(|it| it.eq_ignore_ascii_case(word));
    let passes_through = is("passthrough", "true");
    assert_eq!(pool.backing() == Backing::Slabs, is("backing", "slabs") || passes_through);
    assert_eq!(pool.is_shareable(), is("shareable", "true"));
    // It is cut down to whole pages of a limit, and on slabs to the alignment.
    let initial = size(text, "initial_size").unwrap_or(0);
    let whole = if pool.backing() == Backing::Slabs { initial & !(2 * MIB - 1) } else { initial };
    let limited = whole.min(pool.limit().unwrap_or(usize::MAX) & !(2 * MIB - 1));
    assert!(passes_through || pool.stats().reserved >= limited);

    let queue = pool.device().create_queue().unwrap();
    let mut buffers = Vec::new();
    for (round, len) in
        [100, 3 * MIB + 1, 5000, 20 * MIB, 9 * MIB, 30 * MIB].into_iter().enumerate()
    {
        match pool.alloc(&queue, len) {
            Ok(mut buffer) => {
                assert!(buffer.ptr().addr().is_multiple_of(size(text, "alignment").unwrap_or(16)));
                buffer.fill(1).unwrap();
                buffers.extend(Some(buffer).filter(|_| round % 2 == 0));
            }
            Err(Error::OutOfMemory(_)) => {
                assert!(["limit", "headroom"].iter().any(|name| value(text, name).is_some()));
            }
            Err(other) => panic!("{other}"),
        }
    }
    drop(buffers);
    pool.device().synchronize().unwrap();
    pool.validate().unwrap();
    let stats = pool.stats();
    assert!(stats.peak_reserved <= size(text, "limit").unwrap_or(MEMORY));
    assert!(stats.reserved <= size(text, "release_threshold").unwrap_or(MEMORY));
}
