//! Findings about what the rounds showed.

use std::collections::{BTreeMap, BTreeSet};

use fabtrace_words as words;

use super::{Census, Finding, Kind, Names, sentence};
use crate::rounds::{Cause, Fault, Rounds, Shape};

/// One finding for each fault, however many NICs of the same hosts have it.
pub(super) fn findings(rounds: &Rounds, census: &Census) -> Vec<Finding> {
    let mut merged = BTreeMap::<_, (Fault, Vec<usize>)>::new();
    for (nic, faults) in rounds.faults().into_iter().enumerate() {
        for fault in faults {
            let cause = fault.failure().map(|failure| failure.cause);
            let key = (fault.shape.clone(), fault.ranks.clone(), cause);
            merged.entry(key).or_insert((fault, Vec::new())).1.push(nic);
        }
    }
    let finding = |(fault, nics): (Fault, Vec<usize>)| finding(&fault, &nics, census);
    merged.into_values().map(finding).collect()
}

/// `95 Mbit/s`, from bytes a second.
pub(super) fn speed(bytes: u64) -> String {
    let (value, unit) = match bytes as f64 * 8.0 {
        bits if bits < 1e9 => (bits / 1e6, "Mbit/s"),
        bits => (bits / 1e9, "Gbit/s"),
    };
    let decimals = usize::from(value < 10.0);
    format!("{value:.decimals$} {unit}")
}

fn finding(fault: &Fault, nics: &[usize], census: &Census) -> Finding {
    let names = census.names();
    let mut culprits = names.culprits(fault.ranks.iter().copied());
    let mut over = Vec::new();
    for culprit in &mut culprits {
        let named = (nics.iter()).filter_map(|&nic| census.nic_name(culprit.rank, nic));
        culprit.nics = named.map(str::to_owned).collect();
        if over.is_empty() {
            over.clone_from(&culprit.nics);
        }
    }
    let failure = fault.failure();
    let symptom = match (&fault.shape, &failure) {
        (Shape::Untested, _) => &UNTESTED,
        (_, None) => &SLOW,
        (_, Some(failure)) => &symptom(failure.cause),
    };
    let summary = format!(
        "over {}, {}",
        words::list(over),
        claim(fault, symptom, names)
    );

    let mut evidence = Vec::from_iter(extent(fault, names));
    evidence.extend(symptom.seen.map(str::to_owned));
    match failure {
        Some(failure) => evidence.extend(failure.quote.map(|it| format!("The plugin said: {it}"))),
        None => evidence.extend(speeds(fault)),
    }
    Finding {
        kind: symptom.kind,
        summary: sentence(&summary),
        culprits,
        evidence,
        advice: symptom.advice.into(),
    }
}

/// Who has the trouble with whom.
fn claim(fault: &Fault, symptom: &Symptom, names: &Names) -> String {
    let who = |ranks: &BTreeSet<usize>| names.several(ranks.iter().copied());
    let (all, trouble) = (who(&fault.ranks), symptom.trouble);
    match (&fault.shape, &fault.pairs[..]) {
        (Shape::Host | Shape::Group, _) => format!("{trouble} between {all} and the other hosts"),
        (Shape::HostInPart, _) => format!("{trouble} between {all} and some other hosts"),
        (Shape::Halves(half), _) => {
            let other = who(&(&fault.ranks - half));
            format!(
                "{trouble} between {other} on one side and {} on the other",
                who(half)
            )
        }
        (Shape::Pairs, [([a, b], _)]) if a == b => format!("{trouble} within {all}"),
        (Shape::Pairs, [_]) => format!("{trouble} between {all}"),
        (Shape::Pairs, pairs) => format!("{trouble} in {} pairs among {all}", pairs.len()),
        (Shape::Untested, _) => format!("{trouble} between {all} and the other hosts"),
    }
}

/// What the claim rests on.
fn extent(fault: &Fault, names: &Names) -> Option<String> {
    let tries = fault.pairs.iter().map(|(_, record)| record.tries).sum();
    let tries = words::count(tries, "test");
    let ends = BTreeSet::from_iter(fault.pairs.iter().flat_map(|(pair, _)| *pair));
    let partners = || names.several(&ends - &fault.ranks);
    Some(match fault.shape {
        Shape::Host | Shape::HostInPart => {
            format!(
                "That showed in {tries} with {}, which work with others.",
                partners()
            )
        }
        Shape::Group => format!(
            "They work with each other. That showed in {tries} with {}, which work with others.",
            partners()
        ),
        Shape::Halves(_) => format!("That showed in {tries}. Each side works within itself."),
        Shape::Pairs if ends.len() == 1 => format!("That showed in {tries}."),
        Shape::Pairs => {
            let pairs = fault.pairs.iter().map(|([a, b], _)| format!("{a}↔{b}"));
            let pairs = words::list(pairs);
            format!("That showed in {tries} of {pairs}. Either end may be at fault, or the path.")
        }
        Shape::Untested => return None,
    })
}

/// The best that the slow pairs did, in each direction if they have one host in common.
fn speeds(fault: &Fault) -> Option<String> {
    let typical = speed(fault.typical_speed);
    let (mut sent, mut received) = (None, None);
    for (pair, record) in &fault.pairs {
        let (&speeds, own) = (
            record.outcome.as_ref().ok()?,
            fault.ranks.contains(&pair[1]),
        );
        received = received.max(Some(speeds[usize::from(own)]));
        sent = sent.max(Some(speeds[usize::from(!own)]));
    }
    let best = match fault.shape {
        Shape::Host | Shape::HostInPart => {
            format!("it sent {} and received {}", speed(sent?), speed(received?))
        }
        _ => {
            let best = fault.pairs.iter().filter_map(|(_, it)| it.speed()).max()?;
            format!("the slower direction carried {}", speed(best))
        }
    };
    Some(format!(
        "At best {best}, where such NICs typically carry {typical}."
    ))
}

/// The words for one sort of trouble.
struct Symptom {
    kind: Kind,
    /// What happens between the hosts.
    trouble: &'static str,
    seen: Option<&'static str>,
    advice: &'static str,
}

const SLOW: Symptom = Symptom {
    kind: Kind::Slow,
    trouble: "traffic is slow",
    seen: None,
    advice: "Check the link's speed and error counters, its cable and its switch port, and whether \
        other traffic shares it. On tcp, busy CPUs slow a host too.",
};

const UNTESTED: Symptom = Symptom {
    kind: Kind::Untested,
    trouble: "too little could be tested",
    seen: Some("Their partners were at fault or dropped out, or the time ran out."),
    advice: "Mend the other findings, and run the check again.",
};

fn symptom(cause: Cause) -> Symptom {
    let cannot_connect = |seen, advice| Symptom {
        kind: Kind::CannotConnect,
        trouble: "connections fail",
        seen,
        advice,
    };
    match cause {
        Cause::Corrupt => Symptom {
            kind: Kind::Corrupt,
            trouble: "data is corrupted",
            seen: Some("A message arrived with other bytes than were sent."),
            advice: "Do not train there. Check the NIC, its firmware and offloads, and the memory.",
        },
        Cause::Resources => cannot_connect(
            Some("The plugin could not listen, or could not register memory."),
            "Check the limits on descriptors and on locked memory, and that ports are free.",
        ),
        Cause::NoRoute => cannot_connect(
            Some("There is no route from one end to the other's address."),
            "Check the addresses and routes of that interface. If the job should not use it, leave \
             it out with NCCL_SOCKET_IFNAME.",
        ),
        Cause::NoLink => cannot_connect(
            Some("One end's address does not answer ARP, so the two are not on the same link."),
            "Check the cable, the switch port and its VLAN.",
        ),
        Cause::Refused => cannot_connect(
            Some("A plain TCP connection to an open port was refused."),
            "Open the firewall between the hosts. If it can pass only some ports, name them in \
             FI_TCP_PORT_LOW_RANGE and FI_TCP_PORT_HIGH_RANGE.",
        ),
        Cause::Dropped => cannot_connect(
            Some("A plain TCP connection to an open port got no answer, and no error."),
            "Look for a firewall that drops packets. If it can pass only some ports, name them in \
             FI_TCP_PORT_LOW_RANGE and FI_TCP_PORT_HIGH_RANGE. If there is none, check the cable, \
             and follow the path there and back.",
        ),
        Cause::Fabric => cannot_connect(
            Some("Plain TCP gets through at the lifelines' address, but the plugin does not."),
            "On an RDMA card, check its cable and port, and the fabric's own access rules. On tcp, \
             look for a firewall that passes only some ports.",
        ),
        Cause::Unknown => cannot_connect(None, "Run again with NCCL_DEBUG=INFO, and read the log."),
        Cause::OnlySmall => Symptom {
            kind: Kind::Stuck,
            trouble: "large messages do not arrive",
            seen: Some("The hosts connect, and small messages arrive."),
            advice: "Make the MTU the same on the NICs and on every switch port between them. \
                `ping -M do -s SIZE` finds the largest packet that passes.",
        },
        Cause::Stopped => Symptom {
            kind: Kind::Stuck,
            trouble: "traffic stops",
            seen: Some("Large messages arrived at first, and then one did not."),
            advice: "Look for lost packets: check the link's error counters, its cable and its \
                switch port.",
        },
    }
}
