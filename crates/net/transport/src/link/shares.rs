//! Chooses the rails of a message, and how much each carries.
//!
//! Shares are equal until the rails' measured speeds differ. Unequal shares are then tried, and
//! stay only if the link as a whole gets faster: where the CPU is the limit, the rail that is
//! served last looks slow and is not.

mod balance;
mod meter;

use std::iter::once;
use std::ops::Range;
use std::time::Duration;

use arrayvec::ArrayVec;
use fabtrace_fabric::{FirstRail, MAX_RAILS};

use self::balance::Balance;
use self::meter::{LinkMeter, Meter, Reading};
use super::stripe;

/// Speeds are judged over this long, and this many segments on each rail, at least.
const WINDOW: Duration = Duration::from_millis(100);
const MIN_SAMPLES: u32 = 4;
/// The ratio of the rails' mean speed to the slowest's from which unequal shares are worth a try.
const UNEVEN: f64 = 1.1;
/// For how long, and for how many messages, that must hold. A diagnosis compares segments of like
/// size, and has nothing else to go on until the gain is proven.
const CONFIRM_FOR: Duration = Duration::from_secs(1);
const CONFIRM_MESSAGES: u32 = 48;
/// For this many windows after the shares jump, a link's speed is not its own: queues move from one
/// rail to another, and rails spend what their shapers have saved. New shares also need finding.
const SETTLING: u32 = 2;
const FINDING: u32 = 5;
/// Over how many windows the link's speed is then taken.
const JUDGED: u32 = 4;
/// Unequal shares must gain this much, and this power of what they promise.
const MIN_GAIN: f64 = 1.08;
const PROMISE_KEPT: f64 = 0.4;
/// No noise explains this gain, and equal shares cost too much to stay on them. They end with the
/// first window that is within this factor of their last speed.
const PLAIN_GAIN: f64 = 3.0;
const ALIKE: f64 = 1.25;
/// A trial that has too little traffic to end in this time starts over.
const TRIAL_LIMIT: Duration = Duration::from_secs(30);
/// The outcome stands for this long, and twice as long each time it is the same again.
const FIRST_TERM: Duration = Duration::from_secs(10);
const MAX_TERM: Duration = Duration::from_secs(160);

/// The operations under way on each rail, when the first may step in. A segment would otherwise
/// wait for a whole other one. Under a longer queue the caller is needed to keep that queue fed.
const OTHERS_JUST_FULL: [u32; MAX_RAILS] = [0, 1, 1, 1];

/// Some of a link's rails.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct RailSet(u8);

impl RailSet {
    /// The rails, from 0 on, for which `members` is true.
    #[inline]
    pub(super) fn of(members: impl Iterator<Item = bool>) -> Self {
        Self(
            members
                .enumerate()
                .fold(0, |set, (rail, is)| set | u8::from(is) << rail),
        )
    }

    #[inline]
    pub(super) fn len(self) -> u8 {
        self.0.count_ones() as u8
    }

    #[inline]
    pub(super) fn without(self, rail: u8) -> Self {
        Self(self.0 & !(1 << rail))
    }

    pub(super) fn iter(self) -> impl Iterator<Item = u8> + Clone {
        (0..MAX_RAILS as u8).filter(move |rail| self.0 >> rail & 1 != 0)
    }

    /// The first from `rail` on, going round.
    #[inline]
    pub(super) fn first_from(self, rail: u8) -> Option<u8> {
        let later = self.0 >> rail << rail;
        (self.0 != 0).then(|| if later == 0 { self.0 } else { later }.trailing_zeros() as u8)
    }

    fn each(self, values: [f64; MAX_RAILS]) -> impl Iterator<Item = f64> {
        self.iter().map(move |rail| values[usize::from(rail)])
    }

    fn sum(self, values: [f64; MAX_RAILS]) -> f64 {
        self.each(values).sum()
    }

    fn max(self, values: [f64; MAX_RAILS]) -> f64 {
        self.each(values).fold(0.0, f64::max)
    }

    /// The mean of its rails' values, over the least.
    fn unevenness(self, values: [f64; MAX_RAILS]) -> f64 {
        self.sum(values) / f64::from(self.len()) / self.each(values).fold(f64::MAX, f64::min)
    }
}

/// `even` is the link's speed with equal shares.
#[derive(Debug, Clone, Copy)]
enum Mode {
    /// Unequal shares are not tried before `until`, unless the speed falls to half of `speed`.
    Equal {
        until: Duration,
        speed: f64,
    },
    Trying {
        until: Duration,
        even: f64,
    },
    /// `promise` is that of the shares when they gave `gain`.
    Unequal {
        until: Duration,
        gain: f64,
        promise: f64,
    },
}

impl Mode {
    const FRESH: Self = Self::Equal {
        until: Duration::ZERO,
        speed: 0.0,
    };
}

/// Unequal shares that have proved themselves.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Weights {
    pub(super) rails: RailSet,
    pub(super) shares: [f64; MAX_RAILS],
    /// The link's speed, over its speed with equal shares.
    pub(super) gain: f64,
}

/// A message's segments, with their rails. Where no rail is in use, they have none yet.
pub(super) type Cut = ArrayVec<(Option<u8>, Range<usize>), MAX_RAILS>;

#[derive(Debug)]
pub(super) struct Shares {
    min_stripe: usize,
    first_rail: FirstRail,
    /// Where the next segment starts to look for a rail. Rotating spreads small messages.
    next_rail: u8,
    mode: Mode,
    /// Changes whenever the shares jump, so that messages from before are not measured.
    round: u32,
    term: Duration,
    balance: Balance,
    /// What the last trial gained, if it paid. It takes two in a row to prove the shares, since a
    /// link's speed also changes for other reasons.
    last_gain: Option<f64>,
    /// The link's speed with equal shares before that trial.
    last_even: f64,
    proven: Option<Weights>,
    meters: [Meter; MAX_RAILS],
    whole: LinkMeter,
    reviewed: Duration,
    /// How many windows this round has had, and what the link did in those that count.
    windows: u32,
    judged: Reading,
    /// Since when equal shares have shown unequal speeds.
    uneven: Option<Duration>,
}

impl Shares {
    pub(super) fn new(min_stripe: usize, first_rail: FirstRail) -> Self {
        Self {
            min_stripe,
            first_rail,
            next_rail: 0,
            mode: Mode::FRESH,
            round: 0,
            term: FIRST_TERM,
            balance: Balance::new(RailSet::default()),
            last_gain: None,
            last_even: 0.0,
            proven: None,
            meters: Default::default(),
            whole: LinkMeter::default(),
            reviewed: Duration::ZERO,
            windows: 0,
            judged: Reading::default(),
            uneven: None,
        }
    }

    pub(super) fn proven(&self) -> Option<Weights> {
        self.proven
    }

    /// What to give back with the measurements of a message that is cut now.
    #[inline]
    pub(super) fn round(&self) -> u32 {
        self.round
    }

    /// The next of `rails` in turn.
    #[inline]
    pub(super) fn pick(&mut self, rails: RailSet) -> Option<u8> {
        let rail = rails.first_from(self.next_rail)?;
        self.next_rail = rail + 1;
        Some(rail)
    }

    /// `pending` counts the operations that are under way on each rail.
    #[inline]
    pub(super) fn cut(
        &mut self,
        size: usize,
        mut rails: RailSet,
        pending: [u32; MAX_RAILS],
    ) -> Cut {
        if !matches!(self.mode, Mode::Equal { .. }) && rails == self.balance.rails && size > 0 {
            return self.cut_unequally(size);
        }
        let ranges = stripe::segments(size, rails.len().max(1).into(), self.min_stripe);
        // With fewer rails the first is too large a share of them.
        let has_all = usize::from(rails.len()) == MAX_RAILS;
        let mut first = None;
        match self.first_rail {
            _ if !has_all => {}
            FirstRail::Spared | FirstRail::Halved if ranges.len() < MAX_RAILS => {
                let steps_in = self.first_rail == FirstRail::Halved && pending == OTHERS_JUST_FULL;
                (first, rails) = (steps_in.then_some(0), rails.without(0));
            }
            FirstRail::Halved => return self.cut_halving_first(size),
            FirstRail::Spared | FirstRail::Equal => {}
        }
        let mut next_rail = || first.take().or_else(|| self.pick(rails));
        ranges.map(|range| (next_rail(), range)).collect()
    }

    /// For a message that is large enough for every rail.
    fn cut_halving_first(&self, size: usize) -> Cut {
        let first = stripe::fit(self.min_stripe.max(size / (2 * MAX_RAILS - 1)));
        let others = stripe::segments(size - first, MAX_RAILS - 1, self.min_stripe);
        let others = others.map(|range| first + range.start..first + range.end);
        (0..).map(Some).zip(once(0..first).chain(others)).collect()
    }

    /// The fastest rail comes last, and takes what rounding leaves.
    fn cut_unequally(&self, size: usize) -> Cut {
        let share = |rail: u8| self.balance.shares[usize::from(rail)];
        let mut rails: ArrayVec<u8, MAX_RAILS> = self.balance.rails.iter().collect();
        rails.sort_unstable_by(|&a, &b| share(a).total_cmp(&share(b)));
        let (mut cut, mut start, fastest) = (Cut::new(), 0, rails.pop());
        for rail in rails {
            let len = stripe::fit(1.max((size as f64 * share(rail)) as usize));
            if start + len < size {
                cut.push((Some(rail), start..start + len));
                start += len;
            }
        }
        cut.push((fastest, start..size));
        cut
    }

    /// Takes when a message's segments began and landed, each with its rail and size.
    #[inline]
    pub(super) fn measure(
        &mut self,
        round: u32,
        segments: impl Iterator<Item = (u8, usize, Range<Duration>)>,
    ) {
        let (counts, mut size) = (round == self.round, 0);
        let mut whole = Duration::MAX..Duration::ZERO;
        for (rail, len, time) in segments {
            whole = whole.start.min(time.start)..whole.end.max(time.end);
            self.meters[usize::from(rail)].add(len, time, counts);
            size += len;
        }
        self.whole.add(size, whole, counts);
    }

    /// Adjusts the shares of `rails` to what has been measured. Call it at every tick.
    pub(super) fn review(&mut self, rails: RailSet, now: Duration) {
        if rails != self.balance.rails {
            (self.balance, self.term) = (Balance::new(rails), FIRST_TERM);
            return self.give_up(Mode::FRESH);
        }
        if let Mode::Trying { until, .. } | Mode::Unequal { until, .. } = self.mode
            && now >= until
        {
            // Only equal shares can show what unequal ones gain.
            return self.switch(Mode::FRESH);
        }
        let is_measured =
            |rail: u8| self.meters[usize::from(rail)].reading().samples >= MIN_SAMPLES;
        if now < self.reviewed + WINDOW || rails.len() < 2 || !rails.iter().all(is_measured) {
            return;
        }
        // The shares wait to see what their last move did, however long the queues are.
        let whole = self.whole.meter.reading();
        if !matches!(self.mode, Mode::Equal { .. }) && whole.busy.as_secs_f64() < whole.latency() {
            return;
        }
        (self.reviewed, self.windows) = (now, self.windows.saturating_add(1));
        let (readings, whole) = (
            self.meters.each_mut().map(Meter::take),
            self.whole.meter.take(),
        );
        match self.mode {
            Mode::Equal { until, speed } => {
                let may_try = now >= until || whole.speed() <= speed / 2.0;
                self.review_equal(&readings, whole, may_try, now);
            }
            Mode::Trying { even, .. } => {
                self.balance.approach(&readings);
                let unsettled = self.last_gain.map_or(FINDING, |_| SETTLING);
                if self.windows > unsettled {
                    self.judged.extend(whole);
                }
                if self.windows >= unsettled + JUDGED {
                    self.conclude(self.judged.speed(), even, now);
                }
            }
            Mode::Unequal { gain, promise, .. } => {
                self.balance.approach(&readings);
                self.prove(gain);
                if self.balance.promise() < UNEVEN.sqrt() {
                    self.term = FIRST_TERM;
                    self.give_up(Mode::FRESH);
                } else if self.balance.promise() > 2.0 * promise {
                    // The rail has got worse, and the gain is out of date.
                    self.last_gain = None;
                    self.switch(Mode::FRESH);
                }
            }
        }
    }

    /// Takes the link's speed while the rails' speeds differ, and starts a trial once it is sure.
    fn review_equal(
        &mut self,
        readings: &[Reading; MAX_RAILS],
        whole: Reading,
        may_try: bool,
        now: Duration,
    ) {
        let is_again = self.last_gain.is_some() || self.proven.is_some();
        let is_plain =
            self.last_gain >= Some(PLAIN_GAIN) && whole.speed() <= ALIKE * self.last_even;
        if is_again && !is_plain && self.windows <= SETTLING {
            return;
        }
        let rails = self.balance.rails;
        if !may_try || rails.unevenness(self.balance.speeds(readings)) < UNEVEN {
            (self.proven, self.last_gain, self.uneven) = (None, None, None);
            self.judged = Reading::default();
            return;
        }
        self.judged.extend(whole);
        let since = *self.uneven.get_or_insert(now);
        let is_sure = match is_again {
            true => is_plain || self.windows >= SETTLING + JUDGED,
            false => now >= since + CONFIRM_FOR && self.judged.samples >= CONFIRM_MESSAGES,
        };
        if is_sure {
            if !is_again {
                self.balance = Balance::new(rails);
                self.balance.approach(readings);
            }
            self.switch(Mode::Trying {
                until: now + TRIAL_LIMIT,
                even: self.judged.speed(),
            });
        }
    }

    fn conclude(&mut self, speed: f64, even: f64, now: Duration) {
        let promise = self.balance.promise();
        // What shares gain beyond their promise has another cause. And a rail that only waits for
        // the CPU looks ever slower as its share shrinks, so that they promise much and gain little.
        let gain = promise.min(speed / even);
        let pays = gain >= promise.powf(PROMISE_KEPT).clamp(MIN_GAIN, PLAIN_GAIN);
        let before = self.last_gain.replace(gain);
        self.last_even = even;
        if pays && before.is_none() {
            return self.switch(Mode::FRESH);
        }
        if pays != self.proven.is_some() {
            self.term = FIRST_TERM;
        }
        let until = now + self.term;
        self.term = MAX_TERM.min(2 * self.term);
        match before.filter(|_| pays) {
            Some(before) => {
                let gain = gain.min(before);
                self.mode = Mode::Unequal {
                    until,
                    gain,
                    promise,
                };
                self.prove(gain);
            }
            None => self.give_up(Mode::Equal {
                until,
                speed: speed.max(even),
            }),
        }
    }

    fn give_up(&mut self, mode: Mode) {
        (self.proven, self.last_gain) = (None, None);
        self.switch(mode);
    }

    fn prove(&mut self, gain: f64) {
        let Balance { rails, shares, .. } = self.balance;
        self.proven = Some(Weights {
            rails,
            shares,
            gain,
        });
    }

    fn switch(&mut self, mode: Mode) {
        (self.mode, self.round) = (mode, self.round.wrapping_add(1));
        (self.windows, self.judged, self.uneven) = (0, Reading::default(), None);
        for meter in self.meters.iter_mut().chain([&mut self.whole.meter]) {
            meter.take();
        }
    }
}

#[cfg(test)]
mod tests;
