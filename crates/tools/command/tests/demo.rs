//! `fabtrace demo`, as a user runs it.

use std::fs;

use serde_json::{Value, json};
use support::{Child, Sandbox, Signal, wait_for, wait_until};

fn summary(sandbox: &Sandbox, options: &str, sinks: &str) -> Value {
    let mut demo = sandbox.fabtrace(&["demo", "--json"]);
    demo.args(options.split(' '))
        .env("FABTRACE_SINKS", sinks)
        .env("FABTRACE_LOG_FORMAT", "json");
    let finished = Child::run(&mut demo).success();
    assert_eq!(finished.stderr, "");
    serde_json::from_str(&finished.stdout).unwrap()
}

/// Starts a demo that lasts until its input is closed, and gives its ranks' process ids.
fn held(sandbox: &Sandbox) -> (Child, Vec<u32>) {
    let arguments = ["demo", "--json", "--hold", "--ranks", "2", "--sizes", "1K"];
    let demo = Child::spawn(&mut sandbox.fabtrace(&arguments));
    let summary: Value = wait_for("the summary", || serde_json::from_str(&demo.stdout()).ok());
    (
        demo,
        serde_json::from_value(summary["pids"].clone()).unwrap(),
    )
}

fn is_running(pid: &u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn says_where_its_traces_are() {
    let sandbox = Sandbox::new();
    let mut demo = sandbox.fabtrace(&["demo", "--iterations", "1"]);
    let finished = Child::run(demo.env_remove("FABTRACE_DIR")).success();
    let text = finished.stdout;
    assert_eq!(finished.stderr, "");
    assert!(
        text.contains("exact") && text.contains("4 traces in ./fabtrace"),
        "{text}"
    );
    assert!(
        text.contains("ui.perfetto.dev") && !text.contains('\x1b'),
        "{text}"
    );
    let trace = text
        .split_whitespace()
        .find(|word| word.ends_with(".pftrace"))
        .unwrap();
    assert!(sandbox.path().join(trace).metadata().unwrap().len() > 0);
}

#[test]
fn totals_are_those_of_a_ring_and_every_message_joins_its_collective() {
    let sandbox = Sandbox::new();
    let summary = summary(
        &sandbox,
        "--ranks 3 --rails 3 --sizes 1,1000,2M --iterations 2",
        "log",
    );
    // Each of 3 ranks sends 4 chunks per all-reduce, and between them they send its data 4 times.
    let (collectives, bytes) = (3 * 2, (4 + 1000 + (2 << 20)) * 2 * 4);
    let totals = ["collectives", "messages", "bytes"].map(|name| summary[name].as_u64().unwrap());
    assert_eq!(totals, [collectives, collectives * 3 * 4, bytes]);
    assert_eq!(summary["traces"], json!([]));

    let logs = sandbox
        .files("jsonl")
        .into_iter()
        .map(|file| fs::read_to_string(file).unwrap());
    let lines: String = logs.collect();
    let events: Vec<Value> = lines
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let named = |name: &'static str| events.iter().filter(move |event| event["target"] == name);
    assert_eq!(
        named("op_complete")
            .filter(|op| op["outcome"] == "ok")
            .count() as u64,
        collectives * 3
    );
    for end in ["send_complete", "recv_complete"] {
        assert_eq!(
            named(end)
                .map(|event| event["bytes"].as_u64().unwrap())
                .sum::<u64>(),
            bytes
        );
        for op in named("op_start") {
            assert_eq!(
                named(end).filter(|event| event["op"] == op["op"]).count(),
                4,
                "{op}"
            );
        }
    }
}

#[test]
fn ranks_agree_on_when_a_timed_run_ends() {
    let summary = summary(
        &Sandbox::new(),
        "--ranks 3 --sizes 4K --duration 200ms --pause 20ms",
        "none",
    );
    let iterations = summary["iterations"].as_u64().unwrap();
    assert!((1..=10).contains(&iterations), "{summary}");
    // Each iteration ends with a vote.
    assert_eq!(summary["collectives"], 2 * iterations);
}

#[test]
fn held_ranks_live_until_the_input_closes() {
    let sandbox = Sandbox::new();
    let (mut demo, pids) = held(&sandbox);
    assert!(pids.len() == 2 && pids.iter().all(is_running));
    demo.finish().success();
    assert!(!pids.iter().any(is_running));
}

#[test]
fn ranks_do_not_outlive_the_command() {
    let sandbox = Sandbox::new();
    let (mut demo, pids) = held(&sandbox);
    demo.signal(Signal::KILL);
    wait_until("the ranks to end", || !pids.iter().any(is_running));
}

#[test]
fn bad_input_is_named_before_anything_starts() {
    let sandbox = Sandbox::new();
    let mut bad_setting = sandbox.fabtrace(&["demo"]);
    bad_setting.env("FABTRACE_EAGER_MAX_SIZE", "lots");
    for (mut demo, named) in [
        (sandbox.fabtrace(&["demo", "--ranks", "1"]), "from 2 to 64"),
        (sandbox.fabtrace(&["demo", "--sizes", "4K,2G"]), "1GiB"),
        (bad_setting, "FABTRACE_EAGER_MAX_SIZE=\"lots\""),
    ] {
        let finished = Child::run(&mut demo);
        assert_eq!(finished.status.code(), Some(2));
        assert!(finished.stderr.contains(named), "{}", finished.stderr);
    }
    assert!(!sandbox.dir().exists());
}
