//! Tells a dead rail from a slow or stopped peer.
//!
//! While anything is unconfirmed, a link asks over its lifelines what has arrived. Only a running
//! peer answers, and it polls its fabric first. So time counts against a rail only while answers
//! keep coming and show that the rail moved nothing.

use std::time::Duration;

use fabtrace_fabric::MAX_RAILS;

const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The time between probes at a brisk pace, while the peer's packets do not confirm a rail's work.
const BRISK_INTERVAL: Duration = Duration::from_millis(100);
/// A peer that has owed an answer for this long may be stopped.
const ABSENCE: Duration = Duration::from_millis(300);
/// A transfer of up to this size fits the least MTU that IPv6 allows, with its headers.
const SMALL: usize = 1100;

/// When a rail that delivers nothing stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Silence {
    FromTheStart,
    /// Small transfers have arrived, but no larger one.
    AtFirstLarge,
    Later,
}

/// How soon a link wants to know.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Pace {
    /// Within its timeout.
    Slow,
    /// Within a second, if a rail seems to have stopped.
    Brisk,
    /// Now, even if nothing is unconfirmed.
    Urgent,
}

/// How long something has had work and has not moved.
#[derive(Debug, Clone, Copy, Default)]
struct Standstill {
    has_moved: bool,
    was_behind: bool,
    length: Duration,
}

impl Standstill {
    fn observe(&mut self, is_behind: bool, watched: Duration) {
        // Time in which there was nothing to do does not count.
        let was_behind = std::mem::replace(&mut self.was_behind, is_behind);
        let is_stuck = !std::mem::take(&mut self.has_moved) && was_behind && is_behind;
        self.length = if is_stuck {
            self.length + watched
        } else {
            Duration::ZERO
        };
    }
}

/// What has passed over one rail in its present epoch.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Traffic {
    /// Our packets and immediates that were posted, and how many of them the peer has confirmed.
    sent: u64,
    confirmed: u64,
    /// The peer's that have arrived.
    arrived: u64,
    /// Our operations that have not ended: those to the peer, and those from the port to itself.
    pending: u32,
    errands: u32,
    has_failed: bool,
    /// Whether a packet waits for the fabric to take it.
    has_unsent: bool,
    wire: Standstill,
    nic: Standstill,
    /// Whether the peer's packets have confirmed something since the last tick, and when they last
    /// did or had no need to.
    is_heard: bool,
    heard: Duration,
    /// How much of `sent` came before the first large transfer.
    before_large: Option<u64>,
    /// Whether the peer is known to have had a write that it does not count, such as a trial.
    has_written: bool,
}

impl Traffic {
    #[inline]
    pub(super) fn pending(&self) -> u32 {
        self.pending
    }

    /// Notes an operation to the peer, from when it is queued.
    #[inline]
    pub(super) fn begin(&mut self) {
        self.pending += 1;
    }

    /// Notes that the fabric has accepted it. The peer counts a packet, and a write with an
    /// immediate.
    #[inline]
    pub(super) fn post(&mut self, len: usize, is_counted: bool) {
        if len > SMALL {
            self.before_large.get_or_insert(self.sent);
        }
        self.sent += u64::from(is_counted);
    }

    /// Notes its end. That proves nothing: a socket takes bytes that it cannot send.
    #[inline]
    pub(super) fn end(&mut self, has_failed: bool) {
        self.pending -= 1;
        self.has_failed |= has_failed;
    }

    /// Notes a write that completed by landing.
    #[inline]
    pub(super) fn deliver(&mut self) {
        (self.wire.has_moved, self.has_written, self.is_heard) = (true, true, true);
    }

    /// Notes that a packet of the peer's confirmed something that went on this rail.
    #[inline]
    pub(super) fn hear(&mut self) {
        self.is_heard = true;
    }

    #[inline]
    pub(super) fn arrive(&mut self) {
        self.arrived += 1;
    }

    pub(super) fn begin_errand(&mut self) {
        self.errands += 1;
    }

    pub(super) fn end_errand(&mut self) {
        self.errands -= 1;
        self.nic.has_moved = true;
    }

    pub(super) fn set_unsent(&mut self, has_unsent: bool) {
        self.has_unsent = has_unsent;
    }

    /// Takes the peer's count of arrivals.
    pub(super) fn confirm(&mut self, arrived: u64) {
        self.wire.has_moved |= std::mem::replace(&mut self.confirmed, arrived) != arrived;
    }

    pub(super) fn begin_epoch(&mut self) {
        *self = Self {
            pending: self.pending,
            errands: self.errands,
            has_written: self.has_written || self.confirmed > 0,
            ..Self::default()
        };
    }

    pub(super) fn arrived(&self) -> u64 {
        self.arrived
    }

    pub(super) fn is_idle(&self) -> bool {
        self.pending == 0 && self.errands == 0
    }

    pub(super) fn is_drained(&self) -> bool {
        self.pending == 0 && !self.has_failed && self.confirmed == self.sent
    }

    /// A rail that is not in use may stand still because the peer has closed its endpoint.
    pub(super) fn stuck_for(&self, is_in_use: bool) -> Duration {
        self.nic.length.max(self.wire.length * is_in_use.into())
    }

    pub(super) fn silence(&self) -> Silence {
        match self.before_large {
            _ if self.has_written => Silence::Later,
            _ if self.confirmed == 0 => Silence::FromTheStart,
            Some(small) if self.confirmed == small => Silence::AtFirstLarge,
            _ => Silence::Later,
        }
    }

    fn owes_peer(&self) -> bool {
        self.pending > 0 || self.has_unsent || self.confirmed < self.sent
    }

    fn is_behind(&self) -> bool {
        self.owes_peer() || self.errands > 0
    }
}

#[derive(Debug, Default)]
pub(super) struct Watch {
    pub(super) rails: [Traffic; MAX_RAILS],
    /// Our probes, and those of the peer that we have seen.
    probes: u64,
    answered: u64,
    /// One probe is out at a time, so they cannot pile up at a stopped peer.
    asked: Option<Duration>,
    last_answer: Duration,
    probe_at_once: bool,
    /// How long the link has been without a way to its peer, less some credit for having one.
    cut_off_for: Duration,
}

impl Watch {
    /// Whether to send a probe now. If so, it counts as sent. Call it at every tick.
    pub(super) fn probe(&mut self, pace: Pace, now: Duration, timeout: Duration) -> bool {
        let mut is_worried = false;
        for rail in &mut self.rails {
            if std::mem::take(&mut rail.is_heard) || !rail.is_behind() {
                rail.heard = now;
            }
            is_worried |= pace == Pace::Brisk && now >= rail.heard + BRISK_INTERVAL;
        }
        let pause = match is_worried {
            _ if self.probe_at_once => Duration::ZERO,
            true => BRISK_INTERVAL,
            false => interval(timeout),
        };
        let is_due = now >= self.last_answer + pause && self.rails.iter().any(Traffic::is_behind);
        let probes = self.asked.is_none() && (is_due || pace == Pace::Urgent);
        if probes {
            (self.asked, self.probe_at_once) = (Some(now), false);
            self.probes += 1;
        }
        probes
    }

    /// Whether operations wait for a peer that may be stopped. In a queue that links share, they
    /// keep their places until it runs again.
    pub(super) fn hogs_queue(&self, now: Duration) -> bool {
        self.asked.is_some_and(|asked| now >= asked + ABSENCE)
            && self.rails.iter().any(|rail| rail.pending > 0)
    }

    /// The `probes` and `answered` of our status.
    pub(super) fn counts(&self) -> (u64, u64) {
        (self.probes, self.answered)
    }

    /// Takes the peer's count of its probes, and returns whether it is owed an answer.
    pub(super) fn on_probes(&mut self, probes: u64) -> bool {
        std::mem::replace(&mut self.answered, probes) != probes
    }

    /// Whether the peer has confirmed all that was posted. If not, the next probe is due at once.
    pub(super) fn is_confirmed(&mut self) -> bool {
        self.probe_at_once = self.rails.iter().any(|rail| rail.confirmed < rail.sent);
        !self.probe_at_once
    }

    /// Takes the peer's count of our probes. If it answers the last, this judges the rails and
    /// returns for how long it could watch them, up to `most`.
    pub(super) fn on_answer(
        &mut self,
        answered: u64,
        now: Duration,
        most: Duration,
    ) -> Option<Duration> {
        if answered != self.probes || self.asked.take().is_none() {
            return None;
        }
        let watched = now.saturating_sub(self.last_answer).min(most);
        self.last_answer = now;
        for rail in &mut self.rails {
            rail.wire.observe(rail.owes_peer(), watched);
            rail.nic.observe(rail.errands > 0, watched);
        }
        Some(watched)
    }

    /// Counts `watched` for or against the link as a whole, and returns the balance. A link that
    /// works only for moments between failures runs out of time too.
    pub(super) fn count_outage(&mut self, is_cut_off: bool, watched: Duration) -> Duration {
        self.cut_off_for = match is_cut_off {
            true => self.cut_off_for + watched,
            false => self.cut_off_for.saturating_sub(watched),
        };
        self.cut_off_for
    }
}

/// The most time that one answer counts for. A longer silence means that one of the two ends was
/// stopped, and proves nothing.
pub(super) fn max_watched(fails_over: bool, timeout: Duration) -> Duration {
    match fails_over {
        true => 2 * BRISK_INTERVAL,
        false => 2 * interval(timeout),
    }
}

fn interval(timeout: Duration) -> Duration {
    (timeout / 8).min(MAX_PROBE_INTERVAL)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(8);
    const TICK: Duration = Duration::from_millis(25);

    /// Ticks from `now` on with a peer that answers at once, until rail 1 has been stuck for `limit`.
    fn time_to_stick(watch: &mut Watch, pace: Pace, now: Duration, limit: Duration) -> Duration {
        let mut waited = (0..1000).map(|ticks| TICK * ticks);
        let found = waited.find(|&waited| {
            if watch.probe(pace, now + waited, TIMEOUT) {
                let most = max_watched(pace == Pace::Brisk, TIMEOUT);
                watch.on_answer(watch.probes, now + waited, most);
            }
            watch.rails[1].stuck_for(true) >= limit
        });
        found.unwrap()
    }

    #[test]
    fn only_a_silence_that_begins_with_the_first_large_transfer_points_at_the_mtu() {
        let mut rail = Traffic::default();
        for len in [64, SMALL, SMALL + 1, 64, 1 << 20] {
            rail.post(len, true);
        }
        let silences = [0, 1, 2, 3].map(|arrived| {
            rail.confirm(arrived);
            rail.silence()
        });
        use Silence::*;
        assert_eq!(silences, [FromTheStart, Later, AtFirstLarge, Later]);
    }

    #[test]
    fn a_rail_that_was_idle_gets_its_whole_time() {
        for (pace, limit) in [(Pace::Slow, TIMEOUT), (Pace::Brisk, 6 * BRISK_INTERVAL)] {
            let mut watch = Watch::default();
            watch.rails[1].post(8, true);
            let waited = time_to_stick(&mut watch, pace, Duration::from_secs(100), limit);
            assert_eq!(waited, limit);
        }
    }

    #[test]
    fn a_busy_link_that_fails_over_probes_no_more_than_any_other() {
        let mut watch = Watch::default();
        for now in (0..400).map(|ticks| TICK * ticks) {
            watch.rails[1].post(8, true);
            watch.rails[1].hear();
            if watch.probe(Pace::Brisk, now, TIMEOUT) {
                watch.on_answer(watch.probes, now, max_watched(true, TIMEOUT));
            }
        }
        assert_eq!(watch.probes, 9);
    }
}
