//! Topology files for virtual machines whose sysfs does not show how they are wired.

use std::collections::BTreeMap;
use std::path::Path;

use crate::Pci;
use crate::xml::{cpu, system};

/// All that NCCL would otherwise look for in sysfs. Its ids belong to no maker.
const SWITCH: &str = concat!(
    r#"class="0x060400" vendor="0xffff" device="0xffff" subsystem_vendor="0xffff" "#,
    r#"subsystem_device="0xffff" link_speed="8 GT/s" link_width="16""#
);

/// What a hypervisor hides.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Disguise {
    /// Each PCIe switch shows as a bare bus. NCCL then believes that the CPU lies between a GPU and
    /// its NIC, and leaves GPUDirect off.
    HiddenSwitches,
    /// There are two sockets with half of the GPUs each, and the NICs are on the second.
    HiddenSockets,
}

impl Disguise {
    /// The file for `NCCL_TOPO_FILE` that shows the truth, unless there are no GPUs to place.
    pub fn nccl_xml(self, nics: &[&Pci], gpus: &[Pci]) -> Option<String> {
        let mut cpus = BTreeMap::<i32, String>::new();
        match self {
            Self::HiddenSwitches => {
                let mut buses = BTreeMap::<Option<&Path>, Vec<&Pci>>::new();
                for function in gpus.iter().chain(nics.iter().copied()) {
                    let bus = function.bridges().next();
                    buses.entry(bus).or_default().push(function);
                }
                for (number, functions) in (1..).zip(buses.values()) {
                    let below = leaves("      ", functions.iter().copied());
                    let id = format!("ffff:ff:{number:02x}.0");
                    *cpus.entry(functions[0].numa_node()).or_default() +=
                        &format!("    <pci busid=\"{id}\" {SWITCH}>\n{below}    </pci>\n");
                }
            }
            Self::HiddenSockets => {
                let (first, second) = gpus.split_at(gpus.len() / 2);
                cpus.insert(0, leaves("    ", first.iter()));
                cpus.insert(1, leaves("    ", second.iter().chain(nics.iter().copied())));
            }
        }
        let cpus = cpus.iter().map(|(&id, elements)| cpu(id, elements));
        (!gpus.is_empty()).then(|| system(cpus))
    }
}

fn leaves<'a>(indent: &str, functions: impl Iterator<Item = &'a Pci>) -> String {
    let leaf = |function: &Pci| format!("{indent}<pci busid=\"{}\"/>\n", function.bus_id());
    functions.map(leaf).collect()
}
