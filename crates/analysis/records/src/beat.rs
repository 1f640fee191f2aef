//! The heartbeat: what a process says of itself ten times a second.
//!
//! Two cells take the latest beats in turn, so that a kill in mid-write leaves one whole. The others
//! keep earlier ones, ever further apart: cell `2 + n` has the last second of the wall clock that is
//! an odd multiple of `2^n`. So all ranks keep the same moments, from seconds to months ago.

use crate::Pace;
use crate::layout::checksum;

pub(crate) const CELLS: usize = LATEST + 24;
const LATEST: usize = 2;
const SECOND_NS: u64 = 1_000_000_000;
/// A wall clock that seems to drift by more than this has stepped.
const MAX_DRIFT_PPB: f64 = 2e6;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Beat {
    /// Counts the beats.
    pub(crate) number: u64,
    pub(crate) time_ns: u64,
    pub(crate) wall_ns: u64,
    pub(crate) started_ns: u64,
    /// 1 once the process has called `exit`.
    pub(crate) exited: u64,
    pub(crate) pace: Pace,
}

impl Beat {
    /// A checksum, and then the fields.
    pub(crate) const WORDS: usize = 6 + Pace::WORDS;

    /// The cells that this beat goes to, when the one before it was at `before_wall_ns`.
    pub(crate) fn cells(&self, before_wall_ns: u64) -> impl Iterator<Item = usize> {
        let second = self.wall_ns / SECOND_NS;
        let is_new = second != before_wall_ns / SECOND_NS;
        let kept = (LATEST + second.trailing_zeros() as usize).min(CELLS - 1);
        std::iter::once(self.number as usize % LATEST).chain(is_new.then_some(kept))
    }

    pub(crate) fn pack(mut self) -> [u64; Self::WORDS] {
        let mut words = [0; _];
        for (word, field) in words[1..].iter_mut().zip(self.fields()) {
            *word = *field;
        }
        words[0] = checksum(&words[1..]);
        words
    }

    pub(crate) fn unpack(words: &[u64]) -> Option<Self> {
        let (&sum, words) = words.split_first()?;
        let mut beat = Self::default();
        for (field, &word) in beat.fields().zip(words) {
            *field = word;
        }
        (sum == checksum(words)).then_some(beat)
    }

    fn fields(&mut self) -> impl Iterator<Item = &mut u64> {
        let own = [
            &mut self.number,
            &mut self.time_ns,
            &mut self.wall_ns,
            &mut self.started_ns,
            &mut self.exited,
        ];
        own.into_iter().chain(self.pace.words())
    }
}

/// How much faster the wall clock ran than the event clock. It is the median over all pairs of beats,
/// since a beat may have been interrupted between its two readings.
pub(crate) fn drift_ppb(beats: &[Beat]) -> i32 {
    let between = |early: &Beat, late: &Beat| {
        let span = (late.time_ns.checked_sub(early.time_ns)).filter(|&ns| ns >= SECOND_NS / 2)?;
        let gained = late.wall_ns.wrapping_sub(early.wall_ns).wrapping_sub(span);
        let ppb = gained.cast_signed() as f64 / span as f64 * 1e9;
        (ppb.abs() <= MAX_DRIFT_PPB).then_some(ppb as i32)
    };
    let beats = &beats[beats.len().saturating_sub(CELLS)..];
    let from = |early| beats.iter().filter_map(move |late| between(early, late));
    let mut rates = Vec::from_iter(beats.iter().flat_map(from));
    rates.sort_unstable();
    rates.get(rates.len() / 2).copied().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Moment;

    #[test]
    fn drift_is_measured_despite_a_step_and_an_interrupted_beat_and_is_allowed_for() {
        let beat = |(second, error_ns): (u64, u64)| Beat {
            time_ns: second * SECOND_NS,
            wall_ns: second * (SECOND_NS - 400_000) + error_ns,
            ..Beat::default()
        };
        let step = 5 * SECOND_NS;
        let beats = [
            (1, 0),
            (8, step),
            (12, step + 3_000_000),
            (14, step),
            (15, step),
            (16, step),
        ];
        let beats = beats.map(beat);
        let moment = Moment {
            heartbeat_ns: beats[5].time_ns,
            heartbeat_wall_ns: beats[5].wall_ns,
            drift_ppb: drift_ppb(&beats),
            ..Moment::default()
        };
        assert_eq!(moment.drift_ppb, -400_000);
        assert_eq!(moment.wall_ns(beats[1].time_ns), beats[1].wall_ns);
    }
}
