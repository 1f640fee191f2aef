//! Connections and their messages, one file per concern. The link layer carries them.

mod close;
mod connect;
mod flush;
mod memory;
mod news;
mod recv;
mod respite;
mod send;
mod stall;
mod supply;
mod tick;

use std::fmt;
use std::time::Duration;

use arrayvec::ArrayVec;
use fabtrace_dispatch::Emitter;
use fabtrace_fabric::{Fabric, Lifelines, Packet};
use fabtrace_sink::event::Direction;
use rustc_hash::{FxHashMap, FxHashSet};

use self::connect::Listener;
use self::memory::Registration;
use self::respite::Respite;
use self::stall::SetUp;
use self::supply::Supply;
use crate::conn::Conn;
use crate::link::Links;
use crate::regions::Regions;
use crate::slab::Slab;
use crate::transfer::{Flush, Recv, Send, Status};
use crate::{Config, Error, Key, MAX_GROUP};

/// A buffer that the caller offers for a send, a receive or a flush.
#[derive(Debug, Clone, Copy, Default)]
pub struct Post {
    /// Where it starts.
    pub address: usize,
    /// Its size in bytes.
    pub len: usize,
    /// The tag that pairs a send with its buffer.
    pub tag: i32,
    /// The registration that covers it. An empty buffer needs none.
    pub registration: Option<Key>,
}

/// What the caller attaches to a message once it is accepted and has a name.
#[derive(Debug, Clone, Copy, Default)]
pub struct Label {
    /// The operation that its events carry.
    pub op: u64,
    /// Given back in [`Finished`].
    pub cookie: u64,
}

/// Accepted work, to be passed to [`Engine::test`] until it has finished.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Request {
    /// From [`Engine::send`].
    Send(Key),
    /// From [`Engine::recv`].
    Recv(Key),
    /// From [`Engine::flush`].
    Flush(Key),
}

/// One finished buffer of a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Finished {
    /// The bytes sent or received.
    pub size: usize,
    /// From its [`Label`].
    pub cookie: u64,
}

/// A received packet that eager messages still point into.
#[derive(Debug)]
struct Held {
    link: Key,
    /// `None` while its frames are being read.
    packet: Option<Packet>,
    users: u32,
}

/// The protocol for one device, for one caller at a time. No method blocks.
///
/// - Connect with [`listen`](Self::listen), [`connect`](Self::connect) and
///   [`accept`](Self::accept); the last two are repeated until they give a connection.
/// - [`register`](Self::register) memory, post with [`send`](Self::send), [`recv`](Self::recv) and
///   [`flush`](Self::flush), and [`test`](Self::test) each request until it finishes.
/// - Call [`tick`](Self::tick) every few tens of milliseconds. It is the only source of time, and
///   finds dead peers, dead rails and stalls.
/// - Before [`deregister`](Self::deregister) or [`close`](Self::close), call
///   [`withdraw`](Self::withdraw) and [`poll`](Self::poll) until the connection
///   [`is_quiet`](Self::is_quiet). Without that they still protect the memory, at the cost of the
///   peer's other connections.
pub struct Engine {
    // First, so that the fabric is dropped before the packets that it may be using.
    links: Links,
    events: Emitter,
    config: Config,
    /// The largest payload that goes eagerly.
    eager_max: Option<usize>,
    next_id: u64,
    /// The time of the last tick, and of the last search for stalls.
    now: Duration,
    searched: Duration,
    /// The connections that were stalled at that search.
    stalled: FxHashSet<Key>,
    supply: Supply,

    listeners: Slab<Listener>,
    /// Connections that `connect` has not returned yet, by their handle's engine and listener.
    dialling: FxHashMap<(u64, u64), (Key, SetUp)>,
    conns: Slab<Conn>,
    registrations: Slab<Registration>,
    regions: Regions,

    sends: Slab<Send>,
    recvs: Slab<Recv>,
    flushes: Slab<Flush>,
    held: Slab<Held>,
    /// When the caller last polled with requests open, or 0.
    polled_ns: u64,
    /// Whether a write was asked for or begun since no request was open.
    writing: bool,
    /// `None` where polls are always short.
    respite: Option<Respite>,
}

impl Engine {
    /// An engine with no links.
    pub fn new(
        config: Config,
        fabric: Box<dyn Fabric>,
        lifelines: Box<dyn Lifelines>,
        events: Emitter,
    ) -> Self {
        let regions = Regions::new(config.cache_regions, fabric.caps());
        let respite = fabric.caps().polls_copy.then(Respite::default);
        let links = Links::new(config.clone(), fabric, lifelines);
        let seed = |part: u32| config.seed.rotate_left(7 * part);
        Self {
            eager_max: links.eager_max(),
            links,
            events,
            next_id: config
                .seed
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .rotate_left(32),
            now: Duration::ZERO,
            searched: Duration::ZERO,
            stalled: FxHashSet::default(),
            supply: Supply::default(),
            listeners: Slab::new(seed(2)),
            dialling: FxHashMap::default(),
            conns: Slab::new(seed(3)),
            registrations: Slab::new(seed(4)),
            regions,
            sends: Slab::new(seed(5)),
            recvs: Slab::new(seed(6)),
            flushes: Slab::new(seed(7)),
            held: Slab::new(0),
            polled_ns: 0,
            writing: false,
            respite,
            config,
        }
    }

    /// Polls unless `request` has finished, and then appends its buffers to `out` if it has.
    /// A finished request is forgotten. Just after a large receive, a few tests may not poll.
    #[inline]
    pub fn test(
        &mut self,
        request: Request,
        out: &mut ArrayVec<Finished, MAX_GROUP>,
    ) -> Result<bool, Error> {
        if !self.has_finished(request)? {
            if (self.respite.as_mut()).is_some_and(|respite| respite.covers(request)) {
                return Ok(false);
            }
            self.poll_watched();
            if !self.has_finished(request)? {
                return Ok(false);
            }
        }
        if self.links.is_confirming() && self.must_keep_polling(request) {
            return Ok(false);
        }
        match request {
            Request::Send(key) => out.push(self.report_send(key)),
            Request::Recv(key) => self.report_recv(key, out),
            Request::Flush(key) => _ = self.flushes.remove(key),
        }
        if self.sends.len() + self.recvs.len() == 0 {
            self.polled_ns = 0;
            self.respite.iter_mut().for_each(Respite::end);
            if std::mem::take(&mut self.writing) {
                self.links.fabric().expect_no_writes();
            }
        }
        Ok(true)
    }

    /// The caller polls only while it has a request, so its last one is held back until the senders
    /// have been told what has arrived.
    fn must_keep_polling(&mut self, request: Request) -> bool {
        let own = match request {
            Request::Recv(key) => {
                std::iter::successors(Some(key), |&key| self.recvs[key].next).count()
            }
            Request::Send(_) | Request::Flush(_) => 1,
        };
        if self.sends.len() + self.recvs.len() + self.flushes.len() > own {
            return false;
        }
        self.links.hurry();
        self.poll();
        self.links.is_confirming()
    }

    #[inline(always)]
    fn has_finished(&self, request: Request) -> Result<bool, Error> {
        let stale = || Error::stale("request");
        let (conn, status) = match request {
            Request::Send(key) => {
                let transfer = &self.sends.get(key).ok_or_else(stale)?.transfer;
                (transfer.conn, transfer.status)
            }
            Request::Recv(key) => self.group_status(key).ok_or_else(stale)?,
            Request::Flush(key) => {
                let flush = self.flushes.get(key).ok_or_else(stale)?;
                (flush.conn, flush.status)
            }
        };
        match status {
            Status::Open => Ok(false),
            Status::Done => Ok(true),
            Status::Failed => self.conns[conn].check().and_then(|()| Err(stale())),
        }
    }

    /// Whether all is closed, and every peer has confirmed that it needs nothing more. Until then,
    /// dropping the engine may lose what a software provider still has buffered.
    pub fn is_finished(&self) -> bool {
        self.listeners.len() == 0 && self.conns.len() == 0 && self.links.are_flushed()
    }

    /// Whether it can make no more connections, because the port that they shared was closed.
    pub fn is_retired(&self) -> bool {
        self.links.is_retired()
    }

    /// The caller's connection, which must be open and of this direction.
    #[inline]
    fn own_conn(&self, key: Key, direction: Direction) -> Result<&Conn, Error> {
        let conn = self.any_conn(key)?;
        if conn.direction != direction {
            return Err(Error::invalid(format_args!(
                "a {} connection cannot {direction}",
                conn.direction
            )));
        }
        Ok(conn)
    }

    #[inline]
    fn any_conn(&self, key: Key) -> Result<&Conn, Error> {
        self.conns
            .get(key)
            .filter(|conn| !conn.closed)
            .ok_or_else(|| Error::stale("connection"))
    }

    #[inline]
    fn dev(&self) -> u32 {
        self.config.identity.dev
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("links", &self.links)
            .field("conns", &self.conns)
            .field("sends", &self.sends)
            .field("recvs", &self.recvs)
            .finish_non_exhaustive()
    }
}
