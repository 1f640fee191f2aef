//! Ranks that disagree on what to call. That need not stop the job: NCCL moves whatever bytes line
//! up.

mod collectives;
mod digests;
mod pairs;

pub(super) use digests::find as old;

use crate::job::Job;
use crate::{Finding, stats};

const ADVICE: &str = "Every rank must call the same collectives in the same order, with the same \
    sizes and datatypes. Look for a branch, an exception or a tensor shape that depends on the rank \
    or its data.";

/// The earliest disagreement among the latest operations.
pub(super) fn recent(job: &Job) -> Option<Finding> {
    let recent = collectives::find(job).into_iter().chain(pairs::find(job));
    stats::least(recent, |(time, _)| *time).map(|(_, finding)| finding)
}
