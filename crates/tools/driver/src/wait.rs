//! Polling that gives way to other processes.

use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// Paces a polling loop: it spins at first, then yields, then sleeps.
#[derive(Debug, Default)]
pub struct Backoff {
    idle: u32,
}

impl Backoff {
    const SPINS: u32 = 16;
    const YIELDS: u32 = 48;
    const NAP_STEP: Duration = Duration::from_micros(10);
    /// Short enough that a waiting rank still counts as polling.
    const LONGEST_NAP: Duration = Duration::from_micros(400);

    /// Call after a round in which nothing happened.
    pub fn idle(&mut self) {
        self.idle = self.idle.saturating_add(1);
        match self.idle.checked_sub(Self::SPINS + Self::YIELDS) {
            Some(naps) => thread::sleep((Self::NAP_STEP * naps).min(Self::LONGEST_NAP)),
            None if self.idle > Self::SPINS => thread::yield_now(),
            None => std::hint::spin_loop(),
        }
    }

    /// Call after a round that made progress.
    pub fn reset(&mut self) {
        self.idle = 0;
    }
}

/// Repeats `attempt` until it gives a value or an error, or `limit` passes while waiting for `what`.
pub fn poll<T>(
    limit: Duration,
    what: &'static str,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let mut backoff = Backoff::default();
    let mut began = None;
    loop {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        if began.get_or_insert_with(Instant::now).elapsed() > limit {
            return Err(Error::TimedOut { what, after: limit });
        }
        backoff.idle();
    }
}
