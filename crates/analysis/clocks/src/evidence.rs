//! Offsets between clocks, from messages, collectives and hosts.

use rustc_hash::FxHashMap;

use crate::transits::{Transit, Transits, are_few};
use crate::tree::{self, Comparison, Offset};

/// Clocks that seem this far apart plainly disagree: no latency explains it.
const PLAINLY_APART_NS: f64 = 100e6;
/// The quickest of many messages seldom takes longer than this.
const USUAL_LATENCY_NS: f64 = 2e6;

/// One process's part in a collective, by its own clock.
#[derive(Debug, Clone, Copy)]
pub struct Participant {
    /// The process.
    pub process: usize,
    /// When it began the collective.
    pub start_ns: f64,
    /// When it ended it.
    pub end_ns: f64,
}

/// The collectives in which two processes both took part.
#[derive(Debug, Default)]
struct Collectives {
    /// How much later each ended at the second process.
    gaps_ns: Vec<f64>,
    /// How many seem to end at one process before they begin at the other.
    impossible: usize,
    /// How long the shortest lasted, where it lasted longer.
    shortest_ns: Option<f64>,
}

/// What is known of the clocks of a job. Its size grows with the pairs of processes that are
/// compared, and with collectives, but not with messages.
///
/// A process whose number is too large causes a panic.
#[derive(Debug)]
pub struct Evidence {
    processes: usize,
    pub(crate) messages: Transits,
    collectives: FxHashMap<(usize, usize), Collectives>,
    hosts: Vec<Vec<usize>>,
}

impl Evidence {
    /// No evidence yet, about this many processes.
    pub fn new(processes: usize) -> Self {
        Self {
            processes,
            messages: Transits::default(),
            collectives: FxHashMap::default(),
            hosts: Vec::new(),
        }
    }

    /// Adds a message, with the time of its arrival less that of its departure.
    pub fn message(&mut self, from: usize, to: usize, transit_ns: f64) {
        self.messages.add(from, to, transit_ns);
    }

    /// Adds a collective that no rank can end before all have begun it, such as an all-reduce.
    /// Comparing each rank with the next is enough.
    pub fn collective(&mut self, first: Participant, second: Participant) {
        let shared = (self.collectives.entry((first.process, second.process))).or_default();
        shared.gaps_ns.push(second.end_ns - first.end_ns);
        shared.impossible +=
            usize::from(second.end_ns < first.start_ns || first.end_ns < second.start_ns);
        let lasted_ns = (first.end_ns - first.start_ns).max(second.end_ns - second.start_ns);
        shared.shortest_ns = Some(shared.shortest_ns.map_or(lasted_ns, |ns| ns.min(lasted_ns)));
    }

    /// Adds processes that read one clock. They get one offset unless they plainly disagree, as
    /// when two hosts have one name.
    pub fn host(&mut self, processes: impl IntoIterator<Item = usize>) {
        self.hosts.push(processes.into_iter().collect());
    }

    /// How far each clock is ahead of the median of those that it can be compared with. So where
    /// most agree, theirs is exactly 0.
    pub fn offsets_ns(&self) -> Vec<f64> {
        let offsets = self.offsets();
        let mut groups = vec![Vec::new(); self.processes];
        for offset in &offsets {
            groups[offset.reference].push(offset.ahead_ns);
        }
        let medians: Vec<f64> = groups.into_iter().map(median).collect();
        (offsets.iter())
            .map(|offset| offset.ahead_ns - medians[offset.reference])
            .collect()
    }

    pub(crate) fn offsets(&self) -> Vec<Offset> {
        let same_clock = |pair: &[usize], doubt_ns| Comparison {
            between: (pair[0], pair[1]),
            ahead_ns: 0.0,
            doubt_ns,
        };
        let mut comparisons: Vec<_> = self.by_messages().chain(self.by_collectives()).collect();
        // Otherwise two right clocks could be compared through a wrong one, and take on its error.
        for correction in comparisons.iter_mut().filter(|c| c.ahead_ns != 0.0) {
            correction.doubt_ns += USUAL_LATENCY_NS;
        }
        // Hosts count least at first, to show which of their processes plainly disagree.
        let neighbours = self.hosts.iter().flat_map(|host| host.windows(2));
        comparisons.extend(neighbours.map(|pair| same_clock(pair, f64::INFINITY)));
        let measured = tree::offsets(self.processes, &comparisons);

        let ahead_ns = |process: usize| measured[process].ahead_ns;
        let mut sure = Vec::new();
        for mut host in self.hosts.iter().cloned() {
            host.sort_by(|&a, &b| ahead_ns(a).total_cmp(&ahead_ns(b)));
            let agree = |pair: &&[usize]| ahead_ns(pair[1]) - ahead_ns(pair[0]) < PLAINLY_APART_NS;
            sure.extend((host.windows(2).filter(agree)).map(|pair| same_clock(pair, 0.0)));
        }
        // Among comparisons that are as sure, the earlier is used.
        sure.append(&mut comparisons);
        tree::offsets(self.processes, &sure)
    }

    fn by_messages(&self) -> impl Iterator<Item = Comparison> {
        // Where messages go one way only, a clock that is ahead looks like a slow link. Once some
        // clock is known to be wrong, that is the likelier of the two.
        let slowest_ns = if self.messages.iter().any(|(_, transit)| transit.is_early) {
            USUAL_LATENCY_NS
        } else {
            PLAINLY_APART_NS
        };
        self.messages.iter().filter_map(move |((from, to), there)| {
            let (ahead_ns, doubt_ns) = match self.messages.get(to, from) {
                Some(_) if from > to => return None,
                Some(back) => both_ways(there, back),
                None if there.is_early || there.least_ns > slowest_ns => {
                    (there.least_ns, USUAL_LATENCY_NS)
                }
                None => (0.0, there.least_ns.abs()),
            };
            Some(Comparison {
                between: (from, to),
                ahead_ns,
                doubt_ns,
            })
        })
    }

    fn by_collectives(&self) -> impl Iterator<Item = Comparison> {
        self.collectives.iter().map(|(&between, shared)| {
            // Ranks may begin a collective far apart, but they end it at about one time.
            let ahead_ns = if are_few(shared.impossible, shared.gaps_ns.len()) {
                0.0
            } else {
                median(shared.gaps_ns.clone())
            };
            Comparison {
                between,
                ahead_ns,
                doubt_ns: shared.shortest_ns.unwrap_or(f64::INFINITY),
            }
        })
    }
}

/// How far the receiver `there` is ahead, and the doubt, if the two ways are equally quick.
fn both_ways(there: Transit, back: Transit) -> (f64, f64) {
    let ahead_ns = if there.is_early || back.is_early {
        ((there.least_ns - back.least_ns) / 2.0).round()
    } else {
        0.0
    };
    let doubt_ns = f64::max(
        (there.least_ns - ahead_ns).abs(),
        (back.least_ns + ahead_ns).abs(),
    );
    (ahead_ns, doubt_ns)
}

/// The lower median, or 0 of no values.
fn median(mut values: Vec<f64>) -> f64 {
    match values.len().checked_sub(1) {
        Some(last) => *values.select_nth_unstable_by(last / 2, f64::total_cmp).1,
        None => 0.0,
    }
}
