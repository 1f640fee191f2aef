//! Measures what a rail, or a whole link, delivers.

use std::ops::Range;
use std::time::Duration;

use arrayvec::ArrayVec;

/// How many samples may overtake one, and leave all of its time counted.
const MAX_GAPS: usize = 8;

/// Bytes delivered, and the time in which any were under way.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Reading {
    pub(super) bytes: u64,
    pub(super) busy: Duration,
    /// The sum of each sample's own time.
    waited: Duration,
    pub(super) samples: u32,
}

impl Reading {
    /// In bytes a second.
    pub(super) fn speed(&self) -> f64 {
        self.bytes as f64 / self.busy.as_secs_f64().max(1e-9)
    }

    /// How long a sample took on average, in seconds.
    pub(super) fn latency(&self) -> f64 {
        self.waited.as_secs_f64().max(1e-9) / f64::from(self.samples.max(1))
    }

    pub(super) fn extend(&mut self, later: Self) {
        self.bytes += later.bytes;
        self.busy += later.busy;
        self.waited += later.waited;
        self.samples = self.samples.saturating_add(later.samples);
    }
}

/// For samples that end in the order in which they began.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Meter {
    reading: Reading,
    until: Duration,
}

impl Meter {
    #[inline]
    pub(super) fn add(&mut self, bytes: usize, time: Range<Duration>, counts: bool) {
        if counts {
            self.reading.extend(Reading {
                bytes: bytes as u64,
                busy: time.end.saturating_sub(time.start.max(self.until)),
                waited: time.end.saturating_sub(time.start),
                samples: 1,
            });
        }
        self.until = self.until.max(time.end);
    }

    pub(super) fn reading(&self) -> Reading {
        self.reading
    }

    /// A new window begins.
    pub(super) fn take(&mut self) -> Reading {
        std::mem::take(&mut self.reading)
    }
}

/// For whole messages. Those that take one rail each overtake each other, so what looked like idle
/// time between two of them may turn out to be that of a third.
#[derive(Debug, Default)]
pub(super) struct LinkMeter {
    pub(super) meter: Meter,
    gaps: ArrayVec<Range<Duration>, MAX_GAPS>,
}

impl LinkMeter {
    #[inline]
    pub(super) fn add(&mut self, bytes: usize, time: Range<Duration>, counts: bool) {
        while let Some(gap) = self.gaps.last_mut().filter(|gap| gap.end > time.start) {
            let from = gap.start.max(time.start);
            self.meter.reading.busy += (gap.end - from) * counts.into();
            gap.end = from;
            if gap.is_empty() {
                self.gaps.pop();
            }
        }
        if time.start > self.meter.until {
            if self.gaps.is_full() {
                self.gaps.clear();
            }
            self.gaps.push(self.meter.until..time.start);
        }
        self.meter.add(bytes, time, counts);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_busy_while_a_message_that_was_overtaken_is_under_way() {
        let mut link = LinkMeter::default();
        for [start, end] in [[10, 11], [22, 23], [25, 26], [20, 30], [40, 41]] {
            link.add(
                1,
                Duration::from_secs(start)..Duration::from_secs(end),
                true,
            );
        }
        assert_eq!(link.meter.take().busy, Duration::from_secs(12));
    }
}
