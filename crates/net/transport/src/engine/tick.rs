//! What depends on time.

use std::time::Duration;

use super::Engine;
use crate::Identity;

/// A tick polls at most this often, so that it ends even under steady traffic.
const MAX_TICK_POLLS: usize = 64;

impl Engine {
    /// Does what depends on time, which is `now` since any fixed moment.
    ///
    /// With `idle`, the caller has not been polling, so the tick does it in the caller's place.
    pub fn tick(&mut self, now: Duration, idle: bool) {
        self.now = now;
        self.links.set_time(now);
        self.events.refresh();
        let polls = if idle { MAX_TICK_POLLS } else { 1 };
        let _ = (0..polls).all(|_| self.poll());
        if idle {
            self.links.hurry();
        }
        self.poll_lines();
        let has_requests =
            |link| (self.conns.iter()).any(|(_, it)| it.link == link && it.unfinished > 0);
        self.links.check(has_requests, &mut self.events);
        self.carry_on();
        self.search_for_stalls();
        self.check_supply();
    }

    /// The living peers that have yet to confirm the arrival of all that was sent. The next tick
    /// asks them. A process that exits before then may lose what a software provider has buffered.
    pub fn unconfirmed(&mut self) -> Vec<Identity> {
        let links = self.links.unconfirmed().into_iter();
        links.map(|link| self.links[link].identity()).collect()
    }
}
