//! What the kernel says about GPUs and NICs.

use std::fs;
use std::path::PathBuf;

use crate::pci::{Pci, read};

/// The device classes in which a provider's NIC may be found by name.
const NIC_CLASSES: [&str; 3] = ["infiniband", "cxi", "net"];

/// A mounted sysfs.
#[derive(Debug, Clone)]
pub struct Sysfs(PathBuf);

impl Sysfs {
    /// This host's.
    pub fn host() -> Self {
        Self::at("/sys")
    }

    /// The one at `root`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self(root.into())
    }

    /// Every NVIDIA GPU, whether or not this process may use it, so that all ranks agree.
    pub fn gpus(&self) -> Vec<Pci> {
        let is_gpu = |device: &PathBuf| {
            let text = |file| read::<String>(&device.join(file)).unwrap_or_default();
            text("class").starts_with("0x03") && text("vendor") == "0x10de"
        };
        let entries = fs::read_dir(self.0.join("bus/pci/devices"))
            .into_iter()
            .flatten()
            .flatten();
        let paths = entries.map(|entry| entry.path()).filter(is_gpu);
        let mut gpus: Vec<_> = paths.filter_map(|path| Pci::at(&path)).collect();
        gpus.sort();
        gpus
    }

    /// The function with this address.
    pub fn function(&self, bus_id: &str) -> Option<Pci> {
        Pci::at(&self.0.join("bus/pci/devices").join(bus_id))
    }

    /// The function behind an RDMA device or a network interface.
    pub fn nic(&self, name: &str) -> Option<Pci> {
        NIC_CLASSES
            .iter()
            .find_map(|class| Pci::at(&self.class(class, name, "device")))
    }

    /// A network interface's speed in Mbit/s. Virtual ones have none.
    pub fn speed_mbps(&self, interface: &str) -> Option<u32> {
        read(&self.class("net", interface, "speed")).filter(|&speed| speed > 0)
    }

    /// An RDMA device's GUID. Virtual functions may have none.
    pub fn node_guid(&self, device: &str) -> Option<u64> {
        let text: String = read(&self.class("infiniband", device, "node_guid"))?;
        u64::from_str_radix(&text.replace(':', ""), 16)
            .ok()
            .filter(|&guid| guid != 0)
    }

    /// The first of an RDMA device's ports that is active, which is the one that libfabric uses.
    pub fn active_port(&self, device: &str) -> Option<u32> {
        let ports = fs::read_dir(self.class("infiniband", device, "ports")).ok()?;
        let is_active = |port: &fs::DirEntry| {
            read::<String>(&port.path().join("state")).is_some_and(|it| it.ends_with(": ACTIVE"))
        };
        let active = ports.flatten().filter(is_active);
        active
            .filter_map(|port| port.file_name().to_str()?.parse().ok())
            .min()
    }

    /// The host's model, which on EC2 is its instance type.
    pub fn product_name(&self) -> Option<String> {
        read(&self.class("dmi", "id", "product_name"))
    }

    fn class(&self, class: &str, name: &str, file: &str) -> PathBuf {
        self.0.join("class").join(class).join(name).join(file)
    }
}
