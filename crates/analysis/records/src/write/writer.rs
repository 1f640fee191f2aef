//! What each event does to the file.

use std::sync::Arc;

use fabtrace_guest::fork;
use fabtrace_sink::event::Direction::{Recv, Send};
use fabtrace_sink::event::{Outcome, WaitFor};
use fabtrace_sink::{Event, Interest, Kind};

use super::Store;
use super::detours::Detours;
use super::operations::Operations;
use super::traffic::{Leg, Traffic};
use crate::layout::{self, RecordBuffer, TableId, header};
use crate::shared::ring::Pen;

/// One source's way into a live file.
#[derive(Debug)]
pub struct Writer {
    store: Arc<Store>,
    pen: Pen,
    traffic: Traffic,
    operations: Operations,
    detours: Detours,
    buffer: RecordBuffer,
}

impl Writer {
    /// The events that it records. NCCL's spans would cost it more than the rest together, and other events sum them up.
    pub const INTEREST: Interest = Interest::ALL.without(Interest::of(&[
        Kind::Dropped,
        Kind::CallStart,
        Kind::ProxyOpStart,
        Kind::ProxyStepStart,
        Kind::ProxyStepState,
        Kind::NetPluginStart,
        Kind::SpanComplete,
        Kind::KernelChannel,
    ]));

    /// A writer for the source with this number.
    pub fn new(store: &Arc<Store>, source: u32) -> Self {
        Self {
            store: Arc::clone(store),
            pen: Pen::new(source),
            traffic: Traffic::new(store),
            operations: Operations::new(store),
            detours: Detours::default(),
            buffer: [0; _],
        }
    }
}

/// Appends an event to the ring, and returns its record.
#[inline(always)]
fn append<'a>(
    (store, pen, buffer): (&Store, &mut Pen, &'a mut RecordBuffer),
    now: u64,
    event: &Event,
) -> &'a [u64] {
    let record = layout::encode(buffer, now, event);
    if !pen.append(store.ring(), now, record) {
        store.miss(TableId::Ring);
    }
    record
}

impl Writer {
    /// Records an event. It does not block, and for the events of a message it does not allocate.
    #[inline]
    pub fn event(&mut self, now: u64, event: &Event) {
        if fork::in_child() {
            return;
        }
        let (store, traffic) = (&*self.store, &mut self.traffic);
        let moved = |outcome, bytes| (outcome == Outcome::Ok).then_some(bytes);
        let ending = |outcome, bytes| match outcome {
            Outcome::Ok => (Leg::Delivered, bytes),
            _ => (Leg::Ended, 0),
        };
        // Each of a message's events has its own copy of `append`, which is then a row of stores
        // from registers.
        macro_rules! each {
            ($($name:ident($e:pat, $record:pat) => $then:expr,)+) => {
                match *event {
                    $(Event::$name(fields) => {
                        let buffer = &mut [0; _];
                        let $record = append((store, &mut self.pen, buffer), now, &fields.into());
                        let $e = fields;
                        $then
                    })+
                    _ => self.other_event(now, event),
                }
            };
        }
        each! {
            SendStart(e, record) => traffic.post(store, (e.conn, Send), e.msg, now, record),
            RecvStart(e, record) => traffic.post(store, (e.conn, Recv), e.msg, now, record),
            SendComplete(e, _) => {
                traffic.end(store, (e.conn, Send), e.msg, now, moved(e.outcome, e.bytes));
            },
            RecvComplete(e, _) => {
                traffic.end(store, (e.conn, Recv), e.msg, now, moved(e.outcome, e.bytes));
            },
            EagerSendStart(e, _) => {
                traffic.leg(store, (e.conn, Send), e.msg, e.rail, Leg::Began, e.bytes);
            },
            EagerSendComplete(e, _) => {
                let (leg, bytes) = ending(e.outcome, 0);
                traffic.leg(store, (e.conn, Send), e.msg, e.rail, leg, bytes);
            },
            WriteSegmentStart(e, _) => {
                traffic.leg(store, (e.conn, Send), e.msg, e.rail, Leg::Began, 0);
            },
            WriteSegmentComplete(e, _) => {
                let (leg, bytes) = ending(e.outcome, e.bytes);
                traffic.leg(store, (e.conn, Send), e.msg, e.rail, leg, bytes);
            },
            CtrlWriteStart(e, _) => {
                traffic.leg(store, (e.conn, Recv), e.msg, e.rail, Leg::Began, 0);
            },
            CtrlWriteComplete(e, _) => {
                traffic.leg(store, (e.conn, Recv), e.msg, e.rail, Leg::Ended, 0);
            },
            CtrlRecv(_, _) => (),
            EagerRecv(e, _) => {
                traffic.leg(store, (e.conn, Recv), e.msg, e.rail, Leg::Delivered, e.bytes);
            },
            RecvSegmentComplete(e, _) => {
                traffic.leg(store, (e.conn, Recv), e.msg, e.rail, Leg::Delivered, e.bytes);
            },
            WaitStart(e, _) => traffic.wait(store, (e.conn, Send), e.msg, now, e.reason),
            WaitComplete(e, _) => traffic.wait(store, (e.conn, Send), e.msg, now, WaitFor::Wire),
        }
    }

    /// Takes an event that is not part of a message.
    #[inline(never)]
    fn other_event(&mut self, now: u64, event: &Event) {
        let (store, traffic, operations) = (&*self.store, &mut self.traffic, &mut self.operations);
        let record = append((store, &mut self.pen, &mut self.buffer), now, event);
        match event {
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

            Event::RailLost(e) => self.detours.lose(store, now, *e),
            Event::RailResent(e) => self.detours.resend(store, e),
            Event::RailRestored(e) => self.detours.restore(store, now, e),
            Event::RailReweighted(e) => self.detours.reweight(store, now, *e),

            Event::CommOpen(e) => operations.join(store, e, record),
            Event::CommClose(e) => operations.leave(store, e, now),
            Event::OpStart(e) => operations.start(store, e, now, record),
            Event::CallStall(e) => operations.call(store, e, record),
            Event::OpBegin(e) => operations.begin(store, e),
            Event::ProxyOpSteps(e) => operations.steps(e),
            Event::OpComplete(e) => operations.complete(store, e, now),

            // These never get here.
            Event::SendStart(_)
            | Event::SendComplete(_)
            | Event::RecvStart(_)
            | Event::RecvComplete(_)
            | Event::EagerSendStart(_)
            | Event::EagerSendComplete(_)
            | Event::EagerRecv(_)
            | Event::CtrlWriteStart(_)
            | Event::CtrlWriteComplete(_)
            | Event::CtrlRecv(_)
            | Event::WriteSegmentStart(_)
            | Event::WriteSegmentComplete(_)
            | Event::RecvSegmentComplete(_)
            | Event::WaitStart(_)
            | Event::WaitComplete(_) => {}

            Event::Process(_)
            | Event::Register(_)
            | Event::Deregister(_)
            | Event::FlushStart(_)
            | Event::FlushComplete(_)
            | Event::PollGap(_)
            | Event::RailFenced(_)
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

impl Drop for Writer {
    fn drop(&mut self) {
        if !fork::in_child() {
            self.pen.lift(self.store.ring());
            self.traffic.release(&self.store);
            self.operations.release(&self.store);
            self.detours.release(&self.store);
        }
    }
}
