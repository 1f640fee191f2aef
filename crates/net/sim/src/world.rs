//! The simulated network, and the faults that a test can inject.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fabtrace_fabric::{
    Access, Buffer, Completion, Fabric, Lifelines, Location, Loss, MAX_RAILS, Packet, Token,
};

use crate::fabric::SimFabric;
use crate::flight::Flight;
use crate::lifelines::{SimLifelines, Streams};
use crate::memory::{Heap, Memory};
use crate::profile::Profile;

/// One process in a world.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostId(pub(crate) usize);

/// The directions in which a host's rail moves nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Cut {
    /// It works.
    #[default]
    None,
    /// Nothing leaves.
    Outbound,
    /// Nothing arrives.
    Inbound,
    /// Nothing leaves or arrives.
    Both,
}

#[derive(Debug, Default)]
pub(crate) struct Host {
    pub(crate) completions: Vec<Completion>,
    /// Its process has ended, or its host is off the network.
    pub(crate) gone: bool,
    pub(crate) cut: [Cut; MAX_RAILS],
    pub(crate) fail_next: bool,
    pub(crate) polls: u64,
}

/// One of the endpoints that a rail of a port has had.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Endpoint {
    pub(crate) port: usize,
    pub(crate) renewals: u32,
}

/// Ports are numbered across the world.
#[derive(Debug)]
pub(crate) struct Port {
    pub(crate) host: HostId,
    pub(crate) open: bool,
    pub(crate) posted: [VecDeque<(Token, Packet)>; MAX_RAILS],
    pub(crate) renewals: [u32; MAX_RAILS],
    /// The rails whose endpoint could not be renewed.
    pub(crate) vacant: [bool; MAX_RAILS],
    /// By rail and endpoint: how many polls the peer's host had made when it was added.
    pub(crate) peers: BTreeMap<(u8, Endpoint), u64>,
}

#[derive(Debug)]
pub(crate) struct Region {
    pub(crate) host: HostId,
    pub(crate) buffer: Buffer,
    pub(crate) access: Access,
}

pub(crate) type Tamper = Box<dyn FnMut(&mut Vec<u8>) + Send>;

pub(crate) struct State {
    pub(crate) profile: Profile,
    pub(crate) rng: fastrand::Rng,
    /// How likely it is that a post is refused, and that something moves in a poll.
    pub(crate) refusal_chance: f32,
    pub(crate) move_chance: f32,
    /// Whether writes land, and land again, while their target does not poll. A card may do that
    /// even where its provider does not promise it.
    pub(crate) cards_write: bool,
    pub(crate) hosts: Vec<Host>,
    pub(crate) ports: Vec<Port>,
    pub(crate) regions: BTreeMap<u32, Region>,
    pub(crate) regions_made: u32,
    pub(crate) flights: Vec<Flight>,
    pub(crate) streams: Streams,
    pub(crate) heap: Heap,
    pub(crate) tamper: Option<Tamper>,
    /// Whether each rail carries lifelines, which then fail with it.
    pub(crate) lifelines_on_rails: bool,
    pub(crate) packets_sent: u64,
    pub(crate) flushes: [u64; MAX_RAILS],
}

/// A network of simulated processes. Its seed decides every reordering, delay and refusal.
#[derive(Clone)]
pub struct World(Arc<Mutex<State>>);

impl World {
    /// An empty world.
    pub fn new(profile: Profile, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self(Arc::new(Mutex::new(State {
            profile,
            refusal_chance: [0.0, 0.1, 0.5][rng.usize(..3)],
            move_chance: [0.15, 0.5, 0.95][rng.usize(..3)],
            cards_write: !profile.completes_early && rng.bool(),
            rng,
            hosts: Vec::new(),
            ports: Vec::new(),
            regions: BTreeMap::new(),
            regions_made: 0,
            flights: Vec::new(),
            streams: Streams::default(),
            heap: Heap::default(),
            tamper: None,
            lifelines_on_rails: false,
            packets_sent: 0,
            flushes: [0; _],
        })))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a process with a device of `rails` rails.
    pub fn host(&self, rails: u8) -> (HostId, Box<dyn Fabric>, Box<dyn Lifelines>) {
        let hosts = &mut self.state().hosts;
        let host = HostId(hosts.len());
        hosts.push(Host::default());
        let fabric = SimFabric {
            world: self.clone(),
            host,
            rails,
        };
        (
            host,
            Box::new(fabric),
            Box::new(SimLifelines {
                world: self.clone(),
                host,
                rails,
            }),
        )
    }

    /// Allocates zeroed memory. GPU memory gets an address at which the CPU would fault.
    pub fn allocate(&self, len: usize, location: Location) -> Memory {
        Memory::new(self, len, location)
    }

    /// Ends a process. Its kernel closes its sockets, and what had left it still arrives.
    pub fn kill(&self, host: HostId) {
        self.state().remove(host, &Loss::Closed);
    }

    /// Takes a host off the network, and lets its peers' sockets time out.
    pub fn vanish(&self, host: HostId) {
        let mut state = self.state();
        state.hosts[host.0].cut = [Cut::Both; _];
        state.remove(host, &Loss::Unreachable("timed out".to_owned()));
    }

    /// Stops or resumes the traffic of one host's rail. Nobody is told, and nothing is lost: what
    /// was under way arrives when the rail works again, however late.
    pub fn cut_rail(&self, host: HostId, rail: u8, cut: Cut) {
        self.state().hosts[host.0].cut[usize::from(rail)] = cut;
    }

    /// Breaks the connections of one host's rail. What is under way fails if it has not completed,
    /// and either way it may be lost, or arrive in part or whole.
    pub fn reset_rail(&self, host: HostId, rail: u8) {
        self.state().reset_rail(host, rail);
    }

    /// Has lifelines run over the rails, as on tcp. Call it before a host is used.
    pub fn put_lifelines_on_rails(&self) {
        self.state().lifelines_on_rails = true;
    }

    /// Has a host's next send or RDMA operation complete with an error.
    pub fn fail_next(&self, host: HostId) {
        self.state().hosts[host.0].fail_next = true;
    }

    /// Lets `tamper` change each packet from now on. The world then forgives what a confused engine
    /// does to the network, but still not what it does to memory.
    pub fn tamper(&self, tamper: impl FnMut(&mut Vec<u8>) + Send + 'static) {
        self.state().tamper = Some(Box::new(tamper));
    }

    /// How many packets have been sent.
    pub fn packets_sent(&self) -> u64 {
        self.state().packets_sent
    }

    /// How many flush reads each rail has carried.
    pub fn flushes(&self) -> [u64; MAX_RAILS] {
        self.state().flushes
    }

    /// How many of the application's buffers are registered.
    pub fn regions(&self) -> usize {
        self.state().regions.len()
    }
}

/// Whether anything gets from one host to another on a rail.
pub(crate) fn passes(hosts: &[Host], from: HostId, to: HostId, rail: u8) -> bool {
    let cut = |host: HostId| hosts.get(host.0).map(|host| host.cut[usize::from(rail)]);
    !matches!(cut(from), Some(Cut::Outbound | Cut::Both))
        && !matches!(cut(to), Some(Cut::Inbound | Cut::Both))
}

impl State {
    /// The endpoint that a rail of a port has now, if it has one.
    pub(crate) fn endpoint(&self, port: usize, rail: u8) -> Option<Endpoint> {
        let (own, rail) = (&self.ports[port], usize::from(rail));
        let renewals = own.renewals[rail];
        (own.open && !own.vacant[rail]).then_some(Endpoint { port, renewals })
    }

    pub(crate) fn remove(&mut self, host: HostId, loss: &Loss) {
        self.hosts[host.0].gone = true;
        self.streams.lose_all(host, loss);
        for port in 0..self.ports.len() {
            if self.ports[port].host == host {
                self.close_port(port);
            }
        }
    }
}

impl std::fmt::Debug for World {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("World")
            .field(&self.state().profile.name)
            .finish()
    }
}
