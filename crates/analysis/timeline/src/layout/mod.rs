//! Turns one process's records into tracks and slices.

mod identity;
mod messages;
mod operations;
mod overview;
mod rows;
mod spans;

use arrayvec::ArrayVec;
use fabtrace_sink::event::{Direction, Outcome, Process, RailFenced, RailResent};
use fabtrace_sink::{Event, Record, Value};

pub use identity::{is_identity, process_name};
use messages::Messages;
use operations::Operations;
pub use overview::Finding;
use overview::Overview;
use rows::{Pen, Row};
use spans::Spans;

use crate::canvas::{Arg, Canvas, TrackKind};

/// Room for the fields of any event.
const MAX_ARGS: usize = 32;
/// With this many slices open their ends are not coming, and they are closed as unfinished.
const MAX_OPEN: usize = 1 << 16;
const UNFINISHED: &[Arg<'static>] = &[("outcome", Value::Text(Outcome::Unfinished.name()))];

/// How a process is drawn.
#[derive(Debug, Clone, Default)]
pub struct Options {
    /// The id of its first track. It may use the next 2^32.
    pub first_track: u64,
    /// A remark to show beside its name.
    pub label: String,
    /// Whether to draw arrows. They need the records in order of time.
    pub arrows: bool,
    /// The name of a row that sums it up, outside the process.
    pub overview: Option<String>,
}

/// What a timeline has drawn.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tally {
    /// `send` slices.
    pub sends: u64,
    /// `recv` slices.
    pub receives: u64,
    /// Collectives and P2p operations.
    pub operations: u64,
    /// Slices whose end was never seen.
    pub unfinished: u64,
    /// Events that the records say are missing.
    pub dropped: u64,
}

/// The timeline of one process. It holds only what is open, and that up to a bound.
///
/// Give it the records of each source in order. An end without its start is passed over.
#[derive(Debug)]
pub struct Timeline<C> {
    process: Process,
    label: String,
    pen: Pen<C>,
    messages: Messages,
    operations: Operations,
    spans: Spans,
    overview: Option<Overview>,
    latest_ns: u64,
    tally: Tally,
}

impl<C: Canvas> Timeline<C> {
    /// Starts to draw `process` on `canvas`.
    pub fn new(canvas: C, process: Process, options: Options) -> Self {
        let mut this = Self {
            process,
            label: options.label,
            pen: Pen::new(canvas, options.first_track),
            messages: Messages::new(options.arrows),
            operations: Operations::default(),
            spans: Spans::default(),
            overview: None,
            latest_ns: 0,
            tally: Tally::default(),
        };
        this.describe();
        let (canvas, first) = (&mut this.pen.canvas, options.first_track);
        this.overview =
            (options.overview).map(|name| Overview::new(canvas, first, &name, process.rank));
        this
    }

    /// Draws a record.
    pub fn record(&mut self, record: &Record) {
        if self.messages.len() + self.operations.len() + self.spans.len() >= MAX_OPEN {
            self.close_open(record.time_ns);
        }
        let (pen, event, time_ns) = (&mut self.pen, &record.event, record.time_ns);
        if !is_identity(event) {
            self.latest_ns = self.latest_ns.max(time_ns);
            if let Some(overview) = &mut self.overview {
                overview.see(time_ns);
            }
        }
        match event {
            Event::Process(_)
            | Event::Rail(_)
            | Event::ConnOpen(_)
            | Event::CommOpen(_)
            | Event::CommClose(_) => {
                pen.identity.note(record);
            }
            Event::ConnClose(close) => {
                pen.identity.note(record);
                if close.outcome != Outcome::Ok {
                    self.instant(Row::Alerts, record);
                }
            }
            Event::Register(_) | Event::Deregister(_) => self.instant(Row::Memory, record),
            Event::Stall(_) | Event::Error(_) => self.instant(Row::Alerts, record),
            Event::RailLost(_) | Event::RailRestored(_) | Event::RailReweighted(_) => {
                pen.identity.note(record);
                self.instant(Row::Alerts, record);
            }
            Event::RailFenced(RailFenced { dev, rail, .. })
            | Event::RailResent(RailResent { dev, rail, .. }) => {
                let (dev, rail) = (*dev, *rail);
                self.instant(Row::Rail { dev, rail }, record);
            }
            Event::PollGap(gap) => {
                let start_ns = time_ns.saturating_sub(gap.duration_ns);
                let lane = pen.begin(Row::PollGaps, start_ns, "poll_gap", &fields(event));
                pen.end(lane, time_ns, &[]);
            }
            Event::Dropped(dropped) => {
                // The ends of open slices may be among them.
                self.close_open(record.time_ns);
                self.tally.dropped = self.tally.dropped.saturating_add(dropped.count);
                self.pen.level(Row::Dropped, time_ns, self.tally.dropped);
            }

            Event::SendStart(start) => {
                let key = (Direction::Send, start.conn, start.msg);
                self.start_message(record, key, start.op, start.bytes);
            }
            Event::RecvStart(start) => {
                let key = (Direction::Recv, start.conn, start.msg);
                self.start_message(record, key, start.op, start.bytes);
            }
            Event::SendComplete(end) => {
                let key = (Direction::Send, end.conn, end.msg);
                self.messages
                    .end(pen, time_ns, key, end.bytes, end.path, end.outcome);
            }
            Event::RecvComplete(end) => {
                let key = (Direction::Recv, end.conn, end.msg);
                self.messages
                    .end(pen, time_ns, key, end.bytes, end.path, end.outcome);
            }
            Event::EagerSendStart(_)
            | Event::EagerSendComplete(_)
            | Event::EagerRecv(_)
            | Event::CtrlWriteStart(_)
            | Event::CtrlWriteComplete(_)
            | Event::CtrlRecv(_)
            | Event::WriteSegmentStart(_)
            | Event::WriteSegmentComplete(_)
            | Event::RecvSegmentComplete(_)
            | Event::WaitStart(_)
            | Event::WaitComplete(_) => self.messages.progress(pen, record),

            Event::FlushStart(_)
            | Event::CallStart(_)
            | Event::ProxyOpStart(_)
            | Event::ProxyStepStart(_)
            | Event::NetPluginStart(_) => {
                self.spans.start(pen, record);
            }
            Event::FlushComplete(end) => {
                self.spans
                    .end(pen, time_ns, (end.conn, end.flush), end.outcome)
            }
            Event::ProxyStepState(state) => self.spans.state(pen, time_ns, state),
            Event::SpanComplete(end) => {
                self.spans.end(pen, time_ns, (0, end.span), end.outcome);
                self.ended(time_ns, end.outcome);
            }
            Event::OpStart(start) => self.operations.start(time_ns, start),
            Event::OpComplete(end) => {
                self.operations.end(pen, end);
                if let Some(overview) = &mut self.overview {
                    overview.operation(&mut pen.canvas, end);
                }
                self.tally.operations += 1;
                self.ended(time_ns, end.outcome);
            }
            Event::KernelChannel(kernel) => {
                let lane = pen.begin(Row::Kernels, kernel.start_ns, "KernelCh", &fields(event));
                pen.end(lane, kernel.end_ns, &[]);
                self.ended(time_ns, kernel.outcome);
            }
            Event::CallStall(stall) if !stall.over => self.instant(Row::Alerts, record),
            // The first two sum up what kernel channels and steps show one by one.
            Event::OpBegin(_) | Event::ProxyOpSteps(_) | Event::CallStall(_) => {}
        }
    }

    /// Keeps what a record says about identity, and draws nothing.
    pub fn skip(&mut self, record: &Record) {
        self.pen.identity.note(record);
    }

    /// Shows the operations that have been open for long at `now_ns`, so that a trace that is cut
    /// short holds the one that hung.
    pub fn show_overdue(&mut self, now_ns: u64) {
        self.operations.show_overdue(&mut self.pen, now_ns);
    }

    /// Ends each open slice as unfinished, at `time_ns` or the latest record's time if that is later.
    pub fn close_open(&mut self, time_ns: u64) {
        let (pen, time_ns) = (&mut self.pen, self.latest_ns.max(time_ns));
        if let Some((overview, (start_ns, op))) =
            self.overview.as_mut().zip(self.operations.oldest())
        {
            overview.draw(&mut pen.canvas, op.func, op.seq, (start_ns, time_ns), false);
        }
        let operations = self.operations.close_open(pen, time_ns);
        self.tally.operations += operations;
        let others = self.messages.close_open(pen, time_ns) + self.spans.close_open(pen, time_ns);
        self.count_unfinished(time_ns, operations + others);
    }

    /// Ends its overview at `end_ns`, and marks the findings that are about it.
    pub fn finish_overview(&mut self, end_ns: u64, findings: &[Finding<'_>]) {
        if let Some(overview) = &mut self.overview {
            overview.finish(&mut self.pen.canvas, end_ns.max(self.latest_ns), findings);
        }
    }

    /// Describes the tracks again, for a reader that missed the start.
    pub fn describe(&mut self) {
        let kind = TrackKind::Process {
            pid: self.process.pid,
            label: &self.label,
        };
        self.pen
            .describe(&process_name(&self.process), self.process.rank, kind);
    }

    /// The identity records that still hold.
    pub fn identity(&self) -> impl Iterator<Item = &Record> {
        self.pen.identity.records()
    }

    /// What has been drawn.
    pub fn tally(&self) -> Tally {
        self.tally
    }

    /// The canvas.
    pub fn canvas(&mut self) -> &mut C {
        &mut self.pen.canvas
    }

    fn start_message(&mut self, record: &Record, key: messages::Key, op: u64, size: u64) {
        let link = |arrow| self.operations.link(op, arrow);
        if self
            .messages
            .start(&mut self.pen, record, key, op, size, link)
        {
            match key.0 {
                Direction::Recv => self.tally.receives += 1,
                _ => self.tally.sends += 1,
            }
        }
    }

    fn instant(&mut self, row: Row, record: &Record) {
        let name = record.event.kind().info().name;
        self.pen
            .instant(row, record.time_ns, name, &fields(&record.event));
    }

    fn ended(&mut self, time_ns: u64, outcome: Outcome) {
        self.count_unfinished(time_ns, (outcome == Outcome::Unfinished).into());
    }

    fn count_unfinished(&mut self, time_ns: u64, more: u64) {
        if more > 0 {
            self.tally.unfinished += more;
            self.pen
                .level(Row::Unfinished, time_ns, self.tally.unfinished);
        }
    }
}

/// Each field of an event.
fn fields(event: &Event) -> ArrayVec<Arg<'_>, MAX_ARGS> {
    let mut args = ArrayVec::new();
    event.visit(|name, value| args.push((name, value)));
    args
}
