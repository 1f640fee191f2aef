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
pub(super) use paths::Port;

use crate::Finding;
use crate::job::Job;

pub(super) const STUCK_ADVICE: &str = "If the path has worked before, check the NIC's link and error \
    counters at both ends, then the cables and switch ports between them. If not, check routes, \
    firewalls and the MTU, as `fabtrace check` does.";
pub(super) const NIC_ADVICE: &str = "Check that NIC's link speed and error counters, its cable and \
    its switch port. Drain the host if they do not explain it.";
pub(super) const RAIL_ADVICE: &str =
    "No single NIC explains it. Check the switches, and what else uses them.";
pub(super) const PATH_ADVICE: &str = "Check the NIC's link speed and error counters at both ends, \
    then the cables and switch ports between them.";

/// Every path that can be compared.
pub(super) fn compare(job: &Job) -> Vec<Comparison> {
    compare::all(job, &paths::all(job))
}

/// The findings about the slow ones among them.
pub(super) fn blame(job: &Job, comparisons: &[Comparison]) -> Vec<Finding> {
    blame::all(job, comparisons)
}
