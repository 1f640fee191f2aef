//! `fabtrace run`.

mod child;
mod environment;
mod evidence;
mod library;
mod watch;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::Context;
use fabtrace_agent::{Agent, Scope};
use fabtrace_examine::Lookout;
use fabtrace_settings::Loaded;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::agent::Serving;
use child::{Child, Waited};
pub(crate) use environment::{Halves, environment};
use evidence::{Evidence, or_warn};
pub(crate) use library::find_library;
use watch::Watch;

/// How long a signal waits for the ranks' stacks, and our own end for their clues.
const LOOKOUT_LIMIT: Duration = Duration::from_secs(4);

/// The longest that an agent outlives its job, and one that has failed.
const STAY: (Duration, Duration) = (Duration::from_secs(4), Duration::from_secs(12));

/// Run a job over fabtrace, and say what went wrong if it fails
///
/// Sets the variables that `fabtrace info --env` prints, and starts COMMAND. Signals go to the
/// command, and its exit status becomes ours. When its ranks stall, their Python stacks are taken
/// from outside. If it fails, the recorder files of its ranks on this host are copied to
/// FABTRACE_DIR, and their diagnosis is printed to standard error.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fabtrace run -- torchrun --nproc-per-node 8 train.py
  fabtrace run --sinks recorder,perfetto,prometheus -- torchrun --nproc-per-node 8 train.py
  fabtrace run --profiler-only -- python train.py
  srun fabtrace run --agent --listen 0.0.0.0:9470 --token-file token -- ./train.sh")]
#[command(mut_group("serving", |group| group.requires("agent")))]
pub(crate) struct Args {
    /// Comma list of sinks, in place of FABTRACE_SINKS
    #[arg(long, value_name = "LIST")]
    sinks: Option<String>,
    /// Keep the job's own transport, and only follow its collectives
    #[arg(long)]
    profiler_only: bool,
    /// Start the command even if the transport cannot start on this host
    #[arg(long)]
    no_check: bool,
    /// Serve this host's ranks while the job runs, as `fabtrace agent` does
    #[arg(long)]
    agent: bool,
    #[command(flatten)]
    serving: Serving,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let halves = match args.profiler_only {
        true => Halves::ProfilerOnly,
        false => Halves::Both,
    };
    let loaded = Loaded::from_env();
    if let (Halves::Both, Some(invalid)) = (halves, loaded.errors.first()) {
        anyhow::bail!("{invalid}");
    }
    let agent = args.agent.then(|| args.serving.prepare()).transpose()?;
    let here = !args.no_check && environment::starts_here(&args.command);
    let mut evidence = Evidence::new(&loaded.settings);

    let (program, arguments) = args.command.split_first().expect("clap requires a command");
    let mut command = Command::new(program);
    command
        .args(arguments)
        .envs(environment(&find_library()?, halves, here)?)
        .envs(evidence.launch().variables())
        .envs(args.sinks.map(|sinks| ("FABTRACE_SINKS", sinks)));

    if halves == Halves::Both {
        raise_descriptor_limit();
    }

    let mut child = match Child::spawn(&mut command) {
        Ok(child) => child,
        Err(error) => {
            evidence.launch().tidy();
            let program = program.display();
            let _ = writeln!(io::stderr(), "fabtrace: cannot run {program}: {error}");
            // The statuses that a shell gives.
            let missing = error.kind() == io::ErrorKind::NotFound;
            return Ok(ExitCode::from(if missing { 127 } else { 126 }));
        }
    };
    let watch = Watch::start(evidence.launch().clone());
    let lookout = Lookout::start(evidence.launch().clone());
    // The lookout takes the clues, so the agent needs no helper.
    let scope = Scope::Folder(evidence.launch().run_dir.clone());
    let agent = agent.and_then(|agent| {
        let started = agent
            .start(scope, Vec::new())
            .context("the job runs with no agent of its own");
        started.map_err(|error| or_warn(Err(error))).ok()
    });
    let mut was_asked_to_end = false;
    let is_success = loop {
        match child.wait()? {
            Waited::Ended { is_success } => break is_success,
            // A job that hangs ends this way, and its ranks may tidy their files away.
            Waited::AskedToEnd(signal) => {
                was_asked_to_end = true;
                lookout.look_now(LOOKOUT_LIMIT);
                let copies = evidence.copy();
                child.pass_on(&signal);
                or_warn(evidence.save(&copies));
            }
        }
    };
    lookout.end(!is_success, LOOKOUT_LIMIT);
    evidence.launch().tidy();
    if !is_success {
        watch.finish();
        or_warn(evidence.explain(&mut io::stderr()));
    }
    if let Some(agent) = agent {
        stay_for_watch(&agent, &child, !is_success && !was_asked_to_end);
    }
    child::exit_like(child.reap()?)
}

/// An agent that just vanished would make its host look lost. It stays until a watch has heard of the
/// ranks' end, and after a failure until that has its verdict. A signal ends the stay.
fn stay_for_watch(agent: &Agent, child: &Child, has_failed: bool) {
    let (ended, limit) = (Instant::now(), if has_failed { STAY.1 } else { STAY.0 });
    if has_failed && agent.last_answer().is_some() {
        let _ = writeln!(
            io::stderr(),
            "fabtrace: the agent stays for {limit:?}, for `fabtrace watch`"
        );
    }
    let is_awaited = || {
        agent
            .last_answer()
            .is_some_and(|at| has_failed || at < ended)
    };
    while is_awaited() && ended.elapsed() < limit && !child.is_asked_to_end_within(STAY.0 / 16) {}
    // The last answer is still on its way.
    if agent.last_answer().is_some() {
        child.is_asked_to_end_within(STAY.0 / 16);
    }
}

/// The transport takes descriptors for each peer, and the usual soft limit is 1,024. Some programs
/// close every possible descriptor before they start another, so it is not raised without bound.
pub(crate) fn raise_descriptor_limit() {
    const AMPLE: u64 = 1 << 20;
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.map_or(AMPLE, |hard| hard.min(AMPLE));
    let current = limit.current.map(|soft| soft.max(wanted));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
}
