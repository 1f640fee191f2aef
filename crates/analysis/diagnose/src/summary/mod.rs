//! What the checks need of one recording, in a size that does not grow with its ring.
//!
//! Times are by the wall clock of the process's host, until the job shifts them onto one clock.

mod detours;
mod ends;
mod member;
mod op;
mod operations;
mod stored;
mod time;
mod trouble;

use std::ops::RangeInclusive;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use fabtrace_clues::Clues;
use fabtrace_records::{Gap, Liveness, Loss, Moment, Pace, Part, Recording};
use fabtrace_sink::event::Rail;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

pub(crate) use detours::{Detours, LinkRail, LostRail, SharedRail};
pub(crate) use ends::{End, Open};
pub(crate) use member::{Flow, FlowKey, Member};
pub(crate) use op::{Op, Stage};
pub(crate) use time::{Activity, Breakdown};
pub(crate) use trouble::{Failure, Peer, SetUp};

use crate::pytorch::Call;
use crate::{Place, Seconds, stats};

/// A heartbeat that is missing for this long has stopped, and is not merely late.
pub(crate) const SILENCE: Seconds = 0.5;
/// No shorter wait is taken for a hang, unless the job's own stall setting says so.
const MIN_PATIENCE: Seconds = 1.0;
/// A process that works for this long after an error has got over it.
const SURVIVED: Seconds = 60.0;

/// No 64 bits of nanoseconds come near this.
const LATEST: Seconds = 1e15;
/// The latest operations of each process are kept one by one: this many of each,
const OPS_EACH: RangeInclusive<usize> = 512..=8192;
/// and where that allows, this many in all.
const OPS_IN_ALL: usize = 1 << 20;

/// How many operations to keep of each of so many processes.
pub(crate) fn depth(processes: usize) -> usize {
    (OPS_IN_ALL / processes.max(1)).clamp(*OPS_EACH.start(), *OPS_EACH.end())
}

/// How much of a process is on record.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Coverage {
    /// Only what its peers know.
    #[default]
    Missing,
    /// Some of its tables are damaged, so what they lack may have happened all the same.
    Partial,
    Whole,
}

/// The order of the fields is part of the format of summaries, here and in its parts.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Process {
    pub(crate) id: u64,
    pub(crate) pid: Option<u32>,
    pub(crate) host: Option<String>,
    pub(crate) job: String,
    /// The launcher's rank, until the job settles what to call each process.
    pub(crate) rank: Option<i32>,
    /// How many ranks the launcher started; 0 if it does not say.
    pub(crate) launched: u32,
    pub(crate) coverage: Coverage,
    pub(crate) gaps: Vec<Gap>,
    pub(crate) liveness: Liveness,
    pub(crate) started: Seconds,
    /// When it last moved data, or enqueued or finished an operation.
    pub(crate) active: Seconds,
    /// Its last sign of life.
    pub(crate) alive: Seconds,
    /// The same, by its own clock, which never steps.
    pub(crate) alive_ns: u64,
    /// When it ended and with what status, if that was seen from outside.
    #[serde(with = "stored::ending")]
    pub(crate) ended: Option<(Seconds, Option<ExitStatus>)>,
    /// When the record was copied.
    pub(crate) taken: Seconds,
    pub(crate) stall_after: Seconds,
    /// How long it may wait, doing nothing else, before that is taken for a hang.
    pub(crate) patience: Seconds,
    /// Oldest first.
    pub(crate) failures: Vec<Failure>,
    pub(crate) set_ups: Vec<SetUp>,
    #[serde(with = "stored::events")]
    pub(crate) rails: Vec<Rail>,
    pub(crate) ends: Vec<End>,
    pub(crate) members: Vec<Member>,
    pub(crate) time: Breakdown,
    /// Whether the record says when kernels begin.
    pub(crate) shows_kernels: bool,
    /// When its first kernel began.
    pub(crate) first_work: Seconds,
    /// Its sums of rests at a few moments, oldest first, each dated by the last kernel in it.
    pub(crate) paces: Vec<(Seconds, Pace)>,
    /// How far its times have been moved from its host's clock. Those of `clues` have not.
    pub(crate) shifted: Seconds,
    #[serde(with = "stored::json")]
    pub(crate) clues: Clues,
    /// PyTorch's calls, by the id of their operation.
    #[serde(skip)]
    pub(crate) calls: FxHashMap<u64, Call>,
    /// Whether its last moments may be missing.
    pub(crate) may_lag: bool,
    pub(crate) place: Place,
    /// Why its agent gave no answer.
    #[serde(skip)]
    pub(crate) unheard: Option<String>,
    /// Left out if empty, so that earlier releases can read the summary.
    #[serde(default, skip_serializing_if = "Detours::is_empty")]
    pub(crate) detours: Detours,
}

/// Reads a process's event times on its host's wall clock, which its neighbours share.
#[derive(Debug, Clone, Copy)]
struct Clock(Moment);

impl Clock {
    fn at(self, time_ns: u64) -> Seconds {
        seconds(self.0.wall_ns(time_ns))
    }
}

pub(crate) fn seconds(ns: u64) -> Seconds {
    ns as f64 / 1e9
}

impl Process {
    /// `depth` is how many of its latest operations to keep.
    pub(crate) fn new(recording: &Recording, depth: usize) -> Self {
        let Recording {
            process, moment, ..
        } = recording;
        let clock = Clock(*moment);
        let mut ends = ends::Builder::new(recording, clock);
        let mut operations = operations::Builder::new(recording, clock, depth);
        let mut set_ups = trouble::SetUps::default();
        let mut sweep = time::Sweep::new(recording, clock);
        let mut alive_ns = moment.heartbeat_ns;
        for record in recording.records.iter() {
            let time = clock.at(record.time_ns);
            alive_ns = alive_ns.max(record.time_ns);
            ends.record(time, &record.event);
            operations.record(record.time_ns, &record.event);
            set_ups.record(time, &record.event);
            sweep.record(time, &record.event);
        }
        let mut paces: Vec<Pace> = recording.paces.iter().map(|pace| pace.event).collect();
        if paces.is_empty() {
            paces.extend(Some(operations.pace()).filter(|pace| pace.operations > 0));
        }
        let pace = paces.last().copied().unwrap_or_default();
        let is_partial =
            recording.gaps.iter().any(hides_work) || operations.has_strays || ends.is_damaged;
        let (mut ends, members, alive) = (ends.finish(), operations.finish(), clock.at(alive_ns));
        let time = sweep.finish(alive, &mut ends);

        let started = clock.at(moment.started_ns);
        let enqueued = members.iter().filter_map(|m| Some(m.ops.last()?.start));
        let moved =
            (ends.iter().map(|end| end.progress)).chain(members.iter().map(Member::progress));
        let paced = (pace.operations > 0).then(|| clock.at(pace.last_ns).min(alive));
        let active = stats::max(moved.chain(enqueued).chain(paced)).unwrap_or_default();
        let usual_pause = time.usual_pause.max(seconds(pace.pauses_ns[0]));
        let stall_after = stall_after(recording).as_secs_f64().min(LATEST);
        // It may be in another pause like the longest that it has come out of, such as a checkpoint.
        let longest_pause = seconds(pace.pauses_ns[2]);
        let patience = (2.0 * usual_pause).max(1.25 * longest_pause);
        let patience = patience.max(MIN_PATIENCE).min(stall_after);
        let mut failures = trouble::failures(recording, clock);
        // One that it has long worked past, as by making its communicators anew, explains nothing.
        failures.retain(|failure| active - failure.time < SURVIVED);
        Self {
            id: process.process,
            pid: Some(process.pid),
            host: Some(process.host.to_string()),
            job: process.job.to_string(),
            rank: (process.rank >= 0).then_some(process.rank),
            launched: process.ranks,
            coverage: match is_partial {
                true => Coverage::Partial,
                false => Coverage::Whole,
            },
            gaps: recording.gaps.clone(),
            may_lag: moment.may_lag,
            liveness: moment.liveness,
            started,
            active: active.max(started),
            alive,
            alive_ns,
            ended: moment.ending.map(|ending| {
                let status = ending.status.map(u32::cast_signed);
                (seconds(ending.wall_ns), status.map(ExitStatus::from_raw))
            }),
            taken: seconds(moment.taken_wall_ns).max(alive),
            stall_after,
            patience,
            failures,
            set_ups: set_ups.finish(),
            rails: recording.rails.clone(),
            detours: Detours::new(recording, clock),
            ends,
            members,
            time,
            shows_kernels: !recording.paces.is_empty(),
            first_work: clock.at(pace.first_ns),
            paces: Vec::from_iter(paces.into_iter().map(|pace| (clock.at(pace.last_ns), pace))),
            ..Self::default()
        }
    }

    /// A process that is known only as another's peer.
    pub(crate) fn unrecorded(peer: Peer) -> Self {
        Self {
            id: peer.id,
            pid: Some(peer.pid).filter(|&pid| pid != 0),
            host: Some(peer.host.to_string()).filter(|host| !host.is_empty()),
            rank: (peer.rank >= 0).then_some(peer.rank),
            ..Self::default()
        }
    }

    /// Whether this is a better record of the process than `other`: later, or as late and fuller.
    pub(crate) fn supersedes(&self, other: &Self) -> bool {
        let key = |p: &Self| {
            (
                p.alive_ns,
                p.coverage,
                std::cmp::Reverse(p.gaps.len()),
                (p.ended.is_some(), p.is_silent()),
                p.taken,
            )
        };
        key(self) > key(other)
    }

    pub(crate) fn is_recorded(&self) -> bool {
        self.coverage != Coverage::Missing
    }

    /// Whether the connection that failed had ever been made.
    pub(crate) fn has_made(&self, failure: &Failure) -> bool {
        self.ends.iter().any(|end| end.open.conn == failure.conn)
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.liveness, Liveness::Dead | Liveness::Exited)
    }

    /// Whether the record ends because the process did, and not because it was copied then.
    pub(crate) fn is_silent(&self) -> bool {
        match self.liveness {
            Liveness::Stopped | Liveness::Dead | Liveness::Exited => true,
            Liveness::Running => self.taken - self.alive > SILENCE,
            Liveness::Unknown => false,
        }
    }

    /// The last time at which it is known to have run.
    pub(crate) fn seen(&self) -> Seconds {
        match self.liveness == Liveness::Running && !self.is_silent() {
            true => self.taken,
            false => self.alive,
        }
    }

    /// For how long it has moved no data, and begun and finished nothing.
    pub(crate) fn quiet(&self) -> Seconds {
        self.seen() - self.active
    }

    /// The processes that it has had to do with on our transport.
    pub(crate) fn peers(&self) -> impl Iterator<Item = Peer> {
        (self.ends.iter().map(|end| Peer::of(&end.open)))
            .chain(self.failures.iter().filter_map(|failure| failure.peer))
            .chain(self.set_ups.iter().filter_map(|set_up| set_up.peer))
            .chain(self.detours.rails().map(|rail| rail.peer))
    }

    /// Whether it has an operation or a message that did not end.
    pub(crate) fn has_open_work(&self) -> bool {
        let is_open = |member: &Member| member.call.is_some() || member.ops.iter().any(Op::is_open);
        self.members.iter().any(is_open)
            || self.ends.iter().any(|end| end.unfinished.is_some())
            || !self.set_ups.is_empty()
    }

    /// The share of the time for which its threads lacked a core.
    pub(crate) fn starvation(&self) -> f64 {
        let measured = self.paces.last().map_or(0.0, |(_, pace)| {
            pace.core_wait_ns as f64 / pace.last_ns.saturating_sub(pace.first_ns).max(1) as f64
        });
        measured.max(self.time.share(Activity::NotPolling)).min(1.0)
    }

    pub(crate) fn rail(&self, dev: u32, rail: u8) -> Option<&Rail> {
        self.rails.iter().find(|r| (r.dev, r.rail) == (dev, rail))
    }

    /// Moves all its times.
    pub(crate) fn shift(&mut self, by: Seconds) {
        self.times().for_each(|time| *time += by);
    }

    /// Whether it could have come from a recording. The checks count on that.
    pub(crate) fn is_possible(&mut self) -> bool {
        let is_time = |time: Seconds| time.abs() <= LATEST;
        let waits = self.ends.iter().map(|end| end.waited);
        let waits = waits.chain(self.detours.spans());
        (self.time.spans().chain(waits).chain([self.stall_after])).all(is_time)
            && self.is_recorded()
            && (0.0..=self.stall_after).contains(&self.patience)
            && self.times().all(|time| is_time(*time))
    }

    fn times(&mut self) -> impl Iterator<Item = &mut Seconds> {
        let own = [
            &mut self.started,
            &mut self.active,
            &mut self.alive,
            &mut self.taken,
            &mut self.first_work,
            &mut self.shifted,
        ];
        own.into_iter()
            .chain(self.ended.iter_mut().map(|(time, _)| time))
            .chain(self.paces.iter_mut().map(|(time, _)| time))
            .chain(self.set_ups.iter_mut().map(|set_up| &mut set_up.since))
            .chain(self.failures.iter_mut().map(|failure| &mut failure.time))
            .chain(self.detours.times())
            .chain(self.ends.iter_mut().flat_map(End::times))
            .chain(self.members.iter_mut().flat_map(Member::times))
    }
}

/// Whether the gap could make a rank that is waiting, or has posted its work, look idle.
fn hides_work(gap: &Gap) -> bool {
    match gap.part {
        Part::File | Part::Connections | Part::Communicators => true,
        Part::Requests | Part::Operations | Part::Latest => gap.loss != Loss::Full,
        _ => false,
    }
}

fn stall_after(recording: &Recording) -> Duration {
    let parse = fabtrace_settings::parse::duration(Duration::from_millis(1));
    (recording.setting("FABTRACE_STALL_AFTER"))
        .and_then(|value| parse(value).ok())
        .unwrap_or_else(|| fabtrace_settings::Settings::default().stall_after)
}
