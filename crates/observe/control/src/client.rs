//! Asks this host's processes.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, thread};

use fabtrace_rundir::RunDir;

use crate::message::{self, Request, VERSION};
use crate::{Reply, Switch, Target, socket};

/// The processes that share a run folder.
#[derive(Debug)]
pub struct Host(Option<RunDir>);

/// What one process said.
#[derive(Debug)]
pub struct Answer {
    /// The process.
    pub target: Target,
    /// Its reply, or why there is none.
    pub reply: io::Result<Reply>,
}

impl Host {
    /// Opens the run folder. One that is missing holds no process.
    pub fn open(run_dir: &Path) -> io::Result<Self> {
        match RunDir::open(run_dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self(None)),
            dir => Ok(Self(Some(dir?))),
        }
    }

    /// Has each `chosen` process carry out `switch`, if there is one, and list its sinks. All are
    /// asked at once. The answers are in order of rank.
    pub fn ask(
        &self,
        chosen: impl FnMut(&Target) -> bool,
        switch: Option<Switch>,
        patience: Duration,
    ) -> io::Result<Vec<Answer>> {
        let targets = self.0.as_ref().map(socket::targets).transpose()?;
        let deadline = Instant::now() + patience;
        let request = &Request {
            version: VERSION,
            switch,
        };
        thread::scope(|scope| {
            let ask = |target: Target| {
                thread::Builder::new().spawn_scoped(scope, move || {
                    let reply = exchange(&target, request, deadline).transpose()?;
                    Some(Answer { target, reply })
                })
            };
            let asking = targets.into_iter().flatten().filter(chosen).map(ask);
            let asking: Vec<_> = asking.collect::<io::Result<_>>()?;
            let answers = asking.into_iter().map(|thread| thread.join());
            Ok(answers
                .filter_map(|answer| answer.expect("asking does not panic"))
                .collect())
        })
    }
}

fn exchange(target: &Target, request: &Request, deadline: Instant) -> io::Result<Option<Reply>> {
    let Some(stream) = socket::connect(&target.path).map_err(message::as_timeout)? else {
        return Ok(None);
    };
    message::send(&stream, request, deadline)?;
    message::receive(&stream, deadline).map(Some)
}
