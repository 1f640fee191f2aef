//! How one half of a link stands. Each status tells all of it, so only the newest counts.

use fabtrace_fabric::{Address, MAX_ADDRESS, MAX_RAILS};
use fabtrace_sink::event::Fault;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Malformed, padded};

/// How far one end has got with a rail in an epoch. It only moves forward, and may skip.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    /// It does not want the rail yet.
    #[default]
    Out,
    /// It has an endpoint on the rail.
    Offered,
    /// It has added the other end's address, so that one may write its trial.
    Trying,
    /// Its own trial has landed. The rail is in use once both ends are here.
    Passed,
    /// It posts no more on the rail.
    Leaving,
}

/// One end's view of one rail.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RailStatus {
    /// How often the link has left the rail.
    pub epoch: u32,
    /// How far it has got since.
    pub phase: Phase,
    /// Why it is leaving, if the rail failed.
    pub fault: Option<Fault>,
    /// Whether it is leaving, and all that it posted has arrived.
    pub drained: bool,
    /// Whether it is leaving, and has closed its endpoint.
    pub closed: bool,
    /// How many packets and immediates have arrived in this epoch.
    pub arrived: u64,
    /// Its endpoint, from [`Phase::Offered`] on.
    pub address: Address,
}

/// Where an end has posted its receives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Inbox {
    /// The rail.
    pub rail: u8,
    /// That rail's epoch. The inbox ends with it.
    pub epoch: u32,
}

/// The packets that have arrived.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Seen {
    /// The first that has not.
    pub awaited: u32,
    /// Bit `n` stands for packet `awaited + n`.
    pub later: u128,
}

/// One half of a link.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Status {
    /// One more than that of the status before, which may come later on another lifeline.
    pub serial: u64,
    /// How often its sender has asked for a status in answer.
    pub probes: u64,
    /// How many of the addressee's probes it has seen.
    pub answered: u64,
    /// Whether another link hogs its sender's queue, which a write to it may need for an answer.
    pub is_crowded_out: bool,
    /// Where the addressee's packets go; nowhere, while it has no rail for them.
    pub inbox: Option<Inbox>,
    /// Which of them have arrived.
    pub seen: Seen,
    /// Its rails, and defaults beyond them.
    pub rails: [RailStatus; MAX_RAILS],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub(super) struct RawStatus {
    serial: u64,
    probes: u64,
    answered: u64,
    is_crowded_out: u8,
    /// `u8::MAX` for none.
    inbox_rail: u8,
    inbox_epoch: u32,
    seen: Seen,
    rails: [RawRail; MAX_RAILS],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct RawRail {
    epoch: u32,
    phase: u8,
    /// `u8::MAX` for none.
    fault: u8,
    drained: u8,
    closed: u8,
    arrived: u64,
    address_len: u8,
    address: [u8; MAX_ADDRESS],
}

impl From<&Status> for RawStatus {
    fn from(status: &Status) -> Self {
        Self {
            serial: status.serial,
            probes: status.probes,
            answered: status.answered,
            is_crowded_out: status.is_crowded_out.into(),
            inbox_rail: status.inbox.map_or(u8::MAX, |inbox| inbox.rail),
            inbox_epoch: status.inbox.map_or(0, |inbox| inbox.epoch),
            seen: status.seen,
            rails: status.rails.each_ref().map(|rail| RawRail {
                epoch: rail.epoch,
                phase: rail.phase as u8,
                fault: rail.fault.map_or(u8::MAX, |fault| fault as u8),
                drained: rail.drained.into(),
                closed: rail.closed.into(),
                arrived: rail.arrived,
                address_len: rail.address.len() as u8,
                address: padded(&rail.address),
            }),
        }
    }
}

impl RawRail {
    fn parse(&self) -> Option<RailStatus> {
        use Phase::{Leaving, Offered, Out, Passed, Trying};
        Some(RailStatus {
            epoch: self.epoch,
            phase: *[Out, Offered, Trying, Passed, Leaving].get(usize::from(self.phase))?,
            fault: Fault::ALL.get(usize::from(self.fault)).copied(),
            drained: self.drained != 0,
            closed: self.closed != 0,
            arrived: self.arrived,
            address: self
                .address
                .get(..self.address_len.into())?
                .try_into()
                .ok()?,
        })
    }
}

impl TryFrom<RawStatus> for Status {
    type Error = Malformed;

    fn try_from(raw: RawStatus) -> Result<Self, Malformed> {
        let mut rails: [RailStatus; MAX_RAILS] = Default::default();
        for (rail, raw) in rails.iter_mut().zip(&raw.rails) {
            *rail = (raw.parse()).ok_or(Malformed::Damaged("a rail's status is out of range"))?;
        }
        let (rail, epoch) = (raw.inbox_rail, raw.inbox_epoch);
        Ok(Self {
            serial: raw.serial,
            probes: raw.probes,
            answered: raw.answered,
            is_crowded_out: raw.is_crowded_out != 0,
            inbox: (usize::from(rail) < MAX_RAILS).then_some(Inbox { rail, epoch }),
            seen: raw.seen,
            rails,
        })
    }
}
