//! What the link layer keeps about one peer engine.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use arrayvec::ArrayVec;
use fabtrace_fabric::{Address, Fabric, MAX_RAILS, Packet, Route};

use super::credits::Credits;
use super::ledger::Ledger;
use super::lines::Lines;
use super::linger::Linger;
use super::loopback::Errand;
use super::outbox::{Draft, Outgoing};
use super::report::Told;
use super::shares::{RailSet, Shares};
use super::standing::Standing;
use super::watch::Watch;
use super::writes::Piece;
use crate::error::Cause;
use crate::wire::{Hello, Inbox};
use crate::{Identity, Key};

/// What the peer's hello said.
#[derive(Debug)]
pub(super) struct Peer {
    /// The link, as the peer names it.
    pub(super) link: u64,
    /// The largest packet that both sides have room for.
    pub(super) packet_size: usize,
    /// Whether both fabrics have immediates.
    pub(super) immediate: bool,
    /// Whether it ever sends eagerly.
    pub(super) eager: bool,
    /// The address and key on each rail to which our trials are written.
    pub(super) scratch: [[u64; 2]; MAX_RAILS],
}

/// What the handle said, with which we dialled the peer.
#[derive(Debug, Clone, Copy)]
pub(super) struct Dialled {
    pub(super) address: SocketAddr,
    pub(super) stack: u16,
}

/// Whether a link works.
#[derive(Debug)]
pub(super) enum Health {
    Up,
    /// It is lost, but what the peer sent before may still be arriving.
    Draining {
        cause: Cause,
        idle_since: Duration,
    },
    Dead {
        cause: Cause,
    },
}

/// How the receives for the peer's packets stand, on the link's inbox rail.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum InboxState {
    /// That rail was left, and no other has room or works.
    Homeless,
    /// They are being posted, and the peer has not been told.
    Stocking,
    Open,
}

/// A link's part of one rail.
#[derive(Debug)]
pub(super) struct Rail {
    pub(super) standing: Standing,
    /// The way to the peer's endpoint, and that endpoint's address.
    pub(super) route: Option<(Route, Address)>,
    /// What waits for room in the fabric.
    pub(super) pieces: VecDeque<Piece>,
    pub(super) errands: VecDeque<(Errand, Option<Packet>)>,
    /// Whether the fabric has a trial, of any epoch.
    pub(super) has_trial: bool,
    /// How many epochs in a row have ended with no trial's end, on the present endpoint.
    pub(super) silent_epochs: u32,
    /// How it last failed, if this end saw that.
    pub(super) cause: Option<Cause>,
}

impl Rail {
    pub(super) fn new(standing: Standing) -> Self {
        Self {
            standing,
            route: None,
            pieces: VecDeque::new(),
            errands: VecDeque::new(),
            has_trial: false,
            silent_epochs: 0,
            cause: None,
        }
    }

    #[inline]
    pub(super) fn route(&self) -> Option<Route> {
        self.route.as_ref().map(|&(route, _)| route)
    }

    /// A route that a trial still uses is left to go with its endpoint.
    pub(super) fn forget_route(&mut self, fabric: &mut dyn Fabric) {
        if let Some((route, _)) = self.route.take().filter(|_| !self.has_trial) {
            fabric.remove_peer(route);
        }
    }
}

#[derive(Debug)]
pub(crate) struct Link {
    /// Our hello, which also says who the peer engine is and how the link began.
    pub(super) hello: Box<Hello>,
    pub(super) identity: Identity,
    pub(super) dialled: Option<Dialled>,
    pub(super) peer: Option<Peer>,
    pub(super) lines: Lines,
    /// Packets that overtook the peer's hello, with their lengths.
    pub(super) early: Vec<(Packet, usize)>,
    pub(super) conns: u32,

    pub(super) port: Key,
    /// The rails that both sides have.
    pub(super) rails: ArrayVec<Rail, MAX_RAILS>,
    /// The rail of the peer's packets.
    pub(super) inbox_rail: u8,
    pub(super) inbox: InboxState,
    /// Where our packets go.
    pub(super) home: Inbox,

    pub(super) credits: Credits,
    pub(super) draft: Option<Draft>,
    pub(super) linger: Linger,
    pub(super) backlog: VecDeque<Outgoing>,
    /// For how many more polls the backlog may wait, because it is only confirmations.
    pub(super) slack: u8,
    /// Packets that are posted and have not completed.
    pub(super) packets_out: u32,
    /// Pieces and errands that wait on any rail.
    pub(super) queued: u32,
    /// Whether it is in the list of links with something to post.
    pub(super) listed: bool,
    pub(super) shares: Shares,

    /// Whether it goes on without a rail that fails. Only then do the next three serve.
    pub(super) fails_over: bool,
    pub(super) ledger: Ledger,
    /// Writes that the peer has yet to confirm, by their landings.
    pub(super) unconfirmed: VecDeque<(u64, Key)>,
    pub(super) told: Told,

    pub(super) health: Health,
    pub(super) watch: Watch,
    /// Whether the peer is owed a status.
    pub(super) has_changed: bool,
    /// Whether the peer can no longer write into our memory.
    pub(super) peer_cannot_write: bool,
    pub(super) death_logged: bool,
}

impl Link {
    pub(crate) fn identity(&self) -> Identity {
        self.identity
    }

    #[inline]
    pub(crate) fn rail_count(&self) -> u8 {
        self.rails.len() as u8
    }

    /// The rail of our packets.
    #[inline]
    pub(crate) fn home_rail(&self) -> u8 {
        self.home.rail
    }

    /// The rail of the peer's packets.
    #[inline]
    pub(crate) fn inbox_rail(&self) -> u8 {
        self.inbox_rail
    }

    #[inline]
    pub(crate) fn is_up(&self) -> bool {
        matches!(self.health, Health::Up)
    }

    #[inline]
    pub(crate) fn is_dead(&self) -> bool {
        matches!(self.health, Health::Dead { .. })
    }

    /// Why it is not up.
    pub(crate) fn cause(&self) -> Option<&Cause> {
        match &self.health {
            Health::Up => None,
            Health::Draining { cause, .. } | Health::Dead { cause } => Some(cause),
        }
    }

    pub(crate) fn peer_cannot_write(&self) -> bool {
        self.peer_cannot_write
    }

    #[inline]
    pub(super) fn rail(&self, rail: u8) -> &Rail {
        &self.rails[usize::from(rail)]
    }

    #[inline]
    pub(super) fn rail_mut(&mut self, rail: u8) -> &mut Rail {
        &mut self.rails[usize::from(rail)]
    }

    #[inline]
    pub(super) fn rails_in_use(&self) -> RailSet {
        RailSet::of(self.rails.iter().map(|rail| rail.standing.is_in_use()))
    }

    /// The way of our packets, unless the link has left it.
    #[inline]
    pub(super) fn home_route(&self) -> Option<Route> {
        let rail = self.rail(self.home.rail);
        (rail.route()).filter(|_| rail.standing.is_in_use_in(self.home.epoch))
    }

    /// Whether the fabric has none of its operations, other than trials, and none waits.
    pub(super) fn has_no_operations(&self) -> bool {
        self.watch.rails.iter().all(|rail| rail.is_idle())
    }

    pub(super) fn has_unsent_packets(&self) -> bool {
        self.draft.is_some() || self.ledger.has_due()
    }

    pub(super) fn owes_no_packets(&self) -> bool {
        self.backlog.is_empty() && self.draft.is_none() && self.ledger.is_empty()
    }

    /// Counts a packet or an immediate from the peer.
    #[inline]
    pub(super) fn note_arrival(&mut self, rail: u8, running_time: Duration) {
        self.watch.rails[usize::from(rail)].arrive();
        if let Health::Draining { idle_since, .. } = &mut self.health {
            *idle_since = running_time;
        }
    }
}
