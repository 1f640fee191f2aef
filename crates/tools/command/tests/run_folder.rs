//! The run folder as hosts really treat it: small, nearly full, emptied and cut.
#![cfg(feature = "recorder")]

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use fabtrace_driver::profiler::{Call, Communicator, Direction, Profiler};
use fabtrace_records::{Liveness, Recording, files_in, survey};
use serde_json::{Value, json};
use support::{
    Child, Finished, Program, Rank, Running, Sandbox, Signal, done, irecv, isend, limit,
    recv_checked, send_filled, wait_for, wait_until,
};

const MIB: u64 = 1 << 20;
const RUN_DIR: &str = "/dev/shm/fabtrace-0";
/// The rank that skips a collective.
const CULPRIT: usize = 1;

/// A `/dev/shm` and an IPC namespace of its own, as in Docker. It lasts as long as its holder.
struct Container {
    holder: Child,
    /// Where its commands start.
    sandbox: Sandbox,
}

impl Container {
    fn new(shm: &str) -> Option<Self> {
        let sandbox = Sandbox::new();
        let unshare = |then: &str| {
            let script = format!("mount -t tmpfs -o size={shm} none /dev/shm && {then}");
            let mut unshare = sandbox.command("unshare");
            unshare.args(["--map-root-user", "--mount", "--ipc", "sh", "-c", &script]);
            unshare
        };
        if !Child::run(&mut unshare("true")).status.success() {
            support::skip("this user may not make namespaces");
            return None;
        }
        let holder = Child::spawn(&mut unshare("echo inside && exec cat"));
        wait_until("the container", || !holder.stdout().is_empty());
        Some(Self { holder, sandbox })
    }

    /// The words that start a command inside, with the default run folder.
    fn entering(&self) -> Vec<String> {
        let target = format!("--target={}", self.holder.pid());
        let chdir = format!("--chdir={}", self.sandbox.path().display());
        let words = "nsenter --user --mount --ipc --preserve-credentials".split(' ');
        let env = ["env", "--unset=FABTRACE_RUN_DIR"];
        let words = words.chain([&*target]).chain(env).chain([&*chdir]);
        words.map(str::to_owned).collect()
    }

    fn command(&self) -> Command {
        let words = self.entering();
        let mut command = self.sandbox.command(&words[0]);
        command.args(&words[1..]);
        command
    }

    fn shell(&self, script: &str) -> String {
        let mut shell = self.command();
        Child::run(shell.args(["sh", "-ec", script]))
            .success()
            .stdout
    }

    fn fabtrace(&self, arguments: &[&str]) -> Finished {
        Child::run(self.command().arg(support::command()).args(arguments))
    }

    /// Starts the ranks together, and waits until each has said that it is "ready".
    fn start(&self, program: &Program, ranks: usize, variables: &[(&str, &str)]) -> Running {
        let job = (0..ranks).fold(program.job(ranks), |job, rank| {
            job.wrap(rank, &self.entering())
        });
        let job = variables
            .iter()
            .fold(job, |job, (name, value)| job.env(name, value));
        let mut job = job.start();
        (0..ranks).for_each(|rank| _ = job.get(&format!("ready.{rank}")));
        job
    }

    /// A path inside, as this test sees it. From here the container's areas are out of reach.
    fn path(&self, inside: &str) -> PathBuf {
        format!("/proc/{}/root{inside}", self.holder.pid()).into()
    }

    fn shm_used(&self) -> u64 {
        let shm = rustix::fs::statvfs(self.path("/dev/shm")).unwrap();
        (shm.f_blocks - shm.f_bfree) * shm.f_frsize
    }

    fn areas(&self) -> usize {
        self.shell("cat /proc/sysvipc/shm").lines().count() - 1
    }

    /// The records as the files alone hold them.
    fn copies(&self) -> Vec<Recording> {
        survey(&self.path(RUN_DIR)).unwrap()
    }

    /// Waits until the files alone show that this many ranks have waited for long enough to hang.
    fn wait_for_hang(&self, ranks: usize) {
        wait_until("the hang", || have_waited(&self.copies()) == ranks);
    }

    /// The kind and the rank of each finding.
    fn findings(&self) -> Value {
        findings(&self.fabtrace(&["diagnose", "--json"]))
    }

    /// What `snapshot` finds, by rank.
    fn snapshot(&self) -> Vec<Recording> {
        let printed = self.fabtrace(&["snapshot", "saved", "--json"]).success();
        let printed: Value = serde_json::from_str(&printed.stdout).unwrap();
        let paths = printed["files"].as_array().unwrap().iter();
        let paths = paths.map(|file| self.sandbox.path().join(file["path"].as_str().unwrap()));
        paths.map(|path| Recording::load(&path).unwrap()).collect()
    }

    /// Waits until `ctl` reaches this many ranks, and each has a file.
    fn wait_for_return(&self, ranks: usize) {
        wait_until("the files", || self.copies().len() == ranks);
        wait_until("the sockets", || {
            self.fabtrace(&["ctl"]).stdout.lines().count() == ranks
        });
    }
}

fn findings(diagnosis: &Finished) -> Value {
    let report: Value = serde_json::from_str(&diagnosis.stdout).expect(&diagnosis.stderr);
    let findings = report["findings"].as_array().unwrap().iter();
    Value::from_iter(findings.map(|it| json!([it["kind"], it["culprit"]["rank"]])))
}

/// How many ranks have hung by their last heartbeat, which is where a kill ends their record.
fn have_waited(records: &[Recording]) -> usize {
    let has_waited = |record: &&Recording| {
        let mut posted = record.latest.iter().map(|op| op.time_ns);
        record.moment.liveness == Liveness::Running
            && posted.any(|ns| record.moment.heartbeat_ns > ns + 1_500_000_000)
    };
    records.iter().filter(has_waited).count()
}

fn culprit_never_posted() -> Value {
    json!([["never_posted", CULPRIT]])
}

/// Every rank completes one all-reduce, and all but the culprit wait in a second. If told to, they
/// post many more.
fn hang(rank: &Rank) {
    let plugin = rank.plugin();
    let world = Communicator {
        id: 9,
        name: c"world",
        ranks: rank.count() as _,
        rank: rank.index() as _,
    };
    let profiler = Profiler::beside(&plugin, world).unwrap();
    let (func, datatype) = (c"AllReduce", c"ncclFloat32");
    let post = |seq| {
        let collective = profiler.collective(Call {
            func,
            seq,
            count: 25,
            datatype,
        });
        let peer = (rank.index() + 1) % rank.count();
        collective.proxy_op(Direction::Recv, peer as _, 1, 100)
    };
    rank.barrier("begun");
    drop(post(0));
    let _open = (rank.index() != CULPRIT).then(|| post(1));
    rank.barrier("ready");
    rank.get("more");
    let _more = Vec::from_iter((2..200).map(post));
    rank.get("never");
}

/// Sends itself messages with no pause until told to stop, and then says how many.
fn chatter(rank: &Rank) {
    let (mut sender, mut receiver) = rank.net().pair(0, limit()).unwrap();
    let (out, into) = (sender.buffer(8).unwrap(), receiver.buffer(8).unwrap());
    rank.barrier("ready");
    let mut messages = 0_u64;
    while messages == 0 || rank.peek("stop").is_none() {
        let receive = irecv(&mut receiver, &[into.all()]);
        done(isend(&mut sender, out.all()));
        done(receive);
        messages += 1;
    }
    rank.put("messages", messages.to_le_bytes());
    rank.get("never");
}

/// Kills every rank, and returns what each has logged.
fn kill(job: &mut Running, ranks: usize) -> Vec<String> {
    (0..ranks).for_each(|rank| job.rank(rank).signal(Signal::KILL));
    Vec::from_iter((0..ranks).map(|rank| job.rank(rank).finish().stderr))
}

fn wait_for_warning(job: &mut Running, rank: usize, words: &str) {
    wait_until(words, || job.rank(rank).stderr().contains(words));
}

#[track_caller]
fn assert_each_said_once(logs: &[String], words: &str) {
    for log in logs {
        assert_eq!(log.matches(words).count(), 1, "{log}");
    }
}

#[test]
fn sixteen_ranks_leave_a_small_shm_to_the_job_and_are_diagnosed_after_a_kill() {
    let program = Program::new(hang);
    let Some(docker) = Container::new("64m") else {
        return;
    };
    let mut job = docker.start(&program, 16, &[]);
    assert!(docker.shm_used() < 4 * MIB, "{}", docker.shm_used());
    docker.wait_for_hang(16);
    assert_each_said_once(&kill(&mut job, 16), "has little room");
    assert!(docker.shm_used() < 4 * MIB, "{}", docker.shm_used());

    assert_eq!(docker.findings(), culprit_never_posted());
    let is_whole = |rank: &&Recording| rank.gaps.is_empty() && !rank.records.is_empty();
    assert_eq!(docker.snapshot().iter().filter(is_whole).count(), 16);
    let mut from_outside = docker.sandbox.fabtrace(&["diagnose", "--json"]);
    let from_outside = Child::run(from_outside.arg(docker.path(RUN_DIR)));
    assert_eq!(findings(&from_outside), culprit_never_posted());
}

#[test]
fn restarts_with_a_large_recorder_pile_up_neither_files_nor_areas() {
    let program = Program::new(hang);
    let Some(docker) = Container::new("64m") else {
        return;
    };
    for _ in 0..6 {
        let mut job = docker.start(&program, 8, &[("FABTRACE_RECORDER_SIZE", "16MiB")]);
        kill(&mut job, 8);
        assert!(docker.shm_used() < 8 * MIB, "{}", docker.shm_used());
    }
    // The last job, and the 32 processes before it.
    assert_eq!((docker.copies().len(), docker.areas()), (40, 40));

    docker.shell(&format!("rm -r {RUN_DIR}"));
    let _job = docker.start(&program, 1, &[]);
    assert_eq!(docker.areas(), 1);
}

#[test]
fn a_nearly_full_shm_costs_a_page_a_rank_and_nothing_of_the_record() {
    let program = Program::new(hang);
    let Some(docker) = Container::new("64m") else {
        return;
    };
    docker.shell("fallocate --length 63M /dev/shm/nccl");
    let mut job = docker.start(&program, 8, &[]);
    assert_eq!(
        docker.shm_used(),
        63 * MIB + 8 * rustix::param::page_size() as u64
    );
    wait_until("the hang", || have_waited(&docker.snapshot()) == 8);
    assert_eq!(docker.findings(), culprit_never_posted());
    assert_each_said_once(&kill(&mut job, 8), "has no room for a copy");
    assert_eq!(docker.findings(), culprit_never_posted());

    let file = &files_in(&docker.path(RUN_DIR)).unwrap()[0];
    let from_outside = Recording::load(file).unwrap_err().to_string();
    assert!(
        from_outside.contains("in the job's container"),
        "{from_outside}"
    );
}

#[test]
fn a_copy_that_cannot_grow_gives_its_room_back_and_the_record_stays_whole() {
    let program = Program::new(hang);
    let Some(docker) = Container::new("64m") else {
        return;
    };
    let mut job = docker.start(&program, 1, &[]);
    docker.wait_for_hang(1);
    docker.shell("cat /dev/zero > /dev/shm/nccl || true");
    job.put("more", []);
    wait_until("room", || docker.shm_used() < 64 * MIB);
    wait_until("all operations", || {
        docker.snapshot()[0].operations.len() == 199
    });
    assert_each_said_once(&kill(&mut job, 1), "has no room for a copy");
    assert_eq!(docker.copies(), []);
}

#[test]
fn a_full_shm_costs_a_warning_and_a_clean_exit_leaves_no_area() {
    let program = Program::new(|rank| {
        let (mut sender, mut receiver) = rank.net().pair(0, limit()).unwrap();
        send_filled(&mut sender, 100, 1);
        recv_checked(&mut receiver, 100, 1);
        rank.barrier("ready");
    });
    let Some(docker) = Container::new("1g") else {
        return;
    };
    assert_eq!(docker.start(&program, 1, &[]).succeed()[0].stderr, "");
    assert_eq!((docker.shm_used(), docker.areas()), (0, 0));

    let Some(docker) = Container::new("1m") else {
        return;
    };
    docker.shell("fallocate --length 1M /dev/shm/nccl");
    let log = docker.start(&program, 1, &[]).succeed().remove(0).stderr;
    assert_each_said_once(&[log], "the recorder sink is off");
    assert_eq!(docker.areas(), 0);
}

#[test]
fn a_hang_is_diagnosed_after_logind_has_removed_files_folder_and_areas() {
    let program = Program::new(hang);
    let Some(host) = Container::new("1g") else {
        return;
    };
    let mut job = host.start(&program, 3, &[]);
    for script in [
        format!("rm {RUN_DIR}/*.ftrec {RUN_DIR}/*.sock"),
        format!("mv {RUN_DIR} /dev/shm/aside"),
        // A rank may put a file back before `rm` gets to the folder.
        format!("ipcrm --all=shm; until rm -r {RUN_DIR}; do :; done"),
    ] {
        host.shell(&script);
        host.wait_for_return(3);
    }
    assert_eq!(host.shell("ls /dev/shm/aside"), "");
    host.wait_for_hang(3);
    (0..3).for_each(|rank| wait_for_warning(&mut job, rank, "was refused or removed"));
    assert_each_said_once(&kill(&mut job, 3), "and is back");
    assert_eq!(host.areas(), 0);
    assert_eq!(host.findings(), culprit_never_posted());
}

#[test]
fn a_folder_that_cannot_be_made_again_costs_one_warning_each_until_it_can() {
    let program = Program::new(hang);
    let Some(host) = Container::new("1g") else {
        return;
    };
    let mut job = host.start(&program, 1, &[]);
    host.shell("mount -t tmpfs -o ro none /dev/shm");
    let warnings = [
        "is gone, and cannot be made again",
        "the control socket is gone",
    ];
    for words in warnings {
        wait_for_warning(&mut job, 0, words);
    }
    host.shell("mount -t tmpfs none /dev/shm");
    host.wait_for_return(1);
    let logs = kill(&mut job, 1);
    for words in warnings {
        assert_each_said_once(&logs, words);
    }
}

#[test]
fn a_busy_rank_and_its_readers_survive_truncation_and_no_message_is_lost() {
    let program = Program::new(chatter);
    let Some(host) = Container::new("1g") else {
        return;
    };
    let mut job = host.start(&program, 1, &[]);
    let [file] = files_in(&host.path(RUN_DIR)).unwrap().try_into().unwrap();
    for length in [0, 100, 4096, MIB, 0] {
        let reader = Child::spawn(host.command().arg(support::command()).arg("diagnose"));
        let cut = fs::File::options().write(true).open(&file).unwrap();
        cut.set_len(length).unwrap();
        wait_until("a new file", || {
            assert_eq!(job.rank(0).status(), None);
            !fabtrace_rundir::is_named(&cut, &file)
        });
        assert!({ reader }.finish().status.code().is_some());
        wait_until("a whole copy", || {
            Recording::load(&file).unwrap().gaps.is_empty()
        });
    }

    job.put("stop", []);
    let messages = u64::from_le_bytes(job.get("messages").try_into().unwrap());
    assert_each_said_once(&kill(&mut job, 1), "and is back");
    let [record] = host.snapshot().try_into().unwrap();
    assert_eq!(record.moment.liveness, Liveness::Dead);
    let completed = record.totals.iter().map(|total| total.counters.completed);
    assert_eq!(Vec::from_iter(completed), [messages; 2]);
}

#[test]
fn without_areas_the_file_alone_diagnoses_a_hang() {
    let program = Program::new(hang);
    let Some(host) = Container::new("1g") else {
        return;
    };
    // An older kernel lets only the host's root set this limit.
    let limit = "echo 0 > /proc/sys/kernel/shmmni";
    if !Child::run(host.command().args(["sh", "-c", limit]))
        .status
        .success()
    {
        return support::skip("this user may not limit an IPC namespace");
    }
    let mut job = host.start(&program, 3, &[]);
    host.wait_for_hang(3);
    assert_each_said_once(&kill(&mut job, 3), "was refused or removed");
    assert_eq!(host.findings(), culprit_never_posted());
}

#[test]
fn run_sees_how_a_rank_ends_after_its_file_was_replaced() {
    let Some(host) = Container::new("1g") else {
        return;
    };
    let demo = "demo --ranks 2 --sizes 4K --duration 200s --pause 20ms".split(' ');
    let mut run = host.command();
    run.arg(support::command()).args(["run", "--"]);
    let mut run = Child::spawn(run.arg(support::command()).args(demo));
    let talking = || {
        wait_for("both ranks to talk", || {
            let mut ranks = host.copies();
            ranks.retain(|rank| !rank.latest.is_empty());
            <[_; 2]>::try_from(ranks).ok()
        })
    };
    // `run` waits for the end of a rank by asking for the lock on its file.
    let waiter = format!(" READ {} ", run.pid());
    let wait_for_watchers = || {
        wait_until("`run` to watch both ranks", || {
            let locks = fs::read_to_string("/proc/locks").unwrap();
            let is_watched = |file: &PathBuf| {
                let inode = rustix::fs::stat(file).map_or(0, |file| file.st_ino);
                let inode = format!(":{inode} ");
                let mut waits = locks.lines().filter(|line| line.contains("->"));
                waits.any(|line| line.contains(&waiter) && line.contains(&inode))
            };
            let files = files_in(&host.path(RUN_DIR)).unwrap();
            files.iter().filter(|file| is_watched(file)).count() == 2
        });
    };
    talking();
    wait_for_watchers();
    host.shell(&format!("truncate --size 0 {RUN_DIR}/*.ftrec"));
    let victim = talking()[0].process.pid;
    wait_for_watchers();

    host.shell(&format!("kill -KILL {victim}"));
    let report = run.finish().stderr;
    assert!(report.contains("records show:"), "{report}");
    let copy = host
        .copies()
        .into_iter()
        .find(|it| it.process.pid == victim);
    assert!(copy.unwrap().moment.ending.is_some(), "{report}");
}

#[test]
fn check_names_a_small_run_folder_before_the_job() {
    let Some(docker) = Container::new("64m") else {
        return;
    };
    let report = docker.fabtrace(&["check"]);
    assert_eq!(report.status.code(), Some(1));
    assert!(report.stdout.contains("has little room"), "{report:?}");
    Container::new("1g").unwrap().fabtrace(&["check"]).success();
}
