//! Whom the operations at each rank's front wait for.

use fabtrace_sink::event::Func;
use rustc_hash::FxHashMap;

use super::fronts::Front;
use super::waits::{Awaited, Gathering, Hang};
use crate::job::{Comm, Seat};
use crate::summary::{FlowKey, Op, SILENCE, Stage};

type Fronts<'a> = FxHashMap<i32, Front<'a>>;

impl<'a> Hang<'a> {
    /// Adds the waits of all operations.
    pub(super) fn follow_operations(&mut self, fronts: &[Fronts<'a>]) {
        let job = self.job;
        let mut is_running = vec![false; job.processes.len()];
        for front in fronts.iter().flat_map(Fronts::values) {
            is_running[front.seat.who] |= front.is_live();
        }
        // With no kernel of NCCL's running anywhere, the GPUs may be waiting for each other in one
        // of some other library, and the ranks that have not called NCCL since are the only clue.
        let none_runs = !is_running.contains(&true);
        for (comm, fronts) in std::iter::zip(&job.comms, fronts) {
            let mut known = FxHashMap::default();
            for front in job
                .seats(comm)
                .filter_map(|seat| fronts.get(&seat.member.rank))
            {
                if !front.is_live() && is_running[front.seat.who] {
                    continue;
                }
                let (who, member) = (front.seat.who, front.seat.member);
                let since = member.progress();
                let mut waits = Vec::new();
                for &op in &front.ops {
                    let on = match op.peer.filter(|_| op.is_p2p()) {
                        Some(peer) => self.partner(comm, fronts, front.seat, op, peer),
                        None => {
                            let key = (op.func, op.numbered.then_some(op.seq));
                            let at = *known
                                .entry(key)
                                .or_insert_with(|| self.gather(comm, fronts, op));
                            Awaited::Gathering(at)
                        }
                    };
                    let lacks_rank = match on {
                        Awaited::Gathering(at) => !self.gatherings[at].absent.is_empty(),
                        on => matches!(on, Awaited::Partner(..)),
                    };
                    let is_called = front.stage == Stage::Called;
                    if front.is_live() || (lacks_rank && (none_runs || is_called)) {
                        waits.push((on, op));
                    }
                }
                let is_fed = |op: &&Op| self.has_its_data(comm, front.seat, op);
                if front.stage == Stage::Open && front.ops.iter().all(is_fed) {
                    waits.clear();
                }
                if waits.is_empty() {
                    waits.push((Awaited::Turn(front.seat, front.ops[0]), front.ops[0]));
                }
                for (on, op) in waits {
                    self.wait(who, on, op.start.max(since), member.closed);
                }
            }
        }
    }

    /// Whether this is a receive whose data has arrived, so that a running kernel would take it.
    fn has_its_data(&self, comm: &'a Comm, seat: Seat<'a>, op: &Op) -> bool {
        let sender = op.peer.and_then(|peer| self.job.seat(comm, peer));
        let Some(sender) = sender.filter(|_| op.func == Func::Recv) else {
            return false;
        };
        let is_its = |key: FlowKey| {
            (key.func, key.seq, Some(key.peer), key.sends) == (Func::Send, op.seq, op.peer, false)
        };
        let flows = seat.member.flows.iter();
        let mut open = flows
            .filter(|flow| is_its(flow.key) && !flow.is_over)
            .peekable();
        open.peek().is_some()
            && open.all(|flow| {
                let sent = sender.member.other_end_of(flow, seat.member.rank);
                flow.done >= flow.ready.max(1) && sent.is_some_and(|sent| sent.done >= flow.done)
            })
    }

    fn partner(
        &self,
        comm: &'a Comm,
        fronts: &Fronts<'a>,
        seat: Seat<'a>,
        op: &'a Op,
        peer: i32,
    ) -> Awaited<'a> {
        let Some(partner) = (self.job.seat(comm, peer)).filter(|p| self.is_current(p.who)) else {
            return Awaited::Unrecorded(self.job.seat(comm, peer).map(|partner| partner.who));
        };
        let rank = seat.member.rank;
        let has_posted = match comm.is_numbered && op.numbered {
            true => partner.member.posted(op.other_half(), Some(rank)) > op.seq,
            false => fronts.contains_key(&peer),
        };
        if !has_posted && op.start >= self.job[partner.who].started - SILENCE {
            Awaited::Partner(partner, op)
        } else if partner.member.half_of(op, rank).is_some_and(Op::is_open) {
            Awaited::Half(partner)
        } else {
            // The partner has done its part, so the cause is in this rank's other waits.
            Awaited::Half(seat)
        }
    }

    /// Sorts the ranks by where they stand with a collective, or with a call that names no peer.
    fn gather(&mut self, comm: &'a Comm, fronts: &Fronts<'a>, op: &'a Op) -> usize {
        let mut gathering = Gathering {
            comm,
            op,
            present: Vec::new(),
            behind: Vec::new(),
            absent: Vec::new(),
            incomplete: false,
        };
        let key = op.key().filter(|_| comm.is_numbered);
        let mut seated = 0;
        for seat in self
            .job
            .seats(comm)
            .filter(|seat| self.is_current(seat.who))
        {
            seated += 1;
            let front = fronts.get(&seat.member.rank);
            let is_calling = seat.member.call.is_some();
            let list = match key {
                Some(key) => {
                    let is_it = |op: &&Op| op.key() == Some(key);
                    let is_at_front = front.filter(|front| front.ops.iter().any(is_it));
                    let has_posted = seat.member.posted(op.func, None) > op.seq;
                    let own = seat.member.find(key);
                    match (is_at_front, has_posted) {
                        (Some(front), _) if front.is_live() => &mut gathering.present,
                        (Some(_), _) if op.stage == Stage::Called => &mut gathering.present,
                        (Some(_), _) => &mut gathering.behind,
                        (None, true)
                            if front.is_some() && own.is_some_and(|own| !own.is_done()) =>
                        {
                            &mut gathering.behind
                        }
                        (None, true) => continue,
                        (None, false) if op.start < self.job[seat.who].started - SILENCE => {
                            continue;
                        }
                        (None, false) => &mut gathering.absent,
                    }
                }
                None => match front {
                    Some(front) if op.is_p2p() && !front.ops.iter().any(|op| op.is_p2p()) => {
                        &mut gathering.absent
                    }
                    Some(front) if front.is_live() || is_calling => &mut gathering.present,
                    Some(_) => &mut gathering.behind,
                    None if has_not_joined(seat, op) => &mut gathering.absent,
                    None => continue,
                },
            };
            list.push(seat);
        }
        gathering.incomplete = seated < comm.size;
        self.gatherings.push(gathering);
        self.gatherings.len() - 1
    }
}

/// Whether a rank with nothing open has yet to post an operation that has no number to go by.
fn has_not_joined(seat: Seat<'_>, op: &Op) -> bool {
    if matches!(op.func, Func::Send | Func::Recv) {
        return true;
    }
    // A rank with no proxy work sees no replays of a graph, so it must have been seen in one.
    let last = seat.member.ops.last().filter(|last| last.is_done());
    last.is_some_and(|last| last.start < op.start)
}
