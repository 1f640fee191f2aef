//! Asks the agents of a cluster, and keeps watch over its jobs.
//!
//! A [`Fleet`] is the agents that a [`HostList`] names. It asks them all at once, first for the pulses
//! of their ranks and then for the summaries of one job. [`watch`] does that for ever.

#![forbid(unsafe_code)]

mod fleet;
mod hosts;
mod slurm;
mod verdict;
pub mod watch;

use std::io;
use std::time::SystemTime;

pub use fleet::Fleet;
pub use hosts::HostList;
pub use slurm::SlurmJob;

/// Why there is nothing to show.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// This machine refused a thread or a descriptor.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Slurm did not say where a job is.
    #[error("cannot find the hosts of Slurm job {job}: {why}")]
    Slurm {
        /// The job.
        job: String,
        /// What went wrong.
        why: String,
    },
    /// Every agent is silent, and these are some of the reasons.
    #[error("no agent answered:\n  {}", .0.join("\n  "))]
    Unanswered(Vec<String>),
    /// Those that answered have no ranks.
    #[error(
        "the agents know of no rank. One that is not root sees only its own user's, and with \
         --profiler-only there are none until all ranks have joined a communicator"
    )]
    NoRanks,
    /// There are ranks, and no such job.
    #[error(transparent)]
    Diagnosis(#[from] fabtrace_diagnose::Error),
}

/// Seconds since 1970, to the millisecond.
fn now() -> f64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_millis() as f64
        / 1e3
}
