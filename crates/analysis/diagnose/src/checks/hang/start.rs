//! Hangs before the first message: a rank that does not initialise NCCL, or does not connect.

use super::waits::{Awaited, Hang};
use crate::job::{Job, Who};
use crate::summary::Process;
use crate::{Finding, Kind, Seconds, stats, words};

/// Ranks take different times to start, so a shorter wait for one of them is no hang.
const START_SKEW: Seconds = 3.0;

impl Hang<'_> {
    /// The processes that a listener may be waiting for. It does not know who will dial it, but that
    /// one is silent, or has dialled fewer peers than have dialled it or are expected to.
    pub(super) fn missing_dialers(&self) -> Vec<Who> {
        let job = self.job;
        if job
            .processes
            .iter()
            .all(|process| process.set_ups.is_empty())
        {
            return Vec::new();
        }
        let dials = |process: &Process| {
            let pending = process.set_ups.iter().filter(|set_up| set_up.dials);
            (process.ends.iter().filter(|end| end.sends()).count() + pending.count()) as f64
        };
        let usual = stats::quantile(job.recorded().map(|(_, process)| dials(process)), 0.75);
        let is_missing = |&who: &Who| {
            let process = &job[who];
            !self.is_witness(who)
                || dials(process) < usual.unwrap_or_default()
                || (!process.has_open_work() && dials(process) == 0.0)
        };
        (0..job.processes.len()).filter(is_missing).collect()
    }

    /// Idle processes that others wait to be connected with.
    pub(super) fn missed_set_up(&self, idle: &[Who]) -> Option<Finding> {
        let job = self.job;
        let set_ups = self.waits.iter().filter_map(|wait| match wait.on {
            Awaited::SetUp(set_up) => Some((wait, set_up)),
            _ => None,
        });
        let (wait, set_up) = stats::least(set_ups, |(wait, _)| wait.since)?;
        let (name, waiter) = (job.group_name(idle), job.short_name(wait.who));
        let waited = words::duration(wait.age());
        let summary = match set_up.dials {
            true => {
                format!("{name} never accepted the connection that {waiter} waited {waited} for.")
            }
            false => format!("{name} never dialled, and {waiter} waited {waited} in `accept`."),
        };
        Some(
            self.never_posted(summary, idle)
                .because(self.signs_of_life(idle[0])),
        )
    }
}

/// All ranks but one have loaded the plugin and got no further: NCCL waits for every rank to call
/// `ncclCommInitRank`.
pub(super) fn absent_from_init(job: &Job) -> Option<Finding> {
    let launched = job[0].launched;
    let ranks = job.recorded().map(|(_, process)| {
        let is_waiting = process.members.is_empty() && process.ends.is_empty();
        process
            .rank
            .filter(|_| is_waiting && process.launched == launched)
    });
    let mut ranks: Vec<i32> = ranks.collect::<Option<_>>()?;
    ranks.sort_unstable();
    if ranks.len() + 1 != launched as usize {
        return None;
    }
    let absent = stats::sole((0..=ranks.len() as i32).filter(|r| ranks.binary_search(r).is_err()))?;
    let waited = stats::min(job.recorded().map(|(_, p)| p.seen() - p.started))?;
    (waited >= START_SKEW).then(|| {
        let summary =
            format!("Rank {absent} left no record, so it seems never to have initialised NCCL.");
        let advice = "See what that rank is doing, or read its log. If it runs on another host, \
                      run `fabtrace snapshot` there and diagnose again.";
        let culprit = crate::Culprit {
            rank: Some(absent),
            ..Default::default()
        };
        Finding::new(Kind::NoRecord, summary, advice)
            .blaming(culprit)
            .because(format!(
                "{} of the {launched} began to initialise it, and got no further in {}.",
                words::ranks(ranks),
                words::duration(waited),
            ))
    })
}
