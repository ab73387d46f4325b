//! Sets the library beside C, and prints the ratios as Markdown. `scripts/bench` builds the
//! programs and runs this.
//!
//! `compare FOLDER instructions|all [CHART]`: `FOLDER` holds the programs. It fails if a count of
//! instructions is over its ceiling; times are too noisy to fail on.
#![forbid(unsafe_code)]

mod chart;
mod measure;
mod rows;

use measure::{Measured, Meter};
use rows::{Limit, Row};
use std::{path::PathBuf, process::ExitCode};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// False if the row is above its ceiling.
fn print_row(row: &Row, measured: &Measured) -> bool {
    let Measured {
        ours,
        theirs,
        ratio,
        quartiles,
    } = *measured;
    let (is_met, target) = match row.target {
        Limit::AtMost(limit) => (ratio <= limit, format!("≤ {limit:.2}")),
        Limit::AtLeast(limit) => (ratio >= limit, format!("≥ {limit:.2}")),
        Limit::None => (true, String::new()),
    };
    let spread = quartiles
        .map(|(low, high)| format!(" ({low:.2} to {high:.2})"))
        .unwrap_or_default();
    let miss = if is_met { "" } else { ", **missed**" };
    let digits = if theirs < 100.0 { 2 } else { 0 };
    println!(
        "| {} | {} | {ours:.digits$} | {theirs:.digits$} | {ratio:.3}{spread} | {target}{miss} |",
        row.work, row.beside
    );
    row.ceiling.is_none_or(|ceiling| ratio <= ceiling)
}

fn main() -> Result<ExitCode> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [folder, selection, chart @ ..] = &arguments[..] else {
        return Err("usage: compare FOLDER instructions|all [CHART]".into());
    };
    let mut meter = Meter::new(PathBuf::from(folder));
    let mut bars = Vec::new();
    let mut status = ExitCode::SUCCESS;
    for (metric, mut rows) in rows::tables() {
        rows.retain(|row| selection == "all" || row.ceiling.is_some());
        if !rows.is_empty() {
            println!(
                "\n| {} | Beside | Ours | Theirs | Ratio | Target |\n|---|---|--:|--:|---|---|",
                metric.heading()
            );
        }
        for row in rows {
            let measured = meter.compare(metric, &row.ours, &row.theirs)?;
            if !print_row(&row, &measured) {
                eprintln!("{} has risen above its ceiling", row.work);
                status = ExitCode::FAILURE;
            }
        }
    }
    if let Some(path) = chart.first() {
        for (name, run) in rows::chart() {
            bars.push((name, meter.instructions(&run)?.all, run.program == "work"));
        }
        std::fs::write(
            path,
            chart::bars("Instructions for one 8-byte tagged message on shm", &bars),
        )?;
    }
    Ok(status)
}
