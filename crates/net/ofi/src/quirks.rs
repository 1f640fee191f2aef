//! What differs between providers and cannot be learned by asking them.
//!
//! The rest is read from each `fi_info` or holds for all: every operation has a `fi_context2`,
//! every registration mode is honoured, `FI_RX_CQ_DATA` turns immediates off, address lengths and
//! queue depths are the provider's own, and no RMA transfer is ever empty.

use fabtrace_settings::parse;
use libfabric_sys as sys;

use crate::raw::{Info, Version};
use crate::variable;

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

/// A setting of libfabric's that can be made only through the environment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Variable {
    pub(crate) name: &'static str,
    pub(crate) value: &'static str,
    /// What happens without it, if that deserves a warning.
    pub(crate) harm: Option<&'static str>,
}

/// The plugin caches registrations itself, and ends them when it is told to.
const NO_MR_CACHE: Variable = Variable {
    name: "FI_MR_CACHE_MAX_COUNT",
    value: "0",
    harm: Some("libfabric may keep deregistered memory open to peers"),
};

/// cxi takes no descriptors, so without its cache it would pin memory for every transfer. This ends
/// a peer's access with the registration, and leaves the cache on.
const NO_KEY_CACHE: Variable = Variable {
    name: "FI_CXI_PROV_KEY_CACHE",
    ..NO_MR_CACHE
};

/// Each efa endpoint sets 9 MiB aside for messages that find no receive, which the plugin never sends.
const NO_SPARE_BUFFERS: Variable = Variable {
    name: "FI_EFA_RX_COPY_UNEXP",
    value: "0",
    harm: None,
};

/// When a socket is full, tcp reports a small transfer done while it still holds the bytes. They
/// then leave at the next poll, which for an idle connection is the housekeeping thread's.
const fn no_staging(name: &'static str) -> Variable {
    Variable {
        name,
        value: "0",
        harm: None,
    }
}

/// Each tcp domain zeroes 1,024 buffers of 16 KiB for tagged messages, which the plugin never sends.
const SMALL_TAGGED_BUFFERS: Variable = Variable {
    name: "FI_TCP_MAX_RX_SIZE",
    value: "256",
    harm: None,
};

/// One provider's row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Quirks {
    pub(crate) name: &'static str,
    pub(crate) medium: Medium,
    /// Whether its claim to immediate data can be believed.
    pub(crate) immediate: bool,
    /// A variable that, switched off, makes that claim false.
    pub(crate) immediate_switch: Option<&'static str>,
    /// The largest message that needs no rendezvous, unless the endpoint reports its own limit.
    pub(crate) max_packet: usize,
    /// Completion queue entries; 0 where the provider's default is ample or the queue grows.
    pub(crate) queue_size: usize,
    /// How deep an endpoint's queues need to be, if each entry costs a buffer of the provider's own
    /// and the depth does not limit what may be posted.
    pub(crate) depth: Option<usize>,
    /// Whether packets had better leave by an endpoint of their own, and not wait behind writes.
    pub(crate) packets_apart: bool,
    /// The first release in which an address vector can serve more than one endpoint.
    pub(crate) shares_vectors_from: Version,
    /// The first release that hears from a peer before it chooses how to emulate a write to it.
    pub(crate) awaits_handshake_from: Version,
    /// The first release that can be trusted with packets that found no receive at their peer.
    pub(crate) keeps_refused_from: Version,
    /// The first release that registers a dmabuf correctly.
    pub(crate) dmabuf_from: Version,
    /// Whether NCCL can drive its cards too, so that NCCL's names and variables for cards apply.
    pub(crate) is_nccls_too: bool,
    /// Whether writes land with no polling at the target. They land only once if they are ordered.
    pub(crate) passive_target: bool,
    /// Whether it may carry out a write in software, by sending and copying.
    pub(crate) may_emulate_writes: bool,
    /// Whether a failure may bear the context of an operation that it no longer has. Such a provider
    /// must keep nothing in its contexts.
    pub(crate) misnames_failures: bool,
    pub(crate) ordering: Ordering,
    pub(crate) traffic_class: TrafficClass,
    /// The variable that makes `fork` safe on kernels that do not copy pinned pages.
    pub(crate) fork_variable: Option<&'static str>,
    pub(crate) variables: &'static [Variable],
    /// A typical one-way latency, in microseconds, for NCCL's choice of algorithm.
    pub(crate) latency_us: u32,
}

const UNKNOWN: Quirks = Quirks {
    name: "",
    medium: Medium::Unknown,
    immediate: false,
    immediate_switch: None,
    max_packet: usize::MAX,
    queue_size: 0,
    depth: None,
    packets_apart: false,
    shares_vectors_from: Version(0, 0),
    awaits_handshake_from: Version(0, 0),
    keeps_refused_from: Version(0, 0),
    dmabuf_from: Version::DMABUF,
    is_nccls_too: false,
    passive_target: false,
    may_emulate_writes: false,
    misnames_failures: false,
    ordering: Ordering::None,
    traffic_class: TrafficClass::Dscp,
    fork_variable: None,
    variables: &[],
    latency_us: 0,
};

const TCP: Quirks = Quirks {
    name: "tcp",
    medium: Medium::Tcp,
    immediate: true,
    traffic_class: TrafficClass::Ignored,
    variables: &[no_staging("FI_TCP_STAGING_SBUF_SIZE"), SMALL_TAGGED_BUFFERS],
    ..UNKNOWN
};

const NET_VARIABLES: &[Variable] = &[no_staging("FI_NET_STAGING_SBUF_SIZE")];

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
    depth: Some(128),
    packets_apart: true,
    shares_vectors_from: Version(2, 2),
    // Until then it may ask a peer that cannot read to read. The peer then frees a buffer twice, and
    // later writes are reported whole though they have holes.
    awaits_handshake_from: Version(1, 19),
    // Before 2.3.1 it frees them twice if another packet of their transfer fails. But from 2.3.0 a
    // closing endpoint posts no receives, so two that close together would wait for ever.
    keeps_refused_from: Version(2, 3),
    // The first write to a peer waits for its handshake.
    passive_target: false,
    may_emulate_writes: true,
    // Before 2.1 it fails an operation once for each lost packet, and a lost handshake under whatever
    // context its buffer held before.
    misnames_failures: true,
    ordering: Ordering::EfaOption,
    traffic_class: TrafficClass::Named,
    fork_variable: Some("FI_EFA_FORK_SAFE"),
    variables: &[NO_MR_CACHE, NO_SPARE_BUFFERS],
    latency_us: 75,
    ..UNKNOWN
};

/// The providers that fabtrace knows, best first. Any other that has the capabilities comes last.
const TABLE: &[Quirks] = &[
    Quirks {
        name: "efa-direct",
        // `fi_getinfo` asks only the device, but the queue pair obeys this too.
        immediate_switch: Some("FI_EFA_USE_UNSOLICITED_WRITE_RECV"),
        max_packet: 8 << 10,
        depth: None,
        variables: &[NO_MR_CACHE],
        passive_target: true,
        may_emulate_writes: false,
        misnames_failures: false,
        keeps_refused_from: Version(0, 0),
        ..EFA
    },
    EFA,
    Quirks {
        name: "cxi",
        medium: Medium::Rdma,
        // It reports 8 bytes of immediate data even while `fi_writedata` is switched off.
        immediate: false,
        // Until then it reads the description as a plain range, and registers no bytes.
        dmabuf_from: Version(2, 5),
        traffic_class: TrafficClass::Named,
        variables: &[NO_KEY_CACHE],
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
        is_nccls_too: true,
        fork_variable: Some("RDMAV_FORK_SAFE"),
        variables: &[NO_MR_CACHE],
        ..UNKNOWN
    },
    TCP,
    Quirks {
        name: "net",
        variables: NET_VARIABLES,
        ..TCP
    },
    LAYERED_TCP,
    Quirks {
        name: "net;ofi_rxm",
        variables: NET_VARIABLES,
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

    /// Whether writes on these NICs can carry immediate data that consumes no posted receive.
    pub(crate) fn has_immediates<'a>(&self, mut nics: impl Iterator<Item = &'a Info>) -> bool {
        let switch = self.immediate_switch.and_then(variable);
        let is_off = switch.is_some_and(|value| parse::switch(&value) == Ok(false));
        self.immediate && !is_off && nics.all(Info::has_immediate)
    }

    pub(crate) fn is_efa(&self) -> bool {
        self.ordering == Ordering::EfaOption
    }

    /// Receives may fill only half of a completion queue that cannot grow.
    pub(crate) fn max_posted(&self) -> usize {
        if self.queue_size == 0 {
            usize::MAX
        } else {
            self.queue_size / 2
        }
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
