//! The 128 bytes that NCCL carries from a listener to whoever connects to it.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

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
    ip: [u8; 16],
    engine: u64,
    listener: u64,
    process: u64,
    pid: u32,
    rank: i32,
    stack: u16,
    dev: u8,
    rails: u8,
    /// Linux allows a host name 64 bytes.
    host: [u8; 64],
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
    /// The form that is sent.
    pub fn encode(&self) -> [u8; HANDLE_SIZE] {
        let ip = match self.address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let mut raw = Raw {
            magic: MAGIC,
            version: VERSION,
            port: self.address.port(),
            ip: ip.octets(),
            engine: self.engine,
            listener: self.listener,
            process: self.identity.process,
            pid: self.identity.pid,
            rank: self.identity.rank,
            stack: self.stack,
            dev: self.identity.dev as u8,
            rails: self.rails,
            host: padded(self.identity.host.as_str().as_bytes()),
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
        if !(1..=MAX_RAILS).contains(&usize::from(raw.rails)) {
            return Err(Malformed::Damaged("its rail count is out of range"));
        }
        let Raw {
            process,
            pid,
            rank,
            dev,
            ..
        } = raw;
        Ok(Self {
            address: SocketAddr::new(Ipv6Addr::from(raw.ip).to_canonical(), raw.port),
            stack: raw.stack,
            engine: raw.engine,
            listener: raw.listener,
            rails: raw.rails,
            identity: Identity {
                process,
                pid,
                rank,
                dev: dev.into(),
                host: Text::from_bytes(&raw.host),
            },
        })
    }
}
