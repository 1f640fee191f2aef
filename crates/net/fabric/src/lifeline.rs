//! The kernel-held byte streams beside the fabric.

use std::io;
use std::net::{IpAddr, SocketAddr};

use crate::Way;

/// One stream. An id is never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Line(pub u64);

/// Why a stream ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Loss {
    /// The peer's kernel closed it: the process is gone, or has hung up.
    Closed,
    /// Nothing listens at the address that was dialled, or a firewall says so.
    Refused,
    /// This host's own routes or rules do not let the dial out. The text says which.
    Barred(String),
    /// The peer's kernel did not answer in time, or the network has no way to it.
    Unreachable(String),
}

/// Something that happened on a stream. A peer's stream is first seen when its data arrives.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LineEvent {
    /// Bytes arrived, in order and in any split.
    Data(Line, Vec<u8>),
    /// It ended, after all its data.
    Lost(Line, Loss),
}

/// A listener and its reliable streams. No call blocks.
///
/// The peer's kernel keeps a stream alive while its process is stopped or busy, and ends it when
/// the process dies. A fabric cannot tell these apart.
pub trait Lifelines: Send {
    /// Where peers dial.
    fn address(&self) -> SocketAddr;

    /// The addresses of other NICs, at which the same port takes dials too.
    fn spare_ips(&self) -> Vec<IpAddr>;

    /// Starts a stream. Failure to reach the peer is reported as [`LineEvent::Lost`].
    fn dial(&mut self, peer: SocketAddr) -> io::Result<Line>;

    /// Queues bytes, even before the stream is up.
    fn send(&mut self, line: Line, bytes: &[u8]);

    /// Ends a stream. No more events come for it.
    fn hang_up(&mut self, line: Line);

    /// Appends what has happened to `out`.
    fn poll(&mut self, out: &mut Vec<LineEvent>);

    /// The same for processes that share their IP addresses, and seldom for others.
    fn stack(&self) -> u16 {
        0
    }

    /// How a dial reaches `_peer`, for an error to tell.
    fn way(&self, _peer: SocketAddr) -> Option<Way> {
        None
    }

    /// Says so, if this process cannot open `_wanted` more sockets. It is slow.
    fn shortage(&self, _wanted: u64) -> Option<String> {
        None
    }
}
