//! `fabtrace bench`.

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fabtrace_bench::{BuiltIn, Place, Plan, Subject, Test, Transport};
use fabtrace_driver::Table;
use fabtrace_settings::parse;
use indicatif::{ProgressBar, ProgressStyle};

use crate::output;

/// What `--each-sink` compares. The first is the baseline.
const EACH_SINK: [&str; 7] = [
    "none",
    "recorder",
    "nvtx",
    "lttng",
    "perfetto",
    "prometheus",
    "log",
];

/// Measure latency, bandwidth and more, against other plugins and libfabric
///
/// The subjects are this command's own fabtrace, any others that are named, and raw libfabric.
/// They take turns, so compare them by the ratios, which are taken within each round. The exit
/// status is 1 if a subject failed a test.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fabtrace bench --plugin /opt/amazon/ofi-nccl/lib/libnccl-net-ofi.so
  fabtrace bench --tests latency,overhead --each-sink
  fabtrace bench --tests bandwidth --variant FABTRACE_FORCE_NUM_RAILS=2
  fabtrace bench --listen 10.0.0.1:7000      on one host, and on the other:
  fabtrace bench --connect 10.0.0.1:7000     with the same options")]
pub(crate) struct Args {
    /// Also measure this NCCL net plugin; repeatable
    #[arg(long, value_name = "PATH")]
    plugin: Vec<PathBuf>,
    /// Also measure fabtrace with these variables set; repeatable
    #[arg(long, value_name = "'NAME=VALUE ...'")]
    variant: Vec<String>,
    /// Also measure fabtrace with no sink, and with each sink alone
    #[arg(long)]
    each_sink: bool,
    /// The subject that ratios are to [default: fabtrace, or sinks=none with --each-sink]
    #[arg(long, value_name = "SUBJECT")]
    baseline: Option<String>,
    /// What to measure [default: all]
    #[arg(long, value_name = "TEST,...", value_delimiter = ',')]
    tests: Vec<Kind>,
    /// Message sizes [default: 8,64K for latency; 512K,4M for bandwidth; 8 for rate]
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',')]
    #[arg(value_parser = parse::size(1..=1 << 30))]
    sizes: Vec<usize>,
    /// How many connections to make [default: 640, and 6400 idle ones]
    #[arg(long, value_name = "N", value_parser = parse::integer(2..=60_000))]
    connections: Option<usize>,
    /// How often each subject takes each test
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = parse::integer(1..=1000))]
    rounds: usize,
    /// How long each measurement lasts
    #[arg(long, default_value = "200ms", value_parser = parse::duration(Duration::from_millis(1)))]
    time: Duration,
    /// Pin the measuring threads: two CPUs for a local run, one for each of two hosts
    #[arg(long, value_name = "CPU,...", value_delimiter = ',', value_parser = parse::integer(0..=1023))]
    cpus: Vec<usize>,
    /// Wait at this address for the other host
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "connect")]
    listen: Option<String>,
    /// Measure against the host that listens at this address
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,
    /// Print JSON, with every round's figures
    #[arg(long)]
    json: bool,
    /// Be one side of one trial
    #[arg(long, hide = true, exclusive = true)]
    as_worker: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Kind {
    /// Half a round trip: median and 99th percentile
    Latency,
    /// Bytes per second one way
    Bandwidth,
    /// Messages per second one way
    Rate,
    /// Time and memory to make many connections
    Connections,
    /// The cost of a `test` call beside many idle connections
    Idle,
    /// fabtrace's own time per message, over a fabric that does nothing
    Overhead,
    /// The cost of an unwanted event and of a recorded one
    Events,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    if args.as_worker {
        return fabtrace_bench::work(built_in()).map(|()| ExitCode::SUCCESS);
    }
    let plan = args.plan()?;
    let place = (args.listen.map(Place::Listen)).or(args.connect.map(Place::Connect));
    let program = env::current_exe()?;
    let worker = || {
        let mut command = Command::new(&program);
        command.args(["bench", "--as-worker"]);
        command
    };
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
    let report = fabtrace_bench::run(
        &plan,
        &place.unwrap_or(Place::Local),
        worker,
        |done, all, next| {
            bar.set_length(all as u64);
            bar.set_position(done as u64);
            bar.set_message(next.to_owned());
        },
    );
    bar.finish_and_clear();

    let Some(report) = report? else {
        return Ok(ExitCode::SUCCESS);
    };
    output::despite_closed_pipe(if args.json {
        output::json(io::stdout(), &report)
    } else {
        write!(io::stdout(), "{report}")
    })?;
    Ok(if report.is_complete() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn built_in() -> BuiltIn {
    BuiltIn {
        table: Table::V12(nccl_net_fabtrace::ncclNetPlugin_v12),
        use_null_fabric: || nccl_net_fabtrace::use_network(Box::new(fabtrace_sim::Null::default())),
        recorder: cfg_select! {
            feature = "recorder" => Some(fabtrace_recorder::start),
            _ => None,
        },
    }
}

impl Args {
    fn plan(&self) -> Result<Plan> {
        let subjects = self.subjects()?;
        let names: Vec<_> = subjects
            .iter()
            .map(|subject| subject.name.as_str())
            .collect();
        let default = if self.each_sink {
            "sinks=none"
        } else {
            "fabtrace"
        };
        let wanted = self.baseline.as_deref().unwrap_or(default);
        let baseline = (names.iter().position(|&name| name == wanted))
            .with_context(|| format!("--baseline {wanted} is none of: {}", names.join(", ")))?;
        let cpus = self.cpus.clone();
        Ok(Plan {
            subjects,
            baseline,
            tests: self.tests(),
            rounds: self.rounds,
            time: self.time,
            cpus,
        })
    }

    fn subjects(&self) -> Result<Vec<Subject>> {
        let mut subjects: Vec<Subject> = Vec::new();
        let mut add = |mut name: String, transport, variables| {
            while subjects.iter().any(|subject| subject.name == name) {
                name.push('+');
            }
            subjects.push(Subject {
                name,
                transport,
                variables,
            });
        };
        add("fabtrace".into(), Transport::BuiltIn, Vec::new());
        for sink in EACH_SINK.into_iter().filter(|_| self.each_sink) {
            add(
                format!("sinks={sink}"),
                Transport::BuiltIn,
                vec![("FABTRACE_SINKS".into(), sink.into())],
            );
        }
        for variant in &self.variant {
            let variables = variant.split_whitespace().map(|word| {
                let (name, value) = word.split_once('=').filter(|(name, _)| !name.is_empty())?;
                Some((name.to_owned(), value.to_owned()))
            });
            let variables = (variables.collect::<Option<_>>())
                .with_context(|| format!("--variant {variant:?} is not NAME=VALUE words"))?;
            add(
                variant.replace("FABTRACE_", "").to_lowercase(),
                Transport::BuiltIn,
                variables,
            );
        }
        for path in &self.plugin {
            ensure!(path.is_file(), "--plugin {} is not a file", path.display());
            let name = path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into();
            add(
                name,
                Transport::Library(std::path::absolute(path)?),
                Vec::new(),
            );
        }
        add("libfabric".into(), Transport::Libfabric, Vec::new());
        Ok(subjects)
    }

    fn tests(&self) -> Vec<Test> {
        let sized = |test: fn(usize) -> Test, default: &[usize]| {
            let mut sizes = if self.sizes.is_empty() {
                default
            } else {
                &self.sizes
            }
            .to_vec();
            sizes.sort_unstable();
            sizes.dedup();
            sizes.into_iter().map(test).collect()
        };
        (Kind::value_variants().iter())
            .filter(|kind| self.tests.is_empty() || self.tests.contains(kind))
            .flat_map(|kind| match kind {
                Kind::Latency => sized(Test::Latency, &[8, 64 << 10]),
                Kind::Bandwidth => sized(Test::Bandwidth, &[512 << 10, 4 << 20]),
                Kind::Rate => sized(Test::Rate, &[8]),
                Kind::Connections => vec![Test::Connections(self.connections.unwrap_or(640))],
                Kind::Idle => vec![Test::Idle(self.connections.unwrap_or(6400))],
                Kind::Overhead => vec![Test::Overhead],
                Kind::Events => vec![Test::Events],
            })
            .collect()
    }
}
