//! What the tables and the ring hold after given events.

use fabtrace_records::{Counters, Gap, Loss, Part, Recording, Records, Request, Timed};
use fabtrace_sink::event::Direction::{Recv, Send};
use fabtrace_sink::event::{Fault, Func, Outcome, WaitFor};
use fabtrace_sink::{Kind, Record};
use fabtrace_testkit::sample;

use crate::script::{OK, Process, emit, event, open, record, records, send, troubled_rank};

#[test]
fn an_open_request_says_what_it_waits_for() {
    let (conn, msg, reason) = (1, 1 << 40, WaitFor::Control);
    let steps = [
        (
            event!(SendStart {
                conn,
                msg,
                op: 5,
                bytes: 600
            }),
            (WaitFor::Wire, 0, 0),
        ),
        (event!(WaitStart { conn, msg, reason }), (reason, 0, 0)),
        (
            event!(WaitComplete { conn, msg, reason }),
            (WaitFor::Wire, 0, 0),
        ),
        (
            event!(WriteSegmentStart { conn, msg, rail: 0 }),
            (WaitFor::Wire, 0b01, 0),
        ),
        (
            event!(WriteSegmentStart { conn, msg, rail: 1 }),
            (WaitFor::Wire, 0b11, 0),
        ),
        (
            event!(WriteSegmentComplete {
                conn,
                msg,
                outcome: OK
            }),
            (WaitFor::Wire, 0b10, 0b01),
        ),
    ];
    let mut events = vec![open(conn, Send)];
    for (event, (waiting, rails_busy, rails_done)) in steps {
        events.push(event);
        let expected = Request {
            conn,
            direction: Send,
            msg,
            op: 5,
            bytes: 600,
            started_ns: 20,
            waiting,
            rails_busy,
            rails_done,
            stalled: false,
        };
        assert_eq!(record(events.clone()).requests, [expected]);
    }
}

#[test]
fn both_ends_of_a_connection_are_counted_apart_in_any_order() {
    let (conn, reason, outcome) = (1, WaitFor::BackPressure, OK);
    let recording = record([
        open(conn, Send),
        open(conn, Recv),
        event!(SendStart { conn, msg: 0 }),
        event!(SendStart { conn, msg: 1 }),
        event!(SendStart { conn, msg: 2 }),
        event!(RecvStart { conn, msg: 1 }),
        event!(WaitStart {
            conn,
            msg: 1,
            reason
        }),
        event!(WaitComplete {
            conn,
            msg: 1,
            reason
        }),
        event!(WriteSegmentComplete {
            conn,
            msg: 1,
            rail: 3,
            bytes: 70,
            outcome
        }),
        event!(RecvSegmentComplete {
            conn,
            msg: 1,
            rail: 3,
            bytes: 70
        }),
        event!(SendComplete {
            conn,
            msg: 1,
            bytes: 70,
            outcome
        }),
        event!(SendComplete {
            conn,
            msg: 0,
            outcome: Outcome::Aborted
        }),
    ]);
    let open = recording.requests.iter();
    let open = Vec::from_iter(open.map(|open| (open.direction, open.msg, open.rails_done)));
    assert_eq!(open, [(Send, 2, 0), (Recv, 1, 0b1000)]);
    let sent = Counters {
        posted: 3,
        completed: 1,
        failed: 1,
        bytes: 70,
        open_ns: 70,
        control_wait_ns: 0,
        back_pressure_ns: 10,
        rail_bytes: [0, 0, 0, 70],
    };
    let [sender, receiver] = recording.connections[..].try_into().unwrap();
    assert_eq!(
        (sender.counters, recording.totals[0].counters),
        (sent, sent)
    );
    assert_eq!(
        sender.last_completed,
        Some(Timed {
            time_ns: 110,
            event: 1
        })
    );
    assert_eq!(
        (receiver.counters.posted, receiver.last_completed),
        (1, None)
    );
}

#[test]
fn the_last_operation_of_each_series_outlives_its_end_and_its_communicator() {
    let start = |op, func, peer, seq| {
        event!(OpStart {
            op,
            comm: 9,
            func,
            peer,
            seq
        })
    };
    let mut events = vec![event!(CommOpen { comm: 9 })];
    for op in 1..=5 {
        events.push(start(op, Func::Broadcast, op as i32, op));
        events.push(event!(OpComplete { op, outcome: OK }));
    }
    events.extend([start(6, Func::Send, 1, 0), start(7, Func::Send, 2, 0)]);
    events.push(event!(OpComplete {
        op: 7,
        outcome: Outcome::Unfinished
    }));
    events.push(event!(CommClose { comm: 9 }));

    let recording = record(events);
    let [latest, open] = [&recording.latest, &recording.operations]
        .map(|ops| Vec::from_iter(ops.iter().map(|op| op.event.op)));
    assert_eq!((latest, open), (vec![5, 6, 7], vec![6]));
    assert_eq!(recording.communicators[0].closed_ns, Some(150));
    assert_eq!(recording.moment.unfinished, 1);
}

#[test]
fn a_flood_overwrites_neither_the_tables_nor_an_idle_sources_last_events() {
    let process = Process::recording();
    let _idle = process.emit(troubled_rank());
    let before = process.live();
    let mut busy = process.emit([open(3, Send)]);
    emit(&mut busy, (0..20_000).flat_map(|msg| send(3, msg)));

    let after = process.live();
    assert_eq!(after.gaps, []);
    assert_eq!(after.connections[..2], before.connections);
    assert_eq!(
        (&after.requests, &after.latest),
        (&before.requests, &before.latest)
    );
    assert_eq!(
        (&after.errors, &after.rails),
        (&before.errors, &before.rails)
    );
    assert_eq!(after.connections[2].counters.bytes, 2_000_000);

    let (flood, rest): (Vec<_>, Vec<_>) = after.records.iter().partition(|r| r.source == 2);
    assert_eq!(Records::from_iter(rest), before.records);
    assert!((10_000..20_000).contains(&flood.len()), "{}", flood.len());
    let sent = (0..20_000)
        .flat_map(|msg| send(3, msg))
        .skip(40_000 - flood.len());
    assert!(flood.iter().map(|record| record.event).eq(sent));
    assert!((1..=flood[0].time_ns).contains(&after.moment.overwritten_ns));
}

#[test]
fn a_full_table_keeps_the_oldest_work_and_says_so_while_any_is_missing() {
    let process = Process::recording();
    let [starts, ends] = [0, 1].map(|step| (0..1500).map(move |msg| send(1, msg)[step]));
    let mut source = process.emit([open(1, Send)].into_iter().chain(starts));
    let full = process.live();
    assert!(full.requests.iter().map(|open| open.msg).eq(0..1024));
    let (part, loss, count) = (Part::Requests, Loss::Full, 1500 - 1024);
    assert_eq!(full.gaps, [Gap { part, loss, count }]);

    emit(&mut source, ends);
    let drained = process.live();
    assert_eq!((drained.requests, drained.gaps), (vec![], vec![]));
    assert_eq!(drained.totals[0].counters.completed, 1500);
}

#[test]
fn an_all_to_all_leaves_room_for_the_collectives() {
    let start = |op, func| {
        event!(OpStart {
            op,
            func,
            peer: op as i32
        })
    };
    let sends = (1..2000).map(|op| start(op, Func::Send));
    let recording = record(sends.chain([start(2000, Func::AllReduce)]));
    assert_eq!(recording.latest.last().unwrap().event.func, Func::AllReduce);
    assert!(recording.gaps.iter().any(|gap| gap.part == Part::Latest));
}

#[test]
fn churn_keeps_totals_exact_and_the_first_failure_known() {
    let process = Process::recording();
    let (direction, fault) = (Send, Fault::RailDead);
    for conn in 0..1000 {
        let mut source = process.emit([open(conn, direction)].into_iter().chain(send(conn, 0)));
        emit(
            &mut source,
            (conn == 0).then(|| {
                event!(Error {
                    conn,
                    direction,
                    fault
                })
            }),
        );
        emit(&mut source, [event!(ConnClose { conn, direction })]);
    }
    let recording = process.live();
    assert_eq!(recording.gaps, []);
    assert_eq!(recording.totals[0].counters.bytes, 100_000);
    let [first, .., last] = &recording.connections[..] else {
        panic!("{:?}", recording.connections);
    };
    assert_eq!((first.open.conn, first.failed.unwrap().event), (0, fault));
    assert_eq!((last.open.conn, last.closed.is_some()), (999, true));
    assert!(recording.connections.len() < 1000);
}

#[test]
fn hundreds_of_sources_fit_the_smallest_file_and_more_are_counted() {
    let process = Process::recording();
    let source = |_| process.emit([event!(PollGap { dev: 1 })]);
    let mut sources = Vec::from_iter((0..500).map(source));
    assert_eq!(
        (process.live().records.len(), process.live().gaps),
        (501, vec![])
    );
    sources.extend((500..1000).map(source));
    let (recording, dropped) = (process.live(), process.context.hub.sinks()[0].1);
    assert_eq!(
        (recording.gaps[0].loss, recording.gaps[0].count),
        (Loss::Full, dropped)
    );
    assert_eq!(recording.records.len() as u64 + dropped, 1001);
}

#[test]
fn records_are_merged_by_time_without_reordering_a_source() {
    let event = event!(PollGap { dev: 1 });
    let at = |(source, time_ns)| Record {
        time_ns,
        source,
        event,
    };
    let recording = Recording::from_records([(1, 30), (1, 10), (2, 20), (2, 40)].map(at));
    let merged = [(2, 20), (1, 30), (1, 10), (2, 40)].map(at);
    assert_eq!(Vec::from_iter(recording.records.iter()), merged);
}

#[test]
fn a_dump_holds_all_that_was_recorded() {
    let mut recording = record(troubled_rank());
    let every_kind = Kind::ALL.iter().map(|&kind| sample(kind));
    let stream = records(every_kind.chain((0..10_000).flat_map(|msg| send(1, msg))));
    recording.records = stream.iter().copied().collect();
    recording.connections = recording.connections.repeat(2000);
    recording.settings.push(("A".into(), "b=ü".into()));
    recording.gaps.push(Gap::default());

    let file = tempfile::NamedTempFile::new().unwrap();
    recording.save(file.path()).unwrap();
    let loaded = Recording::load(file.path()).unwrap();
    assert!(loaded == recording && loaded.records.iter().eq(stream));
    assert_eq!(loaded.records.len(), recording.records.len());
    recording.records = Records::default();
    assert!(Recording::load_tables(file.path()).unwrap() == recording);
}
