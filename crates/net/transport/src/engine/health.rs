//! How links end: dead peers, dead rails, fabric errors and aborts that cannot wait.

use std::time::Duration;

use fabtrace_fabric::MAX_RAILS;
use fabtrace_sink::event::{Direction, Fault};

use super::Engine;
use crate::Key;
use crate::conn::Conn;
use crate::error::Cause;
use crate::link::Health;
use crate::wire::LineMessage;

/// How long a lost link must stay silent before its connections fail. A peer that exits right
/// after its last send has lost its lifeline while that data is still on its way.
const DRAIN: Duration = Duration::from_millis(250);
/// How much of the time between two ticks counts towards that. Silence proves nothing while nobody
/// listens.
const MAX_COUNTED_GAP: Duration = Duration::from_millis(90);
/// A tick polls at most this often, so that it ends even under steady traffic.
const MAX_TICK_POLLS: usize = 64;

impl Engine {
    /// Does what depends on time, which is `now` since any fixed moment.
    ///
    /// With `idle`, the caller has not been polling, so the tick does it in the caller's place.
    pub fn tick(&mut self, now: Duration, idle: bool) {
        self.running_time += now.saturating_sub(self.now).min(MAX_COUNTED_GAP);
        self.now = now;
        self.events.refresh();
        // A packet's wait for company is counted in polls, which may have stopped.
        for &key in &self.listed {
            if let Some(link) = self.links.get_mut(key) {
                link.linger.give_up();
            }
        }
        let polls = if idle { MAX_TICK_POLLS } else { 1 };
        let _ = (0..polls).all(|_| self.poll());
        self.poll_lines();
        for index in 0..self.links.end() {
            if let Some(key) = self.links.key_at(index) {
                self.check_link(key);
            }
        }
        self.post_listed();
        self.search_for_stalls();
        self.check_supply();
    }

    fn check_link(&mut self, key: Key) {
        let link = &mut self.links[key];
        match &link.health {
            Health::Up => {
                link.note_unsent_packets();
                if link.peer.is_some() && link.watch.probe(self.now, self.config.timeout) {
                    self.tell(key, &LineMessage::Probe);
                }
            }
            Health::Draining { cause, idle_since } if self.running_time >= *idle_since + DRAIN => {
                let (cause, idle_for) = (cause.clone(), self.running_time - *idle_since);
                if cause.is_provisional() && self.can_await_lifeline(key, idle_for) {
                    return;
                }
                // A process that has ended starts no more writes, and its last ones have drained.
                self.links[key].peer_cannot_write = cause.fault == Fault::PeerDied;
                self.kill_link(key, cause);
                if self.caps.port_per_peer {
                    self.close_port(self.links[key].port);
                }
            }
            Health::Dead { .. } if link.conns == 0 && link.has_no_operations() => {
                self.remove_link(key)
            }
            Health::Draining { .. } | Health::Dead { .. } => {}
        }
    }

    /// Whether a lost link can go on waiting for its lifeline to name the cause. A running peer
    /// answers our last words at once, and a host that is gone takes the timeout to miss them. A
    /// connect can wait that long, but a request is owed its error now.
    fn can_await_lifeline(&self, key: Key, waited: Duration) -> bool {
        let has_requests = |conn: &Conn| conn.link == key && conn.unfinished > 0;
        waited < self.config.timeout.saturating_add(self.config.timeout / 2)
            && !self.conns.iter().any(|(_, conn)| has_requests(conn))
    }

    /// Whether every living peer has confirmed the arrival of all that was posted. If not, the next
    /// tick asks. A process that exits before then may lose what a software provider has buffered.
    pub fn confirm_delivery(&mut self) -> bool {
        let mut confirmed = true;
        for key in self.links.select(|link| link.is_up()) {
            confirmed &= self.links[key].watch.confirm();
        }
        confirmed
    }

    pub(super) fn on_probe(&mut self, key: Key) {
        let arrived = self.links[key].watch.rails.map(|rail| rail.arrived);
        self.tell(key, &LineMessage::Report(arrived));
    }

    pub(super) fn on_report(&mut self, key: Key, arrived: [u64; MAX_RAILS]) {
        let timeout = self.config.timeout;
        if let Some(rail) = self.links[key].watch.report(arrived, self.now, timeout) {
            self.give_up_link(key, self.cause_of_silence(key, rail));
        }
    }

    /// Loses a link for a cause that the peer cannot see, and tells it.
    #[cold]
    pub(super) fn give_up_link(&mut self, key: Key, cause: Cause) {
        if self.links[key].is_up() {
            // Even a link that never came up owes its dialler the reason.
            let link = &mut self.links[key];
            link.hellos_sent = link.lines.len();
            self.tell(key, &cause.message());
            self.lose_link(key, cause);
        }
    }

    /// Takes the failure of an RDMA operation. One from the port to itself needs no peer, so the
    /// loss of its link would never end its request.
    #[cold]
    pub(super) fn on_work_failed(&mut self, conn: Key, cause: Cause) {
        let Conn {
            link, direction, ..
        } = self.conns[conn];
        self.give_up_link(link, cause.clone());
        if direction == Direction::Recv {
            self.fail(conn, &cause);
        }
    }

    /// Stops using a link. Its connections fail once nothing more arrives.
    #[cold]
    pub(super) fn lose_link(&mut self, key: Key, new: Cause) {
        let own = self.links[key].is_up().then(|| self.own_cause(key, &new));
        if let Some(own) = own.flatten().filter(|own| *own != new) {
            return self.give_up_link(key, own);
        }
        let link = &mut self.links[key];
        match &mut link.health {
            Health::Up => {
                self.peers.remove(&link.engine);
                link.health = Health::Draining {
                    cause: new,
                    idle_since: self.running_time,
                };
            }
            Health::Draining { cause, .. } if cause.yields_to(&new) => {
                *cause = Cause {
                    rail: cause.rail,
                    ..new
                };
            }
            Health::Draining { cause, .. } if cause.is_provisional() => {
                cause.reported = new.reported;
            }
            Health::Draining { .. } | Health::Dead { .. } => {}
        }
    }

    /// Fails those of a lost link's connections that still needed it.
    fn kill_link(&mut self, key: Key, cause: Cause) {
        // Otherwise the peer would take our hanging up for our death.
        self.tell(key, &cause.message());
        let (link, blames_rails) = (&mut self.links[key], cause.blames_rails());
        link.health = Health::Dead { cause };
        link.backlog.clear();
        link.hellos_sent = 0;
        let (port, rail, lines, early) = (
            link.port,
            link.inbox_rail,
            link.lines.take(),
            std::mem::take(&mut link.early),
        );
        if let Some(draft) = link.draft.take() {
            self.pool.put(draft.packet);
        }
        for line in lines {
            self.hang_up(line);
        }
        for (packet, _) in early {
            self.recycle(port, rail, packet);
        }
        for key in self.conns.select(|conn| conn.link == key) {
            let conn = &self.conns[key];
            if conn.needs_peer() || (blames_rails && conn.unfinished > 0) {
                self.fail_unservable(key);
            }
            self.settle(key);
        }
    }

    /// Stops all access to a connection's memory now, by the one portable way: closing its port.
    /// Every link on that port is lost.
    #[cold]
    pub(super) fn force_close_port(&mut self, conn: Key) {
        let port = self.links[self.conns[conn].link].port;
        let detail =
            "its endpoint was closed, because a connection was given up with data in flight";
        for key in self
            .links
            .select(|link| link.port == port && !link.is_dead())
        {
            self.give_up_link(key, Cause::new(Fault::Aborted, detail));
            if let Health::Draining { cause, .. } = &self.links[key].health {
                self.kill_link(key, cause.clone());
            }
        }
        self.close_port(port);
    }

    /// Closes a port whose links are all dead.
    fn close_port(&mut self, key: Key) {
        let Some(port) = self.ports.remove(key) else {
            return;
        };
        self.retired = !self.caps.port_per_peer;
        for link in self.links.select(|link| link.port == key) {
            self.links[link].peer_cannot_write = true;
            self.links[link].routes.clear();
        }
        let works_here = |conn: &Conn| conn.work > 0 && self.links[conn.link].port == key;
        for conn in self.conns.select(works_here) {
            self.fail_unservable(conn);
        }
        self.fabric.close_port(port.id, &mut self.completions);
        self.drain_completions();
    }

    /// Forgets a dead link. Until now its window has stood for the packets that it still held.
    fn remove_link(&mut self, key: Key) {
        let Some(link) = self.links.remove(key) else {
            return;
        };
        if let Some(port) = self.ports.get_mut(link.port) {
            port.quota[usize::from(link.inbox_rail)] -= usize::from(link.credits.window());
        }
        for route in link.routes {
            self.fabric.remove_peer(route);
        }
    }
}
