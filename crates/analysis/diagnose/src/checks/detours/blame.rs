//! Which NICs explain the detours.
//!
//! A link cannot tell which of its ends is at fault. A NIC is named only if it has trouble with
//! several hosts, and they have much less themselves.

use std::collections::{BTreeMap, BTreeSet};

use super::judge::{Detour, Trouble};
use crate::checks::links::Port;
use crate::job::{Job, Who};
use crate::stats;

/// More pairs of NICs than this, with no culprit among them, make one finding about their rail.
const MAX_PAIRS: usize = 2;

/// The detours that one fault explains, the worst first.
#[derive(Debug)]
pub(super) struct Group {
    pub(super) detours: Vec<Detour>,
    pub(super) scope: Scope,
}

#[derive(Debug)]
pub(super) enum Scope {
    /// The NIC that these ports share.
    Nic(Vec<Port>),
    /// Either of two NICs, or what lies between them.
    Pair,
    /// No NIC in particular.
    Rail,
}

/// A host; or where both ends of a link are on one, a process.
type Site<'a> = (Option<&'a str>, Option<Who>);
/// A device of a site. The ranks of a host share its NICs.
type Nic<'a> = (Site<'a>, u32);

impl Group {
    pub(super) fn first(&self) -> &Detour {
        &self.detours[0]
    }

    /// Whether a lesser detour is likely to be part of the same fault.
    pub(super) fn explains(&self, lesser: &Detour) -> bool {
        lesser.rail == self.first().rail
            && match &self.scope {
                Scope::Nic(ports) => lesser.ends.iter().any(|end| ports.contains(end)),
                Scope::Pair | Scope::Rail => self.detours.iter().any(|it| it.joins(lesser.ends)),
            }
    }
}

fn nics<'a>(job: &'a Job, detour: &Detour) -> [Nic<'a>; 2] {
    let [one, other] = detour.ends.map(|(who, _)| job[who].host.as_deref());
    (detour.ends).map(|(who, dev)| {
        (
            (job[who].host.as_deref(), (one == other).then_some(who)),
            dev,
        )
    })
}

/// The worst first.
pub(super) fn all(job: &Job, mut detours: Vec<Detour>) -> Vec<Group> {
    let class = |it: &Detour| (it.trouble.max(Trouble::WasOut), it.rail);
    detours.sort_by_key(|it| (class(it), it.trouble, it.ends));
    let mut groups: Vec<Group> = Vec::new();
    for alike in detours.chunk_by(|a, b| class(a) == class(b)) {
        let mut left = alike.to_vec();
        if alike[0].trouble != Trouble::JustOut {
            // A rail that is lost may have been slow before.
            left.retain(|it| !groups.iter().any(|group| group.explains(it)));
            groups.extend(by_nic(job, left));
            continue;
        }
        let is_told = |group: &Group| group.first().trouble < Trouble::Slow;
        left.retain(|it| {
            !groups
                .iter()
                .any(|group| is_told(group) && group.explains(it))
        });
        groups.extend(group(left, Scope::Rail));
    }
    groups.sort_by_key(|group| group.first().trouble);
    groups
}

fn group(detours: Vec<Detour>, scope: Scope) -> Option<Group> {
    (!detours.is_empty()).then_some(Group { detours, scope })
}

/// Explains the detours of one rail.
fn by_nic(job: &Job, mut left: Vec<Detour>) -> Vec<Group> {
    let mut groups = Vec::new();
    for nic in culprits(job, &left) {
        let detours = Vec::from_iter(left.extract_if(.., |it| nics(job, it).contains(&nic)));
        let ends = detours
            .iter()
            .flat_map(|it| std::iter::zip(nics(job, it), it.ends));
        let ports = BTreeSet::from_iter(ends.filter(|end| end.0 == nic).map(|end| end.1));
        groups.extend(group(detours, Scope::Nic(Vec::from_iter(ports))));
    }
    let mut pairs = BTreeMap::<_, Vec<Detour>>::new();
    for detour in &left {
        let pair = BTreeSet::from(nics(job, detour));
        pairs.entry(pair).or_default().push(*detour);
    }
    let distinct = BTreeSet::from_iter(pairs.keys().flatten()).len();
    // Pairs that share a NIC may well share a fault.
    if pairs.len() > MAX_PAIRS || distinct < 2 * pairs.len() {
        groups.extend(group(left, Scope::Rail));
    } else {
        groups.extend(pairs.into_values().filter_map(|it| group(it, Scope::Pair)));
    }
    groups
}

/// The NICs that have trouble with two sites or more, while most of the NICs at the far ends have
/// it with at most half as many. A far end that is not on record may have any number.
fn culprits<'a>(job: &'a Job, detours: &[Detour]) -> Vec<Nic<'a>> {
    let mut far_ends = BTreeMap::<Nic<'_>, BTreeMap<Nic<'_>, bool>>::new();
    for detour in detours {
        let nics = nics(job, detour);
        for (near, far) in [(0, 1), (1, 0)] {
            let known = far_ends.entry(nics[near]).or_default();
            *known.entry(nics[far]).or_default() |= job[detour.ends[far].0].is_recorded();
        }
    }
    let count =
        |far: &BTreeMap<Nic<'_>, bool>| BTreeSet::from_iter(far.keys().map(|it| it.0)).len();
    let sites = BTreeMap::from_iter(far_ends.iter().map(|(&nic, far)| (nic, count(far))));
    let stands_out = |nic: &Nic<'_>| {
        let is_lesser =
            |&(far, &is_recorded): &(_, &bool)| is_recorded && 2 * sites[far] <= sites[nic];
        2 * far_ends[nic].iter().filter(is_lesser).count() > far_ends[nic].len()
    };
    let mut culprits = Vec::from_iter(sites.keys().copied().filter(stands_out));
    // A NIC that says itself that its link is down needs no second witness.
    for detour in detours {
        let is_down = |&at: &usize| is_down(job, detour.ends[at], detour.rail);
        culprits.extend(stats::sole((0..2).filter(is_down)).map(|at| nics(job, detour)[at]));
    }
    culprits
}

fn is_down(job: &Job, (who, dev): Port, rail: u8) -> bool {
    let name = job[who].rail(dev, rail).map(|rail| rail.name.as_str());
    let mut nics = job[who].clues.nics.iter().flat_map(|nics| &nics.value);
    nics.any(|nic| !nic.up && name.is_some_and(|name| crate::detail::is_nic(name, nic)))
}
