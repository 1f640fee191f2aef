//! The parts of a host that can break.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One GPU, as NVML tells of it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    /// As `nvidia-smi -L` prints it.
    pub uuid: String,
    /// Its number in `nvidia-smi`.
    pub index: Option<u32>,
    /// Whether the driver can no longer reach it.
    pub lost: bool,
    /// The Xid errors that it had while it was watched, each once.
    pub xids: Vec<u64>,
    /// Its uncorrected ECC errors since the driver was loaded.
    pub ecc_errors: u64,
    /// Why its clocks are held down, in the words of `nvidia-smi`.
    pub throttled_by: Vec<String>,
    /// The clock of its cores, and the highest that it can have.
    pub clock_mhz: Option<(u32, u32)>,
}

/// One network interface, or one port of an RDMA card.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Nic {
    /// Such as `eth0` or `mlx5_0`. A port after the first has its number, as in `mlx5_0:2`.
    pub name: String,
    /// Whether its link is up.
    pub up: bool,
    /// The speed of its link.
    pub speed_mbps: Option<u32>,
    /// Those of its error counters that are not 0, by the kernel's names.
    pub errors: BTreeMap<String, u64>,
    /// How it was when the rank began, if that was seen.
    pub at_start: Option<Box<Self>>,
}

impl Gpu {
    /// Only one who watched the GPU knows its Xid errors.
    pub(crate) fn recall(&mut self, earlier: &[Self]) {
        if let Some(earlier) = earlier.iter().find(|gpu| gpu.uuid == self.uuid) {
            self.xids.retain(|xid| !earlier.xids.contains(xid));
            self.xids.splice(..0, earlier.xids.iter().copied());
            self.index = self.index.or(earlier.index);
        }
    }
}

impl Nic {
    pub(crate) fn recall(&mut self, earlier: &[Self]) {
        if let Some(earlier) = earlier.iter().find(|nic| nic.name == self.name) {
            self.at_start = earlier.at_start.clone().or(self.at_start.take());
        }
    }
}
