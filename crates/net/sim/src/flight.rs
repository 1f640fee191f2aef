//! Operations on their way, each of which moves a step at a time, by chance.

use fabtrace_fabric::{
    Access, Buffer, Completion, Error, Location, MAX_RAILS, Packet, Remote, SCRATCH_SIZE, Token,
};

use crate::world::{Endpoint, HostId, State, passes};

/// The key of every host's scratch memory.
pub(crate) const SCRATCH_KEY: u64 = u64::MAX;

const REPEAT_ONE_IN: u8 = 8;
/// Chance alone delays nothing for longer, or a sound rail would now and then outlast a timeout. A
/// cut rail delays for as long as a test likes.
const MAX_DELAYS: u8 = 100;

pub(crate) enum Payload {
    Message,
    Write {
        target: Remote,
        immediate: Option<u32>,
    },
    Flush {
        source: Remote,
    },
}

pub(crate) enum Stage {
    /// At its initiator, which has not read the application's memory yet.
    Posted,
    Departed,
    /// The target has checked the key and written the second half. Ending the registration no
    /// longer stops the first.
    HalfWritten {
        target: Buffer,
    },
}

pub(crate) struct Flight {
    pub(crate) from: Endpoint,
    pub(crate) to: Endpoint,
    pub(crate) rail: u8,
    pub(crate) payload: Payload,
    pub(crate) bytes: Vec<u8>,
    /// The application's memory that `bytes` come from.
    pub(crate) source: Option<Buffer>,
    pub(crate) stage: Stage,
    /// How many polls have passed it by.
    pub(crate) delays: u8,
    /// What its completion gives back, until it has had one.
    pub(crate) owed: Option<(Token, Option<Packet>)>,
}

impl Flight {
    fn has_left(&self) -> bool {
        !matches!(self.stage, Stage::Posted)
    }
}

impl State {
    /// Moves some of the flights that a poll by `host` can move.
    pub(crate) fn advance(&mut self, host: HostId) {
        let mut flights = std::mem::take(&mut self.flights);
        self.rng.shuffle(&mut flights);
        flights.retain_mut(|flight| {
            let is_late = self.rng.f32() >= self.move_chance && flight.delays < MAX_DELAYS;
            flight.delays += u8::from(is_late);
            is_late || self.step(flight, host)
        });
        self.flights = flights;
    }

    /// Returns whether the flight goes on.
    fn step(&mut self, flight: &mut Flight, polling: HostId) -> bool {
        let (from, to) = (
            self.ports[flight.from.port].host,
            self.ports[flight.to.port].host,
        );
        if !flight.has_left() {
            return from != polling || self.depart(flight);
        }
        if !passes(&self.hosts, from, to, flight.rail) {
            return true;
        }
        if self.endpoint(flight.to.port, flight.rail) != Some(flight.to) {
            self.complete(flight, Err("the remote endpoint is closed"));
            return false;
        }
        let is_unaided = self.profile.passive_target
            || (self.cards_write && matches!(flight.payload, Payload::Write { .. }));
        if to != polling && !is_unaided {
            return true;
        }
        match self.arrive(flight) {
            Ok(false) => return true,
            Ok(true) => self.complete(flight, Ok(())),
            Err(violation) if self.tamper.is_some() => self.complete(flight, Err(violation)),
            Err(violation) => panic!("{}: {violation}", self.profile.name),
        }
        false
    }

    fn depart(&mut self, flight: &mut Flight) -> bool {
        let host = &mut self.hosts[self.ports[flight.from.port].host.0];
        if std::mem::take(&mut host.fail_next) {
            self.complete(flight, Err("an injected failure"));
            return false;
        }
        if let Some(source) = flight.source {
            flight.bytes = self.heap.read(source);
        }
        flight.stage = Stage::Departed;
        let may_end_early = matches!(
            flight.payload,
            Payload::Message
                | Payload::Write {
                    immediate: Some(_),
                    ..
                }
        );
        if may_end_early && self.profile.completes_early {
            self.complete(flight, Ok(()));
        }
        true
    }

    /// Returns whether it has wholly arrived, or else the rule that it broke.
    fn arrive(&mut self, flight: &mut Flight) -> Result<bool, &'static str> {
        let (host, half) = (self.ports[flight.to.port].host, flight.bytes.len() / 2);
        let completion = match (&flight.payload, &flight.stage) {
            (Payload::Message, _) => {
                let posted =
                    self.ports[flight.to.port].posted[usize::from(flight.rail)].pop_front();
                let (token, mut packet) =
                    posted.ok_or("a message arrived with no receive posted")?;
                let room = packet
                    .get_mut(..flight.bytes.len())
                    .ok_or("a message was larger than its receive")?;
                room.copy_from_slice(&flight.bytes);
                Some(Completion::Done {
                    token,
                    packet: Some(packet),
                    result: Ok(flight.bytes.len()),
                })
            }
            (&Payload::Flush { source }, _) => {
                if self.resolve(flight, source, 1)?.location() != Location::Cuda {
                    return Err("host memory is not open to remote reads");
                }
                self.flushes[usize::from(flight.rail)] += 1;
                None
            }
            (&Payload::Write { target, .. }, _) if target.key == SCRATCH_KEY => {
                self.check_initiator(flight)?;
                (flight.bytes.len() <= SCRATCH_SIZE)
                    .then_some(None)
                    .ok_or("a write is larger than the scratch memory")?
            }
            (&Payload::Write { immediate, .. }, &Stage::HalfWritten { target }) => {
                self.heap.write(target, &flight.bytes[..half]);
                // A card that has not heard of its write reads and sends the bytes again. The
                // immediate comes once, after the last copy: TCP, RC and SRD all see to that.
                if !self.profile.passive_target && self.rng.u8(..REPEAT_ONE_IN) == 0 {
                    if let Some(source) = flight.source.filter(|_| flight.owed.is_some()) {
                        flight.bytes = self.heap.read(source);
                    }
                    flight.stage = Stage::Departed;
                    return Ok(false);
                }
                immediate.map(|immediate| Completion::Landed {
                    rail: flight.rail,
                    immediate,
                })
            }
            (&Payload::Write { target, .. }, _) => {
                let target = self.resolve(flight, target, flight.bytes.len())?;
                let rest = target
                    .part(target.address() + half, target.len() - half)
                    .expect("it is within");
                self.heap.write(rest, &flight.bytes[half..]);
                flight.stage = Stage::HalfWritten { target };
                return Ok(false);
            }
        };
        self.hosts[host.0].completions.extend(completion);
        Ok(true)
    }

    fn check_initiator(&self, flight: &Flight) -> Result<(), &'static str> {
        let known = &self.ports[flight.to.port].peers;
        if self.profile.target_knows_initiator && !known.contains_key(&(flight.rail, flight.from)) {
            return Err("the target of an RDMA operation has not added the initiator's address");
        }
        Ok(())
    }

    /// The memory that a remote address and key name at a flight's target.
    fn resolve(&self, flight: &Flight, remote: Remote, len: usize) -> Result<Buffer, &'static str> {
        self.check_initiator(flight)?;
        let port = &self.ports[flight.to.port];
        let region = self.regions.get(&((remote.key >> 8) as u32));
        let region = region
            .filter(|region| region.host == port.host)
            .ok_or("the key names no registration")?;
        if remote.key as u8 != flight.rail {
            return Err("the key is that of another rail");
        }
        if region.access != Access::Target {
            return Err("the registration allows no remote access");
        }
        let base = if self.profile.virtual_addresses {
            0
        } else {
            region.buffer.address()
        };
        let address = base.wrapping_add(remote.address as usize);
        region
            .buffer
            .part(address, len)
            .ok_or("the range is outside its registration")
    }

    fn complete(&mut self, flight: &mut Flight, result: Result<(), &str>) {
        if let Some((token, packet)) = flight.owed.take() {
            let result = result
                .map(|()| 0)
                .map_err(|detail| Box::new(Error::new("completion", detail)));
            self.hosts[self.ports[flight.from.port].host.0]
                .completions
                .push(Completion::Done {
                    token,
                    packet,
                    result,
                });
        }
    }

    pub(crate) fn reset_rail(&mut self, host: HostId, rail: u8) {
        let mut flights = std::mem::take(&mut self.flights);
        flights.retain_mut(|flight| {
            let ends = [flight.from, flight.to].map(|end| self.ports[end.port].host);
            if flight.rail != rail || !ends.contains(&host) {
                return true;
            }
            self.complete(flight, Err("the connection was reset"));
            // A failed operation from a port to itself is over, since no wire can still hold it.
            flight.has_left() && flight.from != flight.to && self.rng.bool()
        });
        self.flights = flights;
        if self.lifelines_on_rails {
            self.streams.reset(host, rail);
        }
    }

    /// Cancels a port's receives and its own operations. Those that had completed still arrive.
    pub(crate) fn close_port(&mut self, port: usize) {
        for rail in 0..MAX_RAILS as u8 {
            self.cancel(port, rail, |_| false);
        }
        self.ports[port].open = false;
    }

    /// The same for one endpoint, but what has left may arrive even though it was cancelled.
    pub(crate) fn close_endpoint(&mut self, port: usize, rail: u8) {
        self.cancel(port, rail, |it| it.has_left() && it.from != it.to);
        let port = &mut self.ports[port];
        port.renewals[usize::from(rail)] += 1;
        port.peers.retain(|&(on, _), _| on != rail);
    }

    fn cancel(&mut self, port: usize, rail: u8, goes_on: impl Fn(&Flight) -> bool) {
        let mut flights = std::mem::take(&mut self.flights);
        flights.retain_mut(|flight| {
            if (flight.from.port, flight.rail) != (port, rail) || flight.owed.is_none() {
                return true;
            }
            self.complete(flight, Err("cancelled"));
            goes_on(flight)
        });
        self.flights = flights;
        let port = &mut self.ports[port];
        for (token, packet) in std::mem::take(&mut port.posted[usize::from(rail)]) {
            let result = Err(Box::new(Error::new("completion", "cancelled")));
            self.hosts[port.host.0].completions.push(Completion::Done {
                token,
                packet: Some(packet),
                result,
            });
        }
    }
}
