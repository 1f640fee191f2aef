//! The slices of flushes, and of NCCL's calls, proxy operations, steps and transport work.

use std::collections::hash_map::Entry;

use fabtrace_sink::event::{Outcome, ProxyStepState, SpanKind};
use fabtrace_sink::{Event, Record, Value};
use rustc_hash::FxHashMap;

use super::rows::{Pen, Phased, Row};
use super::{UNFINISHED, fields};
use crate::canvas::Canvas;

/// A flush's `conn` and number, or 0 and a `span`.
type Key = (u64, u64);

#[derive(Debug, Default)]
pub(super) struct Spans(FxHashMap<Key, Phased>);

impl Spans {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn start(&mut self, pen: &mut Pen<impl Canvas>, record: &Record) {
        let (key, row, name) = match record.event {
            Event::FlushStart(e) => ((e.conn, e.flush), Row::Flushes, "flush"),
            Event::CallStart(e) => ((0, e.span), Row::Calls, call_name(e.kind)),
            Event::ProxyOpStart(e) => ((0, e.span), Row::ProxyOps(e.direction), "ProxyOp"),
            Event::ProxyStepStart(e) => ((0, e.span), Row::ProxySteps(e.direction), "ProxyStep"),
            Event::NetPluginStart(e) => ((0, e.span), Row::NetPlugin(e.direction), "NetPlugin"),
            _ => return,
        };
        if let Entry::Vacant(entry) = self.0.entry(key) {
            let lane = pen.begin(row, record.time_ns, name, &fields(&record.event));
            entry.insert(Phased::new(lane));
        }
    }

    pub(super) fn state(
        &mut self,
        pen: &mut Pen<impl Canvas>,
        time_ns: u64,
        state: &ProxyStepState,
    ) {
        if let Some(step) = self.0.get_mut(&(0, state.span)) {
            let bytes = (state.bytes > 0).then_some(("bytes", Value::Unsigned(state.bytes)));
            step.enter(pen, time_ns, Some(state.state.name()), bytes.as_slice());
        }
    }

    pub(super) fn end(
        &mut self,
        pen: &mut Pen<impl Canvas>,
        time_ns: u64,
        key: Key,
        outcome: Outcome,
    ) {
        if let Some(slice) = self.0.remove(&key) {
            slice.end(pen, time_ns, &[("outcome", Value::Text(outcome.name()))]);
        }
    }

    /// Returns how many were open.
    pub(super) fn close_open(&mut self, pen: &mut Pen<impl Canvas>, time_ns: u64) -> u64 {
        let count = self.len() as u64;
        for (_, slice) in self.0.drain() {
            slice.end(pen, time_ns, UNFINISHED);
        }
        count
    }
}

/// NCCL's own name for a kind of call.
fn call_name(kind: SpanKind) -> &'static str {
    match kind {
        SpanKind::Group => "Group",
        SpanKind::GroupApi => "GroupApi",
        SpanKind::CollApi => "CollApi",
        SpanKind::P2pApi => "P2pApi",
        SpanKind::KernelLaunch => "KernelLaunch",
        other => other.name(),
    }
}
