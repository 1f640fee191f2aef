//! Which paths are slow.
//!
//! A busy host delays some transfers and a slow link delays all, so a path is judged by its quickest.
//! A link that lets bursts through is judged by its median, and by a wider margin.

use std::collections::BTreeMap;

use fabtrace_records::MAX_RAILS;

use super::paths::{Path, Transfer, Transits};
use crate::job::Job;
use crate::{Seconds, stats};

/// The fewest transfers of one size that make a comparison.
const MIN_SAMPLES: usize = 8;
/// How many times as long as like paths a slow one takes.
const MIN_RATIO: f64 = 3.0;
/// The same, for the median of twice as many transfers.
const MEDIAN_RATIO: f64 = 10.0;
/// No limit on bandwidth holds back smaller transfers so unevenly.
const MIN_BURST_BYTES: u64 = 32 << 10;
/// What a transfer may be delayed by where threads always wait for a core.
const STARVED: Seconds = 0.02;
/// No two clocks drift apart faster.
const MAX_DRIFT: f64 = 1e-3;

/// How one path compares with the best of its kind.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Comparison {
    pub(crate) path: Path,
    /// The rail of the same connection that it is compared with, or else it is with other paths.
    pub(super) sibling: Option<u8>,
    pub(super) samples: usize,
    pub(super) bytes: u64,
    /// How much longer its median transfer takes.
    pub(crate) lag: Seconds,
    pub(crate) slow: bool,
    /// How much longer its slower transfers take than its quickest, at the most.
    pub(super) jitter: Seconds,
}

/// The transfers of one size on one path.
#[derive(Debug, Clone, Copy)]
struct Spread {
    path: Path,
    class: u32,
    samples: usize,
    offset: Seconds,
    quick: Seconds,
    median: Seconds,
    /// The same, less what a drifting clock explains.
    steady: Seconds,
    slow: Seconds,
    skips_queues: bool,
}

impl Spread {
    fn against(&self, sibling: Option<u8>, lag: Seconds, slow: bool) -> Comparison {
        Comparison {
            path: self.path,
            sibling,
            samples: self.samples,
            bytes: 1 << self.class,
            lag,
            slow,
            jitter: self.slow - self.quick,
        }
    }
}

/// One comparison for each path that allows any: the worst.
pub(super) fn all(job: &Job, paths: &BTreeMap<Path, Transits>) -> Vec<Comparison> {
    let mut spreads = Vec::new();
    for (&path, transits) in paths {
        let rail = Some(1);
        let skips_queues =
            paths.contains_key(&Path { rail, ..path }) && is_first_of_four(job, path);
        for (&class, times) in transits
            .classes
            .iter()
            .filter(|(_, t)| t.len() >= MIN_SAMPLES)
        {
            let at = |q| stats::quantile(times.iter().map(|it| it.took), q).unwrap_or_default();
            let [quick, median, slow] = [0.1, 0.5, 0.75].map(at);
            let (samples, offset) = (times.len(), transits.offset);
            spreads.push(Spread {
                path,
                class,
                samples,
                offset,
                quick,
                median,
                steady: without_drift(times).unwrap_or(median),
                slow,
                skips_queues,
            });
        }
    }
    let mut worst = BTreeMap::<Path, Comparison>::new();
    for comparison in with_siblings(job, &mut spreads)
        .into_iter()
        .chain(across_job(job, spreads))
    {
        let badness = |c: &Comparison| (c.slow, c.slow && c.sibling.is_some(), c.lag);
        let known = worst.entry(comparison.path).or_insert(comparison);
        let jitter = known.jitter.max(comparison.jitter);
        if badness(&comparison) > badness(known) {
            *known = comparison;
        }
        known.jitter = jitter;
    }
    worst.into_values().collect()
}

/// The median time, were all transfers as quick as at the better end of their trend. A clock that
/// drifts makes them seem ever slower or ever quicker, which a slow link does not.
fn without_drift(transfers: &[Transfer]) -> Option<Seconds> {
    let mut transfers = transfers.to_vec();
    transfers.sort_by(|a, b| a.left.total_cmp(&b.left));
    let (early, late) = transfers.split_at(transfers.len() / 2);
    let rise = |of: fn(&Transfer) -> Seconds| {
        Some(stats::median(late.iter().map(of))? - stats::median(early.iter().map(of))?)
    };
    let span = Some(rise(|it| it.left)?).filter(|&span| span > 0.0)?;
    let slope = (rise(|it| it.took)? / span).clamp(-MAX_DRIFT, MAX_DRIFT);
    let best = if slope > 0.0 {
        early.first()
    } else {
        late.last()
    }?
    .left;
    stats::median(
        transfers
            .iter()
            .map(|it| it.took - slope * (it.left - best)),
    )
}

/// Rails between the same two ports have the same clocks, so the offset cancels.
fn with_siblings(job: &Job, spreads: &mut [Spread]) -> Vec<Comparison> {
    let group = |s: &Spread| (s.path.from, s.path.to, s.class);
    spreads.sort_by_key(group);
    let slow_times = BTreeMap::from_iter(spreads.iter().map(|s| ((s.path, s.class), s.slow)));
    let mut comparisons = Vec::new();
    for rails in spreads
        .chunk_by(|a, b| group(a) == group(b))
        .filter(|rails| rails.len() > 1)
    {
        let fair = rails.iter().filter(|rail| !rail.skips_queues);
        let best = stats::least(fair, |rail| rail.median).unwrap_or(&rails[0]);
        comparisons.extend(rails.iter().map(|rail| {
            // On tcp one thread may copy the segments of a message one after another.
            let bytes = 2f64.powi(rail.class as i32);
            let speed = card_speed(job, rail.path);
            let noise = match speed {
                Some(speed) => 50e-6 + bytes / speed / 2.0,
                None => 3e-3 + bytes / 250e6,
            };
            // There the first rail's segments may also be half as long as those that they travel with.
            let may_be_halved = speed.is_none() && rail.path.rail == Some(0);
            let doubled = slow_times.get(&(best.path, rail.class + 1));
            let usual =
                (doubled.filter(|_| may_be_halved)).map_or(best.slow, |it| it.max(best.slow));
            let slow = rail.quick - usual > noise + starvation(job, rail.path);
            rail.against(best.path.rail, rail.median - best.median, slow)
        }));
    }
    comparisons
}

fn across_job(job: &Job, mut spreads: Vec<Spread>) -> Vec<Comparison> {
    spreads.retain(|spread| !spread.skips_queues);
    let is_local = |path: Path| job[path.from.0].host == job[path.to.0].host;
    let group = |s: &Spread| (s.class, s.path.rail, is_local(s.path));
    spreads.sort_by_key(group);
    let mut comparisons = Vec::new();
    for like in spreads
        .chunk_by(|a, b| group(a) == group(b))
        .filter(|like| like.len() > 1)
    {
        let medians = like.iter().map(|spread| spread.median - spread.offset);
        let usual = stats::quantile(medians, 0.4).unwrap_or_default().max(0.0);
        comparisons.extend(like.iter().map(|spread| {
            let noise = card_speed(job, spread.path).map_or(1e-3, |_| 100e-6);
            let excused = spread.offset + noise + starvation(job, spread.path);
            let slow = spread.quick > MIN_RATIO * usual + excused
                || (spread.samples >= 2 * MIN_SAMPLES
                    && 1 << spread.class >= MIN_BURST_BYTES
                    && spread.steady > MEDIAN_RATIO * usual + excused);
            spread.against(None, spread.median - spread.offset - usual, slow)
        }));
    }
    comparisons
}

/// Whether it is the first of four rails of one interface. That one may take a message only while
/// the others' queues are short, so its times are no measure for theirs or for another first rail's.
fn is_first_of_four(job: &Job, path: Path) -> bool {
    let nic = |rail| Some(job[path.from.0].rail(path.from.1, rail)?.name);
    path.rail == Some(0)
        && card_speed(job, path).is_none()
        && nic(0).is_some_and(|first| (1..MAX_RAILS as u8).all(|rail| nic(rail) == Some(first)))
}

/// Bytes a second, if a card moves the path's data and not a thread.
fn card_speed(job: &Job, path: Path) -> Option<f64> {
    let rail = job[path.from.0].rail(path.from.1, path.rail?)?;
    let is_card = ["efa", "verbs", "cxi"]
        .iter()
        .any(|p| rail.provider.as_str().starts_with(p));
    (is_card && rail.speed_mbps > 0).then(|| f64::from(rail.speed_mbps) * 1e6 / 8.0)
}

/// The delay that a shortage of cores at either end explains. A slight one delays few transfers.
fn starvation(job: &Job, path: Path) -> Seconds {
    let [from, to] = [path.from, path.to].map(|(who, _)| job[who].starvation());
    STARVED * from.max(to).powi(2)
}
