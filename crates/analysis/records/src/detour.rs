//! What a link has done about one of its rails: done without it, or changed its share.
//!
//! Each sums up any number of events in a fixed size, so it outlasts the ring.

use fabtrace_sink::event::{Outcome, RailLost, RailRestored, RailReweighted};

use crate::Timed;
use crate::layout::choice;

/// Busy CPUs alone can make unequal shares faster, though by less than this.
const MIN_GAIN_PERCENT: u32 = 125;
/// A slow rail has at most this part of the other rails' average speed.
const MAX_SLOW_SPEED: f64 = 0.6;

/// The words of either entry that come before its record.
pub(crate) const STATE_WORDS: usize = 8;
pub(crate) type State = [u64; STATE_WORDS];

/// The losses of one rail of one link.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Outage {
    /// The latest loss.
    pub lost: Timed<RailLost>,
    /// When and how that ended, unless the rail is still out.
    pub ended: Option<Timed<Outcome>>,
    /// How many losses there have been.
    pub losses: u64,
    /// When the two before the latest were, oldest first; 0 for one that there was not.
    pub earlier_ns: [u64; 2],
    /// How long those that have ended lasted, summed,
    pub out_ns: u64,
    /// and the longest of them.
    pub longest_ns: u64,
    /// How much this end has sent again.
    pub resent_bytes: u64,
}

impl Outage {
    pub(crate) fn lose(&mut self, lost: Timed<RailLost>) {
        // A process that is its own peer tells of both ends.
        if self.losses == 0 || self.ended.is_some() {
            self.earlier_ns = [self.earlier_ns[1], self.lost.time_ns];
            (self.lost, self.ended, self.losses) = (lost, None, self.losses + 1);
        }
    }

    pub(crate) fn end(&mut self, time_ns: u64, restored: &RailRestored) {
        if self.ended.is_none() {
            let event = restored.outcome;
            self.ended = Some(Timed { time_ns, event });
            self.out_ns = self.out_ns.saturating_add(restored.duration_ns);
            self.longest_ns = self.longest_ns.max(restored.duration_ns);
        }
    }

    pub(crate) fn pack(&self) -> State {
        let ended = self.ended.map(|it| (it.time_ns.max(1), it.event as u64));
        let (ended_ns, outcome) = ended.unwrap_or_default();
        [
            ended_ns,
            outcome,
            self.losses,
            self.earlier_ns[0],
            self.earlier_ns[1],
            self.out_ns,
            self.longest_ns,
            self.resent_bytes,
        ]
    }

    pub(crate) fn unpack(lost: Timed<RailLost>, state: State) -> Self {
        let [time_ns, outcome, losses, first, second, sums @ ..] = state;
        let [out_ns, longest_ns, resent_bytes] = sums;
        let event = choice(Outcome::ALL, outcome);
        Self {
            lost,
            ended: (time_ns != 0).then_some(Timed { time_ns, event }),
            losses,
            earlier_ns: [first, second],
            out_ns,
            longest_ns,
            resent_bytes,
        }
    }
}

/// The shares that one link has given one of its rails.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Weighting {
    /// The latest change. It holds unless its share is 0.
    pub latest: Timed<RailReweighted>,
    /// For how long before that change the shares had shown this rail to be slow, summed,
    pub slow_ns: u64,
    /// and when the last of that time ended.
    pub slow_until_ns: u64,
    /// The latest change that showed it to be slow: the rail's share, or 0 if none did,
    pub slow_share_permille: u32,
    /// how many rails there were,
    pub slow_rails: u8,
    /// and what the link gained.
    pub slow_gain_percent: u32,
}

/// A rail's speed as a part of the other rails' average, by its share of what all of them carry.
fn speed(share_permille: u32, rails: u8) -> Option<f64> {
    let (share, others) = (f64::from(share_permille), f64::from(rails) - 1.0);
    ((1..1000).contains(&share_permille) && rails > 1).then(|| share * others / (1e3 - share))
}

impl Weighting {
    /// Whether the shares that hold now show this rail to be slow.
    pub fn is_slow(&self) -> bool {
        let now = &self.latest.event;
        now.gain_percent >= MIN_GAIN_PERCENT
            && speed(now.share_permille, now.rails).is_some_and(|it| it <= MAX_SLOW_SPEED)
    }

    /// Its speed as a part of the other rails' average when it was last slow, if it ever was.
    pub fn slow_speed(&self) -> Option<f64> {
        speed(self.slow_share_permille, self.slow_rails)
    }

    pub(crate) fn change(&mut self, change: Timed<RailReweighted>) {
        if self.is_slow() {
            let lasted_ns = change.time_ns.saturating_sub(self.latest.time_ns);
            self.slow_ns = self.slow_ns.saturating_add(lasted_ns);
            self.slow_until_ns = change.time_ns;
        }
        self.latest = change;
        if self.is_slow() {
            self.slow_share_permille = change.event.share_permille;
            self.slow_rails = change.event.rails;
            self.slow_gain_percent = change.event.gain_percent;
        }
    }

    pub(crate) fn pack(&self) -> State {
        let (share, gain) = (self.slow_share_permille, self.slow_gain_percent);
        let (share, rails, gain) = (share.into(), self.slow_rails.into(), gain.into());
        [
            self.slow_ns,
            self.slow_until_ns,
            share,
            rails,
            gain,
            0,
            0,
            0,
        ]
    }

    pub(crate) fn unpack(latest: Timed<RailReweighted>, state: State) -> Self {
        let [slow_ns, slow_until_ns, share, rails, gain, ..] = state;
        Self {
            latest,
            slow_ns,
            slow_until_ns,
            slow_share_permille: share as u32,
            slow_rails: rails as u8,
            slow_gain_percent: gain as u32,
        }
    }
}
