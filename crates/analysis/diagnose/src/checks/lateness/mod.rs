//! Ranks that keep the others waiting, again and again.
//!
//! The ranks of a job move in step, and each spends its time either in NCCL's kernels, where it
//! waits for others, or at rest from them, doing its own work. So the rank that rests the most sets
//! the pace, and the job would gain what it rests more than the next. A rank that is only kept
//! waiting elsewhere rests no more than the others, and no clocks need to agree.

mod messages;
mod survey;

pub(super) use messages::{by_idleness, not_polling};
pub(crate) use survey::{Standing, Survey};

use crate::job::{Job, Who};
use crate::summary::{Activity, Op, Process};
use crate::words::{self, agree};
use crate::{Finding, Kind, Seconds, stats};

const ADVICE: &str = "Check its data loader and CPU load, and its GPU's clocks and temperature \
    (`nvidia-smi -q -d PERFORMANCE`).";
const UNSEEN: &str = "NCCL does not show when some kernels run, as without FABTRACE_KERNEL_EVENTS";
/// How often something must happen to be no accident.
const MIN_TIMES: u64 = 6;
/// A scheduler can disfavour one rank for a while, but a straggler has cost more than this in all.
const MIN_TOTAL: Seconds = 0.5;
/// The least share of the job's time that a straggler costs. It is under a tenth, so that one who
/// costs a tenth is found despite the noise.
const MIN_COST: f64 = 0.08;
/// Where all ranks always wait for a core, that share is greater by this,
const STARVED_COST: f64 = 0.1;
/// and bad luck can cost one of them this much in all,
const STARVED_TOTAL: Seconds = 5.0;
/// unless it comes in rests that are longer than this, or that are its GPU's.
const STARVED_REST: Seconds = 0.15;

/// What the ranks' rests show.
#[derive(Debug)]
pub(super) struct Lateness {
    pub(super) survey: Survey,
    pub(super) finding: Option<Finding>,
    pub(super) notes: Vec<String>,
    /// Why a straggler may have been missed.
    pub(super) doubt: Option<&'static str>,
}

/// The error says why the ranks cannot be compared.
pub(super) fn find(job: &Job) -> Result<Lateness, &'static str> {
    let starved = stats::median(job.recorded().map(|(_, process)| process.starvation()));
    let starved = starved.unwrap_or_default();
    let mut surveys = survey::all(job)?;
    let late = surveys
        .iter()
        .enumerate()
        .filter_map(|(at, survey)| Some((at, leaders(job, survey, starved)?)));
    // The longest time for which it holds is the best evidence.
    let (at, few) = { late }.next().unwrap_or((0, 0));
    let survey = surveys.swap_remove(at);
    let mut notes = Vec::from_iter(chores(job, &survey));
    let late: Vec<Who> = survey.standings[..few]
        .iter()
        .map(|standing| standing.who)
        .collect();
    let finding = match few {
        0 => None,
        _ if is_by_design(job, &late) => {
            notes.push(format!(
                "{} have {} more work of their own than the other ranks, as when a pipeline's \
                 stages are uneven.",
                job.names(late),
                words::percent(survey.cost(few)),
            ));
            None
        }
        _ => Some(describe(job, &survey, &late)),
    };
    Ok(Lateness {
        doubt: (finding.is_none() && survey.is_blurred()).then_some(UNSEEN),
        survey,
        finding,
        notes,
    })
}

/// How many ranks rest so much more than all the others that it is no accident. `starved` is the
/// share of the time for which ranks lack a core.
fn leaders(job: &Job, survey: &Survey, starved: f64) -> Option<usize> {
    let is_costly = |&few: &usize| {
        let (cost, last) = (survey.cost(few), &survey.standings[few - 1]);
        let total = cost * survey.span;
        let is_bad_luck = total < STARVED_TOTAL * starved
            && last.typical < STARVED_REST * starved
            && !is_surely_the_gpus(job, last);
        cost >= MIN_COST + STARVED_COST * starved && total >= MIN_TOTAL && !is_bad_luck
    };
    let few = (1..=survey.standings.len() / 2)
        .filter(|&few| survey.stands_out(few))
        .find(is_costly)?;
    // One that seldom communicates rests much, and may hold nobody up.
    let usual = stats::median(survey.standings.iter().map(|s| s.operations as f64))?;
    let takes_part = |standing: &Standing| standing.operations as f64 >= usual / 4.0;
    survey.standings[..few]
        .iter()
        .all(takes_part)
        .then_some(few)
}

/// A proxy thread that lacks a core makes a kernel seem to begin late, so the job's must have been
/// seen to poll. Only fabtrace's transport sees that.
fn is_surely_the_gpus(job: &Job, standing: &Standing) -> bool {
    let away = |process: &Process| process.time.share(Activity::NotPolling);
    let usual = stats::median(job.recorded().map(|(_, process)| away(process)));
    let own = &job[standing.who];
    let away = away(own).max(usual.unwrap_or_default());
    standing.is_late_on_gpu() && !own.ends.is_empty() && away * 4.0 < standing.gpu
}

/// Whether these ranks have a part of the job to themselves, and no host in common.
fn is_by_design(job: &Job, late: &[Who]) -> bool {
    let fills = |comm: &crate::job::Comm| {
        comm.size > 1 && job.seats(comm).all(|seat| late.contains(&seat.who))
    };
    let is_large_part = late.len() * 4 > job.processes.len();
    late.len() > 1
        && job.blame(late).host.is_none()
        && (is_large_part || job.comms.iter().any(fills))
}

fn describe(job: &Job, survey: &Survey, late: &[Who]) -> Finding {
    let (worst, next) = (&survey.standings[0], &survey.standings[late.len()]);
    let cost = survey.cost(late.len());
    let (part, evidence, advice) = match (worst.is_late_on_cpu(), worst.is_late_on_gpu()) {
        (true, _) => (
            "the CPU",
            "The time goes before it enqueues the next operation.",
            "Check its data loader, garbage collector and CPU load. If it waits for its GPU there, \
             check that GPU's clocks too.",
        ),
        (_, true) => (
            "the GPU",
            "It enqueues in time, and the time goes before its GPU begins the operation.",
            "Check its GPU's clocks and temperature (`nvidia-smi -q -d PERFORMANCE`), and whether \
             it is given more to compute.",
        ),
        _ => (
            "the CPU or the GPU",
            "The record cannot tell the two apart, as under a CUDA graph.",
            ADVICE,
        ),
    };
    // In a pipeline, a stage would have had to wait for some of that time anyway.
    let mut ops = job[worst.who].members.iter().flat_map(|member| &member.ops);
    let about = if ops.any(Op::is_p2p) { "up to " } else { "" };
    let summary = format!(
        "{} {} late on {part}, which costs the job {about}{} of its time.",
        job.group_name(late),
        agree(
            late.len(),
            "is a straggler: it is",
            "are stragglers: they are"
        ),
        words::percent(cost),
    );
    Finding::new(Kind::Straggler, summary, advice)
        .blaming(job.blame(late))
        .because(format!(
            "In the last {}, {} spent {} of the time outside NCCL's kernels, and no other rank \
             more than {}.",
            words::duration(survey.span),
            job.short_name(worst.who),
            words::percent(worst.rest),
            words::percent(next.rest),
        ))
        .because(evidence)
}

fn chores(job: &Job, survey: &Survey) -> Option<String> {
    let usual = stats::median(survey.standings.iter().map(|standing| standing.pauses))?;
    let most = stats::least(&survey.standings, |standing| -standing.pauses)?;
    let extra = most.pauses - usual;
    (extra >= MIN_TOTAL.max(MIN_COST * survey.span)).then(|| {
        format!(
            "{} kept the others waiting for {} in a few long pauses, as for checkpoints or \
             evaluation. Those do not count as lateness.",
            job.short_name(most.who),
            words::duration(extra),
        )
    })
}
