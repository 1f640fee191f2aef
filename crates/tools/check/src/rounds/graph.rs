//! The hosts at one position, in groups that good pairs join.

use std::collections::{BTreeMap, BTreeSet};

use super::outcome::TRIES_IF_FAILED;
use super::{Pair, Record};

/// A pair is slow if the typical speed is more than this many times its own.
const SLOW_BY: u64 = 3;
/// In the sweep all NICs work at once, so busy CPUs can make any of them slow. Retests are quieter.
const RETESTS_IF_SLOW: usize = 2;

/// A pair that failed or was slow.
pub(super) type Bad<'a> = (Pair, &'a Record);

#[derive(Debug)]
pub(super) struct Graph<'a> {
    /// The largest group, whose hosts are known to work. It is empty if no two hosts do.
    pub(super) core: BTreeSet<usize>,
    /// The other groups, most of which are single hosts.
    pub(super) outsiders: Vec<Outsider<'a>>,
    pub(super) bad: Vec<Bad<'a>>,
    pub(super) typical_speed: u64,
}

/// Hosts that no good pair joins to the core.
#[derive(Debug)]
pub(super) struct Outsider<'a> {
    pub(super) hosts: BTreeSet<usize>,
    /// Its pairs with hosts of the core.
    pub(super) attempts: Vec<Bad<'a>>,
}

impl<'a> Graph<'a> {
    pub(super) fn new(
        hosts: &BTreeSet<usize>,
        records: &'a BTreeMap<Pair, Record>,
        typical_speed: u64,
    ) -> Self {
        let is_good = |record: &Record| {
            (record.speed()).is_some_and(|speed| speed >= typical_speed / SLOW_BY)
        };
        let (good, bad): (Vec<_>, Vec<_>) = (records.iter())
            .map(|(&pair, record)| (pair, record))
            .partition(|(_, record)| is_good(record));

        let mut groups = groups(hosts, good.into_iter().map(|(pair, _)| pair));
        groups.sort_by_key(|group| std::cmp::Reverse(group.len()));
        let core = match groups.first() {
            Some(largest) if largest.len() > 1 => groups.remove(0),
            _ => BTreeSet::new(),
        };

        let mut attempts = BTreeMap::<_, Vec<_>>::new();
        for &(pair @ [a, b], record) in &bad {
            match (core.contains(&a), core.contains(&b)) {
                (false, true) => attempts.entry(a).or_default().push((pair, record)),
                (true, false) => attempts.entry(b).or_default().push((pair, record)),
                _ => {}
            }
        }
        let outsider = |hosts: BTreeSet<usize>| Outsider {
            attempts: (hosts.iter().filter_map(|host| attempts.remove(host)))
                .flatten()
                .collect(),
            hosts,
        };
        Self {
            core,
            outsiders: groups.into_iter().map(outsider).collect(),
            bad,
            typical_speed,
        }
    }

    pub(super) fn is_in_core(&self, pair: &Pair) -> bool {
        pair.iter().all(|host| self.core.contains(host))
    }
}

impl Outsider<'_> {
    /// Whether its bad pairs are believed, and have nothing in common but itself: no host of the core
    /// is in them all, nor, if it has several hosts, one of its own.
    pub(super) fn is_convicted(&self) -> bool {
        let ends = BTreeSet::from_iter(self.attempts.iter().flat_map(|(pair, _)| *pair));
        let own = ends.intersection(&self.hosts).count();
        ends.len() - own >= 2 && own >= self.hosts.len().min(2) && are_believed(&self.attempts)
    }
}

/// The pairs that each host is in.
pub(super) fn by_host<'a>(pairs: &[Bad<'a>]) -> BTreeMap<usize, Vec<Bad<'a>>> {
    let mut by_host = BTreeMap::<_, Vec<_>>::new();
    for &bad in pairs {
        for host in bad.0 {
            by_host.entry(host).or_default().push(bad);
        }
    }
    by_host
}

/// How many trials these pairs have had in all.
pub(super) fn tries(pairs: &[Bad<'_>]) -> usize {
    pairs.iter().map(|(_, record)| record.tries).sum()
}

/// Whether there have been enough trials of these pairs to believe them.
pub(super) fn are_believed(pairs: &[Bad<'_>]) -> bool {
    let needed = pairs.iter().map(|(_, record)| record.tries_needed()).max();
    let retests: usize = pairs.iter().map(|(_, record)| record.retests).sum();
    let are_only_slow = pairs.iter().all(|(_, record)| record.outcome.is_ok());
    needed.is_some_and(|needed| tries(pairs) >= needed)
        && (!are_only_slow || retests >= RETESTS_IF_SLOW)
}

/// The hosts that have never worked, though they have had several partners that have.
pub(super) fn hopeless(records: &BTreeMap<Pair, Record>) -> BTreeSet<usize> {
    if records.values().all(|record| record.outcome.is_ok()) {
        return BTreeSet::new();
    }
    let worked = records.iter().filter(|(_, record)| record.outcome.is_ok());
    let worked = BTreeSet::from_iter(worked.flat_map(|(pair, _)| *pair));
    let mut failures = BTreeMap::<_, usize>::new();
    for (&[a, b], _) in records.iter().filter(|(_, record)| record.outcome.is_err()) {
        for (host, partner) in [(a, b), (b, a)] {
            if !worked.contains(&host) && worked.contains(&partner) {
                *failures.entry(host).or_default() += 1;
            }
        }
    }
    failures.retain(|_, count| *count >= TRIES_IF_FAILED);
    failures.into_keys().collect()
}

/// The sets of hosts that the pairs join, directly or through others.
fn groups(hosts: &BTreeSet<usize>, pairs: impl Iterator<Item = Pair>) -> Vec<BTreeSet<usize>> {
    let mut partners = vec![Vec::new(); hosts.last().map_or(0, |last| last + 1)];
    for [a, b] in pairs {
        partners[a].push(b);
        partners[b].push(a);
    }
    let mut unseen = hosts.clone();
    let next_group = || {
        let mut group = vec![unseen.pop_first()?];
        let mut visited = 0;
        while let Some(&host) = group.get(visited) {
            group.extend(partners[host].iter().filter(|it| unseen.remove(it)));
            visited += 1;
        }
        Some(BTreeSet::from_iter(group))
    };
    std::iter::from_fn(next_group).collect()
}
