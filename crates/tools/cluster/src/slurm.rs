//! Asks Slurm where a job runs, or ran.

use std::process::{Command, Stdio};

use fabtrace_words::printable;

use crate::{Error, HostList};

/// One job of Slurm's.
#[derive(Debug, Clone)]
pub struct SlurmJob {
    /// What its ranks have as `SLURM_JOB_ID`. For the task `7_3` of an array, that is a number of its own.
    pub id: String,
    /// Its nodes.
    pub hosts: HostList,
}

impl SlurmJob {
    /// Looks in the queue, which forgets a job some minutes after its end, and then in the accounts.
    pub fn find(job: &str) -> Result<Self, Error> {
        let jobs = format!("--jobs={}", job.trim());
        let queue = ["--noheader", "--states=all", "--format=%A|%N", &jobs];
        let accounts = [
            "--noheader",
            "--allocations",
            "--parsable2",
            "--format=JobIDRaw,NodeList",
            &jobs,
        ];
        let found = ask("squeue", &queue).or_else(|why| ask("sacct", &accounts).map_err(|_| why));
        found.map_err(|why| Error::Slurm {
            job: printable(job),
            why: printable(&why),
        })
    }
}

fn ask(program: &str, arguments: &[&str]) -> Result<SlurmJob, String> {
    let output = Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .output();
    let output = output.map_err(|error| format!("cannot run {program}: {error}"))?;
    let [said, complaint] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    let rows = Vec::from_iter(said.lines().filter_map(|row| row.trim().split_once('|')));
    match rows[..] {
        [] if output.status.success() => Err("Slurm knows no such job".to_owned()),
        [] => Err(format!(
            "{program} said: {}",
            Vec::from_iter(complaint.lines()).join("; ")
        )),
        [(_, "" | "None assigned")] => Err("it has not started".to_owned()),
        [(id, hosts)] => Ok(SlurmJob {
            id: id.to_owned(),
            hosts: hosts.parse()?,
        }),
        _ => Err("it stands for several jobs; name one, as in 7_3".to_owned()),
    }
}
