//! What the hosts say of themselves, and the findings that need no traffic.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use fabtrace_words as words;

use super::{Finding, Kind, Names, ranks_by, sentence};
use crate::messages::{Description, Hello, Profile};

/// Something that all hosts of a job must have in common.
struct Trait {
    name: &'static str,
    of: fn(&Profile) -> String,
    advice: &'static str,
}

const TRAITS: [Trait; 3] = [
    Trait {
        name: "provider",
        of: |profile| profile.provider.clone(),
        advice: "Run `fabtrace info` on both kinds of host, which says why each provider was passed \
            over. Give all the same libfabric and FI_PROVIDER.",
    },
    Trait {
        name: "devices and rails",
        of: layout,
        advice: "Compare `fabtrace info` on both kinds of host. A NIC may be down or missing, or an \
            interface may be in use that should not be. Hosts pair their rails by position.",
    },
    Trait {
        name: "address family",
        of: families,
        advice: "Give all hosts addresses of one family, and name it in NCCL_SOCKET_FAMILY.",
    },
];

#[derive(Debug)]
pub(crate) struct Census {
    names: Names,
    versions: BTreeMap<usize, String>,
    descriptions: BTreeMap<usize, Description>,
    alike: BTreeSet<usize>,
}

impl Census {
    pub(crate) fn new(
        hellos: BTreeMap<usize, Hello>,
        descriptions: BTreeMap<usize, Description>,
    ) -> Self {
        let (names, versions) = (hellos.into_iter())
            .map(|(rank, hello)| ((rank, hello.host), (rank, hello.version)))
            .unzip();
        let mut census = Self {
            names: Names(names),
            versions,
            descriptions,
            alike: BTreeSet::new(),
        };
        let kinds = (census.profiles())
            .filter(|(rank, _)| census.versions[rank] == env!("CARGO_PKG_VERSION"))
            .map(|(rank, it)| (rank, (&it.provider, it.nics.len(), families(it))));
        let largest = by_size(ranks_by(kinds)).into_iter().next();
        census.alike = largest.into_iter().flat_map(|(_, ranks)| ranks).collect();
        census
    }

    /// The largest set of hosts whose NICs can be paired. Each other host has a finding.
    pub(crate) fn alike(&self) -> BTreeSet<usize> {
        self.alike.clone()
    }

    /// For each position of a NIC in those hosts, the highest speed that one there is rated at.
    pub(crate) fn rated_speeds(&self) -> Vec<u32> {
        let mut speeds = Vec::new();
        for (_, profile) in self
            .profiles()
            .filter(|(rank, _)| self.alike.contains(rank))
        {
            speeds.resize(profile.nics.len(), 0);
            for (speed, nic) in speeds.iter_mut().zip(&profile.nics) {
                *speed = nic.speed_mbps.max(*speed);
            }
        }
        speeds
    }

    pub(super) fn names(&self) -> &Names {
        &self.names
    }

    pub(super) fn nic_name(&self, rank: usize, nic: usize) -> Option<&str> {
        let profile = self.descriptions.get(&rank)?.profile.as_ref().ok()?;
        Some(&profile.nics.get(nic)?.name)
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        let versions = self.versions.iter().map(|(&rank, it)| (rank, it.clone()));
        let advice = "Install the same fabtrace on all hosts.";
        let mut findings = Vec::from_iter(self.mismatch("fabtrace version", versions, advice));
        for Trait { name, of, advice } in TRAITS {
            let values = self.profiles().map(|(rank, profile)| (rank, of(profile)));
            findings.extend(self.mismatch(name, values, advice));
        }

        let described = || self.descriptions.iter();
        let errors = described().filter_map(|(&rank, it)| Some((rank, it.profile.as_ref().err()?)));
        for (error, ranks) in ranks_by(errors) {
            let advice = "Run `fabtrace info` there. If a NIC is not up, check its cable.";
            let claim = "The plugin cannot start";
            findings.push(self.quoting(Kind::CannotStart, claim, error, ranks, advice));
        }
        let warnings =
            described().flat_map(|(&rank, it)| it.warnings.iter().map(move |w| (rank, w)));
        for (warning, ranks) in ranks_by(warnings) {
            let advice = "Change that before the job. `fabtrace info` shows the settings in force.";
            let claim = "A setting will cause trouble";
            findings.push(self.quoting(Kind::Setting, claim, warning, ranks, advice));
        }
        findings
    }

    fn profiles(&self) -> impl Iterator<Item = (usize, &Profile)> {
        (self.descriptions.iter()).filter_map(|(&rank, it)| Some((rank, it.profile.as_ref().ok()?)))
    }

    fn quoting(
        &self,
        kind: Kind,
        claim: &str,
        quote: &str,
        ranks: Vec<usize>,
        advice: &str,
    ) -> Finding {
        let who = self.names.several(ranks.iter().copied());
        Finding {
            kind,
            summary: format!("{claim} on {who}."),
            culprits: self.names.culprits(ranks),
            evidence: vec![quote.to_owned()],
            advice: advice.into(),
        }
    }

    /// Names the hosts that differ from the greatest number, or all if there is no such number.
    fn mismatch(
        &self,
        what: &str,
        values: impl Iterator<Item = (usize, String)>,
        advice: &str,
    ) -> Option<Finding> {
        let kinds = by_size(ranks_by(values));
        let [(_, most), (_, next), ..] = &kinds[..] else {
            return None;
        };
        let odd = kinds.iter().skip(usize::from(most.len() > next.len()));
        let odd = BTreeSet::from_iter(odd.flat_map(|(_, ranks)| ranks).copied());
        let has = |(value, ranks): &(String, Vec<usize>)| {
            let who = self.names.several(ranks.iter().copied());
            let verb = words::agree(ranks.len(), "has", "have");
            sentence(&format!("{who} {verb} {value}"))
        };
        Some(Finding {
            kind: Kind::Mismatch,
            summary: format!("The hosts differ in their {what}."),
            culprits: self.names.culprits(odd),
            evidence: kinds.iter().map(has).collect(),
            advice: advice.into(),
        })
    }
}

/// The most common first.
fn by_size<T>(ranks: BTreeMap<T, Vec<usize>>) -> Vec<(T, Vec<usize>)> {
    let mut kinds = Vec::from_iter(ranks);
    kinds.sort_by_key(|(_, ranks)| (Reverse(ranks.len()), ranks[0]));
    kinds
}

/// `2 devices with 4 rails each, on 8 NICs`.
fn layout(Profile { rails, nics, .. }: &Profile) -> String {
    let each = match &rails[..] {
        [only] => words::count(*only, "rail"),
        [first, rest @ ..] if rest.iter().all(|it| it == first) => {
            format!("{} each", words::count(*first, "rail"))
        }
        _ => format!("{rails:?} rails"),
    };
    let (devices, nics) = (
        words::count(rails.len(), "device"),
        words::count(nics.len(), "NIC"),
    );
    format!("{devices} with {each}, on {nics}")
}

/// `IPv4`, or `IPv4, then IPv6` where the NICs differ.
fn families(profile: &Profile) -> String {
    let family = |ipv6| if ipv6 { "IPv6" } else { "IPv4" };
    let mut families = Vec::from_iter(profile.nics.iter().map(|nic| family(nic.ipv6)));
    families.dedup();
    families.join(", then ")
}
