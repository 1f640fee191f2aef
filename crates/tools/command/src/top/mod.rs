//! `fabtrace top`.

mod screen;
mod text;
mod view;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use fabtrace_agent::api::Filter;
use fabtrace_cluster::Fleet;
use fabtrace_records::{Recording, survey};
use fabtrace_settings::{Loaded, parse};

use self::view::View;
use crate::cluster::Whom;
use crate::output;

/// Show ranks live: traffic per rail, latency, open requests, collectives
///
/// It reads the recorders of this host's ranks, or has agents read those of other hosts. The ranks
/// are not disturbed and need not respond.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fabtrace top                      live; q quits, the arrows scroll
  fabtrace top --once               print one screen
  fabtrace top --slurm 4711         a job on many hosts, through their agents
  fabtrace top --json | jq .ranks")]
pub(crate) struct Args {
    /// The time over which rates are measured
    #[arg(long, value_name = "TIME", default_value = "1s")]
    #[arg(value_parser = parse::duration(Duration::from_millis(10)))]
    interval: Duration,
    /// Print one interval and exit, as when the output is not a terminal
    #[arg(long)]
    once: bool,
    /// Print one interval as JSON and exit
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    whom: Whom,
}

/// Reads the ranks' tables again and again, and remembers the last reading.
struct Sampler {
    source: Source,
    job_id: Option<String>,
    last: Vec<Recording>,
}

enum Source {
    RunDir(PathBuf),
    Agents(Box<Fleet>),
}

impl Sampler {
    fn sample(&mut self) -> io::Result<View> {
        let (mut now, notes) = match &mut self.source {
            Source::RunDir(path) => (survey(path)?, Vec::new()),
            Source::Agents(fleet) => {
                let called = fleet.call_roll();
                // Once there has been something to show, silence is shown too.
                called.or_else(|error| match self.last.is_empty() {
                    true => Err(io::Error::other(error)),
                    false => Ok(()),
                })?;
                let (job_id, user) = (self.job_id.clone(), None);
                fleet.tables(&Filter { job_id, user })
            }
        };
        now.retain(|it| (self.job_id.as_deref()).is_none_or(|id| id == it.process.job.as_str()));
        let view = View::between(&self.last, &now, notes);
        if !now.is_empty() {
            self.last = now;
        }
        Ok(view)
    }

    /// What to say in place of ranks.
    fn none_found(&self) -> [String; 2] {
        let of_job = (self.job_id.as_ref()).map_or(String::new(), |id| format!(" of job {id}"));
        match &self.source {
            Source::RunDir(path) => [
                format!("No rank{of_job} is recording in {}.", path.display()),
                "Run this on the job's host, as its user and with its FABTRACE_RUN_DIR.".into(),
            ],
            Source::Agents(_) => [
                format!("The agents know of no rank{of_job} that runs or has just ended."),
                "One that is not root sees only its own user's.".into(),
            ],
        }
    }
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (job_id, fleet) = args.whom.find()?;
    let source = match fleet {
        Some(fleet) => Source::Agents(Box::new(fleet)),
        None => Source::RunDir(fabtrace_rundir::locate(&Loaded::from_env().settings)),
    };
    let mut sampler = Sampler {
        source,
        job_id,
        last: Vec::new(),
    };
    let mut view = sampler.sample()?;
    if !args.once && !args.json && io::stdout().is_terminal() {
        screen::show(view, &mut sampler, args.interval)?;
        return Ok(ExitCode::SUCCESS);
    }
    if !view.ranks.is_empty() {
        thread::sleep(args.interval);
        view = sampler.sample()?;
    }
    let mut out = io::stdout().lock();
    if args.json {
        output::json(out, &view)?;
    } else {
        for line in text::lines(&view, &sampler) {
            writeln!(out, "{line}")?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
