//! `fabtrace ctl` against real ranks.
#![cfg(all(feature = "log", feature = "recorder"))]

use std::fs;

use fabtrace_records::survey;
use support::{
    Child, Finished, Program, Rank, Running, Sandbox, recv_checked, send_filled, wait_until,
};

/// Sends one message at each step that the test names, of 100, 200 and 300 bytes.
fn three_steps(rank: &Rank) {
    let (mut next, mut previous) = rank.ring(&rank.net());
    for step in 1..=3 {
        rank.barrier(&format!("before {step}"));
        rank.get(&format!("step {step}"));
        match rank.index() {
            0 => send_filled(&mut next, 100 * step, 1),
            _ => recv_checked(&mut previous, 100 * step, 1),
        }
    }
    rank.barrier("before 4");
}

fn reach(job: &mut Running, step: usize) {
    job.put(&format!("step {}", step - 1), []);
    for rank in 0..2 {
        job.get(&format!("before {step}.{rank}"));
    }
}

fn ctl(job: &Sandbox, arguments: &str) -> Finished {
    Child::run(job.fabtrace(&["ctl"]).args(arguments.split_whitespace()))
}

/// What each line says after the rank and pid.
fn sinks(printed: Finished) -> Vec<String> {
    let stdout = printed.success().stdout;
    let lines = stdout.lines().map(|line| line.split_once(": ").unwrap().1);
    lines.map(str::to_owned).collect()
}

#[test]
fn a_sink_sees_only_the_chosen_rank_and_only_while_it_is_on() {
    let program = Program::new(three_steps);
    let mut job = program.job(2).env("FABTRACE_SINKS", "none").start();
    reach(&mut job, 2);
    assert_eq!(sinks(ctl(&job, "")), ["none", "none"]);
    assert_eq!(
        sinks(ctl(&job, "on LOG,recorder, --rank 0")),
        ["log, recorder"]
    );

    reach(&mut job, 3);
    let [recording] = survey(&job.run_dir()).unwrap().try_into().unwrap();
    assert_eq!(recording.connections.len(), 2);
    assert_eq!(recording.totals[0].counters.bytes, 200);
    assert_eq!(sinks(ctl(&job, "off log recorder")), ["none", "none"]);

    job.put("step 3", []);
    job.succeed();
    let [log] = job.files("log").try_into().unwrap();
    let log = fs::read_to_string(log).unwrap();
    let sends = Vec::from_iter(log.lines().filter(|line| line.contains(" send_start:")));
    assert!(
        matches!(sends[..], [only] if only.contains("bytes=200")),
        "{log}"
    );
    assert_eq!(fs::read_dir(job.run_dir()).unwrap().count(), 0);
}

#[test]
fn a_switch_for_a_time_ends_after_the_command_has_gone() {
    let program = Program::new(three_steps);
    let mut job = program.job(2).env("FABTRACE_SINKS", "recorder").start();
    reach(&mut job, 1);
    let pid = job.rank(1).pid();
    let printed = ctl(&job, &format!("on log --for 300ms --pid {pid} --json")).success();
    let printed: serde_json::Value = serde_json::from_str(&printed.stdout).unwrap();
    let process = &printed["processes"][0];
    assert_eq!(
        (&process["rank"], &process["pid"]),
        (&1.into(), &pid.into())
    );
    assert_eq!(process["sinks"][1]["name"], "log");
    assert!(process["sinks"][1]["seconds_left"].as_f64().unwrap() <= 0.3);
    wait_until("the sink is off", || {
        sinks(ctl(&job, "list")) == ["recorder"; 2]
    });
    assert_eq!(job.files("log").len(), 1);
}

#[test]
fn mistakes_are_named() {
    let program = Program::new(three_steps);
    let mut job = program.job(2).start();
    reach(&mut job, 1);
    for (arguments, status, message) in [
        ("on perfeto", 1, "did you mean perfetto?"),
        ("on log --rank 7", 2, "no such rank is running"),
        ("on log --for soon", 2, "such as 5s"),
        ("on ,", 2, "name a sink"),
    ] {
        let printed = ctl(&job, arguments);
        assert_eq!(printed.status.code(), Some(status), "{printed:?}");
        assert!(printed.stderr.contains(message), "{printed:?}");
    }
}

#[test]
fn ranks_in_pid_namespaces_of_their_own_answer_a_command_outside() {
    let apart = [
        "unshare",
        "--map-root-user",
        "--pid",
        "--kill-child",
        "--mount-proc",
    ];
    let mut job = (Program::new(three_steps)
        .job(2)
        .env("FABTRACE_SINKS", "none"))
    .wrap(0, &apart)
    .wrap(1, &apart)
    .start();
    reach(&mut job, 1);
    assert_eq!(sinks(ctl(&job, "on recorder --rank 0-1")), ["recorder"; 2]);
}
