//! Turns the counts into labelled series.

use std::sync::{Arc, Weak};

use fabtrace_dispatch::{Hub, clock};

use crate::collective::derive_bandwidths;
use crate::counts::{Registry, Summer, Totals};
use crate::exposition::Exposition;
use crate::label::{Labels, RailId};
use crate::table::{Family, Metric};

/// How many sinks have their drops shown.
const MAX_SINKS: usize = 32;

/// The reading side of the counts.
#[derive(Debug)]
pub(crate) struct Page {
    registry: Arc<Registry>,
    /// Weak, because the hub owns the sink.
    hub: Weak<Hub>,
    summer: Summer,
    /// The totals at the last [`Page::upkeep`].
    earlier: Totals,
}

impl Page {
    pub(crate) fn new(registry: &Arc<Registry>, hub: &Arc<Hub>) -> Self {
        Self {
            registry: Arc::clone(registry),
            hub: Arc::downgrade(hub),
            summer: Summer::default(),
            earlier: Totals::default(),
        }
    }

    /// Frees the shards of ended sources, and starts a new interval for the bandwidths.
    pub(crate) fn upkeep(&mut self) {
        self.earlier = self.totals();
    }

    /// Every series, each with the `common` labels too.
    pub(crate) fn render(&mut self, common: &Labels) -> String {
        let (totals, rails) = (self.totals(), self.registry.used_rails());
        let mut exposition = Exposition::new();
        // A scrape has its own time, and a target that is down has no series.
        let is_textfile = !common.is_empty();
        for &metric in Metric::ALL
            .iter()
            .filter(|&&it| is_textfile || it != Metric::UpdateTime)
        {
            let family = metric.family();
            exposition.describe(family);
            let rows = totals.0[metric.cells()].chunks(family.width()).enumerate();
            let shown = rows.filter(|&(row, cells)| {
                !family.is_sparse()
                    || cells.iter().any(|&n| n != 0)
                    || (metric.covers_used_rails() && row < rails.len())
            });
            for (row, cells) in shown {
                let labels = labels_of(family, row, &rails);
                exposition.add(family, labels.iter().chain(common), cells);
            }
            for (labels, value) in self.open_series(metric) {
                exposition.add(family, labels.iter().chain(common), &[value]);
            }
        }
        exposition.render()
    }

    fn totals(&mut self) -> Totals {
        let mut totals = self.summer.sum(&self.registry);
        derive_bandwidths(&mut totals, &self.earlier);
        totals
    }

    /// The series of a metric whose label values are known only now.
    fn open_series(&self, metric: Metric) -> Vec<(Labels, u64)> {
        match metric {
            Metric::UpdateTime => vec![(Labels::new(), clock::wall_ns())],
            Metric::BuildInfo => vec![(vec![("version", env!("CARGO_PKG_VERSION").into())], 1)],
            Metric::ProviderInfo => (self.registry.described_rails().iter())
                .map(|rail| {
                    let labels = vec![
                        ("device", rail.dev.to_string()),
                        ("rail", rail.rail.to_string()),
                        ("nic", rail.name.to_string()),
                        ("provider", rail.provider.to_string()),
                        ("speed_mbps", rail.speed_mbps.to_string()),
                    ];
                    (labels, 1)
                })
                .collect(),
            Metric::DroppedEvents => (self.hub.upgrade().iter().flat_map(|hub| hub.sinks()))
                .take(MAX_SINKS)
                .map(|(sink, dropped)| (vec![("sink", sink)], dropped))
                .collect(),
            _ => Vec::new(),
        }
    }
}

/// The inverse of the numbering in [`Metric::cell`].
fn labels_of(family: &Family, mut row: usize, rails: &[RailId]) -> Labels {
    let mut labels = Labels::new();
    for label in family.labels.iter().rev() {
        labels.splice(..0, label.spell(row % label.len(), rails));
        row /= label.len();
    }
    labels
}
