//! The two halves of a running sink.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use fabtrace_guest::lock;
use fabtrace_sink::{Event, Interest, Record};

/// A sink that is on.
pub trait Output: Send + Sync {
    /// The events that its taps want. It must not change.
    fn interest(&self) -> Interest;

    /// Makes the tap for one emitter. This may allocate, and may run on a traffic thread.
    fn tap(&self, source: u32) -> Box<dyn Tap>;

    /// Makes what was recorded so far visible, giving up at `deadline`.
    fn flush(&self, _deadline: Instant) {}

    /// Ends the sink, giving up at `deadline`: it was switched off, or the process is exiting.
    /// Taps may outlive this and still be called.
    fn stop(&self, _deadline: Instant) {}

    /// How many events it has missed.
    fn dropped(&self) -> u64 {
        0
    }
}

/// One emitter's way into one sink.
pub trait Tap: Send {
    /// Takes an event on the thread that emitted it. For a message's events this must not block,
    /// allocate, format or do I/O.
    fn event(&mut self, time_ns: u64, event: &Event);
}

/// An output that keeps every record in memory, for tests.
#[derive(Debug, Clone, Default)]
pub struct Collector(Arc<Mutex<Vec<Record>>>);

impl Collector {
    /// Removes and returns what was recorded so far.
    pub fn take(&self) -> Vec<Record> {
        std::mem::take(&mut lock(&self.0))
    }
}

impl Output for Collector {
    fn interest(&self) -> Interest {
        Interest::ALL
    }

    fn tap(&self, source: u32) -> Box<dyn Tap> {
        Box::new((self.clone(), source))
    }
}

impl Tap for (Collector, u32) {
    fn event(&mut self, time_ns: u64, event: &Event) {
        let (Collector(records), source) = self;
        lock(records).push(Record {
            time_ns,
            source: *source,
            event: *event,
        });
    }
}
