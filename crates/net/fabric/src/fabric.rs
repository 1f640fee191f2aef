//! The operations that the protocol needs from a network.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use crate::{Access, Buffer, DmaBuf, Error, Packet, Refusal, Way};

/// The most rails that a device has.
pub const MAX_RAILS: usize = 4;
/// The longest endpoint address.
pub const MAX_ADDRESS: usize = 64;
/// The size of the memory that [`Fabric::scratch`] names.
pub const SCRATCH_SIZE: usize = 16 << 10;

/// An endpoint's address, as its provider spells it.
pub type Address = ArrayVec<u8, MAX_ADDRESS>;

/// A set of endpoints, one on each rail.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PortId(pub u32);

/// A remote endpoint, as known on one rail of one port.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PeerId(pub u64);

/// Memory that is registered on every rail.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RegionId(pub u32);

/// The caller's name for an operation, given back in its completion.
pub type Token = u64;

/// The way from one local endpoint to one remote one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Route {
    /// The local port.
    pub port: PortId,
    /// The rail.
    pub rail: u8,
    /// What [`Fabric::add_peer`] gave for that port and rail.
    pub peer: PeerId,
}

/// How a peer names a byte of registered memory on one rail.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Remote {
    /// A virtual address or an offset, as the provider has it. Adding to it moves along the buffer.
    pub address: u64,
    /// The registration's key.
    pub key: u64,
}

/// An RDMA write from the application's memory.
#[derive(Debug, Clone, Copy)]
pub struct Write {
    /// What to write: 1 to [`Caps::max_write`] bytes.
    pub source: Buffer,
    /// The registration that covers `source`.
    pub region: RegionId,
    /// Where it goes.
    pub target: Remote,
    /// Data for a [`Completion::Landed`] at the target; only if [`Caps::immediate`]. A write with
    /// none completes here only once its bytes are in the target's memory.
    pub immediate: Option<u32>,
}

/// What a fabric can do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Caps {
    /// How many rails it has.
    pub rails: u8,
    /// The largest message, in bytes; at least 1024.
    pub max_packet: usize,
    /// The largest write, in bytes; at least `max_packet`.
    pub max_write: usize,
    /// How many receives one endpoint can have posted.
    pub max_posted: usize,
    /// Whether a write can carry 32 bits to its target, with no receive posted for it.
    pub immediate: bool,
    /// Whether ports are cheap enough to give each peer its own. If not, only one is ever opened.
    pub port_per_peer: bool,
    /// Whether writes land, exactly once, while the target does not poll.
    pub passive_target: bool,
    /// Whether a write may go on landing after its sender's process has ended, as from a socket.
    pub writes_outlive_sender: bool,
    /// Whether a packet takes the CPU microseconds at each end, so that it pays to send fewer.
    pub costly_packets: bool,
    /// Whether a poll copies data itself, and so may take hundreds of microseconds.
    pub polls_copy: bool,
    /// How much of the writes the first rail had better carry.
    pub first_rail: FirstRail,
    /// Whether the keys of registrations outlive an endpoint, which [`Fabric::renew_endpoint`] needs.
    pub renews_endpoints: bool,
    /// Whether renewing an endpoint registers each region again, so that all of it must stay mapped.
    pub renews_regions: bool,
}

/// The first rail's part in writes. It is smaller where they would hold up the caller there, and the
/// rail adds no wire to the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FirstRail {
    /// The same as any other's.
    Equal,
    /// It has a segment only of messages that are spread over [`MAX_RAILS`] rails.
    Spared,
    /// That segment is half as long as the others. It also takes a smaller message's segment that
    /// finds each other rail busy with one.
    Halved,
}

/// The end of an operation, or the arrival of a peer's.
#[derive(Debug)]
pub enum Completion {
    /// A posted operation ended.
    Done {
        /// As posted.
        token: Token,
        /// The packet that was posted with it, if any.
        packet: Option<Packet>,
        /// For a receive, the length of the message; otherwise unspecified.
        result: Result<usize, Box<Error>>,
    },
    /// A peer's write has landed. Its length is not reported: not all providers know it.
    Landed {
        /// The rail that it came by.
        rail: u8,
        /// Its immediate data.
        immediate: u32,
    },
    /// An error that belongs to no operation of ours. It fails nothing by itself.
    Stray(Box<Error>),
}

/// One device's rails, for one caller at a time.
///
/// Delivery is reliable but in no order, within a rail or across rails. Nothing is sure to move,
/// in either direction, unless [`Fabric::poll`] is called. Each accepted post gives exactly one
/// [`Completion::Done`]. Posting and polling do not allocate once warm, except for errors.
///
/// Dropping the fabric closes all its ports before it frees any packet or registration.
pub trait Fabric: Send {
    /// What it can do.
    fn caps(&self) -> Caps;

    /// Opens an endpoint on each rail.
    fn open_port(&mut self) -> Result<PortId, Error>;

    /// Closes a port. After this, none of its operations or its peers' writes touches memory.
    /// Each operation that was still out is appended to `out`, as failed unless it had ended;
    /// completions of other ports may be appended too.
    fn close_port(&mut self, port: PortId, out: &mut Vec<Completion>);

    /// Closes one endpoint as [`Fabric::close_port`] does, and opens another in its place, with
    /// another address and no peers. What the old one sent may still arrive at its peers.
    ///
    /// On an error the rail has no endpoint, until a later call succeeds.
    fn renew_endpoint(
        &mut self,
        port: PortId,
        rail: u8,
        out: &mut Vec<Completion>,
    ) -> Result<(), Error>;

    /// The address of one endpoint, which is open.
    fn address(&self, port: PortId, rail: u8) -> Address;

    /// Makes a remote endpoint reachable, and lets it write here. `address` comes from the wire.
    fn add_peer(&mut self, port: PortId, rail: u8, address: &[u8]) -> Result<PeerId, Error>;

    /// Undoes one [`Fabric::add_peer`], once no operation uses the route.
    fn remove_peer(&mut self, route: Route);

    /// The IP addresses of a route's ends, if it has them, for an error to tell.
    fn way(&self, _route: Route) -> Option<Way> {
        None
    }

    /// Makes `count` packets of `size` bytes, usable on every port and rail for the fabric's life.
    fn packets(&mut self, count: usize, size: usize) -> Result<Vec<Packet>, Error>;

    /// Registers a buffer that is not empty on every rail, for use with any port.
    fn register(
        &mut self,
        buffer: Buffer,
        access: Access,
        dmabuf: Option<DmaBuf>,
    ) -> Result<RegionId, Error>;

    /// Ends a registration that no posted operation uses.
    fn deregister(&mut self, region: RegionId);

    /// Readies a rail for remote access to the byte at `address`, which may wake a thread, and
    /// returns how peers name that byte. It lies in an [`Access::Target`] region.
    fn prepare_target(&mut self, region: RegionId, rail: u8, address: usize) -> Remote;

    /// Names [`SCRATCH_SIZE`] bytes that peers may write at any time, and that nobody reads.
    fn scratch(&mut self, rail: u8) -> Result<Remote, Error>;

    /// Posts a packet to receive any one message.
    fn post_recv(
        &mut self,
        port: PortId,
        rail: u8,
        packet: Packet,
        token: Token,
    ) -> Result<(), (Refusal, Packet)>;

    /// Sends the first `len` bytes of a packet. Once that is done, they reach the peer with no more
    /// polling here.
    fn post_send(
        &mut self,
        route: Route,
        packet: Packet,
        len: usize,
        token: Token,
    ) -> Result<(), (Refusal, Packet)>;

    /// Starts an RDMA write. Once it is done, it reaches the peer with no more polling here.
    fn post_write(&mut self, route: Route, write: Write, token: Token) -> Result<(), Refusal>;

    /// Writes a range of a packet, which is not empty, to `target`, and completes once it is
    /// there. With a route to the port itself, this moves an eager message into GPU memory.
    fn post_place(
        &mut self,
        route: Route,
        packet: Packet,
        range: std::ops::Range<usize>,
        target: Remote,
        token: Token,
    ) -> Result<(), (Refusal, Packet)>;

    /// Reads one byte at `source` and discards it. With a route to the port itself, this flushes
    /// the rail's earlier writes to GPU memory.
    fn post_flush(&mut self, route: Route, source: Remote, token: Token) -> Result<(), Refusal>;

    /// Hints that no write is under way in either direction, until the next
    /// [`Fabric::prepare_target`] or [`Fabric::post_write`].
    fn expect_no_writes(&mut self) {}

    /// The clock by which transfers are timed, since any fixed moment.
    fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }

    /// Makes progress on every rail, and appends a bounded batch of completions to `out`.
    fn poll(&mut self, out: &mut Vec<Completion>);
}
