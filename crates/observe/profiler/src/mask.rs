//! What to ask of NCCL, for what the sinks want.

use std::ffi::c_int;

use fabtrace_sink::{Interest, Kind};
use nccl_abi::profiler::kind;

pub(crate) const STEPS: Interest = Interest::of(&[Kind::ProxyStepStart, Kind::ProxyStepState]);
/// The events that need a record of each proxy operation.
pub(crate) const PROXY: Interest =
    STEPS.union(Interest::of(&[Kind::ProxyOpStart, Kind::NetPluginStart]));
const OPERATIONS: Interest = PROXY.union(Interest::of(&[Kind::OpStart, Kind::OpComplete]));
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

/// NCCL's activation mask.
pub(crate) fn mask(wanted: Interest, kernel_events: bool) -> c_int {
    let mut mask = 0;
    // NCCL never says which mask an operation got, so all of them get the same kinds of child.
    if overlap(wanted, OPERATIONS) || kernel_events && wanted.contains(Kind::KernelChannel) {
        mask |= kind::COLL | kind::P2P | kind::PROXY_OP;
        if kernel_events {
            mask |= kind::KERNEL_CH;
        }
    }
    if overlap(wanted, STEPS) || wanted.contains(Kind::OpComplete) {
        mask |= kind::PROXY_STEP;
    }
    // A request's `op` means nothing without the `op_start` that it names.
    let joined = wanted.contains(Kind::OpStart) && overlap(wanted, REQUESTS);
    if joined || wanted.contains(Kind::NetPluginStart) {
        mask |= kind::NET_PLUGIN;
    }
    if wanted.contains(Kind::CallStart) {
        mask |= kind::GROUP | kind::GROUP_API | kind::COLL_API | kind::P2P_API;
        mask |= kind::KERNEL_LAUNCH;
    }
    mask as c_int
}
