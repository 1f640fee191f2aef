//! Endpoint addresses that come from the wire.

use std::net::{IpAddr, SocketAddr};

use fabtrace_fabric::{Address, Error};

/// Reads a `sockaddr_in` or `sockaddr_in6`.
pub(crate) fn socket(bytes: &[u8]) -> Option<SocketAddr> {
    let (family, rest) = bytes.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let ip = match i32::from(u16::from_ne_bytes(*family)) {
        libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes(*port)))
}

/// Accepts a peer's address only if it has the form of our own, since providers take its length
/// and its family on trust.
pub(crate) fn checked(theirs: &[u8], ours: &Address, is_socket: bool) -> Result<Address, Error> {
    let refuse = |why: String| Err(Error::new("fi_av_insert", why));
    if let Some((theirs, ours)) = socket(theirs).zip(socket(ours)).filter(|_| is_socket)
        && theirs.is_ipv6() != ours.is_ipv6()
    {
        return refuse(format!(
            "{} and {} are of different IP versions; set NCCL_SOCKET_FAMILY alike on all hosts",
            ours.ip(),
            theirs.ip()
        ));
    }
    if theirs.len() != ours.len() || is_socket && theirs.get(..2) != ours.get(..2) {
        return refuse(format!(
            "the peer's address ({} bytes) is not of the same kind as ours ({} bytes); \
             both ends must use the same provider and IP version, and on EFA the same kind of card \
             and release of libfabric",
            theirs.len(),
            ours.len()
        ));
    }
    match socket(theirs).filter(|_| is_socket) {
        Some(peer)
            if peer.port() == 0 || peer.ip().is_unspecified() || peer.ip().is_multicast() =>
        {
            refuse(format!("{peer} is not the address of an endpoint"))
        }
        _ => Ok(theirs.iter().copied().collect()),
    }
}
