//! One source's connections, their counters and their open requests.

use std::collections::VecDeque;

use fabtrace_sink::event::{ConnOpen, Direction, Fault, Outcome, WaitFor};
use rustc_hash::FxHashMap;

use super::ends::{End, Ends};
use super::store::{Spares, Store, TotalKey};
use crate::MAX_RAILS;
use crate::layout::{Progress, TableId, connection, counter};

/// NCCL keeps no more requests than this open on a connection, unless receives are grouped.
const USUAL_REQUESTS: usize = 32;

#[derive(Debug)]
pub(super) struct Traffic {
    connections: Ends<Connection>,
    totals: FxHashMap<TotalKey, Option<usize>>,
    spares: Spares,
}

#[derive(Debug)]
struct Connection {
    cell: Option<usize>,
    total: Option<usize>,
    /// Whether its cell is kept for good, because one of the first errors names it.
    pinned: bool,
    /// Oldest first.
    requests: VecDeque<Open>,
}

#[derive(Debug, Default)]
struct Open {
    msg: u64,
    cell: Option<usize>,
    started_ns: u64,
    waiting_since_ns: u64,
    /// A packed [`Progress`].
    progress: u64,
}

/// Something that a request's packet or segment did on a rail.
#[derive(Debug, Clone, Copy)]
pub(super) enum Leg {
    Began,
    /// It ended without moving payload.
    Ended,
    /// Its payload left or landed.
    Delivered,
}

impl Traffic {
    pub(super) fn new(store: &Store) -> Self {
        Self {
            connections: Ends::new(),
            totals: FxHashMap::default(),
            spares: Spares::new(store, TableId::Requests),
        }
    }

    pub(super) fn open(&mut self, store: &Store, event: &ConnOpen, record: &[u64]) {
        let key = (event.dev, event.direction);
        let end = (event.conn, event.direction);
        self.connections.insert_if_new(end, || Connection {
            cell: store.insert(TableId::Connections, &[0; connection::WORDS], record),
            total: *(self.totals.entry(key)).or_insert_with(|| store.take_total(key)),
            pinned: false,
            requests: VecDeque::with_capacity(USUAL_REQUESTS),
        });
    }

    pub(super) fn close(&mut self, store: &Store, end: End, time_ns: u64, outcome: Outcome) {
        let Some(conn) = self.connections.remove(end) else {
            return;
        };
        for open in &conn.requests {
            self.spares.close(store, open.cell);
        }
        conn.note(store, connection::CLOSED, time_ns, outcome as u64);
        conn.retire(store);
    }

    pub(super) fn fail(&mut self, store: &Store, end: End, time_ns: u64, fault: Fault, pin: bool) {
        if let Some(conn) = self.connections.get_mut(end) {
            conn.note(store, connection::FAILED, time_ns, fault as u64);
            conn.pinned |= pin;
        }
    }

    #[inline(always)]
    pub(super) fn post(&mut self, store: &Store, end: End, msg: u64, time_ns: u64, record: &[u64]) {
        let Some(conn) = self.connections.get_mut(end) else {
            return;
        };
        let progress = Progress {
            waiting: match end.1 {
                Direction::Recv => WaitFor::Data,
                _ => WaitFor::Wire,
            },
            ..Progress::default()
        }
        .pack();
        // Filled in place: copying fields that were just stored stalls the CPU.
        *conn.requests.push_back_mut(Open::default()) = Open {
            msg,
            cell: self.spares.open(store, &[progress], record),
            started_ns: time_ns,
            waiting_since_ns: time_ns,
            progress,
        };
        conn.count(store, [(counter::POSTED, 1)]);
        conn.note(store, connection::LAST_POSTED, time_ns, msg);
    }

    /// Ends a request, well if it `moved` a number of bytes.
    #[inline(always)]
    pub(super) fn end(&mut self, store: &Store, end: End, msg: u64, now: u64, moved: Option<u64>) {
        let Some(conn) = self.connections.get_mut(end) else {
            return;
        };
        let Some(at) = conn.find(msg) else {
            return;
        };
        let Open {
            cell, started_ns, ..
        } = conn.requests[at];
        match at {
            0 => _ = conn.requests.pop_front(),
            _ => _ = conn.requests.remove(at),
        }
        self.spares.close(store, cell);
        let Some(bytes) = moved else {
            return conn.count(store, [(counter::FAILED, 1)]);
        };
        let amounts = [
            (counter::COMPLETED, 1),
            (counter::BYTES, bytes),
            (counter::OPEN_NS, now.saturating_sub(started_ns)),
        ];
        conn.count(store, amounts);
        conn.note(store, connection::LAST_COMPLETED, now, msg);
    }

    /// Notes a leg of a request on `rail`, and counts `bytes` for that rail.
    #[inline(always)]
    pub(super) fn leg(
        &mut self,
        store: &Store,
        end: End,
        msg: u64,
        rail: u8,
        leg: Leg,
        bytes: u64,
    ) {
        let Some(conn) = self.connections.get_mut(end) else {
            return;
        };
        if usize::from(rail) >= MAX_RAILS {
            return;
        }
        if bytes > 0 {
            conn.count(store, [(counter::RAIL_BYTES + usize::from(rail), bytes)]);
        }
        conn.update(store, msg, |progress, _| match leg {
            Leg::Began => progress.rails_busy |= 1 << rail,
            Leg::Ended => progress.rails_busy &= !(1 << rail),
            Leg::Delivered => {
                progress.rails_busy &= !(1 << rail);
                progress.rails_done |= 1 << rail;
                if progress.waiting == WaitFor::Data {
                    progress.waiting = WaitFor::Wire;
                }
            }
        });
    }

    /// Moves a send from one wait to another. One with nothing else to wait for waits for the wire.
    #[inline(always)]
    pub(super) fn wait(&mut self, store: &Store, end: End, msg: u64, now: u64, next: WaitFor) {
        let Some(conn) = self.connections.get_mut(end) else {
            return;
        };
        let ended = conn.update(store, msg, |progress, since_ns| {
            let since = std::mem::replace(since_ns, now);
            let reason = std::mem::replace(&mut progress.waiting, next);
            (reason, now.saturating_sub(since))
        });
        match ended {
            Some((WaitFor::Control, ns)) => conn.count(store, [(counter::CONTROL_WAIT_NS, ns)]),
            Some((WaitFor::BackPressure, ns)) => {
                conn.count(store, [(counter::BACK_PRESSURE_NS, ns)]);
            }
            _ => {}
        }
    }

    pub(super) fn stall(&mut self, store: &Store, end: End, msg: u64, reason: WaitFor) {
        if let Some(conn) = self.connections.get_mut(end) {
            conn.update(store, msg, |progress, _| {
                (progress.stalled, progress.waiting) = (true, reason);
            });
        }
    }

    /// Gives every cell up. What is still open stays readable, as it never ended.
    pub(super) fn release(&mut self, store: &Store) {
        for conn in self.connections.drain() {
            for open in &conn.requests {
                store.retire(TableId::Requests, open.cell);
            }
            conn.retire(store);
        }
        for (key, total) in self.totals.drain() {
            if let Some(offset) = total {
                store.return_total(key, offset);
            }
        }
        self.spares.release(store);
    }
}

impl Connection {
    /// Nearly every event is about the newest request or one of the oldest.
    #[inline(always)]
    fn find(&self, msg: u64) -> Option<usize> {
        if self.requests.back()?.msg == msg {
            return Some(self.requests.len() - 1);
        }
        self.requests.iter().position(|open| open.msg == msg)
    }

    /// Lets `edit` change a request's progress, and when its wait began.
    #[inline(always)]
    fn update<T>(
        &mut self,
        store: &Store,
        msg: u64,
        edit: impl FnOnce(&mut Progress, &mut u64) -> T,
    ) -> Option<T> {
        let at = self.find(msg)?;
        let open = &mut self.requests[at];
        // Edited in registers: loading a word just after storing a byte of it stalls the CPU.
        let mut progress = Progress::unpack(open.progress);
        let result = edit(&mut progress, &mut open.waiting_since_ns);
        open.progress = progress.pack();
        if let Some(offset) = open.cell {
            store.cell(offset).set(0, open.progress);
        }
        Some(result)
    }

    #[inline(always)]
    fn count<const N: usize>(&self, store: &Store, amounts: [(usize, u64); N]) {
        for offset in [self.cell, self.total] {
            let Some(offset) = offset else { continue };
            let cell = store.cell(offset).first(counter::WORDS);
            for (counter, amount) in amounts {
                cell.add(counter, amount);
            }
        }
    }

    #[inline(always)]
    fn note(&self, store: &Store, pair: usize, time_ns: u64, value: u64) {
        if let Some(offset) = self.cell {
            let cell = store.cell(offset).first(connection::WORDS);
            cell.set(pair + 1, value);
            cell.publish(pair, time_ns.max(1));
        }
    }

    fn retire(self, store: &Store) {
        if !self.pinned {
            store.retire(TableId::Connections, self.cell);
        }
    }
}
