//! `fabtrace info`.

mod report;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use fabtrace_ofi::Survey;
use fabtrace_settings::Loaded;

use self::report::Report;
use crate::output;
use crate::run::{Halves, environment, find_library};

/// Show the devices, rails and settings that a job on this host would get
///
/// It exits with 1 if the plugin would not start here, after showing all that it could learn.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fabtrace info                        devices, providers and settings
  FI_PROVIDER=efa fabtrace info        the same, for one provider
  eval \"$(fabtrace info --env)\"        set up a job script as `fabtrace run` would")]
pub(crate) struct Args {
    /// Print the variables that make NCCL use fabtrace, as shell commands
    #[arg(long)]
    env: bool,
    /// With --env, keep the job's own transport and only profile it
    #[arg(long, requires = "env")]
    profiler_only: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.env {
        return print_environment(&args).map(|()| ExitCode::SUCCESS);
    }
    let loaded = Loaded::from_env();
    let report = Report::new(Survey::take(&loaded.settings), loaded);
    let mut out = io::stdout().lock();
    output::despite_closed_pipe(if args.json {
        output::json(out, &report)
    } else {
        text::write(&mut out, &report)
    })?;
    Ok(u8::from(!report.errors.is_empty()).into())
}

fn print_environment(args: &Args) -> anyhow::Result<()> {
    let halves = if args.profiler_only {
        Halves::ProfilerOnly
    } else {
        Halves::Both
    };
    let (mut object, mut script) = (serde_json::Map::new(), String::new());
    for (name, value) in environment(&find_library()?, halves, false)? {
        let value = value
            .to_str()
            .with_context(|| format!("the value of {name} is not UTF-8"))?;
        script += &format!("export {name}={}\n", shlex::try_quote(value)?);
        object.insert(name.into(), value.into());
    }
    if args.json {
        output::json(io::stdout(), &object)?;
    } else {
        write!(io::stdout(), "{script}")?;
    }
    Ok(())
}
