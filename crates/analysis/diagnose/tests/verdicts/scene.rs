//! Generated jobs: the events that NCCL and the plugin would give, put through the real recorder.

use std::collections::BTreeMap;

use fabtrace_records::{Liveness, Recording};
use fabtrace_sink::event::*;
use fabtrace_sink::{Event, Record};

pub(crate) const MS: u64 = 1_000_000;
pub(crate) const SECOND: u64 = 1000 * MS;
/// The delay of a segment that is lost.
pub(crate) const NEVER: u64 = u64::MAX;
const TRANSIT: u64 = MS / 10;
const SEGMENT: u64 = 128 << 10;

/// A communicator whose ranks form a ring.
#[derive(Debug, Clone)]
pub(crate) struct Comm {
    pub(crate) id: u64,
    /// The process of each rank.
    pub(crate) members: Vec<usize>,
    /// Whether its ranks talk through the plugin, and not over NVLink.
    pub(crate) net: bool,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Rank {
    pub(crate) process: Process,
    pub(crate) now: u64,
    /// How far its clock is ahead.
    pub(crate) offset: u64,
    pub(crate) liveness: Liveness,
    pub(crate) events: Vec<(u64, Event)>,
    seqs: BTreeMap<(u64, usize, Func), u64>,
    messages: BTreeMap<(u64, Direction), u64>,
    ops: u64,
}

#[derive(Debug, Clone)]
pub(crate) struct Scene {
    pub(crate) ranks: Vec<Rank>,
    pub(crate) profiler: bool,
    pub(crate) graph: bool,
    pub(crate) rails: u8,
    /// The extra time that a segment takes, by sender, receiver and rail.
    pub(crate) delays: BTreeMap<(usize, usize, u8), u64>,
    pub(crate) next_id: u64,
    /// The halves of messages that have not moved, by connection and message.
    pub(crate) sends: BTreeMap<(u64, u64), Half>,
    pub(crate) recvs: BTreeMap<(u64, u64), Half>,
}

/// The process that has posted a send or a receive, and its operation.
type Half = (usize, u64);

impl Comm {
    /// The connection from this rank to the next.
    pub(crate) fn conn(&self, rank: usize) -> u64 {
        self.id << 16 | (rank % self.members.len()) as u64
    }
}

impl Rank {
    pub(crate) fn emit(&mut self, event: impl Into<Event>) {
        self.events.push((self.now, event.into()));
    }

    fn next_message(&mut self, conn: u64, direction: Direction) -> u64 {
        let count = self.messages.entry((conn, direction)).or_default();
        std::mem::replace(count, *count + 1)
    }
}

impl Scene {
    /// Job number `job`, which starts an hour after the one before. Each host has `per_host` ranks.
    pub(crate) fn new(job: u64, ranks: usize, per_host: usize) -> Self {
        let rank = |rank: usize| Rank {
            process: Process {
                process: job << 32 | rank as u64,
                pid: 1000 + rank as u32,
                rank: rank as i32,
                host: format!("node{}", rank / per_host).as_str().into(),
                ..Process::default()
            },
            now: (1_800_000_000 + 3600 * job) * SECOND,
            liveness: Liveness::Running,
            ..Rank::default()
        };
        Self {
            ranks: (0..ranks).map(rank).collect(),
            profiler: true,
            graph: false,
            rails: 2,
            delays: BTreeMap::new(),
            next_id: job << 32,
            sends: BTreeMap::new(),
            recvs: BTreeMap::new(),
        }
    }

    pub(crate) fn comm(&mut self, name: &str, members: Vec<usize>, net: bool) -> Comm {
        self.next_id += 1;
        let id = self.next_id;
        let comm = Comm { id, members, net };
        for (rank, &who) in comm.members.iter().enumerate() {
            if self.profiler {
                self.ranks[who].emit(CommOpen {
                    gpu: "GPU-1".into(),
                    comm: id,
                    rank: rank as i32,
                    ranks: comm.members.len() as u32,
                    nodes: 1,
                    name: name.into(),
                });
            }
            if net {
                self.connect(
                    comm.conn(rank),
                    who,
                    comm.members[(rank + 1) % comm.members.len()],
                );
            }
        }
        comm
    }

    fn connect(&mut self, conn: u64, from: usize, to: usize) {
        for (who, peer, direction) in [(from, to, Direction::Send), (to, from, Direction::Recv)] {
            let peer = self.ranks[peer].process;
            self.ranks[who].emit(ConnOpen {
                conn,
                direction,
                rails: self.rails,
                peer_process: peer.process,
                peer_pid: peer.pid,
                peer_rank: peer.rank,
                peer_host: peer.host,
                ..ConnOpen::default()
            });
        }
    }

    /// A rank enqueues a collective, and its proxy posts the receive.
    pub(crate) fn enqueue(&mut self, comm: &Comm, rank: usize, func: Func, count: u64) -> OpStart {
        let this = &mut self.ranks[comm.members[rank]];
        this.now += 1000;
        this.ops += 1;
        let seq = this.seqs.entry((comm.id, rank, func)).or_default();
        let start = OpStart {
            op: if self.profiler { this.ops } else { 0 },
            comm: comm.id,
            rank: rank as i32,
            func,
            seq: std::mem::replace(seq, *seq + u64::from(!self.graph)),
            count,
            bytes: count * 4,
            graph: self.graph,
            datatype: "ncclFloat32".into(),
            algorithm: "RING".into(),
            ..OpStart::default()
        };
        if self.profiler {
            this.emit(start);
        }
        if comm.net {
            let conn = comm.conn(rank + comm.members.len() - 1);
            let (msg, op, bytes) = (
                this.next_message(conn, Direction::Recv),
                start.op,
                2 * SEGMENT,
            );
            this.emit(RecvStart {
                conn,
                msg,
                op,
                bytes,
            });
            self.recvs.insert((conn, msg), (comm.members[rank], op));
        } else if self.profiler {
            self.complete(comm, start, 0);
        }
        start
    }

    /// Moves every message whose two halves are posted.
    fn flow(&mut self) {
        let matched: Vec<_> = self
            .sends
            .extract_if(.., |key, _| self.recvs.contains_key(key))
            .collect();
        for ((conn, msg), (from, op)) in matched {
            let (to, their_op) = self.recvs.remove(&(conn, msg)).expect("it is matched");
            if [from, to]
                .iter()
                .any(|&who| self.ranks[who].liveness != Liveness::Running)
            {
                continue;
            }
            let (dev, bytes, path, outcome) = (0, SEGMENT, Path::Write, Outcome::Ok);
            let left = self.ranks[from].now.max(self.ranks[to].now);
            let mut emit =
                |who: usize, time, event: Event| self.ranks[who].events.push((time, event));
            let delay = |rail| self.delays.get(&(from, to, rail)).copied().unwrap_or(0);
            emit(
                from,
                left,
                WaitComplete {
                    conn,
                    msg,
                    op,
                    reason: WaitFor::Control,
                }
                .into(),
            );
            for rail in 0..self.rails {
                emit(
                    from,
                    left,
                    WriteSegmentStart {
                        conn,
                        msg,
                        op,
                        dev,
                        rail,
                        bytes,
                    }
                    .into(),
                );
                emit(
                    from,
                    left,
                    WriteSegmentComplete {
                        conn,
                        msg,
                        op,
                        dev,
                        rail,
                        bytes,
                        outcome,
                    }
                    .into(),
                );
                if delay(rail) != NEVER {
                    let landed = RecvSegmentComplete {
                        conn,
                        msg,
                        op: their_op,
                        dev,
                        rail,
                        bytes,
                    };
                    emit(to, left + TRANSIT + delay(rail), landed.into());
                }
            }
            let bytes = u64::from(self.rails) * bytes;
            let slowest = (0..self.rails).map(delay).fold(0, u64::max);
            emit(
                from,
                left,
                SendComplete {
                    conn,
                    msg,
                    op,
                    bytes,
                    path,
                    outcome,
                }
                .into(),
            );
            if slowest != NEVER {
                let received = RecvComplete {
                    conn,
                    msg,
                    op: their_op,
                    bytes,
                    path,
                    outcome,
                };
                emit(to, left + TRANSIT + slowest, received.into());
            }
        }
    }

    fn complete(&mut self, comm: &Comm, start: OpStart, children: u32) {
        let this = &mut self.ranks[comm.members[start.rank as usize]];
        this.emit(OpComplete {
            op: start.op,
            comm: start.comm,
            rank: start.rank,
            func: start.func,
            seq: start.seq,
            end_ns: this.now + this.offset,
            children,
            outcome: Outcome::Ok,
            ..OpComplete::default()
        });
    }

    /// A rank enqueues a collective and its kernel runs and sends.
    pub(crate) fn post(&mut self, comm: &Comm, rank: usize, func: Func, count: u64) -> OpStart {
        let start = self.enqueue(comm, rank, func, count);
        if comm.net {
            let (who, conn) = (comm.members[rank], comm.conn(rank));
            let this = &mut self.ranks[who];
            let (msg, op, bytes) = (
                this.next_message(conn, Direction::Send),
                start.op,
                2 * SEGMENT,
            );
            this.emit(SendStart {
                conn,
                msg,
                op,
                bytes,
            });
            this.emit(WaitStart {
                conn,
                msg,
                op,
                reason: WaitFor::Control,
            });
            self.sends.insert((conn, msg), (who, op));
        }
        start
    }

    /// All ranks run a collective to its end.
    pub(crate) fn collective(&mut self, comm: &Comm, func: Func, count: u64) {
        let size = comm.members.len();
        let posted: Vec<OpStart> = (0..size)
            .map(|rank| self.post(comm, rank, func, count))
            .collect();
        let last = comm.members.iter().map(|&who| self.ranks[who].now).max();
        let met = last.expect("it has ranks");
        comm.members
            .iter()
            .for_each(|&who| self.ranks[who].now = met);
        self.flow();
        let took = TRANSIT + self.delays.values().max().unwrap_or(&0);
        for (&who, posted) in comm.members.iter().zip(posted) {
            self.ranks[who].now = met + took;
            if comm.net && self.profiler {
                self.complete(comm, posted, 2);
            }
        }
    }

    /// Time passes for the ranks that run.
    pub(crate) fn pass(&mut self, time: u64) {
        self.flow();
        let running = self
            .ranks
            .iter_mut()
            .filter(|r| r.liveness == Liveness::Running);
        running.for_each(|rank| rank.now += time);
    }

    pub(crate) fn kill_all(&mut self) {
        self.ranks
            .iter_mut()
            .for_each(|rank| rank.liveness = Liveness::Dead);
    }

    /// A copy of one process's record, taken now.
    pub(crate) fn recording(&self, who: usize, taken: u64) -> Recording {
        let rank = &self.ranks[who];
        let mut events = rank.events.clone();
        events.sort_by_key(|&(time, _)| time);
        events.push((rank.now, rank.process.into()));
        let mut recording =
            Recording::from_records(events.into_iter().map(|(time, event)| Record {
                time_ns: time + rank.offset,
                source: 0,
                event,
            }));
        recording.moment.liveness = rank.liveness;
        if rank.liveness != Liveness::Running {
            recording.moment.taken_wall_ns = taken + rank.offset;
        }
        recording
    }

    /// Writes dumps of these processes.
    pub(crate) fn save(&self, dir: &std::path::Path, whose: impl IntoIterator<Item = usize>) {
        let taken = self.ranks.iter().map(|rank| rank.now).max().unwrap_or(0);
        for who in whose {
            let Rank { process, now, .. } = self.ranks[who];
            let path = dir.join(format!("{:x}-{now}.ftrec", process.process));
            self.recording(who, taken)
                .save(&path)
                .expect("the folder is writable");
        }
    }
}
