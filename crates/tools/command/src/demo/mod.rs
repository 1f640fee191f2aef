//! `fabtrace demo`: a checked ring all-reduce among local processes.
//!
//! The command starts copies of itself as ranks (`launch`), tells them what to do (`messages`) and
//! prints what they report (`summary`). Each rank (`rank`) plays NCCL against the plugin's C tables
//! (`ring`). With a `fault`, the command runs a `drill` instead, on a `network` of its own if the
//! fault needs one.

mod drill;
mod fault;
mod launch;
mod messages;
mod network;
mod rank;
mod ring;
mod summary;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::ArgPredicate::IsPresent;
use fabtrace_settings::{Loaded, parse};

use self::fault::Fault;
use self::launch::Ranks;
use self::messages::{Length, Plan};
use self::summary::Summary;

/// Run a checked ring all-reduce among local processes, with no GPU
///
/// The ranks talk over loopback through the same C tables that NCCL calls. Each leaves a Perfetto
/// trace in FABTRACE_DIR, unless FABTRACE_SINKS chooses other sinks. With --fault,
/// something really goes wrong, and the diagnosis is printed.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fabtrace demo
  fabtrace demo --fault hang
  fabtrace demo --ranks 8 --rails 4 --sizes 64K,16M
  FABTRACE_SINKS=recorder,prometheus fabtrace demo --duration 1min --pause 10ms")]
pub(crate) struct Args {
    /// Inject a fault, and print the diagnosis
    #[arg(long, conflicts_with_all = ["iterations", "duration", "hold"])]
    fault: Option<fault::Kind>,
    /// Decides which rank the fault strikes, and when [default: random]
    #[arg(long, value_name = "N", requires = "fault")]
    seed: Option<u64>,
    /// How many processes take part
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = parse::integer(2..=64))]
    ranks: usize,
    /// Rails per device, 1 to 4 [default: FABTRACE_FORCE_NUM_RAILS, or else 2]
    #[arg(long, value_name = "N", value_parser = parse::integer(1..=4))]
    rails: Option<usize>,
    /// The all-reduces of one iteration, each rounded up to whole 4-byte elements
    #[arg(
        long,
        value_name = "SIZE,...",
        value_delimiter = ',',
        default_value = "4K,256K,4M"
    )]
    #[arg(value_parser = parse::size(1..=1 << 30))]
    #[arg(default_value_if("fault", IsPresent, "128K"))]
    sizes: Vec<usize>,
    /// How many iterations to run
    #[arg(long, value_name = "N", default_value_t = 10)]
    #[arg(value_parser = parse::integer(1..=1_000_000_000))]
    iterations: usize,
    /// Run for this long instead
    #[arg(long, value_name = "TIME", conflicts_with = "iterations")]
    #[arg(value_parser = parse::duration(Duration::from_millis(1)))]
    duration: Option<Duration>,
    /// Sleep this long before each iteration, as a job computes
    #[arg(long, value_name = "TIME", default_value = "0s")]
    #[arg(value_parser = parse::duration(Duration::ZERO))]
    #[arg(default_value_if("fault", IsPresent, "10ms"))]
    pause: Duration,
    /// After the summary, keep the ranks alive until the input is closed
    #[arg(long)]
    hold: bool,
    /// Print the summary or the diagnosis as one line of JSON
    #[arg(long)]
    json: bool,
    /// Be one of the ranks
    #[arg(long, hide = true, exclusive = true)]
    as_rank: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.as_rank {
        return rank::run().map(|()| ExitCode::SUCCESS);
    }
    let Loaded {
        settings, errors, ..
    } = Loaded::from_env();
    if let Some(error) = errors.into_iter().next() {
        return Err(error.into());
    }
    let rails = args.rails.or(settings.force_num_rails).unwrap_or(2);
    let seed = args.seed.unwrap_or_else(|| fastrand::u64(..10_000));
    let fault = (args.fault).map(|kind| Fault::new(kind, seed, args.ranks, rails));
    let plan = Plan {
        comm: fastrand::u64(1..),
        ranks: args.ranks,
        rails,
        counts: (args.sizes.iter())
            .map(|size| size.div_ceil(ring::ELEMENT))
            .collect(),
        length: match (fault, args.duration) {
            (Some(_), _) => Length::Iterations(drill::MAX_ITERATIONS),
            (None, Some(duration)) => Length::Time(duration),
            (None, None) => Length::Iterations(args.iterations),
        },
        pause: args.pause,
        fault,
    };
    if let Some(fault) = fault {
        return drill::run(&plan, fault, &settings, args.json).map(|()| ExitCode::SUCCESS);
    }

    let mut ranks = Ranks::start(&plan, |_| Ok(()))?;
    let reports = ranks.reports()?;
    let pids = ranks.pids();
    let show = || Summary::new(&plan, &reports, pids, &settings.dir).print(args.json);
    if args.hold {
        show()?;
        writeln!(io::stderr(), "The ranks stay alive until you press Ctrl-D.")?;
        io::copy(&mut io::stdin(), &mut io::sink())?;
        ranks.finish()?;
    } else {
        ranks.finish()?;
        show()?;
    }
    Ok(ExitCode::SUCCESS)
}
