//! A ring all-reduce over one connection each way, announced to the profiler as NCCL would.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use fabtrace_driver::profiler::{Call, Direction, Profiler, ProxyOp, Step};
use fabtrace_driver::{Backoff, Buffer, Receiver, Request, Sender};
use zerocopy::{FromBytes, IntoBytes};

use super::messages::{Plan, Totals};

/// Bytes in an element.
pub(super) const ELEMENT: usize = size_of::<u32>();
/// Short enough that a waiting rank still counts as polling.
const NAP: Duration = Duration::from_micros(500);

/// One rank's place in the ring.
#[derive(Debug)]
pub(super) struct Ring {
    rank: usize,
    ranks: usize,
    outbox: Buffer,
    inbox: Buffer,
    next: Sender,
    previous: Receiver,
    profiler: Profiler,
    totals: Totals,
    /// Whether it sleeps as soon as it has to wait. Yielding is quicker on idle cores, but on busy
    /// ones costs a time slice a turn, which would drown a fault that is meant to be seen.
    naps: bool,
}

impl Ring {
    pub(super) fn new(
        rank: usize,
        plan: &Plan,
        (next, previous): (Sender, Receiver),
        profiler: Profiler,
    ) -> Result<Self> {
        let most = plan.counts.iter().copied().max().unwrap_or(1);
        let most = plan
            .fault
            .map_or(most, |fault| fault.other_count(most).max(most));
        let room = most.div_ceil(plan.ranks) * ELEMENT;
        Ok(Self {
            rank,
            ranks: plan.ranks,
            outbox: next.buffer(room)?,
            inbox: previous.buffer(room)?,
            next,
            previous,
            profiler,
            totals: Totals::default(),
            naps: plan.fault.is_some(),
        })
    }

    pub(super) fn rank(&self) -> usize {
        self.rank
    }

    pub(super) fn ranks(&self) -> usize {
        self.ranks
    }

    pub(super) fn totals(&self) -> Totals {
        self.totals
    }

    /// Replaces `data` with its wrapping sum over all ranks.
    ///
    /// The data is cut into a chunk per rank. Each chunk goes round once to be summed, and once
    /// more to be shared.
    pub(super) fn all_reduce(&mut self, data: &mut [u32]) -> Result<()> {
        let (rank, ranks, count) = (self.rank, self.ranks, data.len());
        let (steps, per_chunk) = (2 * (ranks - 1), count.div_ceil(ranks));
        let chunk = |behind: usize| -> Range<usize> {
            let index = (rank + 2 * ranks - behind) % ranks;
            (index * per_chunk).min(count)..((index + 1) * per_chunk).min(count)
        };

        let seq = self.totals.collectives;
        let call = Call {
            func: c"AllReduce",
            seq,
            count,
            datatype: c"ncclUint32",
        };
        let collective = self.profiler.collective(call);
        let [mut sends, mut recvs] =
            [(Direction::Send, 1), (Direction::Recv, ranks - 1)].map(|(direction, ahead)| {
                collective.proxy_op(
                    direction,
                    ((rank + ahead) % ranks) as i32,
                    steps,
                    per_chunk * ELEMENT,
                )
            });
        self.totals.collectives += 1;

        for step in 0..steps {
            let arrived = self.exchange(&data[chunk(step)], &mut sends, &mut recvs)?;
            let mine = &mut data[chunk(step + 1)];
            let (got, due) = (arrived.len(), mine.len());
            ensure!(
                got == due,
                "all-reduce {seq} received {got} elements in place of {due}"
            );
            if step < ranks - 1 {
                for (sum, addend) in mine.iter_mut().zip(arrived) {
                    *sum = sum.wrapping_add(*addend);
                }
            } else {
                mine.copy_from_slice(arrived);
            }
        }
        Ok(())
    }

    /// Deregisters and closes both connections, then finalizes the profiler.
    pub(super) fn close(self) -> Result<()> {
        self.outbox.deregister()?;
        self.inbox.deregister()?;
        self.next.close()?;
        Ok(self.previous.close()?)
    }

    /// Sends `chunk` to the next rank while receiving one from the previous.
    fn exchange(
        &mut self,
        chunk: &[u32],
        sends: &mut ProxyOp,
        recvs: &mut ProxyOp,
    ) -> Result<&[u32]> {
        let (size, room) = (size_of_val(chunk), self.inbox.size());
        self.outbox.bytes_mut()[..size].copy_from_slice(chunk.as_bytes());

        let (mut recv, mut send) = (Transfer::new(recvs), Transfer::new(sends));
        let mut backoff = Backoff::default();
        let received = loop {
            let received = recv.advance(room, |step| {
                self.previous.irecv(&[self.inbox.all().step(step)])
            })?;
            let sent = send.advance(size, |step| {
                self.next.isend(self.outbox.part(0..size).step(step))
            })?;
            match (received, sent) {
                (Some(received), Some(_)) => break received,
                _ if self.naps => thread::sleep(NAP),
                _ => backoff.idle(),
            }
        };
        self.totals.messages += 1;
        self.totals.bytes += size as u64;
        let arrived = <[u32]>::ref_from_bytes(&self.inbox.bytes()[..received]);
        arrived.map_err(|_| anyhow::anyhow!("{received} bytes are not whole elements"))
    }
}

/// One send or receive, from its first attempt to its end.
enum Transfer {
    Offered(Step),
    Open(Step, Request),
    Done(usize),
}

impl Transfer {
    fn new(op: &mut ProxyOp) -> Self {
        Self::Offered(op.step())
    }

    /// Calls the plugin once at most, and gives the size of the message when it is done.
    fn advance(
        &mut self,
        size: usize,
        post: impl FnOnce(&Step) -> fabtrace_driver::Result<Option<Request>>,
    ) -> Result<Option<usize>> {
        *self = match std::mem::replace(self, Self::Done(0)) {
            Self::Offered(step) => match post(&step)? {
                Some(request) => {
                    step.accepted(size);
                    Self::Open(step, request)
                }
                None => Self::Offered(step),
            },
            Self::Open(step, mut request) => {
                if request.test()? {
                    step.finish(request.size(0));
                    Self::Done(request.size(0))
                } else {
                    Self::Open(step, request)
                }
            }
            done => done,
        };
        Ok(match self {
            Self::Done(size) => Some(*size),
            _ => None,
        })
    }
}
