//! The `fabtrace` command.

mod agent;
mod bench;
mod check;
mod cluster;
mod ctl;
mod demo;
mod diagnose;
mod export;
mod info;
mod output;
mod run;
mod service;
mod snapshot;
mod top;
mod watch;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// The exit status for bad input or a command that could not do its work.
const UNUSABLE: u8 = 2;

/// A NCCL network plugin that shows what it is doing, and names what holds a job up.
#[derive(Debug, Parser)]
#[command(
    version,
    after_help = "Examples:
  fabtrace demo --fault hang                              see a diagnosis, with no GPU
  fabtrace run -- torchrun --nproc-per-node 8 train.py    train over fabtrace
  fabtrace diagnose                                       name what holds a job up"
)]
enum Command {
    Demo(demo::Args),
    Info(info::Args),
    Check(check::Args),
    Run(run::Args),
    Top(top::Args),
    Snapshot(snapshot::Args),
    Diagnose(diagnose::Args),
    Agent(agent::Args),
    Watch(watch::Args),
    Export(export::Args),
    Ctl(ctl::Args),
    Bench(bench::Args),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(fabtrace completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Demo(args) => demo::run(args),
        Command::Info(args) => info::run(args),
        Command::Check(args) => check::run(args),
        Command::Run(args) => run::run(args),
        Command::Top(args) => top::run(args),
        Command::Snapshot(args) => snapshot::run(args),
        Command::Diagnose(args) => diagnose::run(args),
        Command::Agent(args) => agent::run(args),
        Command::Watch(args) => watch::run(args),
        Command::Export(args) => export::run(args),
        Command::Ctl(args) => ctl::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Completions { shell } => completions(shell),
    };
    outcome.unwrap_or_else(|error| {
        if error.chain().any(is_closed_pipe) {
            return ExitCode::SUCCESS;
        }
        let _ = writeln!(io::stderr(), "fabtrace: {error:#}");
        ExitCode::from(UNUSABLE)
    })
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "fabtrace", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

fn is_closed_pipe(cause: &(dyn std::error::Error + 'static)) -> bool {
    (cause.downcast_ref())
        .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
}
