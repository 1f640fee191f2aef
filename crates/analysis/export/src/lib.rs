//! Merges the records of a job into one timeline.
//!
//! [`Job::survey`] reads every file once, to learn which processes there are and how their clocks
//! differ. [`Job::write`] reads them again and draws one process after another. Neither holds more
//! than a fixed number of records.

#![forbid(unsafe_code)]

mod check;
mod chrome;
mod flights;
mod input;
mod merge;
mod select;
mod survey;
mod write;

use std::io;
use std::path::PathBuf;

pub use fabtrace_clocks::Alignment;
pub use select::{Collective, Selection};
pub use survey::{Finding, Job};
pub use write::{Format, ProcessSummary, Summary};

/// Why there is no timeline.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A path that was asked for cannot be read.
    #[error("cannot read {}", .0.display())]
    Read(PathBuf, #[source] io::Error),
    /// The paths hold no trace and no recorder file.
    #[error(
        "found no *.pftrace or *.ftrec file of a process; run the job with \
         FABTRACE_SINKS=recorder,perfetto, or take a `fabtrace snapshot` while it runs"
    )]
    NoFiles,
    /// There are files, and this is what is wrong with each.
    #[error("no file holds any records:\n  {}", .0.join("\n  "))]
    NoRecords(Vec<String>),
    /// No process is of the job that was selected.
    #[error("no job has the id '{wanted}'; {known}")]
    NoSuchJob {
        /// The id that was asked for.
        wanted: String,
        /// Which ids there are.
        known: String,
    },
    /// The selected times and collectives hold no record. The job's records last this long.
    #[error("nothing on record matches --from, --to and --collective; the records last {0}")]
    NothingSelected(String),
    /// No process has a rank that was selected.
    #[error("no process has rank {wanted}; {known}")]
    NoSuchRank {
        /// The ranks that were asked for.
        wanted: String,
        /// Which ranks there are.
        known: String,
    },
    /// The temporary file in which messages are matched failed.
    #[error("cannot use a temporary file; set TMPDIR to a folder with room")]
    Scratch(#[source] io::Error),
    /// The output failed.
    #[error("cannot write the timeline")]
    Write(#[source] io::Error),
}

/// How far a stage of the work has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Progress {
    /// What is being done, as a word or two.
    pub stage: &'static str,
    /// How much is done.
    pub done: u64,
    /// How much there is.
    pub total: u64,
}

/// Progress is reported once in this many records.
const REPORT_EVERY: u64 = 1 << 14;
