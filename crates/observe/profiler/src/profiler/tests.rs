//! What depends on the count of ticks, on sinks that come and go, or on full tables.

use std::time::Instant;

use fabtrace_dispatch::Collector;
use fabtrace_sink::event::{Func, Outcome};
use fabtrace_sink::{Event, Record};

use super::*;
use crate::Release;
use crate::report::Task;

const PID: u32 = 7;

fn comm() -> Communicator {
    Communicator {
        nodes: 2,
        ranks: 16,
        ..Communicator::default()
    }
}

fn new_mask() -> &'static AtomicI32 {
    Box::leak(Box::default())
}

#[test]
fn each_copy_of_nccl_follows_the_sinks_until_it_finalizes() {
    let (hub, sink) = (Hub::new(), Collector::default());
    let profiler = Profiler::new(&hub, PID, Some(false));
    let masks = [new_mask(), new_mask()];
    let contexts = masks.map(|mask| profiler.open(comm(), mask));
    let asked = || masks.map(|mask| mask.load(Relaxed) != 0);
    assert_eq!(asked(), [false, false]);

    hub.attach("late", Arc::new(sink.clone()));
    profiler.tick();
    assert_eq!(asked(), [true, true]);
    let events = Vec::from_iter(sink.take().iter().map(|record| record.event.kind()));
    assert_eq!(events, [Kind::CommOpen; 2]);

    profiler.close(contexts[0]);
    hub.detach("late", Instant::now());
    profiler.tick();
    assert_eq!(asked(), [true, false]);
}

#[test]
fn a_communicator_too_many_is_passed_over() {
    let profiler = Profiler::new(&Hub::new(), PID, Some(false));
    let mask = new_mask();
    let contexts = Vec::from_iter((0..SLOTS).map(|_| profiler.open(comm(), mask)));
    let is_followed = |context| {
        let (parent, what) = (0, What::Task(Task::default()));
        profiler.start(context, Start { parent, what }) != 0
    };
    assert!(is_followed(contexts[SLOTS - 2]) && !is_followed(contexts[SLOTS - 1]));
    profiler.close(contexts[0]);
    assert!(is_followed(profiler.open(comm(), mask)) && !is_followed(contexts[0]));
}

/// One communicator, and all of its events.
struct Watched {
    profiler: Profiler,
    context: Handle,
    sink: Collector,
}

impl Watched {
    fn new() -> Self {
        Self::on(comm())
    }

    fn on(comm: Communicator) -> Self {
        let (hub, sink) = (Hub::new(), Collector::default());
        hub.attach("sink", Arc::new(sink.clone()));
        let profiler = Profiler::new(&hub, PID, Some(false));
        Self {
            context: profiler.open(comm, new_mask()),
            profiler,
            sink,
        }
    }

    fn start(&self, parent: Handle, what: What<'_>) -> Handle {
        self.profiler.start(self.context, Start { parent, what })
    }

    fn enqueue(&self) -> Handle {
        let task = Task {
            func: Func::AllReduce,
            seq: Some(0),
            ..Task::default()
        };
        let op = self.start(0, What::Task(task));
        self.profiler.stop(op);
        op
    }

    /// Enqueues an operation, and returns its proxy operation.
    fn enqueue_with_child(&self) -> Handle {
        let proxy_op = ProxyOp {
            pid: PID,
            ..ProxyOp::default()
        };
        self.start(self.enqueue(), What::ProxyOp(proxy_op))
    }

    /// How the operations, and how the spans, have ended since the last call.
    fn outcomes(&self) -> (Vec<Outcome>, Vec<Outcome>) {
        let (mut ops, mut spans) = (Vec::new(), Vec::new());
        for record in self.sink.take() {
            match record.event {
                Event::OpComplete(end) => ops.push(end.outcome),
                Event::SpanComplete(end) => spans.push(end.outcome),
                _ => {}
            }
        }
        (ops, spans)
    }

    fn ticks_to_next_end(&self) -> Option<u32> {
        self.sink.take();
        (1..100).find(|_| {
            self.profiler.tick();
            !self.outcomes().0.is_empty()
        })
    }
}

#[test]
fn doubt_lasts_longer_for_a_function_that_has_used_the_network() {
    let comm = Watched::new();
    comm.enqueue();
    assert_eq!(comm.ticks_to_next_end(), Some(3));
    comm.profiler.stop(comm.enqueue_with_child());
    comm.enqueue();
    assert_eq!(comm.ticks_to_next_end(), Some(20));
    // The proxy takes operations in order, so it has passed this one by.
    comm.enqueue();
    comm.profiler.stop(comm.enqueue_with_child());
    assert_eq!(comm.ticks_to_next_end(), Some(3));
    comm.enqueue_with_child();
    comm.enqueue();
    assert_eq!(comm.ticks_to_next_end(), None);
}

#[test]
fn full_tables_end_old_events_as_unfinished_but_keep_what_is_under_way() {
    let comm = Watched::new();
    let hung = comm.enqueue_with_child();
    comm.profiler.state(hung, State::InProgress);
    (1..16_384 + 10).for_each(|_| _ = comm.enqueue());
    (1..32_768 + 20).for_each(|step| _ = comm.start(hung, What::Step(step)));
    let unfinished = |count| vec![Outcome::Unfinished; count];
    assert_eq!(comm.outcomes(), (unfinished(10), unfinished(20)));
    comm.profiler.stop(hung);
    assert_eq!(comm.outcomes(), (vec![Outcome::Ok], vec![Outcome::Ok]));
}

fn comm_of(release: u32) -> Communicator {
    Communicator {
        nccl: Release(release),
        ..comm()
    }
}

#[test]
fn kernel_events_are_the_default_only_where_nccl_is_safe_with_them() {
    for (release, expected) in [(0, false), (22803, false), (23007, false), (23102, true)] {
        let (hub, mask) = (Hub::new(), new_mask());
        hub.attach("sink", Arc::new(Collector::default()));
        Profiler::new(&hub, PID, None).open(comm_of(release), mask);
        let has_kernels = mask.load(Relaxed) as u64 & nccl_abi::profiler::kind::KERNEL_CH != 0;
        assert_eq!(has_kernels, expected, "{release}");
    }
}

#[test]
fn a_send_that_nccl_2_27_batches_and_hides_ends_with_the_one_that_it_shows() {
    for (release, expected) in [(22707, Some(20)), (22803, None)] {
        let comm = Watched::on(Communicator {
            nodes: 16,
            ..comm_of(release)
        });
        let sends = [1, 2].map(|peer| {
            let task = Task {
                func: Func::Send,
                peer,
                ..Task::default()
            };
            comm.start(0, What::Task(task))
        });
        sends.into_iter().for_each(|send| comm.profiler.stop(send));
        let proxy_op = ProxyOp {
            pid: PID,
            ..ProxyOp::default()
        };
        let shown = comm.start(sends[0], What::ProxyOp(proxy_op));
        let has_begun = |record: &Record| matches!(record.event, Event::OpBegin(_));
        assert!(!comm.sink.take().iter().any(has_begun), "no data is ready");
        assert_eq!(comm.ticks_to_next_end(), None);
        comm.profiler.stop(shown);
        assert_eq!(comm.ticks_to_next_end(), expected, "{release}");
    }
}

#[test]
fn a_broadcast_is_one_operation_whether_or_not_nccl_reports_it() {
    for is_reported in [false, true] {
        let comm = Watched::on(comm_of(23007));
        for seq in 0..3 {
            let call = |kind| {
                What::Call(Call {
                    kind,
                    func: "Broadcast",
                    count: 25,
                    datatype: "ncclFloat32",
                    root: 2,
                    ..Call::default()
                })
            };
            let group = comm.start(0, call(SpanKind::GroupApi));
            comm.profiler
                .stop(comm.start(group, call(SpanKind::CollApi)));
            if is_reported {
                let task = Task {
                    func: Func::Broadcast,
                    seq: Some(seq),
                    count: 100,
                    datatype: "ncclInt8",
                    peer: 2,
                    ..Task::default()
                };
                comm.profiler.stop(comm.start(0, What::Task(task)));
            }
            comm.profiler.stop(group);
        }
        let starts = comm
            .sink
            .take()
            .into_iter()
            .filter_map(|record| match record.event {
                Event::OpStart(start) => Some((start.func, start.seq, start.bytes, start.peer)),
                _ => None,
            });
        assert_eq!(
            Vec::from_iter(starts),
            [0, 1, 2].map(|seq| (Func::Broadcast, seq, 100, 2))
        );
    }
}

#[test]
fn a_group_gets_a_handle_though_no_sink_wants_it() {
    let profiler = Profiler::new(&Hub::new(), PID, Some(false));
    let what = What::Call(Call {
        kind: SpanKind::Group,
        ..Call::default()
    });
    let context = profiler.open(comm_of(22707), new_mask());
    assert_ne!(profiler.start(context, Start { parent: 0, what }), 0);
}
