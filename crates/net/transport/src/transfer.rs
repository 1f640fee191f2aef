//! What an engine keeps about one send, receive buffer or flush.

use std::time::Duration;

use fabtrace_fabric::{Buffer, Location, RegionId};
use fabtrace_sink::event::{Path, WaitFor};

use crate::names::Msg;
use crate::{Key, Label};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    Open,
    Done,
    /// Its connection has the cause.
    Failed,
}

/// A part of the application's memory, checked against its registration.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Lent {
    pub(crate) buffer: Buffer,
    /// The registration and its region; only an empty buffer has none.
    pub(crate) source: Option<(Key, RegionId)>,
}

/// What a send and a receive buffer have in common.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Transfer {
    pub(crate) conn: Key,
    /// The connection's id in events.
    pub(crate) conn_id: u64,
    pub(crate) msg: Msg,
    pub(crate) label: Label,
    pub(crate) lent: Lent,
    /// The time of the last tick before it was posted.
    pub(crate) born: Duration,
    pub(crate) status: Status,
    /// Known once a send is on its way, or a receive's whole message has arrived.
    pub(crate) path: Path,
    /// The rail that the events of its eager message or control message name.
    pub(crate) rail: u8,
}

impl Transfer {
    #[inline]
    pub(crate) fn new(
        conn: Key,
        conn_id: u64,
        msg: Msg,
        label: Label,
        lent: Lent,
        born: Duration,
    ) -> Self {
        Self {
            conn,
            conn_id,
            msg,
            label,
            lent,
            born,
            status: Status::Open,
            path: Path::Unknown,
            rail: 0,
        }
    }

    /// The fields that name it in events: `conn`, `msg` and `op`.
    #[inline]
    pub(crate) fn names(&self) -> (u64, Msg, u64) {
        (self.conn_id, self.msg, self.label.op)
    }

    pub(crate) fn is_open(&self) -> bool {
        self.status == Status::Open
    }

    pub(crate) fn uses(&self, registration: Key) -> bool {
        self.is_open()
            && self
                .lent
                .source
                .is_some_and(|(used, _)| used == registration)
    }
}

#[derive(Debug)]
pub(crate) struct Send {
    pub(crate) transfer: Transfer,
    pub(crate) wait: Option<WaitFor>,
    /// The link layer's name for its write, while that lasts.
    pub(crate) write: Option<Key>,
}

/// How far a buffer's control message has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ControlState {
    Unsent,
    Leaving,
    Left,
}

#[derive(Debug)]
pub(crate) struct Recv {
    pub(crate) transfer: Transfer,
    /// Whether it is the first buffer of its request, and the next one if there is one.
    pub(crate) leads: bool,
    pub(crate) next: Option<Key>,
    pub(crate) control: ControlState,
    /// Whether it completes with its control message.
    pub(crate) silent: bool,
    /// The link layer's name for the buffer, while the peer may write it.
    pub(crate) landing: Option<Key>,
    /// The size of its message, once that has arrived.
    pub(crate) size: usize,
}

impl Recv {
    #[inline]
    pub(crate) fn new(transfer: Transfer, leads: bool, silent: bool) -> Self {
        Self {
            transfer,
            leads,
            next: None,
            control: ControlState::Unsent,
            silent,
            size: 0,
            landing: None,
        }
    }

    /// Copies an eager message into the buffer, if it fits and the CPU can. Returns whether it did.
    #[inline]
    pub(crate) fn copy_in(&self, payload: &[u8]) -> bool {
        let buffer = self.transfer.lent.buffer;
        let is_reachable = buffer.location() == Location::Host || payload.is_empty();
        let copies = is_reachable && payload.len() <= buffer.len();
        if copies {
            buffer.write(payload);
        }
        copies
    }
}

#[derive(Debug)]
pub(crate) struct Flush {
    pub(crate) conn: Key,
    pub(crate) registration: Key,
    pub(crate) number: u64,
    pub(crate) outstanding: u8,
    pub(crate) status: Status,
}
