//! Engines in a simulated world, with virtual time and a limit on steps.

use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;
use fabtrace_dispatch::{Collector, Emitter, Hub};
use fabtrace_fabric::{Buffer, Location};
use fabtrace_sim::{HostId, Memory, Profile, World};
use fabtrace_sink::Event;
use fabtrace_transport::wire::Handle;
use fabtrace_transport::{Config, Engine, Error, Identity, Key, Label, Post, Request};

pub(crate) const EAGER: usize = 512;
pub(crate) const STRIPE: usize = 1024;
pub(crate) const TIMEOUT: Duration = Duration::from_secs(4);
pub(crate) const STALL: Duration = Duration::from_secs(10);
const STEP_LIMIT: u32 = 200_000;

/// Runs a scenario on each profile with `seeds` seeds, and names the one that fails.
pub(crate) fn each_world(seeds: u64, scenario: impl Fn(&mut Rig)) {
    let seeds = std::env::var("PROTOCOL_SEEDS").map_or(seeds, |seeds| seeds.parse().unwrap());
    for (index, profile) in (0..).zip(Profile::ALL) {
        for seed in 0..seeds {
            scenario(&mut Rig::new(profile, seed * 8 + index));
        }
    }
}

pub(crate) struct Node {
    pub(crate) host: HostId,
    pub(crate) engine: Engine,
    /// Whether its process runs: it is neither stopped nor dead.
    pub(crate) running: bool,
    collector: Collector,
    seen: Vec<Event>,
}

/// One end of a connection.
#[derive(Debug, Clone, Copy)]
pub(crate) struct End {
    pub(crate) node: usize,
    pub(crate) conn: Key,
}

/// Registered memory.
pub(crate) struct Lent {
    pub(crate) memory: Memory,
    pub(crate) key: Key,
}

impl Lent {
    /// The memory, for registering it again.
    pub(crate) fn buffer(&self) -> Buffer {
        buffer(&self.memory)
    }

    pub(crate) fn post(&self, len: usize, tag: i32) -> Post {
        Post {
            address: self.memory.address(),
            len,
            tag,
            registration: Some(self.key),
        }
    }
}

fn buffer(memory: &Memory) -> Buffer {
    // SAFETY: a rig has one world and one thread, and tests give buffers only to its engines.
    unsafe { memory.buffer() }
}

pub(crate) type Ticket = (usize, Request);

pub(crate) struct Rig {
    pub(crate) nodes: Vec<Node>,
    pub(crate) world: World,
    pub(crate) profile: Profile,
    pub(crate) rng: fastrand::Rng,
    pub(crate) now: Duration,
    /// The settings of the nodes that are made from now on. Every other seed has failover.
    pub(crate) failover: bool,
    pub(crate) timeout: Duration,
    seed: u64,
    steps: u32,
}

impl Rig {
    pub(crate) fn new(profile: Profile, seed: u64) -> Self {
        let (world, rng) = (World::new(profile, seed), fastrand::Rng::with_seed(!seed));
        Self {
            nodes: Vec::new(),
            world,
            profile,
            rng,
            now: Duration::ZERO,
            failover: seed / 8 % 2 == 1,
            timeout: TIMEOUT,
            seed,
            steps: 0,
        }
    }

    pub(crate) fn node(&mut self, rails: u8, eager_max: Option<usize>) -> usize {
        let (host, fabric, lifelines) = self.world.host(rails);
        let (hub, collector, index) = (Hub::new(), Collector::default(), self.nodes.len());
        hub.attach("test", Arc::new(collector.clone()));
        let name = format!("host{index}");
        let config = Config {
            identity: Identity {
                process: 1000 + index as u64,
                pid: 100 + index as u32,
                rank: -1,
                dev: 7,
                host: name.as_str().into(),
            },
            // Nearly all ones: every generation and id starts close to its wrap.
            seed: !(1 << (index % 64)) ^ (index as u64 / 64) << 20,
            eager_max,
            min_stripe: STRIPE,
            timeout: self.timeout,
            failover: self.failover,
            stall_after: STALL,
            cache_regions: true,
            flush: true,
            first_ordinal: (1 << 40) - 5,
        };
        let mut engine = Engine::new(config, fabric, lifelines, Emitter::new(&hub));
        engine.tick(self.now, false);
        self.nodes.push(Node {
            host,
            engine,
            running: true,
            collector,
            seen: Vec::new(),
        });
        index
    }

    /// Two new nodes and a connection from the first to the second.
    pub(crate) fn pair(&mut self, rails: u8) -> (End, End) {
        let (from, to) = (self.node(rails, Some(EAGER)), self.node(rails, Some(EAGER)));
        self.connect(from, to)
    }

    pub(crate) fn engine(&mut self, node: usize) -> &mut Engine {
        &mut self.nodes[node].engine
    }

    pub(crate) fn connect(&mut self, from: usize, to: usize) -> (End, End) {
        self.connect_all(&[(from, to)])[0]
    }

    /// Makes several connections at once, interleaved as NCCL does.
    pub(crate) fn connect_all(&mut self, ways: &[(usize, usize)]) -> Vec<(End, End)> {
        let listen = |&(_, to): &(usize, usize)| {
            let (listener, handle) = self.engine(to).listen().unwrap();
            (
                listener,
                Handle::parse(&handle.encode()).unwrap(),
                None,
                None,
            )
        };
        let mut pending: Vec<_> = ways.iter().map(listen).collect();
        while pending
            .iter()
            .any(|(_, _, sender, receiver)| sender.is_none() || receiver.is_none())
        {
            for (&(from, to), (listener, handle, sender, receiver)) in ways.iter().zip(&mut pending)
            {
                if sender.is_none() {
                    *sender = self
                        .engine(from)
                        .connect(handle)
                        .unwrap()
                        .map(|conn| End { node: from, conn });
                }
                if receiver.is_none() {
                    *receiver = self
                        .engine(to)
                        .accept(*listener)
                        .unwrap()
                        .map(|conn| End { node: to, conn });
                    if receiver.is_some() {
                        self.engine(to).close_listener(*listener).unwrap();
                    }
                }
            }
            self.count_step();
        }
        pending
            .into_iter()
            .map(|(_, _, sender, receiver)| (sender.unwrap(), receiver.unwrap()))
            .collect()
    }

    pub(crate) fn lend(&mut self, end: End, len: usize, location: Location) -> Lent {
        let memory = self.world.allocate(len, location);
        Lent {
            key: self
                .engine(end.node)
                .register(end.conn, buffer(&memory), None)
                .unwrap(),
            memory,
        }
    }

    pub(crate) fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.rng.fill(&mut bytes);
        bytes
    }

    pub(crate) fn try_send(&mut self, end: End, post: Post) -> Result<Option<Ticket>, Error> {
        let request = self
            .engine(end.node)
            .send(end.conn, &post, |_, _| Label { op: 9, cookie: 0 })?;
        Ok(request.map(|request| (end.node, request)))
    }

    pub(crate) fn try_recv(
        &mut self,
        end: End,
        posts: &[Post],
        optional: bool,
    ) -> Result<Option<Ticket>, Error> {
        let request = self
            .engine(end.node)
            .recv(end.conn, posts, optional, |_, _, _| Label {
                op: 9,
                cookie: 0,
            })?;
        Ok(request.map(|request| (end.node, request)))
    }

    /// Sends random bytes from new host memory.
    pub(crate) fn send(&mut self, end: End, len: usize) -> (Ticket, Lent) {
        let lent = self.lend(end, len, Location::Host);
        lent.memory.write(&self.bytes(len));
        (
            self.try_send(end, lent.post(len, 0)).unwrap().unwrap(),
            lent,
        )
    }

    /// Receives into new host memory.
    pub(crate) fn recv(&mut self, end: End, len: usize) -> (Ticket, Lent) {
        let lent = self.lend(end, len, Location::Host);
        (
            self.try_recv(end, &[lent.post(len, 0)], false)
                .unwrap()
                .unwrap(),
            lent,
        )
    }

    pub(crate) fn test(&mut self, (node, request): Ticket) -> Result<Option<Vec<usize>>, Error> {
        let mut finished = ArrayVec::new();
        let done = self.engine(node).test(request, &mut finished)?;
        Ok(done.then(|| finished.iter().map(|buffer| buffer.size).collect()))
    }

    pub(crate) fn wait(&mut self, ticket: Ticket) -> Result<Vec<usize>, Error> {
        loop {
            match self.test(ticket)? {
                Some(sizes) => return Ok(sizes),
                None => self.pass(Duration::from_millis(2)),
            }
        }
    }

    /// Sends one message and checks it.
    pub(crate) fn exchange(&mut self, (sender, receiver): (End, End), len: usize) {
        let ((recv, target), (send, source)) = (self.recv(receiver, len), self.send(sender, len));
        assert_eq!(self.wait(recv), Ok(vec![len]));
        assert_eq!(self.wait(send), Ok(vec![len]));
        assert!(target.memory.read() == source.memory.read());
    }

    /// Lets time pass, with a tick of every running node.
    pub(crate) fn pass(&mut self, time: Duration) {
        self.count_step();
        self.now += time;
        for node in self.nodes.iter_mut().filter(|node| node.running) {
            node.engine.tick(self.now, true);
        }
    }

    pub(crate) fn idle(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.pass(time / 200);
        }
    }

    /// Turns a livelock into a failure.
    pub(crate) fn count_step(&mut self) {
        self.steps += 1;
        assert!(
            self.steps < STEP_LIMIT,
            "no progress: {:?}",
            self.nodes.iter().map(|n| &n.engine).collect::<Vec<_>>()
        );
    }

    /// Closes an end as the plugin does.
    pub(crate) fn close(&mut self, end: End) {
        self.await_quiet(end, None);
        self.engine(end.node).close(end.conn).unwrap();
    }

    /// Withdraws memory, and gives the fabric and the peer a while to let go of it.
    pub(crate) fn await_quiet(&mut self, end: End, registration: Option<Key>) {
        let engine = self.engine(end.node);
        if engine.withdraw(end.conn, registration).unwrap() {
            let deadline = self.now + Duration::from_millis(750);
            while self.now < deadline && !self.engine(end.node).is_quiet(end.conn) {
                self.pass(Duration::from_millis(2));
            }
        }
    }

    pub(crate) fn kill(&mut self, node: usize) {
        self.nodes[node].running = false;
        self.world.kill(self.nodes[node].host);
    }

    pub(crate) fn events(&mut self, node: usize) -> &[Event] {
        let node = &mut self.nodes[node];
        node.seen
            .extend(node.collector.take().into_iter().map(|record| record.event));
        &node.seen
    }

    /// Closes all that is left on the running nodes, and checks that it all ends properly.
    pub(crate) fn finish(&mut self) {
        let running: Vec<_> = (0..self.nodes.len())
            .filter(|&node| self.nodes[node].running)
            .collect();
        running
            .iter()
            .for_each(|&node| self.engine(node).close_all());
        while !running
            .iter()
            .all(|&node| self.nodes[node].engine.is_finished())
        {
            self.pass(Duration::from_millis(10));
        }
        running
            .iter()
            .for_each(|&node| crate::story::check(self.events(node)));
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("on {} with seed {}", self.profile.name, self.seed);
            for node in 0..self.nodes.len() {
                let is_of_rail = |event: &&Event| format!("{event:?}").starts_with("Rail");
                let events = self.events(node).iter().filter(is_of_rail);
                events.for_each(|event| eprintln!("node {node}: {event:?}"));
            }
        }
    }
}
