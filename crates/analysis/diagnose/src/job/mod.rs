//! The processes of one job, indexed and on one clock.

mod clock;
mod names;
mod silence;
mod split;

use std::collections::BTreeMap;

use fabtrace_clues::{Clues, Stack};
use fabtrace_sink::event::Direction;
use fabtrace_words::CommName;
use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use names::Party;
pub(crate) use split::split;

use crate::summary::{End, Flow, Member, Peer, Process, SILENCE, seconds};
use crate::{Seconds, stats};

/// The most ranks of a communicator that are looked for, whatever size a file claims.
const MAX_RANKS: u32 = 1 << 17;

/// An index into [`Job::processes`].
pub(crate) type Who = usize;

#[derive(Debug)]
pub(crate) struct Job {
    /// Those on record, and then those that are only known to exist.
    pub(crate) processes: Vec<Process>,
    /// Largest first.
    pub(crate) comms: Vec<Comm>,
    /// How far apart the clocks of its hosts were.
    pub(crate) skew: Seconds,
    /// How far back slowness counts, if not all the way.
    pub(crate) recent: Option<Seconds>,
    /// When half of its ranks had done their last work.
    stalled: Seconds,
    by_id: FxHashMap<u64, Who>,
    ends: FxHashMap<(u64, Direction), (Who, usize)>,
}

#[derive(Debug)]
pub(crate) struct Comm {
    pub(crate) id: u64,
    pub(crate) size: u32,
    pub(crate) name: CommName,
    pub(crate) is_numbered: bool,
    /// The ranks on record, each with its process and its index among that one's members.
    seats: BTreeMap<i32, (Who, usize)>,
}

/// A process, as one rank of a communicator.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Seat<'a> {
    pub(crate) who: Who,
    pub(crate) member: &'a Member,
}

/// A connection whose two ends are on record.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Link<'a> {
    pub(crate) from: Who,
    pub(crate) to: Who,
    pub(crate) sender: &'a End,
    pub(crate) receiver: &'a End,
}

/// A flow whose two ends are on record.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Route<'a> {
    pub(crate) from: Seat<'a>,
    pub(crate) to: Seat<'a>,
    pub(crate) sender: &'a Flow,
    pub(crate) receiver: &'a Flow,
}

impl std::ops::Index<Who> for Job {
    type Output = Process;

    fn index(&self, who: Who) -> &Process {
        &self.processes[who]
    }
}

impl Job {
    fn new(processes: Vec<Process>) -> Self {
        let mut comms = FxHashMap::<u64, Comm>::default();
        let mut ends = FxHashMap::default();
        for (who, process) in processes.iter().enumerate() {
            for (at, member) in process.members.iter().enumerate() {
                let comm = comms.entry(member.comm).or_insert_with(|| Comm {
                    id: member.comm,
                    size: member.size.min(MAX_RANKS),
                    name: CommName::Id(member.comm),
                    is_numbered: true,
                    seats: BTreeMap::new(),
                });
                comm.is_numbered &= !member.repeats;
                comm.seats.insert(member.rank, (who, at));
            }
            for (at, end) in process.ends.iter().enumerate() {
                ends.insert((end.open.conn, end.open.direction), (who, at));
            }
        }
        let mut comms: Vec<Comm> = comms.into_values().collect();
        comms.sort_by_key(|comm| (std::cmp::Reverse(comm.size), comm.id));
        let mut job = Self {
            by_id: processes.iter().map(|p| p.id).zip(0..).collect(),
            processes,
            comms,
            skew: 0.0,
            recent: None,
            stalled: 0.0,
            ends,
        };
        job.align_clocks();
        job.add_missing_peers();
        job.settle_ranks();
        job.add_missing_ranks();
        job.name_comms();
        job.stalled = stats::median(job.recorded().map(|(_, p)| p.active)).unwrap_or_default();
        job
    }

    pub(crate) fn recorded(&self) -> impl Iterator<Item = (Who, &Process)> + Clone {
        (self.processes.iter().enumerate()).filter(|(_, process)| process.is_recorded())
    }

    pub(crate) fn who(&self, peer: Peer) -> Who {
        self.by_id[&peer.id]
    }

    pub(crate) fn find(&self, host: &str, pid: u32) -> Option<Who> {
        let is_it = |p: &Process| (p.host.as_deref(), p.pid) == (Some(host), Some(pid));
        self.processes.iter().position(is_it)
    }

    pub(crate) fn comm(&self, id: u64) -> Option<&Comm> {
        self.comms.iter().find(|comm| comm.id == id)
    }

    pub(crate) fn add_clues(&mut self, clues: Clues) {
        if let Some(&who) = self.by_id.get(&clues.process) {
            self.processes[who].clues.merge(clues);
        }
    }

    /// Where the process stands, unless its stack is from a pause that it has come out of.
    pub(crate) fn stack(&self, who: Who) -> Option<&Stack> {
        let process = &self[who];
        let stack = process.clues.stack.as_ref()?;
        let taken = seconds(stack.wall_ns) + process.shifted;
        (taken >= process.active.min(self.stalled)).then_some(&stack.value)
    }

    /// The process at the other end.
    pub(crate) fn peer(&self, end: &End) -> Who {
        self.by_id[&end.open.peer_process]
    }

    /// The other end, if it is on record.
    pub(crate) fn other_end(&self, end: &End) -> Option<&End> {
        let direction = match end.sends() {
            true => Direction::Recv,
            false => Direction::Send,
        };
        let &(who, at) = self.ends.get(&(end.open.conn, direction))?;
        (self[who].id == end.open.peer_process).then(|| &self[who].ends[at])
    }

    pub(crate) fn links(&self) -> impl Iterator<Item = Link<'_>> {
        self.recorded().flat_map(move |(from, process)| {
            let senders = process.ends.iter().filter(|end| end.sends());
            senders.filter_map(move |sender| {
                Some(Link {
                    from,
                    sender,
                    receiver: self.other_end(sender)?,
                    to: self.peer(sender),
                })
            })
        })
    }

    pub(crate) fn seat(&self, comm: &Comm, rank: i32) -> Option<Seat<'_>> {
        comm.seats.get(&rank).map(|&place| self.seat_at(place))
    }

    pub(crate) fn seats<'a>(&'a self, comm: &'a Comm) -> impl Iterator<Item = Seat<'a>> + Clone {
        comm.seats.values().map(|&place| self.seat_at(place))
    }

    /// The communicators whose sequence numbers can be compared across ranks.
    pub(crate) fn numbered_comms(&self) -> impl Iterator<Item = &Comm> {
        self.comms.iter().filter(|comm| comm.is_numbered)
    }

    /// Each flow whose two ends are on record.
    pub(crate) fn routes<'a>(&'a self, comm: &'a Comm) -> impl Iterator<Item = Route<'a>> {
        self.seats(comm).flat_map(move |to| {
            let arriving = to.member.flows.iter().filter(|flow| !flow.key.sends);
            arriving.filter_map(move |receiver| {
                let from = self.seat(comm, receiver.key.peer)?;
                Some(Route {
                    from,
                    to,
                    sender: from.member.other_end_of(receiver, to.member.rank)?,
                    receiver,
                })
            })
        })
    }

    /// For each process, whether its record is from an earlier time, such as a stall that has ended.
    /// Its peers show that by having gone on.
    pub(crate) fn overtaken(&self) -> Vec<bool> {
        let mut went_on = vec![f64::MIN; self.processes.len()];
        for comm in &self.comms {
            let posts = (self.seats(comm)).filter_map(|seat| Some(seat.member.ops.last()?.start));
            let last_post = stats::max(posts).unwrap_or(f64::MIN);
            for seat in self.seats(comm) {
                went_on[seat.who] = went_on[seat.who].max(last_post);
            }
        }
        for end in self.processes.iter().flat_map(|process| &process.ends) {
            let peer = self.peer(end);
            went_on[peer] = went_on[peer].max(end.progress);
        }
        std::iter::zip(&self.processes, went_on)
            .map(|(process, went_on)| !process.is_silent() && went_on > process.seen() + SILENCE)
            .collect()
    }

    /// The launcher's id for it. torchrun calls a job that has no id `none`.
    pub(crate) fn id(&self) -> Option<&str> {
        crate::job_id(&self[0].job)
    }

    /// How many processes it is known to have. Before there is a communicator, only the launcher knows.
    pub(crate) fn size(&self) -> usize {
        let launched = if self.comms.is_empty() {
            self[0].launched
        } else {
            0
        };
        self.processes.len().max(launched as usize)
    }

    /// For how long most of its ranks have been quiet: those that still run, or else all.
    pub(crate) fn quiet(&self) -> Seconds {
        // To begin to wait for a new connection is a move too.
        let since_call = |p: &Process| {
            let calls = p.members.iter().filter_map(|it| Some(it.call?.start));
            let latest = stats::max(calls.chain(p.set_ups.iter().map(|it| it.since)));
            p.quiet().min(p.seen() - latest.unwrap_or_default())
        };
        let median = |of: fn(&Process) -> bool, quiet: &dyn Fn(&Process) -> Seconds| {
            stats::median(
                self.recorded()
                    .filter(|(_, p)| of(p))
                    .map(|(_, p)| quiet(p)),
            )
        };
        let runs = |p: &Process| !p.is_silent() || (p.may_lag && !p.has_ended());
        median(runs, &since_call)
            .or_else(|| median(|p| !p.has_ended(), &|p| p.taken - p.active))
            .or_else(|| median(|_| true, &since_call))
            .unwrap_or_default()
    }

    /// When the latest sign of life was.
    pub(crate) fn end(&self) -> Seconds {
        stats::max(self.recorded().map(|(_, process)| process.alive)).unwrap_or_default()
    }

    fn seat_at(&self, (who, at): (Who, usize)) -> Seat<'_> {
        let member = &self[who].members[at];
        Seat { who, member }
    }

    fn add_missing_peers(&mut self) {
        let mut missing = Vec::new();
        for peer in self.processes.iter().flat_map(Process::peers) {
            self.by_id.entry(peer.id).or_insert_with(|| {
                missing.push(Process::unrecorded(peer));
                self.processes.len() + missing.len() - 1
            });
        }
        self.processes.extend(missing);
    }

    /// Users know the launcher's ranks. Where those are absent or repeat, as when one Slurm task
    /// spawns several workers, the ranks of the largest communicator serve.
    fn settle_ranks(&mut self) {
        let mut seen = FxHashSet::default();
        let mut ranks = self.processes.iter().map(|process| process.rank);
        if ranks.all(|rank| rank.is_some_and(|rank| seen.insert(rank))) {
            return;
        }
        self.processes.iter_mut().for_each(|p| p.rank = None);
        for (&rank, &(who, _)) in self.comms.iter().take(1).flat_map(|comm| &comm.seats) {
            self.processes[who].rank.get_or_insert(rank);
        }
    }

    /// Adds the ranks of the largest communicator that neither left a record nor are anyone's peer.
    fn add_missing_ranks(&mut self) {
        let Some(world) = self.comms.first() else {
            return;
        };
        let seated = (world.seats.iter()).filter(|&(_, &(who, _))| !self.holds_several_ranks(who));
        let same_numbers = { seated }.all(|(&rank, &(who, _))| self[who].rank == Some(rank));
        let named: FxHashSet<i32> = self.processes.iter().filter_map(|p| p.rank).collect();
        let empty_seats = (0..world.size as i32).filter(|rank| !world.seats.contains_key(rank));
        let vacant: Vec<i32> = empty_seats.filter(|rank| !named.contains(rank)).collect();
        let unnamed: Vec<Who> = (0..self.processes.len())
            .filter(|&who| self[who].rank.is_none() && self[who].members.is_empty())
            .collect();
        match (&vacant[..], &unnamed[..]) {
            _ if !same_numbers => {}
            (&[rank], &[who]) => self.processes[who].rank = Some(rank),
            _ => self
                .processes
                .extend(vacant.iter().skip(unnamed.len()).map(|&rank| Process {
                    rank: unnamed.is_empty().then_some(rank),
                    ..Process::default()
                })),
        }
    }
}
