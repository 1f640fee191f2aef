//! The right interface, address and port is used.

use support::Hosts;

use crate::rig::*;

/// Gives each host the same bridges, whose names sort first and last, and a NIC with no carrier.
pub(crate) fn add_bridges(hosts: &Hosts) {
    let script = "
        for guest in br-5f2c:172.18.0.1 virbr0:192.168.122.1; do
            name=${guest%:*}
            ip link add $name up type bridge
            ip link add in-$name up master $name type veth peer name out-$name
            ip link set out-$name up
            ip address add ${guest#*:}/24 dev $name
        done
        ip link add dead0 up type veth peer name dead1
        ip address add 10.7.0.1/24 dev dead0
        ip link set lo up
        for name in br-5f2c virbr0 net0; do
            until ip link show $name | grep -q 'state UP'; do sleep 0.05; done
        done";
    (0..2).for_each(|host| hosts.run_on(host, script));
}

/// Adds `fd00::N` to each host, and takes IPv4 from the second.
fn add_ipv6(hosts: &Hosts) {
    hosts.run_on(0, "ip address add fd00::1/64 dev net0 nodad");
    hosts.run_on(1, "ip address add fd00::2/64 dev net0 nodad");
    hosts.run_on(1, "ip -4 address flush dev net0");
}

#[test]
fn nccl_socket_ifname_is_followed_and_bridges_are_passed_over() {
    on_each_libfabric(|new| {
        for filter in ["", "net", "=net0", "^docker,lo,br-,virbr"] {
            let Some((job, hosts)) = new(1) else { return };
            add_bridges(&hosts);
            let job = unnamed(job).env("NCCL_SOCKET_IFNAME", filter);
            assert_eq!(Trial::start(job).succeeds(), [""; 0], "{filter}");
        }
    });
}

#[test]
fn a_bridge_with_the_default_route_is_used_whatever_its_name() {
    on_each_libfabric(|new| {
        let Some((job, hosts)) = new(1) else { return };
        add_bridges(&hosts);
        for host in 0..2 {
            let script = format!(
                "ip link add br-0 up type bridge
                ip address flush dev net0
                ip link set net0 master br-0
                ip address add 10.0.0.{}/24 dev br-0
                ip route add default dev br-0
                until ip link show br-0 | grep -q 'state UP'; do sleep 0.05; done",
                host + 1
            );
            hosts.run_on(host, &script);
        }
        assert_eq!(Trial::start(unnamed(job)).succeeds(), [""; 0]);
    });
}

#[test]
fn every_port_is_in_the_range_that_a_firewall_opens() {
    on_each_libfabric(|new| {
        let Some((job, hosts)) = new(2) else { return };
        let rules = "type filter hook input priority 0; \
                     tcp flags & (syn | ack) == syn tcp dport != 50000-50100 drop;";
        for host in 0..2 {
            hosts.run_on(
                host,
                &format!("nft 'table inet f {{ chain c {{ {rules} }}; }}'"),
            );
        }
        let job = job.env("FI_TCP_PORT_LOW_RANGE", "50000");
        Trial::start(job.env("FI_TCP_PORT_HIGH_RANGE", "50100")).succeeds();
    });
}

#[test]
fn a_range_with_too_few_ports_is_named_at_both_ends() {
    on_each_libfabric(|new| {
        let Some((job, _hosts)) = new(1) else { return };
        let job = job.rank_env(1, "FI_TCP_PORT_LOW_RANGE", "50000");
        let mut trial = Trial::start(job.rank_env(1, "FI_TCP_PORT_HIGH_RANGE", "50000"));
        for rank in 0..2 {
            trial.fails_with(rank, &["ports 50000 to 50000 are all in use"]);
        }
    });
}

#[test]
fn two_rails_on_one_subnet_get_one_warning_whose_advice_ends_it() {
    on_each_libfabric(|new| {
        for follows_advice in [false, true] {
            let Some((job, hosts)) = new(2) else { return };
            hosts.run_on_switches("for n in 1 2; do ip link set port1-$n master switch0; done");
            for (host, n) in [(0, 1), (1, 2)] {
                let moved =
                    format!("ip address flush net1; ip address add 10.0.0.1{n}/24 dev net1");
                hosts.run_on(host, &moved);
                let advice = format!(
                    "ip route add 10.0.0.0/24 dev net1 table 101
                     ip rule add from 10.0.0.1{n} table 101
                     echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore"
                );
                hosts.run_on(host, if follows_advice { &advice } else { "true" });
            }
            let warnings = Trial::start(job).succeeds();
            if follows_advice {
                assert_eq!(warnings, [""; 0]);
                // Half of each of the two large messages.
                let carries = "awk '/net1/ { exit $2 < 1000000 }' /proc/self/net/dev";
                hosts.run_on(1, carries);
                continue;
            }
            let [warning] = &warnings[..] else {
                panic!("{warnings:?}");
            };
            let advice = "10.0.0.0/24 dev net1 table 101; ip rule add from 10.0.0.12 table 101";
            for words in ["net0 and net1 are on one subnet", advice, "arp_ignore=1"] {
                assert!(warning.contains(words), "{warning}");
            }
        }
    });
}

#[test]
fn a_dual_stack_host_reaches_one_with_only_ipv6() {
    on_each_libfabric(|new| {
        let Some((job, hosts)) = new(1) else { return };
        add_ipv6(&hosts);
        Trial::start(job.env("NCCL_SOCKET_FAMILY", "AF_INET6")).succeeds();

        let Some((job, hosts)) = new(1) else { return };
        add_ipv6(&hosts);
        let mut trial = Trial::start(job);
        trial.fails_with(0, &["fd00::2", "NCCL_SOCKET_FAMILY"]);
        trial.blames_the_way("could not connect", "NCCL_SOCKET_IFNAME");
    });
}

#[test]
fn an_interface_with_only_a_link_local_address_is_named_as_such() {
    on_each_libfabric(|new| {
        let Some((job, hosts)) = new(1) else { return };
        for host in 0..2 {
            hosts.run_on(
                host,
                "ip address flush net0; ip address add fe80::1/64 dev net0 nodad",
            );
        }
        Trial::start(job).fails_with(1, &["net0 has only the link-local address fe80::"]);
    });
}
