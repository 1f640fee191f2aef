//! A private LTTng session daemon, and the traces that it writes as babeltrace2 reads them.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use crate::run;

/// Root's daemon would be the whole machine's, so root runs this one as `nobody`.
const NOBODY: u32 = 65534;

/// The daemon, which only processes with [`Daemon::variables`] can find.
#[derive(Debug)]
pub struct Daemon {
    home: TempDir,
    process: Child,
}

/// One event of a trace.
#[derive(Debug)]
pub struct Traced {
    /// Its name, without the provider's.
    pub name: String,
    /// Its fields and contexts, as babeltrace2 prints them.
    pub fields: BTreeMap<String, String>,
}

impl Daemon {
    /// Starts it and waits until it answers.
    pub fn start() -> Self {
        let home = tempfile::tempdir().unwrap();
        fs::set_permissions(home.path(), PermissionsExt::from_mode(0o777)).unwrap();
        let mut daemon = tool("lttng-sessiond", home.path());
        daemon.args(["--no-kernel", "--quiet"]).stdin(Stdio::null());
        let process = daemon.spawn().expect("`make test` installs lttng-tools");
        let this = Self { home, process };
        let answers = || this.lttng("list").output().unwrap().status.success();
        support::wait_until("lttng-sessiond to answer", answers);
        this
    }

    /// The environment of a process that is to be traced.
    pub fn variables(&self) -> [(&'static str, &str); 2] {
        let home = self.home.path().to_str().unwrap();
        [
            ("LTTNG_HOME", home),
            ("LTTNG_UST_REGISTER_TIMEOUT", "60000"),
        ]
    }

    /// Starts a session with the events that these arguments of `lttng enable-event` select.
    pub fn record(&self, session: &str, events: &[&str]) {
        let output = self.output(session);
        run(self
            .lttng("create")
            .arg(session)
            .arg("--output")
            .arg(output));
        let channel = [
            "-u",
            "-s",
            session,
            "--subbuf-size=4M",
            "--num-subbuf=4",
            "c",
        ];
        run(self.lttng("enable-channel").args(channel));
        run(self
            .lttng("add-context")
            .args(["-u", "-s", session, "-t", "vpid"]));
        run(self
            .lttng("enable-event")
            .args(["-u", "-s", session, "-c", "c"])
            .args(events));
        run(self.lttng("start").arg(session));
        // A process dumps its state after it answers `start`, and before it answers this.
        run(self.lttng("list").arg("-u"));
    }

    /// Ends a session and reads its trace, which must have lost nothing.
    pub fn read(&self, session: &str) -> Vec<Traced> {
        run(self.lttng("destroy").arg(session));
        let printed = run(Command::new("babeltrace2").arg(self.output(session)));
        assert_eq!(printed.stderr, "");
        printed.stdout.lines().map(Traced::parse).collect()
    }

    fn lttng(&self, subcommand: &str) -> Command {
        let mut command = tool("lttng", self.home.path());
        command.args(["--no-sessiond", subcommand]);
        command
    }

    fn output(&self, session: &str) -> PathBuf {
        self.home.path().join(session)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Given the chance, it ends its helper processes too.
        let _ = kill_process(Pid::from_child(&self.process), Signal::TERM);
        let _ = self.process.wait();
    }
}

fn tool(name: &str, home: &Path) -> Command {
    let mut command = Command::new(name);
    command
        .env("LTTNG_HOME", home)
        .env("HOME", home)
        .current_dir(home);
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

impl Traced {
    /// Reads `[time] (delta) host fabtrace:name: { a = 1 }, { b = "c", d = 2 }`.
    fn parse(line: &str) -> Self {
        let (_, event) = line.split_once(" fabtrace:").expect("an event of ours");
        let (name, fields) = event.split_once(": ").expect("an event has fields");
        let fields = fields.split(", ").filter_map(|field| {
            let (name, value) = field.trim_matches(['{', '}', ' ']).split_once(" = ")?;
            Some((name.to_owned(), value.to_owned()))
        });
        Self {
            name: name.to_owned(),
            fields: fields.collect(),
        }
    }

    /// The value of a field that is an unsigned number.
    pub fn number(&self, field: &str) -> u64 {
        self.fields[field].parse().unwrap()
    }
}
