//! [`Network`] over the chosen provider's NICs.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fabtrace_fabric::{Device, Error, Fabric, FirstRail, MAX_RAILS, Network, PortRange, RailInfo};
use fabtrace_progress::Threaded;
use fabtrace_settings::Settings;

use crate::environment::{self, Need};
use crate::fabric::OfiFabric;
use crate::gpu::GpuPath;
use crate::ip::{self, Wishes};
use crate::quirks::Medium;
use crate::select::Choice;
use crate::variable;

/// The devices of this host.
#[derive(Debug)]
pub(crate) struct OfiNetwork {
    /// Its groups grow with `devices`, as they are merged.
    pub(crate) choice: Choice,
    pub(crate) gpu: GpuPath,
    devices: Vec<Device>,
    latency_us: u32,
    /// None on tcp, where each device's lifelines use its own interface.
    lifeline_ip: Option<IpAddr>,
    /// The error is a warning.
    port_range: Result<PortRange, String>,
    warned_of_class: bool,
    ignores_threads: bool,
}

impl OfiNetwork {
    pub(crate) fn new(choice: Choice, settings: &Settings) -> Result<Self, Error> {
        let quirks = choice.profile.quirks;
        let lifeline_ip = || {
            let chosen = Wishes::from_env(&choice.provider).for_lifelines(&ip::up()?);
            chosen.map_err(|why| Error::new("choosing an interface", why))
        };
        let usual_latency_us = (choice.instance).map_or(quirks.latency_us, |it| it.latency_us);
        let mut network = Self {
            gpu: GpuPath::decide(&choice, settings)?,
            devices: Vec::new(),
            latency_us: settings
                .net_latency
                .map_or(usual_latency_us, |us| us as u32),
            lifeline_ip: (!quirks.is_tcp()).then(lifeline_ip).transpose()?,
            port_range: ip::port_range(&choice.provider),
            warned_of_class: false,
            ignores_threads: settings.progress_threads == Some(true) && !choice.threads.are_on(),
            choice,
        };
        let devices = network
            .choice
            .groups
            .iter()
            .map(|rails| network.describe(rails));
        network.devices = devices.collect::<Result<_, _>>()?;
        Ok(network)
    }

    /// What the user should change.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let withheld =
            matches!(self.gpu, GpuPath::Withheld(_)).then(|| format!("GPU memory {}", self.gpu));
        let ignored = self.ignores_threads.then(|| {
            let provider = &self.choice.provider;
            format!("FABTRACE_PROGRESS_THREADS is ignored: it is for native tcp, not {provider}")
        });
        let needs = environment::needs(&self.choice);
        withheld
            .into_iter()
            .chain(ignored)
            .chain(self.choice.warnings.iter().cloned())
            .chain(self.port_range.clone().err())
            .chain(needs.iter().filter_map(Need::warning))
            .collect()
    }

    /// The device whose rails are these NICs.
    fn describe(&self, rails: &[usize]) -> Result<Device, Error> {
        let nics = &self.choice.nics;
        let mut seen = BTreeSet::new();
        let distinct: Vec<_> = rails
            .iter()
            .filter(|&nic| seen.insert(nic))
            .map(|&nic| &nics[nic])
            .collect();
        let leader = distinct[0];
        let rail = |&nic: &usize| RailInfo {
            name: nics[nic].name.clone(),
            speed_mbps: nics[nic].speed_mbps,
        };
        let lifeline_ip = (self.lifeline_ip.or_else(|| leader.info.ip()))
            .ok_or_else(|| Error::new("fi_getinfo", "an interface has no address"))?;
        let ips = distinct.iter().filter_map(|nic| nic.info.ip());
        let is_spare = |ip: &IpAddr| *ip != lifeline_ip && ip.is_ipv4() == lifeline_ip.is_ipv4();
        let name = Vec::from_iter(distinct.iter().map(|nic| &*nic.name)).join("+");
        Ok(Device {
            nccl_name: self.nccl_name(&name),
            name,
            provider: self.choice.provider.clone(),
            rails: rails.iter().map(rail).collect(),
            pci_path: leader.pci.as_ref().map(|pci| pci.path().to_owned()),
            guid: leader.guid,
            port: 1,
            speed_mbps: distinct
                .iter()
                .map(|nic| nic.speed_mbps)
                .fold(0, u32::saturating_add),
            latency_us: self.latency_us,
            cuda: self.gpu.is_direct(),
            dmabuf: self.gpu.has_dmabuf(),
            merged: Vec::new(),
            lifeline_ip,
            spare_ips: ips.filter(is_spare).take(MAX_RAILS - 1).collect(),
            ports: self.port_range.clone().unwrap_or_default(),
        })
    }

    /// NCCL's GIN lists the cards that NCCL itself can drive. Under the same name, our index for a
    /// card would replace GIN's. But a user who has NCCL merge cards calls them by their own names.
    fn nccl_name(&self, name: &str) -> String {
        if self.choice.profile.quirks.is_nccls_too && variable("NCCL_NET_FORCE_MERGE").is_none() {
            format!("{name}/fabtrace")
        } else {
            name.into()
        }
    }

    fn traffic_class(&mut self, asked: u8) -> Option<u32> {
        let class = self.choice.profile.quirks.traffic_class.translate(asked);
        if class.is_none() && asked != 0 && !std::mem::replace(&mut self.warned_of_class, true) {
            let provider = &self.choice.provider;
            tracing::warn!("traffic class {asked} is ignored: {provider} has no way to ask for it");
        }
        class
    }
}

impl Network for OfiNetwork {
    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn merge(&mut self, devices: &[usize], index: usize) -> Result<(), Error> {
        let refuse = |why: String| Err(Error::new("makeVDevice", why));
        let mut rails = Vec::new();
        for (position, &device) in devices.iter().enumerate() {
            if self
                .devices
                .get(device)
                .is_none_or(|known| !known.merged.is_empty())
            {
                return refuse(format!("{device} is not a physical device"));
            }
            if devices[..position].contains(&device) {
                return refuse(format!("device {device} is named twice"));
            }
            rails.extend(&self.choice.groups[device]);
        }
        if !(1..=MAX_RAILS).contains(&rails.len()) {
            return refuse(format!(
                "a device has 1 to {MAX_RAILS} rails, not {}",
                rails.len()
            ));
        }
        let merged = Device {
            merged: devices.to_vec(),
            ..self.describe(&rails)?
        };
        self.devices.splice(index.., [merged]);
        self.choice.groups.splice(index.., [rails]);
        Ok(())
    }

    fn open(&mut self, device: usize, traffic_class: Option<u8>) -> Result<Box<dyn Fabric>, Error> {
        let class = traffic_class.and_then(|asked| self.traffic_class(asked));
        let Choice {
            groups,
            nics,
            profile,
            threads,
            ..
        } = &self.choice;
        let rails = groups.get(device);
        let rails =
            rails.ok_or_else(|| Error::new("fi_domain", format!("there is no device {device}")))?;
        // libfabric 1.17 reads another variable for native tcp, and no release retries a port that
        // two processes took at once. Under rxm the provider's own search has to do.
        let port_range = self.port_range.as_ref().ok();
        let port_range = port_range.filter(|_| profile.quirks.medium == Medium::Tcp);
        let open = |rails: &[usize]| -> Result<Box<dyn Fabric>, Error> {
            let infos = rails
                .iter()
                .map(|&nic| nics[nic].info.with_traffic_class(class));
            let infos = infos.collect::<Result<_, _>>()?;
            Ok(Box::new(OfiFabric::open(
                infos,
                *profile,
                self.gpu.clone(),
                port_range.cloned().unwrap_or_default(),
            )?))
        };
        if !threads.are_on() || rails.len() == 1 {
            return open(rails);
        }
        let each = rails.chunks(1).map(open).collect::<Result<_, _>>()?;
        let first_rail = match rails.iter().all(|&nic| nic == rails[0]) {
            true if nics[rails[0]].outruns_threads() => FirstRail::Halved,
            true => FirstRail::Spared,
            false => FirstRail::Equal,
        };
        Ok(Box::new(Threaded::new(each, first_rail)?))
    }
}
