//! What a sink receives, and what it must do.

use crate::{Event, Interest};

/// An event, with when and where it happened.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
pub struct Record {
    /// Nanoseconds since 1970, on a clock that was set when the plugin loaded and never steps.
    pub time_ns: u64,
    /// The part of the process that emitted it. Records of one source arrive in order, and all
    /// records of one end of a connection have one source.
    pub source: u32,
    /// What happened.
    pub event: Event,
}

impl Record {
    /// A record, such as a sink's own tests need. Every event's struct has a `Default`.
    pub fn new(time_ns: u64, source: u32, event: impl Into<Event>) -> Self {
        Self {
            time_ns,
            source,
            event: event.into(),
        }
    }
}

/// A receiver of events. It runs on a thread of its own, so it may format, write and block.
///
/// A sink that panics is switched off, and traffic runs on.
pub trait Sink: Send + 'static {
    /// The events to deliver. Asked once, before the first record.
    fn interest(&self) -> Interest {
        Interest::ALL
    }

    /// Takes one record.
    fn record(&mut self, record: &Record);

    /// Makes what was recorded so far visible. Called several times a second, and before the sink
    /// is dropped when it is switched off or the process exits.
    fn flush(&mut self) {}
}
