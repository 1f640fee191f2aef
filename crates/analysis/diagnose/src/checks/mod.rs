//! The checks, and which of their findings explain which.

mod failure;
mod hang;
mod lateness;
mod mismatch;
pub(crate) mod rails;

use crate::job::Job;
use crate::{Finding, Kind};

/// All findings, the most important first.
pub(crate) fn run(job: &Job) -> Vec<Finding> {
    let mut findings = stoppage(job);
    findings.extend(rails::find(job));
    findings.extend(lateness::find(job));
    findings
}

/// Why the job stopped, if it did. A mismatch causes hangs and failures, and a hang causes
/// failures when a watchdog ends it, so each is believed before the next.
fn stoppage(job: &Job) -> Vec<Finding> {
    let hang = hang::find(job);
    let failure = failure::find(job);
    let stopped = hang.is_some() || failure.is_some();
    let mut findings = match (mismatch::find(job), hang, failure) {
        (Some(mismatch), ..) if stopped => vec![mismatch],
        (Some(mismatch), ..) => vec![mismatch.because(
            "The job was not seen to stop. If it ran on, its results are wrong from there.",
        )],
        (None, Some(hang), Some(failure)) if failure.kind == Kind::Failed => {
            match failure::is_fault_of_its_own(job) {
                true if hang.kind == Kind::CannotTell => vec![failure],
                true => vec![hang, failure],
                false => vec![hang],
            }
        }
        // A host that vanishes leaves no records, but its peers time out on it.
        (None, Some(hang), Some(failure))
            if hang.kind == Kind::CannotTell && failure::began_with_timeout(job) =>
        {
            vec![failure]
        }
        (None, hang, failure) => hang.or(failure).into_iter().collect(),
    };
    if let Some(first) = findings.first_mut() {
        first.evidence.extend(failure::first_error(job));
    }
    findings
}
