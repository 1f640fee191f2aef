//! Setting links up: their windows, and the hellos on their lifelines.

use std::collections::VecDeque;

use fabtrace_fabric::{Address, Error as FabricError, Line, MAX_RAILS, Route};
use fabtrace_sink::event::Fault;

use super::credits::{Credits, MAX_WINDOW, MIN_WINDOW};
use super::ledger::Ledger;
use super::linger::Linger;
use super::shares::Shares;
use super::standing::Standing;
use super::state::{Dialled, Health, InboxState, Link, Peer, Rail};
use super::{Links, MIN_PACKET};
use crate::error::Cause;
use crate::wire::{Handle, Hello, Inbox, LineMessage};
use crate::{Identity, Key};

/// Windows shrink as links are added, so that memory grows with the logarithm of the first few
/// hundred peers. This is the sum of a few full windows.
const WINDOW_BUDGET: usize = 16 * MAX_WINDOW as usize;

impl Links {
    /// The handle with which peers reach a listener of this engine.
    pub(crate) fn handle(&self, listener: u64) -> Handle {
        let mut spare_ips = self.lifelines.spare_ips().into_iter();
        Handle {
            address: self.lifelines.address(),
            spare_ips: std::array::from_fn(|_| spare_ips.next()),
            stack: self.lifelines.stack(),
            engine: self.config.seed,
            listener,
            rails: self.caps.rails,
            identity: self.config.identity,
        }
    }

    /// The link to a handle's engine, dialled if there is none.
    pub(crate) fn link_to(&mut self, handle: &Handle) -> Result<Key, FabricError> {
        if let Some(&key) = self.peers.get(&handle.engine) {
            return Ok(key);
        }
        let Handle { address, stack, .. } = *handle;
        let line = (self.lifelines.dial(address))
            .map_err(|error| FabricError::new("connect", format_args!("{address}: {error}")))?;
        let key = (self.new_link(handle.engine, handle.identity, handle.rails))
            .inspect_err(|_| self.lifelines.hang_up(line))?;
        let link = &mut self.links[key];
        link.dialled = Some(Dialled { address, stack });
        let door = link.lines.add_door(address, self.running_time);
        self.attach_line(key, line, Some(door));
        if self.links[key].fails_over {
            for address in handle.addresses().skip(1) {
                let door = self.links[key].lines.add_door(address, self.running_time);
                self.dial_door(key, door, address);
            }
        }
        Ok(key)
    }

    fn new_link(&mut self, to: u64, identity: Identity, theirs: u8) -> Result<Key, FabricError> {
        let (rails, now) = (self.caps.rails.min(theirs), self.now);
        let fails_over = self.can_fail_over(rails);
        let scratch = fails_over.then(|| self.scratch(rails)).transpose()?;
        let port = self.port_for_link()?;
        let (inbox_rail, window) = self.reserve_inbox(port, rails)?;
        let addresses: Vec<_> = (0..rails).map(|rail| self.address(port, rail)).collect();
        let rail = |address: &Address| Rail::new(Standing::new(address.clone(), now));
        let key = self.links.insert(Link {
            identity,
            dialled: None,
            peer: None,
            lines: Default::default(),
            early: Vec::new(),
            conns: 0,
            port,
            rails: addresses.iter().map(rail).collect(),
            inbox_rail,
            inbox: InboxState::Open,
            home: Inbox { rail: 0, epoch: 0 },
            credits: Credits::new(window),
            draft: None,
            linger: Linger::new(),
            backlog: VecDeque::new(),
            slack: 0,
            packets_out: 0,
            queued: 0,
            listed: false,
            shares: Shares::new(self.config.min_stripe, self.caps.first_rail),
            fails_over,
            ledger: Ledger::new(self.config.first_ordinal as u32),
            unconfirmed: VecDeque::new(),
            told: Default::default(),
            health: Health::Up,
            watch: Default::default(),
            has_changed: false,
            peer_cannot_write: false,
            death_logged: false,
            hello: Box::new(Hello {
                from: self.config.seed,
                to,
                link: 0,
                joins: None,
                identity: self.config.identity,
                packet_size: self.pool.packet_size() as u32,
                window,
                inbox_rail,
                immediate: self.caps.immediate,
                eager: self.config.eager_max.is_some(),
                scratch,
                addresses,
            }),
        });
        self.links[key].hello.link = key.bits();
        self.peers.insert(to, key);
        Ok(key)
    }

    fn scratch(&mut self, rails: u8) -> Result<[[u64; 2]; MAX_RAILS], FabricError> {
        let mut targets = [[0; 2]; _];
        for (rail, target) in (0..rails).zip(&mut targets) {
            let remote = self.fabric.scratch(rail)?;
            *target = [remote.address, remote.key];
        }
        Ok(targets)
    }

    /// The address of an endpoint; empty if it is vacant.
    pub(super) fn address(&self, port: Key, rail: u8) -> Address {
        let port = &self.ports[port];
        match port.endpoints[usize::from(rail)].is_vacant() {
            true => Address::new(),
            false => self.fabric.address(port.id, rail),
        }
    }

    /// Chooses the rail of a new link's inbox, and its window.
    fn reserve_inbox(&mut self, port: Key, rails: u8) -> Result<(u8, u16), FabricError> {
        let losses = |rail: u8| {
            let own = self
                .links
                .iter()
                .filter_map(|(_, link)| link.rails.get(usize::from(rail)));
            own.filter(|own| !own.standing.is_in_use()).count()
        };
        let endpoints = &mut self.ports[port].endpoints;
        // A port of the link's own takes packets on its first rail, where they cross no thread.
        let choices = if self.caps.port_per_peer { 1 } else { rails };
        let rail = (0..choices).min_by_key(|&rail| {
            let quota = endpoints[usize::from(rail)].quota;
            let is_full = quota + usize::from(MIN_WINDOW) > self.caps.max_posted;
            (is_full, self.config.failover.then(|| losses(rail)), quota)
        });
        let rail = rail.unwrap_or(0);
        let quota = &mut endpoints[usize::from(rail)].quota;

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
        Ok((rail, window as u16))
    }

    /// Sends our hello on each lifeline that has not had it.
    #[cold]
    pub(super) fn send_hello(&mut self, key: Key) {
        let link = &mut self.links[key];
        link.hello.joins = link.peer.as_ref().map(|peer| peer.link);
        let hello = LineMessage::Hello(link.hello.clone()).encode();
        for line in link.lines.greet() {
            self.lifelines.send(line, &hello);
        }
        // A status may have gone down with the line that this one replaces.
        link.has_changed |= link.fails_over && link.peer.is_some();
    }

    pub(super) fn on_hello(
        &mut self,
        line: Line,
        dialled: Option<Key>,
        hello: &Hello,
    ) -> Result<(), Cause> {
        if hello.to != self.config.seed {
            return Err(Cause::new(
                Fault::PeerClosed,
                "the handle is stale: its listener is gone",
            ));
        }
        let key = match dialled {
            Some(key) if self.links[key].hello.to == hello.from => key,
            Some(_) => return Err(Cause::protocol("another process answered")),
            None => self.adopt_line(line, hello)?,
        };
        let link = &mut self.links[key];
        if (link.peer.as_ref()).is_some_and(|peer| peer.link != hello.link) {
            return Err(Cause::protocol("its two hellos differ"));
        }
        link.lines.on_hello(line);
        match link.is_up() && link.peer.is_none() {
            true => self.apply_hello(key, hello),
            false => Ok(()),
        }
    }

    /// Gives a line that a peer dialled to that peer's link.
    fn adopt_line(&mut self, line: Line, hello: &Hello) -> Result<Key, Cause> {
        let mut known = self.peers.get(&hello.from).copied();
        if hello
            .joins
            .is_some_and(|link| known != Some(Key::from_bits(link)))
        {
            return Err(Cause::new(Fault::PeerClosed, "the link was given up"));
        }
        let is_replaced = |link: &Link| link.peer.as_ref().is_some_and(|it| it.link != hello.link);
        if let Some(old) = known.take_if(|&mut key| is_replaced(&self.links[key])) {
            let cause = Cause::new(Fault::PeerClosed, "the peer gave the link up");
            self.lose_link(old, cause);
        }
        let key = match known {
            Some(key) if self.links[key].lines.is_full() => {
                return Err(Cause::protocol("it has dialled too many lifelines"));
            }
            Some(key) => key,
            None => (self.new_link(hello.from, hello.identity, hello.addresses.len() as u8))
                .map_err(|error| self.on_no_link(error))?,
        };
        self.attach_line(key, line, None);
        Ok(key)
    }

    /// Takes the peer's half of a link.
    fn apply_hello(&mut self, key: Key, hello: &Hello) -> Result<(), Cause> {
        let link = &mut self.links[key];
        link.identity = hello.identity;
        if hello.addresses.len() != link.rails.len()
            || !(MIN_WINDOW..=MAX_WINDOW).contains(&hello.window)
            || (hello.packet_size as usize) < MIN_PACKET
        {
            return Err(Cause::protocol("its hello is out of range"));
        }
        link.fails_over &= hello.scratch.is_some();
        for (rail, theirs) in (0..).zip(&hello.addresses) {
            let link = &self.links[key];
            let ours = &link.hello.addresses[usize::from(rail)];
            // Either end may be renewing the endpoint for the sake of another link.
            let is_whole = !theirs.is_empty() && *ours == self.address(link.port, rail);
            if is_whole && !ours.is_empty() {
                self.meet(key, rail, theirs)?;
            } else {
                let link = &mut self.links[key];
                link.has_changed |= link.rail_mut(rail).standing.leave(None, self.now);
            }
            let link = &self.links[key];
            if !link.fails_over && !link.rail(rail).standing.is_in_use() {
                let detail = "the rail has failed, and this link does not fail over";
                return Err(Cause::new(Fault::RailDead, detail).on_rail(rail));
            }
        }
        let link = &mut self.links[key];
        link.peer = Some(Peer {
            link: hello.link,
            packet_size: self.pool.packet_size().min(hello.packet_size as usize),
            immediate: self.caps.immediate && hello.immediate,
            eager: hello.eager,
            scratch: hello.scratch.unwrap_or_default(),
        });
        link.home.rail = hello.inbox_rail;
        link.credits.open(hello.window);
        for (packet, len) in std::mem::take(&mut link.early) {
            self.admit_packet(key, packet, len);
        }
        self.list(key);
        Ok(())
    }

    /// Gives a link a route to the peer's endpoint at `address`, in place of any other.
    pub(super) fn meet(&mut self, key: Key, rail: u8, address: &Address) -> Result<(), Cause> {
        let link = &mut self.links[key];
        let (port, own) = (self.ports[link.port].id, link.rail_mut(rail));
        let is_known = own
            .route
            .as_ref()
            .is_some_and(|(_, known)| known == address);
        if is_known && (self.caps.port_per_peer || own.has_trial) {
            return Ok(());
        }
        own.forget_route(&mut *self.fabric);
        let peer = (self.fabric.add_peer(port, rail, address))
            .map_err(|error| Cause::new(Fault::CannotConnect, error).on_rail(rail))?;
        own.route = Some((Route { port, rail, peer }, address.clone()));
        Ok(())
    }
}
