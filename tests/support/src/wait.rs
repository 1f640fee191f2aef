//! Deadlines.

use std::thread;
use std::time::{Duration, Instant};

/// How long anything may take before its test fails. It is generous, for loaded machines.
pub fn limit() -> Duration {
    let factor = std::env::var("TEST_SLOWDOWN").map_or(1, |text| {
        text.parse().expect("TEST_SLOWDOWN is a whole number")
    });
    Duration::from_secs(60) * factor
}

/// Repeats `attempt` until it gives a value, for at most [`limit`].
#[track_caller]
pub fn wait_for<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    let Some(value) = within(limit(), attempt) else {
        panic!("waited {:?} for {what}", limit());
    };
    value
}

/// Repeats `condition` until it holds, for at most [`limit`].
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

pub(crate) fn within<T>(limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    loop {
        let (value, waited) = (attempt(), began.elapsed());
        if value.is_some() || waited > limit {
            return value;
        }
        thread::sleep((waited / 10).clamp(Duration::from_micros(200), Duration::from_millis(20)));
    }
}
