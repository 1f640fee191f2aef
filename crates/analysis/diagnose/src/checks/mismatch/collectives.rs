//! Ranks that called different collectives, or the same one with different sizes or datatypes.

use std::collections::BTreeMap;

use fabtrace_sink::event::Func;
use rustc_hash::FxHashMap;

use super::ADVICE;
use crate::checks::habit;
use crate::job::{Comm, Job, Seat};
use crate::summary::Op;
use crate::{Finding, Kind, Seconds, stats, words};

/// For how many sides of a disagreement the call is looked up.
const CITED: usize = 4;

/// A place in a communicator's order of collectives.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Place {
    /// That of the collective with this number.
    At(Func, u64),
    /// The one after it. NCCL numbers each function apart, so only this shows a wrong function.
    After(Func, u64),
    First,
}

/// What must be the same on every rank.
type Call<'a> = (Func, u64, u64, &'a str, Option<i32>);

/// One rank's operation, by its index.
#[derive(Debug, Clone, Copy)]
struct Called<'a> {
    seat: Seat<'a>,
    at: usize,
}

impl<'a> Called<'a> {
    fn op(&self) -> &'a Op {
        &self.seat.member.ops[self.at]
    }

    fn next(&self) -> Option<&'a Op> {
        let later = &self.seat.member.ops[self.at + 1..];
        later.iter().find(|op| op.key().is_some())
    }
}

fn call(op: &Op) -> Call<'_> {
    (op.func, op.seq, op.bytes, op.datatype.as_str(), op.peer)
}

/// The earliest disagreement, and when it was posted.
pub(super) fn find(job: &Job) -> Option<(Seconds, Finding)> {
    let began = |calls: &[Called<'_>]| {
        stats::min(calls.iter().map(|called| called.op().start)).unwrap_or_default()
    };
    let disagreements = job.numbered_comms().flat_map(|comm| {
        let mut first_calls = FxHashMap::default();
        let mut disputed = BTreeMap::<Place, Vec<Called<'_>>>::new();
        for (place, called) in calls(job, comm) {
            let made = call(called.op());
            if *first_calls.entry(place).or_insert(made) != made {
                disputed.entry(place).or_default();
            }
        }
        if !disputed.is_empty() {
            for (place, called) in calls(job, comm) {
                disputed.entry(place).and_modify(|all| all.push(called));
            }
        }
        disputed.into_values().map(move |calls| (comm, calls))
    });
    // Of two views of one disagreement, the one with more ranks in it is the fuller.
    let (comm, calls) = disagreements
        .min_by(|(_, a), (_, b)| began(a).total_cmp(&began(b)).then(b.len().cmp(&a.len())))?;
    Some((began(&calls), describe(job, comm, &calls)))
}

/// Each rank's collectives, under every place that is known for them.
fn calls<'a>(job: &'a Job, comm: &'a Comm) -> Vec<(Place, Called<'a>)> {
    let mut calls = Vec::new();
    for seat in job.seats(comm) {
        let mut next_place = seat.member.from_first.then_some(Place::First);
        for (at, op) in seat.member.ops.iter().enumerate() {
            next_place = next_place.filter(|_| at == 0 || op.follows);
            if let Some((func, seq)) = op.key() {
                let called = Called { seat, at };
                calls.push((Place::At(func, seq), called));
                let place = next_place.replace(Place::After(func, seq));
                calls.extend(place.map(|place| (place, called)));
            }
        }
    }
    calls
}

fn describe(job: &Job, comm: &Comm, calls: &[Called<'_>]) -> Finding {
    let mut camps = BTreeMap::<Call<'_>, Vec<Called<'_>>>::new();
    for &called in calls {
        camps.entry(call(called.op())).or_default().push(called);
    }
    let mut camps: Vec<Vec<Called<'_>>> = camps.into_values().collect();
    camps.sort_by_key(|camp| std::cmp::Reverse(camp.len()));
    let names = |camp: &[Called<'_>]| job.names(camp.iter().map(|called| called.seat));
    let what = |called: &Called<'_>| format!("{} ({})", called.op(), called.op().arguments());
    let on = job.on_comm(comm);

    // Ranks that are not on record may have sided with the few.
    let has_majority = camps[0].len() * 2 > comm.size as usize;
    let by_habit = match &camps[..] {
        [a, b] if !has_majority && calls.len() == comm.size as usize => {
            habit::sole_unusual(&[a[0], b[0]].map(|one| (&job[one.seat.who], one.op())))
        }
        _ => None,
    };
    if let Some(odd) = by_habit {
        camps.swap(odd, 1);
    } else if !has_majority {
        let sides = (camps.iter()).map(|camp| format!("{} called {}", names(camp), what(&camp[0])));
        let summary = format!("The ranks disagree{on}: {}.", words::list(sides));
        return cite(Finding::new(Kind::Mismatch, summary, ADVICE), &camps)
            .because("No side has a majority of the ranks, so none is named as wrong.");
    }
    let (most, others) = (&camps[0], &camps[1..]);
    let odd: Vec<Seat<'_>> = others.iter().flatten().map(|called| called.seat).collect();
    let odd_calls = words::list(others.iter().map(|camp| what(&camp[0])));
    let summary = format!(
        "{} called {odd_calls}{on} where {} called {}.",
        job.group_name(&odd),
        names(most),
        what(&most[0]),
    );
    let finding = Finding::new(Kind::Mismatch, summary, ADVICE).blaming(job.blame(&odd));
    let mut finding = cite(cite(finding, others), &camps[..1]);
    if by_habit.is_some() {
        finding = finding.because("Only that call differs from what its rank called there before.");
    }
    let earlier = &most[0].seat.member.ops[..most[0].at];
    if let Some(agreed) = earlier.iter().rfind(|op| op.key().is_some()) {
        finding = finding.because(format!("The last collective before it was {agreed}."));
    }
    let next = most.iter().find_map(Called::next);
    if next.is_some_and(|next| call(next) == call(others[0][0].op())) {
        let skipped = most[0].op();
        finding = finding.because(format!(
            "That is what the others called next, so it seems to have skipped {skipped}."
        ));
    }
    finding
}

fn cite(finding: Finding, camps: &[Vec<Called<'_>>]) -> Finding {
    camps.iter().take(CITED).fold(finding, |finding, camp| {
        finding.citing(camp[0].op(), camp.iter().map(|called| called.seat))
    })
}
