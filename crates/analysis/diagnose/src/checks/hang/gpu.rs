//! Ranks that have posted their part, and whose GPU does not get to it.

use super::explain::STACKS_ADVICE;
use super::waits::{Awaited, Hang};
use crate::job::Seat;
use crate::summary::{Op, Stage};
use crate::words::{self, agree};
use crate::{Finding, Kind};

const ADVICE: &str = "Its GPU is still in earlier work, or has failed. Look at what it \
    launched before this operation.";

impl<'a> Hang<'a> {
    /// `turns` are the waits of the ranks that wait for no other.
    pub(super) fn stuck_gpu(&self, turns: &[usize]) -> Finding {
        let job = self.job;
        let stuck = turns.iter().filter_map(|&at| match self.waits[at].on {
            Awaited::Turn(seat, op) => Some((seat, op)),
            _ => None,
        });
        let (seats, ops): (Vec<Seat<'a>>, Vec<&Op>) = stuck.unzip();
        let (name, op) = (job.group_name(&seats), ops[0]);
        let comm = job.comm(seats[0].member.comm);
        let on = comm.map(|comm| job.on_comm(comm)).unwrap_or_default();
        let is_stuck = |who| seats.iter().any(|seat| seat.who == who);
        let mut others: Vec<_> = self.waits.iter().map(|wait| wait.who).collect();
        others.retain(|&who| !is_stuck(who));
        others.sort_unstable();
        others.dedup();

        let (summary, kind, advice) = match op.stage {
            Stage::Called => (
                format!("{name} called {op}{on}, and NCCL has not enqueued it."),
                Kind::NeverPosted,
                "NCCL waits there to connect to its peers, or for room on the GPU. Check that the \
                 hosts reach each other, and `nvidia-smi`.",
            ),
            _ => {
                let its = agree(seats.len(), "its GPU has", "their GPUs have");
                let summary = format!("{name} enqueued {op}{on}, but {its} not begun it.");
                (summary, Kind::GpuStuck, ADVICE)
            }
        };
        if seats.len() > others.len() {
            return Finding::new(Kind::CannotTell, summary, STACKS_ADVICE)
                .because("That is so for most ranks, so none is named.");
        }
        let waited = words::duration(self.waits[turns[0]].age());
        Finding::new(kind, summary, advice)
            .blaming(job.blame(&seats))
            .citing(op, [seats[0]])
            .because(format!(
                "No kernel of NCCL's ran on that GPU for {waited}, so it waited for no other rank."
            ))
    }
}
