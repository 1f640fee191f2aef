//! Which checks the record allows. "Healthy" means no more than that these found nothing.

use serde::Serialize;

use crate::job::Job;
use crate::summary::{Member, Op, Process, Stage};

/// One kind of check.
#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct Check {
    /// Its name in JSON.
    #[serde(skip)]
    pub(crate) name: &'static str,
    /// What it looks for, in a sentence.
    #[serde(skip)]
    pub(crate) subject: &'static str,
    ran: bool,
    /// Why it could not be run.
    pub(crate) reason: Option<&'static str>,
}

impl Check {
    pub(super) fn new(
        name: &'static str,
        subject: &'static str,
        reason: Option<&'static str>,
    ) -> Self {
        Self {
            name,
            subject,
            ran: reason.is_none(),
            reason,
        }
    }
}

pub(super) const NO_PROFILER: &str = "NCCL did not load fabtrace's profiler";

/// The checks for what stops a job.
pub(super) fn of_stoppage(job: &Job) -> [Check; 4] {
    let processes = || job.recorded().map(|(_, process)| process);
    let members = || processes().flat_map(|process| &process.members);
    let any = |test: fn(&Process) -> bool| processes().any(test);
    let alone =
        (processes().count() < 2 && members().count() < 2).then_some("only one rank is on record");
    let no_profiler = job.comms.is_empty().then_some(NO_PROFILER);
    let has_messages = any(|process| !process.ends.is_empty());

    let is_tracked = |member: &Member| {
        let is_remote = |op: &&Op| !(op.is_p2p() && op.peer == Some(member.rank));
        let last = member.ops.iter().rev().filter(is_remote).take(8);
        member.ops.len() < 8 || member.size < 2 || { last }.any(|op| op.stage != Stage::Untracked)
    };
    let untracked = (!members().all(is_tracked)).then_some(
        "some communicators have no kernel events (FABTRACE_KERNEL_EVENTS), so only absent ranks show there",
    );
    let unnumbered = members().any(|m| m.repeats || m.ops.iter().any(|op| !op.numbered));
    let unnumbered =
        unnumbered.then_some("replays of CUDA graphs have no numbers without kernel events");
    let no_signs = (!has_messages && !any(|process| process.shows_kernels))
        .then_some("the record does not say when kernels begin");
    [
        Check::new(
            "hang",
            "hangs",
            alone
                .or(no_profiler.filter(|_| !has_messages))
                .or(untracked),
        ),
        Check::new(
            "gpu_stuck",
            "stuck GPUs",
            alone.or(no_profiler).or(no_signs).or(untracked),
        ),
        Check::new(
            "mismatch",
            "mismatches",
            alone.or(no_profiler).or(unnumbered),
        ),
        Check::new("died", "deaths", alone.filter(|_| !has_messages)),
    ]
}
