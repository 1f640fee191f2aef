//! One source's communicators, their open operations and their latest ones.

use fabtrace_sink::event::{
    CallStall, CommClose, CommOpen, Direction, Func, OpBegin, OpComplete, OpStart, Outcome,
    ProxyOpSteps, Sign,
};
use rustc_hash::FxHashMap;

use super::store::{Spares, Store};
use crate::digest::Digester;
use crate::layout::{self, TableId, communicator, header};
use crate::{AT_ONCE, series};

type Series = (u64, i32, Func, Option<i32>);

#[derive(Debug)]
pub(super) struct Operations {
    communicators: FxHashMap<(u64, i32), (Option<usize>, Digester)>,
    open: FxHashMap<u64, Open>,
    /// They share the table of open operations.
    calls: FxHashMap<(u64, i32), Option<usize>>,
    /// Two cells that are written in turn, so that a kill in mid-write leaves the other whole.
    latest: FxHashMap<Series, [Option<usize>; 2]>,
    spares: Spares,
}

#[derive(Debug)]
struct Open {
    cell: Option<usize>,
    /// When the process enqueued it. A graph's operations start only as the GPU reaches them.
    enqueued_ns: Option<u64>,
    begin: Option<OpBegin>,
    /// When its last data arrived, if it is a receive that had to wait for that.
    fed_ns: Option<u64>,
}

impl Operations {
    pub(super) fn new(store: &Store) -> Self {
        Self {
            communicators: FxHashMap::default(),
            open: FxHashMap::default(),
            calls: FxHashMap::default(),
            latest: FxHashMap::default(),
            spares: Spares::new(store, TableId::Operations),
        }
    }

    pub(super) fn join(&mut self, store: &Store, event: &CommOpen, record: &[u64]) {
        let entry = self.communicators.entry((event.comm, event.rank));
        let cell = || store.insert(TableId::Communicators, &[0; communicator::WORDS], record);
        entry.or_insert_with(|| (cell(), Digester::default()));
    }

    pub(super) fn leave(&mut self, store: &Store, event: &CommClose, time_ns: u64) {
        let member = (event.comm, event.rank);
        if let Some((Some(offset), _)) = self.communicators.remove(&member) {
            store
                .cell(offset)
                .set(communicator::CLOSED_NS, time_ns.max(1));
            store.retire(TableId::Communicators, Some(offset));
        }
        let ended = (self.latest).extract_if(|&(comm, rank, ..), _| (comm, rank) == member);
        for cell in ended.flat_map(|(_, cells)| cells) {
            store.retire(TableId::Latest, cell);
        }
    }

    pub(super) fn start(&mut self, store: &Store, event: &OpStart, time_ns: u64, record: &[u64]) {
        let entry = self.open.entry(event.op);
        entry.or_insert_with(|| Open {
            cell: self.spares.open(store, &[0], record),
            enqueued_ns: (!event.graph).then_some(time_ns),
            begin: None,
            fed_ns: None,
        });

        if let Some((Some(offset), digester)) =
            self.communicators.get_mut(&(event.comm, event.rank))
            && let Some((level, digest)) = digester.add(event)
        {
            for (at, word) in (communicator::DIGESTS + 2 * level..).zip(digest.pack()) {
                store.cell(*offset).set(at, word);
            }
        }

        let series @ (.., peer) = series(event);
        let cells = self.latest.entry(series).or_insert_with(|| {
            // An all-to-all has a series per peer, which must leave room for the collectives.
            let allowed = peer.is_none() || store.table(TableId::Latest).is_roomy();
            let cells = [(); 2].map(|()| allowed.then(|| store.reserve(TableId::Latest)).flatten());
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

    pub(super) fn call(&mut self, store: &Store, event: &CallStall, record: &[u64]) {
        let member = (event.comm, event.rank);
        if let Some(cell) = self.calls.remove(&member) {
            self.spares.close(store, cell);
        }
        if !event.over {
            self.calls
                .insert(member, self.spares.open(store, &[0], record));
        }
    }

    pub(super) fn begin(&mut self, store: &Store, event: &OpBegin) {
        let Some(open) = self
            .open
            .get_mut(&event.op)
            .filter(|open| open.begin.is_none())
        else {
            return;
        };
        open.begin = Some(*event);
        if let Some(offset) = open.cell {
            store.cell(offset).set(0, layout::pack_begin(event));
        }
        if event.sign != Sign::Assumed {
            store.pacer().begin(event.begin_ns, open.enqueued_ns);
        }
    }

    pub(super) fn steps(&mut self, event: &ProxyOpSteps) {
        let has_waited = event.done_ns.saturating_sub(event.ready_ns) >= AT_ONCE.as_nanos() as u64;
        if (event.direction, event.outcome, has_waited) == (Direction::Recv, Outcome::Ok, true)
            && let Some(open) = self.open.get_mut(&event.op)
        {
            open.fed_ns = open.fed_ns.max(Some(event.done_ns));
        }
    }

    pub(super) fn complete(&mut self, store: &Store, event: &OpComplete, time_ns: u64) {
        if event.outcome != Outcome::Ok {
            store.count(header::UNFINISHED);
            // The profiler ends everything at exit. What was open then is what the file must show.
            if fabtrace_guest::exiting() {
                return;
            }
        }
        let Some(open) = self.open.remove(&event.op) else {
            return;
        };
        self.spares.close(store, open.cell);
        let Some(begin) = open.begin else { return };
        let mut pacer = store.pacer();
        // One that is only assumed to have begun is counted now, so that it hides no rest while it
        // is queued.
        let is_assumed = begin.sign == Sign::Assumed;
        if is_assumed {
            pacer.begin(begin.begin_ns, None);
        }
        let fed_ns = open
            .fed_ns
            .filter(|_| is_assumed && event.func == Func::Recv);
        match (event.outcome, event.children, fed_ns) {
            (Outcome::Ok, 0, _) => pacer.lose_sight(time_ns),
            (Outcome::Ok, _, Some(fed_ns)) => pacer.end_receive(fed_ns, event.end_ns),
            (Outcome::Ok, ..) => pacer.end(event.end_ns),
            _ => pacer.give_up(time_ns),
        }
    }

    /// Gives every cell up. What is still open stays readable, as it never ended.
    pub(super) fn release(&mut self, store: &Store) {
        for (_, (cell, _)) in self.communicators.drain() {
            store.retire(TableId::Communicators, cell);
        }
        for (_, open) in self.open.drain() {
            store.retire(TableId::Operations, open.cell);
        }
        for (_, cell) in self.calls.drain() {
            store.retire(TableId::Operations, cell);
        }
        for cell in self.latest.drain().flat_map(|(_, cells)| cells) {
            store.retire(TableId::Latest, cell);
        }
        self.spares.release(store);
    }
}
