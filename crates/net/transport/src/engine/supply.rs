//! Fails connects and accepts that wait in vain, because this process has no descriptors left.

use std::time::Duration;

use fabtrace_fabric::Error as FabricError;
use fabtrace_sink::event::Fault;

use super::Engine;
use crate::error::Cause;

/// While a connect or an accept waits, it looks this often whether descriptors are left.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// What is known of this process's file descriptors.
#[derive(Debug, Default)]
pub(super) struct Supply {
    looked: Duration,
    was_out: bool,
}

impl Engine {
    /// Without a descriptor, a peer's dial is never accepted, and no call fails.
    pub(super) fn check_supply(&mut self) {
        if self.now < self.supply.looked + LOOK_EVERY {
            return;
        }
        let is_waiting = !self.dialling.is_empty()
            || (self.listeners.iter()).any(|(_, listener)| listener.accepting.is_some());
        let shortage = is_waiting.then(|| self.links.shortage()).flatten();
        let was_out = std::mem::replace(&mut self.supply.was_out, shortage.is_some());
        self.supply.looked = self.now;
        let Some(shortage) = shortage.filter(|_| was_out) else {
            return;
        };
        self.fail_accepts(&FabricError::new("accept", &shortage));
        let dialled = self.dialling.values().map(|&(conn, _)| &self.conns[conn]);
        let unanswered = dialled.filter(|conn| conn.remote.is_none());
        for link in Vec::from_iter(unanswered.map(|conn| conn.link)) {
            self.links
                .give_up_link(link, Cause::new(Fault::Exhausted, &shortage));
        }
    }

    /// A dial does not say for which listener it is, so none that waits can count on its peer.
    pub(super) fn fail_accepts(&mut self, error: &FabricError) {
        for key in self
            .listeners
            .select(|listener| listener.arrived.is_empty())
        {
            self.listeners[key].failure = Some(error.clone());
        }
    }
}
