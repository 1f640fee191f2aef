//! The fabric interface of one simulated process, with the checks made at posting.

use std::ops::Range;

use fabtrace_fabric::{
    Access, Address, Arena, Buffer, Caps, Completion, DmaBuf, Error, Fabric, Location, Loss,
    Packet, PeerId, PortId, Refusal, RegionId, Remote, Route, Token, Write,
};

use crate::flight::{Flight, Payload, Stage};
use crate::world::{HostId, Port, Region, State, World};

pub(crate) struct SimFabric {
    pub(crate) world: World,
    pub(crate) host: HostId,
    pub(crate) rails: u8,
}

impl SimFabric {
    /// Checks a route, and decides whether there is room on it.
    fn admit(&self, route: Route) -> Result<(), Refusal> {
        let state = &mut *self.world.state();
        let (from, to) = (route.port.0 as usize, route.peer.0 as usize);
        let port = &state.ports[from];
        assert!(
            port.open && port.host == self.host && route.rail < self.rails,
            "a post on a closed endpoint"
        );
        let &polls_when_added = port
            .peers
            .get(&(route.rail, to))
            .expect("a post to an address that was not added");
        let is_connecting = state.profile.connects_lazily
            && state.hosts[state.ports[to].host.0].polls == polls_when_added;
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
        let (from, to, rail) = (route.port.0 as usize, route.peer.0 as usize, route.rail);
        let flight = Flight {
            from,
            to,
            rail,
            payload,
            bytes,
            stage: Stage::Posted { source },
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
            max_posted: profile.max_posted,
            immediate: profile.immediate,
            port_per_peer: profile.port_per_peer,
            passive_target: profile.passive_target,
            costly_packets: profile.costly_packets,
            spare_first_rail: profile.spare_first_rail,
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
            peers: Default::default(),
        });
        Ok(PortId(state.ports.len() as u32 - 1))
    }

    fn close_port(&mut self, port: PortId, out: &mut Vec<Completion>) {
        let state = &mut *self.world.state();
        state.close_port(port.0 as usize);
        out.append(&mut state.hosts[self.host.0].completions);
    }

    fn address(&self, port: PortId, rail: u8) -> Address {
        port.0.to_le_bytes().into_iter().chain([rail]).collect()
    }

    fn add_peer(&mut self, port: PortId, rail: u8, address: &[u8]) -> Result<PeerId, Error> {
        let state = &mut *self.world.state();
        let peer = address
            .split_first_chunk()
            .filter(|(_, rest)| **rest == [rail]);
        let peer = peer
            .map(|(port, _)| u32::from_le_bytes(*port) as usize)
            .filter(|&peer| peer < state.ports.len());
        let peer = peer.ok_or_else(|| Error::new("add_peer", "it is no address on this rail"))?;
        let polls = state.hosts[state.ports[peer].host.0].polls;
        state.ports[port.0 as usize]
            .peers
            .entry((rail, peer))
            .or_insert(polls);
        Ok(PeerId(peer as u64))
    }

    fn remove_peer(&mut self, route: Route) {
        assert!(
            self.world.state().ports[route.port.0 as usize].open,
            "a peer was removed from a closed port"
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

    fn post_recv(
        &mut self,
        port: PortId,
        rail: u8,
        packet: Packet,
        token: Token,
    ) -> Result<(), (Refusal, Packet)> {
        let state = &mut *self.world.state();
        let port = &mut state.ports[port.0 as usize];
        let posted = &mut port.posted[usize::from(rail)];
        assert!(
            port.open && posted.len() < state.profile.max_posted,
            "the receive queue is closed or full"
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
