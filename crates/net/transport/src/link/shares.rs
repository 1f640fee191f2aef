//! Chooses the rails of a message, and how much each carries.
//!
//! Shares are equal until the rails' measured speeds differ. Unequal shares are then tried, and
//! stay only if the link as a whole gets faster: where the CPU is the limit, the rail that is
//! served last looks slow and is not.

use std::ops::Range;
use std::time::Duration;

use arrayvec::ArrayVec;
use fabtrace_fabric::MAX_RAILS;

use super::stripe;

/// Speeds are judged over this long, and this many segments on each rail, at least.
const WINDOW: Duration = Duration::from_millis(100);
const MIN_SAMPLES: u32 = 4;
/// The ratio of the fastest rail to the slowest from which unequal shares are worth a try.
const UNEVEN: f64 = 1.2;
/// For how long, and for how many messages, that must hold. A diagnosis compares segments of like
/// size, and has nothing else to go on until the gain is proven.
const CONFIRM_FOR: Duration = Duration::from_secs(1);
const CONFIRM_MESSAGES: u32 = 48;
/// How many windows they get, and how much faster they must be in the last.
const TRIAL_WINDOWS: u8 = 4;
const MIN_GAIN: f64 = 1.08;
/// The outcome stands for this long, and twice as long each time it is the same again.
const FIRST_TERM: Duration = Duration::from_secs(10);
const MAX_TERM: Duration = Duration::from_secs(160);
/// How far towards the speeds the shares move in a window.
const MIN_STRIDE: f64 = 0.02;
const MAX_STRIDE: f64 = 0.5;
/// A rail with eight times the latency of the others counts as a sixth slower.
const EASING: f64 = 0.08;
/// Even the slowest rail carries a little, so that its recovery shows.
const MIN_SHARE: f64 = 1.0 / 256.0;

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
}

/// Bytes delivered, over the time in which any were under way.
#[derive(Debug, Clone, Copy, Default)]
struct Meter {
    bytes: u64,
    busy: Duration,
    /// The sum of each sample's own time.
    waited: Duration,
    samples: u32,
    until: Duration,
}

impl Meter {
    #[inline]
    fn add(&mut self, bytes: usize, time: Range<Duration>, counts: bool) {
        if counts {
            self.bytes += bytes as u64;
            self.busy += time.end.saturating_sub(time.start.max(self.until));
            self.waited += time.end.saturating_sub(time.start);
            self.samples += 1;
        }
        self.until = self.until.max(time.end);
    }

    /// Its speed in bytes a second. A new window begins.
    fn take(&mut self) -> f64 {
        let speed = self.bytes as f64 / self.busy.as_secs_f64().max(1e-9);
        *self = Self {
            until: self.until,
            ..Self::default()
        };
        speed
    }

    /// How long a sample took on average, in seconds.
    fn latency(&self) -> f64 {
        self.waited.as_secs_f64().max(1e-9) / f64::from(self.samples.max(1))
    }
}

/// `even` is the link's speed with equal shares.
#[derive(Debug, Clone, Copy)]
enum Mode {
    /// Unequal shares are not tried before `until`, unless the speed falls to half of `speed`.
    Equal { until: Duration, speed: f64 },
    Trying {
        until: Duration,
        even: f64,
        windows: u8,
    },
    /// `spread` is that of the shares when they gave `gain`.
    Unequal {
        until: Duration,
        gain: f64,
        spread: f64,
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
    /// Whether writes had better avoid the first rail.
    spares_first: bool,
    /// Where the next segment starts to look for a rail. Rotating spreads small messages.
    next_rail: u8,
    mode: Mode,
    /// Changes whenever the shares jump, so that messages from before are not measured.
    round: u32,
    term: Duration,
    rails: RailSet,
    shares: [f64; MAX_RAILS],
    /// Which way each share last moved, and how far it went towards its aim.
    course: [f64; MAX_RAILS],
    stride: f64,
    /// What the last trial gained, if it paid. It takes two in a row to prove the shares, since a
    /// link's speed also changes for other reasons.
    last_gain: Option<f64>,
    proven: Option<Weights>,
    meters: [Meter; MAX_RAILS],
    whole: Meter,
    reviewed: Duration,
    /// Since when, and for how many messages, equal shares have shown unequal speeds.
    uneven: Option<(Duration, u32)>,
}

impl Shares {
    pub(super) fn new(min_stripe: usize, spares_first: bool) -> Self {
        Self {
            min_stripe,
            spares_first,
            next_rail: 0,
            mode: Mode::FRESH,
            round: 0,
            term: FIRST_TERM,
            rails: RailSet::default(),
            shares: [0.0; _],
            course: [0.0; _],
            stride: MAX_STRIDE,
            last_gain: None,
            proven: None,
            meters: Default::default(),
            whole: Meter::default(),
            reviewed: Duration::ZERO,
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

    #[inline]
    pub(super) fn cut(&mut self, size: usize, mut rails: RailSet) -> Cut {
        if !matches!(self.mode, Mode::Equal { .. }) && rails == self.rails && size > 0 {
            return self.cut_unequally(size);
        }
        let ranges = stripe::segments(size, rails.len().max(1).into(), self.min_stripe);
        // With fewer rails the first is too large a share of them, and a network that limits each
        // flow needs them all for the largest messages.
        if self.spares_first && usize::from(rails.len()) == MAX_RAILS && ranges.len() < MAX_RAILS {
            rails = rails.without(0);
        }
        ranges.map(|range| (self.pick(rails), range)).collect()
    }

    /// The fastest rail comes last, and takes what rounding leaves.
    fn cut_unequally(&self, size: usize) -> Cut {
        let share = |rail: u8| self.shares[usize::from(rail)];
        let mut rails: ArrayVec<u8, MAX_RAILS> = self.rails.iter().collect();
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
        if rails != self.rails {
            (self.rails, self.term) = (rails, FIRST_TERM);
            return self.give_up(Mode::FRESH);
        }
        if let Mode::Trying { until, .. } | Mode::Unequal { until, .. } = self.mode
            && now >= until
        {
            // Only equal shares can show what unequal ones gain.
            return self.switch(Mode::FRESH);
        }
        let is_measured = |rail: u8| self.meters[usize::from(rail)].samples >= MIN_SAMPLES;
        if now < self.reviewed + WINDOW || rails.len() < 2 || !rails.iter().all(is_measured) {
            return;
        }
        self.reviewed = now;
        let messages = self.whole.samples;
        let latencies = self.meters.each_ref().map(Meter::latency);
        let (speeds, speed) = (self.meters.each_mut().map(Meter::take), self.whole.take());
        match self.mode {
            Mode::Equal { .. } if self.spread(speeds) < UNEVEN => {
                (self.proven, self.last_gain, self.uneven) = (None, None, None)
            }
            Mode::Equal { until, speed: was } if now < until && speed > was / 2.0 => {}
            Mode::Equal { .. } => {
                let (since, count) = self.uneven.get_or_insert((now, 0));
                *count += messages;
                let is_sure = now >= *since + CONFIRM_FOR && *count >= CONFIRM_MESSAGES;
                if !is_sure && self.proven.is_none() && self.last_gain.is_none() {
                    return;
                }
                self.shares = self.normalised(speeds);
                self.switch(Mode::Trying {
                    until: now + FIRST_TERM,
                    even: speed,
                    windows: 1,
                });
            }
            Mode::Trying {
                until,
                even,
                windows,
            } if windows < TRIAL_WINDOWS => {
                let windows = windows + 1;
                self.approach(speeds, latencies);
                self.mode = Mode::Trying {
                    until,
                    even,
                    windows,
                };
            }
            Mode::Trying { even, .. } => self.conclude(speed, even, now),
            Mode::Unequal { gain, spread, .. } => {
                self.approach(speeds, latencies);
                self.prove(gain);
                if self.spread(self.shares) < UNEVEN.sqrt() {
                    self.term = FIRST_TERM;
                    self.give_up(Mode::FRESH);
                } else if self.spread(self.shares) > 2.0 * spread {
                    // The rail has got worse, and the gain is out of date.
                    self.last_gain = None;
                    self.switch(Mode::FRESH);
                }
            }
        }
    }

    fn conclude(&mut self, speed: f64, even: f64, now: Duration) {
        let (gain, spread) = (speed / even, self.spread(self.shares));
        let before = self.last_gain.replace(gain);
        if gain >= MIN_GAIN && before.is_none() {
            return self.switch(Mode::FRESH);
        }
        if gain >= MIN_GAIN && self.proven.is_none() {
            self.term = FIRST_TERM;
        }
        let until = now + self.term;
        self.term = MAX_TERM.min(2 * self.term);
        match before.filter(|_| gain >= MIN_GAIN) {
            Some(before) => {
                let gain = gain.min(before);
                self.mode = Mode::Unequal {
                    until,
                    gain,
                    spread,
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
        let (rails, shares) = (self.rails, self.shares);
        self.proven = Some(Weights {
            rails,
            shares,
            gain,
        });
    }

    fn switch(&mut self, mode: Mode) {
        (self.mode, self.round) = (mode, self.round.wrapping_add(1));
        (self.course, self.stride, self.uneven) = ([0.0; _], MAX_STRIDE, None);
        for meter in self.meters.iter_mut().chain([&mut self.whole]) {
            meter.take();
        }
    }

    /// Moves the shares towards the speeds. A delay that all rails have makes the less loaded ones
    /// look slower than they are, and at worst all seem always busy. So a rail on which segments
    /// queue gives up a little more.
    fn approach(&mut self, speeds: [f64; MAX_RAILS], latencies: [f64; MAX_RAILS]) {
        let eased = std::array::from_fn(|rail| speeds[rail] * latencies[rail].powf(-EASING));
        let aims = self.normalised(eased);
        let course: [f64; MAX_RAILS] = std::array::from_fn(|at| (aims[at] / self.shares[at]).ln());
        // A shaper lets an idle rail burst, so that it looks far faster than it is. The shares then
        // overshoot, and the stride must shrink.
        let agreement = std::array::from_fn(|rail| course[rail] * self.course[rail]);
        let is_reversal = self.each(agreement).sum::<f64>() < 0.0;
        let stride = self.stride * if is_reversal { 0.5 } else { 1.25 };
        (self.stride, self.course) = (stride.clamp(MIN_STRIDE, MAX_STRIDE), course);
        let moved = |rail: usize| self.shares[rail] * (self.stride * course[rail]).exp();
        self.shares = self.normalised(std::array::from_fn(moved));
    }

    fn each(&self, values: [f64; MAX_RAILS]) -> impl Iterator<Item = f64> + Clone + use<> {
        self.rails.iter().map(move |rail| values[usize::from(rail)])
    }

    fn normalised(&self, values: [f64; MAX_RAILS]) -> [f64; MAX_RAILS] {
        let sum: f64 = self.each(values).sum();
        values.map(|value| (value / sum).max(MIN_SHARE))
    }

    fn spread(&self, values: [f64; MAX_RAILS]) -> f64 {
        self.each(values).fold(0.0, f64::max) / self.each(values).fold(f64::MAX, f64::min)
    }
}

#[cfg(test)]
mod tests;
