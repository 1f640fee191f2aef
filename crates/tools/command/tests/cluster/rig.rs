//! Agents on loopback, and machines that share nothing but a network.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::Value;
use support::{Child, Finished, Hosts, Job, Sandbox, limit, wait_for, wait_until};

pub(crate) const TOKEN: &str = "correct-horse-battery-staple";

/// An agent of a sandbox's run folder.
pub(crate) struct Agent {
    pub(crate) process: Child,
    pub(crate) address: String,
}

impl Agent {
    pub(crate) fn start(sandbox: &Sandbox, flags: &[&str]) -> Self {
        Self::of(
            sandbox
                .fabtrace(&["agent", "--listen", "127.0.0.1:0"])
                .args(flags),
        )
    }

    pub(crate) fn of(command: &mut Command) -> Self {
        let process = Child::spawn(command);
        let address = wait_for("the agent to listen", || {
            Some(
                process
                    .stderr()
                    .split_once("listens on ")?
                    .1
                    .split_once('\n')?
                    .0
                    .to_owned(),
            )
        });
        Self { process, address }
    }

    pub(crate) fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(limit())).unwrap();
        stream
    }

    /// The whole reply to these bytes.
    pub(crate) fn send(&self, request: &str) -> String {
        let mut stream = self.connect();
        stream.write_all(request.as_bytes()).unwrap();
        rest_of(stream)
    }

    pub(crate) fn ranks(&self) -> Vec<Value> {
        let reply = self.send("GET /v1/ranks HTTP/1.1\r\n\r\n");
        let roll: Value = serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
        roll["ranks"].as_array().unwrap().clone()
    }

    pub(crate) fn ask(&self, sandbox: &Sandbox, words: &[&str]) -> Finished {
        Child::run(sandbox.fabtrace(words).args(["--agents", &self.address]))
    }
}

/// A server that leaves a request unread resets the connection after its reply.
pub(crate) fn rest_of(mut stream: TcpStream) -> String {
    let mut reply = Vec::new();
    let _ = stream.read_to_end(&mut reply);
    String::from_utf8_lossy(&reply).into_owned()
}

/// Puts the records of a real job in a sandbox's run folder. Its rank 2 was killed.
pub(crate) fn leave_records(sandbox: &Sandbox) {
    let sample = "crates/analysis/diagnose/tests/samples/socket-two-groups-sigkill";
    fs::create_dir(sandbox.run_dir()).unwrap();
    for file in fabtrace_records::files_in(&support::repository().join(sample)).unwrap() {
        fs::copy(&file, sandbox.run_dir().join(file.file_name().unwrap())).unwrap();
    }
}

/// Machines called `node1` and so on, each with processes, shared memory and an agent of its own.
pub(crate) struct Cluster {
    pub(crate) sandbox: Sandbox,
    /// A machine ends with the first of its two processes.
    machines: Vec<Option<[Child; 2]>>,
    entries: Vec<Vec<String>>,
    pub(crate) hosts: Hosts,
}

/// Gives the rest of a script processes, mounts, shared memory and the host name `$0` of its own.
const APART: [&str; 8] = [
    "unshare",
    "--pid",
    "--kill-child",
    "--mount-proc",
    "--uts",
    "--ipc",
    "sh",
    "-ec",
];
const MOVE_IN: &str = r#"echo "$0" >/proc/sys/kernel/hostname; mount -t tmpfs tmpfs /dev/shm"#;

impl Cluster {
    pub(crate) fn new(count: usize, rails: usize) -> Option<Self> {
        let (hosts, sandbox) = (Hosts::new(count, rails)?, Sandbox::new());
        fs::write(sandbox.path().join("token"), TOKEN).unwrap();
        hosts.run_on_switches("ip address add 10.0.0.100/24 dev switch0; ip link set lo up");
        let boot = |host: usize| {
            let script = format!("{MOVE_IN}; ip link set lo up; echo up; exec cat");
            let mut command = sandbox.command("env");
            command.args(hosts.entering(host)).args(APART);
            let first = Child::spawn(command.args([script, format!("node{}", host + 1)]));
            wait_until("a machine", || !first.stdout().is_empty());
            let inside = fs::read_to_string(format!("/proc/{0}/task/{0}/children", first.pid()));
            let target = format!("--target={}", inside.unwrap().trim());
            let entry = [
                "nsenter",
                &target,
                "--all",
                "--preserve-credentials",
                "--wd=.",
            ];
            let mut agent = sandbox.command("env");
            (agent
                .env_remove("FABTRACE_RUN_DIR")
                .args(entry)
                .arg(support::command()))
            .args(["agent", "--listen", "0.0.0.0:9470", "--token-file", "token"]);
            (
                Some([first, Agent::of(&mut agent).process]),
                entry.map(str::to_owned).to_vec(),
            )
        };
        let (machines, entries) = (0..count).map(boot).unzip();
        Some(Self {
            sandbox,
            machines,
            entries,
            hosts,
        })
    }

    /// Puts each rank on its machine, with one NIC. In a pod, all that it has goes when it ends.
    pub(crate) fn place(&self, job: Job, machines: &[usize], nic: &str, in_pods: bool) -> Job {
        let place = |job: Job, (rank, &machine): (usize, &usize)| {
            let mut words = self.entries[machine].clone();
            if !in_pods {
                return job.wrap(rank, &words);
            }
            words.extend(APART.map(str::to_owned));
            words.extend([
                format!(r#"{MOVE_IN}; "$@"; exit"#),
                format!("worker-{rank}"),
            ]);
            (job.wrap(rank, &words)).rank_env(rank, "POD_NAME", format!("worker-{rank}-x7k2p"))
        };
        (machines.iter().enumerate().fold(job, place))
            .env("FI_TCP_IFACE", nic)
            .env("FI_NET_IFACE", nic)
            .env("FABTRACE_RUN_DIR", "auto")
            .env("FABTRACE_DIR", "/dev/shm/out")
    }

    /// Cuts a machine off, and then ends it.
    pub(crate) fn pull_plug(&mut self, machine: usize) {
        (self.hosts).run_on_switches(&format!("ip link set port0-{} down", machine + 1));
        self.machines[machine] = None;
    }

    /// A command on the machine that watches the others.
    pub(crate) fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = self.sandbox.command("env");
        command.args(self.hosts.entering_switches()).arg(program);
        command
    }

    /// `fabtrace` there, asking all agents.
    pub(crate) fn fabtrace(&self, words: &[&str]) -> Command {
        let agents = format!("--agents=10.0.0.[1-{}]", self.machines.len());
        let mut command = self.command(support::command());
        command
            .args([words[0], &agents, "--token-file=token"])
            .args(&words[1..]);
        command
    }
}
