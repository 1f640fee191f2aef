//! Messages on a lifeline: the magic number, the version, a kind, and that kind's fixed fields.

use fabtrace_fabric::{Address, MAX_ADDRESS, MAX_RAILS};
use fabtrace_sink::Text;
use fabtrace_sink::event::Fault;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::status::RawStatus;
use super::{MAGIC, Malformed, Status, VERSION, check_preamble, padded};
use crate::Identity;

const HELLO: u16 = 1;
const STATUS: u16 = 2;
const FAULT: u16 = 3;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Preamble {
    magic: [u8; 4],
    version: u16,
    kind: u16,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct RawHello {
    from: u64,
    to: u64,
    link: u64,
    /// `u64::MAX` for none.
    joins: u64,
    process: u64,
    pid: u32,
    rank: i32,
    dev: u32,
    packet_size: u32,
    window: u16,
    inbox_rail: u8,
    immediate: u8,
    eager: u8,
    failover: u8,
    scratch: [[u64; 2]; MAX_RAILS],
    rails: u8,
    address_lens: [u8; MAX_RAILS],
    addresses: [[u8; MAX_ADDRESS]; MAX_RAILS],
    host: [u8; 72],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct RawFault {
    fault: u8,
    /// `u8::MAX` for none.
    rail: u8,
    detail: [u8; 160],
}

/// One engine's half of a link. Each side sends it once its receives are posted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hello {
    /// The id of the engine that sends it.
    pub from: u64,
    /// The id of the engine that it is meant for.
    pub to: u64,
    /// The link, as the sender names it.
    pub link: u64,
    /// The link as the addressee names it, if this only gives it another lifeline.
    pub joins: Option<u64>,
    /// Who runs the sender.
    pub identity: Identity,
    /// The size of its receive buffers.
    pub packet_size: u32,
    /// How many of them it has posted for this link.
    pub window: u16,
    /// The rail on which they are posted.
    pub inbox_rail: u8,
    /// Whether its fabric has immediates.
    pub immediate: bool,
    /// Whether it ever sends eagerly.
    pub eager: bool,
    /// If it fails over, the address and key on each rail to which a trial is written.
    pub scratch: Option<[[u64; 2]; MAX_RAILS]>,
    /// Its endpoint on each rail of the link; empty where it has none for now.
    pub addresses: Vec<Address>,
}

/// A message on a lifeline.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LineMessage {
    /// Sets up the link.
    Hello(Box<Hello>),
    /// How the sender's half of the link stands.
    Status(Box<Status>),
    /// The sender has given the link up, though it lives.
    Fault {
        /// The kind of cause.
        fault: Fault,
        /// The rail at fault, if one is.
        rail: Option<u8>,
        /// The cause in words.
        detail: Text<160>,
    },
}

impl LineMessage {
    /// The form that is sent.
    pub fn encode(&self) -> Vec<u8> {
        let join = |kind, fields: &[u8]| {
            [
                Preamble {
                    magic: MAGIC,
                    version: VERSION,
                    kind,
                }
                .as_bytes(),
                fields,
            ]
            .concat()
        };
        match self {
            Self::Hello(hello) => join(HELLO, RawHello::from(&**hello).as_bytes()),
            Self::Status(status) => join(STATUS, RawStatus::from(&**status).as_bytes()),
            Self::Fault {
                fault,
                rail,
                detail,
            } => {
                let (rail, detail) = (rail.unwrap_or(u8::MAX), padded(detail.as_str().as_bytes()));
                join(
                    FAULT,
                    RawFault {
                        fault: *fault as u8,
                        rail,
                        detail,
                    }
                    .as_bytes(),
                )
            }
        }
    }

    /// The first message in `bytes` and its size, or `None` if more bytes are needed.
    pub fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, Malformed> {
        let Ok((preamble, fields)) = Preamble::read_from_prefix(bytes) else {
            return Ok(None);
        };
        check_preamble(preamble.magic, preamble.version)?;
        let parsed = match preamble.kind {
            HELLO => match RawHello::read_from_prefix(fields) {
                Ok((raw, rest)) => Some((Self::Hello(Box::new(raw.try_into()?)), rest)),
                Err(_) => None,
            },
            STATUS => match RawStatus::read_from_prefix(fields) {
                Ok((raw, rest)) => Some((Self::Status(Box::new(raw.try_into()?)), rest)),
                Err(_) => None,
            },
            FAULT => RawFault::read_from_prefix(fields)
                .ok()
                .map(|(raw, rest)| (raw.into(), rest)),
            _ => return Err(Malformed::Damaged("a lifeline message is of no known kind")),
        };
        Ok(parsed.map(|(message, rest)| (message, bytes.len() - rest.len())))
    }
}

impl From<RawFault> for LineMessage {
    fn from(raw: RawFault) -> Self {
        Self::Fault {
            fault: Fault::ALL
                .get(usize::from(raw.fault))
                .copied()
                .unwrap_or_default(),
            rail: (usize::from(raw.rail) < MAX_RAILS).then_some(raw.rail),
            detail: Text::from_bytes(&raw.detail),
        }
    }
}

impl From<&Hello> for RawHello {
    fn from(hello: &Hello) -> Self {
        let address = |rail: usize| hello.addresses.get(rail).map_or(&[][..], |address| address);
        let Identity {
            process,
            pid,
            rank,
            dev,
            host,
        } = hello.identity;
        Self {
            from: hello.from,
            to: hello.to,
            link: hello.link,
            joins: hello.joins.unwrap_or(u64::MAX),
            process,
            pid,
            rank,
            dev,
            packet_size: hello.packet_size,
            window: hello.window,
            inbox_rail: hello.inbox_rail,
            immediate: hello.immediate.into(),
            eager: hello.eager.into(),
            failover: hello.scratch.is_some().into(),
            scratch: hello.scratch.unwrap_or_default(),
            rails: hello.addresses.len() as u8,
            address_lens: std::array::from_fn(|rail| address(rail).len() as u8),
            addresses: std::array::from_fn(|rail| padded(address(rail))),
            host: padded(host.as_str().as_bytes()),
        }
    }
}

impl TryFrom<RawHello> for Hello {
    type Error = Malformed;

    fn try_from(raw: RawHello) -> Result<Self, Malformed> {
        if raw.inbox_rail >= raw.rails {
            return Err(Malformed::Damaged("a rail is out of range"));
        }
        let address = |rail: usize| {
            let bytes = raw
                .addresses
                .get(rail)?
                .get(..usize::from(raw.address_lens[rail]))?;
            Address::try_from(bytes).ok()
        };
        let addresses: Option<_> = (0..usize::from(raw.rails)).map(address).collect();
        let RawHello {
            process,
            pid,
            rank,
            dev,
            ..
        } = raw;
        Ok(Self {
            from: raw.from,
            to: raw.to,
            link: raw.link,
            joins: Some(raw.joins).filter(|&link| link != u64::MAX),
            identity: Identity {
                process,
                pid,
                rank,
                dev,
                host: Text::from_bytes(&raw.host),
            },
            packet_size: raw.packet_size,
            window: raw.window,
            inbox_rail: raw.inbox_rail,
            immediate: raw.immediate != 0,
            eager: raw.eager != 0,
            scratch: (raw.failover != 0).then_some(raw.scratch),
            addresses: addresses.ok_or(Malformed::Damaged("an address is out of range"))?,
        })
    }
}
