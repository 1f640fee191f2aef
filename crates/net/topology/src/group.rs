//! Decides which NICs are the rails of one device.

use std::collections::BTreeMap;
use std::path::Path;

use crate::Pci;

/// What grouping needs to know about a NIC.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Nic {
    /// Its place, if it has one.
    pub pci: Option<Pci>,
    /// Its link speed in Mbit/s.
    pub speed_mbps: u32,
}

/// Where a NIC first meets a GPU on its way up the tree.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Junction<'a> {
    Bridge(&'a Path),
    NumaNode(i32),
}

impl<'a> Junction<'a> {
    fn of(nic: &'a Pci, gpus: &[Pci]) -> Option<Self> {
        let mut upwards = nic
            .bridges()
            .map(Self::Bridge)
            .chain([Self::NumaNode(nic.numa_node())]);
        upwards.find(|junction| gpus.iter().any(|gpu| junction.holds(gpu)))
    }

    fn holds(self, gpu: &Pci) -> bool {
        match self {
            Self::Bridge(bridge) => gpu.path().starts_with(bridge),
            Self::NumaNode(node) => gpu.numa_node() == node,
        }
    }
}

/// The GPUs that are nearest to `nic`: none if its NUMA node has none.
pub fn nearest_gpus<'a>(nic: &Pci, gpus: &'a [Pci]) -> Vec<&'a Pci> {
    let junction = Junction::of(nic, gpus);
    gpus.iter()
        .filter(|gpu| junction.is_some_and(|junction| junction.holds(gpu)))
        .collect()
}

/// Divides the NICs at each junction evenly between the GPUs there, in groups of at most
/// `max_rails`, and gives each group's indices in order.
///
/// Messages are striped evenly, so NICs of different speeds are kept apart. A NIC that meets no GPU
/// stays alone.
pub fn group(nics: &[Nic], gpus: &[Pci], max_rails: usize) -> Vec<Vec<usize>> {
    let mut groups = Vec::new();
    let mut clusters = BTreeMap::<_, Vec<_>>::new();
    for (index, nic) in nics.iter().enumerate() {
        match nic.pci.as_ref().and_then(|pci| Junction::of(pci, gpus)) {
            Some(junction) => clusters
                .entry((junction, nic.speed_mbps))
                .or_default()
                .push(index),
            None => groups.push(vec![index]),
        }
    }
    for ((junction, _), members) in clusters {
        let gpus = gpus.iter().filter(|gpu| junction.holds(gpu)).count();
        let count = members
            .len()
            .div_ceil(max_rails)
            .next_multiple_of(gpus)
            .min(members.len());
        let bound = |group: usize| (group * members.len()).div_ceil(count);
        groups.extend((0..count).map(|group| members[bound(group)..bound(group + 1)].to_vec()));
    }
    groups.sort();
    groups
}

/// Groups `nics` NICs in order, `rails` to a group. A group that falls short uses its NICs again.
pub fn group_by_count(nics: usize, rails: usize) -> Vec<Vec<usize>> {
    let group = |first| (first..nics).take(rails).cycle().take(rails).collect();
    (0..nics).step_by(rails).map(group).collect()
}
