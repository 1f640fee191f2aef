//! `fabtrace snapshot`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail};
use fabtrace_records::{Copied, Dump};
use fabtrace_settings::Loaded;
use fabtrace_words::printable;
use serde_json::json;

use crate::output;

/// Copy the recorders of this host's ranks, running or killed
///
/// Also takes the Python stacks of those that run, and the state of their GPUs and NICs. The ranks
/// are not stopped and need not respond.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fabtrace snapshot && fabtrace diagnose
  srun --jobid 4711 --overlap -N 4 --ntasks-per-node 1 fabtrace snapshot /shared/hang")]
pub(crate) struct Args {
    /// Where the copies go [default: FABTRACE_DIR]
    dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let settings = Loaded::from_env().settings;
    let run_dir = fabtrace_rundir::locate(&settings);
    let dir = args.dir.unwrap_or(settings.dir);
    // The records come first, in case the ranks or this command are about to be ended.
    let copies = fabtrace_records::snapshot(&run_dir, &dir)?;
    for rank in fabtrace_examine::examine(&run_dir) {
        (rank.save(&dir)).with_context(|| format!("cannot write to {}", dir.display()))?;
    }

    let mut dumps = Vec::new();
    for Copied { from, dump } in copies {
        let from = printable(&from.to_string_lossy());
        match dump {
            Ok(dump) => {
                for gap in &dump.gaps {
                    writeln!(io::stderr(), "fabtrace: in {from}, {gap}")?;
                }
                dumps.push(dump);
            }
            Err(error) => writeln!(io::stderr(), "fabtrace: passed over {from}: {error}")?,
        }
    }
    if dumps.is_empty() {
        bail!(
            "no recorder is in {}; run this on the job's host, as its user and with its \
             FABTRACE_RUN_DIR",
            run_dir.display()
        );
    }
    dumps.sort_by_key(|dump| (dump.process.rank, dump.process.pid));

    let mut out = io::stdout().lock();
    if args.json {
        let files = Vec::from_iter(dumps.iter().map(to_json));
        output::json(out, &json!({ "files": files }))?;
    } else {
        for dump in &dumps {
            writeln!(out, "{}", printable(&to_line(dump)))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn to_line(dump: &Dump) -> String {
    let (process, state) = (dump.process, dump.moment.liveness);
    let rank = u32::try_from(process.rank).map_or(String::new(), |rank| format!(" rank {rank}"));
    let (host, pid, path) = (process.host, process.pid, dump.path.display());
    let open = dump.requests + dump.operations;
    format!("{host}{rank} (pid {pid}): {state}, {open} open: {path}")
}

fn to_json(dump: &Dump) -> serde_json::Value {
    json!({
        "path": dump.path.to_string_lossy(),
        "host": dump.process.host.as_str(),
        "pid": dump.process.pid,
        "rank": u32::try_from(dump.process.rank).ok(),
        "state": dump.moment.liveness.name(),
        "open_requests": dump.requests,
        "open_operations": dump.operations,
    })
}
