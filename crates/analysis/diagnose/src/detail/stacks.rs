//! Where the ranks' Python code is.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use fabtrace_clues::{Frame, Sample, Stack, Unread};
use serde::Serialize;

use crate::job::{Job, Who};
use crate::{Finding, stats, words};

/// A line explains a straggler if it has this much more of its time than of the others'.
const NOTABLE_SHARE: f64 = 0.05;

/// Ranks whose stacks are equal, as far as the user's code goes.
#[derive(Debug, Serialize)]
pub(crate) struct Group {
    #[serde(skip)]
    pub(crate) name: String,
    #[serde(skip)]
    /// Whether it is the culprit alone.
    pub(crate) is_culprit: bool,
    ranks: Vec<i32>,
    /// The innermost frame, if that is in a library.
    pub(crate) inside: Option<Frame>,
    /// The frames of the user's code, innermost first.
    pub(crate) stack: Vec<Frame>,
}

/// The culprit's first, and then the largest.
pub(crate) fn groups(job: &Job, culprit: Option<Who>) -> Vec<Group> {
    let mut alike = BTreeMap::<_, Vec<Who>>::new();
    for (who, _) in job.recorded() {
        if let Some(stack) = job.stack(who) {
            let frames = Vec::from_iter(stack.user_frames());
            let inside = stack.0.first().filter(|it| frames.first() != Some(it));
            alike.entry((frames, inside)).or_default().push(who);
        }
    }
    let mut alike = Vec::from_iter(alike);
    let has_culprit = |all: &[Who]| culprit.is_some_and(|who| all.contains(&who));
    alike.sort_by_key(|(_, all)| (!has_culprit(all), Reverse(all.len()), all[0]));
    let groups = alike.into_iter();
    let groups = groups.map(|((frames, inside), all)| Group {
        name: job.names(all.iter().copied()),
        is_culprit: all.len() == 1 && has_culprit(&all),
        ranks: all.iter().filter_map(|&who| job[who].rank).collect(),
        inside: inside.cloned(),
        stack: frames.into_iter().cloned().collect(),
    });
    groups.collect()
}

pub(super) fn add_stack(job: &Job, who: Who, finding: &mut Finding) {
    finding.culprit.stack = job.stack(who).map(user_frames);
}

/// Finds the line at which a straggler spends the time that the others spend waiting.
pub(super) fn add_samples(job: &Job, who: Who, finding: &mut Finding) {
    let samples = |who: Who| Some(&job[who].clues.samples.as_ref()?.value[..]);
    let Some(own) = samples(who) else { return };
    let others = (0..job.processes.len()).filter(|&other| other != who);
    let others = Vec::from_iter(others.filter_map(samples).map(shares));
    let usual = |line: &Frame| {
        let theirs = others.iter().map(|it| it.get(line).copied().unwrap_or(0.0));
        stats::median(theirs).unwrap_or_default()
    };
    let most = stats::least(shares(own), |(line, share)| usual(line) - share);
    let Some((line, share)) = most.filter(|(line, share)| share - usual(line) >= NOTABLE_SHARE)
    else {
        return;
    };
    let theirs = match others.is_empty() {
        true => "No other rank was sampled".to_owned(),
        false => format!("The others were there for {}", words::percent(usual(line))),
    };
    let (name, share) = (job.short_name(who), words::percent(share));
    (finding.evidence).push(format!(
        "While it was sampled, {name} was at {line} for {share} of the time. {theirs}."
    ));
    let there = own.iter().filter(|it| innermost(it) == Some(line));
    let commonest = there.max_by_key(|sample| sample.count);
    finding.culprit.stack = commonest.map(|sample| user_frames(&sample.stack));
}

/// The share of the samples that each line of the user's code is innermost in.
fn shares(samples: &[Sample]) -> BTreeMap<&Frame, f64> {
    let total: f64 = samples.iter().map(|sample| f64::from(sample.count)).sum();
    let mut shares = BTreeMap::new();
    for sample in samples {
        if let Some(line) = innermost(sample) {
            *shares.entry(line).or_default() += f64::from(sample.count) / total.max(1.0);
        }
    }
    shares
}

fn innermost(sample: &Sample) -> Option<&Frame> {
    sample.stack.user_frames().next()
}

fn user_frames(stack: &Stack) -> Vec<Frame> {
    stack.user_frames().cloned().collect()
}

/// A note for each reason for which stacks could not be read.
pub(crate) fn unread(job: &Job) -> Vec<String> {
    let mut alike = BTreeMap::<Unread, Vec<Who>>::new();
    for (who, process) in job.recorded().filter(|&(who, _)| job.stack(who).is_none()) {
        if let Some(why) = process.clues.unread {
            alike.entry(why).or_default().push(who);
        }
    }
    let note = |(why, whose): (Unread, Vec<Who>)| {
        let why = match why {
            Unread::Forbidden => {
                "ptrace is forbidden. Start the job with `fabtrace run`, or allow it with `sysctl \
                 kernel.yama.ptrace_scope=0`, or in a container with the capability SYS_PTRACE"
            }
            Unread::NotPython => "only Python's can be taken. `gdb -p PID` shows another program's",
            Unread::OtherNamespace => {
                "the process is in another pid namespace. Run fabtrace inside its container"
            }
            Unread::Unknown => "its Python could not be read. It may be too new for this release",
        };
        format!("There is no stack of {}: {why}.", job.names(whose))
    };
    alike.into_iter().map(note).collect()
}
