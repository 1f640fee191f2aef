//! What the checks need of one recording, in a size that does not grow with its ring.
//!
//! Times are by the wall clock of the process's host, until the job shifts them onto one clock.

mod ends;
mod members;
mod time;

use std::time::Duration;

use fabtrace_records::{Gap, Liveness, Loss, Moment, Part, Recording};
use fabtrace_sink::event::{ConnOpen, Fault, Rail};

pub(crate) use ends::{End, Open};
pub(crate) use members::{Member, Op};
pub(crate) use time::{Activity, Breakdown};

use crate::{Seconds, stats};

/// A heartbeat that is missing for this long has stopped, and is not merely late.
pub(crate) const SILENCE: Seconds = 0.5;
/// No shorter wait is taken for a hang, unless the job's own stall setting says so.
const MIN_PATIENCE: Seconds = 1.0;

/// How much of a process is on record.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Coverage {
    /// Only what its peers know.
    #[default]
    Missing,
    /// Some of its tables are damaged, so what they lack may have happened all the same.
    Partial,
    Whole,
}

#[derive(Debug, Default)]
pub(crate) struct Process {
    pub(crate) id: u64,
    pub(crate) pid: Option<u32>,
    pub(crate) host: Option<String>,
    pub(crate) job: String,
    /// The launcher's rank, until the job settles what to call each process.
    pub(crate) rank: Option<i32>,
    pub(crate) coverage: Coverage,
    pub(crate) gaps: Vec<Gap>,
    pub(crate) liveness: Liveness,
    pub(crate) started: Seconds,
    /// Its last completed message or enqueued operation.
    pub(crate) active: Seconds,
    /// Its last sign of life.
    pub(crate) alive: Seconds,
    /// When the record was copied.
    pub(crate) taken: Seconds,
    pub(crate) stall_after: Seconds,
    /// How long it may wait, doing nothing else, before that is taken for a hang.
    pub(crate) patience: Seconds,
    /// Oldest first.
    pub(crate) failures: Vec<Failure>,
    pub(crate) rails: Vec<Rail>,
    pub(crate) ends: Vec<End>,
    pub(crate) members: Vec<Member>,
    pub(crate) time: Breakdown,
}

/// The failure of one end of a connection.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) time: Seconds,
    pub(crate) fault: Fault,
    pub(crate) conn: u64,
    /// The peer's process id.
    pub(crate) peer: Option<u64>,
    pub(crate) dev: u32,
    pub(crate) rail: u8,
    pub(crate) message: String,
}

/// Reads a process's event times on its host's wall clock, which its neighbours share.
#[derive(Debug, Clone, Copy)]
struct Clock(Moment);

impl Clock {
    fn at(self, time_ns: u64) -> Seconds {
        seconds(self.0.wall_ns(time_ns))
    }
}

fn seconds(ns: u64) -> Seconds {
    ns as f64 / 1e9
}

impl Process {
    pub(crate) fn new(recording: &Recording) -> Self {
        let Recording {
            process, moment, ..
        } = recording;
        let clock = Clock(*moment);
        let mut ends = ends::Builder::new(recording, clock);
        let mut members = members::Builder::new(recording, clock);
        let mut sweep = time::Sweep::new(recording, clock);
        let mut alive = seconds(moment.heartbeat_wall_ns);
        for record in recording.records.iter() {
            let time = clock.at(record.time_ns);
            alive = alive.max(time);
            ends.record(time, &record.event);
            members.record(time, &record.event);
            sweep.record(time, &record.event);
        }
        let (mut ends, members) = (ends.finish(), members.finish());
        let time = sweep.finish(alive, &mut ends);

        let started = clock.at(moment.started_ns);
        let enqueued = members.iter().filter_map(|m| Some(m.ops.last()?.start));
        let active = stats::max(ends.iter().map(|end| end.progress).chain(enqueued));
        let stall_after = stall_after(recording).as_secs_f64();
        let patience = (2.0 * time.usual_pause).max(MIN_PATIENCE).min(stall_after);
        Self {
            id: process.process,
            pid: Some(process.pid),
            host: Some(process.host.to_string()),
            job: process.job.to_string(),
            rank: (process.rank >= 0).then_some(process.rank),
            coverage: match recording.gaps.iter().any(hides_work) {
                true => Coverage::Partial,
                false => Coverage::Whole,
            },
            gaps: recording.gaps.clone(),
            liveness: moment.liveness,
            started,
            active: active.unwrap_or(started),
            alive,
            taken: seconds(moment.taken_wall_ns).max(alive),
            stall_after,
            patience,
            failures: failures(recording, clock),
            rails: recording.rails.clone(),
            ends,
            members,
            time,
        }
    }

    /// A process that is known only as the peer of this connection.
    pub(crate) fn peer_of(open: &ConnOpen) -> Self {
        Self {
            id: open.peer_process,
            pid: Some(open.peer_pid),
            host: Some(open.peer_host.to_string()),
            rank: (open.peer_rank >= 0).then_some(open.peer_rank),
            ..Self::default()
        }
    }

    /// Whether this is a better record of the process than `other`: later, or as late and fuller.
    pub(crate) fn supersedes(&self, other: &Self) -> bool {
        let key = |p: &Self| {
            (
                p.alive,
                p.coverage,
                std::cmp::Reverse(p.gaps.len()),
                p.taken,
            )
        };
        key(self) > key(other)
    }

    pub(crate) fn is_recorded(&self) -> bool {
        self.coverage != Coverage::Missing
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

    pub(crate) fn rail(&self, dev: u32, rail: u8) -> Option<&Rail> {
        self.rails.iter().find(|r| (r.dev, r.rail) == (dev, rail))
    }

    /// Moves all its times.
    pub(crate) fn shift(&mut self, by: Seconds) {
        let own = [
            &mut self.started,
            &mut self.active,
            &mut self.alive,
            &mut self.taken,
        ];
        own.into_iter()
            .chain(self.failures.iter_mut().map(|failure| &mut failure.time))
            .chain(self.ends.iter_mut().flat_map(End::times))
            .chain(self.members.iter_mut().flat_map(Member::times))
            .for_each(|time| *time += by);
    }
}

/// Whether the gap could make a rank that is waiting, or has posted its work, look idle.
fn hides_work(gap: &Gap) -> bool {
    match gap.part {
        Part::File | Part::Connections | Part::Communicators | Part::Latest => true,
        Part::Requests => gap.loss != Loss::Full,
        _ => false,
    }
}

fn stall_after(recording: &Recording) -> Duration {
    let parse = fabtrace_settings::parse::duration(Duration::from_millis(1));
    (recording.settings.iter())
        .find(|(name, _)| name.ends_with("STALL_AFTER"))
        .and_then(|(_, value)| parse(value).ok())
        .unwrap_or_else(|| fabtrace_settings::Settings::default().stall_after)
}

/// The table of errors has the details of the first few, and the connections have the rest.
fn failures(recording: &Recording, clock: Clock) -> Vec<Failure> {
    let peer = |conn| {
        let known = recording.connections.iter().find(|c| c.open.conn == conn);
        known.map(|connection| connection.open.peer_process)
    };
    let told = recording.errors.iter().map(|error| Failure {
        time: clock.at(error.time_ns),
        fault: error.event.fault,
        conn: error.event.conn,
        peer: peer(error.event.conn),
        dev: error.event.dev,
        rail: error.event.rail,
        message: error.event.message.to_string(),
    });
    let untold = (recording.connections.iter())
        .filter(|c| recording.errors.iter().all(|e| e.event.conn != c.open.conn))
        .filter_map(|connection| {
            let failed = connection.failed?;
            Some(Failure {
                time: clock.at(failed.time_ns),
                fault: failed.event,
                conn: connection.open.conn,
                peer: Some(connection.open.peer_process),
                dev: connection.open.dev,
                rail: 0,
                message: failed.event.to_string(),
            })
        });
    let mut failures: Vec<Failure> = told.chain(untold).collect();
    failures.sort_by(|a, b| a.time.total_cmp(&b.time));
    failures
}
