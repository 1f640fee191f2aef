//! `fabtrace ctl`.

use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use fabtrace_control::{Answer, Host, Reply, SinkState, Switch, Target};
use fabtrace_export::Selection;
use fabtrace_settings::{Loaded, parse};
use fabtrace_words::{duration, printable};
use serde::Serialize;

use crate::output;

/// How long a process has to answer. Starting a sink may load libraries from a slow disk.
const TO_LIST: Duration = Duration::from_secs(5);
const TO_SWITCH: Duration = Duration::from_secs(20);

/// List or switch the sinks of this host's running ranks
///
/// Exits with 1 if any rank did not answer or could not switch.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fabtrace ctl                                  list each rank's sinks
  fabtrace ctl on perfetto --for 10s            trace ten seconds
  fabtrace ctl off nvtx,log --rank 0-3          switch some ranks
  srun --jobid 4711 --overlap -N 4 --ntasks-per-node 1 fabtrace ctl on lttng    switch a whole job")]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Only the job with this id: its launcher's, or FABTRACE_JOB_ID
    #[arg(long, global = true, value_name = "ID", value_parser = crate::cluster::job_id)]
    job_id: Option<String>,
    /// Only these ranks, as the launcher numbers them, such as 0-3,8
    #[arg(long, global = true, value_delimiter = ',', value_parser = Selection::range)]
    rank: Vec<RangeInclusive<u64>>,
    /// Only these processes
    #[arg(long, global = true, value_delimiter = ',')]
    pid: Vec<u32>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// List the sinks that are on (the default)
    List,
    /// Switch sinks on
    On(Order),
    /// Switch sinks off
    Off(Order),
}

#[derive(Debug, clap::Args)]
struct Order {
    /// Sinks, as in FABTRACE_SINKS
    #[arg(required = true)]
    sinks: Vec<String>,
    /// Put them back after this long, even if this command is killed
    #[arg(long = "for", value_name = "TIME")]
    #[arg(value_parser = parse::duration(Duration::from_millis(1)))]
    lasting: Option<Duration>,
}

impl Order {
    fn into_switch(self, on: bool) -> anyhow::Result<Switch> {
        let mut sinks = Vec::new();
        for sink in parse::list(&self.sinks.join(",")).map_err(anyhow::Error::msg)? {
            // A rank may have another working directory.
            sinks.push(match sink.contains('/') {
                true => path::absolute(sink)?.display().to_string(),
                false if sink.contains('.') => sink,
                false => sink.to_ascii_lowercase(),
            });
        }
        if sinks.is_empty() {
            bail!("name a sink to switch");
        }
        let lasting = self.lasting;
        Ok(Switch { sinks, on, lasting })
    }
}

#[derive(Serialize)]
struct Process {
    rank: Option<u32>,
    pid: u32,
    #[serde(flatten)]
    reply: Reply,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (switch, patience) = match args.action {
        None | Some(Action::List) => (None, TO_LIST),
        Some(Action::On(order)) => (Some(order.into_switch(true)?), TO_SWITCH),
        Some(Action::Off(order)) => (Some(order.into_switch(false)?), TO_SWITCH),
    };
    let chosen = |target: &Target| {
        let is_wanted = |rank: u32| args.rank.iter().any(|it| it.contains(&rank.into()));
        (args.rank.is_empty() || target.rank.is_some_and(is_wanted))
            && args.job_id.as_ref().is_none_or(|id| target.is_of_job(id))
            && (args.pid.is_empty() || args.pid.contains(&target.pid))
    };
    let run_dir = fabtrace_rundir::locate(&Loaded::from_env().settings);
    let answers = Host::open(&run_dir)?.ask(chosen, switch, patience)?;
    if answers.is_empty() {
        let all = args.rank.is_empty() && args.pid.is_empty() && args.job_id.is_none();
        let such = if all { "" } else { "such " };
        bail!(
            "no {such}rank is running in {}; run this on the job's host, as its user and with its \
             FABTRACE_RUN_DIR",
            run_dir.display()
        );
    }

    let processes = Vec::from_iter(answers.into_iter().map(Process::from));
    let mut out = io::stdout().lock();
    output::despite_closed_pipe(if args.json {
        output::json(out, &serde_json::json!({ "processes": processes }))
    } else {
        (processes.iter()).try_for_each(|process| process.print(&mut out))
    })?;
    let failed = processes.iter().any(|p| !p.reply.errors.is_empty());
    Ok(ExitCode::from(u8::from(failed)))
}

impl From<Answer> for Process {
    fn from(Answer { target, reply }: Answer) -> Self {
        let mut reply = reply.unwrap_or_else(|error| Reply {
            errors: vec![match error.kind() {
                io::ErrorKind::TimedOut => "no answer in time; it may be stopped".to_owned(),
                _ => format!("no answer: {error}"),
            }],
            ..Reply::default()
        });
        reply
            .job_id
            .take_if(|id| fabtrace_diagnose::job_id(id).is_none());
        let (rank, pid) = (target.rank, target.pid);
        Self { rank, pid, reply }
    }
}

impl Process {
    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let who = match self.rank {
            Some(rank) => format!("rank {rank} (pid {})", self.pid),
            None => format!("pid {}", self.pid),
        };
        let Reply {
            job_id,
            sinks,
            errors,
        } = &self.reply;
        let who = match job_id {
            Some(job) => format!("job {}, {who}", printable(job)),
            None => who,
        };
        if !sinks.is_empty() {
            let sinks = Vec::from_iter(sinks.iter().map(describe));
            writeln!(out, "{who}: {}", sinks.join(", "))?;
        } else if errors.is_empty() {
            writeln!(out, "{who}: none")?;
        }
        for error in errors {
            writeln!(io::stderr(), "{who}: {}", printable(error))?;
        }
        Ok(())
    }
}

fn describe(sink: &SinkState) -> String {
    let mut text = printable(&sink.name);
    if let Some(left) = sink.seconds_left {
        let state = if sink.on { "on" } else { "off" };
        text += &format!(" ({state} for {})", duration(left));
    }
    if sink.dropped > 0 {
        text += &format!(" ({} events dropped)", sink.dropped);
    }
    text
}
