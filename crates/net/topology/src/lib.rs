//! Groups NICs into rails by their PCI distance to the GPUs.
//!
//! [`Sysfs`] finds the devices, [`group`] makes one NCCL device of the NICs that serve one GPU, and
//! [`nccl_xml`] tells NCCL that such a device is not limited by one NIC's PCIe link. A [`Disguise`]
//! tells it what a hypervisor has hidden.

#![forbid(unsafe_code)]

mod disguise;
mod group;
mod pci;
mod sysfs;
mod xml;

pub use disguise::Disguise;
pub use group::{Nic, group, group_by_count, nearest_gpus};
pub use pci::Pci;
pub use sysfs::Sysfs;
pub use xml::nccl_xml;
