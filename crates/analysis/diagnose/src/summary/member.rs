//! A process as one rank of one communicator.

use fabtrace_records::Digest;
use fabtrace_sink::event::Func;
use serde::{Deserialize, Serialize};

use super::{Op, stored};
use crate::{Seconds, stats};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) comm: u64,
    pub(crate) rank: i32,
    pub(crate) size: u32,
    /// NCCL's name for the communicator, and PyTorch's. Either may be empty.
    pub(crate) name: String,
    pub(crate) group: String,
    /// The UUID of its GPU, or empty.
    pub(crate) gpu: String,
    pub(crate) closed: Option<Seconds>,
    /// Its latest operations, and all that are open. Oldest first.
    pub(crate) ops: Vec<Op>,
    /// A call that NCCL has not got as far as enqueueing.
    pub(crate) call: Option<Op>,
    /// The network's part of its latest operations, by key.
    pub(crate) flows: Vec<Flow>,
    /// Hashes of all its collectives.
    pub(crate) digests: Vec<Digest>,
    /// Whether the recorder was on when it joined, so that its counts begin with the first call.
    pub(crate) counted_all: bool,
    /// Whether `ops` begins with the first that it ever posted.
    pub(crate) from_first: bool,
    /// Whether a sequence number came twice outside a CUDA graph, as where NCCL is too old to say
    /// what is a graph. The numbers then mean nothing.
    pub(crate) repeats: bool,
}

/// What one operation sends to one peer on one channel, or receives from it, over any network.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Flow {
    pub(crate) key: FlowKey,
    /// How many steps have had their data ready, or their buffer posted,
    pub(crate) ready: u32,
    /// and how many have been sent, or have arrived.
    pub(crate) done: u32,
    pub(crate) bytes: u64,
    /// When the latest of each did, or else when the flow was first heard of.
    pub(crate) ready_at: Seconds,
    pub(crate) done_at: Seconds,
    pub(crate) is_over: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct FlowKey {
    /// `Send` for both halves of a P2p operation.
    #[serde(with = "stored::choice")]
    pub(crate) func: Func,
    pub(crate) seq: u64,
    pub(crate) peer: i32,
    pub(crate) channel: u8,
    pub(crate) sends: bool,
}

impl Flow {
    pub(crate) fn moved(&self) -> Seconds {
        self.ready_at.max(self.done_at)
    }
}

impl Member {
    /// How many operations of a kind it has certainly posted. Only P2p is counted by `peer`.
    pub(crate) fn posted(&self, func: Func, peer: Option<i32>) -> u64 {
        let mut ops = self.ops.iter().rev();
        ops.find(|op| op.func == func && (!op.is_p2p() || op.peer == peer))
            .map_or(0, |op| op.seq.saturating_add(u64::from(op.numbered)))
    }

    pub(crate) fn find(&self, key: (Func, u64)) -> Option<&Op> {
        self.ops.iter().rev().find(|op| op.key() == Some(key))
    }

    /// Its half of the P2p operation `op` of the rank `peer`.
    pub(crate) fn half_of(&self, op: &Op, peer: i32) -> Option<&Op> {
        let wanted = (op.other_half(), Some(peer), op.seq);
        let mut ops = self.ops.iter().rev();
        ops.find(|half| (half.func, half.peer, half.seq) == wanted)
    }

    /// Its end of the flow `flow` of the rank `peer`.
    pub(crate) fn other_end_of(&self, flow: &Flow, peer: i32) -> Option<&Flow> {
        let sends = !flow.key.sends;
        let key = FlowKey {
            peer,
            sends,
            ..flow.key
        };
        let found = self.flows.binary_search_by_key(&key, |flow| flow.key);
        Some(&self.flows[found.ok()?])
    }

    /// When an operation last ended, or moved data.
    pub(crate) fn progress(&self) -> Seconds {
        let ends = self.ops.iter().filter_map(|op| op.end);
        stats::max(ends.chain(self.flows.iter().map(|flow| flow.done_at))).unwrap_or_default()
    }

    pub(super) fn times(&mut self) -> impl Iterator<Item = &mut Seconds> {
        let ops = self.ops.iter_mut().chain(&mut self.call);
        let flows = self.flows.iter_mut();
        (ops.flat_map(|op| op.end.iter_mut().chain([&mut op.start])))
            .chain(flows.flat_map(|flow| [&mut flow.ready_at, &mut flow.done_at]))
            .chain(&mut self.closed)
    }
}
