//! The file for `NCCL_TOPO_FILE`.
//!
//! NCCL places a device at its leading NIC and believes no more than that NIC's PCIe link can
//! carry. It keeps what the file says and reads the rest from sysfs, so the file holds only the
//! links to widen and the switches above them.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::successors;

use crate::Pci;

#[derive(Debug, Default)]
struct Node {
    lanes: Option<u32>,
    below: BTreeMap<Pci, Node>,
}

/// The file that makes NCCL plan for each group's summed bandwidth, if any group needs one. A
/// group's first NIC leads it.
pub fn nccl_xml(groups: &[Vec<&Pci>], gpus: &[Pci]) -> Option<String> {
    let mut cpus = BTreeMap::<i32, Node>::new();
    for group in groups {
        let cards: BTreeMap<_, _> = group.iter().map(|nic| (nic.card(), nic.lanes())).collect();
        if cards.len() < 2 {
            continue;
        }
        let chain: Vec<_> = successors(Some(group[0].clone()), Pci::switch).collect();
        let mut node = cpus.entry(chain[chain.len() - 1].numa_node()).or_default();
        for hop in chain.into_iter().rev() {
            // A link that all the rails really share is a true limit.
            let shared = group.iter().all(|nic| nic.path().starts_with(hop.path()));
            let lanes = (!shared).then(|| hop.lanes().max(cards.values().sum()));
            node = node.below.entry(hop).or_default();
            node.lanes = node.lanes.max(lanes);
        }
    }
    if cpus.is_empty() {
        return None;
    }
    // Some NCCL releases take a CPU that the file leaves out for another host's.
    for node in gpus.iter().map(Pci::numa_node).collect::<BTreeSet<_>>() {
        cpus.entry(node).or_default();
    }
    let cpus = cpus.iter();
    Some(system(
        cpus.map(|(&id, node)| cpu(id, &node.elements("    "))),
    ))
}

pub(crate) fn cpu(numa_node: i32, elements: &str) -> String {
    format!("  <cpu numaid=\"{numa_node}\">\n{elements}  </cpu>\n")
}

pub(crate) fn system(cpus: impl Iterator<Item = String>) -> String {
    format!(
        "<system version=\"1\">\n{}</system>\n",
        String::from_iter(cpus)
    )
}

impl Node {
    fn elements(&self, indent: &str) -> String {
        let element = |(pci, node): (&Pci, &Self)| {
            let width = node.lanes.map(|lanes| format!(" link_width=\"{lanes}\""));
            let open = format!(
                "{indent}<pci busid=\"{}\"{}",
                pci.bus_id(),
                width.unwrap_or_default()
            );
            if node.below.is_empty() {
                return format!("{open}/>\n");
            }
            format!(
                "{open}>\n{}{indent}</pci>\n",
                node.elements(&format!("{indent}  "))
            )
        };
        self.below.iter().map(element).collect()
    }
}
