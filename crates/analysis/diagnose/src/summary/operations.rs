//! Puts a process's operations together from its tables and its ring.

use fabtrace_records::{Pace, Pacer, Part, Recording};
use fabtrace_sink::Event;
use fabtrace_sink::event::{
    CallStall, Direction, Func, OpBegin, OpComplete, OpStart, Outcome, ProxyOpSteps, RecvComplete,
    SendComplete, Sign,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::member::FlowKey;
use super::op::is_unrooted;
use super::{Clock, Flow, Member, Op, Stage, seconds};
use crate::Seconds;

/// Where a record does not number the launches, operations this close together share one.
const SAME_LAUNCH: Seconds = 100e-6;

#[derive(Debug)]
struct Entry {
    member: usize,
    op: Op,
    in_table: bool,
    in_ring: bool,
    sign: Option<Sign>,
    /// Whether its first send needs nothing from any other rank.
    sends_first: bool,
    first_send_ns: Option<u64>,
    complete: Option<OpComplete>,
}

#[derive(Debug)]
pub(super) struct Builder {
    clock: Clock,
    /// How many of the latest operations are kept, besides those in the tables; and how many flows.
    depth: usize,
    /// No event after this is missing from the ring.
    unbroken_from: Seconds,
    members: Vec<Member>,
    /// A communicator's id may be used again after it has closed; the latest use wins.
    index: FxHashMap<(u64, i32), (usize, Seconds)>,
    ops: FxHashMap<u64, Entry>,
    flows: FxHashMap<(usize, FlowKey), Flow>,
    calls: FxHashMap<usize, (CallStall, Seconds)>,
    /// Whether an operation names a communicator that the tables lack.
    pub(super) has_strays: bool,
}

impl Builder {
    pub(super) fn new(recording: &Recording, clock: Clock, depth: usize) -> Self {
        let torn =
            (recording.gaps.iter()).any(|gap| matches!(gap.part, Part::File | Part::Records));
        let mut builder = Self {
            clock,
            depth,
            unbroken_from: match recording.moment.overwritten_ns {
                _ if torn => f64::MAX,
                0 => f64::MIN,
                overwritten => clock.at(overwritten),
            },
            members: Vec::new(),
            index: FxHashMap::default(),
            ops: FxHashMap::default(),
            flows: FxHashMap::default(),
            calls: FxHashMap::default(),
            has_strays: false,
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
                    gpu: open.gpu.to_string(),
                    closed: communicator.closed_ns.map(|closed| clock.at(closed)),
                    digests: communicator.digests.into_iter().flatten().collect(),
                    counted_all: communicator.opened_ns >= recording.moment.started_ns,
                    ..Member::default()
                });
            }
        }
        for (ops, stage) in [
            (&recording.latest, Stage::Untracked),
            (&recording.operations, Stage::Open),
        ] {
            for op in ops {
                match builder.start(&op.event, clock.at(op.time_ns)) {
                    Some(entry) => (entry.in_table, entry.op.stage) = (true, stage),
                    None => builder.has_strays |= stage == Stage::Open,
                }
            }
        }
        for call in &recording.calls {
            builder.call(&call.event, clock.at(call.time_ns));
        }
        recording
            .begun
            .iter()
            .for_each(|begin| builder.begin(begin));
        builder
    }

    pub(super) fn record(&mut self, time_ns: u64, event: &Event) {
        let time = self.clock.at(time_ns);
        match event {
            Event::OpStart(e) => {
                if let Some(entry) = self.start(e, time) {
                    entry.in_ring = true;
                }
            }
            Event::OpBegin(e) => self.begin(e),
            Event::OpComplete(e) => self.update(e.op, |entry| entry.complete = Some(*e)),
            Event::ProxyOpSteps(e) => self.flow(e, time),
            Event::CallStall(e) => self.call(e, time),
            Event::SendStart(e) => {
                self.update(e.op, |entry| _ = entry.first_send_ns.get_or_insert(time_ns));
            }
            Event::SendComplete(SendComplete {
                op,
                outcome: Outcome::Ok,
                ..
            })
            | Event::RecvComplete(RecvComplete {
                op,
                outcome: Outcome::Ok,
                ..
            }) => self.update(*op, |entry| entry.op.end = Some(time)),
            _ => {}
        }
    }

    /// The pace that the ring shows, for a record that has none of its own.
    pub(super) fn pace(&self) -> Pace {
        let mut edges = Vec::new();
        for entry in self.ops.values() {
            if let Some(op) = entry.complete.filter(|op| op.children > 0) {
                let guess = op.active_ns.saturating_add(op.gpu_wait_ns);
                let begin_ns = entry.first_send_ns.filter(|_| entry.sends_first);
                let enqueued_ns = (entry.sends_first && !entry.op.graph).then_some(op.start_ns);
                edges.push((begin_ns.unwrap_or(guess).min(op.end_ns), false, enqueued_ns));
                edges.push((op.end_ns, true, None));
            }
        }
        edges.sort_unstable();
        let mut pacer = Pacer::default();
        for (time_ns, ends, enqueued_ns) in edges {
            match ends {
                true => pacer.end(time_ns),
                false => pacer.begin(time_ns, enqueued_ns),
            }
        }
        pacer.pace()
    }

    pub(super) fn finish(mut self) -> Vec<Member> {
        let mut entries: Vec<Entry> = std::mem::take(&mut self.ops).into_values().collect();
        entries.sort_by(|a, b| (a.op.start.total_cmp(&b.op.start)).then(a.op.id.cmp(&b.op.id)));
        let senders = entries.iter().filter(|entry| entry.first_send_ns.is_some());
        let seen_to_send: FxHashSet<_> = senders.map(Entry::shape).collect();

        let first_kept = entries.len().saturating_sub(self.depth);
        let complete = first_kept == 0 && self.unbroken_from == f64::MIN;
        let mut unbroken = vec![false; self.members.len()];
        let mut last_seq = FxHashMap::default();
        for (at, mut entry) in entries.into_iter().enumerate() {
            entry.settle(self.clock, seen_to_send.contains(&entry.shape()));
            let (member, op) = (&mut self.members[entry.member], &mut entry.op);
            if let Some((func, seq)) = op.key() {
                let before = last_seq.insert((entry.member, func), seq);
                member.repeats |= before.is_some_and(|before| before >= seq);
            }
            let before = member.ops.last();
            if op.launch == 0 {
                let is_new = |before: &Op| u64::from(op.start - before.start > SAME_LAUNCH);
                op.launch = before.map_or(1, |before| before.launch.wrapping_add(is_new(before)));
            }
            let recent = at >= first_kept;
            let whole = recent && entry.in_ring && op.start > self.unbroken_from;
            op.follows = std::mem::replace(&mut unbroken[entry.member], whole)
                && whole
                && before.is_some_and(|before| op.launch.wrapping_sub(before.launch) <= 1);
            if recent || entry.in_table || op.is_open() {
                member.from_first |= before.is_none() && complete && op.seq == 0 && op.launch == 1;
                member.ops.push(*op);
            }
        }
        for (&at, (call, start)) in &self.calls {
            let member = &mut self.members[at];
            member.call = Some(Op::called(call, member.posted(call.func, None), *start));
        }
        let mut flows = Vec::from_iter(self.flows);
        flows.sort_by(|(_, a), (_, b)| {
            (a.is_over.cmp(&b.is_over)).then(b.moved().total_cmp(&a.moved()))
        });
        for ((at, _), flow) in flows.into_iter().take(self.depth) {
            self.members[at].flows.push(flow);
        }
        for member in &mut self.members {
            member.ops.shrink_to_fit();
            member.flows.sort_unstable_by_key(|flow| flow.key);
        }
        self.members
    }

    fn start(&mut self, event: &OpStart, time: Seconds) -> Option<&mut Entry> {
        let &(member, opened) = self.index.get(&(event.comm, event.rank))?;
        let is_ring = event.algorithm.as_str().eq_ignore_ascii_case("ring");
        (time >= opened).then(|| {
            self.ops.entry(event.op).or_insert_with(|| Entry {
                member,
                op: Op::new(event, time),
                in_table: false,
                in_ring: false,
                sign: None,
                sends_first: (is_ring && is_unrooted(event.func)) || event.func == Func::Send,
                first_send_ns: None,
                complete: None,
            })
        })
    }

    fn begin(&mut self, event: &OpBegin) {
        self.update(event.op, |entry| entry.sign = Some(event.sign));
    }

    fn call(&mut self, event: &CallStall, time: Seconds) {
        match self.index.get(&(event.comm, event.rank)) {
            Some((member, _)) if event.over => _ = self.calls.remove(member),
            Some(&(member, _)) => {
                _ = (self.calls).insert(member, (*event, time - seconds(event.age_ns)))
            }
            None => {}
        }
    }

    fn flow(&mut self, event: &ProxyOpSteps, time: Seconds) {
        let Some(Entry { member, op, .. }) = self.ops.get(&event.op) else {
            return;
        };
        let key = FlowKey {
            func: if op.is_p2p() { Func::Send } else { op.func },
            seq: op.seq,
            peer: event.peer,
            channel: event.channel,
            sends: event.direction == Direction::Send,
        };
        let at = |time_ns| match time_ns {
            0 => op.start.min(time),
            _ => self.clock.at(time_ns),
        };
        let flow = Flow {
            key,
            ready: event.ready,
            done: event.done,
            bytes: event.bytes,
            ready_at: at(event.ready_ns),
            done_at: at(event.done_ns),
            is_over: event.outcome == Outcome::Ok,
        };
        if op.numbered {
            self.flows.insert((*member, key), flow);
        }
    }

    fn update(&mut self, op: u64, change: impl FnOnce(&mut Entry)) {
        self.ops.get_mut(&op).map(change);
    }
}

impl Entry {
    fn shape(&self) -> (usize, Func, u64) {
        (self.member, self.op.func, self.op.bytes)
    }

    /// Works out its stage. `like_ones_send` is whether the ring has a send of such an operation.
    fn settle(&mut self, clock: Clock, like_ones_send: bool) {
        self.op.stage = match self.complete {
            // With no children, the end that NCCL gives is only that of the enqueue.
            Some(end) if end.outcome == Outcome::Ok && end.children == 0 => {
                self.op.ran_unseen = true;
                Stage::Untracked
            }
            Some(end) if end.outcome == Outcome::Ok => {
                self.op.end = Some(clock.at(end.end_ns));
                Stage::Done
            }
            None if !self.op.is_open() => Stage::Untracked,
            _ => self.open_stage(like_ones_send),
        };
    }

    /// A record that numbers its launches has every `op_begin`. In one that does not, only the
    /// transport's first send shows that a kernel has begun.
    fn open_stage(&self, like_ones_send: bool) -> Stage {
        match self.sign {
            Some(Sign::Kernel | Sign::FirstSend) => Stage::Running,
            _ if self.sends_first && self.first_send_ns.is_some() => Stage::Running,
            Some(Sign::Assumed | Sign::Unknown) => Stage::Open,
            None if self.op.launch > 0 => Stage::Queued,
            None if self.sends_first && self.in_ring && like_ones_send => Stage::Queued,
            None => Stage::Open,
        }
    }
}
