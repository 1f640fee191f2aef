//! `fabtrace top`.

mod screen;
mod text;
mod view;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use fabtrace_records::{Recording, survey};
use fabtrace_settings::{Loaded, parse};

use self::view::View;
use crate::output;

/// Show this host's ranks live: traffic per rail, latency, open requests, collectives
///
/// It reads their recorders, so the ranks are not disturbed and need not respond.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fabtrace top                      live; q quits, the arrows scroll
  fabtrace top --once               print one screen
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
}

/// Reads the run folder again and again, and remembers the last reading.
struct Sampler {
    run_dir: PathBuf,
    last: Vec<Recording>,
}

impl Sampler {
    fn sample(&mut self) -> io::Result<View> {
        let now = survey(&self.run_dir)?;
        let view = View::between(&self.last, &now);
        self.last = now;
        Ok(view)
    }
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut sampler = Sampler {
        run_dir: fabtrace_rundir::locate(&Loaded::from_env().settings),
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
        for line in text::lines(&view, &sampler.run_dir) {
            writeln!(out, "{line}")?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
