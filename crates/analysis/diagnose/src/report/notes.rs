//! What is missing from the record.

use std::collections::BTreeMap;

use fabtrace_records::{Gap, Liveness};

use crate::job::{Job, Who};
use crate::summary::{Coverage, Process};
use crate::{Seconds, words};

/// Records that end further apart than this are from different times.
const SAME_TIME: Seconds = 10.0;
/// Smaller offsets between clocks are not worth a note.
const NOTABLE_SKEW: Seconds = 0.5;

pub(super) fn shows_work(job: &Job) -> bool {
    job.processes.iter().any(|process| {
        let sent = process.ends.iter().any(|end| end.messages > 0);
        let posted = process.members.iter().any(|member| !member.ops.is_empty());
        process.coverage == Coverage::Whole && (sent || posted)
    })
}

pub(super) fn all(job: &Job, healthy: bool) -> Vec<String> {
    let which = |test: &dyn Fn(&Process) -> bool| {
        let chosen: Vec<Who> = (0..job.processes.len())
            .filter(|&who| test(&job[who]))
            .collect();
        (!chosen.is_empty()).then(|| job.names(chosen))
    };
    let mut notes = Vec::new();
    if let Some(names) = which(&|process| !process.is_recorded()) {
        notes.push(format!("There is no record of {names}."));
    }
    let end = job.end();
    if let Some(names) = which(&|p| p.is_recorded() && !p.is_silent() && end - p.alive > SAME_TIME)
    {
        notes.push(format!(
            "What is on record of {names} is older than the rest."
        ));
    }
    notes.extend(damage(job));
    if job.comms.is_empty() {
        notes.push(
            "No collectives are on record, only messages: NCCL did not load fabtrace's profiler. \
             `fabtrace run` sees to that."
                .to_owned(),
        );
    }
    if job.skew > NOTABLE_SKEW {
        let skew = words::duration(job.skew);
        notes.push(format!(
            "The ranks' clocks were up to {skew} apart, which was allowed for."
        ));
    }
    if healthy && let Some(names) = which(&|process| process.liveness == Liveness::Dead) {
        notes.push(format!(
            "A signal or a crash ended {names}, with no long wait before that."
        ));
    }
    notes.iter().map(|note| words::capital(note)).collect()
}

fn damage(job: &Job) -> Vec<String> {
    let mut alike = BTreeMap::<String, Vec<Who>>::new();
    for (who, process) in job.recorded() {
        // A file that is cut short lacks every part after the cut.
        if let Some(&gap) = process.gaps.first() {
            let gap = Gap { count: 0, ..gap };
            alike.entry(gap.to_string()).or_default().push(who);
        }
    }
    (alike.into_iter())
        .map(|(gap, whose)| format!("In the record of {}, {gap}.", job.names(whose)))
        .collect()
}
