//! What the plugin would find on this host, for people to read.

use fabtrace_fabric::{Device, Error, Network};
use fabtrace_settings::Settings;
use fabtrace_topology::{Pci, Sysfs, nearest_gpus};

use crate::network::OfiNetwork;
use crate::raw::{Library, Version};
use crate::select::{self, PassedOver};

/// As much as could be learned, even where the plugin would not start.
#[derive(Debug, Clone, Default)]
pub struct Survey {
    /// The release that was loaded.
    pub libfabric: Option<Version>,
    /// Why the plugin's `init` would fail.
    pub error: Option<Error>,
    /// The PCI address of every GPU.
    pub gpus: Vec<String>,
    /// The devices, by NCCL's index.
    pub devices: Vec<Placed>,
    /// What becomes of GPU memory and why, as the end of a sentence about it.
    pub gpu_memory: Option<String>,
    /// Whether there are progress threads and why, as the end of a sentence about them.
    pub progress_threads: Option<String>,
    /// How far NCCL's symmetric memory reaches, as the end of a sentence about it.
    pub symmetric_memory: Option<String>,
    /// Every provider but the one in use.
    pub passed_over: Vec<PassedOver>,
    /// What the plugin would warn of.
    pub warnings: Vec<String>,
}

/// A device and its place in the host.
#[derive(Debug, Clone)]
pub struct Placed {
    /// What NCCL is told.
    pub device: Device,
    /// The PCI addresses of the GPUs nearest to it.
    pub gpus: Vec<String>,
    /// The PCI address of each rail's NIC, if it has one.
    pub bus_ids: Vec<Option<String>>,
}

impl Survey {
    /// Looks at this host as [`discover`](crate::discover) does.
    pub fn take(settings: &Settings) -> Self {
        let gpus = Sysfs::host().gpus().iter().map(bus_id).collect();
        let mut survey = Self {
            gpus,
            ..Self::default()
        };
        survey.error = survey.fill(settings).err();
        survey
    }

    fn fill(&mut self, settings: &Settings) -> Result<(), Error> {
        let library = Library::get()?;
        self.libfabric = Some(library.version);
        let choice = select::choose(library, settings, &mut self.passed_over);
        let others = self.passed_over.iter().map(|other| &*other.provider);
        let offered: Vec<_> = others
            .chain(choice.iter().map(|choice| &*choice.provider))
            .collect();
        let silent = select::without_offers(library, &offered)?;
        self.passed_over.extend(silent);

        let network = OfiNetwork::new(choice?, settings)?;
        let choice = &network.choice;
        for (device, rails) in network.devices().iter().zip(&choice.groups) {
            let places: Vec<_> = rails
                .iter()
                .map(|&nic| choice.nics[nic].pci.as_ref())
                .collect();
            let gpus = places[0].map(|leader| nearest_gpus(leader, &choice.gpus));
            self.devices.push(Placed {
                device: device.clone(),
                gpus: gpus.into_iter().flatten().map(bus_id).collect(),
                bus_ids: places.iter().map(|place| place.map(bus_id)).collect(),
            });
        }
        self.gpu_memory = Some(network.gpu.to_string());
        self.progress_threads = Some(choice.threads.to_string());
        let reach = match choice.profile.quirks.is_nccls_too {
            true => "spans hosts only through NCCL's own GIN, whose traffic fabtrace does not see",
            false => "does not span hosts, and NCCL will not say so: fabtrace has no GIN",
        };
        self.symmetric_memory = Some(reach.into());
        self.warnings = network.warnings();
        Ok(())
    }
}

fn bus_id(pci: &Pci) -> String {
    pci.bus_id().to_owned()
}
