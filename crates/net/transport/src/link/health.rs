//! Keeping time, and how links end: dead peers, fabric errors and aborts that cannot wait.

use std::time::Duration;

use fabtrace_dispatch::Emitter;
use fabtrace_sink::event::Fault;

use super::state::{Health, Link};
use super::{Links, News};
use crate::Key;
use crate::error::Cause;

/// How long a lost link must stay silent before it is dead. A peer that exits right after its last
/// send has lost its lifeline while that data is still on its way.
const DRAIN: Duration = Duration::from_millis(250);
/// How much of the time between two ticks counts towards that. Silence proves nothing while nobody
/// listens.
const MAX_COUNTED_GAP: Duration = Duration::from_millis(90);

impl Links {
    /// Begins a tick. The caller then polls the fabric and the lifelines, and calls
    /// [`Links::check`], taking the news after each.
    pub(crate) fn set_time(&mut self, now: Duration) {
        self.running_time += now.saturating_sub(self.now).min(MAX_COUNTED_GAP);
        self.now = now;
        self.confirming.tick();
        self.hurry();
    }

    /// Does what depends on time. `has_requests` says whether a request waits on a link.
    pub(crate) fn check(&mut self, has_requests: impl Fn(Key) -> bool, events: &mut Emitter) {
        events.advance();
        self.renew_endpoints(events);
        self.find_hogs();
        for index in 0..self.links.end() {
            if let Some(key) = self.links.key_at(index) {
                self.check_link(key, || has_requests(key), events);
            }
        }
    }

    fn find_hogs(&mut self) {
        self.hogs.clear();
        if !self.caps.port_per_peer {
            let is_hog = |link: &Link| link.is_up() && link.watch.hogs_queue(self.now);
            let hogs = self.links.iter().filter(|(_, link)| is_hog(link));
            self.hogs.extend(hogs.map(|(key, _)| key).take(2));
        }
    }

    fn check_link(&mut self, key: Key, has_requests: impl Fn() -> bool, events: &mut Emitter) {
        self.report(key, events);
        let link = &self.links[key];
        match &link.health {
            Health::Up => {
                if link.peer.is_some() {
                    self.check_rails(key, events);
                }
                self.mend_lines(key);
            }
            Health::Draining { cause, idle_since } if self.running_time >= *idle_since + DRAIN => {
                // A running peer answers our last words at once, and a host that is gone takes the
                // timeout to miss them. A connect can wait that long for the lifeline to name the
                // cause, but a request is owed its error now.
                let timeout = self.config.timeout;
                let has_time =
                    self.running_time - *idle_since < timeout.saturating_add(timeout / 2);
                if cause.is_provisional() && has_time && !has_requests() {
                    return;
                }
                let cause = cause.clone();
                // A process that has ended starts no more writes, and a card's last ones have drained.
                self.links[key].peer_cannot_write |=
                    cause.fault == Fault::PeerDied && !self.caps.writes_outlive_sender;
                self.kill_link(key, cause);
            }
            // A tick after its death, so that its errors could still name its addresses.
            Health::Dead { .. }
                if self.caps.port_per_peer && self.ports.get(link.port).is_some() =>
            {
                self.close_port(link.port, events)
            }
            Health::Dead { .. } if link.conns == 0 && link.has_no_operations() => {
                self.remove_link(key)
            }
            Health::Draining { .. } | Health::Dead { .. } => {}
        }
    }

    /// The links whose peers have yet to confirm all that was sent. The next tick asks them.
    pub(crate) fn unconfirmed(&mut self) -> Vec<Key> {
        let mut keys = self
            .links
            .select(|link| link.is_up() && link.peer.is_some());
        keys.retain(|&key| {
            let link = &mut self.links[key];
            !(link.watch.is_confirmed() && link.owes_no_packets())
        });
        keys
    }

    /// Loses a link for a cause that the peer cannot see, and tells it.
    #[cold]
    pub(crate) fn give_up_link(&mut self, key: Key, cause: Cause) {
        if self.links[key].is_up() {
            // Even a link that never came up owes its dialler the reason.
            self.links[key].lines.greet().for_each(drop);
            self.tell(key, &cause.message());
            self.lose_link(key, cause);
        }
    }

    /// Stops using a link. It is dead once nothing more arrives.
    #[cold]
    pub(super) fn lose_link(&mut self, key: Key, new: Cause) {
        let own = self.links[key].is_up().then(|| self.own_cause(key, &new));
        if let Some(own) = own.flatten().filter(|own| *own != new) {
            return self.give_up_link(key, own);
        }
        let link = &mut self.links[key];
        match &mut link.health {
            Health::Up => {
                self.peers.remove(&link.hello.to);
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

    fn kill_link(&mut self, key: Key, cause: Cause) {
        // Otherwise the peer would take our hanging up for our death.
        self.tell(key, &cause.message());
        let link = &mut self.links[key];
        link.health = Health::Dead { cause };
        link.backlog.clear();
        link.ledger.clear(|packet| self.pool.put(packet));
        if let Some(draft) = link.draft.take() {
            self.pool.put(draft.packet);
        }
        let (port, rail, early) = (link.port, link.inbox_rail, std::mem::take(&mut link.early));
        for line in link.lines.take_all() {
            self.hang_up(line);
        }
        for (packet, _) in early {
            self.recycle(port, rail, packet);
        }
        self.news.push_back(News::Died(key));
    }

    /// Stops all access to memory over a link now, by the one portable way: closing its port.
    /// Every link on that port dies.
    #[cold]
    pub(crate) fn abort(&mut self, key: Key, events: &mut Emitter) {
        let port = self.links[key].port;
        let detail =
            "its endpoint was closed, because a connection was given up with data in flight";
        for key in (self.links).select(|link| link.port == port && !link.is_dead()) {
            self.give_up_link(key, Cause::new(Fault::Aborted, detail));
            if let Some(cause) = self.links[key].cause() {
                self.kill_link(key, cause.clone());
            }
        }
        self.close_port(port, events);
    }

    /// Forgets a dead link. Until now its window has stood for the packets that it still held.
    fn remove_link(&mut self, key: Key) {
        let Some(link) = self.links.remove(key) else {
            return;
        };
        if let Some(port) = self.ports.get_mut(link.port) {
            let window = usize::from(link.credits.window());
            port.endpoints[usize::from(link.inbox_rail)].quota -= window;
        }
        for mut rail in link.rails {
            rail.forget_route(&mut *self.fabric);
        }
    }
}
