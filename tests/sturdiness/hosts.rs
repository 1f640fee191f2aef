//! Two hosts that are network namespaces, with a veth pair for each rail and no other way out.

use std::process::Command;

use support::{Child, Job, program, skip, wait_until};

const RAILS: usize = 2;

/// Each namespace lasts as long as a process that waits for its input to end.
pub(crate) struct Hosts([Child; 2]);

impl Hosts {
    /// Makes them, or skips loudly where this user may not.
    pub(crate) fn new() -> Option<Self> {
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
        let first = hold(&mut unshare());
        let second = hold(inside(&first).args(["unshare", "--net"]));
        let hosts = Self([first, second]);
        for rail in 0..RAILS {
            let (name, peer) = (format!("name net{rail}"), hosts.0[1].pid());
            hosts.run(
                0,
                &format!("ip link add {name} type veth peer {name} netns {peer}"),
            );
            for host in 0..2 {
                let address = format!("10.0.{rail}.{}/24 dev net{rail}", host + 1);
                hosts.run(
                    host,
                    &format!("ip address add {address}; ip link set net{rail} up"),
                );
            }
        }
        Some(hosts)
    }

    /// Puts a rank on each host.
    pub(crate) fn place(&self, job: Job) -> Job {
        (0..2)
            .fold(job, |job, host| job.wrap(host, &entering(&self.0[host])))
            .env("FI_TCP_IFACE", "net0,net1")
            .env("FI_NET_IFACE", "net0,net1")
            .env("FABTRACE_FORCE_NUM_RAILS", RAILS.to_string())
            .env("FABTRACE_PROMETHEUS_ADDR", "0.0.0.0:0")
    }

    /// Drops each packet that arrives on these rails, so that neither sender is told.
    pub(crate) fn cut(&self, rails: &[usize]) {
        let drop = |rail| format!("iifname net{rail} drop;");
        let rules = String::from_iter(rails.iter().map(drop));
        let chain = format!("chain input {{ type filter hook input priority 0; {rules} }}");
        (0..2).for_each(|host| self.run(host, &format!("nft 'table inet cut {{ {chain}; }}'")));
    }

    pub(crate) fn mend(&self) {
        (0..2).for_each(|host| self.run(host, "nft delete table inet cut"));
    }

    fn run(&self, host: usize, script: &str) {
        let script = format!("PATH=$PATH:/usr/sbin; {script}");
        Child::run(inside(&self.0[host]).args(["sh", "-ec", &script])).success();
    }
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
