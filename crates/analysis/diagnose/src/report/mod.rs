//! The result of a diagnosis. It reads as text, serializes as JSON, and renders as a page.

mod finding;
mod grid;
mod html;
mod lateness;
mod notes;
mod tables;
mod text;

use fabtrace_records::Liveness;
use serde::{Serialize, Serializer};

pub use finding::{Culprit, FarEnd, Finding, Kind};

use crate::checks::{Check, Results};
use crate::job::Job;
use crate::summary::Breakdown;
use crate::{checks, detail, words};

/// How many other jobs are mentioned.
const OTHER_JOBS: usize = 4;

/// What was found about one job.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The answer in a word.
    pub verdict: Verdict,
    /// The launcher's id for the job.
    pub job: Option<String>,
    /// The most important first.
    pub findings: Vec<Finding>,
    /// What is missing from the record, and what else limits the verdict.
    pub notes: Vec<String>,
    /// For each kind of check, whether it could be run.
    #[serde(serialize_with = "serialize_checks")]
    checks: Vec<Check>,
    lateness: Vec<lateness::Row>,
    /// Where the ranks of a job that has stopped stand.
    stacks: Vec<detail::Group>,
    /// Where the time of all ranks went.
    #[serde(serialize_with = "tables::serialize_time")]
    time: Breakdown,
    /// Whether a signal or a crash ended the job.
    #[serde(skip)]
    killed: bool,
    /// Which job this is.
    #[serde(skip)]
    subject: String,
    #[serde(skip)]
    tables: tables::Tables,
    #[serde(skip)]
    grid: Option<grid::Grid>,
    /// What it calls each communicator, by id.
    #[serde(skip)]
    pub comm_names: Vec<(u64, String)>,
    /// The `process` ids of the ranks on record.
    #[serde(skip)]
    pub processes: Vec<u64>,
    /// How many more the job is known to have,
    #[serde(skip)]
    pub missing: usize,
    /// and how many of those on record have ended.
    #[serde(skip)]
    pub ended: usize,
    /// For how many seconds most ranks have moved no data and posted nothing.
    #[serde(skip)]
    pub quiet: f64,
    /// Whether the first finding's culprit was asked to end, by a signal such as SIGTERM.
    #[serde(skip)]
    pub was_cancelled: bool,
}

/// The answer in a word.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Nothing holds the job up.
    Healthy,
    /// The findings say what does.
    Findings,
    /// Something does and the record does not show what; or it shows no work at all.
    CannotTell,
}

impl Report {
    pub(crate) fn new(job: &Job, results: Results) -> Self {
        let mut findings = results.findings;
        findings.iter_mut().for_each(|it| detail::add(job, it));
        let mut notes = notes::all(job, findings.is_empty());
        let first = findings.first();
        let stopped = first.filter(|first| detail::has_stacks(first.kind));
        if stopped.is_some() || first.is_some_and(|first| first.kind == Kind::Straggler) {
            notes.extend(detail::unread(job));
        }
        notes.extend(results.notes.iter().map(|note| words::capital(note)));
        let mut time = Breakdown::default();
        job.processes
            .iter()
            .for_each(|process| time.add(&process.time));
        Self {
            verdict: match findings.first().map(|finding| finding.kind) {
                Some(Kind::CannotTell) => Verdict::CannotTell,
                Some(_) => Verdict::Findings,
                None if notes::shows_work(job) => Verdict::Healthy,
                None => Verdict::CannotTell,
            },
            job: job.id().map(str::to_owned),
            notes,
            checks: results.checks,
            lateness: lateness::rows(job, results.lateness.as_ref()),
            stacks: stopped
                .map_or_else(Vec::new, |it| detail::groups(job, detail::culprit(job, it))),
            grid: first.and_then(|first| grid::Grid::new(job, first)),
            comm_names: Vec::from_iter(job.comms.iter().map(|it| (it.id, it.name.to_string()))),
            processes: Vec::from_iter(job.recorded().map(|(_, process)| process.id)),
            missing: job.size() - job.recorded().count(),
            ended: job.recorded().filter(|(_, p)| p.has_ended()).count(),
            quiet: job.quiet(),
            was_cancelled: first.is_some_and(|it| checks::was_cancelled(job, &it.culprit)),
            findings,
            time,
            killed: job.recorded().any(|(_, p)| p.liveness == Liveness::Dead)
                && job.recorded().all(|(_, process)| process.is_silent()),
            subject: subject(job),
            tables: tables::Tables::new(job, &results.paths),
        }
    }

    pub(crate) fn mention_other_jobs(&mut self, jobs: &[Job], this: usize) {
        let mut others = jobs.iter().enumerate().filter(|&(at, _)| at != this);
        for (at, job) in others.by_ref().take(OTHER_JOBS) {
            let findings = words::count(checks::run(job).findings.len(), "finding");
            let (number, subject) = (at + 1, subject(job));
            let note =
                format!("The files hold another job (--job {number}), with {findings}: {subject}.");
            self.notes.push(note);
        }
        if let more @ 1.. = others.count() {
            self.notes
                .push(format!("They hold {} besides.", words::count(more, "job")));
        }
    }

    /// A sentence for each reason for which some checks could not be run.
    fn unchecked(&self) -> Vec<String> {
        let mut reasons: Vec<&str> = Vec::new();
        for reason in self.checks.iter().filter_map(|check| check.reason) {
            reasons.extend((!reasons.contains(&reason)).then_some(reason));
        }
        let sentence = |reason| {
            let checks = self
                .checks
                .iter()
                .filter(|check| check.reason == Some(reason));
            let subjects = words::list(checks.map(|check| check.subject.to_owned()));
            format!("Not checked for {subjects}: {reason}.")
        };
        reasons.into_iter().map(sentence).collect()
    }

    /// The sentence that stands in for findings when there are none.
    fn all_clear(&self) -> &'static str {
        match self.verdict {
            Verdict::CannotTell => "The record shows no usable traffic and no collectives.",
            _ if self.killed => {
                "No rank or rail held this job up until a signal or a crash ended it. The record \
                 cannot tell what did that: read the launcher's log."
            }
            _ => "No rank or rail holds this job up.",
        }
    }
}

impl Verdict {
    fn label(self) -> &'static str {
        match self {
            Self::Healthy => "Healthy",
            Self::Findings => "Held up",
            Self::CannotTell => "Cannot tell",
        }
    }
}

fn serialize_checks<S: Serializer>(checks: &[Check], out: S) -> Result<S::Ok, S::Error> {
    out.collect_map(checks.iter().map(|check| (check.name, check)))
}

/// `job 4711, 8 processes on 2 hosts, as of 2026-01-01 12:00:00 UTC`.
fn subject(job: &Job) -> String {
    let mut hosts: Vec<_> = job.recorded().map(|(_, process)| &process.host).collect();
    let processes = words::count(hosts.len(), "process");
    hosts.sort_unstable();
    hosts.dedup();
    let name = job
        .id()
        .map_or_else(String::new, |name| format!("job {name}, "));
    let (hosts, date) = (words::count(hosts.len(), "host"), words::date(job.end()));
    format!("{name}{processes} on {hosts}, as of {date}")
}
