//! A child process that cannot outlive its test.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process, set_parent_process_death_signal};

use crate::{limit, wait, wait_until};

/// A running process. It is killed when this is dropped, or when the thread that started it ends.
#[derive(Debug)]
pub struct Child {
    process: std::process::Child,
    stdout: File,
    stderr: File,
}

/// A process that has ended.
#[derive(Debug)]
pub struct Finished {
    /// How.
    pub status: ExitStatus,
    /// What it wrote to stdout.
    pub stdout: String,
    /// What it wrote to stderr.
    pub stderr: String,
}

impl Child {
    /// Starts `command`, with a pipe for its input and its output kept.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().expect("a file for output"));
        let share = |file: &File| file.try_clone().expect("a descriptor for output");
        command
            .stdin(Stdio::piped())
            .stdout(share(&stdout))
            .stderr(share(&stderr));
        let prepare = || {
            heed_terminal_signals();
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: `prepare` only makes system calls.
        unsafe { command.pre_exec(prepare) };
        let process = (command.spawn()).unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self {
            process,
            stdout,
            stderr,
        }
    }

    /// Runs `command` to its end.
    #[track_caller]
    pub fn run(command: &mut Command) -> Finished {
        Self::spawn(command).finish()
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Sends it a signal, and waits for `STOP` to take effect.
    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        assert_eq!(
            self.status(),
            None,
            "it has already ended:\n{}",
            self.stderr()
        );
        kill_process(Pid::from_child(&self.process), signal).expect("a child can be signalled");
        if signal == Signal::STOP {
            self.await_stop();
        }
    }

    /// Waits until each of its threads has stopped.
    #[track_caller]
    pub fn await_stop(&self) {
        let threads = format!("/proc/{}/task", self.pid());
        wait_until("the child to stop", || {
            let mut threads = fs::read_dir(&threads).expect("a child has threads");
            threads.all(|thread| {
                let stat = thread.and_then(|it| fs::read_to_string(it.path().join("stat")));
                stat.is_ok_and(|stat| stat.contains(") T "))
            })
        });
    }

    /// The pipe to its input, which is open until this is dropped.
    pub fn stdin(&mut self) -> Option<ChildStdin> {
        self.process.stdin.take()
    }

    /// What it has written to stdout so far.
    pub fn stdout(&self) -> String {
        text(&self.stdout)
    }

    /// What it has written to stderr so far.
    pub fn stderr(&self) -> String {
        text(&self.stderr)
    }

    /// How it ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.process.try_wait().expect("a child can be waited for")
    }

    /// Closes its input and waits for its end.
    #[track_caller]
    pub fn finish(&mut self) -> Finished {
        // Longer than the child's own deadlines, whose messages say more.
        self.finish_within(2 * limit())
    }

    #[track_caller]
    pub(crate) fn finish_within(&mut self, limit: Duration) -> Finished {
        drop(self.stdin());
        let status = wait::within(limit, || self.status());
        let status = status.expect("the child ends in time");
        Finished {
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if thread::panicking() {
            eprintln!(
                "---- stderr of process {} ----\n{}",
                self.pid(),
                self.stderr()
            );
        }
    }
}

impl Finished {
    /// Asserts that it exited with 0.
    #[track_caller]
    pub fn success(self) -> Self {
        let Self {
            status,
            stdout,
            stderr,
        } = &self;
        assert!(status.success(), "{status}\n{stdout}\n{stderr}");
        self
    }
}

/// Reads without moving the position that the child writes at.
fn text(file: &File) -> String {
    let mut bytes = vec![
        0;
        file.metadata()
            .map_or(0, |metadata| metadata.len() as usize)
    ];
    file.read_exact_at(&mut bytes, 0)
        .expect("output can be read");
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Tests that run under `nohup` or in a script's background ignore these, and a child inherits that.
fn heed_terminal_signals() {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}
