//! What a rank usually calls at some point, judged by what it called before.
//!
//! Training repeats itself. So where ranks disagree and no side has a majority, the one at fault is
//! the one that has left its own habit.

use fabtrace_sink::event::Func;

use crate::stats;
use crate::summary::{Member, Op, Process};

/// A point is compared with the few earlier ones that had the most alike calls before them,
const VOTERS: usize = 3;
/// of which this many count.
const MAX_CONTEXT: usize = 256;
/// The share of calls that may fail to repeat from step to step.
const IRREGULAR: f64 = 0.1;

/// An operation, and the communicator that it is on.
#[derive(Debug, Clone, Copy)]
pub(super) struct Call<'a> {
    pub(super) member: &'a Member,
    pub(super) op: &'a Op,
}

impl Call<'_> {
    fn shape(self) -> (u64, i32, Func, Option<i32>) {
        (
            self.member.comm,
            self.member.rank,
            self.op.func,
            self.op.peer,
        )
    }
}

/// The operations of a process, on all its communicators, in the order in which it posted them.
#[derive(Debug)]
pub(super) struct History<'a>(Vec<Call<'a>>);

impl<'a> History<'a> {
    pub(super) fn of(process: &'a Process) -> Self {
        let calls = |member: &'a Member| member.ops.iter().map(move |op| Call { member, op });
        let mut calls: Vec<Call<'a>> = process.members.iter().flat_map(calls).collect();
        calls.sort_by(|a, b| a.op.start.total_cmp(&b.op.start));
        Self(calls)
    }

    /// Whether `op` is what usually comes at its point, with the usual size and datatype.
    pub(super) fn is_usual(&self, op: &Op) -> Option<bool> {
        let at = self.0.iter().rposition(|call| std::ptr::eq(call.op, op))?;
        let arguments = |call: Call<'a>| (call.shape(), call.op.bytes, call.op.datatype);
        let usual = self.usual(at, arguments)?;
        Some(arguments(usual) == arguments(self.0[at]))
    }

    /// The first departure from habit among the operations that are open, or just before them: what
    /// the process called, and what it usually calls there.
    pub(super) fn departure(&self) -> Option<(Call<'a>, Call<'a>)> {
        const BEFORE: usize = 2;
        const LOOKED_AT: usize = 32;
        let is_stuck = |call: &Call<'a>| call.op.is_open();
        let first = self.0.iter().position(is_stuck)?.saturating_sub(BEFORE);
        let (at, usual) = (first..self.0.len()).take(LOOKED_AT).find_map(|at| {
            let usual = self.usual(at, Call::shape)?;
            (usual.shape() != self.0[at].shape()).then_some((at, usual))
        })?;
        // A call that is wholly new may begin a phase, such as evaluation, that the others have missed.
        let is_known = self.0[..at]
            .iter()
            .any(|call| call.shape() == self.0[at].shape());
        is_known.then_some((self.0[at], usual))
    }

    /// How many operations a step has. Layers repeat too, but less exactly than steps. If nothing
    /// repeats, a step is at least as long as what is on record.
    pub(super) fn period(&self) -> usize {
        // The sizes of sends may differ from step to step, as in a mixture of experts.
        let form = |call: &Call<'a>| (call.shape(), (!call.op.is_p2p()).then_some(call.op.bytes));
        let forms = Vec::from_iter(self.0.iter().map(form));
        let (mut best, mut tolerance) = (forms.len().max(1), IRREGULAR);
        for period in 1..=forms.len() / 2 {
            let pairs = std::iter::zip(&forms, &forms[period..]);
            let (all, allowed) = (pairs.len() as f64, pairs.len() as f64 * tolerance);
            let unlike = pairs.filter(|(a, b)| a != b);
            match unlike.take(allowed as usize + 1).count() as f64 {
                0.0 => return period,
                unlike if unlike <= allowed => (best, tolerance) = (period, unlike / all / 2.0),
                _ => {}
            }
        }
        best
    }

    /// What most of the voters went on with, if most agree in their `form`.
    fn usual<F: PartialEq>(&self, at: usize, form: impl Fn(Call<'a>) -> F) -> Option<Call<'a>> {
        let before = |at: usize| {
            self.0[..at]
                .iter()
                .rev()
                .take(MAX_CONTEXT)
                .map(|c| c.shape())
        };
        let mut voters: Vec<(usize, Call<'a>)> = Vec::new();
        for earlier in (1..at).rev() {
            let pairs = std::iter::zip(before(earlier), before(at));
            let alike = pairs.take_while(|(a, b)| a == b).count();
            let place = voters.partition_point(|&(better, _)| better >= alike);
            if alike > 0 && place < VOTERS {
                voters.insert(place, (alike, self.0[earlier]));
                voters.truncate(VOTERS);
            }
            if voters
                .get(VOTERS - 1)
                .is_some_and(|&(alike, _)| alike == MAX_CONTEXT)
            {
                break;
            }
        }
        let calls = voters.iter().map(|&(_, call)| call);
        let votes = |call: Call<'a>| {
            calls
                .clone()
                .filter(|&other| form(other) == form(call))
                .count()
        };
        calls.clone().find(|&call| votes(call) * 2 > VOTERS)
    }
}

/// Of sides that disagree, the only one whose ranks have left their habit. Each side is given as a
/// process and what it called.
pub(super) fn sole_unusual(sides: &[(&Process, &Op)]) -> Option<usize> {
    let usual = sides
        .iter()
        .map(|(process, op)| History::of(process).is_usual(op));
    let usual: Vec<bool> = usual.collect::<Option<_>>()?;
    stats::sole((0..sides.len()).filter(|&side| !usual[side]))
}
