//! The 128 bytes that NCCL carries from a listener to whoever connects to it.

use std::net::{IpAddr, SocketAddr};

use fabtrace_fabric::MAX_RAILS;
use fabtrace_sink::Text;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::{MAGIC, Malformed, VERSION, check_preamble, padded};
use crate::Identity;

/// The size of a handle.
pub const HANDLE_SIZE: usize = 128;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Raw {
    magic: [u8; 4],
    version: u16,
    port: u16,
    engine: u64,
    listener: u64,
    process: u64,
    pid: u32,
    rank: i32,
    stack: u16,
    dev: u8,
    /// The number of rails, plus the number of addresses times 8, plus 128 if they are IPv6.
    counts: u8,
    /// The addresses, and then as much of the host name as fits. Linux allows that 64 bytes, so it
    /// is cut only beside several IPv6 addresses, and only until the hello gives it whole.
    places: [u8; 80],
    checksum: u32,
}

impl Raw {
    /// FNV-1a. A damaged address must never be dialled.
    fn checksum(&self) -> u32 {
        let covered = &self.as_bytes()[..HANDLE_SIZE - size_of::<u32>()];
        covered.iter().fold(0x811c_9dc5, |hash, &byte| {
            (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
        })
    }
}

/// Where a listener is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Handle {
    /// Where its engine's lifelines are dialled.
    pub address: SocketAddr,
    /// Other addresses of the same IP version, at which that port takes dials too.
    pub spare_ips: [Option<IpAddr>; MAX_RAILS - 1],
    /// Which hosts mean the listener by that address: see [`Lifelines::stack`].
    ///
    /// [`Lifelines::stack`]: fabtrace_fabric::Lifelines::stack
    pub stack: u16,
    /// Its engine's random id, without which a dialler is turned away.
    pub engine: u64,
    /// The listener within that engine.
    pub listener: u64,
    /// How many rails the engine has.
    pub rails: u8,
    /// Who runs it, for stalls and errors that come before it has answered.
    pub identity: Identity,
}

impl Handle {
    /// Each place where its engine's lifelines are dialled, the usual one first.
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let spares = self.spare_ips.iter().flatten();
        let spares = spares.map(|&ip| SocketAddr::new(ip, self.address.port()));
        std::iter::once(self.address).chain(spares)
    }

    /// The form that is sent.
    pub fn encode(&self) -> [u8; HANDLE_SIZE] {
        let (mut places, is_ipv6) = (Vec::new(), self.address.is_ipv6());
        let ips = || (self.addresses().map(|it| it.ip())).filter(|ip| ip.is_ipv6() == is_ipv6);
        for ip in ips() {
            match ip {
                IpAddr::V4(ip) => places.extend(ip.octets()),
                IpAddr::V6(ip) => places.extend(ip.octets()),
            }
        }
        places.extend(self.identity.host.as_str().as_bytes());
        let mut raw = Raw {
            magic: MAGIC,
            version: VERSION,
            port: self.address.port(),
            engine: self.engine,
            listener: self.listener,
            process: self.identity.process,
            pid: self.identity.pid,
            rank: self.identity.rank,
            stack: self.stack,
            dev: self.identity.dev as u8,
            counts: self.rails | (ips().count() as u8) << 3 | u8::from(is_ipv6) << 7,
            places: padded(&places),
            checksum: 0,
        };
        raw.checksum = raw.checksum();
        transmute!(raw)
    }

    /// The inverse of [`Handle::encode`].
    pub fn parse(bytes: &[u8; HANDLE_SIZE]) -> Result<Self, Malformed> {
        let raw: Raw = transmute!(*bytes);
        check_preamble(raw.magic, raw.version)?;
        if raw.checksum() != raw.checksum {
            return Err(Malformed::Damaged("its checksum is wrong"));
        }
        let (rails, count) = (raw.counts & 7, usize::from(raw.counts >> 3 & 15));
        if ![rails.into(), count]
            .iter()
            .all(|it| (1..=MAX_RAILS).contains(it))
        {
            return Err(Malformed::Damaged("a count is out of range"));
        }
        let size = if raw.counts >> 7 == 0 { 4 } else { 16 };
        let (ips, host) = raw.places.split_at(count * size);
        let mut ips = ips.chunks(size).map(|octets| match size {
            4 => IpAddr::from(padded::<4>(octets)),
            _ => IpAddr::from(padded::<16>(octets)),
        });
        let Raw {
            process,
            pid,
            rank,
            dev,
            ..
        } = raw;
        Ok(Self {
            address: SocketAddr::new(ips.next().expect("it has an address"), raw.port),
            spare_ips: std::array::from_fn(|_| ips.next()),
            stack: raw.stack,
            engine: raw.engine,
            listener: raw.listener,
            rails,
            identity: Identity {
                process,
                pid,
                rank,
                dev: dev.into(),
                host: Text::from_bytes(host),
            },
        })
    }
}
