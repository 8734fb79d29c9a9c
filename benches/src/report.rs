//! Prints Markdown as results come in, and keeps them for JSON.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};

/// What stands in a table for a figure that was not measured.
pub const ABSENT: &str = "-";

/// Everything that a run has found.
#[derive(Default, Serialize)]
pub struct Report {
    hardware: String,
    notes: Vec<String>,
    measurements: Vec<Value>,
    failures: Vec<String>,
    bars: Vec<Bar>,
}

#[derive(Serialize)]
struct Bar {
    name: String,
    target: String,
    measured: Option<f64>,
    /// `None` if a figure that it needs was not measured.
    met: Option<bool>,
}

/// What a figure must be.
#[derive(Clone, Copy)]
pub enum Target {
    /// This or more.
    AtLeast(f64),
    /// This or less.
    AtMost(f64),
}

impl Report {
    /// Starts a report.
    pub fn new(hardware: String) -> Result<Self> {
        writeln!(io::stdout(), "# streampool benchmark\n\nHardware: {hardware}.")?;
        let mut report = Self { hardware, ..Self::default() };
        if cfg!(debug_assertions) {
            report.note("**This is a debug build, so its times mean nothing.**")?;
        }
        if let Ok(settings) = std::env::var("STREAMPOOL") {
            report.note(&format!("Our settings are changed by `STREAMPOOL={settings}`."))?;
        }
        Ok(report)
    }

    /// Adds a paragraph.
    pub fn note(&mut self, text: &str) -> Result<()> {
        self.notes.push(text.into());
        Ok(writeln!(io::stdout(), "\n{text}")?)
    }

    /// Keeps a measurement. A failure is told at once and fails the run, but does not stop it.
    pub fn keep<T: Serialize>(&mut self, case: &str, who: &str, result: Result<T>) -> Option<T> {
        match &result {
            Ok(value) => {
                self.measurements.push(json!({ "case": case, "allocator": who, "result": value }));
            }
            Err(error) => {
                let failure = format!("{case} on {who}: {error:#}");
                eprintln!("error: {failure}");
                self.failures.push(failure);
            }
        }
        result.ok()
    }

    /// Prints a table, whose first row is its header.
    pub fn table(&self, title: &str, caption: &str, rows: &[Vec<String>]) -> Result<()> {
        let mut out = io::stdout().lock();
        writeln!(out, "\n## {title}\n\n{caption}\n")?;
        for (index, row) in rows.iter().enumerate() {
            writeln!(out, "| {} |", row.join(" | "))?;
            if index == 0 {
                writeln!(out, "|{}", "---|".repeat(row.len()))?;
            }
        }
        Ok(())
    }

    /// Judges a figure, if there is one.
    pub fn bar(&mut self, name: impl Into<String>, target: Target, measured: Option<f64>) {
        let (target, met) = match target {
            Target::AtLeast(least) => (format!("at least {least}"), measured.map(|m| m >= least)),
            Target::AtMost(most) => (format!("at most {most}"), measured.map(|m| m <= most)),
        };
        self.bars.push(Bar { name: name.into(), target, measured, met });
    }

    /// Prints every bar, and whether it is met.
    pub fn print_bars(&self) -> Result<()> {
        let mut rows = vec![header(["Bar", "Target", "Measured", "Met"])];
        rows.extend(self.bars.iter().map(|bar| {
            let measured = cell(bar.measured, |m| figure(m, if m.fract() == 0.0 { 0 } else { 3 }));
            let met = bar.met.map_or("not run", |met| if met { "yes" } else { "**no**" });
            vec![bar.name.clone(), bar.target.clone(), measured, met.into()]
        }));
        let [met, missed, unjudged] = [Some(true), Some(false), None]
            .map(|state| self.bars.iter().filter(|bar| bar.met == state).count());
        self.table("Bars", &format!("{met} met, {missed} missed, {unjudged} not run."), &rows)
    }

    /// An error if any case could not run. A missed bar is none.
    pub fn outcome(&self) -> Result<()> {
        ensure!(self.failures.is_empty(), "some cases failed:\n{}", self.failures.join("\n"));
        Ok(())
    }
}

/// A table's first row.
pub fn header(names: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    names.into_iter().map(Into::into).collect()
}

/// A cell for something that may not have been measured.
pub fn cell<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| ABSENT.into(), show)
}

/// A number with that many decimals.
pub fn figure(value: f64, decimals: usize) -> String {
    format!("{value:.decimals$}")
}

/// A quotient of two figures that may not have been measured.
pub fn ratio(numerator: Option<f64>, denominator: Option<f64>) -> Option<f64> {
    Some(numerator? / denominator?)
}
