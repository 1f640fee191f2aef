//! What NCCL is told about a device.

use std::net::IpAddr;
use std::path::PathBuf;

use crate::{Error, Fabric, PortRange};

/// One rail of a device.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RailInfo {
    /// The NIC or interface.
    pub name: String,
    /// Its link speed in Mbit/s.
    pub speed_mbps: u32,
}

/// One to four rails that NCCL sees as one NIC.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device {
    /// The names of its NICs.
    pub name: String,
    /// What NCCL knows it by. NCCL takes devices of one name for the same, whoever lists them.
    pub nccl_name: String,
    /// The libfabric provider.
    pub provider: String,
    /// The rails, in order.
    pub rails: Vec<RailInfo>,
    /// The resolved sysfs path of the leading NIC.
    pub pci_path: Option<PathBuf>,
    /// Devices with equal `guid` and `port` share their bandwidth.
    pub guid: u64,
    /// The port on the card.
    pub port: u32,
    /// The bandwidth of all rails together, in Mbit/s.
    pub speed_mbps: u32,
    /// One-way latency in microseconds.
    pub latency_us: u32,
    /// Whether GPU memory can be registered by address.
    pub cuda: bool,
    /// Whether GPU memory can be registered by dmabuf.
    pub dmabuf: bool,
    /// The devices that `makeVDevice` merged into this one; empty for any other.
    pub merged: Vec<usize>,
    /// The local address at which peers reach this device's lifelines.
    pub lifeline_ip: IpAddr,
    /// The other addresses of its NICs, at which they reach them too if rails fail over.
    pub spare_ips: Vec<IpAddr>,
    /// The ports on which its lifelines may listen.
    pub ports: PortRange,
}

impl Device {
    /// Whether its rails are on more than one NIC, so that they can fail apart.
    pub fn has_several_nics(&self) -> bool {
        self.rails
            .iter()
            .any(|rail| rail.name != self.rails[0].name)
    }
}

/// The devices of this host.
pub trait Network: Send {
    /// Every device, by NCCL's index. The physical ones come first, and never change.
    fn devices(&self) -> &[Device];

    /// Makes one device of the rails of one or more physical ones. It takes the place of the merged
    /// devices from `index` on, or follows them if there are none.
    fn merge(&mut self, devices: &[usize], index: usize) -> Result<(), Error>;

    /// Opens a device. Each fabric is independent of the others, and may be used on any thread.
    fn open(&mut self, device: usize, traffic_class: Option<u8>) -> Result<Box<dyn Fabric>, Error>;
}
