//! Both views, as a profiler sees them.

use fabtrace_dispatch::{Emitter, Hub, StartError};
use fabtrace_sink::Event;
use fabtrace_sink::event::*;
use fabtrace_testkit::nvtx::Recorder;
use fabtrace_testkit::{context, own_process, run, soon};

macro_rules! events {
    ($($name:ident { $($field:ident $(: $value:expr)?),* })+) => {
        [$(Event::$name($name { $($field $(: $value)?,)* ..Default::default() })),+]
    };
}

/// Runs `job` under the recorder in a process of its own. In the test's, it gives the calls.
fn record(view: &str, job: impl FnOnce(&Hub, &mut dyn FnMut(&[Event]))) -> Option<Vec<String>> {
    if let Some(mut command) = own_process() {
        let recorder = Recorder::build();
        run(command.env("NVTX_INJECTION64_PATH", recorder.library()));
        return Some(recorder.timeline().calls);
    }
    let context = context(&[("OFI_NCCL_NVTX_TRACE_DIMENSION", view)]);
    let hub = &context.hub;
    hub.attach("nvtx", fabtrace_nvtx::start(&context).unwrap());
    let mut emitter = Emitter::new(hub);
    job(hub, &mut |events| {
        events.iter().for_each(|&event| emitter.emit_any(event))
    });
    hub.detach("nvtx", soon());
    // As at exit, the emitter is never dropped.
    std::mem::forget(emitter);
    None
}

/// The calls that are about ranges and marks.
fn shown(calls: &[String]) -> String {
    let lasting = |call: &&String| call.ends_with("create") || call.ends_with("destroy");
    let calls = calls.iter().filter(|call| !lasting(call));
    calls.map(|call| format!("{call}\n")).collect()
}

/// Both ends of connection 7, on two rails of device 1.
fn open() -> [Event; 2] {
    events![
        ConnOpen { conn: 7, direction: Direction::Send, dev: 1, rails: 2, peer_rank: 3 }
        ConnOpen { conn: 7, direction: Direction::Recv, dev: 1, rails: 2, peer_rank: -1,
                   peer_host: "node".into(), peer_pid: 42 }
    ]
}

fn close() -> [Event; 2] {
    events![
        ConnClose { conn: 7, direction: Direction::Send }
        ConnClose { conn: 7, direction: Direction::Recv }
    ]
}

fn written(msg: u64) -> [Event; 14] {
    let conn = 7;
    events![
        SendStart { conn, msg, bytes: 300 }
        RecvStart { conn, msg, bytes: 512 }
        CtrlWriteStart { conn, msg, rail: 1, bytes: 512 }
        CtrlWriteComplete { conn, msg, rail: 1 }
        CtrlRecv { conn, msg, rail: 1, bytes: 512 }
        WriteSegmentStart { conn, msg, rail: 0, bytes: 256 }
        WriteSegmentStart { conn, msg, rail: 1, bytes: 44 }
        WriteSegmentComplete { conn, msg, rail: 1 }
        WriteSegmentComplete { conn, msg, rail: 0 }
        SendComplete { conn, msg }
        RecvSegmentComplete { conn, msg, rail: 0, bytes: 256 }
        RecvSegmentComplete { conn, msg, rail: 1, bytes: 44 }
        RecvComplete { conn, msg }
        FlushStart { conn, flush: msg, rails: 2 }
    ]
}

fn eager(msg: u64) -> [Event; 5] {
    let conn = 7;
    events![
        SendStart { conn, msg, bytes: 0 }
        EagerSendStart { conn, msg, rail: 1, bytes: 0 }
        EagerSendComplete { conn, msg, rail: 1 }
        SendComplete { conn, msg }
        EagerRecv { conn, msg, rail: 1, bytes: 0 }
    ]
}

fn traffic(hub: &Hub, emit: &mut dyn FnMut(&[Event])) {
    emit(&[&open()[..], &written(2), &eager(11), &close()].concat());
    hub.flush(soon());
    // Shows where the flush fell among the calls.
    emit(&events![OpStart { func: Func::Reduce }]);
}

#[test]
fn per_comm_keeps_a_message_together_and_destroys_domains_with_their_connection() {
    let Some(calls) = record("PER_COMM", traffic) else {
        return;
    };
    assert_eq!(
        shown(&calls),
        "\
fabtrace s_comm rank3/7_2: start Send #eb9234 300
fabtrace r_comm node:42/7_2: start Recv #34eb37 512
fabtrace r_comm node:42/7_2: start Write_ctrl_start #00ffff 512
fabtrace r_comm node:42/7_2: end Write_ctrl_start
fabtrace s_comm rank3/7_2: mark Send_ctrl_recv #00ffff 512
fabtrace s_comm rank3/7_2: start Send_write_seg #ff0000 256
fabtrace s_comm rank3/7_2: start Send_write_seg #ff0000 44
fabtrace s_comm rank3/7_2: end Send_write_seg
fabtrace s_comm rank3/7_2: end Send_write_seg
fabtrace s_comm rank3/7_2: end Send
fabtrace r_comm node:42/7_2: mark Recv_segment_complete #ff0000 256
fabtrace r_comm node:42/7_2: mark Recv_segment_complete #ff0000 44
fabtrace r_comm node:42/7_2: end Recv
fabtrace r_comm node:42/7_2: mark Flush #a52a2a
fabtrace s_comm rank3/7_3: start Send #eb9234 0
fabtrace s_comm rank3/7_3: start Send_eager #0000ff 0
fabtrace s_comm rank3/7_3: end Send_eager
fabtrace s_comm rank3/7_3: end Send
fabtrace r_comm node:42/7_3: mark Eager_recv #0000ff 0
fabtrace ops: mark Reduce #9370db 0
"
    );
    let (early, last) = calls.split_at(calls.len() - 2);
    assert_eq!(early.iter().filter(|c| c.ends_with("destroy")).count(), 16);
    assert_eq!(last[1], "fabtrace ops: destroy");
}

#[test]
fn per_dev_shows_each_rail_without_parents_and_destroys_domains_at_finalize() {
    let Some(calls) = record("per_dev", traffic) else {
        return;
    };
    assert_eq!(
        calls.join("\n"),
        "\
fabtrace ops: create
fabtrace dev 1_0: create
fabtrace dev 1_1: create
fabtrace dev 1_1: start Write_ctrl_start #00ffff 512
fabtrace dev 1_1: end Write_ctrl_start
fabtrace dev 1_1: mark Send_ctrl_recv #00ffff 512
fabtrace dev 1_0: start Send_write_seg #ff0000 256
fabtrace dev 1_1: start Send_write_seg #ff0000 44
fabtrace dev 1_1: end Send_write_seg
fabtrace dev 1_0: end Send_write_seg
fabtrace dev 1_0: mark Recv_segment_complete #ff0000 256
fabtrace dev 1_1: mark Recv_segment_complete #ff0000 44
fabtrace dev 1_0: mark Flush #a52a2a
fabtrace dev 1_1: mark Flush #a52a2a
fabtrace dev 1_1: start Send_eager #0000ff 0
fabtrace dev 1_1: end Send_eager
fabtrace dev 1_1: mark Eager_recv #0000ff 0
fabtrace dev 1_0: destroy
fabtrace dev 1_1: destroy
fabtrace ops: mark Reduce #9370db 0
fabtrace ops: destroy"
    );
}

fn a_failover_is_marked_on_its_rail(view: &str) {
    let (conn, dev, rail) = (7, 1, 1);
    let calls = record(view, |_, emit| {
        emit(&open());
        emit(&events![
            WriteSegmentStart { conn, dev, rail, bytes: 44 }
            RailLost { dev, rail }
            WriteSegmentComplete { conn, dev, rail, outcome: Outcome::Failed }
            RailFenced { dev, rail }
            RailResent { dev, rail, bytes: 44 }
            RailRestored { dev, rail }
            WriteSegmentStart { conn, dev, rail, bytes: 44 }
            WriteSegmentComplete { conn, dev, rail }
            RailReweighted { dev, rail, share_permille: 90 }
        ]);
    });
    let Some(mut calls) = calls else { return };
    let count = |what| calls.iter().filter(|call| call.contains(what)).count();
    assert_eq!([": start", ": end"].map(count), [2, 2]);
    calls.retain(|call| call.contains(": mark"));
    assert_eq!(
        shown(&calls),
        "\
fabtrace dev 1_1: mark Rail_lost #8b0000
fabtrace dev 1_1: mark Rail_fenced #808080
fabtrace dev 1_1: mark Rail_resent #ff8c00 44
fabtrace dev 1_1: mark Rail_restored #008000
fabtrace dev 1_1: mark Rail_reweighted #4682b4 90
"
    );
}

#[test]
fn per_comm_marks_a_failover_on_its_rail() {
    a_failover_is_marked_on_its_rail("PER_COMM");
}

#[test]
fn per_dev_marks_a_failover_on_its_rail() {
    a_failover_is_marked_on_its_rail("PER_DEV");
}

/// The recorder's reader checks that every range ended and every domain was destroyed.
fn cut_short(view: &str, ranges: usize) {
    let calls = record(view, |_, emit| {
        emit(&open());
        // The ends of a message whose starts came before the sink did.
        emit(&written(0)[7..10]);
        emit(&written(1)[..7]);
        emit(&events![
            Stall { conn: 7, msg: 1, direction: Direction::Send }
            Error { conn: 7, direction: Direction::Send }
            ConnClose { conn: 7, direction: Direction::Send }
            ProxyOpStart { span: 1, op: 1 }
        ]);
        emit(&written(2)[..3]);
    });
    let Some(calls) = calls else { return };
    let count = |what| calls.iter().filter(|call| call.contains(what)).count();
    assert_eq!([": end", "Stall", "Error"].map(count), [ranges, 1, 1]);
}

#[test]
fn per_comm_ranges_end_on_errors_and_at_exit() {
    cut_short("PER_COMM", 8);
}

#[test]
fn per_dev_ranges_end_on_errors_and_at_exit() {
    cut_short("PER_DEV", 5);
}

#[test]
fn an_operation_lasts_while_the_proxy_works_for_it() {
    let kind = SpanKind::ProxyOp;
    let calls = record("PER_COMM", |_, emit| {
        emit(&events![
            OpStart { op: 5, func: Func::AllReduce, bytes: 64 }
            ProxyOpStart { span: 10, op: 5 }
            ProxyOpStart { span: 11, op: 5 }
            SpanComplete { span: 9, op: 5, kind }
            SpanComplete { span: 12, op: 5, kind: SpanKind::ProxyStep }
            SpanComplete { span: 10, op: 5, kind }
            ProxyOpStart { span: 13, op: 6 }
            SpanComplete { span: 11, op: 5, kind }
            SpanComplete { span: 13, op: 6, kind }
        ]);
    });
    let Some(calls) = calls else { return };
    assert_eq!(
        shown(&calls),
        "\
fabtrace ops: mark AllReduce #9370db 64
fabtrace ops: start AllReduce #9370db 64
fabtrace ops: start unknown #9370db
fabtrace ops: end AllReduce
fabtrace ops: end unknown
"
    );
}

#[test]
fn a_message_allocates_nothing() {
    record("PER_COMM", |_, emit| {
        assert!(allocation_counter::measure(|| emit(&open())).count_total > 0);
        let messages = || {
            for msg in 0..1000 {
                emit(&written(msg + 32)[..7]);
                emit(&written(msg)[7..]);
                emit(&eager(msg + 5000));
            }
        };
        assert_eq!(allocation_counter::measure(messages).count_total, 0);
    });
}

#[test]
fn with_no_profiler_it_is_unneeded() {
    let error = fabtrace_nvtx::start(&context(&[])).err();
    assert!(matches!(error, Some(StartError::Unneeded(_))), "{error:?}");
}

#[test]
fn a_missing_profiler_library_is_named() {
    if let Some(mut command) = own_process() {
        run(command.env("NVTX_INJECTION64_PATH", "/no/such/tool.so"));
        return;
    }
    let error = fabtrace_nvtx::start(&context(&[])).err();
    assert!(matches!(error, Some(StartError::Failed { cause, .. }) if cause.contains("tool.so")));
}
