//! From the guilty rank to the line of code or the broken part, with Python ranks and no GPU.

#![cfg(feature = "recorder")]

mod rig;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rig::{RANKS, Rig, frame, spelled};
use serde_json::{Value, json};
use support::{Child, Signal, wait_until};

const STALL_SOON: (&str, &str) = ("FABTRACE_STALL_AFTER", "2s");

/// Kills the job once it hangs, on our transport and off it, and checks the report on rank 2.
fn after_sigkill(fault: &str, kind: &str, check: impl Fn(&Rig, &Value)) {
    for flags in [&[][..], &["--profiler-only"]] {
        let Some(rig) = Rig::new() else { return };
        let job = Child::spawn(rig.command(flags, fault).envs([STALL_SOON]));
        rig.wait_for_stall(RANKS);
        rig.kill(job);
        let report = rig.report(&[]);
        let found = &report["findings"][0];
        let blamed = json!([found["kind"], found["culprit"]["rank"]]);
        assert_eq!(blamed, json!([kind, 2]), "{report:#}");
        check(&rig, &report);
    }
}

/// The ranks, tensors and innermost frame of each call in the first finding.
fn calls(report: &Value) -> Vec<Value> {
    let calls = report["findings"][0]["calls"].as_array().unwrap().iter();
    (calls.map(|call| json!([call["ranks"], call["tensors"], call["stack"][0]]))).collect()
}

fn modes(rig: &Rig) -> Vec<u32> {
    let files = fs::read_dir(rig.sandbox.dir()).unwrap().flatten();
    let mut modes = Vec::from_iter(files.map(|it| it.metadata().unwrap().permissions().mode()));
    modes.dedup();
    modes
}

#[test]
fn a_hung_loader_is_named_by_its_line() {
    after_sigkill("loader", "never_posted", |rig, report| {
        let stack = &report["findings"][0]["culprit"]["stack"];
        assert_eq!(stack[0], frame("next_batch", "loader"), "{report:#}");
        let others = &report["stacks"][1];
        assert_eq!(others["ranks"], json!([0, 1, 3]));
        assert_eq!(others["stack"][0], frame("train", "wait"));

        let text = rig.diagnose(&["--html", "page.html"]);
        let page = fs::read_to_string(rig.sandbox.path().join("page.html")).unwrap();
        for shown in [text, page] {
            assert!(shown.contains(&spelled("next_batch", "loader")), "{shown}");
            assert!(shown.contains(&spelled("train", "wait")), "{shown}");
        }
        // The dumps alone say the same, as they must once the host is gone.
        let saved = rig.report(&["out"]);
        assert_eq!(&saved["findings"][0]["culprit"]["stack"], stack);
        assert!(!Rig::clues(&rig.sandbox.dir()).concat().contains("a value"));
        assert_eq!(modes(rig), [0o100_600]);
    });
}

#[test]
fn a_skipped_call_is_named_by_its_line() {
    after_sigkill("skip", "mismatch", |_, report| {
        let skipped = json!([
            [0, 1, 3],
            "float32[4096]",
            frame("reduce_metrics", "metrics")
        ]);
        assert_eq!(calls(report)[1], skipped, "{report:#}");
    });
}

#[test]
fn a_wrong_order_is_named_by_its_line_and_groups() {
    after_sigkill("order", "deadlock", |_, report| {
        let stray = json!([[2], "float32[1]", frame("clip_gradients", "clip")]);
        assert_eq!(calls(report)[0], stray, "{report:#}");
        let summary = report["findings"][0]["summary"].as_str().unwrap();
        assert!(summary.contains("\"mesh_tp\" (ranks 2 and 3)"), "{summary}");
    });
}

#[test]
fn a_hang_that_follows_a_pause_unseen_gets_dumps_of_its_own() {
    let Some(rig) = Rig::new() else { return };
    let mut job = Child::spawn(rig.command(&[], "late").envs([STALL_SOON]));
    rig.wait_for_saved(RANKS);
    job.signal(Signal::STOP);
    fs::write(rig.sandbox.path().join("board/go"), "").unwrap();
    rig.wait_until_warm();
    wait_until("the hang", || rig.is_still());
    job.signal(Signal::CONT);
    rig.wait_for_saved(RANKS);
    rig.kill(job);
}

#[test]
fn a_rank_gives_its_dump_once_it_lets_go_of_the_interpreter() {
    let Some(rig) = Rig::new() else { return };
    let job = Child::spawn(rig.command(&[], "locked").envs([STALL_SOON]));
    rig.wait_for_stall(RANKS);
    rig.kill(job);
}

#[test]
fn a_wrong_shape_is_named_by_its_line() {
    after_sigkill("shape", "mismatch", |_, report| {
        let line = frame("reduce_metrics", "metrics");
        let sides = [
            json!([[2], "float32[2048]", line]),
            json!([[0, 1, 3], "float32[4096]", line]),
        ];
        assert_eq!(calls(report), sides, "{report:#}");
    });
}

#[test]
fn without_pytorchs_words_all_commands_name_a_communicator_by_its_members() {
    let Some(rig) = Rig::new() else { return };
    let theirs = [
        ("TORCH_FR_BUFFER_SIZE", "0"),
        ("FABTRACE_SHARE_DUMPS", "yes"),
    ];
    let umask = ["sh", "-c", "umask 022; exec \"$@\"", "sh"];
    let mut command = rig.wrapped(&umask, &["--profiler-only"], "order");
    let job = Child::spawn(command.envs(theirs).envs([STALL_SOON]));
    rig.wait_for_stall(0);
    let top = Child::run(&mut rig.sandbox.fabtrace(&["top", "--once", "--interval=10ms"])).stdout;
    rig.kill(job);
    let export = ["export", "out", "--format", "chrome", "-o", "-"];
    let timeline = Child::run(&mut rig.sandbox.fabtrace(&export)).stdout;
    let summary = rig.report(&[])["findings"][0]["summary"].to_string();
    assert!(top.contains("ranks 2 and 3"), "{top}");
    assert!(summary.contains("the communicator of ranks 2 and 3"));
    for part in ["operations of ranks 2 and 3", "rank 2 (culprit)", &summary] {
        assert!(timeline.contains(part), "no {part}");
    }
    assert_eq!(modes(&rig), [0o100_644]);
}

#[test]
fn stacks_are_taken_before_a_signal_is_passed_on() {
    let Some(rig) = Rig::new() else { return };
    let mut job = Child::spawn(&mut rig.command(&["--profiler-only"], "none"));
    rig.wait_until_warm();
    job.signal(Signal::TERM);
    job.finish();
    let clues = Rig::clues(&rig.sandbox.dir());
    let stacks = clues.iter().filter(|text| text.contains("train.py"));
    assert_eq!(stacks.count(), RANKS, "{clues:?}");
}

#[test]
fn a_straggler_is_sampled_and_its_gpu_is_quoted() {
    let Some(rig) = Rig::new() else { return };
    let gpus = rig.gpus();
    let job = Child::spawn(rig.command(&["--profiler-only"], "slow").envs(gpus));
    rig.wait_until_warm();
    wait_until("a straggler", || {
        Child::run(&mut rig.sandbox.fabtrace(&["snapshot", "copy"])).success();
        rig.report(&["copy"])["findings"][0]["kind"] == "straggler"
    });
    for report in [rig.report(&["copy"]), rig.report(&[])] {
        let found = &report["findings"][0];
        assert_eq!(
            found["culprit"]["stack"][0],
            frame("next_batch", "slow"),
            "{report:#}"
        );
        let throttled = "ran at 345 of 1980 MHz, held down by HW Thermal Slowdown";
        assert!(
            found["evidence"].to_string().contains(throttled),
            "{found:#}"
        );
    }
    let is_running = |rank: &fabtrace_records::Recording| rank.moment.liveness.name() == "running";
    assert!(rig.ranks().iter().all(is_running));
    rig.kill(job);
}

#[test]
fn a_dead_rank_is_told_with_its_signal_and_its_gpus_errors() {
    let Some(rig) = Rig::new() else { return };
    let mut job = Child::spawn(rig.command(&[], "crash").envs(rig.gpus()));
    wait_until("the GPUs to be read", || {
        Rig::clues(&rig.sandbox.run_dir())
            .concat()
            .matches("GPU-")
            .count()
            == RANKS
    });
    fs::write(rig.sandbox.path().join("board/go"), "").unwrap();
    let said = job.finish().stderr;
    let said = Vec::from_iter(said.split_whitespace()).join(" ");
    let gpu = "GPU-a2a2a2a2-a2a2-a2a2-a2a2-a2a2a2a2a2a2";
    let errors = "reported Xid 48 (a memory error) and has had 3 uncorrected ECC errors.";
    assert!(
        said.contains(&format!("(number 2, {gpu}) {errors}")),
        "{said}"
    );
    assert!(
        !said.contains("GPU-a1") && !said.contains("dmesg"),
        "{said}"
    );
    let found = &rig.report(&[])["findings"][0];
    assert_eq!(found["culprit"]["gpu"], gpu);
}

#[test]
fn a_crash_in_the_gpus_library_does_not_touch_the_job() {
    let Some(rig) = Rig::new() else { return };
    let mut command = rig.command(&["--profiler-only"], "crash");
    let mut job = Child::spawn(command.envs(rig.gpus()).env("NVML_CRASHES", "crashed"));
    wait_until("the crash", || rig.sandbox.path().join("crashed").exists());
    fs::write(rig.sandbox.path().join("board/go"), "").unwrap();
    let ended = job.finish();
    assert_eq!(ended.status.code(), Some(7), "{}", ended.stderr);
    assert!(ended.stderr.contains("records show"), "{}", ended.stderr);
}

#[test]
fn where_ptrace_is_forbidden_one_note_says_what_to_allow() {
    let Some(rig) = Rig::new() else { return };
    let wrapper: &[&str] = match rustix::process::geteuid().is_root() {
        true => &["setpriv", "--bounding-set", "-sys_ptrace"],
        false => &[],
    };
    let job = Child::spawn(
        rig.wrapped(wrapper, &["--profiler-only"], "private")
            .envs([STALL_SOON]),
    );
    rig.wait_for_stall(0);
    rig.kill(job);
    let report = rig.report(&[]);
    assert_eq!(report["findings"][0]["culprit"]["rank"], 2, "{report:#}");
    let notes = report["notes"].as_array().unwrap();
    let [note] = &notes[..] else {
        panic!("{notes:?}")
    };
    let note = note.as_str().unwrap();
    assert!(note.contains("ranks 0-3: ptrace is forbidden") && note.contains("SYS_PTRACE"));
}

#[test]
fn an_agent_takes_the_stacks_of_ranks_that_stall_and_keeps_them() {
    let Some(rig) = Rig::new() else { return };
    // With its mark gone, `run` takes these ranks for another launch's, and leaves them alone.
    let job = Child::spawn(&mut rig.command(
        &["--profiler-only", "env", "FABTRACE_RUN_ID=other"],
        "loader",
    ));
    let agent = Child::spawn(&mut rig.sandbox.fabtrace(&["agent", "--listen=127.0.0.1:0"]));
    wait_until("the agent", || agent.stderr().ends_with('\n'));
    let address = format!(
        "--agents={}",
        agent.stderr().split_whitespace().last().unwrap()
    );
    let stack = || rig.report(&[&address])["findings"][0]["culprit"]["stack"][0].clone();
    wait_until("the stack", || stack() == frame("next_batch", "loader"));
    rig.kill(job);
    assert_eq!(stack(), frame("next_batch", "loader"));
    assert_eq!(Rig::clues(&rig.sandbox.run_dir()), [""; 0]);
}
