//! Sinks in trouble, while traffic runs.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::{fs, thread};

use fabtrace_testkit::{EverySink, c_library};
use serde_json::Value;
use support::{Child, Job, Program, Rank, limit, repository, skip, wait_for, wait_until};

use crate::common::*;
use crate::records::sends_in_log;

const SENDS: u64 = 1000;

/// Checked traffic from this process to itself.
fn traffic(rank: &Rank, sends: u64) {
    let (mut sender, mut receiver) = rank.net().pair(0, limit()).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(receive_all(&mut receiver, SMALL).unwrap(), sends - 1));
        send_while(&mut sender, SMALL, |number| number < sends - 1).unwrap();
        send_end(&mut sender);
    });
}

/// Asks this process's Prometheus sink for its page.
fn ask_for_metrics() -> TcpStream {
    let files = fs::read_dir("out")
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut targets = files.filter(|path| path.to_string_lossy().ends_with(".target.json"));
    let target: Value =
        serde_json::from_slice(&fs::read(targets.next().unwrap()).unwrap()).unwrap();
    let mut scraper = TcpStream::connect(target[0]["targets"][0].as_str().unwrap()).unwrap();
    scraper.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    scraper
}

/// The value of the first series that starts with `name` and has `label`.
fn metric(name: &str, label: &str) -> Option<f64> {
    let mut page = String::new();
    ask_for_metrics().read_to_string(&mut page).ok()?;
    let line = page
        .lines()
        .find(|line| line.starts_with(name) && line.contains(label))?;
    line.rsplit(' ').next()?.parse().ok()
}

fn wait_for_drops(sink: &str) {
    let dropped = || metric("fabtrace_dropped_events_total", sink);
    wait_until("drops to be counted", || dropped() > Some(0.0));
}

/// Runs a job, and asserts that each of `causes` has one line of its own and that there is no other.
#[track_caller]
fn expect_warnings(job: Job, causes: &[&str]) -> support::Running {
    let mut job = job.start();
    let stderr = job.succeed().remove(0).stderr;
    for cause in causes {
        assert_eq!(
            stderr.lines().filter(|line| line.contains(cause)).count(),
            1,
            "{stderr}"
        );
    }
    assert_eq!(stderr.lines().count(), causes.len(), "{stderr}");
    job
}

#[test]
fn a_full_disk_costs_counted_drops_and_a_warning_for_each_sink() {
    let program = Program::new(|rank| {
        let _net = rank.net();
        traffic(rank, SENDS);
        ["log", "perfetto"].into_iter().for_each(wait_for_drops);
    });
    let unshare = ["unshare", "--map-root-user", "--mount"];
    if !Child::run(Command::new(unshare[0]).args(&unshare[1..]).arg("true"))
        .status
        .success()
    {
        return skip("this user may not make namespaces");
    }
    let mount = r#"for folder in out run; do
        mkdir $folder; mount -t tmpfs -o size=64k,mode=700 small $folder; done; exec "$@""#;
    let sinks = EverySink::start("fabtrace:error");
    let words = [&unshare[..], &["sh", "-ec", mount, "sh"]].concat();
    let causes = [
        "has no room for a copy",
        "log sink cannot write",
        "Perfetto trace",
    ];
    expect_warnings(sinks.apply(program.job(1)).wrap(0, &words), &causes);
}

#[test]
fn a_limit_on_file_size_raises_no_signal() {
    let program = Program::new(|rank| {
        let _net = rank.net();
        traffic(rank, SENDS);
        ["log", "perfetto"].into_iter().for_each(wait_for_drops);
    });
    let sinks = EverySink::start("fabtrace:error");
    let job = sinks
        .apply(program.job(1))
        .wrap(0, &["prlimit", "--fsize=100000"]);
    let job = job.env("FABTRACE_SINKS", "recorder,perfetto,prometheus,log");
    expect_warnings(
        job,
        &[
            "recorder sink is off",
            "log sink cannot write",
            "Perfetto trace",
        ],
    );
}

/// A job with a user's sink that never returns from its first record.
fn with_a_stuck_sink(program: &Program) -> Job {
    let job = program.job(1);
    let source = repository().join("sinks/dynamic/tests/probe.c");
    let flags = [r#"-DOUT="/dev/null""#, "-DIN_RECORD=for (;;) pause()"];
    c_library(&source, &job.sandbox().path().join("stuck.so"), &flags);
    job.env("FABTRACE_SINKS", "./stuck.so,log,prometheus")
        .env("FABTRACE_LOG_FORMAT", "json")
        .env("FABTRACE_LOG_FILTER", "send_complete")
        .env("FABTRACE_PROMETHEUS_ADDR", "127.0.0.1:0")
}

#[test]
fn a_stuck_sink_costs_counted_drops_and_one_warning_and_spares_the_others() {
    let program = Program::new(|rank| {
        let net = rank.net();
        traffic(rank, SENDS);
        wait_for_drops("stuck");
        std::mem::forget(net);
    });
    // There is room for what the log wants, but not for every event.
    let job = with_a_stuck_sink(&program).env("FABTRACE_QUEUE_SIZE", "128K");
    let job = expect_warnings(job, &["stuck.so sink cannot keep up"]);
    assert_eq!(sends_in_log(&job), SENDS);
}

#[test]
fn a_sink_that_does_not_finish_at_exit_is_left_behind_with_a_warning() {
    let program = Program::new(|rank| {
        std::mem::forget(rank.net());
        traffic(rank, 2);
    });
    let job = expect_warnings(
        with_a_stuck_sink(&program),
        &["stuck.so sink did not finish"],
    );
    assert_eq!(sends_in_log(&job), 2);
}

#[test]
fn scrapers_that_never_read_hold_up_neither_traffic_nor_others_nor_the_exit() {
    let program = Program::new(|rank| {
        let _net = rank.net();
        std::mem::forget([(); 100].map(|()| ask_for_metrics()));
        traffic(rank, SENDS);
        let sent = wait_for("a page", || metric("fabtrace_messages_total", "send"));
        assert_eq!(sent, SENDS as f64);
    });
    let job = program.job(1).env("FABTRACE_SINKS", "prometheus");
    let mut job = job.env("FABTRACE_PROMETHEUS_ADDR", "127.0.0.1:0").start();
    let stderr = job.succeed().remove(0).stderr;
    assert!(stderr.lines().count() <= 1, "{stderr}");
}
