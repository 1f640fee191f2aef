//! Chooses the pairs that settle what the sweep has left in doubt.

use std::collections::{BTreeMap, BTreeSet};

use super::graph::{Bad, Graph, are_believed, by_host, tries};
use super::{Pair, pair};

/// One round's pairs at one position. There are none once nothing is in doubt.
pub(super) fn pairs(graph: &Graph<'_>) -> Vec<Pair> {
    if graph.core.is_empty() {
        return in_search_of_a_core(graph);
    }
    let mut free = graph.core.clone();
    let mut pairs = Vec::new();

    let mut suspects = Vec::from_iter(graph.outsiders.iter().filter(|it| !it.is_convicted()));
    suspects.sort_by_key(|suspect| tries(&suspect.attempts));
    for suspect in suspects {
        let tried = by_host(&suspect.attempts);
        let ends = least_tried(&suspect.hosts, &tried).zip(least_tried(&free, &tried));
        if let Some((host, witness)) = ends {
            free.remove(&witness);
            pairs.push(pair(host, witness));
        }
    }

    // Both ends of these work with others, so only the same pair can show more.
    let is_doubted = |bad: &&Bad<'_>| graph.is_in_core(&bad.0) && !are_believed(&[**bad]);
    let mut doubted = Vec::from_iter(graph.bad.iter().filter(is_doubted));
    doubted.sort_by_key(|(_, record)| record.tries);
    for &(pair, _) in doubted {
        if pair.iter().all(|host| free.contains(host)) {
            for host in pair {
                free.remove(&host);
            }
            pairs.push(pair);
        }
    }
    pairs
}

/// No two hosts work together so far, so each tries those that it has tried least.
fn in_search_of_a_core(graph: &Graph<'_>) -> Vec<Pair> {
    let tried = by_host(&graph.bad);
    let of = |host: &usize| tried.get(host).map_or(&[][..], Vec::as_slice);
    let mut free = BTreeSet::from_iter(graph.outsiders.iter().flat_map(|it| &it.hosts).copied());
    if free.len() == 1 {
        let doubted = graph.bad.iter().filter(|&&bad| !are_believed(&[bad]));
        return doubted.map(|(pair, _)| *pair).collect();
    }
    let mut suspects = Vec::from_iter(free.iter().copied().filter(|it| !are_believed(of(it))));
    suspects.sort_by_key(|host| tries(of(host)));
    let find_partner = |host| {
        free.take(&host)?;
        let partner = least_tried(&free, &by_host(of(&host)))?;
        free.remove(&partner);
        Some(pair(host, partner))
    };
    suspects.into_iter().filter_map(find_partner).collect()
}

fn least_tried(hosts: &BTreeSet<usize>, tried: &BTreeMap<usize, Vec<Bad<'_>>>) -> Option<usize> {
    let fresh = hosts.iter().find(|host| !tried.contains_key(host));
    (fresh.or_else(|| hosts.iter().min_by_key(|host| tries(&tried[host])))).copied()
}
