//! Turns the reports about one communicator into events.

use fabtrace_dispatch::Emitter;
use fabtrace_sink::Kind;
use fabtrace_sink::event::{
    CallStart, CommClose, CommOpen, Direction, Func, NetPluginStart, Outcome, ProxyOpStart,
    ProxyStepStart, ProxyStepState, Sign, SpanComplete, SpanKind, StepState,
};

use crate::broadcasts::HiddenBroadcasts;
use crate::caller::Caller;
use crate::gpu_clock::GpuClock;
use crate::id::{Id, Tag};
use crate::operations::Operations;
use crate::report::{Call, Communicator, ProxyOp, State, Task, Transfer};
use crate::skew;
use crate::span::{Detail, Kernel, Span};
use crate::steps::Steps;
use crate::table::Table;

const MAX_OPEN_SPANS: usize = 1 << 15;

/// The last serial numbers of a slot. Its next tracker goes on from them, so no id is used twice.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Serials {
    op: u32,
    span: u32,
}

/// One source of events. It is behind a lock, since the thread that launches an operation starts
/// it and the proxy's thread ends it.
#[derive(Debug)]
pub(crate) struct Tracker {
    home: Id,
    /// None for the tracker of the work that this process's proxies do for others.
    comm: Option<Communicator>,
    out: Emitter,
    caller: Caller,
    broadcasts: HiddenBroadcasts,
    ops: Operations,
    spans: Table<Span>,
    clock: GpuClock,
    unfinished: u64,
}

impl Tracker {
    pub(crate) fn new(
        home: Id,
        comm: Option<Communicator>,
        mut out: Emitter,
        kernel_events: bool,
        latest: Serials,
    ) -> Self {
        // Taps allocate, which is better done now than in the first operation.
        out.refresh();
        if let Some(comm) = comm {
            let opened = CommOpen {
                comm: comm.id,
                rank: comm.rank,
                ranks: comm.ranks,
                nodes: comm.nodes,
                name: comm.name,
                gpu: comm.gpu,
            };
            out.retain(comm.id, opened);
        }
        Self {
            home,
            comm,
            out,
            caller: Caller::default(),
            broadcasts: HiddenBroadcasts::new(comm.unwrap_or_default().nccl),
            ops: Operations::new(home, comm.unwrap_or_default(), kernel_events, latest.op),
            spans: Table::new(MAX_OPEN_SPANS, latest.span),
            clock: GpuClock::default(),
            unfinished: 0,
        }
    }

    /// Must come before each report, since time has passed.
    #[inline]
    pub(crate) fn advance(&mut self) -> &mut Self {
        self.out.advance();
        self
    }

    pub(crate) fn call(&mut self, parent: Id, call: &Call<'_>) -> Id {
        let (kind, captured) = (call.kind, call.captured);
        let id = self.open(
            Id::NONE,
            Direction::Unknown,
            Detail::Call { kind, captured },
        );
        self.out.emit(|| CallStart {
            span: id.bits(),
            parent: parent.as_span(),
            comm: self.comm.map_or(0, |comm| comm.id),
            kind,
            func: Func::from_name(call.func),
            count: call.count,
            graph: captured,
        });
        id
    }

    /// Notes that a thread has called a function on this communicator.
    pub(crate) fn enter_call(&mut self, call: &Call<'_>) {
        let func = Func::from_name(call.func);
        self.caller.enter(func, call.count);
        if func == Func::Broadcast {
            self.broadcasts.called(call);
        }
    }

    pub(crate) fn task(&mut self, parent: Id, task: &Task<'_>) -> Id {
        if task.func == Func::Broadcast {
            self.broadcasts.seen();
        }
        self.leave_call();
        self.ops.start(&mut self.out, parent, task)
    }

    pub(crate) fn proxy_op(&mut self, op: Id, proxy_op: &ProxyOp) -> Id {
        if !self.ops.proxy_op_started(op) {
            return Id::NONE;
        }
        let (steps, latest) = (Steps::new(proxy_op), None);
        let id = self.open(op, proxy_op.direction, Detail::ProxyOp { steps, latest });
        self.out.emit(|| ProxyOpStart {
            span: id.bits(),
            op: op.bits(),
            origin_pid: proxy_op.pid,
            direction: proxy_op.direction,
            channel: proxy_op.channel,
            peer: proxy_op.peer,
            steps: proxy_op.steps,
            chunk_bytes: proxy_op.chunk_bytes,
        });
        id
    }

    /// Starts a step of a proxy operation, with a span if `is_shown`.
    pub(crate) fn step(&mut self, parent: Id, step: u32, is_shown: bool) -> Id {
        let Some(&mut Span {
            op,
            direction,
            detail: Detail::ProxyOp { latest, .. },
        }) = self.span(parent)
        else {
            return Id::NONE;
        };
        if !is_shown {
            return parent.retag(match direction {
                Direction::Send => Tag::BareSend,
                _ => Tag::BareRecv,
            });
        }
        // NCCL starts a receive step again each time that the transport asks it to retry.
        if let Some((_, id)) = latest.filter(|&(number, _)| number == step)
            && self.span(id).is_some()
        {
            return id;
        }
        let (proxy_op, state) = (parent, StepState::Unknown);
        let id = self.open(op, direction, Detail::Step { proxy_op, state });
        if let Some(Detail::ProxyOp { latest, .. }) = self.span(parent).map(|s| &mut s.detail) {
            *latest = Some((step, id));
        }
        self.out.emit(|| ProxyStepStart {
            span: id.bits(),
            parent: parent.bits(),
            op: op.bits(),
            direction,
            step,
        });
        id
    }

    /// The operation and direction of a span, if it is open.
    pub(crate) fn origin(&mut self, id: Id) -> Option<(Id, Direction)> {
        self.span(id).map(|span| (span.op, span.direction))
    }

    pub(crate) fn transfer(&mut self, parent: Id, op: Id, transfer: &Transfer<'_>) -> Id {
        if !self.out.wants(Kind::NetPluginStart) {
            return Id::NONE;
        }
        let id = self.open(op, transfer.direction, Detail::Transfer);
        self.out.emit(|| NetPluginStart {
            span: id.bits(),
            parent: parent.as_span(),
            op: op.bits(),
            transport: transfer.transport,
            direction: transfer.direction,
            conn: transfer.conn,
            msg: transfer.msg,
            bytes: transfer.bytes,
        });
        id
    }

    pub(crate) fn kernel(&mut self, op: Id, channel: u8, gpu_start_ns: u64) -> Id {
        if !self.ops.kernel_started(&mut self.out, op, channel) {
            skew::mention();
            return Id::NONE;
        }
        self.observe(gpu_start_ns);
        let kernel = Kernel {
            channel,
            seen_ns: self.out.now_ns(),
            gpu_start_ns,
            gpu_end_ns: 0,
        };
        let begin_ns = kernel.start_ns(&self.clock);
        self.ops.began(&mut self.out, op, begin_ns, Sign::Kernel);
        self.open(op, Direction::Unknown, Detail::Kernel(kernel))
    }

    pub(crate) fn state(&mut self, id: Id, news: State) {
        match (id.tag(), news) {
            (Tag::BareSend | Tag::BareRecv, State::Step(state, bytes)) => {
                self.count_step(id, state, bytes);
            }
            (Tag::Span, _) => self.span_state(id, news),
            _ => {}
        }
    }

    pub(crate) fn stop(&mut self, id: Id) {
        match id.tag() {
            Tag::Op => self.ops.enqueued(&mut self.out, id),
            Tag::BareGroup => self.leave_call(),
            Tag::BareSend => self.count_sent(id),
            Tag::Span | Tag::Captured => self.end(id.serial(), Outcome::Ok),
            _ => {}
        }
    }

    pub(crate) fn tick(&mut self) {
        self.out.refresh();
        self.ops.tick(&mut self.out);
        self.caller
            .tick(&mut self.out, &self.comm.unwrap_or_default());
        if self.spans.is_empty() {
            return;
        }
        for span in self.spans.values_mut() {
            if let Detail::ProxyOp { steps, .. } = &mut span.detail
                && steps.tick()
            {
                self.out
                    .emit(|| steps.event(span.op, span.direction, Outcome::Unfinished));
            }
        }
    }

    /// Ends all that is open, children first, and says how much never ended.
    pub(crate) fn abandon(&mut self) {
        // This comes first, while a hung operation still holds up those behind it.
        self.ops.settle(&mut self.out);
        let mut open: Vec<_> = self.spans.entries().map(|(serial, _)| serial).collect();
        open.sort_unstable();
        for serial in open.into_iter().rev() {
            self.end(serial, Outcome::Unfinished);
        }
        let ops = self.ops.abandon(&mut self.out);
        let spans = std::mem::take(&mut self.unfinished);
        if ops + spans > 0 {
            let comm = self.comm.unwrap_or_default();
            tracing::warn!(
                "the ends of {ops} operations and {spans} other events of rank {} in communicator \
                 {:#x} were never seen; they are recorded as unfinished",
                comm.rank,
                comm.id,
            );
        }
    }

    pub(crate) fn close(mut self) -> Serials {
        self.abandon();
        if let Some(Communicator { id: comm, rank, .. }) = self.comm {
            self.out.emit(|| CommClose { comm, rank });
        }
        Serials {
            op: self.ops.latest(),
            span: self.spans.latest(),
        }
    }

    fn span(&mut self, id: Id) -> Option<&mut Span> {
        self.spans.get_mut(id.serial_at(self.home)?)
    }

    fn leave_call(&mut self) {
        if let Some(comm) = &self.comm {
            self.caller.leave(&mut self.out, comm);
        }
        while let Some(task) = self.broadcasts.take() {
            self.ops.hidden_broadcast(&mut self.out, &task);
        }
    }

    /// Adds a step's new state to the sums of its proxy operation.
    fn count_step(&mut self, proxy_op: Id, state: StepState, bytes: u64) {
        if let Some((op, steps)) = steps_of(&mut self.spans, proxy_op.serial_at(self.home))
            && steps.enter(&mut self.out, state, bytes)
        {
            self.ops.first_step(&mut self.out, op, state);
        }
    }

    fn count_sent(&mut self, proxy_op: Id) {
        if let Some((_, steps)) = steps_of(&mut self.spans, proxy_op.serial_at(self.home)) {
            steps.finish(&mut self.out);
        }
    }

    fn span_state(&mut self, id: Id, news: State) {
        let Some(span) = self.span(id) else { return };
        let op = span.op;
        match (&mut span.detail, news) {
            (Detail::ProxyOp { steps, .. }, State::InProgress) => {
                steps.start();
                self.ops.proxy_op_in_progress(&mut self.out, op);
            }
            // States only advance. NCCL repeats one on each retry, and in a grouped receive it can
            // report the state of a step that does not exist to the one eight before it.
            (Detail::Step { proxy_op, state }, State::Step(next, bytes)) if next > *state => {
                *state = next;
                let proxy_op = *proxy_op;
                self.count_step(proxy_op, next, bytes);
                self.out.emit(|| ProxyStepState {
                    span: id.bits(),
                    op: op.bits(),
                    state: next,
                    bytes,
                });
            }
            (Detail::Kernel(kernel), State::KernelEnd(gpu_ns)) => {
                kernel.gpu_end_ns = gpu_ns;
                self.observe(gpu_ns);
            }
            _ => {}
        }
    }

    fn observe(&mut self, gpu_ns: u64) {
        if gpu_ns != 0 {
            self.clock.observe(gpu_ns, self.out.now_ns());
        }
    }

    fn open(&mut self, op: Id, direction: Direction, detail: Detail) -> Id {
        let holds_op =
            |span: &Span| matches!(span.detail, Detail::ProxyOp { .. } | Detail::Kernel(_));
        if let Some((serial, old)) = self.spans.make_room(holds_op) {
            self.complete(serial, &old, Outcome::Unfinished);
        }
        let span = Span {
            op,
            direction,
            detail,
        };
        let serial = self.spans.insert(span);
        self.id_of(serial, &span)
    }

    fn id_of(&self, serial: u32, span: &Span) -> Id {
        match span.detail {
            Detail::Call { captured: true, .. } => self.home.with(Tag::Captured, serial),
            _ => self.home.with(Tag::Span, serial),
        }
    }

    fn end(&mut self, serial: u32, outcome: Outcome) {
        if let Some(span) = self.spans.remove(serial) {
            self.complete(serial, &span, outcome);
        }
    }

    fn complete(&mut self, serial: u32, span: &Span, outcome: Outcome) {
        let kind = match span.detail {
            Detail::Call { kind, .. } => {
                if kind == SpanKind::GroupApi && outcome == Outcome::Ok {
                    self.leave_call();
                }
                kind
            }
            Detail::ProxyOp { steps, .. } => {
                self.out
                    .emit(|| steps.event(span.op, span.direction, outcome));
                SpanKind::ProxyOp
            }
            Detail::Step { proxy_op, .. } => {
                if span.direction == Direction::Send && outcome == Outcome::Ok {
                    self.count_sent(proxy_op);
                }
                SpanKind::ProxyStep
            }
            Detail::Transfer => SpanKind::NetPlugin,
            Detail::Kernel(kernel) => return self.complete_kernel(span.op, &kernel),
        };
        self.unfinished += u64::from(outcome != Outcome::Ok);
        let id = self.id_of(serial, span);
        self.out.emit(|| SpanComplete {
            span: id.bits(),
            op: span.op.bits(),
            kind,
            outcome,
        });
        if kind == SpanKind::ProxyOp {
            self.ops.proxy_op_ended(&mut self.out, span.op, outcome);
        }
    }

    fn complete_kernel(&mut self, op: Id, kernel: &Kernel) {
        let run = kernel.event(op, &self.clock, self.out.now_ns());
        if self.ops.disown_kernel(&mut self.out, op, &run) {
            return skew::mention();
        }
        self.unfinished += u64::from(run.outcome != Outcome::Ok);
        self.out.emit(|| run);
        self.ops.kernel_ended(&mut self.out, op, &run);
    }
}

/// The operation and the sums of an open proxy operation.
fn steps_of(spans: &mut Table<Span>, serial: Option<u32>) -> Option<(Id, &mut Steps)> {
    let span = spans.get_mut(serial?)?;
    match &mut span.detail {
        Detail::ProxyOp { steps, .. } => Some((span.op, steps)),
        _ => None,
    }
}
