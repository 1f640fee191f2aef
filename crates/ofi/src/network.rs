//! [`Network`] over one provider's NICs.

use fabtrace_fabric::{Device, Error, Fabric, Network, RailInfo};
use fabtrace_sink::runtime::settings::Settings;

use crate::fabric::OfiFabric;
use crate::interfaces;
use crate::profile::Profile;
use crate::raw::Info;
use crate::select::Offer;

/// The devices of the chosen provider.
#[derive(Debug)]
pub(crate) struct OfiNetwork {
    profile: Profile,
    nics: Vec<Info>,
    devices: Vec<Device>,
    /// For each device, the NIC of each rail.
    rails: Vec<Vec<usize>>,
}

impl OfiNetwork {
    pub(crate) fn new(offer: Offer, settings: &Settings) -> Result<Self, Error> {
        let count = settings.force_num_rails.unwrap_or(1);
        let all: Vec<_> = (0..offer.nics.len()).collect();
        let rails: Vec<Vec<_>> = all
            .chunks(count)
            .map(|nics| nics.iter().copied().cycle().take(count).collect())
            .collect();
        let mut devices = Vec::new();
        for nics in &rails {
            let first = &offer.nics[nics[0]];
            let rail = |&nic: &usize| RailInfo {
                name: offer.nics[nic].domain(),
                speed_mbps: offer.nics[nic].speed_mbps().unwrap_or(10_000),
            };
            tracing::debug!(
                "{} at {:?}, GPU memory: {}",
                first.domain(),
                first.bus_id(),
                offer.hmem
            );
            devices.push(Device {
                name: first.domain(),
                provider: offer.provider.clone(),
                rails: nics.iter().map(rail).collect(),
                pci_path: None,
                guid: nics[0] as u64,
                port: 1,
                speed_mbps: rail(&nics[0]).speed_mbps,
                latency_us: settings
                    .net_latency
                    .map_or(offer.quirks.latency_us, |us| us as u32),
                cuda: false,
                dmabuf: false,
                merged: Vec::new(),
                lifeline_ip: first
                    .ip()
                    .filter(|_| offer.quirks.is_tcp())
                    .map_or_else(interfaces::lifeline_ip, Ok)?,
            });
        }
        Ok(Self {
            profile: Profile::new(offer.quirks, &offer.nics[0]),
            nics: offer.nics,
            devices,
            rails,
        })
    }
}

impl Network for OfiNetwork {
    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn merge(&mut self, devices: &[usize]) -> Result<usize, Error> {
        match devices {
            &[only] if only < self.devices.len() => Ok(only),
            _ => Err(Error::new("makeVDevice", "these devices cannot be merged")),
        }
    }

    fn open(&mut self, device: usize, traffic_class: Option<u8>) -> Result<Box<dyn Fabric>, Error> {
        let nics = self
            .rails
            .get(device)
            .ok_or_else(|| Error::new("open", format!("there is no device {device}")))?;
        let class =
            traffic_class.and_then(|class| self.profile.quirks.traffic_class.translate(class));
        let infos = nics
            .iter()
            .map(|&nic| self.nics[nic].with_traffic_class(class));
        Ok(Box::new(OfiFabric::open(
            infos.collect::<Result<_, _>>()?,
            self.profile,
        )?))
    }
}
