//! Finds the rank or rail that holds a job up.
//!
//! Recorder files are read one at a time into compact summaries (`summary`), which are sorted
//! into jobs and put on one clock (`job`). The `checks` then look for a cause, and give a
//! [`Report`].
//!
//! A wrong name is worse than none. So a rank is blamed for not doing something only if its own
//! record is whole and covers the time in question, and where two stories fit, both are told.

#![forbid(unsafe_code)]

mod checks;
mod job;
mod load;
mod report;
mod stats;
mod summary;
pub mod words;

use std::path::PathBuf;
use std::time::SystemTime;

use fabtrace_records::Recording;
pub use load::Error;
pub use report::{Culprit, FarEnd, Finding, Kind, Report, Verdict};

/// A duration, or a time since 1970. No damaged file can make it overflow, and it is exact to a
/// quarter of a microsecond.
type Seconds = f64;

/// What to diagnose.
#[derive(Debug, Clone, Copy, Default)]
pub struct Options {
    /// Which of several jobs: 0 is the latest.
    pub job: usize,
    /// Pass over the processes that showed no sign of life after this.
    pub since: Option<SystemTime>,
    /// Is told how many files have been read, and how many there are.
    pub progress: Option<fn(usize, usize)>,
}

/// Whether this one process has work open, and has been still for long enough to call that a hang.
/// It needs only the tables of its record.
pub fn hangs(recording: &Recording) -> bool {
    let process = summary::Process::new(recording, 0);
    process.has_open_work() && process.quiet() >= process.patience
}

/// Diagnoses the job recorded in these files and folders. Those that do not exist are passed over.
pub fn diagnose(paths: &[PathBuf], options: &Options) -> Result<Report, Error> {
    let loaded = load::load(paths, options)?;
    let jobs = job::split(loaded.processes);
    let Some(job) = jobs.get(options.job) else {
        return Err(Error::NoSuchJob { jobs: jobs.len() });
    };
    let mut report = Report::new(job, checks::run(job));
    report.notes.extend(loaded.notes);
    report.mention_other_jobs(&jobs, options.job);
    Ok(report)
}
