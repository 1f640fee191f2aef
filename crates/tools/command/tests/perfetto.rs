//! The Perfetto sink and `fabtrace export`, read with Perfetto's official protos.
#![cfg(feature = "perfetto")]

use std::fs;
use std::path::PathBuf;

use fabtrace_sink::event::{self, Outcome, SpanKind};
use fabtrace_sink::{Event, Record, Sink};
use serde_json::{Value, json};
use support::{Child, Sandbox};

/// What `tools/pftrace.py` finds in these traces.
fn contents(sandbox: &Sandbox, traces: &[PathBuf]) -> Option<Value> {
    let mut command = sandbox.command(support::python()?);
    command
        .arg(support::repository().join("tests/tools/pftrace.py"))
        .args(traces);
    Some(serde_json::from_str(&Child::run(&mut command).success().stdout).unwrap())
}

fn demo(sandbox: &Sandbox, max_size: &str) -> Value {
    let mut command = sandbox.fabtrace(&[
        "demo",
        "--json",
        "--ranks=3",
        "--sizes=1K,1M",
        "--iterations=5",
    ]);
    command.env("FABTRACE_PERFETTO_MAX_SIZE", max_size);
    serde_json::from_str(&Child::run(&mut command).success().stdout).unwrap()
}

fn export(sandbox: &Sandbox, arguments: &[&str]) -> Value {
    let mut command = sandbox.fabtrace(&["export", "--json"]);
    serde_json::from_str(&Child::run(command.args(arguments)).success().stdout).unwrap()
}

#[test]
fn the_traces_and_their_merge_hold_what_the_demo_sent() {
    let sandbox = Sandbox::new();
    let sent = demo(&sandbox, "1G");
    let summary = export(&sandbox, &["-o", "job.pftrace"]);
    assert_eq!(summary["early_receives"], 0);
    let (Some(apart), Some(merged)) = (
        contents(&sandbox, &sandbox.files("pftrace")),
        contents(&sandbox, &[sandbox.path().join("job.pftrace")]),
    ) else {
        return;
    };
    let all = json!({"count": sent["messages"], "bytes": sent["bytes"], "unfinished": 0});
    for found in [&apart, &merged] {
        let slices = &found["slices"];
        assert_eq!(
            (&slices["send"], &slices["recv"], &found["open"]),
            (&all, &all, &json!(0))
        );
        let on_rails = ["eager", "segment"].map(|name| slices[name]["bytes"].as_u64().unwrap());
        assert_eq!(on_rails.iter().sum::<u64>(), sent["bytes"]);
        assert_eq!(
            slices["AllReduce"]["count"],
            3 * sent["collectives"].as_u64().unwrap()
        );
        for held in [
            "send > eager_send",
            "send > write_segment_complete",
            "recv > ctrl_write",
            "recv > recv_segment_complete",
        ] {
            assert!(found["holds"][held].is_number(), "{held}: {found}");
        }
        for row in [
            "send to rank 1",
            "recv from rank 2",
            "rail 0.0 (lo)",
            "rail 0.1 (lo)",
        ] {
            assert!(found["rows"][row].is_number(), "{row}: {found}");
        }
        assert_eq!(found["processes"].as_array().unwrap().len(), 3);
    }
    let in_flight = &merged["counters"]["bytes in flight"];
    assert!(
        in_flight["most"].as_u64() > Some(1 << 17) && in_flight["last"] == 0,
        "{in_flight}"
    );
    let each = &sent["messages"];
    assert_eq!(
        merged["arrows"],
        json!({"AllReduce > send": each, "AllReduce > recv": each, "send > received": each})
    );

    let part = export(
        &sandbox,
        &[
            "-o",
            "part.json",
            "--rank=0,2",
            "--collective=AllReduce:1-2",
            "--to=1h",
        ],
    );
    let operations = part["processes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|process| &process["operations"]);
    assert_eq!(Vec::from_iter(operations), [2, 2]);
    let chrome: Value =
        serde_json::from_slice(&fs::read(sandbox.path().join("part.json")).unwrap()).unwrap();
    assert!(
        chrome["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .any(|event| event["name"] == "send")
    );
}

#[test]
fn a_trace_at_its_cap_counts_what_it_dropped() {
    let sandbox = Sandbox::new();
    demo(&sandbox, "64K");
    let trace = &sandbox.files("pftrace")[..1];
    let summary = export(&sandbox, &["-o", "job.pftrace", trace[0].to_str().unwrap()]);
    let dropped = &summary["processes"][0]["dropped"];
    assert!(dropped.as_u64() > Some(0), "{summary}");
    if let Some(found) = contents(&sandbox, trace) {
        assert_eq!(&found["counters"]["dropped events"]["last"], dropped);
    }
}

#[test]
fn what_never_ends_is_shown_as_unfinished_and_counted() {
    let sandbox = Sandbox::new();
    let context = fabtrace_testkit::context(&[("FABTRACE_DIR", sandbox.dir().to_str().unwrap())]);
    let mut sink = fabtrace_perfetto::FileSink::create(&context).unwrap();
    let (op, start_ns, end_ns, outcome) = (1, 1000, 2000, Outcome::Unfinished);
    let events: [Event; _] = [
        event::CallStart {
            span: 2,
            kind: SpanKind::CollApi,
            ..Default::default()
        }
        .into(),
        event::SpanComplete {
            span: 2,
            outcome: Outcome::Ok,
            ..Default::default()
        }
        .into(),
        event::OpStart {
            op,
            func: event::Func::AllGather,
            ..Default::default()
        }
        .into(),
        event::ProxyOpStart {
            span: 3,
            op,
            ..Default::default()
        }
        .into(),
        event::ProxyStepStart {
            span: 4,
            op,
            ..Default::default()
        }
        .into(),
        event::ProxyStepState {
            span: 4,
            op,
            state: event::StepState::SendWait,
            bytes: 8,
        }
        .into(),
        event::SpanComplete {
            span: 4,
            outcome,
            ..Default::default()
        }
        .into(),
        event::KernelChannel {
            op,
            start_ns,
            end_ns,
            outcome,
            ..Default::default()
        }
        .into(),
        event::RecvStart {
            op,
            ..Default::default()
        }
        .into(),
    ];
    for (time_ns, event) in (start_ns..).zip(events) {
        sink.record(&Record {
            time_ns,
            source: 1,
            event,
        });
    }
    sink.flush();
    let Some(running) = contents(&sandbox, &sandbox.files("pftrace")) else {
        return;
    };
    assert_eq!(
        running["open"], 3,
        "the operation, its proxy operation and the receive"
    );

    drop(sink);
    let stopped = contents(&sandbox, &sandbox.files("pftrace")).unwrap();
    for name in ["AllGather", "ProxyOp", "ProxyStep", "KernelCh", "recv"] {
        assert_eq!(
            stopped["slices"][name]["unfinished"], 1,
            "{name}: {stopped}"
        );
    }
    assert_eq!(stopped["slices"]["CollApi"]["unfinished"], 0);
    assert_eq!(stopped["holds"], json!({"ProxyStep > send_wait": 1}));
    assert_eq!(stopped["counters"]["unfinished slices"]["last"], 5);
}

#[test]
fn export_refuses_bad_requests_and_harms_no_trace() {
    let sandbox = Sandbox::new();
    let refuses = |arguments: &[&str], why: &str| {
        let finished = Child::run(sandbox.fabtrace(&["export"]).args(arguments));
        assert!(
            finished.status.code() == Some(2) && finished.stderr.contains(why),
            "{finished:?}"
        );
    };
    refuses(&["missing", "-o", "x"], "cannot read missing");
    refuses(&[".", "-o", "x"], "FABTRACE_SINKS=recorder,perfetto");
    demo(&sandbox, "1G");
    refuses(
        &["-o", "x", "--rank", "7-9"],
        "no process has rank 7-9; the ranks found lie from 0 to 2",
    );
    refuses(&["-o", "x", "--rank", "2-1"], "rising range");
    refuses(&["-o", "x", "--collective", "Barrier"], "none of AllReduce");
    refuses(&["-o", "x", "--from", "2s", "--to", "1s"], "later than");
    refuses(&["-o", "/dev/full"], "No space left");
    assert!(!sandbox.path().join("x").exists());

    let trace = &sandbox.files("pftrace")[0];
    let before = fs::read(trace).unwrap();
    refuses(&["-o", trace.to_str().unwrap()], "holds records of the job");
    assert_eq!(fs::read(trace).unwrap(), before);
}

#[test]
fn export_refuses_an_empty_selection_and_pipes_that_would_hold_it_up() {
    let sandbox = Sandbox::new();
    demo(&sandbox, "1G");
    Child::run(sandbox.command("mkfifo").arg("pipe")).success();
    fs::write(sandbox.path().join("earlier"), "kept").unwrap();
    for (words, why) in [
        (
            "-o earlier --collective Broadcast",
            "nothing on record matches",
        ),
        (
            "-o earlier --collective AllReduce:9999",
            "nothing on record matches",
        ),
        ("-o earlier --from 1h", "nothing on record matches"),
        ("pipe -o earlier", "it is not a regular file"),
        ("-o pipe", "it is a pipe that nobody reads"),
    ] {
        let done = Child::run(sandbox.fabtrace(&["export"]).args(words.split(' ')));
        assert!(
            done.status.code() == Some(2) && done.stderr.contains(why),
            "{done:?}"
        );
    }
    assert_eq!(fs::read(sandbox.path().join("earlier")).unwrap(), b"kept");
    let mut reader = Child::spawn(sandbox.command("wc").args(["-c", "pipe"]));
    Child::run(&mut sandbox.fabtrace(&["export", "-o", "pipe"])).success();
    assert!(!reader.finish().stdout.starts_with("0 "));
}
