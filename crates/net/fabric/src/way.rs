//! Where traffic leaves and where it goes, as an error tells it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

/// The two ends of a stream over IP.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Way {
    /// The interface or NIC by which it leaves.
    pub interface: String,
    /// Our address there.
    pub from: IpAddr,
    /// The peer's address.
    pub to: SocketAddr,
}

impl Way {
    /// Whether it ends where it begins, since the peer's address is one of ours.
    pub fn is_local(&self) -> bool {
        self.from == self.to.ip()
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "from {} ({}) to {}", self.interface, self.from, self.to)
    }
}
