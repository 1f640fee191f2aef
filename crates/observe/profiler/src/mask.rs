//! What to ask of NCCL, for what the sinks want.

use std::ffi::c_int;

use fabtrace_sink::{Interest, Kind};
use nccl_abi::profiler::kind;

pub(crate) const STEPS: Interest = Interest::of(&[Kind::ProxyStepStart, Kind::ProxyStepState]);
const OPERATIONS: Interest = STEPS.union(Interest::of(&[
    Kind::OpStart,
    Kind::OpBegin,
    Kind::OpComplete,
    Kind::ProxyOpStart,
    Kind::ProxyOpSteps,
    Kind::NetPluginStart,
]));
/// The events that are worked out from the steps.
const SUMS: Interest = Interest::of(&[Kind::OpBegin, Kind::OpComplete, Kind::ProxyOpSteps]);
const REQUESTS: Interest = Interest::of(&[
    Kind::SendStart,
    Kind::SendComplete,
    Kind::RecvStart,
    Kind::RecvComplete,
    Kind::Stall,
]);

pub(crate) fn overlap(wanted: Interest, kinds: Interest) -> bool {
    wanted.bits() & kinds.bits() != 0
}

/// Whether these sinks want to hear of operations at all.
pub(crate) fn follows_operations(wanted: Interest) -> bool {
    overlap(wanted, OPERATIONS) || wanted.contains(Kind::KernelChannel)
}

/// NCCL's activation mask.
///
/// Kernel events are asked for always or never. NCCL finds a kernel's times by counting, and after
/// an operation without them it would report another kernel's, or wait for one that never comes.
pub(crate) fn mask(wanted: Interest, kernel_events: bool) -> c_int {
    let mut mask = 0;
    // NCCL never says which mask an operation got, so all of them get the same kinds of child.
    if overlap(wanted, OPERATIONS) || kernel_events {
        mask |= kind::COLL | kind::P2P | kind::PROXY_OP;
    }
    if kernel_events {
        mask |= kind::KERNEL_CH;
    }
    if wanted.contains(Kind::CallStall) {
        mask |= kind::GROUP_API | kind::COLL_API | kind::P2P_API;
    }
    if overlap(wanted, STEPS.union(SUMS)) {
        mask |= kind::PROXY_STEP;
    }
    // A request's `op` means nothing without the `op_start` that it names.
    let joined = wanted.contains(Kind::OpStart) && overlap(wanted, REQUESTS);
    if joined || wanted.contains(Kind::NetPluginStart) {
        // From 2.32.7 NCCL starts no step for a request to be part of, unless it is asked to.
        mask |= kind::NET_PLUGIN | kind::PROXY_STEP;
    }
    if wanted.contains(Kind::CallStart) {
        mask |= kind::GROUP | kind::GROUP_API | kind::COLL_API | kind::P2P_API;
        mask |= kind::KERNEL_LAUNCH;
    }
    mask as c_int
}
