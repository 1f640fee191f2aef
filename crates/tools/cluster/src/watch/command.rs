//! Runs the operator's command for each new finding, one at a time.
//!
//! A finding's words come from users' jobs, so they go in as variables and no shell sees them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use fabtrace_words::status;

use super::case::Alert;
use super::log::Line;

/// A command that takes longer is killed.
const LIMIT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(50);
const QUEUE: usize = 256;

#[derive(Debug)]
pub(super) struct Runner(SyncSender<(Alert, Option<PathBuf>)>);

impl Runner {
    /// `None` if there is no command.
    pub(super) fn start(words: Vec<OsString>) -> io::Result<Option<Self>> {
        let Some(program) = words.first().map(Path::new) else {
            return Ok(None);
        };
        let path = env::var_os("PATH").unwrap_or_default();
        let is_found = match program.components().count() {
            1 => env::split_paths(&path).any(|dir| dir.join(program).is_file()),
            _ => program.is_file(),
        };
        if !is_found {
            let why = format!("cannot find the command {}", program.display());
            return Err(io::Error::new(io::ErrorKind::NotFound, why));
        }
        let (queue, inbox) = mpsc::sync_channel::<(Alert, Option<PathBuf>)>(QUEUE);
        thread::Builder::new().spawn(move || {
            for (alert, evidence) in inbox {
                let error = execute(&words, &alert, evidence)
                    .err()
                    .map(|it| it.to_string());
                Line::Command {
                    alert: &alert,
                    error,
                }
                .write();
            }
        })?;
        Ok(Some(Self(queue)))
    }

    pub(super) fn run(&self, alert: &Alert, evidence: Option<&Path>) {
        if self
            .0
            .try_send((alert.clone(), evidence.map(Path::to_owned)))
            .is_err()
        {
            let error = Some("it was not run, since too many wait for their turn".to_owned());
            Line::Command { alert, error }.write();
        }
    }
}

fn execute(words: &[OsString], alert: &Alert, evidence: Option<PathBuf>) -> io::Result<()> {
    let labels = alert
        .labels()
        .map(|(name, value)| (format!("FINDING_{}", name.to_uppercase()), value));
    let mut child = Command::new(&words[0])
        .args(&words[1..])
        .envs(labels)
        .env("FINDING_SUMMARY", &alert.summary)
        .env("FINDING_EVIDENCE", evidence.unwrap_or_default())
        .stdin(Stdio::null())
        // Ours is for JSON alone.
        .stdout(io::stderr())
        .spawn()?;
    let began = Instant::now();
    loop {
        match child.try_wait()? {
            Some(ended) if ended.success() => return Ok(()),
            Some(ended) => {
                return Err(io::Error::other(format!("it ended with {}", status(ended))));
            }
            None if began.elapsed() < LIMIT => thread::sleep(POLL),
            None => {
                child.kill().and_then(|()| child.wait())?;
                return Err(io::Error::other(format!("it was killed after {LIMIT:?}")));
            }
        }
    }
}
