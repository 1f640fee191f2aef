//! The correction of one clock: a line, which may be bent.

use serde::Serialize;

/// How a process's clock compares with the reference: that of the lowest process that its
/// messages lead to.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Alignment {
    /// How far it was ahead at the first message.
    pub offset_ns: i64,
    /// How much faster it ran, in parts per million.
    pub drift_ppm: f64,
    /// How far off a corrected time can be while messages flowed. `None` if messages do not lead
    /// both to the reference and from it.
    pub error_ns: Option<u64>,
}

/// The correction of one process's clock. The default changes nothing.
#[derive(Debug, Clone, Default)]
pub struct Clock {
    /// When messages flowed, by the reference's clock.
    pub(crate) start_ns: u64,
    pub(crate) length: f64,
    /// What is added at `start_ns`, and for each nanosecond after it.
    pub(crate) shift: f64,
    pub(crate) slope: f64,
    /// What is added to that, at evenly spaced times and in straight lines between them.
    pub(crate) bends: Vec<f64>,
    pub(crate) error: Option<f64>,
}

impl Clock {
    /// The time by the reference's clock.
    pub fn correct(&self, time_ns: u64) -> u64 {
        let since = self.since(time_ns);
        let line = self.shift + self.slope * since;
        time_ns.saturating_add_signed((line + self.bend(since + line)).round() as i64)
    }

    /// How the clock compares with the reference.
    pub fn alignment(&self) -> Alignment {
        let rate = 1.0 + self.slope;
        Alignment {
            offset_ns: (-self.shift / rate - self.bend(0.0)).round() as i64,
            drift_ppm: (1.0 / rate - 1.0) * 1e6,
            error_ns: self.error.map(|error| error.ceil() as u64),
        }
    }

    pub(crate) fn since(&self, time_ns: u64) -> f64 {
        time_ns.wrapping_sub(self.start_ns) as i64 as f64
    }

    /// Whether its line is nowhere further from no correction than it may be from the truth.
    pub(crate) fn is_within_error(&self) -> bool {
        let most = (self.shift.abs()).max((self.shift + self.slope * self.length).abs());
        self.error.is_some_and(|error| most <= error)
    }

    fn bend(&self, since: f64) -> f64 {
        if self.bends.is_empty() {
            return 0.0;
        }
        let (piece, within) = self.piece(since, self.bends.len() - 1);
        self.bends[piece] + (self.bends[piece + 1] - self.bends[piece]) * within
    }

    /// Which of so many pieces a time falls in, and how far into it.
    pub(crate) fn piece(&self, since: f64, pieces: usize) -> (usize, f64) {
        let place = (since / self.length).clamp(0.0, 1.0) * pieces as f64;
        let piece = (place as usize).min(pieces - 1);
        (piece, place - piece as f64)
    }
}
