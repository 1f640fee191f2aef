//! When the kernel of a launch begins.
//!
//! A launch is the operations that NCCL gives to one kernel, so the first sign of one of them is a
//! sign of all. Where NCCL will give no sign, they are assumed to begin when they are enqueued. An
//! operation with no `op_begin` has therefore really not begun.

use fabtrace_dispatch::Emitter;
use fabtrace_sink::event::{OpBegin, Sign};

use super::Operations;
use crate::id::{Id, MAX_SERIAL, Tag};
use crate::operation::{Network, Operation};

impl Operations {
    /// Notes that the latest launch has been enqueued.
    pub(super) fn launched(&mut self, out: &mut Emitter) {
        if !self.launch_gives_sign {
            let now_ns = out.now_ns();
            self.begin_launch(out, self.launch, self.launch_follows, now_ns, Sign::Assumed);
        }
    }

    /// Whether NCCL is bound to show that this operation's kernel has begun.
    pub(super) fn gives_sign(&self, op: &Operation) -> bool {
        let has_true_channels =
            op.kernels_due > 0 && op.skewed.is_empty() && self.caught.is_empty();
        let reaches_network = matches!(op.network, Network::Certain | Network::Batched);
        has_true_channels || (op.sends_first && reaches_network)
    }

    /// Notes a sign that an operation's kernel had begun by `begin_ns`.
    pub(crate) fn began(&mut self, out: &mut Emitter, id: Id, begin_ns: u64, sign: Sign) {
        if let Some(op) = self.get(id).filter(|op| !op.begun) {
            let (launch, after) = (op.launch, op.after);
            self.begin_launch(out, launch, after, begin_ns, sign);
        }
    }

    fn begin_launch(&mut self, out: &mut Emitter, launch: u64, after: u32, at_ns: u64, sign: Sign) {
        let mut serial = after;
        while serial != self.open.latest() {
            serial = serial % MAX_SERIAL + 1;
            let Some(op) = self.open.get_mut(serial) else {
                continue;
            };
            if op.launch > launch {
                return;
            }
            // A copy within the rank waits for nobody, and its end is never seen.
            if op.launch == launch && !op.begun && op.network != Network::Never {
                op.begun = true;
                out.emit(|| OpBegin {
                    op: self.home.with(Tag::Op, serial).bits(),
                    begin_ns: at_ns,
                    sign,
                });
            }
        }
    }
}
