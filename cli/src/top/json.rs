//! The JSON of `top`.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};
use streampool::internal::{PoolFigures, holder_rows};

use super::{Process, Processes, RATES};

/// The figures that a process has too, as sums over its pools.
const SUMMED: [&str; 7] = [
    "used_bytes",
    "pending_bytes",
    "cached_bytes",
    "asleep_bytes",
    "spilled_bytes",
    "reserved_bytes",
    "limit_bytes",
];

impl Serialize for Processes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(Process::to_json))
    }
}

impl Process {
    fn to_json(&self) -> Value {
        let pools: Vec<_> = self.pools().iter().map(|pool| self.pool_to_json(pool)).collect();
        let answered = self.report.is_some();
        let mut entry = json!({
            "pid": self.watched.pid, "command": self.command, "answered": answered, "pools": pools,
        });
        let on_devices = || self.pools().iter().filter(|pool| !pool.is_of_host());
        for name in SUMMED {
            let sum = on_devices().try_fold(0, |sum, it| Some(it.get(name)?.saturating_add(sum)));
            entry[name] = json!(sum.filter(|_| answered));
        }
        for (count, name) in RATES {
            let rates = on_devices().filter_map(|pool| self.rate(pool, count));
            entry[name] = json!(rates.reduce(|sum, rate| sum + rate));
        }
        let Some(report) = &self.report else { return entry };
        if let Some(holders) = &report.holders {
            let row = |(group, name, size)| json!({"group": group, "name": name, "bytes": size});
            entry["holders"] = holder_rows(holders).into_iter().map(row).collect();
        }
        if let Some(bytes) = report.released {
            entry["released_bytes"] = bytes.into();
        }
        entry
    }

    fn pool_to_json(&self, pool: &PoolFigures) -> Map<String, Value> {
        let figures = pool.figures.iter().map(|(name, value)| (name.as_str(), json!(value)));
        let rates = RATES.map(|(count, name)| (name, json!(self.rate(pool, count))));
        let always = [("name", json!(pool.name)), ("limit_bytes", Value::Null)];
        always.into_iter().chain(figures).chain(rates).map(|(key, it)| (key.into(), it)).collect()
    }
}
