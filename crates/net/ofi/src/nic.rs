//! One NIC: the provider's entry for it, and what the kernel adds.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use fabtrace_topology::{Pci, Sysfs};

use crate::raw::Info;

/// What NCCL assumes of a link that reports no speed.
const DEFAULT_SPEED_MBPS: u32 = 10_000;
/// About what one core copies through tcp, in each direction at once.
const CPU_SPEED_MBPS: u32 = 25_000;

#[derive(Debug)]
pub(crate) struct Nic {
    pub(crate) info: Info,
    /// As the kernel knows it.
    pub(crate) name: String,
    pub(crate) pci: Option<Pci>,
    pub(crate) speed_mbps: u32,
    is_speed_known: bool,
    pub(crate) guid: u64,
}

impl Nic {
    pub(crate) fn new(info: Info, sysfs: &Sysfs) -> Self {
        let domain = info.domain();
        // efa names its domains after their endpoint type.
        let name = domain.strip_suffix("-rdm").unwrap_or(&domain).to_owned();
        let speed_mbps = info.speed_mbps().or_else(|| sysfs.speed_mbps(&name));
        Self {
            pci: info
                .bus_id()
                .and_then(|id| sysfs.function(&id))
                .or_else(|| sysfs.nic(&name)),
            speed_mbps: speed_mbps.unwrap_or(DEFAULT_SPEED_MBPS),
            is_speed_known: speed_mbps.is_some(),
            guid: sysfs
                .node_guid(&name)
                .unwrap_or_else(|| made_up_guid(&name)),
            name,
            info,
        }
    }

    /// Whether tcp on it is limited by the CPUs, even with progress threads. Any other may limit each
    /// flow, as clouds do that report no speed, and then needs equal flows.
    pub(crate) fn outruns_threads(&self) -> bool {
        self.speed_mbps >= 2 * CPU_SPEED_MBPS || self.info.ip().is_some_and(|ip| ip.is_loopback())
    }

    pub(crate) fn driver(&self) -> Option<String> {
        self.pci.as_ref()?.driver()
    }
}

/// Takes the CPU for the limit of tcp interfaces, if none reports a speed. NCCL chooses its protocol
/// by the speed, and by its own guess it leaves the low-latency one too early. Beside an interface
/// that does report one, a higher guess could draw traffic away from it.
pub(crate) fn guess_tcp_speeds(nics: &mut [Nic]) {
    if nics.iter().all(|nic| !nic.is_speed_known) {
        (nics.iter_mut()).for_each(|nic| nic.speed_mbps = CPU_SPEED_MBPS);
    }
}

/// The same in every process of this host, and different on other hosts.
fn made_up_guid(name: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((rustix::system::uname().nodename(), name))
}
