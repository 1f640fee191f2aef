//! How a network request learns which operation it belongs to.
//!
//! For each request that it accepts, the transport calls NCCL's profiler callback with
//! [`PLUGIN_ID`] and a pointer to a [`Request`]. NCCL passes both on, on the same thread, to
//! whichever profiler is loaded. Ours fills in [`Request::op`]; any other passes over an id that
//! it does not know. If the callback gave a handle, the transport stops it when the request ends.

/// "ft". NCCL's own transports are 1 and 2.
const TYPE: i64 = 0x6674;
/// Changes whenever [`Request`] does.
const VERSION: i64 = 1;

/// Says that a network event's data is a [`Request`].
pub const PLUGIN_ID: i64 = TYPE << 16 | VERSION;

/// One accepted send, or one buffer of an accepted receive. It is valid only during the callback.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Request {
    /// The connection, by the id that both ends share.
    pub conn: u64,
    /// The message's number.
    pub msg: u64,
    /// The size of the message, or of the receive buffer.
    pub bytes: u64,
    /// 0 on the way in. On the way out, the operation's id if the profiler knows it.
    pub op: u64,
    /// 1 for a send, 0 for a receive.
    pub is_send: u64,
}
