//! Setting links up: ports, windows and the hellos on their lifelines.

use fabtrace_fabric::{Error as FabricError, Line, LineEvent, Loss, Route};
use fabtrace_sink::event::Fault;
use fabtrace_words::printable;

use super::{Engine, MIN_PACKET, Op};
use crate::error::Cause;
use crate::link::{Dialled, Link, MAX_WINDOW, MIN_WINDOW, Peer, Port};
use crate::wire::{Handle, Hello, LineMessage};
use crate::{Error, Identity, Key};

/// Windows shrink as links are added, so that memory grows with the logarithm of the first few
/// hundred peers. This is the sum of a few full windows.
const WINDOW_BUDGET: usize = 16 * MAX_WINDOW as usize;

#[derive(Debug, Default)]
pub(super) struct LineState {
    /// `None` until a peer that dialled us has said who it is.
    link: Option<Key>,
    /// The start of a message.
    partial: Vec<u8>,
}

impl Engine {
    /// The link to a handle's engine, dialled if there is none.
    pub(super) fn link_to(&mut self, handle: &Handle) -> Result<Key, Error> {
        if let Some(&key) = self.peers.get(&handle.engine) {
            return Ok(key);
        }
        let line = (self.lifelines.dial(handle.address)).map_err(|error| {
            FabricError::new("connect", format_args!("{}: {error}", handle.address))
        })?;
        let key = (self.new_link(handle.engine, handle.identity, handle.rails))
            .inspect_err(|_| self.lifelines.hang_up(line))?;
        let Handle { address, stack, .. } = *handle;
        self.links[key].dialled = Some(Dialled { address, stack });
        self.attach_line(key, line);
        Ok(key)
    }

    fn new_link(
        &mut self,
        engine: u64,
        identity: Identity,
        their_rails: u8,
    ) -> Result<Key, FabricError> {
        let port_key = self.port_for_link()?;
        let port = &mut self.ports[port_key];
        let rails = self.caps.rails.min(their_rails);
        let inbox_rail = (0..rails)
            .min_by_key(|&rail| port.quota[usize::from(rail)])
            .unwrap_or(0);
        let quota = &mut port.quota[usize::from(inbox_rail)];

        let free = self.caps.max_posted.saturating_sub(*quota);
        if free < usize::from(MIN_WINDOW) {
            let detail = format!(
                "its receive queues are full with {} peers",
                self.links.len()
            );
            return Err(FabricError::new("the device takes no more peers", detail));
        }
        let share = if self.caps.port_per_peer {
            free
        } else {
            free / 32
        };
        let window = (WINDOW_BUDGET / (self.links.len() + 16))
            .min(share)
            .max(MIN_WINDOW.into());
        *quota += window;

        let link = Link::new(engine, identity, port_key, rails, inbox_rail, window as u16);
        let key = self.links.insert(link);
        self.peers.insert(engine, key);
        Ok(key)
    }

    /// Fails `call` if the engine can have no more links.
    pub(super) fn check_in_service(&self, call: &'static str) -> Result<(), FabricError> {
        if self.retired {
            return Err(FabricError::new(
                call,
                "the endpoint was closed by an abort",
            ));
        }
        Ok(())
    }

    fn port_for_link(&mut self) -> Result<Key, FabricError> {
        self.check_in_service("connect")?;
        match self.ports.iter().next() {
            Some((shared, _)) if !self.caps.port_per_peer => return Ok(shared),
            _ => {}
        }
        let id = self.fabric.open_port()?;
        let port = Port {
            id,
            quota: [0; _],
            stock: [0; _],
            loopback: Default::default(),
        };
        Ok(self.ports.insert(port))
    }

    fn attach_line(&mut self, key: Key, line: Line) {
        self.lines.entry(line).or_default().link = Some(key);
        self.links[key].lines.push(line);
        self.list(key);
    }

    /// Posts the receives that a link's port owes on its rail. Returns whether all are posted,
    /// without which the link must not hand out credits.
    #[inline]
    pub(super) fn restock(&mut self, key: Key) -> Result<bool, Cause> {
        let Link {
            port: port_key,
            inbox_rail: rail,
            ..
        } = self.links[key];
        let (port, index) = (&mut self.ports[port_key], usize::from(rail));
        while port.stock[index] < port.quota[index] {
            let packet = self
                .pool
                .take(&mut *self.fabric)
                .map_err(|error| Cause::fabric(&error, rail))?;
            let op = self.ops.insert(Op::Recv {
                port: port_key,
                rail,
            });
            if let Err((refusal, packet)) = self.fabric.post_recv(port.id, rail, packet, op.bits())
            {
                self.ops.remove(op);
                self.pool.put(packet);
                return Cause::refusal(refusal, rail).map(|()| false);
            }
            port.stock[index] += 1;
        }
        Ok(true)
    }

    /// Sends our hello on each lifeline that has not had it.
    #[cold]
    pub(super) fn send_hello(&mut self, key: Key) {
        let link = &self.links[key];
        let port = self.ports[link.port].id;
        let hello = LineMessage::Hello(Hello {
            from: self.id(),
            to: link.engine,
            link: key.bits(),
            identity: self.config.identity,
            packet_size: self.pool.packet_size() as u32,
            window: link.credits.window(),
            inbox_rail: link.inbox_rail,
            immediate: self.caps.immediate,
            eager: self.eager_max.is_some(),
            addresses: (0..link.rails)
                .map(|rail| self.fabric.address(port, rail))
                .collect(),
        });
        for &line in &link.lines[link.hellos_sent..] {
            self.lifelines.send(line, &hello.encode());
        }
        self.links[key].hellos_sent = link.lines.len();
    }

    /// Sends a message on a link's lifeline, unless that would come before our hello.
    pub(super) fn tell(&mut self, key: Key, message: &LineMessage) {
        let link = &self.links[key];
        // Last words go on both lines, since either may be seen to close first.
        let count = if matches!(message, LineMessage::Fault { .. }) {
            2
        } else {
            1
        };
        for &line in link.lines[..link.hellos_sent].iter().take(count) {
            self.lifelines.send(line, &message.encode());
        }
    }

    pub(super) fn poll_lines(&mut self) {
        let mut events = Vec::new();
        self.lifelines.poll(&mut events);
        let mut ended = Vec::new();
        for event in events {
            match event {
                LineEvent::Data(line, _) if ended.contains(&line) => {}
                LineEvent::Data(line, bytes) => {
                    if let Err(cause) = self.on_line_data(line, &bytes) {
                        self.reject_line(line, cause);
                        ended.push(line);
                    }
                }
                LineEvent::Lost(line, loss) => self.on_line_lost(line, loss),
            }
        }
    }

    fn on_line_data(&mut self, line: Line, bytes: &[u8]) -> Result<(), Cause> {
        self.lines
            .entry(line)
            .or_default()
            .partial
            .extend_from_slice(bytes);
        while let Some(LineState { link, partial }) = self.lines.get_mut(&line) {
            let Some((message, len)) = LineMessage::parse(partial).map_err(Cause::protocol)? else {
                break;
            };
            partial.drain(..len);
            match (message, *link) {
                (LineMessage::Hello(hello), link) => self.on_hello(line, link, &hello)?,
                (_, None) => return Err(Cause::protocol("it did not begin with a hello")),
                (LineMessage::Probe, Some(key)) => self.on_probe(key),
                (LineMessage::Report(arrived), Some(key)) => self.on_report(key, arrived),
                (
                    LineMessage::Fault {
                        fault,
                        rail,
                        detail,
                    },
                    Some(key),
                ) => {
                    let detail = format!("the peer reports: {}", printable(detail.as_str()));
                    self.lose_link(
                        key,
                        Cause {
                            fault,
                            rail,
                            detail,
                            reported: true,
                        },
                    );
                }
            }
        }
        Ok(())
    }

    fn reject_line(&mut self, line: Line, cause: Cause) {
        if let Some(key) = self.lines.get(&line).and_then(|state| state.link) {
            return self.give_up_link(key, cause);
        }
        self.warn_stray(format_args!("turned a connection away: {}", cause.detail));
        self.lifelines.send(line, &cause.message().encode());
        self.hang_up(line);
    }

    fn on_line_lost(&mut self, line: Line, loss: Loss) {
        let Some(key) = self.hang_up(line) else {
            return;
        };
        self.lose_link(key, self.cause_of_loss(key, loss));
    }

    /// Forgets a lifeline, and returns its link.
    pub(super) fn hang_up(&mut self, line: Line) -> Option<Key> {
        self.lifelines.hang_up(line);
        self.lines.remove(&line)?.link
    }

    fn on_hello(&mut self, line: Line, dialled: Option<Key>, hello: &Hello) -> Result<(), Cause> {
        if hello.to != self.id() {
            return Err(Cause::new(
                Fault::PeerClosed,
                "the handle is stale: its listener is gone",
            ));
        }
        let key = match dialled {
            Some(key) if self.links[key].engine == hello.from => key,
            Some(_) => return Err(Cause::protocol("another process answered")),
            None => self.adopt_line(line, hello)?,
        };
        let link = &mut self.links[key];
        match &link.peer {
            _ if !link.is_up() => Ok(()),
            Some(peer) if peer.link == hello.link => Ok(()),
            Some(_) => Err(Cause::protocol("its two hellos differ")),
            None => self.apply_hello(key, hello),
        }
    }

    /// Gives a line that a peer dialled to that peer's link.
    fn adopt_line(&mut self, line: Line, hello: &Hello) -> Result<Key, Cause> {
        let mut known = self.peers.get(&hello.from).copied();
        let is_replaced = |link: &Link| {
            link.lines.is_full()
                || link
                    .peer
                    .as_ref()
                    .is_some_and(|peer| peer.link != hello.link)
        };
        if let Some(old) = known.take_if(|&mut key| is_replaced(&self.links[key])) {
            self.lose_link(
                old,
                Cause::new(Fault::PeerClosed, "the peer gave the link up"),
            );
        }
        let key = match known {
            Some(key) => key,
            None => (self.new_link(hello.from, hello.identity, hello.addresses.len() as u8))
                .map_err(|error| self.on_no_link(error))?,
        };
        self.attach_line(key, line);
        Ok(key)
    }

    /// Takes the peer's half of a link.
    fn apply_hello(&mut self, key: Key, hello: &Hello) -> Result<(), Cause> {
        let link = &mut self.links[key];
        link.identity = hello.identity;
        if hello.addresses.len() != usize::from(link.rails)
            || !(MIN_WINDOW..=MAX_WINDOW).contains(&hello.window)
            || (hello.packet_size as usize) < MIN_PACKET
        {
            return Err(Cause::protocol("its hello is out of range"));
        }
        let port = self.ports[link.port].id;
        for (rail, address) in (0..).zip(&hello.addresses) {
            let peer = self
                .fabric
                .add_peer(port, rail, address)
                .map_err(|error| Cause::new(Fault::CannotConnect, error).on_rail(rail))?;
            link.routes.push(Route { port, rail, peer });
        }
        link.peer = Some(Peer {
            link: hello.link,
            home: link.routes[usize::from(hello.inbox_rail)],
            packet_size: self.pool.packet_size().min(hello.packet_size as usize),
            immediate: self.caps.immediate && hello.immediate,
            eager: hello.eager,
        });
        link.credits.open(hello.window);
        for (packet, len) in std::mem::take(&mut link.early) {
            self.read_packet(key, packet, len);
        }
        self.list(key);
        Ok(())
    }
}
