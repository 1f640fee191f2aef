//! The link layer: it gets frames and writes to each peer engine, once, on whichever rails work.
//!
//! [`Links`] owns the fabric, the lifelines and all that concerns rails: their health, the choice
//! among them, credits, batching and resending. It knows nothing of connections and requests but
//! their keys, which it gives back in [`News`]. It never calls the layer above.
//!
//! The decisions are made by types with no I/O, which take the time as an argument: `credits`,
//! `ledger`, `linger`, `lines`, `shares`, `standing` and `watch`. The other modules apply them.

mod confirm;
mod credits;
mod failover;
mod health;
mod inbox;
mod landings;
mod ledger;
mod lifelines;
mod lines;
mod linger;
mod loopback;
mod outbox;
mod pool;
mod ports;
mod reach;
mod report;
mod set_up;
mod shares;
mod standing;
mod state;
mod stripe;
mod watch;
mod writes;

use std::collections::VecDeque;
use std::fmt;
use std::ops::Index;
use std::time::Duration;

use arrayvec::ArrayVec;
use fabtrace_dispatch::Emitter;
use fabtrace_fabric::{
    Caps, Completion, Error as FabricError, Fabric, Lifelines, Line, MAX_RAILS, Packet,
};
use rustc_hash::FxHashMap;

use self::confirm::Confirming;
use self::inbox::Op;
use self::landings::Landing;
use self::lifelines::LineState;
use self::pool::Pool;
use self::ports::Port;
use self::writes::Outbound;
use crate::error::Cause;
use crate::slab::Slab;
use crate::wire::{Eager, Parts};
use crate::{Config, Key};

pub(crate) use self::state::Link;

/// The smallest packet, which still batches a dozen control messages.
const MIN_PACKET: usize = 1024;

/// The request for which something is done, and its connection.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Owner {
    pub(crate) conn: Key,
    pub(crate) request: Key,
}

/// The `conn`, `msg` and `op` of a message's events.
pub(crate) type Names = (u64, u64, u64);

/// What the caller is told once its frame has left.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Receipt {
    Eager { send: Key },
    ControlMessage { recv: Key },
    Answer { conn: Key },
}

/// What has happened. The caller takes all of it with [`Links::next_news`] after each call that
/// may post or poll.
#[derive(Debug)]
pub(crate) enum News {
    /// A packet of `len` bytes, with a good header. It is owed a [`Links::release`].
    Packet {
        link: Key,
        packet: Packet,
        len: usize,
    },
    Left(Receipt),
    /// The fabric has accepted a write that it had held up.
    Underway(Owner),
    /// The fabric is done with a write's memory. Unless the write was cancelled, it is delivered.
    Written {
        owner: Owner,
        parts: ArrayVec<Parts, MAX_RAILS>,
    },
    /// A part has arrived. With the last comes the message's size.
    Landed {
        owner: Owner,
        part: Parts,
        size: Option<usize>,
    },
    /// Nothing more can land from the epochs of a rail before `next`.
    Fenced {
        link: Key,
        rail: u8,
        next: u32,
    },
    /// A move into GPU memory has ended.
    Placed(Owner, Result<(), Box<Cause>>),
    /// One rail's share of a flush has ended.
    Flushed(Owner, Result<(), Box<Cause>>),
    /// Nothing more will arrive on a link.
    Died(Key),
    /// This process could make no link for a peer that dialled.
    TurnedAway(Box<FabricError>),
}

/// One device's links, by key.
pub(crate) struct Links {
    // First, so that it is dropped before the packets that it may be using.
    fabric: Box<dyn Fabric>,
    lifelines: Box<dyn Lifelines>,
    config: Config,
    caps: Caps,
    /// The time of the last tick.
    now: Duration,
    /// Time less the long gaps between ticks, in which this process may not have been running.
    running_time: Duration,

    links: Slab<Link>,
    /// The links that are up, by their peer's id.
    peers: FxHashMap<u64, Key>,
    lines: FxHashMap<Line, LineState>,
    ports: Slab<Port>,
    /// Whether the port that all links share has been closed.
    retired: bool,
    /// Links that hog that port's queues. Two are enough for each link to find another.
    hogs: ArrayVec<Key, 2>,

    writes: Slab<Outbound>,
    landings: Slab<Landing>,
    confirming: Confirming,
    ops: Slab<Op>,
    pool: Pool,
    /// Links with something to post.
    listed: Vec<Key>,
    completions: Vec<Completion>,
    news: VecDeque<News>,
    /// Whether an event that belongs to no link has been logged.
    warned_stray: bool,
}

impl Links {
    pub(crate) fn new(
        config: Config,
        fabric: Box<dyn Fabric>,
        lifelines: Box<dyn Lifelines>,
    ) -> Self {
        let caps = fabric.caps();
        let packet_size = (config.eager_max.unwrap_or(0) + Eager::OVERHEAD)
            .max(MIN_PACKET)
            .min(caps.max_packet);
        Self {
            fabric,
            lifelines,
            caps,
            now: Duration::ZERO,
            running_time: Duration::ZERO,
            links: Slab::new(config.seed.rotate_left(7)),
            peers: FxHashMap::default(),
            lines: FxHashMap::default(),
            ports: Slab::new(0),
            retired: false,
            hogs: ArrayVec::new(),
            writes: Slab::new(0),
            landings: Slab::new(0),
            confirming: Confirming::default(),
            ops: Slab::new(0),
            pool: Pool::new(packet_size),
            listed: Vec::new(),
            completions: Vec::new(),
            news: VecDeque::new(),
            warned_stray: false,
            config,
        }
    }

    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    #[inline]
    pub(crate) fn next_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    /// The fabric, for registering memory.
    pub(crate) fn fabric(&mut self) -> &mut dyn Fabric {
        &mut *self.fabric
    }

    /// The largest payload that goes eagerly.
    pub(crate) fn eager_max(&self) -> Option<usize> {
        let room = self.pool.packet_size() - Eager::OVERHEAD;
        self.config.eager_max.map(|max| max.min(room))
    }

    /// Whether no link can be made any more, because the port that they shared was closed.
    pub(crate) fn is_retired(&self) -> bool {
        self.retired
    }

    /// Whether no living peer is owed anything that dropping the fabric would lose.
    pub(crate) fn are_flushed(&self) -> bool {
        let mut links = self.links.iter();
        links.all(|(_, link)| !link.is_up() || (link.owes_no_packets() && link.has_no_operations()))
    }

    /// Counts a new connection. A link is kept, dead or alive, for as long as it has any.
    pub(crate) fn attach(&mut self, key: Key) {
        self.links[key].conns += 1;
    }

    pub(crate) fn detach(&mut self, key: Key, events: &mut Emitter) {
        self.links[key].conns -= 1;
        self.report(key, events);
    }

    /// Whether a link is dead, and this was asked before. One log line stands for its connections.
    pub(crate) fn is_old_news(&mut self, key: Key) -> bool {
        let link = &mut self.links[key];
        link.is_dead() && std::mem::replace(&mut link.death_logged, true)
    }

    /// Logs the first oddity that fails no connection. Later ones would only flood the log.
    #[cold]
    fn warn_stray(&mut self, what: fmt::Arguments<'_>) {
        if !std::mem::replace(&mut self.warned_stray, true) {
            tracing::warn!("device {}: {what}", self.config.identity.dev);
        }
    }
}

impl Index<Key> for Links {
    type Output = Link;

    #[inline(always)]
    #[track_caller]
    fn index(&self, key: Key) -> &Link {
        &self.links[key]
    }
}

impl fmt::Debug for Links {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Links")
            .field("links", &self.links)
            .field("ports", &self.ports)
            .field("writes", &self.writes)
            .field("landings", &self.landings)
            .finish_non_exhaustive()
    }
}
