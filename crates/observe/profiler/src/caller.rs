//! A call that NCCL does not get as far as enqueueing.
//!
//! NCCL connects to a peer at the first call that needs it, and waits there until the peer calls
//! too. Such a hang has no operation to show for it.

use fabtrace_dispatch::Emitter;
use fabtrace_sink::event::{CallStall, Func};

use crate::report::Communicator;

/// A call that has lasted this many ticks is reported.
const STALL_TICKS: u8 = 12;

/// The first call of the group that a thread is in.
#[derive(Debug, Default)]
pub(crate) struct Caller(Option<Waiting>);

#[derive(Debug)]
struct Waiting {
    func: Func,
    count: u64,
    ticks: u8,
    /// When a tick first saw it. The call itself reads no clock.
    since_ns: u64,
}

impl Caller {
    pub(crate) fn enter(&mut self, func: Func, count: u64) {
        self.0.get_or_insert(Waiting {
            func,
            count,
            ticks: 0,
            since_ns: 0,
        });
    }

    /// The call has been enqueued, or has returned.
    pub(crate) fn leave(&mut self, out: &mut Emitter, comm: &Communicator) {
        if let Some(call) = self.0.take().filter(|call| call.ticks >= STALL_TICKS) {
            call.report(out, comm, true);
        }
    }

    pub(crate) fn tick(&mut self, out: &mut Emitter, comm: &Communicator) {
        let Some(call) = self.0.as_mut().filter(|call| call.ticks < STALL_TICKS) else {
            return;
        };
        call.ticks += 1;
        match call.ticks {
            1 => call.since_ns = out.now_ns(),
            STALL_TICKS => call.report(out, comm, false),
            _ => {}
        }
    }
}

impl Waiting {
    fn report(&self, out: &mut Emitter, comm: &Communicator, over: bool) {
        let age_ns = out.now_ns().saturating_sub(self.since_ns);
        out.emit(|| CallStall {
            comm: comm.id,
            rank: comm.rank,
            func: self.func,
            count: self.count,
            age_ns,
            over,
        });
    }
}
