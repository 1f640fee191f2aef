//! The recorder and `fabtrace snapshot`, around real processes that stall, exit and are killed.
#![cfg(feature = "recorder")]

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, process, thread};

use fabtrace_driver::profiler::{Call, Communicator, Direction as Way, Profiler};
use fabtrace_records::{Liveness, Reason, Recording, files_in, survey};
use fabtrace_sink::event::{Direction, Fault, Func, WaitFor};
use rustix::process::{Pid, WaitOptions, waitpid};
use serde_json::{Value, json};
use support::{
    Child, Program, Rank, Running, Sandbox, Signal, irecv, isend, recv_checked, send_filled,
    wait_for, wait_until,
};

const LARGE: usize = 1 << 20;

/// Rank 0 sends rank 1 three messages, and then a large one that rank 1 never receives.
fn hang(rank: &Rank, meanwhile: impl FnOnce()) {
    let net = rank.net();
    if rank.index() == 0 {
        let mut sender = rank.connect(&net, "link");
        (0..3).for_each(|seed| send_filled(&mut sender, 100, seed));
        let buffer = sender.buffer(LARGE).unwrap();
        let _request = isend(&mut sender, buffer.all());
        rank.barrier("hung");
        rank.put("hung", []);
        meanwhile();
    } else {
        let mut receiver = rank.accept(&net, "link");
        (0..3).for_each(|seed| recv_checked(&mut receiver, 100, seed));
        rank.barrier("hung");
        meanwhile();
    }
}

fn until_told(rank: &Rank) {
    rank.get("go");
}

fn entries(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

fn of_rank(job: &Sandbox, rank: i32) -> Option<Recording> {
    let all = survey(&job.run_dir()).unwrap();
    all.into_iter().find(|found| found.process.rank == rank)
}

fn wait_for_state(job: &Sandbox, rank: i32, liveness: Liveness) -> Recording {
    wait_for(liveness.name(), || {
        of_rank(job, rank).filter(|found| found.moment.liveness == liveness)
    })
}

fn wait_for_copy(job: &Sandbox, rank: i32, reason: Reason) -> Recording {
    wait_for(reason.name(), || {
        let copies = job.files("ftrec").into_iter();
        let mut copies = copies.map(|path| Recording::load(&path).unwrap());
        copies.find(|copy| (copy.process.rank, copy.moment.reason) == (rank, reason))
    })
}

fn kill(job: &mut Running, rank: usize) {
    job.rank(rank).signal(Signal::KILL);
    job.rank(rank).finish();
}

#[test]
fn a_healthy_job_leaves_nothing_with_or_without_finalize() {
    let program = Program::new(|rank| {
        let (mut next, mut previous) = rank.ring(&rank.net());
        match rank.index() {
            0 => send_filled(&mut next, LARGE, 1),
            _ => recv_checked(&mut previous, LARGE, 1),
        }
        assert!(!survey(Path::new("run")).unwrap().is_empty());
        rank.barrier("done");
        if rank.index() == 0 {
            process::exit(0);
        }
        until_told(rank);
    });
    let mut job = program.job(2).start();
    job.rank(0).finish().success();
    // Time for rank 1 to notice, which must not count as trouble.
    thread::sleep(Duration::from_millis(200));
    job.put("go", []);
    job.succeed();
    assert_eq!(entries(&job.run_dir()), [] as [PathBuf; 0]);
    assert!(!job.dir().exists());
}

#[test]
fn a_snapshot_shows_running_stopped_and_killed_ranks() {
    let program = Program::new(|rank| hang(rank, || until_told(rank)));
    let mut job = program.job(2).start();
    job.get("hung");
    let snapshot = |job: &Running| {
        let printed = Child::run(&mut job.fabtrace(&["snapshot", "--json"])).success();
        let printed: Value = serde_json::from_str(&printed.stdout).unwrap();
        let files = printed["files"].as_array().unwrap().iter();
        Value::from_iter(files.map(|f| json!([f["rank"], f["state"], f["open_requests"]])))
    };
    job.rank(1).signal(Signal::STOP);
    wait_for_state(&job, 1, Liveness::Stopped);
    assert_eq!(
        snapshot(&job),
        json!([[0, "running", 1], [1, "stopped", 0]])
    );

    kill(&mut job, 0);
    kill(&mut job, 1);
    assert_eq!(snapshot(&job), json!([[0, "dead", 1], [1, "dead", 0]]));
    let sender = wait_for_copy(&job, 0, Reason::Snapshot);
    let (request, conn) = (sender.requests[0], sender.connections[0]);
    assert_eq!((request.direction, request.msg), (Direction::Send, 3));
    assert_eq!(
        (request.waiting, request.bytes),
        (WaitFor::Control, LARGE as u64)
    );
    assert_eq!(
        (conn.open.peer_rank, conn.open.peer_pid),
        (1, job.rank(1).pid())
    );
    assert_eq!((conn.counters.posted, conn.counters.bytes), (4, 300));
    assert_eq!((sender.gaps, job.files("ftrec").len()), (vec![], 2));
    assert!(sender.records.len() >= 8 && !sender.rails.is_empty());
}

#[test]
fn a_snapshot_names_what_it_cannot_read() {
    let sandbox = Sandbox::new();
    let nothing = Child::run(&mut sandbox.fabtrace(&["snapshot"]));
    assert_eq!(nothing.status.code(), Some(2));
    assert!(nothing.stderr.contains("no recorder is in"), "{nothing:?}");
    assert!(!sandbox.dir().exists());

    fs::create_dir(sandbox.run_dir()).unwrap();
    fs::write(sandbox.run_dir().join("a.ftrec"), "hello").unwrap();
    let mut recording = Recording::default();
    recording.process.host = "\x1b[2Jnode".into();
    recording.save(&sandbox.run_dir().join("b.ftrec")).unwrap();
    let some = Child::run(&mut sandbox.fabtrace(&["snapshot", "elsewhere"])).success();
    assert!(
        some.stderr
            .contains("a.ftrec: it is not a fabtrace recorder file")
    );
    assert!(some.stdout.starts_with(r"\u{1b}[2Jnode"), "{some:?}");
    assert_eq!(
        files_in(&sandbox.path().join("elsewhere")).unwrap().len(),
        1
    );
}

#[test]
fn a_stall_and_then_an_error_are_each_copied_and_logged() {
    let program = Program::new(|rank| hang(rank, || until_told(rank)));
    let mut job = program.job(2).env("FABTRACE_STALL_AFTER", "200ms").start();
    job.get("hung");
    let stall = wait_for("the large send's stall", || {
        let copy = wait_for_copy(&job, 0, Reason::Stall);
        copy.requests
            .into_iter()
            .find(|open| open.stalled && open.msg == 3)
    });
    assert_eq!(stall.waiting, WaitFor::Control);

    kill(&mut job, 1);
    let failure = wait_for_copy(&job, 0, Reason::Error);
    assert_eq!(failure.errors[0].event.fault, Fault::PeerDied);
    job.put("go", []);
    let log = job.rank(0).finish().success().stderr;
    for line in ["-stall.ftrec;", "-error.ftrec;"] {
        assert_eq!(log.matches(line).count(), 1, "{log}");
    }
    assert!(wait_for_state(&job, 0, Liveness::Exited).is_troubled());
}

#[test]
fn an_exit_with_work_open_keeps_the_file_and_what_was_open() {
    let program = Program::new(|rank| {
        let plugin = rank.plugin();
        let net = plugin.init(1).unwrap();
        let (name, ranks) = (c"world", 2);
        let world = Communicator {
            id: 9,
            name,
            ranks,
            rank: 0,
        };
        let profiler = Profiler::beside(&plugin, world).unwrap();
        let (func, datatype) = (c"AllReduce", c"ncclFloat32");
        let collective = profiler.collective(Call {
            func,
            seq: 0,
            count: 25,
            datatype,
        });
        let _work = collective.proxy_op(Way::Recv, 1, 1, 100);
        let (_sender, mut receiver) = net.pair(0, support::limit()).unwrap();
        let buffer = receiver.buffer(100).unwrap();
        let _request = irecv(&mut receiver, &[buffer.all()]);
        process::exit(0);
    });
    let job = program.job(1).run();
    for kept in [
        of_rank(&job, 0).unwrap(),
        wait_for_copy(&job, 0, Reason::Exit),
    ] {
        assert_eq!(kept.moment.liveness, Liveness::Exited);
        assert_eq!(kept.requests[0].waiting, WaitFor::Data);
        assert_eq!(kept.operations[0].event.func, Func::AllReduce);
        assert_eq!(kept.communicators[0].open.name.as_str(), "world");
    }
}

#[test]
fn a_rank_that_exits_cleanly_is_remembered_while_its_peer_needs_that() {
    let program = Program::new(|rank| match rank.index() {
        0 => hang(rank, || until_told(rank)),
        _ => hang(rank, || {}),
    });
    let mut job = program.job(2).start();
    job.rank(1).finish().success();
    kill(&mut job, 0);
    let note = of_rank(&job, 1).unwrap();
    assert_eq!(
        (note.moment.liveness, note.is_troubled()),
        (Liveness::Exited, false)
    );
    assert_eq!(note.connections[0].counters.completed, 3);
    let sizes = files_in(&job.run_dir()).unwrap().into_iter();
    assert!(sizes.map(|path| fs::metadata(path).unwrap().len()).min() < Some(4096));
}

#[test]
fn a_forked_child_neither_removes_the_file_nor_hides_a_death() {
    let program = Program::new(|rank| {
        let _net = rank.net();
        let fork = |child: fn() -> !| {
            // SAFETY: the children only sleep or exit.
            match unsafe { libc::fork() } {
                0 => child(),
                pid => pid,
            }
        };
        let brief = fork(|| process::exit(0));
        waitpid(Pid::from_raw(brief), WaitOptions::empty()).unwrap();
        fork(|| {
            // The test ends it by closing its input.
            let _ = rustix::io::read(std::io::stdin(), &mut [0]);
            process::exit(0)
        });
        rank.put("forked", []);
        thread::sleep(support::limit());
    });
    let mut job = program.job(1).start();
    job.get("forked");
    assert_eq!(of_rank(&job, 0).unwrap().moment.liveness, Liveness::Running);
    Child::run(&mut job.fabtrace(&["ctl"])).success();

    let _child_lives = job.rank(0).stdin();
    kill(&mut job, 0);
    wait_for_state(&job, 0, Liveness::Dead);
    wait_until("the socket is pruned", || {
        let ctl = Child::run(&mut job.fabtrace(&["ctl"]));
        ctl.stderr.contains("no rank is running")
    });
    assert_eq!(entries(&job.run_dir()).len(), 1);
}

#[test]
fn no_room_costs_a_warning_and_traffic_runs_on() {
    let program = Program::new(|rank| {
        let (mut sender, mut receiver) = rank.net().pair(0, support::limit()).unwrap();
        send_filled(&mut sender, 100, 1);
        recv_checked(&mut receiver, 100, 1);
        let _ = std::fs::remove_file("run/taken");
        assert_eq!(
            entries(Path::new("run")).len(),
            1,
            "only the control socket is there"
        );
    });
    let check = |wrapper: &[&str], cause: &str| {
        let log = program
            .job(1)
            .wrap(0, wrapper)
            .start()
            .succeed()
            .remove(0)
            .stderr;
        assert_eq!(log.matches("the recorder sink is off").count(), 1, "{log}");
        assert!(
            log.contains(cause) && log.contains("FABTRACE_RECORDER_SIZE"),
            "{log}"
        );
    };
    check(
        &["sh", "-c", r#"ulimit -f 2048 && exec "$@""#, "sh"],
        "ulimit -f",
    );

    let small = r#"mkdir run && mount -t tmpfs -o size=4m none run &&
        fallocate --length 4M run/taken && exec "$@""#;
    let wrapper = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        small,
        "sh",
    ];
    let sandbox = Sandbox::new();
    let probe = Child::run(sandbox.command(wrapper[0]).args(&wrapper[1..]).arg("true"));
    match probe.status.success() {
        true => check(&wrapper, "No space left"),
        false => support::skip("this user cannot mount a small file system"),
    }
}
