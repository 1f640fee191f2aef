//! The clock of all events.

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// For how long the counter's rate is measured.
const CALIBRATION: Duration = Duration::from_millis(4);
/// How many readings are taken at each end of that. The quickest was not interrupted.
const READINGS: usize = 16;
/// The bits of a rate that are its fraction.
const FRACTION: u32 = 32;

struct Anchored {
    counter: quanta::Clock,
    /// The counter and the wall clock at one moment.
    start: (u64, u64),
    /// Nanoseconds for each count. quanta's own figure rests on single readings, and on a busy host
    /// it is off by up to 400 parts per million.
    rate: u128,
}

static CLOCK: LazyLock<Anchored> = LazyLock::new(|| {
    let counter = quanta::Clock::new();
    let (first_count, first) = beside(&counter, Instant::now);
    thread::sleep(CALIBRATION);
    let (last_count, last) = beside(&counter, Instant::now);
    let counts = last_count.saturating_sub(first_count).max(1);
    Anchored {
        rate: ((last - first).as_nanos() << FRACTION) / u128::from(counts),
        start: beside(&counter, wall_ns),
        counter,
    }
});

/// The counter and another clock at one moment.
fn beside<T>(counter: &quanta::Clock, other: fn() -> T) -> (u64, T) {
    let read = |_| {
        let (before, time) = (counter.raw(), other());
        (counter.raw().wrapping_sub(before), before, time)
    };
    let quickest = (0..READINGS).map(read).min_by_key(|&(took, ..)| took);
    let (took, before, time) = quickest.expect("there are readings");
    (before.wrapping_add(took / 2), time)
}

/// Nanoseconds since 1970, by the CPU's counter. It agrees with the wall clock at its first use,
/// never steps, and drifts by a few parts per million.
#[inline]
pub fn now_ns() -> u64 {
    let clock = &*CLOCK;
    let (count, wall_ns) = clock.start;
    let counts = u128::from(clock.counter.raw().saturating_sub(count));
    wall_ns.wrapping_add((counts.wrapping_mul(clock.rate) >> FRACTION) as u64)
}

/// Nanoseconds since 1970, by the wall clock. Processes of one host agree on it.
pub fn wall_ns() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_nanos() as u64)
}
