//! Real sessions of a private daemon, read with babeltrace2.
//!
//! lttng-ust reads the environment when it loads, so the traced half of each test runs in a process
//! of its own. Wherever that calls `pause`, the test's half takes its turn.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;
use std::{env, fs, process, thread};

use fabtrace_dispatch::{Context, Emitter};
use fabtrace_sink::event::{
    ConnClose, ConnOpen, Outcome, RailLost, RailRestored, RailReweighted, SendComplete, SendStart,
};
use fabtrace_sink::{Kind, Value};
use fabtrace_testkit::lttng::{Daemon, Traced};
use fabtrace_testkit::{context, own_process, run, sample, soon};

const EVERYTHING: &[&str] = &["fabtrace:*"];

fn start() -> (Context, Emitter) {
    let context = context(&[]);
    let hub = &context.hub;
    hub.attach("lttng", fabtrace_lttng::start(&context).unwrap());
    let emitter = Emitter::new(hub);
    (context, emitter)
}

fn send(emitter: &mut Emitter, msg: u64) {
    emitter.emit(|| SendStart {
        msg,
        ..SendStart::default()
    });
}

fn pause() {
    eprintln!("paused");
    io::stdin().read_line(&mut String::new()).unwrap();
}

struct Job(Child, BufReader<ChildStderr>);

impl Job {
    fn spawn(mut command: Command, daemon: &Daemon) -> Self {
        command.envs(daemon.variables()).stdout(Stdio::null());
        let mut child = command
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        Self(child, stderr)
    }

    fn while_paused(&mut self, act: impl FnOnce()) {
        let mut line = String::new();
        self.1.read_line(&mut line).unwrap();
        assert_eq!(line, "paused\n");
        act();
        writeln!(self.0.stdin.as_ref().unwrap()).unwrap();
    }

    fn finish(mut self) {
        let stderr = io::read_to_string(self.1).unwrap();
        assert!(self.0.wait().unwrap().success(), "{stderr}");
    }
}

/// Each event's name, with its message or connection if it has one.
fn outline(trace: &[Traced]) -> String {
    let one = |event: &Traced| match event.fields.get("msg").or(event.fields.get("conn")) {
        Some(id) => format!("{} {id}", event.name),
        None => event.name.clone(),
    };
    Vec::from_iter(trace.iter().map(one)).join(", ")
}

#[test]
fn every_event_is_a_tracepoint_with_typed_fields_that_filters_can_use() {
    let Some(mut command) = own_process() else {
        let (_context, mut emitter) = start();
        emitter.set_time(77);
        Kind::ALL
            .iter()
            .for_each(|&kind| emitter.emit_any(sample(kind)));
        let sends = || {
            for (msg, bytes, outcome) in [
                (1, 9, Outcome::Ok),
                (2, 900, Outcome::Ok),
                (3, 900, Outcome::Failed),
            ] {
                emitter.emit(|| SendComplete {
                    msg,
                    bytes,
                    outcome,
                    ..SendComplete::default()
                });
            }
        };
        return assert_eq!(allocation_counter::measure(sends).count_total, 0);
    };
    let daemon = Daemon::start();
    daemon.record("all", EVERYTHING);
    let filter = r#"bytes > 100 && outcome == "ok""#;
    daemon.record("some", &["fabtrace:send_*", "--filter", filter]);
    run(command.envs(daemon.variables()));

    assert_eq!(outline(&daemon.read("some")), "send_complete 2");
    let trace = daemon.read("all");
    assert_eq!(trace.len(), 1 + Kind::ALL.len() + 3);
    assert_eq!(trace[0].fields["pid"], trace[0].fields["vpid"]);
    for (event, &kind) in trace[1..].iter().zip(Kind::ALL) {
        assert_eq!(
            (&*event.name, event.number("time_ns")),
            (kind.info().name, 77)
        );
        sample(kind).visit(|name, value| {
            let value = match value {
                Value::Unsigned(number) => number.to_string(),
                Value::Signed(number) => number.to_string(),
                Value::Flag(flag) => u8::from(flag).to_string(),
                Value::Text(text) => format!("{text:?}"),
            };
            assert_eq!(event.fields[name], value, "{name} in {event:?}");
        });
    }
}

#[test]
fn a_session_started_mid_job_learns_the_identity_that_still_holds() {
    let Some(command) = own_process() else {
        let (context, mut emitter) = start();
        for conn in [1, 2] {
            emitter.retain(
                conn,
                ConnOpen {
                    conn,
                    ..ConnOpen::default()
                },
            );
        }
        emitter.release(1);
        emitter.emit(|| ConnClose {
            conn: 1,
            ..ConnClose::default()
        });
        send(&mut emitter, 10);
        pause();
        send(&mut emitter, 11);
        context.hub.detach("lttng", soon());
        send(&mut emitter, 12);
        context
            .hub
            .attach("lttng", fabtrace_lttng::start(&context).unwrap());
        return send(&mut emitter, 13);
    };
    let daemon = Daemon::start();
    let mut job = Job::spawn(command, &daemon);
    job.while_paused(|| daemon.record("late", EVERYTHING));
    job.finish();
    assert_eq!(
        outline(&daemon.read("late")),
        "process, conn_open 2, send_start 11, process, conn_open 2, send_start 13"
    );
}

#[test]
fn a_session_started_mid_job_learns_which_rails_are_still_lost_or_reweighted() {
    let Some(command) = own_process() else {
        let (_context, mut emitter) = start();
        for link in [1, 2] {
            emitter.emit(|| RailLost {
                link,
                ..RailLost::default()
            });
        }
        emitter.emit(|| RailRestored {
            link: 1,
            ..RailRestored::default()
        });
        for (link, share_permille) in [(3, 90), (4, 90), (3, 0)] {
            emitter.emit(|| RailReweighted {
                link,
                share_permille,
                ..RailReweighted::default()
            });
        }
        return pause();
    };
    let daemon = Daemon::start();
    let mut job = Job::spawn(command, &daemon);
    job.while_paused(|| daemon.record("late", &["fabtrace:rail_*"]));
    job.finish();
    let trace = daemon.read("late");
    let told = Vec::from_iter(trace.iter().map(|it| (&*it.name, it.number("link"))));
    assert_eq!(told, [("rail_lost", 2), ("rail_reweighted", 4)]);
}

fn sockets() -> HashSet<PathBuf> {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap();
    let targets = descriptors.filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
    targets
        .filter(|target| target.to_string_lossy().starts_with("socket:"))
        .collect()
}

fn fork_while_tracing() {
    let inherited = sockets();
    let (_context, mut emitter) = start();
    let to_daemon = &sockets() - &inherited;
    // A preloaded lttng-ust made its sockets before any of this ran.
    assert_eq!(
        to_daemon.is_empty(),
        !env::var("LD_PRELOAD").unwrap().is_empty()
    );
    for msg in 0..5 {
        send(&mut emitter, msg);
        // SAFETY: the child only allocates, which glibc allows, and exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            process::exit(if sockets().is_disjoint(&to_daemon) {
                7
            } else {
                1
            });
        }
        let mut status = 0;
        // SAFETY: the child is ours, and `status` is writable.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 7 << 8);
    }
}

#[test]
fn forked_children_exit_and_leave_the_trace_and_the_sockets_to_their_parent() {
    let Some(mut command) = own_process() else {
        return fork_while_tracing();
    };
    let daemon = Daemon::start();
    command.envs(daemon.variables());
    for (session, preload) in [("plain", ""), ("wrapped", "liblttng-ust-fork.so.1")] {
        daemon.record(session, EVERYTHING);
        assert_eq!(run(command.env("LD_PRELOAD", preload)).stderr, "");
        assert_eq!(
            outline(&daemon.read(session)),
            "process, send_start 0, send_start 1, send_start 2, send_start 3, send_start 4"
        );
    }
}

#[test]
fn exit_while_another_thread_traces_keeps_the_status() {
    let Some(mut command) = own_process() else {
        let (_context, mut emitter) = start();
        thread::spawn(move || (0..10_000_000).for_each(|msg| send(&mut emitter, msg)));
        thread::sleep(Duration::from_millis(5));
        process::exit(3);
    };
    let daemon = Daemon::start();
    daemon.record("exit", EVERYTHING);
    for _ in 0..5 {
        let status = command.envs(daemon.variables()).output().unwrap().status;
        assert_eq!(status.code(), Some(3));
    }
}

#[test]
fn with_no_daemon_it_starts_and_leaves_signals_and_environment_alone() {
    if let Some(mut command) = own_process() {
        assert_eq!(run(command.env("LTTNG_HOME", "/nonexistent")).stderr, "");
        return;
    }
    let state = || {
        let status = fs::read_to_string("/proc/thread-self/status").unwrap();
        let masks = ["SigBlk", "SigIgn", "SigCgt"];
        let masks = status
            .lines()
            .filter(|line| masks.iter().any(|m| line.starts_with(m)));
        (String::from_iter(masks), Vec::from_iter(env::vars_os()))
    };
    let has_ust = || {
        fs::read_to_string("/proc/self/maps")
            .unwrap()
            .contains("liblttng-ust")
    };
    let before = state();
    assert!(!has_ust());
    send(&mut start().1, 0);
    assert!(has_ust());
    assert_eq!(state(), before);
}
