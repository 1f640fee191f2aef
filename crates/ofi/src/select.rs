//! Chooses the provider and its NICs, by what they can do.

use std::collections::{BTreeMap, BTreeSet};

use fabtrace_fabric::Error;
use fabtrace_sink::runtime::settings::Settings;

use crate::interfaces::{self, Interface};
use crate::quirks::Quirks;
use crate::raw::{Hints, Info, Library, Version};
use crate::variable;

/// Providers that reach only this host.
const LOCAL: &[&str] = &["shm", "sm2"];

/// A provider that meets the protocol's needs, with an entry for each of its NICs.
#[derive(Debug)]
pub(crate) struct Offer {
    pub(crate) provider: String,
    pub(crate) quirks: &'static Quirks,
    /// Whether the entries take GPU memory.
    pub(crate) hmem: bool,
    pub(crate) nics: Vec<Info>,
}

/// Why a provider is not the one in use.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PassedOver {
    /// The provider, with its layers.
    pub provider: String,
    /// The reason, as a clause.
    pub reason: String,
}

/// Every provider that has the capabilities, best first. `gpu` asks for GPU memory where it can be
/// had.
pub(crate) fn offers(library: &'static Library, gpu: bool) -> Result<Vec<Offer>, Error> {
    let hidden = wants_hidden_net(library.version, variable("FI_PROVIDER").as_deref());
    let mut offers = BTreeMap::new();
    // Each provider is taken on the best terms that it accepts. One that is told that immediates
    // may consume receives can choose to have them do so, hence that comes last.
    for (hmem, rx_cq_data) in [(true, false), (true, true), (false, false), (false, true)] {
        if hmem && !gpu {
            continue;
        }
        let mut found = BTreeMap::new();
        for info in library.offers(Hints {
            hmem,
            rx_cq_data,
            hidden,
        })? {
            let provider = info.provider();
            let (rank, quirks) = Quirks::of(&provider);
            // rxm would copy GPU memory through sockets, with CUDA calls that can deadlock NCCL.
            if hmem && quirks.is_tcp() || hidden && !quirks.is_tcp() {
                continue;
            }
            let offer = Offer {
                provider: provider.clone(),
                quirks,
                hmem,
                nics: Vec::new(),
            };
            found
                .entry((rank, provider))
                .or_insert(offer)
                .nics
                .push(info);
        }
        found.append(&mut offers);
        offers = found;
    }
    Ok(offers.into_values().collect())
}

/// In 1.16 and 1.17 the native endpoint of tcp is a provider of its own, `net`, which
/// `FI_PROVIDER=tcp` hides although it is what that means in every later release.
fn wants_hidden_net(version: Version, filter: Option<&str>) -> bool {
    (Version(1, 16)..=Version(1, 17)).contains(&version)
        && filter.is_some_and(|filter| filter.eq_ignore_ascii_case("tcp"))
}

impl Offer {
    /// Keeps one entry for each NIC that may be used, or says why none may.
    pub(crate) fn narrow(mut self, settings: &Settings) -> Result<Self, String> {
        if LOCAL.contains(&&*self.provider) {
            return Err("it reaches only this host".into());
        }
        self.nics = if self.quirks.is_tcp() {
            interfaces_of(&self.provider, self.nics, settings)?
        } else {
            // verbs lists a card again for each address, and for XRC.
            let mut seen = BTreeSet::new();
            self.nics
                .retain(|nic| !nic.is_down() && !nic.domain().ends_with("-xrc"));
            self.nics
                .sort_by_key(|nic| (nic.domain(), nic.ip().map(|ip| ip.is_ipv6())));
            self.nics
                .into_iter()
                .filter(|nic| seen.insert(nic.domain()))
                .collect()
        };
        if self.nics.is_empty() {
            return Err("none of its links is up".into());
        }
        Ok(self)
    }
}

fn interfaces_of(
    provider: &str,
    nics: Vec<Info>,
    settings: &Settings,
) -> Result<Vec<Info>, String> {
    let interface = |nic: &Info| {
        Some(Interface {
            name: nic.domain(),
            ip: nic.ip()?,
        })
    };
    let (offered, mut nics): (Vec<_>, Vec<_>) = nics
        .into_iter()
        .filter_map(|nic| Some((interface(&nic)?, Some(nic))))
        .unzip();
    let named = interfaces::named_for(provider);
    let named = named
        .as_ref()
        .map(|(variable, list)| (*variable, list.as_str()));
    let chosen = interfaces::for_tcp(&offered, named, &settings.exclude_tcp_if)?;
    let take = |chosen| nics[offered.iter().position(|other| other == chosen)?].take();
    Ok(chosen.into_iter().filter_map(take).collect())
}

/// The providers that made no offer, apart from those that only add a layer to others.
pub(crate) fn without_offers(
    library: &'static Library,
    offered: &[&str],
) -> Result<Vec<PassedOver>, Error> {
    let has = |names: &[&str], core: &str| names.iter().any(|n| n.split(';').next() == Some(core));
    let present = library.providers_with_devices()?;
    let present: Vec<_> = present.iter().map(String::as_str).collect();
    let filter = variable("FI_PROVIDER");
    let cores = library
        .providers()?
        .into_iter()
        .collect::<BTreeSet<_>>()
        .into_iter();
    let cores = cores.filter(|name| !["ofi_", "off_"].iter().any(|layer| name.starts_with(layer)));
    let passed_over = |provider: String| {
        let reason = match &filter {
            _ if has(&present, &provider) => "it has no reliable endpoint with RMA".into(),
            Some(filter) => format!("it finds no device, or FI_PROVIDER={filter} leaves it out"),
            None => "it finds no device".into(),
        };
        PassedOver { provider, reason }
    };
    Ok(cores
        .filter(|name| !has(offered, name))
        .map(passed_over)
        .collect())
}
