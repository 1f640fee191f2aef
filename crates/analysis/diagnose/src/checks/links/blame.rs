//! Which NICs explain the slow paths.

use std::collections::BTreeMap;

use super::paths::Port;
use super::{Comparison, NIC_ADVICE, PATH_ADVICE, RAIL_ADVICE};
use crate::job::Job;
use crate::{Culprit, Finding, Kind, Seconds, stats, words};

/// More than this many slow NICs on one rail are the fault of what lies between them.
const MAX_NICS: usize = 4;

/// The worst first.
pub(super) fn all(job: &Job, all: &[Comparison]) -> Vec<Finding> {
    let mut slow: Vec<Comparison> = all.iter().copied().filter(|c| c.slow).collect();
    slow.sort_by_key(|comparison| comparison.path.rail);
    let rails = slow.chunk_by(|a, b| a.path.rail == b.path.rail);
    let mut findings: Vec<_> = rails.flat_map(|paths| by_nic(job, all, paths)).collect();
    findings.sort_by(|a, b| b.0.total_cmp(&a.0));
    // Rails may share a NIC, and then one finding serves for all.
    let mut distinct: Vec<Finding> = Vec::new();
    for (_, finding) in findings {
        let nic = |f: &Finding| (f.culprit.pid, f.culprit.host.clone(), f.culprit.nic.clone());
        if finding.culprit.nic.is_none() || distinct.iter().all(|known| nic(known) != nic(&finding))
        {
            distinct.push(finding);
        }
    }
    distinct
}

fn lag(paths: &[Comparison]) -> Seconds {
    stats::median(paths.iter().map(|path| path.lag)).unwrap_or_default()
}

/// Explains the slow paths of one rail by as few NICs as possible. Each comes with its lag.
fn by_nic(job: &Job, all: &[Comparison], slow: &[Comparison]) -> Vec<(Seconds, Finding)> {
    let rail = slow[0].path.rail;
    let healthy: Vec<&Comparison> = all
        .iter()
        .filter(|c| c.path.rail == rail && !c.slow)
        .collect();
    let mut left = slow.to_vec();
    let mut findings = Vec::new();
    while let Some(&first) = left.first() {
        if findings.len() == MAX_NICS || (slow.len() > 2 && healthy.is_empty()) {
            return vec![(lag(slow), everywhere(slow))];
        }
        let mut votes = BTreeMap::<Port, usize>::new();
        for port in left.iter().flat_map(|c| [c.path.from, c.path.to]) {
            *votes.entry(port).or_default() += 1;
        }
        let most = votes.values().copied().max().unwrap_or(0);
        let leaders = votes
            .iter()
            .filter(|&(_, &votes)| votes == most)
            .map(|(&port, _)| port);
        let known = match most {
            1 => slow_end(job, &first, &healthy),
            _ if left.len() == 2 => stats::sole(leaders),
            _ => { leaders }.next(),
        };
        let port = known.unwrap_or(first.path.from);
        let paths =
            Vec::from_iter(left.extract_if(.., |c| c.path.from == port || c.path.to == port));
        findings.push((lag(&paths), describe(job, known, &paths, healthy.len())));
    }
    findings
}

/// The end of a lone slow path that other traffic shows to be at fault.
fn slow_end(job: &Job, slow: &Comparison, healthy: &[&Comparison]) -> Option<Port> {
    let (from, to) = (slow.path.from, slow.path.to);
    // Smaller transfers may be quick on a slow link.
    let like = || {
        healthy
            .iter()
            .filter(|c| c.bytes * 2 >= slow.bytes)
            .map(|c| c.path)
    };
    match (
        like().any(|path| path.from == from),
        like().any(|path| path.to == to),
    ) {
        (true, false) => return Some(to),
        (false, true) => return Some(from),
        (true, true) => return None,
        (false, false) => {}
    }
    // Control messages go against the data, so those out of the sender and those into the receiver
    // are with other peers. The ones that share the slow NIC queue behind the slow data.
    let (mut out_of_sender, mut into_receiver) = (0.0_f64, 0.0_f64);
    for link in job.links() {
        let queueing = || {
            let transits = || link.receiver.control_transits(link.sender);
            Some(stats::quantile(transits(), 0.75)? - stats::min(transits())?)
        };
        if link.to == from.0 && link.from != to.0 {
            out_of_sender = out_of_sender.max(queueing().unwrap_or_default());
        } else if link.from == to.0 && link.to != from.0 {
            into_receiver = into_receiver.max(queueing().unwrap_or_default());
        }
    }
    // So do another transport's acknowledgements, which make the data that they are for uneven.
    for other in healthy.iter().filter(|other| other.path.rail.is_none()) {
        if other.path.to == from && other.path.from != to {
            out_of_sender = out_of_sender.max(other.jitter);
        } else if other.path.from == to && other.path.to != from {
            into_receiver = into_receiver.max(other.jitter);
        }
    }
    let stands_out = |one: Seconds, other: Seconds| one > 3.0 * other && one > slow.lag / 20.0;
    (stands_out(out_of_sender, into_receiver).then_some(from)).or(stands_out(
        into_receiver,
        out_of_sender,
    )
    .then_some(to))
}

/// `known` is the port at fault, unless it may be either end of the first path.
fn describe(job: &Job, known: Option<Port>, paths: &[Comparison], healthy: usize) -> Finding {
    let path = paths[0].path;
    let (who, dev) = known.unwrap_or(path.from);
    let outwards = paths.iter().any(|c| c.path.from == (who, dev));
    let inwards = paths.iter().any(|c| c.path.to == (who, dev));
    let name = job.name(who);
    let place = match (paths.len(), outwards, inwards) {
        (1, ..) => format!("from {} to {}", job.name(path.from.0), job.name(path.to.0)),
        _ if known.is_none() => format!("between {name} and {}", job.name(path.to.0)),
        (_, true, true) => format!("both to and from {name}"),
        (_, true, false) => format!("out of {name}"),
        (_, false, _) => format!("into {name}"),
    };
    let what = (path.rail).map_or("the network".to_owned(), |rail| {
        job.rail_name(who, dev, rail)
    });
    let late = words::duration(lag(paths));
    let summary = format!("{what} is slow {place}: its data arrives {late} late.");
    let mut culprit = job.blame_rail(who, dev, path.rail);
    let advice = match known {
        Some(_) => NIC_ADVICE,
        None => {
            culprit.far_end = Some(job.end_of_path(path.to.0));
            PATH_ADVICE
        }
    };
    let mut finding = Finding::new(Kind::SlowRail, summary, advice).blaming(culprit);
    for slow in paths.iter().take(4) {
        let than = (slow.sibling).map_or("like paths".to_owned(), |rail| format!("rail {rail}"));
        finding = finding.because(format!(
            "From {} to {}, the median of {} transfers of about {} took {} longer than on {than}.",
            job.short_name(slow.path.from.0),
            job.short_name(slow.path.to.0),
            slow.samples,
            words::bytes(slow.bytes),
            words::duration(slow.lag),
        ));
    }
    if healthy > 0 {
        let others = words::count(healthy, "other path");
        finding = finding.because(format!("On {others} it keeps up."));
    }
    match (known, paths.len()) {
        (None, _) => finding.because("The fault may be at either end, or between them."),
        (Some(_), 1) => {
            finding.because(format!("Other traffic shows that the slow end is {name}."))
        }
        _ => finding,
    }
}

fn everywhere(slow: &[Comparison]) -> Finding {
    let (rail, late) = (slow[0].path.rail, words::duration(lag(slow)));
    let what = rail.map_or("The network".to_owned(), |rail| format!("Rail {rail}"));
    let summary = format!("{what} is slow across the job: its data arrives {late} late.");
    let culprit = Culprit {
        rail,
        ..Culprit::default()
    };
    Finding::new(Kind::SlowRail, summary, RAIL_ADVICE)
        .blaming(culprit)
        .because(format!("It lags on {} paths.", slow.len()))
}
