//! One source's communicators, their open operations and their latest ones.

use fabtrace_sink::event::{CommClose, CommOpen, Func, OpComplete, OpStart, Outcome};
use rustc_hash::FxHashMap;

use super::store::{Spares, Store};
use crate::layout::{TableId, header};
use crate::series;

type Series = (u64, i32, Func, Option<i32>);

#[derive(Debug)]
pub(super) struct Operations {
    communicators: FxHashMap<(u64, i32), Option<usize>>,
    open: FxHashMap<u64, Option<usize>>,
    /// Two cells that are written in turn, so that a kill in mid-write leaves the other whole.
    latest: FxHashMap<Series, [Option<usize>; 2]>,
    spares: Spares,
}

impl Operations {
    pub(super) fn new(store: &Store) -> Self {
        Self {
            communicators: FxHashMap::default(),
            open: FxHashMap::default(),
            latest: FxHashMap::default(),
            spares: Spares::new(store, TableId::Operations),
        }
    }

    pub(super) fn join(&mut self, store: &Store, event: &CommOpen, record: &[u64]) {
        let entry = self.communicators.entry((event.comm, event.rank));
        entry.or_insert_with(|| store.insert(TableId::Communicators, &[0], record));
    }

    pub(super) fn leave(&mut self, store: &Store, event: &CommClose, time_ns: u64) {
        let member = (event.comm, event.rank);
        if let Some(Some(offset)) = self.communicators.remove(&member) {
            store.cell(offset).set(0, time_ns.max(1));
            store.retire(TableId::Communicators, Some(offset));
        }
        let ended = (self.latest).extract_if(|&(comm, rank, ..), _| (comm, rank) == member);
        for cell in ended.flat_map(|(_, cells)| cells) {
            store.retire(TableId::Latest, cell);
        }
    }

    pub(super) fn start(&mut self, store: &Store, event: &OpStart, record: &[u64]) {
        let entry = self.open.entry(event.op);
        entry.or_insert_with(|| self.spares.open(store, &[], record));

        let series @ (.., peer) = series(event);
        let cells = self.latest.entry(series).or_insert_with(|| {
            // An all-to-all has a series per peer, which must leave room for the collectives.
            let allowed = peer.is_none() || store.table(TableId::Latest).is_roomy();
            let cells = [(); 2].map(|()| allowed.then(|| store.claim(TableId::Latest)).flatten());
            if cells == [None; 2] {
                store.miss(TableId::Latest);
            }
            cells
        });
        cells.swap(0, 1);
        if let Some(offset) = cells[0].or(cells[1]) {
            store.cell(offset).write(&[], record);
        }
    }

    pub(super) fn complete(&mut self, store: &Store, event: &OpComplete) {
        if event.outcome != Outcome::Ok {
            store.count(header::UNFINISHED);
            // The profiler ends everything at exit. What was open then is what the file must show.
            if fabtrace_guest::exiting() {
                return;
            }
        }
        if let Some(cell) = self.open.remove(&event.op) {
            self.spares.close(store, cell);
        }
    }

    /// Gives every cell up. What is still open stays readable, as it never ended.
    pub(super) fn release(&mut self, store: &Store) {
        for (_, cell) in self.communicators.drain() {
            store.retire(TableId::Communicators, cell);
        }
        for (_, cell) in self.open.drain() {
            store.retire(TableId::Operations, cell);
        }
        for cell in self.latest.drain().flat_map(|(_, cells)| cells) {
            store.retire(TableId::Latest, cell);
        }
        self.spares.release(store);
    }
}
