//! What each process waits for, and since when.

use fabtrace_sink::event::Func;
use rustc_hash::FxHashMap;

use crate::checks::failure;
use crate::job::{Comm, Job, Seat, Who};
use crate::summary::{Coverage, End, Member, Op, Open, SILENCE};
use crate::{Seconds, stats};

/// No working fabric moves fewer bytes a second.
const SLOWEST_FABRIC: f64 = 1e8;

/// A collective that a communicator has not got past.
#[derive(Debug)]
pub(super) struct Gathering<'a> {
    pub(super) comm: &'a Comm,
    pub(super) op: &'a Op,
    /// The ranks that have posted it and not finished it.
    pub(super) present: Vec<Seat<'a>>,
    pub(super) absent: Vec<Seat<'a>>,
    /// Whether some rank has no record that could say.
    pub(super) incomplete: bool,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Awaited<'a> {
    /// An index into [`Hang::gatherings`].
    Gathering(usize),
    /// The peer has not posted its half of this P2p operation.
    Partner(Seat<'a>, &'a Op),
    /// The peer has not posted its half of this message.
    Message(&'a End, Open),
    /// Both have posted their halves.
    Wire(&'a End, Open),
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
            current: current(job),
            first_error: failure::first(job).map_or(f64::MAX, |(_, failure)| failure.time),
        };
        for comm in job.numbered_comms() {
            hang.gather(comm);
            hang.pair_up(comm);
        }
        hang.follow_messages();
        let blocked = hang.waits.iter().filter(|wait| wait.blocked);
        hang.onset = stats::max(blocked.map(|wait| wait.since))?;
        let mut waits = std::mem::take(&mut hang.waits);
        waits.retain(|wait| hang.is_witness(wait.who));
        hang.waits = waits;
        Some(hang)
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
    fn wait(&mut self, who: Who, on: Awaited<'a>, since: Seconds, ended: Option<Seconds>) {
        let process = &self.job[who];
        let until = self.horizon(who).min(ended.unwrap_or(f64::MAX));
        let quiet_since = since.max(process.active);
        let quiet = until - quiet_since >= process.patience;
        let stalled = until - since >= process.stall_after;
        // A small send over NVLink ends before its receive is posted, and that is not recorded.
        let may_have_ended = matches!(on, Awaited::Partner(_, op) if op.func == Func::Send);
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

    /// Finds the collective that holds a communicator up.
    ///
    /// Ranks enqueue ahead of their GPUs, each by a different number of operations. So an operation
    /// that all have posted and whose messages are stuck comes before one that some have not.
    fn gather(&mut self, comm: &'a Comm) {
        let job = self.job;
        let seats: Vec<Seat<'a>> = job.seats(comm).filter(|s| self.current[s.who]).collect();
        let mut posted_by_all = FxHashMap::default();
        let mut all_have_posted = |op: &Op| {
            let fewest = || seats.iter().map(|s| s.member.posted(op.func, None)).min();
            Some(op.seq) < *posted_by_all.entry(op.func).or_insert_with(fewest)
        };
        let stuck = seats.iter().flat_map(|&seat| self.stuck_collectives(seat));
        let stuck: Vec<&Op> = stuck.collect();
        let stuck_in_full = stuck.iter().copied().filter(|op| all_have_posted(op));
        let op = stuck_in_full.min_by_key(|op| op.seq).or_else(|| {
            // A recorder that was switched on late does not know what came before.
            let recording = stats::max(seats.iter().map(|seat| job[seat.who].started))? - SILENCE;
            let firsts = seats.iter().filter_map(|seat| {
                let mut ops = seat.member.ops.iter();
                ops.find(|op| op.key().is_some() && op.start >= recording && !all_have_posted(op))
            });
            stats::least(firsts, |op| op.start)
        });
        let Some(op) = op else { return };

        let key = (op.func, op.seq);
        let (mut present, absent): (Vec<Seat<'a>>, _) =
            (seats.iter()).partition(|seat| seat.member.posted(op.func, None) > op.seq);
        present.retain(|seat| !seat.member.find(key).is_some_and(|op| op.done));
        if present.is_empty() {
            return;
        }
        let on = Awaited::Gathering(self.gatherings.len());
        for &Seat { who, member } in &present {
            let posted = member.find(key).unwrap_or(op).start;
            self.wait(who, on, posted.max(last_progress(member)), member.closed);
        }
        self.gatherings.push(Gathering {
            comm,
            op,
            incomplete: seats.len() < comm.size as usize,
            present,
            absent,
        });
    }

    /// The collectives of which this rank has had a message open for a while.
    fn stuck_collectives(&self, seat: Seat<'a>) -> impl Iterator<Item = &'a Op> {
        let process = &self.job[seat.who];
        let before = self.horizon(seat.who) - process.patience / 2.0;
        process.ends.iter().filter_map(move |end| {
            let open = (end.unfinished).filter(|open| open.started.max(end.progress) <= before)?;
            let mut ops = seat.member.ops.iter().rev();
            ops.find(|op| op.id == open.op && op.key().is_some())
        })
    }

    /// Finds P2p operations whose other half has not been posted, over any transport.
    fn pair_up(&mut self, comm: &'a Comm) {
        let job = self.job;
        for seat in job.seats(comm) {
            let unfinished = |op: &&Op| op.is_p2p() && !op.graph && !op.done;
            let mut seen = Vec::new();
            for op in seat.member.ops.iter().filter(unfinished) {
                let Some(partner) = op.peer.and_then(|peer| job.seat(comm, peer)) else {
                    continue;
                };

                let known = self.current[seat.who] && self.current[partner.who];
                if known
                    && op.start >= job[partner.who].started - SILENCE
                    && !seen.contains(&(op.func, op.peer))
                    && partner
                        .member
                        .posted(op.other_half(), Some(seat.member.rank))
                        <= op.seq
                {
                    seen.push((op.func, op.peer));
                    let since = op.start.max(last_progress(seat.member));
                    self.wait(
                        seat.who,
                        Awaited::Partner(partner, op),
                        since,
                        seat.member.closed,
                    );
                }
            }
        }
    }

    /// Adds the open messages that no missing operation explains.
    fn follow_messages(&mut self) {
        let job = self.job;
        let mut explained = vec![Vec::new(); job.processes.len()];
        for gathering in self.gatherings.iter().filter(|g| !g.absent.is_empty()) {
            for seat in &gathering.present {
                let pending = seat.member.ops.iter().filter(|op| !op.done && !op.is_p2p());
                explained[seat.who].extend(pending.map(|op| op.id));
            }
        }
        for wait in &self.waits {
            if let Awaited::Partner(
                _,
                op @ Op {
                    func: Func::Recv, ..
                },
            ) = wait.on
            {
                explained[wait.who].push(op.id);
            }
        }
        for (who, process) in job.recorded() {
            for end in &process.ends {
                let Some(open) = end.unfinished else { continue };
                if !self.current[who] || explained[who].contains(&open.op) {
                    continue;
                }
                let since = open.started.max(end.progress);
                match job
                    .other_end(end)
                    .filter(|other| other.has_posted(open.msg))
                {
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
}

fn last_progress(member: &Member) -> Seconds {
    stats::max(member.ops.iter().filter_map(|op| op.end)).unwrap_or_default()
}

/// A dump from an earlier stall says nothing of now. Its peers show that by having gone on.
fn current(job: &Job) -> Vec<bool> {
    let mut went_on = vec![f64::MIN; job.processes.len()];
    for comm in &job.comms {
        let posts = job
            .seats(comm)
            .filter_map(|seat| Some(seat.member.ops.last()?.start));
        let last_post = stats::max(posts).unwrap_or(f64::MIN);
        for seat in job.seats(comm) {
            went_on[seat.who] = went_on[seat.who].max(last_post);
        }
    }
    for end in job.processes.iter().flat_map(|process| &process.ends) {
        let peer = job.peer(end);
        went_on[peer] = went_on[peer].max(end.progress);
    }
    std::iter::zip(&job.processes, went_on)
        .map(|(process, went_on)| {
            let overtaken = !process.is_silent() && went_on > process.seen() + SILENCE;
            process.coverage == Coverage::Whole && !overtaken
        })
        .collect()
}
