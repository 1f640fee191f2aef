//! Runs the programs of a job's ranks on a model of CPUs, GPUs and a network, and gives the events
//! that the profiler would.
//!
//! Each CPU enqueues ahead of its GPU until it has to wait for a result. Each GPU runs its work in
//! order, and a kernel of NCCL's ends once all its partners have begun theirs.

use std::collections::{HashMap, VecDeque};

use fabtrace_sink::event::*;
use fabtrace_sink::{Event, Record};

pub(crate) const US: u64 = 1000;
pub(crate) const MS: u64 = 1000 * US;
pub(crate) const SECOND: u64 = 1000 * MS;
pub(crate) const NEVER: u64 = u64::MAX / 4;
const EPOCH: u64 = 1_800_000_000 * SECOND;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Call {
    pub(crate) func: Func,
    /// By its rank in the communicator.
    pub(crate) peer: usize,
    pub(crate) count: u64,
    pub(crate) datatype: &'static str,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Work {
    Cpu(u64),
    Gpu(u64),
    /// One kernel, on the communicator with this index.
    Launch(usize, Vec<Call>),
    /// The CPU waits for the GPU.
    Sync,
}

/// What names an operation on all its ranks: communicator, function, number, and a P2p one's ends.
type Key = (usize, Func, u64, Option<(usize, usize)>);

#[derive(Debug, Default)]
pub(crate) struct Machine {
    /// The ranks of each communicator.
    pub(crate) comms: Vec<Vec<usize>>,
    pub(crate) graph: bool,
    /// Whether each rank is on a host of its own.
    pub(crate) network: bool,
    /// The extra time that data takes on its way out of a rank, and on its way in.
    pub(crate) delays: HashMap<usize, (u64, u64)>,
    ranks: Vec<Rank>,
    begun: HashMap<Key, HashMap<usize, u64>>,
}

#[derive(Debug, Default)]
struct Rank {
    program: VecDeque<Work>,
    cpu_ns: u64,
    gpu_ns: u64,
    /// What the GPU has been given, and when.
    queue: VecDeque<(u64, Queued)>,
    counts: HashMap<(usize, Func, Option<usize>), u64>,
    launches: HashMap<usize, u64>,
    ops: u64,
    events: Vec<(u64, Event)>,
}

#[derive(Debug)]
enum Queued {
    Compute(u64),
    Kernel {
        ops: Vec<(Key, OpStart)>,
        begun: bool,
    },
}

impl Machine {
    /// Runs until no rank can go on, and returns the time of the last event.
    pub(crate) fn run(&mut self, programs: Vec<Vec<Work>>) -> u64 {
        let rank = |program: Vec<Work>| Rank {
            program: program.into(),
            ..Rank::default()
        };
        self.ranks = programs.into_iter().map(rank).collect();
        for (comm, members) in self.comms.iter().enumerate() {
            for (rank, &who) in members.iter().enumerate() {
                let open = CommOpen {
                    comm: comm as u64 + 1,
                    rank: rank as i32,
                    ranks: members.len() as u32,
                    ..CommOpen::default()
                };
                self.ranks[who].events.push((0, open.into()));
            }
        }
        while (0..self.ranks.len()).fold(false, |moved, who| self.cpu(who) | self.gpu(who) | moved)
        {
        }
        let times = self
            .ranks
            .iter()
            .flat_map(|rank| &rank.events)
            .map(|&(time, _)| time);
        times.filter(|&time| time < NEVER).max().unwrap()
    }

    /// A rank's records up to `until_ns`, by a clock that is `ahead_ns` ahead.
    pub(crate) fn records(&self, who: usize, until_ns: u64, ahead_ns: u64) -> Vec<Record> {
        let process = Process {
            process: 1 + who as u64,
            pid: 1000 + who as u32,
            rank: who as i32,
            host: format!("node{}", who * usize::from(self.network))
                .as_str()
                .into(),
            ..Process::default()
        };
        let mut events = self.ranks[who].events.clone();
        events.retain(|&(time, _)| time <= until_ns);
        events.sort_by_key(|&(time, _)| time);
        events.push((until_ns, process.into()));
        let zero_ns = EPOCH + ahead_ns;
        let record = |(time_ns, mut event): (u64, Event)| {
            let times = match &mut event {
                Event::OpBegin(e) => vec![&mut e.begin_ns],
                Event::OpComplete(e) => vec![&mut e.end_ns],
                Event::ProxyOpSteps(e) => vec![&mut e.ready_ns, &mut e.done_ns],
                _ => vec![],
            };
            times.into_iter().for_each(|time_ns| *time_ns += zero_ns);
            Record::new(zero_ns + time_ns, 1, event)
        };
        events.into_iter().map(record).collect()
    }

    fn cpu(&mut self, who: usize) -> bool {
        let rank = &mut self.ranks[who];
        let left = rank.program.len();
        while let Some(work) = rank
            .program
            .pop_front_if(|work| *work != Work::Sync || rank.queue.is_empty())
        {
            match work {
                Work::Cpu(time) => rank.cpu_ns += time,
                Work::Sync => rank.cpu_ns = rank.cpu_ns.max(rank.gpu_ns),
                Work::Gpu(time) => rank.queue.push_back((rank.cpu_ns, Queued::Compute(time))),
                Work::Launch(comm, calls) => {
                    let me = self.comms[comm].iter().position(|&m| m == who).unwrap();
                    rank.launch(comm, me, &calls, self.graph);
                }
            }
            if rank.cpu_ns >= NEVER {
                rank.program.clear();
            }
        }
        rank.program.len() < left
    }

    fn gpu(&mut self, who: usize) -> bool {
        let mut moved = false;
        while let Some((given_ns, mut work)) = self.ranks[who].queue.pop_front() {
            let rank = &mut self.ranks[who];
            rank.gpu_ns = rank.gpu_ns.max(given_ns);
            let now = rank.gpu_ns;
            let end_ns = match &mut work {
                _ if now >= NEVER => None,
                Queued::Compute(time) => Some(now + *time),
                Queued::Kernel { ops, begun } => {
                    if !std::mem::replace(begun, true) {
                        moved = true;
                        ops.iter().for_each(|(key, op)| self.begin(who, *key, op));
                    }
                    self.finish(who, ops)
                }
            };
            let Some(end_ns) = end_ns else {
                self.ranks[who].queue.push_front((given_ns, work));
                break;
            };
            (self.ranks[who].gpu_ns, moved) = (end_ns, true);
        }
        moved
    }

    fn begin(&mut self, who: usize, key: Key, op: &OpStart) {
        let rank = &mut self.ranks[who];
        let (op, begin_ns, sign) = (op.op, rank.gpu_ns, Sign::Kernel);
        rank.events
            .push((begin_ns, OpBegin { op, begin_ns, sign }.into()));
        self.begun.entry(key).or_default().insert(who, begin_ns);
    }

    /// Ends a kernel, unless a partner has not begun.
    fn finish(&mut self, who: usize, ops: &[(Key, OpStart)]) -> Option<u64> {
        let partners = |key: &Key| match key.3 {
            Some((from, to)) => 1 + usize::from(from != to),
            None => self.comms[key.0].len(),
        };
        if ops
            .iter()
            .any(|(key, _)| self.begun[key].len() < partners(key))
        {
            return None;
        }
        let (mut end_ns, mut events) = (0, Vec::new());
        for (key, op) in ops {
            let met_ns = *self.begun[key].values().max().unwrap();
            let members = &self.comms[key.0];
            let ring = (0..members.len()).map(|from| (from, (from + 1) % members.len()));
            let hops = key.3.map_or_else(|| ring.collect(), |pair| vec![pair]);
            for (from, to) in hops.into_iter().filter(|(from, to)| from != to) {
                let delay =
                    |rank: usize| self.delays.get(&members[rank]).copied().unwrap_or_default();
                let done_ns = met_ns + 100 * US + op.bytes / 20 + delay(from).0.max(delay(to).1);
                end_ns = end_ns.max(done_ns);
                let steps = |direction, peer: usize, ready_ns, done_ns| {
                    let is_lost = done_ns >= NEVER;
                    let steps = ProxyOpSteps {
                        op: op.op,
                        direction,
                        peer: peer as i32,
                        steps: 1,
                        ready: 1,
                        done: (!is_lost).into(),
                        bytes: op.bytes,
                        ready_ns,
                        done_ns: if is_lost { ready_ns } else { done_ns },
                        outcome: if is_lost {
                            Outcome::Unfinished
                        } else {
                            Outcome::Ok
                        },
                        ..ProxyOpSteps::default()
                    };
                    (steps.done_ns.max(met_ns), Event::from(steps))
                };
                if self.network && members[from] == who {
                    events.push(steps(Direction::Send, to, met_ns, met_ns + 10 * US));
                }
                if self.network && members[to] == who {
                    events.push(steps(Direction::Recv, from, met_ns - 10 * US, done_ns));
                }
            }
        }
        for (_, op) in ops {
            let complete = OpComplete {
                op: op.op,
                end_ns,
                children: 1,
                outcome: Outcome::Ok,
                ..OpComplete::default()
            };
            events.push((end_ns, complete.into()));
        }
        self.ranks[who].events.extend(events);
        Some(end_ns)
    }
}

impl Rank {
    fn launch(&mut self, comm: usize, me: usize, calls: &[Call], graph: bool) {
        let launch = self.launches.entry(comm).or_default();
        *launch += 1;
        self.cpu_ns += 20 * US;
        let mut ops = Vec::new();
        for call in calls {
            let (func, ends) = match call.func {
                Func::Send => (Func::Send, Some((me, call.peer))),
                Func::Recv => (Func::Send, Some((call.peer, me))),
                func => (func, None),
            };
            let count = self
                .counts
                .entry((comm, call.func, ends.map(|_| call.peer)))
                .or_default();
            self.ops += 1;
            self.cpu_ns += US;
            let start = OpStart {
                op: self.ops,
                comm: comm as u64 + 1,
                rank: me as i32,
                func: call.func,
                seq: std::mem::replace(count, *count + 1),
                count: call.count,
                bytes: call.count * 4,
                peer: call.peer as i32,
                graph,
                datatype: call.datatype.into(),
                launch: *launch,
                numbered: true,
                ..OpStart::default()
            };
            self.events.push((self.cpu_ns, start.into()));
            ops.push(((comm, func, start.seq, ends), start));
        }
        self.queue
            .push_back((self.cpu_ns, Queued::Kernel { ops, begun: false }));
    }
}
