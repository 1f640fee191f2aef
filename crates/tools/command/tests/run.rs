//! `fabtrace run`: variables, signals, exit statuses and the diagnosis of a failure.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use support::{Child, Finished, Sandbox, Signal, wait_until};

const LIBRARY: &str = "libnccl-net-fabtrace.so";

fn shell(sandbox: &Sandbox, script: &str) -> Command {
    sandbox.fabtrace(&["run", "--", "sh", "-c", script])
}

/// The command as installed under the sandbox, with a library in `lib` if that is given.
fn installed(sandbox: &Sandbox, lib: Option<&str>) -> Command {
    let command = sandbox.path().join("bin/fabtrace");
    // Another process copies it, or a fork by a parallel test would hold it open for writing.
    let mut install = Command::new("install");
    Child::run(install.arg("-D").arg(support::command()).arg(&command)).success();
    if let Some(lib) = lib.map(|lib| sandbox.path().join(lib)) {
        fs::create_dir_all(&lib).unwrap();
        std::os::unix::fs::symlink(support::library(), lib.join(LIBRARY)).unwrap();
    }
    let mut command = sandbox.command(command);
    command.env_remove("LD_LIBRARY_PATH");
    command
}

fn variables(command: &mut Command) -> HashMap<String, String> {
    let Finished { stdout, .. } = Child::run(command.args(["--", "env", "-0"])).success();
    let pairs = stdout.split('\0').filter_map(|pair| pair.split_once('='));
    pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

fn started(command: &mut Command) -> Child {
    let child = Child::spawn(command);
    wait_until("the job to start", || child.stdout().ends_with('\n'));
    child
}

#[test]
fn nccl_is_pointed_at_the_library_beside_the_command() {
    for lib in ["lib", "lib/fabtrace"] {
        let sandbox = Sandbox::new();
        let found = variables(
            installed(&sandbox, Some(lib))
                .envs([("NCCL_NET_PLUGIN", "ofi"), ("LD_LIBRARY_PATH", "/opt/a")])
                .args(["run", "--sinks", "recorder,log"]),
        );
        let dir = sandbox.path().join(lib).canonicalize().unwrap();
        assert_eq!(
            found["LD_LIBRARY_PATH"],
            format!("{}:/opt/a", dir.display())
        );
        assert_eq!(found["NCCL_NET_PLUGIN"], "fabtrace");
        assert_eq!(found["NCCL_NET"], "fabtrace");
        assert_eq!(found["NCCL_PROFILER_PLUGIN"], LIBRARY);
        assert_eq!(found["FABTRACE_SINKS"], "recorder,log");
        assert!(!sandbox.dir().exists());
    }
}

#[test]
fn the_users_own_transport_or_profiler_can_stay() {
    let sandbox = Sandbox::new();
    let theirs = [
        ("NCCL_NET_PLUGIN", "ofi"),
        ("NCCL_PROFILER_PLUGIN", "other"),
    ];
    let found = variables(sandbox.fabtrace(&["run", "--profiler-only"]).envs(theirs));
    assert_eq!(found["NCCL_NET_PLUGIN"], "ofi");
    assert!(!found.contains_key("NCCL_NET"));
    let dir = found["LD_LIBRARY_PATH"].split(':').next().unwrap();
    assert!(
        Path::new(dir)
            .join(&found["NCCL_PROFILER_PLUGIN"])
            .is_file()
    );

    let found = variables(sandbox.fabtrace(&["run"]).envs(theirs));
    assert_eq!(found["NCCL_PROFILER_PLUGIN"], "other");
}

#[test]
fn the_profiler_joins_a_list_and_says_when_it_displaces_another() {
    let sandbox = Sandbox::new();
    let run = |theirs: &str| {
        let mut run = sandbox.fabtrace(&["run", "--profiler-only", "--", "printenv"]);
        run.arg("NCCL_PROFILER_PLUGIN");
        Child::run(run.env("NCCL_PROFILER_PLUGIN", theirs)).success()
    };
    let ours = run("").stdout.trim().to_owned();
    assert!(ours.starts_with("libnccl"), "{ours}");
    for (theirs, kept, is_told) in [
        ("other,", "other,", false),
        (" one , /opt/two.so", "one,/opt/two.so,", false),
        (&format!("/opt/{ours},other"), "other,", false),
        (&ours, "", false),
        ("None", "", false),
        ("other", "", true),
    ] {
        let ran = run(theirs);
        assert_eq!(ran.stdout.trim(), format!("{kept}{ours}"));
        let told = "NCCL_PROFILER_PLUGIN=other, (with the comma) runs both";
        assert_eq!(ran.stderr.contains(told), is_told, "{theirs}");
    }
}

#[test]
fn a_command_without_its_library_says_where_to_get_it() {
    let everywhere = ["/usr/local/lib", "/usr/lib"].map(|dir| Path::new(dir).join(LIBRARY));
    if everywhere.iter().any(|library| library.exists()) {
        return support::skip("the library is installed for the whole system");
    }
    let sandbox = Sandbox::new();
    let ended = Child::run(installed(&sandbox, None).args(["run", "--", "true"]));
    assert_eq!(ended.status.code(), Some(2));
    assert!(ended.stderr.contains("pip install") && ended.stderr.contains("make install"));
}

#[test]
fn a_wrong_transport_setting_is_refused_before_the_job_starts() {
    let sandbox = Sandbox::new();
    let ended = Child::run(shell(&sandbox, "echo ran").env("FABTRACE_FORCE_NUM_RAILS", "9"));
    assert_eq!((ended.status.code(), &*ended.stdout), (Some(2), ""));
    assert!(ended.stderr.contains("FABTRACE_FORCE_NUM_RAILS"));
}

#[test]
fn input_output_and_the_exit_status_pass_through() {
    let sandbox = Sandbox::new();
    let mut child = Child::spawn(&mut shell(&sandbox, "cat"));
    child.stdin().unwrap().write_all(b"typed").unwrap();
    let ended = child.finish().success();
    assert_eq!((&*ended.stdout, &*ended.stderr), ("typed", ""));

    let status = |script| Child::run(&mut shell(&sandbox, script)).status;
    assert_eq!(status("exit 42").code(), Some(42));
    assert_eq!(status("kill -KILL $$").signal(), Some(libc::SIGKILL));
    assert_eq!(status("kill -PIPE $$").signal(), Some(libc::SIGPIPE));
    for (program, code) in [("./absent", 127), ("/dev/null", 126)] {
        let ended = Child::run(&mut sandbox.fabtrace(&["run", program, "--sinks"]));
        assert_eq!(ended.status.code(), Some(code));
        assert!(ended.stderr.contains(program));
    }
}

#[test]
fn signals_reach_the_job() {
    let sandbox = Sandbox::new();
    let signals = [Signal::HUP, Signal::TERM, Signal::USR1, Signal::USR2];
    for signal in signals {
        let script = format!("trap 'exit 7' {}; echo; read -r _", signal.as_raw());
        let mut child = started(&mut shell(&sandbox, &script));
        child.signal(signal);
        wait_until("the job to end", || child.status().is_some());
        assert_eq!(child.finish().status.code(), Some(7), "{signal:?}");
    }

    let mut child = started(&mut shell(&sandbox, "echo $$; exec sleep 200"));
    let stat = format!("/proc/{}/stat", child.stdout().trim());
    child.signal(Signal::KILL);
    wait_until("the job to die", || {
        !fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z "))
    });
}

#[cfg(feature = "recorder")]
mod diagnosis {
    use std::collections::BTreeSet;

    use fabtrace_records::{Liveness, Recording, Request, survey};
    use rustix::process::{Pid, kill_process};
    use support::wait_for;

    use super::*;

    /// A demo under `fabtrace run` that is in full swing, and the process ids of its ranks.
    fn launch(sandbox: &Sandbox) -> (Child, BTreeSet<u32>) {
        let talking = || -> BTreeSet<u32> {
            let all = survey(&sandbox.run_dir()).unwrap().into_iter();
            let ready = all.filter(|rank| !rank.latest.is_empty());
            ready.map(|rank| rank.process.pid).collect()
        };
        let others = talking();
        let child = Child::spawn(
            (sandbox.fabtrace(&["run", "--sinks", "recorder", "--"]))
                .arg(support::command())
                .args("demo --ranks 2 --sizes 4K --duration 200s --pause 20ms".split(' ')),
        );
        let ranks = || Some(&talking() - &others).filter(|new| new.len() == 2);
        (child, wait_for("both ranks to talk", ranks))
    }

    fn signal(rank: u32, signal: Signal) {
        kill_process(Pid::from_raw(rank.cast_signed()).unwrap(), signal).unwrap();
    }

    fn wait_for_rank(sandbox: &Sandbox, what: &str, holds: impl Fn(&Recording) -> bool) {
        wait_until(what, || {
            survey(&sandbox.run_dir()).unwrap().iter().any(&holds)
        });
    }

    /// The first line of the diagnosis, which must be of two ranks.
    fn verdict(stderr: &str) -> &str {
        let (_, report) = stderr.split_once("records show:").expect(stderr);
        assert!(report.contains("2 processes"), "{report}");
        report.trim_start().lines().next().unwrap()
    }

    fn snapshots(sandbox: &Sandbox) -> Vec<Recording> {
        let mut files = sandbox.files("ftrec");
        files.retain(|file| file.to_string_lossy().ends_with("-snapshot.ftrec"));
        let load = |file: &std::path::PathBuf| Recording::load_tables(file).unwrap();
        files.iter().map(load).collect()
    }

    #[test]
    fn a_failure_is_diagnosed_from_this_launch_alone() {
        let sandbox = Sandbox::new();
        let (mut earlier, _) = launch(&sandbox);
        earlier.signal(Signal::KILL);
        let (mut job, ranks) = launch(&sandbox);
        let _later = launch(&sandbox);

        let victim = *ranks.first().unwrap();
        // The demo would kill the other rank at once, before it has seen anything.
        let launcher = fs::read_to_string(format!("/proc/{victim}/status")).unwrap();
        let launcher = launcher.lines().find_map(|line| line.strip_prefix("PPid:"));
        let launcher = launcher.unwrap().trim().parse().unwrap();
        signal(launcher, Signal::STOP);
        signal(victim, Signal::KILL);
        wait_for_rank(&sandbox, "the other rank to fail", |it| {
            ranks.contains(&it.process.pid) && it.moment.errors > 0
        });
        signal(launcher, Signal::CONT);
        let Finished { status, stderr, .. } = job.finish();
        assert_eq!(status.code(), Some(2));
        assert!(
            verdict(&stderr).contains(&format!("pid {victim})")),
            "{stderr}"
        );
        let copied = snapshots(&sandbox).into_iter().map(|it| it.process.pid);
        assert_eq!(copied.collect::<BTreeSet<_>>(), ranks);
    }

    #[test]
    fn a_hung_job_is_recorded_as_it_stood_before_the_signal() {
        let sandbox = Sandbox::new();
        let (mut job, ranks) = launch(&sandbox);
        let frozen = *ranks.last().unwrap();
        let is_frozen =
            |it: &Recording| (it.process.pid, it.moment.liveness) == (frozen, Liveness::Stopped);
        signal(frozen, Signal::STOP);
        wait_for_rank(&sandbox, "the rank to stop", is_frozen);
        wait_for_rank(&sandbox, "the other rank to wait", |it| {
            let waited = |request: &Request| it.age_ns(request.started_ns) > 2_000_000_000;
            it.process.pid != frozen && it.requests.iter().any(waited)
        });

        job.signal(Signal::TERM);
        let Finished { status, stderr, .. } = job.finish();
        assert_eq!(status.signal(), Some(libc::SIGTERM));
        assert!(
            verdict(&stderr).contains(&format!("pid {frozen})")),
            "{stderr}"
        );
        assert!(snapshots(&sandbox).iter().any(is_frozen));
    }
}

#[test]
fn a_job_whose_transport_cannot_start_is_not_started_unless_it_may_run_elsewhere() {
    let sandbox = Sandbox::new();
    let run = |words: &[&str]| {
        Child::run(
            sandbox
                .fabtrace(&["run"])
                .args(words)
                .env("FI_PROVIDER", "none"),
        )
    };
    let refused = run(&["--", "echo", "started"]);
    assert_eq!((refused.status.code(), &*refused.stdout), (Some(2), ""));
    assert!(
        refused
            .stderr
            .contains("the transport cannot start on this host"),
        "{refused:?}"
    );
    for words in [
        &["--no-check", "--", "echo", "started"][..],
        &["--profiler-only", "--", "echo", "started"],
        &["--", "/usr/bin/env", "FI_PROVIDER=tcp", "echo", "started"],
        &["--", "sh", "-c", "echo started; : srun train.py"],
    ] {
        assert_eq!(run(words).success().stdout, "started\n");
    }
}

#[test]
fn as_the_first_process_of_a_container_it_leaves_no_zombies() {
    let script = "(sleep 0.1 & sleep 0.1 &); sleep 1; cat /proc/[0-9]*/stat; exit 3";
    let sandbox = Sandbox::new();
    let mut apart = sandbox.command("unshare");
    apart.args(["--map-root-user", "--pid", "--kill-child", "--mount-proc"]);
    let done = Child::run(
        apart
            .arg(support::command())
            .args(["run", "--", "sh", "-c", script]),
    );
    assert_eq!(done.status.code(), Some(3), "{done:?}");
    assert!(
        done.stdout.starts_with("1 (fabtrace)") && !done.stdout.contains(") Z "),
        "{done:?}"
    );
}
