//! What the demo prints.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use clap::builder::styling::{AnsiColor, Style};
use fabtrace_words as words;
use indicatif::HumanCount;
use serde::Serialize;

use super::messages::{Plan, Report};
use super::ring::ELEMENT;
use crate::output;

/// A whole run. Its fields are those of `--json`.
#[derive(Debug, Serialize)]
pub(super) struct Summary {
    ranks: usize,
    rails: usize,
    iterations: usize,
    /// All-reduces, each counted once for all its ranks.
    collectives: u64,
    /// Messages sent by all ranks. As many were received.
    messages: u64,
    /// Their payload.
    bytes: u64,
    sizes: Vec<Size>,
    pids: Vec<u32>,
    dir: PathBuf,
    traces: Vec<PathBuf>,
}

/// The all-reduces of one size.
#[derive(Debug, Serialize)]
struct Size {
    bytes: usize,
    /// Over all ranks and iterations.
    mean_us: f64,
    /// What each link carried, as nccl-tests defines it.
    bus_bytes_per_second: f64,
}

impl Summary {
    pub(super) fn new(plan: &Plan, reports: &[Report], pids: Vec<u32>, dir: &Path) -> Self {
        let Report {
            iterations, totals, ..
        } = reports[0];
        let size = |(index, count): (usize, &usize)| {
            let total: Duration = reports.iter().map(|report| report.times[index]).sum();
            let (bytes, ranks) = (count * ELEMENT, plan.ranks as f64);
            let mean = total.as_secs_f64() / ranks / iterations as f64;
            Size {
                bytes,
                mean_us: mean * 1e6,
                bus_bytes_per_second: bytes as f64 / mean * 2.0 * (ranks - 1.0) / ranks,
            }
        };
        Self {
            ranks: plan.ranks,
            rails: plan.rails,
            iterations,
            collectives: totals.collectives,
            messages: reports.iter().map(|report| report.totals.messages).sum(),
            bytes: reports.iter().map(|report| report.totals.bytes).sum(),
            sizes: plan.counts.iter().enumerate().map(size).collect(),
            traces: pids.iter().filter_map(|&pid| trace_of(pid, dir)).collect(),
            pids,
            dir: dir.into(),
        }
    }

    pub(super) fn print(&self, json: bool) -> anyhow::Result<()> {
        let mut out = io::stdout().lock();
        if json {
            output::json(&mut out, self)?;
        } else {
            self.write(&mut out, output::colour())?;
        }
        Ok(out.flush()?)
    }

    fn write(&self, out: &mut impl Write, colour: bool) -> io::Result<()> {
        let [bold, dim, good] = [
            Style::new().bold(),
            Style::new().dimmed(),
            AnsiColor::Green.on_default().bold(),
        ]
        .map(|style| if colour { style } else { Style::new() });
        writeln!(
            out,
            "{bold}Ring all-reduce{bold:#}: {}, {}, {}, on loopback\n",
            counted(self.ranks as u64, "rank"),
            counted(self.rails as u64, "rail"),
            counted(self.iterations as u64, "iteration"),
        )?;
        writeln!(
            out,
            "{dim}{:>12} {:>12} {:>15}{dim:#}",
            "size", "mean time", "bus bandwidth"
        )?;
        for size in &self.sizes {
            let bytes = words::bytes(size.bytes as u64);
            let (time, rate) = (size.mean_us / 1e3, size.bus_bytes_per_second / 1e6);
            writeln!(out, "{bytes:>12} {time:>9.3} ms {rate:>10.1} MB/s")?;
        }
        writeln!(
            out,
            "\n{good}exact{good:#}: every element checked after {}, {}, {}",
            counted(self.collectives, "all-reduce"),
            counted(self.messages, "message"),
            words::bytes(self.bytes),
        )?;
        if let Some(first) = self.traces.first() {
            let (dir, traces) = (
                shorten(&self.dir),
                counted(self.traces.len() as u64, "trace"),
            );
            writeln!(
                out,
                "\n{traces} in {bold}{dir}{bold:#}. Open one at https://ui.perfetto.dev:"
            )?;
            writeln!(out, "  {}", shorten(first))?;
            writeln!(
                out,
                "or merge them first, with arrows from each send to its receive:"
            )?;
            writeln!(out, "  fabtrace export {dir} -o demo.pftrace")?;
        }
        Ok(())
    }
}

/// The newest trace in `dir` that is named `HOST-PID-ID.pftrace`.
fn trace_of(pid: u32, dir: &Path) -> Option<PathBuf> {
    let is_its = |name: &str| {
        name.ends_with(".pftrace") && name.rsplit('-').nth(1) == Some(&pid.to_string())
    };
    (fs::read_dir(dir).ok()?.flatten())
        .filter(|entry| is_its(&entry.file_name().to_string_lossy()))
        .max_by_key(|entry| entry.metadata().and_then(|file| file.modified()).ok())
        .map(|entry| entry.path())
}

fn counted(count: u64, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        HumanCount(count),
        if count == 1 { "" } else { "s" }
    )
}

/// Spells a path from the working directory, if it lies there.
fn shorten(path: &Path) -> String {
    let relative = env::current_dir()
        .ok()
        .and_then(|here| path.strip_prefix(here).ok());
    relative
        .map_or(path.into(), |relative| Path::new(".").join(relative))
        .display()
        .to_string()
}
