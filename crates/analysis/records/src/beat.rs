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
