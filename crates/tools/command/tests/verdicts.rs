//! Verdicts on real processes: slow NICs, the start of a job, and the first rank to die.

#![cfg(feature = "recorder")]

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use fabtrace_driver::poll;
use serde_json::{Value, json};
use support::{
    Child, Hosts, Program, Rank, Sandbox, Signal, done, irecv, isend, limit, wait_for, wait_until,
};

const RANKS: usize = 4;

fn diagnose(sandbox: &Sandbox) -> Value {
    let found = Child::run(&mut sandbox.fabtrace(&["diagnose", "--json"]));
    serde_json::from_str(&found.stdout).unwrap_or_default()
}

/// The kind and the rank of each finding.
fn findings(report: &Value) -> Value {
    let findings = report["findings"].as_array().into_iter().flatten();
    findings
        .map(|f| json!([f["kind"], f["culprit"]["rank"]]))
        .collect()
}

/// Waits for the first report that names anyone.
fn first_accusation(sandbox: &Sandbox) -> Value {
    wait_for("a culprit", || {
        Some(diagnose(sandbox))
            .filter(|report| report["findings"][0]["culprit"]["rank"].is_number())
    })
}

/// Passes messages of these sizes round a ring, and then stays until it is ended.
fn circulate(rank: &Rank, sizes: &[usize]) {
    let net = rank.net();
    let (mut next, mut previous) = rank.ring(&net);
    for &size in sizes.iter().cycle().take(24 * sizes.len()) {
        let (out, into) = (next.buffer(size).unwrap(), previous.buffer(size).unwrap());
        let receive = irecv(&mut previous, &[into.all()]);
        done(isend(&mut next, out.all()));
        done(receive);
    }
    rank.barrier("done");
    rank.get("never");
}

/// Runs a ring in which one NIC has a tenth of the others' speed, or none has.
fn on_shaped_hosts(program: &Program, rails: usize, slow: Option<usize>) -> Option<Value> {
    let hosts = Hosts::new(RANKS, rails)?;
    for (host, rail) in (0..RANKS).flat_map(|host| (0..rails).map(move |rail| (host, rail))) {
        hosts.shape(
            host,
            rail,
            if (Some(host), rail) == (slow, 0) {
                20
            } else {
                200
            },
        );
    }
    let mut job = hosts.place(program.job(RANKS)).start();
    (0..RANKS).for_each(|rank| drop(job.get(&format!("done.{rank}"))));
    Some(diagnose(&job))
}

#[test]
fn a_slow_nic_is_named_though_it_has_no_sibling() {
    let program = Program::new(|rank| circulate(rank, &[256 << 10]));
    let Some(report) = on_shaped_hosts(&program, 1, Some(2)) else {
        return;
    };
    assert_eq!(findings(&report), json!([["slow_rail", 2]]), "{report:#}");
    assert_eq!(report["findings"][0]["culprit"]["nic"], "net0");
    let even = on_shaped_hosts(&program, 1, None).unwrap();
    assert_eq!(even["verdict"], "healthy", "{even:#}");
}

#[test]
fn a_slow_first_rail_is_named_when_sizes_are_mixed() {
    let program = Program::new(|rank| circulate(rank, &[64, 20 << 10, 512 << 10]));
    let Some(report) = on_shaped_hosts(&program, 2, Some(1)) else {
        return;
    };
    assert_eq!(findings(&report), json!([["slow_rail", 1]]), "{report:#}");
    assert_eq!(report["findings"][0]["culprit"]["rail"], 0);
}

/// Rank 2 listens and then does nothing. The others try to make a ring, and stay if that fails.
fn listen_and_never_dial(rank: &Rank) {
    let net = rank.net();
    let mut listener = net.listen(0).unwrap();
    rank.put(&format!("handle.{}", rank.index()), listener.handle());
    rank.get("go");
    if rank.index() != 2 {
        let mut next = rank.handle(&format!("handle.{}", (rank.index() + 1) % RANKS));
        let (mut sender, mut receiver) = (None, None);
        let _ = poll(limit(), "the ring", || {
            if sender.is_none() {
                sender = net.connect(0, &mut next)?;
            }
            if receiver.is_none() {
                receiver = listener.accept()?;
            }
            sleep(Duration::from_millis(1));
            Ok(None::<()>)
        });
    }
    rank.get("never");
}

#[test]
fn a_rank_that_does_not_connect_is_named() {
    let program = Program::new(listen_and_never_dial);
    for (signal, kind) in [
        (None, "never_posted"),
        (Some(Signal::STOP), "froze"),
        (Some(Signal::KILL), "died"),
    ] {
        let mut job = program.job(RANKS).env("FABTRACE_STALL_AFTER", "1s").start();
        (0..RANKS).for_each(|rank| drop(job.get(&format!("handle.{rank}"))));
        if let Some(signal) = signal {
            job.rank(2).signal(signal);
        }
        job.put("go", []);
        let report = first_accusation(&job);
        assert_eq!(findings(&report), json!([[kind, 2]]), "{report:#}");
    }
}

#[test]
fn a_straggler_is_found_among_a_hundred_sizes() {
    let sizes = Vec::from_iter((1..=100).map(|kib| format!("{kib}K"))).join(",");
    let demo = [
        "demo",
        "--json",
        "--fault",
        "straggler",
        "--seed",
        "5",
        "--sizes",
        &sizes,
    ];
    let report = Child::run(&mut Sandbox::new().fabtrace(&demo))
        .success()
        .stdout;
    let report: Value = serde_json::from_str(&report).unwrap();
    let (late, latest) = (&report["injected"]["rank"], &report["lateness"][0]);
    assert_eq!(&latest["rank"], late, "{report:#}");
    // The delay is fixed, so its share of a step falls on a busy machine, where a straggler must
    // cost up to 18% to be named.
    let is_named = findings(&report) == json!([["straggler", late]]);
    let is_slight = latest["late"].as_f64().unwrap() < 0.2 && findings(&report) == json!([]);
    assert!(is_named || is_slight, "{report:#}");
}

/// The others are ended too soon after it for their heartbeats to tell.
#[test]
fn run_sees_which_rank_died_first() {
    let program = Program::new(|rank| {
        let _net = rank.net();
        rank.put(
            &format!("pid.{}", rank.index()),
            std::process::id().to_string(),
        );
        rank.get("never");
    });
    let command = support::command().display().to_string();
    let watched = |job: support::Job, rank| job.wrap(rank, &[&command, "run", "--"]);
    let mut job = (0..RANKS).fold(program.job(RANKS), watched).start();
    let pids = Vec::from_iter(
        (0..RANKS).map(|rank| String::from_utf8(job.get(&format!("pid.{rank}"))).unwrap()),
    );
    for rank in 0..RANKS {
        let threads = format!("/proc/{}/task", job.rank(rank).pid());
        let is_watcher = |thread: fs::DirEntry| {
            fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"fabtrace-rank\n")
        };
        wait_until("the watcher", || {
            fs::read_dir(&threads).unwrap().flatten().any(is_watcher)
        });
    }
    let script = format!(
        "kill -KILL {}; sleep 0.02; kill {} {} {}",
        pids[1], pids[0], pids[2], pids[3]
    );
    Child::run(job.command("sh").args(["-ec", &script])).success();
    (0..RANKS).for_each(|rank| drop(job.rank(rank).finish()));
    let report = diagnose(&job);
    assert_eq!(findings(&report), json!([["died", 1]]), "{report:#}");
    assert!(
        report["findings"][0]["evidence"][0]
            .as_str()
            .unwrap()
            .contains("SIGKILL")
    );
}
