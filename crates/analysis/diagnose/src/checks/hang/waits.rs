//! What each process waits for, and since when.

use fabtrace_sink::event::Func;
use rustc_hash::FxHashSet;

use super::fronts;
use crate::checks::failure;
use crate::job::{Comm, Job, Route, Seat, Who};
use crate::summary::{Coverage, End, Op, Open, SetUp, Stage};
use crate::{Seconds, stats};

/// No working fabric moves fewer bytes a second.
const SLOWEST_FABRIC: f64 = 1e8;

/// A collective that a communicator has not got past.
#[derive(Debug)]
pub(super) struct Gathering<'a> {
    pub(super) comm: &'a Comm,
    pub(super) op: &'a Op,
    /// The ranks that are in it.
    pub(super) present: Vec<Seat<'a>>,
    /// Those that have posted it, and whose GPU has not got to it.
    pub(super) behind: Vec<Seat<'a>>,
    /// Those that have not posted it.
    pub(super) absent: Vec<Seat<'a>>,
    /// Whether some rank has no record that could say.
    pub(super) incomplete: bool,
}

impl<'a> Gathering<'a> {
    /// The ranks that it waits for.
    pub(super) fn lacking(&self) -> impl Iterator<Item = Seat<'a>> {
        self.absent.iter().chain(&self.behind).copied()
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Awaited<'a> {
    /// An index into [`Hang::gatherings`].
    Gathering(usize),
    /// The peer has not posted its half of this P2p operation.
    Partner(Seat<'a>, &'a Op),
    /// This rank has posted its half of a P2p operation, and has not finished it.
    Half(Seat<'a>),
    /// A rank whose record is missing, or of no use.
    Unrecorded(Option<Who>),
    /// No other rank: its own GPU has not begun this operation, or NCCL has not enqueued it.
    Turn(Seat<'a>, &'a Op),
    /// The peer has not posted its half of this message.
    Message(&'a End, Open),
    /// Both have posted their halves.
    Wire(&'a End, Open),
    /// The same, over any transport.
    Flow(Route<'a>),
    SetUp(&'a SetUp),
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Wait<'a> {
    pub(super) who: Who,
    pub(super) on: Awaited<'a>,
    pub(super) since: Seconds,
    pub(super) until: Seconds,
    /// Whether it has lasted long enough to be a hang by itself.
    pub(super) blocked: bool,
}

impl Wait<'_> {
    pub(super) fn age(&self) -> Seconds {
        self.until - self.since
    }
}

#[derive(Debug)]
pub(super) struct Hang<'a> {
    pub(super) job: &'a Job,
    pub(super) gatherings: Vec<Gathering<'a>>,
    pub(super) waits: Vec<Wait<'a>>,
    /// When the last of the blocked waits began.
    pub(super) onset: Seconds,
    /// Whether each process's record is whole, and not overtaken by what its peers did later.
    current: Vec<bool>,
    first_error: Seconds,
}

impl<'a> Hang<'a> {
    /// The waits of a job in which at least one is blocked.
    pub(super) fn find(job: &'a Job) -> Option<Self> {
        let mut hang = Self {
            job,
            gatherings: Vec::new(),
            waits: Vec::new(),
            onset: 0.0,
            current: std::iter::zip(&job.processes, job.overtaken())
                .map(|(process, overtaken)| process.coverage == Coverage::Whole && !overtaken)
                .collect(),
            first_error: failure::first(job).map_or(f64::MAX, |(_, failure)| failure.time),
        };
        hang.follow_operations(&fronts::all(job, &hang.current));
        hang.follow_messages();
        hang.follow_flows();
        hang.follow_set_ups();
        let blocked = hang.waits.iter().filter(|wait| wait.blocked);
        hang.onset = stats::max(blocked.map(|wait| wait.since))?;
        let mut waits = std::mem::take(&mut hang.waits);
        waits.retain(|wait| hang.is_witness(wait.who));
        hang.waits = waits;
        Some(hang)
    }

    pub(super) fn is_current(&self, who: Who) -> bool {
        self.current[who]
    }

    /// Whether the process ran, and is fully on record, well into the hang.
    pub(super) fn is_witness(&self, who: Who) -> bool {
        self.current[who] && self.outlived_onset(who)
    }

    /// Whether the process had stopped or ended before the hang began.
    pub(super) fn fell_silent(&self, who: Who) -> bool {
        self.job[who].is_silent() && !self.outlived_onset(who)
    }

    /// The end of what is known of the process, before any error.
    pub(super) fn horizon(&self, who: Who) -> Seconds {
        self.job[who].seen().min(self.first_error)
    }

    fn outlived_onset(&self, who: Who) -> bool {
        self.job[who].seen() >= self.onset + self.job[who].patience / 4.0
    }

    /// Notes a wait, unless it is too young to be part of a hang.
    pub(super) fn wait(
        &mut self,
        who: Who,
        on: Awaited<'a>,
        since: Seconds,
        ended: Option<Seconds>,
    ) {
        let process = &self.job[who];
        let until = self.horizon(who).min(ended.unwrap_or(f64::MAX));
        let quiet_since = since.max(process.active);
        let quiet = until - quiet_since >= process.patience;
        let stalled = until - since >= process.stall_after;
        // A small send over NVLink ends before its receive is posted, and that is not recorded.
        let may_have_ended = matches!(on, Awaited::Partner(_, op)
            if op.func == Func::Send && op.stage == Stage::Untracked);
        if until - since >= process.patience / 2.0 {
            self.waits.push(Wait {
                who,
                on,
                since: if quiet { quiet_since } else { since },
                until,
                blocked: (quiet || stalled) && !may_have_ended,
            });
        }
    }

    /// Adds the messages that are stuck on the wire, and those that belong to no known operation.
    fn follow_messages(&mut self) {
        let job = self.job;
        for (who, process) in job.recorded() {
            let ops = process.members.iter().flat_map(|member| &member.ops);
            let known: FxHashSet<u64> = ops.filter(|op| op.is_open()).map(|op| op.id).collect();
            for end in &process.ends {
                let Some(open) = end.unfinished.filter(|_| self.current[who]) else {
                    continue;
                };
                let since = open.started.max(end.progress);
                match (job.other_end(end)).filter(|other| other.has_posted(open.msg)) {
                    None if known.contains(&open.op) => {}
                    None if open.op == 0 && self.is_for_open_receive(who, end) => {}
                    None => self.wait(who, Awaited::Message(end, open), since, open.ended),
                    Some(other) => {
                        let posted = other.unfinished.map_or(since, |theirs| theirs.started);
                        let left = since.max(posted).max(other.progress);
                        let due = left + open.bytes as f64 / SLOWEST_FABRIC;
                        self.wait(who, Awaited::Wire(end, open), due, open.ended);
                    }
                }
            }
        }
    }

    /// Whether this is where a P2p operation of the process receives. NCCL 2.27 does not name the
    /// operation of most such messages.
    fn is_for_open_receive(&self, who: Who, end: &End) -> bool {
        let job = self.job;
        let mut receives = job[who].members.iter().flat_map(|member| {
            let open = (member.ops.iter()).filter(|op| op.func == Func::Recv && op.is_open());
            open.filter_map(|op| job.seat(job.comm(member.comm)?, op.peer?))
        });
        !end.sends() && receives.any(|sender| sender.who == job.peer(end))
    }

    /// Adds the steps that are stuck in another transport than ours, which says more of its own.
    fn follow_flows(&mut self) {
        let job = self.job;
        for route in job.numbered_comms().flat_map(|comm| job.routes(comm)) {
            let Route {
                from,
                to,
                sender,
                receiver,
            } = route;
            let is_stuck = sender.ready.min(receiver.ready) > sender.done.min(receiver.done);
            let is_ours = !job[to.who].ends.is_empty();
            if is_stuck
                && !is_ours
                && !receiver.is_over
                && self.current[from.who]
                && self.current[to.who]
            {
                let since = sender.moved().max(receiver.moved());
                self.wait(to.who, Awaited::Flow(route), since, to.member.closed);
            }
        }
    }

    fn follow_set_ups(&mut self) {
        for (who, process) in self.job.recorded() {
            for set_up in &process.set_ups {
                self.wait(who, Awaited::SetUp(set_up), set_up.since, None);
            }
        }
    }
}
