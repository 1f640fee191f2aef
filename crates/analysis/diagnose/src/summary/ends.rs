//! A process's ends of connections: what each waits for, and samples of its traffic.

use fabtrace_records::{Connection, MAX_RAILS, Recording};
use fabtrace_sink::Event;
use fabtrace_sink::event::{ConnOpen, Direction, Outcome};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{Clock, SILENCE, stored};
use crate::{Seconds, stats};

/// The most samples kept of one process.
const MAX_SAMPLES: usize = 4096;
/// How far a busy process may get past its heartbeat while its file is read.
const LONGEST_READ: Seconds = 60.0;
/// The low bits of a `msg` count the messages of its tag.
const TAG_SHIFT: u32 = 40;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct End {
    #[serde(with = "stored::event")]
    pub(crate) open: ConnOpen,
    pub(crate) closed: Option<Seconds>,
    /// When data last moved, or else when it opened.
    pub(crate) progress: Seconds,
    pub(crate) messages: u64,
    pub(crate) rail_bytes: [u64; MAX_RAILS],
    /// How long it has waited for its peer, within the ring.
    pub(crate) waited: Seconds,
    /// Its oldest request that is open, or that failed.
    pub(crate) unfinished: Option<Open>,
    /// The highest `msg` posted with each tag.
    posted: Vec<u64>,
    /// Departures at a sending end, arrivals at a receiving one; by message and rail.
    pub(crate) samples: Vec<Sample>,
    /// The same of control messages, which go the other way.
    controls: Vec<Sample>,
}

/// A request that did not complete.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Open {
    pub(crate) msg: u64,
    pub(crate) op: u64,
    pub(crate) bytes: u64,
    pub(crate) started: Seconds,
    /// When it failed or was aborted.
    pub(crate) ended: Option<Seconds>,
    pub(crate) rails_busy: u8,
    pub(crate) rails_done: u8,
}

impl Open {
    /// Its number among the messages of its tag.
    pub(crate) fn ordinal(&self) -> u64 {
        self.msg & ((1 << TAG_SHIFT) - 1)
    }
}

/// A segment or an eager message, leaving or arriving.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub(crate) msg: u64,
    pub(crate) time: Seconds,
    pub(crate) bytes: u32,
    pub(crate) rail: u8,
    pub(crate) eager: bool,
}

impl End {
    fn new(connection: &Connection, clock: Clock) -> Self {
        let completed = connection.last_completed.map(|last| last.time_ns);
        Self {
            open: connection.open,
            closed: connection.closed.map(|closed| clock.at(closed.time_ns)),
            progress: clock.at(completed.unwrap_or(connection.opened_ns)),
            messages: connection.counters.completed,
            rail_bytes: connection.counters.rail_bytes,
            waited: 0.0,
            unfinished: None,
            posted: connection.last_posted.iter().map(|l| l.event).collect(),
            samples: Vec::new(),
            controls: Vec::new(),
        }
    }

    pub(crate) fn sends(&self) -> bool {
        self.open.direction == Direction::Send
    }

    /// Whether this end is known to have posted its half of the message.
    pub(crate) fn has_posted(&self, msg: u64) -> bool {
        (self.posted.iter()).any(|&last| last >> TAG_SHIFT == msg >> TAG_SHIFT && last >= msg)
    }

    /// Each sample of this sending end that `receiver` has too, with its time in transit.
    pub(crate) fn transits<'a>(
        &'a self,
        receiver: &'a Self,
    ) -> impl Iterator<Item = (&'a Sample, Seconds)> {
        matched(&self.samples, &receiver.samples)
    }

    /// The times in transit of the control messages from this receiving end to `sender`.
    pub(crate) fn control_transits<'a>(
        &'a self,
        sender: &'a Self,
    ) -> impl Iterator<Item = Seconds> {
        matched(&self.controls, &sender.controls).map(|(_, transit)| transit)
    }

    pub(super) fn times(&mut self) -> impl Iterator<Item = &mut Seconds> {
        let unfinished = self.unfinished.iter_mut();
        std::iter::once(&mut self.progress)
            .chain(&mut self.closed)
            .chain(unfinished.flat_map(|o| std::iter::once(&mut o.started).chain(&mut o.ended)))
            .chain(
                (self.samples.iter_mut().chain(&mut self.controls)).map(|sample| &mut sample.time),
            )
    }

    fn post(&mut self, msg: u64) {
        let mut tags = self.posted.iter_mut();
        match tags.find(|last| **last >> TAG_SHIFT == msg >> TAG_SHIFT) {
            Some(last) => *last = msg.max(*last),
            None => self.posted.push(msg),
        }
    }

    fn leave_unfinished(&mut self, open: Open) {
        let older = |old: &Open| (old.started, old.msg) <= (open.started, open.msg);
        self.unfinished = self.unfinished.filter(older).or(Some(open));
    }
}

impl Sample {
    fn key(&self) -> (u64, u8) {
        (self.msg, self.rail)
    }
}

/// After the loss of a rail, a message may leave or arrive on one rail twice. Nothing then says which
/// departure belongs to which arrival, so those are left out.
fn matched<'a>(
    departures: &'a [Sample],
    arrivals: &'a [Sample],
) -> impl Iterator<Item = (&'a Sample, Seconds)> {
    let alike = departures.chunk_by(|a, b| a.key() == b.key());
    alike.filter_map(|alike| {
        let left = stats::sole(alike)?;
        let later = &arrivals[arrivals.partition_point(|it| it.key() < left.key())..];
        let arrived = stats::sole(later.iter().take_while(|it| it.key() == left.key()))?;
        Some((left, arrived.time - left.time))
    })
}

#[derive(Debug)]
pub(super) struct Builder {
    /// Whether a connection has a time that cannot be. Its state has no checksum.
    pub(super) is_damaged: bool,
    ends: Vec<End>,
    index: FxHashMap<(u64, Direction), usize>,
    /// When each request that is open at this point of the ring was posted.
    started: FxHashMap<(usize, u64), Seconds>,
    samples: usize,
    /// One message in `2^thinning` is sampled. Both ends choose by the same hash, so however
    /// much each has thinned, the samples of one are among those of the other.
    thinning: u32,
}

impl Builder {
    pub(super) fn new(recording: &Recording, clock: Clock) -> Self {
        let connections = recording.connections.iter();
        let mut ends: Vec<End> = connections.map(|c| End::new(c, clock)).collect();
        let latest = clock.at(recording.moment.taken_ns()) + LONGEST_READ;
        let mut is_damaged = false;
        for (end, connection) in ends.iter_mut().zip(&recording.connections) {
            let opened = clock.at(connection.opened_ns);
            if !(opened - SILENCE..latest).contains(&end.progress) {
                (end.progress, is_damaged) = (opened, true);
            }
        }
        let keys = ends.iter().map(|end| (end.open.conn, end.open.direction));
        let index: FxHashMap<_, _> = keys.zip(0..).collect();
        for request in &recording.requests {
            if let Some(&at) = index.get(&(request.conn, request.direction)) {
                ends[at].post(request.msg);
                ends[at].leave_unfinished(Open {
                    msg: request.msg,
                    op: request.op,
                    bytes: request.bytes,
                    started: clock.at(request.started_ns),
                    ended: None,
                    rails_busy: request.rails_busy,
                    rails_done: request.rails_done,
                });
            }
        }
        Self {
            is_damaged,
            ends,
            index,
            started: FxHashMap::default(),
            samples: 0,
            thinning: 0,
        }
    }

    pub(super) fn record(&mut self, time: Seconds, event: &Event) {
        use Direction::{Recv, Send};
        let sample = |msg, rail, bytes: u64, eager| Sample {
            msg,
            time,
            bytes: bytes.try_into().unwrap_or(u32::MAX),
            rail,
            eager,
        };
        match event {
            Event::SendStart(e) => self.start((e.conn, Send), e.msg, time),
            Event::RecvStart(e) => self.start((e.conn, Recv), e.msg, time),
            Event::SendComplete(e) => self.complete((e.conn, Send), e.msg, e.op, e.outcome, time),
            Event::RecvComplete(e) => self.complete((e.conn, Recv), e.msg, e.op, e.outcome, time),
            Event::WriteSegmentStart(e) => {
                self.sample((e.conn, Send), sample(e.msg, e.rail, e.bytes, false));
            }
            Event::RecvSegmentComplete(e) => {
                self.sample((e.conn, Recv), sample(e.msg, e.rail, e.bytes, false));
            }
            Event::EagerSendStart(e) => {
                self.sample((e.conn, Send), sample(e.msg, e.rail, e.bytes, true));
            }
            Event::CtrlWriteStart(e) => self.control((e.conn, Recv), sample(e.msg, 0, 0, true)),
            Event::CtrlRecv(e) => self.control((e.conn, Send), sample(e.msg, 0, 0, true)),
            Event::EagerRecv(e) => {
                self.sample((e.conn, Recv), sample(e.msg, e.rail, e.bytes, true));
            }
            _ => {}
        }
    }

    pub(super) fn finish(mut self) -> Vec<End> {
        for end in &mut self.ends {
            end.samples.sort_unstable_by_key(Sample::key);
            end.samples.shrink_to_fit();
            end.controls.sort_unstable_by_key(Sample::key);
            end.controls.shrink_to_fit();
        }
        self.ends
    }

    fn start(&mut self, key: (u64, Direction), msg: u64, time: Seconds) {
        if let Some(&at) = self.index.get(&key) {
            self.ends[at].post(msg);
            self.started.insert((at, msg), time);
        }
    }

    fn complete(&mut self, key: (u64, Direction), msg: u64, op: u64, how: Outcome, time: Seconds) {
        let Some(&at) = self.index.get(&key) else {
            return;
        };
        let started = self.started.remove(&(at, msg));
        let end = &mut self.ends[at];
        end.post(msg);
        if how != Outcome::Ok {
            end.leave_unfinished(Open {
                msg,
                op,
                bytes: 0,
                started: started.unwrap_or(end.progress),
                ended: Some(time),
                rails_busy: 0,
                rails_done: 0,
            });
        } else if end.unfinished.is_some_and(|open| open.msg == msg) {
            // The tables of a running process were read before its ring.
            end.unfinished = None;
        }
    }

    fn sample(&mut self, key: (u64, Direction), sample: Sample) {
        if let Some(&at) = self.index.get(&key) {
            self.ends[at].progress = self.ends[at].progress.max(sample.time);
            self.keep(sample, at, |end| &mut end.samples);
        }
    }

    fn control(&mut self, key: (u64, Direction), sample: Sample) {
        if let Some(&at) = self.index.get(&key) {
            self.keep(sample, at, |end| &mut end.controls);
        }
    }

    fn keep(&mut self, sample: Sample, at: usize, list: fn(&mut End) -> &mut Vec<Sample>) {
        let chosen = |sample: &Sample, thinning| {
            let hash = sample.msg.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            hash.leading_ones() >= thinning
        };
        if !chosen(&sample, self.thinning) {
            return;
        }
        list(&mut self.ends[at]).push(sample);
        self.samples += 1;
        if self.samples > MAX_SAMPLES {
            (self.thinning, self.samples) = (self.thinning + 1, 0);
            let lists = self.ends.iter_mut();
            for list in lists.flat_map(|end| [&mut end.samples, &mut end.controls]) {
                list.retain(|sample| chosen(sample, self.thinning));
                self.samples += list.len();
            }
        }
    }
}
