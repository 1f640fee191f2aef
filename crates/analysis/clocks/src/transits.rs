//! How long messages seem to take between each pair of processes, less the few that are wrong.
//!
//! Only the quickest messages say much about clocks, and so do wrong time stamps: a thread that
//! loses the CPU after it has read the clock stamps its next arrivals too early.

use rustc_hash::FxHashMap;

/// The most messages from one process to another that are taken to be wrong.
const MAX_WRONG: usize = 8;
/// Nor is more than one in this many.
const WRONG_AMONG: usize = 4;
/// A message that is quicker than the rest by less than this was merely lucky.
const LUCK_NS: f64 = 50e3;

/// Whether `count` of `all` samples are few enough to be wrong.
pub(crate) fn are_few(count: usize, all: usize) -> bool {
    count <= all / WRONG_AMONG
}

/// The messages from one process to another.
#[derive(Debug, Default)]
struct Way {
    count: usize,
    early: usize,
    /// In order: as many as may be wrong, and as many again to compare them with.
    quickest: Vec<f64>,
}

impl Way {
    /// How many of the quickest lie further from the rest than those lie from each other.
    fn outliers(&self) -> usize {
        let stand_apart = |&count: &usize| match self.quickest[count - 1..] {
            [outlier, first, .., last] => first - outlier > LUCK_NS.max(last - first),
            _ => false,
        };
        let counts = (1..=MAX_WRONG).filter(|&count| are_few(count, self.count));
        counts.rev().find(stand_apart).unwrap_or(0)
    }
}

/// What the messages from one process to another come to.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Transit {
    /// How long the quickest that is not wrong seems to take.
    pub(crate) least_ns: f64,
    /// Whether more than a few seem to arrive before they leave.
    pub(crate) is_early: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Transits(FxHashMap<(usize, usize), Way>);

impl Transits {
    pub(crate) fn add(&mut self, from: usize, to: usize, transit_ns: f64) {
        let way = self.0.entry((from, to)).or_default();
        way.count += 1;
        way.early += usize::from(transit_ns < 0.0);
        if way.quickest.len() == 2 * MAX_WRONG {
            way.quickest.pop_if(|slowest| transit_ns < *slowest);
        }
        if way.quickest.len() < 2 * MAX_WRONG {
            let at = way.quickest.partition_point(|&other| other < transit_ns);
            way.quickest.insert(at, transit_ns);
        }
    }

    pub(crate) fn get(&self, from: usize, to: usize) -> Option<Transit> {
        let way = self.0.get(&(from, to))?;
        // An outlier that the messages the other way leave room for may well be right.
        let back_ns = self.0.get(&(to, from)).map(|back| back.quickest[0]);
        let is_wrong = |transit_ns: &f64| back_ns.is_none_or(|back_ns| transit_ns + back_ns < 0.0);
        let wrong = way.quickest[..way.outliers()].partition_point(is_wrong);
        Some(Transit {
            least_ns: way.quickest[wrong],
            is_early: !are_few(way.early, way.count),
        })
    }

    /// Each sender and receiver, with their transit.
    pub(crate) fn iter(&self) -> impl Iterator<Item = ((usize, usize), Transit)> {
        (self.0.keys()).filter_map(|&(from, to)| Some(((from, to), self.get(from, to)?)))
    }
}
