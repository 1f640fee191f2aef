//! Asks the kernel about this host's interfaces.

use std::ffi::CStr;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use fabtrace_fabric::{Error, Way};
use if_addrs::IfAddr;

/// An address of an interface that is up and has a carrier.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) ip: IpAddr,
    /// How many leading bits its subnet shares.
    pub(super) prefix: u8,
    pub(super) index: u32,
    pub(super) is_bridge: bool,
    pub(super) has_default_route: bool,
}

impl Interface {
    /// Whether it has this name, or is a further address of that interface, as `lo:0` is of `lo`.
    pub(super) fn is_or_aliases(&self, name: &str) -> bool {
        self.name == name || self.name.split(':').next() == Some(name)
    }

    /// Whether its address needs a scope, which means nothing on another host.
    pub(super) fn is_link_local(&self) -> bool {
        matches!(self.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }
}

/// In the kernel's order.
pub(crate) fn up() -> Result<Vec<Interface>, Error> {
    let all = if_addrs::get_if_addrs().map_err(|error| Error::of_system("getifaddrs", &error))?;
    let up = all.into_iter().filter(if_addrs::Interface::is_oper_up);
    let routes = fs::read_to_string("/proc/thread-self/net/route").unwrap_or_default();
    let describe = |up: if_addrs::Interface| Interface {
        ip: up.ip(),
        prefix: match &up.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        },
        index: up.index.unwrap_or_default(),
        is_bridge: is_bridge(&up.name),
        has_default_route: routes.lines().any(|route| is_default(route, &up.name)),
        name: up.name,
    };
    Ok(up.map(describe).collect())
}

/// Whether a line of the kernel's table is a default route over this interface.
fn is_default(route: &str, interface: &str) -> bool {
    let mut fields = route.split_ascii_whitespace();
    let (over, mask) = (fields.next(), fields.nth(6));
    over == Some(interface) && mask == Some("00000000")
}

/// How the kernel would reach `to`, or else from `ours` if it has no route. Nothing is sent.
pub fn way_to(to: SocketAddr, ours: IpAddr) -> Way {
    let any = match to {
        SocketAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
        SocketAddr::V6(_) => IpAddr::from(Ipv6Addr::UNSPECIFIED),
    };
    let source = UdpSocket::bind((any, 0)).and_then(|socket| {
        socket.connect(to)?;
        socket.local_addr()
    });
    let from = source.map_or(ours, |source| source.ip());
    let mut all = if_addrs::get_if_addrs().into_iter().flatten();
    let interface = all.find(|interface| interface.ip() == from);
    Way {
        interface: interface.map_or_else(|| "an interface".to_owned(), |found| found.name),
        from,
        to,
    }
}

/// Asks for the driver's name. sysfs would tell too, but may show another network namespace.
fn is_bridge(name: &str) -> bool {
    const ETHTOOL_GDRVINFO: u32 = 3;
    /// `struct ethtool_drvinfo`.
    #[repr(C)]
    struct DriverInfo {
        command: u32,
        driver: [u8; 32],
        rest: [u8; 160],
    }

    let Ok(socket) = UnixDatagram::unbound() else {
        return false;
    };
    let mut info = DriverInfo {
        command: ETHTOOL_GDRVINFO,
        driver: [0; _],
        rest: [0; _],
    };
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru {
            ifru_data: (&raw mut info).cast(),
        },
    };
    for (room, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *room = byte as libc::c_char;
    }
    // SAFETY: the kernel writes only to `info`, which has the size of its own struct. It ends the
    // name with a NUL itself.
    let code = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL, &raw mut request) };
    code == 0 && CStr::from_bytes_until_nul(&info.driver) == Ok(c"bridge")
}
