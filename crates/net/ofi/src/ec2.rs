//! What each EC2 GPU instance type needs to run as fast as it does under aws-ofi-nccl.
//!
//! The values are those that aws-ofi-nccl 1.21 uses. None has been measured with fabtrace.

use fabtrace_topology::Disguise;

/// One row of the table.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Instance {
    /// How the names of its types begin.
    types: &'static [&'static str],
    /// What NCCL is told, in microseconds.
    pub(crate) latency_us: u32,
    variables: &'static [&'static [(&'static str, &'static str)]],
    /// How its hypervisor misleads NCCL, if it does.
    pub(crate) disguise: Option<Disguise>,
    /// Whether its cards keep each aligned 128 bytes of a write in order, though they refuse to
    /// promise it. The promise would also rule out a write that lands twice.
    pub(crate) keeps_order: bool,
}

/// EFA needs larger transfers than NCCL's defaults to fill its links.
const LARGE_STEPS: &[(&str, &str)] = &[
    ("NCCL_BUFFSIZE", "8388608"),
    ("NCCL_P2P_NET_CHUNKSIZE", "524288"),
];
const HOPPER: &[(&str, &str)] = &[
    ("NCCL_NVLSTREE_MAX_CHUNKSIZE", "524288"),
    ("NCCL_NVLS_CHUNKSIZE", "524288"),
    ("NCCL_NET_FORCE_FLUSH", "0"),
];
const ONE_DEVICE_EACH: &[(&str, &str)] = &[("NCCL_NETDEVS_POLICY", "max:1")];
/// Before 1.18 libfabric copies large messages unless it is told to have the card read them.
const DEVICE_READS: &[(&str, &str)] = &[("FI_EFA_USE_DEVICE_RDMA", "1")];

const PLAIN: Instance = Instance {
    types: &[],
    latency_us: 75,
    variables: &[],
    disguise: None,
    keeps_order: false,
};

const RECENT: Instance = Instance {
    types: &["p5", "p6", "p7", "p8", "p9"],
    latency_us: 35,
    variables: &[LARGE_STEPS, HOPPER],
    ..PLAIN
};

/// The first row that matches counts.
const TABLE: &[Instance] = &[
    Instance {
        types: &["p3dn."],
        latency_us: 150,
        ..PLAIN
    },
    Instance {
        types: &["p4d.", "p4de."],
        variables: &[LARGE_STEPS, DEVICE_READS],
        disguise: Some(Disguise::HiddenSwitches),
        ..PLAIN
    },
    Instance {
        types: &["p5.4xlarge"],
        ..PLAIN
    },
    Instance {
        types: &["p5.", "p5e."],
        latency_us: 75,
        ..RECENT
    },
    Instance {
        types: &["p5en."],
        variables: &[LARGE_STEPS, HOPPER, ONE_DEVICE_EACH],
        keeps_order: true,
        ..RECENT
    },
    Instance {
        types: &["p6-b200."],
        variables: &[LARGE_STEPS, HOPPER, ONE_DEVICE_EACH],
        ..RECENT
    },
    RECENT,
    Instance {
        types: &["g5.48xlarge"],
        disguise: Some(Disguise::HiddenSockets),
        ..PLAIN
    },
    Instance {
        types: &["g7e."],
        variables: &[LARGE_STEPS],
        ..RECENT
    },
];

impl Instance {
    /// The row for a type such as `p5.48xlarge`, if it has one.
    pub(crate) fn of(name: &str) -> Option<&'static Self> {
        let name = name.to_ascii_lowercase();
        (TABLE.iter()).find(|row| row.types.iter().any(|start| name.starts_with(start)))
    }

    /// The variables that its jobs should have, with their values.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.variables.iter().copied().flatten().copied()
    }
}
