//! Hosts that are network namespaces, with a switch for each rail and no other way out.

use std::process::Command;

use crate::{Child, Job, program, skip, wait_until};

/// Each namespace lasts as long as a process that waits for its input to end.
#[derive(Debug)]
pub struct Hosts {
    hosts: Vec<Child>,
    switches: Child,
    rails: usize,
}

impl Hosts {
    /// Makes them, with the NICs `net0`, `net1` and so on; or skips loudly where this user may not.
    pub fn new(count: usize, rails: usize) -> Option<Self> {
        program("ip").and(program("nft"))?;
        let unshare = || {
            let mut unshare = Command::new("unshare");
            unshare.args(["--map-root-user", "--net"]);
            unshare
        };
        if !Child::run(unshare().arg("true")).status.success() {
            skip("this user may not make namespaces");
            return None;
        }
        let switches = hold(&mut unshare());
        let host = |_| hold(inside(&switches).args(["unshare", "--net"]));
        let hosts = (0..count).map(host).collect();
        let hosts = Self {
            hosts,
            switches,
            rails,
        };
        (0..rails).for_each(|rail| hosts.wire(rail));
        Some(hosts)
    }

    /// Puts a rank on each host.
    pub fn place(&self, job: Job) -> Job {
        let nics = Vec::from_iter((0..self.rails).map(|rail| format!("net{rail}"))).join(",");
        (self.hosts.iter().enumerate())
            .fold(job, |job, (rank, host)| job.wrap(rank, &entering(host)))
            .env("FI_TCP_IFACE", &nics)
            .env("FI_NET_IFACE", &nics)
            .env("FABTRACE_FORCE_NUM_RAILS", self.rails.to_string())
            .env("FABTRACE_PROMETHEUS_ADDR", "0.0.0.0:0")
    }

    /// Runs a shell script on one host, as its root.
    pub fn run_on(&self, host: usize, script: &str) {
        run(&self.hosts[host], script);
    }

    /// The same where the switches are. Host *h* has the port `portR-N` of `switchR`, and the address
    /// `10.0.R.N`, where N is *h* + 1.
    pub fn run_on_switches(&self, script: &str) {
        run(&self.switches, script);
    }

    /// The words that start a command on one host.
    pub fn entering(&self, host: usize) -> [String; 5] {
        entering(&self.hosts[host])
    }

    /// The words that start a command where the switches are.
    pub fn entering_switches(&self) -> [String; 5] {
        entering(&self.switches)
    }

    /// Drops each packet that arrives on these rails, so that no sender is told.
    pub fn cut(&self, rails: &[usize]) {
        let drop = |rail| format!("iifname net{rail} drop;");
        let rules = String::from_iter(rails.iter().map(drop));
        let chain = format!("chain input {{ type filter hook input priority 0; {rules} }}");
        for host in &self.hosts {
            run(host, &format!("nft 'table inet cut {{ {chain}; }}'"));
        }
    }

    /// Undoes [`cut`](Self::cut).
    pub fn mend(&self) {
        for host in &self.hosts {
            run(host, "nft delete table inet cut");
        }
    }

    /// Limits what one NIC sends.
    pub fn shape(&self, host: usize, rail: usize, mbits: u32) {
        let bucket = format!("tbf rate {mbits}mbit burst 16kb latency 500ms");
        run(
            &self.hosts[host],
            &format!("tc qdisc replace dev net{rail} root {bucket}"),
        );
    }

    fn wire(&self, rail: usize) {
        let switch = format!("switch{rail}");
        run(
            &self.switches,
            &format!("ip link add {switch} up type bridge"),
        );
        for (number, host) in (1..).zip(&self.hosts) {
            let port = format!("port{rail}-{number} up master {switch}");
            let nic = format!("name net{rail} netns {}", host.pid());
            run(
                &self.switches,
                &format!("ip link add {port} type veth peer {nic}"),
            );
            let address = format!("10.0.{rail}.{number}/24 dev net{rail}");
            run(
                host,
                &format!("ip address add {address}; ip link set net{rail} up"),
            );
        }
    }
}

fn run(holder: &Child, script: &str) {
    let script = format!("PATH=$PATH:/usr/sbin; {script}");
    Child::run(inside(holder).args(["sh", "-ec", &script])).success();
}

/// Returns once the command is in its namespace.
fn hold(command: &mut Command) -> Child {
    let holder = Child::spawn(command.args(["sh", "-c", "echo inside; exec cat"]));
    wait_until("a namespace", || !holder.stdout().is_empty());
    holder
}

fn entering(holder: &Child) -> [String; 5] {
    let target = format!("--target={}", holder.pid());
    [
        "nsenter",
        &target,
        "--user",
        "--net",
        "--preserve-credentials",
    ]
    .map(str::to_owned)
}

fn inside(holder: &Child) -> Command {
    let [program, arguments @ ..] = entering(holder);
    let mut command = Command::new(program);
    command.args(arguments);
    command
}
