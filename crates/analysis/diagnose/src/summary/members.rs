//! A process's ranks in communicators, and their latest operations.

use std::fmt;

use fabtrace_records::{Part, Recording};
use fabtrace_sink::event::{Func, OpStart, Outcome, RecvComplete, SendComplete};
use fabtrace_sink::{Event, Text};
use rustc_hash::FxHashMap;

use super::Clock;
use crate::{Seconds, words};

/// How many of a process's latest operations are kept, besides those in its tables.
const MAX_OPS: usize = 512;

/// One rank of one communicator.
#[derive(Debug, Default)]
pub(crate) struct Member {
    pub(crate) comm: u64,
    pub(crate) rank: i32,
    pub(crate) size: u32,
    pub(crate) name: String,
    pub(crate) closed: Option<Seconds>,
    /// Oldest first.
    pub(crate) ops: Vec<Op>,
    /// Whether `ops` begins with the first that it ever posted.
    pub(crate) from_first: bool,
    /// Whether a sequence number came twice outside a CUDA graph, as where NCCL is too old to say
    /// what is a graph. The numbers then mean nothing.
    pub(crate) repeats: bool,
}

/// A collective or P2p operation on one rank.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Op {
    pub(crate) id: u64,
    pub(crate) func: Func,
    pub(crate) seq: u64,
    pub(crate) count: u64,
    pub(crate) bytes: u64,
    pub(crate) datatype: Text<24>,
    /// The peer of a P2p operation, or the root of a collective that has one.
    pub(crate) peer: Option<i32>,
    pub(crate) graph: bool,
    /// Whether each rank's first send needs nothing from any other rank.
    pub(crate) sends_at_once: bool,

    /// Whether it is known to have ended well.
    pub(crate) done: bool,
    /// Whether the operation before it in the list is the one that the rank posted before it.
    pub(crate) follows: bool,
    /// When it was enqueued.
    pub(crate) start: Seconds,
    /// When its GPU was first seen to work on it.
    pub(crate) ready: Option<Seconds>,
    /// When its last message or child ended.
    pub(crate) end: Option<Seconds>,
    /// How long before its `arrival` the process had last finished an operation.
    pub(crate) compute: Option<Seconds>,
}

impl Op {
    fn new(event: &OpStart, start: Seconds) -> Self {
        let symmetric = [Func::AllReduce, Func::AllGather, Func::ReduceScatter];
        let symmetric = symmetric.contains(&event.func);
        Self {
            id: event.op,
            func: event.func,
            seq: event.seq,
            count: event.count,
            bytes: event.bytes,
            datatype: event.datatype,
            peer: (!symmetric).then_some(event.peer),
            graph: event.graph,
            sends_at_once: symmetric && event.algorithm.as_str().eq_ignore_ascii_case("ring"),

            done: false,
            follows: false,
            start,
            ready: None,
            end: None,
            compute: None,
        }
    }

    pub(crate) fn is_p2p(&self) -> bool {
        matches!(self.func, Func::Send | Func::Recv)
    }

    /// What the peer of a P2p operation must call.
    pub(crate) fn other_half(&self) -> Func {
        match self.func {
            Func::Send => Func::Recv,
            _ => Func::Send,
        }
    }

    /// What names a collective on all its ranks. Graph replays may repeat it, so they have none.
    pub(crate) fn key(&self) -> Option<(Func, u64)> {
        (!self.graph && !self.is_p2p()).then_some((self.func, self.seq))
    }

    /// The latest time before which this rank, by its own doing, was not at work on it.
    pub(crate) fn arrival(&self) -> Seconds {
        (self.ready.filter(|_| self.sends_at_once)).unwrap_or(self.start)
    }

    /// `262144 × ncclFloat32`, with the root if there is one.
    pub(crate) fn arguments(&self) -> String {
        let size = match self.datatype.as_str() {
            "" => words::bytes(self.bytes),
            datatype => format!("{} × {datatype}", self.count),
        };
        match self.peer.filter(|_| !self.is_p2p()) {
            Some(root) => format!("{size}, root {root}"),
            None => size,
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.graph {
            true => write!(f, "{} (in a CUDA graph)", self.func),
            false => write!(f, "{} #{}", self.func, self.seq),
        }
    }
}

impl Member {
    /// How many operations of a kind it has certainly posted. Only P2p is counted by `peer`.
    pub(crate) fn posted(&self, func: Func, peer: Option<i32>) -> u64 {
        let mut ops = self.ops.iter().rev();
        ops.find(|op| op.func == func && (!op.is_p2p() || op.peer == peer))
            .map_or(0, |op| op.seq.saturating_add(u64::from(!op.graph)))
    }

    pub(crate) fn find(&self, key: (Func, u64)) -> Option<&Op> {
        self.ops.iter().rev().find(|op| op.key() == Some(key))
    }

    pub(super) fn times(&mut self) -> impl Iterator<Item = &mut Seconds> {
        let ops = self.ops.iter_mut().flat_map(|op| {
            let later = op.ready.iter_mut().chain(&mut op.end);
            later.chain([&mut op.start])
        });
        ops.chain(&mut self.closed)
    }
}

#[derive(Debug)]
struct Entry {
    member: usize,
    op: Op,
    in_table: bool,
    in_ring: bool,
}

#[derive(Debug)]
pub(super) struct Builder {
    clock: Clock,
    /// No event after this is missing from the ring.
    unbroken_from: Seconds,
    members: Vec<Member>,
    /// A communicator's id may be used again after it has closed; the latest use wins.
    index: FxHashMap<(u64, i32), (usize, Seconds)>,
    ops: FxHashMap<u64, Entry>,
}

impl Builder {
    pub(super) fn new(recording: &Recording, clock: Clock) -> Self {
        let torn =
            (recording.gaps.iter()).any(|gap| matches!(gap.part, Part::File | Part::Records));
        let mut builder = Self {
            clock,
            unbroken_from: match recording.moment.overwritten_ns {
                _ if torn => f64::MAX,
                0 => f64::MIN,
                overwritten => clock.at(overwritten),
            },
            members: Vec::new(),
            index: FxHashMap::default(),
            ops: FxHashMap::default(),
        };
        for communicator in recording.communicators.iter().rev() {
            let open = communicator.open;
            let place = (builder.members.len(), clock.at(communicator.opened_ns));
            if *builder.index.entry((open.comm, open.rank)).or_insert(place) == place {
                builder.members.push(Member {
                    comm: open.comm,
                    rank: open.rank,
                    size: open.ranks,
                    name: open.name.to_string(),
                    closed: communicator.closed_ns.map(|closed| clock.at(closed)),
                    ..Member::default()
                });
            }
        }
        for op in recording.operations.iter().chain(&recording.latest) {
            if let Some(entry) = builder.start(&op.event, clock.at(op.time_ns)) {
                entry.in_table = true;
            }
        }
        builder
    }

    pub(super) fn record(&mut self, time: Seconds, event: &Event) {
        let clock = self.clock;
        match event {
            Event::OpStart(e) => {
                if let Some(entry) = self.start(e, time) {
                    entry.in_ring = true;
                }
            }
            Event::SendStart(e) => self.update(e.op, |op| _ = op.ready.get_or_insert(time)),

            Event::SendComplete(SendComplete {
                op,
                outcome: Outcome::Ok,
                ..
            })
            | Event::RecvComplete(RecvComplete {
                op,
                outcome: Outcome::Ok,
                ..
            }) => self.update(*op, |op| op.end = Some(time)),
            // With no children, the end that NCCL gives is only that of the enqueue.
            Event::OpComplete(e) if e.children > 0 && e.outcome == Outcome::Ok => {
                self.update(e.op, |op| {
                    (op.done, op.end) = (true, Some(clock.at(e.end_ns)))
                });
            }
            _ => {}
        }
    }

    pub(super) fn finish(mut self) -> Vec<Member> {
        let mut entries: Vec<Entry> = self.ops.into_values().collect();
        entries.sort_by(|a, b| (a.op.start.total_cmp(&b.op.start)).then(a.op.id.cmp(&b.op.id)));
        let mut ends: Vec<Seconds> = entries.iter().filter_map(|entry| entry.op.end).collect();
        ends.sort_by(f64::total_cmp);

        let first_kept = entries.len().saturating_sub(MAX_OPS);
        let unbroken_from = self.unbroken_from;
        let complete = first_kept == 0 && unbroken_from == f64::MIN;
        let mut unbroken = vec![false; self.members.len()];
        let mut last_seq = FxHashMap::default();
        for (at, mut entry) in entries.into_iter().enumerate() {
            let (member, op) = (&mut self.members[entry.member], &mut entry.op);
            if let Some((func, seq)) = op.key() {
                let before = last_seq.insert((entry.member, func), seq);
                member.repeats |= before.is_some_and(|before| before >= seq);
            }
            let recent = at >= first_kept;
            let whole = recent && entry.in_ring && op.start > unbroken_from;
            op.follows = std::mem::replace(&mut unbroken[entry.member], whole) && whole;
            // Without its start in the ring, its first send may be gone too.
            op.sends_at_once &= entry.in_ring;
            let earlier = &ends[..ends.partition_point(|&end| end <= op.arrival())];
            op.compute = earlier.last().map(|end| op.arrival() - end);
            if recent || entry.in_table {
                member.from_first |= member.ops.is_empty() && complete && op.seq == 0;
                member.ops.push(*op);
            }
        }
        for member in &mut self.members {
            member.ops.shrink_to_fit();
        }
        self.members
    }

    fn start(&mut self, event: &OpStart, time: Seconds) -> Option<&mut Entry> {
        let &(member, opened) = self.index.get(&(event.comm, event.rank))?;
        (time >= opened).then(|| {
            self.ops.entry(event.op).or_insert_with(|| Entry {
                member,
                op: Op::new(event, time),
                in_table: false,
                in_ring: false,
            })
        })
    }

    fn update(&mut self, op: u64, change: impl FnOnce(&mut Op)) {
        if let Some(entry) = self.ops.get_mut(&op) {
            change(&mut entry.op);
        }
    }
}
