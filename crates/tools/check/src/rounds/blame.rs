//! Explains the bad pairs at one position, and accuses a host only where they single it out.

use std::collections::{BTreeMap, BTreeSet};

use super::graph::{Bad, Graph, are_believed, by_host};
use super::{Failure, Pair, Record};

/// Something that is wrong at one position.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fault {
    /// How far it could be narrowed down.
    pub shape: Shape,
    /// The hosts that it names.
    pub ranks: BTreeSet<usize>,
    /// The bad pairs that show it.
    pub pairs: Vec<(Pair, Record)>,
    /// What such NICs do when all is well, in bytes a second.
    pub typical_speed: u64,
}

/// How far a fault could be narrowed down.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shape {
    /// One host is bad with all of its partners, and they work with others.
    Host,
    /// One host is bad with some of its partners, and they work with all others.
    HostInPart,
    /// Some hosts work with each other, and not with the greater number.
    Group,
    /// These hosts do not work with as many others. Both sides are named.
    Halves(BTreeSet<usize>),
    /// Pairs are bad, and nothing shows at which end. Both ends of each are named.
    Pairs,
    /// No trial joined these hosts to the rest, or too few were bad to be believed.
    Untested,
}

impl Fault {
    /// The failure that says the most, unless the pairs were only slow.
    pub fn failure(&self) -> Option<Failure> {
        let failures = (self.pairs.iter()).filter_map(|(_, record)| record.outcome.clone().err());
        failures.reduce(Failure::or)
    }
}

pub(super) fn faults(graph: &Graph<'_>) -> Vec<Fault> {
    let fault = |shape, ranks, pairs: &[Bad<'_>]| Fault {
        shape,
        ranks,
        pairs: (pairs.iter().map(|&(pair, record)| (pair, record.clone()))).collect(),
        typical_speed: graph.typical_speed,
    };
    let mut faults = Vec::new();
    let mut unexplained = graph.bad.clone();

    let (guilty, unproven): (Vec<_>, Vec<_>) =
        graph.outsiders.iter().partition(|it| it.is_convicted());
    for outsider in &guilty {
        let hosts = outsider.hosts.clone();
        let (shape, ranks) = match hosts.len() {
            1 => (Shape::Host, hosts),
            count if count < graph.core.len() => (Shape::Group, hosts),
            _ => (Shape::Halves(hosts.clone()), &hosts | &graph.core),
        };
        faults.push(fault(shape, ranks, &outsider.attempts));
    }
    let guilty = BTreeSet::from_iter(guilty.iter().flat_map(|it| &it.hosts));
    unexplained.retain(|(pair, _)| !pair.iter().any(|host| guilty.contains(host)));

    for hub in hubs(graph, &unexplained) {
        let (own, rest): (Vec<_>, Vec<_>) =
            (unexplained.iter()).partition(|(pair, _)| pair.contains(&hub));
        if are_believed(&own) {
            faults.push(fault(Shape::HostInPart, [hub].into(), &own));
            unexplained = rest;
        }
    }

    // The time can run out before a bad pair has been repeated, and it may have been noise.
    let of_host = by_host(&graph.bad);
    let always_fails = |host: usize| !graph.core.contains(&host) && are_believed(&of_host[&host]);
    let is_doubted =
        |bad: &mut Bad<'_>| !are_believed(&[*bad]) && !bad.0.into_iter().any(always_fails);
    let doubted = unexplained.extract_if(.., is_doubted);
    let mut untested = BTreeSet::from_iter(doubted.flat_map(|(pair, _)| pair));

    let named = BTreeSet::from_iter(unexplained.iter().flat_map(|(pair, _)| *pair));
    let (slow, failed): (Vec<_>, Vec<_>) =
        (unexplained.into_iter()).partition(|(_, record)| record.outcome.is_ok());
    for pairs in [failed, slow].iter().filter(|pairs| !pairs.is_empty()) {
        let ends = pairs.iter().flat_map(|(pair, _)| *pair).collect();
        faults.push(fault(Shape::Pairs, ends, pairs));
    }

    let is_alone = graph.core.is_empty() && graph.outsiders.len() == 1;
    let unjoined = (unproven.iter()).filter(|it| !is_alone && it.hosts.is_disjoint(&named));
    untested.extend(unjoined.flat_map(|it| &it.hosts));
    if !untested.is_empty() {
        faults.push(fault(Shape::Untested, untested, &[]));
    }
    faults
}

/// The hosts of the core that are in several bad pairs, whose other ends are in no other.
fn hubs(graph: &Graph<'_>, bad: &[Bad<'_>]) -> Vec<usize> {
    let mut partners = BTreeMap::<_, Vec<_>>::new();
    for &([a, b], _) in bad {
        partners.entry(a).or_default().push(b);
        partners.entry(b).or_default().push(a);
    }
    let is_sound = |host: &usize| graph.core.contains(host) && partners[host].len() == 1;
    let is_hub = |(host, own): &(&usize, &Vec<usize>)| {
        graph.core.contains(host) && own.len() > 1 && own.iter().all(is_sound)
    };
    (partners.iter().filter(is_hub).map(|(host, _)| *host)).collect()
}
