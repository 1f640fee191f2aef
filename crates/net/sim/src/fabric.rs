//! The fabric interface of one simulated process, with the checks made at posting.

use std::ops::Range;
use std::time::Duration;

use fabtrace_fabric::{
    Access, Address, Arena, Buffer, Caps, Completion, DmaBuf, Error, Fabric, Location, Loss,
    Packet, PeerId, PortId, Refusal, RegionId, Remote, Route, Token, Write,
};

use crate::flight::{Flight, Payload, SCRATCH_KEY, Stage};
use crate::world::{Cut, Endpoint, HostId, Port, Region, State, World};

pub(crate) struct SimFabric {
    pub(crate) world: World,
    pub(crate) host: HostId,
    pub(crate) rails: u8,
}

/// A peer's id is the endpoint that it names, and so is the start of its address.
fn peer_id(endpoint: Endpoint) -> PeerId {
    PeerId(u64::from(endpoint.renewals) << 32 | endpoint.port as u64)
}

fn endpoint_of(peer: PeerId) -> Endpoint {
    Endpoint {
        port: peer.0 as u32 as usize,
        renewals: (peer.0 >> 32) as u32,
    }
}

impl SimFabric {
    fn own(&self, state: &State, port: PortId, rail: u8) -> Endpoint {
        let is_own = state.ports[port.0 as usize].host == self.host && rail < self.rails;
        let own = state.endpoint(port.0 as usize, rail).filter(|_| is_own);
        own.expect("a closed endpoint was used")
    }

    /// Checks a route, and decides whether there is room on it.
    fn admit(&self, route: Route) -> Result<(), Refusal> {
        let state = &mut *self.world.state();
        let (from, to) = (
            self.own(state, route.port, route.rail),
            endpoint_of(route.peer),
        );
        let &polls_when_added = state.ports[from.port]
            .peers
            .get(&(route.rail, to))
            .expect("a post to an address that was not added");
        let is_connecting = state.profile.connects_lazily
            && state.hosts[state.ports[to.port].host.0].polls == polls_when_added;
        let is_out = |flight: &&Flight| {
            flight.from == from && flight.rail == route.rail && flight.owed.is_some()
        };
        let is_full = state.flights.iter().filter(is_out).count() >= state.profile.max_out;
        if is_connecting || is_full || state.rng.f32() < state.refusal_chance {
            Err(Refusal::Busy)
        } else {
            Ok(())
        }
    }

    fn launch(
        &self,
        route: Route,
        payload: Payload,
        bytes: Vec<u8>,
        source: Option<Buffer>,
        owed: (Token, Option<Packet>),
    ) {
        let flight = Flight {
            from: self.own(&self.world.state(), route.port, route.rail),
            to: endpoint_of(route.peer),
            rail: route.rail,
            payload,
            bytes,
            source,
            stage: Stage::Posted,
            delays: 0,
            owed: Some(owed),
        };
        self.world.state().flights.push(flight);
    }

    fn region(&self, state: &State, region: RegionId) -> (Buffer, Access) {
        let is_dead = |port: &Port| port.host == self.host && !port.open;
        assert!(
            !(state.profile.regions_on_port && state.ports.iter().any(is_dead)),
            "the region died with its port"
        );
        let region = state
            .regions
            .get(&region.0)
            .filter(|region| region.host == self.host);
        region
            .map(|region| (region.buffer, region.access))
            .expect("the region is not registered")
    }
}

impl Fabric for SimFabric {
    fn caps(&self) -> Caps {
        let profile = self.world.state().profile;
        Caps {
            rails: self.rails,
            max_packet: profile.max_packet,
            max_write: profile.max_write,
            max_posted: profile.max_posted,
            immediate: profile.immediate,
            port_per_peer: profile.port_per_peer,
            passive_target: profile.passive_target,
            writes_outlive_sender: profile.completes_early,
            costly_packets: profile.costly_packets,
            polls_copy: profile.costly_packets,
            first_rail: profile.first_rail,
            renews_endpoints: true,
            renews_regions: profile.regions_on_port,
        }
    }

    fn open_port(&mut self) -> Result<PortId, Error> {
        let state = &mut *self.world.state();
        let is_first = state.ports.iter().all(|port| port.host != self.host);
        assert!(
            is_first || state.profile.port_per_peer,
            "a second port on a provider that shares one"
        );
        state.ports.push(Port {
            host: self.host,
            open: true,
            posted: Default::default(),
            renewals: [0; _],
            vacant: [false; _],
            peers: Default::default(),
        });
        Ok(PortId(state.ports.len() as u32 - 1))
    }

    fn close_port(&mut self, port: PortId, out: &mut Vec<Completion>) {
        let state = &mut *self.world.state();
        state.close_port(port.0 as usize);
        out.append(&mut state.hosts[self.host.0].completions);
    }

    fn renew_endpoint(
        &mut self,
        port: PortId,
        rail: u8,
        out: &mut Vec<Completion>,
    ) -> Result<(), Error> {
        let (state, port) = (&mut *self.world.state(), port.0 as usize);
        assert!(state.ports[port].open);
        state.close_endpoint(port, rail);
        let host = &mut state.hosts[self.host.0];
        out.append(&mut host.completions);
        let fails = host.cut[usize::from(rail)] == Cut::Both && state.rng.bool();
        state.ports[port].vacant[usize::from(rail)] = fails;
        match fails {
            true => Err(Error::new("renew_endpoint", "the NIC is down")),
            false => Ok(()),
        }
    }

    fn address(&self, port: PortId, rail: u8) -> Address {
        let PeerId(own) = peer_id(self.own(&self.world.state(), port, rail));
        own.to_le_bytes().into_iter().chain([rail]).collect()
    }

    fn add_peer(&mut self, port: PortId, rail: u8, address: &[u8]) -> Result<PeerId, Error> {
        let state = &mut *self.world.state();
        let own = self.own(state, port, rail);
        let peer = address
            .split_first_chunk()
            .filter(|(_, rest)| **rest == [rail]);
        let peer = peer
            .map(|(id, _)| endpoint_of(PeerId(u64::from_le_bytes(*id))))
            .filter(|peer| peer.port < state.ports.len());
        let peer = peer.ok_or_else(|| Error::new("add_peer", "it is no address on this rail"))?;
        let polls = state.hosts[state.ports[peer.port].host.0].polls;
        let known = &mut state.ports[own.port].peers;
        known.entry((rail, peer)).or_insert(polls);
        Ok(peer_id(peer))
    }

    fn remove_peer(&mut self, route: Route) {
        let state = self.world.state();
        let (from, to) = (
            self.own(&state, route.port, route.rail),
            endpoint_of(route.peer),
        );
        let known = &state.ports[from.port].peers;
        assert!(
            known.contains_key(&(route.rail, to)),
            "a peer was removed that this endpoint never had"
        );
    }

    fn packets(&mut self, count: usize, size: usize) -> Result<Vec<Packet>, Error> {
        // They are copied in and out whole, and so need no registration.
        let arena = Arena::new(count, size).map_err(|error| Error::new("packets", error))?;
        Ok(arena.into_packets(RegionId(0)))
    }

    fn register(
        &mut self,
        buffer: Buffer,
        access: Access,
        _: Option<DmaBuf>,
    ) -> Result<RegionId, Error> {
        let state = &mut *self.world.state();
        assert!(!buffer.is_empty(), "an empty registration");
        if buffer.location() == Location::Cuda && !state.profile.gpu {
            return Err(Error::new("register", "this provider has no GPU support"));
        }
        state.regions_made += 1;
        state.regions.insert(
            state.regions_made,
            Region {
                host: self.host,
                buffer,
                access,
            },
        );
        Ok(RegionId(state.regions_made))
    }

    fn deregister(&mut self, region: RegionId) {
        self.world
            .state()
            .regions
            .remove(&region.0)
            .expect("the region is not registered");
    }

    fn prepare_target(&mut self, region: RegionId, rail: u8, address: usize) -> Remote {
        let state = self.world.state();
        let (buffer, access) = self.region(&state, region);
        assert!(
            access == Access::Target && buffer.part(address, 1).is_some(),
            "no peer may name that byte"
        );
        let base = if state.profile.virtual_addresses {
            0
        } else {
            buffer.address()
        };
        Remote {
            address: (address - base) as u64,
            key: u64::from(region.0) << 8 | u64::from(rail),
        }
    }

    fn scratch(&mut self, _: u8) -> Result<Remote, Error> {
        Ok(Remote {
            address: 0,
            key: SCRATCH_KEY,
        })
    }

    fn post_recv(
        &mut self,
        port: PortId,
        rail: u8,
        packet: Packet,
        token: Token,
    ) -> Result<(), (Refusal, Packet)> {
        let state = &mut *self.world.state();
        let own = self.own(state, port, rail);
        let posted = &mut state.ports[own.port].posted[usize::from(rail)];
        assert!(
            posted.len() < state.profile.max_posted,
            "the receive queue is full"
        );
        if state.rng.f32() < state.refusal_chance / 4.0 {
            return Err((Refusal::Busy, packet));
        }
        posted.push_back((token, packet));
        Ok(())
    }

    fn post_send(
        &mut self,
        route: Route,
        packet: Packet,
        len: usize,
        token: Token,
    ) -> Result<(), (Refusal, Packet)> {
        if let Err(refusal) = self.admit(route) {
            return Err((refusal, packet));
        }
        let (mut state, mut bytes) = (self.world.state(), packet[..len].to_vec());
        assert!(
            len <= state.profile.max_packet,
            "the message is too large for the provider"
        );
        state.packets_sent += 1;
        if let Some(tamper) = &mut state.tamper {
            tamper(&mut bytes);
        }
        drop(state);
        self.launch(route, Payload::Message, bytes, None, (token, Some(packet)));
        Ok(())
    }

    fn post_write(&mut self, route: Route, write: Write, token: Token) -> Result<(), Refusal> {
        let Write {
            source,
            region,
            target,
            immediate,
        } = write;
        let state = self.world.state();
        let covered = self
            .region(&state, region)
            .0
            .part(source.address(), source.len());
        assert!(
            !source.is_empty() && covered == Some(source),
            "the source is empty or outside its region"
        );
        assert!(
            source.len() <= state.profile.max_write,
            "the write is too large for the provider"
        );
        assert!(
            immediate.is_none() || state.profile.immediate,
            "the provider has no immediates"
        );
        drop(state);
        self.admit(route)?;
        self.launch(
            route,
            Payload::Write { target, immediate },
            Vec::new(),
            Some(source),
            (token, None),
        );
        Ok(())
    }

    fn post_place(
        &mut self,
        route: Route,
        packet: Packet,
        range: Range<usize>,
        target: Remote,
        token: Token,
    ) -> Result<(), (Refusal, Packet)> {
        assert!(!range.is_empty(), "an empty write");
        if let Err(refusal) = self.admit(route) {
            return Err((refusal, packet));
        }
        let bytes = packet[range].to_vec();
        self.launch(
            route,
            Payload::Write {
                target,
                immediate: None,
            },
            bytes,
            None,
            (token, Some(packet)),
        );
        Ok(())
    }

    fn post_flush(&mut self, route: Route, source: Remote, token: Token) -> Result<(), Refusal> {
        self.admit(route)?;
        self.launch(
            route,
            Payload::Flush { source },
            Vec::new(),
            None,
            (token, None),
        );
        Ok(())
    }

    fn now(&self) -> Duration {
        Duration::from_micros(self.world.state().hosts[self.host.0].polls)
    }

    fn poll(&mut self, out: &mut Vec<Completion>) {
        let state = &mut *self.world.state();
        state.advance(self.host);
        let host = &mut state.hosts[self.host.0];
        host.polls += 1;
        state.rng.shuffle(&mut host.completions);
        out.extend(
            host.completions
                .extract_if(.., |_| state.rng.f32() < state.move_chance),
        );
    }
}

impl Drop for SimFabric {
    fn drop(&mut self) {
        self.world.state().remove(self.host, &Loss::Closed);
    }
}
