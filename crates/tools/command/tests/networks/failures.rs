//! A connection that cannot be made says between which addresses, and why.

use crate::interfaces::add_bridges;
use crate::rig::*;

const WAY: &str = "from net0 (10.0.0.1) to 10.0.0.2:";

fn filter(rule: &str) -> String {
    format!("nft 'table inet f {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}'")
}

#[test]
fn a_refused_dial_is_not_taken_for_a_death() {
    on_each_libfabric(|new| {
        let Some((job, hosts)) = new(1) else { return };
        hosts.run_on(1, &filter("meta l4proto tcp reject with tcp reset"));
        let mut trial = Trial::start(job);
        trial.fails_with(0, &[WAY, "refused the dial", "firewall"]);
        trial.blames_the_way("which was running", "firewalls");
    });
}

#[test]
fn a_dial_that_is_dropped_points_at_routes_and_firewalls() {
    on_each_libfabric(|new| {
        let Some((job, hosts)) = new(1) else { return };
        hosts.run_on(1, &filter("meta l4proto tcp drop"));
        let mut trial = Trial::start(job.env("FABTRACE_TIMEOUT", "2s"));
        trial.fails_with(0, &[WAY, "does not answer", "firewalls"]);
        trial.blames_the_way("which was running", "firewalls");
    });
}

#[test]
fn a_dial_with_no_route_says_so() {
    on_each_libfabric(|new| {
        let Some((job, hosts)) = new(1) else { return };
        hosts.run_on(0, "ip route flush dev net0");
        let mut trial = Trial::start(job);
        trial.fails_with(0, &[WAY, "no route"]);
        trial.blames_the_way("which was running", "routes");
    });
}

#[test]
fn a_dial_that_reaches_our_own_host_says_so() {
    on_each_libfabric(|new| {
        // With a narrow range, it finds another listener of ours there, and is not refused.
        for ports in ["0", "50001"] {
            let Some((job, hosts)) = new(1) else { return };
            add_bridges(&hosts);
            let job = unnamed(job).env("NCCL_SOCKET_IFNAME", "br-");
            let job = (job.env("FI_TCP_PORT_HIGH_RANGE", ports))
                .env("FI_TCP_PORT_LOW_RANGE", ports.replace('1', "0"));
            let mut trial = Trial::start(job.env("FABTRACE_TIMEOUT", "2s"));
            let way = "from br-5f2c (172.18.0.1) to 172.18.0.1:";
            trial.fails_with(0, &[way, "this host has that address too"]);
            trial.blames_the_way("which was running", "NCCL_SOCKET_IFNAME");
        }
    });
}

#[test]
fn a_path_that_drops_only_large_packets_points_at_the_mtu() {
    on_each_libfabric(|new| {
        let Some((job, hosts)) = new(1) else { return };
        hosts.run_on(1, &filter("meta length gt 1400 drop"));
        let mut trial = Trial::start(job.env("FABTRACE_TIMEOUT", "3s"));
        trial.fails_with(0, &[WAY, "no large one", "MTU"]);
        trial.fails_with(1, &["from net0 (10.0.0.2) to 10.0.0.1:", "MTU"]);
        trial.blames_the_way("carries only small messages", "MTU");
    });
}

#[test]
fn a_second_rail_that_never_worked_is_named_with_its_addresses() {
    on_each_libfabric(|new| {
        let Some((job, hosts)) = new(2) else { return };
        hosts.cut(&[1]);
        let job = job.env("FABTRACE_FAILOVER", "off");
        let mut trial = Trial::start(job.env("FABTRACE_TIMEOUT", "3s"));
        let way = "on rail 1, from net1 (10.0.1.1) to 10.0.1.2:";
        trial.fails_with(0, &[way, "routes, firewalls"]);
        trial.fails_with(1, &["the peer reports: "]);

        let Some((job, hosts)) = new(2) else { return };
        hosts.cut(&[1]);
        let warnings = Trial::start(job).succeeds().concat();
        assert!(
            warnings.contains("is lost, from net1 (10.0.1.2) to 10.0.1.1:"),
            "{warnings}"
        );
    });
}
