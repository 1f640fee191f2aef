//! What each event does to the file.

use std::sync::Arc;

use fabtrace_sink::event::Direction::{Recv, Send};
use fabtrace_sink::event::{Outcome, WaitFor};
use fabtrace_sink::runtime::{Tap, fork};
use fabtrace_sink::{Event, Interest, Kind};

use super::Store;
use super::operations::Operations;
use super::traffic::{Leg, Traffic};
use crate::layout::{self, RecordBuffer, TableId, header};
use crate::shared::ring::Pen;

#[derive(Debug)]
pub(crate) struct RecorderTap {
    store: Arc<Store>,
    pen: Pen,
    traffic: Traffic,
    operations: Operations,
    buffer: RecordBuffer,
}

impl RecorderTap {
    /// NCCL's spans would cost it more than the rest together, and `op_complete` sums them up.
    pub(crate) const INTEREST: Interest = Interest::ALL.without(Interest::of(&[
        Kind::Dropped,
        Kind::CallStart,
        Kind::ProxyOpStart,
        Kind::ProxyStepStart,
        Kind::ProxyStepState,
        Kind::NetPluginStart,
        Kind::SpanComplete,
        Kind::KernelChannel,
    ]));

    pub(crate) fn new(store: &Arc<Store>, source: u32) -> Self {
        Self {
            store: Arc::clone(store),
            pen: Pen::new(source),
            traffic: Traffic::new(store),
            operations: Operations::new(store),
            buffer: [0; _],
        }
    }
}

impl Tap for RecorderTap {
    fn event(&mut self, now: u64, event: &Event) {
        if fork::in_child() {
            return;
        }
        let (store, traffic, operations) = (&*self.store, &mut self.traffic, &mut self.operations);
        let record = layout::encode(&mut self.buffer, now, event);
        if !self.pen.append(store.ring(), now, record) {
            store.miss(TableId::Ring);
        }
        let moved = |outcome, bytes| (outcome == Outcome::Ok).then_some(bytes);
        let ending = |outcome, bytes| match outcome {
            Outcome::Ok => (Leg::Delivered, bytes),
            _ => (Leg::Ended, 0),
        };
        match event {
            Event::SendStart(e) => traffic.post(store, (e.conn, Send), e.msg, now, record),
            Event::RecvStart(e) => traffic.post(store, (e.conn, Recv), e.msg, now, record),
            Event::SendComplete(e) => {
                traffic.end(store, (e.conn, Send), e.msg, now, moved(e.outcome, e.bytes));
            }
            Event::RecvComplete(e) => {
                traffic.end(store, (e.conn, Recv), e.msg, now, moved(e.outcome, e.bytes));
            }
            Event::EagerSendStart(e) => {
                traffic.leg(store, (e.conn, Send), e.msg, e.rail, Leg::Began, e.bytes);
            }
            Event::EagerSendComplete(e) => {
                let (leg, bytes) = ending(e.outcome, 0);
                traffic.leg(store, (e.conn, Send), e.msg, e.rail, leg, bytes);
            }
            Event::WriteSegmentStart(e) => {
                traffic.leg(store, (e.conn, Send), e.msg, e.rail, Leg::Began, 0);
            }
            Event::WriteSegmentComplete(e) => {
                let (leg, bytes) = ending(e.outcome, e.bytes);
                traffic.leg(store, (e.conn, Send), e.msg, e.rail, leg, bytes);
            }
            Event::CtrlWriteStart(e) => {
                traffic.leg(store, (e.conn, Recv), e.msg, e.rail, Leg::Began, 0);
            }
            Event::CtrlWriteComplete(e) => {
                traffic.leg(store, (e.conn, Recv), e.msg, e.rail, Leg::Ended, 0);
            }
            Event::EagerRecv(e) => {
                traffic.leg(
                    store,
                    (e.conn, Recv),
                    e.msg,
                    e.rail,
                    Leg::Delivered,
                    e.bytes,
                );
            }
            Event::RecvSegmentComplete(e) => {
                traffic.leg(
                    store,
                    (e.conn, Recv),
                    e.msg,
                    e.rail,
                    Leg::Delivered,
                    e.bytes,
                );
            }
            Event::WaitStart(e) => traffic.wait(store, (e.conn, Send), e.msg, now, e.reason),
            Event::WaitComplete(e) => {
                traffic.wait(store, (e.conn, Send), e.msg, now, WaitFor::Wire)
            }

            Event::Rail(_) => _ = store.insert(TableId::Rails, &[], record),
            Event::ConnOpen(e) => traffic.open(store, e, record),
            Event::ConnClose(e) => traffic.close(store, (e.conn, e.direction), now, e.outcome),
            Event::Stall(e) => {
                traffic.stall(store, (e.conn, e.direction), e.msg, e.reason);
                store.retire(TableId::Stalls, store.insert(TableId::Stalls, &[], record));
                store.raise(header::STALLS);
            }
            Event::Error(e) => {
                let first = store.claim(TableId::Errors);
                if let Some(offset) = first {
                    store.cell(offset).write(&[], record);
                }
                traffic.fail(store, (e.conn, e.direction), now, e.fault, first.is_some());
                store.raise(header::ERRORS);
            }

            Event::CommOpen(e) => operations.join(store, e, record),
            Event::CommClose(e) => operations.leave(store, e, now),
            Event::OpStart(e) => operations.start(store, e, record),
            Event::OpComplete(e) => operations.complete(store, e),

            Event::Process(_)
            | Event::Register(_)
            | Event::Deregister(_)
            | Event::CtrlRecv(_)
            | Event::FlushStart(_)
            | Event::FlushComplete(_)
            | Event::PollGap(_)
            | Event::Dropped(_)
            | Event::CallStart(_)
            | Event::ProxyOpStart(_)
            | Event::ProxyStepStart(_)
            | Event::ProxyStepState(_)
            | Event::NetPluginStart(_)
            | Event::SpanComplete(_)
            | Event::KernelChannel(_) => {}
        }
    }
}

impl Drop for RecorderTap {
    fn drop(&mut self) {
        if !fork::in_child() {
            self.pen.lift(self.store.ring());
            self.traffic.release(&self.store);
            self.operations.release(&self.store);
        }
    }
}
