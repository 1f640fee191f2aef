//! The first rank to end, where no error points at it.
//!
//! A launcher ends the other ranks as soon as it sees one die, and only our own transport would have
//! them notice first. But a job that is cancelled ends rank by rank too, so being first is not
//! enough: the first must have ended in another way than the rest, or well before them.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use fabtrace_records::{COPY_LAG, HEARTBEAT, Liveness};

use super::failure::DEATH_ADVICE;
use crate::job::{Job, Who};
use crate::summary::{Coverage, Process};
use crate::{Culprit, Finding, Kind, Seconds, stats, words};

/// Ranks that are killed together show their last signs of life within a heartbeat of each other,
/// or somewhat more on busy cores.
const TOGETHER: Seconds = 3.0 * HEARTBEAT.as_secs_f64();
/// SIGHUP, SIGINT and SIGTERM. A rank that dies of one was asked to.
const REQUESTS: [i32; 3] = [1, 2, 15];
/// SIGABRT, with which PyTorch ends a rank whose peer has failed.
const ABORT: i32 = 6;

pub(super) fn find(job: &Job) -> Option<Finding> {
    let (first, why) = by_status(job)
        .or_else(|| by_exit(job))
        .or_else(|| by_heartbeat(job))?;
    let mut others = job.recorded().filter(|(who, _)| !first.contains(who));
    let process = &job[first[0]];
    let has_crashed = status(process).is_some_and(|status| !status.success());
    let is_outlived = |other: &Process| {
        process.liveness == Liveness::Dead
            && process.ended.is_none()
            && process.members.iter().any(|member| member.closed.is_none())
            && !other.is_silent()
            && other.seen() - process.alive >= other.stall_after
    };
    // Ranks that have done all their work may leave in any order.
    let was_missed = has_crashed || others.any(|(_, p)| p.has_open_work() || is_outlived(p));
    if !was_missed || may_have_followed(job, process) {
        return None;
    }
    let culprit = Some(job.blame(&first)).filter(|culprit| culprit.host.is_some())?;
    let verb = match process.liveness {
        Liveness::Exited => "exited",
        _ => "died",
    };
    let summary = format!(
        "{} {verb} while the rest of the job was running.",
        job.group_name(&first)
    );
    Some(
        Finding::new(Kind::Died, summary, DEATH_ADVICE)
            .blaming(culprit)
            .because(why),
    )
}

/// Whether all whom a finding blames were asked to end, with no error before that.
pub(crate) fn was_cancelled(job: &Job, culprit: &Culprit) -> bool {
    let is_blamed =
        |p: &&Process| p.host == culprit.host && (culprit.pid.is_none() || p.pid == culprit.pid);
    let blamed = job.processes.iter().filter(is_blamed);
    culprit.host.is_some() && { blamed }.all(|p| was_asked(p) && p.failures.is_empty())
}

/// A process that handles such a signal exits with 128 more than its number, by custom.
fn was_asked(process: &Process) -> bool {
    let signal = status(process).and_then(|it| it.signal().or(it.code().map(|code| code - 128)));
    signal.is_some_and(|signal| REQUESTS.contains(&signal))
}

/// Whether it may only have given up on a rank that is not on record.
fn may_have_followed(job: &Job, process: &Process) -> bool {
    let signal = status(process).and_then(|status| status.signal());
    let lacks_ranks = |comm| job.seats(comm).count() < comm.size as usize;
    process.has_open_work()
        && signal.is_none_or(|signal| signal == ABORT)
        && job.comms.iter().any(lacks_ranks)
}

fn status(process: &Process) -> Option<ExitStatus> {
    process.ended?.1
}

/// The one that ended first did so by itself, and the others were ended in another way.
fn by_status(job: &Job) -> Option<(Vec<Who>, String)> {
    let watched = job
        .recorded()
        .filter_map(|(who, p)| Some((who, p.ended?.0)));
    let (who, time) = stats::least(watched, |&(_, time)| time)?;
    let own =
        status(&job[who]).filter(|own| own.signal().is_none_or(|s| !REQUESTS.contains(&s)))?;
    let others = job.recorded().filter(|&(other, _)| other != who);
    let is_later = |p: &Process| match p.ended {
        Some((_, theirs)) => theirs != Some(own),
        None => p.seen() + HEARTBEAT.as_secs_f64() >= job[who].alive,
    };
    let theirs = others.clone().find_map(|(_, process)| status(process))?;
    { others }.all(|(_, process)| is_later(process)).then(|| {
        let (date, [own, theirs]) = (words::date(time), [own, theirs].map(words::status));
        (
            vec![who],
            format!("It ended with {own} at {date}. The others ended later, with {theirs}."),
        )
    })
}

/// One called `exit`, as after an exception, and the others were killed or run on.
fn by_exit(job: &Job) -> Option<(Vec<Who>, String)> {
    let exited = job
        .recorded()
        .filter(|(_, process)| process.liveness == Liveness::Exited);
    let (who, process) = stats::sole(exited)?;
    let slack = HEARTBEAT.as_secs_f64();
    let mut others = job.recorded().filter(|&(other, _)| other != who);
    let is_behind = process.members.iter().any(|member| {
        let comm = job.comm(member.comm).filter(|comm| comm.is_numbered);
        let mut ops = comm
            .into_iter()
            .flat_map(|comm| job.seats(comm))
            .flat_map(|s| &s.member.ops);
        ops.any(|op| op.is_open() && op.key().is_some() && member.posted(op.func, None) <= op.seq)
    });
    (is_behind
        && process.failures.is_empty()
        && others.all(|(_, p)| p.seen() + slack >= process.alive))
    .then(|| {
        (
            vec![who],
            "It called `exit` without posting what the others had.".to_owned(),
        )
    })
}

/// Some fell silent well before all the others.
fn by_heartbeat(job: &Job) -> Option<(Vec<Who>, String)> {
    let mut order: Vec<(Who, &Process)> = job.recorded().collect();
    order.sort_by(|(_, a), (_, b)| a.seen().total_cmp(&b.seen()));
    let gap = |few: usize| order[few].1.seen() - order[few - 1].1.seen();
    let may_lag = order.iter().any(|(_, process)| process.may_lag);
    let together = TOGETHER + if may_lag { COPY_LAG.as_secs_f64() } else { 0.0 };
    let few = (1..=order.len() / 2).find(|&few| gap(few) > together)?;
    let is_first = |(_, p): &(Who, &Process)| {
        let is_trusted = p.coverage == Coverage::Whole && p.gaps.is_empty();
        p.has_ended() && is_trusted && !was_asked(p) && p.seen() - order[0].1.seen() <= together
    };
    order[..few].iter().all(is_first).then(|| {
        let before = words::duration(gap(few));
        let why = format!("Its last sign of life came {before} before that of any other rank.");
        (order[..few].iter().map(|&(who, _)| who).collect(), why)
    })
}
