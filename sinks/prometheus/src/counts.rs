//! Where the counts are kept: a shard for each source, summed when they are read.
//!
//! The exporter's registry gets only the sums, because its handles would have all of NCCL's threads
//! write one cache line, and its histograms allocate as they record.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use fabtrace_dispatch::clock;
use fabtrace_guest::lock;
use fabtrace_sink::event::Rail;

use crate::label::{MAX_RAILS, RailId};
use crate::table::{CELLS, Kind, Metric};

/// The counts of one source. Only one thread writes at a time, so no write is a locked instruction.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct Shard([AtomicU64; CELLS]);

impl Shard {
    #[inline(always)]
    pub(crate) fn add<const N: usize>(&self, metric: Metric, labels: [usize; N], amount: u64) {
        self.bump(metric.cell(labels), amount);
    }

    #[inline(always)]
    pub(crate) fn set<const N: usize>(&self, metric: Metric, labels: [usize; N], value: u64) {
        self.0[metric.cell(labels)].store(value, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn observe<const N: usize>(&self, metric: Metric, labels: [usize; N], value: u64) {
        let Kind::Histogram(bounds) = metric.family().kind else {
            unreachable!("{metric:?} is not a histogram");
        };
        let first = metric.cell(labels);
        self.bump(first + bounds.partition_point(|&bound| bound < value), 1);
        self.bump(first + bounds.len() + 1, value);
    }

    fn clear_levels(&mut self) {
        let is_level = |metric: &&Metric| {
            matches!(metric.family().kind, Kind::Gauge | Kind::Age | Kind::Least)
        };
        for at in Metric::ALL
            .iter()
            .filter(is_level)
            .flat_map(|metric| metric.cells())
        {
            *self.0[at].get_mut() = 0;
        }
    }

    #[inline(always)]
    fn bump(&self, cell: usize, amount: u64) {
        let cell = &self.0[cell];
        cell.store(cell.load(Relaxed).wrapping_add(amount), Relaxed);
    }
}

/// The counts of several sources together, cell by cell.
#[derive(Debug, Clone)]
pub(crate) struct Totals(pub(crate) Vec<u64>);

impl Default for Totals {
    fn default() -> Self {
        Self(vec![0; CELLS])
    }
}

impl Totals {
    /// Adds a shard in. `now_ns` is `None` if its source has ended, and its levels with it.
    fn merge(&mut self, shard: &Shard, now_ns: Option<u64>) {
        for metric in Metric::ALL {
            for at in metric.cells() {
                let (total, cell) = (self.0[at], shard.0[at].load(Relaxed));
                self.0[at] = match (metric.family().kind, now_ns) {
                    (Kind::Age, Some(now)) if cell != 0 => total.max(now.saturating_sub(cell)),
                    (Kind::Least, Some(_)) if cell != 0 && (total == 0 || cell < total) => cell,
                    (Kind::Age | Kind::Least, _) | (Kind::Gauge, None) => total,
                    _ => total.wrapping_add(cell),
                };
            }
        }
    }
}

/// What the taps share with the thread that serves scrapes. No message takes these locks, except
/// the first that a source puts on a rail.
#[derive(Debug, Default)]
pub(crate) struct Registry {
    new_shards: Mutex<Vec<Arc<Shard>>>,
    used_rails: Mutex<Vec<RailId>>,
    described_rails: Mutex<Vec<Rail>>,
}

impl Registry {
    /// Takes over the shard of a source that has ended since the last sum, if there is one.
    pub(crate) fn new_shard(&self) -> Arc<Shard> {
        let mut shards = lock(&self.new_shards);
        for shard in shards.iter_mut() {
            if Arc::get_mut(shard).map(Shard::clear_levels).is_some() {
                return Arc::clone(shard);
            }
        }
        let shard = Arc::new(Shard([const { AtomicU64::new(0) }; CELLS]));
        shards.push(Arc::clone(&shard));
        shard
    }

    /// The number of a rail's label.
    pub(crate) fn number(&self, rail: RailId) -> usize {
        let mut used = lock(&self.used_rails);
        used.iter().position(|&it| it == rail).unwrap_or_else(|| {
            let number = used.len();
            used.extend((number < MAX_RAILS).then_some(rail));
            number
        })
    }

    pub(crate) fn describe(&self, rail: Rail) {
        let mut described = lock(&self.described_rails);
        described.retain(|it| (it.dev, it.rail) != (rail.dev, rail.rail));
        if described.len() < 2 * MAX_RAILS {
            described.push(rail);
        }
    }

    /// The rails that had traffic, by the number of their label.
    pub(crate) fn used_rails(&self) -> Vec<RailId> {
        lock(&self.used_rails).clone()
    }

    pub(crate) fn described_rails(&self) -> Vec<Rail> {
        lock(&self.described_rails).clone()
    }
}

/// Sums the shards, and frees those whose source has ended.
#[derive(Debug, Default)]
pub(crate) struct Summer {
    shards: Vec<Arc<Shard>>,
    ended: Totals,
}

impl Summer {
    pub(crate) fn sum(&mut self, registry: &Registry) -> Totals {
        self.shards.append(&mut lock(&registry.new_shards));
        self.shards.retain_mut(|shard| {
            let ended = Arc::get_mut(shard).map(|shard| self.ended.merge(shard, None));
            ended.is_none()
        });
        let (mut totals, now_ns) = (self.ended.clone(), clock::now_ns());
        for shard in &self.shards {
            totals.merge(shard, Some(now_ns));
        }
        totals
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ended_source_is_freed_and_keeps_its_totals_but_not_its_levels() {
        let (registry, mut summer) = (Registry::default(), Summer::default());
        for _ in 0..3 {
            let shard = registry.new_shard();
            shard.add(Metric::Bytes, [0], 5);
            shard.set(Metric::Connections, [0], 1);
        }
        let next = registry.new_shard();
        assert_eq!(lock(&registry.new_shards).len(), 1);
        let totals = summer.sum(&registry);
        assert_eq!(totals.0[Metric::Bytes.cell([0])], 15);
        assert_eq!(totals.0[Metric::Connections.cell([0])], 0);
        drop(next);
        assert_eq!(summer.sum(&registry).0[Metric::Bytes.cell([0])], 15);
        assert!(summer.shards.is_empty());
    }
}
