//! The last operations of each rank, side by side, so that the odd one out shows.

use std::collections::BTreeMap;

use fabtrace_sink::event::Func;

use crate::job::{Job, Who};
use crate::summary::{Member, Op, Stage};
use crate::{Finding, Kind, Seconds, detail, words};

use super::tables::MAX_ROWS;

/// How many operations before and after the first cited one are shown.
const AROUND: (usize, usize) = (3, 2);
const MAX_COLUMNS: usize = 10;
/// In a larger job, ranks that did alike share a row.
const ONE_BY_ONE: usize = 16;

#[derive(Debug)]
pub(super) struct Grid {
    /// Each column's operation, and its communicator if the job has several.
    pub(super) columns: Vec<(String, String)>,
    pub(super) rows: Vec<Row>,
}

#[derive(Debug)]
pub(super) struct Row {
    pub(super) name: String,
    pub(super) is_culprit: bool,
    /// `None` where the rank has no part, or its record does not say.
    pub(super) cells: Vec<Option<Cell>>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cell {
    pub(super) state: State,
    /// The size, and whatever else differs from most ranks'.
    pub(super) text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum State {
    Done,
    Posted,
    Waiting,
    Queued,
    /// A rank that is not blamed has not got as far.
    Unreached,
    Missing,
    Differs,
}

impl State {
    pub(super) const ALL: [Self; 7] = [
        Self::Done,
        Self::Posted,
        Self::Waiting,
        Self::Queued,
        Self::Unreached,
        Self::Missing,
        Self::Differs,
    ];

    /// Its class in the style sheet, and its name.
    pub(super) fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Done => ("done", "done"),
            Self::Posted => ("posted", "posted"),
            Self::Waiting => ("waiting", "waits in it"),
            Self::Queued => ("queued", "queued"),
            Self::Unreached => ("unreached", "not reached"),
            Self::Missing => ("missing", "never posted"),
            Self::Differs => ("differs", "the odd one out"),
        }
    }
}

/// What names an operation on all its ranks. A P2p one is a `Send`, with its two ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Column {
    comm: u64,
    func: Func,
    seq: u64,
    ends: Option<(i32, i32)>,
}

impl Column {
    fn of(member: &Member, op: &Op) -> Option<Self> {
        let (func, ends) = match (op.func, op.peer) {
            (Func::Send, Some(peer)) => (Func::Send, Some((member.rank, peer))),
            (Func::Recv, Some(peer)) => (Func::Send, Some((peer, member.rank))),
            (func, _) => (func, None),
        };
        let (comm, seq) = (member.comm, op.seq);
        (op.numbered).then_some(Self {
            comm,
            func,
            seq,
            ends,
        })
    }

    /// The process's part in it: `Err` with whether it is known to lack one that it should have.
    fn part<'a>(&self, job: &'a Job, who: Who) -> Result<&'a Op, bool> {
        let mut members = job[who].members.iter();
        let member = members
            .find(|member| member.comm == self.comm)
            .ok_or(false)?;
        let (func, peer) = match self.ends {
            Some((from, to)) if member.rank == from => (Func::Send, Some(to)),
            Some((from, to)) if member.rank == to => (Func::Recv, Some(from)),
            Some(_) => return Err(false),
            None => (self.func, None),
        };
        let mut ops = member.ops.iter().rev();
        let own = ops.find(|op| op.func == func && Self::of(member, op) == Some(*self));
        own.ok_or_else(|| job[who].gaps.is_empty() && member.posted(func, peer) <= self.seq)
    }

    fn heading(&self, job: &Job) -> (String, String) {
        let comm = job.comm(self.comm);
        let rank = |rank| comm.and_then(|comm| job[job.seat(comm, rank)?.who].rank);
        let name = match self.ends.map(|(from, to)| rank(from).zip(rank(to))) {
            Some(Some((from, to))) => format!("{from} → {to} #{}", self.seq),
            _ => format!("{} #{}", self.func, self.seq),
        };
        let comm = comm.filter(|_| job.comms.len() > 1);
        (name, comm.map(|it| it.name.to_string()).unwrap_or_default())
    }

    fn cells(&self, job: &Job, ranks: &[Who], finding: &Finding) -> Vec<Option<Cell>> {
        let parts = Vec::from_iter(ranks.iter().map(|&who| self.part(job, who)));
        let mut camps = BTreeMap::<String, usize>::new();
        for op in parts.iter().flatten() {
            *camps.entry(op.arguments()).or_default() += 1;
        }
        let posted: usize = camps.values().sum();
        let culprit = detail::culprit(job, finding);
        // A deadlock's first citation is the call with which its culprit left the order.
        let stray = finding.cited.first().and_then(|cited| cited.ops.first());
        let stray = stray.filter(|it| finding.kind == Kind::Deadlock && Some(it.0) == culprit);
        let cell = |(&who, part): (&Who, &Result<&Op, bool>)| {
            let is_innocent = culprit.is_some_and(|culprit| culprit != who);
            let (state, text) = match part {
                Err(false) => return None,
                Err(true) if is_innocent => (State::Unreached, String::new()),
                Ok(op) if stray == Some(&(who, op.id)) => {
                    (State::Differs, "out of turn".to_owned())
                }
                Err(true) => (State::Missing, State::Missing.names().1.to_owned()),
                Ok(op) if camps[&op.arguments()] * 2 <= posted => (State::Differs, op.arguments()),
                Ok(op) if camps.len() > 1 => (state(op), op.arguments()),
                Ok(op) => (state(op), words::bytes(op.bytes)),
            };
            Some(Cell { state, text })
        };
        std::iter::zip(ranks, &parts).map(cell).collect()
    }
}

fn state(op: &Op) -> State {
    match op.stage {
        Stage::Done => State::Done,
        Stage::Untracked => State::Posted,
        Stage::Open | Stage::Running => State::Waiting,
        Stage::Called | Stage::Queued => State::Queued,
    }
}

impl Grid {
    /// `None` if the finding is about no operation.
    pub(super) fn new(job: &Job, finding: &Finding) -> Option<Self> {
        let columns = Some(columns(job, finding)).filter(|columns| !columns.is_empty())?;
        let culprit = detail::culprit(job, finding);
        let mut ranks = Vec::from_iter(job.recorded().map(|(who, _)| who));
        ranks.sort_by_key(|&who| job[who].rank);
        let cells = Vec::from_iter(
            columns
                .iter()
                .map(|column| column.cells(job, &ranks, finding)),
        );

        let mut alike = BTreeMap::<_, Vec<Who>>::new();
        for (at, &who) in ranks.iter().enumerate() {
            let row = Vec::from_iter(cells.iter().map(|column| column[at].clone()));
            let alone = (ranks.len() <= ONE_BY_ONE || Some(who) == culprit).then_some(who);
            if row.iter().any(Option::is_some) {
                alike.entry((alone, row)).or_default().push(who);
            }
        }
        let mut alike = Vec::from_iter(alike);
        alike.sort_by_key(|(_, all)| (Some(all[0]) != culprit, all.len()));
        alike.truncate(MAX_ROWS);
        alike.sort_by_key(|(_, all)| job[all[0]].rank);
        let rows = alike.into_iter().map(|((_, cells), all)| Row {
            is_culprit: Some(all[0]) == culprit,
            name: job.names(all),
            cells,
        });
        Some(Self {
            columns: columns.iter().map(|column| column.heading(job)).collect(),
            rows: rows.collect(),
        })
    }
}

/// The operations nearest to those that the finding cites, in order of time.
fn columns(job: &Job, finding: &Finding) -> Vec<Column> {
    let mut near = Vec::<(usize, Column, Seconds)>::new();
    let cited = finding.cited.iter().filter_map(|cited| cited.ops.first());
    for (nth, &(who, cited)) in cited.enumerate() {
        let members = job[who].members.iter();
        let mut ops = Vec::from_iter(members.flat_map(|m| m.ops.iter().map(move |op| (m, op))));
        ops.sort_by(|(_, a), (_, b)| a.start.total_cmp(&b.start));
        let Some(centre) = ops.iter().position(|(_, op)| op.id == cited) else {
            continue;
        };
        let (before, after) = if nth == 0 { AROUND } else { (0, 0) };
        let around = centre.saturating_sub(before)..ops.len().min(centre + after + 1);
        near.extend(around.filter_map(|at| {
            let (member, op) = ops[at];
            Some((at.abs_diff(centre), Column::of(member, op)?, op.start))
        }));
    }
    near.sort_by_key(|&(distance, column, _)| (column, distance));
    near.dedup_by_key(|&mut (_, column, _)| column);
    near.sort_by_key(|&(distance, ..)| distance);
    near.truncate(MAX_COLUMNS);
    // Ranks post at different times, so within one series the numbers decide.
    near.sort_by(|(.., a), (.., b)| a.total_cmp(b));
    let mut columns = Vec::from_iter(near.into_iter().map(|(_, column, _)| column));
    for at in 0..columns.len() {
        let series = |it: &Column| (it.comm, it.func, it.ends);
        let same = (at..columns.len()).filter(|&it| series(&columns[it]) == series(&columns[at]));
        let first = same.min_by_key(|&it| columns[it].seq).unwrap_or(at);
        columns.swap(at, first);
    }
    columns
}
