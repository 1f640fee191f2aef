//! What `top` shows, worked out from two readings of the recorders. It is also the JSON.

use std::collections::{BTreeMap, BTreeSet};

use fabtrace_records::{Counters, Liveness, Recording};
use fabtrace_sink::event::{CommOpen, Direction};
use fabtrace_words::{CommName, Roster};
use serde::Serialize;

/// A process that ended longer ago than this belongs to an earlier job.
const ENDED_SHOWN_SECONDS: f64 = 300.0;
/// A process whose heartbeat has been missing for this long is not being run.
const FROZEN_SECONDS: f64 = 5.0;

#[derive(Debug, Serialize)]
pub(super) struct View {
    pub(super) ranks: Vec<Rank>,
    /// A sentence on each agent that gave nothing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Rank {
    pub(super) job_id: Option<String>,
    pub(super) host: String,
    pub(super) pid: u32,
    pub(super) rank: Option<u32>,
    pub(super) state: &'static str,
    pub(super) send: Flow,
    pub(super) recv: Flow,
    pub(super) rails: Vec<Rail>,
    pub(super) open_requests: usize,
    pub(super) oldest_request: Option<Request>,
    pub(super) collective: Option<Collective>,
    pub(super) first_error: Option<String>,
}

/// One direction of a rank's traffic.
#[derive(Debug, Serialize)]
pub(super) struct Flow {
    pub(super) bytes_total: u64,
    pub(super) messages_total: u64,
    pub(super) bytes_per_second: f64,
    pub(super) messages_per_second: f64,
    /// The mean time from post to completion.
    pub(super) latency_seconds: Option<f64>,
}

#[derive(Debug, Clone, Serialize)]
pub(super) struct Rail {
    pub(super) dev: u32,
    pub(super) rail: u8,
    pub(super) name: String,
    pub(super) send_bytes_per_second: f64,
    pub(super) recv_bytes_per_second: f64,
    /// How many links do without it now, and how many have found it slow.
    pub(super) lost_links: usize,
    pub(super) slow_links: usize,
}

#[derive(Debug, Serialize)]
pub(super) struct Request {
    pub(super) direction: &'static str,
    pub(super) bytes: u64,
    pub(super) age_seconds: f64,
    pub(super) waiting_for: &'static str,
    pub(super) stalled: bool,
    pub(super) peer: Option<Peer>,
}

#[derive(Debug, Serialize)]
pub(super) struct Peer {
    pub(super) host: String,
    pub(super) pid: u32,
    pub(super) rank: Option<u32>,
}

/// The oldest open operation, or else the last one.
#[derive(Debug, Serialize)]
pub(super) struct Collective {
    /// NCCL's name for it, or else its id.
    pub(super) communicator: String,
    /// What `diagnose` and `export` call it.
    pub(super) communicator_name: String,
    pub(super) function: &'static str,
    pub(super) seq: u64,
    pub(super) bytes: u64,
    pub(super) age_seconds: f64,
    pub(super) open: bool,
}

impl View {
    pub(super) fn between(before: &[Recording], now: &[Recording], notes: Vec<String>) -> Self {
        let recent = |now: &&Recording| {
            matches!(now.moment.liveness, Liveness::Running | Liveness::Stopped)
                || seconds(now.moment.silence_ns()) < ENDED_SHOWN_SECONDS
        };
        // A recorder that was switched off and on again counts from zero.
        let life = |one: &Recording| (one.process.process, one.moment.started_ns);
        let mut roster = Roster::default();
        for one in now {
            for CommOpen {
                comm, ranks, name, ..
            } in one.communicators.iter().map(|c| &c.open)
            {
                roster.add(
                    *comm,
                    *ranks,
                    name.as_str(),
                    one.process.rank,
                    one.process.ranks,
                );
            }
        }
        let names = roster.names();
        let before = BTreeMap::from_iter(before.iter().map(|it| (life(it), it)));
        let rank = |now| {
            let before = before.get(&life(now)).copied().unwrap_or(now);
            Rank::new(&Interval { before, now }, &names)
        };
        let mut ranks = Vec::from_iter(now.iter().filter(recent).map(rank));
        ranks.sort_by_cached_key(|rank| (rank.job_id.clone(), rank.rank, rank.pid));
        Self { ranks, notes }
    }

    /// How many values its ranks have of something.
    pub(super) fn distinct<'a, T: Ord>(&'a self, of: impl Fn(&'a Rank) -> T) -> usize {
        BTreeSet::from_iter(self.ranks.iter().map(of)).len()
    }

    /// Each rail with the traffic of all its ranks.
    pub(super) fn rails(&self) -> Vec<Rail> {
        let mut sums = BTreeMap::new();
        for rail in self.ranks.iter().flat_map(|rank| &rank.rails) {
            let add = |sum: &mut Rail| {
                sum.send_bytes_per_second += rail.send_bytes_per_second;
                sum.recv_bytes_per_second += rail.recv_bytes_per_second;
                sum.lost_links += rail.lost_links;
                sum.slow_links += rail.slow_links;
            };
            let sum = sums.entry((rail.dev, rail.rail, &rail.name));
            sum.and_modify(add).or_insert_with(|| rail.clone());
        }
        sums.into_values().collect()
    }
}

impl Rank {
    fn new(interval: &Interval<'_>, names: &BTreeMap<u64, CommName>) -> Self {
        let now = interval.now;
        let oldest_request = oldest_request(now);
        let state = match now.moment.liveness {
            Liveness::Running if seconds(now.moment.silence_ns()) > FROZEN_SECONDS => "frozen",
            Liveness::Running if now.requests.iter().any(|open| open.stalled) => "stalled",
            Liveness::Running if fabtrace_diagnose::stall(now).is_some_and(|it| it.is_waiting) => {
                "stalled"
            }
            liveness => liveness.name(),
        };
        Self {
            job_id: fabtrace_diagnose::job_id(now.process.job.as_str()).map(str::to_owned),
            host: now.process.host.to_string(),
            pid: now.process.pid,
            rank: now.process.rank.try_into().ok(),
            state,
            send: interval.flow(Direction::Send),
            recv: interval.flow(Direction::Recv),
            rails: interval.rails(),
            open_requests: now.requests.len(),
            oldest_request,
            collective: collective(now, names),
            first_error: (now.errors.first()).map(|error| error.event.message.to_string()),
        }
    }
}

/// Two readings of one recorder.
struct Interval<'a> {
    before: &'a Recording,
    now: &'a Recording,
}

impl Interval<'_> {
    fn rate(&self, count: u64) -> f64 {
        let [before, now] = [self.before, self.now].map(|one| one.moment.taken_wall_ns);
        match now.saturating_sub(before) {
            0 => 0.0,
            elapsed_ns => count as f64 / seconds(elapsed_ns),
        }
    }

    /// The traffic of one device or all: in all, and within the interval.
    fn traffic(&self, direction: Direction, dev: Option<u32>) -> (Counters, Counters) {
        let [before, now] = [self.before, self.now].map(|one| {
            (one.totals.iter())
                .filter(|total| total.direction == direction && dev.is_none_or(|d| d == total.dev))
                .fold(Counters::default(), |sum, total| {
                    sum.zip(total.counters, u64::saturating_add)
                })
        });
        (now, now.zip(before, u64::saturating_sub))
    }

    fn flow(&self, direction: Direction) -> Flow {
        let (total, new) = self.traffic(direction, None);
        Flow {
            bytes_total: total.bytes,
            messages_total: total.completed,
            bytes_per_second: self.rate(new.bytes),
            messages_per_second: self.rate(new.completed),
            latency_seconds: new.open_ns.checked_div(new.completed).map(seconds),
        }
    }

    /// The rails of the devices that have had connections.
    fn rails(&self) -> Vec<Rail> {
        let used = |dev| self.now.totals.iter().any(|total| total.dev == dev);
        let rails = self.now.rails.iter().filter(|rail| used(rail.dev));
        let rails = rails.map(|rail| {
            let rate = |direction| {
                let (_, new) = self.traffic(direction, Some(rail.dev));
                self.rate(*new.rail_bytes.get(usize::from(rail.rail)).unwrap_or(&0))
            };
            let is_this = |it: &(u32, u8)| *it == (rail.dev, rail.rail);
            let lost = self.now.outages.iter().filter(|it| it.ended.is_none());
            let lost = lost.map(|it| (it.lost.event.dev, it.lost.event.rail));
            let slow = self.now.weightings.iter().filter(|it| it.is_slow());
            let slow = slow.map(|it| (it.latest.event.dev, it.latest.event.rail));
            Rail {
                dev: rail.dev,
                rail: rail.rail,
                name: rail.name.to_string(),
                send_bytes_per_second: rate(Direction::Send),
                recv_bytes_per_second: rate(Direction::Recv),
                lost_links: lost.filter(is_this).count(),
                slow_links: slow.filter(is_this).count(),
            }
        });
        rails.collect()
    }
}

fn oldest_request(now: &Recording) -> Option<Request> {
    let oldest = now.requests.first()?;
    let mut ends = now.connections.iter().map(|conn| &conn.open);
    let end = ends.find(|end| (end.conn, end.direction) == (oldest.conn, oldest.direction));
    Some(Request {
        direction: oldest.direction.name(),
        bytes: oldest.bytes,
        age_seconds: seconds(now.age_ns(oldest.started_ns)),
        waiting_for: oldest.waiting.name(),
        stalled: oldest.stalled,
        peer: end.map(|end| Peer {
            host: end.peer_host.to_string(),
            pid: end.peer_pid,
            rank: end.peer_rank.try_into().ok(),
        }),
    })
}

fn collective(now: &Recording, names: &BTreeMap<u64, CommName>) -> Option<Collective> {
    let op = now.operations.first().or(now.latest.last())?;
    let name = (names.get(&op.event.comm).cloned()).unwrap_or(CommName::Id(op.event.comm));
    Some(Collective {
        communicator_name: name.to_string(),
        communicator: match name {
            CommName::Given(name) => name,
            _ => format!("{:x}", op.event.comm),
        },
        function: op.event.func.name(),
        seq: op.event.seq,
        bytes: op.event.bytes,
        age_seconds: seconds(now.age_ns(op.time_ns)),
        open: !now.operations.is_empty(),
    })
}

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}
