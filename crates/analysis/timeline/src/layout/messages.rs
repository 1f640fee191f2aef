//! The `send` and `recv` slices, what they hold, and their traffic on the rails.

use std::collections::hash_map::Entry;

use arrayvec::ArrayVec;
use fabtrace_sink::Value::{Text, Unsigned};
use fabtrace_sink::event::Direction::{self, Recv, Send};
use fabtrace_sink::event::{Outcome, Path, WaitFor};
use fabtrace_sink::{Event, Record};
use rustc_hash::FxHashMap;

use super::rows::{Lane, Pen, Phased, Row};
use super::{MAX_OPEN, UNFINISHED};
use crate::canvas::{Arg, Canvas, Mark, Shape};

/// One end of a message: its direction, `conn` and `msg`.
pub(super) type Key = (Direction, u64, u64);

#[derive(Debug)]
struct Request {
    slice: Phased,
    source: u32,
    size: u64,
    wait: Option<WaitFor>,
    /// What it has on the wire, and how many pieces of that.
    work: Option<&'static str>,
    pieces: u8,
}

/// A change in what a request is doing.
#[derive(Clone, Copy)]
enum Step {
    Wait(Option<WaitFor>),
    Post(&'static str),
    Done,
}

#[derive(Debug, Default)]
pub(super) struct Messages {
    arrows: bool,
    requests: FxHashMap<Key, Request>,
    /// Segments and eager messages on the wire, by `conn`, `msg` and rail.
    pieces: FxHashMap<(u64, u64, u8), Lane>,
    /// When a control message or eager data came for a request that had not begun.
    early: FxHashMap<Key, u64>,
    /// By source, as only the records of one source are sure to be in order. Never holds a zero.
    in_flight: FxHashMap<u32, u64>,
}

impl Messages {
    pub(super) fn new(arrows: bool) -> Self {
        Self {
            arrows,
            ..Self::default()
        }
    }

    pub(super) fn len(&self) -> usize {
        self.requests.len() + self.pieces.len()
    }

    /// Opens a request's slice, unless it is open. `link` offers an arrow to its operation.
    pub(super) fn start(
        &mut self,
        pen: &mut Pen<impl Canvas>,
        record: &Record,
        key: Key,
        op: u64,
        size: u64,
        link: impl FnOnce(u64) -> bool,
    ) -> bool {
        let (
            &Record {
                time_ns, source, ..
            },
            (direction, conn, msg),
        ) = (record, key);
        let Entry::Vacant(entry) = self.requests.entry(key) else {
            return false;
        };
        let mut args: ArrayVec<Arg<'_>, 5> = ArrayVec::new();
        args.extend([
            ("conn", Unsigned(conn)),
            ("msg", Unsigned(msg)),
            ("size", Unsigned(size)),
        ]);
        if op != 0 {
            args.push(("op", Unsigned(op)));
        }
        if let Some(came_ns) = self.early.remove(&key) {
            args.push(("peer_ahead_ns", Unsigned(time_ns.saturating_sub(came_ns))));
        }
        let peer = pen.identity.peer(conn, direction);
        let lane = pen.lane(Row::Messages { direction, peer }, time_ns);
        let mark = lane.mark(Shape::Begin(direction.name()), &args);
        if self.arrows {
            let to_receiver = (direction == Send).then(|| arrow((Direction::Unknown, conn, msg)));
            let arrow_in = Some(arrow(key)).filter(|&arrow| link(arrow));
            pen.canvas.mark(&Mark {
                arrows_out: to_receiver.as_slice(),
                arrow_in,
                ..mark
            });
        } else {
            pen.canvas.mark(&mark);
        }
        let slice = Phased::new(lane);
        entry.insert(Request {
            slice,
            source,
            size,
            wait: None,
            work: None,
            pieces: 0,
        });
        if direction == Send && size > 0 {
            let level = self.in_flight.entry(source).or_default();
            *level = level.saturating_add(size);
            pen.level(Row::InFlight { source }, time_ns, *level);
        }
        true
    }

    pub(super) fn end(
        &mut self,
        pen: &mut Pen<impl Canvas>,
        time_ns: u64,
        key: Key,
        bytes: u64,
        path: Path,
        outcome: Outcome,
    ) {
        let Some(Request {
            mut slice,
            source,
            size,
            ..
        }) = self.requests.remove(&key)
        else {
            return;
        };
        let (direction, conn, msg) = key;
        if self.arrows && direction == Recv && outcome == Outcome::Ok {
            // A receive mostly begins before its send, and an arrow to its start would point back.
            slice.enter(pen, time_ns, None, &[]);
            slice.lane.advance(time_ns);
            let arrow_in = Some(arrow((Direction::Unknown, conn, msg)));
            let mark = slice.lane.mark(Shape::Instant("received"), &[]);
            pen.draw(&mut slice.lane, &Mark { arrow_in, ..mark });
        }
        let args = [
            ("bytes", Unsigned(bytes)),
            ("path", Text(path.name())),
            ("outcome", Text(outcome.name())),
        ];
        slice.end(pen, time_ns, &args);
        if direction == Send && size > 0 {
            let level = self
                .in_flight
                .remove(&source)
                .unwrap_or(0)
                .saturating_sub(size);
            pen.level(Row::InFlight { source }, time_ns, level);
            if level > 0 {
                self.in_flight.insert(source, level);
            }
        }
    }

    /// Draws what happens between a request's start and its end.
    pub(super) fn progress(&mut self, pen: &mut Pen<impl Canvas>, record: &Record) {
        let at = record.time_ns;
        match record.event {
            Event::WaitStart(e) => {
                self.step(pen, at, (Send, e.conn, e.msg), Step::Wait(Some(e.reason)))
            }
            Event::WaitComplete(e) => self.step(pen, at, (Send, e.conn, e.msg), Step::Wait(None)),
            Event::CtrlWriteStart(e) => {
                self.step(pen, at, (Recv, e.conn, e.msg), Step::Post("ctrl_write"))
            }
            Event::CtrlWriteComplete(e) => self.step(pen, at, (Recv, e.conn, e.msg), Step::Done),
            Event::EagerSendStart(e) => {
                self.step(pen, at, (Send, e.conn, e.msg), Step::Post("eager_send"));
                self.post(pen, at, "eager", (e.conn, e.msg, e.rail), e.dev, e.bytes);
            }
            Event::WriteSegmentStart(e) => {
                self.step(pen, at, (Send, e.conn, e.msg), Step::Post("write"));
                self.post(pen, at, "segment", (e.conn, e.msg, e.rail), e.dev, e.bytes);
            }
            Event::EagerSendComplete(e) => self.done(pen, at, (e.conn, e.msg, e.rail), e.outcome),
            Event::WriteSegmentComplete(e) => {
                self.done(pen, at, (e.conn, e.msg, e.rail), e.outcome);
                self.note(pen, record, (Send, e.conn, e.msg), (e.dev, e.rail), e.bytes);
            }
            Event::CtrlRecv(e) => {
                // It ends the wait for it. Drawn inside that, it would make each lane taller.
                let waiting = self
                    .requests
                    .get(&(Send, e.conn, e.msg))
                    .and_then(|send| send.wait);
                if waiting == Some(WaitFor::Control) {
                    self.step(pen, at, (Send, e.conn, e.msg), Step::Wait(None));
                }
                self.note(pen, record, (Send, e.conn, e.msg), (e.dev, e.rail), e.bytes)
            }
            Event::EagerRecv(e) => {
                self.note(pen, record, (Recv, e.conn, e.msg), (e.dev, e.rail), e.bytes)
            }
            Event::RecvSegmentComplete(e) => {
                self.note(pen, record, (Recv, e.conn, e.msg), (e.dev, e.rail), e.bytes)
            }
            _ => {}
        }
    }

    /// Returns how many slices were open.
    pub(super) fn close_open(&mut self, pen: &mut Pen<impl Canvas>, time_ns: u64) -> u64 {
        let count = self.len() as u64;
        for (_, request) in self.requests.drain() {
            request.slice.end(pen, time_ns, UNFINISHED);
        }
        for (_, lane) in self.pieces.drain() {
            pen.end(lane, time_ns, UNFINISHED);
        }
        for (source, _) in self.in_flight.drain() {
            pen.level(Row::InFlight { source }, time_ns, 0);
        }
        count
    }

    fn step(&mut self, pen: &mut Pen<impl Canvas>, time_ns: u64, key: Key, step: Step) {
        let Some(request) = self.requests.get_mut(&key) else {
            return;
        };
        match step {
            Step::Wait(reason) => request.wait = reason,
            Step::Post(work) => {
                (request.work, request.pieces) = (Some(work), request.pieces.saturating_add(1))
            }
            Step::Done => request.pieces = request.pieces.saturating_sub(1),
        }
        let phase = match request.wait {
            Some(WaitFor::Control) => Some("wait_control"),
            Some(WaitFor::BackPressure) => Some("wait_back_pressure"),
            Some(_) => Some("wait"),
            None => request.work.filter(|_| request.pieces > 0),
        };
        request.slice.enter(pen, time_ns, phase, &[]);
    }

    /// Opens a slice on a rail.
    fn post(
        &mut self,
        pen: &mut Pen<impl Canvas>,
        time_ns: u64,
        name: &'static str,
        piece: (u64, u64, u8),
        dev: u32,
        bytes: u64,
    ) {
        if let Entry::Vacant(entry) = self.pieces.entry(piece) {
            let (conn, msg, rail) = piece;
            let args = [
                ("conn", Unsigned(conn)),
                ("msg", Unsigned(msg)),
                ("bytes", Unsigned(bytes)),
            ];
            entry.insert(pen.begin(Row::Rail { dev, rail }, time_ns, name, &args));
        }
    }

    fn done(
        &mut self,
        pen: &mut Pen<impl Canvas>,
        time_ns: u64,
        piece: (u64, u64, u8),
        outcome: Outcome,
    ) {
        self.step(pen, time_ns, (Send, piece.0, piece.1), Step::Done);
        if let Some(lane) = self.pieces.remove(&piece) {
            let failure = (outcome != Outcome::Ok).then(|| ("outcome", Text(outcome.name())));
            pen.end(lane, time_ns, failure.as_slice());
        }
    }

    /// Draws an instant in its request's slice, or on its rail if that is not open.
    fn note(
        &mut self,
        pen: &mut Pen<impl Canvas>,
        record: &Record,
        key: Key,
        (dev, rail): (u32, u8),
        bytes: u64,
    ) {
        let (name, time_ns) = (record.event.kind().info().name, record.time_ns);
        let bytes = ("bytes", Unsigned(bytes));
        if let Some(request) = self.requests.get_mut(&key) {
            let args = [("rail", Unsigned(rail.into())), bytes];
            return pen.within(
                &mut request.slice.lane,
                time_ns,
                Shape::Instant(name),
                &args,
            );
        }
        let args = [("conn", Unsigned(key.1)), ("msg", Unsigned(key.2)), bytes];
        pen.instant(Row::Rail { dev, rail }, time_ns, name, &args);
        // Those that came after their request's end are never claimed.
        if self.early.len() >= MAX_OPEN / 8 {
            self.early.clear();
        }
        self.early.insert(key, time_ns);
    }
}

/// The id of the arrow to one end of a message, or with no direction, between its ends.
fn arrow((direction, conn, msg): Key) -> u64 {
    // SplitMix64's finaliser, twice: connections may be numbered as closely as messages are.
    let mix = |mut x: u64| {
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    };
    mix(mix(conn) ^ msg) << 2 | direction as u64
}
