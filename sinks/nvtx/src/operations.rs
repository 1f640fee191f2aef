//! Shows NCCL's operations, as far as an interface that stamps its own time can.
//!
//! An operation's true end is known only afterwards. So it is a mark when it is enqueued, and a
//! range while the proxy has work open for it.

use std::collections::hash_map::Entry;
use std::hash::BuildHasher;
use std::sync::Arc;

use fabtrace_sink::event::{Func, OpStart, ProxyOpStart, SpanComplete};
use fabtrace_sink::{Interest, Kind};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::domain::{Domain, Range, Style};

pub(crate) const INTEREST: Interest =
    Interest::of(&[Kind::OpStart, Kind::ProxyOpStart, Kind::SpanComplete]);

const COLOUR: u32 = 0x9370db;
/// How many enqueued operations are remembered. One that was forgotten is shown as `unknown`.
const REMEMBERED: usize = 1 << 14;
/// The tables grow only to a new peak beyond this.
const USUAL_SPANS: usize = 1024;

/// The operations of all communicators, in one domain.
pub(crate) struct Operations {
    domain: Arc<Domain>,
    /// The id, function and size of recent operations, by a hash of the id.
    enqueued: Vec<(u64, Func, u64)>,
    /// The open proxy operations whose start was seen.
    spans: FxHashSet<u64>,
    /// The range of each operation that has some of those, and how many.
    active: FxHashMap<u64, (Range, u32)>,
}

impl Operations {
    /// Gives `None` if no profiler listens.
    pub(crate) fn new() -> Option<Self> {
        let styles = Func::ALL.iter().map(|func| Style {
            name: func.name(),
            colour: COLOUR,
        });
        Some(Self {
            domain: Domain::new("fabtrace ops", styles)?,
            enqueued: vec![Default::default(); REMEMBERED],
            spans: FxHashSet::with_capacity_and_hasher(USUAL_SPANS, FxBuildHasher),
            active: FxHashMap::with_capacity_and_hasher(USUAL_SPANS, FxBuildHasher),
        })
    }

    pub(crate) fn enqueue(&mut self, start: &OpStart) {
        self.enqueued[slot(start.op)] = (start.op, start.func, start.bytes);
        self.domain.mark(start.func as usize, Some(start.bytes));
    }

    pub(crate) fn start(&mut self, &ProxyOpStart { span, op, .. }: &ProxyOpStart) {
        if op == 0 || !self.spans.insert(span) {
            return;
        }
        let (_, spans) = self.active.entry(op).or_insert_with(|| {
            let (func, bytes) = match self.enqueued[slot(op)] {
                (id, func, bytes) if id == op => (func, Some(bytes)),
                _ => (Func::Unknown, None),
            };
            (self.domain.range(func as usize, bytes), 0)
        });
        *spans += 1;
    }

    pub(crate) fn end(&mut self, &SpanComplete { span, op, .. }: &SpanComplete) {
        if self.spans.remove(&span)
            && let Entry::Occupied(mut active) = self.active.entry(op)
        {
            active.get_mut().1 -= 1;
            if active.get().1 == 0 {
                active.remove();
            }
        }
    }
}

fn slot(op: u64) -> usize {
    FxBuildHasher.hash_one(op) as usize % REMEMBERED
}
