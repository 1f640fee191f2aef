//! The clock of all events.

use std::sync::LazyLock;
use std::time::{SystemTime, UNIX_EPOCH};

struct Anchored {
    clock: quanta::Clock,
    /// Wall time less the monotonic clock's reading, when the clock was first used.
    offset_ns: u64,
}

static CLOCK: LazyLock<Anchored> = LazyLock::new(|| {
    let clock = quanta::Clock::new();
    let offset_ns = wall_ns().wrapping_sub(clock.delta_as_nanos(0, clock.raw()));
    Anchored { clock, offset_ns }
});

/// Nanoseconds since 1970, by the CPU's counter. It agrees with the wall clock at its first use,
/// never steps, and drifts by its calibration error: up to about 100 parts per million.
#[inline]
pub fn now_ns() -> u64 {
    let Anchored { clock, offset_ns } = &*CLOCK;
    clock
        .delta_as_nanos(0, clock.raw())
        .wrapping_add(*offset_ns)
}

/// Nanoseconds since 1970, by the wall clock. Processes of one host agree on it.
pub fn wall_ns() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_nanos() as u64)
}
