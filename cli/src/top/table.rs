//! The table of `top`, with a row for each pool.

use std::fmt;
use std::io::Write;

use bytesize::ByteSize;
use streampool::internal::printable;
use tabwriter::TabWriter;

use super::{Process, Processes, RATES};

const HEADER: &str =
    "PID\tPOOL\tLIVE\tPENDING\tCACHED\tASLEEP\tSPILLED\tLIMIT\tALLOCS/S\tMOVES/S\tCOMMAND";
const SIZES: [&str; 6] = ["used", "pending", "cached", "asleep", "spilled", "limit"];
const COMMAND_WIDTH: usize = 40;

impl Process {
    fn rows(&self) -> Vec<String> {
        let row = |pool: &str, cells: Vec<Option<String>>| {
            let cells: Vec<_> = cells.into_iter().map(|it| it.unwrap_or("-".into())).collect();
            let command = printable(&self.command, COMMAND_WIDTH);
            format!("{}\t{pool}\t{}\t{command}", self.watched.pid, cells.join("\t"))
        };
        if self.pools().is_empty() {
            let why = if self.report.is_some() { "(none)" } else { "(no answer)" };
            return vec![row(why, vec![None; SIZES.len() + RATES.len()])];
        }
        let rows = self.pools().iter().map(|pool| {
            let sizes =
                SIZES.map(|it| Some(ByteSize(pool.get(&format!("{it}_bytes"))?).to_string()));
            let rates = RATES.map(|(count, _)| Some(format!("{:.0}", self.rate(pool, count)?)));
            row(&pool.name, sizes.into_iter().chain(rates).collect())
        });
        rows.collect()
    }
}

impl fmt::Display for Processes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return writeln!(
                f,
                "No process of this user shows a pool. Those under `install()`, `streampool run` \
                 and `streampool exec` do, and others with STREAMPOOL=top=true."
            );
        }
        let (mut table, rows) = (TabWriter::new(Vec::new()), self.0.iter().flat_map(Process::rows));
        writeln!(table, "{HEADER}\n{}", rows.collect::<Vec<_>>().join("\n")).or(Err(fmt::Error))?;
        f.write_str(&String::from_utf8_lossy(&table.into_inner().or(Err(fmt::Error))?))?;
        for report in self.0.iter().flat_map(|process| &process.report) {
            if let Some(holders) = &report.holders {
                writeln!(f, "\n{holders}")?;
            }
            if let Some(bytes) = report.released {
                writeln!(f, "\nReleased {}.", ByteSize(bytes))?;
            }
        }
        Ok(())
    }
}
