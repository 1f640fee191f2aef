//! What keeps a job from being called healthy, where no cause was found.

use super::explain::STACKS_ADVICE;
use crate::job::{Job, Who};
use crate::summary::Process;
use crate::{Finding, Kind, Seconds, stats, words};

/// A job that has been idle for longer than it ever worked may be stuck in its start, once that is
/// this long.
const IDLE_AT_START: Seconds = 3.0;

pub(in crate::checks) fn unexplained(job: &Job) -> Option<Finding> {
    let has_not_begun = |(_, process): (Who, &Process)| {
        process.quiet() >= IDLE_AT_START && process.members.iter().all(|m| m.ops.is_empty())
    };
    (open_too_long(job).or_else(|| idle_too_long(job)))
        .or_else(|| job.recorded().all(has_not_begun).then(|| outsider(job))?)
}

/// The one rank that is outside PyTorch while all the others stand in `torch.distributed`. That shows
/// waits that NCCL does not report, such as for a new communicator.
pub(in crate::checks) fn outsider(job: &Job) -> Option<Finding> {
    const WAITS: [&str; 2] = [
        "torch/distributed/distributed_c10d.py",
        "torch/distributed/rendezvous.py",
    ];
    let is_steady = job.processes.iter().all(|process| process.clues.is_steady);
    let all = 0..job.processes.len();
    let innermost: Option<Vec<_>> = all.map(|who| job.stack(who)?.0.first()).collect();
    let innermost = innermost.filter(|frames| is_steady && frames.len() > 2)?;
    let outside = (0..).zip(&innermost);
    let (who, frame) =
        stats::sole(outside.filter(|(_, it)| !WAITS.iter().any(|file| it.is_in(file))))?;
    let line = job.stack(who)?.user_frames().next()?;
    (!frame.is_in("torch/") && !job[who].has_open_work()).then(|| {
        let name = job.name(who);
        let summary =
            format!("{name} is at {line}, while all other ranks are in torch.distributed.");
        let advice =
            "Look there for a stuck data loader, a slow checkpoint or a branch on the rank.";
        Finding::new(Kind::NeverPosted, summary, advice)
            .blaming(job.blame(&[who]))
            .because("The job has stopped, and only the stacks show who waits for whom.")
    })
}

fn open_too_long(job: &Job) -> Option<Finding> {
    // While some ranks work, the others may be waiting their turn.
    let all_quiet = job
        .recorded()
        .all(|(_, p)| p.quiet() >= p.patience || p.is_silent());
    let overtaken = job.overtaken();
    let stuck = job.recorded().filter(|&(who, process)| {
        let limit = if all_quiet {
            process.patience
        } else {
            process.stall_after
        };
        let has_left =
            !process.members.is_empty() && process.members.iter().all(|m| m.closed.is_some());
        process.has_open_work() && process.quiet() >= limit && !has_left && !overtaken[who]
    });
    let stuck: Vec<Who> = stuck.map(|(who, _)| who).collect();
    let longest = stats::max(stuck.iter().map(|&who| job[who].quiet()))?;
    let summary = format!(
        "{} had work open for up to {} with nothing moving, and the record does not show why.",
        job.names(stuck),
        words::duration(longest),
    );
    Some(Finding::new(Kind::CannotTell, summary, STACKS_ADVICE))
}

fn idle_too_long(job: &Job) -> Option<Finding> {
    let has_worked = |p: &Process| {
        p.members
            .iter()
            .any(|m| m.closed.is_none() && !m.ops.is_empty())
    };
    // Ranks that have ended do not make the others any less idle.
    let all_ended = job.recorded().all(|(_, process)| process.is_silent());
    let judged = job.recorded().filter(|(_, p)| all_ended || !p.is_silent());
    let idle = judged.map(|(_, process)| {
        let limit = (process.active - process.started).clamp(0.0, process.stall_after);
        let is_idle = process.quiet() >= limit.max(IDLE_AT_START).max(process.patience);
        (has_worked(process) && is_idle).then(|| process.quiet())
    });
    let idle = stats::min(idle.collect::<Option<Vec<_>>>()?)?;
    let summary = format!(
        "No rank has communicated for {}, and none is seen to wait for another.",
        words::duration(idle)
    );
    Some(Finding::new(Kind::CannotTell, summary, STACKS_ADVICE).because(
        "Long work outside NCCL looks like this. So does a hang outside it, or in the making of a \
         communicator, or in a kernel whose end NCCL does not report.",
    ))
}
