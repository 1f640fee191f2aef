//! `fabtrace diagnose`.

use std::fs;
use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::LazyLock;

use anyhow::Context;
use fabtrace_diagnose::{Options, Report, Verdict};
use fabtrace_settings::Loaded;
use indicatif::ProgressBar;

use crate::cluster::Whom;
use crate::output;

/// Fewer files than this are read before a progress bar could be.
const MANY_FILES: usize = 32;

static PROGRESS: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::no_length);

/// Name the rank or rail that holds a job up
///
/// Reads the recorder files of a job that runs or was killed, or asks its hosts' agents. Says what the others
/// are waiting for, with the evidence and what to do next. Exits with 0 if the job is healthy,
/// 1 if there are findings, and 2 if the input is unusable.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fabtrace diagnose                                 the job on this host
  fabtrace diagnose /shared/hang                    what `fabtrace snapshot` copied on many hosts
  fabtrace diagnose --slurm 4711 --token-file token a job on many hosts, through their agents
  fabtrace diagnose dumps/ --html report.html       a page to pass on
  fabtrace diagnose --json | jq .findings[0].culprit")]
pub(crate) struct Args {
    /// Folders, with their subfolders, or single files: recorder files, summaries, clues and
    /// Flight Recorder dumps
    /// [default: FABTRACE_DIR and FABTRACE_RUN_DIR]
    #[arg(value_name = "DIR", conflicts_with = "hosts")]
    paths: Vec<PathBuf>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Also write a self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Which job, if the files hold several: 1 is the latest
    #[arg(long, value_name = "N", default_value = "1")]
    job: NonZero<usize>,
    #[command(flatten)]
    whom: Whom,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (job_id, fleet) = args.whom.find()?;
    let options = Options {
        job_id: job_id.as_deref(),
        job: args.job.get() - 1,
        ..Options::default()
    };
    let report = match fleet {
        Some(mut fleet) => fleet.diagnose(&options)?,
        None => from_files(args.paths, options)?,
    };
    output::despite_closed_pipe(print(&report, args.json))?;
    if let Some(page) = args.html {
        fs::write(&page, report.html())
            .with_context(|| format!("cannot write {}", page.display()))?;
    }
    Ok(ExitCode::from(match report.verdict {
        Verdict::Healthy => 0,
        _ if report.findings.is_empty() => crate::UNUSABLE,
        _ => 1,
    }))
}

fn from_files(paths: Vec<PathBuf>, options: Options<'_>) -> anyhow::Result<Report> {
    for path in &paths {
        fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    let settings = Loaded::from_env().settings;
    let run_dir = fabtrace_rundir::locate(&settings);
    let paths = match paths.is_empty() {
        true => vec![settings.dir, run_dir.clone()],
        false => paths,
    };
    let examine = || {
        let ranks = fabtrace_examine::examine(&run_dir).into_iter();
        ranks.map(|rank| rank.clues).collect()
    };
    let is_run_dir = |path: &PathBuf| path.canonicalize().ok() == run_dir.canonicalize().ok();
    let options = Options {
        progress: Some(show_progress),
        examine: paths.iter().any(is_run_dir).then_some(&examine),
        ..options
    };
    let report = fabtrace_diagnose::diagnose(&paths, &options);
    PROGRESS.finish_and_clear();
    Ok(report?)
}

/// Prints a report on stdout.
pub(crate) fn print(report: &Report, json: bool) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if json {
        output::json(out, report)
    } else if output::colour() {
        write!(out, "{report:#}")
    } else {
        write!(out, "{report}")
    }
}

fn show_progress(read: usize, files: usize) {
    if files >= MANY_FILES {
        PROGRESS.set_length(files as u64);
        PROGRESS.set_position(read as u64);
    }
}
