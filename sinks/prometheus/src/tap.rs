//! Counts one source's events, inline, so that nothing can be dropped on the way.

use std::sync::Arc;

use fabtrace_dispatch::Tap;
use fabtrace_sink::event::{Direction, Memory, Outcome, Path, WaitFor};
use fabtrace_sink::{Event, Interest, Kind};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::collective;
use crate::counts::{Registry, Shard};
use crate::detours::Detours;
use crate::label::RailId;
use crate::open::{Key, Open};
use crate::table::Metric;

pub(crate) const INTEREST: Interest = Interest::of(&[
    Kind::Rail,
    Kind::ConnOpen,
    Kind::ConnClose,
    Kind::Register,
    Kind::Deregister,
    Kind::SendStart,
    Kind::SendComplete,
    Kind::RecvStart,
    Kind::RecvComplete,
    Kind::EagerSendStart,
    Kind::EagerRecv,
    Kind::WriteSegmentStart,
    Kind::WriteSegmentComplete,
    Kind::RecvSegmentComplete,
    Kind::FlushComplete,
    Kind::WaitStart,
    Kind::WaitComplete,
    Kind::PollGap,
    Kind::Stall,
    Kind::Error,
    Kind::RailLost,
    Kind::RailResent,
    Kind::RailRestored,
    Kind::RailReweighted,
    Kind::OpStart,
    Kind::OpComplete,
]);

// The numbers of the `direction` and `path` labels.
const SEND: usize = 0;
const RECV: usize = 1;
const EAGER: usize = 0;
const WRITE: usize = 1;

#[derive(Debug)]
struct RailUse {
    /// The number of its label.
    number: usize,
    writes: u32,
    /// The time up to which those writes are counted as busy.
    counted_ns: u64,
}

#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct Counter {
    registry: Arc<Registry>,
    shard: Arc<Shard>,
    open: [Open; 2],
    connections: [FxHashSet<u64>; 2],
    rails: FxHashMap<RailId, RailUse>,
    detours: Detours,
}

impl Tap for Counter {
    fn event(&mut self, now: u64, event: &Event) {
        let shard = &*self.shard;
        match event {
            Event::SendStart(e) => self.start(SEND, (e.conn, e.msg), now),
            Event::RecvStart(e) => self.start(RECV, (e.conn, e.msg), now),
            Event::SendComplete(e) => {
                self.complete(SEND, (e.conn, e.msg), e.outcome, now);
                self.count_message(SEND, e.path, e.bytes, e.outcome);
            }
            Event::RecvComplete(e) => {
                self.complete(RECV, (e.conn, e.msg), e.outcome, now);
                self.count_message(RECV, e.path, e.bytes, e.outcome);
            }
            Event::WaitStart(e) => {
                if let Some(request) = self.open[SEND].get_mut((e.conn, e.msg)) {
                    request.waiting_since_ns = Some(now);
                }
            }
            Event::WaitComplete(e) => _ = self.end_wait((e.conn, e.msg), e.reason, now),

            Event::EagerSendStart(e) => self.carry((e.dev, e.rail), SEND, EAGER, e.bytes),
            Event::EagerRecv(e) => self.carry((e.dev, e.rail), RECV, EAGER, e.bytes),
            Event::RecvSegmentComplete(e) => self.carry((e.dev, e.rail), RECV, WRITE, e.bytes),
            Event::WriteSegmentStart(e) => self.change_writes((e.dev, e.rail), 1, now),
            Event::WriteSegmentComplete(e) => {
                self.change_writes((e.dev, e.rail), -1, now);
                if e.outcome == Outcome::Ok {
                    self.carry((e.dev, e.rail), SEND, WRITE, e.bytes);
                }
            }
            Event::FlushComplete(e) => {
                shard.add(Metric::Flushes, [], u64::from(e.outcome == Outcome::Ok));
            }
            Event::PollGap(e) => shard.add(Metric::PollGap, [], e.duration_ns),

            Event::RailLost(e) => {
                let rail = self.rail((e.dev, e.rail)).number;
                self.shard.add(Metric::RailLosses, [rail], 1);
                self.detours.set_lost(&self.shard, (e.link, rail), true);
            }
            Event::RailResent(e) => {
                let rail = self.rail((e.dev, e.rail)).number;
                self.shard.add(Metric::RailResentBytes, [rail], e.bytes);
            }
            Event::RailRestored(e) => {
                let rail = self.rail((e.dev, e.rail)).number;
                let is_back = e.outcome == Outcome::Ok;
                (self.shard).add(Metric::RailRestorations, [rail], is_back.into());
                self.detours.set_lost(&self.shard, (e.link, rail), false);
            }
            Event::RailReweighted(e) => {
                let rail = self.rail((e.dev, e.rail)).number;
                let share = u64::from(e.share_permille) * u64::from(e.rails);
                self.detours.set_share(&self.shard, (e.link, rail), share);
            }

            Event::Rail(rail) => self.registry.describe(*rail),
            Event::ConnOpen(e) => self.connect(side(e.direction), e.conn),
            Event::ConnClose(e) => self.disconnect(side(e.direction), e.conn),
            Event::Register(e) => {
                let memory = usize::from(e.memory == Memory::Cuda);
                shard.add(Metric::Registrations, [memory, usize::from(e.cached)], 1);
                if !e.cached {
                    shard.add(Metric::RegisteredBytes, [memory], e.bytes);
                }
            }
            Event::Deregister(e) => {
                let memory = usize::from(e.memory == Memory::Cuda);
                shard.add(Metric::Deregistrations, [memory], 1);
            }
            Event::Stall(e) => shard.add(Metric::Stalls, [e.reason as usize], 1),
            Event::Error(e) => shard.add(Metric::Errors, [e.fault as usize], 1),
            Event::OpStart(e) => shard.add(Metric::CollectivesStarted, [e.func as usize], 1),
            Event::OpComplete(op) => collective::count(shard, op),

            Event::Process(_)
            | Event::EagerSendComplete(_)
            | Event::CtrlWriteStart(_)
            | Event::CtrlWriteComplete(_)
            | Event::CtrlRecv(_)
            | Event::FlushStart(_)
            | Event::RailFenced(_)
            | Event::Dropped(_)
            | Event::CommOpen(_)
            | Event::CommClose(_)
            | Event::CallStart(_)
            | Event::ProxyOpStart(_)
            | Event::ProxyStepStart(_)
            | Event::ProxyStepState(_)
            | Event::NetPluginStart(_)
            | Event::SpanComplete(_)
            | Event::KernelChannel(_)
            | Event::OpBegin(_)
            | Event::ProxyOpSteps(_)
            | Event::CallStall(_) => {}
        }
    }
}

impl Counter {
    pub(crate) fn new(registry: &Arc<Registry>) -> Self {
        Self {
            registry: Arc::clone(registry),
            shard: registry.new_shard(),
            open: Default::default(),
            connections: Default::default(),
            rails: FxHashMap::with_capacity_and_hasher(8, Default::default()),
            detours: Detours::default(),
        }
    }

    fn start(&mut self, side: usize, key: Key, now: u64) {
        self.open[side].insert(key, now);
        self.publish_open(side);
    }

    fn complete(&mut self, side: usize, key: Key, outcome: Outcome, now: u64) {
        // A request from before the sink started is counted, but has no duration.
        let Some(request) = self.open[side].remove(key) else {
            return;
        };
        self.publish_open(side);
        if outcome == Outcome::Ok {
            let duration = now.saturating_sub(request.start_ns);
            self.shard
                .observe(Metric::RequestDuration, [side], duration);
            if side == SEND {
                let on_wire = duration.saturating_sub(request.waited_ns);
                self.shard.observe(Metric::Wire, [], on_wire);
            }
        }
    }

    fn publish_open(&self, side: usize) {
        let (shard, open) = (&self.shard, &self.open[side]);
        shard.set(Metric::OpenRequests, [side], open.len() as u64);
        shard.set(Metric::OldestRequest, [side], open.oldest_ns());
    }

    fn count_message(&self, side: usize, path: Path, bytes: u64, outcome: Outcome) {
        let shard = &self.shard;
        if outcome != Outcome::Ok {
            let aborted = usize::from(outcome == Outcome::Aborted);
            return shard.add(Metric::FailedRequests, [side, aborted], 1);
        }
        let path = if path == Path::Eager { EAGER } else { WRITE };
        shard.add(Metric::Messages, [side], 1);
        shard.add(Metric::Bytes, [side], bytes);
        shard.add(Metric::PathMessages, [side, path], 1);
        shard.add(Metric::PathBytes, [side, path], bytes);
        shard.observe(Metric::MessageSize, [side], bytes);
    }

    fn end_wait(&mut self, key: Key, reason: WaitFor, now: u64) -> Option<()> {
        let request = self.open[SEND].get_mut(key)?;
        let waited = now.saturating_sub(request.waiting_since_ns.take()?);
        request.waited_ns += waited;
        match reason {
            WaitFor::BackPressure => self.shard.observe(Metric::BackPressure, [], waited),
            _ => self.shard.observe(Metric::PeerWait, [], waited),
        }
        Some(())
    }

    fn rail(&mut self, id: RailId) -> &mut RailUse {
        self.rails.entry(id).or_insert_with(|| RailUse {
            number: self.registry.number(id),
            writes: 0,
            counted_ns: 0,
        })
    }

    fn carry(&mut self, id: RailId, side: usize, path: usize, bytes: u64) {
        let rail = self.rail(id).number;
        self.shard.add(Metric::RailBytes, [rail, side, path], bytes);
        self.shard.add(Metric::RailTransfers, [rail, side], 1);
    }

    fn change_writes(&mut self, id: RailId, change: i32, now: u64) {
        let rail = self.rail(id);
        let busy = match rail.writes {
            0 => 0,
            _ => now.saturating_sub(rail.counted_ns),
        };
        (rail.writes, rail.counted_ns) = (rail.writes.saturating_add_signed(change), now);
        let number = rail.number;
        self.shard.add(Metric::RailBusy, [number], busy);
    }

    fn connect(&mut self, side: usize, conn: u64) {
        self.connections[side].insert(conn);
        let count = self.connections[side].len();
        self.open[side].reserve(count);
        self.shard.add(Metric::ConnectionsOpened, [side], 1);
        self.shard.set(Metric::Connections, [side], count as u64);
    }

    fn disconnect(&mut self, side: usize, conn: u64) {
        self.connections[side].remove(&conn);
        let count = self.connections[side].len();
        self.shard.set(Metric::Connections, [side], count as u64);
    }
}

fn side(direction: Direction) -> usize {
    if direction == Direction::Recv {
        RECV
    } else {
        SEND
    }
}
