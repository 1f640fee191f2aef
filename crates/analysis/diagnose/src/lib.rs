//! Finds the rank or rail that holds a job up.
//!
//! Recorder files are read one at a time into compact summaries (`summary`), here or by the agent of
//! their host. A [`Collection`] of those is sorted into jobs and put on one clock (`job`). The `checks` then look for a cause, and give a
//! [`Report`]. The ranks' clues and PyTorch's dumps (`pytorch`) add the `detail`: the line of code, or
//! the broken part.
//!
//! A wrong name is worse than none. So a rank is blamed for not doing something only if its own
//! record is whole and covers the time in question, and where two stories fit, both are told.

#![forbid(unsafe_code)]

mod checks;
mod collection;
mod detail;
mod job;
mod load;
mod pulse;
mod pytorch;
mod report;
mod stats;
mod summary;

use std::fmt;
use std::path::PathBuf;
use std::time::SystemTime;

pub use collection::{Collection, Packed, Place, Refusal, SUMMARIES_EXTENSION, Silence};
pub use detail::CallSite;
use fabtrace_clues::Clues;
use fabtrace_words as words;
pub use load::Error;
pub use pulse::{Pulse, Stall, stall};
pub use report::{Culprit, FarEnd, Finding, Kind, Report, Verdict};

/// A duration, or a time since 1970. No damaged file can make it overflow, and it is exact to a
/// quarter of a microsecond.
type Seconds = f64;

/// What to diagnose.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// Only the jobs with this id of the launcher's.
    pub job_id: Option<&'a str>,
    /// Which of several jobs: 0 is the latest.
    pub job: usize,
    /// Pass over subfolders.
    pub is_flat: bool,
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
            .field("job_id", &self.job_id)
            .field("job", &self.job)
            .field("since", &self.since)
            .finish_non_exhaustive()
    }
}

/// The launcher's id for a job, as a process has recorded it. torchrun gives `none` for no id.
pub fn job_id(recorded: &str) -> Option<&str> {
    Some(recorded).filter(|id| !["", "none"].contains(id))
}

/// Diagnoses the job recorded in these files and folders. Those that do not exist are passed over.
pub fn diagnose(paths: &[PathBuf], options: &Options<'_>) -> Result<Report, Error> {
    conclude(load::load(paths, options)?, paths, options)
}

fn conclude(
    mut loaded: load::Loaded,
    paths: &[PathBuf],
    options: &Options<'_>,
) -> Result<Report, Error> {
    loaded.notes.extend(loaded.found.notes());
    let mut jobs = loaded.found.into_jobs(true);
    if let Some(wanted) = options.job_id {
        let known = jobs
            .iter()
            .filter_map(|job| job.id().map(str::to_owned))
            .collect();
        jobs.retain(|job| job.id() == Some(wanted));
        if jobs.is_empty() {
            let wanted = wanted.to_owned();
            return Err(Error::NoSuchId { wanted, known });
        }
    }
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
        load::find_dumps(paths, options).apply(job, &results.findings, &mut Vec::new());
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
