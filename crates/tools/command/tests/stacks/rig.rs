//! Runs `train.py` under `fabtrace run`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use fabtrace_records::{Liveness, Recording, survey};
use rustix::process::{Pid, kill_process};
use serde_json::{Value, json};
use support::{Child, Sandbox, Signal, wait_until};

pub(crate) const RANKS: usize = 4;

pub(crate) struct Rig {
    pub(crate) sandbox: Sandbox,
    python: PathBuf,
}

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/stacks")
        .join(name)
}

fn modified(path: &Path) -> Option<std::time::SystemTime> {
    fs::metadata(path).and_then(|file| file.modified()).ok()
}

/// The frame of `train.py` at the line with this comment.
pub(crate) fn frame(function: &str, comment: &str) -> Value {
    let (file, comment) = (source("train.py"), format!("  # {comment}"));
    let text = fs::read_to_string(&file).unwrap();
    let line = text.lines().position(|it| it.ends_with(&comment)).unwrap();
    json!({ "file": file, "function": function, "line": line + 1 })
}

/// The same, as a report spells it.
pub(crate) fn spelled(function: &str, comment: &str) -> String {
    format!(
        "train.py:{} in {function}",
        frame(function, comment)["line"]
    )
}

impl Rig {
    pub(crate) fn new() -> Option<Self> {
        let (python, sandbox) = (support::python()?, Sandbox::new());
        let package = sandbox.path().join("site-packages/torch/distributed");
        fs::create_dir_all(&package).unwrap();
        fs::create_dir(sandbox.path().join("board")).unwrap();
        fs::copy(source("distributed.py"), package.join("__init__.py")).unwrap();
        Some(Self { sandbox, python })
    }

    pub(crate) fn command(&self, flags: &[&str], fault: &str) -> Command {
        self.wrapped(&[], flags, fault)
    }

    pub(crate) fn wrapped(&self, wrapper: &[&str], flags: &[&str], fault: &str) -> Command {
        let mut command = self.sandbox.command("env");
        (command.args(wrapper).arg(support::command()))
            .args(["run"].iter().chain(flags))
            .args([&self.python, &source("train.py")])
            .args([fault, "board"])
            .env("PYTHONPATH", self.sandbox.path().join("site-packages"))
            .env("FABTRACE_KERNEL_EVENTS", "on");
        command
    }

    /// The variables that give a command the stand-ins for CUDA and NVML.
    pub(crate) fn gpus(&self) -> [(&'static str, PathBuf); 2] {
        let dir = self.sandbox.path();
        for name in ["libcuda.so.1", "libnvidia-ml.so.1"] {
            let mut cc = Command::new("cc");
            cc.args(["-shared", "-fPIC", &format!("-Wl,-soname,{name}"), "-o"]);
            Child::run(cc.arg(dir.join(name)).arg(source("gpu.c"))).success();
        }
        [
            ("LD_LIBRARY_PATH", dir.into()),
            ("CUDA", dir.join("libcuda.so.1")),
        ]
    }

    pub(crate) fn wait_until_warm(&self) {
        let is_warm = |rank| {
            self.sandbox
                .path()
                .join(format!("board/warm-{rank}"))
                .exists()
        };
        wait_until("the first steps", || (0..RANKS).all(is_warm));
    }

    pub(crate) fn ranks(&self) -> Vec<Recording> {
        survey(&self.sandbox.run_dir()).unwrap()
    }

    /// The texts of the clues files in `dir`.
    pub(crate) fn clues(dir: &Path) -> Vec<String> {
        let files = fabtrace_rundir::files_in(dir, "ftclue").unwrap_or_default();
        files.iter().flat_map(fs::read_to_string).collect()
    }

    /// Waits until `run` has seen the last stall, which is when it saves the ranks' records.
    pub(crate) fn wait_for_stall(&self, dumps: usize) {
        self.wait_until_warm();
        self.wait_for_saved(dumps);
    }

    /// Whether no rank has taken a step for 2 s.
    pub(crate) fn is_still(&self) -> bool {
        let last_step = modified(&self.sandbox.path().join("board"));
        last_step.is_some_and(|it| it.elapsed().is_ok_and(|it| it.as_secs() >= 2))
    }

    /// Waits for clues of every rank, and this many Flight Recorder dumps, from after the last step.
    pub(crate) fn wait_for_saved(&self, dumps: usize) {
        wait_until("the stall to be saved", || {
            let last_step = modified(&self.sandbox.path().join("board"));
            let files = fs::read_dir(self.sandbox.dir())
                .into_iter()
                .flatten()
                .flatten();
            let fresh = files.filter(|file| {
                modified(&file.path()) > last_step && file.metadata().is_ok_and(|it| it.len() > 0)
            });
            let names = Vec::from_iter(fresh.map(|file| file.file_name().display().to_string()));
            let count = |part| names.iter().filter(|name| name.contains(part)).count();
            self.is_still() && (count("-lookout.ftclue"), count("nccl_trace_")) == (RANKS, dumps)
        });
    }

    /// Ends `run` and every rank with no warning.
    pub(crate) fn kill(&self, mut job: Child) {
        for rank in self.ranks() {
            let pid = Pid::from_raw(rank.process.pid.cast_signed()).unwrap();
            // The others may have followed their launcher already.
            let _ = kill_process(pid, Signal::KILL);
        }
        job.signal(Signal::KILL);
        job.finish();
        let is_dead = |rank: &Recording| rank.moment.liveness == Liveness::Dead;
        wait_until("the ranks to die", || self.ranks().iter().all(is_dead));
    }

    pub(crate) fn diagnose(&self, arguments: &[&str]) -> String {
        Child::run(self.sandbox.fabtrace(&["diagnose"]).args(arguments)).stdout
    }

    pub(crate) fn report(&self, paths: &[&str]) -> Value {
        serde_json::from_str(&self.diagnose(&[&["--json"], paths].concat())).unwrap_or_default()
    }
}
