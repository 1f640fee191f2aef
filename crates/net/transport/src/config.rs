//! What an engine is told when it is made, and its fixed limits.

use std::fmt;
use std::time::Duration;

use fabtrace_sink::Text;

/// The most buffers in one grouped receive.
pub const MAX_GROUP: usize = 8;
/// The most receive requests that a connection has open.
pub const MAX_RECVS: usize = 32;
/// The most sends that a connection has open.
pub const MAX_SENDS: usize = MAX_RECVS * MAX_GROUP;
/// The largest message, in bytes.
pub const MAX_MESSAGE: usize = 1 << 30;
/// The most connection ends in one engine.
pub const MAX_CONNECTIONS: usize = 1 << 16;
/// The ids in events fit a double, so that they pass through JSON whole.
pub(crate) const ID_MASK: u64 = (1 << f64::MANTISSA_DIGITS) - 1;

/// Who runs an engine, as its peers' messages and events name it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Identity {
    /// The `process` id of its events.
    pub process: u64,
    /// The process id.
    pub pid: u32,
    /// The launcher's rank, or -1.
    pub rank: i32,
    /// The device.
    pub dev: u32,
    /// The host name.
    pub host: Text<72>,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.rank >= 0 {
            write!(f, "rank {}, ", self.rank)?;
        }
        // The name came over the wire, and is on its way to a terminal.
        let host = fabtrace_words::printable(self.host.as_str());
        write!(f, "host {host}, pid {}, device {}", self.pid, self.dev)
    }
}

/// The settings of one engine. Its peers may have others.
#[derive(Debug, Clone)]
pub struct Config {
    /// Who runs it.
    pub identity: Identity,
    /// Random bits, from which its ids derive.
    pub seed: u64,
    /// The largest eager message, or `None` for none at all.
    pub eager_max: Option<usize>,
    /// The smallest segment that is worth a rail of its own.
    pub min_stripe: usize,
    /// How long a rail may deliver nothing to a running peer.
    pub timeout: Duration,
    /// Whether links go on without a rail that fails, and stripe by measured speed. A link does
    /// if both of its ends say so and their fabrics can.
    pub failover: bool,
    /// How long a request may be open before it is reported.
    pub stall_after: Duration,
    /// Whether a registration may serve any buffer that it covers.
    pub cache_regions: bool,
    /// Whether a flush does anything.
    pub flush: bool,
    /// The number of each tag's first message, and of each link's first packet. Both ends must
    /// agree; only tests move it from 0.
    pub first_ordinal: u64,
}
