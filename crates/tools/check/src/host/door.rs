//! Plain TCP beside the plugin, which tells a firewall from a missing route or a cable.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;
use std::{env, fs};

use crate::launch::open_ports;
use crate::rounds::Cause;

/// The kernels answer a knock by themselves, so busy CPUs do not delay it.
const KNOCK_LIMIT: Duration = Duration::from_millis(200);

/// A port on each address that lifelines use. Nothing is ever accepted or read there.
#[derive(Debug, Default)]
pub(super) struct Doors(BTreeMap<IpAddr, Option<TcpListener>>);

impl Doors {
    /// The door at this address, if one can be opened.
    pub(super) fn at(&mut self, ip: IpAddr) -> Option<SocketAddr> {
        let door = self.0.entry(ip).or_insert_with(|| open(ip));
        door.as_ref()?.local_addr().ok()
    }
}

/// Takes a port that a firewall should treat as it does the plugin's.
fn open(ip: IpAddr) -> Option<TcpListener> {
    let bind = |port| TcpListener::bind((ip, port)).ok();
    match open_ports(&|name| env::var(name).ok()).ok()? {
        // The last is for the meeting place.
        Some(ports) => ports.rev().skip(1).find_map(bind),
        None => bind(0),
    }
}

/// Finds out why the plugin could not connect to the host with this door.
pub(super) fn knock(door: SocketAddr) -> Cause {
    let Err(error) = TcpStream::connect_timeout(&door, KNOCK_LIMIT) else {
        return Cause::Fabric;
    };
    match (error.kind(), answers_arp(door.ip())) {
        (ErrorKind::NetworkUnreachable, _) | (ErrorKind::HostUnreachable, None) => Cause::NoRoute,
        (ErrorKind::ConnectionRefused | ErrorKind::PermissionDenied, _) => Cause::Refused,
        (_, Some(false)) => Cause::NoLink,
        // It is there, so it is its firewall that says otherwise.
        (ErrorKind::HostUnreachable, Some(true)) => Cause::Refused,
        (ErrorKind::TimedOut, _) => Cause::Dropped,
        _ => Cause::Unknown,
    }
}

/// Whether an address has answered ARP, unless it was not asked: it is behind a router, or IPv6.
fn answers_arp(ip: IpAddr) -> Option<bool> {
    const INCOMPLETE: &str = "0x0";
    let table = fs::read_to_string("/proc/net/arp").ok()?;
    let answered = table.lines().filter_map(|row| {
        let mut columns = row.split_whitespace();
        let (address, flags) = (columns.next()?, columns.nth(1)?);
        (address.parse() == Ok(ip)).then_some(flags != INCOMPLETE)
    });
    answered.max()
}
