//! The list of sinks that are on.

use std::fmt;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use fabtrace_guest::lock;
use fabtrace_sink::{Event, Interest};

use crate::{Output, Tap, clock};

#[derive(Clone)]
pub(crate) struct Attached {
    /// The generation that attached it.
    pub(crate) id: u64,
    pub(crate) name: String,
    pub(crate) output: Arc<dyn Output>,
}

/// Knows which sinks are on and what they want. Sinks come and go while traffic runs.
///
/// Traffic threads only read the two atomics, which have a cache line to themselves. The list is
/// behind a lock, so their ordering is free: a stale value only delays a change by an event.
#[derive(Default)]
#[repr(align(128))]
pub struct Hub {
    interest: AtomicU64,
    generation: AtomicU64,
    sources: AtomicU32,
    state: Box<Mutex<State>>,
}

#[derive(Default)]
struct State {
    attached: Vec<Attached>,
    /// Process-wide identity events, for sinks that start later.
    announced: Vec<(u64, Event)>,
    /// The tap for those events, by the id of its output.
    taps: Vec<(u64, Box<dyn Tap>)>,
}

impl Hub {
    /// A hub with no sinks.
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    /// What any sink wants.
    #[inline]
    pub fn interest(&self) -> Interest {
        Interest::from_bits(self.interest.load(Relaxed))
    }

    /// Switches a sink on, and gives it the identity events announced so far, as source 0.
    pub fn attach(&self, name: &str, output: Arc<dyn Output>) {
        let mut tap = output.tap(0);
        let mut state = lock(&self.state);
        for (time_ns, event) in &state.announced {
            if output.interest().contains(event.kind()) {
                tap.event(*time_ns, event);
            }
        }
        let id = self.generation.load(Relaxed) + 1;
        state.taps.push((id, tap));
        state.attached.push(Attached {
            id,
            name: name.to_owned(),
            output,
        });
        self.publish(&state);
    }

    /// Switches a sink off and stops it. If it was on, returns how many events it missed in all.
    pub fn detach(&self, name: &str, deadline: Instant) -> Option<u64> {
        let mut state = lock(&self.state);
        let at = (state.attached.iter()).position(|attached| attached.name == name)?;
        let (attached, tap) = (state.attached.remove(at), state.taps.remove(at));
        self.publish(&state);
        drop((state, tap));
        attached.output.stop(deadline);
        Some(attached.output.dropped())
    }

    /// Emits an identity event that holds for the rest of the process's life.
    pub fn announce(&self, event: impl Into<Event>) {
        let (time_ns, event) = (clock::now_ns(), event.into());
        let state = &mut *lock(&self.state);
        for (attached, (_, tap)) in state.attached.iter().zip(&mut state.taps) {
            if attached.output.interest().contains(event.kind()) {
                tap.event(time_ns, &event);
            }
        }
        state.announced.push((time_ns, event));
    }

    /// Each sink that is on, and how many events it has missed.
    pub fn sinks(&self) -> Vec<(String, u64)> {
        let attached = self.attached().1.into_iter();
        attached
            .map(|attached| (attached.name, attached.output.dropped()))
            .collect()
    }

    /// Flushes every sink, giving up at `deadline`.
    pub fn flush(&self, deadline: Instant) {
        for attached in self.attached().1 {
            attached.output.flush(deadline);
        }
    }

    #[inline]
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    pub(crate) fn attached(&self) -> (u64, Vec<Attached>) {
        let state = lock(&self.state);
        (self.generation(), state.attached.clone())
    }

    pub(crate) fn next_source(&self) -> u32 {
        self.sources.fetch_add(1, Relaxed) + 1
    }

    fn publish(&self, state: &State) {
        let each = state
            .attached
            .iter()
            .map(|attached| attached.output.interest());
        self.generation.fetch_add(1, Relaxed);
        self.interest
            .store(each.fold(Interest::NONE, Interest::union).bits(), Relaxed);
    }
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub")
            .field("interest", &self.interest())
            .finish_non_exhaustive()
    }
}
