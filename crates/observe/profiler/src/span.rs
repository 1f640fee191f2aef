//! What is kept about a call, proxy operation, step, transfer or kernel channel while it is open.

use fabtrace_sink::event::{Direction, KernelChannel, Outcome, SpanKind, StepState};

use crate::gpu_clock::GpuClock;
use crate::id::Id;
use crate::steps::Steps;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Span {
    /// The operation that it is part of, which may be another process's.
    pub(crate) op: Id,
    pub(crate) direction: Direction,
    pub(crate) detail: Detail,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Detail {
    Call {
        kind: SpanKind,
        captured: bool,
    },
    ProxyOp {
        steps: Steps,
        /// The number and id of its latest step that has a span.
        latest: Option<(u32, Id)>,
    },
    Step {
        proxy_op: Id,
        state: StepState,
    },
    Transfer,
    Kernel(Kernel),
}

/// A kernel channel. A GPU time of 0 was not given.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Kernel {
    pub(crate) channel: u8,
    /// When the proxy saw it start.
    pub(crate) seen_ns: u64,
    pub(crate) gpu_start_ns: u64,
    pub(crate) gpu_end_ns: u64,
}

impl Kernel {
    /// When it began, in host time.
    pub(crate) fn start_ns(&self, clock: &GpuClock) -> u64 {
        match self.gpu_start_ns {
            0 => self.seen_ns,
            gpu_ns => clock.to_host(gpu_ns).min(self.seen_ns),
        }
    }

    /// Both ends are mapped with one offset, so the duration is the GPU's own.
    ///
    /// With no end that follows its start, it is unfinished and lasts until `now_ns`. That is also
    /// so when the proxy has fallen a lap behind the GPU's ring of times.
    pub(crate) fn event(&self, op: Id, clock: &GpuClock, now_ns: u64) -> KernelChannel {
        let start_ns = self.start_ns(clock);
        let so_far_ns = now_ns.saturating_sub(start_ns);
        let (duration_ns, outcome) = match self.gpu_end_ns.checked_sub(self.gpu_start_ns) {
            Some(duration_ns) if self.gpu_start_ns != 0 => (duration_ns, Outcome::Ok),
            _ => (so_far_ns, Outcome::Unfinished),
        };
        KernelChannel {
            op: op.bits(),
            channel: self.channel,
            start_ns,
            end_ns: start_ns.saturating_add(duration_ns),
            gpu_start_ns: self.gpu_start_ns,
            gpu_end_ns: self.gpu_start_ns.saturating_add(duration_ns),
            outcome,
        }
    }
}
