//! Endpoints, the receives that are posted on them, and their renewal.

use std::time::Duration;

use fabtrace_dispatch::Emitter;
use fabtrace_fabric::{Error as FabricError, MAX_RAILS, Packet, PortId, Route};
use fabtrace_sink::event::Fault;

use super::state::{InboxState, Link};
use super::{Links, Op};
use crate::Key;
use crate::error::Cause;

/// How long the other links of a shared endpoint get to drain before it is closed. One that has
/// not drained makes its peer close an endpoint too.
const NOTICE: Duration = Duration::from_millis(250);
/// How long to wait after an endpoint could not be opened.
const RETRY_AFTER: Duration = Duration::from_millis(500);

/// An endpoint on each rail. Links share one port unless ports are cheap.
#[derive(Debug)]
pub(super) struct Port {
    pub(super) id: PortId,
    pub(super) endpoints: [Endpoint; MAX_RAILS],
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Condition {
    #[default]
    Open,
    /// An errand has failed on it, so no more are posted until it is renewed.
    Broken,
    /// It is closed, and the errors of its operations say nothing about the rail.
    Vacant,
}

#[derive(Debug, Default)]
pub(super) struct Endpoint {
    /// The sum of the windows of the links whose inbox it is, and the packets posted or held.
    pub(super) quota: usize,
    pub(super) stock: usize,
    /// The route to itself, made when GPU memory first needs it.
    pub(super) loopback: Option<Route>,
    pub(super) condition: Condition,
    /// When it is renewed at the latest.
    renewal: Option<Duration>,
}

impl Endpoint {
    pub(super) fn is_vacant(&self) -> bool {
        self.condition == Condition::Vacant
    }

    pub(super) fn is_ready(&self) -> bool {
        self.renewal.is_none()
    }

    pub(super) fn ask_for_renewal(&mut self, now: Duration) {
        self.renewal.get_or_insert(now + NOTICE);
    }
}

impl Links {
    /// Fails `call` if there can be no more links.
    pub(crate) fn check_in_service(&self, call: &'static str) -> Result<(), FabricError> {
        if self.retired {
            return Err(FabricError::new(
                call,
                "the endpoint was closed by an abort",
            ));
        }
        Ok(())
    }

    pub(super) fn port_for_link(&mut self) -> Result<Key, FabricError> {
        self.check_in_service("connect")?;
        match self.ports.iter().next() {
            Some((shared, _)) if !self.caps.port_per_peer => return Ok(shared),
            _ => {}
        }
        let (id, endpoints) = (self.fabric.open_port()?, Default::default());
        Ok(self.ports.insert(Port { id, endpoints }))
    }

    /// A link's endpoint on a rail, unless its port is closed.
    #[inline]
    pub(super) fn endpoint(&mut self, key: Key, rail: u8) -> Option<&mut Endpoint> {
        let port = self.ports.get_mut(self.links[key].port)?;
        Some(&mut port.endpoints[usize::from(rail)])
    }

    /// Posts the receives that a link's inbox is owed. Returns whether all are posted, without
    /// which the link must not hand out credits.
    #[inline]
    pub(super) fn restock(&mut self, key: Key) -> Result<bool, Cause> {
        let Link {
            port: port_key,
            inbox_rail: rail,
            inbox,
            ..
        } = self.links[key];
        let Port { id, endpoints } = &mut self.ports[port_key];
        let endpoint = &mut endpoints[usize::from(rail)];
        // Nothing can arrive then, and the peer hears of a new inbox only once that is stocked.
        if inbox == InboxState::Homeless || endpoint.is_vacant() {
            return Ok(true);
        }
        while endpoint.stock < endpoint.quota {
            let packet = (self.pool.take(&mut *self.fabric)).map_err(Cause::memory)?;
            let op = self.ops.insert(Op::Recv {
                port: port_key,
                rail,
            });
            if let Err((refusal, packet)) = self.fabric.post_recv(*id, rail, packet, op.bits()) {
                self.ops.remove(op);
                self.pool.put(packet);
                return Cause::refusal(refusal, rail).map(|()| false);
            }
            endpoint.stock += 1;
        }
        Ok(true)
    }

    /// Takes a packet out of its endpoint's stock. The link that is listed next posts another.
    #[inline]
    pub(super) fn recycle(&mut self, port: Key, rail: u8, packet: Packet) {
        if let Some(port) = self.ports.get_mut(port) {
            port.endpoints[usize::from(rail)].stock -= 1;
        }
        self.pool.put(packet);
    }

    /// Moves a link's window, and the packets that it holds, to a rail in use that has room.
    pub(super) fn move_inbox(&mut self, key: Key) {
        let link = &mut self.links[key];
        let endpoints = &mut self.ports[link.port].endpoints;
        let (window, from) = (
            usize::from(link.credits.window()),
            usize::from(link.inbox_rail),
        );
        endpoints[from].quota -= window;
        let quota = |&rail: &u8| endpoints[usize::from(rail)].quota;
        let roomy = link.rails_in_use().iter().min_by_key(quota);
        if let Some(rail) = roomy.filter(|rail| quota(rail) + window <= self.caps.max_posted) {
            let (held, to) = (usize::from(link.credits.held()), usize::from(rail));
            endpoints[from].stock -= held;
            endpoints[to].stock += held;
            (link.inbox_rail, link.inbox) = (rail, InboxState::Stocking);
        }
        endpoints[usize::from(link.inbox_rail)].quota += window;
    }

    /// Renews each endpoint for which that was asked, once its links have left it.
    pub(super) fn renew_endpoints(&mut self, events: &mut Emitter) {
        for index in 0..self.ports.end() {
            let Some(port) = self.ports.key_at(index) else {
                continue;
            };
            for rail in 0..self.caps.rails {
                let Some(due) = self.ports[port].endpoints[usize::from(rail)].renewal else {
                    continue;
                };
                if self.now < due && self.ports[port].endpoints[usize::from(rail)].is_vacant() {
                    continue;
                }
                let links = (self.links).select(|it| it.port == port && rail < it.rail_count());
                if self.clear_endpoint(&links, rail) || self.now >= due {
                    self.renew(port, rail, &links, events);
                }
            }
        }
    }

    /// Has links leave a rail, and returns whether none of them needs its endpoint any more.
    fn clear_endpoint(&mut self, links: &[Key], rail: u8) -> bool {
        let mut is_clear = true;
        for &key in links {
            let link = &mut self.links[key];
            if link.is_up() && link.fails_over && !link.rail(rail).standing.is_out() {
                link.has_changed |= link.rail_mut(rail).standing.leave(None, self.now);
                is_clear &= link.rail(rail).standing.can_spare_endpoint();
            }
        }
        is_clear
    }

    fn renew(&mut self, port: Key, rail: u8, links: &[Key], events: &mut Emitter) {
        let Port { id, endpoints } = &mut self.ports[port];
        let endpoint = &mut endpoints[usize::from(rail)];
        (endpoint.condition, endpoint.loopback) = (Condition::Vacant, None);
        let renewed = (self.fabric).renew_endpoint(*id, rail, &mut self.completions);
        events.advance();
        self.take_completions(events);
        let endpoint = &mut self.ports[port].endpoints[usize::from(rail)];
        match renewed {
            Ok(()) => (endpoint.condition, endpoint.renewal) = (Condition::Open, None),
            Err(error) => {
                tracing::debug!("rail {rail} has no endpoint for now: {error}");
                endpoint.renewal = Some(self.now + RETRY_AFTER);
            }
        }
        for &key in links {
            let own = self.links[key].rail_mut(rail);
            (own.route, own.silent_epochs) = (None, 0);
            self.interrupt_errands(key, rail);
            self.post_work(key, events);
            let link = &mut self.links[key];
            link.has_changed |= link.rail_mut(rail).standing.on_closed();
            if !link.fails_over {
                let detail = "the rail failed for another peer, and this link does not fail over";
                self.give_up_link(key, Cause::new(Fault::RailDead, detail).on_rail(rail));
            }
        }
    }

    /// Closes a port whose links are all dead.
    pub(super) fn close_port(&mut self, key: Key, events: &mut Emitter) {
        let Some(port) = self.ports.remove(key) else {
            return;
        };
        self.retired = !self.caps.port_per_peer;
        self.fabric.close_port(port.id, &mut self.completions);
        self.take_completions(events);
        for key in self.links.select(|link| link.port == key) {
            let link = &mut self.links[key];
            link.peer_cannot_write = true;
            link.rails.iter_mut().for_each(|rail| rail.route = None);
            // With no route, all that waits fails.
            self.post_work(key, events);
        }
    }
}
