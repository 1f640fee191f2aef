//! Finds the shares with which all rails finish together.
//!
//! Only a rail that is always busy shows its speed. One with time to spare looks too slow if there
//! is a delay that all rails have, and many times too fast behind a shaper that lets it burst. Such
//! a rail is believed up to the speed that it had when it was last busy, and must earn the rest.

use fabtrace_fabric::MAX_RAILS;

use super::RailSet;
use super::meter::Reading;

/// A rail is busy if it has work for this part of the busiest rail's time.
const BUSY: f64 = 0.9;
/// The factor by which a rail with time to spare is believed to be faster than it has shown. It is
/// the least after a busy window, and grows by this power in each that outdoes that one.
const MIN_CREDIT: f64 = 1.01;
const MAX_CREDIT: f64 = 2.0;
const CREDIT_GROWTH: f64 = 1.5;
/// How far towards the speeds the shares move in a window.
const MIN_STRIDE: f64 = 0.1;
const MAX_STRIDE: f64 = 1.0;
/// A rail with eight times the latency of another counts as a fifth slower. More counts no further.
const EASING: f64 = 0.1;
const MAX_LAG: f64 = 8.0;
/// Even the slowest rail carries a little, so that its recovery shows.
const MIN_SHARE: f64 = 1.0 / 256.0;

#[derive(Debug, Clone, Copy)]
pub(super) struct Balance {
    pub(super) rails: RailSet,
    pub(super) shares: [f64; MAX_RAILS],
    /// Each rail's speed when it was last busy.
    shown: [f64; MAX_RAILS],
    credits: [f64; MAX_RAILS],
    /// Which way each share last moved, and how far it went towards its aim.
    course: [f64; MAX_RAILS],
    stride: f64,
}

impl Balance {
    /// Equal shares, of rails of which nothing is known.
    pub(super) fn new(rails: RailSet) -> Self {
        Self {
            rails,
            shares: [f64::from(rails.len().max(1)).recip(); _],
            shown: [0.0; _],
            credits: [MAX_CREDIT; _],
            course: [0.0; _],
            stride: MAX_STRIDE,
        }
    }

    /// How fast the rails look. With a long delay all are always busy, and only their queues tell
    /// them apart.
    pub(super) fn speeds(&self, readings: &[Reading; MAX_RAILS]) -> [f64; MAX_RAILS] {
        let longest = self.rails.max(readings.map(|it| it.latency()));
        readings.map(|it| it.speed() * MAX_LAG.min(longest / it.latency()).powf(EASING))
    }

    /// Moves the shares towards the speeds of one window.
    pub(super) fn approach(&mut self, readings: &[Reading; MAX_RAILS]) {
        let busy = readings.map(|it| it.busy.as_secs_f64().max(1e-9));
        let (busiest, mut aims) = (self.rails.max(busy), self.speeds(readings));
        for rail in self.rails.iter().map(usize::from) {
            let (shown, credit) = (&mut self.shown[rail], &mut self.credits[rail]);
            if busy[rail] >= BUSY * busiest {
                (*shown, *credit) = (readings[rail].speed(), MIN_CREDIT);
                continue;
            }
            let carried = readings[rail].bytes as f64 / busiest;
            aims[rail] = aims[rail].min(shown.max(carried) * *credit);
            if carried > *shown {
                *credit = MAX_CREDIT.min(credit.powf(CREDIT_GROWTH));
            }
        }
        let aims = self.normalised(aims);
        let course: [f64; MAX_RAILS] = std::array::from_fn(|at| (aims[at] / self.shares[at]).ln());
        // Shares that turn back have overshot.
        let agreement = std::array::from_fn(|rail| course[rail] * self.course[rail]);
        let is_reversal = self.rails.sum(agreement) < 0.0;
        let stride = self.stride * if is_reversal { 0.5 } else { 1.25 };
        (self.stride, self.course) = (stride.clamp(MIN_STRIDE, MAX_STRIDE), course);
        let moved = |rail: usize| self.shares[rail] * (self.stride * course[rail]).exp();
        self.shares = self.normalised(std::array::from_fn(moved));
    }

    /// What the shares gain over equal ones, if they are in proportion to the speeds.
    pub(super) fn promise(&self) -> f64 {
        self.rails.unevenness(self.shares)
    }

    pub(super) fn normalised(&self, values: [f64; MAX_RAILS]) -> [f64; MAX_RAILS] {
        let sum = self.rails.sum(values);
        values.map(|value| (value / sum).max(MIN_SHARE))
    }
}
