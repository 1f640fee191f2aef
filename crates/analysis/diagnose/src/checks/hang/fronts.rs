//! The operations that block each rank, as against those that are only queued behind them.
//!
//! A rank enqueues far ahead of its GPU, and each communicator's kernels run in order. So of all its
//! open operations, only those at the *front* of each communicator wait for another rank.

use fabtrace_sink::event::Func;
use rustc_hash::FxHashMap;

use crate::job::{Comm, Job, Seat};
use crate::summary::{Op, SILENCE, Stage};
use crate::{Seconds, stats};

/// The operations that one rank is in, or is about to begin, on one communicator.
#[derive(Debug)]
pub(super) struct Front<'a> {
    pub(super) seat: Seat<'a>,
    /// Oldest first.
    pub(super) ops: Vec<&'a Op>,
    /// `Called`, `Queued`, `Open` or `Running`.
    pub(super) stage: Stage,
}

impl Front<'_> {
    /// Whether its kernel runs, or may.
    pub(super) fn is_live(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Running)
    }

    pub(super) fn start(&self) -> Seconds {
        self.ops[0].start
    }
}

/// The fronts of each communicator of the job, by rank. Only `current` processes have any.
pub(super) fn all<'a>(job: &'a Job, current: &[bool]) -> Vec<FxHashMap<i32, Front<'a>>> {
    let mut fronts = Vec::from_iter(job.comms.iter().map(|comm| {
        let mut postings = Postings::new(job, comm, current);
        let seats = job.seats(comm).filter(|seat| current[seat.who]);
        let fronts = seats.filter_map(|seat| Some((seat.member.rank, front(seat, &mut postings)?)));
        fronts.collect::<FxHashMap<_, _>>()
    }));
    // What was enqueued after a kernel that has not begun has most likely not begun either.
    let mut first_queued = vec![f64::MAX; job.processes.len()];
    for front in fronts.iter().flat_map(FxHashMap::values) {
        if front.stage == Stage::Queued {
            first_queued[front.seat.who] = front.start().min(first_queued[front.seat.who]);
        }
    }
    for front in fronts.iter_mut().flat_map(FxHashMap::values_mut) {
        if front.stage == Stage::Open && front.start() > first_queued[front.seat.who] {
            front.stage = Stage::Queued;
        }
    }
    fronts
}

fn front<'a>(seat: Seat<'a>, postings: &mut Postings<'a, '_>) -> Option<Front<'a>> {
    let ops = &seat.member.ops;
    let ran = ops.iter().rposition(Op::is_done).unwrap_or(0);
    let pending = ops.iter().enumerate().filter(|&(at, op)| {
        let is_local = op.is_p2p() && op.peer == Some(seat.member.rank);
        let cannot_have_ended = || op.stage == Stage::Untracked && at >= ran;
        // A later kernel has run, so at most its sends are left.
        let is_past = op.func != Func::Send && at < ran && op.launch != ops[ran].launch;
        !is_local
            && !is_past
            && (op.is_open() || (cannot_have_ended() && postings.lacks_partner(seat, op)))
    });
    let pending: Vec<&Op> = pending.map(|(_, op)| op).collect();
    if pending.is_empty() {
        let ops = vec![seat.member.call.as_ref()?];
        let stage = Stage::Called;
        return Some(Front { seat, ops, stage });
    }
    let mut launches = pending.chunk_by(|a, b| a.launch == b.launch);
    let (mut ops, mut stage) = (Vec::new(), Stage::Queued);
    // A kernel can end while its sends still wait in a buffer, and then the next one is the front.
    let mut only_sends = true;
    for launch in launches.by_ref() {
        let has = |stage| launch.iter().any(|op| op.stage == stage);
        match (has(Stage::Running), has(Stage::Queued)) {
            (true, _) => stage = Stage::Running,
            (false, true) if ops.is_empty() => {
                ops.extend(launch);
                break;
            }
            (false, false) if only_sends && ops.is_empty() => stage = Stage::Open,
            (false, false) if only_sends => {}
            _ => break,
        }
        only_sends = launch.iter().all(|op| op.func == Func::Send);
        ops.extend(launch);
    }
    Some(Front { seat, ops, stage })
}

/// A function, and for P2p the rank and its peer.
type Series = (Func, Option<(i32, i32)>);

/// Tells what the ranks of a communicator have not all posted.
struct Postings<'a, 'c> {
    job: &'a Job,
    comm: &'a Comm,
    current: &'c [bool],
    /// A recorder that was switched on late does not know what came before this.
    recording: Seconds,
    posted: FxHashMap<Series, Option<u64>>,
}

impl<'a, 'c> Postings<'a, 'c> {
    fn new(job: &'a Job, comm: &'a Comm, current: &'c [bool]) -> Self {
        let started = stats::max(job.seats(comm).map(|seat| job[seat.who].started));
        Self {
            job,
            comm,
            current,
            recording: started.unwrap_or_default() - SILENCE,
            posted: FxHashMap::default(),
        }
    }

    fn lacks_partner(&mut self, seat: Seat<'a>, op: &Op) -> bool {
        let Self {
            job, comm, current, ..
        } = *self;
        let pair = (op.peer.filter(|_| op.is_p2p())).map(|peer| (seat.member.rank, peer));
        let fewest = *self
            .posted
            .entry((op.func, pair))
            .or_insert_with(|| match pair {
                Some((rank, peer)) => (job.seat(comm, peer).filter(|peer| current[peer.who]))
                    .map(|peer| peer.member.posted(op.other_half(), Some(rank))),
                None => (job.seats(comm).filter(|seat| current[seat.who]))
                    .map(|seat| seat.member.posted(op.func, None))
                    .min(),
            });
        let is_comparable = comm.is_numbered && op.numbered && op.start >= self.recording;
        is_comparable && fewest.is_some_and(|posted| posted <= op.seq)
    }
}
