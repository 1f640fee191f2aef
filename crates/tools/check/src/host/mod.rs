//! This host's plugin, in child processes.
//!
//! One worker starts the plugin as the job would, to hear its warnings and see its devices. Another,
//! the *prober*, starts it with one rail to a device. The transport spreads a device's traffic over
//! its rails, so only then can each NIC be tested and timed by itself.

mod conf;
mod describe;
mod door;
mod exchange;
mod hazards;
mod prober;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::process::Command;
use std::time::{Duration, Instant};

use fabtrace_driver::workers::{self, Workers};
use fabtrace_driver::{Plugin, log};
use fabtrace_settings::Loaded;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::messages::{Description, Order, Reply};

const PROBER_SETTINGS: [(&str, &str); 3] = [
    ("FABTRACE_FORCE_NUM_RAILS", "1"),
    ("FABTRACE_SINKS", "none"),
    // The plugin then gives up within a trial, and says why.
    ("FABTRACE_TIMEOUT", "1500ms"),
];
/// How long a worker gets to tidy up before it is killed, and then to die.
const EXIT_LIMIT: Duration = Duration::from_millis(500);
/// The most characters of the plugin's that are passed on in one piece.
const MAX_QUOTE: usize = 600;

/// What a worker is for.
#[derive(Debug, Serialize, Deserialize)]
enum Task {
    /// To name the variables that `fabtrace run` would add.
    Variables,
    Describe {
        hosts: usize,
    },
    Probe,
}

/// Is a worker: does as the parent says on this process's pipes.
pub fn work(plugin: &Plugin) -> anyhow::Result<()> {
    match workers::read()? {
        Task::Variables => {
            // If this fails then so does `init`, which says why.
            let variables = fabtrace_ofi::required_env(&Loaded::from_env().settings);
            workers::write(&variables.unwrap_or_default())?;
        }
        Task::Describe { hosts } => workers::write(&describe::this_host(plugin, hosts))?,
        Task::Probe => prober::serve(plugin)?,
    }
    Ok(())
}

/// This host's name.
pub(crate) fn name() -> String {
    (rustix::system::uname().nodename().to_string_lossy()).into_owned()
}

#[derive(Debug)]
pub(crate) struct Host {
    description: Description,
    /// Both stay until the end, so that neither is killed while it tidies up.
    workers: Option<(Workers<Description>, Workers<Reply>)>,
}

impl Host {
    /// Starts the plugin. If that fails, the description says why.
    pub(crate) fn start(worker: impl Fn() -> Command, hosts: usize, deadline: Instant) -> Self {
        Self::try_start(worker, hosts, deadline).unwrap_or_else(|error| Self {
            description: Description {
                profile: Err(explain(&error)),
                warnings: Vec::new(),
            },
            workers: None,
        })
    }

    fn try_start(worker: impl Fn() -> Command, hosts: usize, by: Instant) -> io::Result<Self> {
        let (_, variables): (_, Vec<(String, OsString)>) =
            spawn(&mut worker(), &Task::Variables)?.hear_by(by)?;
        let as_in_the_job = || {
            let mut command = worker();
            command.envs(conf::variables());
            command.envs(variables.iter().cloned());
            command
        };
        let mut describer = spawn(&mut as_in_the_job(), &Task::Describe { hosts })?;
        let mut prober = spawn(as_in_the_job().envs(PROBER_SETTINGS), &Task::Probe)?;
        let (_, mut description): (_, Description) = describer.hear_by(by)?;
        if let Ok(profile) = &description.profile {
            prober.tell(0, &profile.nics)?;
            if let (_, Reply::Broken(why)) = prober.hear_by(by)? {
                description.profile = Err(why);
            }
        }
        Ok(Self {
            description,
            workers: Some((describer, prober)),
        })
    }

    pub(crate) fn description(&self) -> &Description {
        &self.description
    }

    /// Has the prober carry out an order.
    pub(crate) fn probe(&mut self, order: &Order, deadline: Instant) -> Reply {
        let Some((_, prober)) = &mut self.workers else {
            return Reply::Broken("its plugin did not start".into());
        };
        let heard = (prober.tell(0, order)).and_then(|()| prober.hear_by(deadline));
        heard.map_or_else(|error| Reply::Broken(explain(&error)), |(_, reply)| reply)
    }

    pub(crate) fn stop(self) {
        if let Some((describer, prober)) = self.workers {
            let deadline = Instant::now() + EXIT_LIMIT;
            prober.finish_by(deadline);
            describer.finish_by(deadline);
        }
    }
}

fn spawn<M>(command: &mut Command, task: &Task) -> io::Result<Workers<M>>
where
    M: DeserializeOwned + Send + 'static,
{
    let mut workers = Workers::new("worker").impatient(EXIT_LIMIT);
    workers.spawn(command)?;
    workers.tell(0, task)?;
    Ok(workers)
}

fn explain(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::TimedOut => "the process that runs its plugin did not answer in time".into(),
        _ => format!("the process that runs its plugin failed: {error}"),
    }
}

/// The plugin's words for an error that it has just given this thread.
fn quote(error: &fabtrace_driver::Error) -> String {
    let own = error
        .code()
        .and_then(|_| log::last_warning_of_this_thread());
    tidy(&own.unwrap_or_else(|| error.to_string()))
}

/// A line of the plugin's log, without the prefix that sets it apart in NCCL's.
fn tidy(line: &str) -> String {
    let line = line.strip_prefix("NET/fabtrace: ").unwrap_or(line);
    line.chars().take(MAX_QUOTE).collect()
}
