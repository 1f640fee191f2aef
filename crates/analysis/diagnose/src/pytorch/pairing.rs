//! Tells which of PyTorch's calls each operation came from.
//!
//! The two count differently, and their clocks drift apart by more than the time between two calls.
//! But calls of one function and size keep their order, so they are paired off from the latest, and
//! the clocks only confirm it.

use std::collections::BTreeMap;

use fabtrace_sink::event::Func;

use super::dump::Entry;
use crate::summary::{Op, Process, seconds};
use crate::{Seconds, stats};

/// How long before its operation a call may be. The first one of a group waits for connections.
const LEAD: Seconds = 10.0;
/// How far the clocks may be apart, and how much further for each second before the last heartbeat.
const SLACK: (Seconds, f64) = (0.005, 200e-6);
/// A job that has moved on since its dump has operations that are this much later than any call.
const MOVED_ON: Seconds = 0.5;

/// A dump is that of a process if it has the calls of most of this many of its last operations.
const COMPARED: usize = 16;

/// A function, and the bytes of one rank's share.
type Class = (Func, u64);

/// An operation of a communicator, and its call.
#[derive(Debug, Clone, Copy)]
pub(super) struct Pair<'a> {
    pub(super) comm: u64,
    pub(super) op: &'a Op,
    pub(super) entry: &'a Entry,
}

pub(super) fn pair<'a>(process: &'a Process, entries: &'a [Entry]) -> Vec<Pair<'a>> {
    let called = |entry: &Entry| seconds(entry.time_created_ns) + process.shifted;
    let slack = |op: &Op| SLACK.0 + SLACK.1 * (process.alive - op.start).max(0.0);
    let fits = |op: &Op, entry: &Entry| (-slack(op)..LEAD).contains(&(op.start - called(entry)));

    let members = process.members.iter();
    let ops = members.flat_map(|member| member.ops.iter().map(|op| (member.comm, op)));
    // PyTorch does not see the replays of a graph.
    let mut ops = Vec::from_iter(ops.filter(|(_, op)| !op.graph));
    ops.sort_by(|(_, a), (_, b)| a.start.total_cmp(&b.start));
    let last_call = stats::max(entries.iter().map(called)).unwrap_or_default();
    let Some((_, last)) = ops.last().filter(|(_, op)| op.start < last_call + MOVED_ON) else {
        return Vec::new();
    };

    let mut calls = BTreeMap::<Class, Vec<&Entry>>::new();
    for entry in entries
        .iter()
        .filter(|e| called(e) <= last.start + slack(last))
    {
        classes(entry).for_each(|class| calls.entry(class).or_default().push(entry));
    }
    let exchanges = Vec::from_iter(entries.iter().filter(|entry| is_exchange(entry)));
    let pairs = ops.iter().rev().filter_map(|&(comm, op)| {
        let own = calls.get_mut(&(op.func, op.bytes));
        let own = own.and_then(|calls| calls.pop_if(|entry| fits(op, entry)));
        let among = exchanges.iter().filter(|e| op.is_p2p() && fits(op, e));
        let nearest = || stats::least(among, |entry| (op.start - called(entry)).abs()).copied();
        let entry = own.or_else(nearest)?;
        Some(Pair { comm, op, entry })
    });
    let pairs = Vec::from_iter(pairs);
    // Another job's dump has a fitting call now and then.
    let latest = &ops[ops.len().saturating_sub(COMPARED)..];
    let paired = pairs
        .iter()
        .take_while(|pair| pair.op.start >= latest[0].1.start);
    match paired.count() * 2 > latest.len() {
        true => pairs,
        false => Vec::new(),
    }
}

/// Whether NCCL makes many sends and receives of it.
fn is_exchange(entry: &Entry) -> bool {
    ["nccl:all_to_all", "nccl:gather", "nccl:scatter"]
        .iter()
        .any(|name| entry.profiling_name.starts_with(name))
}

/// The class of each operation that it becomes: one for each tensor.
fn classes(entry: &Entry) -> impl Iterator<Item = Class> {
    const FUNCTIONS: [(&str, Func); 7] = [
        ("allreduce", Func::AllReduce),
        ("allgather", Func::AllGather),
        ("reducescatter", Func::ReduceScatter),
        ("reduce", Func::Reduce),
        ("broadcast", Func::Broadcast),
        ("send", Func::Send),
        ("recv", Func::Recv),
    ];
    let name = entry
        .profiling_name
        .strip_prefix("nccl:")
        .unwrap_or_default();
    let name = name.replace('_', "");
    let func = FUNCTIONS.iter().find(|(word, _)| name.starts_with(word));
    let sizes = match func {
        Some((_, Func::ReduceScatter)) => &entry.output_sizes,
        _ => &entry.input_sizes,
    };
    std::iter::zip(sizes, &entry.input_dtypes).filter_map(move |(shape, dtype)| {
        let element = datatype(dtype).1;
        let bytes = shape.iter().try_fold(element, |n, &d| n.checked_mul(d))?;
        Some((func?.1, bytes))
    })
}

/// What Python calls the datatype that a dump calls `name`, and the bytes of an element.
pub(super) fn datatype(name: &str) -> (&str, u64) {
    match name {
        "Bool" => ("bool", 1),
        "Byte" => ("uint8", 1),
        "Char" => ("int8", 1),
        "Half" => ("float16", 2),
        "BFloat16" => ("bfloat16", 2),
        "Int" => ("int32", 4),
        "Float" => ("float32", 4),
        "Long" => ("int64", 8),
        "Double" => ("float64", 8),
        // The kinds of float8.
        _ => (name, 1),
    }
}
