//! Rails that are slower than their siblings.
//!
//! A segment's local completion says nothing of its arrival, so its start at one end is matched
//! with its arrival at the other. The offset of the two clocks is in each such time, and cancels
//! when rails of one connection are compared.

use std::collections::BTreeMap;

use crate::job::{Job, Link, Who};
use crate::{Finding, Kind, Seconds, stats, words};

pub(super) const PATH_ADVICE: &str = "Check that NIC's link speed and error counters at both ends, \
    then the cables and switch ports between them.";
/// The fewest segments on each rail that make a comparison.
const MIN_SEGMENTS: usize = 8;

/// How one rail of one connection compares with the best of its siblings.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Comparison {
    pub(crate) from: (Who, u32),
    pub(crate) to: (Who, u32),
    pub(crate) rail: u8,
    best: u8,
    segments: usize,
    /// How much longer its median segment takes.
    pub(crate) lag: Seconds,
    pub(crate) slow: bool,
}

pub(crate) fn compare_all(job: &Job) -> Vec<Comparison> {
    job.links().flat_map(|link| compare(job, link)).collect()
}

fn compare(job: &Job, link: Link<'_>) -> Vec<Comparison> {
    // Rails are compared on segments of like size: those of which there is the most data.
    let mut classes = BTreeMap::<u32, BTreeMap<u8, Vec<Seconds>>>::new();
    for (sample, transit) in link.sender.transits(link.receiver) {
        if let Some(class) = sample.bytes.checked_ilog2().filter(|_| !sample.eager) {
            let rails = classes.entry(class).or_default();
            rails.entry(sample.rail).or_default().push(transit);
        }
    }
    let comparable = classes.into_iter().filter_map(|(class, mut rails)| {
        rails.retain(|_, transits| transits.len() >= MIN_SEGMENTS);
        (rails.len() > 1).then_some((class, rails))
    });
    let Some((class, rails)) = comparable
        .max_by_key(|(class, rails)| (rails.values().map(Vec::len).sum::<usize>() as u64) << class)
    else {
        return Vec::new();
    };

    let quartiles: Vec<(u8, usize, [Seconds; 3])> = (rails.iter())
        .map(|(&rail, transits)| {
            let at = |q| stats::quantile(transits.iter().copied(), q).unwrap_or_default();
            (rail, transits.len(), [0.25, 0.5, 0.75].map(at))
        })
        .collect();
    let Some(&(best, _, [_, best_median, best_upper])) = stats::least(&quartiles, |q| q.2[1])
    else {
        return Vec::new();
    };
    let open = link.sender.open;
    let comparisons = quartiles
        .iter()
        .map(|&(rail, segments, [lower, median, _])| {
            let noise = noise(job, link, rail, 2f64.powi(class as i32));
            Comparison {
                from: (link.from, open.dev),
                to: (link.to, open.peer_dev),
                rail,
                best,
                segments,
                lag: median - best_median,
                slow: lower - best_upper > noise,
            }
        });
    comparisons.collect()
}

/// The lag that a healthy rail may have. On tcp one thread copies the segments of a message one
/// after another; a NIC moves them side by side.
fn noise(job: &Job, link: Link<'_>, rail: u8, bytes: f64) -> Seconds {
    let rail = job[link.from].rail(link.sender.open.dev, rail);
    let in_hardware = |provider: &str| {
        ["efa", "verbs", "cxi"]
            .iter()
            .any(|p| provider.starts_with(p))
    };
    match rail.filter(|rail| in_hardware(rail.provider.as_str()) && rail.speed_mbps > 0) {
        Some(rail) => 50e-6 + bytes * 8.0 / (f64::from(rail.speed_mbps) * 1e6) / 2.0,
        None => 3e-3 + bytes / 250e6,
    }
}

pub(super) fn find(job: &Job) -> Vec<Finding> {
    let all = compare_all(job);
    let mut slow = BTreeMap::new();
    for comparison in all.iter().filter(|comparison| comparison.slow) {
        slow.insert(
            (comparison.rail, comparison.from, comparison.to),
            *comparison,
        );
    }
    let mut findings = Vec::new();
    for paths in slow
        .into_values()
        .collect::<Vec<_>>()
        .chunk_by(|a, b| a.rail == b.rail)
    {
        findings.extend(by_nic(job, &all, paths));
    }
    findings.sort_by(|a, b| b.0.total_cmp(&a.0));
    findings.into_iter().map(|(_, finding)| finding).collect()
}

/// Explains the slow paths of one rail by as few NICs as possible. Each comes with its lag.
fn by_nic(job: &Job, all: &[Comparison], slow: &[Comparison]) -> Vec<(Seconds, Finding)> {
    /// More than this many slow NICs on one rail are the fault of what lies between them.
    const MAX_NICS: usize = 4;
    let rail = slow[0].rail;
    let lag = |paths: &[Comparison]| stats::median(paths.iter().map(|p| p.lag)).unwrap_or_default();
    let healthy: Vec<&Comparison> = all.iter().filter(|c| c.rail == rail && !c.slow).collect();
    let mut left = slow.to_vec();
    let mut findings = Vec::new();
    while !left.is_empty() {
        if findings.len() == MAX_NICS || (slow.len() > 2 && healthy.is_empty()) {
            return vec![(lag(slow), everywhere(slow, lag(slow)))];
        }
        let mut votes = BTreeMap::<(Who, u32), usize>::new();
        for nic in left.iter().flat_map(|path| [path.from, path.to]) {
            *votes.entry(nic).or_default() += 1;
        }
        let nic = match votes.into_iter().max_by_key(|&(_, votes)| votes) {
            Some((nic, 2..)) => nic,
            // A sender that reaches others at full speed on this rail is not the slow end.
            _ if healthy.iter().any(|c| c.from == left[0].from)
                && !healthy.iter().any(|c| c.to == left[0].to) =>
            {
                left[0].to
            }
            _ => left[0].from,
        };
        let paths: Vec<Comparison> = left
            .extract_if(.., |p| p.from == nic || p.to == nic)
            .collect();
        findings.push((
            lag(&paths),
            describe(job, nic, &paths, lag(&paths), healthy.len()),
        ));
    }
    findings
}

fn describe(
    job: &Job,
    nic: (Who, u32),
    paths: &[Comparison],
    lag: Seconds,
    healthy: usize,
) -> Finding {
    let Comparison {
        from,
        to,
        rail,
        best,
        ..
    } = paths[0];
    let rail_name = job.rail_name(nic.0, nic.1, rail);
    let sides = [|p: &Comparison| p.from, |p: &Comparison| p.to];
    let [outwards, inwards] = sides.map(|side| paths.iter().any(|path| side(path) == nic));
    let name = job.name(nic.0);
    let place = match (paths.len(), outwards, inwards) {
        (1, ..) => format!("from {} to {}", job.name(from.0), job.name(to.0)),
        (_, true, true) => format!("both to and from {name}"),
        (_, true, false) => format!("out of {name}"),
        (_, false, _) => format!("into {name}"),
    };
    let lag = words::duration(lag);
    let summary = format!("{rail_name} is slow {place}: its segments arrive {lag} late.");
    let advice = match paths.len() {
        1 => PATH_ADVICE,
        _ => {
            "Check that NIC's link speed and error counters, its cable and its switch port. \
              Drain the host if they do not explain it."
        }
    };
    let mut culprit = job.blame(&[nic.0]);
    culprit.rail = Some(rail);
    let mut finding = Finding::new(Kind::SlowRail, summary, advice).blaming(culprit);
    for path in paths.iter().take(4) {
        finding = finding.because(format!(
            "From {} to {}, the median of {} segments took {} longer than on rail {best}.",
            job.short_name(path.from.0),
            job.short_name(path.to.0),
            path.segments,
            words::duration(path.lag),
        ));
    }
    if healthy > 0 {
        let others = words::count(healthy, "other connection");
        finding = finding.because(format!(
            "On {others}, rail {rail} keeps up with its siblings."
        ));
    }
    finding
}

fn everywhere(slow: &[Comparison], lag: Seconds) -> Finding {
    let (rail, lag) = (slow[0].rail, words::duration(lag));
    let summary = format!("Rail {rail} is slow across the job: its segments arrive {lag} late.");
    let advice =
        "No single NIC explains it. Check the switches of that rail, and what else uses them.";
    let culprit = crate::Culprit {
        rail: Some(rail),
        ..Default::default()
    };
    Finding::new(Kind::SlowRail, summary, advice)
        .blaming(culprit)
        .because(format!(
            "It lags behind its siblings on {} paths.",
            slow.len()
        ))
}
