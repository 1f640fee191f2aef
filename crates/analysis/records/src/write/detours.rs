//! One source's entries for the rails that its links have lost or reweighted.
//!
//! An entry keeps its cell while it holds. After that it keeps the cell, and so goes on counting,
//! only while half of the table is free. History therefore never takes the room of what holds now.

use fabtrace_sink::Event;
use fabtrace_sink::event::{Outcome, RailLost, RailResent, RailRestored, RailReweighted};
use rustc_hash::FxHashMap;

use super::Store;
use crate::detour::State;
use crate::layout::{self, TableId};
use crate::{Outage, Timed, Weighting};

const TABLE: TableId = TableId::Detours;

/// By link and rail, each with its cell.
type Entries<T> = FxHashMap<(u64, u8), (T, Option<usize>)>;

#[derive(Debug, Default)]
pub(super) struct Detours {
    outages: Entries<Outage>,
    weightings: Entries<Weighting>,
}

impl Detours {
    pub(super) fn lose(&mut self, store: &Store, time_ns: u64, event: RailLost) {
        let (outage, cell) = self.outages.entry((event.link, event.rail)).or_default();
        outage.lose(Timed { time_ns, event });
        *cell = cell.or_else(|| claim(store));
        write(store, *cell, outage.pack(), outage.lost);
    }

    pub(super) fn resend(&mut self, store: &Store, event: &RailResent) {
        if let Some((outage, cell)) = self.outages.get_mut(&(event.link, event.rail)) {
            outage.resent_bytes = outage.resent_bytes.saturating_add(event.bytes);
            write(store, *cell, outage.pack(), outage.lost);
        }
    }

    pub(super) fn restore(&mut self, store: &Store, time_ns: u64, event: &RailRestored) {
        let key = (event.link, event.rail);
        if let Some((outage, cell)) = self.outages.get_mut(&key) {
            outage.end(time_ns, event);
            write(store, *cell, outage.pack(), outage.lost);
            if event.outcome != Outcome::Ok || !store.table(TABLE).is_roomy() {
                store.retire(TABLE, *cell);
                self.outages.remove(&key);
            }
        }
    }

    pub(super) fn reweight(&mut self, store: &Store, time_ns: u64, event: RailReweighted) {
        let key = (event.link, event.rail);
        let is_over = event.share_permille == 0;
        if is_over && !self.weightings.contains_key(&key) {
            return;
        }
        let (weighting, cell) = self.weightings.entry(key).or_default();
        weighting.change(Timed { time_ns, event });
        *cell = cell.or_else(|| claim(store));
        write(store, *cell, weighting.pack(), weighting.latest);
        if is_over && (weighting.slow_speed().is_none() || !store.table(TABLE).is_roomy()) {
            store.retire(TABLE, *cell);
            self.weightings.remove(&key);
        }
    }

    /// Gives every cell up. They stay readable until their room is needed.
    pub(super) fn release(&mut self, store: &Store) {
        let outages = self.outages.drain().map(|(_, (_, cell))| cell);
        let weightings = self.weightings.drain().map(|(_, (_, cell))| cell);
        (outages.chain(weightings)).for_each(|cell| store.retire(TABLE, cell));
    }
}

fn claim(store: &Store) -> Option<usize> {
    let cell = store.claim(TABLE);
    if cell.is_none() {
        store.miss(TABLE);
    }
    cell
}

/// Replaces the whole cell, so that a reader never sees half of a change.
fn write(store: &Store, cell: Option<usize>, state: State, record: Timed<impl Into<Event>>) {
    if let Some(offset) = cell {
        let buffer = &mut [0; _];
        let record = layout::encode(buffer, record.time_ns, &record.event.into());
        store.cell(offset).write(&state, record);
    }
}
