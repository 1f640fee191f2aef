//! Diagnoses a generated hang through 51 and through 512 agents, and prints the time and memory that takes.
//!
//! The agents are real, and all run in this process on loopback. Each has the records of eight ranks.

#[path = "../../../analysis/diagnose/benches/scale/job.rs"]
mod job;

use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use fabtrace_agent::{Agent, Scope};
use fabtrace_cluster::Fleet;
use fabtrace_diagnose::{Kind, Options};
use fabtrace_http::{Client, Server};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::job::{CULPRIT, PER_HOST};

const ROUNDS: usize = 3;

fn main() {
    let limit = getrlimit(Resource::Nofile);
    let current = limit.maximum;
    setrlimit(Resource::Nofile, Rlimit { current, ..limit })
        .expect("the soft limit may be the hard");
    // Measuring in a process of its own keeps the agents out of the peak memory.
    if let [_, flag, agents] = &Vec::from_iter(env::args())[..]
        && flag == "--measure"
    {
        return measure(agents);
    }
    let dir = tempfile::tempdir().expect("there is a temporary folder");
    let lists = [51, 512].map(|hosts| {
        let scene = job::generate(hosts * PER_HOST);
        let start = |host: usize| {
            let folder = dir.path().join(format!("{hosts}-{host}"));
            fs::create_dir(&folder).expect("the folder is writable");
            scene.save(&folder, host * PER_HOST..(host + 1) * PER_HOST);
            let server = Server::bind(([127, 0, 0, 1], 0).into()).expect("loopback has a port");
            let address = server.address().expect("it listens").to_string();
            Agent::start(
                server,
                format!("node{host}"),
                Scope::Folder(folder),
                Vec::new(),
            );
            address
        };
        Vec::from_iter((0..hosts).map(start)).join(",")
    });
    // A rank's summary is made once it has been dead for a while, as its own host would do.
    std::thread::sleep(std::time::Duration::from_secs(10));
    for agents in lists.iter().cycle().take(2 * ROUNDS) {
        let mut command = Command::new(env::current_exe().expect("the benchmark has a path"));
        assert!(
            command
                .args(["--measure", agents])
                .status()
                .is_ok_and(|it| it.success())
        );
    }
}

fn measure(agents: &str) {
    let began = Instant::now();
    let hosts = agents.parse().expect("it is a list");
    let mut fleet = Fleet::new(&hosts, 0, Client::default()).expect("it starts");
    let report = fleet.diagnose(&Options::default()).expect("they answer");
    let took = began.elapsed().as_secs_f64();
    let (first, ranks) = (&report.findings[0], report.processes.len());
    assert_eq!(
        (first.kind, first.culprit.rank, report.missing),
        (Kind::NeverPosted, Some(CULPRIT as i32), 0)
    );
    let (agents, peak) = (ranks / PER_HOST, job::peak_mib());
    println!(
        "{agents:>4} agents: {took:.2} s ({:.1} ms each), {peak} MiB at most ({:.2} each)",
        took * 1e3 / agents as f64,
        peak as f64 / agents as f64,
    );
}
