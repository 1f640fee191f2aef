//! Takes a finding from its rank to the line of code, or to the broken part.
//!
//! Nothing here changes who is blamed.

mod calls;
mod hardware;
mod stacks;

pub use calls::CallSite;
pub(crate) use calls::Cited;
pub(crate) use hardware::is_nic;
pub(crate) use stacks::{Group, groups, unread};

use crate::job::{Job, Who};
use crate::{Culprit, Finding, Kind};

/// Adds what the clues and PyTorch say of it.
pub(crate) fn add(job: &Job, finding: &mut Finding) {
    add_place(finding);
    calls::add(job, finding);
    hardware::add_path(job, finding);
    let Some(who) = culprit(job, finding) else {
        return;
    };
    match finding.kind {
        Kind::Straggler => stacks::add_samples(job, who, finding),
        kind if has_stacks(kind) => stacks::add_stack(job, who, finding),
        _ => {}
    }
    hardware::add(job, who, finding);
}

/// A container's host name does not say which machine to drain.
fn add_place(finding: &mut Finding) {
    let Culprit {
        host, node, pod, ..
    } = &finding.culprit;
    finding.evidence.extend(match (pod, node) {
        (Some(pod), Some(node)) => Some(format!("The culprit runs in pod {pod}, on node {node}.")),
        (None, Some(node)) if host.as_ref() != Some(node) => {
            Some(format!("The culprit runs on node {node}."))
        }
        _ => None,
    });
}

/// Whether it matters where the ranks stand.
pub(crate) fn has_stacks(kind: Kind) -> bool {
    kind.stops_the_job() && !matches!(kind, Kind::StuckRail | Kind::Failed)
}

/// The one process that it blames.
pub(crate) fn culprit(job: &Job, finding: &Finding) -> Option<Who> {
    job.find(finding.culprit.host.as_deref()?, finding.culprit.pid?)
}
