//! What an engine keeps about one send, receive buffer or flush.

use std::time::Duration;

use fabtrace_fabric::{Buffer, Location, MAX_RAILS, RegionId};
use fabtrace_sink::event::{Path, WaitFor};

use crate::error::Cause;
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
    /// Segments and frames that have yet to complete.
    pub(crate) outstanding: u8,
    /// Segments that the fabric has not accepted yet.
    pub(crate) unposted: u8,
    /// The length of the segment that is under way on each rail, or 0.
    pub(crate) writing: [u32; MAX_RAILS],
}

/// How far a buffer's control message has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ControlState {
    Unsent,
    Leaving,
    Left,
}

/// A segment whose length travels apart from it. The two halves come in either order.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Half {
    Landed { rail: u8 },
    Stated { len: u32 },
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
    /// Bytes and segments that have arrived.
    pub(crate) size: usize,
    pub(crate) segments: u8,
    pub(crate) half: Option<Half>,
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
            segments: 0,
            half: None,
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

    /// Takes one half, and returns the segment's rail and length if the other has come.
    pub(crate) fn join(&mut self, half: Half) -> Result<Option<(u8, u32)>, Cause> {
        match (self.half.take(), half) {
            (None, half) => {
                self.half = Some(half);
                Ok(None)
            }
            (Some(Half::Landed { rail }), Half::Stated { len })
            | (Some(Half::Stated { len }), Half::Landed { rail }) => Ok(Some((rail, len))),
            _ => Err(Cause::protocol(
                "two segments of a message state their lengths apart",
            )),
        }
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
