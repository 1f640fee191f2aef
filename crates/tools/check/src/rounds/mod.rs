//! Chooses who tests whom, and lays the blame. There is no I/O here, and no clock.
//!
//! Each position of a NIC is judged by itself, as a graph of the hosts. A *sweep* of about
//! log₂ *n* rounds joins all hosts by pairs. A few more rounds then repeat whatever looked bad,
//! and give each suspect partners that are known to work.

mod blame;
mod graph;
mod outcome;
mod retest;

use std::collections::{BTreeMap, BTreeSet};

pub use self::blame::{Fault, Shape};
use self::graph::Graph;
pub use self::outcome::{Cause, Failure, Outcome, Record};

/// The most rounds that follow the sweep.
pub const MAX_RETESTS: usize = 6;

/// Two ranks, the lower first. A host that is alone is paired with itself.
pub type Pair = [usize; 2];

/// One test, in both directions, between the NICs at the same position in two hosts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Trial {
    /// The position.
    pub nic: usize,
    /// The hosts.
    pub pair: Pair,
}

/// The rounds of one check, and what they have shown.
#[derive(Debug)]
pub struct Rounds {
    /// The ranks at the start. The sweep goes by their positions here.
    lineup: Vec<usize>,
    /// Those that still take part.
    present: BTreeSet<usize>,
    nics: Vec<Position>,
    /// For each round of the sweep that is still to come, the bits in which partners differ.
    sweep: std::vec::IntoIter<usize>,
    retests: usize,
    /// The typical speeds at the end of the sweep. A retest has fewer trials to share the CPUs and
    /// the switches with, so its speeds may clear a suspect, but must not raise the bar for the rest.
    swept_speeds: BTreeMap<u32, u64>,
}

/// The NICs at one position in all hosts.
#[derive(Debug)]
struct Position {
    rated_speed: u32,
    records: BTreeMap<Pair, Record>,
}

impl Rounds {
    /// Plans for these ranks, each with one NIC for each of `rated_speeds`. NICs with the same rated
    /// speed are expected to be equally fast.
    pub fn new(ranks: BTreeSet<usize>, rated_speeds: &[u32]) -> Self {
        let position = |&rated_speed| Position {
            rated_speed,
            records: BTreeMap::new(),
        };
        Self {
            lineup: ranks.iter().copied().collect(),
            sweep: sweep(ranks.len()).into_iter(),
            present: ranks,
            nics: rated_speeds.iter().map(position).collect(),
            retests: 0,
            swept_speeds: BTreeMap::new(),
        }
    }

    /// How many rounds of the sweep have not been handed out yet.
    pub fn left_in_sweep(&self) -> usize {
        self.sweep.len()
    }

    /// The next round, in which no NIC has two trials, unless there is nothing more to learn.
    pub fn next_round(&mut self) -> Option<Vec<Trial>> {
        while let Some(mask) = self.sweep.next() {
            let trials = self.trials(|position| self.swept_pairs(position, mask));
            if !trials.is_empty() {
                return Some(trials);
            }
        }
        if self.retests == MAX_RETESTS {
            return None;
        }
        self.retests += 1;
        self.swept_speeds = self.typical_speeds();
        let typical = &self.swept_speeds;
        let trials = self.trials(|position| retest::pairs(&self.graph(position, typical)));
        (!trials.is_empty()).then_some(trials)
    }

    /// Takes note of how a trial went.
    pub fn record(&mut self, Trial { nic, pair }: Trial, outcome: Outcome) {
        let records = &mut self.nics[nic].records;
        let record = Record::after(records.remove(&pair), outcome, self.retests > 0);
        records.insert(pair, record);
    }

    /// Goes on without a host. Its trials are forgotten, since it may have been failing already.
    pub fn withdraw(&mut self, rank: usize) {
        if self.present.remove(&rank) {
            for position in &mut self.nics {
                position.records.retain(|pair, _| !pair.contains(&rank));
            }
        }
    }

    /// What is wrong at each position, by the trials so far.
    pub fn faults(&self) -> Vec<Vec<Fault>> {
        let typical = self.typical_speeds();
        let faults = |position| blame::faults(&self.graph(position, &typical));
        self.nics.iter().map(faults).collect()
    }

    /// For each rated speed, what such a NIC does when all is well, in bytes a second.
    ///
    /// A NIC is as good as its best pair, so slow partners do not count against it. A third of the
    /// NICs reach the typical speed, so it holds even if most are slow, but no lucky pair sets it.
    pub fn typical_speeds(&self) -> BTreeMap<u32, u64> {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for position in &self.nics {
            let mut best = BTreeMap::<_, u64>::new();
            for (&[a, b], record) in &position.records {
                // A host's traffic to itself never meets the wire.
                if let Some(speed) = record.speed().filter(|_| a != b) {
                    for rank in [a, b] {
                        let best = best.entry(rank).or_default();
                        *best = speed.max(*best);
                    }
                }
            }
            (alike.entry(position.rated_speed).or_default()).extend(best.into_values());
        }
        let typical = |(rated, mut speeds): (u32, Vec<u64>)| {
            speeds.sort_unstable();
            Some((rated, *speeds.get(speeds.len() * 2 / 3)?))
        };
        let now = alike.into_iter().filter_map(typical);
        now.chain(self.swept_speeds.clone()).collect()
    }

    fn trials(&self, pairs: impl Fn(&Position) -> Vec<Pair>) -> Vec<Trial> {
        let at =
            |(nic, position)| (pairs(position).into_iter()).map(move |pair| Trial { nic, pair });
        self.nics.iter().enumerate().flat_map(at).collect()
    }

    fn swept_pairs(&self, position: &Position, mask: usize) -> Vec<Pair> {
        // Each failure holds the whole round up, so a host that keeps failing waits for the retests.
        let hopeless = graph::hopeless(&position.records);
        let takes_part = |rank| self.present.contains(rank) && !hopeless.contains(rank);
        let pair = |(index, a)| {
            let b = self.lineup.get(index ^ mask)?;
            (a <= b && takes_part(a) && takes_part(b)).then_some([*a, *b])
        };
        self.lineup.iter().enumerate().filter_map(pair).collect()
    }

    fn graph<'a>(&self, position: &'a Position, typical: &BTreeMap<u32, u64>) -> Graph<'a> {
        let typical = typical.get(&position.rated_speed).copied();
        Graph::new(&self.present, &position.records, typical.unwrap_or(0))
    }
}

/// The edges of a hypercube, which join all hosts at every distance, and one diagonal. Without the
/// diagonal, slow hosts could be in every pair, and so seem normal.
fn sweep(hosts: usize) -> Vec<usize> {
    match hosts {
        0 => Vec::new(),
        1 => vec![0],
        2 => vec![1],
        _ => {
            let farther = (2..=(hosts - 1).ilog2()).map(|bit| 1 << bit);
            [1, 2, 3].into_iter().chain(farther).collect()
        }
    }
}

fn pair(a: usize, b: usize) -> Pair {
    [a.min(b), a.max(b)]
}
