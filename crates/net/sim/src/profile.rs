//! The rules of each provider, as far as they show through the fabric interface.

use fabtrace_fabric::FirstRail;

/// What a simulated provider offers and demands.
#[derive(Debug, Clone, Copy)]
pub struct Profile {
    /// The provider.
    pub name: &'static str,
    /// Whether a remote address is a virtual address, and not an offset into its region.
    pub virtual_addresses: bool,
    /// Whether writes can carry immediates.
    pub immediate: bool,
    /// Whether each peer may have its own port.
    pub port_per_peer: bool,
    /// Whether writes land while the target does not poll.
    pub passive_target: bool,
    /// Whether it pays to send fewer packets.
    pub costly_packets: bool,
    /// How much of the writes the first rail had better carry.
    pub first_rail: FirstRail,
    /// Whether sends and writes complete before they arrive.
    pub completes_early: bool,
    /// Whether posts are refused until the target has polled.
    pub connects_lazily: bool,
    /// Whether the target of an RDMA operation must have added the initiator's address.
    pub target_knows_initiator: bool,
    /// Whether registrations die with the port.
    pub regions_on_port: bool,
    /// Whether GPU memory can be registered.
    pub gpu: bool,
    /// The largest message.
    pub max_packet: usize,
    /// The largest write.
    pub max_write: usize,
    /// The most receives on an endpoint.
    pub max_posted: usize,
    /// The most other operations on a rail.
    pub max_out: usize,
}

impl Profile {
    /// The native tcp provider.
    pub const TCP: Self = Self {
        name: "tcp",
        virtual_addresses: false,
        immediate: true,
        port_per_peer: true,
        passive_target: false,
        costly_packets: true,
        first_rail: FirstRail::Equal,
        completes_early: true,
        connects_lazily: true,
        target_knows_initiator: false,
        regions_on_port: false,
        gpu: false,
        max_packet: 1 << 20,
        max_write: usize::MAX,
        max_posted: 256,
        max_out: 256,
    };

    /// The same, with progress threads on one interface.
    pub const THREADED_TCP: Self = Self {
        name: "tcp with threads",
        first_rail: FirstRail::Halved,
        ..Self::TCP
    };

    /// verbs, through rxm.
    pub const VERBS: Self = Self {
        name: "verbs",
        virtual_addresses: true,
        port_per_peer: false,
        costly_packets: false,
        completes_early: false,
        gpu: true,
        max_packet: 16 << 10,
        max_write: 16 << 10,
        max_posted: 2048,
        max_out: 128,
        ..Self::TCP
    };

    /// The efa fabric, which emulates in software what an older card lacks.
    pub const EFA: Self = Self {
        name: "efa",
        connects_lazily: false,
        max_packet: 64 << 10,
        max_write: 1 << 30,
        max_posted: 4096,
        ..Self::VERBS
    };

    /// efa-direct on a card with unsolicited write-receives.
    pub const EFA_DIRECT: Self = Self {
        name: "efa-direct",
        passive_target: true,
        target_knows_initiator: true,
        max_packet: 8 << 10,
        ..Self::EFA
    };

    /// efa-direct on a card where an immediate would consume a receive, with tiny queues.
    pub const EFA_DIRECT_RX_CQ_DATA: Self = Self {
        name: "efa-direct, FI_RX_CQ_DATA",
        immediate: false,
        max_posted: 32,
        max_out: 2,
        ..Self::EFA_DIRECT
    };

    /// Slingshot, as it is by default.
    pub const CXI: Self = Self {
        name: "cxi",
        virtual_addresses: false,
        immediate: false,
        regions_on_port: true,
        max_posted: 512,
        ..Self::EFA
    };

    /// Every profile.
    pub const ALL: [Self; 7] = [
        Self::TCP,
        Self::VERBS,
        Self::EFA,
        Self::EFA_DIRECT,
        Self::EFA_DIRECT_RX_CQ_DATA,
        Self::CXI,
        Self::THREADED_TCP,
    ];
}
