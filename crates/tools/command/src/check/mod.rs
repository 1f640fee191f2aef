//! `fabtrace check`.

use std::env;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use fabtrace_check::{Ending, Flags, Place, Report};
use fabtrace_driver::{Plugin, Table};
use nccl_net_fabtrace::ncclNetPlugin_v12;

use crate::output;

/// Test the hosts, NICs and settings of a job before it starts
///
/// Run it once on each host. The hosts test each other through the plugin, with no GPU, and within
/// 30 s rank 0 names each host or NIC that cannot connect or is slow, and each setting that will
/// cause trouble. Run alone, it checks just this host. Exits with 0 if all is well, 1 if there are findings,
/// and 2 if it was started wrongly.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  srun --ntasks-per-node 1 fabtrace check
  torchrun --nnodes 8 --nproc-per-node 1 ... --no-python fabtrace check
  fabtrace check --rank 3 --hosts 8 --meet node0      by hand, on each host
  fabtrace check                                      just this host")]
pub(crate) struct Args {
    /// This host's number, from 0 [default: RANK or SLURM_PROCID]
    #[arg(long, value_name = "N")]
    rank: Option<usize>,
    /// How many hosts take part [default: WORLD_SIZE or the Slurm step's tasks]
    #[arg(long, value_name = "N")]
    hosts: Option<usize>,
    /// Where rank 0 listens for the others [default: MASTER_ADDR or the Slurm step's first node]
    #[arg(long, value_name = "HOST[:PORT]")]
    meet: Option<String>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Run the plugin for the check that started this process
    #[arg(long, hide = true)]
    as_worker: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.as_worker {
        fabtrace_check::work(&Plugin::linked(Table::V12(ncclNetPlugin_v12))?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let flags = Flags {
        rank: args.rank,
        hosts: args.hosts,
        meet: args.meet,
    };
    let place = Place::find(&flags, |name| env::var(name).ok())?;
    crate::run::raise_descriptor_limit();
    let program = env::current_exe()?;
    let worker = move || {
        let mut command = Command::new(&program);
        command.arg0("fabtrace").args(["check", "--as-worker"]);
        command
    };
    let publish = |report: &Report| {
        output::despite_closed_pipe(if args.json {
            output::json(io::stdout().lock(), report)
        } else {
            write!(io::stdout().lock(), "{report}")
        })
    };
    Ok(match fabtrace_check::run(&place, worker, publish)? {
        Ending::Healthy => ExitCode::SUCCESS,
        Ending::Findings => ExitCode::FAILURE,
        Ending::CutOff(why) => {
            // In one piece, since a launcher mixes the lines of all hosts.
            let _ = io::stderr().write_all(format!("fabtrace: {why}\n").as_bytes());
            ExitCode::FAILURE
        }
    })
}
