//! How the two ends of a link agree to leave a rail, and to take it up again.
//!
//! The time from taking a rail up to leaving it is an *epoch*. It ends only when nothing that was
//! posted in it can still arrive: either both ends have drained, or both have closed their
//! endpoints. The ends never take back either flag, so both come to the same answer.

use std::time::Duration;

use fabtrace_fabric::Address;
use fabtrace_sink::event::Fault;

use crate::wire::{Phase, RailStatus};

/// How long two ends that are leaving may take to drain, before they close instead.
const DRAIN_LIMIT: Duration = Duration::from_millis(500);
/// A rail is kept out for this long after a failure, and twice as long after each further one.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(6);
/// After this long in use, a rail's earlier failures no longer count.
const FORGIVEN_AFTER: Duration = Duration::from_secs(60);
const TRIAL_PAUSE: Duration = Duration::from_millis(500);
/// A rail that was left for no fault of its own counts as lost if it is not back after this long.
const MAX_MISSED: Duration = Duration::from_secs(3);
/// Trials start afresh this often. TCP waits ever longer to resend, rxm does not try a failed
/// connection again, and efa may never end a write whose packets failed.
const TRIAL_LIMIT: Duration = Duration::from_millis(2500);

/// What a standing needs to know of the rest of the link.
#[derive(Debug, Clone, Copy)]
pub(super) struct Facts {
    /// All that this end posted has ended without an error, and the peer has counted it.
    pub(super) is_drained: bool,
    /// The endpoint is open, and not about to be renewed.
    pub(super) is_ready: bool,
    /// If trials have failed, a new endpoint is worth its cost.
    pub(super) needs_renewal: bool,
}

/// What the link is to do. All but `Try` change what the peer is told.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// Nothing else.
    Tell,
    /// Have the endpoint renewed, and call [`Standing::on_closed`] then.
    Renew,
    /// Have sent again what did not arrive in `epoch`. After a failure, `fence` is how long it
    /// took to end.
    End { epoch: u32, fence: Option<Duration> },
    /// Call [`Standing::offer`] with the endpoint's address.
    Offer,
    /// Add [`Standing::their_address`].
    Meet,
    /// Write a trial, and call [`Standing::on_trial`] with its outcome.
    Try,
    /// Use the rail.
    Use,
}

/// A failure that both ends know of, until the rail is in use again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Loss {
    pub(super) fault: Fault,
    pub(super) since: Duration,
}

#[derive(Debug)]
pub(super) struct Standing {
    own: RailStatus,
    theirs: RailStatus,
    is_in_use: bool,
    /// When the present phase began, or the use of the rail.
    since: Duration,
    /// When the peer was seen to be leaving too.
    both_left: Option<Duration>,
    /// Whether it was in use until it began to leave.
    was_in_use: bool,
    has_asked: bool,
    /// Whether the endpoint has been closed since the peer last had leave to write.
    is_sealed: bool,
    /// For how long a running peer and this end have failed to take up a rail that did not fail.
    missed_for: Duration,
    /// When to offer or to try next; `None` while a trial is out.
    resume: Option<Duration>,
    failures: u32,
    loss: Option<Loss>,
}

impl Standing {
    /// A new link uses each rail without a trial.
    pub(super) fn new(address: Address, now: Duration) -> Self {
        let own = RailStatus {
            phase: Phase::Passed,
            address,
            ..RailStatus::default()
        };
        Self {
            theirs: own.clone(),
            own,
            is_in_use: true,
            since: now,
            both_left: None,
            was_in_use: false,
            has_asked: false,
            is_sealed: false,
            missed_for: Duration::ZERO,
            resume: Some(now),
            failures: 0,
            loss: None,
        }
    }

    #[inline]
    pub(super) fn epoch(&self) -> u32 {
        self.own.epoch
    }

    #[inline]
    pub(super) fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    #[inline]
    pub(super) fn is_in_use_in(&self, epoch: u32) -> bool {
        self.is_in_use && self.own.epoch == epoch
    }

    pub(super) fn in_use_for(&self, now: Duration) -> Option<Duration> {
        self.is_in_use.then(|| now.saturating_sub(self.since))
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.own.phase == Phase::Leaving
    }

    pub(super) fn is_out(&self) -> bool {
        self.own.phase == Phase::Out
    }

    /// Whether closing the endpoint now would cost this link nothing more.
    pub(super) fn can_spare_endpoint(&self) -> bool {
        self.is_out() || (self.is_leaving() && (self.has_asked || self.own.closed))
    }

    /// Whether the rail failed, can bring nothing more, and has not come back.
    #[inline]
    pub(super) fn is_fenced_off(&self) -> bool {
        self.loss.is_some() && self.is_sealed
    }

    pub(super) fn loss(&self) -> Option<Loss> {
        self.loss
    }

    /// How often it has failed lately.
    pub(super) fn failures(&self) -> u32 {
        self.failures
    }

    pub(super) fn their_address(&self) -> &Address {
        &self.theirs.address
    }

    pub(super) fn status(&self, arrived: u64) -> RailStatus {
        RailStatus {
            arrived,
            ..self.own.clone()
        }
    }

    /// Stops the use of the rail, and returns whether that is news. With no `fault`, the rail is
    /// taken up again as soon as it can be.
    pub(super) fn leave(&mut self, fault: Option<Fault>, now: Duration) -> bool {
        let (begins, fails) = (
            !self.is_leaving(),
            self.own.fault.is_none() && fault.is_some(),
        );
        if begins {
            if self.in_use_for(now) >= Some(FORGIVEN_AFTER) {
                self.failures = 0;
            }
            self.was_in_use = std::mem::take(&mut self.is_in_use);
            (self.own.phase, self.since) = (Phase::Leaving, now);
            self.resume = self.resume.or(Some(now));
        }
        if fails {
            let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(self.failures));
            (self.own.fault, self.resume) = (fault, Some(now + pause.min(MAX_PAUSE)));
            self.failures = self.failures.saturating_add(1);
        }
        begins || fails
    }

    /// Whether it is out of use, and not known to have failed.
    pub(super) fn is_missed(&self) -> bool {
        !self.is_in_use && self.loss.is_none()
    }

    /// Counts time in which the peer was seen to run.
    pub(super) fn watch(&mut self, watched: Duration, now: Duration) {
        if self.is_missed() && !self.is_leaving() {
            self.missed_for += watched;
            self.loss = (self.missed_for >= MAX_MISSED).then(|| Loss {
                fault: Fault::RailDead,
                since: now.saturating_sub(self.missed_for),
            });
        }
    }

    /// Takes the peer's newest status, unless no peer could have it.
    pub(super) fn hear(&mut self, theirs: &RailStatus) -> Result<(), &'static str> {
        match theirs.epoch.wrapping_sub(self.own.epoch) {
            0 | u32::MAX => {}
            1 if self.own.drained || self.own.closed => {}
            _ => return Err("it ended a rail's epoch on its own"),
        }
        self.theirs = theirs.clone();
        Ok(())
    }

    /// Takes note that the endpoint was closed, and returns whether that is news.
    pub(super) fn on_closed(&mut self) -> bool {
        self.is_sealed = true;
        self.is_leaving() && !std::mem::replace(&mut self.own.closed, true)
    }

    pub(super) fn offer(&mut self, address: Address) {
        self.own.address = address;
    }

    /// Takes the outcome of a trial in `epoch`, or `None` if the fabric had no room for it.
    pub(super) fn on_trial(&mut self, epoch: u32, has_landed: Option<bool>, now: Duration) {
        if (self.own.epoch, self.own.phase) != (epoch, Phase::Trying) {
            return;
        }
        self.resume = Some(match has_landed {
            Some(false) => now + TRIAL_PAUSE,
            Some(true) => now,
            None => now + Duration::from_nanos(1),
        });
        if has_landed == Some(true) {
            (self.own.phase, self.is_sealed) = (Phase::Passed, false);
        }
    }

    /// What to do next. Call it until it has nothing.
    pub(super) fn step(&mut self, facts: Facts, now: Duration) -> Option<Step> {
        use Phase::{Leaving, Offered, Out, Passed, Trying};
        let theirs = match self.theirs.epoch == self.own.epoch {
            true => self.theirs.phase,
            false => Out,
        };
        // An endpoint that was closed for another link's sake fails what the peer had under way.
        let their_fault = self.theirs.fault.filter(|_| !self.own.closed);
        if theirs == Leaving && self.leave(their_fault, now) {
            return Some(Step::Tell);
        }
        let is_explained = theirs == Leaving && self.theirs.closed && self.theirs.fault.is_none();
        if is_explained && self.loss.is_none() && self.own.fault.take().is_some() {
            (self.failures, self.resume) = (self.failures - 1, Some(now));
        }
        let is_due = self.resume.is_some_and(|resume| now >= resume);
        let (phase, step) = match (self.own.phase, theirs) {
            (Leaving, _) => return self.step_out(facts, now),
            (Out, _) if is_due && facts.is_ready => (Offered, Step::Offer),
            (Offered, Offered | Trying | Passed) => (Trying, Step::Meet),
            (Trying, Trying | Passed) if now >= self.since + TRIAL_LIMIT => {
                self.leave(None, now);
                return Some(Step::Tell);
            }
            (Trying, Trying | Passed) if is_due => {
                self.resume = None;
                return Some(Step::Try);
            }
            (Passed, Passed) if !self.is_in_use => {
                (self.is_in_use, self.loss, self.missed_for) = (true, None, Duration::ZERO);
                (Passed, Step::Use)
            }
            _ => return None,
        };
        (self.own.phase, self.since) = (phase, now);
        Some(step)
    }

    fn step_out(&mut self, facts: Facts, now: Duration) -> Option<Step> {
        if facts.is_drained && !std::mem::replace(&mut self.own.drained, true) {
            return Some(Step::Tell);
        }
        // Until the peer has left too, it may be the peer that failed and not the rail.
        let has_moved_on = self.theirs.epoch == self.own.epoch.wrapping_add(1);
        let is_level = self.theirs.epoch == self.own.epoch && self.theirs.phase == Phase::Leaving;
        if !(has_moved_on || is_level) {
            return None;
        }
        if let (Some(fault), None) = (self.own.fault, self.loss) {
            let since = self.since;
            self.loss = Some(Loss { fault, since });
            return Some(Step::Tell);
        }
        let (own, theirs) = (&self.own, &self.theirs);
        let is_over =
            has_moved_on || (own.drained && theirs.drained) || (own.closed && theirs.closed);
        let is_late = !is_over && now >= *self.both_left.get_or_insert(now) + DRAIN_LIMIT;
        let is_suspect = own.fault.is_some() || (facts.needs_renewal && !self.was_in_use);
        if (is_late || is_suspect) && !own.closed && !std::mem::replace(&mut self.has_asked, true) {
            return Some(Step::Renew);
        }
        is_over.then(|| self.end(now))
    }

    fn end(&mut self, now: Duration) -> Step {
        let (epoch, took) = (self.own.epoch, now.saturating_sub(self.since));
        let fence = self.own.fault.map(|_| took);
        self.own = RailStatus {
            epoch: epoch.wrapping_add(1),
            ..RailStatus::default()
        };
        (self.both_left, self.was_in_use, self.has_asked) = (None, false, false);
        Step::End { epoch, fence }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(25);

    /// Two ends, over a rail that works or not. Each hears the other only by chance.
    struct Pair {
        ends: [Standing; 2],
        /// Whether each has something under way that may yet arrive.
        in_flight: [bool; 2],
        has_closed: [bool; 2],
        works: bool,
        now: Duration,
        rng: fastrand::Rng,
    }

    impl Pair {
        fn new(seed: u64) -> Self {
            Self {
                ends: [(); 2].map(|()| Standing::new(Address::new(), Duration::ZERO)),
                in_flight: [false; 2],
                has_closed: [false; 2],
                works: true,
                now: Duration::ZERO,
                rng: fastrand::Rng::with_seed(seed),
            }
        }

        fn tick(&mut self) {
            self.now += TICK;
            for me in 0..2 {
                if self.rng.bool() {
                    let theirs = self.ends[1 - me].status(0);
                    self.ends[me].hear(&theirs).unwrap();
                }
                let end = &mut self.ends[me];
                self.in_flight[me] &= !(self.works && self.rng.bool());
                self.in_flight[me] |= end.is_in_use() && self.rng.bool();
                let facts = Facts {
                    is_drained: !self.in_flight[me],
                    is_ready: true,
                    needs_renewal: true,
                };
                while let Some(step) = end.step(facts, self.now) {
                    match step {
                        Step::Renew => {
                            end.on_closed();
                            self.has_closed[me] = true;
                        }
                        Step::End { .. } => {
                            let is_safe =
                                |me: usize| !self.in_flight[me] || self.has_closed[1 - me];
                            assert!(is_safe(0) && is_safe(1), "a late write could land");
                            self.in_flight = [false; 2];
                        }
                        Step::Try if self.works => end.on_trial(end.epoch(), Some(true), self.now),
                        Step::Meet => self.has_closed[me] = false,
                        _ => {}
                    }
                }
            }
        }

        /// How long it takes until both ends use the rail.
        fn recover(&mut self) -> Duration {
            let began = self.now;
            while !self.ends.iter().all(Standing::is_in_use) {
                self.tick();
                assert!(
                    self.now - began < Duration::from_secs(10),
                    "{:?}",
                    self.ends
                );
            }
            self.now - began
        }
    }

    #[test]
    fn an_epoch_ends_only_when_nothing_can_arrive_and_the_rail_always_returns() {
        for seed in 0..200 {
            let mut pair = Pair::new(seed);
            for _ in 0..1000 {
                match pair.rng.u8(..100) {
                    0 => pair.works = !pair.works,
                    me @ 1..5 => {
                        let fault = pair.rng.bool().then_some(Fault::RailDead);
                        pair.ends[usize::from(me % 2)].leave(fault, pair.now);
                    }
                    _ => pair.tick(),
                }
            }
            pair.works = true;
            pair.recover();
        }
    }

    #[test]
    fn a_rail_that_flaps_is_kept_out_longer_until_it_has_worked_for_a_while() {
        let mut pair = Pair::new(1);
        let flap = |pair: &mut Pair| {
            pair.ends[0].leave(Some(Fault::RailDead), pair.now);
            pair.recover()
        };
        let outages: Vec<_> = (0..40).map(|_| flap(&mut pair)).collect();
        assert!(
            outages[1..6].is_sorted() && outages[39] >= MAX_PAUSE,
            "{outages:?}"
        );
        pair.now += FORGIVEN_AFTER;
        assert!(flap(&mut pair) < Duration::from_secs(1));
    }

    #[test]
    fn a_rail_is_not_lost_while_the_peer_does_not_answer() {
        let mut end = Standing::new(Address::new(), Duration::ZERO);
        let facts = Facts {
            is_drained: false,
            is_ready: true,
            needs_renewal: true,
        };
        end.leave(Some(Fault::Fabric), Duration::ZERO);
        assert_eq!(end.step(facts, Duration::from_secs(3600)), None);
        assert_eq!((end.loss(), end.is_in_use()), (None, false));
    }
}
