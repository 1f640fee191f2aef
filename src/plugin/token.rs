//! The handles that NCCL keeps. They are checked integers, so a stale or wrong one is an error.

use fabtrace_transport::{Key, Request};

use super::Error;
use super::engines::{self, Entered, MAX_SLOTS};

const SLOT_SHIFT: u32 = Key::BITS;
const KIND_SHIFT: u32 = SLOT_SHIFT + MAX_SLOTS.ilog2();

/// What a token names. None is 0, so a token is never null, nor NCCL's special request `0x1`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Context = 1,
    Listener,
    Connection,
    Registration,
    Send,
    Recv,
    Flush,
}

/// A kind, a slot, and a key in that slot's engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Token(usize);

impl Token {
    #[inline]
    pub(super) fn new(kind: Kind, slot: usize, key: Key) -> Self {
        Self((kind as usize) << KIND_SHIFT | slot << SLOT_SHIFT | key.bits() as usize)
    }

    #[inline]
    pub(crate) fn bits(self) -> usize {
        self.0
    }

    #[inline]
    pub(crate) fn from_bits(bits: usize, kind: Kind) -> Result<Self, Error> {
        if bits >> KIND_SHIFT == kind as usize {
            return Ok(Self(bits));
        }
        Err(not_ours(
            bits,
            match kind {
                Kind::Context => "context",
                Kind::Listener => "listener",
                Kind::Connection => "connection",
                Kind::Registration => "memory handle",
                Kind::Send | Kind::Recv | Kind::Flush => "request",
            },
        ))
    }

    /// The token of a request that this token's engine accepted.
    #[inline]
    pub(crate) fn request(self, request: Request) -> Self {
        let (kind, key) = match request {
            Request::Send(key) => (Kind::Send, key),
            Request::Recv(key) => (Kind::Recv, key),
            Request::Flush(key) => (Kind::Flush, key),
        };
        Self::new(kind, self.slot(), key)
    }

    /// The inverse of [`Token::request`].
    #[inline]
    pub(crate) fn request_from_bits(bits: usize) -> Result<(Self, Request), Error> {
        let request = match bits >> KIND_SHIFT {
            kind if kind == Kind::Send as usize => Request::Send,
            kind if kind == Kind::Recv as usize => Request::Recv,
            kind if kind == Kind::Flush as usize => Request::Flush,
            _ => return Err(not_ours(bits, "request")),
        };
        Ok((Self(bits), request(Self(bits).key())))
    }

    #[inline]
    pub(super) fn slot(self) -> usize {
        (self.0 >> SLOT_SHIFT) % MAX_SLOTS
    }

    #[inline]
    pub(crate) fn key(self) -> Key {
        Key::from_bits(self.0 as u64 % (1 << Key::BITS))
    }

    /// The key of a registration, which must be in the same engine as `conn`.
    #[inline]
    pub(crate) fn key_beside(self, conn: Self) -> Result<Key, Error> {
        if self.slot() != conn.slot() {
            return Err(Error::invalid(
                "the memory handle is not an open one of this connection",
            ));
        }
        Ok(self.key())
    }

    /// Locks the token's engine.
    #[inline(always)]
    pub(crate) fn enter(self) -> Result<Entered, Error> {
        engines::enter(self.slot())
    }
}

#[cold]
fn not_ours(bits: usize, what: &str) -> Error {
    Error::invalid(format_args!(
        "{bits:#x} is not a {what} that fabtrace gave out"
    ))
}
