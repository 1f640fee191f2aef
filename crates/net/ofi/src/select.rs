//! Chooses the provider, by what it can do, and arranges its NICs.

use std::collections::{BTreeMap, BTreeSet};

use fabtrace_fabric::{Error, MAX_RAILS};
use fabtrace_settings::Settings;
use fabtrace_topology::{self as topology, Pci, Sysfs};

use crate::ec2::Instance;
use crate::ip::{self, Interface, Wishes};
use crate::nic::Nic;
use crate::profile::Profile;
use crate::quirks::{Medium, Quirks};
use crate::raw::{Hints, Info, Library, Version};
use crate::threads::{Host, Threads};
use crate::{filter, variable};

/// Providers that reach only this host.
const LOCAL: &[&str] = &["shm", "sm2"];

/// Why a provider is not the one in use.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PassedOver {
    /// The provider, with its layers.
    pub provider: String,
    /// The reason, as a clause.
    pub reason: String,
}

/// The provider to use.
#[derive(Debug)]
pub(crate) struct Choice {
    pub(crate) libfabric: Version,
    pub(crate) provider: String,
    pub(crate) profile: Profile,
    pub(crate) nics: Vec<Nic>,
    pub(crate) gpus: Vec<Pci>,
    /// On EFA, the EC2 instance type, if it is known.
    pub(crate) instance: Option<&'static Instance>,
    /// For each device, the NIC of each rail.
    pub(crate) groups: Vec<Vec<usize>>,
    /// Whether the rails after a device's first get progress threads.
    pub(crate) threads: Threads,
    /// What the user should know of the interfaces.
    pub(crate) warnings: Vec<String>,
}

impl Choice {
    /// Whether each aligned 128 bytes of a write land in order.
    pub(crate) fn allows_ll128(&self) -> bool {
        let is_vouched_for = self.instance.is_some_and(|instance| instance.keeps_order);
        self.profile.ordered || is_vouched_for && self.profile.writes_natively
    }
}

/// A provider that meets the protocol's needs, with its entries.
#[derive(Debug)]
struct Offer {
    provider: String,
    quirks: &'static Quirks,
    /// What its entries were asked for with.
    hints: Hints,
    entries: Vec<Info>,
}

/// Takes the best provider that works, and adds each other that made an offer to `passed_over`.
pub(crate) fn choose(
    library: &'static Library,
    settings: &Settings,
    passed_over: &mut Vec<PassedOver>,
) -> Result<Choice, Error> {
    ip::await_carrier();
    let mut offers = offers(library)?.into_iter();
    while let Some(offer) = offers.next() {
        let (provider, quirks) = (offer.provider.clone(), offer.quirks);
        let reason = match offer.accept(library, settings) {
            Ok(choice) => {
                passed_over.extend(offers.map(|other| other.outranked_by(&provider)));
                return Ok(choice);
            }
            Err(reason) => reason,
        };
        if quirks.is_tcp() {
            // What comes next would use an interface that the user did not name.
            passed_over.extend(offers.map(|other| other.outranked_by(&provider)));
            return Err(Error::new("choosing an interface", reason));
        }
        if quirks.medium == Medium::Rdma {
            tracing::warn!("{provider} is present but cannot be used: {reason}");
        }
        passed_over.push(PassedOver { provider, reason });
    }
    let filter = variable("FI_PROVIDER").map(|filter| format!(" that FI_PROVIDER={filter} allows"));
    let why = format!(
        "no provider{} has a usable reliable endpoint with RMA; `fabtrace info` says why",
        filter.unwrap_or_default()
    );
    Err(Error::new("choosing a provider", why))
}

/// Every provider that has the capabilities, best first.
fn offers(library: &'static Library) -> Result<Vec<Offer>, Error> {
    let hidden = wants_hidden_net(library.version, variable("FI_PROVIDER").as_deref());
    let mut offers = BTreeMap::new();
    // Each provider is taken on the best terms that it accepts. One that is told that immediates
    // may consume receives can choose to have them do so, hence that is offered second.
    for (hmem, rx_cq_data) in [(true, false), (true, true), (false, false), (false, true)] {
        let mut found = BTreeMap::new();
        let hints = Hints {
            hmem,
            rx_cq_data,
            own_keys: false,
            hidden,
        };
        for info in library.offers(hints)? {
            let provider = info.provider();
            let (rank, quirks) = Quirks::of(&provider);
            // Sockets can be fed from GPU memory only by copying it.
            if hmem && quirks.is_tcp() || hidden && !quirks.is_tcp() {
                continue;
            }
            let offer = Offer {
                provider: provider.clone(),
                quirks,
                hints,
                entries: Vec::new(),
            };
            found
                .entry((rank, provider))
                .or_insert(offer)
                .entries
                .push(info);
        }
        found.append(&mut offers);
        offers = found;
    }
    let mut offers: Vec<_> = offers.into_iter().collect();
    // A hobbled offer goes just after the one that is next in rank.
    offers.sort_by_key(|((rank, _), offer)| 2 * rank + 3 * usize::from(offer.is_hobbled()));
    Ok(offers.into_iter().map(|(_, offer)| offer).collect())
}

/// In 1.16 and 1.17 the native endpoint of tcp is a provider of its own, `net`, which
/// `FI_PROVIDER=tcp` hides although it is what that means in every later release.
fn wants_hidden_net(version: Version, filter: Option<&str>) -> bool {
    (Version(1, 16)..=Version(1, 17)).contains(&version)
        && filter.is_some_and(|filter| filter.eq_ignore_ascii_case("tcp"))
}

impl Offer {
    /// The choice of this provider, or why it cannot be used.
    fn accept(self, library: &'static Library, settings: &Settings) -> Result<Choice, String> {
        if self.is_local() {
            return Err(LOCAL_ONLY.into());
        }
        let (sysfs, is_tcp) = (Sysfs::host(), self.quirks.is_tcp());
        let mut warnings = Vec::new();
        let entries = if is_tcp {
            let up = ip::up().map_err(|error| error.to_string())?;
            let chosen = Wishes::from_env(&self.provider).for_tcp(&up, &settings.exclude_tcp_if)?;
            warnings.extend(chosen.warning);
            warnings.extend(ip::sharing_warning(&chosen.interfaces));
            entries_on(&chosen.interfaces, &self.entries).map_err(|error| error.to_string())?
        } else {
            cards_that_are_up(self.entries)
        };
        let mut nics: Vec<_> = entries
            .into_iter()
            .map(|info| Nic::new(info, &sysfs))
            .collect();
        if nics.is_empty() {
            return Err("none of its links is up".into());
        }
        if self.quirks.is_nccls_too {
            keep_listed(&mut nics, &sysfs)?;
        }
        if is_tcp {
            crate::nic::guess_tcp_speeds(&mut nics);
        } else {
            // Peers pair their rails by position, and the PCI order is what alike hosts share.
            nics.sort_by(|a, b| a.pci.cmp(&b.pci));
        }
        let profile = Profile::probe(self.quirks, library.version, &nics, self.hints.hmem)
            .map_err(|e| e.to_string())?;
        let gpus = sysfs.gpus();
        let product = settings
            .product_name
            .clone()
            .or_else(|| sysfs.product_name());
        let product = product.filter(|_| self.quirks.is_efa());
        let host = Host::this(gpus.len());
        let threads = Threads::decide(settings.progress_threads, self.quirks.medium, host);
        // Interfaces may lead to different networks, so they are joined only on request.
        let tcp_rails = if threads.are_on() && nics.len() == 1 {
            MAX_RAILS
        } else {
            1
        };
        let groups = match settings.force_num_rails.or(is_tcp.then_some(tcp_rails)) {
            Some(rails) => topology::group_by_count(nics.len(), rails),
            None => {
                let place = |nic: &Nic| topology::Nic {
                    pci: nic.pci.clone(),
                    speed_mbps: nic.speed_mbps,
                };
                topology::group(
                    &nics.iter().map(place).collect::<Vec<_>>(),
                    &gpus,
                    MAX_RAILS,
                )
            }
        };
        let is_plural = |group: &Vec<usize>| group.iter().any(|&nic| nic != group[0]);
        if settings.failover.unwrap_or(groups.iter().any(is_plural)) {
            make_renewable(&mut nics, library, self.hints).map_err(|error| error.to_string())?;
        }
        Ok(Choice {
            libfabric: library.version,
            provider: self.provider,
            profile,
            nics,
            gpus,
            instance: product.as_deref().and_then(Instance::of),
            groups,
            threads,
            warnings,
        })
    }

    fn is_local(&self) -> bool {
        LOCAL.contains(&&*self.provider)
    }

    /// Whether it lacks the immediate data that earned it its rank. Each write then takes three
    /// trips across the network, in place of one.
    fn is_hobbled(&self) -> bool {
        self.quirks.immediate_switch.is_some() && !self.quirks.has_immediates(self.entries.iter())
    }

    fn outranked_by(self, better: &str) -> PassedOver {
        let reason = match self.quirks.medium {
            _ if self.is_local() => LOCAL_ONLY.into(),
            _ if self.is_hobbled() => {
                format!("its writes carry no immediate data here, so {better} is preferred")
            }
            Medium::LayeredTcp => format!("rxm adds latency and memory, so {better} is preferred"),
            Medium::Unknown => {
                "its quirks are not known, so it is used only if FI_PROVIDER leaves no other".into()
            }
            Medium::Tcp | Medium::Rdma => format!("{better} is preferred"),
        };
        PassedOver {
            provider: self.provider,
            reason,
        }
    }
}

const LOCAL_ONLY: &str = "it reaches only this host";

/// One entry for each card. verbs lists a card again for each address, and for XRC.
fn cards_that_are_up(mut entries: Vec<Info>) -> Vec<Info> {
    entries.retain(|entry| !entry.is_down() && !entry.domain().ends_with("-xrc"));
    entries.sort_by_key(|entry| (entry.domain(), entry.ip().is_none_or(|ip| ip.is_ipv6())));
    entries.dedup_by_key(|entry| entry.domain());
    entries
}

/// Failover replaces endpoints. Where registrations end with their endpoint, they must be made again
/// under the keys that peers already hold, so this takes the entries that leave keys to us.
fn make_renewable(nics: &mut [Nic], library: &'static Library, hints: Hints) -> Result<(), Error> {
    if nics[0].info.keys_outlive_endpoints() {
        return Ok(());
    }
    let own_keys = true;
    let mut entries = library.offers(Hints { own_keys, ..hints })?;
    let name = |info: &Info| (info.provider(), info.domain());
    for nic in nics {
        if let Some(at) = entries.iter().position(|it| name(it) == name(&nic.info)) {
            nic.info = entries.remove(at);
        }
    }
    Ok(())
}

/// Leaves out the cards that `NCCL_IB_HCA` does, such as those that are there for storage.
fn keep_listed(nics: &mut Vec<Nic>, sysfs: &Sysfs) -> Result<(), String> {
    let Some(list) = variable("NCCL_IB_HCA") else {
        return Ok(());
    };
    let port = |nic: &Nic| sysfs.active_port(&nic.name).unwrap_or(1);
    let all = Vec::from_iter(nics.iter().map(|nic| format!("{}:{}", nic.name, port(nic))));
    nics.retain(|nic| filter::matches(&list, &nic.name, Some(port(nic))));
    if nics.is_empty() {
        return Err(format!(
            "NCCL_IB_HCA={list} allows none of {}",
            all.join(", ")
        ));
    }
    Ok(())
}

/// An entry of tcp's for each interface. The provider may have made none for it: given a list or an
/// unknown name, older releases offer every interface, and newer ones only an entry with no address.
fn entries_on(interfaces: &[Interface], entries: &[Info]) -> Result<Vec<Info>, Error> {
    let entry_on = |on: &Interface| {
        let own = entries.iter().find(|entry| entry.ip() == Some(on.ip));
        (own.unwrap_or(&entries[0])).on_interface(&on.name, (on.ip, 0).into())
    };
    interfaces.iter().map(entry_on).collect()
}

/// The providers other than `offered`, apart from those that only add a layer to others.
pub(crate) fn without_offers(
    library: &'static Library,
    offered: &[&str],
) -> Result<Vec<PassedOver>, Error> {
    let has = |names: &[&str], core: &str| {
        names
            .iter()
            .any(|name| name.split([';', '-']).next() == Some(core))
    };
    let present = library.providers_with_devices()?;
    let present: Vec<_> = present.iter().map(String::as_str).collect();
    let filter = variable("FI_PROVIDER");
    let names = library
        .providers()?
        .into_iter()
        .collect::<BTreeSet<_>>()
        .into_iter();
    let cores = names.filter(|name| !["ofi_", "off_"].iter().any(|layer| name.starts_with(layer)));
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
