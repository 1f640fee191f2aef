//! Sizes and bandwidths of collectives, by the conventions of nccl-tests.

use fabtrace_sink::event::{Func, OpComplete, Outcome};

use crate::counts::{Shard, Totals};
use crate::label::SIZE_BOUNDS;
use crate::table::Metric;

pub(crate) fn count(shard: &Shard, op: &OpComplete) {
    let unfinished = op.outcome != Outcome::Ok;
    // With no children only the time to enqueue it is known, which says nothing of bandwidth.
    if unfinished || op.children == 0 {
        return shard.add(Metric::CollectivesUntimed, [usize::from(unfinished)], 1);
    }
    let (bytes, bus_bytes) = sizes(op.func, op.bytes, op.ranks);
    let class = SIZE_BOUNDS.partition_point(|&bound| bound < bytes);
    let labels = [op.func as usize, class];
    let duration = (op.end_ns.saturating_sub(op.active_ns)).saturating_sub(op.gpu_wait_ns);
    shard.add(Metric::CollectiveGpuWait, [], op.gpu_wait_ns);
    shard.observe(Metric::CollectiveDuration, labels, duration);
    shard.add(Metric::CollectiveBytes, labels, bytes);
    shard.add(Metric::CollectiveBusBytes, labels, bus_bytes);
}

/// An operation's size, and what the busiest link must carry for it.
fn sizes(func: Func, bytes: u64, ranks: u32) -> (u64, u64) {
    let ranks = u64::from(ranks.max(1));
    match func {
        Func::AllReduce => (bytes, (bytes - bytes / ranks).saturating_mul(2)),
        // Their count is one rank's share.
        Func::AllGather | Func::ReduceScatter | Func::AlltoAll | Func::Scatter | Func::Gather => {
            (bytes.saturating_mul(ranks), bytes.saturating_mul(ranks - 1))
        }
        Func::Broadcast | Func::Reduce | Func::Send | Func::Recv | Func::Unknown => (bytes, bytes),
    }
}

/// Sets the bandwidths in `now` from the operations that ended since `before`. Where none did, they
/// stay as they were.
pub(crate) fn derive_bandwidths(now: &mut Totals, before: &Totals) {
    let width = Metric::CollectiveDuration.family().width();
    for (gauge, counter) in [
        (Metric::AlgorithmBandwidth, Metric::CollectiveBytes),
        (Metric::BusBandwidth, Metric::CollectiveBusBytes),
    ] {
        let sums = Metric::CollectiveDuration
            .cells()
            .skip(width - 1)
            .step_by(width);
        for ((gauge, bytes), sum) in gauge.cells().zip(counter.cells()).zip(sums) {
            let gained = |cell: usize| u128::from(now.0[cell].wrapping_sub(before.0[cell]));
            let rate = (gained(bytes) * 1_000_000_000).checked_div(gained(sum));
            now.0[gauge] = rate.map_or(before.0[gauge], |rate| rate as u64);
        }
    }
}
