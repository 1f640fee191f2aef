//! Tells a dead rail from a slow or stopped peer.
//!
//! While anything is unconfirmed, a link asks over its lifeline what has arrived. Only a running
//! peer answers, and it polls its fabric first. So time counts against a rail only while answers
//! keep coming and show that the rail moved nothing.

use std::time::Duration;

use fabtrace_fabric::MAX_RAILS;

const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A transfer of up to this size fits the least MTU that IPv6 allows, with its headers.
const SMALL: usize = 1100;

/// When a rail that delivers nothing stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Silence {
    FromTheStart,
    /// Small transfers have arrived, but no larger one.
    AtFirstLarge,
    Later,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RailCounts {
    /// Our packets and immediates that were posted, and the peer's that have arrived.
    sent: u64,
    pub(crate) arrived: u64,
    /// Our RDMA operations that are queued or posted, and all our operations that have ended.
    pub(crate) pending: u32,
    pub(crate) completed: u64,
    /// Whether a packet is refused or incomplete.
    pub(crate) unsent: bool,
    /// How much of `sent` came before the first large transfer.
    before_large: Option<u64>,
    /// How much of `sent` the peer has confirmed.
    confirmed: u64,
    /// `completed` at the last report, and whether it was behind then.
    completed_before: u64,
    was_behind: bool,
    stuck_for: Duration,
}

impl RailCounts {
    /// Notes a transfer that was posted. The peer counts a packet, and a write with an immediate.
    #[inline]
    pub(crate) fn post(&mut self, len: usize, is_counted: bool) {
        if len > SMALL {
            self.before_large.get_or_insert(self.sent);
        }
        self.sent += u64::from(is_counted);
    }

    pub(crate) fn silence(&self) -> Silence {
        match self.before_large {
            _ if self.confirmed == 0 => Silence::FromTheStart,
            Some(small) if self.confirmed == small => Silence::AtFirstLarge,
            _ => Silence::Later,
        }
    }

    fn is_behind(&self) -> bool {
        self.pending > 0 || self.unsent || self.confirmed < self.sent
    }
}

#[derive(Debug, Default)]
pub(crate) struct Watch {
    pub(crate) rails: [RailCounts; MAX_RAILS],
    /// One probe is out at a time, so they cannot pile up at a stopped peer.
    awaiting_report: bool,
    last_report: Duration,
    probe_at_once: bool,
}

impl Watch {
    /// Whether to send a probe now. If so, it counts as sent.
    pub(crate) fn probe(&mut self, now: Duration, timeout: Duration) -> bool {
        let due = !self.awaiting_report
            && (std::mem::take(&mut self.probe_at_once)
                || now >= self.last_report + interval(timeout))
            && self.rails.iter().any(RailCounts::is_behind);
        self.awaiting_report |= due;
        due
    }

    /// Whether the peer has confirmed all that was posted. If not, the next probe is due at once.
    pub(crate) fn confirm(&mut self) -> bool {
        self.probe_at_once = self.rails.iter().any(|rail| rail.confirmed < rail.sent);
        !self.probe_at_once
    }

    /// Takes the peer's report, and returns a rail that is dead.
    pub(crate) fn report(
        &mut self,
        arrived: [u64; MAX_RAILS],
        now: Duration,
        timeout: Duration,
    ) -> Option<u8> {
        // A long silence means that one of the two was stopped, and proves nothing.
        let watched = now
            .saturating_sub(self.last_report)
            .min(2 * interval(timeout));
        (self.awaiting_report, self.last_report) = (false, now);
        for (rail, arrived) in self.rails.iter_mut().zip(arrived) {
            let moved = arrived != rail.confirmed || rail.completed != rail.completed_before;
            (rail.confirmed, rail.completed_before) = (arrived, rail.completed);
            // Time in which the rail had nothing to do does not count against it.
            let stuck = rail.was_behind && rail.is_behind() && !moved;
            rail.was_behind = rail.is_behind();
            rail.stuck_for = if stuck {
                rail.stuck_for + watched
            } else {
                Duration::ZERO
            };
        }
        self.rails
            .iter()
            .position(|rail| rail.stuck_for >= timeout)
            .map(|rail| rail as u8)
    }
}

fn interval(timeout: Duration) -> Duration {
    (timeout / 8).min(MAX_PROBE_INTERVAL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_silence_that_begins_with_the_first_large_transfer_points_at_the_mtu() {
        let mut watch = Watch::default();
        for len in [64, SMALL, SMALL + 1, 64, 1 << 20] {
            watch.rails[0].post(len, true);
        }
        let silences = [0, 1, 2, 3].map(|arrived| {
            watch.report([arrived; _], Duration::ZERO, Duration::MAX);
            watch.rails[0].silence()
        });
        use Silence::*;
        assert_eq!(silences, [FromTheStart, Later, AtFirstLarge, Later]);
    }

    #[test]
    fn a_rail_that_was_idle_gets_its_whole_timeout() {
        let (timeout, posted) = (Duration::from_secs(8), Duration::from_secs(100));
        let mut watch = Watch::default();
        watch.rails[1].sent = 1;
        let verdict = (0..20).map(Duration::from_secs).find_map(|waited| {
            assert!(watch.probe(posted + waited, timeout));
            Some((watch.report([0; _], posted + waited, timeout)?, waited))
        });
        assert_eq!(verdict, Some((1, timeout)));
    }
}
