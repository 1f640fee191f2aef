//! Finds the rank or rail that holds a job up.
//!
//! Recorder files are read one at a time into compact summaries (`summary`), which are sorted
//! into jobs and put on one clock (`job`). The `checks` then look for a cause, and give a
//! [`Report`]. The ranks' clues and PyTorch's dumps (`pytorch`) add the `detail`: the line of code, or
//! the broken part.
//!
//! A wrong name is worse than none. So a rank is blamed for not doing something only if its own
//! record is whole and covers the time in question, and where two stories fit, both are told.

#![forbid(unsafe_code)]

mod checks;
mod detail;
mod job;
mod load;
mod pytorch;
mod report;
mod stats;
mod summary;

use std::fmt;
use std::path::PathBuf;
use std::time::SystemTime;

pub use detail::CallSite;
use fabtrace_clues::Clues;
use fabtrace_records::Recording;
use fabtrace_words as words;
pub use load::Error;
pub use report::{Culprit, FarEnd, Finding, Kind, Report, Verdict};

/// A duration, or a time since 1970. No damaged file can make it overflow, and it is exact to a
/// quarter of a microsecond.
type Seconds = f64;

/// What to diagnose.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// Which of several jobs: 0 is the latest.
    pub job: usize,
    /// Pass over the processes that showed no sign of life after this.
    pub since: Option<SystemTime>,
    /// Is told how many files have been read, and how many there are.
    pub progress: Option<fn(usize, usize)>,
    /// Is asked for fresh clues, if there is a finding in a job that still runs.
    pub examine: Option<&'a (dyn Fn() -> Vec<Clues> + Sync)>,
}

impl fmt::Debug for Options<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Options"))
            .field("job", &self.job)
            .field("since", &self.since)
            .finish_non_exhaustive()
    }
}

/// A process that has been still for longer than is its habit.
#[derive(Debug, Clone, Copy)]
pub struct Stall {
    /// Whether it has work open. If not, it may be the one that the others wait for.
    pub is_waiting: bool,
    /// Whether that has lasted for its `FABTRACE_STALL_AFTER`.
    pub is_long: bool,
}

/// Whether this one process has stalled. It needs only the tables of its record.
pub fn stall(recording: &Recording) -> Option<Stall> {
    let process = summary::Process::new(recording, 0);
    let still = process.taken - process.active;
    (still >= process.patience).then(|| Stall {
        is_waiting: process.has_open_work(),
        is_long: still >= process.stall_after,
    })
}

/// Diagnoses the job recorded in these files and folders. Those that do not exist are passed over.
pub fn diagnose(paths: &[PathBuf], options: &Options<'_>) -> Result<Report, Error> {
    let mut loaded = load::load(paths, options)?;
    let mut jobs = job::split(loaded.processes);
    let count = jobs.len();
    let job = (jobs.get_mut(options.job)).ok_or(Error::NoSuchJob { jobs: count })?;

    // What is dear to get is got only for findings, which must then be worded anew.
    let mut results = checks::run(job);
    let mut knows_more = (loaded.dumps).apply(job, &results.findings, &mut loaded.notes);
    let is_running = job.recorded().any(|(_, process)| !process.has_ended());
    if let Some(examine) = options
        .examine
        .filter(|_| is_running && !results.findings.is_empty())
    {
        examine().into_iter().for_each(|clues| job.add_clues(clues));
        load::find_dumps(paths).apply(job, &results.findings, &mut Vec::new());
        knows_more = true;
    }
    if knows_more {
        results = checks::run(job);
    }
    let mut report = Report::new(job, results);
    report.notes.extend(loaded.notes);
    report.mention_other_jobs(&jobs, options.job);
    Ok(report)
}
