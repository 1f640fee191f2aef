//! The slices of collectives and P2p operations.
//!
//! An operation's end is reported some time after it happened. A lane taken at its start would
//! seem busy until then, so it is drawn whole once it has ended.

use std::collections::BTreeMap;

use fabtrace_sink::event::{OpComplete, OpStart};
use fabtrace_sink::{Event, Kind};

use super::rows::{Lane, Pen, Row};
use super::{UNFINISHED, fields};
use crate::canvas::{Canvas, Mark, Shape};

/// An operation that is still open after this long is begun without waiting for its end.
const OVERDUE_NS: u64 = 2_000_000_000;
/// How many arrows may wait for their operations to be drawn.
const MAX_ARROWS: usize = 1 << 20;

#[derive(Debug)]
struct Operation {
    time_ns: u64,
    start: OpStart,
    arrows: Vec<u64>,
    /// Its lane, once it has been begun.
    lane: Option<Lane>,
}

impl Operation {
    fn begin(&mut self, pen: &mut Pen<impl Canvas>) -> Lane {
        self.lane.take().unwrap_or_else(|| {
            let OpStart {
                comm, rank, func, ..
            } = self.start;
            let lane = pen.lane(Row::Operations { comm, rank }, self.time_ns);
            let event = Event::from(self.start);
            let args = fields(&event);
            let mark = lane.mark(Shape::Begin(func.name()), &args);
            pen.canvas.mark(&Mark {
                arrows_out: &self.arrows,
                ..mark
            });
            lane
        })
    }
}

#[derive(Debug, Default)]
pub(super) struct Operations {
    open: BTreeMap<u64, Operation>,
    arrows: usize,
}

impl Operations {
    pub(super) fn len(&self) -> usize {
        self.open.len()
    }

    pub(super) fn start(&mut self, time_ns: u64, &start: &OpStart) {
        let operation = Operation {
            time_ns,
            start,
            arrows: Vec::new(),
            lane: None,
        };
        self.open.entry(start.op).or_insert(operation);
    }

    /// Starts an arrow at an open operation. Returns whether it could.
    pub(super) fn link(&mut self, op: u64, arrow: u64) -> bool {
        let Some(operation) = self.open.get_mut(&op).filter(|_| self.arrows < MAX_ARROWS) else {
            return false;
        };
        operation.arrows.push(arrow);
        self.arrows += 1;
        true
    }

    pub(super) fn end(&mut self, pen: &mut Pen<impl Canvas>, &end: &OpComplete) {
        let event = Event::from(end);
        let mut args = fields(&event);
        args.retain(|(name, _)| !matches!(*name, "start_ns" | "end_ns"));
        let lane = if let Some(mut operation) = self.open.remove(&end.op) {
            self.arrows -= operation.arrows.len();
            let given = Kind::OpStart.info().fields;
            args.retain(|(name, _)| given.iter().all(|field| field.name != *name));
            operation.begin(pen)
        } else {
            let row = Row::Operations {
                comm: end.comm,
                rank: end.rank,
            };
            pen.begin(row, end.start_ns, end.func.name(), &[])
        };
        pen.end(lane, end.end_ns, &args);
    }

    pub(super) fn show_overdue(&mut self, pen: &mut Pen<impl Canvas>, now_ns: u64) {
        for operation in self.open.values_mut() {
            if now_ns.saturating_sub(operation.time_ns) >= OVERDUE_NS {
                operation.lane = Some(operation.begin(pen));
            }
        }
    }

    /// The open one that started first, and when.
    pub(super) fn oldest(&self) -> Option<(u64, OpStart)> {
        let open = self.open.values().map(|op| (op.time_ns, op.start));
        open.min_by_key(|&(time_ns, _)| time_ns)
    }

    /// Returns how many were open.
    pub(super) fn close_open(&mut self, pen: &mut Pen<impl Canvas>, time_ns: u64) -> u64 {
        let open = std::mem::take(self).open;
        let count = open.len() as u64;
        for mut operation in open.into_values() {
            let lane = operation.begin(pen);
            pen.end(lane, time_ns, UNFINISHED);
        }
        count
    }
}
