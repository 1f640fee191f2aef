//! What an agent makes of the files in a run folder.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;

use fabtrace_records::{Liveness, Recording};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use serde_json::Value;
use support::{Child, Sandbox, Signal, wait_until};

use crate::rig::{Agent, leave_records};
use crate::trainer::{self, order};

#[test]
fn no_link_is_followed_and_a_bad_file_costs_only_itself() {
    let sandbox = Sandbox::new();
    leave_records(&sandbox);
    let at = |name: &str| sandbox.run_dir().join(format!("{name}.ftrec"));
    let mut secret = Recording::default();
    secret.moment.liveness = Liveness::Dead;
    for name in ["soft", "hard"] {
        secret.process.process += 1;
        secret.save(&sandbox.path().join(name)).unwrap();
    }
    symlink(sandbox.path().join("soft"), at("soft")).unwrap();
    fs::hard_link(sandbox.path().join("hard"), at("hard")).unwrap();
    mknodat(CWD, at("pipe"), FileType::Fifo, Mode::RUSR, 0).unwrap();
    fs::create_dir(at("folder")).unwrap();
    fs::write(at("text"), "no record").unwrap();
    fs::write(at("cut"), &fs::read(at("0")).unwrap()[..30]).unwrap();
    fs::copy(at("0"), at("vast")).unwrap();
    fs::File::options()
        .write(true)
        .open(at("vast"))
        .unwrap()
        .set_len(1 << 36)
        .unwrap();
    let listing = || Vec::from_iter(fabtrace_records::files_in(&sandbox.run_dir()).unwrap());
    let before = listing();

    let mut agent = Agent::start(&sandbox, &[]);
    wait_until("the sound files", || agent.ranks().len() >= 4);
    wait_until("a line on each other", || {
        agent.process.stderr().matches("passed over").count() == 7
    });
    assert_eq!(agent.ranks().len(), 4);
    assert!(
        agent
            .ask(&sandbox, &["diagnose"])
            .stdout
            .starts_with("Rank 2 ")
    );
    assert_eq!(listing(), before);

    // It keeps what it has read, as when a pod's volume is removed.
    std::thread::sleep(std::time::Duration::from_secs(2));
    agent.ranks();
    fs::remove_dir_all(sandbox.run_dir()).unwrap();
    assert!(
        agent
            .ask(&sandbox, &["diagnose"])
            .stdout
            .starts_with("Rank 2 ")
    );
    agent.process.signal(Signal::TERM);
    agent.process.finish().success();
}

#[test]
fn a_clean_exit_a_lost_file_and_a_recorder_that_is_switched_off_are_no_deaths() {
    let mut job = trainer::job(&trainer::program(), "7", 3).start();
    trainer::warm_up(&mut job);
    let agent = Agent::start(&job, &[]);
    let become_ = |states: &[&str]| {
        wait_until("the states", || {
            let ranks = agent.ranks();
            assert!(
                ranks.iter().all(|rank| rank["state"] != "dead"),
                "{ranks:?}"
            );
            std::thread::sleep(std::time::Duration::from_millis(100));
            ranks.iter().map(|rank| &rank["state"]).eq(states)
        });
    };
    become_(&["running"; 3]);
    for file in fabtrace_records::files_in(&job.run_dir()).unwrap() {
        fs::remove_file(file).unwrap();
    }
    std::thread::sleep(std::time::Duration::from_secs(1));
    become_(&["running"; 3]);
    Child::run(&mut job.fabtrace(&["ctl", "off", "recorder", "--rank", "1-2"])).success();
    become_(&["running"]);
    Child::run(&mut job.fabtrace(&["ctl", "on", "recorder"])).success();
    become_(&["running"; 3]);
    order(&job, 0, "leave");
    job.succeed();
    become_(&["exited"; 3]);
}

#[test]
fn jobs_are_shown_and_chosen_by_their_ids() {
    let (program, shared) = (trainer::program(), Sandbox::new());
    let long = "a-name-that-is-longer-than-the-forty-seven-bytes-on-record";
    let _jobs = ["7", long].map(|id| {
        let mut job = trainer::job(&program, id, 2)
            .env("FABTRACE_RUN_DIR", shared.run_dir())
            .start();
        trainer::warm_up(&mut job);
        job
    });
    let agent = Agent::start(&shared, &[]);
    let run = |words: &[&str]| Child::run(&mut shared.fabtrace(words));
    let json =
        |done: support::Finished| serde_json::from_str::<Value>(&done.stdout).expect(&done.stderr);
    let ids = |all: &Value| {
        Vec::from_iter(
            all.as_array()
                .unwrap()
                .iter()
                .map(|it| it["job_id"].clone()),
        )
    };
    run(&["snapshot", "out/a/b"]).success();
    for id in ["7", long] {
        let (flag, recorded) = (format!("--job-id={id}"), &id[..id.len().min(47)]);
        let top = ["top", "--json", "--interval=10ms", &flag];
        assert_eq!(ids(&json(run(&top))["ranks"]), [recorded; 2]);
        assert_eq!(ids(&json(agent.ask(&shared, &top))["ranks"]), [recorded; 2]);
        assert_eq!(
            ids(&json(run(&["ctl", "--json", &flag]))["processes"]),
            [recorded; 2]
        );
        assert_eq!(
            ids(&json(run(&["export", "out/a/b", "-o", "t", "--json", &flag]))["processes"]),
            [recorded; 2]
        );
        assert_eq!(
            json(run(&["diagnose", "out", "--json", &flag]))["job"],
            recorded
        );
        assert_eq!(
            json(agent.ask(&shared, &["diagnose", "--json", &flag]))["job"],
            recorded
        );
    }
    // `--job` is still a place in the order of starting.
    assert_eq!(
        json(run(&["diagnose", "out", "--json", "--job=2"]))["job"],
        "7"
    );
    assert_eq!(
        json(agent.ask(&shared, &["diagnose", "--json", "--job=2"]))["job"],
        "7"
    );
    assert!(run(&["top", "--interval=10ms"]).stdout.contains("\nJOB "));
    assert!(run(&["ctl"]).stdout.contains("job 7, rank 1 (pid "));
    for done in [
        run(&["diagnose", "out", "--job-id=8"]),
        run(&["export", "out/a/b", "-o", "t", "--job-id=8"]),
        agent.ask(&shared, &["diagnose", "--job-id=8"]),
    ] {
        assert!(
            done.stderr
                .contains("no job has the id '8'; on record: 7 and a-name"),
            "{done:?}"
        );
    }
}

#[test]
fn a_launch_with_an_agent_serves_its_ranks_and_gives_no_verdict_on_part_of_a_job() {
    let (program, sandbox) = (trainer::program(), Sandbox::new());
    let run = [
        &support::command().display().to_string(),
        "run",
        "--agent",
        "--listen=127.0.0.1:0",
        "--",
    ]
    .map(str::to_owned);
    let mut job = trainer::job(&program, "7", 2).wrap(0, &run).start();
    trainer::warm_up(&mut job);
    let log = job.rank(0).stderr();
    let address = log
        .split_once("listens on ")
        .unwrap()
        .1
        .lines()
        .next()
        .unwrap()
        .to_owned();
    let ask = || Child::run(&mut sandbox.fabtrace(&["diagnose", "--agents", &address])).stdout;
    assert!(ask().starts_with("Healthy"));
    order(&job, 0, "die");
    wait_until("the launch to stay", || {
        job.rank(0).stderr().contains("the agent stays")
    });
    wait_until("the verdict", || ask().starts_with("Rank 0 "));
    // A signal cuts the stay short, and the status is still the job's.
    job.rank(0).signal(Signal::TERM);
    let done = job.rank(0).finish();
    assert_eq!(done.status.signal(), Some(Signal::KILL.as_raw()));
    assert!(
        done.stderr
            .contains("the records of 1 of the job's 2 ranks, which give no verdict"),
        "{done:?}"
    );
}

#[test]
fn a_rank_that_gives_its_file_up_and_exits_between_two_looks_has_not_died() {
    let mut job = trainer::job(&trainer::program(), "7", 2).start();
    trainer::warm_up(&mut job);
    let mut agent = Agent::start(&job, &[]);
    wait_until("the ranks", || agent.ranks().len() == 2);
    agent.process.signal(Signal::STOP);
    Child::run(&mut job.fabtrace(&["ctl", "off", "recorder"])).success();
    order(&job, 0, "leave");
    job.succeed();
    agent.process.signal(Signal::CONT);
    wait_until("the agent to forget them", || agent.ranks().is_empty());
}
