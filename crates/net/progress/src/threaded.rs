//! Fabrics of one rail each, as one [`Fabric`].

use std::fmt;
use std::ops::Range;

use arrayvec::ArrayVec;
use fabtrace_dispatch::clock;
use fabtrace_fabric::{
    Access, Address, Buffer, Caps, Completion, DmaBuf, Error, Fabric, FirstRail, MAX_RAILS, Packet,
    PeerId, PortId, Refusal, RegionId, Remote, Route, Token, Way, Write,
};
use rustc_hash::FxHashMap;

use crate::rail::Order;
use crate::worker::Worker;

/// How often `poll` looks after rails whose threads are not running. Each look at one is a system
/// call, which small messages would feel if every poll made it.
const STAND_IN_EVERY_NS: u64 = 50_000;
/// The same while no write is expected, when those rails have only their sockets to see to.
const AT_REST_EVERY_NS: u64 = 1_000_000;

/// A fabric with a thread for each rail but the first.
///
/// Ports and regions go by the names that the first rail gives them. Its packets serve every rail,
/// so the fabrics must need no registration for them. On a later rail each packet takes a lock.
pub struct Threaded {
    first: Box<dyn Fabric>,
    others: ArrayVec<Other, { MAX_RAILS - 1 }>,
    first_rail: FirstRail,
    stood_in_ns: u64,
    /// One of the two intervals above.
    pause_ns: u64,
    /// Completions that came out where there was no way to return them.
    unreported: Vec<Completion>,
}

/// A later rail, with its own names for the first one's ports and regions.
struct Other {
    worker: Worker,
    ports: FxHashMap<u32, PortId>,
    regions: FxHashMap<u32, Region>,
}

struct Region {
    id: RegionId,
    start: usize,
    /// How peers name `start`, kept here so that a control message takes no lock.
    remote: Remote,
}

impl Other {
    fn port(&self, port: PortId) -> Result<PortId, Error> {
        let known = self.ports.get(&port.0).copied();
        known.ok_or_else(|| misuse("the endpoint is closed"))
    }

    fn route(&self, route: Route) -> Result<Route, Error> {
        Ok(alone(self.port(route.port)?, route))
    }

    fn open_port(&mut self, port: PortId) -> Result<(), Error> {
        let own = self.worker.lock().fabric.open_port()?;
        self.ports.insert(port.0, own);
        Ok(())
    }

    fn register(
        &mut self,
        region: RegionId,
        buffer: Buffer,
        access: Access,
        dmabuf: Option<DmaBuf>,
    ) -> Result<(), Error> {
        let fabric = &mut self.worker.lock().fabric;
        let (id, start) = (fabric.register(buffer, access, dmabuf)?, buffer.address());
        let remote = match access {
            Access::Target => fabric.prepare_target(id, 0, start),
            Access::Source => Remote::default(),
        };
        self.regions.insert(region.0, Region { id, start, remote });
        Ok(())
    }
}

/// A route as its rail's own fabric names it, in which the port is `port`.
fn alone(port: PortId, route: Route) -> Route {
    Route {
        port,
        rail: 0,
        peer: route.peer,
    }
}

#[cold]
fn misuse(why: &str) -> Error {
    Error::new("using a rail with a progress thread", why)
}

impl Threaded {
    /// Joins fabrics that are alike and have one rail each, and starts the threads, parked.
    ///
    /// # Panics
    ///
    /// Unless there are one to [`MAX_RAILS`] of them.
    pub fn new(rails: Vec<Box<dyn Fabric>>, first_rail: FirstRail) -> Result<Self, Error> {
        let mut rails = rails.into_iter();
        let first = rails.next().expect("a device has a rail");
        let other = |(index, fabric)| {
            Ok(Other {
                worker: Worker::start(fabric, index)?,
                ports: FxHashMap::default(),
                regions: FxHashMap::default(),
            })
        };
        Ok(Self {
            first,
            others: (1..).zip(rails).map(other).collect::<Result<_, _>>()?,
            first_rail,
            stood_in_ns: 0,
            pause_ns: AT_REST_EVERY_NS,
            unreported: Vec::new(),
        })
    }

    /// None for the first rail, and for one that does not exist, which the first then refuses.
    #[inline]
    fn other(&self, rail: u8) -> Option<&Other> {
        self.others.get(usize::from(rail).checked_sub(1)?)
    }

    #[inline]
    fn other_mut(&mut self, rail: u8) -> Option<&mut Other> {
        self.others.get_mut(usize::from(rail).checked_sub(1)?)
    }

    /// Posts a packet under a later rail's lock. `post` is given that rail's name for the port.
    #[cold]
    fn post_aside(
        &mut self,
        port: PortId,
        rail: u8,
        packet: Packet,
        post: impl FnOnce(&mut dyn Fabric, PortId, Packet) -> Result<(), (Refusal, Packet)>,
    ) -> Result<(), (Refusal, Packet)> {
        self.pause_ns = STAND_IN_EVERY_NS;
        let other = self
            .other(rail)
            .ok_or_else(|| misuse("there is no such rail"));
        match other.and_then(|other| Ok((&other.worker, other.port(port)?))) {
            Ok((worker, port)) => {
                let posted = post(&mut *worker.lock().fabric, port, packet);
                worker.wake();
                posted
            }
            Err(error) => Err((error.into(), packet)),
        }
    }

    fn workers(&mut self) -> impl Iterator<Item = &mut Worker> {
        self.others.iter_mut().map(|other| &mut other.worker)
    }
}

impl fmt::Debug for Threaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Threaded").field(&self.caps()).finish()
    }
}

impl Fabric for Threaded {
    fn caps(&self) -> Caps {
        Caps {
            rails: 1 + self.others.len() as u8,
            first_rail: self.first_rail,
            ..self.first.caps()
        }
    }

    fn open_port(&mut self) -> Result<PortId, Error> {
        let port = self.first.open_port()?;
        let opened = (self.others.iter_mut()).try_for_each(|other| other.open_port(port));
        if opened.is_err() {
            // Closing may bring out other ports' completions, which must reach the next poll.
            let mut ended = std::mem::take(&mut self.unreported);
            self.close_port(port, &mut ended);
            self.unreported = ended;
        }
        opened.map(|()| port)
    }

    fn close_port(&mut self, port: PortId, out: &mut Vec<Completion>) {
        out.append(&mut self.unreported);
        self.first.close_port(port, out);
        for other in &mut self.others {
            if let Some(own) = other.ports.remove(&port.0) {
                other.worker.lock().close_port(own, out);
                other.worker.collect(out);
            }
        }
    }

    fn renew_endpoint(
        &mut self,
        port: PortId,
        rail: u8,
        out: &mut Vec<Completion>,
    ) -> Result<(), Error> {
        out.append(&mut self.unreported);
        let Some(other) = self.other_mut(rail) else {
            return self.first.renew_endpoint(port, rail, out);
        };
        let renewed = other.worker.lock().renew(other.port(port)?, out);
        other.worker.collect(out);
        renewed
    }

    fn address(&self, port: PortId, rail: u8) -> Address {
        match self.other(rail) {
            Some(other) => other.worker.lock().fabric.address(other.ports[&port.0], 0),
            None => self.first.address(port, rail),
        }
    }

    fn add_peer(&mut self, port: PortId, rail: u8, address: &[u8]) -> Result<PeerId, Error> {
        match self.other(rail) {
            Some(other) => (other.worker.lock().fabric).add_peer(other.port(port)?, 0, address),
            None => self.first.add_peer(port, rail, address),
        }
    }

    fn remove_peer(&mut self, route: Route) {
        let Some(other) = self.other(route.rail) else {
            return self.first.remove_peer(route);
        };
        if let Ok(route) = other.route(route) {
            other.worker.lock().fabric.remove_peer(route);
        }
    }

    fn way(&self, route: Route) -> Option<Way> {
        match self.other(route.rail) {
            Some(other) => other.worker.lock().fabric.way(other.route(route).ok()?),
            None => self.first.way(route),
        }
    }

    fn packets(&mut self, count: usize, size: usize) -> Result<Vec<Packet>, Error> {
        self.first.packets(count, size)
    }

    fn register(
        &mut self,
        buffer: Buffer,
        access: Access,
        dmabuf: Option<DmaBuf>,
    ) -> Result<RegionId, Error> {
        let region = self.first.register(buffer, access, dmabuf)?;
        (self.others.iter_mut())
            .try_for_each(|other| other.register(region, buffer, access, dmabuf))
            .inspect_err(|_| self.deregister(region))?;
        Ok(region)
    }

    fn deregister(&mut self, region: RegionId) {
        self.first.deregister(region);
        for other in &mut self.others {
            if let Some(own) = other.regions.remove(&region.0) {
                other.worker.lock().fabric.deregister(own.id);
            }
        }
    }

    fn prepare_target(&mut self, region: RegionId, rail: u8, address: usize) -> Remote {
        let Some(other) = self.other(rail) else {
            return self.first.prepare_target(region, rail, address);
        };
        // A peer is about to be told where to write.
        other.worker.wake();
        let Region { start, remote, .. } = other.regions[&region.0];
        self.pause_ns = STAND_IN_EVERY_NS;
        Remote {
            address: remote.address + (address - start) as u64,
            key: remote.key,
        }
    }

    fn scratch(&mut self, rail: u8) -> Result<Remote, Error> {
        match self.other(rail) {
            Some(other) => other.worker.lock().fabric.scratch(0),
            None => self.first.scratch(rail),
        }
    }

    fn post_recv(
        &mut self,
        port: PortId,
        rail: u8,
        packet: Packet,
        token: Token,
    ) -> Result<(), (Refusal, Packet)> {
        match rail {
            0 => self.first.post_recv(port, rail, packet, token),
            _ => self.post_aside(port, rail, packet, |fabric, port, packet| {
                fabric.post_recv(port, 0, packet, token)
            }),
        }
    }

    fn post_send(
        &mut self,
        route: Route,
        packet: Packet,
        len: usize,
        token: Token,
    ) -> Result<(), (Refusal, Packet)> {
        match route.rail {
            0 => self.first.post_send(route, packet, len, token),
            rail => self.post_aside(route.port, rail, packet, |fabric, port, packet| {
                fabric.post_send(alone(port, route), packet, len, token)
            }),
        }
    }

    fn post_write(&mut self, route: Route, write: Write, token: Token) -> Result<(), Refusal> {
        self.pause_ns = STAND_IN_EVERY_NS;
        let Some(other) = self.other_mut(route.rail) else {
            return self.first.post_write(route, write, token);
        };
        let region = other.regions.get(&write.region.0);
        let region = region.ok_or_else(|| misuse("the memory is not registered"))?;
        other.worker.post(Order {
            route: other.route(route)?,
            write: Write {
                region: region.id,
                ..write
            },
            token,
        })
    }

    fn post_place(
        &mut self,
        route: Route,
        packet: Packet,
        range: Range<usize>,
        target: Remote,
        token: Token,
    ) -> Result<(), (Refusal, Packet)> {
        match route.rail {
            0 => self.first.post_place(route, packet, range, target, token),
            rail => self.post_aside(route.port, rail, packet, |fabric, port, packet| {
                fabric.post_place(alone(port, route), packet, range, target, token)
            }),
        }
    }

    fn post_flush(&mut self, route: Route, source: Remote, token: Token) -> Result<(), Refusal> {
        match self.other(route.rail) {
            Some(other) => {
                (other.worker.lock().fabric).post_flush(other.route(route)?, source, token)
            }
            None => self.first.post_flush(route, source, token),
        }
    }

    fn expect_no_writes(&mut self) {
        self.pause_ns = AT_REST_EVERY_NS;
    }

    fn poll(&mut self, out: &mut Vec<Completion>) {
        out.append(&mut self.unreported);
        self.first.poll(out);
        if fabtrace_guest::exiting() {
            // The fabric may be abandoned after any poll now, and its library shut down. The
            // threads take no new turn, and the lock waits out one that has begun.
            self.workers().for_each(|worker| _ = worker.lock().turn());
        } else if clock::now_ns().abs_diff(self.stood_in_ns) >= self.pause_ns {
            self.workers().for_each(|worker| worker.stand_in());
            self.stood_in_ns = clock::now_ns();
        }
        self.workers().for_each(|worker| worker.collect(out));
    }
}
