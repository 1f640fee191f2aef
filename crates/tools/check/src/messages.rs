//! What the leader, the members and their workers say to each other.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::rounds::Failure;

/// Something for each of several NICs, by their position in [`Profile::nics`].
pub(crate) type ByNic<T> = BTreeMap<usize, T>;

/// A member's first words. They must stay as they are, so that versions can tell each other apart.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) version: String,
    pub(crate) host: String,
    pub(crate) rank: usize,
    pub(crate) hosts: usize,
}

/// What the leader says to a member, outside the tests. It must stay as it is, like [`Hello`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Call {
    /// The member has joined, and the verdict is due in this time.
    Welcome(Duration),
    /// Why the member cannot be one of this check's.
    Refused(String),
    /// Asks for a [`Reply::Described`].
    Describe,
    /// The member is to pass this on to its prober.
    Probe(Order),
    Dismissed {
        healthy: bool,
    },
}

/// The two steps of a round.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Get these NICs ready, and answer with [`Reply::Listening`].
    Listen(Vec<usize>),
    /// Test each with its partner for at most `limit`, and answer with [`Reply::Tested`].
    Test {
        partners: ByNic<Partner>,
        limit: Duration,
    },
}

impl Order {
    /// How long it should take at most.
    pub(crate) fn limit(&self) -> Duration {
        match self {
            Self::Listen(_) => Duration::ZERO,
            Self::Test { limit, .. } => *limit,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Described(Description),
    Listening(ByNic<Result<Invitation, Failure>>),
    Tested(ByNic<Seen>),
    /// How the member's prober ended.
    Broken(String),
}

/// What the plugin made of a host.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Description {
    /// What the job would get, or why the plugin did not start.
    pub(crate) profile: Result<Profile, String>,
    /// The settings that will bite, a sentence each.
    pub(crate) warnings: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Profile {
    pub(crate) provider: String,
    /// How many rails each device has.
    pub(crate) rails: Vec<usize>,
    /// Each NIC once, in the order of devices and rails, which is how hosts pair them.
    pub(crate) nics: Vec<Nic>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Nic {
    pub(crate) name: String,
    pub(crate) speed_mbps: u32,
    /// Whether its device's lifelines use IPv6.
    pub(crate) ipv6: bool,
}

/// How to reach one NIC of a host in this round.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Invitation {
    /// The plugin's handle, in hexadecimal.
    pub(crate) handle: String,
    /// A plain TCP port at the lifelines' address, to knock on if the plugin cannot connect.
    pub(crate) door: Option<SocketAddr>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Partner {
    pub(crate) invitation: Invitation,
    /// Whether the partner is timed before this host is. One direction would slow the other.
    pub(crate) goes_first: bool,
}

/// One host's view of its test with a partner.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Seen {
    /// The speed from the partner, in bytes a second.
    pub(crate) received: Result<u64, Failure>,
    pub(crate) sent: Result<(), Failure>,
}
