//! Operations on their way, each of which moves a step at a time, by chance.

use fabtrace_fabric::{Access, Buffer, Completion, Error, Location, Packet, Remote, Token};

use crate::world::{HostId, State};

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
    Posted {
        source: Option<Buffer>,
    },
    Departed,
    /// The target has checked the key and written the second half. Ending the registration no
    /// longer stops the first.
    HalfWritten {
        target: Buffer,
    },
}

pub(crate) struct Flight {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) rail: u8,
    pub(crate) payload: Payload,
    pub(crate) bytes: Vec<u8>,
    pub(crate) stage: Stage,
    /// What its completion gives back, until it has had one.
    pub(crate) owed: Option<(Token, Option<Packet>)>,
}

impl State {
    /// Moves some of the flights that a poll by `host` can move.
    pub(crate) fn advance(&mut self, host: HostId) {
        let mut flights = std::mem::take(&mut self.flights);
        self.rng.shuffle(&mut flights);
        flights.retain_mut(|flight| self.rng.f32() >= self.move_chance || self.step(flight, host));
        self.flights = flights;
    }

    /// Returns whether the flight goes on.
    fn step(&mut self, flight: &mut Flight, polling: HostId) -> bool {
        let (from, to) = (self.ports[flight.from].host, self.ports[flight.to].host);
        if let Stage::Posted { source } = flight.stage {
            return from != polling || self.depart(flight, source);
        }
        let rail = usize::from(flight.rail);
        if self.hosts[from.0].cut[rail] || self.hosts[to.0].cut[rail] {
            return true;
        }
        if !self.ports[flight.to].open {
            self.complete(flight, Err("the remote endpoint is closed"));
            return false;
        }
        if to != polling && !self.profile.passive_target {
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

    fn depart(&mut self, flight: &mut Flight, source: Option<Buffer>) -> bool {
        let host = &mut self.hosts[self.ports[flight.from].host.0];
        if std::mem::take(&mut host.fail_next) {
            self.complete(flight, Err("an injected failure"));
            return false;
        }
        if let Some(source) = source {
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
        let (host, half) = (self.ports[flight.to].host, flight.bytes.len() / 2);
        let completion = match (&flight.payload, &flight.stage) {
            (Payload::Message, _) => {
                let posted = self.ports[flight.to].posted[usize::from(flight.rail)].pop_front();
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
            (&Payload::Write { immediate, .. }, &Stage::HalfWritten { target }) => {
                self.heap.write(target, &flight.bytes[..half]);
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

    /// The memory that a remote address and key name at a flight's target.
    fn resolve(&self, flight: &Flight, remote: Remote, len: usize) -> Result<Buffer, &'static str> {
        let port = &self.ports[flight.to];
        if self.profile.target_knows_initiator
            && !port.peers.contains_key(&(flight.rail, flight.from))
        {
            return Err("the target of an RDMA operation has not added the initiator's address");
        }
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
            self.hosts[self.ports[flight.from].host.0]
                .completions
                .push(Completion::Done {
                    token,
                    packet,
                    result,
                });
        }
    }

    /// Cancels a port's receives and its own operations. Those that had completed still arrive.
    pub(crate) fn close_port(&mut self, port: usize) {
        let mut flights = std::mem::take(&mut self.flights);
        flights.retain_mut(|flight| {
            let is_cancelled = flight.from == port && flight.owed.is_some();
            if is_cancelled {
                self.complete(flight, Err("cancelled"));
            }
            !is_cancelled
        });
        self.flights = flights;
        let port = &mut self.ports[port];
        port.open = false;
        for (token, packet) in std::mem::take(&mut port.posted).into_iter().flatten() {
            let result = Err(Box::new(Error::new("completion", "cancelled")));
            self.hosts[port.host.0].completions.push(Completion::Done {
                token,
                packet: Some(packet),
                result,
            });
        }
    }
}
