//! `fabtrace watch`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use fabtrace_cluster::HostList;
use fabtrace_cluster::watch::{self, Actions, Rules};
use fabtrace_http::Server;
use fabtrace_settings::{Loaded, parse};

use crate::cluster::Access;
use crate::service;

/// Diagnose every job of a cluster continuously, and serve the findings to Prometheus
///
/// Each finding is raised once and cleared once, with a line of JSON for each. Its evidence and its
/// page are saved, and COMMAND is run with FINDING_JOB_ID, FINDING_KIND, FINDING_NODE, FINDING_HOST,
/// FINDING_POD, FINDING_RANK, FINDING_NIC, FINDING_SUMMARY and FINDING_EVIDENCE set.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fabtrace watch --agents 'gpu[001-512]' --token-file token
  fabtrace watch --agents 'gpu[001-512]' --token-file token --grace 10min -- ./drain.sh")]
pub(crate) struct Args {
    /// The agents: `HOST[:PORT],...`, a Slurm host list, or a DNS name with many addresses
    #[arg(long, value_name = "LIST")]
    agents: HostList,
    #[command(flatten)]
    access: Access,
    /// Where /metrics is served
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9471", value_parser = parse::address)]
    listen: SocketAddr,
    /// How long a job may stand still, as for a checkpoint, or seem slow
    #[arg(long, value_name = "TIME", default_value = "5min")]
    #[arg(value_parser = parse::duration(Duration::from_secs(1)))]
    grace: Duration,
    /// How often a job that works is checked for slowness and mismatches
    #[arg(long, value_name = "TIME", default_value = "1min")]
    #[arg(value_parser = parse::duration(Duration::from_secs(1)))]
    interval: Duration,
    /// How long a finding outlives its job
    #[arg(long, value_name = "TIME", default_value = "15min")]
    #[arg(value_parser = parse::duration(Duration::from_secs(10)))]
    linger: Duration,
    /// Where each finding gets a folder [default: FABTRACE_DIR]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// A program to run for each new finding, and its arguments
    #[arg(last = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    service::prepare();
    let fleet = args.access.fleet(&args.agents)?;
    let rules = Rules {
        grace: args.grace,
        interval: args.interval,
        linger: args.linger,
    };
    let actions = Actions {
        dir: args.dir.unwrap_or_else(|| Loaded::from_env().settings.dir),
        command: args.command,
    };
    match watch::run(fleet, Server::bind(args.listen)?, rules, actions)? {}
}
