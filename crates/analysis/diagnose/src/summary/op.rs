//! One collective or P2p operation on one rank.

use std::fmt;

use fabtrace_sink::Text;
use fabtrace_sink::event::{CallStall, Func, OpStart};
use serde::{Deserialize, Serialize};

use super::stored;
use crate::{Seconds, words};

/// How far an operation has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stage {
    /// The application has called it, and NCCL has not enqueued it.
    Called,
    /// It is enqueued, and its kernel has not begun.
    Queued,
    /// It is enqueued and has not ended. Whether its kernel has begun is not known.
    Open,
    Running,
    Done,
    /// It was enqueued, and NCCL showed no more of it.
    Untracked,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Op {
    pub(crate) id: u64,
    #[serde(with = "stored::choice")]
    pub(crate) func: Func,
    pub(crate) seq: u64,
    pub(crate) count: u64,
    pub(crate) bytes: u64,
    #[serde(with = "stored::text")]
    pub(crate) datatype: Text<24>,
    /// The peer of a P2p operation, or the root of a collective that has one.
    pub(crate) peer: Option<i32>,
    pub(crate) graph: bool,
    /// Whether `seq` is the same on every rank.
    pub(crate) numbered: bool,
    /// Operations of one kernel share it.
    pub(crate) launch: u64,

    pub(crate) stage: Stage,
    /// Whether NCCL is known to have shown nothing of its kernel. An operation is untracked too if
    /// the record merely lacks its end, as when it began while a running rank's file was copied.
    pub(crate) ran_unseen: bool,
    /// Whether the operation before it in the list is the one that the rank posted before it.
    pub(crate) follows: bool,
    /// When it was enqueued.
    pub(crate) start: Seconds,
    /// When its last message or child ended.
    pub(crate) end: Option<Seconds>,
}

impl Op {
    pub(super) fn new(event: &OpStart, start: Seconds) -> Self {
        Self {
            id: event.op,
            func: event.func,
            seq: event.seq,
            count: event.count,
            bytes: event.bytes,
            datatype: event.datatype,
            peer: (!is_unrooted(event.func)).then_some(event.peer),
            graph: event.graph,
            numbered: event.numbered || !event.graph,
            launch: event.launch,

            stage: Stage::Untracked,
            ran_unseen: false,
            follows: false,
            start,
            end: None,
        }
    }

    /// The operation that a call will become, if it gets the number `seq`.
    pub(super) fn called(call: &CallStall, seq: u64, start: Seconds) -> Self {
        let event = OpStart {
            func: call.func,
            count: call.count,
            seq,
            ..OpStart::default()
        };
        Self {
            peer: None,
            stage: Stage::Called,
            ..Self::new(&event, start)
        }
    }

    pub(crate) fn is_p2p(&self) -> bool {
        matches!(self.func, Func::Send | Func::Recv)
    }

    pub(crate) fn is_done(&self) -> bool {
        self.stage == Stage::Done
    }

    /// Whether it is known not to have ended.
    pub(crate) fn is_open(&self) -> bool {
        !matches!(self.stage, Stage::Done | Stage::Untracked)
    }

    /// What the peer of a P2p operation must call.
    pub(crate) fn other_half(&self) -> Func {
        match self.func {
            Func::Send => Func::Recv,
            _ => Func::Send,
        }
    }

    /// What names a collective on all its ranks.
    pub(crate) fn key(&self) -> Option<(Func, u64)> {
        (self.numbered && !self.is_p2p()).then_some((self.func, self.seq))
    }

    /// `262144 × ncclFloat32`, with the root if there is one.
    pub(crate) fn arguments(&self) -> String {
        let size = match self.datatype.as_str() {
            "" if self.stage == Stage::Called => words::count(self.count as usize, "element"),
            "" => words::bytes(self.bytes),
            datatype => format!("{} × {datatype}", self.count),
        };
        match self.peer.filter(|_| !self.is_p2p()) {
            Some(root) => format!("{size}, root {root}"),
            None => size,
        }
    }
}

/// Whether every rank both gives and gets data.
pub(super) fn is_unrooted(func: Func) -> bool {
    [Func::AllReduce, Func::AllGather, Func::ReduceScatter].contains(&func)
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.func.fmt(f)?;
        // A call does not say with which peer it is, so a P2p one has no number yet.
        if self.numbered && !(self.is_p2p() && self.stage == Stage::Called) {
            write!(f, " #{}", self.seq)?;
        }
        f.write_str(if self.graph { " (in a CUDA graph)" } else { "" })
    }
}
