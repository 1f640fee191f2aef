//! [`Fabric`] over libfabric's RDM endpoints.

mod directory;
mod keys;
mod operations;
mod port;
mod rail;
mod regions;

use std::ops::Range;
use std::ptr;

use fabtrace_fabric::{
    Access, Address, Arena, Buffer, Caps, Completion, DmaBuf, Error, Fabric, FirstRail, Location,
    Packet, PeerId, PortId, PortRange, Refusal, RegionId, Remote, Route, SCRATCH_SIZE, Token, Way,
    Write,
};
use libfabric_sys as sys;
use slab::Slab;

use self::directory::Directory;
use self::operations::{Operation, Operations};
use self::port::{Port, RailEndpoint, Traffic};
pub(crate) use self::rail::Rail;
use self::regions::Regions;
use crate::gpu::GpuPath;
use crate::profile::Profile;
use crate::quirks::Medium;
use crate::raw::{Endpoint, Info, Local, signals};

/// One device, open. The fields drop in order: endpoints close before the memory that they use.
#[derive(Debug)]
pub(crate) struct OfiFabric {
    ports: Slab<Port>,
    regions: Regions,
    operations: Operations,
    /// A packet of each arena, which keeps it mapped for as long as it is registered.
    arenas: Vec<Packet>,
    /// The region and address of the scratch memory, once it is asked for.
    scratch: Option<(RegionId, usize)>,
    rails: Vec<Rail>,
    /// The only port of a provider with costly ones, until it is asked for. It is opened first
    /// because registrations may have to be bound to it.
    unclaimed: Option<PortId>,
    /// Counts round.
    polls: u8,
    caps: Caps,
    profile: Profile,
    gpu: GpuPath,
    /// Where its endpoints may listen.
    port_range: PortRange,
}

// SAFETY: every `Rc` and libfabric object inside is reachable only from this value, so they all
// move together, and `FI_THREAD_DOMAIN` allows any thread as long as calls do not overlap.
unsafe impl Send for OfiFabric {}

/// The local memory of a transfer.
#[derive(Clone, Copy)]
struct Span {
    region: RegionId,
    range: libc::iovec,
    /// Whether it lies within a packet, which keeps it mapped whichever fabric made it.
    is_owned: bool,
}

impl Span {
    /// A range of a packet. One that is not inside it becomes a range that no region covers.
    #[inline]
    fn of(packet: &Packet, range: Range<usize>) -> Self {
        let iov_base = packet.as_raw().wrapping_add(range.start).cast();
        let len = packet.get(range).map(<[u8]>::len);
        let iov_len = len.unwrap_or(usize::MAX);
        Self {
            region: packet.region(),
            range: libc::iovec { iov_base, iov_len },
            is_owned: len.is_some(),
        }
    }
}

impl OfiFabric {
    /// Opens a rail for each of `infos`, of which there are one to four.
    pub(crate) fn open(
        infos: Vec<Info>,
        profile: Profile,
        gpu: GpuPath,
        port_range: PortRange,
    ) -> Result<Self, Error> {
        let least = |of: fn(&Info) -> usize| infos.iter().map(of).min().unwrap_or(0);
        let (max_posted, max_write) = (least(Info::max_posted), least(Info::max_transfer));
        let regions = Regions::new(&infos[0]);
        let caps = Caps {
            rails: infos.len() as u8,
            max_packet: profile.max_packet.min(max_write),
            max_write,
            max_posted: max_posted.min(profile.quirks.max_posted()),
            immediate: profile.immediate,
            port_per_peer: profile.quirks.medium == Medium::Tcp,
            passive_target: profile.passive_target(),
            writes_outlive_sender: profile.quirks.is_tcp(),
            costly_packets: profile.quirks.is_tcp(),
            polls_copy: profile.quirks.is_tcp(),
            first_rail: FirstRail::Equal,
            renews_endpoints: infos.iter().all(Info::keys_outlive_endpoints),
            renews_regions: regions.are_made_again(),
        };
        let open = |info| Rail::open(info, &profile);
        let mut fabric = Self {
            ports: Slab::new(),
            regions,
            operations: Operations::new(profile.quirks.misnames_failures)
                .map_err(|error| Error::new("mmap", error))?,
            arenas: Vec::new(),
            scratch: None,
            rails: signals::preserved(|| infos.into_iter().map(open).collect::<Result<_, _>>())?,
            unclaimed: None,
            polls: 0,
            caps,
            profile,
            gpu,
            port_range,
        };
        if !caps.port_per_peer {
            fabric.unclaimed = Some(signals::preserved(|| fabric.open_port())?);
        }
        // Makes the first arena, whose own packet is where flushes read to.
        fabric.packets(0, 1)?;
        Ok(fabric)
    }

    fn register_with(
        &mut self,
        buffer: Buffer,
        access: u64,
        dmabuf: Option<DmaBuf>,
    ) -> Result<RegionId, Error> {
        let port = self.ports.get(0);
        let mut register = |gpu| {
            self.regions
                .register(&self.rails, port, buffer, access, gpu)
        };
        match buffer.location() {
            Location::Host => register(None),
            Location::Cuda => self
                .gpu
                .register(buffer, dmabuf, |gpu, dmabuf| register(Some((gpu, dmabuf)))),
        }
    }

    /// Maps and registers `count` packets, and one more that stays in `arenas`.
    fn arena(&mut self, count: usize, size: usize, access: u64) -> Result<Vec<Packet>, Error> {
        let arena =
            Arena::new(count.saturating_add(1), size).map_err(|error| Error::new("mmap", error))?;
        let bytes = arena.as_raw();
        // SAFETY: only `regions` keeps the buffer, and `arenas` keeps the pages for longer. The
        // provider touches a packet only while an operation owns it, or if it is never read.
        let buffer = unsafe { Buffer::new(bytes.cast(), bytes.len(), Location::Host) };
        let region = self.register_with(buffer, access, None)?;
        let mut packets = arena.into_packets(region);
        self.arenas.extend(packets.pop());
        Ok(packets)
    }

    #[inline]
    fn endpoint(&self, port: PortId, rail: u8) -> Option<&RailEndpoint> {
        let port = self.ports.get(port.0 as usize)?;
        port.get(usize::from(rail))?.as_ref()
    }

    /// An endpoint's place in its port, and its rail.
    fn place(&mut self, port: PortId, rail: u8) -> Option<(&mut Option<RailEndpoint>, &Rail)> {
        let (port, rail) = (self.ports.get_mut(port.0 as usize)?, usize::from(rail));
        Some((port.get_mut(rail)?, &self.rails[rail]))
    }

    /// Closes endpoints of one port, each given with its rail.
    fn close(&mut self, port: PortId, own: Vec<(u8, RailEndpoint)>, out: &mut Vec<Completion>) {
        // A card forgets an endpoint's completions when it closes, so they are read first.
        self.drain(out);
        // tcp leaves a half-accepted connection pointing at its closed endpoint, and would follow
        // that pointer when the peer next speaks. Hanging up makes it let go while that is safe.
        if self.caps.port_per_peer {
            crate::sockets::hang_up(own.iter().filter_map(|(_, own)| own.sockets.as_ref()));
            self.drain(out);
        }
        let mut closed = Vec::new();
        for (rail, own) in own {
            self.regions.unbind(rail);
            drop(own);
            closed.push(rail);
        }
        self.drain(out);
        for rail in closed {
            self.operations.cancel(port, rail, out);
        }
    }

    /// Checks a transfer and has `post` start it, with the next free context.
    #[inline]
    fn start(
        &self,
        port: PortId,
        rail: u8,
        span: Span,
        post: impl FnOnce(&RailEndpoint, Local) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let own = (self.endpoint(port, rail)).ok_or_else(|| misuse("the endpoint is closed"))?;
        let descriptor = match span.is_owned && !self.regions.needs_descriptors() {
            true => Some(ptr::null_mut()),
            false => self.regions.descriptor(span.region, rail, &span.range),
        };
        let local = Local {
            range: span.range,
            descriptor: descriptor.ok_or_else(|| misuse("the memory is not registered"))?,
            context: self.operations.next_context().ok_or(Refusal::Busy)?,
        };
        post(own, local)
    }

    /// As [`Self::start`], for a transfer to a peer, whose handle `post` gets.
    #[inline]
    fn start_to(
        &self,
        route: Route,
        traffic: Traffic,
        span: Span,
        post: impl FnOnce(&Endpoint, Local, u64) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        self.start(route.port, route.rail, span, |own, local| {
            let peer = own
                .handle(route.peer, traffic)
                .ok_or_else(|| misuse("the peer was removed"))?;
            post(own.endpoint(traffic), local, peer)
        })
    }

    /// Keeps a packet for as long as its transfer, or gives it back if that did not start.
    #[inline]
    fn hold(
        &mut self,
        started: Result<(), Refusal>,
        (port, rail): (PortId, u8),
        packet: Packet,
        token: Token,
    ) -> Result<(), (Refusal, Packet)> {
        match started {
            Ok(()) => {
                self.operations.add(Operation {
                    token,
                    port,
                    rail,
                    packet: Some(packet),
                });
                Ok(())
            }
            Err(refusal) => Err((refusal, packet)),
        }
    }

    /// Empties the event queues. Their errors fail nothing, so this is seldom needed.
    #[cold]
    fn read_events(&self, out: &mut Vec<Completion>) {
        for events in self.rails.iter().filter_map(|rail| rail.events.as_ref()) {
            let errors = std::iter::from_fn(|| events.read_error());
            out.extend(errors.map(|error| Completion::Stray(error.into())));
        }
    }

    /// Reads every queue until it is empty. Peers run out of credit, so this ends.
    fn drain(&mut self, out: &mut Vec<Completion>) {
        for (index, rail) in (0..).zip(&self.rails) {
            while rail
                .queue
                .read(|entry| self.operations.complete(index, entry, out))
            {}
        }
    }
}

#[cold]
fn misuse(why: &str) -> Refusal {
    Error::new("posting a transfer", why).into()
}

impl Fabric for OfiFabric {
    fn caps(&self) -> Caps {
        self.caps
    }

    fn open_port(&mut self) -> Result<PortId, Error> {
        if let Some(port) = self.unclaimed.take() {
            return Ok(port);
        }
        let endpoints = self
            .rails
            .iter()
            .map(|rail| RailEndpoint::open(rail, &self.profile, &self.port_range).map(Some));
        let port = endpoints.collect::<Result<_, _>>()?;
        Ok(PortId(self.ports.insert(port) as u32))
    }

    fn close_port(&mut self, port: PortId, out: &mut Vec<Completion>) {
        if let Some(endpoints) = self.ports.try_remove(port.0 as usize) {
            let open = (0..).zip(endpoints);
            let open = open.filter_map(|(rail, own)| Some((rail, own?)));
            self.close(port, open.collect(), out);
        }
    }

    fn renew_endpoint(
        &mut self,
        port: PortId,
        rail: u8,
        out: &mut Vec<Completion>,
    ) -> Result<(), Error> {
        let refuse = |why| Error::new("renewing an endpoint", why);
        if !self.caps.renews_endpoints {
            return Err(refuse("its registrations' keys would end with it"));
        }
        let own = self.ports.get_mut(port.0 as usize);
        let own = own.and_then(|port| port.get_mut(usize::from(rail)));
        let own = own.ok_or_else(|| refuse("its port is closed"))?;
        // The old one is still open, so the new one cannot get its address, nor a late write.
        let nic = &self.rails[usize::from(rail)];
        let opened = RailEndpoint::open(nic, &self.profile, &self.port_range);
        if let Some(old) = own.take() {
            self.close(port, vec![(rail, old)], out);
        }
        let (new, index) = (opened?, usize::from(rail));
        let rebound = self.regions.rebind(rail, &self.rails[index], &new);
        rebound.inspect_err(|_| self.regions.unbind(rail))?;
        self.ports[port.0 as usize][index] = Some(new);
        Ok(())
    }

    fn address(&self, port: PortId, rail: u8) -> Address {
        let own = self.endpoint(port, rail);
        own.map(|own| own.address.clone()).unwrap_or_default()
    }

    fn add_peer(&mut self, port: PortId, rail: u8, address: &[u8]) -> Result<PeerId, Error> {
        match self.place(port, rail) {
            Some((Some(own), rail)) => own.add_peer(rail, address),
            _ => Err(Error::new("fi_av_insert", "there is no such endpoint")),
        }
    }

    fn remove_peer(&mut self, route: Route) {
        if let Some((Some(own), _)) = self.place(route.port, route.rail) {
            own.remove_peer(route.peer);
        }
    }

    fn way(&self, route: Route) -> Option<Way> {
        let own = self.endpoint(route.port, route.rail)?;
        own.way(&self.rails[usize::from(route.rail)], route.peer)
    }

    fn packets(&mut self, count: usize, size: usize) -> Result<Vec<Packet>, Error> {
        self.arena(count, size, regions::PACKET_ACCESS)
    }

    fn register(
        &mut self,
        buffer: Buffer,
        access: Access,
        dmabuf: Option<DmaBuf>,
    ) -> Result<RegionId, Error> {
        self.register_with(
            buffer,
            regions::access_flags(access, buffer.location()),
            dmabuf,
        )
    }

    fn deregister(&mut self, region: RegionId) {
        self.regions.deregister(region);
    }

    fn prepare_target(&mut self, region: RegionId, rail: u8, address: usize) -> Remote {
        let nowhere = Remote {
            address: 0,
            key: sys::FI_KEY_NOTAVAIL,
        };
        self.regions
            .remote(region, rail, address)
            .unwrap_or(nowhere)
    }

    fn scratch(&mut self, rail: u8) -> Result<Remote, Error> {
        if self.scratch.is_none() {
            let access = regions::access_flags(Access::Target, Location::Host);
            self.arena(0, SCRATCH_SIZE, access)?;
            self.scratch = (self.arenas.last()).map(|it| (it.region(), it.as_raw().addr()));
        }
        let (region, address) = self.scratch.expect("an arena keeps a packet");
        Ok(self.prepare_target(region, rail, address))
    }

    fn post_recv(
        &mut self,
        port: PortId,
        rail: u8,
        packet: Packet,
        token: Token,
    ) -> Result<(), (Refusal, Packet)> {
        let started = self.start(
            port,
            rail,
            Span::of(&packet, 0..packet.len()),
            |own, local| {
                // SAFETY: `hold` keeps the packet and the context until the operation ends.
                unsafe { own.endpoint(Traffic::Packets).recv(local) }
            },
        );
        self.hold(started, (port, rail), packet, token)
    }

    fn post_send(
        &mut self,
        route: Route,
        packet: Packet,
        len: usize,
        token: Token,
    ) -> Result<(), (Refusal, Packet)> {
        let span = Span::of(&packet, 0..len);
        let started = self.start_to(route, Traffic::Packets, span, |endpoint, local, peer| {
            // SAFETY: as in `post_recv`.
            unsafe { endpoint.send(local, peer, self.profile.quirks.completion()) }
        });
        self.hold(started, (route.port, route.rail), packet, token)
    }

    fn post_write(&mut self, route: Route, write: Write, token: Token) -> Result<(), Refusal> {
        let (iov_len, most) = (write.source.len(), self.caps.max_write);
        if iov_len > most {
            return Err(misuse(&format!(
                "{iov_len} bytes are more than the NIC's limit of {most}"
            )));
        }
        let iov_base = ptr::with_exposed_provenance_mut(write.source.address());
        let span = Span {
            region: write.region,
            range: libc::iovec { iov_base, iov_len },
            is_owned: false,
        };
        let (data, flags) = match write.immediate {
            Some(data) => (data, sys::FI_REMOTE_CQ_DATA | self.profile.write_completion),
            None => (0, sys::FI_DELIVERY_COMPLETE),
        };
        self.start_to(route, Traffic::Rma, span, |endpoint, local, peer| {
            // SAFETY: the buffer is lent while it is registered, and the context is kept below.
            unsafe { endpoint.write(local, peer, write.target, data, flags) }
        })?;
        self.operations.add(Operation {
            token,
            port: route.port,
            rail: route.rail,
            packet: None,
        });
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
        let span = Span::of(&packet, range);
        let started = self.start_to(route, Traffic::Rma, span, |endpoint, local, peer| {
            // SAFETY: as in `post_recv`.
            unsafe { endpoint.write(local, peer, target, 0, sys::FI_DELIVERY_COMPLETE) }
        });
        self.hold(started, (route.port, route.rail), packet, token)
    }

    fn post_flush(&mut self, route: Route, source: Remote, token: Token) -> Result<(), Refusal> {
        let scratch = &self.arenas[0];
        let range = libc::iovec {
            iov_base: scratch.as_raw().cast(),
            iov_len: 1,
        };
        self.start_to(
            route,
            Traffic::Rma,
            Span {
                region: scratch.region(),
                range,
                is_owned: true,
            },
            |endpoint, local, peer| {
                // SAFETY: that byte is never read and outlives the ports; the context is kept below.
                unsafe { endpoint.read(local, peer, source) }
            },
        )?;
        self.operations.add(Operation {
            token,
            port: route.port,
            rail: route.rail,
            packet: None,
        });
        Ok(())
    }

    fn poll(&mut self, out: &mut Vec<Completion>) {
        self.polls = self.polls.wrapping_add(1);
        if self.polls == 0 {
            self.read_events(out);
        }
        for (index, rail) in (0..).zip(&self.rails) {
            rail.queue
                .read(|entry| self.operations.complete(index, entry, out));
        }
    }
}
