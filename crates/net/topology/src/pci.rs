//! A place in the PCI tree.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// A PCI function, known by its resolved folder in sysfs. The folders nest as the bridges do.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pci(PathBuf);

impl Pci {
    /// The function that `path` leads to, or that holds what it leads to, as a virtio device.
    pub(crate) fn at(path: &Path) -> Option<Self> {
        let path = path.canonicalize().ok()?;
        path.ancestors().find_map(Self::named)
    }

    fn named(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        let fields: Vec<_> = name.split([':', '.']).collect();
        let is_hex = |field: &&str| u32::from_str_radix(field, 16).is_ok();
        (fields.len() == 4 && fields.iter().all(is_hex)).then(|| Self(path.to_owned()))
    }

    /// The folder, which is what NCCL calls `pciPath`.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The address, such as `0000:53:00.0`.
    pub fn bus_id(&self) -> &str {
        self.0
            .file_name()
            .and_then(|name| name.to_str())
            .unwrap_or_default()
    }

    /// The kernel driver that is bound to it.
    pub fn driver(&self) -> Option<String> {
        let driver = fs::read_link(self.0.join("driver")).ok()?;
        Some(driver.file_name()?.to_str()?.to_owned())
    }

    /// The address without the function. The functions of one card share its link.
    pub(crate) fn card(&self) -> &str {
        self.bus_id().split('.').next().unwrap_or_default()
    }

    /// The NUMA node, or -1 as the kernel has it when there is only one.
    pub(crate) fn numa_node(&self) -> i32 {
        read(&self.0.join("numa_node")).unwrap_or(-1)
    }

    /// The lanes of its link, as NCCL reckons them.
    pub(crate) fn lanes(&self) -> u32 {
        let end = |file| read(&self.0.join(file)).filter(|&lanes| lanes > 0);
        ["max_link_width", "../max_link_width"]
            .into_iter()
            .filter_map(end)
            .min()
            .unwrap_or(16)
    }

    /// The switch above it. As in NCCL, a switch is its upstream port, two folders up.
    pub(crate) fn switch(&self) -> Option<Self> {
        Self::named(Self::named(self.0.parent()?)?.0.parent()?)
    }

    /// The folders of the bridges above it, nearest first, up to its host bridge.
    pub(crate) fn bridges(&self) -> impl Iterator<Item = &Path> {
        let below_host = self
            .0
            .ancestors()
            .take_while(|path| Self::named(path).is_some());
        below_host.filter_map(Path::parent)
    }
}

/// The value in a sysfs file.
pub(crate) fn read<T: FromStr>(file: &Path) -> Option<T> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}
