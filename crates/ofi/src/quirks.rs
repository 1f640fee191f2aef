//! What differs between providers and cannot be learned by asking them.
//!
//! The rest is read from each `fi_info` or holds for all: every operation has a `fi_context2`,
//! every registration mode is honoured, `FI_RX_CQ_DATA` turns immediates off, address lengths and
//! queue depths are the provider's own, and no RMA transfer is ever empty.

use libfabric_sys as sys;

/// How bytes get from one process to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Medium {
    /// Kernel sockets, held by the endpoint itself. Endpoints are cheap.
    Tcp,
    /// Kernel sockets under rxm, whose endpoints each hold many megabytes of buffers.
    LayeredTcp,
    /// A card that moves data by itself, to GPU memory too.
    Rdma,
    /// Not known, so nothing is assumed.
    Unknown,
}

/// Whether each aligned 128 bytes of a write land in order, as NCCL's LL128 protocol needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ordering {
    /// No promise.
    None,
    /// On the NICs whose driver is named, and on no others.
    Driver(&'static str),
    /// If the endpoint accepts efa's option for it.
    EfaOption,
}

/// What becomes of NCCL's traffic class, which is an IP traffic class byte.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TrafficClass {
    Ignored,
    /// The provider knows only named classes: DSCP 40 and up asks for low latency.
    Named,
    Dscp,
}

/// One provider's row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Quirks {
    pub(crate) name: &'static str,
    pub(crate) medium: Medium,
    /// Whether its claim to immediate data can be believed.
    pub(crate) immediate: bool,
    /// The largest message that needs no rendezvous, unless the endpoint reports its own limit.
    pub(crate) max_packet: usize,
    /// Completion queue entries; 0 where the provider's default is ample or the queue grows.
    pub(crate) queue_size: usize,
    /// Whether writes land, exactly once, with no polling at the target.
    pub(crate) passive_target: bool,
    pub(crate) ordering: Ordering,
    pub(crate) traffic_class: TrafficClass,
    /// The variable that makes `fork` safe on kernels that do not copy pinned pages.
    pub(crate) fork_variable: Option<&'static str>,
    /// A typical one-way latency, in microseconds, for NCCL's choice of algorithm.
    pub(crate) latency_us: u32,
}

const UNKNOWN: Quirks = Quirks {
    name: "",
    medium: Medium::Unknown,
    immediate: false,
    max_packet: usize::MAX,
    queue_size: 0,
    passive_target: false,
    ordering: Ordering::None,
    traffic_class: TrafficClass::Dscp,
    fork_variable: None,
    latency_us: 0,
};

const TCP: Quirks = Quirks {
    name: "tcp",
    medium: Medium::Tcp,
    immediate: true,
    traffic_class: TrafficClass::Ignored,
    ..UNKNOWN
};

/// Larger messages leave rxm's eager path.
const RXM_BUFFER: usize = 16 << 10;

const LAYERED_TCP: Quirks = Quirks {
    name: "tcp;ofi_rxm",
    medium: Medium::LayeredTcp,
    max_packet: RXM_BUFFER,
    ..TCP
};

const EFA: Quirks = Quirks {
    name: "efa",
    medium: Medium::Rdma,
    immediate: true,
    max_packet: usize::MAX,
    // Peers' writes take entries too, and the device's queue does not grow.
    queue_size: 16 << 10,
    // A write may be delivered twice, unless the ordering option is accepted.
    passive_target: false,
    ordering: Ordering::EfaOption,
    traffic_class: TrafficClass::Named,
    fork_variable: Some("FI_EFA_FORK_SAFE"),
    latency_us: 75,
};

/// The providers that fabtrace knows, best first. Any other that has the capabilities comes last.
const TABLE: &[Quirks] = &[
    Quirks {
        name: "efa-direct",
        max_packet: 8 << 10,
        ..EFA
    },
    EFA,
    Quirks {
        name: "cxi",
        medium: Medium::Rdma,
        // It reports 8 bytes of immediate data even while `fi_writedata` is switched off.
        immediate: false,
        traffic_class: TrafficClass::Named,
        ..UNKNOWN
    },
    Quirks {
        name: "verbs;ofi_rxm",
        medium: Medium::Rdma,
        immediate: true,
        max_packet: RXM_BUFFER,
        // Writes land by themselves, but rxm accepts a connection only while it is polled.
        passive_target: false,
        ordering: Ordering::Driver("mlx5_core"),
        traffic_class: TrafficClass::Ignored,
        fork_variable: Some("RDMAV_FORK_SAFE"),
        ..UNKNOWN
    },
    TCP,
    Quirks { name: "net", ..TCP },
    LAYERED_TCP,
    Quirks {
        name: "net;ofi_rxm",
        ..LAYERED_TCP
    },
];

impl Quirks {
    /// A provider's rank, where less is better, and its row.
    pub(crate) fn of(provider: &str) -> (usize, &'static Self) {
        let row = TABLE
            .iter()
            .enumerate()
            .find(|(_, row)| row.name == provider);
        row.unwrap_or((TABLE.len(), &UNKNOWN))
    }

    pub(crate) fn is_tcp(&self) -> bool {
        matches!(self.medium, Medium::Tcp | Medium::LayeredTcp)
    }

    /// The cheapest completion level after which a transfer needs no more polling here. On tcp any
    /// higher one costs an acknowledgement; on a card it is free.
    pub(crate) fn completion(&self) -> u64 {
        if self.is_tcp() {
            sys::FI_INJECT_COMPLETE
        } else {
            sys::FI_TRANSMIT_COMPLETE
        }
    }
}

impl TrafficClass {
    /// libfabric's `tclass` for NCCL's byte, if the provider has one for it.
    pub(crate) fn translate(self, class: u8) -> Option<u32> {
        let dscp = u32::from(class >> 2);
        match self {
            Self::Ignored => None,
            Self::Named => (dscp >= 40).then_some(sys::FI_TC_LOW_LATENCY),
            Self::Dscp => Some(sys::FI_TC_DSCP | dscp),
        }
    }
}
