//! What an engine keeps about one peer engine.

mod credits;
mod linger;
mod watch;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use arrayvec::ArrayVec;
use fabtrace_fabric::{Buffer, Line, MAX_RAILS, Packet, PortId, Remote, Route, Write};

pub(crate) use credits::{Credits, MAX_WINDOW, MIN_WINDOW};
pub(crate) use linger::Linger;
pub(crate) use watch::{Silence, Watch};

use crate::error::Cause;
use crate::pool::Pool;
use crate::wire::{Frame, Notice};
use crate::{Identity, Key};

/// Endpoints, and the receives that are posted on them. Links share one unless ports are cheap.
#[derive(Debug)]
pub(crate) struct Port {
    pub(crate) id: PortId,
    /// Per rail: the sum of its links' windows, and the packets that are posted or held.
    pub(crate) quota: [usize; MAX_RAILS],
    pub(crate) stock: [usize; MAX_RAILS],
    /// Routes to the port itself, made when GPU memory first needs them.
    pub(crate) loopback: ArrayVec<Route, MAX_RAILS>,
}

/// What the peer's hello said.
#[derive(Debug)]
pub(crate) struct Peer {
    /// The link, as the peer names it.
    pub(crate) link: u64,
    /// The route of our packets.
    pub(crate) home: Route,
    /// The largest packet that both sides have room for.
    pub(crate) packet_size: usize,
    /// Whether both fabrics have immediates.
    pub(crate) immediate: bool,
    /// Whether it ever sends eagerly.
    pub(crate) eager: bool,
}

/// What the handle said, with which we dialled the peer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Dialled {
    pub(crate) address: SocketAddr,
    pub(crate) stack: u16,
}

/// Who waits for a packet to leave.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Waiter {
    Eager { send: Key },
    Notice { send: Key },
    ControlMessage { recv: Key },
    Answer { conn: Key },
}

/// A packet that is being filled, or that the fabric has refused so far.
#[derive(Debug)]
pub(crate) struct Draft {
    pub(crate) packet: Packet,
    pub(crate) len: usize,
    pub(crate) waiters: Vec<Waiter>,
}

impl Draft {
    /// Appends a protocol frame, if the packet then has at most `limit` bytes.
    #[inline]
    pub(crate) fn push(&mut self, outgoing: &Outgoing, limit: usize) -> bool {
        let Some(len) = outgoing.frame.write(&mut self.packet[self.len..limit]) else {
            return false;
        };
        self.len += len;
        self.waiters.extend(outgoing.waiter);
        true
    }

    /// Appends an eager frame and its payload, for which the caller has made room.
    #[inline]
    pub(crate) fn push_eager(&mut self, frame: &Frame, payload: Buffer, waiter: Waiter) {
        let room = &mut self.packet[self.len..];
        let header = frame.write(room).expect("there is room");
        payload.read(&mut room[header..][..payload.len()]);
        self.len += header + payload.len();
        self.waiters.push(waiter);
    }
}

/// A protocol frame that waits for a packet.
#[derive(Debug)]
pub(crate) struct Outgoing {
    pub(crate) frame: Frame,
    pub(crate) waiter: Option<Waiter>,
}

/// An RDMA operation on a connection's memory that waits for room in the fabric.
#[derive(Debug)]
pub(crate) struct Work {
    pub(crate) conn: Key,
    pub(crate) job: Job,
}

#[derive(Debug)]
pub(crate) enum Job {
    /// One segment of a send.
    Write {
        send: Key,
        write: Write,
        notice: Option<Notice>,
    },
    /// An eager message on its way into GPU memory.
    Place {
        recv: Key,
        packet: Packet,
        len: usize,
        target: Remote,
    },
    /// One rail's share of a flush.
    Flush { flush: Key, source: Remote },
}

/// Whether a link works.
#[derive(Debug)]
pub(crate) enum Health {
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

#[derive(Debug)]
pub(crate) struct Link {
    /// The peer engine's id.
    pub(crate) engine: u64,
    pub(crate) identity: Identity,
    pub(crate) dialled: Option<Dialled>,
    pub(crate) peer: Option<Peer>,
    pub(crate) port: Key,
    pub(crate) routes: ArrayVec<Route, MAX_RAILS>,
    /// How many rails both sides have.
    pub(crate) rails: u8,
    /// The rail of the peer's packets.
    pub(crate) inbox_rail: u8,
    /// The rail of the next message's first segment.
    next_rail: u8,

    /// Its lifelines: two if both sides dialled at once.
    pub(crate) lines: ArrayVec<Line, 2>,
    /// How many of `lines` have had our hello.
    pub(crate) hellos_sent: usize,
    /// Packets that overtook the peer's hello, with their lengths.
    pub(crate) early: Vec<(Packet, usize)>,

    pub(crate) credits: Credits,
    pub(crate) draft: Option<Draft>,
    pub(crate) linger: Linger,
    /// Whether the host watches its latest receive buffer itself, and so waits for no empty message.
    pub(crate) host_watches: bool,
    pub(crate) backlog: VecDeque<Outgoing>,
    pub(crate) work: [VecDeque<Work>; MAX_RAILS],
    /// Packets that are posted and have not completed.
    pub(crate) packets_out: u32,
    /// Whether it is in the engine's list of links with something to post.
    pub(crate) listed: bool,
    pub(crate) conns: u32,

    pub(crate) health: Health,
    pub(crate) watch: Watch,
    /// Whether the peer can no longer write into our memory.
    pub(crate) peer_cannot_write: bool,
    /// Whether its death has been logged as a warning.
    pub(crate) death_logged: bool,
}

impl Link {
    pub(crate) fn new(
        engine: u64,
        identity: Identity,
        port: Key,
        rails: u8,
        inbox_rail: u8,
        window: u16,
    ) -> Self {
        Self {
            engine,
            identity,
            dialled: None,
            peer: None,
            port,
            routes: ArrayVec::new(),
            rails,
            inbox_rail,
            next_rail: 0,
            lines: ArrayVec::new(),
            hellos_sent: 0,
            early: Vec::new(),
            credits: Credits::new(window),
            draft: None,
            linger: Linger::new(),
            host_watches: false,
            backlog: VecDeque::new(),
            work: Default::default(),
            packets_out: 0,
            listed: false,
            conns: 0,
            health: Health::Up,
            watch: Watch::default(),
            peer_cannot_write: false,
            death_logged: false,
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        matches!(self.health, Health::Up)
    }

    pub(crate) fn is_dead(&self) -> bool {
        matches!(self.health, Health::Dead { .. })
    }

    /// The rail of our packets.
    pub(crate) fn home_rail(&self) -> u8 {
        self.peer.as_ref().map_or(0, |peer| peer.home.rail)
    }

    /// Whether its next packet is to wait a little longer for company.
    #[inline]
    pub(crate) fn lingers(&mut self) -> bool {
        let is_lone = |draft: &Draft| draft.waiters.len() == 1;
        let is_alone = || self.backlog.is_empty() && self.draft.as_ref().is_some_and(is_lone);
        self.linger.holds(|| is_alone() && !self.credits.are_due())
    }

    /// Whether the fabric has none of its operations.
    pub(crate) fn has_no_operations(&self) -> bool {
        self.packets_out == 0 && !self.has_work()
    }

    /// Whether any RDMA operation is queued or posted.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        self.watch.rails.iter().any(|rail| rail.pending > 0)
    }

    /// The rail for the next segment. Rotating spreads messages that are too small to stripe.
    pub(crate) fn take_rail(&mut self, spare_first: bool) -> u8 {
        let rail = self.next_rail.max(spare_first.into());
        self.next_rail = if rail + 1 == self.rails { 0 } else { rail + 1 };
        rail
    }

    pub(crate) fn push_work(&mut self, rail: u8, conn: Key, job: Job) {
        self.work[usize::from(rail)].push_back(Work { conn, job });
        self.watch.rails[usize::from(rail)].pending += 1;
    }

    /// Drops a connection's work that is not posted yet, and returns how much that was.
    pub(crate) fn cancel_work(&mut self, conn: Key, pool: &mut Pool) -> u32 {
        let mut cancelled = 0;
        for (queue, rail) in self.work.iter_mut().zip(&mut self.watch.rails) {
            for work in std::mem::take(queue) {
                if work.conn != conn {
                    queue.push_back(work);
                    continue;
                }
                if let Job::Place { packet, .. } = work.job {
                    pool.put(packet);
                }
                rail.pending -= 1;
                cancelled += 1;
            }
        }
        cancelled
    }

    /// Counts a packet or an immediate from the peer.
    #[inline]
    pub(crate) fn note_arrival(&mut self, rail: u8, now: Duration) {
        self.watch.rails[usize::from(rail)].arrived += 1;
        if let Health::Draining { idle_since, .. } = &mut self.health {
            *idle_since = now;
        }
    }

    /// Lets the watch know whether packets are stuck on this side.
    pub(crate) fn note_unsent_packets(&mut self) {
        let rail = usize::from(self.home_rail());
        self.watch.rails[rail].unsent = self.draft.is_some() || self.packets_out > 0;
    }
}
