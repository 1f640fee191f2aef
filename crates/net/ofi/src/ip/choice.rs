//! Chooses IP interfaces: those that tcp may use, and the one for lifelines.

use std::net::{IpAddr, Ipv4Addr};
use std::thread;
use std::time::{Duration, Instant};

use super::{Interface, tcp_variable};
use crate::filter::{self, items};
use crate::variable;

/// What the user's variables say of interfaces.
#[derive(Debug, Default)]
pub(crate) struct Wishes {
    /// libfabric's own list, with its variable. fabtrace applies it itself, because libfabric takes
    /// only one name and does not say if that one is unknown.
    named: Option<(String, String)>,
    /// `NCCL_SOCKET_IFNAME`.
    filter: Option<String>,
    /// `NCCL_SOCKET_FAMILY`.
    family: Option<String>,
}

/// The interfaces that tcp is to use.
#[derive(Debug)]
pub(crate) struct Chosen {
    pub(crate) interfaces: Vec<Interface>,
    pub(crate) warning: Option<String>,
}

impl Wishes {
    pub(crate) fn from_env(provider: &str) -> Self {
        Self {
            named: tcp_variable(provider, "IFACE"),
            filter: variable("NCCL_SOCKET_IFNAME").filter(|filter| filter.len() > 1),
            family: variable("NCCL_SOCKET_FAMILY"),
        }
    }

    /// Chooses among the addresses that are `up`.
    pub(crate) fn for_tcp(&self, up: &[Interface], excluded: &[String]) -> Result<Chosen, String> {
        let usable = self.one_each(up);
        if let Some((variable, list)) = &self.named {
            let mut interfaces = Vec::new();
            for name in items(list) {
                let found = usable.iter().find(|interface| interface.name == name);
                let found = found.ok_or_else(|| {
                    let why = self.why_none(up, |other| other == name);
                    format!("{variable} names {name:?}, which is not up with an address: {why}")
                })?;
                interfaces.extend((!interfaces.contains(found)).then(|| found.clone()));
            }
            let warning = None;
            return Ok(Chosen {
                interfaces,
                warning,
            });
        }
        let is_excluded = |it: &Interface| excluded.iter().any(|name| it.is_or_aliases(name));
        let is_allowed = |it: &Interface| !it.ip.is_loopback() && !is_excluded(it);
        let mut interfaces = match &self.filter {
            Some(filter) => first_tier(&self.matching(up, filter)?, &[&is_allowed, &|_| true]),
            None => first_tier(
                &usable,
                &[
                    // A hypervisor's own address is on a bridge.
                    &|it| is_allowed(it) && (!it.is_bridge || it.has_default_route),
                    &|it| is_allowed(it) && !is_for_guests(it),
                    &|it| it.ip.is_loopback(),
                ],
            ),
        };
        // Peers pair their rails by position, so the order must be the same on every host.
        interfaces.sort_by(|a, b| a.name.cmp(&b.name));
        let is_stranded = self.filter.is_none() && interfaces.iter().all(|it| it.ip.is_loopback());
        let is_wanted = |name: &str| {
            let mut own = up.iter().filter(|it| it.name == name);
            own.any(|it| is_allowed(it) && !it.is_bridge)
        };
        let warning = self.unusable(up, is_wanted).filter(|_| is_stranded);
        Ok(Chosen {
            interfaces,
            warning: warning.map(|why| format!("{why}, so only this host can be reached")),
        })
    }

    /// The address at which peers reach this host's lifelines, when the fabric itself is not IP. It
    /// is the one that NCCL's bootstrap picks, since peers are known to reach that one.
    pub(crate) fn for_lifelines(&self, up: &[Interface]) -> Result<IpAddr, String> {
        if let Some(filter) = &self.filter {
            return Ok(self.matching(up, filter)?[0].ip);
        }
        let is_plain = |it: &Interface| matches("^docker,lo,virbr", &it.name);
        let tier = first_tier(
            &self.one_each(up),
            &[
                &|it| matches("ib", &it.name),
                &|it| is_plain(it) && !is_for_guests(it),
                &is_plain,
                &|it| matches("docker", &it.name),
                &|it| matches("lo", &it.name),
                &|_| true,
            ],
        );
        Ok(tier.first().map_or(Ipv4Addr::LOCALHOST.into(), |it| it.ip))
    }

    /// At least one interface.
    fn matching(&self, up: &[Interface], filter: &str) -> Result<Vec<Interface>, String> {
        let mut usable = self.one_each(up);
        usable.retain(|interface| matches(filter, &interface.name));
        if usable.is_empty() {
            let why = self.why_none(up, |name| matches(filter, name));
            return Err(format!(
                "NCCL_SOCKET_IFNAME={filter:?} matches no interface that is up with an address: {why}"
            ));
        }
        Ok(usable)
    }

    /// Keeps one address of each interface, in order: its first IPv4 one, or else its first IPv6 one
    /// that means the same on another host.
    fn one_each(&self, up: &[Interface]) -> Vec<Interface> {
        let is_usable = |it: &&Interface| !it.is_link_local() && self.is_in_family(it.ip);
        let best = |name: &str| {
            let own = up.iter().filter(is_usable).filter(|it| it.name == name);
            own.min_by_key(|it| it.ip.is_ipv6())
        };
        let is_best = |this: &&Interface| best(&this.name) == Some(this);
        up.iter().filter(is_best).cloned().collect()
    }

    fn is_in_family(&self, ip: IpAddr) -> bool {
        match self.family.as_deref() {
            Some("AF_INET") => ip.is_ipv4(),
            Some("AF_INET6") => ip.is_ipv6(),
            _ => true,
        }
    }

    /// Why none of the interfaces that were wanted can be used.
    fn why_none(&self, up: &[Interface], is_wanted: impl Fn(&str) -> bool) -> String {
        self.unusable(up, is_wanted).unwrap_or_else(|| {
            let names = Vec::from_iter(self.one_each(up).into_iter().map(|it| it.name));
            format!("those that are: {names:?}")
        })
    }

    /// What is wrong with the addresses of a wanted interface, if one is up.
    fn unusable(&self, up: &[Interface], is_wanted: impl Fn(&str) -> bool) -> Option<String> {
        let wanted = up.iter().filter(|it| is_wanted(&it.name));
        let Interface { name, ip, .. } = wanted.max_by_key(|it| self.is_in_family(it.ip))?;
        Some(
            match self.family.as_ref().filter(|_| !self.is_in_family(*ip)) {
                Some(family) => format!("{name} has no address of NCCL_SOCKET_FAMILY={family}"),
                None => format!(
                    "{name} has only the link-local address {ip}, which fabtrace cannot use"
                ),
            },
        )
    }
}

/// Whether it is a bridge that leads only to this host's containers or virtual machines.
fn is_for_guests(it: &Interface) -> bool {
    let is_id = |id: &str| id.bytes().all(|digit| digit.is_ascii_hexdigit());
    let is_named_so = matches("docker,virbr,cni,podman,lxc,lxd", &it.name)
        || it.name.strip_prefix("br-").is_some_and(is_id);
    it.is_bridge && is_named_so && !it.has_default_route
}

/// The interfaces that pass the first test that any passes.
fn first_tier(all: &[Interface], tests: &[&dyn Fn(&Interface) -> bool]) -> Vec<Interface> {
    let mut tiers = (tests.iter()).map(|test| Vec::from_iter(all.iter().filter(|it| test(it))));
    let first = tiers.find(|tier| !tier.is_empty());
    first.into_iter().flatten().cloned().collect()
}

/// A port in a filter says nothing of an interface.
fn matches(filter: &str, name: &str) -> bool {
    filter::matches(filter, name, None)
}

/// Waits briefly for a named interface that has an address and no carrier. The kernel reports the
/// carrier up to a second after a link is made, as in a new container, and libfabric needs it.
pub(crate) fn await_carrier() {
    let Some((_, list)) = tcp_variable("net", "IFACE") else {
        return;
    };
    let lags = |found: &if_addrs::Interface| {
        !found.is_oper_up() && items(&list).any(|name| name == found.name)
    };
    let deadline = Instant::now() + Duration::from_secs(2);
    while if_addrs::get_if_addrs().is_ok_and(|all| all.iter().any(lags))
        && Instant::now() < deadline
    {
        thread::sleep(Duration::from_millis(20));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &[(&str, &str)] = &[
        ("lo", "127.0.0.1"),
        ("docker0", "172.17.0.1"),
        ("br-5f2c", "172.18.0.1"),
        ("eth1", "fe80::1"),
        ("eth1", "fd00::1"),
        ("eth0", "fd00::2"),
        ("eth0", "10.0.0.1"),
        ("eth10", "fe80::3"),
        ("br0", "10.9.0.1"),
        ("lo:0", "10.8.0.1"),
    ];
    /// Those that only some hosts have.
    const RARE: &[(&str, &str)] = &[
        ("br-bond0", "10.7.0.1"),
        ("vmbr0", "10.6.0.1"),
        ("wg0", "10.5.0.1"),
    ];

    fn up(names: &[&str]) -> Vec<Interface> {
        let all = HOST.iter().chain(RARE);
        let chosen =
            all.filter(|it| names.contains(&it.0) || names.is_empty() && HOST.contains(it));
        let interface = |&(name, ip): &(&str, &str)| Interface {
            name: name.into(),
            ip: ip.parse().unwrap(),
            prefix: 24,
            index: 0,
            is_bridge: matches("br,docker,vmbr", name),
            has_default_route: name == "vmbr0",
        };
        chosen.map(interface).collect()
    }

    /// `variables` is such as `IFNAME=eth FAMILY=AF_INET6`.
    fn wishes(variables: &str) -> Wishes {
        let value = |name| variables.split(' ').find_map(|it| it.strip_prefix(name));
        Wishes {
            named: value("IFACE=").map(|list| ("FI_TCP_IFACE".into(), list.into())),
            filter: value("IFNAME=").map(str::to_owned),
            family: value("FAMILY=").map(str::to_owned),
        }
    }

    /// The addresses, with the warning or else the error.
    fn tcp(names: &[&str], variables: &str) -> String {
        let excluded = ["lo".to_owned(), "docker0".to_owned()];
        match wishes(variables).for_tcp(&up(names), &excluded) {
            Ok(chosen) => {
                let ips = chosen.interfaces.iter().map(|it| it.ip.to_string());
                Vec::from_iter(ips.chain(chosen.warning)).join(" ")
            }
            Err(error) => error,
        }
    }

    #[test]
    fn tcp_takes_one_address_of_each_interface_that_the_variables_allow() {
        for (variables, expected) in [
            ("", "10.0.0.1 fd00::1"),
            ("IFACE=docker0,lo,lo, IFNAME=eth", "172.17.0.1 127.0.0.1"),
            ("IFNAME=eth", "10.0.0.1 fd00::1"),
            ("IFNAME==eth0:1", "10.0.0.1"),
            ("IFNAME=^br,eth1", "10.0.0.1"),
            ("IFNAME=lo", "127.0.0.1 10.8.0.1"),
            ("IFNAME==lo", "127.0.0.1"),
            ("IFNAME=br-", "172.18.0.1"),
            ("FAMILY=AF_INET6", "fd00::2 fd00::1"),
            ("FAMILY=AF_INET", "10.0.0.1"),
        ] {
            assert_eq!(tcp(&[], variables), expected, "{variables}");
        }
    }

    #[test]
    fn a_bridge_is_used_only_if_it_is_the_hosts_own_way_out() {
        assert_eq!(tcp(&["lo", "docker0", "br-5f2c"], ""), "127.0.0.1");
        assert_eq!(tcp(&["lo", "br-5f2c", "br0"], ""), "10.9.0.1");
        assert_eq!(tcp(&["lo", "br-5f2c", "br-bond0"], ""), "10.7.0.1");
        assert_eq!(tcp(&["br0", "vmbr0", "wg0"], ""), "10.6.0.1 10.5.0.1");
    }

    #[test]
    fn an_interface_that_cannot_be_used_is_named_with_the_reason() {
        for (names, variables, words) in [
            (&[][..], "IFACE=lo,eht0", "\"eht0\", which is not up"),
            (&[], "IFNAME==eth", "those that are: [\"lo\""),
            (&[], "IFACE=eth10", "only the link-local address fe80::3"),
            (&[], "IFNAME=eth10", "only the link-local address fe80::3"),
            (
                &[],
                "IFNAME=eth1 FAMILY=AF_INET",
                "no address of NCCL_SOCKET_FAMILY",
            ),
            (
                &["lo", "eth10"],
                "",
                "127.0.0.1 eth10 has only the link-local",
            ),
        ] {
            let said = tcp(names, variables);
            assert!(said.contains(words), "{variables}: {said}");
        }
    }

    #[test]
    fn lifelines_follow_nccls_variables() {
        let pick = |variables| (wishes(variables).for_lifelines(&up(&[]))).map(|it| it.to_string());
        assert_eq!(pick("").unwrap(), "fd00::1");
        assert_eq!(pick("IFNAME==eth0").unwrap(), "10.0.0.1");
        assert_eq!(pick("IFNAME==eth0 FAMILY=AF_INET6").unwrap(), "fd00::2");
        assert_eq!(pick("IFNAME=ib,doc").unwrap(), "172.17.0.1");
        assert_eq!(
            pick("IFNAME=^=lo,docker0,br-5f2c,eth1").unwrap(),
            "10.0.0.1"
        );
        assert!(pick("IFNAME==eth").is_err());
        let on_a_bridge = wishes("").for_lifelines(&up(&["br-5f2c", "br0", "wg0"]));
        assert_eq!(on_a_bridge.unwrap().to_string(), "10.9.0.1");
    }
}
