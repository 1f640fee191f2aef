//! What an engine keeps about one end of a connection.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use fabtrace_sink::event::Direction;

use crate::names::{Msg, Names};
use crate::wire::{Carried, Close, ControlMessage};
use crate::{Error, Failure, Key};

/// The state of a sending end.
#[derive(Debug, Default)]
pub(crate) struct Sender {
    /// Sends with no control message yet, and control messages with no send yet. Both are oldest
    /// first.
    pub(crate) waiting: VecDeque<(Msg, Key)>,
    pub(crate) control_messages: VecDeque<(Msg, ControlMessage)>,
    /// How many messages in a row went eagerly.
    pub(crate) streak: u32,
}

/// An eager message that came before its receive.
#[derive(Debug)]
pub(crate) struct Stashed {
    /// The held packet, and the payload's place in it.
    pub(crate) held: Key,
    pub(crate) range: Range<usize>,
}

/// The state of a receiving end.
#[derive(Debug, Default)]
pub(crate) struct Receiver {
    /// Buffers whose message has not fully arrived, and messages with no buffer yet.
    pub(crate) expecting: VecDeque<(Msg, Key)>,
    pub(crate) stash: VecDeque<(Msg, Stashed)>,
    /// The size of the last buffer that an eager message filled.
    pub(crate) eager_capacity: usize,
    /// Buffers that the peer may write, including those of failed receives.
    pub(crate) exposed: u32,
    pub(crate) flushes: u64,
    /// Whether the answer to the peer's `Open` has left.
    pub(crate) answered: bool,
}

#[derive(Debug)]
pub(crate) struct Conn {
    /// The id in events, which both ends share.
    pub(crate) id: u64,
    pub(crate) direction: Direction,
    pub(crate) link: Key,
    /// The connection as the peer names it, once the peer has answered.
    pub(crate) remote: Option<u64>,
    pub(crate) names: Names,
    pub(crate) tx: Sender,
    pub(crate) rx: Receiver,
    /// Eager messages with `hold_control` that were sent or received, and how many of them a `Want`
    /// has overruled.
    pub(crate) control_holds: u64,
    pub(crate) overruled: u64,
    /// What it has sent or received.
    pub(crate) carried: Carried,

    /// Sends or receive requests that `test` has not reported yet.
    pub(crate) requests: u32,
    /// Sends, receive buffers and flushes that have not ended.
    pub(crate) unfinished: u32,
    /// Writes, moves and flush reads on its memory that the link layer has.
    pub(crate) work: u32,
    pub(crate) registrations: u32,

    pub(crate) failure: Option<Arc<Failure>>,
    /// The two sizes, if a send too large for its receive was the failure.
    pub(crate) oversize: (u32, u32),
    /// Whether its owner has closed it. It then lives on until the peer agrees.
    pub(crate) closed: bool,
    pub(crate) close_sent: bool,
    pub(crate) peer_close: Option<Close>,
}

impl Conn {
    pub(crate) fn new(id: u64, direction: Direction, link: Key, first_ordinal: u64) -> Self {
        Self {
            id,
            direction,
            link,
            remote: None,
            names: Names::new(first_ordinal),
            tx: Sender::default(),
            rx: Receiver::default(),
            control_holds: 0,
            overruled: 0,
            carried: Carried::default(),
            requests: 0,
            unfinished: 0,
            work: 0,
            registrations: 0,
            failure: None,
            oversize: (0, 0),
            closed: false,
            close_sent: false,
            peer_close: None,
        }
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.failure
            .as_ref()
            .map_or(Ok(()), |failure| Err(Error::Failed(Arc::clone(failure))))
    }

    /// Whether the receiver may be holding control messages back.
    pub(crate) fn holds_control_messages(&self) -> bool {
        self.control_holds > self.overruled
    }

    /// Whether the peer has closed, and all that it sent has arrived.
    pub(crate) fn is_drained(&self) -> bool {
        (self.peer_close.as_ref()).is_some_and(|close| {
            self.direction == Direction::Send || self.carried.covers(&close.sent)
        })
    }

    /// Whether it has work that only the peer can finish. A flush, or a move into GPU memory, is
    /// not such work.
    pub(crate) fn needs_peer(&self) -> bool {
        match self.direction {
            Direction::Send => self.unfinished > 0 || self.remote.is_none(),
            _ => !self.rx.expecting.is_empty(),
        }
    }

    /// Whether either end has begun to close.
    #[inline]
    pub(crate) fn is_ending(&self) -> bool {
        self.closed || self.failure.is_some() || self.peer_close.is_some()
    }
}
