//! The emitting end of dispatch.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use fabtrace_sink::{Event, Interest, Kind, Typed};

use crate::{Hub, Tap, clock};

struct Tapped {
    id: u64,
    interest: Interest,
    tap: Box<dyn Tap>,
}

impl Tapped {
    #[inline]
    fn offer(&mut self, kind: Kind, time_ns: u64, event: &Event) {
        if self.interest.contains(kind)
            && catch_unwind(AssertUnwindSafe(|| self.tap.event(time_ns, event))).is_err()
        {
            self.switch_off();
        }
    }

    #[cold]
    #[inline(never)]
    fn switch_off(&mut self) {
        self.interest = Interest::NONE;
        tracing::warn!("a sink panicked and will miss events from now on; traffic runs on");
    }
}

/// One source of events.
///
/// Adjacent events share one clock reading: call [`Emitter::advance`] wherever time has passed.
pub struct Emitter {
    hub: Arc<Hub>,
    source: u32,
    generation: u64,
    taps: Vec<Tapped>,
    /// The shared clock reading, or 0 if the next event needs a new one.
    time_ns: u64,
    retained: BTreeMap<u64, (u64, Event)>,
}

impl Emitter {
    /// A new source on `hub`.
    pub fn new(hub: &Arc<Hub>) -> Self {
        Self {
            hub: Arc::clone(hub),
            source: hub.next_source(),
            generation: 0,
            taps: Vec::new(),
            time_ns: 0,
            retained: BTreeMap::new(),
        }
    }

    /// Whether any sink wants this kind.
    #[inline]
    pub fn wants(&self, kind: Kind) -> bool {
        self.hub.interest().contains(kind)
    }

    /// Builds and dispatches an event, if any sink wants it.
    #[inline]
    pub fn emit<E: Typed>(&mut self, build: impl FnOnce() -> E) {
        if self.wants(E::KIND) {
            self.dispatch(E::KIND, &build().into());
        }
    }

    /// Emits an event whose kind is known only at run time.
    pub fn emit_any(&mut self, event: Event) {
        if self.wants(event.kind()) {
            self.dispatch(event.kind(), &event);
        }
    }

    /// Emits an identity event, and repeats it to each sink that starts before `key` is released.
    pub fn retain<E: Typed + Copy>(&mut self, key: u64, event: E) {
        self.emit(|| event);
        let time_ns = self.now_ns();
        self.retained.insert(key, (time_ns, event.into()));
    }

    /// Ends what [`Emitter::retain`] began.
    pub fn release(&mut self, key: u64) {
        self.retained.remove(&key);
    }

    /// Says that time has passed, so that the next event reads the clock.
    #[inline]
    pub fn advance(&mut self) {
        self.time_ns = 0;
    }

    /// Gives the next events this time, until [`Emitter::advance`].
    #[inline]
    pub fn set_time(&mut self, time_ns: u64) {
        self.time_ns = time_ns;
    }

    /// The time that the next event gets.
    #[inline]
    pub fn now_ns(&mut self) -> u64 {
        if self.time_ns == 0 {
            self.read_clock();
        }
        self.time_ns
    }

    /// Out of line, so that an event that shares a reading has fewer registers to save.
    #[inline(never)]
    fn read_clock(&mut self) {
        self.time_ns = clock::now_ns();
    }

    /// Catches up with sinks that were switched on or off. Emitting does this too; an idle source
    /// calls it now and then, so that new sinks learn its identity and old ones are let go.
    #[inline]
    pub fn refresh(&mut self) {
        if self.generation != self.hub.generation() {
            self.retap();
        }
    }

    fn dispatch(&mut self, kind: Kind, event: &Event) {
        self.refresh();
        let time_ns = self.now_ns();
        for tapped in &mut self.taps {
            tapped.offer(kind, time_ns, event);
        }
    }

    #[cold]
    #[inline(never)]
    fn retap(&mut self) {
        let (generation, attached) = self.hub.attached();
        self.generation = generation;
        self.taps
            .retain(|tapped| attached.iter().any(|output| output.id == tapped.id));
        for new in attached {
            if self.taps.iter().any(|tapped| tapped.id == new.id) {
                continue;
            }
            let Ok(tap) = catch_unwind(AssertUnwindSafe(|| new.output.tap(self.source))) else {
                continue;
            };
            let mut tapped = Tapped {
                id: new.id,
                interest: new.output.interest(),
                tap,
            };
            let mut retained: Vec<_> = self.retained.values().collect();
            retained.sort_by_key(|(time_ns, _)| time_ns);
            for (time_ns, event) in retained {
                tapped.offer(event.kind(), *time_ns, event);
            }
            self.taps.push(tapped);
        }
    }
}

impl fmt::Debug for Emitter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Emitter")
            .field("source", &self.source)
            .finish_non_exhaustive()
    }
}
