//! Runs the demo with a fault, and diagnoses it from its records alone.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use fabtrace_diagnose::{Options, Report};
use fabtrace_records::{Liveness, Recording};
use fabtrace_settings::Settings;
use rustix::process::Signal;
use serde::Serialize;
use tempfile::TempDir;

use super::fault::{Fault, Kind};
use super::launch::Ranks;
use super::messages::Plan;
use super::network::{Damage, Network};
use crate::output;

/// Far more than any fault needs: the command ends the ranks long before.
pub(super) const MAX_ITERATIONS: usize = 10_000;
/// How long the ranks hang before they are killed.
const WATCHDOG: Duration = Duration::from_millis(1400);
/// How long a fault may take to reach every rank.
const SPREAD_LIMIT: Duration = Duration::from_secs(30);
/// How long the job runs on without a rail, before it is diagnosed.
const OUTAGE: Duration = Duration::from_secs(6);
const POLL: Duration = Duration::from_millis(50);

/// What `--json` prints: the diagnosis, and the truth beside it.
#[derive(Debug, Serialize)]
struct Outcome<'a> {
    injected: Injected,
    #[serde(flatten)]
    report: &'a Report,
}

#[derive(Debug, Serialize)]
struct Injected {
    fault: Kind,
    seed: u64,
    rank: Option<usize>,
    pid: Option<u32>,
    rail: Option<usize>,
}

pub(super) fn run(plan: &Plan, fault: Fault, settings: &Settings, json: bool) -> Result<()> {
    ensure!(
        !fault.is_of_rail() || plan.rails > 1,
        "a rail can be {} only beside another: ask for 2 or more with --rails",
        if fault.kind == Kind::SlowRail {
            "slow"
        } else {
            "done without"
        }
    );
    let narrate = |line: String| match json {
        true => Ok(()),
        false => writeln!(io::stdout(), "{line}"),
    };
    let began = SystemTime::now();
    let scratch =
        TempDir::with_prefix("fabtrace-demo-").context("cannot make a temporary folder")?;
    let (live, log) = (scratch.path().join("live"), scratch.path().join("log"));
    // The ranks' complaints about each other would bury the diagnosis, unless there is none.
    let with_log = |error: anyhow::Error| {
        let _ = io::stderr().write_all(&fs::read(&log).unwrap_or_default());
        error
    };
    let (mut ranks, rail_is_dead) = start(plan, fault, settings, &live, &log).map_err(with_log)?;
    narrate(format!(
        "{} ranks run all-reduces, and {fault} (--seed {}).",
        plan.ranks, fault.seed
    ))?;
    let pids = ranks.pids();
    ranks.wait_for_cue().map_err(with_log)?;

    let collect = || {
        let copied = fabtrace_records::snapshot(&live, &settings.dir);
        copied.with_context(|| format!("cannot copy the records to {}", settings.dir.display()))
    };
    if fault.is_fatal() {
        strike(&ranks, fault)?;
        let hung = watch(&live, pids[fault.rank]);
        drop(ranks);
        narrate(match hung {
            true => "The job hangs, so every rank is killed with SIGKILL.".to_owned(),
            false => "The other ranks fail one after another.".to_owned(),
        })?;
        collect()?;
    } else {
        if fault.kind == Kind::DeadRail {
            rail_is_dead.store(true, Relaxed);
            thread::sleep(OUTAGE);
        }
        collect()?;
        drop(ranks);
        narrate("The records are copied while the job runs.".to_owned())?;
    }

    let files = files_of(&pids, &settings.dir)?;
    let options = Options {
        since: Some(began),
        ..Options::default()
    };
    let report = &fabtrace_diagnose::diagnose(&files, &options)?;
    if json {
        let rank = (fault.kind != Kind::None).then_some(fault.rank);
        let injected = Injected {
            fault: fault.kind,
            seed: fault.seed,
            rank,
            pid: rank.map(|rank| pids[rank]),
            rail: fault.is_of_rail().then_some(fault.rail),
        };
        return Ok(output::json(io::stdout(), &Outcome { injected, report })?);
    }
    narrate(format!("\n$ fabtrace diagnose {}", settings.dir.display()))?;
    Ok(crate::diagnose::print(report, false)?)
}

/// Starts the ranks. Setting the flag kills the rail of a fault that has one.
fn start(
    plan: &Plan,
    fault: Fault,
    settings: &Settings,
    live: &Path,
    log: &Path,
) -> Result<(Ranks, Arc<AtomicBool>)> {
    let log = File::options().create(true).append(true).open(log)?;
    let mut sinks = settings.sinks.clone();
    sinks.retain(|sink| {
        !["none", "recorder"]
            .iter()
            .any(|name| sink.eq_ignore_ascii_case(name))
    });
    sinks.push("recorder".into());
    let mut network = (fault.is_of_rail())
        .then(|| Network::new(plan.rails))
        .transpose()?;
    let prepare = |command: &mut Command| {
        command
            .env("FABTRACE_SINKS", sinks.join(","))
            .env("FABTRACE_RUN_DIR", live)
            // Small messages are striped too, so that every rail is seen at work.
            .env("FABTRACE_MIN_STRIPE_SIZE", "4KiB")
            .stderr(log.try_clone()?);
        network
            .as_mut()
            .map_or(Ok(()), |network| network.add_rank(command))
    };
    let ranks = Ranks::start(plan, prepare)?;
    let is_dead = Arc::default();
    if let Some(network) = network {
        network.start_switch(Damage {
            rank: fault.rank,
            rail: fault.rail,
            both_ways: fault.variant,
            delay: fault.delay,
            is_dead: Arc::clone(&is_dead),
        })?;
    }
    Ok((ranks, is_dead))
}

/// Does what the rank does not do to itself.
fn strike(ranks: &Ranks, fault: Fault) -> Result<()> {
    let signal = match fault.kind {
        Kind::Kill => Signal::KILL,
        Kind::Stop => Signal::STOP,
        _ => return Ok(()),
    };
    thread::sleep(fault.delay);
    ranks.signal(fault.rank, signal)
}

/// Plays a launcher's watchdog: waits until every other rank hangs or has ended, and tells whether
/// any hangs.
fn watch(live: &Path, culprit: u32) -> bool {
    let began = Instant::now();
    loop {
        thread::sleep(POLL);
        let mut running = fabtrace_records::survey(live).unwrap_or_default();
        running.retain(|rank| {
            rank.process.pid != culprit && rank.moment.liveness == Liveness::Running
        });
        let hangs = |rank: &Recording| {
            let oldest = rank.requests.first();
            oldest.is_some_and(|oldest| {
                Duration::from_nanos(rank.age_ns(oldest.started_ns)) > WATCHDOG
            })
        };
        if running.iter().all(hangs) || began.elapsed() > SPREAD_LIMIT {
            return !running.is_empty();
        }
    }
}

/// The files that these processes left, in a folder that other jobs may use too.
fn files_of(pids: &[u32], dir: &Path) -> Result<Vec<PathBuf>> {
    let mut files = fabtrace_records::files_in(dir)?;
    files.retain(|path| Recording::load_tables(path).is_ok_and(|r| pids.contains(&r.process.pid)));
    Ok(files)
}
