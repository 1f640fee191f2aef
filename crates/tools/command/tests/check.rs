//! `fabtrace check`, between hosts that are network namespaces.

use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use support::{Child, Finished, Hosts, Sandbox, Signal, wait_until};

/// Slow enough that the wire is the limit, however busy the CPUs are.
const MBITS: u32 = 100;
const PROMISED: Duration = Duration::from_secs(30);

/// Hosts that meet over `net0`, and test the NICs from `net0` or from `net1` on.
struct Cluster {
    hosts: Hosts,
    count: usize,
    nics: Vec<String>,
    sandbox: Sandbox,
    _turn: Option<MutexGuard<'static, ()>>,
}

impl Cluster {
    fn new(count: usize, tested: std::ops::Range<usize>) -> Option<Self> {
        // All hosts share this machine's CPUs, and must each start libfabric within the check's time.
        static LARGE: Mutex<()> = Mutex::new(());
        let turn = (count > 3).then(|| LARGE.lock().unwrap_or_else(PoisonError::into_inner));
        let hosts = Hosts::new(count, tested.end)?;
        for host in 0..count {
            (tested.clone()).for_each(|rail| hosts.shape(host, rail, MBITS));
        }
        Some(Self {
            hosts,
            count,
            nics: tested.map(|rail| format!("net{rail}")).collect(),
            sandbox: Sandbox::new(),
            _turn: turn,
        })
    }

    /// The check of one host, with the name `nodeN` and the variables of torchrun.
    fn command(&self, rank: usize) -> Command {
        self.command_as(rank, &format!("node{rank}"))
    }

    fn command_as(&self, rank: usize, name: &str) -> Command {
        let [enter, arguments @ ..] = self.hosts.entering(rank);
        // `hostname` would refuse some of these names.
        let named = r#"python3 -Sc 'import os, socket; socket.sethostname(os.environ["NAME"])'"#;
        let limit = r#"ulimit -n "${DESCRIPTORS:-1024}""#;
        let mut command = self.sandbox.command(enter);
        command
            .args(arguments)
            .args(["unshare", "--uts", "sh", "-ec"])
            .args([&format!(r#"{named}; {limit}; exec "$@""#), "sh"])
            .arg(support::command())
            .arg("check")
            .env("NAME", name)
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", self.count.to_string())
            .envs([("MASTER_ADDR", "10.0.0.1"), ("MASTER_PORT", "29500")])
            .envs(["FI_TCP_IFACE", "FI_NET_IFACE"].map(|name| (name, self.nics.join(","))))
            .env("FABTRACE_FORCE_NUM_RAILS", self.nics.len().to_string());
        command
    }

    /// Runs it on all hosts with `--json`, and gives the one verdict.
    fn check(&self) -> Verdict {
        self.check_with(|_, _| {})
    }

    fn check_with(&self, prepare: impl Fn(usize, &mut Command)) -> Verdict {
        Verdict::of(&run((0..self.count).map(|rank| {
            let mut command = self.command(rank);
            prepare(rank, command.arg("--json"));
            command
        })))
    }

    /// Has one host's firewall treat what comes in by `net1` with these rules.
    fn firewall(&self, host: usize, rules: &str) {
        let chain = format!(
            "type filter hook input priority 0; iifname != net1 accept; \
             ct state established accept; {rules};"
        );
        let script = format!("nft 'table inet wall {{ chain input {{ {chain} }}; }}'");
        self.hosts.run_on(host, &script);
    }
}

/// Runs the commands at once, and sees that all end as soon as is promised.
fn run(commands: impl IntoIterator<Item = Command>) -> Vec<Finished> {
    let start = |mut command| Child::spawn(&mut command);
    let mut children = Vec::from_iter(commands.into_iter().map(start));
    let began = Instant::now();
    let ends = children.iter_mut().map(Child::finish).collect();
    assert!(began.elapsed() < PROMISED, "{:?}", began.elapsed());
    ends
}

struct Verdict(Value);

impl Verdict {
    /// Sees that only the first host printed, and that all have the status that fits.
    #[track_caller]
    fn of(ends: &[Finished]) -> Self {
        let report: Value = serde_json::from_str(&ends[0].stdout).expect(&ends[0].stderr);
        let status = i32::from(report["verdict"] != "healthy");
        assert!(ends[1..].iter().all(|it| it.stdout.is_empty()), "{ends:#?}");
        assert!(
            ends.iter().all(|it| it.status.code() == Some(status)),
            "{ends:#?}"
        );
        Self(report)
    }

    /// Asserts these findings and no others. Each is its kind and culprits, as `slow 3:net1`, and
    /// some words of its evidence or advice.
    #[track_caller]
    fn has(&self, expected: &[(&str, &str)]) {
        let list = |value: &Value| value.as_array().unwrap().clone();
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let culprit = |it: &Value| {
            let nics = list(&it["nics"])
                .into_iter()
                .map(|it| format!(":{}", text(&it)));
            format!(" {}{}", it["rank"], String::from_iter(nics))
        };
        let brief = |it: &Value| {
            text(&it["kind"]) + &String::from_iter(list(&it["culprits"]).iter().map(culprit))
        };
        let findings = list(&self.0["findings"]);
        let briefs = Vec::from_iter(expected.iter().map(|(brief, _)| *brief));
        assert_eq!(
            Vec::from_iter(findings.iter().map(brief)),
            briefs,
            "{:#}",
            self.0
        );
        for (finding, (_, words)) in findings.iter().zip(expected) {
            let said = format!("{} {}", finding["evidence"], finding["advice"]);
            assert!(said.contains(words), "no {words:?} in {finding:#}");
        }
    }
}

#[test]
fn eight_healthy_hosts_pass() {
    let Some(cluster) = Cluster::new(8, 0..2) else {
        return;
    };
    let healthy = json!({"verdict": "healthy", "hosts": 8, "findings": []});
    assert_eq!(cluster.check().0, healthy);
    assert!(!cluster.sandbox.dir().exists(), "it leaves no files");
}

#[test]
fn eight_healthy_hosts_pass_where_the_cpus_are_the_limit() {
    let Some(cluster) = Cluster::new(8, 0..1) else {
        return;
    };
    (0..8).for_each(|host| cluster.hosts.run_on(host, "tc qdisc del dev net0 root"));
    cluster.check().has(&[]);
}

#[test]
fn an_unplugged_host_is_named() {
    let Some(cluster) = Cluster::new(8, 0..1) else {
        return;
    };
    cluster.hosts.run_on_switches("ip link set port0-6 down");
    cluster.check().has(&[("absent 5", "cable")]);
}

#[test]
fn a_nic_that_leads_nowhere_is_told_from_one_with_no_route() {
    let Some(cluster) = Cluster::new(8, 0..2) else {
        return;
    };
    cluster
        .hosts
        .run_on_switches("ip link set port1-1 nomaster");
    cluster.hosts.run_on(6, "ip route del 10.0.1.0/24");
    cluster.check().has(&[
        ("cannot_connect 0:net1", "Check the cable"),
        ("cannot_connect 6:net1", "addresses and routes"),
    ]);
}

#[test]
fn firewalls_are_found_though_they_let_their_hosts_dial_out() {
    let Some(cluster) = Cluster::new(8, 1..2) else {
        return;
    };
    cluster.firewall(2, "drop");
    cluster.firewall(7, "meta l4proto tcp reject with tcp reset");
    cluster.check().has(&[
        ("cannot_connect 2:net1", "firewall that drops"),
        ("cannot_connect 7:net1", "Open the firewall"),
    ]);
}

#[test]
fn an_mtu_black_hole_is_found_on_the_way_to_the_meeting_place() {
    let Some(cluster) = Cluster::new(8, 0..2) else {
        return;
    };
    // A veth passes a batch of segments whatever its MTU, as no wire does.
    (0..8).for_each(|host| {
        cluster
            .hosts
            .run_on(host, "ip link set net0 gso_max_segs 1")
    });
    cluster
        .hosts
        .run_on_switches("ip link set port0-4 mtu 1400");
    cluster.check().has(&[("stuck 3:net0", "MTU")]);
}

#[test]
fn a_nic_at_a_tenth_of_the_speed_is_named_with_its_host() {
    let Some(cluster) = Cluster::new(8, 0..2) else {
        return;
    };
    cluster.hosts.shape(4, 1, MBITS / 10);
    let verdict = cluster.check();
    verdict.has(&[("slow 4:net1", "At best it sent")]);
    assert_eq!(verdict.0["findings"][0]["culprits"][0]["host"], "node4");
}

#[test]
fn two_hosts_are_both_named_and_their_names_stay_plain_text() {
    let Some(cluster) = Cluster::new(2, 1..2) else {
        return;
    };
    cluster.hosts.run_on(1, "ip route del 10.0.1.0/24");
    let ends = run([cluster.command(0), cluster.command_as(1, "a\x1b[2J\nb")]);
    let text = &ends[0].stdout;
    let summary = r"Over net1, connections fail between ranks 0 and 1 (node0 and a\u{1b}[2J\nb).";
    assert_eq!(text.lines().next(), Some(summary), "{text}");
    assert!(
        text.contains("The plugin said: ") && !text.contains('\x1b'),
        "{text}"
    );
}

#[test]
fn settings_that_will_bite_are_reported_once_and_the_rest_is_still_tested() {
    let Some(cluster) = Cluster::new(6, 0..2) else {
        return;
    };
    cluster.hosts.shape(0, 0, MBITS / 10);
    let verdict = cluster.check_with(|rank, command| {
        match rank {
            1 | 2 => command.env("FABTRACE_TIMEOT", "5"),
            3 => command.env("FABTRACE_EAGER_MAX_SIZE", "huge"),
            4 => command.envs([("FI_TCP_IFACE", "net0"), ("FI_NET_IFACE", "net0")]),
            _ => command,
        };
    });
    verdict.has(&[
        ("cannot_start 3", "FABTRACE_EAGER_MAX_SIZE"),
        ("mismatch 4", "1 device with 2 rails, on 1 NIC"),
        ("slow 0:net0", "At best it sent"),
        ("setting 1 2", "did you mean FABTRACE_TIMEOUT?"),
    ]);
}

#[test]
fn too_few_descriptors_or_ports_are_named_and_enough_ports_pass_a_firewall() {
    let Some(cluster) = Cluster::new(8, 1..2) else {
        return;
    };
    (0..8).for_each(|host| cluster.firewall(host, "tcp dport 50000-50100 accept; drop"));
    let range = |high| {
        [
            ("FI_TCP_PORT_LOW_RANGE", "50000"),
            ("FI_TCP_PORT_HIGH_RANGE", high),
        ]
    };
    let verdict = cluster.check_with(|rank, command| {
        command.envs(range("50100"));
        command.envs((rank == 6).then_some(("DESCRIPTORS", "280")));
    });
    verdict.has(&[("setting 6", "`ulimit -Hn` is 280")]);

    let verdict = cluster.check_with(|_, command| _ = command.envs(range("50004")));
    let said = verdict.0["findings"].to_string();
    assert!(said.contains("range of ports has 5"), "{said}");
}

#[test]
fn a_host_that_goes_silent_is_named_and_a_stranger_does_no_harm() {
    let Some(cluster) = Cluster::new(4, 0..1) else {
        return;
    };
    let start = |rank| Child::spawn(cluster.command(rank).arg("--json"));
    let mut children = vec![start(0), start(1)];
    // Rank 0's welcome has arrived, and the rounds cannot begin before the others come.
    let [enter, arguments @ ..] = cluster.hosts.entering(1);
    let mut sockets = Command::new(enter);
    (sockets.args(arguments)).args(["ss", "-Hti", "dst", "10.0.0.1:29501"]);
    wait_until("rank 1 to join", || {
        Child::run(&mut sockets).stdout.contains("bytes_received")
    });
    let mut frozen = children.pop().unwrap();
    frozen.signal(Signal::STOP);

    let endless = "head -c 1000000 /dev/zero > /dev/tcp/10.0.0.1/29501 || true";
    cluster.hosts.run_on(3, &format!("bash -c '{endless}'"));
    children.extend([start(2), start(3)]);

    let ends = Vec::from_iter(children.iter_mut().map(Child::finish));
    Verdict::of(&ends).has(&[("absent 1", "it did not answer")]);
    frozen.signal(Signal::CONT);
    assert_eq!(frozen.finish().status.code(), Some(1));
}

#[test]
fn a_host_that_is_started_wrongly_is_told_why() {
    let Some(cluster) = Cluster::new(2, 0..1) else {
        return;
    };
    let _leader = Child::spawn(&mut cluster.command(0));
    let ended = Child::run(cluster.command(1).env("WORLD_SIZE", "3"));
    let why = "node1 came as rank 1 of 3 hosts, but rank 0 counts 2";
    assert!(ended.stderr.contains(why), "{}", ended.stderr);
    assert_eq!(ended.status.code(), Some(2));
}

#[test]
fn hosts_meet_at_an_address_that_is_translated_on_its_way() {
    let Some(cluster) = Cluster::new(2, 0..1) else {
        return;
    };
    let rule = "type nat hook output priority -100; ip daddr 10.0.0.99 dnat to 10.0.0.1;";
    let script = format!("nft 'table ip service {{ chain out {{ {rule} }}; }}'");
    cluster.hosts.run_on(1, &script);
    let verdict = cluster.check_with(|_, command| _ = command.env("MASTER_ADDR", "10.0.0.99"));
    verdict.has(&[]);
}

#[test]
fn hosts_with_eight_nics_pass_within_a_hundred_ports() {
    let Some(cluster) = Cluster::new(4, 0..8) else {
        return;
    };
    let verdict = cluster.check_with(|_, command| {
        command.env("FABTRACE_FORCE_NUM_RAILS", "1");
        command.env("FI_TCP_PORT_LOW_RANGE", "50000");
        command.env("FI_TCP_PORT_HIGH_RANGE", "50100");
    });
    verdict.has(&[]);
}

#[test]
fn without_rank_0_the_next_gives_the_verdict() {
    let Some(cluster) = Cluster::new(3, 0..1) else {
        return;
    };
    let ends = run([1, 2].map(|rank| {
        let mut command = cluster.command(rank);
        command.arg("--json");
        command
    }));
    Verdict::of(&ends).has(&[("absent 0 1", "the fault is at rank 0")]);
    let said = &ends[1].stderr;
    assert!(
        said.contains("could not join rank 0 at 10.0.0.1:29501"),
        "{said}"
    );
}

#[test]
fn alone_it_checks_this_host() {
    let sandbox = Sandbox::new();
    let check = || {
        let mut command = sandbox.fabtrace(&["check"]);
        command.env_remove("WORLD_SIZE");
        command
    };
    let text = Child::run(&mut check()).success().stdout;
    assert!(
        text.starts_with("Healthy. Tested 1 NIC within this host"),
        "{text}"
    );

    let ended = Child::run(check().arg("--json").env("FI_PROVIDER", "none-such"));
    Verdict::of(&[ended]).has(&[("cannot_start 0", "fabtrace info")]);

    let conf = sandbox.path().join("nccl.conf");
    std::fs::write(&conf, "# FI_PROVIDER=tcp\nFABTRACE_TIMEOT=5\n").unwrap();
    let ended = Child::run(check().arg("--json").env("NCCL_CONF_FILE", conf));
    Verdict::of(&[ended]).has(&[("setting 0", "did you mean FABTRACE_TIMEOUT?")]);

    let ended = Child::run(check().env("RANK", "3"));
    assert_eq!(ended.status.code(), Some(2));
    assert!(ended.stderr.contains("WORLD_SIZE"), "{}", ended.stderr);
}
