//! Rails and links that are slower than others like them.
//!
//! A send's local completion says nothing of its arrival, so its start at one end is matched with its
//! arrival at the other (`paths`). Each path is compared with the other rails of its connection, and
//! with like paths across the job (`compare`). The slow ones are then put down to as few NICs as
//! possible (`blame`).

mod blame;
mod compare;
mod paths;

pub(crate) use compare::Comparison;

use crate::Finding;
use crate::job::Job;

pub(super) const STUCK_ADVICE: &str = "If the path has worked before, check the NIC's link and error \
    counters at both ends, then the cables and switch ports between them. If not, check routes, \
    firewalls and the MTU, as `fabtrace check` does.";
const PATH_ADVICE: &str = "Check the NIC's link speed and error counters at both ends, \
    then the cables and switch ports between them.";

/// Every path that could be compared, and the findings.
pub(super) fn find(job: &Job) -> (Vec<Comparison>, Vec<Finding>) {
    let comparisons = compare::all(job, &paths::all(job));
    let findings = blame::all(job, &comparisons);
    (comparisons, findings)
}
