//! Runs a plan's trials in turn, on one side or both.

use std::ffi::OsString;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, thread};

use anyhow::{Result, anyhow, ensure};
use fabtrace_driver::workers::{LOOPBACK, Workers};
use fabtrace_settings::{Loaded, Settings};

use crate::link::Link;
use crate::plan::Figure;
use crate::worker::{News, Trial};
use crate::{Plan, Report, Subject, Test, Transport};

/// Where the other side of the run is.
#[derive(Debug, Clone)]
pub enum Place {
    /// On this host, over loopback.
    Local,
    /// On a host that will connect to this address. That host gets the report.
    Listen(String),
    /// On the host that listens at this address.
    Connect(String),
}

/// Runs `plan`, and gives its report unless the other host has it.
///
/// `worker` makes the command of a process that calls [`work`](crate::work). `progress` is told
/// how many trials are done, how many there are, and which is next.
pub fn run(
    plan: &Plan,
    place: &Place,
    worker: impl Fn() -> Command + Sync,
    progress: impl Fn(usize, usize, &str),
) -> Result<Option<Report>> {
    let local = matches!(place, Place::Local);
    let side = |link, cpu: Option<&usize>| Side {
        plan,
        link,
        local,
        cpu: cpu.copied(),
        worker: &worker,
    };
    let first = plan.cpus.first();
    match place {
        Place::Listen(address) => side(Link::listen(address)?, first)
            .run(progress)
            .map(|_| None),
        Place::Connect(address) => side(Link::connect(address)?, first).run(progress).map(Some),
        Place::Local => thread::scope(|scope| {
            let (leading, following) = Link::pair()?;
            let following = side(following, plan.cpus.last());
            let following = scope.spawn(|| following.run(|_, _, _| {}));
            match (
                side(leading, first).run(progress),
                following.join().expect("a side does not panic"),
            ) {
                (Err(ours), Err(theirs)) => Err(anyhow!("{ours:#}; {theirs:#}")),
                (report, _) => report.map(Some),
            }
        }),
    }
}

/// What `fabtrace run` would tell libfabric. If that cannot be learned, the workers say why.
fn fabric_variables() -> &'static [(&'static str, OsString)] {
    static VARIABLES: LazyLock<Vec<(&str, OsString)>> = LazyLock::new(|| {
        let Ok(scratch) = tempfile::tempdir() else {
            return Vec::new();
        };
        let settings = Settings {
            dir: scratch.path().to_owned(),
            ..Loaded::from_env().settings
        };
        let mut variables = fabtrace_ofi::required_env(&settings).unwrap_or_default();
        variables.retain(|(name, _)| name.starts_with("FI_"));
        variables
    });
    &VARIABLES
}

struct Side<'a> {
    plan: &'a Plan,
    link: Link,
    local: bool,
    cpu: Option<usize>,
    worker: &'a (dyn Fn() -> Command + Sync),
}

impl Side<'_> {
    fn run(mut self, progress: impl Fn(usize, usize, &str)) -> Result<Report> {
        let plan = self.plan;
        let names: Vec<_> = plan
            .subjects
            .iter()
            .map(|subject| subject.name.clone())
            .collect();
        let outline = (
            env!("CARGO_PKG_VERSION").to_owned(),
            names,
            plan.tests.clone(),
            plan.rounds,
        );
        let theirs = self.link.swap(&outline)?;
        ensure!(
            theirs == outline,
            "both hosts need the same release and options: this one has {outline:?} and the other {theirs:?}"
        );

        let trials = trials(plan);
        let mut report = Report::new(plan);
        for (done, &(test, subject)) in trials.iter().enumerate() {
            if !report.has_failed(test, subject) {
                progress(done, trials.len(), &format!("{test}: {}", subject.name));
                report.record(test, subject, self.trial(test, subject)?);
            }
        }
        Ok(report.summarised())
    }

    /// The outer error ends the run. The inner one is this subject's failure at this test.
    fn trial(&mut self, test: Test, subject: &Subject) -> Result<Result<Vec<Figure>, String>> {
        let leads = self.link.leads;
        if !leads && !test.needs_peer() {
            self.link.swap(&News::Done(Vec::new()))?;
            return Ok(Ok(Vec::new()));
        }
        let output = tempfile::tempdir()?;
        let mut workers = Workers::new("worker");
        workers.spawn(self.command(subject).env("FABTRACE_DIR", output.path()))?;
        let transport = subject.transport.clone();
        workers.tell(
            0,
            &Trial {
                transport,
                test,
                leads,
                time: self.plan.time,
                cpu: self.cpu,
            },
        )?;
        loop {
            let ours = workers
                .hear()
                .map_or_else(|error| News::Failed(error.to_string()), |heard| heard.1);
            match (self.link.swap(&ours)?, ours) {
                // A worker that has died is heard of next.
                (News::Swap(theirs), News::Swap(_)) => drop(workers.tell(0, &theirs)),
                (News::Done(_), News::Done(figures)) => {
                    // The figures stand, however a plugin ends.
                    let _ = workers.finish();
                    return Ok(Ok(figures));
                }
                (_, News::Failed(why)) => return Ok(Err(why)),
                (News::Failed(why), _) => return Ok(Err(format!("on the other side: {why}"))),
                _ => return Ok(Err("the two sides fell out of step".into())),
            }
        }
    }

    fn command(&self, subject: &Subject) -> Command {
        let mut command = (self.worker)();
        let foreign = matches!(subject.transport, Transport::Library(_));
        // A sink that did not start, or that dropped events, would pass for a cheap one.
        if !foreign && env::var_os("NCCL_DEBUG").is_none() {
            command.env("NCCL_DEBUG", "WARN");
        }
        if self.local {
            command.envs(LOOPBACK);
        }
        if self.local && foreign {
            // aws-ofi-nccl leaves loopback out even when it is named.
            command.env("OFI_NCCL_EXCLUDE_TCP_IF", "docker0");
        }
        if !foreign {
            command.envs(fabric_variables().iter().cloned());
        }
        command.envs(subject.variables.iter().cloned());
        command
    }
}

/// Subjects take each test one after another, and a different one goes first in each round.
fn trials(plan: &Plan) -> Vec<(Test, &Subject)> {
    let mut trials = Vec::new();
    for round in 0..plan.rounds {
        for &test in &plan.tests {
            let subjects = plan
                .subjects
                .iter()
                .cycle()
                .skip(round)
                .take(plan.subjects.len());
            trials.extend(
                subjects
                    .filter(|subject| test.suits(subject))
                    .map(|subject| (test, subject)),
            );
        }
    }
    trials
}
