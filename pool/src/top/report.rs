//! A process's figures, and their form on the socket: rows of CSV, each a group, a name and a
//! number. A reader skips the groups that it does not know.

use crate::base::{Holders, MemoryKind, holder_rows};
use crate::pool::{Core, Registry};

/// One pool's figures, under the names that metrics have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolFigures {
    /// Such as `cuda:0/device/1`.
    pub name: String,
    /// A name that ends in `_total` is of a count, and one in `_bytes` of a present value.
    pub figures: Vec<(String, u64)>,
}

impl PoolFigures {
    fn of(core: &Core) -> Self {
        let stats = core.stats();
        let limit = core.heap().spaces.store.budget.limit;
        let sizes = [
            ("used", Some(stats.used)),
            ("pending", Some(stats.pending)),
            ("cached", Some(stats.cached)),
            ("asleep", Some(stats.asleep)),
            ("spilled", Some(stats.spilled)),
            ("reserved", Some(stats.reserved)),
            ("graph_owned", Some(stats.graph_owned)),
            ("peak_used", Some(stats.peak_used)),
            ("peak_reserved", Some(stats.peak_reserved)),
            ("limit", limit),
        ];
        let counts = [
            ("allocs", stats.allocs),
            ("frees", stats.frees),
            ("moves", stats.moves),
            ("growths", stats.growths),
            ("host_waits", stats.host_waits),
        ];
        let sizes =
            sizes.into_iter().filter_map(|(it, n)| Some((format!("{it}_bytes"), n? as u64)));
        let counts = counts.into_iter().map(|(name, count)| (format!("{name}_total"), count));
        Self { name: core.name(), figures: sizes.chain(counts).collect() }
    }

    /// The figure with this name.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.figures.iter().find(|(it, _)| it == name).map(|&(_, value)| value)
    }

    /// Whether it is a pool of host memory.
    pub fn is_of_host(&self) -> bool {
        self.name.split('/').nth(1) == Some(&MemoryKind::Host.to_string())
    }
}

/// The figures of each pool of this process. Makes no driver call.
pub fn pool_figures() -> Vec<PoolFigures> {
    let pools = Registry::everywhere();
    pools.iter().filter(|core| core.broken.get().is_none()).map(|it| PoolFigures::of(it)).collect()
}

/// What a process answers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Each of its pools.
    pub pools: Vec<PoolFigures>,
    /// If they were asked for.
    pub holders: Option<Holders>,
    /// The bytes that a trim gave the driver.
    pub released: Option<u64>,
    /// Why a trim failed.
    pub failure: Option<String>,
}

impl Report {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        let mut row = |group: &str, name: &str, number: u64| {
            writer.serialize((group, name, number)).expect("a vector takes any bytes");
        };
        for pool in &self.pools {
            row("pool", &pool.name, 0);
            pool.figures.iter().for_each(|(name, value)| row("figure", name, *value));
        }
        for (group, name, size) in self.holders.iter().flat_map(holder_rows) {
            row(group, name, size as u64);
        }
        self.released.inspect(|&bytes| row("released", "", bytes));
        self.failure.iter().for_each(|why| row("failure", why, 0));
        row("end", "", 0);
        writer.into_inner().expect("a vector takes any bytes")
    }

    /// `None` if it was cut short.
    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let reader = csv::ReaderBuilder::new().has_headers(false).from_reader(bytes);
        let rows: Vec<(String, String, u64)> =
            reader.into_deserialize().collect::<Result<_, _>>().ok()?;
        let (mut report, mut holders) = (Self::default(), Vec::new());
        for (group, name, number) in rows.split_last().filter(|(last, _)| last.0 == "end")?.1 {
            match group.as_str() {
                "pool" => report.pools.push(PoolFigures { name: name.clone(), figures: vec![] }),
                "figure" => report.pools.last_mut()?.figures.push((name.clone(), *number)),
                "released" => report.released = Some(*number),
                "failure" => report.failure = Some(name.clone()),
                group => holders.push((group, name.as_str(), *number as usize)),
            }
        }
        report.holders =
            holders.iter().any(|it| it.0 == "used").then(|| Holders::from_rows(holders));
        Some(report)
    }
}
