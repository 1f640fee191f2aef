//! Turns the transport's events into ranges and marks.

use fabtrace_sink::event::Direction::{self, Recv, Send};
use fabtrace_sink::{Event, Interest, Kind};
use rustc_hash::FxHashMap;

use crate::label::Label;
use crate::view::{Connection, View};

/// The events of a message as a whole, which only the view by connection shows.
pub(crate) const PARENTS: Interest = Interest::of(&[
    Kind::SendStart,
    Kind::SendComplete,
    Kind::RecvStart,
    Kind::RecvComplete,
]);

/// The events that both views show.
pub(crate) const INTEREST: Interest = Interest::of(&[
    Kind::ConnOpen,
    Kind::ConnClose,
    Kind::EagerSendStart,
    Kind::EagerSendComplete,
    Kind::EagerRecv,
    Kind::CtrlWriteStart,
    Kind::CtrlWriteComplete,
    Kind::CtrlRecv,
    Kind::WriteSegmentStart,
    Kind::WriteSegmentComplete,
    Kind::RecvSegmentComplete,
    Kind::FlushStart,
    Kind::Stall,
    Kind::Error,
    Kind::RailLost,
    Kind::RailFenced,
    Kind::RailResent,
    Kind::RailRestored,
    Kind::RailReweighted,
]);

/// The open connections of one source. Both ends of one may be among them.
#[derive(Default)]
pub(crate) struct Connections(FxHashMap<(u64, Direction), Connection>);

impl Connections {
    /// Shows `event`. Gives `None` if its connection is not open.
    pub(crate) fn show(&mut self, view: &View, event: &Event) -> Option<()> {
        match event {
            Event::ConnOpen(e) => drop(self.0.insert((e.conn, e.direction), view.open(e)?)),
            Event::ConnClose(e) => drop(self.0.remove(&(e.conn, e.direction))),

            Event::SendStart(e) => {
                self.at(e.conn, Send)?
                    .start(Label::Send, (e.msg, None), e.bytes)
            }
            Event::SendComplete(e) => self.at(e.conn, Send)?.end(Label::Send, (e.msg, None)),
            Event::CtrlRecv(e) => {
                let (sender, place) = (self.at(e.conn, Send)?, (e.msg, Some(e.rail)));
                sender.mark(Label::ControlArrived, place, Some(e.bytes));
            }
            Event::EagerSendStart(e) => {
                let (sender, place) = (self.at(e.conn, Send)?, (e.msg, Some(e.rail)));
                sender.start(Label::Eager, place, e.bytes);
            }
            Event::EagerSendComplete(e) => {
                let (sender, place) = (self.at(e.conn, Send)?, (e.msg, Some(e.rail)));
                sender.end(Label::Eager, place);
            }
            Event::WriteSegmentStart(e) => {
                let (sender, place) = (self.at(e.conn, Send)?, (e.msg, Some(e.rail)));
                sender.start(Label::Segment, place, e.bytes);
            }
            Event::WriteSegmentComplete(e) => {
                let (sender, place) = (self.at(e.conn, Send)?, (e.msg, Some(e.rail)));
                sender.end(Label::Segment, place);
            }

            Event::RecvStart(e) => {
                self.at(e.conn, Recv)?
                    .start(Label::Recv, (e.msg, None), e.bytes)
            }
            Event::RecvComplete(e) => self.at(e.conn, Recv)?.end(Label::Recv, (e.msg, None)),
            Event::CtrlWriteStart(e) => {
                let (receiver, place) = (self.at(e.conn, Recv)?, (e.msg, Some(e.rail)));
                receiver.start(Label::Control, place, e.bytes);
            }
            Event::CtrlWriteComplete(e) => {
                let (receiver, place) = (self.at(e.conn, Recv)?, (e.msg, Some(e.rail)));
                receiver.end(Label::Control, place);
            }
            Event::EagerRecv(e) => {
                let (receiver, place) = (self.at(e.conn, Recv)?, (e.msg, Some(e.rail)));
                receiver.mark(Label::EagerArrived, place, Some(e.bytes));
            }
            Event::RecvSegmentComplete(e) => {
                let (receiver, place) = (self.at(e.conn, Recv)?, (e.msg, Some(e.rail)));
                receiver.mark(Label::SegmentArrived, place, Some(e.bytes));
            }
            Event::FlushStart(e) => self.at(e.conn, Recv)?.flush(e.flush, e.rails),

            Event::Stall(e) => {
                let end = self.at(e.conn, e.direction)?;
                end.mark(Label::Stall, (e.msg, Some(e.rail)), None);
            }
            Event::Error(e) => {
                let end = self.at(e.conn, e.direction)?;
                end.mark(Label::Error, (0, Some(e.rail)), None);
            }

            Event::RailLost(e) => view.mark_rail((e.dev, e.rail), Label::RailLost, None),
            Event::RailFenced(e) => view.mark_rail((e.dev, e.rail), Label::RailFenced, None),
            Event::RailResent(e) => {
                view.mark_rail((e.dev, e.rail), Label::RailResent, Some(e.bytes));
            }
            Event::RailRestored(e) => view.mark_rail((e.dev, e.rail), Label::RailRestored, None),
            Event::RailReweighted(e) => {
                let share = Some(e.share_permille.into());
                view.mark_rail((e.dev, e.rail), Label::RailReweighted, share);
            }

            // These are shown by `operations`.
            Event::OpStart(_) | Event::ProxyOpStart(_) | Event::SpanComplete(_) => {}
            // NVTX stamps its own time, and these are known only afterwards.
            Event::PollGap(_)
            | Event::OpComplete(_)
            | Event::KernelChannel(_)
            | Event::OpBegin(_)
            | Event::ProxyOpSteps(_)
            | Event::CallStall(_) => {}
            // These would add cost, and tell little that a timeline does not already show.
            Event::Process(_)
            | Event::Rail(_)
            | Event::Register(_)
            | Event::Deregister(_)
            | Event::FlushComplete(_)
            | Event::WaitStart(_)
            | Event::WaitComplete(_)
            | Event::Dropped(_)
            | Event::CommOpen(_)
            | Event::CommClose(_)
            | Event::CallStart(_)
            | Event::ProxyStepStart(_)
            | Event::ProxyStepState(_)
            | Event::NetPluginStart(_) => {}
        }
        Some(())
    }

    fn at(&mut self, conn: u64, direction: Direction) -> Option<&mut Connection> {
        self.0.get_mut(&(conn, direction))
    }
}
