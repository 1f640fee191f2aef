//! Finds interfaces that share a subnet, of which Linux then uses only one.
//!
//! The kernel chooses a route by the destination alone, and answers ARP for any of its addresses on
//! any interface. Rules that route by the source, and `arp_ignore`, change that.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::Interface;

/// A warning, unless each of the interfaces in use will carry its own traffic.
pub(crate) fn sharing_warning(used: &[Interface]) -> Option<String> {
    let shared = |this: &Interface| Vec::from_iter(used.iter().filter(|it| this.is_beside(it)));
    let mut groups = used.iter().map(shared).filter(|group| group.len() > 1);
    let group = groups.find(|group| !group.iter().all(|it| it.keeps_its_traffic(group)))?;
    let names = Vec::from_iter(group.iter().map(|it| it.name.as_str())).join(" and ");
    let last @ Interface { name, ip, .. } = group[group.len() - 1];
    let subnet = format!("{}/{}", last.in_subnet(0), last.prefix);
    let (family, arp) = match ip {
        IpAddr::V4(_) => ("", ", and once `sysctl net.ipv4.conf.all.arp_ignore=1`"),
        IpAddr::V6(_) => (" -6", ""),
    };
    Some(format!(
        "{names} are on one subnet, so Linux moves all their traffic over one of them. Give each a \
         subnet of its own, or on every host a routing table of its own, as in `ip{family} route \
         add {subnet} dev {name} table 101; ip{family} rule add from {ip} table 101`{arp}"
    ))
}

impl Interface {
    /// The address with this number in its subnet.
    fn in_subnet(&self, number: u8) -> IpAddr {
        let prefix = u32::from(self.prefix);
        match self.ip {
            IpAddr::V4(ip) => {
                let subnet = ip.to_bits() & !u32::MAX.unbounded_shr(prefix);
                Ipv4Addr::from_bits(subnet | u32::from(number)).into()
            }
            IpAddr::V6(ip) => {
                let subnet = ip.to_bits() & !u128::MAX.unbounded_shr(prefix);
                Ipv6Addr::from_bits(subnet | u128::from(number)).into()
            }
        }
    }

    /// Whether `other` is itself, or another interface on its subnet. An alias is neither.
    fn is_beside(&self, other: &Self) -> bool {
        (self == other || self.index != other.index) && self.in_subnet(0) == other.in_subnet(0)
    }

    fn keeps_its_traffic(&self, group: &[&Self]) -> bool {
        let is_set = |scope: &str, setting: &str| {
            let value = fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{scope}/{setting}"));
            value.is_ok_and(|value| value.trim() != "0")
        };
        let mut settings = ["arp_ignore", "arp_filter"].into_iter();
        let answers_alone =
            self.ip.is_ipv6() || settings.any(|it| is_set("all", it) || is_set(&self.name, it));
        let mut neighbours = (1..=u8::MAX).map(|number| self.in_subnet(number));
        let neighbour = neighbours.find(|&ip| group.iter().all(|own| own.ip != ip));
        answers_alone && neighbour.and_then(|to| exit_of(self.ip, to)) == Some(self.index)
    }
}

/// The index of the interface by which the kernel would send, as `ip route get` finds it.
fn exit_of(from: IpAddr, to: IpAddr) -> Option<u32> {
    /// `struct nlmsghdr` and `struct rtmsg`.
    const HEADERS: usize = 16 + 12;
    let octets = |ip| match ip {
        IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
        IpAddr::V6(ip) => (libc::AF_INET6, ip.octets().to_vec()),
    };
    let ((family, from), (_, to)) = (octets(from), octets(to));
    let (bits, attribute_len) = (8 * to.len() as u8, 4 + to.len() as u16);

    let mut request = Vec::new();
    request.extend((HEADERS as u32 + 2 * u32::from(attribute_len)).to_ne_bytes());
    request.extend(libc::RTM_GETROUTE.to_ne_bytes());
    request.extend((libc::NLM_F_REQUEST as u16).to_ne_bytes());
    request.resize(16, 0);
    request.extend([family as u8, bits, bits]);
    request.resize(HEADERS, 0);
    for (kind, address) in [(libc::RTA_DST, to), (libc::RTA_SRC, from)] {
        request.extend([attribute_len, kind].map(u16::to_ne_bytes).concat());
        request.extend(address);
    }

    let (domain, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
    let socket = net::socket_with(domain, SocketType::RAW, flags, None).ok()?;
    net::send(&socket, &request, SendFlags::empty()).ok()?;
    let mut reply = [0; 1024];
    let (len, _) = net::recv(&socket, &mut reply, RecvFlags::DONTWAIT).ok()?;
    if reply[4..6] != libc::RTM_NEWROUTE.to_ne_bytes() {
        return None;
    }
    let mut attributes = reply.get(HEADERS..len)?;
    loop {
        let (&[a, b, c, d], value) = attributes.split_first_chunk()?;
        if u16::from_ne_bytes([c, d]) == libc::RTA_OIF {
            return Some(u32::from_ne_bytes(*value.first_chunk()?));
        }
        let len = usize::from(u16::from_ne_bytes([a, b]));
        attributes = attributes.get(len.max(4).next_multiple_of(4)..)?;
    }
}
