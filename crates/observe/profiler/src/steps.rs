//! The steps of one proxy operation, as sums.

use fabtrace_dispatch::Emitter;
use fabtrace_sink::event::{Direction, Outcome, ProxyOpSteps, StepState};

use crate::id::Id;
use crate::report::ProxyOp;

/// While a proxy operation lasts, it is reported at every so many ticks if it has moved.
const REPORT_TICKS: u8 = 8;

/// Up to eight steps overlap, but they pass each state in order. So counts say where they all are.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Steps {
    channel: u8,
    peer: i32,
    planned: u32,
    /// How many have had their data or buffer ready,
    ready: u32,
    /// how many of those the transport has taken,
    accepted: u32,
    /// and how many of those it has finished.
    done: u32,
    bytes: u64,
    ready_ns: u64,
    done_ns: u64,
    /// When a count last changed.
    moved_ns: u64,
    peer_wait_ns: u64,
    wire_ns: u64,
    /// Whether the proxy has taken it from its queue.
    in_progress: bool,
    ticks: u8,
    is_reported: bool,
}

impl Steps {
    pub(crate) fn new(proxy_op: &ProxyOp) -> Self {
        Self {
            channel: proxy_op.channel,
            peer: proxy_op.peer,
            planned: proxy_op.steps,
            ..Self::default()
        }
    }

    /// Whether a step's entering this state is of any use.
    pub(crate) fn counts(state: StepState) -> bool {
        state != StepState::SendGpuWait
    }

    pub(crate) fn start(&mut self) {
        self.in_progress = true;
    }

    /// Takes a step's new state, and returns whether that step is the first to reach it.
    pub(crate) fn enter(&mut self, out: &mut Emitter, state: StepState, bytes: u64) -> bool {
        match state {
            // NCCL repeats this one on each retry.
            StepState::SendPeerWait if self.ready == self.accepted => {
                self.ready_ns = self.pass(out);
                self.ready += 1;
                return self.ready == 1;
            }
            StepState::SendWait if self.accepted < self.ready => {
                self.pass(out);
                self.accepted += 1;
                self.bytes = self.bytes.saturating_add(bytes);
            }
            // A grouped receive also reports the steps that only its other members have.
            StepState::RecvWait if self.ready < self.planned => {
                self.ready_ns = self.pass(out);
                self.ready += 1;
                self.accepted = self.ready;
            }
            StepState::RecvFlushWait if self.done < self.accepted => {
                self.finish(out);
                self.bytes = self.bytes.saturating_add(bytes);
            }
            StepState::RecvGpuWait => return self.done == 1,
            _ => {}
        }
        false
    }

    /// The transport has finished the oldest step that it holds.
    pub(crate) fn finish(&mut self, out: &mut Emitter) {
        if self.done < self.accepted {
            self.done_ns = self.pass(out);
            self.done += 1;
        }
    }

    /// Counts a tick, and returns whether an interim report is due.
    pub(crate) fn tick(&mut self) -> bool {
        self.ticks = (self.ticks + u8::from(self.in_progress)) % REPORT_TICKS;
        let is_due = self.in_progress && self.ticks == 0 && !self.is_reported;
        self.is_reported |= is_due;
        is_due
    }

    pub(crate) fn event(&self, op: Id, direction: Direction, outcome: Outcome) -> ProxyOpSteps {
        ProxyOpSteps {
            op: op.bits(),
            direction,
            channel: self.channel,
            peer: self.peer,
            steps: self.planned,
            ready: self.ready,
            done: self.done,
            bytes: self.bytes,
            ready_ns: self.ready_ns,
            done_ns: self.done_ns,
            peer_wait_ns: self.peer_wait_ns,
            wire_ns: self.wire_ns,
            outcome,
        }
    }

    /// Books the time since the last change, which is about to be followed by another.
    fn pass(&mut self, out: &mut Emitter) -> u64 {
        let now_ns = out.now_ns();
        let elapsed_ns = now_ns.saturating_sub(self.moved_ns);
        if self.done < self.accepted {
            self.wire_ns += elapsed_ns;
        } else if self.accepted < self.ready {
            self.peer_wait_ns += elapsed_ns;
        }
        (self.moved_ns, self.in_progress, self.is_reported) = (now_ns, true, false);
        now_ns
    }
}
