//! Chooses IP interfaces: those that tcp may use, and the one for lifelines.

use std::net::{IpAddr, Ipv4Addr};
use std::thread;
use std::time::{Duration, Instant};

use fabtrace_fabric::Error;

use crate::variable;

/// An address of an interface that is up.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) ip: IpAddr,
}

/// Keeps one address of each interface, in order: its first IPv4 one, or else its first IPv6 one
/// that means the same on another host.
fn one_each(all: &[Interface]) -> Vec<&Interface> {
    let portable = |ip: IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let best = |name: &str| {
        let own = all
            .iter()
            .filter(|other| other.name == name && portable(other.ip));
        own.min_by_key(|other| other.ip.is_ipv6())
    };
    let is_best =
        |this: &&Interface| best(&this.name).is_some_and(|best| std::ptr::eq(best, *this));
    all.iter().filter(is_best).collect()
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

/// libfabric's own choice of interface, as a variable and its value. fabtrace applies it itself,
/// because libfabric takes only one name and does not say if that one is unknown.
pub(crate) fn named_for(provider: &str) -> Option<(&'static str, String)> {
    let net = provider.starts_with("net").then_some("FI_NET_IFACE");
    let mut names = net.into_iter().chain(["FI_TCP_IFACE"]);
    names.find_map(|name| Some((name, variable(name)?)))
}

/// Waits briefly for a named interface that has an address and no carrier. The kernel reports the
/// carrier up to a second after a link is made, as in a new container, and libfabric needs it.
pub(crate) fn await_carrier() {
    let Some((_, list)) = named_for("net") else {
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

/// The addresses among `offered` that tcp is to use.
pub(crate) fn for_tcp<'a>(
    offered: &'a [Interface],
    named: Option<(&str, &str)>,
    excluded: &[String],
) -> Result<Vec<&'a Interface>, String> {
    let usable = one_each(offered);
    if let Some((variable, list)) = named {
        let mut chosen = Vec::new();
        for name in items(list) {
            let found = usable
                .iter()
                .find(|interface| interface.name == name)
                .ok_or_else(|| {
                    let names: Vec<_> = usable.iter().map(|interface| &*interface.name).collect();
                    format!(
                        "{variable} names {name:?}, which is not up with an address; those that are: {names:?}"
                    )
                })?;
            if !chosen.contains(found) {
                chosen.push(*found);
            }
        }
        return Ok(chosen);
    }
    let (loopback, others): (Vec<_>, Vec<_>) = usable.into_iter().partition(|i| i.ip.is_loopback());
    let mut allowed: Vec<_> = others
        .into_iter()
        .filter(|i| !excluded.contains(&i.name))
        .collect();
    // Peers pair their rails by position, so the order must be the same on every host.
    allowed.sort_by_key(|interface| &interface.name);
    Ok(if allowed.is_empty() {
        loopback
    } else {
        allowed
    })
}

/// The addresses of this host's interfaces that are up.
pub(crate) fn up() -> Result<Vec<Interface>, Error> {
    let all = if_addrs::get_if_addrs().map_err(|error| Error::new("getifaddrs", error))?;
    let up = all.into_iter().filter(if_addrs::Interface::is_oper_up);
    Ok(up
        .map(|up| Interface {
            ip: up.ip(),
            name: up.name,
        })
        .collect())
}

/// The address at which peers reach this host's lifelines, when the fabric itself is not IP.
pub(crate) fn lifeline_ip() -> Result<IpAddr, Error> {
    like_nccl(&up()?, variable("NCCL_SOCKET_IFNAME").as_deref())
}

/// Picks the interface that NCCL's bootstrap picks, since peers are known to reach that one.
fn like_nccl(all: &[Interface], filter: Option<&str>) -> Result<IpAddr, Error> {
    let usable = one_each(all);
    let first = |filter: &str| {
        let (negated, filter) = filter
            .strip_prefix('^')
            .map_or((false, filter), |f| (true, f));
        let (exact, filter) = filter
            .strip_prefix('=')
            .map_or((false, filter), |f| (true, f));
        let matches = |name: &str| {
            items(filter).any(|item| {
                if exact {
                    name == item
                } else {
                    name.starts_with(item)
                }
            })
        };
        usable
            .iter()
            .find(|i| matches(&i.name) != negated)
            .map(|interface| interface.ip)
    };
    match filter {
        Some(filter) => first(filter).ok_or_else(|| {
            let why = format!("NCCL_SOCKET_IFNAME={filter:?} matches no interface that is up");
            Error::new("choosing an interface", why)
        }),
        None => Ok(["ib", "^docker,lo,virbr", "docker", "lo", "virbr"]
            .into_iter()
            .find_map(first)
            .unwrap_or(Ipv4Addr::LOCALHOST.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host() -> Vec<Interface> {
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth1", "fe80::1"),
            ("eth1", "fd00::1"),
            ("eth0", "fd00::2"),
            ("eth0", "10.0.0.1"),
            ("eth10", "fe80::3"),
        ];
        all.map(|(name, ip)| Interface {
            name: name.into(),
            ip: ip.parse().unwrap(),
        })
        .into()
    }

    fn tcp(host: &[Interface], named: Option<&str>) -> Result<String, String> {
        let excluded = ["lo".to_owned(), "docker0".to_owned()];
        let chosen = for_tcp(host, named.map(|list| ("FI_TCP_IFACE", list)), &excluded)?;
        Ok(chosen
            .iter()
            .map(|i| i.ip.to_string())
            .collect::<Vec<_>>()
            .join(" "))
    }

    #[test]
    fn tcp_takes_one_address_of_each_allowed_interface() {
        assert_eq!(tcp(&host(), None).unwrap(), "10.0.0.1 fd00::1");
        assert_eq!(tcp(&host()[..2], None).unwrap(), "127.0.0.1");
        assert_eq!(
            tcp(&host(), Some("docker0, lo,lo,")).unwrap(),
            "172.17.0.1 127.0.0.1"
        );
    }

    #[test]
    fn a_missing_interface_is_an_error_and_not_a_fallback() {
        let error = tcp(&host(), Some("lo,eht0")).unwrap_err();
        assert!(
            error.contains("FI_TCP_IFACE names \"eht0\"") && error.contains("eth0"),
            "{error}"
        );
    }

    #[test]
    fn lifelines_follow_nccl_socket_ifname() {
        let pick = |filter| like_nccl(&host(), filter).map(|ip| ip.to_string());
        assert_eq!(pick(None).unwrap(), "fd00::1");
        assert_eq!(pick(Some("=eth0")).unwrap(), "10.0.0.1");
        assert_eq!(pick(Some("ib,doc")).unwrap(), "172.17.0.1");
        assert_eq!(pick(Some("^=lo,docker0,eth1")).unwrap(), "10.0.0.1");
        assert!(pick(Some("=eth")).is_err());
    }
}
